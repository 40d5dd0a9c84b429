#include "pt2/resize_axis.h"

#include "base/integer.h"
#include "base/map.h"
#include "base/text.h"
#include "pt2/records.h"

#include <inttypes.h>

enum { NO_AXIS = -1 };

/* A tensor that has the axis, as it was. */
typedef struct {
    Geometry geometry;
    int axis;
} Carrier;

/* One graph or subgraph. */
typedef struct {
    Arena *arena;
    int64_t before, after;
    Json *graph;
    Map carriers;
} Resizing;

static Json *meta_of(const Resizing *resizing, const char *name) {
    return json_field(json_field(resizing->graph, "tensor_values"), name);
}

static const Carrier *carrier_of(const Resizing *resizing, Json *tensor) {
    return tensor ? map_get(&resizing->carriers, json_text_at(tensor, "name")) : NULL;
}

static const char *formula_of(Arena *arena, Json *size) {
    Json *symbolic = json_find(size, "as_expr");
    return symbolic ? json_text_at(symbolic, "expr_str")
                    : string_format(arena, "Integer(%" PRId64 ")", meta_hint(size));
}

static Json *product_of(Arena *arena, Json *a, Json *b) {
    Json *value = record_int(arena, checked_mul(meta_hint(a), meta_hint(b)));
    if (json_find(a, "as_int") && json_find(b, "as_int"))
        return value;
    const char *text =
        string_format(arena, "Mul(%s, %s)", formula_of(arena, a), formula_of(arena, b));
    Json *formula = json_pair(arena, "expr_str", json_of_text(arena, text));
    json_set(formula, "hint", value);
    return json_pair(arena, "as_expr", formula);
}

/* The tensor's axes keep their order in memory. */
static void resize(Resizing *resizing, const char *name, int axis) {
    Arena *arena = resizing->arena;
    Json *meta = meta_of(resizing, name), *sizes = json_field(meta, "sizes");
    Carrier *carrier = NEW(arena, Carrier);
    *carrier = (Carrier){meta_geometry(meta), axis};
    map_put(&resizing->carriers, name, carrier);
    json_set_item(sizes, axis, record_int(arena, resizing->after));
    int order[MAX_RANK];
    geometry_order(&carrier->geometry, order);
    Json *stride = record_int(arena, 1);
    for (int i = carrier->geometry.rank - 1; i >= 0; i--) {
        if (!carrier->geometry.strides[order[i]]) /* it is broadcast */
            continue;
        json_set_item(json_field(meta, "strides"), order[i], stride);
        stride = product_of(arena, stride, json_item(sizes, order[i]));
    }
}

static int wrapped(Json *axis, int rank) {
    int64_t given = json_integer(axis);
    return (int)(given < 0 ? given + rank : given);
}

static int after_permuting(Json *node, const Carrier *from) {
    int rank = from->geometry.rank;
    if (record_calls(node, "transpose")) {
        int a = wrapped(record_value(record_argument(node, "dim0")), rank);
        int b = wrapped(record_value(record_argument(node, "dim1")), rank);
        return from->axis == a ? b : from->axis == b ? a : from->axis;
    }
    Json *order = record_value(record_argument(node, "dims"));
    for (int i = 0; order && i < json_count(order); i++)
        if (wrapped(json_item(order, i), rank) == from->axis)
            return i;
    return rank - 1 - from->axis;
}

/* An axis survives a reshape if as many elements lie before it as did. Among axes of extent 1,
 * that leaves a choice, and then it stays as near as it can to where it was. */
static int after_reshaping(const Carrier *from, const Geometry *to) {
    int64_t outer = 1, reached = 1;
    for (int i = 0; i < from->axis; i++)
        outer = checked_mul(outer, from->geometry.sizes[i]);
    int wanted = from->axis == from->geometry.rank - 1 ? to->rank - 1 : from->axis;
    int found = NO_AXIS;
    for (int i = 0; i < to->rank; reached = checked_mul(reached, to->sizes[i++]))
        if (reached == outer && to->sizes[i] == from->geometry.sizes[from->axis] &&
            (found == NO_AXIS || i <= wanted))
            found = i;
    return found;
}

static int after_dropping(Json *dropped, const Carrier *from) {
    int axis = from->axis, count = json_is_array(dropped) ? json_count(dropped) : 1;
    for (int i = 0; i < count; i++) {
        int gone =
            wrapped(json_is_array(dropped) ? json_item(dropped, i) : dropped, from->geometry.rank);
        if (gone == from->axis)
            return NO_AXIS;
        axis -= gone < from->axis;
    }
    return axis;
}

/* Where a node's result would have the axis, if it has it at all. */
static int guess_axis(Json *node, const Carrier *from, bool is_weight, const Geometry *to) {
    if (is_weight && record_calls(node, "linear"))
        return to->rank - 1;
    if (is_weight)
        return to->rank == from->geometry.rank ? 1 : 0; /* a convolution may have no batch */
    if (record_calls(node, "permute transpose t numpy_T"))
        return after_permuting(node, from);
    if (record_calls(node, "view _unsafe_view reshape flatten unflatten squeeze unsqueeze"))
        return after_reshaping(from, to);
    Json *dropped = record_value(record_argument(node, "dim"));
    if (dropped && to->rank < from->geometry.rank)
        return after_dropping(dropped, from);
    return from->axis + to->rank - from->geometry.rank;
}

/* A shape that the call spells out. The trace cannot tell a size that was read from the tensor
 * from one that was written as a number. */
static void resize_shape_argument(const Resizing *resizing, Json *node, int axis) {
    if (!record_calls(node, "view _unsafe_view reshape expand as_strided"))
        return;
    Json *argument = record_argument(node, "size shape"), *sizes = record_value(argument);
    if (!sizes)
        return;
    bool is_plain = json_find(argument, "as_ints");
    Json *size = is_plain ? json_item(sizes, axis) : json_find(json_item(sizes, axis), "as_int");
    if (size && json_integer(size) == resizing->before)
        json_set_item(sizes, axis,
                      is_plain ? json_of_integer(resizing->arena, resizing->after)
                               : record_int(resizing->arena, resizing->after));
}

static void resize_nodes(Resizing *resizing);

static void resize_like(Resizing *to, Records tensors, const Resizing *from, Records sources) {
    for (int i = 0; i < tensors.count && i < sources.count; i++) {
        const Carrier *carrier = carrier_of(from, sources.items[i]);
        if (carrier && !carrier_of(to, tensors.items[i]))
            resize(to, json_text_at(tensors.items[i], "name"), carrier->axis);
    }
}

static void resize_node(Resizing *resizing, Json *node) {
    Arena *arena = resizing->arena;
    Records results = record_tensors(arena, json_field(node, "outputs"));
    Records operands, graphs = record_subgraphs(arena, node, &operands);
    FOR_EACH (graph, graphs) {
        Resizing inner = {arena, resizing->before, resizing->after, *graph, map_start(arena)};
        resize_like(&inner, record_tensors(arena, json_field(*graph, "inputs")), resizing,
                    operands);
        resize_nodes(&inner);
        resize_like(resizing, results, &inner,
                    record_tensors(arena, json_field(*graph, "outputs")));
    }
    const Carrier *weight =
        carrier_of(resizing, json_find(record_argument(node, "weight"), "as_tensor"));
    const Carrier *from = weight;
    operands = record_tensors(arena, json_field(node, "inputs"));
    FOR_EACH (operand, operands)
        from = from ? from : carrier_of(resizing, *operand);
    if (!from || graphs.count)
        return;
    FOR_EACH (result, results) {
        const char *name = json_text_at(*result, "name");
        Json *meta = meta_of(resizing, name);
        Geometry to = meta_geometry(meta);
        int axis = guess_axis(node, from, weight, &to);
        if (axis < 0 || axis >= to.rank || to.sizes[axis] != resizing->before ||
            !json_find(json_item(json_field(meta, "sizes"), axis), "as_int"))
            continue;
        resize(resizing, name, axis);
        resize_shape_argument(resizing, node, axis);
    }
}

static void resize_nodes(Resizing *resizing) {
    Json *nodes = json_field(resizing->graph, "nodes");
    for (int i = 0; i < json_count(nodes); i++)
        resize_node(resizing, json_item(nodes, i));
}

void program_resize_axis(Arena *arena, Json *program, int count, const WeightAxis *axes,
                         int64_t before, int64_t after) {
    Json *module = json_field(program, "graph_module");
    Json *specs = json_field(json_field(module, "signature"), "input_specs");
    Resizing resizing = {arena, before, after, json_field(module, "graph"), map_start(arena)};
    for (int i = 0; i < json_count(specs); i++) {
        Json *spec = json_find(json_item(specs, i), "parameter");
        for (int k = 0; spec && k < count; k++)
            if (string_equal(json_text_at(spec, "parameter_name"), axes[k].weight))
                resize(&resizing, json_text_at(json_field(spec, "arg"), "name"), axes[k].axis);
    }
    resize_nodes(&resizing);
}
