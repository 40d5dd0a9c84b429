/* taper train */
#include "cli/train.h"

#include "base/clock.h"
#include "base/integer.h"
#include "cli/bar.h"
#include "cli/outputs.h"
#include "cli/stop.h"
#include "cli/team.h"
#include "cli/timing.h"
#include "passes/passes.h"
#include "pt2/write.h"
#include "train/checkpoint.h"
#include "train/quantize.h"
#include "train/settings.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const double default_rates[] = {[OPTIMIZER_SGD] = 0.01, [OPTIMIZER_ADAMW] = 0.001};

/* NULL if the output is a device or a pipe, beside which no file belongs. */
static const char *checkpoint_path(const Job *job) {
    const Options *options = &job->options;
    if (options->training.checkpoint)
        return options->training.checkpoint;
    if (!is_special_file(options->output))
        return string_format(job->arena, "%s.checkpoint", options->output);
    if (options->training.resume)
        reject("--resume needs --checkpoint FILE, since %s is not a regular file", options->output);
    job_note(job, "no checkpoint is written without --checkpoint, since %s is not a regular file",
             options->output);
    return NULL;
}

static bool holds_a_file(const char *path) {
    return path && !is_special_file(path) && access(path, F_OK) == 0;
}

/* Forgetting --resume must not cost the earlier run's work. */
static void refuse_unfinished_run(const Job *job, const char *path) {
    const Training *given = &job->options.training;
    if (given->resume || given->restart || !holds_a_file(path) || !ranks_leads(job->ranks) ||
        checkpoint_is_finished(job->arena, path))
        return;
    reject("%s: an earlier run is unfinished, or this is another file; give --resume to continue "
           "it, or --restart to set it aside and start afresh",
           path);
}

void training_check_paths(TrainingRun *run, bool trains) {
    const Job *job = run->job;
    const char *checkpoint = run->options.checkpoint = trains ? checkpoint_path(job) : NULL;
    const Options *options = &job->options;
    const char *flags[] = {"-o", "--checkpoint", "--log", "--report"};
    const char *outputs[] = {options->output, checkpoint, options->training.log,
                             options->quantize.report};
    const char *sources[] = {options->model, options->labels, options->training.data,
                             options->training.validation};
    for (int i = 0; i < COUNT_OF(outputs) && ranks_leads(job->ranks); i++) {
        for (int j = 0; j < COUNT_OF(sources); j++)
            refuse_to_overwrite(flags[i], outputs[i], sources[j]);
        for (int j = 0; j < i; j++)
            refuse_same_output(job->arena, outputs[j], outputs[i]);
        if (outputs[i])
            require_room(job->arena, outputs[i], 0);
    }
    if (options->training.resume && access(checkpoint, F_OK) != 0)
        reject("%s: there is no checkpoint to resume; leave out --resume to start afresh",
               checkpoint);
    refuse_unfinished_run(job, checkpoint);
}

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
    if (options->training.classes)
        model = job->model = pt2_with_classes(job->arena, model, options->training.classes,
                                              (uint64_t)options->training.seed);
    if (!names_weights_file(options->output))
        pt2_require_writable(job->arena, model);
    blame_pop(&job->blame);
    if (ranks_leads(job->ranks))
        require_room(job->arena, options->output, stored_bytes(job->arena, model));
    blame_push(&job->blame, NULL, options->model);
    return model;
}

TrainOptions train_options(const TrainingRun *run) {
    const Training *given = &run->job->options.training;
    OptimizerKind kind = given->optimizer < 0 ? OPTIMIZER_ADAMW : (OptimizerKind)given->optimizer;
    Optimizer optimizer = (run->quantizer ? default_qat_optimizer : default_optimizer)(kind);
    if (given->momentum >= 0)
        optimizer.momentum = given->momentum;
    if (given->weight_decay >= 0)
        optimizer.weight_decay = given->weight_decay;
    optimizer.clip = given->clip;
    return (TrainOptions){.loss = run->task.loss,
                          .optimizer = optimizer,
                          .seed = (uint64_t)given->seed,
                          .freezes_norms = given->freeze_norms,
                          .resets_state = run->job->options.resets_state,
                          .syncs_norms = given->sync_norms,
                          .freeze_count = given->freeze.count,
                          .freeze = given->freeze.items,
                          .quantizer = run->quantizer};
}

static RateSchedule rate_schedule(const TrainingRun *run, OptimizerKind kind) {
    const Training *given = &run->job->options.training;
    RateSchedule schedule = run->quantizer ? default_qat_schedule(kind)
                                           : (RateSchedule){RATE_CONSTANT, default_rates[kind], 0};
    if (given->schedule >= 0)
        schedule.curve = (RateCurve)given->schedule;
    if (given->rate >= 0)
        schedule.peak = given->rate;
    if (given->warm_up >= 0)
        schedule.warm_up = given->warm_up;
    return schedule;
}

void training_open_data(TrainingRun *run) {
    const Job *job = run->job;
    const Training *given = &job->options.training;
    if (given->data)
        run->data = task_open(job, &run->task, given->data);
    if (given->validation) {
        run->validation = task_open(job, &run->task, given->validation);
        task_note_leftover(job, &run->validation);
    }
}

static bool shuffles(const TrainingRun *run) {
    const Job *job = run->job;
    const Training *given = &job->options.training;
    if (given->shuffle || given->no_shuffle || job->options.resets_state ||
        !graph_carries_state(job->arena, run->task.model->graph))
        return !given->no_shuffle;
    job_note(job, "the model carries state from batch to batch, so the samples go in the data's "
                  "order; see --state reset and --shuffle");
    return false;
}

static void plan(TrainingRun *run) {
    Job *job = run->job;
    const Training *given = &job->options.training;
    const char *checkpoint = run->options.checkpoint;
    Data data = run->data, validation = run->validation;
    ensure(data.dataset);
    TrainOptions train = train_options(run);
    Augmentation augmentation = {!given->no_augment, !given->no_augment && !given->no_flip};
    if (data.dataset->pictures && augmentation.crop)
        job_note(job, "training pictures are cropped%s at random",
                 augmentation.flip ? " and mirrored" : "");
    run->options =
        (LoopOptions){.train = train,
                      .compile = job_compile_options(job),
                      .sampling = {data.dataset, data.batch, data.dataset->count, train.seed,
                                   shuffles(run), .augmentation = augmentation},
                      .schedule = rate_schedule(run, train.optimizer.kind),
                      .epochs = given->steps ? 0 : max_int(given->epochs, 1),
                      .steps = given->steps,
                      .accumulate = max_int(given->accumulate, 1),
                      .validation = validation.dataset,
                      .validation_batch = validation.batch,
                      .validation_samples = validation.samples,
                      .log = given->log,
                      .checkpoint = checkpoint,
                      .checkpoint_steps = given->checkpoint_steps,
                      .resume = given->resume,
                      .profile = job->options.profile};
}

static void set_old_checkpoint_aside(const Job *job, const char *path) {
    if (!holds_a_file(path))
        return;
    const char *aside = string_format(job->arena, "%s.old", path);
    for (int i = 2; holds_a_file(aside) && !checkpoint_is_finished(job->arena, aside); i++)
        aside = string_format(job->arena, "%s.old%d", path, i);
    if (rename(path, aside) != 0)
        fail_with(ERROR_IO, "%s: cannot rename it: %s", path, strerror(errno));
    job_note(job, "an earlier run's checkpoint is now %s, since --resume was not given", aside);
}

static void show_trainer_notes(TrainingRun *run) {
    int count;
    const Note *notes = trainer_notes(loop_trainer(run->loop), &count);
    if (count > run->notes_shown)
        job_show_note_list(run->job, notes + run->notes_shown, count - run->notes_shown);
    run->notes_shown = count;
}

static void show_ranks(const TrainingRun *run) {
    const Job *job = run->job;
    int count = ranks_count(job->ranks), threads = run->options.compile.threads;
    int64_t rows = team_shard_rows(job, run->data.batch),
            idle = count - ceil_div(run->data.batch, rows);
    job_note(job, "%d ranks take up to %" PRId64 " sample%s of each batch; rank 0 has %d thread%s",
             count, rows, plural(rows), threads, plural(threads));
    if (idle)
        job_note(job,
                 "the batch leaves %" PRId64 " of the ranks idle: make --batch a multiple of %d",
                 idle, count);
}

static void show_plan(TrainingRun *run) {
    const Job *job = run->job;
    const LoopOptions *options = &run->options;
    const Progress *progress = loop_progress(run->loop);
    show_trainer_notes(run);
    FOR_EACH (note, progress->notes)
        job_note(job, "%s", *note);
    job_note(job,
             "%" PRId64 " step%s over %" PRId64 " samples in batches of %" PRId64
             ": %s, and %s at a %s learning rate of %g",
             progress->steps, plural(progress->steps), options->sampling.dataset->count,
             options->sampling.batch, loss_name(&options->train.loss),
             optimizer_names[options->train.optimizer.kind],
             options->schedule.curve == RATE_COSINE ? "cosine" : "constant",
             options->schedule.peak);
    if (job->ranks)
        show_ranks(run);
    if (options->resume)
        job_note(job, "resuming after step %" PRId64, progress->step);
}

static void add_validation(Text *text, Score score) {
    text_add(text, "loss %.4g", score.loss);
    if (!isnan(score.accuracy))
        text_add(text, ", accuracy %.2f%%", 100 * score.accuracy);
}

static void show_epoch(const TrainingRun *run) {
    const Progress *progress = loop_progress(run->loop);
    if (run->job->options.quiet)
        return;
    Text line = text_start(run->job->arena);
    text_add(&line, "epoch %" PRId64 "/%" PRId64 "  loss %.4g", progress->epoch, progress->epochs,
             progress->epoch_loss);
    if (run->options.validation) {
        text_add(&line, "  validation ");
        add_validation(&line, progress->validation);
    }
    bar_erase(run->job->bar);
    fprintf(stderr, "%s\n", line.chars);
}

static void show_progress(const TrainingRun *run, LoopEvent event) {
    const Progress *progress = loop_progress(run->loop);
    bool trains = event == LOOP_TRAINED;
    bar_show(run->job->bar, (double)progress->batch / (double)progress->batches, progress->samples,
             progress->epoch_loss, "%s %" PRId64 "/%" PRId64, trains ? "step" : "validating",
             trains ? progress->step : progress->validation.samples,
             trains ? progress->steps : run->options.validation_samples);
}

/* This is no note, so --quiet does not hide it. */
static void tell_of_lost_log(const TrainingRun *run, int cause) {
    bar_erase(run->job->bar);
    fprintf(stderr, "taper: %s: cannot write it: %s; training goes on, and the log lacks lines\n",
            string_printable(run->job->arena, run->options.log), strerror(cause));
}

static void train(void *argument) {
    TrainingRun *run = argument;
    int log_fault = 0;
    for (LoopEvent event; (event = loop_advance(run->loop)) != LOOP_FINISHED;) {
        show_trainer_notes(run);
        if (!log_fault && (log_fault = loop_log_fault(run->loop)))
            tell_of_lost_log(run, log_fault);
        if (event == LOOP_ENDED_EPOCH)
            show_epoch(run);
        else
            show_progress(run, event);
        if (ranks_any(run->job->ranks, stop_is_requested())) {
            loop_checkpoint(run->loop);
            ranks_meet(run->job->ranks); /* however long rank 0 takes to write it */
            reject("stopped by a signal after step %" PRId64 " of %" PRId64,
                   loop_progress(run->loop)->step, loop_progress(run->loop)->steps);
        }
    }
    bar_erase(run->job->bar);
    run->seconds = clock_seconds() - run->job->bar->started;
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
    run->keeps_checkpoint = run->job->options.training.checkpoint;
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
    fail_with(error->kind, "%s\n%s holds step %" PRId64 ", and --resume continues from there",
              error->message, run->options.checkpoint, step);
}

static void report_profile(const TrainingRun *run) {
    const Progress *progress = loop_progress(run->loop);
    const Build *build = loop_build(run->loop);
    double *launch_ms = NEW_ARRAY(run->job->arena, double, build->launches.count);
    for (int i = 0; i < build->launches.count; i++)
        launch_ms[i] =
            1e3 * progress->launch_seconds[i] / (double)max_int(progress->batches_profiled, 1);
    report_launches(run->job, build, launch_ms, true);
}

void training_report(const TrainingRun *run, Score validation) {
    static const Progress no_steps = {.epoch_loss = NAN};
    Job *job = run->job;
    Text *out = &job->out;
    const Progress *progress = run->loop ? loop_progress(run->loop) : &no_steps;
    double seconds = run->seconds;
    int count = progress->step_seconds.count;
    double *sorted =
        arena_copy(job->arena, progress->step_seconds.items, (size_t)count, sizeof(double));
    sort_reals(sorted, count);
    double step_ms = count ? 1e3 * quantile(sorted, count, 0.5) : NAN;
    double samples_per_s = (double)progress->samples / seconds;
    const Scaling *scaling = run->loop ? trainer_scaling(loop_trainer(run->loop)) : &(Scaling){0};
    if (job->options.json) {
        json_add_string(out, "output", job->options.output);
        json_add_integer(out, "steps", progress->steps);
        json_add_integer(out, "epochs", progress->epochs);
        json_add_integer(out, "batch", run->data.batch);
        json_add_real(out, "loss", progress->epoch_loss);
        json_add_real(out, "val_loss", validation.loss);
        json_add_real(out, "val_accuracy", validation.accuracy);
        json_classes(out, &run->task.facts);
        json_add_real(out, "loss_scale", scaling->scale ? *scaling->scale : NAN);
        json_add_integer(out, "skipped_batches", scaling->scale ? *scaling->skipped : 0);
        json_add_real(out, "step_ms", step_ms);
        json_add_real(out, "samples_per_s", samples_per_s);
        json_add_real(out, "compile_ms", 1e3 * run->compile_seconds);
        json_add_integer(out, "threads", job_compile_options(job).threads);
        json_add_integer(out, "ranks", ranks_count(job->ranks));
        json_add_integer(out, "exchanged_bytes", progress->exchanged_bytes);
        json_add_integer(out, "peak_resident_bytes", peak_resident_bytes());
    }
    if (job->options.profile)
        report_profile(run);
    if (job->options.json || !run->loop)
        return;
    text_add(out, "loss        %.4g (the last epoch's mean)\n", progress->epoch_loss);
    if (validation.samples) {
        text_add(out, "validation  ");
        add_validation(out, validation);
        text_add(out, "\n");
    }
    if (scaling->scale)
        text_add(out, "loss scale  %g (%" PRId64 " of %" PRId64 " batches skipped)\n",
                 *scaling->scale, *scaling->skipped, progress->batches);
    if (count)
        text_add(out, "%-12s%s (the median step %.4g ms, %.0f samples/s)\n",
                 run->quantizer ? "training" : "time", describe_duration(job->arena, seconds),
                 step_ms, samples_per_s);
}

void training_carry_out(TrainingRun *run) {
    Job *job = run->job;
    plan(run);
    double start = clock_seconds();
    run->loop = loop_create(job->arena, run->task.model, &run->options);
    run->compile_seconds = clock_seconds() - start;
    blame_pop(&job->blame);
    if (!run->options.resume && ranks_leads(job->ranks))
        set_old_checkpoint_aside(job, run->options.checkpoint);
    stop_defer(true); /* Until now there was nothing to keep. */
    show_plan(run);

    const Progress *progress = loop_progress(run->loop);
    bar_start(job, (double)progress->batch / (double)progress->batches);
    Error error;
    if (!attempt(train_and_save, run, &error))
        explain_what_is_left(run, &error);
}

static void save_trained(TrainingRun *run) {
    if (ranks_leads(run->job->ranks))
        trainer_save(run->job->arena, loop_trainer(run->loop), run->task.model, &run->task.facts,
                     run->job->options.output);
}

void command_train(Job *job) {
    TrainingRun run = {.job = job, .save = save_trained};
    training_check_paths(&run, true);
    run.task = task_start(job, load_model(job));
    training_open_data(&run);
    training_carry_out(&run);
    training_report(&run, loop_progress(run.loop)->validation);
    if (!job->options.json)
        text_add(&job->out, "wrote       %s\n", string_printable(job->arena, job->options.output));
}
