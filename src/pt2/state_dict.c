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
} State;

static void add_weight(State *state, const StoredTensor *tensor, Archive *archive,
                       const char *folder) {
    const Geometry *geometry = &tensor->geometry;
    require_short_name(tensor->name);
    require_short_name(tensor->storage);
    Weight *weight = NEW(state->arena, Weight);
    *weight = (Weight){.name = string_copy(state->arena, tensor->name),
                       .role = tensor->is_parameter ? WEIGHT_PARAMETER : state->role,
                       .dtype = tensor->dtype,
                       .rank = geometry->rank,
                       .offset = geometry->offset,
                       .fixed = tensor->is_parameter && !tensor->requires_grad,
                       .unlisted = state->role == WEIGHT_CONSTANT};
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
}

static void add_raw(void *context, const char *name, Json *entry) {
    State *state = context;
    Blame blame;
    blame_push(&blame, "weight", name);
    if (json_truth(json_field(entry, "use_pickle")))
        unsupported("it is a tensor subclass or a script object, which only Python can rebuild");
    Json *meta = json_field(entry, "tensor_meta");
    StoredTensor tensor = {.name = name,
                           .storage = json_text_at(entry, "path_name"),
                           .dtype = meta_dtype(meta),
                           .geometry = meta_geometry(meta),
                           .is_parameter = json_truth(json_field(entry, "is_param")),
                           .requires_grad = json_truth(json_field(meta, "requires_grad"))};
    blame_pop(&blame);
    add_weight(state, &tensor, state->archive, state->folder);
}

/* The member is what torch.save writes: a zip of a pickle and the storages that it names. */
static void add_pickled(State *state, const char *member) {
    if (!archive_storage(state->archive, member, NULL)->bytes) /* an empty table */
        return;
    Archive *inner = archive_open_member(state->archive, member);
    if (!archive_enter(inner, "data.pkl"))
        damaged("member '%s' holds no pickle", member);
    archive_require_little_endian(inner);
    Bytes pickle = archive_read(state->scratch, inner, "data.pkl");
    StoredTensors tensors = pickle_read(state->scratch, pickle);
    Map seen = map_start(state->scratch);
    FOR_EACH (tensor, tensors) {
        if (map_get(&seen, tensor->name))
            damaged("its pickle has the weight '%.200s' twice", tensor->name);
        add_weight(state, tensor, inner, "data/");
        map_put(&seen, tensor->name, tensor);
    }
}

static void add_table(State *state, const char *member, WeightRole role) {
    state->role = role;
    if (!string_ends_with(member, ".json")) {
        add_pickled(state, member);
        return;
    }
    int folder_length = (int)(strrchr(member, '/') + 1 - member);
    state->folder = string_format(state->scratch, "%.*s", folder_length, member);
    Json *table = archive_read_json(state->scratch, state->archive, member);
    json_each(json_field(table, "config"), add_raw, state);
}

void state_dict_load(Arena *arena, Arena *scratch, const Layout *layout, Model *model) {
    State state = {.arena = arena, .scratch = scratch, .archive = layout->archive, .model = model};
    add_table(&state, layout->weights, WEIGHT_BUFFER);
    add_table(&state, layout->constants, WEIGHT_CONSTANT);
}
