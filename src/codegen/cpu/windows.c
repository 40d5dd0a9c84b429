/* A tile of windows steps along the channels of some dozens of pixels at once, which is more
 * streams than a processor follows. But what a row of taps covers is one piece of memory. */
#include "codegen/cpu/backend.h"

static int64_t stride_of(const Formula *load, int id) {
    Expr stride;
    return expr_stride(load->access.offset, id, &stride) && expr_is_fixed(stride) ? stride.constant
                                                                                  : 0;
}

/* The channels' steps share out the piece, in the order of its addresses. */
static void prefetch_load(Builder *b, const Formula *load, Variables over, Point at) {
    enum { FEWEST_CHANNELS = 16 };
    const Kernel *kernel = b->kernel;
    const Schedule *schedule = b->cpu->schedule;
    int channel = schedule->lane_axis, across = last_variable(over),
        down = last_variable(over & ~VARIABLE(across));
    int64_t pixel = stride_of(load, across),
            step = stride_of(load, last_variable(schedule->row_axes));
    if (down == NO_AXIS || stride_of(load, channel) != 1 || pixel < FEWEST_CHANNELS ||
        !expr_is(kernel->extents[channel], pixel) || !expr_is_fixed(kernel->extents[down]) ||
        (step != pixel && step != 2 * pixel))
        return;
    int64_t stride = step / pixel, pixels = schedule->rows * stride;
    int64_t line = CACHE_LINE_BYTES / dtype_info[load->dtype].bytes;
    Expr share = expr_times(expr_sub(at.values[channel], lane_variable(b)), pixels);
    at.values[channel] = fixed(0);
    for (int id = 0; id < kernel->variable_count; id++)
        at.values[id] = over & VARIABLE(id) ? fixed(0) : at.values[id];
    for (int64_t row = 1; row <= stride; row++) {
        at.values[down] = expr_plus(kernel->extents[down], -row);
        Expr start =
            expr_add(offset_at(&load->access, &at), expr_plus(share, (pixels + 2) * pixel));
        for (int64_t done = 0; done < pixels * b->device->lanes; done += line)
            PERFORM(b, "prefetch", ANY_DTYPE,
                    address_of(b, load->access.buffer, expr_plus(start, done)));
    }
}

void prefetch_windows(Builder *b, const Point *first) {
    FOR_EACH (item, b->kernel->formulas) {
        const Formula *load = is_reduction(*item) ? (*item)->operands[0] : NULL;
        if (load && (*item)->over && load->kind == FORMULA_LOAD && !load->access.lookup_count &&
            expr_hint(load->access.buffer->count) * dtype_info[load->dtype].bytes >
                b->device->l2_bytes)
            prefetch_load(b, load, (*item)->over, *first);
    }
}
