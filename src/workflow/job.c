#include "workflow/job.h"

#include "program/library.h"
#include "train/agreement.h"
#include "workflow/page.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum { LAYERS_NAMED = 3 };

/* Notes with one text. */
typedef struct {
    const char *text;
    LIST(const char *) layers;
} NoteGroup;

void job_tell(const Job *job, const taper_event *event) {
    const Given *given = job->given;
    int answer = given && given->listener ? given->listener(given->context, event) : TAPER_GO_ON;
    *job->is_stopping |= answer != TAPER_GO_ON;
    if (answer == TAPER_ABANDON)
        fail_stopped("%s", "");
}

void job_say(const Job *job, int kind, const char *format, ...) {
    if (!ranks_leads(job->ranks))
        return;
    Text text = text_start(job->arena);
    va_list arguments;
    va_start(arguments, format);
    text_add_list(&text, format, arguments);
    va_end(arguments);
    job_tell(job, &(taper_event){kind, string_printable(job->arena, text.chars), .loss = NAN});
}

const char *word_progress(char words[PROGRESS_BYTES], const char *doing, int64_t done,
                          int64_t total) {
    if (total)
        snprintf(words, PROGRESS_BYTES, "%s %" PRId64 "/%" PRId64, doing, done, total);
    else
        snprintf(words, PROGRESS_BYTES, "%s %" PRId64, doing, done);
    return words;
}

void job_progress(const Job *job, const char *phase, int64_t done, int64_t total, double loss) {
    char words[PROGRESS_BYTES];
    job_tell(job, &(taper_event){TAPER_EVENT_PROGRESS, word_progress(words, phase, done, total),
                                 phase, done, total, done, .loss = loss});
    if (*job->is_stopping)
        fail_stopped("%s", "");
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

static void complete_report(Job *job) {
    json_close(&job->json, '}');
    if (!job->page.length)
        job->page = page_of_text(job->arena, job->path ? job->path : "taper", job->text.chars);
    job->report = (taper_report){job->text.chars, job->json.chars, job->page.chars};
}

void job_finish(Job *job) {
    if (job->report.text || !ranks_leads(job->ranks))
        return;
    complete_report(job);
    job_tell(job, &(taper_event){TAPER_EVENT_REPORT, job->report.text, .loss = NAN,
                                 .report = &job->report});
}

static void (*const workflows[])(Job *) = {
#define X(name, command, takes_inputs, about) workflow_##name,
    WORKFLOW_ROWS(X)
#undef X
};

void job_carry_out(Job *job) {
    Arena *arena = job->arena;
    int reader = 1 << job->workflow;
    job->json = text_start(arena);
    job->text = text_start(arena);
    job->is_stopping = NEW(arena, bool);
    json_open(&job->json, NULL, '{');
    job->options = *options_read(arena, job->given, reader);
    job_join_ranks(job);
    options_check(arena, &job->options, reader);
    if (reader & WITH_MODEL && !job->path && !job->options.list)
        reject("a model is needed: a .pt2 file from torch.export.save");
    job->device = device_find_in_turn(arena, job->options.device, job->options.target,
                                      ranks_own_on_host(job->ranks));
    ranks_require_same(job->ranks, "their devices", job->device->kind);
    workflows[job->workflow](job);
    blame_forget();
    ranks_meet(job->ranks); /* so that no result is shown before another rank's failure */
    job_finish(job);
    taper_report *report = &job->report;
    for (int i = 0; i < 3; i++) {
        const char **form = i == 0 ? &report->text : i == 1 ? &report->json : &report->html;
        *form = ranks_share_text(job->ranks, *form ? *form : "");
    }
    ranks_leave(job->ranks);
}

static void require_device(const Job *job) {
    if (job->device->unavailable && job->workflow != WORKFLOW_inspect)
        unsupported("this machine cannot run code for %s: %s", job->device->target,
                    job->device->unavailable);
}

const Model *job_load(Job *job, bool to_compile) {
    require_device(job);
    const Model *model = job->model =
        model_load_any(job->arena, job->path, job->options.model_name);
    if (to_compile)
        model_require_complete(job->arena, model);
    blame_push(&job->blame, NULL, job->path);
    Workflow workflow = job->workflow;
    if (workflow != WORKFLOW_run && (workflow != WORKFLOW_bench || job->options.profile))
        model_require_nodes(model);
    if (workflow == WORKFLOW_run || workflow == WORKFLOW_compile)
        require_mode(job->arena, model->graph, job_compile_options(job).mode);
    require_same_model(job->arena, job->ranks, "their models", model);
    return model;
}

Methods job_load_methods(Job *job) {
    Arena *arena = job->arena;
    const Options *options = &job->options;
    require_device(job);
    if (!options->all_models && (options->model_name || !model_needs_name(arena, job->path))) {
        const Model *model = job_load(job, true);
        return method_alone(arena, model, model->graph);
    }
    Models models = model_load_all(arena, job->path);
    FOR_EACH (model, models)
        model_require_complete(arena, *model);
    job->model = models.items[0];
    blame_push(&job->blame, NULL, job->path);
    model_require_nodes(job->model);
    Methods methods = methods_join(arena, models);
    if (job->workflow == WORKFLOW_compile)
        methods_require_mode(arena, &methods, job_compile_options(job).mode);
    return methods;
}

CompileOptions job_compile_options(const Job *job) {
    return compile_options(&job->options, job->device, job->ranks);
}

Build *job_build(const Job *job, Arena *arena, const Graph *graph, const int64_t *sizes) {
    CompileOptions *options = NEW(arena, CompileOptions);
    *options = job_compile_options(job);
    options->sizes = job->options.static_sizes ? sizes : NULL;
    return model_build(arena, job->model, graph, options);
}

Program *job_program(const Job *job, Arena *arena, const Build *build) {
    Methods methods = method_alone(arena, job->model, job->model->graph);
    bool starts_warm = job->workflow == WORKFLOW_run || job->workflow == WORKFLOW_bench;
    Program *program =
        programs_create(arena, starts_warm ? &methods : NULL, (Builds){&build, 1, 1})[0];
    job_show_notes(job, build->graph);
    const char *note = program_cache_report(program).note;
    if (note)
        job_note(job, "%s", note);
    return program;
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
