/* Running totals, and how a group's threads join theirs: by warp shuffles, and beyond a warp
 * through shared memory. */
#include "codegen/gpu/backend.h"

#include "base/integer.h"

/* In one round through shared memory a thread reads so many others' totals, and so many bytes are
 * in passage at once. */
enum { MOST_GATHERED = 8, MOST_PASSING_BYTES = 16 << 10 };

Total gpu_start_total(Builder *b, const Formula *reduction) {
    return (Total){start_total(b, reduction, false), reduction->op, reduction->dtype};
}

void gpu_add_to(Builder *b, Total total, Value term) {
    assign(b, total.variable, combine(b, total.op, total.dtype, total.variable, term));
}

Value gpu_reduce_in_thread(Builder *b, const Formula *reduction, const Point *point) {
    Value total = start_total(b, reduction, false);
    const Point *term = gpu_open_runs(b, gpu_alone(b, point), reduction->over, 1, number(b, 0), 1);
    accumulate(b, reduction, term, total, false);
    close_scopes(b, 1);
    return total;
}

static void fold_in_wave(Builder *b, const Total *totals, int count, int first, int end) {
    Value round = gpu_open_unrolled(b, "halving", __builtin_ctz(end / first));
    Value mask = gpu_let(b, "mask", ir_operate(number(b, first), IR_SHIFT_LEFT, round));
    for (int i = 0; i < count; i++) {
        Value own = totals[i].variable;
        gpu_add_to(b, totals[i],
                   define(b, CALL_FOR(b, own->type, "exchange", register_dtype(totals[i].dtype),
                                      own, mask)));
    }
    close_scopes(b, 1);
}

/* All read in the same order, and so get the same bits. Returns how many totals it did. */
static int fold_in_block(Builder *b, const Total *totals, int count, int stride, int gathered) {
    GpuBuilder *gpu = b->gpu;
    int start = gpu->shared_used, done = 0;
    Value *slots = NEW_ARRAY(b->arena, Value, count);
    open_block(b, 0);
    for (; done < count && gpu->shared_used - start < MOST_PASSING_BYTES; done++) {
        DType dtype = register_dtype(totals[done].dtype);
        int offset = gpu_take_shared(b, gpu->schedule->threads * dtype_info[dtype].bytes);
        slots[done] = gpu_shared_array(b, string_format(b->arena, "slots%d", done), dtype, offset);
        assign(b, ir_element(slots[done], gpu->thread), totals[done].variable);
    }
    gpu_barrier(b);
    Value first =
        gpu_let(b, "first", ir_operate_with(gpu->thread, IR_BIT_AND, ~((gathered - 1) * stride)));
    for (int i = 0; i < done; i++)
        assign(b, totals[i].variable, ir_element(slots[i], first));
    Value other = open_loop(b, variable(b, IR_TYPE(I32), "other"), number(b, 1),
                            number(b, gathered), 1, UNROLL_FULLY);
    for (int i = 0; i < done; i++)
        gpu_add_to(b, totals[i], ir_element(slots[i], ir_add(first, ir_times(other, stride))));
    close_scopes(b, 1);
    gpu_barrier(b);
    close_scopes(b, 1);
    gpu->shared_used = start;
    return done;
}

void gpu_fold(Builder *b, const Total *totals, int count, int threads, int stride) {
    int end = stride * threads, in_wave = (int)min_int(end, b->device->gpu->wave_width);
    if (stride < in_wave) {
        fold_in_wave(b, totals, count, stride, in_wave);
        stride = in_wave;
    }
    for (int gathered; stride < end; stride *= gathered) {
        gathered = (int)min_int(end / stride, MOST_GATHERED);
        for (int done = 0; done < count;)
            done += fold_in_block(b, totals + done, count - done, stride, gathered);
    }
}
