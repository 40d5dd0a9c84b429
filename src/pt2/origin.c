#include "pt2/origin.h"

#include "base/json_edit.h"
#include "base/text.h"
#include "pt2/metadata.h"

#include <string.h>

void origin_attach(Arena *arena, const Layout *layout, Model *model) {
    Archive *archive = layout->archive;
    Origin *origin = NEW(arena, Origin);
    origin->program = archive_storage(archive, layout->program, NULL);
    if (archive_has(archive, layout->samples))
        origin->samples = archive_storage(archive, layout->samples, NULL);
    MemberNames members = archive_list(arena, archive, layout->extras);
    FOR_EACH (member, members) {
        const char *name = *member + strlen(layout->extras);
        if (string_equal(name, METADATA_FILE))
            model->metadata = metadata_parse(arena, archive_read(arena, archive, *member));
        else if (strstr(string_format(arena, "/%s/", name), "/../") || strstr(name, "..\\"))
            graph_note(model->graph,
                       "the extra file '%.200s' would unpack outside its folder, and is left out",
                       name);
        else
            PUSH(arena, origin->extras, (ExtraFile){name, archive_storage(archive, *member, NULL)});
    }
    model->origin = origin;
}

Json *origin_program(Arena *arena, const Model *model) {
    ensure(model->origin);
    Arena *scratch = arena_create(arena);
    Bytes text = storage_read(scratch, model->origin->program);
    Json *program = json_try_parse(arena, text.data, text.size);
    arena_free(scratch);
    if (!program)
        reject("%s: it has changed since it was loaded", model->path);
    return program;
}

/* A node's metadata has paths of the machine that exported it. */
static bool drop_metadata(void *context, Json *object) {
    (void)context;
    json_remove(object, "metadata");
    return true;
}

const char *origin_calls(Arena *arena, Json *program) {
    Json *nodes = json_field(json_field(json_field(program, "graph_module"), "graph"), "nodes");
    json_walk(nodes, drop_metadata, NULL);
    return string_copy(arena, json_print(nodes).data);
}

void origin_hash_calls(Arena *arena, const Model *model, Sha256 *hash) {
    Arena *scratch = arena_create(arena);
    const char *calls = model->origin->calls;
    sha256_add_string(hash, calls ? calls : origin_calls(scratch, origin_program(scratch, model)));
    arena_free(scratch);
}

Model *origin_reimport(Arena *arena, const Model *model, Json *program) {
    Model *copy = NEW(arena, Model);
    *copy = (Model){.path = model->path,
                    .producer = model->producer,
                    .metadata = model->metadata,
                    .origin = model->origin};
    FOR_EACH (weight, model->weights)
        PUSH(arena, copy->weights, arena_copy(arena, *weight, 1, sizeof **weight));
    program_import(arena, copy, program);
    return copy;
}

Bytes storage_read(Arena *arena, const Storage *storage) {
    Bytes bytes = {arena_alloc(arena, (size_t)storage->bytes + 1, 1), (size_t)storage->bytes};
    storage->read(storage, bytes.data);
    return bytes;
}

Geometry geometry_of(const Weight *weight) {
    Geometry geometry = {.rank = weight->rank, .offset = weight->offset};
    memcpy(geometry.sizes, weight->shape, sizeof geometry.sizes);
    memcpy(geometry.strides, weight->strides, sizeof geometry.strides);
    return geometry;
}
