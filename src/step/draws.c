#include "step/draws.h"

#include "autograd/rules.h"
#include "data/random.h"
#include "graph/loops.h"
#include "graph/rewrite.h"

#include <inttypes.h>
#include <math.h>

/* Keeps these keys apart from others that are made of the same seed. */
enum { DROPOUT_STREAM = 0xd0 };

void draw_key(uint64_t seed, uint64_t batch, uint64_t layer, int32_t key[2]) {
    uint64_t bits = random_bits(random_bits(random_bits(seed, DROPOUT_STREAM), batch), layer);
    key[0] = (int32_t)(uint32_t)bits;
    key[1] = (int32_t)(uint32_t)(bits >> 32);
}

static Node *word(const Node *x, int64_t bits) {
    return op_integer(x->graph, I32, bits);
}

/* The graph's shift keeps the sign, which the mask takes off again. */
static Node *high_bits(Node *x, int dropped) {
    return op_binary(OP_bit_and, op_binary(OP_shift_right, x, word(x, dropped)),
                     word(x, UINT32_MAX >> dropped));
}

static Node *stir(Node *x, int shift, uint32_t factor) {
    return op_mul(op_binary(OP_bit_xor, x, high_bits(x, shift)), word(x, factor));
}

typedef struct {
    const bool *needs_gradient;
    const Sharing *sharing; /* or NULL */
    uint64_t seed, *keys;   /* unless `keys` is NULL, it counts those that are buffers */
    const Node **twins;     /* by id: the same layer in the graph of the whole batch, if known */
} Drawer;

/* The axes that grow with the batch. Without a twin, the first is taken to. */
static Axes axes_of_samples(const Drawer *drawer, const Node *old) {
    const Node *twin = drawer->twins[old->id];
    Axes axes = 0;
    for (int axis = 0; twin && axis < rank_of(old); axis++)
        if (expr_hint(extent_of(twin, axis)) != expr_hint(extent_of(old, axis)))
            axes |= AXIS(axis);
    return twin ? axes : AXIS(0);
}

/* Odd steps, so that each word takes all its values before any comes again. */
static Node *add_moving_key(Graph *graph, uint64_t seed, uint64_t layer) {
    Tensor first = tensor_create(graph->arena, I32, 1, &(int64_t){2});
    draw_key(seed, 0, layer, first.data);
    Weight *weight = weight_of_tensor(
        graph->arena, string_format(graph->arena, "dropout key %" PRIu64, layer), &first);
    weight->role = WEIGHT_BUFFER;
    Node *key = op_weight(graph, weight), *place = op_cast(op_iota(graph, fixed(2)), I32);
    Node *step = op_add(word(key, 0x9e3779b9), op_mul(place, word(key, 0x3c6ef372)));
    graph_add_update(graph, key, op_add(key, step));
    return key;
}

static Node *add_key(const Drawer *drawer, Graph *graph) {
    if (graph_is_in_loop(graph)) /* Every turn would draw the same. */
        unsupported("it draws random numbers inside a loop; draw them for all turns before it");
    if (drawer->keys)
        return add_moving_key(graph, drawer->seed, (*drawer->keys)++);
    Type type = {I32, 0, SHAPE(fixed(drawer->sharing ? 3 : 2))};
    return graph_add_input(graph, "dropout key", type);
}

/* 24 random bits for each element. The key's second word enters between two rounds, so that the
 * draws of two keys are no shifted copies of one sequence. The factors are MurmurHash3's. */
static Node *draw_bits(Node *key, Shape shape, const Sharing *sharing, Axes samples) {
    Graph *graph = key->graph;
    Shape whole = shape, for_each_row = {.rank = shape.rank};
    for (int axis = 0; sharing && axis < shape.rank; axis++) {
        if (!(samples & AXIS(axis)))
            continue;
        for_each_row.dim[axis] =
            expr_div(expr_plus(shape.dim[axis], sharing->rows - 1), fixed(sharing->rows));
        whole.dim[axis] = expr_mul(for_each_row.dim[axis], fixed(sharing->all_rows));
    }
    Node *x = op_select(key, 0, fixed(0));
    for (int axis = 0; axis < shape.rank; axis++) {
        Shape inner = shape_part(&whole, axis + 1, shape.rank);
        Expr stride = shape_count(&inner);
        Node *places =
            op_cast(op_mul(op_iota(graph, shape.dim[axis]), op_extent(graph, stride)), I32);
        if (samples & AXIS(axis)) {
            Node *row_stride = op_extent(graph, expr_mul(for_each_row.dim[axis], stride));
            x = op_add(x, op_mul(op_select(key, 0, fixed(2)), op_cast(row_stride, I32)));
        }
        x = op_add(x, op_along(places, axis, shape.rank));
    }
    x = op_add(stir(stir(x, 16, 0x85ebca6b), 13, 0xc2b2ae35), op_select(key, 0, fixed(1)));
    return high_bits(stir(stir(x, 16, 0x85ebca6b), 13, 0xc2b2ae35), 8);
}

static Node *drop(const Drawer *drawer, const Node *old, Node *x, double rate, Axes shared) {
    if (rate == 0)
        return x;
    if (rate >= 1)
        return scaled_by(x, 0);
    Shape shape = x->type.shape;
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dim[axis] = shared & AXIS(axis) ? fixed(1) : shape.dim[axis];
    Axes samples = drawer->sharing ? axes_of_samples(drawer, old) & ~shared : 0;
    Node *kept = op_binary(OP_le, word(x, llround(ldexp(rate, 24))),
                           draw_bits(add_key(drawer, x->graph), shape, drawer->sharing, samples));
    return op_mul(x, only_where(kept, op_like(x, 1 / (1 - rate))));
}

/* The heads of one group of keys become more rows. */
static Node *by_groups(Node *x, const Node *keys) {
    Expr rows = expr_mul(expr_div(extent_of(x, 1), extent_of(keys, 1)), extent_of(x, 2));
    return op_reshape(x, SHAPE(extent_of(x, 0), extent_of(keys, 1), rows, extent_of(x, 3)));
}

static Node *write_out_attention(const Drawer *drawer, const Node *old, Node **in) {
    Graph *graph = in[0]->graph;
    DType dtype = is_half(dtype_of(old)) ? F32 : dtype_of(old);
    Node *q = op_cast(in[0], dtype), *k = op_cast(in[1], dtype), *mask = in[3];
    Shape shape = q->type.shape;
    shape.dim[3] = extent_of(k, 2);
    Node *scores = op_reshape(op_matmul(by_groups(q, k), op_transpose(k, 2, 3)), shape);
    Node *never = op_like(q, -INFINITY), *empty = NULL;
    scores = scaled_by(scores, old->at->attention.scale);
    if (mask)
        scores = dtype_of(mask) == BOOL ? op_where(mask, scores, never)
                                        : op_add(scores, op_cast(mask, dtype));
    if (old->at->attention.causal) {
        Node *query = op_along(op_iota(graph, shape.dim[2]), 0, 2);
        scores = op_where(op_binary(OP_le, op_iota(graph, shape.dim[3]), query), scores, never);
    }
    if (mask && old->at->attention.zero_empty) {
        empty = op_binary(OP_eq, op_reduce(OP_max, scores, AXIS(3)), never);
        scores = op_where(empty, op_like(q, 0), scores);
    }
    Node *weights =
        drop(drawer, old, op_on_axis(OP_softmax, scores, 3), old->at->attention.dropout_rate, 0);
    Node *y = op_reshape(op_matmul(by_groups(weights, k), op_cast(in[2], dtype)), old->type.shape);
    return op_cast(empty ? op_where(empty, op_like(q, 0), y) : y, dtype_of(old));
}

static Node *write_out(Rewrite *rewrite, const Node *old, Node **inputs) {
    const Drawer *drawer = rewrite->context;
    if (old->op == OP_dropout)
        return drop(drawer, old, inputs[0], old->at->dropout.training ? old->at->dropout.rate : 0,
                    old->at->dropout.shared);
    if (old->op == OP_attention &&
        (drawer->needs_gradient[old->id] || old->at->attention.dropout_rate > 0))
        return write_out_attention(drawer, old, inputs);
    return NULL;
}

typedef LIST(const Node *) Layers;

static Layers layers_that_may_draw(const Graph *graph) {
    const bool *live = graph_live_nodes(graph->arena, graph);
    Layers layers = {0};
    FOR_EACH (node, graph->nodes)
        if (live[(*node)->id] && ((*node)->op == OP_dropout || (*node)->op == OP_attention))
            PUSH(graph->arena, layers, *node);
    return layers;
}

static const Node **find_twins(const Graph *graph, const Graph *whole) {
    const Node **twins = NEW_ARRAY(graph->arena, const Node *, graph->nodes.count);
    Layers own = layers_that_may_draw(graph),
           other = whole ? layers_that_may_draw(whole) : (Layers){0};
    /* The objective's own come last, and have none. */
    for (int i = 0; own.count >= other.count && i < other.count; i++)
        if (rank_of(own.items[i]) == rank_of(other.items[i]) &&
            string_equal(own.items[i]->layer, other.items[i]->layer))
            twins[own.items[i]->id] = other.items[i];
    return twins;
}

Graph *write_out_draws(const Graph *graph, const GradientRequest *request, const Sharing *sharing) {
    Drawer drawer = {gradients_needed(graph->arena, graph, request), sharing,
                     .twins = sharing ? find_twins(graph, sharing->whole) : NULL};
    return graph_rewrite(graph, write_out, &drawer);
}

Graph *write_out_seeded_draws(const Graph *graph, uint64_t seed) {
    Drawer drawer = {NEW_ARRAY(graph->arena, bool, graph->nodes.count), .seed = seed,
                     .keys = &(uint64_t){0}};
    return graph_rewrite(graph, write_out, &drawer);
}
