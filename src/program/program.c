/* Loads a build's kernels, and runs those that prepare the weights. */
#include "program/internal.h"

#include "base/integer.h"
#include "compile/tunables.h"
#include "program/library.h"

static void load_kernels(Arena *arena, Program *program) {
    const Build *build = program->build;
    const Device *device = build->options.device;
    if (device->unavailable)
        unsupported("cannot run code for the target '%s': %s", device->target, device->unavailable);
    program->kernels = NEW_ARRAY(arena, CachedKernel, build->sources.count);
    for (int i = 0; i < build->sources.count; i++)
        program->kernels[i].source = build->sources.items[i];
    CacheRequest request = {device, build->prelude, build->options.cache_directory,
                            pool_default_threads(), build->options.ranks != NULL};
    program->report = cache_load(arena, &request, build->sources.count, program->kernels);
}

static char *read_weight(const void *context, Arena *scratch, const Buffer *buffer, char *room) {
    (void)context;
    if (buffer->weight)
        weight_read_into(scratch, buffer->weight, room);
    return room;
}

Program *program_create(Arena *arena, const Build *build) {
    Program *program = NEW(arena, Program);
    program->build = build;
    if (build->manifest) {
        program->library = library_load(arena, build);
        return program;
    }
    load_kernels(arena, program);
    if (build->options.device->gpu) {
        gpu_program_prepare(arena, program);
        return program;
    }
    program->routine = routine_of(arena, build, program->kernels);
    program->addresses =
        routine_prepare(arena, program->routine, build->options.threads, read_weight, NULL);
    return program;
}

CacheReport program_cache_report(const Program *program) {
    return program->report;
}

int program_spills(const Program *program, const char *key) {
    const Build *build = program->build;
    int64_t most = 0;
    FOR_EACH (launch, build_tunable(build, key)->launches)
        most = max_int(most, program->kernels[build->launches.items[*launch].kernel].spilled_bytes);
    return (int)most;
}
