/* Scaled dot-product attention, under each of its kernels' names. */
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

#include <math.h>

/* The public function turns a bool mask into one to add. The math kernel adds it as it is. */
enum { ADDS_ANY_MASK = 1 };

/* x, broadcast over `batch`, with those axes joined and the heads and the matrix as they are. */
static Node *with_four_axes(Node *x, Shape batch, Shape rest) {
    return join_axes(op_broadcast(x, shape_join(batch, rest)), 0, batch.rank);
}

static Shape last_three(const Node *x) {
    return shape_part(&x->type.shape, rank_of(x) - 3, rank_of(x));
}

static Node *attention(Call *call) {
    Graph *graph = call->graph;
    Node *in[] = {arg_tensor(call, "query"), arg_tensor(call, "key"), arg_tensor(call, "value")};
    Node *mask = arg_optional_tensor(call, "attn_mask|attn_bias");
    arg_ignore(call, "return_debug_mask|compute_log_sumexp|enable_gqa");
    int rank = 2;
    Shape batch = {0};
    for (int i = 0; i < 3; i++) {
        last_axes(2, rank_of(in[i]));
        rank = rank_of(in[i]) > rank ? rank_of(in[i]) : rank;
        in[i] = rank_of(in[i]) == 2 ? op_unsqueeze(in[i], 0) : in[i];
        Shape own = shape_part(&in[i]->type.shape, 0, rank_of(in[i]) - 3);
        batch = shape_broadcast(graph, &batch, &own);
    }
    Shape q = last_three(in[0]), k = last_three(in[1]), v = last_three(in[2]);
    k.dim[0] = v.dim[0] = expr_is(k.dim[0], 1) ? v.dim[0] : k.dim[0];
    q.dim[0] = expr_is(q.dim[0], 1) ? k.dim[0] : q.dim[0];
    if (mask && (dtype_of(mask) != BOOL || call->variant == ADDS_ANY_MASK))
        mask = op_cast(mask, dtype_of(in[0]));
    if (mask)
        mask = with_four_axes(mask, batch, SHAPE(q.dim[0], q.dim[1], k.dim[1]));

    Attributes at = {.attention = {.dropout_rate = arg_real(call, "dropout_p", 0),
                                   .causal = arg_bool(call, "is_causal", false),
                                   .zero_empty = true,
                                   .source_rate = call->source.dropout_rate}};
    at.attention.scale = arg_is_given(call, "scale") ? arg_real(call, "scale", 1)
                                                     : 1 / sqrt((double)pin_size(call, q.dim[2]));
    Node *query = with_four_axes(in[0], batch, q), *key = with_four_axes(in[1], batch, k);
    Node *y = op_make(OP_attention, at, query, key, with_four_axes(in[2], batch, v), mask);
    Shape shape = shape_join(batch, last_three(y));
    return op_reshape(y, shape_part(&shape, shape.rank - rank, shape.rank));
}

/* Flash attention aligns a causal mask with the last key, where the others take the first. */
static Node *flash_attention(Call *call) {
    Node *y = attention(call);
    if (arg_bool(call, "is_causal", false) &&
        !graph_assume_eq(call->graph, extent_of(y, -2), extent_of(arg_tensor(call, "key"), -2)))
        unsupported("it is causal, with more or fewer queries than keys");
    return y;
}

const Operator attention_operators[] = {
    {"scaled_dot_product_attention "
     "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention "
     "_scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable",
     attention, 0, AUTOCASTS},
    {"_scaled_dot_product_attention_math", attention, ADDS_ANY_MASK, AUTOCASTS},
    {"_scaled_dot_product_flash_attention", flash_attention, 0, AUTOCASTS},
    {0},
};
