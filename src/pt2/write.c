#include "pt2/write.h"

#include "pt2/package.h"
#include "pt2/portable.h"
#include "pt2/power_iteration.h"

#include <string.h>

/* The reader knows every spelling, and checks each recorded type, so it is the judge of whether
 * the rewriting has missed or broken anything. */
static void check_program(Arena *arena, const Model *model, Json *program) {
    Arena *scratch = arena_create(arena);
    const Model *again = origin_reimport(scratch, model, program);
    if (again->missing.count)
        fail_with(ERROR_INTERNAL, "%.200s could not be rewritten: %.400s",
                  again->missing.items->name,
                  again->missing.items->reason ? again->missing.items->reason : "it is unknown");
    const bool *live = graph_live_nodes(scratch, again->graph);
    FOR_EACH (node, again->graph->nodes) {
        if (!live[(*node)->id] || !is_in_training_mode(*node))
            continue;
        unsupported("layer '%.200s' cannot be put in eval mode; %s", (*node)->layer,
                    is_power_iteration_switch(*node) ? "export it without run_decompositions()"
                                                     : "call model.eval() before exporting");
    }
    arena_free(scratch);
}

/* All but the weights. */
static Package prepare(Arena *arena, const Model *model) {
    model_require_complete(arena, model);
    Package package = {.program = origin_program(arena, model), .extras = model->origin->extras};
    Blame file, step;
    blame_push(&file, NULL, model->path);
    blame_push(&step, NULL, "it cannot be written back");
    bool trains = false;
    FOR_EACH (node, model->graph->nodes)
        trains |= is_in_training_mode(*node);
    bool was_on_cpu = program_make_portable(arena, package.program, trains);
    check_program(arena, model, package.program);
    blame_pop(&step);
    blame_pop(&file);
    /* The example's pickle names its device too, and PyTorch would go looking for that. */
    package.samples = was_on_cpu ? model->origin->samples : NULL;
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
    Package package = prepare(scratch, model);
    package.metadata = metadata;
    Map storages = map_start(scratch);
    for (int i = 0; i < model->weights.count; i++)
        PUSH(scratch, package.weights,
             with_values(scratch, &storages, model->weights.items[i], weights[i]));
    package_write(scratch, path, &package);
    arena_free(scratch);
}

void pt2_require_writable(Arena *arena, const Model *model) {
    Arena *scratch = arena_create(arena);
    prepare(scratch, model);
    arena_free(scratch);
}
