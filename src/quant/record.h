/* What quantization did to each layer, or why it did not. */
#ifndef TAPER_QUANT_RECORD_H
#define TAPER_QUANT_RECORD_H

#include "base/arena.h"
#include "base/dtype.h"

#include <math.h>

typedef struct {
    double signal, noise; /* sums of squares */
} Fidelity;

/* Infinite without noise, and NaN without either. */
static inline double decibels(Fidelity fidelity) {
    return 10 * log10(fidelity.signal / fidelity.noise);
}

typedef struct {
    int bits; /* 0 if it stays in float, and then the rest is unset */
    DType dtype;
    double low, high;   /* the observed range, over all channels */
    double scale;       /* the greatest, if there is one for each channel */
    int64_t zero_point; /* 0 for weights */
    int64_t channels;   /* how many scales there are */
    int64_t group;      /* how many neighbours along the depth share one; or 0 */
    /* Of an activation: its channels are scaled to like ranges first, and the range is after that;
     * and each token has a scale of its own, found at run time, so that the range is -1 to 1. */
    bool is_balanced, per_token;
} Coding;

typedef struct {
    const char *name; /* a file's text, so escape it */
    /* "conv", "conv_transpose", "linear", "embedding", "rnn", "matmul", "attention", "add", "mul",
     * "cat", "max_pool", "avg_pool", or "batch_norm" for one that is not folded. */
    const char *kind;
    const char *fused;   /* what follows it unquantized: "batch_norm+add+relu", or "" */
    const char *reason;  /* why it stays in float, or is not folded; NULL if it is quantized */
    const char *widened; /* why it has more bits than were asked for, or NULL */
    Coding weight, input;
    /* Signal-to-noise ratios in decibels, or NaN where there is none. The result's is against the
     * unquantized model on sample data, so it includes the noise of the layers before. */
    double weight_snr, result_snr;
} LayerRecord;

typedef LIST(LayerRecord) LayerRecords;

#endif
