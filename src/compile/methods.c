#include "compile/methods.h"

#include "graph/rewrite.h"
#include "passes/passes.h"

#include <string.h>

/* A weight that a method's graph uses. */
typedef struct {
    int method;
    const Weight *weight;
    bool is_target;  /* of an update, if only in training */
    bool is_written; /* in inference */
} Use;

typedef LIST(Use *) Uses;

/* A union-find set of names and of the tensors that go by them. */
typedef struct Group {
    struct Group *parent;
    Uses uses;
    bool is_written;
} Group;

/* A weight's elements, as a map's key. */
typedef struct {
    int64_t storage[2], dtype, rank, offset, shape[MAX_RANK], strides[MAX_RANK];
} View;

typedef struct {
    Arena *arena, *scratch;
    Methods *methods;
    Uses uses;
    Map groups;        /* by name, and by view */
    Map *replacements; /* for each method, as pass_replace_weights takes them */
} Joiner;

static View view_of(const Weight *weight) {
    View view = {
        {(intptr_t)weight->storage, -1}, weight->dtype, weight->rank, .offset = weight->offset};
    memcpy(view.shape, weight->shape, (size_t)weight->rank * sizeof *view.shape);
    memcpy(view.strides, weight->strides, (size_t)weight->rank * sizeof *view.strides);
    return view;
}

/* Weights with the same are all but sure to be equal. */
static View likeness_of(const Weight *weight) {
    View view = view_of(weight);
    if (weight->storage->has_checksum) {
        view.storage[0] = weight->storage->checksum;
        view.storage[1] = weight->storage->bytes;
    }
    return view;
}

static bool are_same_view(View a, View b) {
    return memcmp(&a, &b, sizeof a) == 0;
}

static bool have_same_values(Arena *arena, const Weight *a, const Weight *b) {
    Arena *scratch = arena_create(arena);
    Tensor first = weight_read(scratch, a), second = weight_read(scratch, b);
    bool same = memcmp(first.data, second.data, (size_t)tensor_bytes(&first)) == 0;
    arena_free(scratch);
    return same;
}

static const Model *model_at(const Joiner *joiner, int method) {
    return joiner->methods->each.items[method].model;
}

static bool updates(const Graph *graph, const Weight *weight) {
    FOR_EACH (update, graph->updates)
        if (update->target->at->weight == weight)
            return true;
    return false;
}

static void find_uses(Joiner *joiner, int method) {
    Arena *scratch = joiner->scratch;
    const Graph *graph = model_at(joiner, method)->graph;
    const Graph *eval = pass_eval_mode(graph_copy(scratch, graph, NULL, NULL));
    const bool *live = graph_live_nodes(scratch, graph);
    FOR_EACH (node, graph->nodes) {
        if ((*node)->op != OP_weight || !live[(*node)->id])
            continue;
        const Weight *weight = (*node)->at->weight;
        Use use = {method, weight, updates(graph, weight), updates(eval, weight)};
        PUSH(scratch, joiner->uses, arena_copy(scratch, &use, 1, sizeof use));
    }
}

static Group *group_at(Joiner *joiner, const void *key, size_t bytes) {
    void **slot = map_slot(&joiner->groups, key, bytes);
    if (!*slot)
        *slot = NEW(joiner->scratch, Group);
    Group *group = *slot;
    while (group->parent)
        group = group->parent;
    return *slot = group;
}

/* Several models may name one storage of their archive, which ties nothing between them. */
static Group *group_of(Joiner *joiner, int method, const Weight *weight) {
    struct {
        int64_t method;
        View view;
    } key = {method, view_of(weight)};
    return group_at(joiner, &key, sizeof key);
}

static void group_by_names(Joiner *joiner) {
    for (int method = 0; method < joiner->methods->each.count; method++) {
        FOR_EACH (weight, model_at(joiner, method)->weights) {
            Group *named = group_at(joiner, (*weight)->name, strlen((*weight)->name));
            Group *tied = group_of(joiner, method, *weight);
            if (named != tied)
                tied->parent = named;
        }
    }
    FOR_EACH (use, joiner->uses) {
        Group *group = group_of(joiner, (*use)->method, (*use)->weight);
        PUSH(joiner->scratch, group->uses, *use);
        group->is_written |= (*use)->is_written;
    }
}

/* A weight that views a part of the state would not see it change. */
static void require_state_apart(Joiner *joiner, int method) {
    const Model *model = model_at(joiner, method);
    FOR_EACH (state, model->weights) {
        const Group *group = group_of(joiner, method, *state);
        for (int i = 0; group->is_written && i < joiner->uses.count; i++) {
            const Use *use = joiner->uses.items[i];
            if (use->method == method && weights_overlap(*state, use->weight) &&
                !are_same_view(view_of(*state), view_of(use->weight)))
                unsupported("the buffer '%.300s' is written, and in the model '%.100s' it shares "
                            "memory with '%.300s'",
                            (*state)->name, model->name, use->weight->name);
        }
    }
}

static const char *describe(Arena *arena, const Weight *weight) {
    Tensor tensor = {.dtype = weight->dtype, .rank = weight->rank};
    memcpy(tensor.shape, weight->shape, (size_t)weight->rank * sizeof *tensor.shape);
    return tensor_describe(arena, &tensor);
}

static void take_for_equal(Joiner *joiner, const Weight *first, const Weight *second) {
    if (first->storage != second->storage)
        PUSH(joiner->arena, joiner->methods->twins, (Twins){first, second});
}

static void require_same_state(Joiner *joiner, const Use *first, const Use *second) {
    static const char advice[] =
        "Models share a buffer that one of them writes by its name, so export them with the same "
        "tensor there, or give one another name";
    const Weight *a = first->weight, *b = second->weight;
    const char *one = model_at(joiner, first->method)->name;
    const char *other = model_at(joiner, second->method)->name;
    const char *a_type = describe(joiner->scratch, a), *b_type = describe(joiner->scratch, b);
    if (first->method == second->method)
        reject("the buffers '%.300s' and '%.300s' are two in the model '%.100s', and one tensor in "
               "another. %s",
               a->name, b->name, one, advice);
    if (!string_equal(a_type, b_type))
        reject("the buffer '%.300s' is %s in the model '%.100s', and %s in '%.100s'. %s", a->name,
               a_type, one, b_type, other, advice);
    if (are_same_view(likeness_of(a), likeness_of(b)))
        take_for_equal(joiner, a, b);
    else if (!have_same_values(joiner->scratch, a, b))
        reject("the buffer '%.300s' starts with other values in the model '%.100s' than in "
               "'%.100s'. %s",
               a->name, other, one, advice);
}

static void share(Joiner *joiner, const Uses *uses, bool is_written) {
    Weight *shared = arena_copy(joiner->arena, uses->items[0]->weight, 1, sizeof *shared);
    shared->is_shared = true;
    shared->is_written = is_written;
    FOR_EACH (use, *uses) {
        *map_slot(&joiner->replacements[(*use)->method], &(*use)->weight, sizeof(Weight *)) =
            shared;
        joiner->methods->each.items[(*use)->method].shares_state |= is_written;
    }
}

static void share_state(Joiner *joiner) {
    FOR_EACH (use, joiner->uses) {
        const Group *group = group_of(joiner, (*use)->method, (*use)->weight);
        const Uses *uses = &group->uses;
        if (!group->is_written || uses->count == 1 || *use != uses->items[0])
            continue;
        for (int i = 1; i < uses->count; i++)
            require_same_state(joiner, uses->items[i - 1], uses->items[i]);
        share(joiner, uses, true);
    }
}

static void share_frozen(Joiner *joiner) {
    Arena *scratch = joiner->scratch;
    Map by_likeness = map_start(scratch);
    LIST(Uses *) all = {0};
    FOR_EACH (use, joiner->uses) {
        if ((*use)->is_target || group_of(joiner, (*use)->method, (*use)->weight)->is_written)
            continue;
        View likeness = likeness_of((*use)->weight);
        Uses **alike = (Uses **)map_slot(&by_likeness, &likeness, sizeof likeness);
        if (!*alike)
            PUSH(scratch, all, *alike = NEW(scratch, Uses));
        PUSH(scratch, **alike, *use);
    }
    FOR_EACH (alike, all) {
        Use *const *uses = (*alike)->items;
        if (uses[0]->method == uses[(*alike)->count - 1]->method)
            continue;
        for (int i = 1; i < (*alike)->count; i++)
            take_for_equal(joiner, uses[0]->weight, uses[i]->weight);
        share(joiner, *alike, false);
    }
}

/* Whether it writes what none of its outputs shows, or has state as another method does. If it
 * shares none, its buffers are then likely to be misnamed. */
static bool seems_meant_to_share(const Joiner *joiner, int method) {
    bool writes = false, another_writes = false;
    FOR_EACH (use, joiner->uses) {
        writes |= (*use)->is_written && (*use)->method == method;
        another_writes |= (*use)->is_written && (*use)->method != method;
    }
    return writes &&
           (another_writes || !graph_has_state(joiner->scratch, model_at(joiner, method)->graph));
}

static void join(Arena *arena, Methods *methods) {
    int count = methods->each.count;
    Arena *scratch = arena_create(arena);
    Joiner joiner = {arena, scratch, methods, .groups = map_start(scratch),
                     .replacements = NEW_ARRAY(scratch, Map, count)};
    for (int i = 0; i < count; i++) {
        joiner.replacements[i] = map_start(scratch);
        find_uses(&joiner, i);
    }
    group_by_names(&joiner);
    for (int i = 0; i < count; i++)
        require_state_apart(&joiner, i);
    share_state(&joiner);
    share_frozen(&joiner);
    for (int i = 0; i < count; i++) {
        ModelMethod *method = &methods->each.items[i];
        Graph *graph = pass_replace_weights(graph_copy(arena, method->graph, NULL, NULL),
                                            &joiner.replacements[i]);
        if (!method->shares_state && seems_meant_to_share(&joiner, i))
            graph_note(graph,
                       "the model '%.100s' shares no state, since no other has a buffer by the "
                       "name of one that it writes",
                       method->model->name);
        method->graph = graph;
    }
    arena_free(scratch);
}

Methods methods_join(Arena *arena, Models models) {
    Methods methods = {0};
    FOR_EACH (model, models)
        PUSH(arena, methods.each, (ModelMethod){*model, .graph = (*model)->graph});
    if (models.count > 1 && !models.items[0]->manifest)
        join(arena, &methods);
    return methods;
}

Methods method_alone(Arena *arena, const Model *model, const Graph *graph) {
    Methods methods = {0};
    PUSH(arena, methods.each, (ModelMethod){model, .graph = graph});
    return methods;
}

void methods_require_mode(Arena *arena, const Methods *methods, Mode mode) {
    FOR_EACH (method, methods->each) {
        Blame blame;
        blame_push(&blame, "model", methods->each.count > 1 ? method->model->name : NULL);
        require_mode(arena, method->graph, mode);
        blame_pop(&blame);
    }
}

void methods_compare_twins(Arena *arena, const Methods *methods) {
    FOR_EACH (twins, methods->twins)
        if (!have_same_values(arena, twins->first, twins->second))
            unsupported("the weights '%.300s' and '%.300s' differ, though the archive gives them "
                        "one checksum; load its models one at a time",
                        twins->first->name, twins->second->name);
}
