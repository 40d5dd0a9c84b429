/* What this machine's processor offers. */
#ifndef TAPER_RUNTIME_CPU_H
#define TAPER_RUNTIME_CPU_H

#include <stdbool.h>
#include <stdint.h>

/* The x86-64 level, 1 to 4, that both processor and system support; 0 on other processors. */
int cpu_x86_level(void);

enum {
    CPU_AVX_VNNI = 1,
    CPU_AVX512_VNNI = 2,
    CPU_AVX512_BF16 = 4,
    CPU_NEON = 8,
    CPU_NEON_DOTS = 16
};
/* Which of these the processor has. They count only beside the level that they extend. */
unsigned cpu_extensions(void);

/* What some code needs of the processor. */
typedef struct {
    int x86_level;
    unsigned extensions;
} CpuNeeds;

static inline CpuNeeds cpu_offers(void) {
    return (CpuNeeds){cpu_x86_level(), cpu_extensions()};
}

static inline bool cpu_meets(CpuNeeds offered, CpuNeeds needs) {
    return needs.x86_level <= offered.x86_level && !(needs.extensions & ~offered.extensions);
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
