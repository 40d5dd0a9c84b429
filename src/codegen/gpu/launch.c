/* Builds a launch: the kernel's head, the tests that may end it at once, and its body. */
#include "codegen/gpu/launch.h"

#include "base/integer.h"
#include "codegen/gpu/defaults.h"
#include "codegen/gpu/writer.h"

#include <string.h>

extern const char prelude_gpu_types[], prelude_gpu_cuda[], prelude_gpu_hip[], prelude_gpu_opencl[],
    prelude_gpu_portable[];

char *gpu_prelude(Arena *arena, const Device *device) {
    static const char *const dialects[DIALECT_COUNT] = {[DIALECT_CUDA] = prelude_gpu_cuda,
                                                        [DIALECT_HIP] = prelude_gpu_hip,
                                                        [DIALECT_OPENCL] = prelude_gpu_opencl};
    return string_format(arena, "#define WAVE %d\n%s%s%s", device->gpu->wave_width,
                         prelude_gpu_types, dialects[device->gpu->dialect], prelude_gpu_portable);
}

static bool stores_to(const Kernel *kernel, const Buffer *buffer) {
    FOR_EACH (store, kernel->stores)
        if ((*store)->access.buffer == buffer)
            return true;
    return false;
}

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

/* Only what no thread writes is `restrict`. A compiler may keep such a pointer's elements in
 * registers across a barrier, and so miss what another thread has stored. */
static void add_buffer(Writer *w, GpuLaunch *launch, Text *head, const Buffer *buffer,
                       const char *name) {
    bool is_written = stores_to(w->kernel, buffer);
    const char *type =
        string_format(w->arena, "%s%s", is_written ? "" : "const ", memory_type(buffer->dtype));
    if (buffer->id < 0) {
        emit(w->coder, "GLOBAL %s *%s = (GLOBAL %s *)(scratch + (%s));", type, name, type,
             gpu_spell(w, scratch_before(w->kernel, buffer->id)));
        return;
    }
    PUSH(w->arena, launch->buffers, buffer);
    text_add(head, "%s(%s, %s), ", is_written ? "BUFFER" : "READ_ONLY", type, name);
    emit(w->coder, "OPEN(%s, %s)", type, name);
}

/* Outermost first, since an inner condition is only computed if the outer one holds. Returns
 * whether there is any. */
static bool test_branches(Writer *w, GpuLaunch *launch, Text *head, const Region *region) {
    if (!region)
        return false;
    bool is_inside = test_branches(w, launch, head, region->parent);
    if (!region->flag)
        return is_inside;
    const char *name = string_format(w->arena, "flag%d", region->depth);
    add_buffer(w, launch, head, region->flag, name);
    emit(w->coder, "if (%s[0] %s 0) return;", name, region->expected ? "==" : "!=");
    return true;
}

/* Returns whether a block may leave at once. */
static bool write_entry(Writer *w, GpuLaunch *launch, Text *head) {
    const Kernel *kernel = w->kernel;
    bool changes_state = false;
    FOR_EACH (buffer, kernel->buffers) {
        add_buffer(w, launch, head, *buffer, gpu_buffer_name(w, *buffer));
        changes_state |= (*buffer)->kind == BUFFER_STATE && stores_to(kernel, *buffer);
    }
    bool is_in_branch = test_branches(w, launch, head, kernel->region);
    /* A kernel's own fault could end only some of a block's threads, which a barrier must not see.
     */
    bool heeds_faults = changes_state && (!kernel->sites.count || kernel->kind == KERNEL_SCATTER);
    if (heeds_faults)
        emit(w->coder, "if (*(GLOBAL const i32 *)fault) return;");
    emit(w->coder, "const u32 thread = thread_id(), block = block_id();");
    int64_t lookups = kernel->stores.items[0]->access.lookup_count;
    FOR_EACH (formula, kernel->formulas)
        lookups = max_int(lookups, (*formula)->access.lookup_count);
    for (int i = 0; i < lookups; i++)
        emit(w->coder, "idx i%d;", VARIABLE_LOOKUP + i);
    return is_in_branch || heeds_faults;
}

static void write_body(Writer *w) {
    switch (w->kernel->kind) {
    case KERNEL_MAP:
        if (w->schedule->form == GPU_TILES)
            gpu_write_contraction(w);
        else
            gpu_write_teams(w);
        break;
    case KERNEL_SCATTER: gpu_write_scatter(w); break;
    case KERNEL_SCAN: gpu_write_scan(w); break;
    case KERNEL_SORT: gpu_write_sort(w); break;
    case KERNEL_ATTENTION: gpu_write_attention(w); break;
    case KERNEL_EXCHANGE:
    case KERNEL_AWAIT: unreachable();
    }
}

static char *join_source(Writer *w, const Text *buffers, const Text *body) {
    Text text = text_start(w->arena);
    text_add(&text, "KERNEL_HEAD(%d) ", w->schedule->threads);
    if (w->schedule->waves_per_eu)
        text_add(&text, "WAVES_PER_EU(%d) ", w->schedule->waves_per_eu);
    text_add(&text, "void KERNEL(%s", buffers->chars);
    FOR_EACH (symbol, w->coder->symbols)
        text_add(&text, "i64 size%d, ", *symbol);
    text_add(&text, "i64 iteration, GLOBAL u8 *scratch, GLOBAL i64 *fault, i32 launch) {\n");
    text_add(&text, "  typedef %s idx;\n", w->coder->narrow_indices ? "i32" : "i64");
    if (w->shared_bytes)
        text_add(&text, "  SHARED u8 shared[%d] ALIGNED(%d);\n", w->shared_bytes, ACCESS_BYTES);
    FOR_EACH (symbol, w->coder->symbols)
        text_add(&text, "  const idx s%d = size%d;\n", *symbol, *symbol);
    if (w->kernel->region->kind == REGION_LOOP)
        text_add(&text, "  const idx i%d = iteration;\n", VARIABLE_ITERATION);
    text_add(&text, "%s}\n", body->chars);
    return text.chars;
}

/* Returns false if the indices were to be narrow, and one is not. */
static bool write_launch(Arena *arena, Coder coder, const GpuSchedule *schedule,
                         GpuLaunch *launch) {
    const Kernel *kernel = coder.kernel;
    Scope body = {.depth = 1, .text = text_start(coder.arena), .known = map_start(coder.arena)};
    coder.scope = &body;
    Writer w = {&coder, coder.arena, coder.device->gpu, kernel, .schedule = schedule};
    Text buffers = text_start(coder.arena);
    GpuLaunch draft = {0};
    bool may_leave = write_entry(&w, &draft, &buffers);
    write_body(&w);
    /* With a way around its barriers, PoCL 3.1 lets all threads take the first one's side of a
     * branch that leads from the last barrier to the end. */
    if (may_leave && strstr(body.text.chars, "sync_block()"))
        emit(&coder, "sync_block();");
    if (w.overflows && coder.narrow_indices)
        return false;
    Expr elements = kernel_count(kernel, kernel->axes);
    *launch = (GpuLaunch){.source = string_copy(arena, join_source(&w, &buffers, &body.text)),
                          .blocks = expr_mul(w.blocks, expr_min(elements, fixed(1))),
                          .threads = schedule->threads,
                          .shared_bytes = w.shared_bytes,
                          .scratch_bytes = scratch_before(kernel, INT32_MIN)};
    FOR_EACH (buffer, draft.buffers)
        PUSH(arena, launch->buffers, *buffer);
    FOR_EACH (symbol, coder.symbols)
        PUSH(arena, launch->symbols, *symbol);
    return true;
}

static GpuLaunch launch_of(Arena *arena, Coder coder, const GpuSchedule *schedule) {
    GpuLaunch launch;
    coder.narrow_indices = true;
    while (!write_launch(arena, coder, schedule, &launch))
        coder.narrow_indices = false;
    ensure(launch.shared_bytes <= coder.device->gpu->shared_bytes);
    return launch;
}

GpuLaunches gpu_launches(Arena *arena, ExprPool *pool, const Device *device, const Kernel *kernel,
                         const GpuSchedule *schedule) {
    ensure(!gpu_schedule_fault(pool, device, kernel, schedule));
    Arena *scratch = arena_create(arena);
    Coder coder = {.arena = scratch, .pool = pool, .device = device, .kernel = kernel};
    GpuLaunches launches = {0};
    GpuSchedule last = *schedule;
    if (schedule->splits > 1 && kernel->kind == KERNEL_MAP) {
        SplitKernel split = gpu_split(scratch, pool, kernel, schedule->splits);
        coder.kernel = split.parts;
        PUSH(arena, launches, launch_of(arena, coder, schedule));
        coder.kernel = split.whole;
        last = gpu_schedule_of_teams(device, split.whole, false);
    }
    PUSH(arena, launches, launch_of(arena, coder, &last));
    arena_free(scratch);
    return launches;
}
