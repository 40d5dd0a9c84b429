/* Rewrites layers as elementwise operators, movement, reductions, contractions and loops. */
#ifndef TAPER_LOWER_DECOMPOSE_DECOMPOSE_H
#define TAPER_LOWER_DECOMPOSE_DECOMPOSE_H

#include "device/knobs.h"
#include "graph/graph.h"

/* What a graph is lowered for. */
typedef struct {
    const Device *device;
    int threads;
    bool trains, avoids_winograd;
    const Map *settings; /* a Setting by a layer's key; or NULL */
} Target;

/* A layer that has knobs, and the nodes that it became. */
typedef struct {
    const char *key;
    Setting knobs; /* with the values that they took */
    int first, end;
} LayerSpan;

typedef LIST(LayerSpan) LayerSpans;

/* Afterwards arithmetic is on f32, f64, i32 and i64 alone; other dtypes are only moved and cast.
 * The result's guards mean nothing: sizes are checked against the original. */
Graph *decompose(const Graph *graph, Target target, LayerSpans *spans);

#endif
