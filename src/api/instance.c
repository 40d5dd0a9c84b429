#include "api/api.h"

#include "base/integer.h"

#include <string.h>

struct taper_instance {
    Handle handle;
    const taper_model *whole;
    Instance *const *instances; /* by method */
    const taper_model *model;   /* the selected method, */
    Instance *instance;         /* and its instance */
    bool is_specialized;
    DLDevice device;
    Tensor *inputs, *outputs; /* of the call in progress */
    OnDevice on_device;       /* and where they are */
    Tensor *results;          /* the outputs of the last run that succeeded, */
    int result_count;         /* or none */
    /* The shapes that a bind handed out. A run leaves them alone, so that outputs which were sized
     * for other inputs are refused and not overrun. */
    Tensor *described;
    Tensor **described_by_method;
};

typedef struct {
    Call call;
    const taper_program *program;
    taper_instance **result;
} Start;

static void select_method(taper_instance *instance, int method) {
    instance->model = taper_model_method(instance->whole, method);
    instance->instance = instance->instances[method];
    instance->described = instance->described_by_method[method];
}

static void start(void *argument) {
    Start *given = argument;
    REQUIRE(given->program, "program");
    REQUIRE(given->result, "instance");
    taper_instance *instance = api_create_handle(&given->call, sizeof *instance);
    Arena *arena = instance->handle.arena;
    handle_depend(&instance->handle, &given->program->handle);
    const taper_model *whole = instance->whole = given->program->model;
    int count = whole->methods.each.count;
    instance->is_specialized = given->program->is_specialized;
    instance->device = taper_program_device(given->program);
    instance->instances = instances_create(arena, given->program->programs, count);
    instance->described_by_method = NEW_ARRAY(arena, Tensor *, count);
    int64_t most_inputs = 0, most_outputs = 0;
    for (int i = 0; i < count; i++) {
        const taper_model *method = taper_model_method(whole, i);
        most_inputs = max_int(most_inputs, taper_model_input_count(method));
        most_outputs = max_int(most_outputs, taper_model_output_count(method));
        instance->described_by_method[i] =
            NEW_ARRAY(arena, Tensor, taper_model_output_count(method));
    }
    instance->inputs = NEW_ARRAY(arena, Tensor, most_inputs);
    instance->outputs = NEW_ARRAY(arena, Tensor, most_outputs);
    instance->on_device.inputs = NEW_ARRAY(arena, bool, most_inputs);
    instance->on_device.outputs = NEW_ARRAY(arena, bool, most_outputs);
    instance->results = NEW_ARRAY(arena, Tensor, most_outputs);
    select_method(instance, 0);
}

taper_status taper_instance_create(const taper_program *program, taper_instance **instance) {
    Start given = {{.file = program ? program->model->path : NULL}, program, instance};
    taper_status status = api_call(&given.call, start);
    if (instance)
        *instance = (taper_instance *)given.call.created;
    return status;
}

static void wait_for_runs(void *instance) {
    instance_wait(((taper_instance *)instance)->instance);
}

void taper_instance_free(taper_instance *instance) {
    Error ignored;
    if (instance)
        attempt(wait_for_runs, instance, &ignored);
    handle_release(instance);
}

typedef struct {
    Call call;
    taper_instance *instance;
    const DLTensor *inputs, *outputs;
    int input_count, output_count;
    const char *method;
    bool enqueues;
    void *stream;
} Use;

static taper_status use_instance(Use given, void (*body)(void *)) {
    given.call.file = given.instance ? given.instance->model->path : NULL;
    return api_call(&given.call, body);
}

static void select_by_name(void *argument) {
    Use *given = argument;
    REQUIRE(given->instance, "instance");
    REQUIRE(given->method, "method");
    const Methods *methods = &given->instance->whole->methods;
    for (int i = 0; i < methods->each.count; i++) {
        if (string_equal(methods->each.items[i].model->name, given->method)) {
            select_method(given->instance, i);
            return;
        }
    }
    Arena *scratch = api_scratch(&given->call);
    const char **names = NEW_ARRAY(scratch, const char *, methods->each.count);
    for (int i = 0; i < methods->each.count; i++)
        names[i] = methods->each.items[i].model->name;
    reject_model_name(scratch, given->method, methods->each.count, names);
}

taper_status taper_instance_select(taper_instance *instance, const char *method) {
    return use_instance((Use){.instance = instance, .method = method}, select_by_name);
}

static void check_count(const char *noun, const DLTensor *tensors, int count, int expected) {
    if (count != expected)
        reject("expected %d %s, got %d", expected, noun, count);
    if (count)
        REQUIRE(tensors, noun);
}

static void bind_converted(void *argument) {
    const Use *given = argument;
    taper_instance *instance = given->instance;
    instance_bind(instance->instance, given->input_count, instance->inputs, instance->outputs);
}

static void bind_inputs(Use *given, bool with_data) {
    taper_instance *instance = given->instance;
    REQUIRE(instance, "instance");
    check_count("inputs", given->inputs, given->input_count,
                taper_model_input_count(instance->model));
    check_count("outputs", given->outputs, given->output_count,
                taper_model_output_count(instance->model));
    for (int i = 0; i < given->input_count; i++) {
        Blame blame;
        blame_push(&blame, "input", instance->model->inputs[i].name);
        const DLTensor *input = &given->inputs[i];
        instance->inputs[i] =
            with_data ? dlpack_view_on(input, instance->device) : dlpack_describe(input);
        instance->on_device.inputs[i] = input->device.device_type != kDLCPU;
        blame_pop(&blame);
    }
    Error error;
    if (attempt(bind_converted, given, &error))
        return;
    const Model *model = instance->model->model;
    if (error.kind == ERROR_INVALID && !instance->is_specialized && !model->manifest)
        /* It says what would help. */
        require_sizes(api_scratch(&given->call), model->graph, given->input_count, instance->inputs,
                      false);
    fail_again(&error);
}

static void bind_shapes(void *argument) {
    bind_inputs(argument, false);
}

static bool any_of(const bool *flags, int count) {
    return memchr(flags, true, (size_t)count);
}

taper_status taper_instance_bind(taper_instance *instance, const DLTensor *inputs, int input_count,
                                 DLTensor *outputs, int output_count) {
    taper_status status = use_instance(
        (Use){{0}, instance, inputs, outputs, input_count, .output_count = output_count},
        bind_shapes);
    bool is_on_gpu = status == TAPER_OK && any_of(instance->on_device.inputs, input_count);
    for (int i = 0; status == TAPER_OK && i < output_count; i++) {
        Tensor *described = &instance->described[i];
        *described = instance->outputs[i];
        outputs[i] = (DLTensor){.data = outputs[i].data,
                                .device = is_on_gpu ? instance->device : (DLDevice){kDLCPU, 0},
                                .ndim = described->rank,
                                .dtype = dlpack_dtype(described->dtype),
                                .shape = described->shape};
    }
    return status;
}

static void check_apart(const Tensor *output, const char *noun, const taper_port *ports,
                        const Tensor *others, int count) {
    int other = tensor_find_overlap(output, others, count);
    if (other >= 0)
        reject("it overlaps the %s '%.300s'", noun, ports[other].name);
}

static void take_output(Use *given, int index) {
    taper_instance *instance = given->instance;
    Tensor *expected = &instance->outputs[index];
    Tensor output = dlpack_view_on(&given->outputs[index], instance->device);
    instance->on_device.outputs[index] = given->outputs[index].device.device_type != kDLCPU;
    if (output.dtype != expected->dtype || output.rank != expected->rank ||
        memcmp(output.shape, expected->shape, (size_t)output.rank * sizeof(int64_t)) != 0) {
        Arena *scratch = api_scratch(&given->call);
        reject("expected %s for these inputs, got %s", tensor_describe(scratch, expected),
               tensor_describe(scratch, &output));
    }
    check_apart(&output, "input", instance->model->inputs, instance->inputs, given->input_count);
    check_apart(&output, "output", instance->model->outputs, instance->outputs, index);
    expected->data = output.data;
}

static void check_written_input(const Use *given, int index) {
    const Tensor *inputs = given->instance->inputs;
    const taper_port *ports = given->instance->model->inputs;
    int next = index + 1;
    Blame blame;
    blame_push(&blame, "the model writes to its input", ports[index].name);
    check_apart(&inputs[index], "input", ports, inputs, index);
    check_apart(&inputs[index], "input", ports + next, inputs + next, given->input_count - next);
    blame_pop(&blame);
}

static void run_bound(const Use *given) {
    taper_instance *instance = given->instance;
    OnDevice *on_device = &instance->on_device;
    bool takes_stream = given->enqueues ? instance->device.device_type != kDLCPU
                                        : any_of(on_device->inputs, given->input_count) ||
                                              any_of(on_device->outputs, given->output_count);
    if (!takes_stream) {
        instance_run(instance->instance, instance->inputs, instance->outputs, NULL);
        return;
    }
    on_device->stream = given->stream;
    instance_enqueue(instance->instance, instance->inputs, instance->outputs, on_device);
    if (!given->enqueues)
        instance_wait(instance->instance);
}

static void run(void *argument) {
    Use *given = argument;
    taper_instance *instance = given->instance;
    bind_inputs(given, true);
    FOR_EACH (update, instance->model->model->graph->input_updates)
        check_written_input(given, (int)update->target->at->input.index);
    for (int i = 0; i < given->output_count; i++) {
        Blame blame;
        blame_push(&blame, "output", instance->model->outputs[i].name);
        take_output(given, i);
        blame_pop(&blame);
    }
    run_bound(given);
    instance->result_count = given->output_count;
    memcpy(instance->results, instance->outputs, (size_t)given->output_count * sizeof(Tensor));
    instance_settle(instance->instance, instance->results);
}

const int64_t *taper_instance_result_shape(const taper_instance *instance, int index) {
    bool exists = instance && index >= 0 && index < instance->result_count;
    return exists ? instance->results[index].shape : NULL;
}

taper_status taper_instance_run(taper_instance *instance, const DLTensor *inputs, int input_count,
                                const DLTensor *outputs, int output_count) {
    return use_instance(
        (Use){{0}, instance, inputs, outputs, input_count, .output_count = output_count}, run);
}

taper_status taper_instance_enqueue(taper_instance *instance, const DLTensor *inputs,
                                    int input_count, const DLTensor *outputs, int output_count,
                                    void *stream) {
    return use_instance(
        (Use){{0}, instance, inputs, outputs, input_count, output_count, NULL, true, stream}, run);
}

static void wait_for_given(void *argument) {
    const Use *given = argument;
    REQUIRE(given->instance, "instance");
    wait_for_runs(given->instance);
}

taper_status taper_instance_wait(taper_instance *instance) {
    return use_instance((Use){.instance = instance}, wait_for_given);
}

static void reset(void *argument) {
    const Use *given = argument;
    REQUIRE(given->instance, "instance");
    for (int i = 0; i < given->instance->whole->methods.each.count; i++)
        instance_reset(given->instance->instances[i]);
}

taper_status taper_instance_reset(taper_instance *instance) {
    return use_instance((Use){.instance = instance}, reset);
}
