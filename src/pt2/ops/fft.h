/* Discrete Fourier transforms along one axis, without normalization, built of the graph's own ops.
 * A length is at least 1, and one that is dynamic has a bound, whose transform it costs. */
#ifndef TAPER_PT2_OPS_FFT_H
#define TAPER_PT2_OPS_FFT_H

#include "pt2/ops/pairs.h"

Complex fft_complex(Complex x, int axis, bool inverse);
/* The first `bins` frequencies of the forward transform. */
Complex fft_of_real(Node *x, int axis, Expr bins);
/* The inverse transform, of this length, of a Hermitian spectrum's first length / 2 + 1 bins. */
Node *fft_to_real(Complex x, int axis, Expr length);

#endif
