/* What follows from a schedule of tiles: who multiplies which part, and the use of shared memory.
 *
 * A unit is a wave with a matrix instruction, or else one thread. It has a grid
 * of fragments, which alternate with the other units' along both sides of the tile. If a tile is
 * too small for all the units, they form slices that take turns along the depth. The parts of the
 * second operand count as further columns, and each has a layout's bytes after the one before. */
#ifndef TAPER_CODEGEN_GPU_TILING_H
#define TAPER_CODEGEN_GPU_TILING_H

#include "codegen/gpu/layout.h"
#include "codegen/gpu/work.h"

typedef struct {
    const MatrixInstruction *instruction; /* or NULL */
    DType held[2], sum;                   /* the operands' in shared memory, and the result's */
    int rows, columns, parts, depth, stages;
    int unit_threads, row_units, column_units, slices;
    int fragment_rows, fragment_columns, fragment_sums; /* the last for one thread */
    int row_fragments, column_fragments;                /* of a unit, with all parts */
    int kpack, read_depth;                              /* of one read of shared memory */
    Layout operands[2];
    int stage_bytes;
    /* The results go through shared memory, so many of each unit's row fragments at a time. Their
     * layout's lines are rows, and there is one for each slice and part. */
    int pass_fragments, result_bytes;
    Layout results;
    /* For sums that become the next product's first operand without leaving their registers. AMD's
     * instructions then take their operands swapped, and TF32 takes its depth in pairs. */
    bool is_chained;
    int cluster; /* blocks that add their sums through each other's shared memory, or 1 */
} Tiling;

/* The device's instruction of so many rows for the product, or its first if `rows` is 0; or NULL.
 */
const MatrixInstruction *gpu_instruction(const Gpu *gpu, const Formula *product, int rows);
/* Whether the blocks that share a tile's sums form a cluster, and need no second launch. */
bool gpu_splits_in_cluster(const Gpu *gpu, const GpuSchedule *schedule);
/* Returns why the schedule does not suit the work or the device, or else NULL. */
const char *gpu_tile(const Gpu *gpu, const Contraction *contraction, const GpuSchedule *schedule,
                     Tiling *tiling);
/* Lets the results go through shared memory so many row fragments at a time. */
void gpu_plan_passes(const Contraction *contraction, Tiling *tiling, int fragments);

static inline bool tiling_has(const Tiling *t, MatrixLayout layout) {
    return t->instruction && t->instruction->layout == layout;
}

/* Whether a lane holds sums of one row, where it would hold those of a column. */
static inline bool tiling_is_swapped(const Tiling *t) {
    return t->is_chained && t->instruction && !tiling_has(t, MATRIX_MMA);
}

/* How many of a lane's sums adjoin among the results in shared memory. */
static inline int tiling_store_width(const Tiling *t) {
    if (tiling_has(t, MATRIX_MMA))
        return t->results.is_across ? 1 : 2;
    bool adjoin = t->instruction && t->results.is_across != tiling_is_swapped(t);
    return adjoin && matrix_adjoining_rows(t->instruction) > 1 ? 4 : 1;
}

/* A Layout's. Where 16 lines are read at once, 8 bytes of each, it parts their halves too. */
static inline int tiling_parting(const Tiling *t) {
    bool reads_halves = is_half(t->held[1]) && t->kpack == 1 && tiling_has(t, MATRIX_MFMA);
    return dtype_info[t->held[1]].bytes > 2 ? 0 : BANK_ROW_BYTES / 2 + (reads_halves ? 8 : 0);
}

static inline int tiling_sums(const Tiling *t) {
    return t->row_fragments * t->column_fragments * t->fragment_sums;
}

static inline int tiling_pass_rows(const Tiling *t) {
    return t->pass_fragments * t->row_units * t->fragment_rows;
}

static inline int tiling_bytes(const Tiling *t) {
    int stages = t->stages * t->stage_bytes;
    return stages > t->result_bytes ? stages : t->result_bytes;
}

#endif
