/* What a quantizer decided for each node. It decides once, on the model's graph; tracked nodes then
 * find the same nodes in any copy, whatever its batch size or weights. */
#ifndef TAPER_QUANT_ANNOTATION_H
#define TAPER_QUANT_ANNOTATION_H

#include "graph/ranges.h"
#include "graph/rewrite.h"
#include "quant/histogram.h"
#include "quant/plan.h"

/* The weight of one batch in a moving average. */
#define AVERAGING_RATE 0.01F

/* torchao's floor keeps XNNPACK's i32 biases in range, and ruins small values. */
#define TORCHAO_LEAST_SCALE 0x1p-12
#define LEAST_SCALE 0x1p-20
#define LEAST_WEIGHT_SCALE 0x1p-30

enum { NO_NODE = -1, PER_TENSOR = -1, NO_AXIS = -1 };

/* As codes.h keeps them. */
typedef struct {
    Tensor bytes;
    Tensor like; /* their shape once they are unpacked */
    bool is_packed;
} StoredCodes;

/* A weight as round.c leaves it. */
typedef struct {
    StoredCodes codes;
    Tensor scales;
    Tensor shift; /* for the layer's bias; without data if it has none to correct */
    double low, high;
    Fidelity fidelity;
} RoundedWeight;

/* Quantization parameters: one observer, with the scale and zero point that follow from it. */
typedef struct QParams {
    const char *name;  /* unique */
    const char *layer; /* the first that reads it */
    int index;
    DType dtype;
    int64_t least, most;
    double least_scale;
    int axis; /* of a weight that has a scale for each channel, or PER_TENSOR */
    int64_t
        group; /* if not 0, the tensor is rounded as groups.h views it, whose rows are channels */
    Tensor ends[2];         /* the low and the high, for each channel; infinite until observed */
    struct QParams *joined; /* those that stand in for these */
    Histogram *histogram;
    bool is_unbounded; /* it has met an infinity, and so has no range */

    /* An activation's codes are those of x / balance / (the token's greatest size), where it has
     * either: SmoothQuant's factors, and dynamic per-token quantization. Layers take the balance
     * into their weights, and other readers multiply by it. */
    Tensor balance; /* for each channel; or without data */
    int channel_axis;
    bool per_token;
    int tensor; /* the only node that it rounds, or NO_NODE */
    int writer; /* the layer whose scales and bias do that division, or NO_NODE */

    /* A weight's qparams have these nodes: the weight, and the first of the layers that read it. */
    int source, reader, reader_count;
    int product; /* the one layer that multiplies by it, if any others only look rows up; or NO_NODE
                  */
    bool only_looked_up;
    int bits, output_axis;
    int short_steps; /* for which its codes keep to short sums (sets.h); or 0 */
    const struct QParams *input, *output; /* whose balance that layer takes in, or NULL */
    const RoundedWeight *rounded;         /* or NULL for the nearest codes */

    /* What training has where it starts from calibration's result; else these have no data. */
    Tensor stretch;       /* the learned factor on the range, as in LSQ */
    Tensor offset, shift; /* added to the weight, and to the layer's result ahead of any norm */
    Tensor held;          /* the last step's codes, which a weight is slow to leave */
    const Weight *stretch_parameter;
} QParams;

/* A place where a tensor is quantized. */
typedef struct {
    QParams *qparams; /* or NULL */
    bool is_rounded;  /* with those already, so the values tell their observer nothing */
    int tensor;       /* the node that is rounded */
    int owner;        /* the layer that needs this rounding only while its input has 8 bits */
} Point;

typedef struct {
    Point *operands; /* one for each, or NULL if none is quantized */
    Point result;    /* which all its users read */
    /* Of a convolution or linear layer whose weight is constant. */
    int weight, norm;   /* nodes; the norm is the one to fold, or NO_NODE */
    bool is_transposed; /* a linear layer's weight has a row for each output */
    bool has_own_bias;  /* conversion makes its bias anew, and so can change it */
    int bias;           /* the addition that is then folded into a linear layer, or NO_NODE */
    bool is_folded;     /* a norm or bias that its layer has taken in, leaving operand `onward` */
    int onward;
    bool is_in_loop; /* where nothing can be observed, and so all stays in float */
    /* It lies in a branch that assumes something of counts, so nothing else may compute it. */
    bool is_conditional;
    LayerRecord *record;
    int last; /* of a layer with a record: the end of what is fused with it */
} Annotation;

struct Quantizer {
    Arena *arena;
    QuantOptions options;
    const Graph *graph;            /* the model's, in which node i of `own` is tracked.items[i] */
    const Graph *own;              /* a copy whose ids the annotations go by */
    const Choice *plan;            /* by those ids; or NULL, */
    const Quantizer *observer;     /* and then this is too, since it observes itself */
    struct Statistics *statistics; /* of an observer whose method is not plain */
    int64_t input_group;           /* for the linear layers whose depth it divides; or 0 */
    Annotation *annotations;
    LIST(QParams *) qparams;
    Map names;
    bool has_observed;
    bool is_settled; /* the ranges reflect the histograms */
    bool is_given;   /* its ranges, by a plan or a checkpoint, so that it observes nothing */
};

static inline bool is_for_weight(const QParams *qparams) {
    return qparams->source != NO_NODE;
}

/* The name by which it can be skipped: an operator in the model's own forward() goes by its kind.
 */
static inline const char *name_to_skip(const LayerRecord *record) {
    return record->name[0] ? record->name : record->kind;
}

static inline Choice choice_of(const Quantizer *quantizer, int id) {
    return quantizer->plan ? quantizer->plan[id] : (Choice){0};
}

static inline const Node *own_node(const Quantizer *quantizer, int id) {
    return quantizer->own->nodes.items[id];
}

/* A layer's first weight's, or NULL. */
QParams *weight_qparams_of(const Quantizer *quantizer, int id);
/* Calls visit() for each place where an activation is quantized: an operand of `reader`, or with
 * NULL a result. */
void visit_points(const Quantizer *quantizer,
                  void (*visit)(void *context, const Point *point, const Node *reader),
                  void *context);
/* Whether it multiplies by a weight that is quantized. */
bool is_product_layer(const Quantizer *quantizer, const Node *node);
/* The same model by the plain method, for a checkpoint to give it ranges. */
Quantizer *quantizer_made_plain(Arena *arena, const Quantizer *observer);
/* The same model under another plan, with empty ranges. It may have no qparams at all. */
Quantizer *quantizer_with_plan(Arena *arena, const Quantizer *observer, const Choice *plan);

/* ---- Deciding: annotate_layers.c and annotate_activations.c ---- */

typedef struct {
    Quantizer *quantizer;
    const Graph *graph;
    const int *uses;
    const bool *frozen, *varies; /* the same in every run; and dependent on an input or on state */
    const bool *selected;        /* dependent on a count */
    const Node **sole_user;
    bool *skip_matched; /* for each pattern */
} Annotator;

void annotate_layers(Annotator *annotator);
void annotate_activations(Annotator *annotator);

/* With its place among the layers. */
LayerRecord *add_record(Annotator *annotator, const Node *node, const char *kind);
/* The reason to leave it in float if a pattern matches the name, or else NULL. */
const char *skip_reason(Annotator *annotator, const char *name);
/* The same for any node that must stay in float for where it lies. */
const char *branch_reason(const Annotator *annotator, const Node *node);
Point *operand_point(Annotator *annotator, const Node *node, int operand);
/* For an activation. */
QParams *add_qparams(Quantizer *quantizer, const char *name, const char *layer);
/* `wanted`, with a number after it if that is taken. */
const char *unique_name(Arena *arena, Map *names, const char *wanted);

/* ---- Applying: apply.c ---- */

typedef struct Applier Applier;

/* Each takes and gives nodes of the new graph, and may be NULL. */
typedef struct {
    /* What readers get for the activation x, once for each tensor and qparams. */
    Node *(*round)(Applier *applier, Point point, Node *x);
    /* What `layer`, an old node, gets for the weight, once for each qparams. */
    Node *(*weigh)(Applier *applier, const QParams *qparams, int id, const Node *layer,
                   Node *weight);
    /* As a Rule, after those two have changed the inputs. */
    Node *(*rebuild)(Applier *applier, int id, const Node *old, Node **inputs);
} Actions;

struct Applier {
    const Quantizer *quantizer;
    const Actions *actions;
    Rewrite *rewrite;
    int *ids; /* of the annotation, by old id */
    Map done;
    bool keeps_layers_apart; /* so that owners who share qparams each round for themselves */
};

/* `graph` comes from the quantizer's. An applier may be the first member of a larger struct. */
Graph *apply_annotations(Applier *applier, const Graph *graph);
/* A weight like the layer's own, as its operand: a linear layer's is transposed and broadcast. */
Node *as_operand(const Node *layer, Node *weight, bool is_transposed);
/* A folded norm's gamma, beta, mean or variance, as a node of any graph. */
Node *norm_parameter(Graph *graph, const Node *norm, int operand);
/* A value for each output channel, shaped to multiply the layer's weight. */
Node *along_weight(const Node *layer, Node *vector, bool is_transposed);

/* The same for each input channel. */
Node *along_inputs(const Node *layer, Node *vector, bool is_transposed);
/* The greatest size along the last axis, which is kept, and above zero. */
Node *token_peaks(Node *x);

/* The dtype and the range of codes. */
Quantization codes_of(const QParams *qparams);

#endif
