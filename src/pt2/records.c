#include "pt2/records.h"

#include "base/text.h"

#include <string.h>

bool record_calls(Json *node, const char *operators) {
    static const char prefix[] = "torch.ops.aten.";
    const char *target = json_text_at(node, "target");
    if (!string_starts_with(target, prefix))
        return false;
    target += strlen(prefix);
    return word_is_among(target, strcspn(target, "."), operators, " ");
}

static Json *find_input(Json *node, const char *names) {
    Json *inputs = json_field(node, "inputs");
    for (int i = 0; i < json_count(inputs); i++) {
        const char *name = json_text_at(json_item(inputs, i), "name");
        if (word_is_among(name, strlen(name), names, " "))
            return json_item(inputs, i);
    }
    return NULL;
}

Json *record_argument(Json *node, const char *names) {
    Json *argument = json_find(find_input(node, names), "arg");
    return json_find(argument, "as_none") ? NULL : argument;
}

Json *record_value(Json *argument) {
    const char *tag;
    return argument ? json_union(argument, &tag) : NULL;
}

const char *record_tensor_name(Json *argument) {
    Json *tensor = json_find(argument, "as_tensor");
    return tensor ? json_text_at(tensor, "name") : NULL;
}

const char *record_result_name(Json *node, int index) {
    Json *outputs = json_field(node, "outputs");
    return index < json_count(outputs) ? record_tensor_name(json_item(outputs, index)) : NULL;
}

typedef struct {
    Arena *arena;
    Records found;
} Search;

static bool collect_tensors(void *context, Json *object) {
    Search *search = context;
    Json *one = json_find(object, "as_tensor"), *several = json_find(object, "as_tensors");
    if (one)
        PUSH(search->arena, search->found, one);
    for (int i = 0; several && i < json_count(several); i++)
        PUSH(search->arena, search->found, json_item(several, i));
    return !json_find(object, "as_graph");
}

Records record_tensors(Arena *arena, Json *json) {
    Search search = {.arena = arena};
    json_walk(json, collect_tensors, &search);
    return search.found;
}

Records record_subgraphs(Arena *arena, Json *node) {
    Records graphs = {0};
    Json *inputs = json_field(node, "inputs");
    for (int i = 0; i < json_count(inputs); i++) {
        Json *subgraph = json_find(json_field(json_item(inputs, i), "arg"), "as_graph");
        if (subgraph)
            PUSH(arena, graphs, json_field(subgraph, "graph"));
    }
    return graphs;
}

const char *record_metadata(Json *node, const char *key) {
    Json *text = json_find(json_find(node, "metadata"), key);
    return text ? json_text(text) : "";
}

/* The module's name in the last of the items "key,name,class", which semicolons separate. */
const char *record_layer(Arena *arena, Json *node) {
    const char *text = record_metadata(node, "nn_module_stack"), *last = strrchr(text, ';');
    const char *comma = strchr(last ? last : text, ',');
    if (!comma || string_starts_with(comma + 1, "_empty_nn_module_stack"))
        return "";
    return string_format(arena, "%.*s", (int)strcspn(comma + 1, ","), comma + 1);
}

Json *record_none(Arena *arena) {
    return json_pair(arena, "as_none", json_of_bool(arena, true));
}

Json *record_bool(Arena *arena, bool value) {
    return json_pair(arena, "as_bool", json_of_bool(arena, value));
}

Json *record_int(Arena *arena, int64_t value) {
    return json_pair(arena, "as_int", json_of_integer(arena, value));
}

Json *record_ints(Arena *arena, int count, const int64_t *values) {
    Json *list = json_empty_array(arena);
    for (int i = 0; i < count; i++)
        json_append(list, json_of_integer(arena, values[i]));
    return json_pair(arena, "as_ints", list);
}

Json *record_real(Arena *arena, double value) {
    return json_pair(arena, "as_float", json_of_real(arena, value));
}

Json *record_string(Arena *arena, const char *value) {
    return json_pair(arena, "as_string", json_of_text(arena, value));
}

Json *record_dtype(Arena *arena, DType dtype) {
    return json_pair(arena, "as_scalar_type", json_of_integer(arena, dtype_code(dtype)));
}

Json *record_tensor(Arena *arena, const char *name) {
    return json_pair(arena, "as_tensor", json_pair(arena, "name", json_of_text(arena, name)));
}

Json *record_cpu(Arena *arena) {
    Json *device = json_pair(arena, "type", json_of_text(arena, "cpu"));
    json_set(device, "index", NULL);
    return device;
}

static Json *record_sizes(Arena *arena, int count, const int64_t *sizes) {
    Json *list = json_empty_array(arena);
    for (int i = 0; i < count; i++)
        json_append(list, record_int(arena, sizes[i]));
    return list;
}

Json *record_meta(Arena *arena, DType dtype, const Geometry *geometry, bool requires_grad) {
    Json *meta = json_pair(arena, "dtype", json_of_integer(arena, dtype_code(dtype)));
    json_set(meta, "sizes", record_sizes(arena, geometry->rank, geometry->sizes));
    json_set(meta, "requires_grad", json_of_bool(arena, requires_grad));
    json_set(meta, "device", record_cpu(arena));
    json_set(meta, "strides", record_sizes(arena, geometry->rank, geometry->strides));
    json_set(meta, "storage_offset", record_int(arena, geometry->offset));
    json_set(meta, "layout", json_of_integer(arena, LAYOUT_STRIDED));
    return meta;
}

Json *record_node(Arena *arena, const char *target) {
    Json *name = json_of_text(arena, string_format(arena, "torch.ops.%s", target));
    Json *node = json_pair(arena, "target", name);
    json_set(node, "inputs", json_empty_array(arena));
    json_set(node, "outputs", json_empty_array(arena));
    json_set(node, "metadata", json_empty_object(arena));
    return node;
}

static void pass(Arena *arena, Json *node, const char *name, Json *argument, int kind) {
    Json *input = json_pair(arena, "name", json_of_text(arena, name));
    json_set(input, "arg", argument ? argument : record_none(arena));
    json_set(input, "kind", json_of_integer(arena, kind));
    json_append(json_field(node, "inputs"), input);
}

void record_pass(Arena *arena, Json *node, const char *name, Json *argument) {
    pass(arena, node, name, argument, RECORD_POSITIONAL);
}

void record_pass_keyword(Arena *arena, Json *node, const char *name, Json *argument) {
    pass(arena, node, name, argument, RECORD_KEYWORD);
}
