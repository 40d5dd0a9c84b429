#include "passes/caches.h"

#include "graph/build.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

#include <inttypes.h>
#include <string.h>

/* Far more nodes than lie between a cache and its attention, or a counter and its positions. */
enum { SEARCH_STEPS = 64 };

/* A buffer whose update is one scatter, between permutations. */
typedef struct {
    const Node *buffer, *scatter, *value;
} Cache;

typedef LIST(Cache) Caches;

static const Node *before_permutes(const Node *x) {
    while (x->op == OP_permute)
        x = x->inputs[0];
    return x;
}

/* Marks what the first products of attention, written out or not, take keys or values from. */
static bool *find_attended(Arena *arena, const Graph *graph) {
    bool *attended = NEW_ARRAY(arena, bool, graph->nodes.count), has_softmax = false;
    FOR_EACH (node, graph->nodes)
        has_softmax |= (*node)->op == OP_softmax;
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        if (node->op == OP_attention)
            attended[node->inputs[1]->id] = attended[node->inputs[2]->id] = true;
        else if (node->op == OP_matmul && has_softmax && rank_of(node) > 2)
            attended[node->inputs[1]->id] = true;
        else if (attended[id] && (is_view(node->op) || node->op == OP_cast || node->op == OP_mul))
            for (int i = 0; i < node->input_count; i++)
                attended[node->inputs[i]->id] = true;
    }
    return attended;
}

/* Whether sums alone make it of inputs, buffers and counts. A ring's positions wrap, which takes a
 * remainder or a comparison. */
static bool counts_on(const Node *x, int *steps) {
    bool is_sum = is_view(x->op) || x->op == OP_add || x->op == OP_sub || x->op == OP_cast ||
                  x->op == OP_where;
    if (--*steps < 0 || is_float(dtype_of(x)) || (x->input_count && !is_sum))
        return false;
    for (int i = 0; i < x->input_count; i++)
        if (!counts_on(x->inputs[i], steps))
            return false;
    return true;
}

static Caches find_caches(Arena *arena, const Graph *graph) {
    Caches caches = {0};
    const bool *attended = graph->updates.count ? find_attended(arena, graph) : NULL;
    FOR_EACH (update, graph->updates) {
        const Node *scatter = before_permutes(update->value);
        if (scatter->op == OP_scatter && scatter->input_count == 3 && attended[scatter->id] &&
            scatter->at->indexing.combine == COMBINE_REPLACE &&
            before_permutes(scatter->inputs[0]) == update->target &&
            counts_on(scatter->inputs[2], &(int){SEARCH_STEPS}))
            PUSH(arena, caches, (Cache){update->target, scatter, update->value});
    }
    return caches;
}

bool graph_has_cache(Arena *arena, const Graph *graph) {
    Arena *scratch = arena_create(arena);
    bool has = find_caches(scratch, graph).count;
    arena_free(scratch);
    return has;
}

/* ---- Room ---- */

typedef struct {
    Caches caches;
    bool spares_state;
    Node *is_full; /* any of them, in the new graph */
} Checker;

/* Those of one size share an assertion, and so a kernel. */
static void assert_room(Rewrite *rewrite) {
    Checker *checker = rewrite->context;
    Graph *graph = rewrite->to;
    const char *layer = graph->layer;
    Node *overflows = NULL;
    for (int i = 0; i < checker->caches.count; i++) {
        const Node *scatter = checker->caches.items[i].scatter;
        Expr room = extent_of(scatter, 0);
        graph->layer = overflows ? graph->layer : scatter->layer;
        Node *positions = rewrite_ahead(rewrite, scatter->inputs[2]);
        Node *is_past = op_binary(OP_le, op_extent(graph, room), positions);
        Axes all = AXIS(rank_of(is_past)) - 1;
        is_past = op_drop_axes(op_reduce(OP_max, is_past, all), all);
        overflows = overflows ? op_binary(OP_bit_or, overflows, is_past) : is_past;
        if (i + 1 < checker->caches.count &&
            expr_same(extent_of(checker->caches.items[i + 1].scatter, 0), room))
            continue;
        graph_add_assertion(graph, overflows,
                            string_format(graph->arena,
                                          "the KV cache is full, as it holds %" PRId64
                                          " tokens; reset the state, or export a longer cache",
                                          room.constant));
        checker->is_full =
            checker->is_full ? op_binary(OP_bit_or, checker->is_full, overflows) : overflows;
        overflows = NULL;
    }
    graph->layer = layer;
}

static Node *check_node(Rewrite *rewrite, const Node *old, Node **inputs) {
    Checker *checker = rewrite->context;
    if (!checker->is_full) {
        assert_room(rewrite);
        return rewrite->mapped[old->id];
    }
    FOR_EACH (cache, checker->caches)
        if (cache->scatter == old && checker->spares_state)
            inputs[2] =
                op_where(checker->is_full, op_extent(rewrite->to, extent_of(old, 0)), inputs[2]);
    return NULL;
}

Graph *pass_check_caches(Graph *graph, bool spares_state) {
    Checker checker = {find_caches(graph->arena, graph), .spares_state = spares_state};
    if (!checker.caches.count)
        return graph;
    Graph *result = graph_rewrite(graph, check_node, &checker);
    FOR_EACH (update, result->updates)
        if (spares_state && before_permutes(update->value)->op != OP_scatter)
            update->value = op_where(checker.is_full, update->target, update->value);
    return result;
}

/* ---- Fewer bits ---- */

/* What stands for a node on the way from a buffer to its update. */
typedef struct {
    Node *values, *scales; /* no scales for float16 */
} Narrow;

typedef struct {
    int bits;
    bool *is_on_way; /* by old id, as is the next */
    Narrow *narrow;
} Narrower;

static void read_zeros(const Storage *storage, void *destination) {
    memset(destination, 0, (size_t)storage->bytes);
}

static Node *empty_buffer(Graph *graph, const Weight *like, const char *suffix, DType dtype,
                          int64_t width) {
    Tensor tensor = {.dtype = dtype, .rank = like->rank};
    memcpy(tensor.shape, like->shape, sizeof tensor.shape);
    tensor.shape[like->rank - 1] = width;
    Weight *weight = weight_of_tensor(
        graph->arena, string_format(graph->arena, "%s%s", like->name, suffix), &tensor);
    weight->storage = arena_copy(
        graph->arena, &(Storage){tensor_bytes(&tensor), .read = read_zeros}, 1, sizeof(Storage));
    weight->role = like->role;
    weight->unlisted = like->unlisted;
    return op_weight(graph, weight);
}

static Narrow narrow_buffer(const Narrower *narrower, Graph *graph, const Weight *weight) {
    int64_t width = weight->shape[weight->rank - 1];
    if (narrower->bits == 16)
        return (Narrow){.values = empty_buffer(graph, weight, "", F16, width)};
    return (Narrow){empty_buffer(graph, weight, "", I8, width),
                    empty_buffer(graph, weight, "_scales", F32, 1)};
}

static Narrow narrow_rows(const Narrower *narrower, Node *x) {
    static const double LEAST_PEAK = 1e-30, LARGEST_F16 = 65504;
    if (narrower->bits == 16)
        return (Narrow){.values = op_cast(op_clamp(x, -LARGEST_F16, LARGEST_F16), F16)};
    x = widened(x);
    Node *peaks = op_reduce(OP_max, op_unary(OP_abs, x), AXIS(rank_of(x) - 1));
    Node *scales =
        op_div(op_binary(OP_maximum, peaks, op_like(x, LEAST_PEAK)), op_like(x, INT8_MAX));
    return (Narrow){op_cast(op_cast(op_unary(OP_rint, op_div(x, scales)), I32), I8), scales};
}

static Node *step_like(const Node *old, Node *x, Node *rows, Node *const *inputs) {
    if (!x)
        return NULL;
    return old->op == OP_permute
               ? op_make_from(old->op, old->at, 1, &x)
               : op_make_from(old->op, old->at, 3, (Node *[]){x, rows, inputs[2]});
}

static Node *narrow_node(Rewrite *rewrite, const Node *old, Node **inputs) {
    const Narrower *narrower = rewrite->context;
    if (!narrower->is_on_way[old->id])
        return NULL;
    Narrow *own = &narrower->narrow[old->id];
    if (old->op == OP_weight) {
        *own = narrow_buffer(narrower, rewrite->to, old->at->weight);
    } else {
        Narrow before = narrower->narrow[old->inputs[0]->id];
        Narrow rows = old->op == OP_scatter ? narrow_rows(narrower, inputs[1]) : (Narrow){0};
        *own = (Narrow){step_like(old, before.values, rows.values, inputs),
                        step_like(old, before.scales, rows.scales, inputs)};
    }
    Node *wide = op_cast(own->values, F32);
    return op_cast(own->scales ? op_mul(wide, own->scales) : wide, dtype_of(old));
}

static bool is_all_zero(Arena *arena, const Weight *weight) {
    Arena *scratch = arena_create(arena);
    Tensor values = weight_read(scratch, weight);
    size_t count = (size_t)tensor_bytes(&values);
    const char *bytes = values.data;
    bool zeros = !count || (!bytes[0] && memcmp(bytes, bytes + 1, count - 1) == 0);
    arena_free(scratch);
    return zeros;
}

static const char *narrowing_obstacle(Arena *arena, const Cache *cache, int bits) {
    for (const Node *x = cache->value; bits == 8 && x != cache->buffer; x = x->inputs[0])
        if (x->op == OP_permute && x->at->order[rank_of(x) - 1] != rank_of(x) - 1)
            return "its last axis is not that of a head's columns";
    return is_all_zero(arena, cache->buffer->at->weight) ? NULL : "it does not start empty";
}

Graph *pass_narrow_caches(Graph *graph, int bits) {
    Arena *arena = graph->arena;
    Caches caches = find_caches(arena, graph);
    if (!caches.count || bits > 16)
        return graph;
    Narrower narrower = {bits, NEW_ARRAY(arena, bool, graph->nodes.count),
                         NEW_ARRAY(arena, Narrow, graph->nodes.count)};
    Graph rest = *graph;
    memset(&rest.updates, 0, sizeof rest.updates);
    memset(&rest.outputs, 0, sizeof rest.outputs);
    FOR_EACH (output, graph->outputs)
        PUSH(arena, rest.outputs, *output);
    LIST(Note) notes = {0};
    FOR_EACH (cache, caches) {
        DType dtype = dtype_of(cache->buffer);
        if (dtype != F32 && !(is_half(dtype) && bits == 8))
            continue;
        const char *obstacle = narrowing_obstacle(arena, cache, bits);
        if (obstacle)
            PUSH(arena, notes, (Note){cache->scatter->layer, obstacle});
        for (const Node *x = cache->value; !obstacle && x; x = input_of(x, 0))
            narrower.is_on_way[x->id] = true;
    }
    /* The narrow updates are added afterwards. Until then, outputs keep their nodes alive. */
    FOR_EACH (update, graph->updates)
        if (narrower.is_on_way[update->target->id])
            PUSH(arena, rest.outputs, (Port){"cache", update->value});
        else
            PUSH(arena, rest.updates, *update);
    Graph *result = graph_rewrite(&rest, narrow_node, &narrower);
    result->outputs.count = graph->outputs.count;
    FOR_EACH (cache, caches) {
        Narrow from = narrower.narrow[cache->buffer->id], to = narrower.narrow[cache->value->id];
        if (from.values)
            graph_add_update(result, from.values, to.values);
        if (from.scales)
            graph_add_update(result, from.scales, to.scales);
    }
    FOR_EACH (note, notes) {
        result->layer = note->layer;
        graph_note(result, "its KV cache keeps its dtype, since %s", note->text);
    }
    result->layer = "";
    return result;
}
