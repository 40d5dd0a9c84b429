/* Whether a model can learn at all where it is asked to. */
#ifndef TAPER_AUTOGRAD_SLOPES_H
#define TAPER_AUTOGRAD_SLOPES_H

#include "autograd/gradients.h"
#include "graph/model.h"

/* Rejects the model, and names the layer, if the gradient of the outputs that are marked in `roots`
 * would come to a place where the export has lost it; or if a wanted weight bears on them only
 * through layers that have no slope. Returns, for each input, whether a gradient reaches it. */
bool *require_slopes(Arena *arena, const Model *model, const bool *roots,
                     const GradientRequest *request);

#endif
