/* taper devices */
#include "cli/job.h"

#include "compile/cache_folder.h"
#include "compile/toolchain.h"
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

static void report_json(Job *job, DeviceList devices, const Machine *machine) {
    Text *json = &job->out;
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
        json_close(json, '}');
    }
    json_close(json, ']');
    json_add_integer(json, "threads", pool_default_threads());
    json_add_string(json, "compiler", machine->compiler);
    json_add_string(json, "compiler_problem", machine->compiler_problem);
    json_add_string(json, "cache", machine->cache.root);
    json_add_string(json, "cache_problem", machine->cache.problem);
}

static void report_text(Job *job, DeviceList devices, const Machine *machine) {
    Arena *arena = job->arena;
    Table table = {arena, .alignments = "lllrrrl"};
    table_add_headings(&table, "device|target|vectors|lanes|L1|L2|runs here");
    FOR_EACH (each, devices) {
        const Device *device = *each;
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
    table_print(&job->out, &table, 0);
    const CacheFolder *cache = &machine->cache;
    text_add(
        &job->out, "\nthreads   %d\ncompiler  %s\ncache     %s\n", pool_default_threads(),
        string_printable(arena, machine->compiler ? machine->compiler : machine->compiler_problem),
        string_printable(arena, cache->problem ? cache->problem : cache->root));
}

void command_devices(Job *job) {
    Machine machine = {job->arena, .cache = cache_folder_open(job->arena, NULL)};
    Error error;
    if (!attempt(find_compiler, &machine, &error))
        machine.compiler_problem = error.message;
    (job->options.json ? report_json : report_text)(job, device_list(job->arena), &machine);
}
