/* What a GPU can do. Schedules and the printer read this, and never the target's name. */
#ifndef TAPER_DEVICE_GPU_H
#define TAPER_DEVICE_GPU_H

#include "base/dtype.h"
#include "device/device.h"

/* How the operands' elements are spread over a wave's lanes. */
typedef enum {
    MATRIX_MMA,
    MATRIX_MFMA,
    MATRIX_WMMA, /* RDNA 3's */
    MATRIX_WMMA_4,
} MatrixLayout;

/* A tensor core's, or AMD's matrix core's. One wave computes D[m, n] += A[m, k] * B[k, n], in f32
 * or, for integers, in i32. */
typedef struct {
    MatrixLayout layout;
    DType operand; /* F16, BF16, I8, or F32 for TF32 */
    int m, n, k;
} MatrixInstruction;

/* A lane of AMD's holds sums of one column, in runs of so many rows. */
static inline int matrix_adjoining_rows(const MatrixInstruction *instruction) {
    return instruction->layout == MATRIX_MFMA ? 4 : instruction->layout == MATRIX_WMMA ? 1 : 8;
}

typedef struct Platform Platform;

struct Gpu {
    const Platform *platform;
    int wave_width;        /* a warp's; 1 where lanes exchange values only in shared memory */
    int block_threads;     /* the most in a block */
    int shared_bytes;      /* the most that a kernel may declare */
    int unit_shared_bytes; /* of a compute unit, which its blocks share */
    int thread_registers;  /* the most 32-bit registers that a thread may have */
    int unit_registers;    /* of a compute unit, which its threads share */
    int units;             /* compute units: of the GPU in hand, else of a typical one */
    int most_waves_per_eu; /* the limit of the attribute amdgpu_waves_per_eu; 0 without it */
    /* For each operand dtype, the default comes first. */
    const MatrixInstruction *matrix_instructions;
    int matrix_instruction_count;
    bool copies_directly;   /* from global to shared memory, while its threads go on */
    bool overlaps_launches; /* a kernel can start before the one ahead of it has ended */
    int cluster_blocks;     /* the most that can read each other's shared memory; 0 for none */
    bool is_virtual;        /* its binary is PTX, which the driver compiles for the GPU in hand */
    int oldest_clang;       /* that knows it, if the oldest supported hiprtc's does not; else 0 */
};

/* The customary endings of files of source and of binaries, such as "cu" and "cubin". */
typedef struct {
    const char *source, *binary;
} GpuSuffixes;

GpuSuffixes gpu_suffixes(const Device *device);
/* Whether it has a matrix instruction for such operands. `gpu` may be NULL. */
bool gpu_multiplies(const Gpu *gpu, DType operand);

/* Every GPU target, available or not. It starts each driver that is installed. */
DeviceList gpu_list(Arena *arena);
/* Appends the same without asking any driver, so none is available. */
void gpu_add_targets(Arena *arena, DeviceList *list);

#endif
