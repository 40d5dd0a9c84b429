/* The quantized_decomposed operators, in the forms that torchao converts a model to. */
#include "pt2/export/spell.h"

#include "graph/quantize.h"

/* Import casts zero points to i32, and an input to its scales' dtype. */
static Node *before_cast(Node *node, DType from) {
    return node->op == OP_cast && dtype_of(node->inputs[0]) == from ? node->inputs[0] : node;
}

/* A value for each channel. Back ends look for it among the weights, so a constant becomes one; but
 * not beside scales that are computed, as groups' are, where it would outweigh the codes. */
static Node *for_each_channel(Listing *listing, const Node *node, Node *parameter, DType dtype,
                              const char *noun) {
    Expr channels = extent_of(node, (int)node->at->codes.axis);
    Node *vector = op_broadcast(op_cast(parameter, dtype), SHAPE(channels));
    Scalar value;
    bool is_computed =
        node->inputs[1]->op != OP_weight && !node_is_constant(node->inputs[1], &value);
    if (is_computed || !node_is_constant(vector, &value) || !expr_is_fixed(channels))
        return vector;
    void **slot = map_slot(&listing->made_weights, (int[]){node->id, dtype}, 2 * sizeof(int));
    if (*slot)
        return *slot;
    Tensor values = tensor_create(listing->arena, dtype, 1, &channels.constant);
    for (int64_t i = 0; i < channels.constant; i++)
        scalar_store(dtype, values.data, i, value);
    const Node *codes = node->inputs[0];
    const char *owner = codes->op == OP_weight ? codes->at->weight->name : "activation";
    Weight *weight = weight_of_tensor(listing->arena,
                                      string_format(listing->arena, "%s_%s", owner, noun), &values);
    weight->role = WEIGHT_BUFFER;
    *slot = op_weight(listing->graph, weight);
    return *slot;
}

Item *spell_quantization(Listing *listing, Node *node) {
    Quantization q = quantization_of(node, node->inputs);
    if (node->op == OP_fake_quantize)
        return spelled(listing, round_trip_of(node->inputs[0], &q).value);
    Node *zero_point = before_cast(q.zero_point, I64);
    Node *x = node->inputs[0];
    Given given[8] = {NODE("input", dtype_of(x) == F64 ? before_cast(x, F32) : x)};
    int count = 1;
    const char *form = "per_tensor.default";
    Scalar scale, zero;
    if (!is_per_tensor(&q)) {
        form = "per_channel.default";
        given[count++] =
            NODE("scales", for_each_channel(listing, node, q.scale, dtype_of(q.scale), "scale"));
        given[count++] =
            NODE("zero_points", for_each_channel(listing, node, zero_point, I64, "zero_point"));
        given[count++] = INT("axis", q.axis);
    } else if (node_is_constant(q.scale, &scale) && node_is_constant(zero_point, &zero)) {
        given[count++] = REAL("scale", scale.real);
        given[count++] = INT("zero_point", zero.integer);
    } else {
        form = "per_tensor.tensor";
        given[count++] = NODE("scale", q.scale);
        given[count++] = NODE("zero_point", zero_point);
    }
    given[count++] = INT("quant_min", q.least);
    given[count++] = INT("quant_max", q.most);
    given[count++] = DTYPE("dtype", q.dtype);
    if (node->op == OP_dequantize && dtype_of(node) != F32)
        given[count++] = DTYPE("*out_dtype", dtype_of(node));
    const char *target =
        string_format(listing->arena, "quantized_decomposed.%s_%s", op_info[node->op].name, form);
    return listing_call(listing, node->type, target, count, given);
}
