/* How far an output is from the float model's (its SQNR), as a whole and in each part. Large values
 * would hide the loss of small ones, as a detector's boxes do its scores, so a part is a set of
 * values of one size. */
#ifndef TAPER_QUANT_PARTS_H
#define TAPER_QUANT_PARTS_H

#include "quant/record.h"
#include "ranks/ranks.h"

typedef struct {
    const char *name; /* "output 0", or "output 0 at 2 to 4 along axis 1" */
    Fidelity fidelity;
    /* Of the signal less its mean, which any constant would match; for a few columns of large
     * values, of signal and error less each column's mean. The signal is NaN if it has too few
     * values, or hardly varies. */
    Fidelity varying;
    double added_error; /* how much the squared error from the targets has grown */
} Part;

typedef LIST(Part) Parts;

static inline double part_snr(const Part *part) {
    return part->fidelity.noise == 0 ? INFINITY : decibels(part->fidelity);
}

typedef struct PartSums PartSums;

/* For outputs of this shape, in which an extent of 0 marks an axis whose indices mean nothing by
 * themselves, such as the batch. */
PartSums *part_sums_create(Arena *arena, const char *name, const Tensor *like);
/* The tensors have floats, and equally many. `targets` may be NULL. */
void part_sums_add(PartSums *sums, const Tensor *exact, const Tensor *rounded,
                   const Tensor *targets);
/* Of what all the ranks have added. The whole output comes first. */
Parts part_sums_finish(Arena *arena, PartSums *sums, Ranks *ranks);

#endif
