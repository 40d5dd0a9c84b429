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
#endif
