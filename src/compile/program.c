/* Loads a build's kernels, and runs those that prepare the weights. */
#include "compile/on_gpu.h"

static void load_kernels(Arena *arena, Program *program) {
    const Build *build = program->build;
    const Device *device = build->options.device;
    if (device->unavailable)
        unsupported("cannot run code for the target '%s': %s", device->target, device->unavailable);
    program->kernels = NEW_ARRAY(arena, CachedKernel, build->sources.count);
    for (int i = 0; i < build->sources.count; i++)
        program->kernels[i].source = build->sources.items[i];
    CacheRequest request = {device, build->prelude, build->options.cache_directory,
                            pool_default_threads()};
    program->report = cache_load(arena, &request, build->sources.count, program->kernels);
}

static void place_buffers(Arena *arena, Program *program, const Buffers *buffers) {
    Block *blocks = NEW_ARRAY(arena, Block, buffers->count);
    Pages *pages = pages_in(arena);
    pages_reserve(pages, plan_layout(buffers, NULL, 1, blocks), "holding the weights");
    for (int i = 0; i < buffers->count; i++)
        program->addresses[buffers->items[i]->id] = pages->start + blocks[i].offset;
}

static void read_weight(Arena *scratch, const Program *program, const Buffer *buffer, bool *done) {
    if (buffer->weight && !done[buffer->id])
        weight_read_into(scratch, buffer->weight, program->addresses[buffer->id]);
    done[buffer->id] = true;
}

/* A weight is read just before its first kernel, into memory that earlier ones have left. */
static void prepare(Arena *scratch, Program *program) {
    const Plan *plan = program->build->plan;
    bool *done = NEW_ARRAY(scratch, bool, plan->lowered->buffers.count);
    void **arguments = NEW_ARRAY(scratch, void *, plan->most_arguments);
    Pool *pool = pool_in(scratch, program->build->options.threads);
    place_buffers(scratch, program, &plan->transient);
    FOR_EACH (step, plan->prepare) {
        for (int i = 0; i < step->kernel->buffers.count; i++) {
            const Buffer *buffer = step->kernel->buffers.items[i];
            read_weight(scratch, program, buffer, done);
            arguments[i] = program->addresses[buffer->id];
        }
        BoundStep bound = bound_step_create(program, step, NULL);
        bound.arguments = arguments;
        bound_step_run(&bound, pool);
        bound_step_check(&bound, step);
    }
    FOR_EACH (buffer, plan->kept)
        read_weight(scratch, program, *buffer, done);
    FOR_EACH (buffer, plan->state)
        read_weight(scratch, program, *buffer, done);
}

Program *program_create(Arena *arena, const Build *build) {
    Program *program = NEW(arena, Program);
    program->build = build;
    load_kernels(arena, program);
    if (build->options.device->gpu) {
        gpu_program_prepare(arena, program);
        return program;
    }
    program->addresses = NEW_ARRAY(arena, char *, build->plan->lowered->buffers.count);
    place_buffers(arena, program, &build->plan->kept);
    place_buffers(arena, program, &build->plan->state);
    Arena *scratch = arena_create(arena);
    prepare(scratch, program);
    arena_free(scratch);
    return program;
}

CacheReport program_cache_report(const Program *program) {
    return program->report;
}
