/* taper inspect */
#include "cli/overview.h"

#include "compile/cache_folder.h"
#include "compile/toolchain.h"
#include "graph/print.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

static void report_listing(Job *job, const char *key, Text listing) {
    if (job->options.json)
        json_add_string(&job->out, key, listing.chars);
    else
        job->out = listing;
}

static void report_kernels(Job *job, const Build *build) {
    if (job->options.json) {
        json_open(&job->out, "launches", '[');
        FOR_EACH (launch, build->launches) {
            json_open(&job->out, NULL, '{');
            json_add_bool(&job->out, "prepares", launch->prepares);
            json_launch(&job->out, launch);
            json_close(&job->out, '}');
        }
        json_close(&job->out, ']');
        return;
    }
    Table table = {job->arena, .alignments = "rlll"};
    int preparing = 0;
    FOR_EACH (launch, build->launches) {
        preparing += launch->prepares;
        if (!launch->prepares)
            table_add_launch(&table, launch);
    }
    table_print(&job->out, &table, 0);
    if (preparing)
        job_note(job, "launches that prepare weights run only once; --json lists those %d too",
                 preparing);
}

static void report_file(Job *job, const char *name, const char *data, size_t size) {
    const char *folder = job->options.output;
    const char *path = folder ? string_format(job->arena, "%s/%s", folder, name) : name;
    if (folder)
        file_write(job->arena, path, data, size);
    if (job->options.json) {
        json_open(&job->out, NULL, '{');
        json_add_string(&job->out, "path", path);
        json_add_integer(&job->out, "bytes", (int64_t)size);
        json_close(&job->out, '}');
    } else {
        text_add(&job->out, "%s  %s\n", string_printable(job->arena, path),
                 describe_bytes(job->arena, (int64_t)size));
    }
}

/* Compiled elsewhere, so that a failure leaves nothing half made in the user's folder. */
static Bytes compile_for_cpu(Arena *arena, const Device *device, Text source) {
    CacheFolder cache = cache_folder_open(arena, NULL);
    cache_folder_start_work(&cache);
    Compilation compilation = {string_format(arena, "%s/kernels.c", cache.work),
                               string_format(arena, "%s/kernels.so", cache.work)};
    cache_folder_write(compilation.source, source.chars, source.length);
    toolchain_compile(arena, device, cache.work, 1, 1, &compilation);
    return file_read(arena, compilation.library);
}

static void report_binary(Job *job, Text source) {
    Arena *arena = job->arena;
    const Device *device = job->device;
    Bytes binary = device->gpu ? gpu_compile(arena, device, source.chars)
                               : compile_for_cpu(arena, device, source);
    GpuSuffixes suffixes = device->gpu ? gpu_suffixes(device->gpu) : (GpuSuffixes){"c", "so"};
    blame_pop(&job->blame);
    const char *folder = job->options.output;
    if (!folder)
        job_note(job, "the files are not kept without -o DIR");
    else if (mkdir(folder, 0777) != 0 && errno != EEXIST)
        fail_with(ERROR_IO, "%s: cannot make the folder: %s", folder, strerror(errno));
    if (job->options.json)
        json_open(&job->out, "files", '[');
    report_file(job, string_format(arena, "kernels.%s", suffixes.source), source.chars,
                source.length);
    report_file(job, string_format(arena, "kernels.%s", suffixes.binary), binary.data, binary.size);
    if (job->options.json)
        json_close(&job->out, ']');
}

static const Build *build_noted(const Job *job, const Graph *graph) {
    const Build *build = job_build(job, job->arena, graph, example_sizes(job->arena, graph));
    job_show_notes(job, build->graph);
    return build;
}

void command_inspect(Job *job) {
    const Model *model = job_load(job, job->options.stage != STAGE_NONE);
    const Graph *graph = model->graph;
    Autocast autocast = job_compile_options(job).autocast;
    switch (job->options.stage) {
    case STAGE_NONE:
        job_show_notes(job, autocast ? pass_autocast(graph, autocast_dtype(autocast)) : graph);
        overview_report(job, model);
        break;
    case STAGE_GRAPH: {
        if (autocast)
            graph = build_noted(job, graph)->graph;
        else
            job_show_notes(job, graph);
        Text listing = text_start(job->arena);
        graph_print(&listing, graph_copy(job->arena, graph, NULL, NULL)); /* without unused nodes */
        report_listing(job, "graph", listing);
        break;
    }
    case STAGE_KERNELS: report_kernels(job, build_noted(job, graph)); break;
    case STAGE_SOURCE:
        report_listing(job, "source", build_whole_source(job->arena, build_noted(job, graph)));
        break;
    case STAGE_BINARY:
        report_binary(job, build_whole_source(job->arena, build_noted(job, graph)));
        break;
    }
}
