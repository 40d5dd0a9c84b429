/* An archive's models as the methods of one, such as an encoder and a decoder. A buffer that any of
 * them writes is one piece of state for all that have its name, and equal weights are one. */
#ifndef TAPER_COMPILE_METHODS_H
#define TAPER_COMPILE_METHODS_H

#include "compile/build.h"
#include "graph/model.h"

typedef struct {
    const Model *model;
    const Graph *graph;   /* in which what the methods share is the same Weight */
    const int64_t *sizes; /* as in CompileOptions; NULL until the caller sets them */
    bool shares_state;
} ModelMethod;

/* Two weights that are taken for equal, since their archive gives them one checksum. */
typedef struct {
    const Weight *first, *second;
} Twins;

typedef struct {
    LIST(ModelMethod) each;
    LIST(Twins) twins;
} Methods;

/* Rejects state that the models disagree about. It reads hardly any weights, so that a warm start
 * need not. One model, or a compiled folder's, stay as they are. */
Methods methods_join(Arena *arena, Models models);
/* `graph` is the model's, or made from it. */
Methods method_alone(Arena *arena, const Model *model, const Graph *graph);
/* As require_mode, for each. */
void methods_require_mode(Arena *arena, const Methods *methods, Mode mode);
/* Whoever goes on to read the weights calls this first. */
void methods_compare_twins(Arena *arena, const Methods *methods);

#endif
