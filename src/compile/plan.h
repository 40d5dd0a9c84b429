/* What a build hands to its program and instances. */
#ifndef TAPER_COMPILE_PLAN_H
#define TAPER_COMPILE_PLAN_H

#include "base/sha256.h"
#include "cache/cache.h"
#include "codegen/cpu/function.h"
#include "codegen/gpu/launch.h"
#include "compile/build.h"
#include "execute/routine.h"

typedef struct {
    const Kernel *kernel;
    Expr tasks, task_cycles;
    int source;              /* in the build's sources */
    const GpuLaunch *launch; /* on a GPU, in place of tasks; a kernel may have two steps there */
    int first_symbol;        /* as its Function has it */
} Step;

typedef LIST(Step) Steps;

struct Plan {
    const Lowered *lowered;
    Steps prepare, run;
    /* Each in order of first use. Transient buffers are frozen ones that only preparing reads. */
    Buffers kept, transient, state, working;
    Buffers live; /* whose weights outlive the program */
    int most_arguments;
    /* Of one method among several (loans.h). */
    Loans loans;
    const Digest *recipes;
};

/* State that lies in its weight's own memory. */
static inline bool is_live(const Buffer *buffer) {
    return buffer->weight && buffer->weight->live;
}

/* A CPU build as the executor takes it. Without `kernels`, its functions are NULL. */
const Routine *routine_of(Arena *arena, const Build *build, const CachedKernel *kernels);

#endif
