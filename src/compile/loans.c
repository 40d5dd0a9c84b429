#include "compile/loans.h"

#include "compile/recipes.h"

#include <string.h>

/* The Loan of each buffer of the methods so far. */
typedef struct {
    Arena *arena;
    Map kept;  /* by recipe */
    Map state; /* by name */
} Offers;

static const Loan *find_state(const Offers *offers, const Buffer *buffer) {
    const Weight *own = buffer->weight;
    const Loan *loan = map_get(&offers->state, own->name);
    const Weight *other = loan ? loan->buffer->weight : own;
    if (own->dtype != other->dtype || own->rank != other->rank ||
        memcmp(own->shape, other->shape, (size_t)own->rank * sizeof *own->shape) != 0)
        unsupported("with these options it stores the buffer '%.300s' in another form than an "
                    "earlier model does, so they cannot share it",
                    own->name);
    return loan;
}

/* Marks what the kept buffers that are not borrowed are made of. A borrowed buffer is complete and
 * not ours to write. If a step would need otherwise, this cancels that loan and returns false. */
static bool find_needs(Arena *scratch, const Plan *plan, const Loan **loans, bool *needed,
                       bool *runs) {
    bool *is_unfinished = NEW_ARRAY(scratch, bool, plan->lowered->buffers.count), holds = true;
    FOR_EACH (buffer, plan->kept)
        needed[(*buffer)->id] = !loans[(*buffer)->id];
    for (int i = plan->prepare.count - 1; i >= 0; i--) {
        const Step *step = &plan->prepare.items[i];
        FOR_EACH (store, step->kernel->stores) {
            is_unfinished[(*store)->access.buffer->id] = true;
            runs[i] |= needed[(*store)->access.buffer->id];
        }
        for (int j = 0; runs[i] && j < step->kernel->buffers.count; j++) {
            int id = step->kernel->buffers.items[j]->id;
            if (loans[id] && is_unfinished[id]) {
                loans[id] = NULL;
                holds = false;
            }
            needed[id] = !loans[id];
        }
    }
    return holds;
}

/* Returns those that are needed, and adds the loans of the others to the plan. */
static Buffers keep_own(Arena *arena, Plan *plan, Buffers all, const Loan *const *loans,
                        const bool *needed) {
    Buffers own = {0};
    FOR_EACH (buffer, all) {
        const Loan *loan = loans[(*buffer)->id];
        if (loan)
            PUSH(arena, plan->loans, (Loan){*buffer, loan->lender, loan->id});
        else if (needed[(*buffer)->id])
            PUSH(arena, own, *buffer);
    }
    return own;
}

static void borrow(Arena *arena, Build *build, const Digest *recipes, const Offers *offers) {
    Arena *scratch = offers->arena;
    const Plan *whole = build->plan;
    const Loan **loans = NEW_ARRAY(scratch, const Loan *, whole->lowered->buffers.count);
    bool *needed = NEW_ARRAY(scratch, bool, whole->lowered->buffers.count);
    bool *runs = NEW_ARRAY(scratch, bool, whole->prepare.count);
    FOR_EACH (buffer, whole->kept)
        loans[(*buffer)->id] = map_get(&offers->kept, recipes[(*buffer)->id].hex);
    FOR_EACH (buffer, whole->state) {
        loans[(*buffer)->id] = find_state(offers, *buffer);
        needed[(*buffer)->id] = true;
    }
    while (!find_needs(scratch, whole, loans, needed, runs))
        continue;
    Plan *plan = NEW(arena, Plan);
    *plan = *whole;
    plan->recipes = recipes;
    plan->kept = keep_own(arena, plan, whole->kept, loans, needed);
    plan->state = keep_own(arena, plan, whole->state, loans, needed);
    plan->transient = keep_own(arena, plan, whole->transient, loans, needed);
    plan->prepare = (Steps){0};
    int launches = 0;
    for (int i = 0; i < build->launches.count; i++) {
        bool prepares = i < whole->prepare.count;
        if (prepares && runs[i])
            PUSH(arena, plan->prepare, whole->prepare.items[i]);
        if (!prepares || runs[i])
            build->launches.items[launches++] = build->launches.items[i];
    }
    build->launches.count = launches;
    build->tunables.count = 0; /* which knew the launches by their places */
    build->plan = plan;
    build->weight_bytes =
        plan_layout(&plan->kept, NULL, 1, NEW_ARRAY(scratch, Block, plan->kept.count));
}

static void offer(Map *offers, const char *key, const Buffer *buffer, int lender) {
    map_put(offers, key,
            arena_copy(offers->arena, &(Loan){buffer, lender, buffer->id}, 1, sizeof(Loan)));
}

Builds methods_build(Arena *arena, const Methods *methods, const CompileOptions *options) {
    bool are_several = methods->each.count > 1;
    if (are_several && options->mode == MODE_EXPORTED)
        unsupported("several models run together only in eval mode; load one of them by its name");
    Arena *scratch = arena_create(arena);
    Offers offers = {scratch, map_start(scratch), map_start(scratch)};
    Builds builds = {0};
    FOR_EACH (method, methods->each) {
        Blame blame;
        blame_push(&blame, "model", are_several ? method->model->name : NULL);
        CompileOptions own = *options;
        own.sizes = method->sizes;
        Build *build = build_create(arena, method->graph, &own);
        if (are_several) {
            const Digest *recipes = build_recipes(arena, build, methods);
            borrow(arena, build, recipes, &offers);
            FOR_EACH (buffer, build->plan->kept)
                offer(&offers.kept, recipes[(*buffer)->id].hex, *buffer, builds.count);
            FOR_EACH (buffer, build->plan->state)
                offer(&offers.state, (*buffer)->weight->name, *buffer, builds.count);
        }
        PUSH(arena, builds, build);
        blame_pop(&blame);
    }
    arena_free(scratch);
    return builds;
}
