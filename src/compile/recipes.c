#include "compile/recipes.h"

#include "cache/toolchain.h"

static void add_integer(Sha256 *hash, int64_t value) {
    sha256_add(hash, &value, sizeof value);
}

/* A name for each storage that is the archive's own. */
static Map name_storages(Arena *arena, const Methods *methods) {
    Map names = map_start(arena);
    FOR_EACH (method, methods->each) {
        const Model *model = method->model;
        for (int i = 0; model->stamp && i < model->weights.count; i++) {
            const Storage *storage = model->weights.items[i]->storage;
            void **name = map_slot(&names, &storage, sizeof(Storage *));
            if (!*name)
                *name = string_format(arena, "%d %x %s", i, storage->checksum, model->name);
        }
    }
    return names;
}

/* Only its values tell a weight that a pass has made. */
static void add_weight(Sha256 *hash, Arena *arena, const Map *names, const Weight *weight) {
    const char *name = map_find(names, &weight->storage, sizeof(Storage *));
    sha256_add_string(hash, name ? name : "");
    if (name) {
        add_integer(hash, weight->offset);
        sha256_add(hash, weight->shape, (size_t)weight->rank * sizeof *weight->shape);
        sha256_add(hash, weight->strides, (size_t)weight->rank * sizeof *weight->strides);
        return;
    }
    Arena *scratch = arena_create(arena);
    Tensor values = weight_read(scratch, weight);
    sha256_add(hash, values.data, (size_t)tensor_bytes(&values));
    arena_free(scratch);
}

bool step_writes(const Step *step, const Buffer *buffer) {
    FOR_EACH (store, step->kernel->stores)
        if ((*store)->access.buffer == buffer)
            return true;
    return false;
}

static void follow_step(Digest *recipes, const Step *step, Sha256 hash) {
    const Kernel *kernel = step->kernel;
    for (int i = 0; i < kernel->variable_count; i++)
        add_integer(&hash, expr_hint(kernel->extents[i]));
    FOR_EACH (buffer, kernel->buffers)
        sha256_add_string(&hash, recipes[(*buffer)->id].hex);
    for (int i = 0; step->launch && i < step->launch->buffers.count; i++)
        sha256_add_string(&hash, recipes[step->launch->buffers.items[i]->id].hex);
    FOR_EACH (buffer, kernel->buffers) {
        add_integer(&hash, 0); /* so that each argument gets another */
        if (step_writes(step, *buffer))
            recipes[(*buffer)->id] = sha256_finish(hash);
    }
}

const Digest *build_recipes(Arena *arena, const Build *build, const Methods *methods) {
    const Plan *plan = build->plan;
    if (plan->recipes)
        return plan->recipes;
    Digest *recipes = NEW_ARRAY(arena, Digest, plan->lowered->buffers.count);
    Arena *scratch = arena_create(arena);
    Map names = name_storages(scratch, methods);
    const Buffers *lists[] = {&plan->transient, &plan->kept, &plan->state};
    for (int i = 0; i < COUNT_OF(lists); i++) {
        FOR_EACH (buffer, *lists[i]) {
            Sha256 hash = sha256_start();
            add_integer(&hash, (*buffer)->dtype);
            add_integer(&hash, expr_hint((*buffer)->count));
            if ((*buffer)->weight)
                add_weight(&hash, scratch, &names, (*buffer)->weight);
            recipes[(*buffer)->id] = sha256_finish(hash);
        }
    }
    Sha256 **sources = NEW_ARRAY(scratch, Sha256 *, build->sources.count);
    FOR_EACH (step, plan->prepare) {
        Sha256 **source = &sources[step->source];
        if (!*source) {
            *source = NEW(scratch, Sha256);
            **source = sha256_start();
            sha256_add_string(*source, build->sources.items[step->source]);
        }
        follow_step(recipes, step, **source);
    }
    arena_free(scratch);
    return recipes;
}

Digest builds_key(Arena *arena, Builds builds, const Methods *methods) {
    Arena *scratch = arena_create(arena);
    Sha256 hash = sha256_start();
    sha256_add_string(&hash, TAPER_VERSION);
    sha256_add_string(&hash, methods->each.items[0].model->stamp);
    sha256_add_string(&hash, builds.items[0]->prelude);
    Words flags = toolchain_flags(scratch, builds.items[0]->options.device);
    FOR_EACH (flag, flags)
        sha256_add_string(&hash, *flag);
    /* An entry also vouches that these were found equal. */
    FOR_EACH (twins, methods->twins)
        sha256_add_string(&hash, twins->second->name);
    FOR_EACH (build, builds) {
        const Digest *recipes = build_recipes(scratch, *build, methods);
        const Buffers *lists[] = {&(*build)->plan->kept, &(*build)->plan->state};
        for (int i = 0; i < COUNT_OF(lists); i++) {
            add_integer(&hash, lists[i]->count);
            FOR_EACH (buffer, *lists[i])
                sha256_add_string(&hash, recipes[(*buffer)->id].hex);
        }
    }
    arena_free(scratch);
    return sha256_finish(hash);
}
