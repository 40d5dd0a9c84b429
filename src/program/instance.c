/* Matches inputs with a program, and hands the work to a CPU's executor, a GPU or a library. */
#include "program/internal.h"

#include "graph/signature.h"
#include "program/library.h"

struct Instance {
    Arena *arena;
    const Program *program;
    Workspace *workspace;
    bool shares_workspace;
    /* One of these three is not NULL. */
    Executor *on_cpu;
    GpuInstance *on_gpu;
    LibraryInstance *in_library;
    int64_t *sizes;
};

static void call_ranks(const void *context, int call, void *const *buffers) {
    const Build *build = context;
    const Kernel *kernel = build->plan->run.items[call].kernel;
    const Node *node = kernel->subject;
    Ranks *ranks = build->options.ranks;
    if (kernel->kind == KERNEL_EXCHANGE) {
        Tensor given = type_resolve(&node->type, NULL);
        given.data = buffers[0];
        ranks_start(ranks, node->at->exchange == COMBINE_ADD ? REDUCE_SUM : REDUCE_MAX, &given,
                    buffers[1]);
    }
    if (kernel->kind == KERNEL_AWAIT)
        ranks_wait(ranks, buffers[1]);
    else
        ranks_poll(ranks);
}

Instance *const *instances_create(Arena *arena, Program *const *programs, int count) {
    Instance **instances = NEW_ARRAY(arena, Instance *, count);
    Executor **on_cpu = NEW_ARRAY(arena, Executor *, count);
    GpuInstance **on_gpu = NEW_ARRAY(arena, GpuInstance *, count);
    Workspace *workspace = workspace_create(arena);
    for (int i = 0; i < count; i++) {
        const Program *program = programs[i];
        const Build *build = program->build;
        Instance *instance = instances[i] = NEW(arena, Instance);
        *instance = (Instance){.arena = arena,
                               .program = program,
                               .workspace = workspace,
                               .sizes = NEW_ARRAY(arena, int64_t, build->graph->symbols.count)};
        if (program->library)
            instance->in_library =
                library_instance_create(arena, program->library, instances[0]->in_library);
        else if (build->options.device->gpu)
            instance->on_gpu = on_gpu[i] = gpu_instance_create(arena, program, on_gpu);
        else
            instance->on_cpu = on_cpu[i] =
                executor_create(arena, program->routine, program->addresses, build->options.threads,
                                i ? on_cpu : NULL);
        if (build->exchanged_bytes && instance->on_cpu)
            executor_set_host(instance->on_cpu, call_ranks, build);
    }
    return instances;
}

Instance *instance_create(Arena *arena, const Program *program) {
    return instances_create(arena, (Program *const *)&program, 1)[0];
}

void instance_share_memory(Instance *instance, Workspace *workspace) {
    instance->workspace = workspace;
    instance->shares_workspace = true;
}

void instance_wait(Instance *instance) {
    workspace_wait(instance->workspace);
}

void instance_reset(Instance *instance) {
    instance_wait(instance);
    if (instance->on_cpu)
        executor_reset(instance->on_cpu);
    else if (instance->on_gpu)
        gpu_instance_reset(instance->on_gpu);
    else
        library_reset(instance->in_library);
}

void instance_bind(Instance *instance, int input_count, const Tensor *inputs, Tensor *outputs) {
    const Graph *graph = instance->program->build->graph;
    signature_match(instance->arena, graph, input_count, inputs, instance->sizes);
    if (instance->on_cpu)
        executor_bind(instance->on_cpu, instance->workspace->pages, instance->sizes);
    else if (instance->on_gpu)
        gpu_instance_bind(instance->on_gpu, instance->workspace, instance->sizes);
    else
        library_bind(instance->in_library, inputs, instance->sizes);
    for (int i = 0; i < graph->outputs.count; i++) {
        void *data = outputs[i].data;
        outputs[i] = type_resolve(&graph->outputs.items[i].node->type, instance->sizes);
        outputs[i].data = data;
    }
}

void instance_run(Instance *instance, const Tensor *inputs, const Tensor *outputs,
                  double *seconds) {
    if (instance->in_library) {
        library_run(instance->in_library, inputs, outputs);
        return;
    }
    seconds = seconds ? seconds + instance->program->build->plan->prepare.count : NULL;
    if (instance->on_cpu) {
        executor_run(instance->on_cpu, inputs, outputs, seconds);
        return;
    }
    gpu_instance_run(instance->on_gpu, inputs, outputs, NULL, seconds);
    if (!instance->shares_workspace)
        workspace_claim(instance->workspace, NULL);
}

void instance_enqueue(Instance *instance, const Tensor *inputs, const Tensor *outputs,
                      const OnDevice *on_device) {
    ensure(instance->on_gpu && !instance->program->build->plan->live.count);
    gpu_instance_run(instance->on_gpu, inputs, outputs, on_device, NULL);
}

void instance_settle(const Instance *instance, Tensor *outputs) {
    const Graph *graph = instance->program->build->graph;
    for (int i = 0; graph->has_counts && !instance->on_gpu && i < graph->outputs.count; i++) {
        if (instance->in_library)
            library_settle(instance->in_library, i, &outputs[i]);
        else
            type_settle(&graph->outputs.items[i].node->type, executor_sizes(instance->on_cpu),
                        &outputs[i]);
    }
}

double instance_device_seconds(const Instance *instance) {
    ensure(instance->on_gpu);
    return gpu_instance_seconds(instance->on_gpu);
}
