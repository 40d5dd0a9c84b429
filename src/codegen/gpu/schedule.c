/* Default schedules, but for tiles; and which schedules a kernel can have. */
#include "codegen/gpu/defaults.h"

#include "base/integer.h"
#include "codegen/gpu/attention_tiling.h"
#include "codegen/gpu/packed.h"

#include <math.h>

enum {
    BUSY_THREADS = 1024, /* of a compute unit, with which it keeps its memory busy */
    SHORT_SUM = 16,      /* which one thread does sooner than a group could fold it */
    FEWEST_TRIPS = 4,    /* loads that a thread has in flight along a sum */
    WIDEST_RUN = 8,      /* wider ones take more registers than they save instructions */
    SHORT_SCATTER = 32,
    MOST_SPLITS = 1024,
    MOST_STAGES = 16,
    LONGEST_SIDE = 1024,
};

/* As many as fill the widest access. */
static int run_for(const Kernel *kernel) {
    int64_t widest = 1;
    FOR_EACH (buffer, kernel->buffers)
        if ((double)expr_hint((*buffer)->count) >= kernel_trips(kernel, kernel->axes) / 2)
            widest = max_int(widest, dtype_info[(*buffer)->dtype].bytes);
    return (int)min_int(max_int(ACCESS_BYTES / widest, 4), WIDEST_RUN);
}

/* Whether the largest thing that the sums read lies across them, and not along them. */
static bool reads_columns(const Kernel *kernel, Variables items, Variables over) {
    const Formula *largest = NULL;
    FOR_EACH (load, kernel->formulas)
        if ((*load)->kind == FORMULA_LOAD && ((*load)->variables & over) &&
            (!largest ||
             kernel_trips(kernel, (*load)->variables) > kernel_trips(kernel, largest->variables)))
            largest = *load;
    return largest && gpu_stride(&largest->access, items) < gpu_stride(&largest->access, over);
}

static Variables longest_loop(const Kernel *kernel) {
    Variables longest = kernel->axes & ~gpu_items(kernel);
    FOR_EACH (formula, kernel->formulas)
        if (gpu_is_shared(kernel, *formula) &&
            kernel_trips(kernel, (*formula)->over) >= kernel_trips(kernel, longest))
            longest = (*formula)->over;
    return longest;
}

/* A group is as large as the device needs to be busy. Along a row it is at least a wave, whose
 * loads then adjoin; across columns it leaves enough groups side by side for theirs to. */
static void choose_group(const Gpu *gpu, const Kernel *kernel, bool may_split, GpuSchedule *s) {
    Variables items = gpu_items(kernel), over = longest_loop(kernel);
    double count = kernel_trips(kernel, items), length = kernel_trips(kernel, over);
    double wanted = (double)gpu->units * BUSY_THREADS;
    if (length <= SHORT_SUM && !kernel->row_axes)
        return;
    s->interleaved = !kernel->row_axes && reads_columns(kernel, items, over);
    if (s->interleaved) {
        count /= gpu_run_width(kernel, items, s->vector);
        s->group_size = power_for(fmin(wanted / count / 2, length / FEWEST_TRIPS),
                                  s->threads / power_for(count, 8));
    } else {
        length /= gpu_run_width(kernel, over, s->vector);
        double least = fmax(fmax(gpu->wave_width, 32), length / FEWEST_TRIPS / 2);
        s->group_size = power_for(fmin(length, fmax(least, wanted / count)), s->threads);
    }
    double trips = length / s->group_size;
    if (may_split && trips >= 8 * FEWEST_TRIPS && count * s->group_size <= wanted / 4)
        s->splits =
            power_for(fmin(wanted / count / s->group_size, trips / 2 / FEWEST_TRIPS), MOST_SPLITS);
}

GpuSchedule gpu_schedule_of_groups(const Device *device, const Kernel *kernel, bool may_split) {
    const Gpu *gpu = device->gpu;
    GpuSchedule s = {GPU_GROUPS, power_for(USUAL_THREADS, gpu->block_threads), run_for(kernel),
                     .splits = 1, .group_size = 1};
    Variables items = gpu_items(kernel);
    double count = kernel_trips(kernel, items), wanted = (double)gpu->units * BUSY_THREADS;
    /* Runs save instructions, but a small kernel gains more from threads. */
    if (!longest_loop(kernel))
        s.vector = power_for(count / gpu->units / s.threads, s.vector);
    if (kernel->kind == KERNEL_MAP) {
        choose_group(gpu, kernel, may_split, &s);
    } else if (kernel->kind == KERNEL_SCATTER) {
        double updates = kernel_trips(kernel, kernel->axes & ~items);
        s.splits = power_for(fmin(wanted / count, updates / SHORT_SCATTER), MOST_SPLITS);
    } else if (kernel->kind == KERNEL_SCAN) {
        double length = kernel_trips(kernel, kernel->stores.items[0]->value->over);
        s.group_size = power_for(fmin(wanted / count / 8, length / SHORT_SUM), s.threads);
    } else {
        s.group_size = power_for((double)expr_hint(kernel->length), s.threads);
    }
    double threads =
        count * s.group_size * s.splits / (s.group_size == 1 || s.interleaved ? s.vector : 1);
    while (s.threads > max_int(s.group_size, 64) && !s.interleaved &&
           threads < s.threads * gpu->units)
        s.threads /= 2;
    return s;
}

GpuSchedule gpu_schedule_default(ExprPool *pool, const Device *device, const Kernel *kernel) {
    (void)pool;
    if (kernel->kind == KERNEL_ATTENTION)
        return gpu_schedule_of_attention(device->gpu, kernel);
    Packed packed;
    if (gpu_find_packed(kernel, &packed))
        return gpu_schedule_of_packed(device->gpu, kernel, &packed);
    GpuSchedule tiles;
    if (gpu_schedule_of_tiles(device->gpu, kernel, &tiles))
        return tiles;
    return gpu_schedule_of_groups(device, kernel, gpu_can_split(kernel));
}

static bool is_power_up_to(int value, int most) {
    return value >= 1 && value <= most && !(value & (value - 1));
}

static const char *fault_of_tiles(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *s) {
    if (!is_power_up_to(s->rows, LONGEST_SIDE) || !is_power_up_to(s->columns, LONGEST_SIDE) ||
        !is_power_up_to(s->depth, LONGEST_SIDE))
        return "a tile's sides must be powers of two";
    if (s->stages < 1 || s->stages > MOST_STAGES || !is_power_up_to(s->kpack, 2))
        return "the stages or kpack are out of range";
    if (kernel->kind == KERNEL_ATTENTION)
        return gpu_tile_attention(gpu, kernel, s, &(AttentionTiling){0});
    Packed packed;
    if (gpu_find_packed(kernel, &packed))
        return gpu_tile_packed(gpu, &packed, s, &(PackedTiling){0});
    Contraction contraction;
    if (!gpu_find_contraction(kernel, &contraction))
        return "the kernel is no contraction";
    return gpu_tile(gpu, &contraction, s, &(Tiling){0});
}

static bool can_split(const Kernel *kernel) {
    return kernel->kind == KERNEL_ATTENTION
               ? gpu_can_split_attention(kernel)
               : kernel->kind == KERNEL_SCATTER || gpu_can_split(kernel);
}

const char *gpu_schedule_fault(ExprPool *pool, const Device *device, const Kernel *kernel,
                               const GpuSchedule *s) {
    (void)pool;
    const Gpu *gpu = device->gpu;
    if (!is_power_up_to(s->threads, gpu->block_threads) || s->threads < gpu->wave_width)
        return "the device has no blocks of so many threads";
    if (!is_power_up_to(s->vector, ACCESS_BYTES))
        return "the vector width must be a power of two up to 16";
    if (s->splits < 1 || s->splits > MOST_SPLITS || (s->splits > 1 && !can_split(kernel)))
        return "the kernel cannot be split so";
    if (s->waves_per_eu < 0 || s->waves_per_eu > gpu->most_waves_per_eu)
        return "the device cannot hold so many waves";
    if (s->form == GPU_TILES)
        return fault_of_tiles(gpu, kernel, s);
    if (s->form != GPU_GROUPS || kernel->kind == KERNEL_ATTENTION ||
        !is_power_up_to(s->group_size, kernel->kind == KERNEL_SCATTER ? 1 : s->threads) ||
        (kernel->kind != KERNEL_MAP && s->interleaved))
        return "the kernel cannot have such groups";
    if ((s->splits > 1 || s->interleaved) && gpu_find_packed(kernel, &(Packed){0}))
        return "a group must have all of its packed codes, side by side";
    return NULL;
}

/* The longer of moving the bytes and of waiting for each thread's loads in turn. */
static double cycles_of_groups(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *s) {
    Variables items = gpu_items(kernel), over = longest_loop(kernel);
    bool runs_of_items = !kernel->row_axes && (s->group_size == 1 || s->interleaved);
    int width = gpu_run_width(kernel, runs_of_items ? items : over, s->vector);
    double threads =
        kernel_trips(kernel, items) / (runs_of_items ? width : 1) * s->group_size * s->splits;
    double trips =
        ceil(kernel_trips(kernel, over) / (runs_of_items ? 1 : width) / s->group_size / s->splits);
    double busy = fmax(fmin(ceil(threads / s->threads), gpu->units), 1);
    double moving = kernel_bytes(kernel) / GLOBAL_BYTES / busy * (1 + 0.25 / width);
    double waiting = ceil(threads / busy / BUSY_THREADS) *
                     (ceil(trips / FEWEST_TRIPS) * LATENCY + log2(s->group_size) * STEP_CYCLES / 4);
    return fmax(moving, waiting) + (s->splits > 1 ? LAUNCH_CYCLES : 0);
}

double gpu_schedule_cycles(ExprPool *pool, const Device *device, const Kernel *kernel,
                           const GpuSchedule *schedule) {
    (void)pool;
    if (kernel->kind == KERNEL_ATTENTION)
        return gpu_cycles_of_attention(device->gpu, kernel, schedule);
    Packed packed;
    if (gpu_find_packed(kernel, &packed))
        return gpu_cycles_of_packed(device->gpu, kernel, &packed, schedule);
    return schedule->form == GPU_TILES ? gpu_cycles_of_tiles(device->gpu, kernel, schedule)
                                       : cycles_of_groups(device->gpu, kernel, schedule);
}

char *gpu_schedule_describe(Arena *arena, const GpuSchedule *s) {
    Text text = text_start(arena);
    if (s->form == GPU_TILES)
        text_add(&text, "tile %dx%dx%d, stages %d, ", s->rows, s->columns, s->depth, s->stages);
    else if (s->group_size > 1)
        text_add(&text, "%s of %d, ", s->interleaved ? "columns" : "groups", s->group_size);
    text_add(&text, "threads %d, vector %d", s->threads, s->vector);
    if (s->splits > 1)
        text_add(&text, ", splits %d", s->splits);
    if (s->form == GPU_TILES && s->matrix_instr_nonkdim)
        text_add(&text, ", matrix %d, kpack %d", s->matrix_instr_nonkdim, s->kpack);
    if (s->waves_per_eu)
        text_add(&text, ", waves_per_eu %d", s->waves_per_eu);
    return text.chars;
}
