/* The schedules of attention and of its gradients: what follows from one, and which is the default.
 *
 * A block keeps a tile of rows, and takes the columns a step at a time. The rows are queries and
 * the columns keys, but for the gradients of keys and values, where it is the other way round. The
 * queries of a group's heads alternate, so that one pass over its keys serves them all. In a step,
 * products over the head give scores, and the weights that come of those enter products over the
 * step's columns. A thread has the same rows in all of them. */
#ifndef TAPER_CODEGEN_GPU_ATTENTION_TILING_H
#define TAPER_CODEGEN_GPU_ATTENTION_TILING_H

#include "codegen/gpu/tiling.h"

enum { MOST_REGISTERS = 255 }; /* that a thread's arithmetic can name */

/* Q K, and for a gradient dY V. */
enum { SCORES, SLOPES, SCORE_KINDS };

/* The parts of the formulas that lower/fuse/attend.c makes. */
typedef struct {
    Contraction scores[SCORE_KINDS], result;
    int score_count;
    int weighed_by[2];                   /* the kind of score that each part of the result takes */
    const Formula *mask;                 /* or NULL */
    const Formula *ends;                 /* or NULL */
    const Formula *peak, *share, *delta; /* a gradient's, for each query; else NULL */
    bool by_keys, causal;
    double scale;
    Expr sharing;       /* heads in a group */
    Expr length, width; /* of all steps together, and of the result */
} Attention;

typedef struct {
    Tiling tiling;
    int reads, fragments; /* of the depth and of the columns: those that a head reaches */
    bool borrows;         /* its second operand lies in the stage already, for a score */
} Product;

/* The rows' operands come first in shared memory, and the ring of stages after them. Waves that
 * have the same rows are slices, each with its own part of a step's columns. */
typedef struct {
    Product scores[SCORE_KINDS], results[2];
    Tiling whole; /* all results, as they are stored */
    /* A thread has scores in `halves` rows of a fragment, and there in runs of `adjoining` columns.
     * So many `sharers`, whose numbers are so far `apart`, have scores in the same row. */
    int halves, adjoining, sharers, apart;
    int stages, stage_bytes;
    bool is_deep;    /* a head may be longer than the tile's depth, and is then taken in pieces */
    bool holds_rows; /* their operands stay in registers */
    int registers;   /* of a thread, roughly */
    int totals_at;   /* where slices and a cluster's blocks show each other their rows' totals */
    int bytes;
} AttentionTiling;

/* attention_tiling.c */
Attention gpu_find_attention(const Kernel *kernel);
/* Returns why the schedule does not suit the work or the device, or else NULL. */
const char *gpu_tile_attention(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *schedule,
                               AttentionTiling *tiling);

/* attention_costs.c */
GpuSchedule gpu_schedule_of_attention(const Gpu *gpu, const Kernel *kernel);
double gpu_cycles_of_attention(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *schedule);

/* attention_split.c */
bool gpu_can_split_attention(const Kernel *kernel);
SplitKernel gpu_split_attention(Arena *arena, ExprPool *pool, const Kernel *kernel, int splits);

#endif
