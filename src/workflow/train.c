/* taper train */
#include "workflow/train.h"

#include "base/clock.h"
#include "base/integer.h"
#include "passes/passes.h"
#include "pt2/write.h"
#include "train/settings.h"
#include "workflow/outputs.h"
#include "workflow/page.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

/* The least that the written model takes. */
static int64_t stored_bytes(Arena *arena, const Model *model) {
    Map seen = map_start(arena);
    int64_t bytes = 0;
    FOR_EACH (weight, model->weights) {
        void **slot = map_slot(&seen, &(*weight)->storage, sizeof(void *));
        if (!*slot && (*weight)->role == WEIGHT_PARAMETER)
            bytes += (*weight)->storage->bytes;
        *slot = slot;
    }
    return bytes;
}

static const Model *load_model(Job *job) {
    const Options *options = &job->options;
    const Model *model = job_load(job, true);
    if (options->classes)
        model = job->model =
            pt2_with_classes(job->arena, model, options->classes, (uint64_t)options->seed);
    if (!names_weights_file(options->output))
        pt2_require_writable(job->arena, model);
    blame_pop(&job->blame);
    if (ranks_leads(job->ranks))
        require_room(job->arena, options->output, stored_bytes(job->arena, model));
    blame_push(&job->blame, NULL, job->path);
    return model;
}

void training_open_data(TrainingRun *run) {
    const Job *job = run->job;
    const Options *options = &job->options;
    if (options->save_loss && !names_weights_file(options->save_loss))
        pt2_require_writable(job->arena, run->task.objective.module);
    if (options->data.name)
        run->data = task_open(job, &run->task, &options->data);
    if (options->val.name) {
        run->validation = task_open(job, &run->task, &options->val);
        task_plan_evaluation(job, &run->validation);
    }
}

static bool shuffles(const TrainingRun *run) {
    const Job *job = run->job;
    if (HAS(&job->options, shuffle) || run->data.batches)
        return job->options.shuffle;
    if (job->options.state || !graph_carries_state(job->arena, run->task.model->graph))
        return true;
    job_info(job, "the model carries state from batch to batch, so the samples go in the data's "
                  "order; see --state reset and --shuffle");
    return false;
}

static void plan(TrainingRun *run) {
    const Job *job = run->job;
    const Options *given = &job->options;
    LoopOptions *options = &run->options;
    options->train = train_options(job->arena, given, &run->data.objective, run->quantizer);
    options->train.quantizer = run->quantizer;
    /* A float model's outputs are those of its running statistics. */
    options->train.freezes_norms |=
        run->data.objective.teacher.model == run->task.model && !HAS(given, freeze_norms_after);
    options->compile = job_compile_options(job);
    options->data = &run->data;
    options->validation = given->val.name ? &run->validation : NULL;
    options->augmentation = (Augmentation){given->augment, given->augment && given->flip};
    if (run->data.dataset->pictures && given->augment)
        job_info(job, "training pictures are cropped%s at random",
                 given->flip ? " and mirrored" : "");
    options->shuffles = shuffles(run);
    options->drops_last = given->drop_last;
    options->schedule = rate_schedule(given, run->quantizer);
    options->epochs = given->steps ? 0 : max_int(given->epochs, 1);
    options->steps = given->steps;
    options->accumulate = given->accumulate;
    options->validation_steps = given->val_every;
    options->metric = (Metric)given->metric;
    options->patience = given->patience;
    options->keeps_best = given->keep_best;
    options->log = given->log;
    options->checkpoint_steps = given->checkpoint_every;
    options->resume = given->resume;
    options->profile = given->profile;
}

/* ---- Telling of it ---- */

static void show_notes(TrainingRun *run) {
    int count;
    const Note *notes = trainer_notes(loop_trainer(run->loop), &count);
    if (count > run->trainer_notes)
        job_show_note_list(run->job, notes + run->trainer_notes, count - run->trainer_notes);
    run->trainer_notes = count;
    const Progress *progress = loop_progress(run->loop);
    while (run->loop_notes < progress->notes.count)
        job_note(run->job, "%s", progress->notes.items[run->loop_notes++]);
}

static void show_ranks(const TrainingRun *run) {
    const Job *job = run->job;
    int count = ranks_count(job->ranks), threads = run->options.compile.threads;
    int64_t rows = job_shard_rows(job, run->data.batch),
            idle = count - ceil_div(run->data.batch, rows);
    job_info(job, "%d ranks take up to %" PRId64 " sample%s of each batch; rank 0 has %d thread%s",
             count, rows, plural(rows), threads, plural(threads));
    if (idle)
        job_note(job,
                 "the batch leaves %" PRId64 " of the ranks idle: make --batch a multiple of %d",
                 idle, count);
}

static const char *describe_objective(const Job *job, const Data *data) {
    const Objective *objective = &data->objective;
    const Distillation *teacher = &objective->teacher;
    const char *own = objective->module                     ? file_name(objective->module->path)
                      : objective->loss.kind == LOSS_OUTPUT ? "the model's own loss"
                                                            : loss_name(&objective->loss);
    if (!objective_has_teacher_term(objective))
        return own;
    const char *taught =
        teacher->kind == LOSS_CROSS_ENTROPY || teacher->kind == LOSS_BCE
            ? string_format(job->arena, "%s from the teacher at a temperature of %g",
                            teacher->kind == LOSS_BCE ? "bce" : "KL divergence",
                            teacher->temperature)
            : string_format(job->arena, "%s from the teacher",
                            loss_name(&(Loss){.kind = teacher->kind}));
    if (objective->loss.kind < LOSS_OUTPUT && !dataset_target_count(data->dataset))
        return taught;
    return string_format(job->arena, "%g of %s with %g of %s", 1 - teacher->weight, own,
                         teacher->weight, taught);
}

static void show_plan(TrainingRun *run) {
    const Job *job = run->job;
    const LoopOptions *options = &run->options;
    const Progress *progress = loop_progress(run->loop);
    show_notes(run);
    Text text = text_start(job->arena);
    if (progress->steps)
        text_add(&text, "%" PRId64 " step%s", progress->steps, plural(progress->steps));
    else
        text_add(&text, "%" PRId64 " epoch%s", progress->epochs, plural(progress->epochs));
    if (!run->data.batches)
        text_add(&text, " over %" PRId64 " samples", run->data.dataset->count);
    job_info(job, "%s in batches of %" PRId64 ": %s, and %s at a %s learning rate of %g",
             text.chars, run->data.batch, describe_objective(job, &run->data),
             optimizer_names[options->train.optimizer.kind],
             options->schedule.curve == RATE_COSINE ? "cosine" : "constant",
             options->schedule.peak);
    if (job->ranks)
        show_ranks(run);
    if (options->resume)
        job_info(job, "resuming after step %" PRId64, progress->step);
}

static void show_report(TrainingRun *run) {
    const Job *job = run->job;
    const Progress *progress = loop_progress(run->loop);
    char words[PROGRESS_BYTES];
    Text line = text_start(job->arena);
    text_add(&line, "%s", word_progress(words, "epoch", progress->epoch, progress->epochs));
    if (run->options.validation_steps)
        text_add(&line, "  step %" PRId64, progress->step);
    text_add(&line, "  loss %.4g", progress->epoch_loss);
    if (run->options.validation) {
        text_add(&line, "  validation %s", describe_score(job->arena, &progress->validation));
        PUSH(job->arena, run->validations, (Point){progress->step, progress->validation.loss});
    }
    job_say(job, TAPER_EVENT_EPOCH, "%s", line.chars);
}

static void show_progress(const TrainingRun *run, bool validates) {
    const Progress *progress = loop_progress(run->loop);
    char words[PROGRESS_BYTES];
    if (validates)
        word_progress(words, "validating", progress->validation.samples,
                      evaluation_length(&run->validation));
    else
        word_progress(words, "step", progress->step, progress->steps);
    job_tell(run->job, &(taper_event){TAPER_EVENT_PROGRESS, words, "training", progress->step,
                                      progress->steps, progress->samples, progress->epoch_loss,
                                      .keeps_work = true});
}

static void show_step(TrainingRun *run) {
    const Progress *progress = loop_progress(run->loop);
    PUSH(run->job->arena, run->losses, (Point){progress->step, progress->loss});
    job_tell(run->job,
             &(taper_event){TAPER_EVENT_STEP, "", "training", progress->step, progress->steps,
                            progress->samples, progress->loss, .keeps_work = true});
}

/* ---- Carrying it out ---- */

static void stop_if_asked(const TrainingRun *run) {
    const Job *job = run->job;
    const Progress *progress = loop_progress(run->loop);
    if (!ranks_any(job->ranks, *job->is_stopping))
        return;
    loop_checkpoint(run->loop);
    ranks_meet(job->ranks); /* however long rank 0 takes to write it */
    if (progress->steps)
        fail_stopped(" after step %" PRId64 " of %" PRId64, progress->step, progress->steps);
    fail_stopped(" after step %" PRId64, progress->step);
}

static void train(TrainingRun *run) {
    const Progress *progress = loop_progress(run->loop);
    double start = clock_seconds();
    int log_fault = 0;
    int64_t step = progress->step;
    for (LoopEvent event; (event = loop_advance(run->loop)) != LOOP_FINISHED;) {
        show_notes(run);
        if (!log_fault && (log_fault = loop_log_fault(run->loop)))
            job_say(run->job, TAPER_EVENT_WARNING,
                    "%s: cannot write it: %s; training goes on, and the log lacks lines",
                    run->options.log, strerror(log_fault));
        if (progress->step > step)
            show_step(run);
        step = progress->step;
        if (event == LOOP_REPORTED)
            show_report(run);
        else
            show_progress(run, event == LOOP_VALIDATED);
        stop_if_asked(run);
    }
    show_notes(run);
    run->seconds = clock_seconds() - start;
}

void training_save_loss(const TrainingRun *run) {
    const Job *job = run->job;
    const Model *module = run->task.objective.module;
    if (job->options.save_loss)
        save_weights(job->arena, module, trainer_loss_weights(loop_trainer(run->loop)),
                     &module->metadata, job->options.save_loss);
}

static void write_model(void *argument) {
    TrainingRun *run = argument;
    run->save(run);
}

static void write_checkpoint(void *loop) {
    loop_checkpoint(loop);
}

static void train_and_save(void *argument) {
    TrainingRun *run = argument;
    train(run);
    run->keeps_checkpoint = run->job->options.checkpoint;
    Error error, another;
    if (!attempt(write_model, run, &error)) {
        attempt(write_checkpoint, run->loop, &another);
        fail_again(&error);
    }
    if (run->keeps_checkpoint)
        loop_checkpoint_finished(run->loop);
    else if (loop_progress(run->loop)->saved_step >= 0 && ranks_leads(run->job->ranks))
        unlink(run->options.checkpoint);
}

static _Noreturn void explain_what_is_left(const TrainingRun *run, const Error *error) {
    int64_t step = loop_progress(run->loop)->saved_step;
    if (step < 0 || !ranks_leads(run->job->ranks))
        fail_again(error);
    fail_with(error->kind, "%s\n%s holds step %" PRId64 ", and %s continues from there",
              error->message, run->options.checkpoint, step,
              run->job->options.by_flags ? "--resume" : "resume=true");
}

void training_carry_out(TrainingRun *run) {
    Job *job = run->job;
    plan(run);
    job_connect_gpus(job);
    double start = clock_seconds();
    run->loop = loop_create(job->arena, run->task.model, &run->options);
    run->compile_seconds = clock_seconds() - start;
    blame_pop(&job->blame);
    if (!run->options.resume && ranks_leads(job->ranks))
        set_old_checkpoint_aside(job, run->options.checkpoint);
    show_progress(run, false); /* Until now there was nothing to keep. */
    show_plan(run);
    Error error;
    if (!attempt(train_and_save, run, &error))
        explain_what_is_left(run, &error);
}

static void report(TrainingRun *run) {
    Job *job = run->job;
    const Options *options = &job->options;
    training_report(run, loop_progress(run->loop)->validation);
    text_add(&job->text, "wrote       %s\n", string_printable(job->arena, options->output));
    job->page = page_start(job->arena, string_format(job->arena, "%s, trained",
                                                     escaped(job->arena, file_name(job->path))));
    page_add_text(&job->page, job->text.chars);
    page_add_curves(&job->page, run);
    page_end(&job->page, options->output);
    if (options->report)
        file_write(job->arena, options->report, job->page.chars, job->page.length);
}

static void save_trained(TrainingRun *run) {
    if (!ranks_leads(run->job->ranks))
        return;
    training_save_loss(run);
    save_weights(run->job->arena, run->task.model, trainer_weights(loop_trainer(run->loop)),
                 &run->task.metadata, run->job->options.output);
}

void workflow_train(Job *job) {
    TrainingRun run = {.job = job, .save = save_trained};
    training_check_paths(&run, true);
    run.task = task_start(job, load_model(job));
    training_open_data(&run);
    training_carry_out(&run);
    if (ranks_leads(job->ranks))
        report(&run);
}
