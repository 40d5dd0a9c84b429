/* Python's own arithmetic: on sizes, where it gives expressions, and on floats and the results of
 * item(), where it gives scalar nodes. */
#include "pt2/importer.h"
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

#include <math.h>

static Node *give_size(Call *call, ValueKind kind, Expr size) {
    give_value(call, (Value){.kind = kind, .integer = size});
    return NULL;
}

static Node *give_number(Call *call, Node *node) {
    Scalar known;
    if (!node_is_constant(node, &known))
        give_value(call, (Value){.kind = VALUE_NUMBER, .node = node});
    else if (is_float(dtype_of(node)))
        give_value(call, (Value){.kind = VALUE_REAL, .real = known.real});
    else
        give_size(call, dtype_of(node) == BOOL ? VALUE_BOOL : VALUE_INTEGER, fixed(known.integer));
    return NULL;
}

static Node *size_of(Call *call) {
    Node *x = with_an_axis(arg_self(call));
    return give_size(call, VALUE_INTEGER, extent_of(x, arg_axis(call, "dim", 0, rank_of(x))));
}

static Node *count_of(Call *call) {
    return give_size(call, VALUE_INTEGER, shape_count(&arg_self(call)->type.shape));
}

static Node *layout_of(Call *call) {
    Json *meta = arg_at(call, 0)->json;
    int axis = arg_axis(call, "dim", 0, rank_of(arg_self(call)));
    Json *recorded = call->variant ? json_item(json_field(meta, "strides"), axis)
                                   : json_field(meta, "storage_offset");
    Expr size;
    if (sizes_read(call->importer, recorded, &size))
        return give_size(call, VALUE_INTEGER, size);
    give_value(call, (Value){.kind = VALUE_DISTANCE});
    return NULL;
}

static Node *item(Call *call) {
    Node *x = op_detach(op_reshape(arg_self(call), (Shape){0}));
    DType dtype = is_float(dtype_of(x)) ? F64 : dtype_of(x) == BOOL ? BOOL : I64;
    return give_number(call, op_cast(x, dtype));
}

static bool is_size(const Value *value) {
    return value->kind == VALUE_INTEGER || value->kind == VALUE_BOOL;
}

static DType dtype_of_number(const Value *value) {
    return value->node ? dtype_of(value->node) : value->kind == VALUE_REAL ? F64 : I64;
}

typedef enum {
    PLUS,
    MINUS,
    TIMES,
    FLOOR_DIVIDE,
    MODULO,
    GREATER,
    LESSER,
    DIVIDE,
    POWER
} Arithmetic;

static Node *arithmetic_of_nodes(Arithmetic kind, Node *a, Node *b) {
    static const Op ops[] = {
        [PLUS] = OP_add,       [MINUS] = OP_sub,  [TIMES] = OP_mul, [GREATER] = OP_maximum,
        [LESSER] = OP_minimum, [DIVIDE] = OP_div, [POWER] = OP_pow};
    if (kind == FLOOR_DIVIDE || kind == MODULO)
        return kind == MODULO ? floor_remainder(a, b) : floor_quotient(a, b);
    return op_binary(ops[kind], a, b);
}

static Node *arithmetic(Call *call) {
    static Expr (*const of_sizes[])(Expr, Expr) = {expr_add, expr_sub, expr_mul, expr_div,
                                                   expr_mod, expr_max, expr_min};
    const Value *a = arg_at(call, 0), *b = arg_at(call, 1);
    Arithmetic kind = (Arithmetic)call->variant;
    if (is_size(a) && is_size(b) && kind < DIVIDE) {
        if ((kind == FLOOR_DIVIDE || kind == MODULO) && !expr_is_fixed(b->integer) &&
            !graph_assume_le(call->graph, fixed(1), b->integer))
            unsupported("it divides by a dynamic size that is not positive");
        return give_size(call, VALUE_INTEGER, of_sizes[kind](a->integer, b->integer));
    }
    if (kind == POWER && is_size(a) && is_size(b) && expr_low(b->integer) >= 0 &&
        expr_high(b->integer) <= MAX_DEGREE) {
        Expr power = fixed(1);
        for (int64_t i = value_int(call, b); i > 0; i--)
            power = expr_mul(power, a->integer);
        return give_size(call, VALUE_INTEGER, power);
    }
    bool is_real = kind == DIVIDE || is_float(dtype_of_number(a)) || is_float(dtype_of_number(b));
    Node *first = value_as(call, a, is_real ? F64 : I64);
    return give_number(call, arithmetic_of_nodes(kind, first, value_as(call, b, dtype_of(first))));
}

static Node *negate(Call *call) {
    const Value *a = arg_at(call, 0);
    if (is_size(a))
        return give_size(call, VALUE_INTEGER, expr_times(a->integer, -1));
    return give_number(call, op_unary(OP_neg, value_as(call, a, dtype_of_number(a))));
}

/* The variant is the set of orders for which it is true. */
enum { BELOW = 1, EQUAL = 2, ABOVE = 4 };

static Node *compare(Call *call) {
    const Value *a = arg_at(call, 0), *b = arg_at(call, 1);
    int orders = call->variant;
    if (a->kind == VALUE_DISTANCE && orders == (ABOVE | EQUAL) && is_size(b) &&
        expr_is(b->integer, 0))
        return give_size(call, VALUE_BOOL, fixed(1));
    if (is_size(a) && is_size(b))
        return give_size(
            call, VALUE_BOOL,
            sizes_compare(a->integer, b->integer, orders & BELOW, orders & EQUAL, orders & ABOVE));
    DType dtype = promote_types(dtype_of_number(a), dtype_of_number(b));
    Node *x = value_as(call, a, dtype), *y = value_as(call, b, dtype);
    if (orders == EQUAL || orders == (BELOW | ABOVE))
        return give_number(call, op_binary(orders == EQUAL ? OP_eq : OP_ne, x, y));
    Op op = orders & EQUAL ? OP_le : OP_lt;
    return give_number(call, orders & BELOW ? op_binary(op, x, y) : op_binary(op, y, x));
}

static Node *connective(Call *call) {
    const Value *a = arg_at(call, 0), *b = arg_at(call, 1);
    if (a->kind == VALUE_BOOL && b->kind == VALUE_BOOL)
        return give_size(
            call, VALUE_BOOL,
            (call->variant == OP_bit_and ? expr_min : expr_max)(a->integer, b->integer));
    DType dtype = RESULT_TYPE(call, a, b);
    Node *first = value_as(call, a, dtype);
    return give_number(call, op_binary((Op)call->variant, first, value_as(call, b, dtype)));
}

static Node *logical_not(Call *call) {
    const Value *a = arg_at(call, 0);
    if (a->kind == VALUE_BOOL)
        return give_size(call, VALUE_BOOL, expr_sub(fixed(1), a->integer));
    return give_number(call, negated(value_as(call, a, BOOL)));
}

static Node *if_then_else(Call *call) {
    const Value *test = arg_at(call, 0), *a = arg_at(call, 1), *b = arg_at(call, 2);
    if (test->kind == VALUE_BOOL && is_size(a) && is_size(b))
        return give_size(
            call, a->kind,
            expr_add(b->integer, expr_mul(test->integer, expr_sub(a->integer, b->integer))));
    DType dtype = promote_types(dtype_of_number(a), dtype_of_number(b));
    Node *condition = value_as(call, test, BOOL), *first = value_as(call, a, dtype);
    return give_number(call, op_where(condition, first, value_as(call, b, dtype)));
}

static Node *to_float(Call *call) {
    Node *x = value_as(call, arg_at(call, 0), F64);
    return give_number(call, call->variant ? op_unary(OP_sqrt, x) : x);
}

/* True if x is exactly *numerator / *denominator: a size times or over a short binary fraction, or
 * the quotient of two sizes, whose rounding cannot cross an integer. */
static bool as_fraction(const Node *x, Expr *numerator, Expr *denominator) {
    enum { UNIT = 1024 };
    Scalar known;
    *denominator = fixed(1);
    if (node_is_constant(x, &known)) {
        double units = known.real * UNIT;
        if (!(fabs(units) < INT32_MAX) || units != floor(units))
            return false;
        int64_t whole = (int64_t)units, parts = UNIT;
        for (; parts > 1 && whole % 2 == 0; parts /= 2)
            whole /= 2;
        *numerator = fixed(whole);
        *denominator = fixed(parts);
        return true;
    }
    if (x->op == OP_cast && x->inputs[0]->op == OP_extent) {
        *numerator = x->inputs[0]->at->extent;
        return true;
    }
    Expr top[2], bottom[2];
    for (int i = 0; i < 2; i++)
        if ((x->op != OP_mul && x->op != OP_div) ||
            is_elementwise(x->inputs[i]->op) != (x->inputs[i]->op == OP_cast) ||
            !as_fraction(x->inputs[i], &top[i], &bottom[i]))
            return false;
    *numerator = expr_mul(top[0], x->op == OP_mul ? top[1] : bottom[1]);
    *denominator = expr_mul(bottom[0], x->op == OP_mul ? bottom[1] : top[1]);
    return expr_low(*denominator) >= 0 && graph_assume_le(x->graph, fixed(1), *denominator);
}

/* True if x is a size times a positive constant, and then *whole is its whole part. */
static bool as_scaled_size(const Node *x, Expr *whole) {
    Scalar factor;
    for (int i = 0; i < 2 && x->op == OP_mul; i++) {
        const Node *size = x->inputs[i];
        if (size->op == OP_cast && size->inputs[0]->op == OP_extent &&
            node_is_constant(x->inputs[!i], &factor) && factor.real > 0 &&
            graph_assume_le(x->graph, fixed(0), size->inputs[0]->at->extent)) {
            *whole = expr_scale(size->inputs[0]->at->extent, factor.real);
            return true;
        }
    }
    return false;
}

/* The result is mostly wanted as a size, so it is an expression where that is exact. */
static Node *to_integer(Call *call) {
    const Value *a = arg_at(call, 0);
    Op op = (Op)call->variant;
    if (is_size(a))
        return give_size(call, VALUE_INTEGER, a->integer);
    Node *x = value_as(call, a, F64);
    Expr top, bottom;
    if (op != OP_rint && as_fraction(x, &top, &bottom) &&
        (op != OP_trunc || graph_assume_le(call->graph, fixed(0), top)))
        return give_size(call, VALUE_INTEGER,
                         (op == OP_ceil ? expr_ceil_div : expr_div)(top, bottom));
    if ((op == OP_trunc || op == OP_floor) && as_scaled_size(x, &top))
        return give_size(call, VALUE_INTEGER, top);
    return give_number(call, op_cast(op_unary(op, x), I64));
}

const Operator number_operators[] = {
    {"sym_size", size_of, 0, 0},
    {"sym_numel", count_of, 0, 0},
    {"sym_stride", layout_of, true, 0},
    {"sym_storage_offset", layout_of, false, 0},
    {"item _local_scalar_dense", item, 0, 0},
    {"_operator.add", arithmetic, PLUS, 0},
    {"_operator.sub", arithmetic, MINUS, 0},
    {"_operator.mul", arithmetic, TIMES, 0},
    {"_operator.floordiv", arithmetic, FLOOR_DIVIDE, 0},
    {"_operator.mod", arithmetic, MODULO, 0},
    {"torch.sym_max", arithmetic, GREATER, 0},
    {"torch.sym_min", arithmetic, LESSER, 0},
    {"_operator.truediv", arithmetic, DIVIDE, 0},
    {"_operator.pow", arithmetic, POWER, 0},
    {"_operator.neg", negate, 0, 0},
    {"_operator.eq", compare, EQUAL, 0},
    {"_operator.ne", compare, BELOW | ABOVE, 0},
    {"_operator.lt", compare, BELOW, 0},
    {"_operator.le", compare, BELOW | EQUAL, 0},
    {"_operator.gt", compare, ABOVE, 0},
    {"_operator.ge", compare, ABOVE | EQUAL, 0},
    {"_operator.and_", connective, OP_bit_and, 0},
    {"_operator.or_", connective, OP_bit_or, 0},
    {"torch.sym_not", logical_not, 0, 0},
    {"torch.sym_ite", if_then_else, 0, 0},
    {"torch.sym_float", to_float, false, 0},
    {"torch._sym_sqrt torch.sym_sqrt", to_float, true, 0},
    {"math.trunc torch.sym_int", to_integer, OP_trunc, 0},
    {"math.floor", to_integer, OP_floor, 0},
    {"math.ceil", to_integer, OP_ceil, 0},
    {"builtins.round", to_integer, OP_rint, 0},
    {0},
};
