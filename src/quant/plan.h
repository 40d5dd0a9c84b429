/* From what a quantizer has observed to converted models, under plans that say how wide each layer
 * is. A planner balances and rounds once for all its plans. */
#ifndef TAPER_QUANT_PLAN_H
#define TAPER_QUANT_PLAN_H

#include "program/program.h"
#include "quant/quantizer.h"

enum { FLOAT_BITS = 32 };

/* For one layer. Zero is what the options ask for. A plan has one for each node. */
typedef struct {
    int weight_bits;
    bool float_input;
    const char *why;
    int short_steps; /* for which its weights keep to short sums; or 0 */
} Choice;

/* A rounding that a plan can give up: of a layer's input, or of weights, for all who read them. */
typedef struct {
    int layer;
    bool of_weights;
    const char *name;   /* that would skip the layer: a file's text, so escape it */
    int weight_bits;    /* or 0 if it has no weights */
    double work, bytes; /* the layer's share of the model's */
    int short_steps;
} Switch;

typedef struct {
    LIST(Switch) list;
    double work; /* of one run of the model, in multiplications or their like */
} Switches;

/* switches.c. `graph` is a copy of the quantizer's. */
Switches conversion_switches(Arena *arena, const Conversion *conversion, const Graph *graph);
/* As conversion_apply but in float, with one more input for each switch: a bool that says whether
 * that rounding is done. It adds those inputs to `graph`. */
Graph *conversion_with_switches(const Conversion *conversion, Graph *graph,
                                const Switches *switches);
/* Those for weights that have 4 bits in groups, and no balance. */
Switches conversion_width_switches(Arena *arena, const Conversion *conversion, const Graph *graph);
/* As conversion_apply of `wide`, in integers, with a bool input for each of those switches that
 * says whether its layers take their weights from `narrow` instead. It adds those inputs to
 * `graph`. */
Graph *conversion_with_widths(const Conversion *narrow, const Conversion *wide, Graph *graph,
                              const Switches *switches);

typedef struct Planner Planner;

/* It may fail, to stop the work. A total of 0 is unknown. */
typedef struct {
    void (*show)(void *context, const char *doing, int64_t done, int64_t total);
    void *context;
} Watcher;

static inline void watcher_tell(Watcher watcher, const char *doing, int64_t done, int64_t total) {
    if (watcher.show)
        watcher.show(watcher.context, doing, done, total);
}

/* The quantizer is settled, its method is not plain, and it observes no more while this lasts. With
 * compile->ranks, all ranks make the same calls, and share the rounding. */
Planner *planner_create(Arena *arena, const Quantizer *quantizer, const CompileOptions *compile,
                        Watcher watcher);
/* All that the options ask for, but for what 8 bits cannot hold, such as a mask. */
Choice *planner_first_plan(Arena *arena, const Planner *planner);
Choice *planner_copy_plan(Arena *arena, const Planner *planner, const Choice *plan);
/* `bits` is for a switch of weights: 8, which is their full range, or FLOAT_BITS. */
void planner_widen(const Planner *planner, Choice *plan, const Switch *which, int bits,
                   const char *why);
/* NULL if the plan leaves nothing to quantize. It reads the planner's memory. */
const Conversion *planner_convert(Arena *arena, Planner *planner, const Choice *plan);
/* The same for a trial, which one thread reads. Weights that it has not rounded yet get their
 * nearest codes, which take no memory outside a program. */
const Conversion *planner_sketch(Arena *arena, Planner *planner, const Choice *plan);

/* ---- Training: start.c ---- */

/* One whose training starts from just that model. It reads nothing of the conversion's later. */
Quantizer *quantizer_to_train(Arena *arena, const Conversion *conversion);
/* What a checkpoint needs beside the state, to make such a quantizer again; "" for any other. */
const char *quantizer_plan_text(Arena *arena, const Quantizer *quantizer);
/* That quantizer, with a state for the checkpoint to fill. "" gives one of the plain method. */
Quantizer *quantizer_to_resume(Arena *arena, const Quantizer *observer, const char *plan_text);

#endif
