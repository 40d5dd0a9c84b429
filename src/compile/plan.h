/* What a build hands to its program and instances, and how either launches kernels. */
#ifndef TAPER_COMPILE_PLAN_H
#define TAPER_COMPILE_PLAN_H

#include "codegen/codegen.h"
#include "codegen/gpu/launch.h"
#include "compile/program.h"
#include "runtime/layout.h"
#include "runtime/pages.h"
#include "runtime/pool.h"

typedef struct {
    const Kernel *kernel;
    Expr tasks, task_cycles;
    int source;              /* in the build's sources */
    const GpuLaunch *launch; /* on a GPU, in place of tasks; a kernel may have two steps there */
} Step;

typedef LIST(Step) Steps;
typedef LIST(const Buffer *) Buffers;

struct Plan {
    const Lowered *lowered;
    Steps prepare, run;
    /* Each in order of first use. Transient buffers are frozen ones that only preparing reads. */
    Buffers kept, transient, state, working;
    Buffers live; /* whose weights outlive the program */
    int most_arguments;
};

struct Program {
    const Build *build;
    CachedKernel *kernels;
    CacheReport report;
    /* By buffer id: the kept buffers, and the first values of the state. */
    char **addresses;
    DeviceAddress *on_device;
};

/* A step, ready for one set of sizes. */
typedef struct {
    KernelFunction *function;
    int64_t tasks, grain;
    void **arguments;
    const int64_t *sizes;
    int64_t iteration;
    Fault fault;
} BoundStep;

/* State that lies in its weight's own memory. */
static inline bool is_live(const Buffer *buffer) {
    return buffer->weight && buffer->weight->live;
}

/* Fills a block for each buffer, and returns the bytes of them all. */
int64_t plan_layout(const Buffers *buffers, const int64_t *sizes, int threads, Block *blocks);
/* The same with a multiple of BLOCK_ALIGNMENT. */
int64_t plan_layout_aligned(const Buffers *buffers, const int64_t *sizes, int threads,
                            int alignment, Block *blocks);
/* For one thread. */
int64_t buffer_bytes(const Buffer *buffer, const int64_t *sizes);

/* Empty pages that are released with the arena. */
Pages *pages_in(Arena *arena);
/* Leaves at least `bytes`, whose contents are lost. */
void pages_reserve(Pages *pages, int64_t bytes, const char *purpose);
Pool *pool_in(Arena *arena, int threads);

BoundStep bound_step_create(const Program *program, const Step *step, const int64_t *sizes);
void bound_step_run(BoundStep *bound, Pool *pool);
/* Reports the fault of the step's last run, if it had one. */
void bound_step_check(BoundStep *bound, const Step *step);

#endif
