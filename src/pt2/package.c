#include "pt2/package.h"

#include "base/text.h"
#include "base/zip_writer.h"
#include "pt2/metadata.h"
#include "pt2/records.h"

#include <string.h>

typedef struct {
    Arena *arena;
    ZipMembers members;
} Writing;

static void add_member(Writing *writing, const char *name, ZipMember member) {
    member.name = string_format(writing->arena, "model/%s", name);
    PUSH(writing->arena, writing->members, member);
}

/* A deep network's text would be a large part of its quantized file. */
static void add_json(Writing *writing, const char *name, Json *json) {
    enum { LEAST_DEFLATED = 64 << 10 };
    Bytes text = json_print(json);
    add_member(writing, name,
               (ZipMember){.head = text, .is_deflated = text.size >= LEAST_DEFLATED});
}

static void add_text(Writing *writing, const char *name, const char *text) {
    add_member(writing, name, (ZipMember){.head = {(char *)text, strlen(text)}});
}

static const void *read_storage(Arena *scratch, const void *storage) {
    return storage_read(scratch, storage).data;
}

static void add_storage(Writing *writing, const char *name, const Storage *storage) {
    add_member(writing, name,
               (ZipMember){.body_bytes = storage ? (size_t)storage->bytes : 0,
                           .read_body = storage ? read_storage : NULL,
                           .source = storage});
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
static void add_table(Writing *writing, const Package *package, bool unlisted) {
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
    Writing writing = {.arena = arena};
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
    int64_t bytes = draft_add_zip(arena, draft, writing.members);
    if (package->last_step.take)
        package->last_step.take(package->last_step.context, bytes);
}

void package_write(Arena *arena, const char *path, const Package *package) {
    file_write_with(arena, path, write_members, (void *)package);
}
