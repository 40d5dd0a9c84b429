/* Dynamic loss scaling. Small gradients vanish in float16, so they are computed for the loss times
 * a factor, which is kept about as large as they allow. The numbers are PyTorch's. */
#ifndef TAPER_TRAIN_SCALING_H
#define TAPER_TRAIN_SCALING_H

#include "program/program.h"

enum { FIRST_LOSS_SCALE = 65536 };

/* What the names of its entries in the state begin with. */
#define SCALING_KIND "scaling"

/* Each is an entry of the trainer's state. All are NULL if the loss is not scaled. */
typedef struct {
    double *scale;
    int64_t *clean;              /* batches since the scale changed, or one was skipped */
    int64_t *skipped, *in_a_row; /* batches */
} Scaling;

/* Whether gradients will pass through float16. */
bool scaling_is_needed(const Graph *graph, Autocast autocast);
/* After a batch, which was skipped unless `taken`. Rejects too many such in a row. */
void scaling_adjust(const Scaling *scaling, bool taken, double loss);

#endif
