/* From a kernel and its schedule to source text. */
#ifndef TAPER_CODEGEN_CODEGEN_H
#define TAPER_CODEGEN_CODEGEN_H

#include "codegen/schedule.h"
#include "execute/routine.h"

/* The text that must come before any kernel's. */
char *codegen_prelude(Arena *arena, const Device *device);

/* Defines KERNEL, a KernelFunction. No name or weight of the model's enters it. */
char *codegen_kernel(Arena *arena, ExprPool *pool, const Device *device, const Kernel *kernel,
                     const Schedule *schedule);

#endif
