/* A model compiled with some settings, and how two of them are compared. Kernels are timed inside
 * whole runs, so they meet their weights as cold and their inputs as warm as they always will. */
#ifndef TAPER_TUNE_VARIANT_H
#define TAPER_TUNE_VARIANT_H

#include "compile/tunables.h"
#include "program/program.h"

/* What is being tuned. */
typedef struct {
    const Graph *graph;
    CompileOptions options;
    const Tensor *inputs;
} Subject;

typedef struct {
    Arena *arena;
    const Subject *subject;
    const Build *build;
    const Program *program; /* NULL until it is loaded */
    Instance *instance;
    Tensor *outputs;
} Variant;

/* Needs no compiler. The settings need not outlive the call. */
Variant *variant_create(Arena *arena, const Subject *subject, const Map *settings);
/* Compiles it, and runs it once. */
void variant_load(Variant *variant);
/* Whether its outputs differ from the other's by no more than rounding explains. */
bool variant_agrees(const Variant *variant, const Variant *reference);

/* Each turn's time for one thing, in the first and in the second variant. */
typedef struct {
    LIST(double) ms[2];
} Timings;

typedef struct {
    Timings whole;
    Map by_key; /* the Timings of each of the first's tunables */
} Comparison;

/* Times the two in turns for about so long. */
Comparison variants_compare(Arena *arena, const Variant *first, const Variant *second,
                            double seconds);

/* NaN if that side has no such thing. */
double timings_median(Arena *arena, const Timings *timings, int side);
/* The second's time over the first's. `share` is 0.5 for the median of the turns. */
double timings_ratio(Arena *arena, const Timings *timings, double share);
/* Whether the second is faster by more than the noise. */
bool timings_show_gain(Arena *arena, const Timings *timings);

#endif
