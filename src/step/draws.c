#include "step/draws.h"

#include "autograd/rules.h"
#include "data/random.h"
#include "graph/loops.h"
#include "graph/rewrite.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* Keeps these keys apart from others that are made of the same seed. */
enum { DROPOUT_STREAM = 0xd0, RANDOM_STREAM = 0xd1 };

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

typedef LIST(const Node *) Layers;

typedef struct {
    const bool *needs_gradient;
    const Sharing *sharing; /* or NULL */
    uint64_t seed, *keys;   /* unless `keys` is NULL, it counts those that are buffers */
    const char *key_name;
    Layers waiting; /* the random nodes that have no key yet */
    Map site_keys;
    const Node **twins; /* by id: the same layer in the graph of the whole batch, if known */
    bool recomputes_scores;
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
static Node *add_moving_key(Graph *graph, const char *name, uint64_t seed, uint64_t layer) {
    Tensor first = tensor_create(graph->arena, I32, 1, &(int64_t){2});
    draw_key(seed, 0, layer, first.data);
    Weight *weight = weight_of_tensor(
        graph->arena, string_format(graph->arena, "%s %" PRIu64, name, layer), &first);
    weight->role = WEIGHT_BUFFER;
    Node *key = op_weight(graph, weight), *place = op_cast(op_iota(graph, fixed(2)), I32);
    Node *step = op_add(word(key, 0x9e3779b9), op_mul(place, word(key, 0x3c6ef372)));
    graph_add_update(graph, key, op_add(key, step));
    return key;
}

/* In a loop, the key's second word moves on with each turn. */
static Node *key_of_turn(Node *key) {
    Node *turn = op_turn_number(key->graph);
    if (!turn)
        return key;
    Node *is_second = compare_with(OP_eq, op_iota(key->graph, extent_of(key, 0)), 1);
    return op_add(key, only_where(is_second, op_mul(turn, word(key, 0x2545f491))));
}

static Node *add_key(const Drawer *drawer, Graph *graph) {
    if (drawer->keys)
        return add_moving_key(graph, drawer->key_name, drawer->seed, (*drawer->keys)++);
    Type type = {I32, 0, SHAPE(fixed(drawer->sharing ? 3 : 2))};
    return graph_add_input(graph, "key", type);
}

/* That word of each element, whose top 24 bits are random. The key's second word enters between two
 * rounds, so that the draws of two keys are no shifted copies of one sequence. The factors are
 * MurmurHash3's. */
static Node *draw_word(Node *key, uint32_t number, Shape shape, const Sharing *sharing,
                       Axes samples) {
    Graph *graph = key->graph;
    Shape whole = shape, for_each_row = {.rank = shape.rank};
    for (int axis = 0; sharing && axis < shape.rank; axis++) {
        if (!(samples & AXIS(axis)))
            continue;
        for_each_row.dim[axis] =
            expr_div(expr_plus(shape.dim[axis], sharing->rows - 1), fixed(sharing->rows));
        whole.dim[axis] = expr_mul(for_each_row.dim[axis], fixed(sharing->all_rows));
    }
    Node *x = op_add(op_select(key, 0, fixed(0)), word(key, (uint32_t)(number * 0x632be5abU)));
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
    Node *second = op_add(op_select(key, 0, fixed(1)), word(key, (uint32_t)(number * 0x7f4a7c15U)));
    x = op_add(stir(stir(x, 16, 0x85ebca6b), 13, 0xc2b2ae35), second);
    return stir(stir(x, 16, 0x85ebca6b), 13, 0xc2b2ae35);
}

/* The words that one random node draws from. */
typedef struct {
    const Node *old;
    Node *key;
    const Sharing *sharing;
    Axes samples;
    uint32_t taken;
} Stream;

/* From 1 to 31 for each element. */
static Node *draw_bits(Stream *stream, int count) {
    Node *x = draw_word(stream->key, stream->taken++, stream->old->type.shape, stream->sharing,
                        stream->samples);
    return high_bits(op_binary(OP_bit_xor, x, high_bits(x, 16)), 32 - count);
}

/* From 32 to 62, as an i64. */
static Node *draw_many_bits(Stream *stream, int count) {
    Node *high = op_cast(draw_bits(stream, count - 31), I64);
    Node *low = op_cast(draw_bits(stream, 31), I64);
    return op_add(op_binary(OP_shift_left, high, op_like(high, 31)), low);
}

/* Multiples of the dtype's spacing just below 1, so that none rounds up to 1. */
static Node *draw_uniform(Stream *stream, DType dtype) {
    int count = dtype == F64 ? 53 : dtype == F32 ? 24 : dtype == F16 ? 11 : 8;
    Node *bits = (dtype == F64 ? draw_many_bits : draw_bits)(stream, count);
    return op_cast(scaled_by(op_cast(bits, register_dtype(dtype)), ldexp(1, -count)), dtype);
}

/* Box and Muller's transform. */
static Node *draw_normal(Stream *stream, DType dtype) {
    Node *depth = op_unary(OP_log, taken_from(1, draw_uniform(stream, register_dtype(dtype))));
    Node *angle = scaled_by(draw_uniform(stream, register_dtype(dtype)), 2 * M_PI);
    return op_cast(op_mul(op_unary(OP_sqrt, scaled_by(depth, -2)), op_unary(OP_cos, angle)), dtype);
}

/* A short range is scaled to, which spares a division and favours no number by more than 2^-15. */
static Node *draw_integers(Stream *stream, Expr low, Expr high) {
    Graph *graph = stream->key->graph;
    Expr span = expr_sub(high, low);
    Node *count = op_extent(graph, span), *x;
    if (expr_high(span) <= 1 << 16) {
        x = op_mul(op_cast(draw_bits(stream, 31), I64), count);
        x = op_binary(OP_shift_right, x, op_like(x, 31));
    } else {
        x = draw_many_bits(stream, 62);
        if (expr_is_fixed(span) && span.constant > (int64_t)1 << 62)
            x = op_add(op_add(x, x), op_cast(draw_bits(stream, 1), I64));
        x = op_binary(OP_fmod, x, count);
    }
    return op_add(x, op_extent(graph, low));
}

static void **key_of_site(Drawer *drawer, const Node *random) {
    return map_slot(&drawer->site_keys, &random->at->random.site, sizeof(int64_t));
}

static Node *write_out_random(Rewrite *rewrite, const Node *old, Node **inputs) {
    Drawer *drawer = rewrite->context;
    FOR_EACH (node, drawer->waiting)
        if (!*key_of_site(drawer, *node))
            *key_of_site(drawer, *node) = add_key(drawer, rewrite->to);
    drawer->waiting.count = 0;
    if (old->op == OP_while)
        return op_while_with_turns(old->input_count, inputs);
    if (old->op != OP_random)
        return NULL;
    Stream stream = {old, key_of_turn(*key_of_site(drawer, old)), drawer->sharing,
                     .samples = drawer->sharing ? axes_of_samples(drawer, old) : 0};
    switch ((Distribution)old->at->random.distribution) {
    case DISTRIBUTION_UNIFORM: return draw_uniform(&stream, dtype_of(old));
    case DISTRIBUTION_NORMAL: return draw_normal(&stream, dtype_of(old));
    case DISTRIBUTION_INTEGERS:
        return draw_integers(&stream, old->at->random.low, old->at->random.high);
    }
    unreachable();
}

static int compare_sites(const void *a, const void *b) {
    int64_t first = (*(const Node *const *)a)->at->random.site;
    int64_t second = (*(const Node *const *)b)->at->random.site;
    return (first > second) - (first < second);
}

/* By site, since resizing changes the order of the nodes. */
static Layers random_nodes(const Graph *graph) {
    const bool *live = graph_live_nodes(graph->arena, graph);
    Layers nodes = {0};
    FOR_EACH (node, graph->nodes)
        if (live[(*node)->id] && (*node)->op == OP_random)
            PUSH(graph->arena, nodes, *node);
    if (nodes.count)
        qsort(nodes.items, (size_t)nodes.count, sizeof(Node *), compare_sites);
    return nodes;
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
    Node *threshold = word(x, llround(ldexp(rate, 24)));
    Node *drawn =
        draw_word(key_of_turn(add_key(drawer, x->graph)), 0, shape, drawer->sharing, samples);
    Node *kept = op_binary(OP_le, threshold, high_bits(drawn, 8));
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

static bool stores_scores(const Drawer *drawer, Graph *graph, const Node *attention) {
    const Node *mask = input_of(attention, 3);
    bool drops = attention->at->attention.dropout_rate > 0;
    if (!drawer->needs_gradient[attention->id] || !drawer->recomputes_scores)
        return drops || drawer->needs_gradient[attention->id];
    if (drops || (mask && drawer->needs_gradient[mask->id])) {
        graph_note(graph, "attention stores its scores, since %s",
                   drops ? "it has dropout" : "its mask needs a gradient");
        return true;
    }
    /* Without a result to store, no kernel finds the statistics. */
    return expr_low(extent_of(attention, 3)) == 0;
}

static Node *write_out(Rewrite *rewrite, const Node *old, Node **inputs) {
    const Drawer *drawer = rewrite->context;
    bool is_left = drawer->keys && old->op == OP_random;
    Node *drawn = is_left ? NULL : write_out_random(rewrite, old, inputs);
    if (old->op == OP_dropout)
        return drop(drawer, old, inputs[0], old->at->dropout.training ? old->at->dropout.rate : 0,
                    old->at->dropout.shared);
    if (old->op == OP_attention && stores_scores(drawer, rewrite->to, old))
        return write_out_attention(drawer, old, inputs);
    return drawn;
}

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
    own = random_nodes(graph);
    other = whole ? random_nodes(whole) : (Layers){0};
    for (int i = 0; other.count && i < own.count; i++) {
        const Node **twin =
            bsearch(&own.items[i], other.items, (size_t)other.count, sizeof(Node *), compare_sites);
        twins[own.items[i]->id] = twin && rank_of(*twin) == rank_of(own.items[i]) ? *twin : NULL;
    }
    return twins;
}

Graph *write_out_draws(const Graph *graph, const GradientRequest *request, const Sharing *sharing) {
    Drawer drawer = {gradients_needed(graph->arena, graph, request),
                     sharing,
                     .waiting = random_nodes(graph),
                     .site_keys = map_start(graph->arena),
                     .recomputes_scores = request->recomputes_scores,
                     .twins = sharing ? find_twins(graph, sharing->whole) : NULL};
    return graph_rewrite(graph, write_out, &drawer);
}

Graph *write_out_seeded_draws(const Graph *graph, uint64_t seed) {
    Drawer drawer = {NEW_ARRAY(graph->arena, bool, graph->nodes.count), .seed = seed,
                     .keys = &(uint64_t){0}, .key_name = "dropout key"};
    return graph_rewrite(graph, write_out, &drawer);
}

Graph *write_out_random_nodes(const Graph *graph, uint64_t seed, int rank) {
    Drawer drawer = {.seed = random_bits(random_bits(seed, RANDOM_STREAM), (uint64_t)rank),
                     .keys = &(uint64_t){0},
                     .key_name = "random key",
                     .waiting = random_nodes(graph),
                     .site_keys = map_start(graph->arena)};
    return graph_rewrite(graph, write_out_random, &drawer);
}
