/* What convert.c makes, and the graphs of deploy.c and switches.c read. */
#ifndef TAPER_QUANT_CONVERSION_H
#define TAPER_QUANT_CONVERSION_H

#include "quant/values.h"

typedef struct {
    Coding coding;
    StoredCodes codes;
    Tensor scales;
    const Weight *stored_codes, *stored_scales; /* the file has scales only if there are several */
    Fidelity fidelity;
    const Weight *balance, *inverse; /* of an activation */
} Converted;

/* A norm that is not folded has them too, as its factor and its shift. */
typedef struct {
    const Weight *weight, *bias;
} Folded;

struct Conversion {
    Arena *arena;
    const Quantizer *quantizer;
    Converted *converted; /* by qparams */
    Folded *folded;       /* by annotation */
    Map names, stored;
    bool is_sketch;
};

/* As conversion_create, but it keeps no codes of weights that are not rounded already. It finds the
 * nearest whenever they are read, so `graph` must outlive it. */
Conversion *conversion_sketch(Arena *arena, const Quantizer *quantizer, const Graph *graph);

/* A norm as x * factor + shift. */
void affine_form(const Node *norm, Node *const *inputs, Node **factor, Node **shift);

/* ---- deploy.c ---- */

typedef struct {
    Applier applier;
    const Conversion *conversion;
    Map parts;               /* of the nodes that stand for real values */
    const QParams **written; /* by annotation: those whose balance a layer has divided it by */
} Converter;

/* What x is after its rounding. */
Node *real_round(Applier *applier, Point point, Node *x);
/* The old node without any norm, and a layer with this bias, which may be NULL. */
Node *rebuild_folded(Applier *applier, int id, const Node *old, Node **inputs, Node *bias);
/* What a layer's weight is after its rounding. */
Node *real_weight(Applier *applier, const QParams *qparams, int id, const Node *layer,
                  Node *weight);
/* A layer or any other node, as it is deployed. */
Node *deploy_node(Applier *applier, int id, const Node *old, Node **inputs);
Graph *run_converter(Converter *converter, const Graph *graph);
Graph *with_deployed_caches(const Quantizer *quantizer, Graph *graph);

#endif
