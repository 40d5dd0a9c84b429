/* Takes the weights to a GPU, and runs the kernels that prepare them there. */
#include "program/internal.h"

typedef struct {
    Placing placing;
    const Driver *driver;
    Queue *queue;
    bool *done; /* by buffer id */
} Preparation;

static void send_weight(const Preparation *preparation, const Buffer *buffer) {
    const Driver *driver = preparation->driver;
    bool was_done = preparation->done[buffer->id];
    preparation->done[buffer->id] = true;
    if (was_done || !buffer->weight)
        return;
    Arena *scratch = arena_create(preparation->placing.arena);
    Tensor values = weight_read(scratch, buffer->weight);
    driver->calls->upload(driver, preparation->queue, preparation->placing.addresses[buffer->id],
                          values.data, tensor_bytes(&values));
    driver->calls->finish(driver, preparation->queue);
    arena_free(scratch);
}

/* A weight is sent just before its first kernel, into memory that earlier ones have left. */
static void run_prepare_steps(const Preparation *preparation) {
    const Driver *driver = preparation->driver;
    const Placing *placing = &preparation->placing;
    const Steps *steps = &placing->program->build->plan->prepare;
    Arena *arena = placing->arena;
    const char *purpose = "preparing the weights";
    gpu_place_buffers(placing, &placing->program->build->plan->transient, &(Room){0}, arena,
                      purpose);
    DeviceBlock *scratch = device_allocate(driver, arena, gpu_scratch_bytes(steps, NULL), purpose);
    GpuFault *fault = NEW(arena, GpuFault);
    DeviceAddress fault_address = {device_allocate(driver, arena, sizeof *fault, purpose), 0};
    driver->calls->upload(driver, preparation->queue, fault_address, fault, sizeof *fault);
    for (int i = 0; i < steps->count; i++) {
        FOR_EACH (buffer, steps->items[i].launch->buffers)
            send_weight(preparation, *buffer);
        ReadyStep ready = gpu_ready_step(placing, steps, i, scratch, fault_address.block);
        gpu_launch_step(placing->program, preparation->queue, &ready);
    }
    driver->calls->download(driver, preparation->queue, fault, fault_address, sizeof *fault);
    driver->calls->finish(driver, preparation->queue);
    gpu_check_fault(fault, steps);
}

void gpu_program_prepare(Arena *arena, Program *program, Program *const *earlier) {
    const Plan *plan = program->build->plan;
    const Driver *driver = program->build->options.device->driver;
    int buffers = plan->lowered->buffers.count;
    program->on_device = NEW_ARRAY(arena, DeviceAddress, buffers);
    Placing placing = {program, arena, .addresses = program->on_device};
    gpu_place_buffers(&placing, &plan->kept, &(Room){0}, arena, "holding the weights");
    gpu_place_buffers(&placing, &plan->state, &(Room){0}, arena, "holding the weights");

    Arena *scratch = placing.arena = arena_create(arena);
    Preparation preparation = {placing, driver, driver->calls->queue(driver, scratch),
                               NEW_ARRAY(scratch, bool, buffers)};
    FOR_EACH (loan, plan->loans) {
        program->on_device[loan->buffer->id] = earlier[loan->lender]->on_device[loan->id];
        preparation.done[loan->buffer->id] = true;
    }
    run_prepare_steps(&preparation);
    FOR_EACH (buffer, plan->kept)
        send_weight(&preparation, *buffer);
    FOR_EACH (buffer, plan->state)
        send_weight(&preparation, *buffer);
    arena_free(scratch);
}
