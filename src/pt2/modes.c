#include "pt2/modes.h"

#include "pt2/records.h"

#include <string.h>

static const char MODE_KEY[] = "taper_training", RATE_KEY[] = "taper_dropout_p";
static const char GRADIENT_KEY[] = "taper_lost_gradient";

/* The metadata's values are strings, and this one holds JSON. NULL unless that is an object. */
static Json *custom_of(Arena *arena, Json *node) {
    Json *text = json_find(json_find(node, "metadata"), "custom");
    Json *custom = text ? json_try_parse(arena, json_text(text), strlen(json_text(text))) : NULL;
    return custom && json_is_object(custom) ? custom : NULL;
}

/* What the call's operator or arguments say, or 0 if it has no mode. */
static SourceMode mode_of(Json *node) {
    Json *flag = json_find(record_argument(node, "train training use_input_stats"), "as_bool");
    if (flag)
        return json_truth(flag) ? SOURCE_TRAINING : SOURCE_EVAL;
    if (record_calls(node, "_native_batch_norm_legit_functional _batch_norm_with_update "
                           "_batch_norm_with_update_functional"))
        return SOURCE_TRAINING;
    return record_calls(node, "_native_batch_norm_legit_no_training _batch_norm_no_update")
               ? SOURCE_EVAL
               : 0;
}

static bool any_call(Arena *arena, Json *graph, bool (*test)(Json *node)) {
    Json *nodes = json_field(graph, "nodes");
    for (int i = 0; i < json_count(nodes); i++) {
        Json *node = json_item(nodes, i);
        if (test(node))
            return true;
        Records inner = record_subgraphs(arena, node);
        FOR_EACH (subgraph, inner)
            if (any_call(arena, *subgraph, test))
                return true;
    }
    return false;
}

/* F.dropout is on by default, so only a layer's call tells of its module's mode. */
static bool is_training_layer(Json *node) {
    const char *class = strrchr(record_metadata(node, "nn_module_stack"), ',');
    return class &&
           (string_starts_with(class, ",torch.nn.modules.dropout.") ||
            string_starts_with(class, ",torch.nn.modules.rnn.")) &&
           mode_of(node) == SOURCE_TRAINING;
}

bool modes_show_training(Arena *arena, Json *graph) {
    return any_call(arena, graph, is_training_layer);
}

/* In eval mode, stochastic depth leaves only its residual sum, and attention's dropout only the
 * attention. Decomposition, which makes the last three, may leave nothing of any dropout. */
static bool may_matter(Json *node) {
    const char *target = json_text_at(node, "target");
    return mode_of(node) || strstr(target, "attention") || strstr(target, "transformer") ||
           record_calls(node, "add add_ addcmul bmm baddbmm matmul einsum addmm mm convolution");
}

bool modes_may_matter(Arena *arena, Json *graph) {
    return any_call(arena, graph, may_matter);
}

void modes_record(Arena *arena, Json *node, CallModes modes) {
    Json *custom = json_empty_object(arena);
    if (modes.mode)
        json_set(custom, MODE_KEY, json_of_bool(arena, modes.mode == SOURCE_TRAINING));
    else if (modes.dropout_rate > 0)
        json_set(custom, RATE_KEY, json_of_real(arena, modes.dropout_rate));
    else if (modes.lost_gradient)
        json_set(custom, GRADIENT_KEY, json_of_text(arena, modes.lost_gradient));
    else
        return;
    json_set(json_field(node, "metadata"), "custom", json_of_text(arena, json_print(custom).data));
}

CallModes modes_read(Arena *arena, Json *node, bool shows_training) {
    Json *custom = custom_of(arena, node);
    Json *flag = json_find(custom, MODE_KEY), *rate = json_find(custom, RATE_KEY);
    Json *cause = json_find(custom, GRADIENT_KEY);
    CallModes modes = {.dropout_rate = rate ? json_real(rate) : 0,
                       .lost_gradient = cause ? json_text(cause) : NULL};
    if (!(modes.dropout_rate >= 0 && modes.dropout_rate <= 1))
        damaged("a call records a dropout rate that is not from 0 to 1");
    if (flag)
        modes.mode = json_truth(flag) ? SOURCE_TRAINING : SOURCE_EVAL;
    else if (shows_training && mode_of(node) == SOURCE_EVAL)
        modes.mode = SOURCE_EVAL;
    return modes;
}
