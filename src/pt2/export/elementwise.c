/* Elementwise operators. PyTorch broadcasts by itself, and takes numbers in place of tensors. */
#include "pt2/export/spell.h"

#include <math.h>

typedef struct {
    const char *target;
    const char *with_number;  /* where the second operand is a number */
    const char *after_number; /* where the first is; the tensor is then passed first */
} Spelling;

/* The other operators are aten.NAME.default, under the graph's name for them. */
static const Spelling spellings[OP_COUNT] = {
    [OP_eq] = {"eq.Tensor", "eq.Scalar", "eq.Scalar"},
    [OP_ne] = {"ne.Tensor", "ne.Scalar", "ne.Scalar"},
    [OP_lt] = {"lt.Tensor", "lt.Scalar", "gt.Scalar"},
    [OP_le] = {"le.Tensor", "le.Scalar", "ge.Scalar"},
    [OP_add] = {"add.Tensor", "add.Tensor", "add.Tensor"},
    [OP_sub] = {"sub.Tensor", "sub.Tensor", "rsub.Scalar"},
    [OP_mul] = {"mul.Tensor", "mul.Tensor", "mul.Tensor"},
    [OP_div] = {"div.Tensor", "div.Tensor", NULL},
    [OP_fmod] = {"fmod.Tensor", "fmod.Scalar", NULL},
    [OP_pow] = {"pow.Tensor_Tensor", NULL, NULL},
    [OP_bit_not] = {"bitwise_not.default", NULL, NULL},
    [OP_bit_and] = {"bitwise_and.Tensor", NULL, NULL},
    [OP_bit_or] = {"bitwise_or.Tensor", NULL, NULL},
    [OP_bit_xor] = {"bitwise_xor.Tensor", NULL, NULL},
    [OP_shift_left] = {"bitwise_left_shift.Tensor", NULL, NULL},
    [OP_shift_right] = {"bitwise_right_shift.Tensor", NULL, NULL},
    [OP_rint] = {"round.default", NULL, NULL},
    [OP_copysign] = {"copysign.Tensor", NULL, NULL},
};

Json *scalar_record(Arena *arena, DType dtype, Scalar value) {
    if (dtype == BOOL)
        return record_bool(arena, value.integer);
    return is_float(dtype) ? record_real(arena, value.real) : record_int(arena, value.integer);
}

Item *spell_filled(Listing *listing, const Node *node, Scalar value) {
    const Shape *shape = &node->type.shape;
    return CALL(node->type, "aten.full.default", SIZES("size", shape->rank, shape->dim),
                LITERAL("fill_value", scalar_record(listing->arena, dtype_of(node), value)),
                DTYPE("*dtype", dtype_of(node)), ON_CPU);
}

static bool is_real(const Node *node, double *value) {
    Scalar known;
    if (!is_float(dtype_of(node)) || !node_is_constant(node, &known) || isnan(known.real))
        return false;
    *value = known.real;
    return true;
}

static bool is_exactly(const Node *node, double number) {
    double value;
    return is_real(node, &value) && value == number;
}

/* If the node is torch.clamp of something to this side of a number, what it clamps. */
static Node *clamped_by(const Node *node, bool above, double *bound) {
    if (node->op != OP_where || node->inputs[0]->op != OP_lt)
        return NULL;
    Node *const *compared = node->inputs[0]->inputs;
    bool matches = compared[!above] == node->inputs[1] && compared[above] == node->inputs[2];
    return matches && is_real(node->inputs[1], bound) ? node->inputs[2] : NULL;
}

static Item *spell_clamp(Listing *listing, Node *node) {
    double low = 0, high = 0;
    Node *capped = clamped_by(node, true, &high);
    Node *raised = clamped_by(capped ? capped : node, false, &low);
    if (!capped && !raised)
        return NULL;
    return CALL(node->type, "aten.clamp.default", NODE("self", raised ? raised : capped),
                raised ? REAL("min", low) : LITERAL("min", NULL),
                capped ? REAL("max", high) : LITERAL("max", NULL));
}

/* The activations and functions that import takes apart; NULL for anything else. */
static Item *spell_composite(Listing *listing, Node *node) {
    Node *const *in = node->inputs;
    double a, b;
    if (node->op == OP_minimum && in[0]->op == OP_maximum && is_real(in[0]->inputs[1], &a) &&
        is_real(in[1], &b) && a <= b)
        return CALL(node->type, "aten.hardtanh.default", NODE("self", in[0]->inputs[0]),
                    REAL("min_val", a), REAL("max_val", b));
    if (node->op == OP_where && in[0]->op == OP_lt && is_exactly(in[0]->inputs[0], 0) &&
        in[0]->inputs[1] == in[1] && in[2]->op == OP_mul && in[2]->inputs[0] == in[1] &&
        is_real(in[2]->inputs[1], &a))
        return CALL(node->type, "aten.leaky_relu.default", NODE("self", in[1]),
                    REAL("negative_slope", a));
    if (node->op == OP_div && is_exactly(in[0], 1) && in[1]->op == OP_sqrt &&
        !is_half(dtype_of(node)))
        return CALL(node->type, "aten.rsqrt.default", NODE("self", in[1]->inputs[0]));
    return spell_clamp(listing, node);
}

/* Whether one of the operands has the result's extent along the axis. */
static bool spans(const Node *node, Node *const *operands, int axis) {
    for (int i = 0; i < node->input_count; i++) {
        int own = axis - (rank_of(node) - rank_of(operands[i]));
        if (own >= 0 && expr_same(extent_of(operands[i], own), extent_of(node, axis)))
            return true;
    }
    return false;
}

/* The inputs without their broadcasts, but for one if the result would otherwise be too small. */
static void find_operands(const Node *node, Node **operands) {
    int kept = 0;
    for (int i = node->input_count - 1; i >= 0; i--) {
        Scalar value;
        bool is_constant = node_is_constant(node->inputs[i], &value);
        operands[i] = is_constant ? op_constant(node->graph, dtype_of(node->inputs[i]), value)
                                  : left_to_broadcast(node->inputs[i]);
        kept = is_constant ? kept : i;
    }
    for (int axis = 0; axis < rank_of(node); axis++)
        if (!spans(node, operands, axis))
            operands[kept] = node->inputs[kept];
}

static const char *aten(Listing *listing, const char *overload) {
    return string_format(listing->arena, "aten.%s", overload);
}

static Item *spell_binary(Listing *listing, Node *node, const char *target, Node *const *in) {
    const Spelling *spelling = &spellings[node->op];
    DType dtype = dtype_of(in[0]);
    if (node->op == OP_div && !is_float(dtype))
        return CALL(node->type, "aten.div.Tensor_mode", NODE("self", in[0]), NODE("other", in[1]),
                    WORD("*rounding_mode", "trunc"));
    for (int i = 1; i >= 0; i--) {
        const char *overload = i ? spelling->with_number : spelling->after_number;
        if (overload && in[i]->op == OP_constant)
            return CALL(
                node->type, aten(listing, overload), NODE("self", in[!i]),
                LITERAL("other", scalar_record(listing->arena, dtype, in[i]->at->constant.value)));
    }
    return CALL(node->type, target, NODE("self", in[0]),
                NODE(node->op == OP_pow ? "exponent" : "other", in[1]));
}

Item *spell_elementwise(Listing *listing, Node *node) {
    Item *composite = spell_composite(listing, node);
    if (composite)
        return composite;
    Node *x = node->inputs[0], *in[] = {x, x, x};
    if (node->op == OP_cast)
        return CALL(node->type, "aten._to_copy.default", NODE("self", x),
                    DTYPE("*dtype", dtype_of(node)));
    if (node->op == OP_gelu_tanh)
        return CALL(node->type, "aten.gelu.default", NODE("self", x), WORD("*approximate", "tanh"));
    const char *overload = spellings[node->op].target;
    const char *target =
        overload ? aten(listing, overload)
                 : string_format(listing->arena, "aten.%s.default", op_info[node->op].name);
    if (node->input_count == 1)
        return CALL(node->type, target, NODE("self", x));
    find_operands(node, in);
    if (node->op == OP_where)
        return CALL(node->type, "aten.where.self", NODE("condition", in[0]), NODE("self", in[1]),
                    NODE("other", in[2]));
    return spell_binary(listing, node, target, in);
}
