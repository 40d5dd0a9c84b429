#include "device/device.h"

#include "base/text.h"
#include "device/driver.h"

#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
static const Architecture x86_64 = {"", "-march=x86-64"};
static const Architecture aarch64 = {"aarch64-linux-gnu-", "-march=armv8-a"};
#define HOST x86_64
#elif defined(__aarch64__)
static const Architecture x86_64 = {"x86_64-linux-gnu-", "-march=x86-64"};
static const Architecture aarch64 = {"", "-march=armv8-a"};
#define HOST aarch64
#else
static const Architecture x86_64 = {"x86_64-linux-gnu-", "-march=x86-64"};
static const Architecture aarch64 = {"aarch64-linux-gnu-", "-march=armv8-a"};
static const Architecture HOST = {"", ""};
#endif

/* Assumed where the system does not say: no current 64-bit core has less. */
enum { DEFAULT_L1_BYTES = 32 << 10, DEFAULT_L2_BYTES = 256 << 10 };

typedef struct {
    const char *name, *about;
    int lanes, vector_registers;
    bool has_fma;
    int int8_depth, bf16_depth;
    const char *flags[3];
    CpuNeeds needs;
    const char *companion;
} Target;

/* Bits of CpuNeeds, by number, since older compilers and C libraries have no names for them. */
#define AVX512_VNNI (1ULL << 11)
#define AVX_VNNI (1ULL << (32 + 4))
#define AVX512_BF16 (1ULL << (32 + 5))
#define NEON (1ULL << 1)
#define NEON_DOTS (1ULL << 20)
#define NEON_I8MM (1ULL << (32 + 13))
#define NEON_BF16 (1ULL << (32 + 14))

/* Left to themselves, compilers split 512-bit vectors in two. */
#define WIDE "-mprefer-vector-width=512"
/* GCC would move a tile's loads ahead of its arithmetic, and then spill the sums. */
#define IN_ORDER "-fno-schedule-insns"

/* Best first. The flags name each level's first processor, since -march=x86-64-v3 and its like
 * need GCC 11 or Clang 12. */
// clang-format off
static const Target targets[] = {
    {"x86-64-v4-bf16", "AVX-512 with VNNI and BF16", 16, 32, true, 4, 2,
     {"-march=cooperlake", WIDE}, {4, AVX512_VNNI | AVX512_BF16, 0}, NULL},
    {"x86-64-v4-vnni", "AVX-512 with VNNI", 16, 32, true, 4, 1,
     {"-march=cascadelake", WIDE}, {4, AVX512_VNNI, 0}, NULL},
    {"x86-64-v4", "AVX-512", 16, 32, true, 2, 1, {"-march=skylake-avx512", WIDE}, {4, 0, 0}, NULL},
    {"x86-64-v3-vnni", "AVX2 with VNNI", 8, 16, true, 4, 1,
     {"-march=haswell", "-mavxvnni"}, {3, AVX_VNNI, 0}, NULL},
    {"x86-64-v3", "AVX2 and FMA", 8, 16, true,  2, 1, {"-march=haswell"}, {3, 0, 0}, NULL},
    {"x86-64-v2", "SSE4.2",       4, 16, false, 2, 1, {"-march=nehalem"}, {2, 0, 0}, NULL},
    {"x86-64",    "SSE2",         4, 16, false, 2, 1, {"-march=x86-64"}, {1, 0, 0}, NULL},
    {"aarch64-i8mm", "NEON with I8MM and BF16", 4, 32, true, 4, 2,
     {"-march=armv8.2-a+dotprod+i8mm+bf16", IN_ORDER},
     {0, 0, NEON | NEON_DOTS | NEON_I8MM | NEON_BF16}, NULL},
    {"aarch64-dotprod", "NEON with dot products", 4, 32, true, 4, 1,
     {"-march=armv8.2-a+dotprod", IN_ORDER}, {0, 0, NEON | NEON_DOTS}, NULL},
    {"aarch64",   "NEON",         4, 32, true,  2, 1,
     {"-march=armv8-a", IN_ORDER}, {0, 0, NEON}, "aarch64-dotprod"},
    {"generic",   "portable 128-bit vectors", 4, 16, false, 1, 1, {NULL}, {0, 0, 0}, NULL},
};
// clang-format on

DeviceList device_list(Arena *arena) {
    CpuNeeds offered = cpu_offers();
    int64_t l1_bytes = cpu_cache_bytes(1), l2_bytes = cpu_cache_bytes(2);
    DeviceList list = {0};
    bool has_default = false;
    for (const Target *target = targets; target < targets + COUNT_OF(targets); target++) {
        bool is_arm = target->needs.arm_features;
        const Architecture *architecture = target->needs.x86_level ? &x86_64
                                           : is_arm                ? &aarch64
                                                                   : &HOST;
        bool is_native = architecture == &HOST;
        Device *device = NEW(arena, Device);
        *device = (Device){.kind = "cpu",
                           .target = target->name,
                           .about = target->about,
                           .lanes = target->lanes,
                           .vector_registers = target->vector_registers,
                           .has_fma = target->has_fma,
                           .int8_depth = target->int8_depth,
                           .bf16_depth = target->bf16_depth,
                           .has_signed_dots = is_arm,
                           .has_short_sums = target->needs.x86_level > 1 && target->int8_depth == 2,
                           .has_row_pairs = target->needs.arm_features & NEON_I8MM,
                           .l1_bytes = l1_bytes && is_native ? l1_bytes : DEFAULT_L1_BYTES,
                           .l2_bytes = l2_bytes && is_native ? l2_bytes : DEFAULT_L2_BYTES,
                           .has_core_caches = true,
                           .prepacks = true,
                           .suits_winograd = true,
                           .compiler_flags = target->flags,
                           .architecture = architecture,
                           .needs = target->needs,
                           .place = list.count,
                           .companion = target->companion};
        if (!cpu_meets(offered, target->needs))
            device->unavailable = string_format(arena, "this processor lacks %s", target->about);
        device->is_default = !device->unavailable && !has_default;
        has_default |= device->is_default;
        PUSH(arena, list, device);
    }
    return list;
}

const Device *device_of_target(Arena *arena, const char *target) {
    DeviceList list = device_list(arena);
    FOR_EACH (device, list)
        if (string_equal((*device)->target, target))
            return *device;
    return NULL;
}

/* The target's row; with no target, the CPU's default or a GPU's first. */
static const Device *find_row(Arena *arena, const char *kind, const char *target) {
    DeviceList rows = device_list(arena);
    gpu_add_targets(arena, &rows);
    Text kinds = text_start(arena), names = text_start(arena);
    const Device *found = NULL;
    for (int i = 0; i < rows.count; i++) {
        const Device *row = rows.items[i];
        if (!i || !string_equal(row->kind, rows.items[i - 1]->kind))
            text_add(&kinds, "%s%s", i ? ", " : "", row->kind);
        if (kind && !string_equal(kind, row->kind))
            continue;
        text_add(&names, "%s%s", names.length ? ", " : "", row->target);
        if (!found && (target ? string_equal(target, row->target) : row->is_default || row->gpu))
            found = row;
    }
    if (!names.length)
        reject("unknown device '%.100s'; the devices are %s", kind, kinds.chars);
    if (!found && kind)
        reject("the device '%s' has no target '%.100s'; its targets are %s", kind, target,
               names.chars);
    if (!found)
        reject("unknown target '%.100s'; the targets are %s", target, names.chars);
    return found;
}

/* Takes the number off "cuda:1". */
static int split_number(Arena *arena, const char **kind) {
    const char *colon = *kind ? strchr(*kind, ':') : NULL;
    size_t digits = colon ? strspn(colon + 1, "0123456789") : 0;
    if (!digits || digits > 4 || colon[1 + digits] || string_starts_with(*kind, "cpu"))
        return ANY_GPU;
    *kind = string_format(arena, "%.*s", (int)(colon - *kind), *kind);
    return (int)strtol(colon + 1, NULL, 10);
}

void device_check_names(Arena *arena, const char *kind, const char *target) {
    split_number(arena, &kind);
    find_row(arena, kind, target);
}

const Device *device_find(Arena *arena, const char *kind, const char *target) {
    return device_find_in_turn(arena, kind, target, 0);
}

const Device *device_find_in_turn(Arena *arena, const char *kind, const char *target, int turn) {
    GpuChoice choice = {split_number(arena, &kind), turn};
    const Device *row = find_row(arena, kind, target);
    if (!row->gpu)
        return row;
    return target ? gpu_of_target(arena, row, choice) : gpu_of_kind(arena, kind, choice);
}
