/* Whether a model can learn at all where it is asked to. */
#ifndef TAPER_AUTOGRAD_SLOPES_H
#define TAPER_AUTOGRAD_SLOPES_H

#include "graph/model.h"

/* Rejects the model, and names the layer, if the gradient of its first output would come to a place
 * where the export has lost it; or if a trained weight bears on that output only through layers
 * that have no slope. */
void require_slopes(Arena *arena, const Model *model,
                    bool (*is_trained)(void *context, const Weight *weight), void *context);

#endif
