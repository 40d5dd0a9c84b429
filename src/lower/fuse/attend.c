/* The formulas of attention as one kernel. */
#include "lower/fuse/fuser.h"

#include <math.h>

typedef struct {
    Fuser *fuser;
    const Node *node;
    Kernel *kernel;
    DType dtype;
} Attending;

static Formula *applied(const Attending *a, Op op, DType dtype, int count, Formula *first,
                        Formula *second) {
    Formula *formula = formula_create(a->fuser, a->kernel, FORMULA_APPLY, dtype);
    formula->op = op;
    formula->operand_count = count;
    formula->operands[0] = first;
    formula->operands[1] = second;
    return formula;
}

static Formula *real_number(const Attending *a, double value) {
    Formula *formula = formula_create(a->fuser, a->kernel, FORMULA_CONSTANT, a->dtype);
    formula->constant = scalar_convert((Scalar){.real = value}, F64, a->dtype);
    return formula;
}

static Formula *position(const Attending *a, Expr index) {
    Formula *formula = formula_create(a->fuser, a->kernel, FORMULA_INDEX, I64);
    formula->expr = index;
    return formula;
}

static Formula *kept_where(const Attending *a, Formula *condition, Formula *score) {
    Formula *kept = applied(a, OP_where, a->dtype, 3, condition, score);
    kept->operands[2] = real_number(a, -INFINITY);
    return kept;
}

/* Its operands are yet to be asked for. */
static Formula *product_over(const Attending *a, Expr extent, Expr *variable) {
    Formula *product = formula_create(a->fuser, a->kernel, FORMULA_PRODUCT, a->dtype);
    product->op = OP_add;
    product->operand_count = 2;
    *variable = kernel_add_variable(a->fuser, a->kernel, extent, &product->over);
    return product;
}

/* Whether it only widens 16 bits, or codes, or scales those. */
static bool widens(const Node *x) {
    while (is_view(x->op))
        x = x->inputs[0];
    if (x->op == OP_mul)
        return x->inputs[0]->op == OP_cast && dtype_of(x->inputs[0]->inputs[0]) == I8;
    return x->op == OP_cast && (is_half(dtype_of(x->inputs[0])) || dtype_of(x->inputs[0]) == I8);
}

/* A narrow cache is widened as it is read, or else every run would widen all of it. */
static void load_widened(const Attending *a, const Node *x, Request wanted) {
    if (!widens(x)) {
        request(a->fuser, x, wanted);
    } else if (is_view(x->op)) {
        wanted.index = index_in_input(x, &wanted.index);
        load_widened(a, x->inputs[0], wanted);
    } else {
        Formula *formula = *wanted.slot =
            applied(a, x->op, dtype_of(x), x->input_count, NULL, NULL);
        for (int i = 0; i < x->input_count; i++) {
            wanted.slot = &formula->operands[i];
            load_widened(a, x->inputs[i], wanted);
        }
    }
}

/* A GPU's loader widens 16 bits on their way to shared memory. */
static void load_narrow(const Attending *a, const Node *x, Request wanted) {
    if (widens(x) && is_view(x->op)) {
        wanted.index = index_in_input(x, &wanted.index);
        load_narrow(a, x->inputs[0], wanted);
    } else {
        bool is_narrow = x->op == OP_cast && is_half(dtype_of(x->inputs[0]));
        request(a->fuser, is_narrow ? x->inputs[0] : x, wanted);
    }
}

static void ask_for(const Attending *a, int input, Formula **slot, Shape index) {
    Request wanted = {slot, a->kernel, index, .loops = index_variables(&index),
                      .must_load = input != 3};
    if (input < 3 && !a->fuser->device->fuses_attention)
        load_widened(a, a->node->inputs[input], wanted);
    else if ((input == 1 || input == 2) && a->dtype == F32)
        load_narrow(a, a->node->inputs[input], wanted);
    else
        request(a->fuser, a->node->inputs[input], wanted);
}

bool assemble_attention(Fuser *fuser, const Node *stored) {
    const Node *node = stored->op == OP_cast ? stored->inputs[0] : stored;
    Region *region = entry_of(fuser, stored)->region;
    if (node->op != OP_attend || entry_of(fuser, node)->region != region ||
        (node != stored && entry_of(fuser, node)->uses > 1))
        return false;
    Kernel *kernel = kernel_create(fuser, node, region, at_node(stored));
    kernel->kind = KERNEL_ATTENTION;
    Attending a = {fuser, node, kernel, dtype_of(node)};
    Shape index = {.rank = 4};
    for (int axis = 0; axis < index.rank; axis++)
        index.dim[axis] = kernel_add_variable(fuser, kernel, extent_of(node, axis), &kernel->axes);
    const Node *keys = node->inputs[1], *mask = node->input_count > 3 ? node->inputs[3] : NULL;
    Expr batch = index.dim[0], head = index.dim[1], query = index.dim[ATTENTION_QUERY], key, depth;
    Expr group = expr_div(head, expr_div(extent_of(node, 1), extent_of(keys, 1)));

    Formula *result = product_over(&a, extent_of(keys, 2), &key);
    Formula *score = product_over(&a, extent_of(keys, 3), &depth);
    ask_for(&a, 0, &score->operands[0], SHAPE(batch, head, query, depth));
    ask_for(&a, 1, &score->operands[1], SHAPE(batch, group, key, depth));
    ask_for(&a, 2, &result->operands[1], SHAPE(batch, group, key, index.dim[3]));
    score = applied(&a, OP_mul, a.dtype, 2, score, real_number(&a, node->at->attention.scale));
    if (mask) {
        bool adds = dtype_of(mask) != BOOL;
        score = adds ? applied(&a, OP_add, a.dtype, 2, NULL, score) : kept_where(&a, NULL, score);
        ask_for(&a, 3, &score->operands[0], SHAPE(batch, head, query, key));
    }
    if (node->at->attention.causal)
        score = kept_where(&a, applied(&a, OP_le, BOOL, 2, position(&a, key), position(&a, query)),
                           score);
    result->operands[0] = score;
    if (input_of(node, 4))
        ask_for(&a, 4, &result->operands[result->operand_count++], SHAPE(batch, head, query));
    *kernel_add_store(fuser, kernel, place_ensure(fuser, stored), &index) =
        node == stored ? result : applied(&a, OP_cast, dtype_of(stored), 1, result, NULL);
    return true;
}
