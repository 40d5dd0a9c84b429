/* Binds a program to input shapes, and runs its steps. */
#include "compile/on_gpu.h"

#include "base/clock.h"
#include "graph/signature.h"

#include <string.h>

/* Keeps two threads' arguments off one cache line. */
enum { ARGUMENT_GAP = 16 };

typedef struct {
    char *start;
    int64_t thread_stride; /* between the copies of a local buffer */
} Address;

struct Instance {
    Arena *arena;
    const Program *program;
    const Plan *plan;
    Workspace *workspace;
    bool shares_workspace;
    GpuInstance *on_gpu; /* if not NULL, it does all but match the inputs */
    Pool *pool;
    Address *addresses; /* by buffer id */
    LIST(const Buffer *) ports;
    Block *blocks;
    BoundStep *bound_steps;
    void **arguments;
    const char *bound; /* where the memory was when `sizes` were bound; NULL if none are */
    int64_t *sizes, *wanted_sizes;
    double *seconds; /* of the run in hand, by step; or NULL */
};

static void place(Instance *instance, const Buffers *buffers, Pages *pages, const char *purpose) {
    int threads = instance->program->build->options.threads;
    pages_reserve(pages, plan_layout(buffers, instance->sizes, threads, instance->blocks), purpose);
    for (int i = 0; i < buffers->count; i++) {
        const Buffer *buffer = buffers->items[i];
        instance->addresses[buffer->id] =
            (Address){pages->start + instance->blocks[i].offset,
                      buffer->kind == BUFFER_LOCAL ? instance->blocks[i].bytes / threads : 0};
    }
}

static void start_on_cpu(Instance *instance) {
    Arena *arena = instance->arena;
    const Program *program = instance->program;
    const Plan *plan = instance->plan;
    int buffers = plan->lowered->buffers.count, threads = program->build->options.threads;
    instance->pool = pool_in(arena, threads);
    instance->addresses = NEW_ARRAY(arena, Address, buffers);
    instance->blocks = NEW_ARRAY(arena, Block, buffers);
    instance->bound_steps = NEW_ARRAY(arena, BoundStep, plan->run.count);
    instance->arguments =
        NEW_ARRAY(arena, void *, (size_t)threads *(size_t)(plan->most_arguments + ARGUMENT_GAP));
    FOR_EACH (buffer, plan->kept)
        instance->addresses[(*buffer)->id].start = program->addresses[(*buffer)->id];
    FOR_EACH (buffer, plan->live)
        instance->addresses[(*buffer)->id].start = (*buffer)->weight->live;
    FOR_EACH (buffer, plan->lowered->buffers)
        if ((*buffer)->kind == BUFFER_INPUT || (*buffer)->kind == BUFFER_OUTPUT)
            PUSH(arena, instance->ports, *buffer);
    place(instance, &plan->state, pages_in(arena), "the model's state");
    instance_reset(instance);
}

Instance *instance_create(Arena *arena, const Program *program) {
    const Build *build = program->build;
    Instance *instance = NEW(arena, Instance);
    *instance = (Instance){.arena = arena,
                           .program = program,
                           .plan = build->plan,
                           .workspace = workspace_create(arena),
                           .sizes = NEW_ARRAY(arena, int64_t, build->graph->symbols.count),
                           .wanted_sizes = NEW_ARRAY(arena, int64_t, build->graph->symbols.count)};
    if (build->options.device->gpu)
        instance->on_gpu = gpu_instance_create(arena, program);
    else
        start_on_cpu(instance);
    return instance;
}

void instance_share_memory(Instance *instance, Workspace *workspace) {
    instance->workspace = workspace;
    instance->shares_workspace = true;
}

void instance_reset(Instance *instance) {
    if (instance->on_gpu) {
        gpu_instance_reset(instance->on_gpu);
        return;
    }
    FOR_EACH (buffer, instance->plan->state)
        memcpy(instance->addresses[(*buffer)->id].start,
               instance->program->addresses[(*buffer)->id], (size_t)buffer_bytes(*buffer, NULL));
}

void instance_bind(Instance *instance, int input_count, const Tensor *inputs, Tensor *outputs) {
    const Graph *graph = instance->program->build->graph;
    size_t bytes = (size_t)graph->symbols.count * sizeof(int64_t);
    signature_match(instance->arena, graph, input_count, inputs, instance->wanted_sizes);
    Pages *memory = instance->workspace->pages;
    if (instance->on_gpu) {
        gpu_instance_bind(instance->on_gpu, instance->workspace, instance->wanted_sizes);
    } else if (!instance->bound || instance->bound != memory->start ||
               memcmp(instance->sizes, instance->wanted_sizes, bytes) != 0) {
        instance->bound = NULL;
        memcpy(instance->sizes, instance->wanted_sizes, bytes);
        place(instance, &instance->plan->working, memory, "running the model");
        for (int i = 0; i < instance->plan->run.count; i++)
            instance->bound_steps[i] = bound_step_create(
                instance->program, &instance->plan->run.items[i], instance->sizes);
        instance->bound = memory->start;
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        void *data = outputs[i].data;
        outputs[i] = type_resolve(&graph->outputs.items[i].node->type, instance->wanted_sizes);
        outputs[i].data = data;
    }
}

static void **gather_arguments(const Instance *instance, int step, int thread) {
    const Kernel *kernel = instance->plan->run.items[step].kernel;
    void **arguments =
        instance->arguments + (ptrdiff_t)thread * (instance->plan->most_arguments + ARGUMENT_GAP);
    for (int i = 0; i < kernel->buffers.count; i++) {
        Address address = instance->addresses[kernel->buffers.items[i]->id];
        arguments[i] =
            address.thread_stride ? address.start + thread * address.thread_stride : address.start;
    }
    return arguments;
}

static void run_step(Instance *instance, int step, int64_t iteration) {
    BoundStep *bound = &instance->bound_steps[step];
    double start = instance->seconds ? clock_seconds() : 0;
    bound->arguments = gather_arguments(instance, step, 0);
    bound->iteration = iteration;
    bound_step_run(bound, instance->pool);
    if (instance->seconds)
        instance->seconds[step] += clock_seconds() - start;
    bound_step_check(bound, &instance->plan->run.items[step]);
}

typedef struct {
    const Instance *instance;
    int first, end;
} Body;

/* One thread does all of an iteration's steps. The caller's share stands for all in a profile. */
static void run_iterations(void *context, int64_t begin, int64_t end, int thread) {
    const Body *body = context;
    const Instance *instance = body->instance;
    double *seconds = thread ? NULL : instance->seconds;
    for (int64_t iteration = begin; iteration < end; iteration++) {
        for (int step = body->first; step < body->end; step++) {
            BoundStep *bound = &instance->bound_steps[step];
            double start = seconds ? clock_seconds() : 0;
            if (bound->tasks)
                bound->function(gather_arguments(instance, step, thread), bound->sizes, iteration,
                                0, bound->tasks, &bound->fault);
            if (seconds)
                seconds[step] += clock_seconds() - start;
        }
    }
}

static void run_loop(Instance *instance, const Region *loop, int first, int end) {
    int64_t count = expr_evaluate(loop->count, instance->sizes);
    if (loop->parallel && count > 1) {
        pool_run(instance->pool, count, 1, run_iterations, &(Body){instance, first, end});
        for (int step = first; step < end; step++)
            bound_step_check(&instance->bound_steps[step], &instance->plan->run.items[step]);
        return;
    }
    for (int64_t iteration = 0; iteration < count; iteration++)
        for (int step = first; step < end; step++)
            run_step(instance, step, iteration);
}

/* Outermost first, since an inner condition is only computed if the outer one holds. */
static bool is_taken(const Instance *instance, const Region *region) {
    return !region || (is_taken(instance, region->parent) &&
                       (!region->flag ||
                        (*instance->addresses[region->flag->id].start != 0) == region->expected));
}

void instance_run(Instance *instance, const Tensor *inputs, const Tensor *outputs,
                  double *seconds) {
    const Steps *steps = &instance->plan->run;
    instance->seconds = seconds ? seconds + instance->plan->prepare.count : NULL;
    if (instance->on_gpu) {
        gpu_instance_run(instance->on_gpu, inputs, outputs, instance->seconds);
        if (!instance->shares_workspace)
            workspace_claim(instance->workspace, NULL);
        return;
    }
    ensure(instance->bound);
    FOR_EACH (port, instance->ports)
        instance->addresses[(*port)->id].start =
            ((*port)->kind == BUFFER_INPUT ? inputs : outputs)[(*port)->port].data;
    for (int first = 0, end = 1; first < steps->count; first = end++) {
        const Region *region = steps->items[first].kernel->region;
        while (region->kind == REGION_LOOP && end < steps->count &&
               steps->items[end].kernel->region == region)
            end++;
        if (!is_taken(instance, region))
            continue;
        if (region->kind == REGION_LOOP)
            run_loop(instance, region, first, end);
        else
            run_step(instance, first, 0);
    }
}

double instance_device_seconds(const Instance *instance) {
    ensure(instance->on_gpu);
    return gpu_instance_seconds(instance->on_gpu);
}
