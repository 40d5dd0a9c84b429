#include "graph/fields.h"

#include "base/integer.h"

static const char *const flags[] = {"false", "true", NULL};
static const char *const combines[] = {
    [COMBINE_REPLACE] = "replace", [COMBINE_ADD] = "add", [COMBINE_MUL] = "mul",
    [COMBINE_MAX] = "max",         [COMBINE_MIN] = "min", NULL};
static const char *const cells[] = {
    [CELL_RELU] = "relu", [CELL_TANH] = "tanh", [CELL_LSTM] = "lstm", [CELL_GRU] = "gru", NULL};
static const char *const givings[] = {[GIVES_RESULT] = "result",
                                      [GIVES_DQ] = "dq",
                                      [GIVES_DK] = "dk",
                                      [GIVES_DV] = "dv",
                                      [GIVES_STATISTICS] = "statistics",
                                      NULL};
static const char *const distributions[] = {[DISTRIBUTION_UNIFORM] = "uniform",
                                            [DISTRIBUTION_NORMAL] = "normal",
                                            [DISTRIBUTION_INTEGERS] = "integers",
                                            NULL};
static const char *const source_modes[] = {
    [SOURCE_UNKNOWN] = "unknown", [SOURCE_TRAINING] = "training", [SOURCE_EVAL] = "eval", NULL};
const char *const weight_role_words[] = {[WEIGHT_PARAMETER] = "parameter",
                                         [WEIGHT_BUFFER] = "buffer",
                                         [WEIGHT_CONSTANT] = "constant",
                                         NULL};

#define ROW(kind, name, member, type, absent, repeat, words) \
    { \
        ATTRIBUTES_##kind, FIELD_##type, name, offsetof(Attributes, member), FIELD_##absent, \
            FIELD_##repeat, words \
    }
#define VALUE(kind, name, member, type, absent) ROW(kind, name, member, type, absent, SINGLE, NULL)
#define WORD(kind, name, member, absent, words) ROW(kind, name, member, WORD, absent, SINGLE, words)
#define FLAG(kind, name, member) WORD(kind, name, member, ZERO, flags)
#define SPATIAL(kind, name, member, absent) \
    ROW(kind, name, member, INTEGER, absent, EACH_SPATIAL_AXIS, NULL)

const Field attribute_fields[] = {
    VALUE(CONSTANT, "dtype", constant.dtype, DTYPE, REQUIRED),
    VALUE(CONSTANT, "value", constant.value, SCALAR, REQUIRED),
    VALUE(EXTENT, "extent", extent, EXPR, REQUIRED),
    VALUE(CAST, "dtype", cast, DTYPE, REQUIRED),
    VALUE(SHAPE, "shape", shape, SHAPE, REQUIRED),
    ROW(ORDER, "order", order, INTEGER, REQUIRED, EACH_AXIS, NULL),
    VALUE(SLICE, "axis", slice.axis, INTEGER, REQUIRED),
    VALUE(SLICE, "start", slice.start, EXPR, ZERO),
    VALUE(SLICE, "count", slice.count, EXPR, REQUIRED),
    VALUE(SLICE, "step", slice.step, INTEGER, ONE),
    VALUE(UNFOLD, "axis", unfold.axis, INTEGER, REQUIRED),
    VALUE(UNFOLD, "size", unfold.size, EXPR, REQUIRED),
    VALUE(UNFOLD, "stride", unfold.stride, INTEGER, ONE),
    VALUE(UNFOLD, "dilation", unfold.dilation, INTEGER, ONE),
    ROW(PAD, "before", pad.before, EXPR, ZERO, EACH_AXIS, NULL),
    ROW(PAD, "after", pad.after, EXPR, ZERO, EACH_AXIS, NULL),
    VALUE(PAD, "value", pad.value, SCALAR, ZERO),
    VALUE(AXIS, "axis", axis, INTEGER, REQUIRED),
    VALUE(AXES, "axes", axes, AXES, REQUIRED),
    FLAG(AXES, "to_first", to_first),
    FLAG(INDEXING, "wraps", indexing.wraps),
    WORD(INDEXING, "combine", indexing.combine, ZERO, combines),
    VALUE(SCAN, "axis", scan.axis, INTEGER, REQUIRED),
    WORD(SCAN, "combine", scan.combine, REQUIRED, combines),
    VALUE(SORT, "axis", sort.axis, INTEGER, REQUIRED),
    FLAG(SORT, "descending", sort.descending),
    VALUE(THRESHOLD, "threshold", threshold, REAL, REQUIRED),
    VALUE(CODES, "dtype", codes.dtype, DTYPE, REQUIRED),
    VALUE(CODES, "least", codes.least, INTEGER, REQUIRED),
    VALUE(CODES, "most", codes.most, INTEGER, REQUIRED),
    VALUE(CODES, "axis", codes.axis, INTEGER, ZERO),
    SPATIAL(CONV, "stride", conv.window.stride, ONE),
    SPATIAL(CONV, "dilation", conv.window.dilation, ONE),
    SPATIAL(CONV, "before", conv.window.before, ZERO),
    SPATIAL(CONV, "after", conv.window.after, ZERO),
    VALUE(CONV, "groups", conv.groups, INTEGER, ONE),
    FLAG(CONV, "on_codes", conv.on_codes),
    SPATIAL(POOL, "size", pool.size, REQUIRED),
    SPATIAL(POOL, "stride", pool.window.stride, ONE),
    SPATIAL(POOL, "dilation", pool.window.dilation, ONE),
    SPATIAL(POOL, "before", pool.window.before, ZERO),
    SPATIAL(POOL, "after", pool.window.after, ZERO),
    FLAG(POOL, "ceil_mode", pool.ceil_mode),
    FLAG(POOL, "counts_padding", pool.counts_padding),
    VALUE(POOL, "divisor", pool.divisor, INTEGER, ZERO),
    FLAG(BATCH_NORM, "training", batch_norm.training),
    VALUE(BATCH_NORM, "momentum", batch_norm.momentum, REAL, ZERO),
    VALUE(BATCH_NORM, "epsilon", batch_norm.epsilon, REAL, ZERO),
    VALUE(BATCH_NORM, "share", batch_norm.share, REAL, ZERO),
    WORD(BATCH_NORM, "source_mode", batch_norm.source_mode, ZERO, source_modes),
    FLAG(BATCH_NORM, "per_sample", batch_norm.per_sample),
    VALUE(NORMALIZE, "axes", normalize.axes, AXES, REQUIRED),
    FLAG(NORMALIZE, "centered", normalize.centered),
    VALUE(NORMALIZE, "epsilon", normalize.epsilon, REAL, ZERO),
    FLAG(DROPOUT, "training", dropout.training),
    VALUE(DROPOUT, "rate", dropout.rate, REAL, ZERO),
    VALUE(DROPOUT, "shared", dropout.shared, AXES, ZERO),
    WORD(DROPOUT, "source_mode", dropout.source_mode, ZERO, source_modes),
    VALUE(ATTENTION, "scale", attention.scale, REAL, REQUIRED),
    VALUE(ATTENTION, "dropout_rate", attention.dropout_rate, REAL, ZERO),
    FLAG(ATTENTION, "causal", attention.causal),
    FLAG(ATTENTION, "zero_empty", attention.zero_empty),
    VALUE(ATTENTION, "source_rate", attention.source_rate, REAL, ZERO),
    VALUE(ATTENTION, "operands", attention.operands, DTYPE, ZERO),
    WORD(ATTENTION, "gives", attention.gives, ZERO, givings),
    WORD(RNN, "cell", rnn.cell, REQUIRED, cells),
    FLAG(RNN, "reverse", rnn.reverse),
    VALUE(RNN, "operands", rnn.operands, DTYPE, ZERO),
    VALUE(CTC, "blank", ctc.blank, INTEGER, ZERO),
    FLAG(CTC, "zero_infinity", ctc.zero_infinity),
    WORD(RANDOM, "distribution", random.distribution, REQUIRED, distributions),
    VALUE(RANDOM, "dtype", random.dtype, DTYPE, REQUIRED),
    VALUE(RANDOM, "site", random.site, INTEGER, ZERO),
    VALUE(RANDOM, "low", random.low, EXPR, ZERO),
    VALUE(RANDOM, "high", random.high, EXPR, ZERO),
    WORD(EXCHANGE, "combine", exchange, REQUIRED, combines),
    VALUE(CONTRACT, "batch_axes", contract.batch_axes, INTEGER, ZERO),
    VALUE(CONTRACT, "depth_axes", contract.depth_axes, INTEGER, REQUIRED),
    VALUE(CONTRACT, "width", contract.width, INTEGER, ZERO),
    FLAG(CONTRACT, "batch_inside", contract.batch_inside),
    VALUE(CONTRACT, "columns", contract.columns, EXPR, ZERO),
    VALUE(CONTRACT, "siblings", contract.siblings, INTEGER, ZERO),
    VALUE(CONTRACT, "short_steps", contract.short_steps, INTEGER, ZERO),
    VALUE(REPEAT, "count", repeat.count, EXPR, REQUIRED),
    VALUE(REPEAT, "first", repeat.first, INTEGER, REQUIRED),
    FLAG(REPEAT, "parallel", repeat.parallel),
    {0},
};

int field_item_count(const Field *field, int rank) {
    switch (field->repeat) {
    case FIELD_SINGLE: return 1;
    case FIELD_EACH_AXIS: return rank;
    case FIELD_EACH_SPATIAL_AXIS: return (int)min_int(max_int(rank - 2, 0), MAX_SPATIAL);
    }
    unreachable();
}

size_t field_item_bytes(const Field *field) {
    return field->type == FIELD_SHAPE  ? sizeof(Shape)
           : field->type == FIELD_EXPR ? sizeof(Expr)
                                       : sizeof(int64_t);
}
