/* A program's signature and weights. Its calls come from the files in export/. */
#include "pt2/export.h"

#include "graph/rewrite.h"
#include "pt2/export/trainable.h"
#include "pt2/package.h"

#include <string.h>

enum { SCHEMA_MAJOR = 8, SCHEMA_MINOR = 14, ATEN_OPSET = 10 };

/* An input or output of the program: an item, or else the literal that the source file has. */
typedef struct {
    Item *item;
    Json *literal, *spec;
} Slot;
typedef LIST(Slot) Slots;

/* The new value of a weight that is no buffer, and so is written in place, after all else. */
typedef struct {
    Item *target, *value;
} Write;

typedef struct {
    Arena *arena;
    Listing listing;
    Json *source, *source_module; /* the model's own program */
    Slots inputs, outputs;
    LIST(Write) writes;
    int *places; /* of each of the graph's inputs in `inputs` */
    bool was_on_cpu;
    const Weight *const *state; /* if not NULL, what to write for each of the model's weights */
    int state_items;            /* the first items are those, and stay even if nothing reads them */
} Export;

static Json *source_specs(const Export *export, const char *key) {
    return json_field(json_field(export->source_module, "signature"), key);
}

static Json *spec_of(Arena *arena, const char *kind, Json *argument) {
    return json_pair(arena, kind, json_pair(arena, "arg", argument));
}

/* In the source's order, which is that of the loaded module's parameters(). */
static void list_state(Export *export, const Model *model) {
    Listing *listing = &export->listing;
    Map by_name = map_start(export->arena);
    Map complex_weights = complex_weights_of(export->arena, export->source);
    FOR_EACH (weight, model->weights)
        map_put(&by_name, (*weight)->name, (void *)weight);
    Json *specs = source_specs(export, "input_specs");
    for (int i = 0; i < json_count(specs); i++) {
        const char *kind;
        Json *spec = json_union(json_item(specs, i), &kind);
        Json *name = json_find(spec, string_format(export->arena, "%s_name", kind));
        const Weight *const *weight = name ? map_get(&by_name, json_text(name)) : NULL;
        if (!weight)
            continue;
        Node *node = op_weight(listing->graph, *weight);
        spell_weight_as(listing, node, export->state[weight - model->weights.items]);
        if (map_get(&complex_weights, json_text(name)))
            spell_as(listing, node, spell_pairs_of(listing, spelled(listing, node)));
    }
    export->state_items = listing->items.count;
}

static void list_inputs(Export *export) {
    Listing *listing = &export->listing;
    Json *specs = source_specs(export, "input_specs");
    Json *graph = json_field(export->source_module, "graph");
    export->places = NEW_ARRAY(export->arena, int, listing->graph->inputs.count);
    for (int i = 0; i < json_count(specs); i++) {
        Slot slot = {NULL, json_item(json_field(graph, "inputs"), i), json_item(specs, i)};
        if (!json_find(slot.spec, "user_input") && !json_find(slot.spec, "constant_input"))
            continue;
        const char *name = record_tensor_name(slot.literal);
        Json *number = json_find(json_find(slot.literal, "as_sym_int"), "as_name");
        if (number) {
            ensure(listing->inputs.count < listing->graph->inputs.count);
            const Node *node = listing->graph->inputs.items[listing->inputs.count].node;
            export->places[listing->inputs.count] = export->inputs.count;
            slot.item = listing_input(listing, json_text(number), node->type);
            slot.item->is_size = true;
            slot.item->size = extent_of(node, 0);
            PUSH(export->arena, listing->inputs, slot.item);
        } else if (name) {
            ensure(listing->inputs.count < listing->graph->inputs.count);
            const Node *node = listing->graph->inputs.items[listing->inputs.count].node;
            Json *meta = json_field(json_field(graph, "tensor_values"), name);
            export->was_on_cpu &=
                string_equal(json_text_at(json_field(meta, "device"), "type"), "cpu");
            export->places[listing->inputs.count] = export->inputs.count;
            slot.item = listing_input(listing, name, node->type);
            slot.spec = spec_of(export->arena, "user_input", item_record(export->arena, slot.item));
            spell_as(listing, node,
                     meta_is_complex(meta) ? spell_pairs_of(listing, slot.item) : slot.item);
            PUSH(export->arena, listing->inputs, slot.item);
        }
        PUSH(export->arena, export->inputs, slot);
    }
    ensure(listing->inputs.count == listing->graph->inputs.count);
}

/* In order, so that spelling a node never has far to go for its inputs. */
static void list_nodes(Export *export) {
    const Graph *graph = export->listing.graph;
    int count = graph->nodes.count;
    for (int id = 0; id < count; id++)
        spelled(&export->listing, graph->nodes.items[id]);
}

/* PyTorch writes new state over the old after the run, which a view of the old would show. */
static Item *result_of(Listing *listing, Node *node) {
    const Node *base = node;
    while (is_view(base->op) || base->op == OP_detach || base->op == OP_surrogate ||
           base->op == OP_dropout)
        base = base->inputs[0];
    bool is_written = base->op == OP_input
                          ? graph_writes_input(listing->graph, (int)base->at->input.index)
                          : is_updated(base);
    return is_written ? spelled_copy(listing, node) : spelled(listing, node);
}

static Json *named_spec(Arena *arena, const char *kind, const char *key, const Item *item,
                        const char *name) {
    Json *spec = spec_of(arena, kind, json_pair(arena, "name", json_of_text(arena, item->name)));
    json_set(json_field(spec, kind), key, json_of_text(arena, name));
    return spec;
}

static void list_updates(Export *export, Updates updates, Items *results) {
    Listing *listing = &export->listing;
    FOR_EACH (update, updates) {
        Item *target = spelled(listing, update->target), *value = result_of(listing, update->value);
        if (target->call) /* which gives its pairs */
            unsupported("the model writes to a complex input or buffer; keep it as the real tensor "
                        "that torch.view_as_real gives");
        if (target->weight && target->weight->role != WEIGHT_BUFFER) {
            PUSH(export->arena, export->writes, (Write){target, value});
            continue;
        }
        if (!value->call) /* PyTorch tells updates apart by the calls that give them */
            value = spelled_copy(listing, update->value);
        FOR_EACH (earlier, export->outputs)
            value = earlier->item == value ? spelled_copy(listing, update->value) : value;
        PUSH(export->arena, *results, target);
        Json *spec = target->weight ? named_spec(export->arena, "buffer_mutation", "buffer_name",
                                                 value, target->weight->name)
                                    : named_spec(export->arena, "user_input_mutation",
                                                 "user_input_name", value, target->name);
        PUSH(export->arena, export->outputs, (Slot){value, NULL, spec});
    }
}

static void list_assertions(Listing *listing, Items *results) {
    FOR_EACH (assertion, listing->graph->assertions) {
        listing->graph->layer = assertion->layer;
        Given given[] = {NODE("self", op_unary(OP_bit_not, assertion->violated)),
                         WORD("assert_msg", assertion->message)};
        PUSH(listing->arena, *results,
             listing_void_call(listing, "aten._assert_async.msg", COUNT_OF(given), given));
    }
    listing->graph->layer = "";
}

static _Noreturn void refuse_outputs(void) {
    unsupported("the model has a kind of output that torch.export does not write");
}

/* A number that the source returns is a tensor in the graph, and here is a number again unless it
 * depends on data. */
static void list_outputs(Export *export) {
    Listing *listing = &export->listing;
    const Graph *graph = listing->graph;
    Json *specs = source_specs(export, "output_specs");
    Json *outputs = json_field(json_field(export->source_module, "graph"), "outputs");
    Json *metas = json_field(json_field(export->source_module, "graph"), "tensor_values");
    int next = 0;
    for (int i = 0; i < json_count(specs); i++) {
        Slot slot = {NULL, json_item(outputs, i), json_item(specs, i)};
        if (!json_find(slot.spec, "user_output"))
            continue;
        const char *tag;
        json_union(slot.literal, &tag);
        if (string_equal(tag, "as_tensor") || string_starts_with(tag, "as_sym_")) {
            if (next >= graph->outputs.count)
                refuse_outputs();
            Node *node = graph->outputs.items[next++].node;
            slot.item = node->op == OP_extent && string_equal(tag, "as_sym_int")
                            ? listing_size(listing, node->at->extent)
                            : result_of(listing, node);
            const char *name = record_tensor_name(slot.literal);
            if (name && meta_is_complex(json_find(metas, name)))
                slot.item = spell_as_complex(listing, slot.item);
            slot.spec =
                spec_of(export->arena, "user_output", item_record(export->arena, slot.item));
        } else {
            next += string_equal(tag, "as_int") || string_equal(tag, "as_float") ||
                    string_equal(tag, "as_bool");
        }
        PUSH(export->arena, export->outputs, slot);
    }
    if (next != graph->outputs.count)
        refuse_outputs();
}

static void add_slot(Arena *arena, Json *ports, Json *specs, const Slot *slot) {
    json_append(ports, slot->item ? item_record(arena, slot->item) : slot->literal);
    json_append(specs, slot->spec);
}

static Json *weight_spec(Arena *arena, const Item *item) {
    static const char *const kinds[] = {"parameter", "buffer", "tensor_constant"};
    const char *kind = kinds[item->weight->role];
    Json *spec =
        named_spec(arena, kind, string_format(arena, "%s_name", kind), item, item->weight->name);
    if (item->weight->role == WEIGHT_BUFFER)
        json_set(json_field(spec, kind), "persistent",
                 json_of_bool(arena, !item->weight->unlisted));
    return spec;
}

/* Lists the body's inputs and outputs, and adds the weights that it reads to the package. */
static Json *add_ports(Export *export, Json *body, const bool *used, Package *package) {
    Arena *arena = export->arena;
    Json *input_specs = json_empty_array(arena), *output_specs = json_empty_array(arena);
    Slots inputs = {0};
    for (WeightRole role = WEIGHT_PARAMETER; role <= WEIGHT_CONSTANT; role++) {
        FOR_EACH (each, export->listing.items) {
            Item *item = *each;
            bool is_state = item->id < export->state_items;
            if (!item->weight || item->weight->role != role || !(is_state || used[item->id]))
                continue;
            PUSH(arena, inputs, (Slot){item, NULL, weight_spec(arena, item)});
            if (!is_state)
                PUSH(arena, package->weights, item->weight);
        }
    }
    FOR_EACH (slot, export->inputs)
        PUSH(arena, inputs, *slot);
    FOR_EACH (slot, inputs) {
        add_slot(arena, json_field(body, "inputs"), input_specs, slot);
        if (slot->item)
            body_describe(arena, body, slot->item);
    }
    FOR_EACH (slot, export->outputs)
        add_slot(arena, json_field(body, "outputs"), output_specs, slot);
    Json *signature = json_pair(arena, "input_specs", input_specs);
    json_set(signature, "output_specs", output_specs);
    return signature;
}

/* The source's own come too, since taper may not have been able to read them all. */
static Json *guards_of(const Export *export, const Graph *graph) {
    Arena *arena = export->arena;
    Json *own = json_find(export->source, "guards_code");
    Json *codes = own ? json_copy(arena, own) : json_empty_array(arena);
    FOR_EACH (guard, graph->guards) {
        if (expr_has_count(guard->value)) /* it is an assertion beside its last count */
            continue;
        Json *code = json_of_text(arena, guard_code(arena, graph, guard, export->places));
        bool is_new = true;
        for (int i = 0; i < json_count(codes); i++)
            is_new &= !json_same(json_item(codes, i), code);
        if (is_new)
            json_append(codes, code);
    }
    return codes;
}

static Json *program_of(const Export *export, Json *body, Json *signature) {
    Arena *arena = export->arena;
    Json *module = json_pair(arena, "graph", body), *calls = json_empty_array(arena);
    json_set(module, "signature", signature);
    json_append(calls, json_item(json_field(export->source_module, "module_call_graph"), 0));
    json_set(module, "module_call_graph", calls);
    /* The names of a named tuple's fields, which the nesting of inputs and outputs may need. */
    Json *tuples = json_find(export->source_module, "treespec_namedtuple_fields");
    if (tuples)
        json_set(module, "treespec_namedtuple_fields", tuples);

    Json *program = json_pair(arena, "graph_module", module), *verifiers = json_empty_array(arena);
    Json *version = json_pair(arena, "major", json_of_integer(arena, SCHEMA_MAJOR));
    json_set(version, "minor", json_of_integer(arena, SCHEMA_MINOR));
    json_set(program, "schema_version", version);
    json_set(program, "opset_version",
             json_pair(arena, "aten", json_of_integer(arena, ATEN_OPSET)));
    json_append(verifiers, json_of_text(arena, "TRAINING"));
    json_set(program, "verifiers", verifiers);
    if (json_find(export->source, "torch_version"))
        json_set(program, "torch_version", json_find(export->source, "torch_version"));
    json_set(program, "range_constraints", ranges_record(arena, export->listing.graph));
    json_set(program, "guards_code", guards_of(export, export->listing.graph));
    return program;
}

/* The reader checks each recorded type, so it finds most slips in spelling before a user does. */
static Model *read_back(Arena *arena, const Model *model, const Package *package) {
    Model written = {.path = model->path};
    FOR_EACH (weight, package->weights)
        PUSH(arena, written.weights, *weight);
    Model *again = origin_reimport(arena, &written, package->program);
    const Missing *missing = again->missing.items;
    if (again->missing.count)
        fail_with(ERROR_INTERNAL, "layer '%.200s': %.200s was written wrongly: %.400s",
                  missing->first_layer, missing->name,
                  missing->reason ? missing->reason : "it is unknown");
    return again;
}

/* The export has its arena, listing and source, and perhaps its state. */
static Package assemble(Export *export, const Model *model, Model **written) {
    Arena *arena = export->arena;
    Listing *listing = &export->listing;
    Blame file, step;
    blame_push(&file, NULL, model->path);
    blame_push(&step, NULL, "it cannot be written");
    export->was_on_cpu = true;
    export->source_module = json_field(export->source, "graph_module");
    listing->modules = modules_read(arena, json_field(export->source_module, "graph"));
    if (export->state)
        list_state(export, model);
    Items results = {0};
    list_inputs(export);
    counts_take_guards(listing);
    list_nodes(export);
    counts_list_waivers(listing, &results);
    list_assertions(listing, &results);
    list_updates(export, listing->graph->updates, &results);
    list_updates(export, listing->graph->input_updates, &results);
    list_outputs(export);
    FOR_EACH (write, export->writes)
        PUSH(arena, results, spell_untracked_write(listing, write->target, write->value));
    FOR_EACH (slot, export->outputs)
        if (slot->item)
            PUSH(arena, results, slot->item);

    /* The example's pickle names its device, and PyTorch would go looking for that. */
    Package package = {.samples = export->was_on_cpu ? model->origin->samples : NULL,
                       .extras = model->origin->extras};
    for (int i = 0; export->state && i < model->weights.count; i++)
        PUSH(arena, package.weights, export->state[i]);
    bool *used = NEW_ARRAY(arena, bool, listing->items.count);
    Json *body = listing_body(listing, results, used);
    package.program = program_of(export, body, add_ports(export, body, used, &package));
    *written = read_back(arena, model, &package);
    blame_pop(&step);
    blame_pop(&file);
    return package;
}

static Package prepare(Arena *arena, const Model *model, const Graph *graph, Model **written) {
    model_require_complete(arena, model);
    Export export = {arena, listing_start(arena, graph_copy(arena, graph, NULL, NULL)),
                     .source = origin_program(arena, model)};
    return assemble(&export, model, written);
}

Package export_trainable(Arena *arena, const Model *model, Json *source,
                         const Weight *const *state) {
    Export export = {arena, listing_start_trainable(arena, model), source, .state = state};
    Model *written;
    return assemble(&export, model, &written);
}

void pt2_export(Arena *arena, const char *path, const Model *model, const Graph *graph,
                const ModelMetadata *metadata) {
    pt2_export_all(arena, path, (Models){.items = &model, .count = 1}, &graph, metadata,
                   (LastStep){0});
}

void pt2_export_all(Arena *arena, const char *path, Models models, const Graph *const *graphs,
                    const ModelMetadata *metadata, LastStep last_step) {
    Arena *scratch = arena_create(arena);
    Package *packages = NEW_ARRAY(scratch, Package, models.count);
    for (int i = 0; i < models.count; i++) {
        const char *name = models.count > 1 ? models.items[i]->name : NULL;
        if (name && strpbrk(name, "/\\"))
            unsupported("%s: the model '%.100s' might unpack outside its folder; give it a name "
                        "without slashes",
                        models.items[i]->path, name);
        Model *written;
        packages[i] = prepare(scratch, models.items[i], graphs[i], &written);
        packages[i].name = name;
    }
    packages->metadata = metadata;
    packages->last_step = last_step;
    package_write(scratch, path, models.count, packages);
    arena_free(scratch);
}

Model *pt2_as_exported(Arena *arena, const Model *model, const Graph *graph) {
    Model *written;
    prepare(arena, model, graph, &written);
    return written;
}
