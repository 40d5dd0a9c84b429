/* The table of GPU targets. */
#include "device/gpu.h"

#include "device/driver.h"

extern const Platform cuda_platform, hip_platform, opencl_platform;

static const MatrixInstruction mma[] = {{MATRIX_MMA, F16, 16, 8, 16},
                                        {MATRIX_MMA, BF16, 16, 8, 16},
                                        {MATRIX_MMA, I8, 16, 8, 32},
                                        {MATRIX_MMA, F32, 16, 8, 8}};

static const MatrixInstruction cdna2[] = {
    {MATRIX_MFMA, F16, 16, 16, 16}, {MATRIX_MFMA, F16, 32, 32, 8}, {MATRIX_MFMA, BF16, 16, 16, 16},
    {MATRIX_MFMA, BF16, 32, 32, 8}, {MATRIX_MFMA, I8, 16, 16, 16}, {MATRIX_MFMA, I8, 32, 32, 8}};

static const MatrixInstruction cdna3[] = {
    {MATRIX_MFMA, F16, 16, 16, 16}, {MATRIX_MFMA, F16, 32, 32, 8}, {MATRIX_MFMA, BF16, 16, 16, 16},
    {MATRIX_MFMA, BF16, 32, 32, 8}, {MATRIX_MFMA, I8, 16, 16, 32}, {MATRIX_MFMA, I8, 32, 32, 16}};

static const MatrixInstruction rdna3[] = {
    {MATRIX_WMMA, F16, 16, 16, 16}, {MATRIX_WMMA, BF16, 16, 16, 16}, {MATRIX_WMMA, I8, 16, 16, 16}};

static const MatrixInstruction rdna4[] = {{MATRIX_WMMA_4, F16, 16, 16, 16},
                                          {MATRIX_WMMA_4, BF16, 16, 16, 16},
                                          {MATRIX_WMMA_4, I8, 16, 16, 16}};

typedef struct {
    const char *name, *about;
    int l2_mib;
    const char *flags[6];
    Gpu gpu;
} GpuTarget;

/* As on the CPU, a multiplication and an addition are fused only where the source says so. */
#define NVIDIA(name, about, units, unit_shared_kib, l2_mib, ...) \
    { \
        name, about, l2_mib, {"--gpu-architecture=" name, "--fmad=false", "-w"}, { \
            &cuda_platform, 32, 1024, ((unit_shared_kib)-1) << 10, (unit_shared_kib) << 10, 255, \
                64 << 10, units, 0, mma, COUNT_OF(mma), true, __VA_ARGS__ \
        } \
    }
#define AMPERE(...) NVIDIA(__VA_ARGS__, .is_virtual = false)
#define FROM_HOPPER(...) NVIDIA(__VA_ARGS__, .overlaps_launches = true, .cluster_blocks = 8)

#define AMD(name, about, l2_mib, ...) \
    { \
        name, about, l2_mib, {"--offload-arch=" name, "-O3", "-ffp-contract=off", "-w"}, { \
            &hip_platform, __VA_ARGS__ \
        } \
    }
#define CDNA(name, about, units, unit_shared_kib, l2_mib, instructions, clang) \
    AMD(name, about, l2_mib, 64, 1024, 64 << 10, (unit_shared_kib) << 10, 512, 128 << 10, units, \
        8, instructions, COUNT_OF(instructions), .oldest_clang = (clang))
/* Its unit is a pair of what AMD counts as compute units. */
#define RDNA(name, about, units, register_kib, l2_mib, clang, ...) \
    AMD(name, about, l2_mib, 32, 1024, 64 << 10, 128 << 10, 256, (register_kib) << 8, units, 16, \
        __VA_ARGS__, .oldest_clang = (clang))

/* An OpenCL device gets what every one of version 1.2 has in practice. */
// clang-format off
static const GpuTarget gpu_targets[] = {
    AMPERE(     "sm_80",   "Ampere: A100",           108, 164,  40),
    AMPERE(     "sm_86",   "Ampere: A10, RTX 30",     72, 100,   6),
    AMPERE(     "sm_87",   "Ampere: Orin",            16, 164,   4),
    AMPERE(     "sm_89",   "Ada: L4, L40, RTX 40",   128, 100,  48),
    FROM_HOPPER("sm_90",   "Hopper: H100, H200",     132, 228,  50),
    FROM_HOPPER("sm_100",  "Blackwell: B200",        148, 228, 126),
    FROM_HOPPER("sm_103",  "Blackwell: B300",        148, 228, 126),
    FROM_HOPPER("sm_110",  "Blackwell: Thor",         20, 228,  32),
    FROM_HOPPER("sm_120",  "Blackwell: RTX 50",      170, 100,  96),
    FROM_HOPPER("sm_121",  "Blackwell: GB10",         48, 100,  24),
    NVIDIA("compute_80", "Ampere or any later", 108, 100,  24, .is_virtual = true),
    CDNA("gfx90a",  "CDNA 2: MI200",   104,  64, 8, cdna2, 0),
    CDNA("gfx942",  "CDNA 3: MI300",   304,  64, 4, cdna3, 0),
    CDNA("gfx950",  "CDNA 4: MI350",   256, 160, 4, cdna3, 20),
    RDNA("gfx1030", "RDNA 2: RX 6800",  30, 512, 4, 0, NULL, 0),
    RDNA("gfx1100", "RDNA 3: RX 7900",  48, 768, 6, 0, rdna3, COUNT_OF(rdna3)),
    RDNA("gfx1101", "RDNA 3: RX 7800",  30, 768, 4, 0, rdna3, COUNT_OF(rdna3)),
    RDNA("gfx1201", "RDNA 4: RX 9070",  32, 768, 8, 18, rdna4, COUNT_OF(rdna4)),
    {"opencl", "OpenCL 1.2", 2, {"-cl-std=CL1.2", "-w"},
     {&opencl_platform, 1, 256, 32 << 10, 32 << 10, 128, 64 << 10, .units = 16}},
};
// clang-format on

GpuSuffixes gpu_suffixes(const Device *device) {
    return device->gpu->is_virtual ? (GpuSuffixes){"cu", "ptx"} : device->gpu->platform->suffixes;
}

bool gpu_multiplies(const Gpu *gpu, DType operand) {
    for (int i = 0; gpu && i < gpu->matrix_instruction_count; i++)
        if (gpu->matrix_instructions[i].operand == operand)
            return true;
    return false;
}

void gpu_add_targets(Arena *arena, DeviceList *list) {
    for (const GpuTarget *row = gpu_targets; row < gpu_targets + COUNT_OF(gpu_targets); row++) {
        Device *device = NEW(arena, Device);
        /* A thread is a processor of 128-bit loads, with 128 registers to keep a tile in. */
        *device = (Device){.kind = row->gpu.platform->kind,
                           .target = row->name,
                           .about = row->about,
                           .lanes = 4,
                           .vector_registers = 32,
                           .has_fma = true,
                           .int8_depth = 1,
                           .bf16_depth = 1,
                           .l1_bytes = row->gpu.unit_shared_bytes,
                           .l2_bytes = (int64_t)row->l2_mib << 20,
                           .fuses_attention = true,
                           .splits_sums = true,
                           .has_slow_launches = true,
                           .most_buffers = row->gpu.platform->most_buffers,
                           .dialect = row->gpu.platform->dialect,
                           .compiler_flags = row->flags,
                           .unavailable = "no driver was asked",
                           .gpu = &row->gpu};
        PUSH(arena, *list, device);
    }
}
