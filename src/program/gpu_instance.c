/* An instance on a GPU. A binding's launches are recorded as CUDA graphs or their like, so a run is
 * a replay between the copies of its ports. */
#include "program/gpu_instance.h"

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
        .queue = driver->calls->queue(driver, arena),
        arena_copy(arena, program->on_device, plan->lowered->buffers.count, sizeof(DeviceAddress)),
        .wide_kernels = map_start(arena),
        .start = driver->calls->event(driver, arena),
        .end = driver->calls->event(driver, arena)};
    FOR_EACH (step, plan->run)
        instance->can_fault |= step->kernel->sites.count > 0;
    gpu_list_ports(instance);
    if (program->build->exchanged_bytes)
        gpu_list_exchanges(instance);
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

typedef struct {
    GpuInstance *instance;
    Queue *queue;
    const Segment *segment;
} Launching;

static void mark_step(GpuInstance *instance, Queue *queue, int step) {
    const Driver *driver = instance->driver;
    if (instance->marked == instance->marks.count) {
        Event *event = driver->calls->event(driver, instance->arena);
        PUSH(instance->arena, instance->marks, (Mark){event, step});
    }
    Mark *mark = &instance->marks.items[instance->marked++];
    mark->step = step;
    driver->calls->mark(driver, queue, mark->event);
}

static void launch_segment(void *argument) {
    const Launching *launching = argument;
    GpuInstance *instance = launching->instance;
    FOR_EACH (launch, launching->segment->launches) {
        const ReadyStep *ready = &instance->binding->launches.steps[launch->step];
        if (launching->segment->calls_ranks) {
            gpu_call_ranks(instance, launch->step);
        } else {
            *ready->iteration = launch->iteration;
            gpu_launch_step(instance->program, launching->queue, ready);
        }
        if (instance->marked >= 0)
            mark_step(instance, launching->queue, launch->step);
    }
}

/* Recording costs more than launching, so where sizes keep changing it waits for some to recur. */
static void record_launches(GpuInstance *instance) {
    const Driver *driver = instance->driver;
    Binding *binding = instance->binding;
    Launches *launches = &binding->launches;
    bool is_on_trial = binding->is_on_trial;
    binding->is_on_trial = false;
    if (launches->is_recorded || is_on_trial || !driver->calls->record || instance->is_cautious)
        return;
    launches->is_recorded = true;
    FOR_EACH (segment, launches->segments)
        if (!segment->calls_ranks)
            segment->recording =
                driver->calls->record(driver, launches->arena, instance->queue, launch_segment,
                                      &(Launching){instance, instance->queue, segment});
}

static void launch_all(GpuInstance *instance, Queue *queue) {
    FOR_EACH (segment, instance->binding->launches.segments) {
        if (segment->recording && instance->marked < 0)
            instance->driver->calls->replay(instance->driver, queue, segment->recording);
        else
            launch_segment(&(Launching){instance, queue, segment});
        if (instance->offered.count && !segment->calls_ranks)
            gpu_start_exchanges(instance);
    }
}

static void launch_on_own_queue(void *argument) {
    GpuInstance *instance = argument;
    launch_all(instance, instance->queue);
}

static void finish_own_queue(void *argument) {
    const GpuInstance *instance = argument;
    instance->driver->calls->finish(instance->driver, instance->queue);
}

/* An exchange may fail with kernels under way, which must end before their memory is freed. */
static void launch_timed(GpuInstance *instance) {
    const Driver *driver = instance->driver;
    Error error, another;
    instance->offered.count = 0;
    driver->calls->mark(driver, instance->queue, instance->start);
    if (!attempt(launch_on_own_queue, instance, &error)) {
        attempt(finish_own_queue, instance, &another);
        fail_again(&error);
    }
    driver->calls->mark(driver, instance->queue, instance->end);
}

static void add_step_seconds(const GpuInstance *instance, double *step_seconds) {
    const Driver *driver = instance->driver;
    for (int i = 0; i < instance->marked; i++) {
        const Mark *mark = &instance->marks.items[i];
        step_seconds[mark->step] += driver->calls->seconds_between(
            driver, i ? mark[-1].event : instance->start, mark->event);
    }
}

void gpu_instance_run(GpuInstance *instance, const Tensor *inputs, const Tensor *outputs,
                      const OnDevice *on_device, double *step_seconds) {
    const Driver *driver = instance->driver;
    const Binding *binding = instance->binding;
    ensure(binding && binding->workspace && binding->moves == binding->workspace->moves);
    Queue *queue = on_device ? on_device->stream : instance->queue;
    if (on_device && driver->calls->is_being_recorded(driver, queue))
        unsupported("the stream is being captured, and a run is a graph of its own");
    bool uses_host = gpu_take_ports(instance, inputs, outputs, on_device);
    gpu_renew_launches(instance);
    instance->marked = step_seconds ? 0 : -1;
    if (!step_seconds)
        record_launches(instance);
    FOR_EACH (resident, binding->residents)
        workspace_deliver(binding->workspace, *resident);
    workspace_enter(binding->workspace, queue);
    gpu_send_inputs(instance, queue, uses_host);
    if (on_device)
        launch_all(instance, queue);
    else
        launch_timed(instance);
    gpu_fetch_outputs(instance, queue, !on_device || uses_host || instance->can_fault);
    if (on_device)
        workspace_leave(binding->workspace, queue);
    if (step_seconds)
        add_step_seconds(instance, step_seconds);
}

double gpu_instance_seconds(const GpuInstance *instance) {
    return instance->driver->calls->seconds_between(instance->driver, instance->start,
                                                    instance->end);
}
