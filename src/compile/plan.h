/* What a build hands to its program and instances. */
#ifndef TAPER_COMPILE_PLAN_H
#define TAPER_COMPILE_PLAN_H

#include "codegen/codegen.h"
#include "codegen/gpu/launch.h"
#include "compile/program.h"
#include "execute/routine.h"

typedef struct {
    const Kernel *kernel;
    Expr tasks, task_cycles;
    int source;              /* in the build's sources */
    const GpuLaunch *launch; /* on a GPU, in place of tasks; a kernel may have two steps there */
} Step;

typedef LIST(Step) Steps;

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
    const struct Library *library; /* if not NULL, it has all that follows */
    const Routine *routine;
    /* By buffer id: the kept buffers, and the first values of the state. */
    char *const *addresses;
    DeviceAddress *on_device;
};

/* State that lies in its weight's own memory. */
static inline bool is_live(const Buffer *buffer) {
    return buffer->weight && buffer->weight->live;
}

/* A CPU build as the executor takes it. Without `kernels`, its functions are NULL. */
const Routine *routine_of(Arena *arena, const Build *build, const CachedKernel *kernels);

#endif
