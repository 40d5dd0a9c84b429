/* Labels on which the default loss would run, and teach the model something else than was meant. */
#ifndef TAPER_EVALUATE_LABEL_KINDS_H
#define TAPER_EVALUATE_LABEL_KINDS_H

#include "data/dataset.h"
#include "step/loss.h"

/* For a loss that the user did not choose: rejects labels that repeat an input's tokens, and for
 * mse those that are probabilities. */
void require_plain_labels(const Loss *loss, int input_count, const Tensor *inputs,
                          const Tensor *labels);
/* The same for a data set, by its first samples. It has been through fit_labels. */
void require_plain_label_column(Arena *arena, const Loss *loss, const Dataset *dataset);

#endif
