#include "pt2/package.h"

#include "base/text.h"
#include "base/zip_writer.h"
#include "pt2/metadata.h"
#include "pt2/records.h"

#include <string.h>

typedef struct {
    Arena *arena;
    int count;
    const Package *packages;
    ZipMembers members;
    int payload_counts[2]; /* of the weights and of the constants */
    Map by_contents;       /* the payloads of earlier packages */
} Writing;

static void add_member(Writing *writing, const char *name, ZipMember member) {
    member.name = string_format(writing->arena, "model/%s", name);
    PUSH(writing->arena, writing->members, member);
}

/* A deep network's text would be a large part of its quantized file. */
static void add_json(Writing *writing, const char *name, Json *json, bool always_deflates) {
    enum { LEAST_DEFLATED = 64 << 10 };
    Bytes text = json_print(json);
    add_member(
        writing, name,
        (ZipMember){.head = text, .is_deflated = always_deflates || text.size >= LEAST_DEFLATED});
}

static void add_text(Writing *writing, const char *name, const char *text) {
    add_member(writing, name, (ZipMember){.head = {(char *)text, strlen(text)}});
}

static const void *read_storage(Arena *scratch, const void *storage) {
    return storage_read(scratch, storage).data;
}

static void add_storage(Writing *writing, const char *name, const Storage *storage,
                        bool is_deflated) {
    add_member(writing, name,
               (ZipMember){.body_bytes = storage ? (size_t)storage->bytes : 0,
                           .read_body = storage ? read_storage : NULL,
                           .source = storage,
                           .is_deflated = is_deflated});
}

Json *weight_meta(Arena *arena, const Weight *weight, bool is_complex) {
    bool learns = weight->role == WEIGHT_PARAMETER && !weight->fixed && is_float(weight->dtype);
    Geometry geometry = geometry_of(weight);
    if (!is_complex)
        return record_meta(arena, weight->dtype, &geometry, learns);
    int last = --geometry.rank;
    if (last < 0 || geometry.sizes[last] != 2 || geometry.strides[last] != 1)
        unsupported("the parts of the complex weight '%.200s' do not lie in pairs", weight->name);
    for (int i = 0; i < last; i++)
        geometry.strides[i] /= 2;
    geometry.offset /= 2;
    Json *meta = record_meta(arena, weight->dtype, &geometry, learns);
    json_set(meta, "dtype", json_of_integer(arena, complex_dtype_code(weight->dtype)));
    return meta;
}

Map complex_weights_of(Arena *arena, Json *program) {
    Json *module = json_field(program, "graph_module");
    Json *specs = json_field(json_field(module, "signature"), "input_specs");
    Json *metas = json_field(json_field(module, "graph"), "tensor_values");
    Map names = map_start(arena);
    for (int i = 0; i < json_count(specs); i++) {
        const char *kind;
        Json *spec = json_union(json_item(specs, i), &kind);
        Json *name = json_find(spec, string_format(arena, "%s_name", kind));
        if (name &&
            meta_is_complex(json_find(metas, json_text_at(json_field(spec, "arg"), "name"))))
            map_put(&names, json_text(name), spec);
    }
    return names;
}

static Json *table_entry(Arena *arena, const Weight *weight, bool is_complex, const char *payload) {
    Json *entry = json_pair(arena, "path_name", json_of_text(arena, payload));
    json_set(entry, "is_param", json_of_bool(arena, weight->role == WEIGHT_PARAMETER));
    json_set(entry, "use_pickle", json_of_bool(arena, false));
    json_set(entry, "tensor_meta", weight_meta(arena, weight, is_complex));
    return entry;
}

/* An empty KV cache can be larger than all the quantized weights. */
static bool is_large_and_blank(Arena *arena, const Weight *weight) {
    enum { LEAST_DEFLATED = 4 << 10 };
    if (weight->role != WEIGHT_BUFFER || !weight->storage ||
        weight->storage->bytes < LEAST_DEFLATED)
        return false;
    Arena *scratch = arena_create(arena);
    Bytes bytes = storage_read(scratch, weight->storage);
    const char *first = bytes.data;
    bool is_blank = !first[0] && memcmp(first, first + 1, bytes.size - 1) == 0;
    arena_free(scratch);
    return is_blank;
}

/* With the name, since two buffers of one model must stay apart however alike they begin. */
static const char **payload_by_contents(Writing *writing, const Weight *weight) {
    Arena *scratch = arena_create(writing->arena);
    Bytes bytes = weight->storage ? storage_read(scratch, weight->storage) : (Bytes){"", 0};
    Sha256 hash = sha256_start();
    sha256_add_string(&hash, weight->name);
    sha256_add(&hash, &weight->unlisted, sizeof weight->unlisted);
    sha256_add(&hash, &weight->dtype, sizeof weight->dtype);
    sha256_add(&hash, bytes.data, bytes.size);
    arena_free(scratch);
    Digest digest = sha256_finish(hash);
    return (const char **)map_slot(&writing->by_contents, digest.hex, sizeof digest.hex);
}

static const char *add_payload(Writing *writing, const Weight *weight, const char *kind) {
    const char *own = NULL;
    const char **payload = writing->count > 1 ? payload_by_contents(writing, weight) : &own;
    if (*payload)
        return *payload;
    *payload = string_format(writing->arena, "%s_%d", weight->unlisted ? "tensor" : "weight",
                             writing->payload_counts[weight->unlisted]++);
    add_storage(writing, string_format(writing->arena, "data/%s/%s", kind, *payload),
                weight->storage, is_large_and_blank(writing->arena, weight));
    return *payload;
}

/* Whatever state_dict() leaves out goes among the constants. */
static void add_table(Writing *writing, const Package *package, const char *name, bool unlisted) {
    Arena *arena = writing->arena;
    const char *kind = unlisted ? "constants" : "weights";
    Json *table = json_empty_object(arena);
    Map payloads = map_start(arena), complex_weights = complex_weights_of(arena, package->program);
    FOR_EACH (item, package->weights) {
        const Weight *weight = *item;
        if (weight->unlisted != unlisted)
            continue;
        bool is_complex = map_get(&complex_weights, weight->name);
        /* PyTorch gives a payload the dtype of the first weight that names it. */
        int64_t key[] = {(int64_t)(intptr_t)weight->storage, weight->dtype, is_complex};
        const char **payload = (const char **)map_slot(&payloads, key, sizeof key);
        if (!*payload)
            *payload = add_payload(writing, weight, kind);
        json_set(table, weight->name, table_entry(arena, weight, is_complex, *payload));
    }
    add_json(writing, string_format(arena, "data/%s/%s_%s_config.json", kind, name, kind),
             json_pair(arena, "config", table), false);
}

/* Deflated members go last, so several programs are all deflated, and keep their order. */
static void add_package(Writing *writing, const Package *package) {
    Arena *arena = writing->arena;
    const char *name = package->name ? package->name : "model";
    add_json(writing, string_format(arena, "models/%s.json", name), package->program,
             writing->count > 1);
    add_table(writing, package, name, false);
    add_table(writing, package, name, true);
    add_storage(writing, string_format(arena, "data/sample_inputs/%s.pt", name), package->samples,
                false);
}

static void write_members(Arena *arena, Draft *draft, void *context) {
    Writing *writing = context;
    const Package *first = writing->packages;
    writing->arena = arena;
    writing->by_contents = map_start(arena);
    add_text(writing, "archive_format", "pt2");
    add_text(writing, "archive_version", "0");
    add_text(writing, "byteorder", "little");
    add_text(writing, ".data/version", "6\n");
    for (int i = 0; i < writing->count; i++)
        add_package(writing, &writing->packages[i]);
    FOR_EACH (extra, first->extras)
        add_storage(writing, string_format(arena, "extra/%s", extra->name), extra->contents, false);
    const char *metadata = first->metadata ? metadata_print(arena, first->metadata) : NULL;
    if (metadata)
        add_text(writing, "extra/" METADATA_FILE, metadata);
    int64_t bytes = draft_add_zip(arena, draft, writing->members);
    if (first->last_step.take)
        first->last_step.take(first->last_step.context, bytes);
}

void package_write(Arena *arena, const char *path, int count, const Package *packages) {
    file_write_with(arena, path, write_members, &(Writing){.count = count, .packages = packages});
}
