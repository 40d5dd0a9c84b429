/* One step of a tile whose panel holds neighbours along the depth side by side in each lane. */
#include "codegen/cpu/backend.h"

#include "lower/int8/integers.h"
#include "lower/int8/short_sums.h"

/* The address of the group that the load starts at this point; or NULL if its elements do not
 * adjoin, or its lanes are not `lane_stride` apart. */
static Value group_address(Builder *b, const Formula *load, Point point, int id,
                           int64_t lane_stride) {
    Expr stride;
    if (load->access.lookup_count || !expr_stride(load->access.offset, id, &stride) ||
        !expr_is(stride, 1))
        return NULL;
    point.values[id] = fixed(0);
    Expr offset = offset_at(&load->access, &point);
    if (!expr_stride(offset, VARIABLE_LANE, &stride) || !expr_is(stride, lane_stride))
        return NULL;
    return address_of(b, load->access.buffer, expr_sub(offset, expr_mul(stride, lane_variable(b))));
}

static Value load_part(Builder *b, DType dtype, const char *function, Value address, int part) {
    return define_once(
        b, CALL_FOR(b, register_type(dtype, true), function, ANY_DTYPE, address, number(b, part)));
}

/* How many of a group one instruction takes, or 0 if none serves. */
static int instruction_depth(Builder *b, const Accumulator *sum, int id) {
    const Formula *left = sum->reduction->operands[0], *right = sum->reduction->operands[1];
    if (!group_address(b, right, sum->point, id, b->cpu->schedule->depth_group))
        return 0;
    if (left->dtype == F32 && right->dtype == BF16)
        return 1;
    DType codes = activation_codes(b->device);
    int depth =
        left->dtype == codes && (right->dtype == I8 || (right->dtype == I16 && codes == I16))
            ? b->device->int8_depth
        : left->dtype == BF16 && right->dtype == BF16 ? b->device->bf16_depth
                                                      : 0;
    return depth > 1 && group_address(b, left, sum->point, id, 0) ? depth : 0;
}

static void add_part(Builder *b, const Accumulator *sum, int id, int part) {
    const Formula *left = sum->reduction->operands[0], *right = sum->reduction->operands[1];
    Value total = sum->total;
    Value panel = group_address(b, right, sum->point, id, b->cpu->schedule->depth_group);
    if (left->dtype == F32) {
        Point tap = sum->point;
        tap.values[id] = fixed(part);
        Value y = load_part(b, F32, "one_of_pairs", panel, part);
        assign(b, total, multiply_add(F32, as_vector(b, F32, value_of(b, left, &tap)), y, total));
        return;
    }
    Value row = group_address(b, left, sum->point, id, 0);
    const char *load = right->dtype == I16                               ? "panel_pairs"
                       : b->cpu->schedule->depth_group == ROW_PAIR_GROUP ? "panel_halves"
                                                                         : "panel_groups";
    Value y = load_part(b, I32, load, panel, part);
    Value x = load_part(b, I32, "row_group", row, part);
    assign(b, total,
           CALL_FOR(b, total->type, "dot", right->dtype == BF16 ? BF16 : I8, x, y, total));
}

static Value operand_group(Builder *b, const Accumulator *sum, int side, int id) {
    return group_address(b, sum->reduction->operands[side], sum->point, id,
                         side ? b->cpu->schedule->depth_group : 0);
}

static bool share_columns(const Accumulator *one, const Accumulator *other) {
    const Access *panel = &one->reduction->operands[1]->access;
    return one->reduction == other->reduction &&
           expr_same(offset_at(panel, &one->point), offset_at(panel, &other->point));
}

/* The first total takes both rows' first two columns, and the second their last two. */
static void add_row_pair(Builder *b, const Accumulator *const *pair, int id) {
    ValueType type = register_type(I32, true);
    Value rows =
        define_once(b, CALL_FOR(b, type, "row_pair", ANY_DTYPE, operand_group(b, pair[0], 0, id),
                                operand_group(b, pair[1], 0, id)));
    for (int half = 0; half < 2; half++) {
        Value columns = load_part(b, I32, "column_pair", operand_group(b, pair[0], 1, id), half);
        Value total = pair[half]->total;
        assign(b, total, CALL_FOR(b, type, "dot_pairs", ANY_DTYPE, rows, columns, total));
        PUSH(b->arena, b->cpu->paired_totals, total);
    }
}

/* A vector of columns at a time, so that only one is in registers. */
static void add_row_pairs(Builder *b, const Accumulator *sums, int count, int id) {
    bool *is_done = NEW_ARRAY(b->arena, bool, count);
    for (int first = 0; first < count; first++) {
        const Accumulator *waiting = NULL;
        for (int i = first; i < count; i++) {
            if (is_done[i] || !share_columns(&sums[first], &sums[i]))
                continue;
            is_done[i] = true;
            if (waiting)
                add_row_pair(b, (const Accumulator *[]){waiting, &sums[i]}, id);
            waiting = waiting ? NULL : &sums[i];
        }
        for (int part = 0; waiting && part < 2; part++)
            add_part(b, waiting, id, part);
    }
}

void finish_dots(Builder *b) {
    for (int i = 0; i < b->cpu->paired_totals.count; i += 2) {
        const Value *totals = &b->cpu->paired_totals.items[i];
        Value rows[2];
        for (int row = 0; row < 2; row++)
            rows[row] = define(b, CALL_FOR(b, totals[0]->type, "row_of_pairs", ANY_DTYPE, totals[0],
                                           totals[1], number(b, row)));
        for (int row = 0; row < 2; row++)
            assign(b, totals[row], rows[row]);
    }
    b->cpu->paired_totals.count = 0;
}

bool dot_groups(Builder *b, const Accumulator *sums, int count, int id) {
    int depth = instruction_depth(b, &sums[0], id);
    for (int i = 1; i < count; i++)
        depth = instruction_depth(b, &sums[i], id) == depth ? depth : 0;
    if (depth && b->cpu->schedule->depth_group == ROW_PAIR_GROUP) {
        ensure(b->cpu->schedule->depth_unroll == 1);
        add_row_pairs(b, sums, count, id);
        return true;
    }
    for (int part = 0; depth && part < b->cpu->schedule->depth_group / depth; part++)
        for (int i = 0; i < count; i++)
            add_part(b, &sums[i], id, part);
    return depth;
}

/* Whether each step's group follows the last one's in the panel, as it did in the codes that were
 * found to be safe. */
static bool takes_short_sums(Builder *b, const Accumulator *sum, int id, int stepping) {
    const Formula *product = sum->reduction;
    if (!product->short_steps || b->cpu->schedule->depth_group != STEP_CODES ||
        b->cpu->schedule->depth_unroll != product->short_steps || stepping == NO_AXIS)
        return false;
    const Formula *left = product->operands[0], *right = product->operands[1];
    Expr stride;
    return left->dtype == U8 && right->dtype == I8 &&
           expr_stride(right->access.offset, stepping, &stride) &&
           expr_is(stride, (int64_t)STEP_CODES * b->kernel->panel_width) &&
           group_address(b, right, sum->point, id, STEP_CODES) &&
           group_address(b, left, sum->point, id, 0);
}

/* Of one row, whose vectors share each of its groups. */
static void add_short_sums(Builder *b, const Accumulator *sums, int count, int id, int stepping) {
    ValueType type = register_type(I32, true);
    Value halves[MAX_TILE_POINTS] = {0};
    for (int step = 0; step < b->cpu->schedule->depth_unroll; step++) {
        for (int i = 0; i < count; i++) {
            Formula *const *operands = sums[i].reduction->operands;
            Point point = sums[i].point;
            if (step)
                point.values[stepping] = expr_plus(point.values[stepping], step);
            Value x =
                load_part(b, I32, "row_group", group_address(b, operands[0], point, id, 0), 0);
            Value panel = group_address(b, operands[1], point, id, STEP_CODES);
            halves[i] =
                define(b, step ? CALL_FOR(b, type, "add_short_sums", ANY_DTYPE, x, panel, halves[i])
                               : CALL_FOR(b, type, "short_sums", ANY_DTYPE, x, panel));
        }
    }
    for (int i = 0; i < count; i++)
        assign(b, sums[i].total,
               CALL_FOR(b, type, "widen_short_sums", ANY_DTYPE, halves[i], sums[i].total));
}

static Expr row_of(const Accumulator *sum) {
    return offset_at(&sum->reduction->operands[0]->access, &sum->point);
}

bool dot_short_sums(Builder *b, const Accumulator *sums, int count, int id, int stepping) {
    for (int i = 0; i < count; i++)
        if (!takes_short_sums(b, &sums[i], id, stepping))
            return false;
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && end - first < MAX_TILE_POINTS &&
               expr_same(row_of(&sums[first]), row_of(&sums[end])))
            end++;
        add_short_sums(b, sums + first, end - first, id, stepping);
    }
    return true;
}
