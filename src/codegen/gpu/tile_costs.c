/* Picks the tile whose estimated time is least. */
#include "codegen/gpu/defaults.h"

#include "base/integer.h"

#include <math.h>

enum {
    MOST_WAITING = 56,       /* registers for the runs on their way to shared memory */
    FEWEST_LINES = 4,        /* of a side; for less, groups do better */
    FEWEST_MATRIX_LINES = 8, /* of the longer side */
    MOST_LINES = 256,
    DEEPEST_BYTES = 512,
    MOST_USUAL_SUMS = 64,
    RUN_INSTRUCTIONS = 6,   /* to find, load and store one; a border takes as many again */
    STEP_INSTRUCTIONS = 15, /* of a warp, for the loop itself */
    RESERVED_BYTES = 1024,  /* of shared memory, for each block */
    MOST_DEFAULT_STAGES = 8,
    MOST_DEFAULT_SPLITS = 256,
};

typedef struct {
    const Gpu *gpu;
    const Kernel *kernel;
    Contraction contraction;
    double batch, rows, columns, depth;
    int widths[2]; /* of each operand's runs */
    int most_splits;
    GpuSchedule best;
    double best_cycles;
} Search;

static void measure_operands(Search *s) {
    const Contraction *c = &s->contraction;
    s->batch = fmax(kernel_trips(s->kernel, c->batch), 1);
    s->rows = fmax(kernel_trips(s->kernel, c->rows), 1);
    s->columns = fmax(kernel_trips(s->kernel, c->columns), 1);
    s->depth = fmax(kernel_trips(s->kernel, c->depth), 1);
    for (int i = 0; i < 2; i++) {
        const Access *access = &unrounded(c->products[0]->operands[i])->access;
        Variables side = i ? c->columns : c->rows;
        s->widths[i] =
            gpu_access_width(s->kernel, access, c->lies_across[i] ? side : c->depth, ACCESS_BYTES);
    }
}

/* Of a block's step. Instructions are counted for each 32 threads. */
typedef struct {
    double bytes, instructions, registers;
    bool direct;
} Loading;

static Loading estimate_loading(const Search *s, const Tiling *t, int threads) {
    Loading all = {.direct = true};
    for (int i = 0; i < 2; i++) {
        const Formula *load = unrounded(s->contraction.products[0]->operands[i]);
        int run_bytes = s->widths[i] * dtype_info[load->dtype].bytes;
        double runs = (double)(i ? t->columns * t->parts : t->rows) * t->depth / s->widths[i];
        bool crosses = s->contraction.lies_across[i] != t->operands[i].is_across;
        bool direct = !crosses && gpu_copies_directly(s->gpu, load, t->held[i], s->widths[i]);
        all.bytes += runs * fmax(run_bytes, 4);
        double held = direct ? 0 : ceil(run_bytes / 4.);
        all.registers += ceil(runs / threads) * (1 + held + (load->access.border ? 2 : 0));
        all.instructions +=
            runs / 32 *
            (RUN_INSTRUCTIONS * (load->access.border ? 2 : 1) + (crosses ? 2 * s->widths[i] : 0));
        all.direct &= direct;
    }
    return all;
}

/* How many blocks a unit holds at once. NVRTC was seen to give the plain tile three registers for
 * each sum, as it reads ahead. */
static double count_resident(const Gpu *gpu, const Tiling *t, int threads, double waiting) {
    double sums = tiling_sums(t) * dtype_info[t->sum].bytes / 4.;
    double registers =
        fmin((t->instruction ? 1.5 : 3) * sums + waiting + 32, gpu->thread_registers);
    double blocks = fmin((double)gpu->unit_shared_bytes / (tiling_bytes(t) + RESERVED_BYTES),
                         gpu->unit_registers / registers / threads);
    return fmax(floor(blocks), 1);
}

/* A step's cycles on a unit that other blocks keep busy, and on one that has this block alone. */
typedef struct {
    double busy, alone;
} StepCost;

static StepCost estimate_step(const Tiling *t, const Loading *loading, int threads,
                              double bandwidth) {
    int bytes = dtype_info[t->held[1]].bytes;
    double depth_bytes = (double)t->depth * bytes, warps = threads / 32.;
    double work = (double)t->rows * t->columns * t->parts * depth_bytes;
    double multiplying = work / (t->instruction ? MATRIX_BYTES : 4 * MULTIPLIES);
    double lines = t->row_fragments * t->fragment_rows + t->column_fragments * t->fragment_columns;
    /* Threads that read the same line share the read, which halves its cost. */
    double reads = lines * t->row_units * t->column_units * depth_bytes / SHARED_BYTES /
                   (t->instruction ? 1 : 2);
    double instructions = loading->instructions + STEP_INSTRUCTIONS * warps;
    instructions += t->instruction ? multiplying + reads / 4 : SCHEDULERS * multiplying + reads / 2;
    double busy = fmax(fmax(multiplying, reads + loading->bytes / SHARED_BYTES),
                       fmax(loading->bytes / bandwidth, instructions / SCHEDULERS));
    /* A warp has one scheduler's share of the arithmetic, and issues every other cycle. */
    return (StepCost){busy,
                      BARRIER_CYCLES + fmax(2 * instructions, SCHEDULERS * multiplying) / warps};
}

/* The time is near the longer of a unit's work and of its blocks' chains of latencies. */
static double estimate(const Search *s, const GpuSchedule *schedule, const Tiling *t) {
    Loading loading = estimate_loading(s, t, schedule->threads);
    double steps = ceil(s->depth / t->depth / schedule->splits);
    double results = (double)t->rows * t->columns * t->parts;
    double blocks =
        s->batch * ceil(s->rows / t->rows) * ceil(s->columns / t->columns) * schedule->splits;
    double rounds = ceil(blocks / s->gpu->units);
    double resident = count_resident(s->gpu, t, schedule->threads, loading.registers);
    double turns = ceil(rounds / resident), idle = rounds * s->gpu->units / blocks;
    StepCost step = estimate_step(t, &loading, schedule->threads, GLOBAL_BYTES * fmin(idle, 2));
    double waiting = steps <= t->stages ? 0 : LATENCY / fmax(t->stages - 1, 0.5);
    double ending = results * 4 * (2. * t->slices / SHARED_BYTES + 1. / GLOBAL_BYTES / t->cluster);
    double chain = LATENCY + steps * fmax(step.alone, waiting) +
                   results / schedule->threads * (4 * t->slices + 16. / t->cluster);
    double cycles = hypot(rounds * (steps * step.busy + ending), turns * chain);
    if (t->cluster > 1)
        cycles += turns * CLUSTER_CYCLES + 2 * rounds * results * t->slices * 4 / GLOBAL_BYTES;
    else if (schedule->splits > 1)
        cycles += LAUNCH_CYCLES + rounds * results * 4 / GLOBAL_BYTES;
    /* The next launch can start early only beside it. */
    return cycles + (s->gpu->overlaps_launches && resident <= rounds ? LATENCY : 0);
}

/* It must not spill, and each stage must hide some latency. Only direct copies can be more than one
 * step ahead, and only they leave registers for the most sums. */
static bool is_safe_default(const Search *s, const GpuSchedule *schedule, const Tiling *t) {
    Loading loading = estimate_loading(s, t, schedule->threads);
    double steps = ceil(s->depth / t->depth / schedule->splits);
    int most_sums = MOST_USUAL_SUMS * (t->instruction && loading.direct ? 2 : 1);
    most_sums /= tiling_has(t, MATRIX_WMMA) ? 2 : 1; /* whose operands take twice the registers */
    return tiling_sums(t) * dtype_info[t->sum].bytes / 4 <= most_sums &&
           loading.registers <= MOST_WAITING && t->stages <= steps &&
           (t->stages > 1 || steps == 1) && (t->stages <= 2 || loading.direct);
}

static void try_stages_and_splits(Search *s, GpuSchedule schedule) {
    double tiles = s->batch * ceil(s->rows / schedule.rows) * ceil(s->columns / schedule.columns);
    for (schedule.splits = 1; schedule.splits <= s->most_splits;
         schedule.splits += schedule.splits < s->gpu->cluster_blocks
                                ? schedule.splits
                                : (int)max_int(schedule.splits / 3, 1)) {
        for (schedule.stages = 1; schedule.stages <= MOST_DEFAULT_STAGES; schedule.stages++) {
            Tiling tiling;
            if (gpu_tile(s->gpu, &s->contraction, &schedule, &tiling))
                break;
            double cycles = estimate(s, &schedule, &tiling);
            if (cycles < s->best_cycles && is_safe_default(s, &schedule, &tiling)) {
                s->best = schedule;
                s->best_cycles = cycles;
            }
        }
        if (schedule.stages == 1 || schedule.splits * schedule.depth >= s->depth ||
            tiles * schedule.splits >= 2 * s->gpu->units)
            break;
    }
}

static int fewest_threads(const Gpu *gpu) {
    return (int)max_int(gpu->wave_width, 32);
}

static int most_threads(const Gpu *gpu) {
    return power_for(USUAL_THREADS, gpu->block_threads);
}

static void try_depths_and_threads(Search *s, GpuSchedule at) {
    int deepest =
        power_for(fmax(s->depth, 64),
                  DEEPEST_BYTES / dtype_info[s->contraction.products[0]->operands[1]->dtype].bytes);
    for (at.depth = 8; at.depth <= deepest; at.depth *= 2)
        for (at.threads = fewest_threads(s->gpu); at.threads <= most_threads(s->gpu);
             at.threads *= 2)
            try_stages_and_splits(s, at);
}

static void search_tiles(Search *s, GpuSchedule at) {
    int rows = power_for(fmax(s->rows, at.matrix_instr_nonkdim), MOST_LINES);
    int columns = power_for(fmax(s->columns, at.matrix_instr_nonkdim), MOST_LINES);
    for (at.rows = FEWEST_LINES; at.rows <= rows; at.rows *= 2)
        for (at.columns = FEWEST_LINES; at.columns <= columns; at.columns *= 2)
            try_depths_and_threads(s, at);
}

bool gpu_schedule_of_tiles(const Gpu *gpu, const Kernel *kernel, GpuSchedule *schedule) {
    GpuSchedule start = {GPU_TILES, .vector = ACCESS_BYTES, .splits = 1, .group_size = 1,
                         .kpack = 2};
    Search s = {gpu, kernel, .most_splits = gpu_can_split(kernel) ? MOST_DEFAULT_SPLITS : 1,
                .best_cycles = INFINITY};
    if (!gpu_find_contraction(kernel, &s.contraction))
        return false;
    measure_operands(&s);
    const MatrixInstruction *instruction = gpu_instruction(gpu, s.contraction.products[0], 0);
    /* A matrix instruction is quick enough to waste on a lone row, but not on a batch of them. */
    bool lone = instruction && s.batch == 1 && fmax(s.rows, s.columns) >= FEWEST_MATRIX_LINES;
    if (s.depth < FEWEST_LINES || (fmin(s.rows, s.columns) < FEWEST_LINES && !lone))
        return false;
    start.matrix_instr_nonkdim = instruction ? instruction->m : 0;
    search_tiles(&s, start);
    if (instruction && (s.depth <= instruction->k || s.widths[0] == 1 || s.widths[1] == 1)) {
        start.kpack = 1; /* which allows shallower steps */
        search_tiles(&s, start);
    }
    *schedule = s.best;
    return isfinite(s.best_cycles);
}

double gpu_cycles_of_tiles(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *schedule) {
    Search s = {gpu, kernel, .most_splits = 1};
    Tiling tiling;
    gpu_find_contraction(kernel, &s.contraction);
    gpu_tile(gpu, &s.contraction, schedule, &tiling);
    measure_operands(&s);
    return estimate(&s, schedule, &tiling);
}
