#include "pt2/write.h"

#include "pt2/export/trainable.h"
#include "pt2/package.h"
#include "pt2/records.h"

#include <string.h>

/* Sets *found if the object is a GPU, or a call of one vendor's kernel. */
static bool find_vendor(void *found, Json *object) {
    static const char *const marks[] = {"cudnn_",
                                        "miopen_",
                                        "mkldnn_convolution",
                                        "_overrideable",
                                        "_flash_attention.",
                                        "_efficient_attention.",
                                        "_batch_norm_impl_index"};
    Json *device = json_find(object, json_find(object, "strides") ? "device" : "as_device");
    const char *type = json_find(device, "type") ? json_text_at(device, "type") : "cpu";
    *(bool *)found |= !string_equal(type, "cpu") && !string_equal(type, "meta");
    bool is_call = json_find(object, "target") && json_find(object, "metadata");
    for (int i = 0; is_call && i < COUNT_OF(marks); i++)
        *(bool *)found |= strstr(json_text_at(object, "target"), marks[i]) != NULL;
    return true;
}

/* Whether the model's own program is in eval mode, runs on any CPU, and fits its weights. */
static bool needs_only_state(const Model *model, Json *program) {
    bool has_vendor = false;
    json_walk(program, find_vendor, &has_vendor);
    return !has_vendor && !was_exported_for_training(model) &&
           model->origin->classes.before == model->origin->classes.after;
}

/* torch 2.6 writes a bare Infinity or NaN, which is no JSON. */
static bool quote_reals(void *arena, Json *object) {
    Json *real = json_find(object, "as_float"), *reals = json_find(object, "as_floats");
    if (real)
        json_set(object, "as_float", json_of_real(arena, json_real(real)));
    for (int i = 0; reals && i < json_count(reals); i++)
        json_set_item(reals, i, json_of_real(arena, json_real(json_item(reals, i))));
    return true;
}

/* `state` has the weights to write, one for each of the model's. */
static Package prepare(Arena *arena, const Model *model, const Weight *const *state) {
    model_require_complete(arena, model);
    model_require_plain_weights(model);
    if (model->training_only_layer)
        unsupported("%.500s: it cannot be written back: the model uses a result of layer '%.200s' "
                    "that eval mode does not give",
                    model->path, model->training_only_layer);
    Json *program = origin_program(arena, model);
    if (!needs_only_state(model, program))
        return export_trainable(arena, model, program, state);
    json_walk(program, quote_reals, arena);
    Package package = {
        .program = program, .samples = model->origin->samples, .extras = model->origin->extras};
    for (int i = 0; i < model->weights.count; i++)
        PUSH(arena, package.weights, state[i]);
    return package;
}

/* `old` with the values of `new`. Its axes keep their order in memory, since a channels-last weight
 * decides the layout of a layer's result, which a later view may count on. */
static const Weight *with_values(Arena *arena, Map *storages, const Weight *old,
                                 const Weight *new) {
    ensure(new->dtype == old->dtype &&new->rank == old->rank);
    Weight *result = arena_copy(arena, old, 1, sizeof *old);
    if (new->storage == old->storage)
        return result;
    Geometry geometry = geometry_of(old);
    int order[MAX_RANK];
    geometry_order(&geometry, order);
    Weight values = *new;
    int64_t count = 1,
            key[3 + 2 * MAX_RANK] = {(int64_t)(intptr_t) new->storage, new->dtype, new->offset};
    for (int i = old->rank - 1; i >= 0; i--) {
        ensure(new->shape[i] == old->shape[i]);
        key[3 + 2 * i] = values.shape[i] = new->shape[order[i]];
        key[4 + 2 * i] = values.strides[i] = new->strides[order[i]];
        result->strides[order[i]] = count;
        count *= values.shape[i];
    }
    void **slot = map_slot(storages, key, sizeof key); /* tied weights meet here */
    if (!*slot)
        *slot = (void *)weight_made_dense(arena, &values)->storage;
    result->storage = *slot;
    result->offset = 0;
    return result;
}

void pt2_write(Arena *arena, const char *path, const Model *model, const Weight *const *weights,
               const ModelMetadata *metadata) {
    Arena *scratch = arena_create(arena);
    Map storages = map_start(scratch);
    const Weight **state = NEW_ARRAY(scratch, const Weight *, model->weights.count);
    for (int i = 0; i < model->weights.count; i++)
        state[i] = with_values(scratch, &storages, model->weights.items[i], weights[i]);
    Package package = prepare(scratch, model, state);
    package.metadata = metadata;
    package_write(scratch, path, 1, &package);
    arena_free(scratch);
}

void pt2_require_writable(Arena *arena, const Model *model) {
    Arena *scratch = arena_create(arena);
    prepare(scratch, model, model->weights.items);
    arena_free(scratch);
}
