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

typedef struct {
    Call call;
    ModelReader *read;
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
    model->model = given->read(arena, model->path, given->name);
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
    taper_constant *constants = NEW_ARRAY(arena, taper_constant, graph->constants.count);
    model->constants = constants;
    FOR_EACH (constant, graph->constants)
        *constants++ = (taper_constant){constant->name, constant->position, constant->value};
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
