#include "workflow/overview.h"

#include "base/integer.h"
#include "graph/counts.h"
#include "graph/signature.h"
#include "passes/passes.h"

#include <inttypes.h>

typedef struct {
    const char *name;
    LIST(Op) ops; /* each once, in the order of first use */
    Type type;    /* of its last node, but for autocast */
    bool narrows; /* autocast gives one of its products 16-bit operands */
} Layer;

typedef struct {
    const Model *model;
    int64_t parameters, weight_bytes;
    LIST(Layer *) layers;
} Overview;

/* Tied weights count once. */
static void count_weights(Arena *arena, Overview *overview) {
    Map seen = map_start(arena);
    FOR_EACH (each, overview->model->weights) {
        const Weight *weight = *each;
        int64_t count = 1;
        for (int i = 0; i < weight->rank; i++)
            count = checked_mul(count, weight->shape[i]);
        int64_t view[] = {(intptr_t)weight->storage, weight->offset, count};
        void **slot = map_slot(&seen, view, sizeof view);
        if (*slot)
            continue;
        *slot = overview;
        if (weight->role == WEIGHT_PARAMETER)
            overview->parameters = checked_add(overview->parameters, count);
        overview->weight_bytes = checked_add(overview->weight_bytes,
                                             checked_mul(count, dtype_info[weight->dtype].bytes));
    }
}

static void find_layers(Arena *arena, Overview *overview, Autocast autocast) {
    const Graph *graph = overview->model->graph;
    const bool *live = graph_live_nodes(arena, graph);
    const DType *dtypes = autocast ? autocast_dtypes(arena, graph, autocast_dtype(autocast)) : NULL;
    Map by_name = map_start(arena);
    FOR_EACH (each, graph->nodes) {
        const Node *node = *each;
        /* Stand-ins for unsupported operators cut what came before them off from the outputs. */
        bool used = live[node->id] || overview->model->missing.count;
        if (!used || op_info[node->op].class == CLASS_LEAF)
            continue;
        Layer *layer = map_get(&by_name, node->layer);
        if (!layer) {
            layer = NEW(arena, Layer);
            layer->name = node->layer;
            map_put(&by_name, node->layer, layer);
            PUSH(arena, overview->layers, layer);
        }
        layer->type = node->type;
        if (dtypes && dtype_of(node) == F32) {
            layer->narrows |= op_info[node->op].policy == POLICY_NARROW && dtypes[node->id] != F32;
            layer->type.dtype = layer->narrows ? autocast_dtype(autocast) : dtypes[node->id];
        }
        bool listed = is_view(node->op);
        FOR_EACH (op, layer->ops)
            listed |= *op == node->op;
        if (!listed)
            PUSH(arena, layer->ops, node->op);
    }
}

/* A dynamic extent is its expression, as a string. */
static void json_type(Text *json, const Type *type) {
    json_add_string(json, "dtype", dtype_info[type->dtype].name);
    json_open(json, "shape", '[');
    for (const Expr *dim = type->shape.dim; dim < type->shape.dim + type->shape.rank; dim++) {
        if (expr_is_fixed(*dim)) {
            json_add_integer(json, NULL, dim->constant);
        } else {
            Text expression = text_start(json->arena);
            expr_print(&expression, *dim);
            json_add_string(json, NULL, expression.chars);
        }
    }
    json_close(json, ']');
}

static void json_ports(Text *json, const char *key, int count, const Port *ports, bool numbered) {
    json_open(json, key, '[');
    for (int i = 0; i < count; i++) {
        json_open(json, NULL, '{');
        json_add_string(json, "name", numbered ? output_name(json->arena, i) : ports[i].name);
        json_type(json, &ports[i].node->type);
        json_close(json, '}');
    }
    json_close(json, ']');
}

static const char *bound_text(Arena *arena, const Symbol *count) {
    Text text = text_start(arena);
    expr_print(&text, count->bound);
    return text.chars;
}

static void json_symbols(Text *json, const Graph *graph) {
    json_open(json, "dynamic", '[');
    for (int i = 0; i < graph->symbols.count; i++) {
        const Symbol *symbol = &graph->symbols.items[i];
        if (symbol->is_count && !outputs_mention(graph, i))
            continue;
        json_open(json, NULL, '{');
        json_add_string(json, "name", string_format(json->arena, "s%d", i));
        if (symbol->is_count)
            json_add_string(json, "bound", bound_text(json->arena, symbol));
        json_add_integer(json, "min", symbol->low);
        if (symbol->high == INT64_MAX)
            json_add_string(json, "max", NULL);
        else
            json_add_integer(json, "max", symbol->high);
        json_add_integer(json, "example",
                         symbol->is_count ? expr_hint(symbol->bound) : symbol->hint);
        json_close(json, '}');
    }
    json_close(json, ']');
}

static void report_json(Text *json, const Overview *overview) {
    const Model *model = overview->model;
    const Graph *graph = model->graph;
    json_add_string(json, "producer", model->producer);
    json_ports(json, "inputs", graph->inputs.count, graph->inputs.items, false);
    json_ports(json, "outputs", graph->outputs.count, graph->outputs.items, true);
    json_symbols(json, graph);
    json_add_integer(json, "parameters", overview->parameters);
    json_add_integer(json, "weight_bytes", overview->weight_bytes);
    json_open(json, "layers", '[');
    FOR_EACH (each, overview->layers) {
        const Layer *layer = *each;
        json_open(json, NULL, '{');
        json_add_string(json, "name", layer->name);
        json_type(json, &layer->type);
        json_open(json, "ops", '[');
        FOR_EACH (op, layer->ops)
            json_add_string(json, NULL, op_info[*op].name);
        json_close(json, ']');
        json_close(json, '}');
    }
    json_close(json, ']');
    json_open(json, "unsupported", '[');
    FOR_EACH (missing, model->missing) {
        json_open(json, NULL, '{');
        json_add_string(json, "name", missing->name);
        json_add_integer(json, "uses", missing->uses);
        json_add_string(json, "layer", missing->first_layer);
        json_add_string(json, "reason", missing->reason);
        json_close(json, '}');
    }
    json_close(json, ']');
}

static void print_section(Text *text, const char *title, const Table *table) {
    if (!table->cells.count)
        return;
    text_add(text, "%s\n", title);
    table_print(text, table, 2);
    text_add(text, "\n");
}

static void print_ports(Text *text, const char *title, int count, const Port *ports,
                        bool numbered) {
    Table table = {text->arena, .alignments = "ll"};
    for (int i = 0; i < count; i++) {
        table_add(&table, "%s", numbered ? output_name(text->arena, i) : ports[i].name);
        table_add(&table, "%s", type_describe(text->arena, &ports[i].node->type));
    }
    print_section(text, title, &table);
}

static void print_symbols(Text *text, const Graph *graph) {
    Table table = {text->arena, .alignments = "lll"};
    for (int i = 0; i < graph->symbols.count; i++) {
        const Symbol *symbol = &graph->symbols.items[i];
        if (symbol->is_count && !outputs_mention(graph, i))
            continue;
        table_add(&table, "s%d", i);
        if (symbol->is_count) {
            table_add(&table, "0 to %s", bound_text(text->arena, symbol));
            table_add(&table, "(from the data)");
            continue;
        }
        if (symbol->high == INT64_MAX)
            table_add(&table, "%" PRId64 " or more", symbol->low);
        else
            table_add(&table, "%" PRId64 " to %" PRId64, symbol->low, symbol->high);
        table_add(&table, "(%" PRId64 " in the example)", symbol->hint);
    }
    print_section(text, "dynamic sizes", &table);
}

static const char *layer_title(const char *name) {
    return name && name[0] ? name : "(forward)";
}

static void print_layers(Text *text, const Overview *overview) {
    Table table = {text->arena, .alignments = "lll"};
    FOR_EACH (each, overview->layers) {
        const Layer *layer = *each;
        Text ops = text_start(text->arena);
        FOR_EACH (op, layer->ops)
            text_add(&ops, "%s%s", ops.length ? ", " : "", op_info[*op].name);
        table_add(&table, "%s", layer_title(layer->name));
        table_add(&table, "%s", type_describe(text->arena, &layer->type));
        table_add(&table, "%s", ops.chars);
    }
    print_section(text, "layers", &table);
}

static void print_missing(Text *text, const Model *model) {
    Table table = {text->arena, .alignments = "llll"};
    FOR_EACH (missing, model->missing) {
        table_add(&table, "%s", missing->name);
        table_add(&table, "%d use%s", missing->uses, plural(missing->uses));
        table_add(&table, "%sin %s", missing->uses > 1 ? "first " : "",
                  layer_title(missing->first_layer));
        table_add(&table, "%s", missing->reason ? missing->reason : "");
    }
    print_section(text, "unsupported operators", &table);
}

/* The long list comes first, so that what matters most stays on the screen. */
static void report_text(Text *text, const Overview *overview) {
    const Model *model = overview->model;
    const Graph *graph = model->graph;
    print_layers(text, overview);
    print_ports(text, "inputs", graph->inputs.count, graph->inputs.items, false);
    print_ports(text, "outputs", graph->outputs.count, graph->outputs.items, true);
    FOR_EACH (constant, graph->constants)
        text_add(text, "argument '%s' is fixed at %.100s\n",
                 string_printable(text->arena, constant->name),
                 string_printable(text->arena, constant->value));
    FOR_EACH (input, graph->inputs) {
        const char *name = string_printable(text->arena, input->name);
        if (input_is_number(input->node))
            text_add(text, "input '%s' is a dynamic Python int\n", name);
        if (graph_writes_input(graph, (int)input->node->at->input.index))
            text_add(text, "the model writes to its input '%s'\n", name);
    }
    print_symbols(text, graph);
    print_missing(text, model);
    text_add(text, "%" PRId64 " parameter%s, %s of weights, exported by %s\n", overview->parameters,
             plural(overview->parameters), describe_bytes(text->arena, overview->weight_bytes),
             string_printable(text->arena, model->producer));
}

void overview_report(Job *job, const Model *model) {
    Overview overview = {.model = model};
    count_weights(job->arena, &overview);
    find_layers(job->arena, &overview, job_compile_options(job).autocast);
    report_json(&job->json, &overview);
    report_text(&job->text, &overview);
}
