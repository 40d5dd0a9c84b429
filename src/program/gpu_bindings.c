/* A binding fixes the addresses and the launches for some sizes. An instance keeps its latest ones,
 * each for as long as the memory has not moved. */
#include "program/gpu_instance.h"

#include "codegen/ir.h"

#include <string.h>

/* HIP's runtime walks a graph by recursion, so a long one overflows the stack. */
enum { MOST_RECORDED_LAUNCHES = 1024 };

static void add_launch(Launches *launches, StepLaunch launch) {
    bool calls_ranks = !launches->steps[launch.step].step;
    if (!calls_ranks && !launches->steps[launch.step].dispatch.blocks)
        return;
    int count = launches->segments.count;
    const Segment *last = count ? &launches->segments.items[count - 1] : NULL;
    if (!last || calls_ranks || last->calls_ranks || last->launches.count == MOST_RECORDED_LAUNCHES)
        PUSH(launches->arena, launches->segments, (Segment){.calls_ranks = calls_ranks});
    Segment *segment = &launches->segments.items[launches->segments.count - 1];
    PUSH(launches->arena, segment->launches, launch);
}

/* A loop is unrolled, and the kernels of a branch test its flag themselves. */
static void list_launches(Binding *binding, const Steps *steps) {
    for (int first = 0, end = 0; first < steps->count; first = end) {
        const Region *region = steps->items[first].kernel->region;
        while (end < steps->count && steps->items[end].kernel->region == region)
            end++;
        int64_t count =
            region->kind == REGION_LOOP ? expr_evaluate(region->count, binding->sizes) : 1;
        for (int64_t iteration = 0; iteration < count; iteration++)
            for (int step = first; step < end; step++)
                add_launch(&binding->launches, (StepLaunch){step, iteration});
    }
}

void gpu_renew_launches(GpuInstance *instance) {
    const Steps *steps = &instance->plan->run;
    Binding *binding = instance->binding;
    Launches *launches = &binding->launches;
    if (launches->is_whole && !gpu_ports_have_moved(instance))
        return;
    workspace_wait(binding->workspace);
    arena_free(launches->arena);
    *launches = (Launches){0};
    launches->arena = arena_create(binding->arena);
    gpu_place_ports(instance);
    Placing placing = {instance->program, launches->arena, binding->sizes, binding->addresses};
    launches->steps = NEW_ARRAY(launches->arena, ReadyStep, steps->count);
    for (int i = 0; i < steps->count; i++) {
        if (is_host_call(steps->items[i].kernel))
            continue;
        launches->steps[i] = gpu_ready_step(&placing, steps, i, binding->workspace->scratch.block,
                                            instance->room.block);
        if (binding->wide_kernels[i])
            launches->steps[i].dispatch.function = binding->wide_kernels[i]->on_device;
    }
    list_launches(binding, steps);
    launches->is_whole = true;
}

static bool needs_wide_indices(const GpuLaunch *launch, const int64_t *sizes) {
    FOR_EACH (index, launch->large_indices)
        if (expr_magnitude(*index, sizes) > NARROW_INDEX_LIMIT)
            return true;
    return false;
}

/* Such sizes are rare, so these kernels are compiled only when they come. */
static void load_wide_kernels(GpuInstance *instance, Binding *binding) {
    const Steps *steps = &instance->plan->run;
    binding->wide_kernels = NEW_ARRAY(binding->arena, CachedKernel *, steps->count);
    LIST(CachedKernel) missing = {0};
    Map listed = map_start(binding->arena);
    for (int i = 0; i < steps->count; i++) {
        const GpuLaunch *launch = steps->items[i].launch;
        if (!launch || !needs_wide_indices(launch, binding->sizes))
            continue;
        const char *source = launch->wide_source;
        void **known = map_slot(&instance->wide_kernels, source, strlen(source));
        if (!*known)
            *known = NEW(instance->arena, CachedKernel);
        CachedKernel *kernel = binding->wide_kernels[i] = *known;
        if (!kernel->on_device && !map_get(&listed, source)) {
            map_put(&listed, source, kernel);
            PUSH(binding->arena, missing, (CachedKernel){.source = source});
        }
    }
    load_sources(instance->arena, instance->program->build, missing.count, missing.items);
    FOR_EACH (kernel, missing)
        *(CachedKernel *)map_get(&listed, kernel->source) = *kernel;
}

static void place_work(GpuInstance *instance, Binding *binding, Workspace *workspace) {
    const Plan *plan = instance->plan;
    const char *purpose = "running the model";
    Placing placing = {instance->program, binding->arena, binding->sizes, binding->addresses};
    workspace_connect(workspace, instance->driver);
    workspace->moves++; /* even if a room is lost and not replaced */
    bool moved =
        gpu_place_buffers(&placing, &plan->working, &workspace->working, workspace->arena, purpose);
    moved |= room_reserve(&workspace->scratch, instance->driver, workspace->arena,
                          gpu_scratch_bytes(&plan->run, binding->sizes), purpose);
    workspace->moves -= !moved;
    FOR_EACH (buffer, plan->live) {
        Resident *resident = workspace_resident(workspace, (*buffer)->weight->live,
                                                buffer_exact_bytes(*buffer, NULL));
        binding->addresses[(*buffer)->id] = (DeviceAddress){resident->block, 0};
        PUSH(binding->arena, binding->residents, resident);
    }
}

static size_t symbol_count(const GpuInstance *instance) {
    return (size_t)instance->program->build->graph->symbols.count;
}

static bool holds(const Binding *binding, const Workspace *workspace) {
    return binding->workspace == workspace && binding->moves == workspace->moves;
}

static void rebind(GpuInstance *instance, Binding *binding, Workspace *workspace,
                   const int64_t *sizes) {
    bool displaces = holds(binding, workspace);
    workspace_wait(workspace);
    arena_free(binding->arena);
    *binding = (Binding){.is_on_trial = displaces};
    Arena *arena = binding->arena = arena_create(instance->arena);
    binding->sizes = arena_copy(arena, sizes, symbol_count(instance), sizeof *sizes);
    binding->addresses = arena_copy(arena, instance->addresses,
                                    instance->plan->lowered->buffers.count, sizeof(DeviceAddress));
    binding->ports = NEW_ARRAY(arena, BoundPort, instance->ports.count);
    for (int i = 0; i < instance->ports.count; i++)
        binding->ports[i].bytes = buffer_exact_bytes(instance->ports.items[i].buffer, sizes);
    place_work(instance, binding, workspace);
    load_wide_kernels(instance, binding);
    binding->moves = workspace->moves;
    binding->workspace = workspace;
}

void gpu_instance_bind(GpuInstance *instance, Workspace *workspace, const int64_t *sizes) {
    /* A cautious binding has memory of its own. */
    Binding *end = instance->bindings + (instance->is_cautious ? 1 : KEPT_BINDINGS);
    Binding *found = NULL, *oldest = instance->bindings;
    for (Binding *binding = instance->bindings; binding < end && !found; binding++) {
        if (!holds(binding, workspace))
            binding->last_use = 0;
        else if (memcmp(binding->sizes, sizes, symbol_count(instance) * sizeof *sizes) == 0)
            found = binding;
        oldest = binding->last_use < oldest->last_use ? binding : oldest;
    }
    instance->binding = found ? found : oldest;
    if (!found)
        rebind(instance, oldest, workspace, sizes);
    instance->binding->last_use = ++instance->binds;
}
