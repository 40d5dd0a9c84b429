#include "pt2/package.h"

#include "base/text.h"
#include "pt2/metadata.h"
#include "pt2/packer.h"
#include "pt2/records.h"

#include <string.h>

typedef struct {
    Arena *arena;
    Packer *packer;
} Writing;

static void add_bytes(const Writing *writing, const char *name, Bytes bytes) {
    packer_add(writing->packer, string_format(writing->arena, "model/%s", name), bytes);
}

/* A deep network's text would be a large part of its quantized file. */
static void add_json(const Writing *writing, const char *name, Json *json) {
    enum { LEAST_DEFLATED = 64 << 10 };
    Bytes bytes = json_print(json);
    (bytes.size < LEAST_DEFLATED ? packer_add : packer_add_deflated)(
        writing->packer, string_format(writing->arena, "model/%s", name), bytes);
}

static void add_text(const Writing *writing, const char *name, const char *text) {
    add_bytes(writing, name, (Bytes){(char *)text, strlen(text)});
}

static void add_storage(const Writing *writing, const char *name, const Storage *storage) {
    Arena *scratch = arena_create(writing->arena);
    add_bytes(writing, name, storage ? storage_read(scratch, storage) : (Bytes){0});
    arena_free(scratch);
}

Json *weight_meta(Arena *arena, const Weight *weight) {
    bool learns = weight->role == WEIGHT_PARAMETER && !weight->fixed && is_float(weight->dtype);
    Geometry geometry = geometry_of(weight);
    return record_meta(arena, weight->dtype, &geometry, learns);
}

static Json *table_entry(Arena *arena, const Weight *weight, const char *payload) {
    Json *entry = json_pair(arena, "path_name", json_of_text(arena, payload));
    json_set(entry, "is_param", json_of_bool(arena, weight->role == WEIGHT_PARAMETER));
    json_set(entry, "use_pickle", json_of_bool(arena, false));
    json_set(entry, "tensor_meta", weight_meta(arena, weight));
    return entry;
}

/* Whatever state_dict() leaves out goes among the constants. */
static void add_table(const Writing *writing, const Package *package, bool unlisted) {
    Arena *arena = writing->arena;
    const char *kind = unlisted ? "constants" : "weights";
    Json *table = json_empty_object(arena);
    Map payloads = map_start(arena);
    int count = 0;
    FOR_EACH (item, package->weights) {
        const Weight *weight = *item;
        if (weight->unlisted != unlisted)
            continue;
        /* PyTorch gives a payload the dtype of the first weight that names it. */
        int64_t key[] = {(int64_t)(intptr_t)weight->storage, weight->dtype};
        const char **payload = (const char **)map_slot(&payloads, key, sizeof key);
        if (!*payload) {
            *payload = string_format(arena, "%s_%d", unlisted ? "tensor" : "weight", count++);
            add_storage(writing, string_format(arena, "data/%s/%s", kind, *payload),
                        weight->storage);
        }
        json_set(table, weight->name, table_entry(arena, weight, *payload));
    }
    add_json(writing, string_format(arena, "data/%s/model_%s_config.json", kind, kind),
             json_pair(arena, "config", table));
}

static void write_members(Arena *arena, Draft *draft, void *context) {
    const Package *package = context;
    Writing writing = {arena, packer_start(arena, draft)};
    add_text(&writing, "archive_format", "pt2");
    add_text(&writing, "archive_version", "0");
    add_text(&writing, "byteorder", "little");
    add_text(&writing, ".data/version", "6\n");
    add_json(&writing, "models/model.json", package->program);
    add_table(&writing, package, false);
    add_table(&writing, package, true);
    add_storage(&writing, "data/sample_inputs/model.pt", package->samples);
    FOR_EACH (extra, package->extras)
        add_storage(&writing, string_format(arena, "extra/%s", extra->name), extra->contents);
    const char *metadata = package->metadata ? metadata_print(arena, package->metadata) : NULL;
    if (metadata)
        add_text(&writing, "extra/" METADATA_FILE, metadata);
    int64_t bytes = packer_finish(writing.packer);
    if (package->last_step.take)
        package->last_step.take(package->last_step.context, bytes);
}

void package_write(Arena *arena, const char *path, const Package *package) {
    file_write_with(arena, path, write_members, (void *)package);
}
