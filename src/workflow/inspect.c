/* taper inspect */
#include "workflow/overview.h"

#include "cache/folder.h"
#include "cache/toolchain.h"
#include "graph/print.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

static void report_listing(Job *job, const char *key, Text listing) {
    json_add_string(&job->json, key, listing.chars);
    job->text = listing;
}

static void report_kernels(Job *job, const Build *build) {
    json_open(&job->json, "launches", '[');
    FOR_EACH (launch, build->launches) {
        json_open(&job->json, NULL, '{');
        json_add_bool(&job->json, "prepares", launch->prepares);
        json_launch(&job->json, launch);
        json_close(&job->json, '}');
    }
    json_close(&job->json, ']');
    Table table = {job->arena, .alignments = "rlll"};
    int preparing = 0;
    FOR_EACH (launch, build->launches) {
        preparing += launch->prepares;
        if (!launch->prepares)
            table_add_launch(&table, launch);
    }
    table_print(&job->text, &table, 0);
    if (preparing)
        job_info(job, "launches that prepare weights run only once; the JSON lists those %d too",
                 preparing);
}

static void report_file(Job *job, const char *name, const char *data, size_t size) {
    const char *folder = job->options.output;
    const char *path = folder ? string_format(job->arena, "%s/%s", folder, name) : name;
    if (folder)
        file_write(job->arena, path, data, size);
    json_open(&job->json, NULL, '{');
    json_add_string(&job->json, "path", path);
    json_add_integer(&job->json, "bytes", (int64_t)size);
    json_close(&job->json, '}');
    text_add(&job->text, "%s  %s\n", string_printable(job->arena, path),
             describe_bytes(job->arena, (int64_t)size));
}

/* Compiled elsewhere, so that a failure leaves nothing half made in the user's folder. */
static Bytes compile_for_cpu(const Job *job, Text source) {
    Arena *arena = job->arena;
    CacheFolder cache = cache_folder_open(arena, job->options.cache);
    cache_folder_start_work(&cache);
    Compilation compilation = {string_format(arena, "%s/kernels.c", cache.work),
                               string_format(arena, "%s/kernels.so", cache.work)};
    cache_folder_write(compilation.source, source.chars, source.length);
    toolchain_compile(arena, job->device, cache.work, 1, 1, &compilation);
    return file_read(arena, compilation.library);
}

static void report_binary(Job *job, Text source) {
    Arena *arena = job->arena;
    const Device *device = job->device;
    Bytes binary =
        device->gpu ? gpu_compile(arena, device, source.chars) : compile_for_cpu(job, source);
    GpuSuffixes suffixes = device->gpu ? gpu_suffixes(device) : (GpuSuffixes){"c", "so"};
    blame_pop(&job->blame);
    const char *folder = job->options.output;
    if (!folder)
        job_note(job, "the files are not kept without -o DIR");
    else if (mkdir(folder, 0777) != 0 && errno != EEXIST)
        fail_with(ERROR_IO, "%s: cannot make the folder: %s", folder, strerror(errno));
    json_open(&job->json, "files", '[');
    report_file(job, string_format(arena, "kernels.%s", suffixes.source), source.chars,
                source.length);
    report_file(job, string_format(arena, "kernels.%s", suffixes.binary), binary.data, binary.size);
    json_close(&job->json, ']');
}

static const Build *build_noted(const Job *job, const Graph *graph) {
    const Build *build = job_build(job, job->arena, graph, example_sizes(job->arena, graph));
    job_show_notes(job, build->graph);
    return build;
}

static void report_loops(Job *job, const Graph *graph) {
    Device *device = arena_copy(job->arena, job->device, 1, sizeof *device);
    device->dialect = DIALECT_LOOPS;
    job->device = device;
    const Build *build = build_noted(job, graph);
    Text listing = text_start(job->arena);
    for (int i = 0; i < build->sources.count; i++)
        text_add(&listing, "%skernel_%d: %s", i ? "\n" : "", i, build->sources.items[i]);
    report_listing(job, "loops", listing);
}

static const Model *with_wanted_shapes(const Job *job, const Model *model) {
    Fit fit = fit_wanted_shapes(job->arena, &job->options, model);
    if (!fit.sizes)
        return model;
    Model *copy = arena_copy(job->arena, model, 1, sizeof *model);
    copy->graph = graph_copy(job->arena, fit.graph, fit.sizes, NULL);
    return copy;
}

void workflow_inspect(Job *job) {
    const Model *model = with_wanted_shapes(job, job_load(job, job->options.stage != STAGE_NONE));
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
    case STAGE_LOOPS: report_loops(job, graph); break;
    case STAGE_SOURCE:
        report_listing(job, "source", build_whole_source(job->arena, build_noted(job, graph)));
        break;
    case STAGE_BINARY:
        report_binary(job, build_whole_source(job->arena, build_noted(job, graph)));
        break;
    default: unreachable();
    }
}
