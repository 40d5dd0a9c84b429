/* taper tune */
#include "tune/tuner.h"
#include "workflow/inputs.h"
#include "workflow/task.h"

#include <math.h>
#include <stdio.h>

#define DEFAULT_SECONDS 60.0

static const char *list_values(Arena *arena, const KnobRow *row, const char *quote) {
    Text values = text_start(arena);
    for (int i = 0; i < row->count; i++) {
        text_add(&values, "%s%s", i ? ", " : "", quote);
        knob_value_print(&values, row, row->values[i]);
        text_add(&values, "%s", quote);
    }
    return values.chars;
}

static void list_knobs(Job *job) {
    KnobRows rows = device_knobs(job->arena, job->device);
    Text *json = &job->json;
    Table table = {job->arena, .alignments = "lll"};
    table_add_headings(&table, "knob|values|meaning");
    json_add_string(json, "target", job->device->target);
    json_open(json, "knobs", '[');
    FOR_EACH (row, rows) {
        table_add(&table, "%s", row->name);
        table_add(&table, "%s", list_values(job->arena, row, ""));
        table_add(&table, "%s", row->about);
        json_open(json, NULL, '{');
        json_add_string(json, "name", row->name);
        json_open(json, "values", '[');
        text_add(json, "%s", list_values(job->arena, row, row->words[0] ? "\"" : ""));
        json_close(json, ']');
        json_add_string(json, "about", row->about);
        json_close(json, '}');
    }
    json_close(json, ']');
    table_print(&job->text, &table, 0);
}

static void json_row(Text *json, const KnobRows *knobs, const TuneRow *row) {
    json_open(json, NULL, '{');
    json_add_string(json, "kind", row->is_layer ? "layer" : "kernel");
    json_add_string(json, "layer", row->costliest->layer);
    json_add_string(json, "summary", row->costliest->summary);
    json_add_integer(json, "launches", row->launches);
    json_add_real(json, "before_ms", row->before_ms);
    json_add_real(json, "after_ms", row->after_ms);
    json_open(json, "knobs", '{');
    FOR_EACH (knob, *knobs) {
        int value = row->setting.values[knob->knob];
        if (setting_has(&row->setting, knob->knob) && knob->words[0])
            json_add_string(json, knob->name, knob->words[value]);
        else if (setting_has(&row->setting, knob->knob))
            json_add_integer(json, knob->name, value);
    }
    json_close(json, '}');
    json_close(json, '}');
}

static void report_json(Job *job, const KnobRows *knobs, const TuneResult *result) {
    Text *json = &job->json;
    json_add_real(json, "before_ms", result->was_tuned ? NAN : result->before_ms);
    json_add_real(json, "after_ms", result->was_tuned ? NAN : result->after_ms);
    json_add_integer(json, "measured", result->measured);
    json_add_integer(json, "pruned", result->pruned);
    json_add_integer(json, "failed", result->failed);
    json_add_integer(json, "wrong", result->wrong);
    json_add_bool(json, "was_tuned", result->was_tuned);
    json_add_bool(json, "out_of_time", result->out_of_time);
    json_add_string(json, "database", result->database);
    json_open(json, "kernels", '[');
    FOR_EACH (row, result->rows)
        json_row(json, knobs, row);
    json_close(json, ']');
}

static void report_text(Job *job, const KnobRows *knobs, const TuneResult *result) {
    Text *text = &job->text;
    const char *database = string_printable(job->arena, result->database);
    if (result->was_tuned) {
        text_add(text, "It is tuned already, in %s; --again searches on.\n", database);
        return;
    }
    Table table = {job->arena, .alignments = "rrrlll"};
    table_add_headings(&table, "before ms|after ms|launches|layer|kernel|knobs");
    FOR_EACH (row, result->rows) {
        table_add(&table, "%s",
                  isnan(row->before_ms) ? "-" : string_format(job->arena, "%.3f", row->before_ms));
        table_add(&table, "%.3f", row->after_ms);
        table_add(&table, "%d", row->launches);
        table_add(&table, "%s", row->costliest->layer[0] ? row->costliest->layer : "-");
        table_add(&table, "%s%s", row->is_layer ? "all of " : "", row->costliest->summary);
        table_add(&table, "%s", setting_describe(job->arena, knobs, &row->setting));
    }
    table_print(text, &table, 0);
    text_add(text, "\nrun         %.4g ms before, %.4g ms after (%.2fx)\n", result->before_ms,
             result->after_ms, result->before_ms / result->after_ms);
    text_add(text, "candidates  %d measured, %d pruned, %d failed to compile or run, %d wrong\n",
             result->measured, result->pruned, result->failed, result->wrong);
    text_add(text, "database    %s\n", database);
}

static bool goes_on(void *context, double share, int measured) {
    enum { PARTS = 1000 };
    const Job *job = context;
    char words[PROGRESS_BYTES];
    snprintf(words, sizeof words, "tuning  %d candidates", measured);
    job_tell(job, &(taper_event){TAPER_EVENT_PROGRESS, words, "tuning", (int64_t)(share * PARTS),
                                 PARTS, .loss = NAN, .keeps_work = true});
    return !*job->is_stopping;
}

static Subject inference_subject(Job *job) {
    Inputs inputs = inputs_load(job);
    Subject subject = {inputs.graph, job_compile_options(job), inputs.tensors};
    subject.options.sizes = job->options.static_sizes ? inputs.sizes : NULL;
    return subject;
}

static Subject training_subject(Job *job, const Model *model) {
    Task task = task_start(job, model);
    Data data = task_open(job, &task, &job->options.data);
    Sampling sampling = {data.dataset, data.batch, data.dataset->count, .shuffle = false};
    Source *source = source_open(job->arena, &data, &sampling, 1);
    Batch batch;
    source->seek(source, 0, 0);
    ensure(source->next(source, &batch));
    Subject subject = {.options = job_compile_options(job)};
    subject.options.trains = true;
    TrainOptions train = train_options(job->arena, &job->options, &data.objective, false);
    Trainer *trainer = trainer_create(job->arena, model, &train, &subject.options);
    Tensor *inputs;
    subject.graph = trainer_rehearsal(job->arena, trainer, &batch, &inputs);
    subject.inputs = inputs;
    return subject;
}

void workflow_tune(Job *job) {
    const Options *options = &job->options;
    if (options->list) {
        list_knobs(job);
        return;
    }
    const Model *model = job_load(job, true);
    TuneRequest request = {
        options->data.name ? training_subject(job, model) : inference_subject(job),
        HAS(options, seconds) ? options->seconds : DEFAULT_SECONDS, options->again, goes_on, job};
    goes_on(job, 0, 0);
    TuneResult result = tune(job->arena, &request);
    if (result.note)
        job_note(job, "%s", result.note);
    if (result.interrupted)
        fail_stopped("; what was found is kept in %s", result.database);
    if (result.failed)
        job_note(job, "the first candidate that failed: %.300s", result.first_failure);
    if (result.out_of_time)
        job_note(job,
                 "the time ran out before the search did; another 'taper tune' goes on from here");
    KnobRows knobs = device_knobs(job->arena, job->device);
    report_json(job, &knobs, &result);
    report_text(job, &knobs, &result);
}
