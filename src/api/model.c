#include "api/api.h"
#include "graph/signature.h"
#include "passes/passes.h"
#include "program/library.h"
#include "program/manifest.h"

static taper_port *describe_ports(Arena *arena, const Port *ports, int count) {
    taper_port *described = NEW_ARRAY(arena, taper_port, count);
    for (int i = 0; i < count; i++) {
        const Type *type = &ports[i].node->type;
        Tensor *example = NEW(arena, Tensor);
        *example = type_resolve(type, NULL);
        int64_t *shape = NEW_ARRAY(arena, int64_t, example->rank);
        for (int axis = 0; axis < example->rank; axis++)
            shape[axis] =
                expr_is_fixed(type->shape.dim[axis]) ? example->shape[axis] : TAPER_DYNAMIC;
        described[i] = (taper_port){
            ports[i].name, dlpack_dtype(type->dtype), example->rank, shape, example->shape, 0};
    }
    return described;
}

/* As a model alone. */
static void describe(Arena *arena, taper_model *model) {
    model_require_complete(arena, model->model);
    const Graph *graph = model->model->graph;
    taper_port *inputs = describe_ports(arena, graph->inputs.items, graph->inputs.count);
    FOR_EACH (update, graph->input_updates)
        inputs[update->target->at->input.index].is_written = 1;
    model->inputs = inputs;
    model->outputs = describe_ports(arena, graph->outputs.items, graph->outputs.count);
    const Manifest *manifest = model->model->manifest;
    model->has_state = manifest ? manifest->has_state : graph_has_state(arena, graph);
    model->carries_state = model->has_state && (manifest || graph_carries_state(arena, graph));
    model->has_state |= !manifest && graph_draws(arena, graph);
    taper_constant *constants = NEW_ARRAY(arena, taper_constant, graph->constants.count);
    model->constants = constants;
    FOR_EACH (constant, graph->constants)
        *constants++ = (taper_constant){constant->name, constant->position, constant->value};
    model->methods = method_alone(arena, model->model, graph);
    model->described = model;
}

static void describe_all(Arena *arena, taper_model *model, Models models) {
    taper_model *each = NEW_ARRAY(arena, taper_model, models.count);
    for (int i = 0; i < models.count; i++) {
        each[i] = (taper_model){{.owner = &model->handle}, model->path, .model = models.items[i]};
        describe(arena, &each[i]);
        model->has_state |= each[i].has_state;
        model->carries_state |= each[i].carries_state;
    }
    model->described = each;
    model->model = each->model;
    model->inputs = each->inputs;
    model->outputs = each->outputs;
    model->constants = each->constants;
    Blame blame;
    blame_push(&blame, NULL, model->path);
    model->methods = methods_join(arena, models);
    blame_pop(&blame);
    FOR_EACH (method, model->methods.each)
        model->carries_state |= method->shares_state;
    model->has_state |= model->carries_state;
}

typedef struct {
    Call call;
    ModelReader *read; /* or NULL for all the models */
    const char *path, *name;
    taper_model **result;
} Load;

static void load(void *argument) {
    Load *given = argument;
    REQUIRE(given->path, "path");
    REQUIRE(given->result, "model");
    taper_model *model = api_create_handle(&given->call, sizeof *model);
    Arena *arena = model->handle.arena;
    model->path = string_copy(arena, given->path);
    if (!given->read) {
        describe_all(arena, model, model_load_all(arena, model->path));
        return;
    }
    model->model = given->read(arena, model->path, given->name);
    describe(arena, model);
}

taper_status model_open(ModelReader *read, const char *path, const char *name,
                        taper_model **model) {
    Load given = {{0}, read, path, name, model}; /* the reader names the file itself */
    taper_status status = api_call(&given.call, load);
    if (model)
        *model = (taper_model *)given.call.created;
    return status;
}

taper_status taper_model_load(const char *path, taper_model **model) {
    return model_open(model_load_any, path, NULL, model);
}

taper_status taper_model_load_named(const char *path, const char *name, taper_model **model) {
    return model_open(model_load_any, path, name, model);
}

taper_status taper_model_load_all(const char *path, taper_model **model) {
    return model_open(NULL, path, NULL, model);
}

void require_one_graph(const taper_model *model) {
    model_require_nodes(model->model);
    if (model->methods.each.count > 1)
        reject("this takes one model, and was given %d together; pass one from taper_model_method",
               model->methods.each.count);
}

const taper_model *taper_model_method(const taper_model *model, int index) {
    bool exists = model && index >= 0 && index < model->methods.each.count;
    return exists ? &model->described[index] : NULL;
}

const char *taper_model_name(const taper_model *model) {
    return model ? model->model->name : NULL;
}

void taper_model_free(taper_model *model) {
    handle_release(model);
}

int taper_model_input_count(const taper_model *model) {
    return model ? model->model->graph->inputs.count : 0;
}

int taper_model_output_count(const taper_model *model) {
    return model ? model->model->graph->outputs.count : 0;
}

const taper_port *taper_model_input(const taper_model *model, int index) {
    return index >= 0 && index < taper_model_input_count(model) ? &model->inputs[index] : NULL;
}

const taper_port *taper_model_output(const taper_model *model, int index) {
    return index >= 0 && index < taper_model_output_count(model) ? &model->outputs[index] : NULL;
}

const taper_constant *taper_model_constant(const taper_model *model, int index) {
    bool exists = model && index >= 0 && index < model->model->graph->constants.count;
    return exists ? &model->constants[index] : NULL;
}

int taper_model_has_state(const taper_model *model) {
    return model && model->has_state;
}

int taper_model_carries_state(const taper_model *model) {
    return model && model->carries_state;
}
