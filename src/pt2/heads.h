/* Finds the layers that give a model's scores, one for each class. */
#ifndef TAPER_PT2_HEADS_H
#define TAPER_PT2_HEADS_H

#include "graph/model.h"

typedef struct {
    const Weight *weight, *bias; /* the bias may be NULL */
    int axis;                    /* of the weight, along which the classes lie */
    bool is_auxiliary;           /* it serves another output than the first, or none */
} Head;

typedef LIST(Head) Heads;

/* The last linear or convolution layer on each way to the first output, of which some models add
 * up several, and then the auxiliary heads that have as many classes. Refuses a model in which
 * there is no such layer, or in which one cannot change alone. */
Heads heads_find(Arena *arena, const Model *model);

/* The module that a head's weight belongs to. */
const char *head_name(Arena *arena, const Head *head);
/* Whether these are one tensor, under one name or two. */
bool weights_are_tied(const Weight *a, const Weight *b);

#endif
