/* Writes a program and its weights as an archive in the layout of torch 2.9 and later. */
#ifndef TAPER_PT2_PACKAGE_H
#define TAPER_PT2_PACKAGE_H

#include "pt2/export.h"
#include "pt2/origin.h"

typedef struct {
    Json *program;
    /* Each storage is written whole, and once for all the weights that view it. */
    LIST(const Weight *) weights;
    const Storage *samples; /* the pickled example inputs, or NULL */
    ExtraFiles extras;
    const ModelMetadata *metadata; /* or NULL */
    LastStep last_step;            /* or zero */
} Package;

/* Leaves `path` as it was or complete. */
void package_write(Arena *arena, const char *path, const Package *package);

#endif
