/* Between scalars and SIMD vectors. */
#include "codegen/builder.h"

Expr lane_variable(const Builder *b) {
    return expr_variable(b->pool, VARIABLE_LANE, fixed(b->device->lanes));
}

Value as_vector(Builder *b, DType dtype, Value value) {
    if (value->type.vector)
        return value;
    return define_once(
        b, CALL_FOR(b, register_type(dtype, true), "splat", register_dtype(dtype), value));
}

void open_lanes(Builder *b, const Point *point) {
    open_loop(b, index_variable(b, VARIABLE_LANE), number(b, 0), index_of(b, point->active), 1,
              UNROLL_DEFAULT);
}

Value in_lane(Builder *b, Value value) {
    return value->type.vector ? ir_element(value, index_variable(b, VARIABLE_LANE)) : value;
}

Value start_vector(Builder *b, DType dtype, const Point *point) {
    int count = b->device->lanes;
    Value lanes = declare(b, fresh_variable(b, array_of(register_type(dtype, false), count), "l"),
                          expr_is(point->active, count) ? NULL : list_of(b, 0, NULL));
    open_lanes(b, point);
    return lanes;
}

Value finish_vector(Builder *b, DType dtype, Value lanes, Value element) {
    assign(b, ir_element(lanes, index_variable(b, VARIABLE_LANE)), element);
    close_scopes(b, 1);
    return define(b, CALL_FOR(b, register_type(dtype, true), "load", register_dtype(dtype), lanes));
}
