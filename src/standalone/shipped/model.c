/* The functions of the library's header. Each handle lives in an arena of its own. */
#include "model.h"

#include "graph/signature.h"
#include "standalone/shipped/bundle.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_THREADS = 1024 };

struct model_program {
    Arena *arena;
    _Atomic int64_t references; /* the caller's, and one for each instance */
    const Variant *variant;
    int threads;
    const Prepared *prepared; /* by method */
};

/* What an instance has for each method. */
typedef struct {
    const Graph *signature;
    Executor *executor;
    int64_t *sizes;
    Tensor *inputs, *outputs;
    Tensor *results; /* the outputs' shapes after a run */
    bool is_bound;
} Binding;

struct model_instance {
    Arena *arena;
    Pages *memory;
    Binding bindings[MODEL_METHOD_COUNT], *selected;
};

/* One call across the interface. */
typedef struct {
    const void *given; /* options, a program, a method, shapes or inputs */
    void *const *outputs;
    model_program *program;
    model_instance *instance;
    bool has_place; /* for the handle that it creates */
    Arena *arena;   /* freed when the call ends, unless a handle has taken it */
} Request;

static _Thread_local char last_error[ERROR_MESSAGE_BYTES];

const char *model_last_error(void) {
    return last_error;
}

const model_port *model_input(int index) {
    return model_method_input(0, index);
}

const model_port *model_output(int index) {
    return model_method_output(0, index);
}

static model_status status_of(ErrorKind kind) {
    switch (kind) {
    case ERROR_NONE: return MODEL_OK;
    case ERROR_INVALID: return MODEL_ERROR_INVALID;
    case ERROR_UNSUPPORTED: return MODEL_ERROR_UNSUPPORTED;
    case ERROR_IO: return MODEL_ERROR_IO;
    case ERROR_MEMORY: return MODEL_ERROR_MEMORY;
    default: return MODEL_ERROR_INTERNAL;
    }
}

static model_status serve(void (*body)(void *), Request *request) {
    Error error;
    if (!attempt(body, request, &error))
        memcpy(last_error, error.message, sizeof last_error);
    arena_free(request->arena);
    return status_of(error.kind);
}

static void require(bool given, const char *name) {
    if (!given)
        reject("the argument '%s' is NULL", name);
}

static const Variant *choose_variant(Arena *arena, const char *target) {
    CpuNeeds offered = cpu_offers();
    Text needs = text_start(arena);
    FOR_EACH (each, bundle.variants) {
        const Variant *variant = *each;
        if (target && !string_equal(target, variant->target))
            continue;
        if (cpu_meets(offered, variant->needs))
            return variant;
        text_add(&needs, "%s%s needs %s", needs.length ? ", and " : "", variant->target,
                 variant->about);
    }
    if (!needs.length)
        reject("the library was not compiled for the target '%.100s'", target);
    unsupported("this processor cannot run the library: %s", needs.chars);
}

static int parse_threads(const char *value) {
    char *end;
    long threads = strtol(value, &end, 10);
    if (*end || threads < 1 || threads > MOST_THREADS)
        reject("the option 'threads' takes a number from 1 to %d, not '%.100s'", MOST_THREADS,
               value);
    return (int)threads;
}

static void do_load(void *argument) {
    Request *request = argument;
    require(request->has_place, "program");
    const char *target = NULL, *weights = NULL;
    int threads = bundle.threads ? bundle.threads : pool_default_threads();
    for (const char *const *option = request->given; option && option[0]; option += 2) {
        if (!option[1])
            reject("the option '%.100s' has no value", option[0]);
        if (string_equal(option[0], "threads"))
            threads = parse_threads(option[1]);
        else if (string_equal(option[0], "target"))
            target = option[1];
        else if (string_equal(option[0], "weights"))
            weights = option[1];
        else
            reject("unknown option '%.100s'; the options are threads, target, weights", option[0]);
    }
    Arena *arena = request->arena = arena_create(NULL);
    model_program *program = NEW(arena, model_program);
    program->arena = arena;
    atomic_init(&program->references, 1);
    program->variant = choose_variant(arena, target);
    program->threads = threads;
    program->prepared = bundle_prepare(arena, program->variant, threads, weights);
    request->program = program;
    request->arena = NULL;
}

model_status model_program_create(const char *const *options, model_program **program) {
    Request request = {options, .has_place = program != NULL};
    model_status status = serve(do_load, &request);
    if (program)
        *program = request.program;
    return status;
}

static void drop_reference(void *handle) {
    model_program *program = handle;
    if (program && atomic_fetch_sub(&program->references, 1) == 1)
        arena_free(program->arena);
}

void model_program_free(model_program *program) {
    drop_reference(program);
}

const char *model_program_target(const model_program *program) {
    return program ? program->variant->target : NULL;
}

static void bind_shapes(model_instance *instance, Binding *binding, const int64_t *const *shapes) {
    const Graph *signature = binding->signature;
    binding->is_bound = false;
    for (int i = 0; i < signature->inputs.count; i++) {
        Tensor *input = &binding->inputs[i];
        *input = type_resolve(&signature->inputs.items[i].node->type, NULL);
        if (shapes && shapes[i])
            memcpy(input->shape, shapes[i], (size_t)input->rank * sizeof *input->shape);
    }
    signature_match(instance->arena, signature, signature->inputs.count, binding->inputs,
                    binding->sizes);
    executor_bind(binding->executor, instance->memory, binding->sizes);
    for (int i = 0; i < signature->outputs.count; i++)
        binding->outputs[i] = type_resolve(&signature->outputs.items[i].node->type, binding->sizes);
    binding->is_bound = true;
}

static void do_start(void *argument) {
    Request *request = argument;
    model_program *program = (model_program *)request->given; /* only its count changes */
    require(program, "program");
    require(request->has_place, "instance");
    Arena *arena = request->arena = arena_create(NULL);
    atomic_fetch_add(&program->references, 1);
    arena_defer(arena, drop_reference, program);
    model_instance *instance = NEW(arena, model_instance);
    *instance = (model_instance){arena, pages_in(arena), .selected = instance->bindings};
    Executor *executors[MODEL_METHOD_COUNT];
    for (int i = 0; i < MODEL_METHOD_COUNT; i++) {
        const BundledMethod *method = &program->variant->methods.items[i];
        const Graph *signature = method->signature;
        executors[i] = executor_create(arena, method->routine, program->prepared[i],
                                       program->threads, i ? executors : NULL);
        instance->bindings[i] =
            (Binding){signature,
                      executors[i],
                      NEW_ARRAY(arena, int64_t, signature->symbols.count),
                      NEW_ARRAY(arena, Tensor, signature->inputs.count),
                      NEW_ARRAY(arena, Tensor, signature->outputs.count),
                      .results = NEW_ARRAY(arena, Tensor, signature->outputs.count)};
        bind_shapes(instance, &instance->bindings[i], NULL);
    }
    request->instance = instance;
    request->arena = NULL;
}

model_status model_instance_create(const model_program *program, model_instance **instance) {
    Request request = {program, .has_place = instance != NULL};
    model_status status = serve(do_start, &request);
    if (instance)
        *instance = request.instance;
    return status;
}

void model_instance_free(model_instance *instance) {
    if (instance)
        arena_free(instance->arena);
}

static void do_select(void *argument) {
    const Request *request = argument;
    int method = *(const int *)request->given;
    require(request->instance, "instance");
    if (method < 0 || method >= MODEL_METHOD_COUNT)
        reject("there is no method %d; the library has %d", method, MODEL_METHOD_COUNT);
    request->instance->selected = &request->instance->bindings[method];
}

model_status model_instance_select(model_instance *instance, int method) {
    return serve(do_select, &(Request){&method, .instance = instance});
}

static void do_bind(void *argument) {
    Request *request = argument;
    require(request->instance, "instance");
    bind_shapes(request->instance, request->instance->selected, request->given);
}

model_status model_instance_bind(model_instance *instance, const int64_t *const *shapes) {
    return serve(do_bind, &(Request){shapes, .instance = instance});
}

const int64_t *model_instance_output_shape(const model_instance *instance, int index) {
    bool exists = instance && index >= 0 && index < instance->selected->signature->outputs.count;
    return exists ? instance->selected->outputs[index].shape : NULL;
}

const int64_t *model_instance_result_shape(const model_instance *instance, int index) {
    bool exists = model_instance_output_shape(instance, index);
    return exists ? instance->selected->results[index].shape : NULL;
}

static void take_array(Tensor *tensor, const void *data, const char *noun, const Port *port) {
    tensor->data = (void *)data;
    if (!data && tensor_count(tensor))
        reject("%s '%.300s' is NULL", noun, port->name);
    if ((uintptr_t)data % (uintptr_t)dtype_info[tensor->dtype].bytes)
        reject("%s '%.300s' is not aligned to %d bytes", noun, port->name,
               dtype_info[tensor->dtype].bytes);
}

static void do_run(void *argument) {
    const Request *request = argument;
    require(request->instance, "instance");
    Binding *binding = request->instance->selected;
    const Graph *signature = binding->signature;
    const void *const *inputs = request->given;
    if (!binding->is_bound)
        reject("the latest bind failed, so the shapes are not known");
    for (int i = 0; i < signature->inputs.count; i++) {
        require(inputs, "inputs");
        take_array(&binding->inputs[i], inputs[i], "input", &signature->inputs.items[i]);
    }
    for (int i = 0; i < signature->outputs.count; i++) {
        require(request->outputs, "outputs");
        Tensor *output = &binding->outputs[i];
        take_array(output, request->outputs[i], "output", &signature->outputs.items[i]);
        if (tensor_find_overlap(output, binding->inputs, signature->inputs.count) >= 0 ||
            tensor_find_overlap(output, binding->outputs, i) >= 0)
            reject("output '%.300s' overlaps another array", signature->outputs.items[i].name);
    }
    /* Another method's bind may have moved the working memory. */
    executor_bind(binding->executor, request->instance->memory, binding->sizes);
    executor_run(binding->executor, binding->inputs, binding->outputs, NULL);
    for (int i = 0; i < signature->outputs.count; i++)
        type_settle(&signature->outputs.items[i].node->type, executor_sizes(binding->executor),
                    &binding->results[i]);
}

model_status model_instance_run(model_instance *instance, const void *const *inputs,
                                void *const *outputs) {
    return serve(do_run, &(Request){inputs, outputs, .instance = instance});
}

static void do_reset(void *argument) {
    const Request *request = argument;
    require(request->instance, "instance");
    for (int i = 0; i < MODEL_METHOD_COUNT; i++)
        executor_reset(request->instance->bindings[i].executor);
}

model_status model_instance_reset(model_instance *instance) {
    return serve(do_reset, &(Request){.instance = instance});
}
