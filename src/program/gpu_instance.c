/* An instance on a GPU. Binding fixes every address and records the launches as CUDA graphs or
 * their like, so a run is one copy of the inputs, a replay, and one copy of the outputs together
 * with the fault. */
#include "program/internal.h"

#include "base/integer.h"

#include <string.h>

/* HIP's runtime walks a graph by recursion, so a long one overflows the stack. */
enum { MOST_RECORDED_LAUNCHES = 1024 };

typedef struct {
    int step;
    int64_t iteration;
} StepLaunch;

/* Some consecutive launches of a run, which are recorded together. */
typedef struct {
    GpuInstance *instance;
    LIST(StepLaunch) launches;
    Recording *recording; /* or NULL */
} Segment;

/* An input or output, and where it lies in the staging memory. */
typedef struct {
    const Buffer *buffer;
    int64_t offset, bytes;
} Staged;

/* All that depends on the sizes. */
typedef struct {
    Arena *arena;
    Workspace *workspace; /* NULL until the binding is whole */
    int64_t moves;        /* the workspace's, at that time */
    int64_t *sizes;
    LIST(Staged) inputs, outputs;
    int64_t inputs_offset, ports_bytes; /* the fault comes first, and then the outputs */
    LIST(Resident *) residents;
    ReadyStep *steps;
    LIST(Segment *) segments;
} Binding;

typedef struct {
    Event *event;
    int step; /* that ends at it */
} Mark;

struct GpuInstance {
    Arena *arena;
    const Program *program;
    const Plan *plan;
    const Driver *driver;
    bool is_cautious;
    Queue *queue;
    DeviceAddress *addresses; /* by buffer id */
    Room ports;
    char *staging; /* the same bytes on the host */
    bool fault_is_clear;
    Binding binding;
    Event *start, *end;
    LIST(Mark) marks;
    int marked; /* in the run in hand, or -1 if it is not timed step by step */
};

GpuInstance *gpu_instance_create(Arena *arena, const Program *program,
                                 GpuInstance *const *earlier) {
    drivers_require_own_process();
    const Plan *plan = program->build->plan;
    const Driver *driver = program->build->options.device->driver;
    GpuInstance *instance = NEW(arena, GpuInstance);
    *instance = (GpuInstance){
        arena,
        program,
        plan,
        driver,
        program->build->options.is_cautious,
        driver->calls->queue(driver, arena),
        arena_copy(arena, program->on_device, plan->lowered->buffers.count, sizeof(DeviceAddress)),
        .start = driver->calls->event(driver, arena),
        .end = driver->calls->event(driver, arena),
        .marked = -1};
    gpu_place_buffers(&(Placing){program, arena, .addresses = instance->addresses}, &plan->state,
                      &(Room){0}, arena, "the model's state");
    FOR_EACH (loan, plan->loans)
        instance->addresses[loan->buffer->id] = earlier[loan->lender]->addresses[loan->id];
    gpu_instance_reset(instance);
    return instance;
}

void gpu_instance_reset(GpuInstance *instance) {
    const Driver *driver = instance->driver;
    FOR_EACH (buffer, instance->plan->state)
        driver->calls->copy(driver, instance->queue, instance->addresses[(*buffer)->id],
                            instance->program->on_device[(*buffer)->id],
                            buffer_exact_bytes(*buffer, NULL));
    driver->calls->finish(driver, instance->queue);
}

static void launch_step(GpuInstance *instance, int step, int64_t iteration) {
    const Driver *driver = instance->driver;
    const ReadyStep *ready = &instance->binding.steps[step];
    *ready->iteration = iteration;
    gpu_launch_step(instance->program, instance->queue, ready);
    if (instance->marked < 0)
        return;
    if (instance->marked == instance->marks.count) {
        Event *event = driver->calls->event(driver, instance->arena);
        PUSH(instance->arena, instance->marks, (Mark){event, step});
    }
    Mark *mark = &instance->marks.items[instance->marked++];
    mark->step = step;
    driver->calls->mark(driver, instance->queue, mark->event);
}

static void launch_segment(void *argument) {
    const Segment *segment = argument;
    FOR_EACH (launch, segment->launches)
        launch_step(segment->instance, launch->step, launch->iteration);
}

static void add_launch(GpuInstance *instance, StepLaunch launch) {
    Binding *binding = &instance->binding;
    if (!binding->steps[launch.step].dispatch.blocks)
        return;
    int count = binding->segments.count;
    Segment *segment = count ? binding->segments.items[count - 1] : NULL;
    if (!segment || segment->launches.count == MOST_RECORDED_LAUNCHES) {
        segment = NEW(binding->arena, Segment);
        segment->instance = instance;
        PUSH(binding->arena, binding->segments, segment);
    }
    PUSH(binding->arena, segment->launches, launch);
}

/* A loop is unrolled, and the kernels of a branch test its flag themselves. */
static void list_launches(GpuInstance *instance) {
    const Steps *steps = &instance->plan->run;
    for (int first = 0, end = 0; first < steps->count; first = end) {
        const Region *region = steps->items[first].kernel->region;
        while (end < steps->count && steps->items[end].kernel->region == region)
            end++;
        int64_t count =
            region->kind == REGION_LOOP ? expr_evaluate(region->count, instance->binding.sizes) : 1;
        for (int64_t iteration = 0; iteration < count; iteration++)
            for (int step = first; step < end; step++)
                add_launch(instance, (StepLaunch){step, iteration});
    }
}

static void add_ports(GpuInstance *instance, BufferKind kind) {
    Binding *binding = &instance->binding;
    FOR_EACH (buffer, instance->plan->lowered->buffers) {
        if ((*buffer)->kind != kind)
            continue;
        Staged port = {*buffer, binding->ports_bytes, buffer_exact_bytes(*buffer, binding->sizes)};
        int64_t padded = checked_mul(ceil_div(port.bytes, DEVICE_ALIGNMENT), DEVICE_ALIGNMENT);
        binding->ports_bytes = checked_add(binding->ports_bytes, padded);
        if (kind == BUFFER_INPUT)
            PUSH(binding->arena, binding->inputs, port);
        else
            PUSH(binding->arena, binding->outputs, port);
    }
}

static void place_port(GpuInstance *instance, const Staged *port) {
    instance->addresses[port->buffer->id] =
        instance->is_cautious
            ? (DeviceAddress){device_allocate(instance->driver, instance->binding.arena,
                                              port->bytes, "an input or output"),
                              0}
            : (DeviceAddress){instance->ports.block, port->offset};
}

static void place_ports(GpuInstance *instance) {
    const Driver *driver = instance->driver;
    Binding *binding = &instance->binding;
    binding->ports_bytes = DEVICE_ALIGNMENT;
    add_ports(instance, BUFFER_OUTPUT);
    binding->inputs_offset = binding->ports_bytes;
    add_ports(instance, BUFFER_INPUT);
    if (room_reserve(&instance->ports, driver, instance->arena, binding->ports_bytes,
                     "holding the inputs and outputs"))
        instance->staging = NULL;
    if (!instance->staging)
        instance->staging =
            driver->calls->allocate_host(driver, instance->ports.arena, instance->ports.bytes);
    instance->fault_is_clear = false;
    FOR_EACH (port, binding->inputs)
        place_port(instance, port);
    FOR_EACH (port, binding->outputs)
        place_port(instance, port);
}

static void place_work(GpuInstance *instance, Workspace *workspace, const Placing *placing) {
    const Plan *plan = instance->plan;
    Binding *binding = &instance->binding;
    const char *purpose = "running the model";
    workspace_connect(workspace, instance->driver);
    workspace->moves++; /* even if a room is lost and not replaced */
    bool moved =
        gpu_place_buffers(placing, &plan->working, &workspace->working, workspace->arena, purpose);
    moved |= room_reserve(&workspace->scratch, instance->driver, workspace->arena,
                          gpu_scratch_bytes(&plan->run, binding->sizes), purpose);
    workspace->moves -= !moved;
    FOR_EACH (buffer, plan->live) {
        Resident *resident = workspace_resident(workspace, (*buffer)->weight->live,
                                                buffer_exact_bytes(*buffer, NULL));
        instance->addresses[(*buffer)->id] = (DeviceAddress){resident->block, 0};
        PUSH(binding->arena, binding->residents, resident);
    }
}

void gpu_instance_bind(GpuInstance *instance, Workspace *workspace, const int64_t *sizes) {
    const Driver *driver = instance->driver;
    const Steps *steps = &instance->plan->run;
    Binding *binding = &instance->binding;
    size_t symbols = (size_t)instance->program->build->graph->symbols.count;
    if (binding->workspace == workspace && binding->moves == workspace->moves &&
        memcmp(binding->sizes, sizes, symbols * sizeof *sizes) == 0)
        return;
    arena_free(binding->arena);
    *binding = (Binding){0};
    Arena *arena = binding->arena = arena_create(instance->arena);
    binding->sizes = arena_copy(arena, sizes, symbols, sizeof *sizes);
    Placing placing = {instance->program, arena, binding->sizes, instance->addresses};
    place_ports(instance);
    place_work(instance, workspace, &placing);
    binding->steps = NEW_ARRAY(arena, ReadyStep, steps->count);
    for (int i = 0; i < steps->count; i++)
        binding->steps[i] =
            gpu_ready_step(&placing, steps, i, workspace->scratch.block, instance->ports.block);
    list_launches(instance);
    instance->marked = -1;
    FOR_EACH (segment, binding->segments)
        if (driver->calls->record && !instance->is_cautious)
            (*segment)->recording =
                driver->calls->record(driver, arena, instance->queue, launch_segment, *segment);
    binding->moves = workspace->moves;
    binding->workspace = workspace;
}

static void send_inputs(GpuInstance *instance, const Tensor *inputs) {
    const Driver *driver = instance->driver;
    const Binding *binding = &instance->binding;
    char *staging = instance->staging;
    FOR_EACH (resident, binding->residents)
        workspace_deliver(binding->workspace, *resident);
    if (!instance->fault_is_clear)
        driver->calls->upload(driver, instance->queue, (DeviceAddress){instance->ports.block, 0},
                              memset(staging, 0, sizeof(GpuFault)), sizeof(GpuFault));
    instance->fault_is_clear = false;
    FOR_EACH (port, binding->inputs) {
        if (port->bytes)
            memcpy(staging + port->offset, inputs[port->buffer->port].data, (size_t)port->bytes);
        if (instance->is_cautious)
            driver->calls->upload(driver, instance->queue, instance->addresses[port->buffer->id],
                                  staging + port->offset, port->bytes);
    }
    if (!instance->is_cautious)
        driver->calls->upload(
            driver, instance->queue, (DeviceAddress){instance->ports.block, binding->inputs_offset},
            staging + binding->inputs_offset, binding->ports_bytes - binding->inputs_offset);
}

static bool is_written(const GpuInstance *instance, const Staged *input) {
    return input->bytes && graph_writes_input(instance->program->build->graph, input->buffer->port);
}

static void fetch_outputs(GpuInstance *instance, const Tensor *inputs, const Tensor *outputs) {
    const Driver *driver = instance->driver;
    const Binding *binding = &instance->binding;
    char *staging = instance->staging;
    driver->calls->download(
        driver, instance->queue, staging, (DeviceAddress){instance->ports.block, 0},
        instance->is_cautious ? (int64_t)sizeof(GpuFault) : binding->inputs_offset);
    FOR_EACH (port, binding->outputs)
        if (instance->is_cautious)
            driver->calls->download(driver, instance->queue, staging + port->offset,
                                    instance->addresses[port->buffer->id], port->bytes);
    FOR_EACH (port, binding->inputs)
        if (is_written(instance, port))
            driver->calls->download(driver, instance->queue, staging + port->offset,
                                    instance->addresses[port->buffer->id], port->bytes);
    driver->calls->finish(driver, instance->queue);
    gpu_check_fault((const GpuFault *)staging, &instance->plan->run);
    instance->fault_is_clear = true;
    FOR_EACH (port, binding->outputs)
        if (port->bytes)
            memcpy(outputs[port->buffer->port].data, staging + port->offset, (size_t)port->bytes);
    FOR_EACH (port, binding->inputs)
        if (is_written(instance, port))
            memcpy(inputs[port->buffer->port].data, staging + port->offset, (size_t)port->bytes);
}

void gpu_instance_run(GpuInstance *instance, const Tensor *inputs, const Tensor *outputs,
                      double *step_seconds) {
    const Driver *driver = instance->driver;
    const Binding *binding = &instance->binding;
    ensure(binding->workspace && binding->moves == binding->workspace->moves);
    send_inputs(instance, inputs);
    instance->marked = step_seconds ? 0 : -1;
    driver->calls->mark(driver, instance->queue, instance->start);
    FOR_EACH (segment, binding->segments) {
        if ((*segment)->recording && !step_seconds)
            driver->calls->replay(driver, instance->queue, (*segment)->recording);
        else
            launch_segment(*segment);
    }
    driver->calls->mark(driver, instance->queue, instance->end);
    fetch_outputs(instance, inputs, outputs);
    for (int i = 0; step_seconds && i < instance->marked; i++) {
        const Mark *mark = &instance->marks.items[i];
        step_seconds[mark->step] += driver->calls->seconds_between(
            driver, i ? mark[-1].event : instance->start, mark->event);
    }
}

double gpu_instance_seconds(const GpuInstance *instance) {
    return instance->driver->calls->seconds_between(instance->driver, instance->start,
                                                    instance->end);
}
