/* Products with packed codes, whose sums are exact within each chunk of the depth and then scaled.
 *
 * A few tokens take as long as the weights take to arrive, so thread groups stream those through
 * their registers. More tokens take as long as the arithmetic, so tiles give that to the matrix
 * instructions. If the number of tokens can be either, the kernel has a launch for each. */
#ifndef TAPER_CODEGEN_GPU_PACKED_H
#define TAPER_CODEGEN_GPU_PACKED_H

#include "codegen/gpu/tiling.h"

enum {
    FEW_TOKENS = 4,     /* with more, reading their codes would take longer than the weights */
    STREAMED_ROWS = 16, /* the most tokens that one group multiplies with the weights it holds */
    TILED_CHUNK = 32,   /* the only length that tiles take */
};

typedef struct {
    Contraction contraction; /* its rows are the tokens, and its depth the chunks */
    const Formula *in_chunk; /* the product within one */
    /* Loads. The input is codes, or floats; it need have no scales. */
    const Formula *input, *codes, *input_scales, *scales;
    int bits, chunk;
    bool has_one_scale; /* for all the chunks of a result, whose sums together fit 32 bits */
} Packed;

/* One read is a chunk, and a stage has the scales after the operands, unless a result has only one.
 */
typedef struct {
    Tiling tiling;
    Layout input_scales, scales;
} PackedTiling;

static inline int packed_chunk_bytes(const Packed *p) {
    return p->chunk * p->bits / 8;
}

/* packed.c */
bool gpu_find_packed(const Kernel *kernel, Packed *packed);
/* Returns why the schedule does not suit the work or the device, or else NULL. */
const char *gpu_tile_packed(const Gpu *gpu, const Packed *packed, const GpuSchedule *schedule,
                            PackedTiling *tiling);
/* The columns of a group, and the chunks of each that a thread holds at once. */
int gpu_streamed_columns(const Kernel *kernel, const Packed *packed, const GpuSchedule *schedule);
int gpu_streamed_chunks(const Kernel *kernel, const Packed *packed, const GpuSchedule *schedule);

/* packed_schedule.c */
GpuSchedule gpu_schedule_of_packed(const Gpu *gpu, const Kernel *kernel, const Packed *packed);
double gpu_cycles_of_packed(const Gpu *gpu, const Kernel *kernel, const Packed *packed,
                            const GpuSchedule *schedule);

/* For the numbers of tokens that are unlike the example's. */
typedef struct {
    GpuSchedule schedule;
    Expr applies; /* 1 or 0 */
    const char *when;
} Alternative;

/* Returns false if one schedule serves all. */
bool gpu_find_alternative(const Gpu *gpu, const Kernel *kernel, Alternative *alternative);

#endif
