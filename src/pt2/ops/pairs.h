/* A complex tensor is a real one with a last axis of 2, its *pairs*. Only the recorded dtype tells
 * the two apart, so complex numbers end at import. Handlers compute on the two parts. */
#ifndef TAPER_PT2_OPS_PAIRS_H
#define TAPER_PT2_OPS_PAIRS_H

#include "pt2/ops/composite.h"

typedef struct {
    Node *re, *im; /* `im` is NULL for a real tensor */
} Complex;

/* A complex tensor or Python number. */
bool value_is_complex(const Value *value);
/* The parts of a complex tensor, as they are. */
Complex value_parts(const Value *value);
/* Any tensor or number, with parts of the dtype that the call's first result has. */
Complex value_complex(Call *call, const Value *value);
/* The parts lie apart in memory, so that kernels take whole vectors of each. */
Node *pairs_of(Complex z);

/* With zeros for an imaginary part that it lacks. */
Complex complex_filled(Complex z);
Complex complex_conjugate(Complex z);
Complex complex_product(Complex a, Complex b);
Complex complex_quotient(Complex a, Complex b);
Complex complex_polar(Node *magnitude, Node *angle);
/* Both have no slope at 0, as in PyTorch. */
Node *complex_magnitude(Complex z);
Node *complex_angle(Complex z);

/* The same function of each part, with any further arguments. `z` is read more than once. */
#define EACH_PART(function, z, ...) \
    ((Complex){function((z).re, __VA_ARGS__), (z).im ? function((z).im, __VA_ARGS__) : NULL})

#endif
