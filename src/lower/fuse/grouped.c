/* The formula of `contract_groups`: a product over the chunks of the depth, whose first operand is
 * a product within one. */
#include "lower/fuse/fuser.h"

typedef struct {
    Fuser *fuser;
    const Node *node;
    Kernel *kernel;
} Grouping;

static Formula *applied(const Grouping *g, Op op, DType dtype, Formula *first, Formula *second) {
    Formula *formula = formula_create(g->fuser, g->kernel, FORMULA_APPLY, dtype);
    formula->op = op;
    formula->operand_count = op_info[op].most_inputs;
    formula->operands[0] = first;
    formula->operands[1] = second;
    return formula;
}

static Formula *integer(const Grouping *g, int64_t value) {
    Formula *formula = formula_create(g->fuser, g->kernel, FORMULA_CONSTANT, I32);
    formula->constant.integer = value;
    return formula;
}

static void load_into(const Grouping *g, Formula **slot, int input, Shape index) {
    request(g->fuser, g->node->inputs[input],
            (Request){slot, g->kernel, index, .must_load = true,
                      .padded = input == GROUPED_PANELS || input == GROUPED_SCALES});
}

static Formula *loaded_as(const Grouping *g, DType dtype, int input, Shape index) {
    Formula *cast = applied(g, OP_cast, dtype, NULL, NULL);
    load_into(g, &cast->operands[0], input, index);
    return cast;
}

static Formula *product_of(const Grouping *g, DType dtype) {
    Formula *product = formula_create(g->fuser, g->kernel, FORMULA_PRODUCT, dtype);
    product->op = OP_add;
    product->operand_count = 2;
    return product;
}

static Formula *half_of(const Grouping *g, Formula *byte, Expr half, bool is_signed) {
    Formula *bits = formula_create(g->fuser, g->kernel, FORMULA_INDEX, I64);
    bits->expr = is_signed ? expr_plus(expr_times(half, -4), 28) : expr_times(half, 4);
    Formula *moved = applied(g, is_signed ? OP_shift_left : OP_shift_right, I32, byte,
                             applied(g, OP_cast, I32, bits, NULL));
    return is_signed ? applied(g, OP_shift_right, I32, moved, integer(g, 28))
                     : applied(g, OP_bit_and, I32, moved, integer(g, 15));
}

static Formula *chunk_product(const Grouping *g, Expr row, Expr panel, Expr lane, Expr chunk) {
    const Node *x = g->node->inputs[GROUPED_INPUT], *panels = g->node->inputs[GROUPED_PANELS];
    Formula *product = product_of(g, register_dtype(dtype_of(x)));
    Expr words = extent_of(panels, 2), bytes = extent_of(panels, 4);
    Expr halves = expr_div(extent_of(x, 2), expr_mul(words, bytes));
    product->code_bits = 8 / (int)halves.constant;
    Expr word = kernel_add_variable(g->fuser, g->kernel, words, &product->over);
    Expr half = kernel_add_variable(g->fuser, g->kernel, halves, &product->over);
    Expr byte = kernel_add_variable(g->fuser, g->kernel, bytes, &product->over);
    Expr place = expr_add(expr_mul(expr_add(expr_mul(word, halves), half), bytes), byte);
    load_into(g, &product->operands[0], GROUPED_INPUT, SHAPE(row, chunk, place));
    Formula *code = loaded_as(g, I32, GROUPED_PANELS, SHAPE(panel, chunk, word, lane, byte));
    if (product->code_bits == 4)
        code = half_of(g, code, half, dtype_of(panels) == I8);
    if (is_float(dtype_of(x)) && dtype_of(panels) == U8)
        code = applied(g, OP_sub, I32, code, integer(g, 1 << (product->code_bits - 1)));
    product->operands[1] = code;
    return product;
}

Formula *expand_grouped(Fuser *fuser, const Node *node, const Request *wanted) {
    Grouping g = {fuser, node, wanted->kernel};
    Formula *total = product_of(&g, F32);
    Expr row = wanted->index.dim[0], width = fixed(node->at->contract.width);
    Expr panel = expr_div(wanted->index.dim[1], width),
         lane = expr_mod(wanted->index.dim[1], width);
    Expr chunk = kernel_add_variable(fuser, g.kernel, extent_of(node->inputs[0], 1), &total->over);
    Formula *sum = chunk_product(&g, row, panel, lane, chunk);
    if (input_of(node, GROUPED_OFFSETS)) {
        sum = applied(&g, OP_add, I32, sum, NULL);
        load_into(&g, &sum->operands[1], GROUPED_OFFSETS, SHAPE(row, chunk));
    }
    Formula *scale = loaded_as(&g, F32, GROUPED_SCALES, SHAPE(panel, chunk, lane));
    if (input_of(node, GROUPED_INPUT_SCALES)) {
        scale = applied(&g, OP_mul, F32, scale, NULL);
        load_into(&g, &scale->operands[1], GROUPED_INPUT_SCALES, SHAPE(row, chunk));
    }
    total->operands[0] = sum->dtype == F32 ? sum : applied(&g, OP_cast, F32, sum, NULL);
    total->operands[1] = scale;
    return total;
}
