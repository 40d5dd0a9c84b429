#include "cache/gpu_units.h"

#include "base/file.h"
#include "cache/folder.h"
#include "device/driver.h"
#include "execute/memory.h"

#include <string.h>

typedef struct {
    Arena *arena; /* its own, since an arena serves one thread */
    const Device *device;
    const SourceUnit *unit;
    const char *path;
    Error error;
} UnitJob;

static void compile_unit(void *argument) {
    const UnitJob *job = argument;
    Bytes binary = gpu_compile(job->arena, job->device, job->unit->source.chars);
    Text file = text_start(job->arena);
    FOR_EACH (key, job->unit->keys)
        text_add(&file, "%s ", *key);
    text_add(&file, "\n%zu\n", binary.size);
    text_add_bytes(&file, binary.data, binary.size);
    cache_folder_write(job->path, file.chars, file.length);
}

static void compile_units(void *context, int64_t begin, int64_t end, int thread) {
    UnitJob *jobs = context;
    (void)thread;
    for (int64_t i = begin; i < end; i++)
        attempt(compile_unit, &jobs[i], &jobs[i].error);
}

void gpu_units_compile(Arena *arena, const Device *device, int jobs, int count,
                       const SourceUnit *units, const Compilation *compilations) {
    Arena *scratch = arena_create(arena);
    UnitJob *all = NEW_ARRAY(scratch, UnitJob, count);
    for (int i = 0; i < count; i++)
        all[i] =
            (UnitJob){arena_create(scratch), device, &units[i], .path = compilations[i].library};
    pool_run(pool_in(scratch, jobs), count, 1, compile_units, all);
    for (int i = 0; i < count; i++)
        if (all[i].error.kind != ERROR_NONE)
            fail_again(&all[i].error);
    arena_free(scratch);
}

GpuUnit gpu_unit_read(Arena *arena, const char *path) {
    Bytes file = file_read(arena, path);
    char *end = strchr(file.data, '\n');
    if (!end)
        reject("%s is no unit of GPU kernels", path);
    *end = '\0';
    size_t size = strtoull(end + 1, &end, 10);
    if (*end != '\n' || size > file.size - (size_t)(end + 1 - file.data))
        reject("%s is no unit of GPU kernels", path);
    return (GpuUnit){file.data, {end + 1, size}};
}
