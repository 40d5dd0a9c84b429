/* A device is a description. Other code asks what it can do, never which one it is. */
#ifndef TAPER_DEVICE_DEVICE_H
#define TAPER_DEVICE_DEVICE_H

#include "base/arena.h"
#include "runtime/cpu.h"

#include <stdbool.h>

enum { CACHE_LINE_BYTES = 64 };

/* What its kernels are written in. The last is the loop IR's text form, which nothing compiles. */
typedef enum { DIALECT_C, DIALECT_CUDA, DIALECT_HIP, DIALECT_OPENCL, DIALECT_LOOPS } Dialect;
enum { DIALECT_COUNT = DIALECT_LOOPS + 1 };

typedef struct Gpu Gpu;
typedef struct Driver Driver;

/* A kind of processor. Code for two kinds cannot be linked together. */
typedef struct {
    const char *tool_prefix;   /* of the cross compiler and its tools; "" for this machine's own */
    const char *baseline_flag; /* for code that the oldest of the kind must run; or "" */
} Architecture;

typedef struct {
    const char *kind;   /* "cpu" */
    const char *target; /* "x86-64-v3" */
    const char *about;  /* "AVX2 and FMA" */
    int lanes;          /* f32 elements in a vector */
    int vector_registers;
    bool has_fma;
    /* How many neighbours along the depth one instruction multiplies and sums into a 32-bit lane,
     * for 8-bit codes (4, or 2 if they must be widened to 16 bits first) and for bf16; else 1. */
    int int8_depth, bf16_depth;
    bool has_signed_dots;       /* of signed codes by signed ones, and not unsigned by signed */
    bool has_short_sums;        /* of pairs of 8-bit codes in 16 bits, and no wider ones */
    bool has_row_pairs;         /* one instruction takes two rows of eight codes by two columns */
    int64_t l1_bytes, l2_bytes; /* data cache of one core */
    /* What lowering asks. */
    bool has_core_caches;   /* in which a thread's tensors last from one kernel to the next */
    bool prepacks;          /* a GEMM's second operand into panels; or else kernels stage it */
    bool suits_winograd;    /* the multiplications saved repay the transforms */
    bool fuses_attention;   /* it has one kernel for all of it */
    bool splits_sums;       /* its schedules share out a long sum, so the graph need not */
    bool has_slow_launches; /* to save one is worth more work at each load */
    int most_buffers;       /* that fit among a kernel's parameters; 0 for any number */
    Dialect dialect;
    const char *const *compiler_flags; /* NULL-terminated */
    bool is_default;                   /* the best CPU target that this machine runs */
    const char *unavailable;           /* why this machine cannot run its code, or NULL */
    const Gpu *gpu;                    /* NULL for a CPU */
    const Driver *driver;              /* of a GPU that is available */
    /* Of a CPU */
    const Architecture *architecture;
    CpuNeeds needs;
    int place;             /* in the table, where better targets come first */
    const char *companion; /* a better target that a library for this one holds too, or NULL */
} Device;

/* Either name may be NULL: the kind defaults to the CPU, and the target to the best that this
 * machine runs. A kind of GPU may have a number, as in "cuda:1". Rejects an unknown name. The
 * result may be unavailable, but a kind of GPU that this machine lacks has no default and fails.
 * Whatever uses the device must be freed before `arena`. */
const Device *device_find(Arena *arena, const char *kind, const char *target);
/* The same for one of a host's processes, which deal out its GPUs unless the kind has a number. */
const Device *device_find_in_turn(Arena *arena, const char *kind, const char *target, int turn);
/* Only rejects what device_find would for the names alone, and starts no driver. */
void device_check_names(Arena *arena, const char *kind, const char *target);

typedef LIST(const Device *) DeviceList;
/* The CPU's targets. */
DeviceList device_list(Arena *arena);
/* One of those, or NULL. */
const Device *device_of_target(Arena *arena, const char *target);

#endif
