/* What a kernel's work is like: the facts from which a schedule is chosen and then built. */
#ifndef TAPER_CODEGEN_GPU_WORK_H
#define TAPER_CODEGEN_GPU_WORK_H

#include "codegen/gpu/schedule.h"

enum {
    GPU_ITEM = VARIABLE_LANE + 1,
    GPU_SPLIT,
    GPU_ROW,
    GPU_COLUMN,
    GPU_DEPTH,
};

enum { ACCESS_BYTES = 16, MOST_PARTS = 4 };

/* Products of one operand with up to four others, as an RNN's gates are. Axes that only the first
 * operand has are rows, and those that it lacks are columns. */
typedef struct {
    const Formula *products[MOST_PARTS];
    int parts;
    Variables batch, rows, columns, depth;
    bool lies_across[2]; /* an operand's neighbours in memory are lines, and not along the depth */
    bool stores_down;    /* the results' are rows */
} Contraction;

/* The scratch memory of split sums is a buffer for each, with a negative id. */
typedef struct {
    Kernel *parts, *whole;
} SplitKernel;

static inline int innermost_of(Variables set) {
    return MAX_VARIABLES - 1 - __builtin_clzll(set);
}

/* Where a value is stored as 16 bits, or an operand so held, it is rounded on the way. */
static inline const Formula *unrounded(const Formula *value) {
    bool rounds = value->kind == FORMULA_APPLY && value->op == OP_cast && is_half(value->dtype);
    return rounds && value->operands[0]->dtype == F32 ? value->operands[0] : value;
}

/* work.c */
bool gpu_find_contraction(const Kernel *kernel, Contraction *contraction);
/* The axes of which each value goes to one group. */
Variables gpu_items(const Kernel *kernel);
/* If a map without reductions has a load that goes far at each step along its innermost axis, the
 * axis along which that load adjoins; or else -1. */
int gpu_transposed_axis(const Kernel *kernel);
/* Whether a group computes the reduction together, and not each thread where it needs it. */
bool gpu_is_shared(const Kernel *kernel, const Formula *formula);
bool gpu_can_split(const Kernel *kernel);
/* How many shared reductions lie on the longest way to the formula, itself included. */
int gpu_level(Map *known, const Kernel *kernel, const Formula *formula);
/* The greatest power of two up to `most` that divides the innermost variable's extent. */
int gpu_run_width(const Kernel *kernel, Variables set, int most);
/* The same, if such runs must also adjoin in the access's buffer, and be aligned. */
int gpu_access_width(const Kernel *kernel, const Access *access, Variables set, int most);
/* The distance between neighbours along the innermost variable, for the example's sizes; or
 * INT64_MAX if there is none. */
int64_t gpu_stride(const Access *access, Variables set);

/* Whether runs of this width can go to shared memory without passing through registers. */
bool gpu_copies_directly(const Gpu *gpu, const Formula *load, DType held, int width);

/* split.c */
/* A copy with no stores. */
Kernel *gpu_emptied(Arena *arena, const Kernel *kernel);
SplitKernel gpu_split(Arena *arena, ExprPool *pool, const Kernel *kernel, int splits);

#endif
