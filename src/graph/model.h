/* A loaded model. Nothing in it changes after loading, so threads may share it. */
#ifndef TAPER_GRAPH_MODEL_H
#define TAPER_GRAPH_MODEL_H

#include "graph/graph.h"

/* An operator that could not be imported. */
typedef struct {
    const char *name;
    const char *first_layer;
    const char *reason; /* NULL if the operator is unknown; else what about this use is refused */
    int uses;
} Missing;

typedef struct {
    const char *path;
    const char *producer; /* "torch 2.13.0" */
    /* If anything is missing, the graph's inputs and output types are right but it must not run. */
    Graph *graph;
    LIST(Missing) missing;
    LIST(const Weight *) weights; /* the archive's whole table, unused and tied entries too */
} Model;

/* Fails with one message that lists every missing operator, if there is any. */
void model_require_complete(Arena *arena, const Model *model);

#endif
