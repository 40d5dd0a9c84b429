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

/* layout.c */
typedef struct {
    Value line, k;
} Spot;

/* The sum of a thread's own spot, and of one that is fixed once loops are unrolled. The two have no
 * bit in common. */
typedef struct {
    Spot own, fixed;
} Position;

/* These two give bytes from the layout's start. */
Value gpu_offset_in(Builder *b, const Layout *layout, Position at);
Value gpu_unswizzled(const Layout *layout, Spot at);
/* `start` plus that offset, for use in a loop, where the fixed part then costs no instruction. */
Value gpu_address_in(Builder *b, const Layout *layout, Value start, Position at);
/* Where a run of `width` elements starts, if runs are counted along the innermost direction. */
Spot gpu_spot_of_run(const Layout *layout, Value run, int width);

/* loaders.c. A `stage` is an offset in shared memory. */
/* One operand's way from global to shared memory. */
typedef struct {
    const Tile *tile;
    const Formula *load;
    Variables side; /* its rows or columns */
    Value first;    /* of those in the tile */
    Layout layout;
    DType operand;    /* as the product takes it */
    bool along_depth; /* its runs go, and not along its side */
    bool direct;      /* it is copied without passing through registers */
    int width;        /* of a run */
    Value runs;       /* the registers that they wait in */
    /* If the operand is codes times this, as an int8 KV cache is; else NULL. A run has one. */
    const Formula *scale;
    Value scales;
} Loader;

/* The first operand's is number 0, and each part's second operand follows. */
Loader gpu_loader(Builder *b, const Tile *tile, int which);
/* Sets `direct`, `width` and `runs`, for runs of this many elements. */
void gpu_choose_runs(Builder *b, Loader *loader, int width);
void gpu_loader_declare(Builder *b, const Loader *loader);
/* Starts to load a step of the depth. Unless all steps are `whole`, zeros stand past its end. */
void gpu_loader_fetch(Builder *b, const Loader *loader, Value step, bool whole, Value stage);
void gpu_loader_deposit(Builder *b, const Loader *loader, Value stage);
/* Ends a group of direct copies, and waits until only so many groups are under way. */
void gpu_commit_copies(Builder *b);
void gpu_await_copies(Builder *b, int groups);

/* sums.c */
/* The thread's lane in its unit, and where that unit's first fragments lie. */
typedef struct {
    Value lane, row, column, slice;
} Unit;

typedef struct {
    Value sum, shift; /* one of a thread's */
    Value row, column, slice;
    Value row_fragment, column_fragment, element;
    Position position; /* its line is the row */
} OneSum;

Unit gpu_declare_unit(Builder *b, const Tiling *tiling);
void gpu_start_sums(Builder *b, Tile *tile, const char *name);
/* After the last multiplication. */
void gpu_end_sums(Builder *b, const Tile *tile);
/* Opens three loops over a thread's sums. */
OneSum gpu_open_sums(Builder *b, const Tile *tile);
/* Puts this pass's sums at the start of shared memory. */
void gpu_spill_sums(Builder *b, const Tile *tile, Value pass);
/* A run of a part's spilled results, with their slices and the cluster's blocks added. */
void gpu_gather_results(Builder *b, const Tiling *tiling, Position at, int part, int width,
                        Value *results);

/* fragments.c */
/* The words of a thread's share of one fragment of an operand, for `kpack` instructions. */
int gpu_fragment_words(const Tiling *tiling, int side);
/* An array of those, or without a matrix instruction a run of elements. */
ValueType gpu_fragment_type(const Tiling *tiling, int side);
/* Fills one with a fragment's `read`th part of the depth. Both numbers must be fixed. */
void gpu_read_fragment(Builder *b, const Tiling *tiling, const Unit *unit, int side, Value stage,
                       Value fragment, Value read, Value words);
/* Adds the product of two such arrays to one fragment of sums. */
void gpu_multiply_fragments(Builder *b, const Tiling *tiling, Value sums, Value left, Value right);
Unroll gpu_unrolling_of_reads(const Builder *b, const Tiling *tiling);
/* Adds the product of the operands in this stage. */
void gpu_multiply(Builder *b, const Tile *tile, Value stage);

/* pipeline.c */
typedef struct {
    Tile *tile;
    Loader loaders[1 + MOST_PARTS];
    int count;
    bool direct, whole;
    Expr steps; /* the block's */
    int ahead;
    void (*multiply)(Builder *b, const Tile *tile, Value stage); /* or NULL for gpu_multiply */
} Pipeline;

/* Starts to fetch the first steps of the block's share of the depth. */
Pipeline gpu_start_pipeline(Builder *b, Tile *tile);
/* The same, for the caller's own loaders. */
Pipeline gpu_start_pipeline_of(Builder *b, Tile *tile, const Loader *loaders, int count);
/* Sums over that share. It leaves shared memory free. */
void gpu_run_pipeline(Builder *b, const Pipeline *pipeline, const char *sums);

/* epilogue.c */
typedef struct {
    const Tile *tile;
    int width, runs; /* the results of a pass that this block finishes */
    int batch;       /* of a thread's runs, whose loads are all made before any store */
    LIST(const Formula *) loads;
    Value *loaded; /* an array for each: [run][element] */
    bool is_loaded;
} Epilogue;

/* If `may_load`, a short epilogue makes its loads here, so that the depth hides their latency. */
Epilogue gpu_start_epilogue(Builder *b, const Tile *tile, bool may_load);
/* Makes the kernel's stores. */
void gpu_finish_tile(Builder *b, const Epilogue *epilogue);

/* gemm.c */
/* Opens the block's tile, and makes the grid as large as all tiles and splits. */
Tile gpu_start_tile(Builder *b, const Contraction *contraction, const Tiling *tiling);

#endif
