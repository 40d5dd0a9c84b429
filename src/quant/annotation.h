/* What a quantizer decided for each node. It decides once, on the model's graph; the marks then
 * find the same nodes in any copy, whatever its batch size or weights. */
#ifndef TAPER_QUANT_ANNOTATION_H
#define TAPER_QUANT_ANNOTATION_H

#include "graph/ranges.h"
#include "graph/rewrite.h"
#include "quant/histogram.h"
#include "quant/quantizer.h"

/* The weight of one batch in a moving average. */
#define AVERAGING_RATE 0.01F

enum { NO_NODE = -1, PER_TENSOR = -1 };

/* The values that some codes stand for: one observer, with its scale and zero point. */
typedef struct Grid {
    const char *name;  /* unique */
    const char *layer; /* the first that reads it */
    int index;
    DType dtype;
    int64_t least, most;
    bool has_low_floor;  /* on a weight's scales */
    int axis;            /* of a weight that has a scale for each channel, or PER_TENSOR */
    Tensor ends[2];      /* the low and the high, for each channel; infinite until observed */
    struct Grid *joined; /* the grid that stands in for this one */
    Histogram *histogram;
    /* A weight's grid has these nodes: the weight, and the first layer that reads it. */
    int source, reader;
} Grid;

/* A place where a tensor is quantized. */
typedef struct {
    Grid *grid;      /* or NULL */
    bool is_rounded; /* the values lie on that grid already, so they tell its observer nothing */
} Point;

typedef struct {
    Point *operands; /* one for each, or NULL if none is quantized */
    Point result;    /* which all its users read */
    /* Of a convolution or linear layer whose weight is constant. */
    int weight, norm;   /* nodes; the norm is the one to fold, or NO_NODE */
    bool is_transposed; /* a linear layer's weight has a row for each output */
    bool is_folded;     /* a norm or bias that its layer has taken in, leaving operand `onward` */
    int onward;
    LayerRecord *record;
    int last; /* of a layer with a record: the end of what is fused with it */
} Annotation;

struct Quantizer {
    Arena *arena;
    QuantOptions options;
    const Graph *graph; /* the model's, in which node i of `own` is marks.items[i] */
    const Graph *own;   /* a copy whose ids the annotations go by */
    Annotation *annotations;
    LIST(Grid *) grids;
    Map names;
    bool is_settled; /* the ranges reflect the histograms */
};

static inline bool is_weight_grid(const Grid *grid) {
    return grid->source != NO_NODE;
}

/* The name by which it can be skipped: an operator in the model's own forward() goes by its kind.
 */
static inline const char *name_to_skip(const LayerRecord *record) {
    return record->name[0] ? record->name : record->kind;
}

/* torchao's 2^-12 keeps XNNPACK's i32 biases in range, and ruins small weights. */
static inline double least_scale_of(const Grid *grid) {
    return is_weight_grid(grid) && grid->has_low_floor ? 0x1p-30 : 0x1p-12;
}

/* ---- Deciding: annotate_layers.c and annotate_activations.c ---- */

typedef struct {
    Quantizer *quantizer;
    const Graph *graph;
    const int *uses;
    const bool *frozen, *varies; /* the same in every run; and dependent on an input or on state */
    const Node **sole_user;
    bool *skip_matched; /* for each pattern */
} Annotator;

void annotate_layers(Annotator *annotator);
void annotate_activations(Annotator *annotator);

/* With its place among the layers. */
LayerRecord *add_record(Annotator *annotator, const Node *node, const char *kind);
/* The reason to leave it in float if a pattern matches the name, or else NULL. */
const char *skip_reason(Annotator *annotator, const char *name);
Point *operand_point(Annotator *annotator, const Node *node, int operand);
/* For an activation. */
Grid *add_grid(Quantizer *quantizer, const char *name, const char *layer);
/* `wanted`, with a number after it if that is taken. */
const char *unique_name(Arena *arena, Map *names, const char *wanted);

/* ---- Applying: apply.c ---- */

typedef struct Applier Applier;

/* Each takes and gives nodes of the new graph, and may be NULL. */
typedef struct {
    /* What readers get for the activation x, once for each tensor and grid. */
    Node *(*round)(Applier *applier, Point point, Node *x);
    /* What `layer`, an old node, gets for the weight, once for each grid. */
    Node *(*weigh)(Applier *applier, const Grid *grid, int id, const Node *layer, Node *weight);
    /* As a Rule, after those two have changed the inputs. */
    Node *(*rebuild)(Applier *applier, int id, const Node *old, Node **inputs);
} Actions;

struct Applier {
    const Quantizer *quantizer;
    const Actions *actions;
    Rewrite *rewrite;
    int *ids; /* of the annotation, by old id */
    Map done;
    /* If it keeps layers apart, those that share a grid each round for themselves, and `layer` is
     * the one in hand, by the name that would skip it. */
    bool keeps_layers_apart;
    const char *layer;
};

/* `graph` comes from the quantizer's. An applier may be the first member of a larger struct. */
Graph *apply_annotations(Applier *applier, const Graph *graph);
/* A weight like the layer's own, as its operand: a linear layer's is transposed and broadcast. */
Node *as_operand(const Node *layer, Node *weight, bool is_transposed);
/* A folded norm's gamma, beta, mean or variance, as a node of any graph. */
Node *norm_parameter(Graph *graph, const Node *norm, int operand);
/* A value for each output channel, shaped to multiply the layer's weight. */
Node *along_weight(const Node *layer, Node *vector, bool is_transposed);

/* The dtype and the range of codes. */
Quantization codes_of(const Grid *grid);

#endif
