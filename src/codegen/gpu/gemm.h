/* The pieces of a tiled matrix product, from which GEMM and attention kernels are built. */
#ifndef TAPER_CODEGEN_GPU_GEMM_H
#define TAPER_CODEGEN_GPU_GEMM_H

#include "codegen/gpu/backend.h"
#include "codegen/gpu/tiling.h"

/* A block's tile of a contraction. */
typedef struct {
    const Contraction *contraction;
    const Tiling *tiling;
    const Point *batch;
    Value first_row, first_column;
    Value sums;   /* a thread's: [row fragment][column fragment][element] */
    Value shifts; /* what the sums hold too much, or NULL */
} Tile;

/* One operand's way from global to shared memory. */
typedef struct {
    const Tile *tile;
    const Formula *load;
    Variables side;      /* its rows or columns */
    Value first;         /* of those in the tile */
    int lines, offset;   /* how many the tile has, and where they lie in a stage */
    DType operand, held; /* as the product takes it, and in shared memory */
    bool along_depth;    /* its runs go, and not along its side */
    bool direct;         /* it is copied without passing through registers */
    int width;           /* of a run */
    Value runs;          /* the registers that they wait in */
} Loader;

/* loaders.c. A `stage` is an offset in shared memory. */
/* The first operand's is number 0, and each part's second operand follows. */
Loader gpu_loader(Builder *b, const Tile *tile, int which);
void gpu_loader_declare(Builder *b, const Loader *loader);
/* Starts to load a step of the depth. Unless all steps are `whole`, zeros stand past its end. */
void gpu_loader_fetch(Builder *b, const Loader *loader, Value step, bool whole, Value stage);
void gpu_loader_deposit(Builder *b, const Loader *loader, Value stage);
/* Ends a group of direct copies, and waits until only so many groups are under way. */
void gpu_commit_copies(Builder *b);
void gpu_await_copies(Builder *b, int groups);

/* fragments.c */
typedef struct {
    Value sum, shift; /* one of a thread's */
    Value row, column, slice, row_fragment;
} OneSum;

void gpu_start_sums(Builder *b, Tile *tile, const char *name);
/* Adds the product of the operands in this stage, the first `moved` from its place. */
void gpu_multiply(Builder *b, const Tile *tile, Value stage, int moved);
/* After the last of those. */
void gpu_end_sums(Builder *b, const Tile *tile);
/* Opens three loops over a thread's sums. */
OneSum gpu_open_sums(Builder *b, const Tile *tile);
/* Puts this pass's sums at the start of shared memory. */
void gpu_spill_sums(Builder *b, const Tile *tile, Value pass);

/* gemm.c */
/* Opens the block's tile, and makes the grid as large as all tiles and splits. */
Tile gpu_start_tile(Builder *b, const Contraction *contraction, const Tiling *tiling);
/* Sums over the block's share of the depth. It leaves shared memory free. */
void gpu_run_depth(Builder *b, Tile *tile, const char *sums);
/* The spilled results from `row` and `column` of a pass on, with their slices added. */
void gpu_gather_results(Builder *b, const Tiling *tiling, Value row, Value column, int width,
                        Value *results);
/* Makes the kernel's stores. If there are `factors`, each row is multiplied by its own. */
void gpu_finish_tile(Builder *b, const Tile *tile, Value factors);

#endif
