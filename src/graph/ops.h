/* The operator table, and the attributes that operators carry. */
#ifndef TAPER_GRAPH_OPS_H
#define TAPER_GRAPH_OPS_H

#include "graph/type.h"
#include "graph/weight.h"

typedef enum {
#define OP(name, least, most, attributes, class, policy) OP_##name,
#include "graph/ops.def"
#undef OP
} Op;

enum {
#define OP(name, least, most, attributes, class, policy) OP_ORDINAL_##name,
#include "graph/ops.def"
#undef OP
    OP_COUNT
};

typedef enum {
    CLASS_LEAF,
    CLASS_ELEMENTWISE,
    CLASS_COMPARISON,
    CLASS_ARITHMETIC,
    CLASS_BITWISE,
    CLASS_FUNCTION,
    CLASS_ACTIVATION,
    CLASS_VIEW,
    CLASS_REDUCTION,
    CLASS_OTHER,
    CLASS_LOWERED,
} OpClass;

/* What autocast makes of an operator on float32. */
typedef enum {
    POLICY_NARROW,  /* it multiplies 16-bit operands, and adds in float32 */
    POLICY_WIDE,    /* its result is float32 */
    POLICY_PROMOTE, /* its result is as wide as its widest operand that is no weight */
    POLICY_FOLLOW,  /* its result is as wide as its first operand */
} Policy;

/* A set of axes: bit i stands for axis i. */
typedef int64_t Axes;
#define AXIS(i) ((Axes)1 << (i))

enum { MAX_SPATIAL = 3 };

/* Entries beyond the spatial rank are zero. */
typedef struct {
    int64_t stride[MAX_SPATIAL], dilation[MAX_SPATIAL];
    /* Padding. A transposed convolution crops by it, and there `after` may be negative. */
    int64_t before[MAX_SPATIAL], after[MAX_SPATIAL];
} Window;

typedef enum { COMBINE_REPLACE, COMBINE_ADD, COMBINE_MUL, COMBINE_MAX, COMBINE_MIN } Combine;
typedef enum { CELL_RELU, CELL_TANH, CELL_LSTM, CELL_GRU } Cell; /* gates i f g o; r z n */
typedef enum { GIVES_RESULT, GIVES_DQ, GIVES_DK, GIVES_DV, GIVES_STATISTICS } Gives;
/* From 0 up to 1; the standard normal; and whole numbers from `low` up to `high`. */
typedef enum { DISTRIBUTION_UNIFORM, DISTRIBUTION_NORMAL, DISTRIBUTION_INTEGERS } Distribution;

/* The mode that a layer of a written file had in the training export that the file comes from. */
typedef enum { SOURCE_UNKNOWN, SOURCE_TRAINING, SOURCE_EVAL } SourceMode;

/* Every field is a multiple of eight bytes wide, so that nodes can be compared as bytes. */
typedef union {
    struct {
        int64_t index; /* in graph->inputs */
        Type type;
    } input;
    const Weight *weight;
    struct {
        int64_t dtype;
        Scalar value;
    } constant;
    Expr extent;
    int64_t cast; /* a DType */
    Shape shape;
    int64_t order[MAX_RANK];
    struct {
        int64_t axis, step;
        Expr start, count;
    } slice;
    struct {
        int64_t axis, stride, dilation;
        Expr size;
    } unfold;
    struct {
        Scalar value;
        Expr before[MAX_RANK], after[MAX_RANK];
    } pad;
    int64_t axis;
    struct {
        Axes axes;
        int64_t to_first; /* max and min: equal elements do not share the gradient */
    };
    struct {
        int64_t wraps;   /* whether a negative index counts from the end */
        int64_t combine; /* scatter only */
    } indexing;
    struct {
        int64_t axis, combine;
    } scan;
    struct {
        int64_t axis, descending;
    } sort;
    double threshold;
    struct {
        int64_t dtype; /* of the codes; for dequantize, of the result */
        int64_t least, most, axis;
    } codes;
    struct {
        Window window;
        int64_t groups;
        int64_t on_codes; /* the input is whole numbers within 255 of zero, and the weight is i8 */
    } conv;
    struct {
        Window window;
        int64_t size[MAX_SPATIAL];
        int64_t ceil_mode;
        int64_t counts_padding, divisor; /* averages only; a divisor of 0 means the count */
    } pool;
    struct {
        int64_t training;
        double momentum, epsilon;
        double share; /* if not 0, statistics span all ranks, and this one has that part of them */
        int64_t source_mode;
        int64_t per_sample; /* an instance norm: in training, each sample has its own statistics */
    } batch_norm;
    struct {
        Axes axes;
        int64_t centered; /* 0 for RMS norm */
        double epsilon;
    } normalize;
    struct {
        int64_t training;
        double rate;
        Axes shared; /* axes along which one draw is shared: channel dropout, stochastic depth */
        int64_t source_mode;
    } dropout;
    struct {
        double scale, dropout_rate;
        int64_t causal;     /* query i sees keys 0 to i */
        int64_t zero_empty; /* a row whose scores are all -inf gives zeros; otherwise NaN */
        double source_rate; /* of its dropout, as source_mode is */
        int64_t operands;   /* a 16-bit DType to which weights and slopes may be rounded, or 0 */
        int64_t gives;      /* a Gives */
    } attention;
    struct {
        int64_t cell, reverse;
        int64_t operands; /* a 16-bit DType to which each product's operands are rounded, or 0 */
    } rnn;
    struct {
        int64_t blank;
        int64_t zero_infinity; /* an infinite loss becomes 0, and so does its gradient */
    } ctc;
    struct {
        int64_t distribution, dtype; /* i64 for integers, and otherwise a float */
        int64_t site; /* tells one call from another, and keeps their order through any pass */
        Expr low, high;
    } random;
    int64_t exchange; /* a Combine: add or max */
    struct {
        int64_t batch_axes, depth_axes; /* how many G and K axes there are */
        int64_t width;                  /* of a panel; 0 if b is not packed */
        int64_t batch_inside;           /* store the result as [M..., G..., n] */
        Expr columns;                   /* n */
        int64_t siblings;               /* how many more of the same `a` to compute in one pass */
        int64_t short_steps;            /* along the depth, whose sums are sure to fit 16 bits */
    } contract;
    struct {
        Expr count;
        int64_t first;
        int64_t parallel; /* whether the iterations are independent */
    } repeat;
} Attributes;

/* X(kind, its last member of Attributes) */
#define ATTRIBUTE_KINDS(X) \
    X(INPUT, input) \
    X(WEIGHT, weight) \
    X(CONSTANT, constant) \
    X(EXTENT, extent) \
    X(CAST, cast) \
    X(SHAPE, shape) \
    X(ORDER, order) \
    X(SLICE, slice) \
    X(UNFOLD, unfold) \
    X(PAD, pad) \
    X(AXIS, axis) \
    X(AXES, to_first) \
    X(INDEXING, indexing) \
    X(SCAN, scan) \
    X(SORT, sort) \
    X(THRESHOLD, threshold) \
    X(CODES, codes) \
    X(CONV, conv) \
    X(POOL, pool) \
    X(BATCH_NORM, batch_norm) \
    X(NORMALIZE, normalize) \
    X(DROPOUT, dropout) \
    X(ATTENTION, attention) \
    X(RNN, rnn) \
    X(CTC, ctc) \
    X(RANDOM, random) \
    X(EXCHANGE, exchange) \
    X(CONTRACT, contract) \
    X(REPEAT, repeat)

typedef enum {
    ATTRIBUTES_NONE,
#define X(kind, member) ATTRIBUTES_##kind,
    ATTRIBUTE_KINDS(X)
#undef X
} AttributeKind;

typedef struct {
    const char *name;
    int least_inputs, most_inputs;
    AttributeKind attributes;
    OpClass class;
    Policy policy;
} OpInfo;

extern const OpInfo op_info[OP_COUNT];

size_t attribute_bytes(AttributeKind kind);
/* Replaces each expression in the attributes by map(context, expression). */
void attributes_map(AttributeKind kind, Attributes *attributes, Expr (*map)(void *, Expr),
                    void *context);

static inline bool is_elementwise(Op op) {
    return (op_info[op].class >= CLASS_ELEMENTWISE && op_info[op].class <= CLASS_ACTIVATION) ||
           op == OP_fma || op == OP_round_within;
}

/* The inputs of contract_groups. */
enum { GROUPED_INPUT, GROUPED_PANELS, GROUPED_SCALES, GROUPED_INPUT_SCALES, GROUPED_OFFSETS };

static inline bool is_contraction(Op op) {
    return op == OP_contract || op == OP_contract_groups;
}

static inline bool is_view(Op op) {
    return op_info[op].class == CLASS_VIEW;
}

static inline int cell_gates(int64_t cell) {
    return cell == CELL_LSTM ? 4 : cell == CELL_GRU ? 3 : 1;
}

#endif
