#include "pt2/state.h"

#include "pt2/meta.h"

#include <string.h>

typedef struct {
    Arena *arena, *scratch;
    Archive *archive;
    Model *model;
    Map by_name;
    const char *folder; /* of the table being read */
    WeightRole role;
} State;

static void add_weight(State *state, Weight *weight) {
    bool is_empty = false;
    for (int i = 0; i < weight->rank; i++)
        is_empty |= weight->shape[i] == 0;
    if (!is_empty && !weight->storage->bytes)
        reject("weight '%.300s' has no values in the file, as when a model is exported with fake "
               "or meta tensors; load real weights before exporting",
               weight->name);
    weight_check(weight);
    map_put(&state->by_name, weight->name, weight);
    PUSH(state->arena, state->model->weights, weight);
}

static void add_raw(void *context, const char *name, Json *entry) {
    State *state = context;
    Blame blame;
    blame_push(&blame, "weight", name);
    if (json_truth(json_field(entry, "use_pickle")))
        unsupported("it is a tensor subclass or a script object, which only Python can rebuild");
    Json *meta = json_field(entry, "tensor_meta");
    Geometry geometry = meta_geometry(meta);
    Weight *weight = NEW(state->arena, Weight);
    *weight = (Weight){.name = string_copy(state->arena, name),
                       .role = state->role,
                       .dtype = meta_dtype(meta),
                       .rank = geometry.rank,
                       .offset = geometry.offset};
    if (state->role == WEIGHT_BUFFER && json_truth(json_field(entry, "is_param")))
        weight->role = WEIGHT_PARAMETER;
    memcpy(weight->shape, geometry.sizes, sizeof weight->shape);
    memcpy(weight->strides, geometry.strides, sizeof weight->strides);
    const char *member =
        string_format(state->scratch, "%s%s", state->folder, json_text_at(entry, "path_name"));
    weight->storage = archive_storage(state->archive, member, weight->name);
    blame_pop(&blame);
    add_weight(state, weight);
}

static void add_table(State *state, const char *member, WeightRole role) {
    state->role = role;
    if (!string_ends_with(member, ".json"))
        unsupported("its weights are pickled, as before torch 2.9");
    int folder_length = (int)(strrchr(member, '/') + 1 - member);
    state->folder = string_format(state->scratch, "%.*s", folder_length, member);
    Json *table = archive_read_json(state->scratch, state->archive, member);
    json_each(json_field(table, "config"), add_raw, state);
}

Map state_load(Arena *arena, Arena *scratch, const Layout *layout, Model *model) {
    State state = {.arena = arena,
                   .scratch = scratch,
                   .archive = layout->archive,
                   .model = model,
                   .by_name = map_start(scratch)};
    add_table(&state, layout->weights, WEIGHT_BUFFER);
    add_table(&state, layout->constants, WEIGHT_CONSTANT);
    return state.by_name;
}
