/* The instructions that came with Hopper. The tests' emulator has its own wrappers. */
#if !defined(TAPER_EMULATED) && __CUDA_ARCH__ >= 900
/* The next launch may start once every block has said so. */
INLINE void admit_next_launch(void) {
    asm volatile("griddepcontrol.launch_dependents;");
}

/* Until the launch before this one has ended, and its stores can be seen. */
INLINE void await_earlier_launch(void) {
    asm volatile("griddepcontrol.wait;" : : : "memory");
}

/* Each block asks the second-level cache for its share of a buffer of so many times 16 bytes. */
INLINE void prefetch_share(const void *buffer, u32 pieces) {
    u32 share = max((pieces + gridDim.x - 1) / gridDim.x, 64u), first = blockIdx.x * share;
    if (threadIdx.x == 0 && blockIdx.x < pieces && first < pieces)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                     :
                     : "l"(__cvta_generic_to_global((const u8 *)buffer + 16 * first)),
                       "r"(16 * min(share, pieces - first)));
}

/* A barrier for a cluster's blocks. The second orders no memory. */
INLINE void sync_cluster(void) {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" : : : "memory");
}

INLINE void await_cluster(void) {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" : : : "memory");
}

/* The same place in the shared memory of another block of the cluster. */
INLINE u8 *in_block(u8 *place, u32 block) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(block));
    return place;
}

/* Lets wgmma see what this thread has put in shared memory, after the next barrier. */
INLINE void publish_shared(void) {
    asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

INLINE u64 describe_tile(const void *start, u64 layout) {
    return layout | ((u32)__cvta_generic_to_shared(start) & 0x3ffff) >> 4;
}

/* Around a group of wgmma, and to wait until all but the latest `groups` have ended. */
#define products_start() asm volatile("wgmma.fence.sync.aligned;" : : : "memory")
#define products_commit() asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory")
#define PRODUCTS_WAIT(groups) \
    asm volatile("wgmma.wait_group.sync.aligned " #groups ";" : : : "memory")
/* Keeps the compiler from reading a sum before that wait. */
#define ARRIVED_f32(sum) asm volatile("" : "+f"(sum) : : "memory")
#define ARRIVED_i32(sum) asm volatile("" : "+r"(sum) : : "memory")

/* The operands of an instruction of so many columns. */
// clang-format off
#define NAMES_8 "%0, %1, %2, %3"
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29" \
    ", %30, %31"
#define NAMES_128 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45" \
    ", %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59" \
    ", %60, %61, %62, %63"
#define NAMES_256 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77" \
    ", %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91" \
    ", %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105" \
    ", %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119" \
    ", %120, %121, %122, %123, %124, %125, %126, %127"
#define TILES_8 "%4, %5"
#define TILES_16 "%8, %9"
#define TILES_32 "%16, %17"
#define TILES_64 "%32, %33"
#define TILES_128 "%64, %65"
#define TILES_256 "%128, %129"
#define SUMS_8(c, d) c((d)[0]), c((d)[1]), c((d)[2]), c((d)[3])
#define SUMS_16(c, d) SUMS_8(c, d), SUMS_8(c, (d) + 4)
#define SUMS_32(c, d) SUMS_16(c, d), SUMS_16(c, (d) + 8)
#define SUMS_64(c, d) SUMS_32(c, d), SUMS_32(c, (d) + 16)
#define SUMS_128(c, d) SUMS_64(c, d), SUMS_64(c, (d) + 32)
#define SUMS_256(c, d) SUMS_128(c, d), SUMS_128(c, (d) + 64)
// clang-format on

/* Starts d += a b, for tiles that a and b describe. Each flag says that one lies across. */
#define GROUP_MATRIX(n, types, constraint, d, a, b, flags) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" NAMES_##n "}, " TILES_##n \
                 ", 1" flags ";" \
                 : SUMS_##n(constraint, d) \
                 : "l"(a), "l"(b))
#define GROUP_MATRIX_f16(n, d, a, b, left, right) \
    GROUP_MATRIX(n, "k16.f32.f16.f16", "+f", d, a, b, ", 1, 1, " #left ", " #right)
#define GROUP_MATRIX_bf16(n, d, a, b, left, right) \
    GROUP_MATRIX(n, "k16.f32.bf16.bf16", "+f", d, a, b, ", 1, 1, " #left ", " #right)
#define GROUP_MATRIX_i8(n, d, a, b, left, right) GROUP_MATRIX(n, "k32.s32.s8.s8", "+r", d, a, b, "")
#define GROUP_MATRIX_u8(n, d, a, b, left, right) GROUP_MATRIX(n, "k32.s32.u8.s8", "+r", d, a, b, "")
#endif
