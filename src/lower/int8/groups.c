/* Group-wise and per-token quantization: the linear layers and embeddings whose codes stay packed.
 * Layers that read one input, as Q, K and V do, become one product. */
#include "lower/int8/integers_internal.h"

#include "base/integer.h"
#include "graph/rewrite.h"
#include "lower/int8/coded.h"
#include "lower/int8/panels.h"

typedef struct Layer {
    const Node *node; /* a matmul or a gather */
    CodedMatrix weight, input;
    int64_t chunk;
    struct Layer *sibling; /* the next that shares its product */
    Node *result;          /* once that is made */
} Layer;

typedef struct {
    Integers integers; /* whose analysis is of the old graph */
    const Device *device;
    Layer **layers; /* by old id, or NULL */
    /* By a weight's dequantize: how many layers pack it, and the chunk of the first. */
    int *readers;
    int64_t *chunks;
    const char **obstacles; /* by old id */
} Grouper;

static const Node *before_views(const Node *x) {
    while (is_view(x->op))
        x = x->inputs[0];
    return x;
}

/* ---- Which layers ---- */

static const char *weight_obstacle(Grouper *pass, const Node *layer, const CodedMatrix *weight) {
    const Node *dequantize = weight->dequantize;
    if (dtype_of(layer) == F64)
        return "it works in float64";
    if (!traits_of(pass->integers.analysis, dequantize)->frozen)
        return "its weights change";
    if (dtype_of(dequantize->inputs[0]) != I8 ||
        !is_all_zero(&pass->integers, dequantize->inputs[2]))
        return "they are not signed codes with zero points of 0";
    if (has_groups(weight) && weight->group % SHORTEST_CHUNK)
        return "their groups are not a multiple of 8 long";
    return NULL;
}

static bool takes_input(Grouper *pass, const CodedMatrix *input) {
    const Node *x = input->dequantize;
    if (!x || (dtype_of(x->inputs[0]) != I8 && dtype_of(x->inputs[0]) != U8))
        return false;
    return !has_groups(input) ||
           (input->group % SHORTEST_CHUNK == 0 && dtype_of(x->inputs[0]) == I8 &&
            is_all_zero(&pass->integers, x->inputs[2]));
}

static int64_t chunk_for(const CodedMatrix *matrix, int64_t chunk) {
    return has_groups(matrix) ? gcd(matrix->group, chunk) : chunk;
}

/* One with a scale for each channel and another for its whole input is an exact i32 contraction. */
static bool needs_groups(const Grouper *pass, const Layer *layer) {
    const Node *x = layer->input.dequantize;
    if (has_groups(&layer->weight))
        return true;
    if (x)
        return rank_of(x->inputs[1]) || rank_of(x->inputs[2]);
    return coded_bits(&layer->weight) == 4 && pass->device->prepacks &&
           before_views(layer->node->inputs[0])->op != OP_dequantize;
}

static void add_layer(Arena *arena, Grouper *pass, Layer layer) {
    int id = layer.node->id, weight = layer.weight.dequantize->id;
    const char *obstacle = weight_obstacle(pass, layer.node, &layer.weight);
    if (obstacle) { /* Without groups, the next pass has its own say. */
        pass->obstacles[id] = has_groups(&layer.weight) ? obstacle : NULL;
        return;
    }
    pass->layers[id] = arena_copy(arena, &layer, 1, sizeof layer);
    if (!pass->readers[weight]++)
        pass->chunks[weight] = layer.chunk;
}

static void examine_matmul(Arena *arena, Grouper *pass, const Node *node) {
    Layer layer = {node, coded_weight(node), .input = coded_input(node)};
    if (!layer.weight.dequantize || traits_of(pass->integers.analysis, node)->frozen)
        return;
    if (!takes_input(pass, &layer.input))
        layer.input = (CodedMatrix){0};
    layer.chunk = chunk_for(&layer.input, chunk_for(&layer.weight, LONGEST_CHUNK));
    if (needs_groups(pass, &layer))
        add_layer(arena, pass, layer);
}

/* A tied table is read from its product's panels. */
static void examine_gather(Arena *arena, Grouper *pass, const Node *node) {
    Layer layer = {node, .weight = coded_table(node->inputs[0])};
    if (node->input_count != 2 || !layer.weight.dequantize)
        return;
    int64_t tied = pass->chunks[layer.weight.dequantize->id];
    layer.chunk = tied ? tied : chunk_for(&layer.weight, LONGEST_CHUNK);
    if (tied || has_groups(&layer.weight))
        add_layer(arena, pass, layer);
}

static void examine_conv(Grouper *pass, const Node *node) {
    const Node *weight = before_views(node->inputs[1]);
    if (weight->op == OP_dequantize &&
        expr_hint(shape_count(&weight->inputs[1]->type.shape)) > expr_hint(extent_of(node, 1)))
        pass->obstacles[node->id] = "a convolution cannot keep groups of codes";
}

static void link_sibling(Grouper *pass, Map *lasts, Layer *layer) {
    const Node *weight = layer->weight.dequantize;
    int64_t key[] = {layer->node->inputs[0]->id, layer->weight.group, coded_bits(&layer->weight),
                     dtype_of(before_views(weight->inputs[1]))};
    if (layer->node->op != OP_matmul || pass->readers[weight->id] > 1)
        return;
    Layer **last = (Layer **)map_slot(lasts, key, sizeof key);
    if (*last)
        (*last)->sibling = layer;
    *last = layer;
}

static bool find_layers(Arena *arena, Grouper *pass, const Graph *graph) {
    const bool *live = graph_live_nodes(arena, graph);
    for (int gathers = 0; gathers < 2; gathers++) {
        FOR_EACH (item, graph->nodes) {
            const Node *node = *item;
            if (live[node->id] && node->op == (gathers ? OP_gather : OP_matmul) &&
                !expr_is(shape_count(&node->type.shape), 0))
                (gathers ? examine_gather : examine_matmul)(arena, pass, node);
        }
    }
    Map lasts = map_start(arena);
    bool has_work = false;
    for (int id = 0; id < graph->nodes.count; id++) {
        if (live[id] && graph->nodes.items[id]->op == OP_conv)
            examine_conv(pass, graph->nodes.items[id]);
        has_work |= pass->layers[id] || pass->obstacles[id];
        if (pass->layers[id])
            link_sibling(pass, &lasts, pass->layers[id]);
    }
    return has_work;
}

/* ---- What they become ---- */

/* In 16 bits, if it was widened from those. */
static Node *narrowest(Node *scale) {
    if (scale->op == OP_cast && is_half(dtype_of(scale->inputs[0])))
        return scale->inputs[0];
    if (!is_view(scale->op))
        return op_cast(scale, F32);
    Node *input = narrowest(scale->inputs[0]);
    return graph_make(scale->graph, scale->op, 1, &input, scale->at);
}

/* A scale or a zero point, as [rows, groups]. */
static Node *by_group(Node *parameter, Expr rows, const CodedMatrix *matrix) {
    Shape shape = SHAPE(rows, fixed(matrix->depth / matrix->group));
    return rank_of(parameter) ? op_reshape(parameter, shape) : op_broadcast(parameter, shape);
}

/* PyTorch would take such codes as they are, and half a byte cannot. The test is prepared once. */
static void require_narrow_codes(Node *codes) {
    Axes all = AXIS(rank_of(codes)) - 1;
    Node *is_low = op_binary(OP_lt, op_reduce(OP_min, codes, all), op_like(codes, -8));
    Node *is_high = op_binary(OP_lt, op_like(codes, 7), op_reduce(OP_max, codes, all));
    graph_add_assertion(codes->graph, op_drop_axes(op_binary(OP_bit_or, is_low, is_high), all),
                        "its weights' codes do not all lie from quant_min to quant_max");
}

static bool is_unpacked(const Node *codes) {
    codes = before_views(codes);
    Scalar shift;
    for (int i = 0; codes->op == OP_concat && i < codes->input_count; i++)
        if (codes->inputs[i]->op != OP_shift_right ||
            !node_is_constant(codes->inputs[i]->inputs[1], &shift) || shift.integer != 4)
            return false;
    return codes->op == OP_concat;
}

static PackedMatrix packed_weight(Rewrite *rewrite, const Layer *layer) {
    Grouper *pass = rewrite->context;
    const CodedMatrix *weight = &layer->weight;
    Node *codes = rewrite_ahead(rewrite, weight->dequantize->inputs[0]);
    Node *scale =
        stored_scale(&pass->integers, rewrite_ahead(rewrite, weight->dequantize->inputs[1]));
    if (coded_bits(weight) == 4 && !is_unpacked(codes))
        require_narrow_codes(codes);
    Expr depth = fixed(weight->depth), rows = expr_div(shape_count(&codes->type.shape), depth);
    codes =
        weight->is_transposed ? op_transpose(codes, 0, 1) : op_reshape(codes, SHAPE(rows, depth));
    return (PackedMatrix){codes, by_group(narrowest(scale), rows, weight), coded_bits(weight),
                          layer->chunk};
}

static PackedMatrix joined_weights(Rewrite *rewrite, const Layer *first) {
    Arena *arena = rewrite->to->arena;
    LIST(Node *) codes = {0}, scales = {0};
    PackedMatrix joined = {0};
    bool is_mixed = false;
    for (const Layer *layer = first; layer; layer = layer->sibling) {
        joined = packed_weight(rewrite, layer);
        PUSH(arena, codes, joined.codes);
        PUSH(arena, scales, joined.scales);
        is_mixed |= dtype_of(joined.scales) != dtype_of(scales.items[0]);
    }
    for (int i = 0; is_mixed && i < scales.count; i++)
        scales.items[i] = op_cast(scales.items[i], F32);
    joined.codes = op_concat(codes.count, codes.items, 0);
    joined.scales = op_concat(scales.count, scales.items, 0);
    return joined;
}

/* A zero point's share of each sum is taken off afterwards. */
static Node *product_of_codes(Rewrite *rewrite, const CodedMatrix *input, Expr rows,
                              const PackedMatrix *w) {
    Grouper *pass = rewrite->context;
    const Node *old = input->dequantize;
    Node *codes = op_reshape(rewrite->mapped[old->inputs[0]->id], SHAPE(rows, fixed(input->depth)));
    Node *scale = stored_scale(&pass->integers, rewrite->mapped[old->inputs[1]->id]);
    Node *zero = op_cast(rewrite->mapped[old->inputs[2]->id], I32);
    scale = by_group(op_cast(scale, F32), rows, input);
    if (has_groups(input))
        return packed_product(pass->device, codes, scale, w);
    bool is_unsigned = dtype_of(codes) == U8;
    if (is_unsigned) {
        codes = op_cast(op_sub(op_cast(codes, I32), op_like(zero, 128)), I8);
        zero = op_sub(zero, op_like(zero, 128));
    }
    Node *y = packed_product(pass->device, codes, NULL, w);
    if (is_unsigned || !is_all_zero(&pass->integers, old->inputs[2]))
        y = op_sub(y, op_mul(by_group(op_cast(zero, F32), rows, input), packed_row_sums(w)));
    return op_mul(y, scale);
}

static void multiply(Rewrite *rewrite, Layer *first, Node *x) {
    const Grouper *pass = rewrite->context;
    PackedMatrix w = joined_weights(rewrite, first);
    Shape leading = shape_part(&x->type.shape, 0, rank_of(x) - 1);
    Expr rows = shape_count(&leading), start = fixed(0);
    Node *y =
        first->input.dequantize
            ? product_of_codes(rewrite, &first->input, rows, &w)
            : packed_product(pass->device,
                             op_reshape(op_cast(x, F32), SHAPE(rows, extent_of(x, -1))), NULL, &w);
    for (Layer *layer = first; layer; layer = layer->sibling) {
        Expr count = extent_of(layer->node, -1);
        layer->result = op_reshape(op_slice(y, 1, start, count, 1), layer->node->type.shape);
        start = expr_add(start, count);
    }
}

static Node *group_node(Rewrite *rewrite, const Node *old, Node **inputs) {
    const Grouper *pass = rewrite->context;
    Layer *layer = pass->layers[old->id];
    if (pass->obstacles[old->id])
        graph_note(rewrite->to, "this layer's quantized weights are floats in memory, because %s",
                   pass->obstacles[old->id]);
    if (!layer)
        return NULL;
    if (old->op == OP_gather) {
        PackedMatrix table = packed_weight(rewrite, layer);
        layer->result = packed_rows(pass->device, &table, inputs[1], old->at->indexing.wraps);
    } else if (!layer->result) {
        multiply(rewrite, layer, inputs[0]);
    }
    if (old->op == OP_matmul && !layer->input.dequantize &&
        before_views(old->inputs[0])->op == OP_dequantize)
        graph_note(rewrite->to,
                   "this quantized layer runs in float, because its input is not "
                   "8-bit with a scale for each row, or for groups with no zero point");
    return op_cast(layer->result, dtype_of(old));
}

const Graph *pack_groups(const Graph *graph, const Device *device) {
    Arena *scratch = arena_create(graph->arena);
    int count = graph->nodes.count;
    Grouper pass = {
        {.analysis = analysis_create(scratch, graph, graph), .scales = map_start(scratch)},
        device,
        NEW_ARRAY(scratch, Layer *, count),
        NEW_ARRAY(scratch, int, count),
        NEW_ARRAY(scratch, int64_t, count),
        NEW_ARRAY(scratch, const char *, count)};
    if (find_layers(scratch, &pass, graph))
        graph = graph_rewrite(graph, group_node, &pass);
    arena_free(scratch);
    return graph;
}
