/* Picks the tile of attention whose estimated time is least. */
#include "codegen/gpu/attention_tiling.h"

#include "base/integer.h"
#include "codegen/gpu/defaults.h"

#include <math.h>

enum {
    FEWEST_COLUMNS = 8, /* A square of so many suits any wave, whatever rows it leaves idle. */
    MOST_LINES = 128,
    DEEPEST_HEAD = 256,
    USUAL_SHARED_BYTES = 96 << 10,
    MOST_KEY_SPLITS = 128,
    SCORE_INSTRUCTIONS = 8, /* from a score to its weight; twice as many for an exact exponential */
    FOLD_CYCLES = 250,      /* of a step's barrier and shuffles, which other blocks can hide */
    OWN_BYTES = 64,         /* that a unit can load in a cycle, while the others leave it room */
    MOST_RUNS = 16,         /* of a thread in a step, each of whose addresses may take registers */
    STAGING_REGISTERS = 24, /* that hiprtc was seen to need beside those */
    MOST_WAITING = 64,      /* registers for the runs on their way to shared memory */
};

typedef struct {
    const Gpu *gpu;
    const Kernel *kernel;
    Attention work;
    double batch, rows, length, width, depth;
    int most_splits;
    GpuSchedule best;
    double best_cycles;
} Search;

static Search start_search(const Gpu *gpu, const Kernel *kernel) {
    Search s = {gpu, kernel, gpu_find_attention(kernel), .best_cycles = INFINITY};
    const Contraction *result = &s.work.result, *scores = s.work.scores;
    s.batch = fmax(kernel_trips(kernel, result->batch), 1);
    s.rows = fmax(kernel_trips(kernel, result->rows), 1);
    s.length = fmax(kernel_trips(kernel, result->depth), 1);
    s.width = fmax(kernel_trips(kernel, result->columns), 1);
    for (int i = 0; i < s.work.score_count; i++)
        s.depth = fmax(s.depth, kernel_trips(kernel, scores[i].depth));
    s.most_splits = gpu_can_split_attention(kernel) ? MOST_KEY_SPLITS : 1;
    return s;
}

static double waiting_registers(const Search *s, const AttentionTiling *t, int threads) {
    const Contraction *c = s->work.scores;
    const Formula *keys = c->products[0]->operands[1];
    bool is_direct =
        keys->kind == FORMULA_LOAD &&
        gpu_copies_directly(s->gpu, keys, t->whole.held[1],
                            gpu_access_width(s->kernel, &keys->access, c->depth, ACCESS_BYTES));
    double share = !is_direct ? 1 : tiling_has(&t->whole, MATRIX_MMA) ? 0 : 0.5;
    return share * t->stage_bytes / 4 / threads;
}

typedef struct {
    double multiplying, reading;
} Cycles;

static void add_product(Cycles *cycles, const Product *p, double units, bool reads_rows) {
    const Tiling *t = &p->tiling;
    double bytes = dtype_info[t->held[1]].bytes, depth = units * p->reads * t->read_depth;
    double rows = t->row_fragments * t->fragment_rows, columns = p->fragments * t->fragment_columns;
    double rate = t->instruction ? MATRIX_BYTES : MULTIPLIES * 4.;
    cycles->multiplying += rows * columns * depth * bytes / rate;
    /* Threads that read the same line share the read, which halves its cost. */
    cycles->reading +=
        (reads_rows * rows + columns) * depth * bytes / SHARED_BYTES / (t->instruction ? 1 : 2);
}

/* How long a step would take if it had a unit to itself, and enough waves. */
static double step_cycles(const Search *s, const GpuSchedule *at, const AttentionTiling *t) {
    bool is_plain = !t->whole.instruction;
    double units = (double)at->threads / t->whole.unit_threads, pieces = ceil(s->depth / at->depth);
    Cycles cycles = {0};
    for (int i = 0; i < s->work.score_count; i++)
        add_product(&cycles, &t->scores[i], units * pieces, !t->holds_rows);
    for (int i = 0; i < s->work.result.parts; i++)
        add_product(&cycles, &t->results[i], units, is_plain);
    double others = ((double)at->rows * at->columns * SCORE_INSTRUCTIONS * (1 + is_plain) +
                     (double)at->threads *
                         (tiling_sums(&t->whole) + 4 * waiting_registers(s, t, at->threads))) /
                    MULTIPLIES;
    double all = cycles.multiplying + cycles.reading + others;
    double most = fmax(fmax(cycles.multiplying + is_plain * others, cycles.reading), others);
    return most + (all - most) / 2;
}

static double estimate(const Search *s, const GpuSchedule *at, const AttentionTiling *t) {
    const Gpu *gpu = s->gpu;
    double blocks =
        s->batch * ceil(s->rows / at->rows) * ceil(s->width / t->whole.columns) * at->splits;
    double steps = ceil(s->length / at->columns / at->splits), rounds = ceil(blocks / gpu->units);
    double registers = t->registers + waiting_registers(s, t, at->threads);
    double resident = fmax(floor(fmin((double)gpu->unit_shared_bytes / (t->bytes + 1024),
                                      gpu->unit_registers / registers / at->threads)),
                           1);
    if (s->work.causal && rounds > resident)
        steps = fmin(steps, (steps + (double)at->rows / at->columns) / 2);
    double together = fmin(resident, rounds), turns = fmax(rounds / resident, 1);
    double waves = at->threads * together / (double)max_int(gpu->wave_width, 32) / SCHEDULERS;
    /* A scheduler with one wave idles between dependent instructions. */
    double computing = step_cycles(s, at, t) * (1 + 0.5 / waves) / fmin(waves, 1);
    double rate = fmin(GLOBAL_BYTES * rounds * gpu->units / blocks, OWN_BYTES);
    double loading = t->stage_bytes / rate;
    if (t->is_deep)
        loading += s->work.score_count *
                   (s->depth * (at->rows + at->columns) - at->depth * at->columns) *
                   dtype_info[t->whole.held[0]].bytes / rate;
    double idle = FOLD_CYCLES + (s->work.mask || s->work.peak ? LATENCY / 2. : 0);
    double step = fmax(computing, loading) + fmin(computing, loading) / 4 + idle / together;
    double waits = t->is_deep ? steps * (ceil(s->depth / at->depth) + 1)
                              : (steps - 1) / fmax(t->stages - 1, 1);
    if (t->stages == 1)
        step += (waits / steps * LATENCY + (steps > 1) * fmin(computing, loading)) / together;
    double results = (double)at->rows * t->whole.columns * t->whole.parts;
    double ending = results * 4 * (2. * t->whole.slices / SHARED_BYTES + 1 / rate);
    double cycles = fmax(rounds * steps * step, turns * waits * LATENCY) + rounds * ending +
                    turns * (LATENCY + fmin(computing, loading));
    if (at->splits > 1)
        cycles += t->whole.cluster > 1
                      ? (1 + log2(at->splits)) * LATENCY
                      : LAUNCH_CYCLES + 2 * blocks * results * 4 / GLOBAL_BYTES / gpu->units;
    return cycles;
}

/* It must not spill, and each stage must hide some latency. Only direct copies can be more than one
 * step ahead. */
static bool is_safe_default(const Search *s, const GpuSchedule *at, const AttentionTiling *t) {
    double waiting = waiting_registers(s, t, at->threads);
    int most = (int)min_int(min_int(s->gpu->thread_registers, MOST_REGISTERS),
                            s->gpu->unit_registers / at->threads);
    /* Without a matrix instruction, a compiler reads far ahead of each sum. */
    double needed = t->registers + waiting + (t->whole.instruction ? 0 : tiling_sums(&t->whole));
    needed += s->gpu->copies_directly || s->gpu->wave_width == 1 ? 0 : STAGING_REGISTERS;
    return needed <= most && waiting <= MOST_WAITING &&
           t->stage_bytes <= at->threads * MOST_RUNS * ACCESS_BYTES &&
           (at->stages <= 2 || !waiting) &&
           at->stages <= ceil(s->length / at->columns / at->splits);
}

/* OpenCL compiles at the first launch, and slowly where a thread has much to do in a step. */
static bool compiles_quickly(const Gpu *gpu, const GpuSchedule *at, const AttentionTiling *t) {
    enum { MOST_SUMS = 24, MOST_BYTES = 64 };
    return gpu->wave_width > 1 ||
           (tiling_sums(&t->whole) + tiling_sums(&t->scores->tiling) <= MOST_SUMS &&
            t->stage_bytes <= at->threads * MOST_BYTES && at->stages == 1);
}

static void try_stages_and_splits(Search *s, GpuSchedule at) {
    enum { MOST_STAGES = 3, SLOW_TO_COMPILE = 16 };
    for (at.stages = 1; at.stages <= MOST_STAGES; at.stages++) {
        for (at.splits = 1; at.splits <= s->most_splits; at.splits *= 2) {
            AttentionTiling tiling;
            if (gpu_tile_attention(s->gpu, s->kernel, &at, &tiling))
                break;
            double cycles = estimate(s, &at, &tiling) *
                            (compiles_quickly(s->gpu, &at, &tiling) ? 1 : SLOW_TO_COMPILE);
            if (cycles < s->best_cycles && is_safe_default(s, &at, &tiling)) {
                s->best = at;
                s->best_cycles = cycles;
            }
            if (2. * at.splits * at.columns > s->length ||
                s->batch * ceil(s->rows / at.rows) * at.splits > 2 * s->gpu->units)
                break;
        }
    }
}

static void search_tiles(Search *s, GpuSchedule at) {
    int fewest_threads = (int)max_int(s->gpu->wave_width, 32);
    int most_threads = power_for(USUAL_THREADS, s->gpu->block_threads);
    int rows = power_for(fmax(s->rows, fmax(at.matrix_instr_nonkdim, FEWEST_COLUMNS)), MOST_LINES);
    int columns = power_for(fmax(s->length, fewest_threads), MOST_LINES);
    for (at.rows = 1; at.rows <= rows; at.rows *= 2)
        for (at.columns = FEWEST_COLUMNS; at.columns <= columns; at.columns *= 2)
            for (at.threads = fewest_threads; at.threads <= most_threads; at.threads *= 2)
                try_stages_and_splits(s, at);
}

/* Pieces of a head are tried if the whole does not fit, or leaves little room for the rest. */
GpuSchedule gpu_schedule_of_attention(const Gpu *gpu, const Kernel *kernel) {
    Search s = start_search(gpu, kernel);
    const MatrixInstruction *instruction = gpu_instruction(gpu, s.work.scores->products[0], 0);
    GpuSchedule at = {GPU_TILES, .vector = ACCESS_BYTES, .group_size = 1,
                      .matrix_instr_nonkdim = instruction ? instruction->m : 0};
    int least = instruction ? instruction->k : 4;
    int deepest = power_for(fmax(s.depth, least), DEEPEST_HEAD);
    bool is_cramped = !instruction && gpu->shared_bytes < USUAL_SHARED_BYTES;
    for (at.depth = deepest; at.depth >= least; at.depth /= 2) {
        at.kpack = at.depth > least && !(instruction && instruction->layout == MATRIX_WMMA) ? 2 : 1;
        search_tiles(&s, at);
        if (isfinite(s.best_cycles) && (!is_cramped || at.depth <= 32))
            break;
    }
    ensure(isfinite(s.best_cycles));
    return s.best;
}

double gpu_cycles_of_attention(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *schedule) {
    Search s = start_search(gpu, kernel);
    AttentionTiling tiling;
    gpu_tile_attention(gpu, kernel, schedule, &tiling);
    return estimate(&s, schedule, &tiling);
}
