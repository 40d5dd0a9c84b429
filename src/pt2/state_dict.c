#include "pt2/state_dict.h"

#include "pt2/importer.h"
#include "pt2/pickle.h"

#include <string.h>

typedef struct {
    Arena *arena, *scratch;
    Archive *archive;
    Model *model;
    const char *folder; /* of the table being read */
    WeightRole role;
    Map saved; /* Archive * by member, which tied weights share */
} State;

static const Weight *add_weight(State *state, const StoredTensor *tensor, Archive *archive,
                                const char *folder) {
    const Geometry *geometry = &tensor->geometry;
    require_short_name(tensor->name);
    require_short_name(tensor->storage);
    const char *name = string_copy(state->arena, tensor->name), *whole = NULL;
    if (tensor->part) {
        require_short_name(tensor->part);
        whole = name;
        name = string_format(state->arena, "%s.%s", whole, tensor->part);
    }
    Weight *weight = NEW(state->arena, Weight);
    *weight = (Weight){.name = name,
                       .role = tensor->is_parameter ? WEIGHT_PARAMETER : state->role,
                       .dtype = tensor->dtype,
                       .rank = geometry->rank,
                       .offset = geometry->offset,
                       .fixed = whole || (tensor->is_parameter && !tensor->requires_grad),
                       .unlisted = state->role == WEIGHT_CONSTANT,
                       .part_of = whole};
    memcpy(weight->shape, geometry->sizes, sizeof weight->shape);
    memcpy(weight->strides, geometry->strides, sizeof weight->strides);
    Blame blame;
    blame_push(&blame, "weight", weight->name);
    const char *member = string_format(state->scratch, "%s%s", folder, tensor->storage);
    weight->storage = archive_storage(archive, member, weight->name);
    bool is_empty = false;
    for (int i = 0; i < weight->rank; i++)
        is_empty |= weight->shape[i] == 0;
    if (!is_empty && !weight->storage->bytes)
        reject("it has no values in the file, as when a model is exported with fake or meta "
               "tensors; load real weights before exporting");
    blame_pop(&blame);
    weight_check(weight);
    PUSH(state->arena, state->model->weights, weight);
    return weight;
}

/* What torch.save writes: a zip of a pickle and the storages that it names. */
static Archive *open_saved(State *state, const char *member) {
    Archive *inner = map_get(&state->saved, member);
    if (inner)
        return inner;
    inner = archive_open_member(state->archive, member);
    if (!archive_enter(inner, "data.pkl"))
        damaged("member '%.200s' holds no pickle", member);
    archive_require_little_endian(inner);
    map_put(&state->saved, member, inner);
    return inner;
}

/* The member holds the one weight `name`, or with NULL a table of them. */
static void add_pickled(State *state, const char *member, const char *name) {
    Blame blame;
    blame_push(&blame, "weight", name ? name : "");
    Archive *inner = open_saved(state, member);
    Arena *scratch = arena_create(state->scratch);
    StoredTensors tensors = pickle_read(scratch, archive_read(scratch, inner, "data.pkl"), name);
    blame_pop(&blame);
    Map seen = map_start(scratch);
    FOR_EACH (tensor, tensors) {
        const Weight *weight = add_weight(state, tensor, inner, "data/");
        if (map_get(&seen, weight->name))
            damaged("its pickle has the weight '%.200s' twice", weight->name);
        map_put(&seen, weight->name, tensor);
    }
    arena_free(scratch);
}

static void add_entry(void *context, const char *name, Json *entry) {
    State *state = context;
    Blame blame;
    blame_push(&blame, "weight", name);
    const char *file = json_text_at(entry, "path_name");
    Json *meta = json_find(entry, "tensor_meta");
    if (json_truth(json_field(entry, "use_pickle"))) {
        if (!meta)
            unsupported("it is a script object, which only Python can rebuild");
        blame_pop(&blame);
        add_pickled(state, string_format(state->scratch, "%s%s", state->folder, file), name);
        return;
    }
    meta = json_field(entry, "tensor_meta");
    StoredTensor tensor = {.name = name,
                           .storage = file,
                           .dtype = meta_dtype(meta),
                           .geometry = meta_geometry(meta),
                           .is_parameter = json_truth(json_field(entry, "is_param")),
                           .requires_grad = json_truth(json_field(meta, "requires_grad"))};
    if (meta_is_complex(meta))
        tensor.geometry = geometry_in_pairs(tensor.geometry);
    blame_pop(&blame);
    add_weight(state, &tensor, state->archive, state->folder);
}

static void add_table(State *state, const char *member, WeightRole role) {
    state->role = role;
    if (!string_ends_with(member, ".json")) {
        if (archive_storage(state->archive, member, NULL)->bytes) /* or else the table is empty */
            add_pickled(state, member, NULL);
        return;
    }
    int folder_length = (int)(strrchr(member, '/') + 1 - member);
    state->folder = string_format(state->scratch, "%.*s", folder_length, member);
    Json *table = archive_read_json(state->scratch, state->archive, member);
    json_each(json_field(table, "config"), add_entry, state);
}

void state_dict_load(Arena *arena, Arena *scratch, const Layout *layout, Model *model) {
    State state = {.arena = arena,
                   .scratch = scratch,
                   .archive = layout->archive,
                   .model = model,
                   .saved = map_start(scratch)};
    add_table(&state, layout->weights, WEIGHT_BUFFER);
    add_table(&state, layout->constants, WEIGHT_CONSTANT);
}
