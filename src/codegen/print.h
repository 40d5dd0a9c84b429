/* Spells the loop IR as C, CUDA, HIP or OpenCL, or in its own text form. */
#ifndef TAPER_CODEGEN_PRINT_H
#define TAPER_CODEGEN_PRINT_H

#include "codegen/ir.h"
#include "device/device.h"

/* The text that must come before any function's. */
char *print_prelude(Arena *arena, const Device *device);
/* Defines KERNEL. No name or weight of the model's enters it. */
char *print_function(Arena *arena, const Function *function, Dialect dialect);
/* In the text form, which is the same only for equal values. */
Text print_value(Arena *arena, Value value);

#endif
