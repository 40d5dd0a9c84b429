#include "runtime/cpu.h"

#include <fenv.h>
#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_all(unsigned bits, unsigned wanted) {
    return (bits & wanted) == wanted;
}

/* The levels are those of the x86-64 psABI. */
static int x86_level(void) {
    enum { SAVES_AVX = 0x06, SAVES_AVX512 = 0xe6 }; /* in XCR0 */
    unsigned basic = 0, extended = 0, structured = 0, saved = 0, a, b, c, d;
    __get_cpuid(1, &a, &b, &basic, &d);
    __get_cpuid(0x80000001, &a, &b, &extended, &d);
    __get_cpuid_count(7, 0, &a, &structured, &c, &d);
    if (basic & bit_OSXSAVE)
        __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has_all(basic,
                 bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B) ||
        !has_all(extended, bit_LAHF_LM))
        return 1;
    if (!has_all(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) ||
        !has_all(structured, bit_AVX2 | bit_BMI | bit_BMI2) || !has_all(extended, bit_LZCNT) ||
        !has_all(saved, SAVES_AVX))
        return 2;
    if (!has_all(structured,
                 bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL) ||
        !has_all(saved, SAVES_AVX512))
        return 3;
    return 4;
}

CpuNeeds cpu_offers(void) {
    unsigned first = 0, second = 0, a, b, c, d;
    __get_cpuid_count(7, 0, &a, &b, &first, &d);
    __get_cpuid_count(7, 1, &second, &b, &c, &d);
    return (CpuNeeds){x86_level(), .x86_features = (uint64_t)second << 32 | first};
}

uint32_t cpu_float_mode(void) {
    enum { RAISED_EXCEPTIONS = 0x3f };
    return __builtin_ia32_stmxcsr() & ~(uint32_t)RAISED_EXCEPTIONS;
}

void cpu_set_float_mode(uint32_t mode) {
    __builtin_ia32_ldmxcsr(mode);
}

#else

CpuNeeds cpu_offers(void) {
#if defined(__aarch64__)
    return (CpuNeeds){.arm_features = getauxval(AT_HWCAP2) << 32 | (uint32_t)getauxval(AT_HWCAP)};
#else
    return (CpuNeeds){0};
#endif
}

uint32_t cpu_float_mode(void) {
#if defined(__aarch64__)
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return (uint32_t)mode;
#else
    return (uint32_t)fegetround();
#endif
}

void cpu_set_float_mode(uint32_t mode) {
#if defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)mode));
#else
    fesetround((int)mode);
#endif
}

#endif

typedef struct {
    char chars[64];
} Line;

/* Empty if the file cannot be read. */
static Line first_line(const char *folder, const char *name) {
    Line line = {""};
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return line;
    FILE *file = fopen(path, "re");
    if (!file)
        return line;
    if (!fgets(line.chars, sizeof line.chars, file))
        line.chars[0] = '\0';
    fclose(file);
    return line;
}

static int64_t first_number(const char *folder, const char *name) {
    Line line = first_line(folder, name);
    return strtoll(line.chars, NULL, 10);
}

int64_t cpu_cache_bytes(int level) {
#ifdef _SC_LEVEL1_DCACHE_SIZE
    long bytes = sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
    if (bytes > 0)
        return bytes;
#endif
    for (int index = 0; index < 4; index++) {
        char folder[64];
        snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu0/cache/index%d", index);
        bool holds_data = first_line(folder, "type").chars[0] != 'I'; /* "Instruction" */
        if (holds_data && first_number(folder, "level") == level)
            return first_number(folder, "size") * 1024; /* "32K" */
    }
    return 0;
}

int cpu_count(void) {
    cpu_set_t mask[8]; /* one set holds 1,024 processors, and Linux allows 8,192 */
    long count = sched_getaffinity(0, sizeof mask, mask) == 0 ? CPU_COUNT_S(sizeof mask, mask)
                                                              : sysconf(_SC_NPROCESSORS_ONLN);
    return count > 0 ? (int)count : 1;
}

/* Version 2 has "QUOTA PERIOD" or "max PERIOD" in one file; version 1 has a file for each. */
static int64_t quota_of_folder(const char *folder) {
    Line line = first_line(folder, "cpu.max");
    char *rest;
    int64_t quota = strtoll(line.chars, &rest, 10);
    int64_t period = strtoll(rest, NULL, 10);
    if (!line.chars[0]) {
        quota = first_number(folder, "cpu.cfs_quota_us");
        period = first_number(folder, "cpu.cfs_period_us");
    }
    return quota > 0 && period > 0 ? (quota - 1) / period + 1 : INT_MAX;
}

int cpu_quota(const char *groups, const char *mount) {
    FILE *file = fopen(groups, "re");
    if (!file)
        return INT_MAX;
    int64_t least = INT_MAX;
    char line[PATH_MAX], folder[2 * PATH_MAX];
    while (fgets(line, sizeof line, file)) { /* "0::/path", or "3:cpu,cpuacct:/path" */
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        char *group = strsep(&rest, "\n");
        if (!group || (controllers[0] && !strstr(controllers, "cpu")))
            continue;
        /* Every ancestor's quota applies, and a container sees its own group as the root. */
        for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
            *end = '\0';
            snprintf(folder, sizeof folder, "%s/%s%s", mount, controllers, group);
            int64_t quota = quota_of_folder(folder);
            least = quota < least ? quota : least;
        }
    }
    fclose(file);
    return (int)least;
}
