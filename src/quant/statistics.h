/* What calibration learns beyond ranges: each channel's spread, and the moments of each layer's
 * input. The probe's own kernels take them of each batch, and the host adds them up. */
#ifndef TAPER_QUANT_STATISTICS_H
#define TAPER_QUANT_STATISTICS_H

#include "quant/annotation.h"

/* Of one tensor, by channel. */
typedef struct {
    const QParams *qparams; /* the observer's */
    int axis;               /* or NO_AXIS, and then there is one channel */
    int64_t channels;
    double *low, *high, *squares;
    double *second;  /* the greatest size in any batch but the one that had the very greatest */
    double count;    /* of values in each channel */
    bool has_tokens; /* linear layers read it, and each sample gives them many rows */
    double peaks;    /* then the sum of the squares of each row's greatest size */
} Spread;

static inline double spread_peak(const Spread *spread, int64_t channel) {
    return fmax(-spread->low[channel], spread->high[channel]);
}

/* The sums of x and of x xᵀ, where x is a row or a window that a layer multiplies by its weight.
 * Only blocks on the diagonal are kept: one for each group, or several where x is long. */
typedef struct {
    int layer;        /* the first that reads such rows */
    bool caps_tokens; /* rows larger than their batch's mean count as if they were that large */
    int64_t blocks, width;
    float *products; /* NULL until there is data */
    double *sums, rows;
    /* Its layers are rounded as soon as it is complete, and its memory, `room`, is then freed. */
    bool passes;
    Arena *room;
} Moments;

typedef struct Statistics {
    Spread **spread_of;   /* by node, or NULL */
    Moments **moments_of; /* by layer, or NULL */
    LIST(Spread *) spreads;
    LIST(Moments *) moments;
    const RoundedWeight **rounded_early; /* by the observer's qparams; or NULL */
} Statistics;

Statistics *statistics_create(const Quantizer *quantizer);

/* A segment's passing moments take about so much. */
enum { SEGMENT_BYTES = 48 << 20 };
/* Marks the moments of layers that no balance will change, unless they all fit one segment. Says
 * whether it did. Nothing may have been observed yet. */
bool statistics_let_pass(Quantizer *quantizer);
/* Adds up one's sums over the ranks. */
void moments_gather(Arena *arena, Moments *moments, Ranks *ranks);

/* ---- Taking them ---- */

typedef struct Readings Readings;

Readings *readings_start(Arena *arena, int64_t samples);
/* Each says what the probe must compute: of the tensor x, or of the layer's input. */
void readings_add_spread(Readings *readings, Spread *spread, Node *x);
void readings_add_moments(Readings *readings, Moments *moments, const Node *layer, Node *x);
/* By id of the probe's `count` nodes, the bytes of the passing moments that each gives. */
int64_t *readings_passing_bytes(Arena *arena, const Readings *readings, int count);
/* Those that the nodes from `first` up to `end` give. */
Readings *readings_between(Arena *arena, const Readings *readings, int first, int end);
/* For each of their outputs, the id by which readings_between places it. */
void readings_place(const Readings *readings, int *ids);
/* Adds them to the probe's outputs. */
void readings_expose(const Readings *readings, Graph *probe);

/* `outputs` are those. It cannot fail once statistics_make_room has not. */
void statistics_make_room(Arena *arena, const Readings *readings);
void statistics_add(const Readings *readings, const Tensor *outputs);
void statistics_gather(Arena *arena, Statistics *statistics, Ranks *ranks);

/* Adds up values of any dtype and number over the ranks. */
void sum_over_ranks(Arena *arena, Ranks *ranks, Tensor *values);

#endif
