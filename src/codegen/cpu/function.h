/* From a kernel and its CPU schedule to the loop IR of a KernelFunction. */
#ifndef TAPER_CODEGEN_CPU_FUNCTION_H
#define TAPER_CODEGEN_CPU_FUNCTION_H

#include "codegen/cpu/schedule.h"
#include "codegen/ir.h"

const Function *cpu_function(Arena *arena, ExprPool *pool, const Device *device,
                             const Kernel *kernel, const Schedule *schedule);

#endif
