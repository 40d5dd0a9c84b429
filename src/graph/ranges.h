/* From the values of a tensor to a scale and a zero point. Everything rounds as in torchao. */
#ifndef TAPER_GRAPH_RANGES_H
#define TAPER_GRAPH_RANGES_H

#include "graph/quantize.h"

typedef struct {
    Node *low, *high;
} ValueRange;

/* A running bound starts out infinite, and then takes the first value that it sees. */
Node *moving_average(Node *old, Node *seen, Node *rate);

/* Each sets the scale and zero point, shaped like the range's ends, that map the range onto the
 * codes once it is widened to hold zero. Symmetric codes are signed. */
void fit_codes(Quantization *quantization, ValueRange range, bool symmetric, double least_scale);
/* The other formula, which torchao uses only while it trains. */
void fit_codes_as_torchao_trains(Quantization *quantization, ValueRange range, bool symmetric);

#endif
