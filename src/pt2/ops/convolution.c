/* Convolution. The vendors order their arguments differently, which binding by name hides. */
#include "pt2/importer.h"
#include "pt2/ops/families.h"

#include "base/integer.h"

enum { TRANSPOSED = 1, THEN_RELU = 2, BIAS_FOLLOWS = 4 };

static void read_padding(Call *call, const Node *weight, Window *window) {
    int rank = rank_of(weight) - 2;
    if (arg(call, "padding")->kind != VALUE_STRING) {
        arg_ints(call, "padding", rank, 0, window->before);
        arg_ints(call, "padding", rank, 0, window->after);
    } else if (string_equal(arg_string(call, "padding", ""), "same")) {
        for (int i = 0; i < rank; i++) {
            int64_t size = pin_size(call, extent_of(weight, 2 + i));
            int64_t total = checked_mul(window->dilation[i], size - 1);
            window->before[i] = total / 2;
            window->after[i] = total - total / 2;
        }
    }
}

static Node *convolution(Call *call) {
    Node *x = arg_self(call), *weight = arg_tensor(call, "weight");
    int rank = rank_of(weight) - 2;
    if (rank < 1 || rank > MAX_SPATIAL)
        reject("its weight has %d dimensions", rank_of(weight));
    arg_ignore(call, "benchmark|deterministic|cudnn_enabled|allow_tf32");
    Attributes at = {.conv = {.groups = arg_int(call, "groups", 1)}};
    Window *window = &at.conv.window;
    arg_ints(call, "stride", rank, 1, window->stride);
    arg_ints(call, "dilation", rank, 1, window->dilation);
    read_padding(call, weight, window);
    bool transposed = arg_bool(call, "transposed", call->variant & TRANSPOSED);
    int64_t extra[MAX_SPATIAL];
    arg_ints(call, "output_padding", rank, 0, extra);
    for (int i = 0; transposed && i < rank; i++)
        window->after[i] = checked_add(window->after[i], checked_mul(extra[i], -1));

    bool is_batched = rank_of(x) != rank + 1;
    Node *y =
        op_make(transposed ? OP_conv_transpose : OP_conv, at, is_batched ? x : op_unsqueeze(x, 0),
                weight, arg_optional_tensor(call, "bias"));
    if (call->variant & BIAS_FOLLOWS)
        call->importer->awaits_bias = y;
    if (arg_is_given(call, "z"))
        y = op_add(y, op_mul(arg_tensor(call, "z"), arg_as_or(call, "alpha", dtype_of(y), 1)));
    if (call->variant & THEN_RELU)
        y = op_unary(OP_relu, y);
    return is_batched ? y : op_squeeze(y, 0);
}

Node *convolution_with_bias(Call *call) {
    Node *y = arg_at(call, 0)->node, *bias = arg_at(call, 1)->node;
    if (!y || y != call->importer->awaits_bias || !bias || arg_is_given(call, "alpha") ||
        dtype_of(bias) != dtype_of(y) || rank_of(bias) != rank_of(y))
        return NULL;
    for (int i = 0; i < rank_of(y); i++)
        if (!expr_same(extent_of(bias, i), i == 1 ? extent_of(y, 1) : fixed(1)))
            return NULL;
    return op_make(y->op, (Attributes){.conv = y->at->conv}, y->inputs[0], y->inputs[1],
                   op_reshape(bias, SHAPE(extent_of(y, 1))));
}

const Operator convolution_operators[] = {
    {"conv1d conv2d conv3d convolution _convolution _convolution_mode convolution_overrideable "
     "miopen_convolution miopen_depthwise_convolution mkldnn_convolution",
     convolution, 0, AUTOCASTS},
    {"conv_transpose1d conv_transpose2d conv_transpose3d miopen_convolution_transpose", convolution,
     TRANSPOSED, AUTOCASTS},
    {"cudnn_convolution", convolution, BIAS_FOLLOWS, AUTOCASTS},
    {"cudnn_convolution_transpose", convolution, TRANSPOSED | BIAS_FOLLOWS, AUTOCASTS},
    {"cudnn_convolution_relu miopen_convolution_relu cudnn_convolution_add_relu "
     "miopen_convolution_add_relu",
     convolution, THEN_RELU, AUTOCASTS},
    {0},
};
