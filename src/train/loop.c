#include "train/loop.h"

#include "base/clock.h"
#include "base/integer.h"
#include "data/loader.h"
#include "quant/quantizer.h"
#include "train/agreement.h"
#include "train/checkpoint.h"
#include "train/fitting.h"
#include "train/log.h"
#include "train/roster.h"

#include <inttypes.h>
#include <stdio.h>

enum { CHECKPOINT_SECONDS = 300 };

/* A mean in the making, where each label weighs the same. */
typedef struct {
    double sum;
    int64_t labels;
} Tally;

struct Loop {
    Arena *arena;
    const Model *model;
    LoopOptions options;
    Progress progress;
    Trainer *trainer;
    int64_t batches_per_epoch, steps_per_epoch;
    PropertyList settings; /* what a checkpoint must agree with; empty until one is needed */
    Loader *loader;
    const Tensor *columns; /* the batch in hand */
    int64_t labels;        /* that count in it, on all ranks */
    Log *log;
    Tally step_loss, epoch_loss;
    bool epoch_is_open; /* it has batches that no report of an epoch has covered */
    bool is_saved, is_finished;
    double step_seconds, saved_at;
    int profiled_phase;
    const Build *validation_build;
    Arena *validation_arena;
    Evaluation *validation; /* the one under way */
};

static Batch batch_of(const Loop *loop, const Tensor *columns, Shard shard) {
    int count = loop->options.sampling.dataset->input_count;
    return (Batch){count, columns, columns[count], shard};
}

/* For a batch of that many rows. */
static const Build *prepare(Loop *loop, int64_t rows) {
    Sampling one = loop->options.sampling;
    one.per_epoch = rows;
    Shard shard = sampling_shard(&one, 0);
    Batch batch = batch_of(loop, dataset_shapes(loop->arena, one.dataset, shard.rows), shard);
    return trainer_prepare(loop->trainer, &batch);
}

/* A profile is of one build, so it starts again when a freeze brings another. */
const Build *loop_build(Loop *loop) {
    const Build *build = prepare(loop, loop->options.sampling.batch);
    Progress *progress = &loop->progress;
    int phase = trainer_phase(loop->trainer);
    if (loop->options.profile && (!progress->launch_seconds || phase != loop->profiled_phase)) {
        progress->launch_seconds = NEW_ARRAY(loop->arena, double, build->launches.count);
        progress->batches_profiled = 0;
    }
    loop->profiled_phase = phase;
    return build;
}

static void prepare_short_batch(void *argument) {
    Loop *loop = argument;
    const Sampling *sampling = &loop->options.sampling;
    prepare(loop, sampling->per_epoch % sampling->batch);
}

/* Leaves it out if the model cannot train on so few samples. */
static void try_short_batch(Loop *loop) {
    const LoopOptions *options = &loop->options;
    Sampling *sampling = &loop->options.sampling;
    int64_t rows = sampling->per_epoch % sampling->batch;
    int64_t whole_steps = sampling->per_epoch / sampling->batch / options->accumulate;
    if (!rows || (options->steps && options->steps <= whole_steps))
        return;
    Error error;
    bool failed = !accepts(prepare_short_batch, loop, &error);
    if (failed && rows == sampling->per_epoch)
        fail_again(&error);
    if (!ranks_any(options->compile.ranks, failed))
        return;
    sampling->per_epoch -= rows;
    PUSH(loop->arena, loop->progress.notes,
         string_format(loop->arena,
                       "each epoch leaves out its last batch, of %" PRId64
                       " sample%s, which cannot be trained: %s",
                       rows, rows == 1 ? "" : "s",
                       failed ? error.message
                              : "another rank's shard of it is too small for the model"));
}

static void plan_steps(Loop *loop) {
    const LoopOptions *options = &loop->options;
    Progress *progress = &loop->progress;
    loop->batches_per_epoch = sampling_batches_per_epoch(&options->sampling);
    int64_t per_epoch = loop->steps_per_epoch =
        ceil_div(loop->batches_per_epoch, options->accumulate);
    progress->steps = options->steps ? options->steps : checked_mul(options->epochs, per_epoch);
    trainer_plan(loop->trainer, progress->steps);
    progress->epochs = ceil_div(progress->steps, per_epoch);
    progress->batches = checked_mul(progress->steps / per_epoch, loop->batches_per_epoch) +
                        progress->steps % per_epoch * options->accumulate;
    if (options->schedule.warm_up > progress->steps)
        PUSH(loop->arena, progress->notes,
             string_format(loop->arena,
                           "the warm-up is longer than the run's %" PRId64
                           " steps, so the learning rate never reaches its peak",
                           progress->steps));
}

/* Sets the position to that after so many batches. */
static void move_to(Loop *loop, int64_t batch) {
    Progress *progress = &loop->progress;
    progress->batch = batch;
    progress->step = batch / loop->batches_per_epoch * loop->steps_per_epoch +
                     batch % loop->batches_per_epoch / loop->options.accumulate;
    progress->epoch = max_int(ceil_div(batch, loop->batches_per_epoch), 1);
}

static void add_picture_settings(Loop *loop) {
    Arena *arena = loop->arena;
    const Sampling *sampling = &loop->options.sampling;
    const PictureLayout *layout = &sampling->dataset->layout;
    add_integer(arena, &loop->settings, "crop", sampling->augmentation.crop);
    add_integer(arena, &loop->settings, "flip", sampling->augmentation.flip);
    add_real(arena, &loop->settings, "centre_crop", layout->crop ? layout->crop : 1);
    for (int i = 0; i < 2; i++) {
        Text values = text_start(arena);
        for (int c = 0; c < layout->channels; c++) {
            text_add(&values, "%s", c ? "," : "");
            text_add_real(&values, (i ? layout->std : layout->mean)[c]);
        }
        PUSH(arena, loop->settings, (Property){i ? "std" : "mean", values.chars});
    }
}

static bool freezes_by_length(const Quantizer *quantizer) {
    const QuantOptions *options = quantizer ? quantizer_options(quantizer) : NULL;
    return options && (options->freeze_norms_after < 0 || options->freeze_observers_after < 0);
}

/* With the data's digest for a run that has done so many batches. */
static PropertyList settings_at(Loop *loop, Arena *arena, int64_t batch) {
    const LoopOptions *options = &loop->options;
    const RateSchedule *schedule = &options->schedule;
    if (!loop->settings.count) {
        PropertyList *kept = &loop->settings;
        *kept =
            trainer_settings(loop->arena, loop->model, &options->train, options->compile.autocast);
        add_integer(loop->arena, kept, "batch", options->sampling.batch);
        add_integer(loop->arena, kept, "accumulate", options->accumulate);
        add_integer(loop->arena, kept, "shuffle", options->sampling.shuffle);
        add_real(loop->arena, kept, "lr", schedule->peak);
        add_integer(loop->arena, kept, "warm_up", schedule->warm_up);
        PUSH(loop->arena, *kept,
             (Property){"schedule", schedule->curve == RATE_COSINE ? "cosine" : "constant"});
        PUSH(loop->arena, *kept, (Property){"data", NULL});
        /* At a constant rate, a run may be made longer, unless that would move a freeze. */
        if (schedule->curve == RATE_COSINE || freezes_by_length(options->train.quantizer))
            add_integer(loop->arena, kept, "steps", loop->progress.steps);
        if (options->sampling.dataset->pictures)
            add_picture_settings(loop);
    }
    PropertyList settings = {0};
    const char *data = string_copy(arena, sampling_digest(arena, &options->sampling, batch).hex);
    FOR_EACH (setting, loop->settings)
        PUSH(arena, settings, (Property){setting->key, setting->value ? setting->value : data});
    return settings;
}

/* Rounding depends on these. */
static const char *describe_machine(Arena *arena, const CompileOptions *compile) {
    int ranks = ranks_count(compile->ranks);
    return string_format(arena, "taper %s on %s with %s%d thread%s", TAPER_VERSION,
                         compile->device->target,
                         ranks > 1 ? string_format(arena, "%d ranks of ", ranks) : "",
                         compile->threads, compile->threads == 1 ? "" : "s");
}

void loop_checkpoint(Loop *loop) {
    Progress *progress = &loop->progress;
    if (!loop->options.checkpoint || loop->is_saved || !ranks_leads(loop->options.compile.ranks))
        return;
    Arena *scratch = arena_create(loop->arena);
    PropertyList all = settings_at(loop, scratch, progress->batch);
    PUSH(scratch, all, (Property){"machine", describe_machine(scratch, &loop->options.compile)});
    add_integer(scratch, &all, "batches_per_epoch", loop->batches_per_epoch);
    add_integer(scratch, &all, "batches_done", progress->batch);
    add_integer(scratch, &all, "epoch_is_open", loop->epoch_is_open);
    add_real(scratch, &all, "step_loss_sum", loop->step_loss.sum);
    add_integer(scratch, &all, "step_labels", loop->step_loss.labels);
    add_real(scratch, &all, "epoch_loss_sum", loop->epoch_loss.sum);
    add_integer(scratch, &all, "epoch_labels", loop->epoch_loss.labels);
    add_integer(scratch, &all, "is_finished", loop->is_finished);
    const Sampling *sampling = &loop->options.sampling;
    Tensor roster = roster_make(scratch, sampling, progress->batch);
    checkpoint_write(scratch, loop->options.checkpoint, loop->trainer, all,
                     roster.data ? &roster : NULL);
    arena_free(scratch);
    progress->saved_step = progress->step;
    loop->is_saved = true;
    loop->saved_at = clock_seconds();
}

void loop_checkpoint_finished(Loop *loop) {
    loop->is_saved &= loop->is_finished;
    loop->is_finished = true;
    loop_checkpoint(loop);
}

static double mean_of(Tally tally) {
    return tally.sum / (double)tally.labels;
}

/* What depends on the number of pictures is taken as it was before any was deleted. */
static void settle_deletions(const Loop *loop, Arena *arena, const Checkpoint *saved,
                             PropertyList settings) {
    const LoopOptions *options = &loop->options;
    int64_t per_epoch = ceil_div(checkpoint_count(saved, "batches_per_epoch"), options->accumulate);
    FOR_EACH (setting, settings) {
        if (string_equal(setting->key, "data"))
            setting->value = checkpoint_text(saved, "data");
        if (string_equal(setting->key, "steps") && options->epochs)
            setting->value =
                string_format(arena, "%" PRId64, checked_mul(options->epochs, per_epoch));
    }
}

/* Rejects a checkpoint of another run. Returns how many batches are done. */
static int64_t find_position(Loop *loop, Arena *arena, const Checkpoint *saved) {
    const LoopOptions *options = &loop->options;
    int64_t batch = checkpoint_count(saved, "batches_done");
    int64_t per_epoch = checkpoint_count(saved, "batches_per_epoch");
    int64_t deleted = roster_count_deleted(saved->roster, options->sampling.dataset);
    PropertyList settings = settings_at(loop, arena, batch);
    if (deleted)
        settle_deletions(loop, arena, saved, settings);
    checkpoint_require(saved, settings);
    if (!deleted && per_epoch != loop->batches_per_epoch)
        reject("%s: only one of its run and this one can train an epoch's last, short batch: use "
               "the same number of ranks, or --sync-bn for both",
               saved->path);
    if (!deleted)
        return batch;
    PUSH(loop->arena, loop->progress.notes,
         string_format(loop->arena,
                       "%" PRId64
                       " of the checkpoint's pictures %s been deleted, so the rest go on "
                       "in another order",
                       deleted, deleted == 1 ? "has" : "have"));
    /* Shorter epochs may all be over by now. */
    bool was_within = batch <= checked_mul(options->epochs, per_epoch);
    return was_within ? min_int(batch, loop->progress.batches) : batch;
}

static void resume(Loop *loop) {
    Progress *progress = &loop->progress;
    Arena *scratch = arena_create(loop->arena);
    Checkpoint saved = checkpoint_read(scratch, loop->options.checkpoint);
    int64_t batch = find_position(loop, scratch, &saved);
    move_to(loop, batch);
    if (batch > progress->batches)
        reject("%s: the checkpoint is at step %" PRId64 ", beyond this run's %" PRId64, saved.path,
               progress->step, progress->steps);
    checkpoint_restore(scratch, &saved, loop->trainer);
    require_same_state(scratch, loop->options.compile.ranks, "their checkpoints", loop->trainer);
    loop->epoch_is_open = checkpoint_count(&saved, "epoch_is_open");
    loop->step_loss =
        (Tally){checkpoint_real(&saved, "step_loss_sum"), checkpoint_count(&saved, "step_labels")};
    loop->epoch_loss = (Tally){checkpoint_real(&saved, "epoch_loss_sum"),
                               checkpoint_count(&saved, "epoch_labels")};
    progress->epoch_loss = mean_of(loop->epoch_loss);
    progress->saved_step = progress->step;
    loop->is_saved = true;
    const char *then = checkpoint_text(&saved, "machine");
    const char *now = describe_machine(scratch, &loop->options.compile);
    if (!string_equal(then, now))
        PUSH(loop->arena, progress->notes,
             string_format(loop->arena,
                           "the checkpoint is from %s, and this is %s, so rounding may differ from "
                           "an unbroken run's",
                           then, now));
    arena_free(scratch);
}

static void plan_validation(Loop *loop) {
    const LoopOptions *options = &loop->options;
    Fit fit = fit_batch(loop->arena, trainer_source(loop->trainer), options->validation,
                        ceil_div(options->validation_batch, ranks_count(options->compile.ranks)));
    const Graph *graph = trainer_graph(loop->arena, loop->trainer, fit.graph);
    if (options->train.quantizer)
        graph = quantizer_fake(options->train.quantizer, graph, RANGES_COPIED);
    loop->validation_build = build_create(loop->arena, graph, &options->compile);
}

Loop *loop_create(Arena *arena, const Model *model, const LoopOptions *options) {
    Loop *loop = NEW(arena, Loop);
    *loop = (Loop){.arena = arena, .model = model, .options = *options};
    Progress *progress = &loop->progress;
    progress->saved_step = -1;
    progress->loss = progress->epoch_loss = NAN;
    progress->validation = (Score){0, NAN, NAN};
    const Ranks *ranks = options->compile.ranks;
    loop->options.sampling.dealing = (Dealing){ranks_own(ranks), ranks_count(ranks), false};
    loop->options.train.accumulates = options->accumulate > 1;
    loop->trainer = trainer_create(arena, model, &loop->options.train, &loop->options.compile);

    progress->exchanged_bytes = loop_build(loop)->exchanged_bytes;
    try_short_batch(loop);
    plan_steps(loop);
    move_to(loop, 0);
    if (options->validation)
        plan_validation(loop);
    if (options->resume)
        resume(loop);
    roster_check(arena, &loop->options.sampling, progress->batch, progress->batches);
    if (options->validation) {
        int64_t count = options->validation_samples;
        roster_check(arena, &(Sampling){options->validation, count, .per_epoch = count}, 0, 1);
    }
    if (options->log && ranks_leads(ranks))
        loop->log = log_open(arena, options->log, progress->step);
    loop->loader = loader_start(arena, &loop->options.sampling, progress->batch, progress->batches,
                                options->compile.threads);
    loop->saved_at = clock_seconds();
    return loop;
}

static void write_checkpoint(void *loop) {
    loop_checkpoint(loop);
}

/* For work whose failure leaves the weights sound, and worth keeping. */
static void keep_on_failure(Loop *loop, void (*body)(void *)) {
    Error error, another;
    if (attempt(body, loop, &error))
        return;
    if (loop->progress.batch)
        attempt(write_checkpoint, loop, &another);
    fail_again(&error);
}

static void compile_phase(void *loop) {
    loop_build(loop);
}

static Batch batch_in_hand(const Loop *loop) {
    return batch_of(loop, loop->columns,
                    sampling_shard(&loop->options.sampling, loop->progress.batch));
}

/* The sum also tells rank 0 of a shard that could not be read, while its weights are sound. */
static void read_batch(void *argument) {
    Loop *loop = argument;
    loop->columns = loader_next(loop->loader);
    Batch batch = batch_in_hand(loop);
    double labels = batch.shard.is_idle
                        ? 0
                        : (double)loss_count_labels(&loop->options.train.loss, &batch.labels);
    ranks_reduce(loop->options.compile.ranks, REDUCE_SUM, &labels, 1);
    loop->labels = (int64_t)labels;
}

typedef struct {
    Loop *loop;
    bool updates;
    double rate, loss;
} Work;

static void run_batch(void *argument) {
    Work *work = argument;
    Loop *loop = work->loop;
    Batch batch = batch_in_hand(loop);
    bool profiled = loop->options.profile && work->updates &&
                    batch.shard.all_rows == loop->options.sampling.batch;
    Blame blame;
    char step[32];
    snprintf(step, sizeof step, "step %" PRId64, loop->progress.step + 1);
    blame_push(&blame, NULL, step);
    work->loss = work->updates ? trainer_step(loop->trainer, &batch, work->rate,
                                              profiled ? loop->progress.launch_seconds : NULL)
                               : trainer_accumulate(loop->trainer, &batch);
    blame_pop(&blame);
    loop->progress.batches_profiled += profiled;
}

/* The data may be to blame for a loss that is not finite. */
static _Noreturn void explain_failure(const Loop *loop, const Error *error) {
    const char *fault =
        ranks_leads(loop->options.compile.ranks)
            ? describe_not_finite(loop->arena, &loop->options.sampling, loop->progress.batch)
            : NULL;
    if (fault)
        reject("%s\n%s", error->message, fault);
    fail_again(error);
}

static void end_step(Loop *loop, double rate) {
    Progress *progress = &loop->progress;
    progress->loss = mean_of(loop->step_loss);
    PUSH(loop->arena, progress->step_seconds, loop->step_seconds);
    const double *scale = trainer_scaling(loop->trainer)->scale;
    Metric metrics[] = {{"loss", progress->loss},
                        {"lr", rate},
                        {"ms", 1e3 * loop->step_seconds},
                        {"loss_scale", scale ? *scale : 1}};
    loop->step_loss = (Tally){0};
    loop->step_seconds = 0;
    log_write(loop->log, progress->step, progress->epoch, metrics, COUNT_OF(metrics) - !scale);
}

static void train_batch(Loop *loop) {
    const LoopOptions *options = &loop->options;
    Progress *progress = &loop->progress;
    if (trainer_phase(loop->trainer) != loop->profiled_phase)
        keep_on_failure(loop, compile_phase);
    double start = clock_seconds();
    keep_on_failure(loop, read_batch);
    int64_t place = progress->batch % loop->batches_per_epoch;
    Work work = {loop,
                 (place + 1) % options->accumulate == 0 || place + 1 == loop->batches_per_epoch,
                 rate_at(&options->schedule, progress->step, progress->steps), 0};
    int64_t count = loop->labels;
    Error error;
    if (!attempt(run_batch, &work, &error))
        explain_failure(loop, &error);

    if (!place)
        loop->epoch_loss = (Tally){0};
    for (int i = 0; i < 2 && count && isfinite(work.loss); i++) {
        Tally *tally = i ? &loop->epoch_loss : &loop->step_loss;
        *tally = (Tally){tally->sum + work.loss * (double)count, tally->labels + count};
    }
    progress->epoch_loss = mean_of(loop->epoch_loss);
    progress->samples += sampling_rows(&options->sampling, progress->batch);
    move_to(loop, progress->batch + 1);
    loop->epoch_is_open = true;
    loop->is_saved = false;
    loop->step_seconds += clock_seconds() - start;
    if (work.updates)
        end_step(loop, work.rate);
}

/* The program holds a prepared copy of the weights, so each epoch needs a new one. */
static void validate_batch(void *argument) {
    Loop *loop = argument;
    const LoopOptions *options = &loop->options;
    if (!loop->validation) {
        Arena *arena = loop->validation_arena = arena_create(loop->arena);
        trainer_fetch(loop->trainer);
        loop->validation = evaluation_start(arena, loop->validation_build,
                                            program_create(arena, loop->validation_build),
                                            options->validation, &options->train.loss,
                                            options->validation_batch, options->validation_samples);
    }
    bool more = evaluation_advance(loop->validation);
    loop->progress.validation = evaluation_score(loop->validation);
    if (!more) {
        arena_free(loop->validation_arena);
        loop->validation = NULL;
    }
}

static LoopEvent end_epoch(Loop *loop) {
    const Progress *progress = &loop->progress;
    if (loop->options.validation)
        keep_on_failure(loop, validate_batch);
    if (loop->validation)
        return LOOP_VALIDATED;
    Metric metrics[] = {{"train_loss", progress->epoch_loss},
                        {"val_loss", progress->validation.loss},
                        {"val_accuracy", progress->validation.accuracy}};
    log_write(loop->log, progress->step, progress->epoch, metrics,
              loop->options.validation ? COUNT_OF(metrics) : 1);
    loop->epoch_is_open = loop->is_saved = false;
    return LOOP_ENDED_EPOCH;
}

static bool checkpoint_is_due(const Loop *loop) {
    const Progress *progress = &loop->progress;
    int64_t steps = loop->options.checkpoint_steps;
    if (!steps)
        return clock_seconds() - loop->saved_at >= CHECKPOINT_SECONDS;
    return progress->step % steps == 0 && progress->step > max_int(progress->saved_step, 0);
}

LoopEvent loop_advance(Loop *loop) {
    const Progress *progress = &loop->progress;
    bool finished = progress->batch == progress->batches;
    if (loop->epoch_is_open && (finished || progress->batch % loop->batches_per_epoch == 0))
        return end_epoch(loop);
    if (finished) {
        trainer_require_finite(loop->trainer);
        require_same_state(loop->arena, loop->options.compile.ranks, "what they have trained",
                           loop->trainer);
        return LOOP_FINISHED;
    }
    if (checkpoint_is_due(loop))
        loop_checkpoint(loop);
    train_batch(loop);
    return LOOP_TRAINED;
}

const Progress *loop_progress(const Loop *loop) {
    return &loop->progress;
}

int loop_log_fault(const Loop *loop) {
    return log_fault(loop->log);
}

const Trainer *loop_trainer(const Loop *loop) {
    return loop->trainer;
}
