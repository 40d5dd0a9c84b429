/* Writes programs and their weights as an archive in the layout of torch 2.9 and later. */
#ifndef TAPER_PT2_PACKAGE_H
#define TAPER_PT2_PACKAGE_H

#include "pt2/export.h"
#include "pt2/origin.h"

typedef struct {
    const char *name; /* among the archive's models; NULL for the one that PyTorch loads */
    Json *program;
    /* Each storage is written whole, and once for all the weights that view it. */
    LIST(const Weight *) weights;
    const Storage *samples; /* the pickled example inputs, or NULL */
    ExtraFiles extras;
    const ModelMetadata *metadata; /* or NULL */
    LastStep last_step;            /* or zero */
} Package;

/* With `is_complex`, of the complex tensor whose pairs the weight holds. */
Json *weight_meta(Arena *arena, const Weight *weight, bool is_complex);
/* The names of the weights that the program takes for complex. */
Map complex_weights_of(Arena *arena, Json *program);

/* export.c: the model's graph in eval mode, in a form that trains as `source`, its own program,
 * does. `state` has a weight for each of the model's, and all of them are written. */
Package export_trainable(Arena *arena, const Model *model, Json *source,
                         const Weight *const *state);

/* Leaves `path` as it was or complete. The extras, metadata and last step are the first package's.
 * A weight that several have, under one name and with the same bytes, is stored once. */
void package_write(Arena *arena, const char *path, int count, const Package *packages);

#endif
