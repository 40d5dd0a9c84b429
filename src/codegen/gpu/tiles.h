/* The pieces of a tiled product, from which contractions and attention are built. */
#ifndef TAPER_CODEGEN_GPU_TILES_H
#define TAPER_CODEGEN_GPU_TILES_H

#include "codegen/gpu/tiling.h"
#include "codegen/gpu/writer.h"

/* A block's tile of a contraction. */
typedef struct {
    const Contraction *contraction;
    const Tiling *tiling;
    Strand batch;
    const char *first_row, *first_column;
    const char *sums; /* a thread's: [row fragment][column fragment][element] */
} Tile;

/* One operand's way from global to shared memory. */
typedef struct {
    const Tile *tile;
    const Formula *load;
    Variables side;      /* its rows or columns */
    const char *first;   /* of those in the tile */
    int lines, offset;   /* how many the tile has, and where they lie in a stage */
    DType operand, held; /* as the product takes it, and in shared memory */
    bool along_depth;    /* its runs go, and not along its side */
    bool direct;         /* it is copied without passing through registers */
    int width;           /* of a run */
    const char *runs;    /* the registers that they wait in */
} Feed;

/* feeds.c */
/* The first operand's is number 0, and each part's second operand follows. */
Feed gpu_feed(Writer *w, const Tile *tile, int number);
void gpu_feed_declare(Writer *w, const Feed *feed);
/* Starts to load a step of the depth. Unless all steps are `whole`, zeros stand past its end. */
void gpu_feed_fetch(Writer *w, const Feed *feed, const char *step, bool whole, const char *stage);
void gpu_feed_deposit(Writer *w, const Feed *feed, const char *stage);

/* fragments.c */
void gpu_start_sums(Writer *w, const Tile *tile);
/* Adds the product of the operands in the stage at this offset, the first `moved` from its place.
 */
void gpu_multiply(Writer *w, const Tile *tile, const char *stage, int moved);
/* After the last of those. */
void gpu_end_sums(Writer *w, const Tile *tile);
/* Opens three loops, in which sums[i][j][e] is the result at `row` and `column`. */
void gpu_open_sums(Writer *w, const Tile *tile);
/* Puts this pass's sums at the start of shared memory. */
void gpu_spill_sums(Writer *w, const Tile *tile, const char *pass);

/* tiles.c */
/* Opens the block's tile, and makes the grid as large as all tiles and splits. */
Tile gpu_start_tile(Writer *w, const Contraction *contraction, const Tiling *tiling);
/* Sums over the block's share of the depth. It leaves shared memory free. */
void gpu_run_depth(Writer *w, const Tile *tile);
/* The spilled results from `row` and `column` of a pass on, with their slices added. */
void gpu_gather_results(Writer *w, const Tiling *tiling, int part, int width, const char **names);
/* Makes the kernel's stores. If there are `factors`, each row is multiplied by its own. */
void gpu_finish_tile(Writer *w, const Tile *tile, const char *factors);

#endif
