/* What a written model needs beyond its values, so that it can be trained again as its source was:
 * the layers that eval mode switches off, and the paths that gradients take or must not take. */
#ifndef TAPER_PT2_EXPORT_TRAINABLE_H
#define TAPER_PT2_EXPORT_TRAINABLE_H

#include "graph/model.h"
#include "pt2/export/spell.h"

/* Whether any layer is in training mode, even one whose result goes unused. */
bool was_exported_for_training(const Model *model);

/* A listing of the model's own graph, whose layers are spelled in eval mode. */
Listing listing_start_trainable(Arena *arena, const Model *model);
/* For such a listing. NULL if the node's usual spelling will do. */
Item *spell_trainable(Listing *listing, Node *node);

/* The call that gives `target` these values in place, unseen by autograd. */
Item *spell_untracked_write(Listing *listing, Item *target, Item *value);

#endif
