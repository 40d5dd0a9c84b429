/* PyTorch's type promotion. */
#include "pt2/call.h"

/* Bool, integer or float. */
static int kind_of(DType dtype) {
    return is_float(dtype) ? 2 : dtype != BOOL;
}

DType promote_types(DType a, DType b) {
    if (a != b && is_half(a) && is_half(b))
        return F32;
    if ((a == U8 && b == I8) || (a == I8 && b == U8))
        return I16;
    return a > b ? a : b;
}

DType default_float(const Call *call) {
    return call->first_meta && is_float(recorded_dtype(call)) ? recorded_dtype(call) : F32;
}

static DType number_dtype(const Call *call, const Value *value) {
    if (value->kind == VALUE_REAL ||
        (value->kind == VALUE_NUMBER && is_float(dtype_of(value->node))))
        return default_float(call);
    if (value->kind == VALUE_NUMBER)
        return dtype_of(value->node);
    return value->kind == VALUE_BOOL ? BOOL : I64;
}

DType result_type(const Call *call, int count, const Value *const *values) {
    enum { DIMENSIONED, ZERO_DIMENSIONAL, NUMBER, TIERS };
    DType tiers[TIERS] = {BOOL, BOOL, BOOL};
    for (int i = 0; i < count; i++) {
        const Value *value = values[i];
        if (value->kind == VALUE_TENSOR) {
            int tier = rank_of(value->node) ? DIMENSIONED : ZERO_DIMENSIONAL;
            tiers[tier] = promote_types(tiers[tier], dtype_of(value->node));
        } else if (value->kind != VALUE_NONE) {
            tiers[NUMBER] = promote_types(tiers[NUMBER], number_dtype(call, value));
        }
    }
    DType dtype = BOOL;
    for (int tier = 0; tier < TIERS; tier++)
        if (kind_of(tiers[tier]) > kind_of(dtype))
            dtype = tiers[tier];
    return dtype;
}

Node *as_float(const Call *call, Node *x) {
    return is_float(dtype_of(x)) ? x : op_cast(x, default_float(call));
}
