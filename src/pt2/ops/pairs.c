#include "pt2/ops/pairs.h"

bool value_is_complex(const Value *value) {
    return value->kind == VALUE_COMPLEX ||
           (value->kind == VALUE_TENSOR && meta_is_complex(value->json));
}

/* On what pairs_of made, the constructors cancel all of this. */
Complex value_parts(const Value *value) {
    Node *pairs = value_tensor(value);
    if (!rank_of(pairs) || !expr_is(extent_of(pairs, -1), 2))
        damaged("a tensor that it takes for complex is not");
    Node *planes = op_move_axis(pairs, rank_of(pairs) - 1, 0);
    return (Complex){op_select(planes, 0, fixed(0)), op_select(planes, 0, fixed(1))};
}

Complex value_complex(Call *call, const Value *value) {
    DType dtype = recorded_dtype(call);
    if (value->kind == VALUE_COMPLEX)
        return (Complex){op_real(call->graph, dtype, value->real),
                         op_real(call->graph, dtype, value->imaginary)};
    if (!value_is_complex(value))
        return (Complex){value_as(call, value, dtype), NULL};
    Complex z = value_parts(value);
    return EACH_PART(op_cast, z, dtype);
}

Complex complex_filled(Complex z) {
    return (Complex){z.re, z.im ? z.im : op_broadcast(op_like(z.re, 0), z.re->type.shape)};
}

Node *pairs_of(Complex z) {
    z = complex_filled(z);
    Shape shape = shape_broadcast(z.re->graph, &z.re->type.shape, &z.im->type.shape);
    Node *planes[] = {op_unsqueeze(op_broadcast(z.re, shape), 0),
                      op_unsqueeze(op_broadcast(z.im, shape), 0)};
    return op_move_axis(op_concat(2, planes, 0), 0, shape.rank);
}

Complex complex_conjugate(Complex z) {
    return (Complex){z.re, z.im ? op_unary(OP_neg, z.im) : NULL};
}

Complex complex_product(Complex a, Complex b) {
    if (!b.im)
        return EACH_PART(op_mul, a, b.re);
    if (!a.im)
        return EACH_PART(op_mul, b, a.re);
    return (Complex){op_sub(op_mul(a.re, b.re), op_mul(a.im, b.im)),
                     op_add(op_mul(a.re, b.im), op_mul(a.im, b.re))};
}

static Node *larger_part(Complex z) {
    return op_detach(greater_of(op_unary(OP_abs, z.re), op_unary(OP_abs, z.im)));
}

/* a conj(u) / (b conj(u)), where u is b scaled to a size near 1, so that no square overflows. */
Complex complex_quotient(Complex a, Complex b) {
    if (!b.im)
        return EACH_PART(op_div, a, b.re);
    Node *size = larger_part(b), *one = op_like(size, 1);
    Node *is_zero = is_equal(size, op_like(size, 0));
    size = op_where(is_zero, one, size);
    Complex unit = {op_where(is_zero, one, op_div(b.re, size)), op_div(b.im, size)};
    Complex above = complex_product(a, complex_conjugate(unit));
    Node *below = op_add(op_mul(b.re, unit.re), op_mul(b.im, unit.im));
    return EACH_PART(op_div, above, below);
}

Complex complex_polar(Node *magnitude, Node *angle) {
    return (Complex){op_mul(magnitude, op_unary(OP_cos, angle)),
                     op_mul(magnitude, op_unary(OP_sin, angle))};
}

/* `factor` where the size is above `limit`, its reciprocal where it is below 1 / limit, else 1. */
static Node *factor_by_size(Node *size, double limit, double factor) {
    Node *if_small = op_where(is_less(size, op_like(size, 1 / limit)), op_like(size, 1 / factor),
                              op_like(size, 1));
    return op_where(is_less(op_like(size, limit), size), op_like(size, factor), if_small);
}

/* hypot has no vector form. A power of two brings the squares into range and rounds nothing. */
Node *complex_magnitude(Complex z) {
    if (!z.im)
        return op_unary(OP_abs, z.re);
    bool is_wide = dtype_of(z.re) == F64;
    double limit = is_wide ? 0x1p400 : 0x1p50, factor = is_wide ? 0x1p700 : 0x1p100;
    Node *size = larger_part(z), *scale = factor_by_size(size, limit, 1 / factor);
    Node *squares = op_add(squared(op_mul(z.re, scale)), squared(op_mul(z.im, scale)));
    Node *magnitude = op_mul(op_unary(OP_sqrt, squares), factor_by_size(size, limit, factor));
    Node *divisor = op_where(truth_of(magnitude), magnitude, op_like(size, 1));
    return op_surrogate(magnitude, op_add(op_mul(z.re, op_detach(op_div(z.re, divisor))),
                                          op_mul(z.im, op_detach(op_div(z.im, divisor)))));
}

Node *complex_angle(Complex z) {
    z = complex_filled(z);
    return op_binary(OP_atan2, z.im, z.re);
}
