/* taper compile */
#include "workflow/job.h"

#include "standalone/standalone.h"

#include <sys/stat.h>

/* In the order of the table, which is best first, and each once. */
static DeviceList choose_targets(const Job *job) {
    Arena *arena = job->arena;
    const Options *options = &job->options;
    DeviceList chosen = {0};
    if (!options->targets.count)
        PUSH(arena, chosen, job->device);
    FOR_EACH (name, options->targets) {
        const Device *device = device_find(arena, options->device, *name);
        int at = 0;
        while (at < chosen.count && chosen.items[at]->place < device->place)
            at++;
        if (at < chosen.count && chosen.items[at]->place == device->place && !device->gpu &&
            !chosen.items[at]->gpu)
            continue;
        PUSH(arena, chosen, NULL);
        for (int i = chosen.count - 1; i > at; i--)
            chosen.items[i] = chosen.items[i - 1];
        chosen.items[at] = device;
    }
    return chosen;
}

static void report_json(Job *job, const StandaloneOptions *options, const Standalone *result) {
    Text *json = &job->json;
    json_add_string(json, "folder", options->folder);
    json_add_string(json, "name", options->name);
    json_open(json, "targets", '[');
    FOR_EACH (variant, result->variants)
        json_add_string(json, NULL, variant_device(variant)->target);
    json_close(json, ']');
    json_add_string(json, "weights", result->embeds ? "embedded" : "file");
    json_add_integer(json, "weight_bytes", result->weight_bytes);
    json_open(json, "packed_at_load", '[');
    FOR_EACH (load, result->loads)
        json_add_integer(json, NULL, load->bytes);
    json_close(json, ']');
    json_open(json, "files", '[');
    FOR_EACH (file, result->files)
        json_add_string(json, NULL, *file);
    json_close(json, ']');
}

static const char *describe_load(const Job *job, LoadWork load) {
    if (!load.bytes)
        return "packs nothing";
    const char *bytes = describe_bytes(job->arena, load.bytes);
    if (load.is_forced)
        return string_format(job->arena, "packs %s, since its code does not run here", bytes);
    if (job->options.prepack_all)
        return string_format(job->arena, "packs %s", bytes);
    return string_format(job->arena, "packs %s, which %s would store", bytes,
                         SPELT(&job->options, prepack_all));
}

static void report_text(Job *job, const StandaloneOptions *options, const Standalone *result) {
    Arena *arena = job->arena;
    Table table = {arena, .alignments = "lr"};
    FOR_EACH (file, result->files) {
        const char *path = string_format(arena, "%s/%s", options->folder, *file);
        struct stat status;
        bool is_file = lstat(path, &status) == 0 && S_ISREG(status.st_mode);
        table_add(&table, "%s", path);
        table_add(&table, "%s", is_file ? describe_bytes(arena, status.st_size) : "");
    }
    table_print(&job->text, &table, 0);
    text_add(&job->text, "\nweights  %s, %s\n", describe_bytes(arena, result->weight_bytes),
             result->embeds ? "embedded" : "mapped from their file");
    for (int i = 0; i < result->variants.count; i++) {
        const Device *device = variant_device(&result->variants.items[i]);
        text_add(&job->text, "target   %s (%s); a load %s\n", device->target, device->about,
                 describe_load(job, result->loads.items[i]));
    }
}

static void report_methods(Job *job, const Methods *methods) {
    json_open(&job->json, "methods", '[');
    FOR_EACH (method, methods->each) {
        json_add_string(&job->json, NULL, method->model->name);
        if (methods->each.count > 1)
            text_add(&job->text, "method   %s%s\n",
                     string_printable(job->arena, method->model->name),
                     method->shares_state ? ", which shares state" : "");
    }
    json_close(&job->json, ']');
}

void workflow_compile(Job *job) {
    const Options *given = &job->options;
    StandaloneOptions options = {.folder = given->output,
                                 .name = given->name,
                                 .targets = choose_targets(job),
                                 .compile = job_compile_options(job),
                                 .fixes_threads = given->threads > 0,
                                 .weights = (WeightPlace)(given->weights + 1),
                                 .prepacks_all = given->prepack_all};
    Methods methods = job_load_methods(job);
    FOR_EACH (method, methods.each)
        method->sizes = given->static_sizes ? example_sizes(job->arena, method->graph) : NULL;
    Standalone result = standalone_write(job->arena, &methods, &options);
    LIST(Note) all = {0};
    FOR_EACH (variant, result.variants)
        FOR_EACH (build, *variant)
            FOR_EACH (note, (*build)->graph->notes)
                PUSH(job->arena, all, *note);
    job_show_note_list(job, all.items, all.count);
    if (!given->targets.count && !given->target)
        job_note(job,
                 "the library needs %s, as this processor has; for older ones too, give "
                 "--target several times",
                 job->device->about);
    report_json(job, &options, &result);
    report_text(job, &options, &result);
    report_methods(job, &methods);
}
