/* An archive's models as one graph that runs each in turn, so that one quantizer calibrates a model
 * on what those before it give, rounds a shared weight once, and judges the whole. */
#ifndef TAPER_WORKFLOW_CHAIN_H
#define TAPER_WORKFLOW_CHAIN_H

#include "compile/methods.h"
#include "workflow/job.h"

/* Where a value passes from one model to later ones: where(flag, value, otherwise), with a flag
 * that is true. No pass sees through that, so the graph can be cut there afterwards. */
typedef struct {
    const Weight *flag;
    int link;            /* that writes the state, or takes the input */
    const Weight *state; /* or NULL */
    int input;           /* the link's, without state */
} Seam;

/* One of the chain's inputs, or else one of its outputs. */
typedef struct {
    bool is_output;
    int index;
} Feed;

typedef struct {
    const Model *model; /* whose name begins those of its layers and outputs in the chain */
    Feed *feeds;        /* for each of its inputs */
    int first_output;
} Link;

typedef struct {
    Models models;
    Link *links; /* for each of them */
    LIST(Seam) seams;
    const Model *whole; /* The last model's outputs come first. It has no origin. */
} Chain;

/* chain.c: an input is the data's array MODEL.NAME or NAME, or an earlier model's output. */
const Chain *chain_join(Job *job, const Methods *methods);
/* chain_cut.c: each model's graph, out of one that was made from the whole's. */
const Graph **chain_cut(Arena *arena, const Chain *chain, const Graph *graph);

/* data_names.c: the arrays of that data, of which only the names may be read. A caller's batches
 * get a reader that begins with the same batch again. */
StoredArrays data_names(Arena *arena, DataOption *data);

#endif
