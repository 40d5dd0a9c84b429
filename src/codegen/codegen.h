/* From a kernel and its schedule to source text. */
#ifndef TAPER_CODEGEN_CODEGEN_H
#define TAPER_CODEGEN_CODEGEN_H

#include "codegen/schedule.h"

/* What a kernel writes to `fault` before it returns early. */
typedef struct {
    int64_t site;          /* 1 + its place in the kernel's sites; 0 if nothing went wrong */
    int64_t index, extent; /* the extent is -1 for a division by zero */
} Fault;

/* Does the schedule's tasks from `begin` up to `end`. `buffers` are in the kernel's order. */
typedef void KernelFunction(void *const *buffers, const int64_t *sizes, int64_t iteration,
                            int64_t begin, int64_t end, Fault *fault);

/* The text that must come before any kernel's. */
char *codegen_prelude(Arena *arena, const Device *device);

/* Defines KERNEL, a KernelFunction. No name or weight of the model's enters it. */
char *codegen_kernel(Arena *arena, ExprPool *pool, const Device *device, const Kernel *kernel,
                     const Schedule *schedule);

#endif
