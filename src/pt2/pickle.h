/* Reads the dictionaries of tensors that torch 2.6 to 2.8 pickle, and torchao's tensor subclasses.
 * A pickle is a program, but this reader runs none of it: it knows the few names that stand for
 * tensors, passes over those of a subclass's settings, and refuses all others. */
#ifndef TAPER_PT2_PICKLE_H
#define TAPER_PT2_PICKLE_H

#include "base/file.h"
#include "pt2/tensor_meta.h"

typedef struct {
    const char *name;
    const char *part;    /* the attribute that it is of the subclass of that name, or NULL */
    const char *storage; /* its key among the archive's members data/KEY */
    DType dtype;
    Geometry geometry;
    bool is_parameter, requires_grad;
} StoredTensor;

typedef LIST(StoredTensor) StoredTensors;

/* The pickle is a dictionary, whose entries that are no tensors are left out; or with `name`, that
 * one tensor. A subclass gives the plain tensors among its attributes. */
StoredTensors pickle_read(Arena *arena, Bytes pickle, const char *name);

#endif
