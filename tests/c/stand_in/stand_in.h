/* A stand-in for the CUDA driver and NVRTC or, built with EMULATED_HIP, for HIP and hiprtc. It runs
 * the very source on the CPU, and is stricter than a GPU: work waits until its stream is
 * synchronized, the host cannot touch device memory, and fresh memory holds NaNs.
 *
 *   STAND_IN_GPUS     the architectures that it offers, with commas between
 *   STAND_IN_UNITS    the compute units of each
 *   STAND_IN_MEMORY   the bytes of device memory
 *   STAND_IN_REFUSES  a flag that its compiler does not know
 *   STAND_IN_COUNTS   logs each launch's bank conflicts and bytes of global memory. It runs only
 *                     so many clusters, so results are wrong, and it needs a cache of its own
 *   STAND_IN_LOG      a file that gets a line for each call and kernel run, and all source */
#ifndef TAPER_TESTS_STAND_IN_H
#define TAPER_TESTS_STAND_IN_H

#include "base/error.h"
#include "stand_in/control.h"
#include "stand_in/emulated.h"

#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

/* The two vendors agree on these numbers. */
enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_FAILED = 719,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    UNKNOWN = 999,
};

enum { MOST_THREADS = 1024, MOST_CLUSTERED = 8, WIDEST_WAVE = 64, TARGET_BYTES = 16 };

/* What the compiler puts before the shared library, to make a binary. */
typedef struct {
    char magic[8];
    char target[TARGET_BYTES];
    size_t bytes;
} ImageHead;
#define IMAGE_MAGIC "standin"

extern EXPORTED StandInControl stand_in_control;

/* ---- support.c ---- */

void stand_in_log(const char *format, ...) PRINTF_LIKE(1, 2);
/* Prints why a real GPU might have done anything at all, and returns the status. */
int complain(int status, const char *format, ...) PRINTF_LIKE(2, 3);
/* Zeroed. Aborts if there is none. */
void *must_allocate(size_t bytes);
/* A new file with these contents, whose path is to be freed. */
char *temporary_file(const void *data, size_t bytes);

/* ---- memory.c ---- */

int64_t memory_total(void);
int64_t memory_available(void);
/* A device pointer, which no host can follow; or NULL. */
void *memory_allocate(size_t bytes);
int memory_free(void *pointer);
/* Where the bytes really are, or NULL unless they all lie in one allocation. */
void *memory_resolve(const void *pointer, size_t bytes);
/* Whether a kernel's pointer, which is one of those, is to device memory. */
bool memory_holds(const void *resolved);

/* ---- blocks.c ---- */

typedef struct {
    unsigned blocks, threads, shared_bytes, cluster;
    bool overlaps;
} GridShape;

typedef struct {
    Emulated *module;
    const EmulatedKernel *kernel;
    const char *name;
    int wave_width;
    GridShape shape;
    const long long *arguments;
} Grid;

int grid_run(const Grid *grid);

/* ---- counts.c ---- */

typedef struct {
    uintptr_t site, address;
    int bytes, lane;
    bool is_shared; /* or else global */
    size_t turn;
} CountedAccess;

/* Of how many clusters in each launch; 0 for none. */
unsigned counts_wanted(void);
void counts_add(CountedAccess access);
/* When each lane of a wave has stopped. */
void counts_end_wave(void);
/* Logs the counts of a grid of so many clusters, of which some samples ran. */
void counts_report(int64_t clusters, int64_t samples);

/* ---- matrices.c ---- */

/* The operands of one matrix instruction, gathered from a wave. */
typedef struct {
    float a[32][32], b[32][32]; /* [m][k] and [n][k] */
} Operands;

void matrix_give(Operands *operands, EmulatedMatrix shape, int lane, const void *a, const void *b);
void matrix_take(const Operands *operands, EmulatedMatrix shape, int lane, void *d);

#endif
