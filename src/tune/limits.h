/* What a processor can do at best, measured with the instructions that generated code uses. */
#ifndef TAPER_TUNE_LIMITS_H
#define TAPER_TUNE_LIMITS_H

#include "program/program.h"

/* A second, on all the threads. */
typedef struct {
    double f32, bf16, int8; /* operations, counting a multiplication and an addition as two */
    double bytes;           /* read from memory */
} Limits;

/* For a CPU. It takes about a quarter of a second. */
Limits limits_measure(Arena *arena, const CompileOptions *options);

/* The least time that its products could take; 0 if it has none. */
double limit_seconds(const Limits *limits, const Launch *launch);

#endif
