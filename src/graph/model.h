/* A loaded model. Nothing in it changes after loading, so threads may share it. */
#ifndef TAPER_GRAPH_MODEL_H
#define TAPER_GRAPH_MODEL_H

#include "graph/graph.h"

/* An operator that could not be imported. */
typedef struct {
    const char *name;
    const char *first_layer;
    const char *reason; /* NULL if the operator is unknown; else what about this use is refused */
    int uses;
} Missing;

/* A node at which the source's gradient is not the graph's. */
typedef struct {
    const Node *node;
    /* Why the gradient is not known, and what to do; or NULL for a mask or an index that the model
     * detaches, which the graph shows only of floats. */
    const char *cause;
} Cut;

/* What a model's data was like in training, so that later commands need not be told. */
typedef struct {
    int class_count; /* 0 if the classes have no names */
    const char *const *class_names;
    int channels;           /* of its pictures: 1 or 3, or 0 if nothing is known of them */
    int64_t width, height;  /* what they were fitted to */
    double mean[3], std[3]; /* for each channel, of pixels from 0 to 1; unused for uint8 */
    double crop;            /* the share of each side that was kept; 0 stands for all of it */
} ModelMetadata;

#define LEAST_CROP 0.01

/* What torch.export.save calls its one model, and the one that torch.export.load takes. */
#define USUAL_MODEL_NAME "model"

typedef struct {
    const char *path;
    const char *producer; /* "torch 2.13.0" */
    /* If anything is missing, the graph's inputs and output types are right but it must not run. */
    Graph *graph;
    LIST(Missing) missing;
    LIST(Cut) cuts;
    bool is_modeless; /* its source shows no sign of a layer that train mode would change */
    /* A batch norm whose saved mean or deviation is read, which only training gives; or NULL. */
    const char *training_only_layer;
    LIST(const Weight *) weights; /* the archive's whole table, unused and tied entries too */
    ModelMetadata metadata;
    const struct Origin *origin; /* the program that it was read from, for writing it back */
    /* If not NULL, a folder from `taper compile` does the work, and the graph has only ports. */
    const struct Manifest *manifest;
    const char *name; /* in its archive, or NULL if it is from none */
    /* Tells the file that it was read from, as it then was, from all others; or NULL. */
    const char *stamp;
} Model;

typedef LIST(const Model *) Models;

/* Fails with one message that lists every missing operator, if there is any. */
void model_require_complete(Arena *arena, const Model *model);
/* For training and writing back, which would have to pickle a tensor subclass. */
void model_require_plain_weights(const Model *model);
/* Says that `wanted`, which may be NULL, picks none of these models. */
_Noreturn void reject_model_name(Arena *arena, const char *wanted, int count,
                                 const char *const *names);
/* Rejects a compiled folder. */
void model_require_nodes(const Model *model);

#endif
