/* Gives buffers their addresses on a GPU, and steps their arguments. */
#include "program/internal.h"

#include "base/integer.h"

#include <stdio.h>

int64_t buffer_exact_bytes(const Buffer *buffer, const int64_t *sizes) {
    return checked_mul(sizes ? expr_evaluate(buffer->count, sizes) : expr_hint(buffer->count),
                       dtype_info[buffer->dtype].bytes);
}

bool gpu_place_buffers(const Placing *placing, const Buffers *buffers, Room *room,
                       Arena *room_arena, const char *purpose) {
    const CompileOptions *options = &placing->program->build->options;
    const Driver *driver = options->device->driver;
    if (options->is_cautious) {
        FOR_EACH (buffer, *buffers)
            placing->addresses[(*buffer)->id] = (DeviceAddress){
                device_allocate(driver, placing->arena, buffer_exact_bytes(*buffer, placing->sizes),
                                purpose),
                0};
        return false;
    }
    Block *blocks = NEW_ARRAY(placing->arena, Block, buffers->count);
    int64_t bytes = plan_layout_aligned(buffers, placing->sizes, 1, DEVICE_ALIGNMENT, blocks);
    bool moved = room_reserve(room, driver, room_arena, bytes, purpose);
    for (int i = 0; i < buffers->count; i++)
        placing->addresses[buffers->items[i]->id] = (DeviceAddress){room->block, blocks[i].offset};
    return moved;
}

int64_t gpu_scratch_bytes(const Steps *steps, const int64_t *sizes) {
    int64_t most = 0;
    FOR_EACH (step, *steps)
        if (step->launch)
            most = max_int(most, expr_evaluate(step->launch->scratch_bytes, sizes));
    return most;
}

ReadyStep gpu_ready_step(const Placing *placing, const Steps *steps, int index,
                         DeviceBlock *scratch, DeviceBlock *fault) {
    const Step *step = &steps->items[index];
    const GpuLaunch *launch = step->launch;
    Arena *arena = placing->arena;
    ReadyStep ready = {step, .dispatch = {placing->program->kernels[step->source].on_device,
                                          expr_evaluate(launch->blocks, placing->sizes),
                                          launch->threads, launch->shared_bytes, launch->cluster,
                                          .overlaps = launch->overlaps}};
    Dispatch *dispatch = &ready.dispatch;
    FOR_EACH (buffer, launch->buffers)
        PUSH(arena, dispatch->arguments,
             (KernelArgument){ARGUMENT_ADDRESS, .address = placing->addresses[(*buffer)->id]});
    FOR_EACH (symbol, launch->symbols)
        PUSH(arena, dispatch->arguments,
             (KernelArgument){ARGUMENT_I64, .i64 = placing->sizes[*symbol]});
    int iteration = dispatch->arguments.count;
    PUSH(arena, dispatch->arguments, (KernelArgument){ARGUMENT_I64, .i64 = 0});
    PUSH(arena, dispatch->arguments, (KernelArgument){ARGUMENT_BLOCK, .address = {scratch, 0}});
    PUSH(arena, dispatch->arguments, (KernelArgument){ARGUMENT_BLOCK, .address = {fault, 0}});
    PUSH(arena, dispatch->arguments, (KernelArgument){ARGUMENT_I32, .i32 = index + 1});
    ready.iteration = &dispatch->arguments.items[iteration].i64;
    return ready;
}

void gpu_launch_step(const Program *program, Queue *queue, const ReadyStep *ready) {
    const CompileOptions *options = &program->build->options;
    const Driver *driver = options->device->driver;
    if (!ready->dispatch.blocks)
        return;
    char name[32] = "";
    if (options->is_cautious)
        snprintf(name, sizeof name, "kernel %d", ready->step->source);
    Blame layer, kernel;
    blame_push(&layer, "layer", ready->step->kernel->subject->layer);
    blame_push(&kernel, NULL, name);
    driver->calls->launch(driver, queue, &ready->dispatch);
    if (options->is_cautious)
        driver->calls->finish(driver, queue);
    blame_pop(&kernel);
    blame_pop(&layer);
}

void gpu_check_fault(const GpuFault *fault, const Steps *steps) {
    if (!fault->launch)
        return;
    ensure(fault->launch > 0 && fault->launch <= steps->count);
    const Step *step = &steps->items[fault->launch - 1];
    ensure(fault->fault.site > 0 && fault->fault.site <= step->kernel->sites.count);
    fault_check((Fault[]){fault->fault}, step->kernel->sites.items);
}
