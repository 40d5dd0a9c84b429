#include "cli/job.h"

#include "cli/bar.h"
#include "compile/library.h"
#include "train/agreement.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum { LAYERS_NAMED = 3 };

/* Notes with one text. */
typedef struct {
    const char *text;
    LIST(const char *) layers;
} NoteGroup;

void job_note(const Job *job, const char *format, ...) {
    if (job->options.quiet)
        return;
    Text text = text_start(job->arena);
    va_list arguments;
    va_start(arguments, format);
    text_add_list(&text, format, arguments);
    va_end(arguments);
    bar_erase(job->bar);
    fprintf(stderr, "note: %s\n", string_printable(job->arena, text.chars));
}

static void show_group(const Job *job, const NoteGroup *group) {
    Text where = text_start(job->arena);
    int count = group->layers.count;
    if (count > 1)
        text_add(&where, "%d layers (", count);
    for (int i = 0; i < count && i < LAYERS_NAMED; i++)
        text_add(&where, "%s'%s'", i ? ", " : count == 1 ? "layer " : "", group->layers.items[i]);
    if (count > 1)
        text_add(&where, "%s)", count > LAYERS_NAMED ? ", ..." : "");
    job_note(job, "%s%s%s", where.chars, count ? ": " : "", group->text);
}

void job_show_notes(const Job *job, const Graph *graph) {
    job_show_note_list(job, graph->notes.items, graph->notes.count);
}

void job_show_note_list(const Job *job, const Note *notes, int count) {
    Arena *arena = job->arena;
    Map by_text = map_start(arena), named = map_start(arena);
    LIST(NoteGroup *) groups = {0};
    for (int i = 0; i < count; i++) {
        const Note *note = &notes[i];
        NoteGroup *group = map_get(&by_text, note->text);
        if (!group) {
            group = NEW(arena, NoteGroup);
            group->text = note->text;
            map_put(&by_text, note->text, group);
            PUSH(arena, groups, group);
        }
        const char *pair = string_format(arena, "%p%s", (void *)group, note->layer);
        if (note->layer[0] && !map_get(&named, pair))
            PUSH(arena, group->layers, note->layer);
        map_put(&named, pair, group);
    }
    FOR_EACH (group, groups)
        show_group(job, *group);
}

void job_finish(Job *job) {
    if (!ranks_leads(job->ranks) || job->is_finished)
        return;
    job->is_finished = true;
    if (job->options.json)
        text_add(&job->out, "}\n");
    if (fwrite(job->out.chars, 1, job->out.length, stdout) != job->out.length || fflush(stdout))
        fail_with(ERROR_IO, "cannot write to standard output: %s", strerror(errno));
}

const Model *job_load(Job *job, bool to_compile) {
    if (job->device->unavailable && job->options.command != COMMAND_inspect)
        unsupported("this machine cannot run code for %s: %s", job->device->target,
                    job->device->unavailable);
    const Model *model = job->model =
        model_load_any(job->arena, job->options.model, job->options.model_name);
    if (to_compile)
        model_require_complete(job->arena, model);
    blame_push(&job->blame, NULL, job->options.model);
    Command command = job->options.command;
    if (command != COMMAND_run && (command != COMMAND_bench || job->options.profile))
        graph_require_nodes(model->graph);
    if (command == COMMAND_run || command == COMMAND_compile)
        require_mode(job->arena, model->graph, job_compile_options(job).mode);
    require_same_model(job->arena, job->ranks, model);
    return model;
}

CompileOptions job_compile_options(const Job *job) {
    int threads = job->options.threads ? job->options.threads : ranks_default_threads(job->ranks);
    return (CompileOptions){.device = job->device,
                            .threads = threads,
                            .ranks = job->ranks,
                            .mode = (Mode)(MODE_EVAL + job->options.mode),
                            .seed = (uint64_t)job->options.training.seed,
                            .resets_state = job->options.resets_state,
                            .avoids_winograd = job->options.no_winograd,
                            .tuning_file = job->options.tuning,
                            .autocast = (Autocast)(AUTOCAST_BF16 + job->options.autocast)};
}

Build *job_build(const Job *job, Arena *arena, const Graph *graph, const int64_t *sizes) {
    CompileOptions *options = NEW(arena, CompileOptions);
    *options = job_compile_options(job);
    options->sizes = job->options.specialize ? sizes : NULL;
    return build_create(arena, graph, options);
}

Program *job_program(const Job *job, Arena *arena, const Build *build) {
    Program *program = program_create(arena, build);
    job_show_notes(job, build->graph);
    const char *note = program_cache_report(program).note;
    if (note)
        job_note(job, "%s", note);
    return program;
}

int64_t *example_sizes(Arena *arena, const Graph *graph) {
    int64_t *sizes = NEW_ARRAY(arena, int64_t, graph->symbols.count);
    for (int i = 0; i < graph->symbols.count; i++)
        sizes[i] = graph->symbols.items[i].hint;
    return sizes;
}

const char *output_name(Arena *arena, int index) {
    return string_format(arena, "out%d", index);
}

void json_launch(Text *json, const Launch *launch) {
    json_add_integer(json, "kernel", launch->kernel);
    json_add_string(json, "layer", launch->layer);
    json_add_string(json, "summary", launch->summary);
    json_add_string(json, "schedule", launch->schedule);
    json_add_real(json, "flops", launch->flops);
    json_add_real(json, "bytes", launch->bytes);
}

void table_add_launch(Table *table, const Launch *launch) {
    table_add(table, "%d", launch->kernel);
    table_add(table, "%s", launch->layer[0] ? launch->layer : "-");
    table_add(table, "%s", launch->summary);
    table_add(table, "%s", launch->schedule);
}
