/* The default schedules of packed products, and what each schedule costs. */
#include "codegen/gpu/packed.h"

#include "base/integer.h"
#include "codegen/gpu/defaults.h"

#include <math.h>

enum {
    USUAL_PROMPT = 128,      /* tokens to plan for, if the example has fewer than a run may */
    STREAMING_THREADS = 256, /* of a compute unit, whose loads cover the memory's latency */
    MOST_HELD = 64,          /* registers, for sums and for what waits to be staged */
    MOST_UNROLLED = 256,     /* sums in a step; with more, NVRTC was seen to spill */
    STEP_INSTRUCTIONS = 60,  /* with which a wave finds its stage and its copies */
    MOST_SPLITS = 8,
    FEWEST_THREADS = 64, /* of a block */
};

static double count_columns(const Kernel *kernel, const Packed *p) {
    return kernel_trips(kernel, p->contraction.columns);
}

static double count_chunks(const Kernel *kernel, const Packed *p) {
    return kernel_trips(kernel, p->contraction.depth);
}

/* A group is large enough to hold all of its columns' codes, and to keep the device busy.
 * Beyond a wave, its sums need barriers. */
static GpuSchedule schedule_streams(const Gpu *gpu, const Kernel *kernel, const Packed *p,
                                    double rows) {
    GpuSchedule s = {GPU_GROUPS, .vector = rows > FEW_TOKENS ? 4 : 2, .splits = 1, .group_size = 1};
    double chunks = count_chunks(kernel, p), wanted = (double)gpu->units * STREAMING_THREADS;
    double lines = count_columns(kernel, p) * ceil(rows / STREAMED_ROWS);
    while (s.vector > 1 && lines / s.vector * chunks < wanted)
        s.vector /= 2;
    double groups = lines / gpu_streamed_columns(kernel, p, &s);
    int most = power_for(chunks, power_for(USUAL_THREADS, gpu->block_threads));
    while (s.group_size < most &&
           (s.group_size * gpu_streamed_chunks(kernel, p, &s) < chunks ||
            s.group_size * groups < wanted / (s.group_size < gpu->wave_width ? 1 : 4)))
        s.group_size *= 2;
    int fewest = (int)max_int(s.group_size, FEWEST_THREADS);
    int usual = (int)max_int(fewest, 2L * FEWEST_THREADS);
    s.threads = groups * s.group_size < usual * gpu->units ? fewest : usual;
    return s;
}

static double cycles_of_streams(const Gpu *gpu, const Kernel *kernel, const Packed *p,
                                const GpuSchedule *s, double rows) {
    double chunks = count_chunks(kernel, p), width = gpu_streamed_columns(kernel, p, s);
    double passes = ceil(rows / STREAMED_ROWS), columns = count_columns(kernel, p);
    double threads = columns / width * passes * s->group_size;
    double busy = fmin(ceil(threads / s->threads), gpu->units);
    double weights = passes * columns * chunks * packed_chunk_bytes(p) / GLOBAL_BYTES;
    double inputs = rows * columns / width * chunks * p->chunk / SHARED_BYTES;
    double batches = ceil(chunks / s->group_size / gpu_streamed_chunks(kernel, p, s));
    double waits = ceil(threads / busy / STREAMING_THREADS / 2) * batches * (1 + rows / passes / 2);
    return fmax((weights + inputs) / busy, waits * LATENCY);
}

static int count_unrolled(const Tiling *t) {
    return tiling_sums(t) * t->depth / TILED_CHUNK / t->slices;
}

/* NVRTC was seen to read ahead through a step, as far as its registers allow. */
static double count_registers(const Gpu *gpu, const Packed *p, const Tiling *t) {
    double ahead = p->has_one_scale ? tiling_sums(t) : 0.65 * count_unrolled(t);
    return fmin(90 + ahead, gpu->thread_registers);
}

/* A sum takes two instructions to scale in each chunk, and each fragment of weights about ten. */
static double cycles_of_tiles(const Gpu *gpu, const Kernel *kernel, const Packed *p,
                              const GpuSchedule *s, const Tiling *t, double rows) {
    double steps = ceil(count_chunks(kernel, p) * TILED_CHUNK / t->depth / s->splits);
    double blocks = ceil(rows / t->rows) * ceil(count_columns(kernel, p) / t->columns) * s->splits;
    double rounds = ceil(blocks / gpu->units), waves = (double)s->threads / gpu->wave_width;
    double registers = count_registers(gpu, p, t) * s->threads;
    double resident =
        fmin((double)gpu->unit_shared_bytes / tiling_bytes(t), gpu->unit_registers / registers);
    resident = fmin(fmax(floor(resident), 1), rounds);
    double in_chunk = (p->has_one_scale ? 1 : 2.25) * tiling_sums(t) + 3 * t->row_fragments +
                      10 * t->column_fragments;
    double loading = (double)t->stage_bytes / GLOBAL_BYTES;
    double of_wave =
        in_chunk * t->depth / TILED_CHUNK / t->slices + STEP_INSTRUCTIONS + loading / 2 / waves;
    double sharing = ceil(waves * resident / SCHEDULERS); /* one alone often waits for itself */
    double issuing = of_wave * (sharing + 0.4) / resident;
    double step = fmax(issuing, loading) + fmin(issuing, loading) / 4 + STEP_CYCLES / resident;
    step = fmax(step, LATENCY / resident / fmax(t->stages - 1, 1));
    double results = 4. * t->rows * t->columns;
    double ending =
        results * (2. * t->slices / SHARED_BYTES + (s->splits > 1 ? 2. : 1.) / GLOBAL_BYTES);
    double joining = t->cluster > 1 ? LATENCY : s->splits > 1 ? LAUNCH_CYCLES : 0;
    return rounds * (steps * step + ending) + ceil(rounds / resident) * LATENCY + joining;
}

typedef struct {
    const Gpu *gpu;
    const Kernel *kernel;
    const Packed *packed;
    double rows, fewest_rows;
    GpuSchedule best;
    double best_cycles;
} Search;

static void try_tile(Search *s, GpuSchedule at) {
    PackedTiling tiling;
    const Tiling *t = &tiling.tiling;
    double steps = ceil(count_chunks(s->kernel, s->packed) * TILED_CHUNK / at.depth / at.splits);
    if ((at.splits - 1) * steps * at.depth >= count_chunks(s->kernel, s->packed) * TILED_CHUNK)
        return; /* a block would have nothing to add */
    at.stages = (int)fmin(steps, s->gpu->copies_directly ? 4 : 2);
    while (gpu_tile_packed(s->gpu, s->packed, &at, &tiling))
        if (--at.stages < 2)
            return;
    double cycles = cycles_of_tiles(s->gpu, s->kernel, s->packed, &at, t, s->rows) +
                    cycles_of_tiles(s->gpu, s->kernel, s->packed, &at, t, s->fewest_rows) / 2;
    int waiting = s->gpu->copies_directly ? 0 : t->stage_bytes / at.threads / 4;
    if (cycles < s->best_cycles && tiling_sums(t) + waiting <= MOST_HELD &&
        count_unrolled(t) <= MOST_UNROLLED) {
        s->best = at;
        s->best_cycles = cycles;
    }
}

/* Returns false if no tile suits. A dynamic number of tokens must also do well when it is small. */
static bool schedule_tiles(const Gpu *gpu, const Kernel *kernel, const Packed *p,
                           GpuSchedule *schedule) {
    enum { SHORTEST = 16, LONGEST = 128, SHALLOWEST = 4 * TILED_CHUNK, DEEPEST = 2 * SHALLOWEST };
    Expr rows = kernel_count(kernel, p->contraction.rows);
    Search s = {gpu,
                kernel,
                p,
                (double)max_int(expr_hint(rows), min_int(expr_high(rows), USUAL_PROMPT)),
                (double)max_int(expr_low(rows), 1),
                .best_cycles = INFINITY};
    GpuSchedule at = {GPU_TILES, .vector = ACCESS_BYTES, .group_size = 1,
                      .matrix_instr_nonkdim = SHORTEST, .kpack = 1};
    int most_splits = gpu_can_split(kernel) ? MOST_SPLITS : 1;
    for (at.rows = SHORTEST; at.rows <= LONGEST; at.rows *= 2)
        for (at.columns = SHORTEST; at.columns <= LONGEST; at.columns *= 2)
            for (at.depth = SHALLOWEST; at.depth <= DEEPEST; at.depth *= 2)
                for (at.threads = FEWEST_THREADS; at.threads <= USUAL_THREADS; at.threads *= 2)
                    for (at.splits = 1; at.splits <= most_splits; at.splits *= 2)
                        try_tile(&s, at);
    *schedule = s.best;
    return isfinite(s.best_cycles);
}

GpuSchedule gpu_schedule_of_packed(const Gpu *gpu, const Kernel *kernel, const Packed *p) {
    double rows = fmax(kernel_trips(kernel, p->contraction.rows), 1);
    GpuSchedule tiles;
    return rows > FEW_TOKENS && schedule_tiles(gpu, kernel, p, &tiles)
               ? tiles
               : schedule_streams(gpu, kernel, p, rows);
}

double gpu_cycles_of_packed(const Gpu *gpu, const Kernel *kernel, const Packed *p,
                            const GpuSchedule *schedule) {
    double rows = fmax(kernel_trips(kernel, p->contraction.rows), 1);
    PackedTiling tiling;
    if (schedule->form != GPU_TILES || gpu_tile_packed(gpu, p, schedule, &tiling))
        return cycles_of_streams(gpu, kernel, p, schedule, rows);
    return cycles_of_tiles(gpu, kernel, p, schedule, &tiling.tiling, rows);
}

bool gpu_find_alternative(const Gpu *gpu, const Kernel *kernel, Alternative *alternative) {
    Packed p;
    if (!gpu_find_packed(kernel, &p))
        return false;
    Expr rows = kernel_count(kernel, p.contraction.rows);
    GpuSchedule tiles;
    if (expr_low(rows) > FEW_TOKENS || expr_high(rows) <= FEW_TOKENS ||
        !schedule_tiles(gpu, kernel, &p, &tiles))
        return false;
    Expr has_many = expr_min(expr_div(rows, fixed(FEW_TOKENS + 1)), fixed(1));
    *alternative = expr_hint(rows) > FEW_TOKENS
                       ? (Alternative){schedule_streams(gpu, kernel, &p, 1),
                                       expr_sub(fixed(1), has_many), "for few tokens"}
                       : (Alternative){tiles, has_many, "for many tokens"};
    return true;
}
