/* taper devices */
#include "workflow/job.h"

#include "cache/folder.h"
#include "cache/toolchain.h"
#include "runtime/pool.h"

typedef struct {
    Arena *arena;
    const char *compiler, *compiler_problem;
    CacheFolder cache;
} Machine;

static void find_compiler(void *argument) {
    Machine *machine = argument;
    Words command = toolchain_command(machine->arena);
    Text text = text_start(machine->arena);
    FOR_EACH (word, command)
        text_add(&text, "%s%s", text.length ? " " : "", *word);
    machine->compiler = text.chars;
}

typedef struct {
    Arena *arena;
    const Device *device;
    const char *name, *problem;
} GpuCompiler;

static void name_gpu_compiler(void *argument) {
    GpuCompiler *compiler = argument;
    compiler->name = gpu_compiler_name(compiler->arena, compiler->device);
}

static GpuCompiler find_gpu_compiler(Arena *arena, const Device *device) {
    GpuCompiler compiler = {arena, .device = device};
    Error error;
    if (!attempt(name_gpu_compiler, &compiler, &error))
        compiler.problem = string_copy(arena, error.message);
    return compiler;
}

static void json_gpu(Job *job, const Device *device) {
    Text *json = &job->json;
    const Driver *driver = device->driver;
    GpuCompiler compiler = find_gpu_compiler(job->arena, device);
    json_add_integer(json, "wave_width", device->gpu->wave_width);
    json_add_integer(json, "shared_bytes", device->gpu->shared_bytes);
    json_add_bool(json, "matrix_instructions", device->gpu->matrix_instruction_count);
    json_add_string(json, "compiler", compiler.name);
    json_add_string(json, "compiler_problem", compiler.problem);
    if (!driver)
        return;
    json_add_string(json, "name", driver->name);
    json_add_string(json, "driver", driver->version);
    json_add_integer(json, "units", driver->units);
    json_add_integer(json, "memory_bytes", driver->memory_bytes);
    json_add_bool(json, "is_processor", driver->is_processor);
}

static void report_json(Job *job, DeviceList devices, const Machine *machine) {
    Text *json = &job->json;
    json_open(json, "devices", '[');
    FOR_EACH (each, devices) {
        const Device *device = *each;
        json_open(json, NULL, '{');
        json_add_string(json, "device", device->kind);
        json_add_string(json, "target", device->target);
        json_add_string(json, "about", device->about);
        json_add_bool(json, "available", !device->unavailable);
        json_add_string(json, "reason", device->unavailable);
        json_add_bool(json, "default", device->is_default);
        json_add_integer(json, "lanes", device->lanes);
        json_add_integer(json, "l1_bytes", device->l1_bytes);
        json_add_integer(json, "l2_bytes", device->l2_bytes);
        if (device->gpu)
            json_gpu(job, device);
        json_close(json, '}');
    }
    json_close(json, ']');
    json_add_integer(json, "threads", pool_default_threads());
    json_add_string(json, "compiler", machine->compiler);
    json_add_string(json, "compiler_problem", machine->compiler_problem);
    json_add_string(json, "cache", machine->cache.root);
    json_add_string(json, "cache_problem", machine->cache.problem);
}

static void add_gpu_row(Table *table, const Device *device) {
    const Driver *driver = device->driver;
    table_add(table, "%s", device->kind);
    table_add(table, "%s", device->target);
    table_add(table, "%s", device->about);
    table_add(table, device->gpu->wave_width > 1 ? "%d" : "-", device->gpu->wave_width);
    table_add(table, "%s", device->gpu->matrix_instruction_count ? "yes" : "no");
    if (driver)
        table_add(table, "yes%s: %s, %d units, %s, %s",
                  driver->is_processor ? ", on the processor" : "", driver->name, driver->units,
                  describe_bytes(table->arena, driver->memory_bytes), driver->version);
    else
        table_add(table, "no");
}

/* The targets of a kind mostly share their reason, so each reason is given once. */
static void report_gpus(Job *job, DeviceList devices) {
    Arena *arena = job->arena;
    Table table = {arena, .alignments = "lllrll"}, remarks = {arena, .alignments = "ll"};
    Map said = map_start(arena);
    table_add_headings(&table, "device|target|GPUs|wave|matrix units|runs here");
    FOR_EACH (each, devices) {
        const Device *device = *each;
        if (!device->gpu)
            continue;
        add_gpu_row(&table, device);
        GpuCompiler compiler = find_gpu_compiler(arena, device);
        const char *texts[] = {device->unavailable,
                               compiler.name ? string_format(arena, "compiler: %s", compiler.name)
                                             : compiler.problem};
        for (int i = 0; i < COUNT_OF(texts); i++) {
            bool repeats = i && texts[0] && string_ends_with(texts[i], texts[0]);
            if (!texts[i] || repeats || map_get(&said, texts[i]))
                continue;
            map_put(&said, texts[i], job);
            table_add(&remarks, "%s", device->kind);
            table_add(&remarks, "%s", texts[i]);
        }
    }
    text_add(&job->text, "\n");
    table_print(&job->text, &table, 0);
    text_add(&job->text, "\n");
    table_print(&job->text, &remarks, 0);
}

static void report_text(Job *job, DeviceList devices, const Machine *machine) {
    Arena *arena = job->arena;
    Table table = {arena, .alignments = "lllrrrl"};
    table_add_headings(&table, "device|target|vectors|lanes|L1|L2|runs here");
    FOR_EACH (each, devices) {
        const Device *device = *each;
        if (device->gpu)
            continue;
        table_add(&table, "%s", device->kind);
        table_add(&table, "%s", device->target);
        table_add(&table, "%s", device->about);
        table_add(&table, "%d", device->lanes);
        table_add(&table, "%s", describe_bytes(arena, device->l1_bytes));
        table_add(&table, "%s", describe_bytes(arena, device->l2_bytes));
        if (device->unavailable)
            table_add(&table, "no: %s", device->unavailable);
        else
            table_add(&table, "yes%s", device->is_default ? " (the default)" : "");
    }
    table_print(&job->text, &table, 0);
    report_gpus(job, devices);
    const CacheFolder *cache = &machine->cache;
    text_add(
        &job->text, "\nthreads   %d\ncompiler  %s\ncache     %s\n", pool_default_threads(),
        string_printable(arena, machine->compiler ? machine->compiler : machine->compiler_problem),
        string_printable(arena, cache->problem ? cache->problem : cache->root));
}

void workflow_devices(Job *job) {
    Machine machine = {job->arena, .cache = cache_folder_open(job->arena, job->options.cache)};
    Error error;
    if (!attempt(find_compiler, &machine, &error))
        machine.compiler_problem = error.message;
    DeviceList devices = device_list(job->arena), gpus = gpu_list(job->arena);
    FOR_EACH (gpu, gpus)
        PUSH(job->arena, devices, *gpu);
    report_json(job, devices, &machine);
    report_text(job, devices, &machine);
}
