/* The table of GPU targets. */
#include "device/gpu.h"

#include "base/text.h"

static const MatrixInstruction mma[] = {
    {MATRIX_MMA, F16, 16, 8, 16}, {MATRIX_MMA, BF16, 16, 8, 16}, {MATRIX_MMA, I8, 16, 8, 32}};

static const MatrixInstruction cdna2[] = {
    {MATRIX_MFMA, F16, 16, 16, 16}, {MATRIX_MFMA, F16, 32, 32, 8}, {MATRIX_MFMA, BF16, 16, 16, 16},
    {MATRIX_MFMA, BF16, 32, 32, 8}, {MATRIX_MFMA, I8, 16, 16, 16}, {MATRIX_MFMA, I8, 32, 32, 8}};

static const MatrixInstruction cdna3[] = {
    {MATRIX_MFMA, F16, 16, 16, 16}, {MATRIX_MFMA, F16, 32, 32, 8}, {MATRIX_MFMA, BF16, 16, 16, 16},
    {MATRIX_MFMA, BF16, 32, 32, 8}, {MATRIX_MFMA, I8, 16, 16, 32}, {MATRIX_MFMA, I8, 32, 32, 16}};

typedef struct {
    const char *kind, *name, *about;
    int l2_mib;
    const char *flags[6];
    Gpu gpu;
} GpuTarget;

/* As on the CPU, a multiplication and an addition are fused only where the source says so. */
#define NVIDIA(name, about, units, unit_shared_kib, l2_mib) \
    { \
        "cuda", name, about, l2_mib, {"--gpu-architecture=" name, "--fmad=false", "-w"}, { \
            DIALECT_CUDA, 32, 1024, 48 << 10, (unit_shared_kib) << 10, 255, 64 << 10, units, 0, \
                mma, COUNT_OF(mma), true \
        } \
    }

/* hiprtc's own header would take most of a compilation's time. */
#define AMD_FLAGS(architecture) \
    { architecture, "-O3", "-ffp-contract=off", "--hiprtc-no-builtin-header", "-w" }

/* An OpenCL device gets what every one of version 1.2 has in practice. */
// clang-format off
static const GpuTarget gpu_targets[] = {
    NVIDIA("sm_80",  "Ampere: A100",            108, 164,  40),
    NVIDIA("sm_86",  "Ampere: A10, RTX 30",      72, 100,   6),
    NVIDIA("sm_87",  "Ampere: Orin",             16, 164,   4),
    NVIDIA("sm_89",  "Ada: L4, L40, RTX 40",    128, 100,  48),
    NVIDIA("sm_90",  "Hopper: H100, H200",      132, 228,  50),
    NVIDIA("sm_100", "Blackwell: B200",         148, 228, 126),
    NVIDIA("sm_103", "Blackwell: B300",         148, 228, 126),
    NVIDIA("sm_120", "Blackwell: RTX 50",       170, 100,  96),
    NVIDIA("sm_121", "Blackwell: GB10",          48, 100,  24),
    {"hip", "gfx90a",  "CDNA 2: MI200",   8, AMD_FLAGS("--offload-arch=gfx90a"),
     {DIALECT_HIP, 64, 1024, 64 << 10, 64 << 10, 512, 128 << 10, 104, 8, cdna2, COUNT_OF(cdna2), false}},
    {"hip", "gfx942",  "CDNA 3: MI300",   4, AMD_FLAGS("--offload-arch=gfx942"),
     {DIALECT_HIP, 64, 1024, 64 << 10, 64 << 10, 512, 128 << 10, 304, 8, cdna3, COUNT_OF(cdna3), false}},
    {"hip", "gfx1100", "RDNA 3: RX 7900", 6, AMD_FLAGS("--offload-arch=gfx1100"),
     {DIALECT_HIP, 32, 1024, 64 << 10, 128 << 10, 256, 192 << 10, 48, 16, NULL, 0, false}},
    {"opencl", "opencl", "OpenCL 1.2",    2, {"-cl-std=CL1.2", "-w"},
     {DIALECT_OPENCL, 1, 256, 32 << 10, 32 << 10, 128, 64 << 10, 16, 0, NULL, 0, false}},
};
// clang-format on

GpuSuffixes gpu_suffixes(const Gpu *gpu) {
    static const GpuSuffixes suffixes[DIALECT_COUNT] = {[DIALECT_CUDA] = {"cu", "cubin"},
                                                        [DIALECT_HIP] = {"hip", "co"},
                                                        [DIALECT_OPENCL] = {"cl", "bin"}};
    return suffixes[gpu->dialect];
}

void gpu_add_targets(Arena *arena, DeviceList *list) {
    for (const GpuTarget *row = gpu_targets; row < gpu_targets + COUNT_OF(gpu_targets); row++) {
        Device *device = NEW(arena, Device);
        /* A thread is a processor of 128-bit loads, with 128 registers to keep a tile in. */
        *device = (Device){.kind = row->kind,
                           .target = row->name,
                           .about = row->about,
                           .lanes = 4,
                           .vector_registers = 32,
                           .has_fma = true,
                           .int8_depth = 1,
                           .bf16_depth = 1,
                           .l1_bytes = row->gpu.unit_shared_bytes,
                           .l2_bytes = (int64_t)row->l2_mib << 20,
                           .compiler_flags = row->flags,
                           .unavailable = "no driver was asked",
                           .gpu = &row->gpu};
        PUSH(arena, *list, device);
    }
}
