/* The kernels in which order matters: scatters, scans and sorts. None uses atomic operations, so
 * each gives the same bits in every run. */
#include "codegen/gpu/backend.h"

/* Each split reads all the indices in order, and makes the updates whose place falls to it. */
void gpu_build_scatter(Builder *b) {
    const Kernel *kernel = b->kernel;
    const GpuSchedule *schedule = b->gpu->schedule;
    const Access *target = &kernel->stores.items[0]->access;
    Variables items = gpu_items(kernel);
    const Point *item = gpu_deal(b, items, gpu_run_width(kernel, items, schedule->vector));
    gpu_open_active(b, NULL);
    const Point *update = gpu_open_runs(b, item, kernel->axes & ~items, 1, number(b, 0), 1);
    bool splits = schedule->splits > 1, one_by_one = false;
    for (int i = 0; i < target->lookup_count && splits && items; i++)
        one_by_one |= (target->lookups[i]->variables & VARIABLE(innermost_of(items))) != 0;
    for (int place = 0; place < (one_by_one ? update->width : 1); place++) {
        Value hash = ir_cast(IR_TYPE(U32), number(b, 0));
        for (int i = 0; i < target->lookup_count; i++)
            hash = ir_scale_add(
                hash, 31, ir_cast(IR_TYPE(U32), value_of(b, target->lookups[i], &update[place])));
        if (splits)
            open_if(
                b, 0,
                ir_operate(ir_mod(hash, schedule->splits), IR_EQ, index_variable(b, GPU_SPLIT)));
        gpu_store(b, one_by_one ? gpu_alone(b, &update[place]) : update);
        close_scopes(b, splits);
    }
    close_scopes(b, 2);
}

/* Each of a group's threads has one stretch of the row. */
static void scan_stretch(Builder *b, const Point *row, Value total, bool stores) {
    const Formula *running = b->kernel->stores.items[0]->value;
    Expr length = kernel_count(b->kernel, running->over);
    Expr stretch = expr_ceil_div(length, fixed(b->gpu->schedule->group_size));
    gpu_open_active(b, NULL);
    Value step = gpu_open_loop(b, variable(b, IR_TYPE(INDEX), "step"), number(b, 0), 1, stretch,
                               b->kernel->formulas.count);
    b->scope->defines |= running->over;
    Expr at =
        gpu_define_index(b, GPU_DEPTH, length,
                         ir_add(ir_operate(b->gpu->member, IR_MUL, index_of(b, stretch)), step));
    skip_from(b, index_variable(b, GPU_DEPTH), index_of(b, length));
    const Point *element = gpu_place(b, row, running->over, at, 1);
    accumulate(b, running, element, total, false);
    if (stores) {
        remember_formula(b, running, element, total);
        gpu_store(b, element);
    }
    close_scopes(b, 2);
}

void gpu_build_scan(Builder *b) {
    const GpuBuilder *gpu = b->gpu;
    const Formula *running = b->kernel->stores.items[0]->value;
    const Point *row = gpu_deal(b, b->kernel->axes, 1);
    Total total = gpu_start_total(b, running);
    if (gpu->schedule->group_size > 1) {
        DType dtype = register_dtype(total.dtype);
        Value own = start_total(b, running, false);
        scan_stretch(b, row, own, false);
        int offset = gpu_take_shared(b, gpu->schedule->threads * dtype_info[dtype].bytes);
        Value stretches = gpu_shared_array(b, "stretches", dtype, offset);
        assign(b, stretches, ir_add(stretches, ir_times(gpu->group, gpu->schedule->group_size)));
        assign(b, ir_element(stretches, gpu->member), own);
        gpu_barrier(b);
        Value other = open_loop(b, variable(b, IR_TYPE(I32), "other"), number(b, 0), gpu->member, 1,
                                UNROLL_DEFAULT);
        gpu_add_to(b, total, ir_element(stretches, other));
        close_scopes(b, 1);
    }
    scan_stretch(b, row, total.variable, true);
}

static Value row_start(Builder *b, const Access *access, const Point *row) {
    return ir_add(buffer_pointer(b, access->buffer),
                  ir_select(b->gpu->active, index_of(b, offset_at(access, row)), number(b, 0)));
}

void gpu_build_sort(Builder *b) {
    const Kernel *kernel = b->kernel;
    const Store *store = kernel->stores.items[0];
    const Access *keys = &store->value->access;
    const Point *row = gpu_deal(b, kernel->axes, 1);
    b->gpu->has_barrier = true;
    PERFORM(b, expr_high(kernel->length) <= INT32_MAX / 2 ? "sort_i32" : "sort_i64",
            keys->buffer->dtype, row_start(b, &store->access, row), row_start(b, keys, row),
            index_of(b, kernel->length), number(b, kernel->descending), b->gpu->active,
            b->gpu->member, number(b, b->gpu->schedule->group_size));
}
