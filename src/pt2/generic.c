#include "pt2/generic.h"

#include "base/text.h"
#include "graph/ops.h"

#include <string.h>

Json *call_in_place_of(Arena *arena, Json *node, const char *target, int results) {
    Json *call = record_node(arena, target, json_find(node, "metadata"));
    for (int i = 0; i < results; i++)
        json_append(json_field(call, "outputs"), json_item(json_field(node, "outputs"), i));
    return call;
}

static Records alone(Arena *arena, Json *call) {
    Records calls = {0};
    PUSH(arena, calls, call);
    return calls;
}

/* Passes on the node's arguments of these names, which spaces separate. */
static void pass_on(Arena *arena, Json *call, Json *node, const char *names) {
    for (const char *at = names; *at; at += strspn(at, " ")) {
        const char *name = string_format(arena, "%.*s", (int)strcspn(at, " "), at);
        record_pass(arena, call, name, record_argument(node, name));
        at += strlen(name);
    }
}

static Json *argument_or(Json *node, const char *names, Json *otherwise) {
    Json *given = record_argument(node, names);
    return given ? given : otherwise;
}

static Json *meta_of(Json *graph, Json *argument) {
    return json_field(json_field(graph, "tensor_values"),
                      json_text_at(json_field(argument, "as_tensor"), "name"));
}

/* The decomposed form keeps to core operators. Without running statistics, a batch norm uses its
 * batch's in eval mode too. */
Records generic_batch_norm(Arena *arena, Json *graph, Json *node) {
    bool is_core = record_calls(node, "_native_batch_norm_legit_functional");
    const char *target =
        is_core ? "aten._native_batch_norm_legit_no_training.default" : "aten.batch_norm.default";
    Json *call = call_in_place_of(arena, node, target, is_core ? 3 : 1);
    pass_on(arena, call, node, "input weight bias running_mean running_var");
    if (!is_core)
        record_pass(arena, call, "training",
                    record_bool(arena, !record_argument(node, "running_mean")));
    record_pass(arena, call, "momentum",
                record_argument(node, "momentum exponential_average_factor"));
    record_pass(arena, call, "eps", record_argument(node, "eps epsilon"));
    if (!is_core)
        record_pass(arena, call, "cudnn_enabled", record_bool(arena, true));
    for (int i = 1; is_core && i < 3; i++) /* there are no batch statistics to save */
        json_set_item(
            json_field(meta_of(graph, json_item(json_field(call, "outputs"), i)), "sizes"), 0,
            record_int(arena, 0));
    return alone(arena, call);
}

/* Gives the last call a new result, and adds a call that makes the node's own from that. */
static Json *follow_with(Arena *arena, Json *graph, Records *calls, const char *target) {
    Json *last = calls->items[calls->count - 1], *metas = json_field(graph, "tensor_values");
    Json *call = call_in_place_of(arena, last, target, 1);
    const char *name = record_result_name(last, 0);
    Json *meta = json_field(metas, name);
    while (json_find(metas, name))
        name = string_format(arena, "%s_part", name);
    json_set(metas, name, json_copy(arena, meta));
    json_set_item(json_field(last, "outputs"), 0, record_tensor(arena, name));
    record_pass(arena, call, "self", record_tensor(arena, name));
    PUSH(arena, *calls, call);
    return call;
}

Records generic_convolution(Arena *arena, Json *graph, Json *node) {
    Json *call = call_in_place_of(arena, node, "aten.convolution.default", 1);
    record_pass(arena, call, "input", record_argument(node, "self input"));
    pass_on(arena, call, node, "weight bias stride padding dilation");
    bool transposed =
        record_calls(node, "cudnn_convolution_transpose miopen_convolution_transpose");
    record_pass(arena, call, "transposed",
                argument_or(node, "transposed", record_bool(arena, transposed)));
    int rank = meta_geometry(meta_of(graph, record_argument(node, "weight"))).rank - 2;
    record_pass(
        arena, call, "output_padding",
        argument_or(node, "output_padding", record_ints(arena, rank, (int64_t[MAX_RANK]){0})));
    pass_on(arena, call, node, "groups");

    Records calls = alone(arena, call);
    if (record_argument(node, "z")) {
        Json *sum = follow_with(arena, graph, &calls, "aten.add.Tensor");
        record_pass(arena, sum, "other", record_argument(node, "z"));
        record_pass_keyword(arena, sum, "alpha", argument_or(node, "alpha", record_int(arena, 1)));
    }
    if (strstr(json_text_at(node, "target"), "_relu."))
        follow_with(arena, graph, &calls, "aten.relu.default");
    return calls;
}

static int64_t heads_of(Json *graph, Json *argument) {
    Geometry geometry = meta_geometry(meta_of(graph, argument));
    return geometry.rank < 3 ? 1 : geometry.sizes[geometry.rank - 3];
}

Records generic_attention(Arena *arena, Json *graph, Json *node) {
    Json *call = call_in_place_of(arena, node, "aten.scaled_dot_product_attention.default", 1);
    pass_on(arena, call, node, "query key value");
    record_pass(arena, call, "attn_mask", record_argument(node, "attn_bias"));
    record_pass(arena, call, "dropout_p", record_real(arena, 0));
    record_pass(arena, call, "is_causal",
                argument_or(node, "is_causal", record_bool(arena, false)));
    record_pass_keyword(arena, call, "scale", record_argument(node, "scale"));
    if (heads_of(graph, record_argument(node, "query")) >
        heads_of(graph, record_argument(node, "key")))
        record_pass_keyword(arena, call, "enable_gqa", record_bool(arena, true));
    return alone(arena, call);
}

Records generic_rnn(Arena *arena, Json *graph, Json *node) {
    (void)graph;
    static const char *const targets[] = {[CELL_RELU] = "aten.rnn_relu.input",
                                          [CELL_TANH] = "aten.rnn_tanh.input",
                                          [CELL_LSTM] = "aten.lstm.input",
                                          [CELL_GRU] = "aten.gru.input"};
    int64_t cell = json_integer(record_value(record_argument(node, "mode")));
    ensure(cell >= 0 && cell < COUNT_OF(targets));
    Json *call = call_in_place_of(arena, node, targets[cell], cell == CELL_LSTM ? 3 : 2);
    Json *state = record_argument(node, "hx");
    if (cell == CELL_LSTM) {
        Json *both = json_empty_array(arena);
        json_append(both, record_value(state));
        json_append(both, record_value(record_argument(node, "cx")));
        state = json_pair(arena, "as_tensors", both);
    }
    int64_t weights_each = json_integer(record_value(record_argument(node, "weight_stride0")));
    pass_on(arena, call, node, "input");
    record_pass(arena, call, "hx", state);
    record_pass(arena, call, "params", record_argument(node, "weight"));
    record_pass(arena, call, "has_biases", record_bool(arena, weights_each >= 4));
    pass_on(arena, call, node, "num_layers dropout");
    record_pass(arena, call, "train", record_bool(arena, false));
    pass_on(arena, call, node, "bidirectional batch_first");
    return alone(arena, call);
}
