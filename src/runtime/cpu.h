/* What this machine's processor offers. */
#ifndef TAPER_RUNTIME_CPU_H
#define TAPER_RUNTIME_CPU_H

#include <stdbool.h>
#include <stdint.h>

/* What some code needs of the processor. The features are the bits that it reports, so a new one
 * needs no code here. On x86 they count only beside the level that they extend. */
typedef struct {
    int x86_level; /* 1 to 4, which both processor and system support; 0 on other processors */
    uint64_t x86_features; /* CPUID leaf 7: ECX of subleaf 0, and above it EAX of subleaf 1 */
    uint64_t arm_features; /* AT_HWCAP's low half, and above it AT_HWCAP2's */
} CpuNeeds;

CpuNeeds cpu_offers(void);

static inline bool cpu_meets(CpuNeeds offered, CpuNeeds needs) {
    return needs.x86_level <= offered.x86_level && !(needs.x86_features & ~offered.x86_features) &&
           !(needs.arm_features & ~offered.arm_features);
}

/* The size of the data cache at level 1 or 2, or 0 if it is unknown. */
int64_t cpu_cache_bytes(int level);

/* The processors in the calling thread's affinity mask. */
int cpu_count(void);

/* The processors' worth of time, rounded up, that the control groups listed in the file `groups`
 * (/proc/self/cgroup) grant under `mount` (/sys/fs/cgroup); INT_MAX if there is no quota. */
int cpu_quota(const char *groups, const char *mount);

/* The calling thread's rounding mode, treatment of subnormals and exception masks. */
uint32_t cpu_float_mode(void);
void cpu_set_float_mode(uint32_t mode);

#endif
