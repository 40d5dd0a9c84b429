#include "pt2/portable.h"

#include "base/map.h"
#include "base/text.h"
#include "pt2/generic.h"
#include "pt2/modes.h"
#include "pt2/power_iteration.h"

#include <math.h>

/* What has become of one of the old program's tensors. */
typedef struct {
    const char *stand_in; /* it is gone, and this tensor has its value */
    const char *lost_by;  /* it is gone for good, from this layer */
    bool is_unchanged;    /* it was a buffer's next value, and is now the present one */
    bool is_counter;      /* a batch norm's count of batches */
    double kept;          /* it was a random mask that kept this share, and is now all ones */
} Fate;

typedef struct {
    Arena *arena;
    const char *device; /* the GPU's type, or NULL */
    /* Whether a tensor may by now have other strides than it had in the trace. */
    bool strides_moved;
    bool records_modes;
} Rewriter;

/* The rewriting of one graph or subgraph. */
typedef struct {
    Rewriter *rewriter;
    Arena *arena;
    Json *graph, *nodes;
    Map fates;
} Pass;

static Fate fate_of(const Pass *pass, const char *name) {
    const Fate *fate = name ? map_get(&pass->fates, name) : NULL;
    return fate ? *fate : (Fate){0};
}

static void set_fate(Pass *pass, const char *name, Fate fate) {
    if (!name)
        return;
    map_put(&pass->fates, name, arena_copy(pass->arena, &fate, 1, sizeof fate));
    if (fate.stand_in)
        json_remove(json_field(pass->graph, "tensor_values"), name);
}

static const char *name_of_argument(const Pass *pass, Json *node, const char *names) {
    const char *name = record_tensor_name(record_argument(node, names));
    return name ? string_copy(pass->arena, name) : NULL;
}

/* Points the references in `json` at what is left, and returns their fates taken together. */
static Fate redirect(Pass *pass, Json *json) {
    Fate all = {0};
    Records tensors = record_tensors(pass->arena, json);
    FOR_EACH (tensor, tensors) {
        Fate fate = fate_of(pass, json_text_at(*tensor, "name"));
        if (fate.lost_by)
            unsupported("the model uses a result of layer '%.200s' that eval mode on a CPU does "
                        "not give",
                        fate.lost_by);
        if (fate.stand_in)
            json_set(*tensor, "name", json_of_text(pass->arena, fate.stand_in));
        all.is_unchanged |= fate.is_unchanged;
        all.kept = fmax(all.kept, fate.kept);
    }
    return all;
}

static bool is_on(Json *node, const char *flag) {
    Json *argument = record_argument(node, flag);
    return !argument || json_integer(record_value(argument));
}

/* Replaces a node, of whose results the replacement gives `kept`, or all that it lists if -1. */
static void replace(Pass *pass, Json *node, Records calls, int kept) {
    FOR_EACH (call, calls)
        json_append(pass->nodes, *call);
    int listed = json_count(json_field(calls.items[calls.count - 1], "outputs"));
    for (int i = kept < 0 ? listed : kept; i < json_count(json_field(node, "outputs")); i++) {
        const char *name = record_result_name(node, i);
        set_fate(pass, name, (Fate){.lost_by = record_layer(pass->arena, node)});
        if (name && i >= listed)
            json_remove(json_field(pass->graph, "tensor_values"), name);
    }
}

/* PyTorch's tracer says that BatchNorm1d keeps such an input's strides, and its kernel does not. */
static bool is_transposed_sequence(const Pass *pass, const char *name) {
    Geometry geometry = meta_geometry(json_field(json_field(pass->graph, "tensor_values"), name));
    return geometry.rank == 3 && geometry.strides[2] != 1;
}

static bool rewrite_batch_norm(Pass *pass, Json *node) {
    if (record_argument(node, "running_mean") && record_argument(node, "input"))
        pass->rewriter->strides_moved |=
            is_transposed_sequence(pass, name_of_argument(pass, node, "input"));
    bool is_native = record_calls(node, "batch_norm native_batch_norm _native_batch_norm_legit "
                                        "_batch_norm_with_update");
    bool is_functional = record_calls(node, "_native_batch_norm_legit_functional "
                                            "_batch_norm_with_update_functional");
    bool trains = is_native && record_argument(node, "running_mean") && is_on(node, "training");
    if (!trains && !is_functional &&
        !record_calls(node, "cudnn_batch_norm miopen_batch_norm _batch_norm_impl_index"))
        return false;
    replace(pass, node, generic_batch_norm(pass->arena, pass->graph, node), 1);
    int count = json_count(json_field(node, "outputs"));
    for (int i = 0; is_functional && i < 2 && count > 2; i++) {
        const char *buffer = name_of_argument(pass, node, i ? "running_var" : "running_mean");
        set_fate(pass, record_result_name(node, count - 2 + i),
                 (Fate){.stand_in = buffer, .is_unchanged = true});
    }
    return true;
}

static bool skip_count(Pass *pass, Json *node) {
    const char *counter =
        record_calls(node, "add add_") ? name_of_argument(pass, node, "self") : NULL;
    if (!fate_of(pass, counter).is_counter)
        return false;
    set_fate(pass, record_result_name(node, 0), (Fate){.stand_in = counter, .is_unchanged = true});
    return true;
}

static bool rewrite_vendor_call(Pass *pass, Json *node) {
    static const struct {
        const char *operators;
        Records (*respell)(Arena *, Json *, Json *);
    } families[] = {
        {"cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu "
         "cudnn_convolution_add_relu miopen_convolution miopen_convolution_transpose "
         "miopen_depthwise_convolution miopen_convolution_relu miopen_convolution_add_relu "
         "mkldnn_convolution convolution_overrideable",
         generic_convolution},
        {"_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
         "_scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable",
         generic_attention},
        {"_cudnn_rnn miopen_rnn", generic_rnn},
    };
    for (int i = 0; i < COUNT_OF(families); i++) {
        if (record_calls(node, families[i].operators)) {
            replace(pass, node, families[i].respell(pass->arena, pass->graph, node), -1);
            pass->rewriter->strides_moved = true;
            return true;
        }
    }
    return false;
}

/* Stochastic depth multiplies by bernoulli(p) / p. That becomes a dropout of ones, switched off,
 * which gives ones and still holds the rate. */
static bool rewrite_mask(Pass *pass, Json *node, double kept) {
    Arena *arena = pass->arena;
    Json *call;
    if (record_calls(node, "bernoulli bernoulli_")) {
        bool in_place = record_calls(node, "bernoulli_");
        call = call_in_place_of(arena, node,
                                in_place ? "aten.fill_.Scalar" : "aten.full_like.default", 1);
        record_pass(arena, call, "self", record_argument(node, "self"));
        record_pass(arena, call, in_place ? "value" : "fill_value", record_int(arena, 1));
        Json *share = record_value(record_argument(node, "p"));
        set_fate(pass, record_result_name(node, 0), (Fate){.kept = share ? json_real(share) : 0.5});
    } else if (kept > 0 && record_calls(node, "div div_")) {
        call = call_in_place_of(arena, node, "aten.dropout.default", 1);
        record_pass(arena, call, "input", record_argument(node, "self"));
        record_pass(arena, call, "p", record_real(arena, 1 - kept));
        record_pass(arena, call, "train", record_bool(arena, true));
        modes_record(arena, call);
        record_replace(call, "train", record_bool(arena, false));
    } else {
        return false;
    }
    json_append(pass->nodes, call);
    return true;
}

/* The calls that keep their operator, and differ in eval mode by an argument. */
static void switch_off(Pass *pass, Json *node) {
    Arena *arena = pass->arena;
    bool stops_copying =
        record_calls(node, "dropout dropout_ feature_dropout feature_dropout_ alpha_dropout "
                           "alpha_dropout_ feature_alpha_dropout feature_alpha_dropout_");
    pass->rewriter->strides_moved |= stops_copying && is_on(node, "train");
    if (stops_copying ||
        record_calls(node, "native_dropout lstm gru rnn_tanh rnn_relu mkldnn_rnn_layer"))
        record_replace(node, "train", record_bool(arena, false));
    Json *rate = record_value(record_argument(node, "dropout_p"));
    if (rate && json_real(rate) > 0) { /* PyTorch now picks another kernel */
        record_replace(node, "dropout_p", record_real(arena, 0));
        pass->rewriter->strides_moved = true;
    }
    if (record_calls(node, "instance_norm") && record_argument(node, "running_mean"))
        record_replace(node, "use_input_stats", record_bool(arena, false));
}

/* An autocast region applies to the tensors of the device that it names. */
static void move_autocast(const Pass *pass, Json *node) {
    const char *gpu = pass->rewriter->device;
    if (!gpu || !string_ends_with(json_text_at(node, "target"), ".wrap_with_autocast"))
        return;
    Json *argument = json_field(json_item(json_field(node, "inputs"), 0), "arg");
    const char *named = json_text(record_value(argument));
    if (string_equal(named, gpu) || string_equal(named, "cpu"))
        json_set(argument, "as_string",
                 json_of_text(pass->arena, string_equal(named, gpu) ? "cpu" : gpu));
}

/* The trace has no contiguous() where that did nothing, so a view may now need to copy. */
static Json *loosen_view(const Pass *pass, Json *node) {
    if (!pass->rewriter->strides_moved || !record_calls(node, "view _unsafe_view") ||
        !record_argument(node, "size"))
        return node;
    Json *call = call_in_place_of(pass->arena, node, "aten.reshape.default", 1);
    record_pass(pass->arena, call, "self", record_argument(node, "self"));
    record_pass(pass->arena, call, "shape", record_argument(node, "size"));
    return call;
}

static Pass start_pass(Rewriter *rewriter, Json *graph) {
    Arena *arena = rewriter->arena;
    return (Pass){rewriter, arena, graph, json_empty_array(arena), map_start(arena)};
}

static void rewrite_nodes(Pass *pass);

static void rewrite_subgraphs(Pass *pass, Json *node) {
    Records operands, graphs = record_subgraphs(pass->arena, node, &operands);
    FOR_EACH (graph, graphs) {
        Pass inner = start_pass(pass->rewriter, *graph);
        Records inputs = record_tensors(pass->arena, json_field(*graph, "inputs"));
        for (int i = 0; i < inputs.count && i < operands.count; i++)
            set_fate(&inner, json_text_at(inputs.items[i], "name"),
                     fate_of(pass, json_text_at(operands.items[i], "name")));
        rewrite_nodes(&inner);
        redirect(&inner, json_field(*graph, "outputs"));
    }
}

static void rewrite_node(Pass *pass, Json *node) {
    Fate read = redirect(pass, json_field(node, "inputs"));
    if (pass->rewriter->records_modes)
        modes_record(pass->arena, node);
    if (rewrite_mask(pass, node, read.kept) || skip_count(pass, node) ||
        rewrite_batch_norm(pass, node) || rewrite_vendor_call(pass, node))
        return;
    bool only_moves = record_calls(node, "alias clone contiguous copy copy_ detach detach_ reshape "
                                         "to _to_copy view _assert_tensor_metadata");
    if (read.kept > 0 && !only_moves)
        unsupported("its random mask cannot be switched off; call model.eval() before exporting");
    /* A decomposed instance norm averages its buffers' next values over the batch. */
    if (only_moves || record_calls(node, "mean"))
        set_fate(pass, record_result_name(node, 0), read);
    Json *idle = power_iteration_switched_off(pass->arena, node);
    node = idle ? idle : node;
    switch_off(pass, node);
    move_autocast(pass, node);
    rewrite_subgraphs(pass, node);
    json_append(pass->nodes, loosen_view(pass, node));
}

static void rewrite_nodes(Pass *pass) {
    Json *nodes = json_field(pass->graph, "nodes");
    for (int i = 0; i < json_count(nodes); i++) {
        Blame blame;
        blame_push(&blame, "layer", record_layer(pass->arena, json_item(nodes, i)));
        rewrite_node(pass, json_item(nodes, i));
        blame_pop(&blame);
    }
    json_set(pass->graph, "nodes", pass->nodes);
}

static void mark_counters(Pass *pass, Json *specs) {
    for (int i = 0; i < json_count(specs); i++) {
        Json *buffer = json_find(json_item(specs, i), "buffer");
        if (buffer && string_ends_with(json_text_at(buffer, "buffer_name"), "num_batches_tracked"))
            set_fate(pass, json_text_at(json_field(buffer, "arg"), "name"),
                     (Fate){.is_counter = true});
    }
}

/* The decomposed form lists its writes among its outputs. */
static void drop_idle_writes(Pass *pass, Json *signature) {
    Json *outputs = json_field(pass->graph, "outputs");
    Json *specs = json_field(signature, "output_specs");
    Json *kept_outputs = json_empty_array(pass->arena), *kept_specs = json_empty_array(pass->arena);
    for (int i = 0; i < json_count(outputs); i++) {
        Json *output = json_item(outputs, i), *spec = json_item(specs, i);
        if (redirect(pass, output).is_unchanged && json_find(spec, "buffer_mutation"))
            continue;
        redirect(pass, spec);
        json_append(kept_outputs, output);
        json_append(kept_specs, spec);
    }
    json_set(pass->graph, "outputs", kept_outputs);
    json_set(signature, "output_specs", kept_specs);
}

/* Moves tensors to the CPU, and quotes the bare Infinity and NaN of torch 2.6. */
static bool relabel(void *context, Json *object) {
    Rewriter *rewriter = context;
    Arena *arena = rewriter->arena;
    const char *key = json_find(object, "strides") ? "device" : "as_device";
    Json *type = json_find(json_find(object, key), "type");
    if (type && !string_equal(json_text(type), "cpu") && !string_equal(json_text(type), "meta")) {
        rewriter->device = string_copy(arena, json_text(type));
        json_set(object, key, record_cpu(arena));
    }
    Json *real = json_find(object, "as_float"), *reals = json_find(object, "as_floats");
    if (real)
        json_set(object, "as_float", json_of_real(arena, json_real(real)));
    for (int i = 0; reals && i < json_count(reals); i++)
        json_set_item(reals, i, json_of_real(arena, json_real(json_item(reals, i))));
    return true;
}

bool program_make_portable(Arena *arena, Json *program, bool is_training) {
    Json *module = json_field(program, "graph_module"),
         *signature = json_field(module, "signature");
    is_training = is_training || modes_show_training(arena, json_field(module, "graph"));
    Rewriter rewriter = {.arena = arena, .records_modes = is_training};
    json_walk(module, relabel, &rewriter);
    rewriter.strides_moved = rewriter.device;
    Pass pass = start_pass(&rewriter, json_field(module, "graph"));
    mark_counters(&pass, json_field(signature, "input_specs"));
    rewrite_nodes(&pass);
    drop_idle_writes(&pass, signature);
    return !rewriter.device;
}
