/* What lowering is given beside the graph, and what it tells the tuner. */
#ifndef TAPER_LOWER_TARGET_H
#define TAPER_LOWER_TARGET_H

#include "device/knobs.h"
#include "graph/graph.h"

/* What a graph is lowered for. */
typedef struct {
    const Device *device;
    int threads;
    bool trains, avoids_winograd;
    const Map *settings; /* a Setting by a layer's key; or NULL */
    bool takes_tf32;     /* in each float32 product that does not keep its dtype */
} Target;

/* A layer that has knobs, and the nodes that it became. */
typedef struct {
    const char *key;
    Setting knobs; /* with the values that they took */
    int first, end;
} LayerSpan;

typedef LIST(LayerSpan) LayerSpans;

#endif
