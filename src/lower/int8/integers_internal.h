/* What the files of lower_integers share. */
#ifndef TAPER_LOWER_INT8_INTEGERS_INTERNAL_H
#define TAPER_LOWER_INT8_INTEGERS_INTERNAL_H

#include "device/device.h"
#include "graph/build.h"
#include "graph/quantize.h"
#include "lower/analysis.h"

typedef struct {
    DType codes; /* of activations */
    Analysis *analysis;
    Map scales;  /* the weight that stands for a constant, by the constant */
    Map shared;  /* the nodes with several users */
    Map origins; /* the device's codes, by the model's that were made of them and the shift */
    bool
        widens; /* the device has no dot product of any bytes, so it multiplies 16 bits or floats */
} Integers;

/* Frozen, but perhaps for a broadcast to a dynamic shape. */
bool views_frozen(Integers *pass, const Node *x);
/* A constant scale as a weight, so that no kernel's source depends on a calibration. */
Node *stored_scale(Integers *pass, Node *scale);

/* It reads the weight, if there is one. */
bool is_all_zero(Integers *pass, const Node *zero_point);

/* groups.c */
const Graph *pack_groups(const Graph *graph, const Device *device);

/* requantize.c */
/* quantize(x), with its arithmetic folded into that of an integer layer before it. */
Node *requantize(Integers *pass, Node *x, Quantization q);

#endif
