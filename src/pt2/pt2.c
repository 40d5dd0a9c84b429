/* Imports a whole program: its signature here, and its nodes in nodes.c. */
#include "pt2/pt2.h"

#include "pt2/importer.h"
#include "pt2/origin.h"
#include "pt2/records.h"
#include "pt2/state_dict.h"

#include <inttypes.h>
#include <string.h>

enum { SCHEMA_MAJOR = 8 };

/* A weight or a user's input, which the model may write to. */
typedef struct {
    const char *name;
    Node *original;
    Alias *memory;
} Source;

typedef LIST(Weight *) Parts;

typedef struct {
    Importer importer;
    Json *graph, *input_specs, *output_specs, *pytrees;
    Map weights;         /* Weight * by name */
    Map subclasses;      /* Parts * by the name of a tensor subclass */
    Map sources_by_name; /* Source * by a weight's name */
    Map tied;            /* Source * by a weight's place and geometry */
    Map user_sources;    /* Source * by the graph's name for a user's input */
    LIST(Source *) sources;
} Program;

static Source *add_source(Program *program, const char *name, Node *node) {
    Importer *importer = &program->importer;
    Source *source = NEW(importer->scratch, Source);
    *source = (Source){name, node, alias_of_source(importer, node)};
    PUSH(importer->scratch, program->sources, source);
    return source;
}

static void bind_source(Program *program, const char *name, const Source *source) {
    scope_bind(&program->importer, name,
               (Value){.kind = VALUE_TENSOR, .node = source->original, .alias = source->memory});
}

static Source *source_of_weight(Program *program, Weight *weight, Json *spec, WeightRole role) {
    weight->role = role;
    weight->unlisted |= json_find(spec, "persistent") && !json_truth(json_find(spec, "persistent"));
    int64_t place[4 + 2 * MAX_RANK] = {(int64_t)(intptr_t)weight->storage, weight->dtype,
                                       weight->rank, weight->offset};
    memcpy(place + 4, weight->shape, sizeof weight->shape);
    memcpy(place + 4 + MAX_RANK, weight->strides, sizeof weight->strides);
    void **slot = map_slot(&program->tied, place, sizeof place);
    if (!*slot)
        *slot = add_source(program, weight->name, op_weight(program->importer.graph, weight));
    map_put(&program->sources_by_name, weight->name, *slot);
    return *slot;
}

static void bind_weight(Program *program, Json *spec, const char *key, WeightRole role) {
    Importer *importer = &program->importer;
    const char *name = json_text_at(spec, key);
    const char *inner_name = json_text_at(json_field(spec, "arg"), "name");
    Weight *weight = map_get(&program->weights, name);
    if (weight) {
        bind_source(program, inner_name, source_of_weight(program, weight, spec, role));
        return;
    }
    const Parts *parts = map_get(&program->subclasses, name);
    if (!parts)
        damaged("it has no values for the weight '%.300s'", name);
    FOR_EACH (part, *parts)
        map_put(&importer->parts, (*part)->name,
                source_of_weight(program, *part, spec, role)->memory);
    scope_bind(importer, inner_name, (Value){.kind = VALUE_SUBCLASS, .string = name});
}

static void index_weight(Program *program, Weight *weight) {
    Arena *scratch = program->importer.scratch;
    map_put(&program->weights, weight->name, weight);
    if (!weight->part_of)
        return;
    Parts **parts =
        (Parts **)map_slot(&program->subclasses, weight->part_of, strlen(weight->part_of));
    if (!*parts)
        *parts = NEW(scratch, Parts);
    PUSH(scratch, **parts, weight);
}

/* The graph's name for a user's input, or NULL if that is no tensor. */
static const char *tensor_name(Json *spec) {
    Json *tensor = json_find(json_find(json_find(spec, "user_input"), "arg"), "as_tensor");
    return tensor ? json_text_at(tensor, "name") : NULL;
}

static Node *bind_user_tensor(Program *program, const char *inner_name, const char *name) {
    Importer *importer = &program->importer;
    Blame blame;
    blame_push(&blame, "input", name);
    Json *meta = scope_meta(importer->scope, inner_name), *sizes = json_field(meta, "sizes");
    Type type = {.dtype = meta_dtype(meta)};
    for (int i = 0; i < json_count(sizes); i++) {
        Expr size;
        if (!sizes_read(importer, json_item(sizes, i), &size))
            unsupported("the formula for its dimension %d is not supported", i);
        if (expr_hint(size) < 0 || expr_hint(size) != meta_hint(json_item(sizes, i)))
            damaged("its dimension %d has an impossible size", i);
        shape_push(&type.shape, size);
    }
    if (meta_is_complex(meta))
        shape_push(&type.shape, fixed(2));
    Source *source = add_source(program, name, graph_add_input(importer->graph, name, type));
    map_put(&program->user_sources, inner_name, source);
    bind_source(program, inner_name, source);
    blame_pop(&blame);
    return source->original;
}

/* The graph's name for a user's input that is a dynamic Python int, or NULL. */
static const char *number_name(Json *spec) {
    Json *number = json_find(json_find(json_find(spec, "user_input"), "arg"), "as_sym_int");
    return json_find(number, "as_name") ? json_text_at(number, "as_name") : NULL;
}

/* A meta whose one size is that int. */
static Json *number_meta(const Program *program, const char *inner_name) {
    Arena *arena = program->importer.scratch;
    Json *sizes = json_empty_array(arena);
    json_append(sizes, json_field(json_field(program->graph, "sym_int_values"), inner_name));
    if (meta_hint(json_item(sizes, 0)) < 0)
        unsupported("the dynamic int '%.300s' is negative in the example; pass it as a tensor",
                    inner_name);
    return json_pair(arena, "sizes", sizes);
}

static Node *bind_user_number(Program *program, const char *inner_name, const char *name) {
    Importer *importer = &program->importer;
    Expr value;
    if (!sizes_read(importer, json_item(json_field(number_meta(program, inner_name), "sizes"), 0),
                    &value))
        unsupported("the formula for input '%.300s' is not supported", name);
    scope_bind(importer, inner_name, (Value){.kind = VALUE_INTEGER, .integer = value});
    return graph_add_input(importer->graph, name, (Type){I64, 0, SHAPE(value, fixed(0))});
}

/* An argument that is no tensor was fixed by the export, unless it was declared dynamic. */
static void bind_user_literal(Program *program, Json *argument, const char *name) {
    const char *tag;
    Json *value = json_union(argument, &tag);
    if (string_starts_with(tag, "as_sym_"))
        unsupported("input '%.300s' is a dynamic Python float or bool; pass it as a tensor", name);
    Graph *graph = program->importer.graph;
    Text text = text_start(graph->arena);
    if (string_equal(tag, "as_string"))
        text_add_quoted(&text, json_text(value));
    else
        text_add(&text, "%s", string_equal(tag, "as_none") ? "null" : json_show(value));
    Constant constant = {name, graph->inputs.count + graph->constants.count, text.chars};
    PUSH(graph->arena, graph->constants, constant);
}

static void bind_inputs(Program *program, Json *root) {
    Importer *importer = &program->importer;
    LIST(Json *) users = {0};
    LIST(Json *) metas = {0};
    for (int i = 0; i < json_count(program->input_specs); i++) {
        const char *kind;
        Json *item = json_item(program->input_specs, i), *spec = json_union(item, &kind);
        if (string_equal(kind, "parameter"))
            bind_weight(program, spec, "parameter_name", WEIGHT_PARAMETER);
        else if (string_equal(kind, "buffer"))
            bind_weight(program, spec, "buffer_name", WEIGHT_BUFFER);
        else if (string_equal(kind, "tensor_constant"))
            bind_weight(program, spec, "tensor_constant_name", WEIGHT_CONSTANT);
        else if (string_equal(kind, "user_input") || string_equal(kind, "constant_input"))
            PUSH(importer->scratch, users, item);
        else
            unsupported("it has an input of the kind '%.100s', which is not supported", kind);
        if (tensor_name(item))
            PUSH(importer->scratch, metas, scope_meta(importer->scope, tensor_name(item)));
        else if (number_name(item))
            PUSH(importer->scratch, metas, number_meta(program, number_name(item)));
    }
    importer->constraints = json_find(root, "range_constraints");
    sizes_declare(importer, metas.count, metas.items, importer->constraints);

    const char **names = names_of_inputs(importer->scratch, program->pytrees, users.count);
    Map taken = map_start(importer->scratch), inputs = map_start(importer->scratch);
    for (int i = 0; i < users.count; i++) {
        const char *number = number_name(users.items[i]), *kind;
        const char *inner_name = number ? number : tensor_name(users.items[i]);
        const char *wanted = names[i] ? names[i] : inner_name ? inner_name : "input";
        const char *name = unique_port_name(importer->arena, &taken, wanted);
        Json *spec = json_union(users.items[i], &kind);
        if (!inner_name) {
            bind_user_literal(program, json_field(spec, json_find(spec, "arg") ? "arg" : "value"),
                              name);
            continue;
        }
        Node *input = (number ? bind_user_number : bind_user_tensor)(program, inner_name, name);
        map_put(&inputs, name, input);
        map_put(&inputs, string_format(importer->scratch, "flat_args.%d", i), input);
    }
    guards_import(importer, json_find(root, "guards_code"), &inputs);
}

/* The decomposed form lists its writes among its outputs. */
static void apply_mutation(Program *program, const char *kind, Json *spec, const Value *value) {
    const Source *source = NULL;
    if (string_equal(kind, "buffer_mutation"))
        source = map_get(&program->sources_by_name, json_text_at(spec, "buffer_name"));
    else if (string_equal(kind, "parameter_mutation"))
        source = map_get(&program->sources_by_name, json_text_at(spec, "parameter_name"));
    else if (string_equal(kind, "user_input_mutation"))
        source = map_get(&program->user_sources, json_text_at(spec, "user_input_name"));
    else
        unsupported("it has an output of the kind '%.100s', which is not supported", kind);
    if (!source)
        damaged("it writes to something that is not among its inputs");
    Importer *importer = &program->importer;
    Call call = {.importer = importer, .graph = importer->graph, .scratch = importer->scratch};
    Value target = {.kind = VALUE_TENSOR, .node = source->original, .alias = source->memory};
    call_write(&call, &target, value_tensor(value));
}

/* A Python number becomes a tensor of rank 0. NULL for what is no number. */
static Node *output_node(Graph *graph, const Value *value) {
    Call call = {.graph = graph};
    if (value->kind == VALUE_SUBCLASS)
        unsupported("it returns '%.300s', which is a tensor subclass", value->string);
    if (value->kind == VALUE_BOOL || value->kind == VALUE_INTEGER)
        return value_as(&call, value, value->kind == VALUE_BOOL ? BOOL : I64);
    return value->kind == VALUE_REAL ? value_as(&call, value, F64) : value->node;
}

static void bind_outputs(Program *program) {
    Importer *importer = &program->importer;
    Graph *graph = importer->graph;
    Json *outputs = json_field(program->graph, "outputs");
    int count = json_count(outputs), user_count = 0;
    if (count != json_count(program->output_specs))
        damaged("its graph and its signature differ in their number of outputs");
    Value *values = NEW_ARRAY(importer->scratch, Value, count);
    for (int i = 0; i < count; i++)
        values[i] = scope_resolve(importer, json_item(outputs, i));
    for (int i = 0; i < count; i++) {
        const char *kind;
        Json *spec = json_union(json_item(program->output_specs, i), &kind);
        if (string_equal(kind, "user_output"))
            values[user_count++] = values[i];
        else
            apply_mutation(program, kind, spec, &values[i]);
    }
    const char **names = names_of_outputs(importer->scratch, program->pytrees, user_count);
    Map taken = map_start(importer->scratch);
    for (int i = 0; i < user_count; i++) {
        Node *node = output_node(graph, &values[i]);
        const char *name =
            names[i] ? names[i] : string_format(importer->scratch, "out%d", graph->outputs.count);
        if (node)
            graph_add_output(graph, unique_port_name(importer->arena, &taken, name), node);
        else if (values[i].kind != VALUE_NONE)
            graph_note(graph, "result %d is neither a tensor nor a number, and is left out", i);
    }
}

static void require_own_memory(const Program *program, const Weight *written) {
    FOR_EACH (source, program->sources) {
        const Node *node = (*source)->original;
        if (node->op == OP_weight && node->at->weight != written &&
            weights_overlap(written, node->at->weight))
            unsupported("the model writes to '%.300s', which shares memory with '%.300s'",
                        written->name, node->at->weight->name);
    }
}

/* Batch norm's counter, like its running statistics, is training's business and not the model's. */
static bool is_batch_counter(const Source *source, const Node *value) {
    return string_ends_with(source->name, "num_batches_tracked") && value->op == OP_add;
}

static void record_writes(Program *program) {
    Graph *graph = program->importer.graph;
    FOR_EACH (item, program->sources) {
        const Source *source = *item;
        Node *value = alias_read(source->memory);
        if (value == source->original || is_batch_counter(source, value))
            continue;
        if (source->original->op == OP_weight)
            require_own_memory(program, source->original->at->weight);
        graph_add_update(graph, source->original, value);
    }
}

static void check_live_nodes(Importer *importer) {
    Graph *graph = importer->graph;
    const bool *live = graph_live_nodes(importer->scratch, graph);
    dropout_check_masks(importer, live);
    FOR_EACH (statistic, importer->saved_statistics)
        if (live[(*statistic)->id])
            importer->model->training_only_layer = (*statistic)->layer;
}

static void import_program(Program *program, Json *root) {
    Importer *importer = &program->importer;
    Json *module = json_field(root, "graph_module"), *signature = json_field(module, "signature");
    Json *modules = json_find(module, "module_call_graph");
    program->graph = json_field(module, "graph");
    program->input_specs = json_field(signature, "input_specs");
    program->output_specs = json_field(signature, "output_specs");
    if (modules && json_count(modules))
        program->pytrees = json_find(json_item(modules, 0), "signature");
    importer->graph->layer = "";
    importer->scope = scope_create(importer, program->graph);
    operators_index(importer);
    bind_inputs(program, root);
    importer->shows_training = modes_show_training(importer->scratch, program->graph);
    importer->model->is_modeless = !modes_may_matter(importer->scratch, program->graph);
    import_nodes(importer, program->graph);
    bind_outputs(program);
    record_writes(program);
    check_live_nodes(importer);
}

void program_import(Arena *arena, Model *model, Json *root) {
    Arena *scratch = arena_create(arena);
    model->graph = graph_create(arena);
    Program program = {.importer = {.arena = arena,
                                    .scratch = scratch,
                                    .model = model,
                                    .graph = model->graph,
                                    .symbols = map_start(scratch),
                                    .counts = map_start(scratch),
                                    .ranges = map_start(scratch),
                                    .unrolled = map_start(scratch),
                                    .layers = map_start(scratch),
                                    .rewritten = map_start(scratch),
                                    .parts = map_start(scratch),
                                    .masks = map_start(scratch),
                                    .missing = map_start(scratch)},
                       .weights = map_start(scratch),
                       .subclasses = map_start(scratch),
                       .sources_by_name = map_start(scratch),
                       .tied = map_start(scratch),
                       .user_sources = map_start(scratch)};
    if (model->origin)
        program.importer.classes = model->origin->classes;
    FOR_EACH (weight, model->weights)
        index_weight(&program, (Weight *)*weight);
    import_program(&program, root);
    arena_free(scratch);
}

static Model *load_model(Arena *arena, const char *path, Layout layout) {
    Arena *scratch = arena_create(arena);
    Json *root = archive_read_json(scratch, layout.archive, layout.program);
    int64_t major = json_integer(json_field(json_field(root, "schema_version"), "major"));
    if (major != SCHEMA_MAJOR)
        unsupported("it has version %" PRId64 " of the export schema, and taper reads version %d, "
                    "which torch writes from 2.6 on",
                    major, SCHEMA_MAJOR);
    Json *version = json_find(root, "torch_version");
    Model *model = NEW(arena, Model);
    model->path = string_copy(arena, path);
    model->name = layout.name;
    model->stamp = archive_stamp(layout.archive);
    model->producer = version ? string_format(arena, "torch %.100s", json_text(version)) : "torch";
    state_dict_load(arena, scratch, &layout, model);
    program_import(arena, model, root);
    origin_attach(arena, &layout, model);
    arena_free(scratch);
    return model;
}

Model *pt2_load(Arena *arena, const char *path, const char *name) {
    Blame blame;
    blame_push(&blame, NULL, path);
    Model *model = load_model(arena, path, layout_open(arena, path, name));
    blame_pop(&blame);
    return model;
}

Models pt2_load_all(Arena *arena, const char *path) {
    Blame file, model;
    blame_push(&file, NULL, path);
    Layouts layouts = layout_open_all(arena, path);
    Models models = {0};
    FOR_EACH (layout, layouts) {
        blame_push(&model, "model", layouts.count > 1 ? layout->name : NULL);
        PUSH(arena, models, load_model(arena, path, *layout));
        blame_pop(&model);
    }
    blame_pop(&file);
    return models;
}

bool pt2_needs_name(Arena *arena, const char *path) {
    Blame blame;
    blame_push(&blame, NULL, path);
    Arena *scratch = arena_create(arena);
    bool needs = !layout_find(layout_open_all(scratch, path), NULL);
    arena_free(scratch);
    blame_pop(&blame);
    return needs;
}
