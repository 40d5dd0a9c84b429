/* The offsets that layout.h describes. */
#include "codegen/gpu/gemm.h"

enum { GRAIN_BITS = 0x70 }; /* what a swizzle of 16-byte grains may change */

Value gpu_unswizzled(const Layout *l, Spot at) {
    int span = layout_span(l), bytes = dtype_info[l->dtype].bytes;
    Value outer = ir_cast(IR_TYPE(U32), l->is_across ? at.k : at.line);
    Value inner = ir_times(ir_cast(IR_TYPE(U32), l->is_across ? at.line : at.k), bytes);
    if (layout_inner(l) * bytes > span)
        inner =
            ir_scale_add(ir_div(inner, span), (int64_t)layout_outer(l) * span, ir_mod(inner, span));
    return ir_scale_add(outer, span, inner);
}

static int reach_of(const Layout *l) {
    return l->mixes_spans ? BANK_ROW_BYTES : layout_span(l);
}

static Value swizzled(Builder *b, const Layout *l, Spot at) {
    Value plain = define(b, gpu_unswizzled(l, at));
    Value turn = ir_times(ir_div(plain, BANK_ROW_BYTES), l->grain);
    turn = ir_operate_with(turn, IR_BIT_AND, reach_of(l) - 1);
    if (l->parting) {
        Value run =
            ir_div(ir_cast(IR_TYPE(U32), at.line), ACCESS_BYTES / dtype_info[l->dtype].bytes);
        turn = ir_operate(turn, IR_BIT_XOR, ir_times(ir_mod(run, 2), l->parting));
    }
    return define(b, ir_operate(plain, IR_BIT_XOR, turn));
}

typedef struct {
    Value own, fixed;
} Offset;

/* A swizzle is linear over XOR. Most of the fixed part is added last, to become an immediate. */
static Offset offset_in(Builder *b, const Layout *l, Position at) {
    if (reach_of(l) <= l->grain && !l->parting)
        return (Offset){gpu_unswizzled(l, at.own), gpu_unswizzled(l, at.fixed)};
    int bits = GRAIN_BITS | l->parting | l->grain % ACCESS_BYTES;
    Value own = swizzled(b, l, at.own), fixed = swizzled(b, l, at.fixed);
    return (Offset){ir_operate(own, IR_BIT_XOR, ir_operate_with(fixed, IR_BIT_AND, bits)),
                    ir_operate_with(fixed, IR_BIT_AND, ~bits)};
}

Value gpu_offset_in(Builder *b, const Layout *l, Position at) {
    Offset offset = offset_in(b, l, at);
    return ir_add(offset.own, offset.fixed);
}

Value gpu_address_in(Builder *b, const Layout *l, Value start, Position at) {
    Offset offset = offset_in(b, l, at);
    return ir_add(CALL_FOR(b, start->type, "pinned", ANY_DTYPE, ir_add(start, offset.own)),
                  offset.fixed);
}

Spot gpu_spot_of_run(const Layout *l, Value run, int width) {
    int runs = layout_inner(l) / width;
    Value outer = ir_div(run, runs), inner = ir_times(ir_mod(run, runs), width);
    return l->is_across ? (Spot){inner, outer} : (Spot){outer, inner};
}
