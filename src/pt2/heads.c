#include "pt2/heads.h"

#include "base/text.h"

#include <string.h>

typedef struct {
    Arena *arena;
    const Model *model;
    Heads heads;
    /* By node: the weight of the head whose result it is, but for its arrangement; or NULL. */
    const Weight **made_with;
} Search;

bool weights_are_tied(const Weight *a, const Weight *b) {
    return a->storage == b->storage && a->offset == b->offset && a->dtype == b->dtype &&
           a->rank == b->rank && memcmp(a->shape, b->shape, sizeof a->shape) == 0 &&
           memcmp(a->strides, b->strides, sizeof a->strides) == 0;
}

const char *head_name(Arena *arena, const Head *head) {
    const char *name = head->weight->name;
    if (!string_ends_with(name, ".weight"))
        return name;
    return string_format(arena, "%.*s", (int)(strlen(name) - strlen(".weight")), name);
}

static bool only_arranges(const Node *node) {
    return node->op == OP_cast || node->op == OP_reshape || node->op == OP_broadcast ||
           node->op == OP_permute;
}

static bool is_layer(const Node *node) {
    return node->op == OP_matmul || node->op == OP_conv || node->op == OP_conv_transpose;
}

/* The parameter whose elements the node has, or NULL. */
static const Weight *parameter_of(const Node *node) {
    while (node && only_arranges(node))
        node = node->inputs[0];
    bool is_one = node && node->op == OP_weight && node->at->weight->role == WEIGHT_PARAMETER;
    return is_one ? node->at->weight : NULL;
}

static int class_axis(const Node *layer, const Weight *weight) {
    if (layer->op != OP_matmul)
        return layer->op == OP_conv_transpose;
    bool is_transposed = false;
    for (const Node *node = layer->inputs[1]; node->op != OP_weight; node = node->inputs[0])
        is_transposed ^= node->op == OP_permute;
    return is_transposed ? 0 : weight->rank - 1;
}

static void add_head(Search *search, const Node *layer) {
    const Weight *weight = parameter_of(layer->inputs[1]);
    if (!weight || (layer->op == OP_matmul && weight->rank != 2))
        unsupported("the last product, in layer '%.200s', does not take a parameter as its weight",
                    layer->layer);
    if (layer->op != OP_matmul && layer->at->conv.groups != 1)
        unsupported("the last layer, '%.200s', is a grouped convolution", layer->layer);
    search->made_with[layer->id] = weight;
    FOR_EACH (known, search->heads)
        if (known->weight == weight)
            return;
    PUSH(search->arena, search->heads,
         (Head){weight, parameter_of(input_of(layer, 2)), class_axis(layer, weight), false});
}

/* A linear layer's bias is a sum of its own. */
static void note_bias(Search *search, const Node *sum) {
    for (int i = 0; i < 2; i++) {
        const Weight *bias = parameter_of(sum->inputs[1 - i]);
        FOR_EACH (head, search->heads)
            if (bias && bias->rank == 1 && head->weight == search->made_with[sum->inputs[i]->id])
                head->bias = bias;
    }
}

static void find_last_layers(Search *search) {
    const Graph *graph = search->model->graph;
    bool *follows =
        NEW_ARRAY(search->arena, bool, graph->nodes.count); /* the last layers, or is one */
    if (graph->outputs.count)
        follows[graph->outputs.items[0].node->id] = true;
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        if (!follows[id] || is_layer(node))
            continue;
        if (node->op == OP_rnn || node->op == OP_attention || node->op == OP_batch_norm)
            unsupported("the first output comes from layer '%.200s', which is neither linear nor a "
                        "convolution",
                        node->layer);
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i])
                follows[node->inputs[i]->id] = true;
    }
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        if (follows[node->id] && is_layer(node))
            add_head(search, node);
        else if (follows[node->id] && only_arranges(node))
            search->made_with[node->id] = search->made_with[node->inputs[0]->id];
        else if (follows[node->id] && node->op == OP_add)
            note_bias(search, node);
    }
    if (!search->heads.count)
        unsupported("no linear or convolution layer makes the first output");
}

static void require_own_weight(const Search *search, const Head *head) {
    const Graph *graph = search->model->graph;
    const bool *live = graph_live_nodes(search->arena, graph);
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        if (!live[node->id] || only_arranges(node) || search->made_with[node->id])
            continue;
        for (int i = 0; i < node->input_count; i++)
            if (parameter_of(node->inputs[i]) == head->weight)
                unsupported("the last layer's weight, '%.200s', is also that of %s '%.200s'",
                            head->weight->name, node->op == OP_gather ? "the embedding" : "layer",
                            node->layer);
    }
}

static bool is_matrix(const Weight *weight) {
    return weight->role == WEIGHT_PARAMETER && weight->rank >= 2 &&
           string_ends_with(weight->name, ".weight");
}

/* The start of the name, through its first part that begins with "aux"; or NULL. */
static const char *auxiliary_module(Arena *arena, const char *name) {
    for (const char *part = name, *dot; (dot = strchr(part, '.')); part = dot + 1)
        if (strncasecmp(part, "aux", strlen("aux")) == 0)
            return string_format(arena, "%.*s", (int)(dot + 1 - name), name);
    return NULL;
}

/* They go by their names, as in AuxLogits and aux_classifier: an eval-mode export may hold nothing
 * else of them, and another output of the same width may be another task's. */
static void find_auxiliary_heads(Search *search, int64_t classes) {
    Arena *arena = search->arena;
    Map last = map_start(arena), by_name = map_start(arena);
    FOR_EACH (weight, search->model->weights) {
        const char *module = auxiliary_module(arena, (*weight)->name);
        if (module && is_matrix(*weight))
            map_put(&last, module, (void *)*weight);
        map_put(&by_name, (*weight)->name, (void *)*weight);
    }
    FOR_EACH (weight, search->model->weights) {
        const char *module = auxiliary_module(arena, (*weight)->name);
        bool is_head =
            module && map_get(&last, module) == *weight && (*weight)->shape[0] == classes;
        FOR_EACH (known, search->heads)
            is_head &= !weights_are_tied(known->weight, *weight);
        if (!is_head)
            continue;
        Head head = {.weight = *weight, .is_auxiliary = true};
        head.bias = map_get(&by_name, string_format(arena, "%s.bias", head_name(arena, &head)));
        PUSH(arena, search->heads, head);
    }
}

Heads heads_find(Arena *arena, const Model *model) {
    Search search = {arena, model,
                     .made_with = NEW_ARRAY(arena, const Weight *, model->graph->nodes.count)};
    find_last_layers(&search);
    const Head first = search.heads.items[0];
    int64_t classes = first.weight->shape[first.axis];
    FOR_EACH (head, search.heads) {
        require_own_weight(&search, head);
        if (head->weight->shape[head->axis] != classes)
            unsupported("the first output comes from both '%.200s' and '%.200s', which differ in "
                        "width",
                        head_name(arena, &first), head_name(arena, head));
    }
    find_auxiliary_heads(&search, classes);
    FOR_EACH (head, search.heads)
        if (head->bias && (head->bias->rank != 1 || head->bias->shape[0] != classes))
            head->bias = NULL;
    return search.heads;
}
