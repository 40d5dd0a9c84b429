/* One step of a tile whose panel holds neighbours along the depth side by side in each lane. */
#include "codegen/coder.h"

#include "lower/integers.h"

/* The address of the group that the load starts at this point; or NULL if its elements do not
 * adjoin, or its lanes are not `lane_stride` apart. */
static const char *group_address(Coder *coder, const Formula *load, Point point, int variable,
                                 int64_t lane_stride) {
    Expr stride;
    if (load->access.lookup_count || !expr_stride(load->access.offset, variable, &stride) ||
        !expr_is(stride, 1))
        return NULL;
    point.values[variable] = fixed(0);
    Expr offset = expr_rejoin(at_point(load->access.offset, &point));
    if (!expr_stride(offset, VARIABLE_LANE, &stride) || !expr_is(stride, lane_stride))
        return NULL;
    return address_of(coder, load->access.buffer,
                      expr_sub(offset, expr_mul(stride, lane_variable(coder))));
}

static const char *shared_call(Coder *coder, DType dtype, const char *function, const char *address,
                               int part) {
    const char *call = string_format(coder->arena, "%s(%s, %d)", function, address, part);
    return define_once(coder, dtype, call).name;
}

/* How many of a group one instruction takes, or 0 if none serves. */
static int instruction_depth(Coder *coder, const Accumulator *sum, int variable) {
    const Formula *a = sum->reduction->operands[0], *b = sum->reduction->operands[1];
    if (!group_address(coder, b, sum->point, variable, coder->schedule->depth_group))
        return 0;
    if (a->dtype == F32 && b->dtype == BF16)
        return 1;
    DType codes = activation_codes(coder->device);
    int depth = a->dtype == codes && (b->dtype == I8 || (b->dtype == I16 && codes == I16))
                    ? coder->device->int8_depth
                : a->dtype == BF16 && b->dtype == BF16 ? coder->device->bf16_depth
                                                       : 0;
    return depth > 1 && group_address(coder, a, sum->point, variable, 0) ? depth : 0;
}

static void add_part(Coder *coder, const Accumulator *sum, int variable, int part) {
    const Formula *a = sum->reduction->operands[0], *b = sum->reduction->operands[1];
    const char *total = sum->total.name;
    const char *panel = group_address(coder, b, sum->point, variable, coder->schedule->depth_group);
    if (a->dtype == F32) {
        Point tap = sum->point;
        tap.values[variable] = fixed(part);
        const char *right = shared_call(coder, F32, "one_of_pairs", panel, part);
        const char *left = as_vector(coder, F32, value_of(coder, a, &tap)).name;
        emit(coder, "%s = vfma_f32(%s, %s, %s);", total, left, right, total);
        return;
    }
    const char *row = group_address(coder, a, sum->point, variable, 0);
    const char *right =
        shared_call(coder, I32, b->dtype == I16 ? "panel_pairs" : "panel_groups", panel, part);
    const char *left = shared_call(coder, I32, "row_group", row, part);
    emit(coder, "%s = dot_%s(%s, %s, %s);", total, b->dtype == BF16 ? "bf16" : "i8", left, right,
         total);
}

bool dot_groups(Coder *coder, const Accumulator *sums, int count, int variable) {
    int depth = instruction_depth(coder, &sums[0], variable);
    for (int i = 1; i < count; i++)
        depth = instruction_depth(coder, &sums[i], variable) == depth ? depth : 0;
    for (int part = 0; depth && part < coder->schedule->depth_group / depth; part++)
        for (int i = 0; i < count; i++)
            add_part(coder, &sums[i], variable, part);
    return depth;
}
