/* A schedule is plain data: how a kernel's axes become tasks, loops, tiles and vector lanes. */
#ifndef TAPER_CODEGEN_CPU_SCHEDULE_H
#define TAPER_CODEGEN_CPU_SCHEDULE_H

#include "device/knobs.h"
#include "lower/kernel.h"

enum {
    VARIABLE_STEP = VARIABLE_LANE + 1, /* which tile along the lane axis */
    VARIABLE_PART, /* which vector of the last such tile, if its width is not known */
    VARIABLE_ROW,  /* a tile's first row */
    VARIABLE_CHUNK,
    VARIABLE_BLOCK,
    VARIABLE_TILE,
};

enum { NO_AXIS = -1, MAX_LEVELS = MAX_RANK + 4, MAX_LANES = 16, MAX_TILE_POINTS = 32 };

typedef enum {
    LEVEL_AXIS,
    LEVEL_BLOCK, /* a run of row tiles */
    LEVEL_TILE,  /* a row tile of that run */
    LEVEL_CHUNK, /* a run of steps along the lane axis */
    LEVEL_STEP,  /* a step of that run */
} LevelKind;

typedef struct {
    LevelKind kind;
    int axis;
    Expr count;
} Level;

/* What to do where the rows are no multiple of a tile's. */
typedef enum {
    ROWS_SHIFTED, /* the last tile overlaps the one before */
    ROWS_MIXED,   /* later tiles have one row fewer */
    ROWS_CLAMPED, /* rows past the end repeat the last */
    ROWS_SINGLY,  /* those that are left go one at a time */
} RowEnding;

typedef struct {
    /* A tile is `rows` consecutive values of the flattened `row_axes`, by `vectors` vectors. */
    int lane_axis, vectors;
    Variables row_axes;
    int rows;
    RowEnding ending;
    Expr row_tiles, tiles_per_block, steps, steps_per_chunk;
    /* Outermost first. The first `task_levels` are the digits of a task's number. */
    Level levels[MAX_LEVELS];
    int level_count, task_levels;
    int depth_group; /* the extent of the depth's last variable, if it runs inside a lane; else 1 */
    int depth_unroll;         /* steps of the innermost loop along the depth that are written out */
    int products_per_pass;    /* of contractions that share `a`; 0 for all */
    bool transposes;          /* a tile is a square, and some load runs along its rows */
    bool unrolls_window;      /* a reduction's innermost loop is written out, so rows share loads */
    bool window_by_rows;      /* and goes a row at a time, so that fewer of those are held */
    bool prefetches_windows;  /* what the next tile's windows add to those of the rows above */
    bool prefetches_epilogue; /* what a tile will load at its end, before its sums begin */
    /* At each step along the depth, this much is fetched of the next panel; or with
     * `prefetches_rows`, of a later tile's rows. */
    int prefetch_bytes;
    bool prefetches_rows;
    /* In odd iterations of a loop, each of this many shares takes its steps backwards, and so
     * starts on the panels that are still in its core's cache. 0 if they never do. */
    int alternates;
    int64_t streamed_bytes; /* a larger result is stored around the caches */
    Expr tasks, task_cycles;
    Setting knobs; /* those that bear on this kernel, with the values that they took */
} Schedule;

static inline int last_variable(Variables variables) {
    return variables ? MAX_VARIABLES - 1 - __builtin_clzll(variables) : NO_AXIS;
}

static inline bool is_function(const Formula *formula) {
    OpClass class = op_info[formula->op].class;
    return formula->kind == FORMULA_APPLY && (class == CLASS_FUNCTION || class == CLASS_ACTIVATION);
}

/* Whether the prelude can take several vectors through it together. */
static inline bool is_long_function(const Formula *formula) {
    Op op = formula->op;
    return formula->kind == FORMULA_APPLY && formula->dtype == F32 &&
           (op == OP_exp || op == OP_tanh || op == OP_erf || op == OP_sigmoid || op == OP_silu ||
            op == OP_gelu);
}

/* `wanted` may be NULL, and any values of the device's knobs give right code. */
Schedule schedule_create(ExprPool *pool, const Device *device, int threads, const Kernel *kernel,
                         const Setting *wanted);
/* In attention.c, beside its only reader. */
void schedule_attention(const Device *device, const Kernel *kernel, Schedule *schedule);
/* A rough cost, to rank a kernel's schedules. Infinite if its sums would not fit in registers. */
double schedule_cost(const Device *device, const Kernel *kernel, const Schedule *schedule);
char *schedule_describe(Arena *arena, const Device *device, const Schedule *schedule);

#endif
