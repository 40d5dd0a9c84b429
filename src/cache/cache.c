/* Kernels are compiled several to a library, called a unit, and each kernel's key names its unit.
 * A kernel's symbol holds its key too, so no mix-up of files can yield the wrong code. */
#include "cache/cache.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/integer.h"
#include "base/sha256.h"
#include "base/text.h"
#include "cache/folder.h"
#include "cache/gpu_units.h"
#include "cache/toolchain.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

/* Changing it retires every entry. */
static const char format_version[] = "taper kernel cache 1";

/* A compiler takes about 40 ms to start, which is little beside this much kernel source. Larger
 * units would leave processors idle while the last one finishes. */
enum { UNIT_SOURCE_BYTES = 128 << 10 };

typedef struct {
    CachedKernel *kernel;
    const char *key, *symbol;
    int64_t source_bytes;
} Entry;

typedef struct {
    Arena *arena, *scratch; /* for loaded code, and for all else */
    const CacheRequest *request;
    int count;
    CachedKernel *kernels;
    LIST(Entry) entries;
    CacheReport report;
} Load;

/* The compiler's identity is left out, so that a warm cache needs no compiler. */
static void make_entries(Load *load) {
    Arena *scratch = load->scratch;
    struct utsname system = {0};
    uname(&system);
    Sha256 shared = sha256_start();
    sha256_add_string(&shared, format_version);
    sha256_add_string(&shared, system.machine);
    Words flags = toolchain_flags(scratch, load->request->device);
    FOR_EACH (flag, flags)
        sha256_add_string(&shared, *flag);
    const Driver *driver = load->request->device->driver;
    if (driver) {
        sha256_add_string(&shared, driver->name);
        sha256_add_string(&shared, driver->version);
    }
    sha256_add_string(&shared, load->request->prelude);
    for (CachedKernel *kernel = load->kernels; kernel < load->kernels + load->count; kernel++) {
        Sha256 hash = shared;
        sha256_add_string(&hash, kernel->source);
        Digest key = sha256_finish(hash);
        *kernel = (CachedKernel){.source = kernel->source};
        PUSH(scratch, load->entries,
             (Entry){kernel, string_copy(scratch, key.hex),
                     string_format(scratch, "kernel_%s", key.hex),
                     (int64_t)strlen(kernel->source)});
    }
}

static void close_unit(void *handle) {
    dlclose(handle);
}

static bool is_loaded(const Entry *entry) {
    return entry->kernel->function || entry->kernel->on_device;
}

typedef struct {
    Load *load;
    const char *path;
} UnitFile;

static void load_gpu_unit(void *argument) {
    const UnitFile *file = argument;
    Load *load = file->load;
    const Driver *driver = load->request->device->driver;
    GpuUnit unit = gpu_unit_read(load->scratch, file->path);
    DeviceModule *module = driver->calls->load(driver, load->arena, unit.binary);
    FOR_EACH (entry, load->entries) {
        CachedKernel *kernel = entry->kernel;
        if (is_loaded(entry) || !strstr(unit.keys, entry->key))
            continue;
        DeviceFunction *function =
            driver->calls->function(driver, load->arena, module, entry->symbol);
        kernel->spilled_bytes = driver->calls->spilled_bytes(driver, function);
        kernel->on_device = function;
    }
}

/* Takes every missing kernel that the unit has. Returns why it cannot be loaded, or NULL. */
static const char *load_unit(Load *load, const char *path) {
    if (load->request->device->gpu) {
        Error error;
        if (attempt(load_gpu_unit, &(UnitFile){load, path}, &error))
            return NULL;
        if (error.kind == ERROR_MEMORY)
            fail_again(&error);
        return string_copy(load->scratch, error_cause(&error));
    }
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return string_format(load->scratch, "%s", dlerror());
    arena_defer(load->arena, close_unit, handle);
    FOR_EACH (entry, load->entries)
        if (!entry->kernel->function)
            entry->kernel->function = (void (*)(void))dlsym(handle, entry->symbol);
    dlerror(); /* the host must not find our misses there */
    return NULL;
}

static void drop_loaded_entries(Load *load) {
    int kept = 0;
    FOR_EACH (entry, load->entries)
        if (!is_loaded(entry))
            load->entries.items[kept++] = *entry;
    load->entries.count = kept;
}

static int larger_first(const void *left, const void *right) {
    const Entry *a = left, *b = right;
    if (a->source_bytes != b->source_bytes)
        return a->source_bytes > b->source_bytes ? -1 : 1;
    return strcmp(a->key, b->key);
}

/* A whole number of rounds of `jobs` compilers. */
static int count_units(Load *load, int jobs) {
    int64_t bytes = 1;
    FOR_EACH (entry, load->entries)
        bytes += entry->source_bytes;
    int64_t rounds = ceil_div(bytes, (int64_t)jobs * UNIT_SOURCE_BYTES);
    return (int)min_int(rounds * jobs, load->entries.count);
}

/* Each kernel, largest first, joins the unit that is smallest so far. */
static SourceUnit *fill_units(Load *load, int count) {
    SourceUnit *units = NEW_ARRAY(load->scratch, SourceUnit, count);
    for (int i = 0; i < count; i++) {
        units[i].source = text_start(load->scratch);
        text_add(&units[i].source, "%s\n", load->request->prelude);
    }
    qsort(load->entries.items, (size_t)load->entries.count, sizeof(Entry), larger_first);
    FOR_EACH (entry, load->entries) {
        SourceUnit *smallest = units;
        for (int i = 1; i < count; i++)
            if (units[i].source.length < smallest->source.length)
                smallest = &units[i];
        text_add(&smallest->source, "#define KERNEL %s\n%s\n#undef KERNEL\n", entry->symbol,
                 entry->kernel->source);
        PUSH(load->scratch, smallest->keys, entry->key);
    }
    return units;
}

static void compile_missing(Load *load, CacheFolder *folder) {
    Arena *scratch = load->scratch;
    const Device *device = load->request->device;
    int jobs = (int)max_int(1, min_int(load->request->jobs, load->entries.count));
    int count = count_units(load, jobs);
    const SourceUnit *units = fill_units(load, count);
    cache_folder_start_work(folder);
    Compilation *compilations = NEW_ARRAY(scratch, Compilation, count);
    for (int i = 0; i < count; i++) {
        compilations[i] = (Compilation){string_format(scratch, "%s/unit%d.c", folder->work, i),
                                        string_format(scratch, "%s/unit%d.so", folder->work, i)};
        if (!device->gpu)
            cache_folder_write(compilations[i].source, units[i].source.chars,
                               units[i].source.length);
    }
    if (device->gpu)
        gpu_units_compile(scratch, device, jobs, count, units, compilations);
    else
        toolchain_compile(scratch, device, folder->work, jobs, count, compilations);
    for (int i = 0; i < count; i++) {
        const char *fault = load_unit(load, compilations[i].library);
        if (fault)
            fail_with(ERROR_TOOLCHAIN, "cannot load what the compiler made: %s", fault);
        cache_folder_keep(folder, compilations[i].library, units[i].keys.count,
                          units[i].keys.items);
    }
    drop_loaded_entries(load);
    if (load->entries.count)
        fail_with(ERROR_TOOLCHAIN, "what the compiler made lacks the function %s",
                  load->entries.items[0].symbol);
}

static void load_kept(Load *load, const CacheFolder *folder) {
    FOR_EACH (entry, load->entries) {
        const char *path = is_loaded(entry) ? NULL : cache_folder_find(folder, entry->key);
        if (path)
            load_unit(load, path); /* one built against another C library is simply replaced */
    }
    drop_loaded_entries(load);
}

static void load_all(void *argument) {
    Load *load = argument;
    make_entries(load);
    CacheFolder folder = cache_folder_open(load->scratch, load->request->directory);
    load_kept(load, &folder);
    if (load->entries.count && load->request->takes_turns) {
        cache_folder_take_turn(&folder);
        load_kept(load, &folder);
    }
    load->report.compiled = load->entries.count;
    load->report.reused = load->count - load->entries.count;
    if (load->entries.count)
        compile_missing(load, &folder);
    if (folder.problem)
        load->report.note = string_format(
            load->arena, "%s; kernels were compiled in a temporary folder and not kept",
            folder.problem);
}

CacheReport cache_load(Arena *arena, const CacheRequest *request, int count,
                       CachedKernel *kernels) {
    if (request->device->unavailable)
        unsupported("cannot run code for %s here: %s", request->device->target,
                    request->device->unavailable);
    if (!count)
        return (CacheReport){0};
    double start = clock_seconds();
    Load load = {arena, arena_create(arena), request, count, kernels, {0}, {0}};
    /* Compilers and the work folder go at once, however long the caller's arena lives. */
    Error error;
    bool loaded = attempt(load_all, &load, &error);
    arena_free(load.scratch);
    if (!loaded)
        fail_again(&error);
    load.report.seconds = clock_seconds() - start;
    return load.report;
}
