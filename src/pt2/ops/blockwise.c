/* Quantization by blocks: torchao's affine operators, and the older ones for tokens, groups and
 * embeddings. Each rounds where its Python source does. */
#include "graph/blocks.h"
#include "pt2/ops/codes.h"
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

#include <inttypes.h>

/* A scale or zero point, shaped to broadcast against the blocks. */
static Node *for_each_block(const Blocks *blocks, Node *values, const char *noun) {
    Shape shape = blocks_grid(blocks);
    Graph *graph = values->graph;
    if (!graph_assume_eq(graph, shape_count(&values->type.shape), shape_count(&shape)))
        reject("it needs a %s for each of %" PRId64 " blocks, and is given %s", noun,
               expr_hint(shape_count(&shape)), type_describe(graph->arena, &values->type));
    return op_reshape(values, shape);
}

static Quantization quantization_for(Call *call, const Blocks *blocks, DType dtype) {
    Quantization q = arg_code_range(call, dtype);
    Node *scale = arg_tensor(call, "scale|scales");
    Node *zero_point = arg_optional_tensor(call, "zero_point|zero_points");
    if (!is_float(dtype_of(scale)))
        unsupported("its scales are not floats");
    q.scale = for_each_block(blocks, scale, "scale");
    q.zero_point = zero_point ? for_each_block(blocks, zero_point, "zero point") : NULL;
    arg_ignore(call, "dtype|input_dtype|output_dtype");
    return q;
}

static Node *promoted(Op op, Node *a, Node *b) {
    DType dtype = promote_types(dtype_of(a), dtype_of(b));
    return op_binary(op, op_cast(a, dtype), op_cast(b, dtype));
}

/* The graph's operators take none that lies between two codes. Those that turn out to be whole
 * numbers are found later, by pass_recognize_quantization. */
static bool has_real_zero(const Quantization *q) {
    return q->zero_point && is_float(dtype_of(q->zero_point));
}

static Node *in_steps(Node *x, Node *scale) {
    return promoted(OP_mul, x, op_div(op_like(scale, 1), scale));
}

static Node *plus_zero_point(Node *steps, const Quantization *q) {
    return q->zero_point ? promoted(OP_add, steps, q->zero_point) : steps;
}

static Node *quantize_affine(Call *call) {
    Node *x = arg_self(call);
    Blocks blocks = blocks_of(x, arg_shape(call, "block_size"));
    Quantization q = quantization_for(call, &blocks, recorded_dtype(call));
    DType dtype = promote_types(dtype_of(x), dtype_of(q.scale));
    Node *codes;
    if (has_real_zero(&q) || is_half(dtype_of(q.scale))) {
        Node *steps = plus_zero_point(op_unary(OP_rint, in_steps(blocks.split, q.scale)), &q);
        codes = op_cast(op_clamp(steps, (double)q.least, (double)q.most), q.dtype);
    } else {
        codes = quantize_blocks(op_cast(blocks.split, dtype), blocks.within, q);
    }
    return op_reshape(codes, x->type.shape);
}

static Node *dequantize_affine(Call *call) {
    Node *codes = arg_self(call), *values;
    Blocks blocks = blocks_of(codes, arg_shape(call, "block_size"));
    Quantization q = quantization_for(call, &blocks, dtype_of(codes));
    DType real = recorded_dtype(call);
    if (has_real_zero(&q)) {
        Node *steps = op_sub(op_cast(blocks.split, real), op_cast(q.zero_point, real));
        values = op_cast(promoted(OP_mul, steps, q.scale), real);
    } else {
        values = dequantize_blocks(blocks.split, blocks.within, q, real);
    }
    return op_reshape(without_gradient(call, values), codes->type.shape);
}

enum { TOKENS, GROUPS };

static Blocks older_blocks(Call *call, Node *x) {
    if (call->variant == TOKENS)
        return blocks_of_rows(x, NULL);
    enum { DEFAULT_GROUP_SIZE = 128 };
    Expr size = arg_size(call, "group_size", fixed(DEFAULT_GROUP_SIZE));
    bool is_whole_row = rank_of(x) && expr_hint(size) > expr_hint(extent_of(x, -1));
    return blocks_of_rows(x, is_whole_row ? NULL : &size);
}

/* These add the zero point before they round, which sends a tie the other way if it is odd. */
static Node *quantize_older(Call *call) {
    Node *x = arg_self(call);
    Blocks blocks = older_blocks(call, x);
    Quantization q = quantization_for(call, &blocks, recorded_dtype(call));
    Scalar zero;
    Node *codes;
    if (q.zero_point && node_is_constant(op_cast(q.zero_point, F64), &zero) && zero.real == 0 &&
        dtype_of(narrowest_scale(q.scale)) == F32) {
        q.scale = narrowest_scale(q.scale);
        codes = quantize_blocks(widened(blocks.split), blocks.within, q);
    } else {
        codes = round_to_codes(plus_zero_point(in_steps(blocks.split, q.scale), &q), q);
    }
    return op_reshape(codes, x->type.shape);
}

/* PyTorch takes a zero point of 8 bits off in 8 bits. */
static bool difference_may_wrap(const Quantization *q) {
    return q->zero_point && dtype_of(q->zero_point) == q->dtype &&
           (q->dtype == U8 || (q->dtype == I8 && q->most - q->least > INT8_MAX));
}

static Node *older_values(const Blocks *blocks, Quantization q, DType real) {
    if (has_real_zero(&q) || difference_may_wrap(&q))
        return op_cast(promoted(OP_mul, promoted(OP_sub, blocks->split, q.zero_point), q.scale),
                       real);
    DType product = is_half(dtype_of(q.scale)) ? dtype_of(q.scale) : real;
    if (real == F32)
        q.scale = narrowest_scale(q.scale);
    return op_cast(dequantize_blocks(blocks->split, blocks->within, q, product), real);
}

static Node *dequantize_older(Call *call) {
    Node *codes = arg_self(call);
    Blocks blocks = older_blocks(call, codes);
    Quantization q = quantization_for(call, &blocks, dtype_of(codes));
    Node *values = older_values(&blocks, q, recorded_dtype(call));
    return op_reshape(without_gradient(call, values), codes->type.shape);
}

/* Each code is stored less the least. Of two in a byte the first lies high, and of four, low. */
static Node *unpacked(Node *bytes, int bits) {
    if (dtype_of(bytes) != U8)
        reject("packed codes must be uint8");
    Graph *graph = bytes->graph;
    int count = 8 / bits;
    Node *place = op_cast(op_iota(graph, fixed(count)), I32);
    place = bits == 4 ? op_sub(op_like(place, 1), place) : place;
    Node *wide = op_unsqueeze(op_cast(bytes, I32), rank_of(bytes));
    wide = op_binary(OP_shift_right, wide, op_mul(place, op_like(place, bits)));
    wide = op_binary(OP_bit_and, wide, op_like(wide, (1 << bits) - 1));
    Node *codes = op_cast(op_sub(wide, op_like(wide, 1 << (bits - 1))), I8);
    return join_axes(codes, rank_of(codes) - 2, rank_of(codes));
}

static Node *rows_of(Node *table, const Node *codes, Node *index, const char *noun) {
    if (rank_of(table) < 1 || rank_of(table) > 2 ||
        !graph_assume_eq(table->graph, extent_of(table, 0), extent_of(codes, 0)))
        reject("its %s are %s, which does not fit a table of %s", noun,
               type_describe(table->graph->arena, &table->type),
               type_describe(table->graph->arena, &codes->type));
    return op_take(rank_of(table) == 1 ? op_unsqueeze(table, 1) : table, 0, index, false);
}

/* ExecuTorch's, whose variant is the bits of a code. Only the rows that are picked are unpacked. */
static Node *embedding(Call *call) {
    Node *table = arg_self(call), *index = arg_as(call, "indices", I64);
    if (rank_of(table) != 2)
        reject("its table must be a matrix");
    Node *codes = op_take(table, 0, index, false);
    codes = call->variant < 8 ? unpacked(codes, call->variant) : codes;
    Node *scales = rows_of(arg_tensor(call, "weight_scales"), table, index, "scales");
    Node *zeros = arg_optional_tensor(call, "weight_zero_points");
    if (expr_hint(extent_of(scales, -1)) < 1 || !is_float(dtype_of(scales)))
        reject("it needs at least one scale for each row, as a float");
    Expr size = expr_div(extent_of(codes, -1), extent_of(scales, -1));
    Blocks blocks = blocks_of_rows(codes, &size);
    Quantization q = arg_code_range(call, dtype_of(codes));
    q.scale = for_each_block(&blocks, scales, "scale");
    if (zeros)
        q.zero_point =
            for_each_block(&blocks, rows_of(zeros, table, index, "zero points"), "zero point");
    arg_ignore(call, "dtype");
    Node *values = older_values(&blocks, q, recorded_dtype(call));
    return op_reshape(without_gradient(call, values), codes->type.shape);
}

const Operator blockwise_operators[] = {
    {"torchao.quantize_affine.default", quantize_affine, 0, 0},
    {"torchao.dequantize_affine.default", dequantize_affine, 0, 0},
    {"quantized_decomposed.quantize_per_token.default", quantize_older, TOKENS, 0},
    {"quantized_decomposed.dequantize_per_token.default", dequantize_older, TOKENS, 0},
    {"quantized_decomposed.quantize_per_channel_group.default", quantize_older, GROUPS, 0},
    {"quantized_decomposed.dequantize_per_channel_group.default", dequantize_older, GROUPS, 0},
    {"quantized_decomposed.embedding_byte.default quantized_decomposed.embedding_byte.dtype",
     embedding, 8, 0},
    {"quantized_decomposed.embedding_4bit.default quantized_decomposed.embedding_4bit.dtype",
     embedding, 4, 0},
    {"quantized_decomposed.embedding_2bit.default quantized_decomposed.embedding_2bit.dtype",
     embedding, 2, 0},
    {0},
};
