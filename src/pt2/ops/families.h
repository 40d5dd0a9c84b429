/* The families of operators. Each is a file here with a table NAME_operators, whose last row is
 * zero. pt2/call.h describes the rows and their handlers. */
#ifndef TAPER_PT2_OPS_FAMILIES_H
#define TAPER_PT2_OPS_FAMILIES_H

#include "pt2/call.h"

#define FAMILIES(X) \
    X(activation) \
    X(arithmetic) \
    X(attention) \
    X(backward) \
    X(blockwise) \
    X(branching) \
    X(complex) \
    X(control) \
    X(convolution) \
    X(creation) \
    X(ctc) \
    X(detection) \
    X(diagonal) \
    X(distance) \
    X(dropout) \
    X(einsum) \
    X(factorizations) \
    X(formula) \
    X(fourier) \
    X(function) \
    X(gating) \
    X(indexing) \
    X(joining) \
    X(linear) \
    X(logic) \
    X(looping) \
    X(loss) \
    X(norm) \
    X(number) \
    X(pooling) \
    X(products) \
    X(qparams) \
    X(quantization) \
    X(random) \
    X(ranges) \
    X(rearranging) \
    X(recurrent) \
    X(reduction) \
    X(refusal) \
    X(resize) \
    X(sampling) \
    X(scattering) \
    X(selection) \
    X(solvers) \
    X(sorting) \
    X(special) \
    X(statistics) \
    X(view)

#define X(family) extern const Operator family##_operators[];
FAMILIES(X)
#undef X

#endif
