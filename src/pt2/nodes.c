/* Walks a graph's nodes: binds each call's arguments, runs its handler and checks its results. */
#include "pt2/importer.h"
#include "pt2/ops/complex_forms.h"
#include "pt2/power_iteration.h"
#include "pt2/records.h"

#include <string.h>

typedef struct {
    Call *call;
    Json *node;
    bool in_place;
    const Value *out;           /* the tensor given as out=, if any */
    LIST(const char *) outputs; /* NULL for one that has no name */
} Step;

static const char *layer_of(Importer *importer, Json *node, const char *otherwise) {
    const char *name = record_layer(importer->scratch, node);
    if (!name[0])
        return otherwise;
    void **slot = map_slot(&importer->layers, name, strlen(name));
    if (!*slot)
        *slot = string_copy(importer->arena, name);
    return *slot;
}

/* A matrix product of an RNN module's own is one of its unrolled steps. */
static void note_if_unrolled(const Call *call, Json *node) {
    Graph *graph = call->graph;
    Json *stack = json_find(json_find(node, "metadata"), "nn_module_stack");
    const char *class = stack ? strrchr(json_text(stack), ',') : NULL;
    if (!class || !string_starts_with(class, ",torch.nn.modules.rnn.") ||
        string_ends_with(class, "Cell") || !string_ends_with(call->name, "mm.default") ||
        map_get(&call->importer->unrolled, graph->layer))
        return;
    map_put(&call->importer->unrolled, graph->layer, graph);
    graph_note(graph, "decomposition has unrolled this RNN over time, which fixes its length and "
                      "makes it slow to compile; export it without run_decompositions()");
}

/* Adds the names in an output or a subgraph's input. */
static void list_names(Arena *arena, Step *step, Json *argument) {
    const char *tag;
    Json *json = json_union(argument, &tag);
    if (string_equal(tag, "as_tensor")) {
        PUSH(arena, step->outputs, json_text_at(json, "name"));
    } else if (string_equal(tag, "as_name")) {
        PUSH(arena, step->outputs, json_text(json));
    } else if (string_equal(tag, "as_tensors")) {
        for (int i = 0; i < json_count(json); i++)
            PUSH(arena, step->outputs, json_text_at(json_item(json, i), "name"));
    } else if (string_starts_with(tag, "as_sym_") && json_is_array(json)) {
        for (int i = 0; i < json_count(json); i++)
            list_names(arena, step, json_item(json, i));
    } else if (string_starts_with(tag, "as_sym_")) {
        list_names(arena, step, json);
    } else {
        PUSH(arena, step->outputs, NULL);
    }
}

static void widen_value(Value *value) {
    if (value->kind == VALUE_TENSOR)
        value->node = widened(value->node);
    for (int i = 0; i < value->count; i++)
        widen_value(&value->items[i]);
}

/* Autocast narrows the operands of some operators, and widens those of others. */
static void autocast_value(const Call *call, Value *value, DType result) {
    bool is_eligible = value->kind == VALUE_TENSOR && is_float(dtype_of(value->node)) &&
                       dtype_of(value->node) != F64;
    if (is_eligible && (call->row->flags & AUTOCASTS || result == F32))
        value->node = op_cast(value->node, result);
    for (int i = 0; i < value->count; i++)
        autocast_value(call, &value->items[i], result);
}

static void bind_arguments(Call *call, Json *inputs) {
    call->argument_count = json_count(inputs);
    call->arguments = NEW_ARRAY(call->scratch, Argument, call->argument_count);
    for (int i = 0; i < call->argument_count; i++) {
        Argument *argument = &call->arguments[i];
        argument->name = json_text_at(json_item(inputs, i), "name");
        argument->value = scope_resolve(call->importer, json_field(json_item(inputs, i), "arg"));
        if (call->importer->autocast.is_on && call->first_meta && is_float(recorded_dtype(call)))
            autocast_value(call, &argument->value, recorded_dtype(call));
        if (call->row->flags & IN_FLOAT)
            widen_value(&argument->value);
    }
}

/* Takes out=, which comes last, from among the arguments, so that handlers need not know of it. */
static const Value *take_out_argument(Call *call) {
    const Argument *last = call->argument_count ? &call->arguments[call->argument_count - 1] : NULL;
    if (!last || !string_equal(last->name, "out") || last->value.kind != VALUE_TENSOR)
        return NULL;
    call->argument_count--;
    return &last->value;
}

/* PyTorch resizes an empty tensor to hold the result. */
static Value written_out(Call *call, const Value *out, Node *result) {
    if (expr_is(shape_count(&alias_whole(out).node->type.shape), 0))
        return (Value){.kind = VALUE_TENSOR, .node = op_cast(result, recorded_dtype(call))};
    call_write(call, out, result);
    return (Value){.kind = VALUE_TENSOR, .node = alias_read(out->alias), .alias = out->alias};
}

int call_records_rank(const Call *call, int index) {
    const char *name = index < call->result_count ? call->result_names[index] : NULL;
    Json *meta = name ? json_find(call->importer->scope->tensor_metas, name) : NULL;
    return meta ? json_count(json_field(meta, "sizes")) : -1;
}

void call_run(Call *call, Handler *handler) {
    Node *last = handler(call);
    if (last)
        give(call, last);
}

static void require_arguments_read(Call *call) {
    arg_ignore(call, "device|layout|pin_memory|memory_format|non_blocking");
    for (int i = 0; i < call->argument_count; i++)
        if (!call->arguments[i].was_read && call->arguments[i].value.kind != VALUE_NONE)
            unsupported("its argument '%.100s' is not supported", call->arguments[i].name);
}

/* NULL if the node has the recorded type at the example's sizes; otherwise what differs. */
static const char *compare_types(const Call *call, const Node *node, Json *meta) {
    Geometry geometry = meta_geometry(meta);
    if (meta_is_complex(meta))
        geometry = geometry_in_pairs(geometry);
    bool same = geometry.rank == rank_of(node);
    for (int i = 0, class_axes = 0; same && i < geometry.rank; i++) {
        int64_t size = geometry.sizes[i];
        same = size == UNKNOWN_SIZE || size == expr_hint(extent_of(node, i)) ||
               expr_has_count(extent_of(node, i)) ||
               (is_class_axis(call->importer, extent_of(node, i), size) && !class_axes++);
    }
    Type recorded = {.dtype = meta_dtype(meta),
                     .shape = shape_fixed(geometry.rank, geometry.sizes)};
    if ((same || call->importer->doubts_shapes) && recorded.dtype == dtype_of(node))
        return NULL;
    return string_format(call->scratch, "taper makes it %s, and the file records %s",
                         type_describe(call->scratch, &node->type),
                         type_describe(call->scratch, &recorded));
}

/* NULL once the result is bound to the name; otherwise why it cannot be. */
static const char *bind_result(const Step *step, int index, const char *name) {
    Call *call = step->call;
    if (index >= call->results.count || call->results.items[index].kind == VALUE_NONE)
        return string_format(call->scratch, "its result number %d is not supported", index + 1);
    Value result = call->results.items[index];
    if (result.kind == VALUE_TENSOR) {
        Json *meta = scope_meta(call->importer->scope, name);
        if (call->row->flags & IN_FLOAT && dtype_of(result.node) == F32 &&
            is_half(meta_dtype(meta)))
            result.node = op_cast(result.node, meta_dtype(meta));
        /* An in-place view, such as squeeze_, changes no element. */
        bool writes = step->in_place && (call->copies || !(call->row->flags & VIEW));
        if (step->out && index == 0) {
            result = written_out(call, step->out, result.node);
        } else if (writes && index == 0) {
            call_write(call, arg_at(call, 0), result.node);
            result.alias = arg_at(call, 0)->alias;
            result.node = alias_read(result.alias);
        } else if (call_gives_view(call, meta)) {
            result.alias = alias_view(call, index);
        }
        const char *difference = compare_types(call, result.node, meta);
        if (difference)
            return difference;
        if (json_count(json_field(meta, "sizes")) + meta_is_complex(meta) == rank_of(result.node))
            sizes_learn(call->importer, meta, result.node);
    }
    scope_bind(call->importer, name, result);
    return NULL;
}

static void run_step(void *context) {
    Step *step = context;
    Call *call = step->call;
    bind_arguments(call, json_field(step->node, "inputs"));
    step->out = take_out_argument(call);
    call_choose_complex_form(call, step->in_place, step->out);
    class_axis_follow(call);
    int first_new = call->graph->nodes.count;
    call_run(call, call->row->handler);
    require_arguments_read(call);
    power_iteration_import(call, step->out);
    mark_lost_gradients(call, step->node, first_new);
    for (int i = 0; i < step->outputs.count; i++) {
        const char *name = step->outputs.items[i];
        const char *problem = name ? bind_result(step, i, name) : NULL;
        if (problem && i == 0)
            unsupported("%s", problem);
        /* Later results are mostly there for gradients, and differ from device to device. */
        if (problem)
            scope_bind_refused(call->importer, name, call->name, problem);
    }
}

/* False if the call is refused, which is then recorded. */
static bool try_step(Importer *importer, Step *step) {
    Scope *scope = importer->scope;
    const char *layer = importer->graph->layer;
    bool keeps_dtypes = importer->graph->keeps_dtypes;
    Autocasting autocast = importer->autocast;
    bool without_gradients = importer->without_gradients;
    const Branch *branch = importer->branch;
    Expr waiver = importer->graph->waiver;
    Error error;
    if (attempt(run_step, step, &error))
        return true;
    importer->scope = scope;
    importer->autocast = autocast;
    importer->branch = branch;
    importer->graph->waiver = waiver;
    importer->without_gradients = without_gradients;
    importer->graph->keeps_dtypes = keeps_dtypes;
    importer->graph->layer = layer;
    const char *cause = error_cause(&error);
    if (importer->in_unused_call &&
        (error.kind == ERROR_UNSUPPORTED || error.kind == ERROR_INVALID))
        return false;
    if (error.kind == ERROR_UNSUPPORTED) {
        importer_add_missing(importer, step->call->name, cause);
    } else if (error.kind != ERROR_INVALID || !importer->model->missing.count) {
        Blame blame;
        blame_push(&blame, "layer", layer);
        fail_with(error.kind, "%.200s: %s", step->call->name, cause);
    } /* else a placeholder is the likely cause, and the model is refused anyway */
    return false;
}

static void import_node(Importer *importer, Json *node) {
    const char *target =
        record_was_detach(node) ? "aten.detach.default" : json_text_at(node, "target");
    Call *call = NEW(importer->scratch, Call);
    *call = (Call){.importer = importer, .graph = importer->graph, .scratch = importer->scratch};
    call->name = string_starts_with(target, "torch.ops.") ? target + strlen("torch.ops.") : target;
    call->record = node;
    Step step = {.call = call, .node = node};
    Json *outputs = json_field(node, "outputs");
    for (int i = 0; i < json_count(outputs); i++)
        list_names(importer->scratch, &step, json_item(outputs, i));
    call->result_count = step.outputs.count;
    call->result_names = step.outputs.items;
    if (step.outputs.count && step.outputs.items[0])
        call->first_meta = json_find(importer->scope->tensor_metas, step.outputs.items[0]);

    call->source = modes_read(importer->scratch, node, importer->shows_training);

    note_if_unrolled(call, node);
    call->row = operators_find(importer, call->name, &step.in_place);
    if (call->row) {
        call->variant = call->row->variant;
        if (try_step(importer, &step))
            return;
    } else if (!importer->in_unused_call) {
        importer_add_missing(importer, call->name, NULL);
    }
    FOR_EACH (name, step.outputs) {
        if (*name && importer->in_unused_call) /* and so are all that read it */
            scope_bind_refused(importer, *name, call->name, NULL);
        else if (*name)
            scope_bind(importer, *name, scope_placeholder(importer, *name));
    }
}

void import_nodes(Importer *importer, Json *graph) {
    const char *outer_layer = importer->graph->layer;
    Json *nodes = json_field(graph, "nodes");
    const bool *unused = find_unused_calls(importer->scratch, graph);
    for (int i = 0; i < json_count(nodes); i++) {
        importer->in_unused_call = unused[i];
        importer->graph->layer = layer_of(importer, json_item(nodes, i), outer_layer);
        import_node(importer, json_item(nodes, i));
    }
    importer->in_unused_call = false;
    importer->graph->layer = outer_layer;
}

Value import_subgraph(Importer *importer, Json *graph, int count, const Value *operands) {
    Scope *outer = importer->scope;
    importer->scope = scope_create(importer, graph);
    Json *inputs = json_field(graph, "inputs"), *outputs = json_field(graph, "outputs");
    Step names = {0};
    for (int i = 0; i < json_count(inputs); i++)
        list_names(importer->scratch, &names, json_item(inputs, i));
    if (names.outputs.count != count)
        damaged("a subgraph has %d inputs and is given %d", names.outputs.count, count);
    for (int i = 0; i < count; i++)
        if (names.outputs.items[i])
            scope_bind(importer, names.outputs.items[i], operands[i]);
    import_nodes(importer, graph);
    Value results = {.kind = VALUE_LIST, .count = json_count(outputs)};
    results.items = NEW_ARRAY(importer->scratch, Value, results.count);
    for (int i = 0; i < results.count; i++)
        results.items[i] = scope_resolve(importer, json_item(outputs, i));
    importer->scope = outer;
    return results;
}
