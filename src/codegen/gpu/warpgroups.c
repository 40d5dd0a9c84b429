/* Hopper's wgmma: four warps start a product of tiles in shared memory, and go on while it runs. */
#include "codegen/gpu/gemm.h"

/* A descriptor counts bytes in sixteens. */
enum { UNIT = 16, CORE_LINES = 8 };

/* All of a descriptor but the address: the distances between spans and between each eight of them,
 * and the swizzle, which is 1, 2 or 3 for a span of 128, 64 or 32 bytes. */
static int64_t layout_bits(const Layout *l) {
    uint64_t span = (uint64_t)layout_span(l), swizzle = 8 - (uint64_t)__builtin_ctzll(span);
    uint64_t leading = l->is_across ? (uint64_t)layout_outer(l) * span / UNIT : 1;
    return (int64_t)(leading << 16 | CORE_LINES * span / UNIT << 32 | swizzle << 62);
}

/* Of the unit's first fragment. The hardware swizzles the addresses that it makes of it. */
static Value describe(Builder *b, const Tiling *t, const Unit *unit, int side, Value stage) {
    const Layout *l = &t->operands[side];
    Spot at = {side ? unit->column : unit->row, ir_times(unit->slice, t->read_depth)};
    Value start = ir_add(ir_add(gpu_shared(b, l->offset), stage), gpu_unswizzled(l, at));
    return define(b, CALL_FOR(b, IR_TYPE(U64), "describe_tile", ANY_DTYPE, start,
                              constant(b, I64, (Scalar){.integer = layout_bits(l)})));
}

void gpu_start_multiplying(Builder *b, const Tile *tile, Value stage) {
    const Tiling *t = tile->tiling;
    const Layout *left = &t->operands[0], *right = &t->operands[1];
    open_block(b, 0);
    Unit unit = gpu_declare_unit(b, t);
    Value rows = describe(b, t, &unit, 0, stage), columns = describe(b, t, &unit, 1, stage);
    PERFORM(b, "products_start", ANY_DTYPE, NULL);
    Value k = ir_times(gpu_open_unrolled(b, "k", t->depth / t->read_depth / t->slices),
                       (int64_t)t->slices * t->read_depth);
    Value i = gpu_open_unrolled(b, "i", t->row_fragments);
    Value part = gpu_open_unrolled(b, "j", t->parts);
    Value row =
        gpu_unswizzled(left, (Spot){ir_times(i, (int64_t)t->row_units * t->fragment_rows), k});
    Value column =
        ir_scale_add(part, layout_bytes(right), gpu_unswizzled(right, (Spot){number(b, 0), k}));
    PERFORM(b, "GROUP_MATRIX", t->held[0], number(b, t->fragment_columns),
            ir_element(ir_element(tile->sums, i), part), ir_add(rows, ir_div(row, UNIT)),
            ir_add(columns, ir_div(column, UNIT)), number(b, left->is_across),
            number(b, right->is_across));
    close_scopes(b, 3);
    PERFORM(b, "products_commit", ANY_DTYPE, NULL);
    close_scopes(b, 1);
}

void gpu_await_products(Builder *b, int steps) {
    PERFORM(b, "PRODUCTS_WAIT", ANY_DTYPE, number(b, steps));
}
