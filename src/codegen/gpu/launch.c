/* Builds a launch: the kernel's head, the tests that may end it at once, and its body. */
#include "codegen/gpu/launch.h"

#include "codegen/gpu/attention_tiling.h"
#include "codegen/gpu/backend.h"
#include "codegen/gpu/defaults.h"
#include "codegen/gpu/packed.h"
#include "codegen/print.h"

/* The bytes of scratch memory that the buffers before this id take. */
static Expr scratch_before(const Kernel *kernel, int id) {
    Expr bytes = fixed(0);
    FOR_EACH (item, kernel->buffers) {
        const Buffer *buffer = *item;
        Expr own = expr_times(buffer->count, dtype_info[buffer->dtype].bytes);
        if (buffer->id < 0 && buffer->id > id)
            bytes =
                expr_add(bytes, expr_times(expr_ceil_div(own, fixed(ACCESS_BYTES)), ACCESS_BYTES));
    }
    return bytes;
}

/* What an overlapping launch writes is not read-only, or its loads could move ahead of the wait.
 * Nor are weights that are streamed, whose loads would move behind it. */
static void add_parameter(Builder *b, GpuLaunch *launch, const Buffer *buffer, Value pointer) {
    struct ValueNode parameter = *pointer;
    bool streams = b->gpu->schedule->form == GPU_GROUPS && gpu_find_packed(b->kernel, &(Packed){0});
    parameter.type.read_only &=
        !b->device->gpu->overlaps_launches || (gpu_is_constant(b, buffer) && !streams);
    pointer = ir_make(b->arena, parameter);
    PUSH(b->arena, launch->buffers, buffer);
    PUSH(b->arena, b->function->buffers, pointer);
}

static void add_buffer(Builder *b, GpuLaunch *launch, const Buffer *buffer) {
    Value pointer = buffer_pointer(b, buffer);
    Value scratch = variable(b, pointer_to(IR_TYPE(U8), SPACE_GLOBAL), "scratch");
    if (buffer->id >= 0)
        add_parameter(b, launch, buffer, pointer);
    else
        declare(b, pointer,
                ir_cast(pointer->type,
                        ir_add(scratch, index_of(b, scratch_before(b->kernel, buffer->id)))));
}

/* Outermost first, since an inner condition is only computed if the outer one holds. Returns
 * whether there is any. */
static bool test_branches(Builder *b, GpuLaunch *launch, const Region *region) {
    if (!region)
        return false;
    bool is_inside = test_branches(b, launch, region->parent);
    if (!region->flag)
        return is_inside;
    ValueType type = pointer_to(memory_type(region->flag->dtype, 1), SPACE_GLOBAL);
    type.read_only = true;
    Value flag = fresh_variable(b, type, "flag");
    add_parameter(b, launch, region->flag, flag);
    gpu_await_launch(b);
    leave_if(b, STATEMENT_RETURN,
             ir_operate_with(ir_element_at(flag, 0), region->expected ? IR_EQ : IR_NE, 0));
    return true;
}

/* Returns whether a block may leave at once. */
static bool build_entry(Builder *b, GpuLaunch *launch) {
    const Kernel *kernel = b->kernel;
    /* The parameter has 64 bits, and an index perhaps 32. */
    b->function->iteration = variable(b, IR_TYPE(I64), "iteration");
    if (kernel->region->kind == REGION_LOOP)
        declare(b, index_variable(b, VARIABLE_ITERATION), b->function->iteration);
    bool changes_state = false;
    FOR_EACH (buffer, kernel->buffers) {
        add_buffer(b, launch, *buffer);
        changes_state |=
            (*buffer)->kind == BUFFER_STATE && !buffer_pointer(b, *buffer)->type.read_only;
    }
    gpu_start_overlap(b);
    launch->overlaps = b->gpu->must_await;
    bool is_in_branch = test_branches(b, launch, kernel->region);
    /* A kernel's own fault could end only some of a block's threads, which a barrier must not see.
     */
    bool heeds_faults = changes_state && (!kernel->sites.count || kernel->kind == KERNEL_SCATTER);
    Value fault = variable(b, pointer_to(IR_TYPE(I64), SPACE_GLOBAL), "fault");
    if (heeds_faults) {
        gpu_await_launch(b);
        leave_if(b, STATEMENT_RETURN, ir_dereference(IR_TYPE(I32), fault));
    }
    ValueType type = IR_TYPE(U32);
    b->gpu->thread =
        let(b, type, "thread", ir_make(b->arena, (struct ValueNode){.kind = VALUE_THREAD}));
    b->gpu->block =
        let(b, type, "block", ir_make(b->arena, (struct ValueNode){.kind = VALUE_BLOCK}));
    return is_in_branch || heeds_faults;
}

static void build_body(Builder *b) {
    if (gpu_find_packed(b->kernel, &(Packed){0})) {
        (b->gpu->schedule->form == GPU_TILES ? gpu_build_packed_tiles
                                             : gpu_build_packed_streams)(b);
        return;
    }
    if (b->kernel->kind != KERNEL_MAP || b->gpu->schedule->form != GPU_TILES)
        gpu_await_launch(b);
    switch (b->kernel->kind) {
    case KERNEL_MAP:
        if (b->gpu->schedule->form == GPU_TILES)
            gpu_build_gemm(b);
        else
            gpu_build_map(b);
        break;
    case KERNEL_SCATTER: gpu_build_scatter(b); break;
    case KERNEL_SCAN: gpu_build_scan(b); break;
    case KERNEL_SORT: gpu_build_sort(b); break;
    case KERNEL_ATTENTION: gpu_build_attention(b); break;
    case KERNEL_SUPPRESS:
    case KERNEL_EXCHANGE:
    case KERNEL_AWAIT: unreachable();
    }
}

static GpuLaunch launch_of(Arena *arena, ExprPool *pool, const Device *device, const Kernel *kernel,
                           const GpuSchedule *schedule) {
    static const Backend backend = {false, gpu_load, gpu_reduce_in_thread};
    GpuBuilder gpu = {.schedule = schedule};
    Builder b = builder_start(arena, pool, device, kernel, &backend);
    Function *function = b.function;
    b.gpu = &gpu;
    function->has_narrow_indices = true; /* until one is seen that does not fit */
    function->threads = schedule->threads;
    function->waves_per_eu = schedule->waves_per_eu;
    GpuLaunch launch = {.about = gpu_schedule_describe(arena, schedule),
                        .threads = schedule->threads,
                        .scratch_bytes = scratch_before(kernel, INT32_MIN)};
    bool may_leave = build_entry(&b, &launch);
    build_body(&b);
    /* With a way around its barriers, PoCL 3.1 lets all threads take the first one's side of a
     * branch that leads from the last barrier to the end. */
    if (may_leave && gpu.has_barrier)
        gpu_barrier(&b);
    ensure(function->shared_bytes <= device->gpu->shared_bytes);
    launch.source = print_function(arena, function, device->dialect);
    if (function->has_narrow_indices && function->large_indices.count) {
        FOR_EACH (index, function->large_indices)
            PUSH(arena, launch.large_indices, *index);
        function->has_narrow_indices = false;
        launch.wide_source = print_function(arena, function, device->dialect);
    }
    launch.blocks = expr_mul(gpu.blocks, expr_min(kernel_count(kernel, kernel->axes), fixed(1)));
    launch.shared_bytes = function->shared_bytes;
    launch.cluster = gpu_splits_in_cluster(device->gpu, schedule) ? schedule->splits : 0;
    FOR_EACH (symbol, function->symbols)
        PUSH(arena, launch.symbols, *symbol);
    return launch;
}

static GpuLaunches launches_of(Arena *arena, ExprPool *pool, const Device *device,
                               const Kernel *kernel, const GpuSchedule *schedule) {
    ensure(!gpu_schedule_fault(pool, device, kernel, schedule));
    GpuLaunches launches = {0};
    GpuSchedule last = *schedule;
    if (schedule->splits > 1 && kernel->kind != KERNEL_SCATTER &&
        !gpu_splits_in_cluster(device->gpu, schedule)) {
        SplitKernel split = (kernel->kind == KERNEL_MAP ? gpu_split : gpu_split_attention)(
            arena, pool, kernel, schedule->splits);
        PUSH(arena, launches, launch_of(arena, pool, device, split.parts, schedule));
        kernel = split.whole;
        last = gpu_schedule_of_groups(device, kernel, false);
    }
    PUSH(arena, launches, launch_of(arena, pool, device, kernel, &last));
    if (launches.count > 1)
        launches.items[1].about = "adds the parts";
    return launches;
}

GpuLaunches gpu_launches(Arena *arena, ExprPool *pool, const Device *device, const Kernel *kernel,
                         const GpuSchedule *schedule) {
    GpuLaunches launches = launches_of(arena, pool, device, kernel, schedule);
    Alternative other;
    if (!gpu_find_alternative(device->gpu, kernel, &other))
        return launches;
    int own = launches.count;
    GpuLaunches others = launches_of(arena, pool, device, kernel, &other.schedule);
    FOR_EACH (launch, others) {
        launch->about = string_format(arena, "%s, %s", launch->about, other.when);
        PUSH(arena, launches, *launch);
    }
    for (int i = 0; i < launches.count; i++) {
        Expr applies = i < own ? expr_sub(fixed(1), other.applies) : other.applies;
        launches.items[i].blocks = expr_mul(launches.items[i].blocks, applies);
    }
    return launches;
}
