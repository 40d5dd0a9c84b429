/* Loads a build's kernels, and runs those that prepare the weights. */
#include "program/internal.h"

#include "base/integer.h"
#include "compile/tunables.h"
#include "program/library.h"
#include "program/warm.h"

#include <malloc.h>

CacheReport load_sources(Arena *arena, const Build *build, int count, CachedKernel *kernels) {
    CacheRequest request = {build->options.device, build->prelude, build->options.cache_directory,
                            pool_default_threads(), build->options.ranks != NULL};
    return cache_load(arena, &request, count, kernels);
}

static void load_kernels(Arena *arena, Program *program) {
    const Build *build = program->build;
    const Device *device = build->options.device;
    if (device->unavailable)
        unsupported("cannot run code for the target '%s': %s", device->target, device->unavailable);
    program->kernels = NEW_ARRAY(arena, CachedKernel, build->sources.count);
    for (int i = 0; i < build->sources.count; i++)
        program->kernels[i].source = build->sources.items[i];
    program->report = load_sources(arena, build, build->sources.count, program->kernels);
}

static char *read_weight(const void *context, Arena *scratch, const Buffer *buffer, char *room) {
    (void)context;
    if (buffer->weight)
        weight_read_into(scratch, buffer->weight, room);
    return room;
}

static void prepare_on_cpu(Arena *arena, Program *const *programs, int count) {
    Prepared *earlier = NEW_ARRAY(arena, Prepared, count);
    for (int i = 0; i < count; i++)
        earlier[i] = programs[i]->addresses =
            routine_prepare(arena, programs[i]->routine, programs[i]->build->options.threads,
                            read_weight, NULL, earlier);
}

/* glibc holds on to what lowering has freed, which may be tens of megabytes. */
static void return_free_memory(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

/* Without `methods`, the weights may be any, and stay out of the cache. */
static void prepare(Arena *arena, const Methods *methods, Builds builds, Program *const *programs) {
    bool is_gpu = builds.items[0]->options.device->gpu;
    WeightEntry *entry = methods && !is_gpu ? warm_entry(arena, methods, builds) : NULL;
    CacheReport *report = &programs[0]->report;
    if (entry)
        return_free_memory();
    if (entry && (report->maps_weights = warm_map(arena, entry, programs, builds.count)))
        return;
    if (methods)
        methods_compare_twins(arena, methods);
    for (int i = 0; is_gpu && i < builds.count; i++)
        gpu_program_prepare(arena, programs[i], programs);
    if (!is_gpu)
        prepare_on_cpu(arena, programs, builds.count);
    const char *note = entry ? warm_keep(arena, entry, programs, builds.count) : NULL;
    report->note = report->note ? report->note : note;
}

Program *const *programs_create(Arena *arena, const Methods *methods, Builds builds) {
    Program **programs = NEW_ARRAY(arena, Program *, builds.count);
    for (int i = 0; i < builds.count; i++) {
        Program *program = programs[i] = NEW(arena, Program);
        const Build *build = program->build = builds.items[i];
        if (build->manifest) {
            program->library = library_load(arena, build, programs[0]->library);
            continue;
        }
        load_kernels(arena, program);
        if (!build->options.device->gpu)
            program->routine = routine_of(arena, build, program->kernels);
    }
    if (!builds.items[0]->manifest)
        prepare(arena, methods, builds, programs);
    return programs;
}

Program *program_create(Arena *arena, const Build *build) {
    return programs_create(arena, NULL, (Builds){&build, 1, 1})[0];
}

const Device *program_device(const Program *program) {
    return program->build->options.device;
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
