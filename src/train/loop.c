#include "train/loop_state.h"

#include "base/clock.h"
#include "base/integer.h"
#include "graph/rewrite.h"
#include "passes/passes.h"
#include "quant/quantizer.h"
#include "train/agreement.h"
#include "train/picture_list.h"

#include <inttypes.h>
#include <stdio.h>

enum { CHECKPOINT_SECONDS = 300 };

/* ---- Planning ---- */

/* For a batch of that many rows. */
static const Build *prepare(Loop *loop, int64_t rows) {
    Sampling one = loop->sampling;
    one.per_epoch = rows;
    Shard shard = sampling_shard(&one, 0);
    if (loop->options.data->batches)
        shard.rows = loop->options.data->rows;
    Batch batch =
        batch_of(one.dataset, dataset_shapes(loop->arena, one.dataset, shard.rows), shard);
    return trainer_prepare(loop->trainer, &batch);
}

/* A profile is of one build, so it starts again when a freeze brings another. */
const Build *loop_build(Loop *loop) {
    const Build *build = prepare(loop, loop->sampling.batch);
    Progress *progress = &loop->progress;
    int phase = trainer_phase(loop->trainer);
    if (loop->options.profile && (!progress->launch_seconds || phase != loop->profiled_phase)) {
        progress->launch_seconds = NEW_ARRAY(loop->arena, double, build->launches.count);
        progress->batches_profiled = 0;
    }
    loop->profiled_phase = phase;
    loop->profiled_launches = build->launches.count;
    return build;
}

static void prepare_short_batch(void *argument) {
    Loop *loop = argument;
    prepare(loop, loop->sampling.per_epoch % loop->sampling.batch);
}

/* Leaves it out if the model cannot train on so few samples. */
static void try_short_batch(Loop *loop) {
    const LoopOptions *options = &loop->options;
    Sampling *sampling = &loop->sampling;
    int64_t rows = sampling->per_epoch % sampling->batch;
    int64_t whole_steps = sampling->per_epoch / sampling->batch / options->accumulate;
    if (options->drops_last && rows == sampling->per_epoch)
        reject("%s: --drop-last leaves none of its %" PRId64 " samples", sampling->dataset->path,
               rows);
    sampling->per_epoch -= options->drops_last ? rows : 0;
    if (!rows || options->drops_last || (options->steps && options->steps <= whole_steps))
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

static void check_short_batch(void *loop, const Batch *batch) {
    trainer_prepare(((Loop *)loop)->trainer, batch);
}

static void plan_steps(Loop *loop) {
    const LoopOptions *options = &loop->options;
    Progress *progress = &loop->progress;
    int64_t batches = loop->source->batches, per_epoch = ceil_div(batches, options->accumulate);
    progress->steps = options->steps ? options->steps : checked_mul(options->epochs, per_epoch);
    progress->epochs = options->epochs;
    if (options->epochs > 1 && !loop->source->repeats)
        reject("the batches can be read only once, so there cannot be several epochs");
    if (!progress->steps && options->schedule.curve == RATE_COSINE)
        reject("the data has no length, so a cosine schedule needs steps");
    if (!progress->steps)
        return;
    trainer_plan(loop->trainer, progress->steps);
    if (batches) {
        progress->epochs = ceil_div(progress->steps, per_epoch);
        progress->batches = checked_mul(progress->steps / per_epoch, batches) +
                            progress->steps % per_epoch * options->accumulate;
    }
    if (options->schedule.warm_up > progress->steps)
        PUSH(loop->arena, progress->notes,
             string_format(loop->arena,
                           "the warm-up is longer than the run's %" PRId64
                           " steps, so the learning rate never reaches its peak",
                           progress->steps));
}

static void plan_validation(Loop *loop) {
    const LoopOptions *options = &loop->options;
    const Data *data = options->validation;
    Fit fit = fit_batch(loop->arena, trainer_source(loop->trainer), data->dataset, data->rows);
    const Graph *graph = pass_replace_weights(graph_copy(loop->arena, fit.graph, NULL, NULL),
                                              trainer_snapshots(loop->trainer));
    if (options->train.quantizer)
        graph = quantizer_fake(options->train.quantizer, graph, RANGES_COPIED);
    loop->validation_build = build_create(loop->arena, graph, &options->compile);
    loop->best = best_start(loop->arena, options->metric, loop->trainer, options->keeps_best);
}

Loop *loop_create(Arena *arena, const Model *model, const LoopOptions *options) {
    const Data *data = options->data, *validation = options->validation;
    const Ranks *ranks = options->compile.ranks;
    Loop *loop = NEW(arena, Loop);
    *loop = (Loop){
        arena, model, *options,
        (Progress){
            .epoch = 1, .saved_step = -1, .loss = NAN, .epoch_loss = NAN, .validation = no_score()},
        .sampling = {data->dataset, data->batch, data->dataset->count, options->train.seed,
                     options->shuffles, options->augmentation,
                     .dealing = {ranks_own(ranks), ranks_count(ranks), false}}};
    Progress *progress = &loop->progress;
    loop->options.train.accumulates = options->accumulate > 1;
    loop->trainer = trainer_create(arena, model, &loop->options.train, &loop->options.compile);

    progress->exchanged_bytes = loop_build(loop)->exchanged_bytes;
    if (!data->batches)
        try_short_batch(loop);
    loop->source = source_open(arena, data, &loop->sampling, options->compile.threads);
    loop->source->check = check_short_batch;
    loop->source->context = loop;
    plan_steps(loop);
    if (validation)
        plan_validation(loop);
    if (options->resume)
        loop_resume(loop);
    picture_list_check(arena, &loop->sampling, progress->batch, progress->batches);
    if (validation) {
        int64_t count = validation->samples;
        picture_list_check(arena, &(Sampling){validation->dataset, count, .per_epoch = count}, 0,
                           1);
    }
    if (options->log && ranks_leads(ranks))
        loop->log = log_open(arena, options->log, progress->step);
    loop->saved_at = clock_seconds();
    return loop;
}

/* ---- Training ---- */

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

/* The position moves on only with a batch that was trained. */
static void read_batch(void *argument) {
    Loop *loop = argument;
    Source *source = loop->source;
    if (loop->epoch_is_over)
        source->seek(source, loop->progress.epoch, 0);
    else if (!loop->is_placed)
        source->seek(source, loop->progress.epoch - 1, loop->place);
    loop->is_placed = true;
    loop->has_batch = source->next(source, &loop->batch);
    /* Rank 0 hears of a shard that could not be read while its weights are sound. */
    ranks_meet(loop->options.compile.ranks);
}

typedef struct {
    Loop *loop;
    bool updates;
    double rate;
    BatchLoss result;
} Work;

static void run_batch(void *argument) {
    Work *work = argument;
    Loop *loop = work->loop;
    const Batch *batch = &loop->batch;
    char step[32];
    snprintf(step, sizeof step, "step %" PRId64, loop->progress.step + 1);
    Blame blame;
    blame_push(&blame, NULL, step);
    bool profiled =
        loop->options.profile && work->updates && loop->has_batch &&
        batch->shard.all_rows == loop->sampling.batch &&
        trainer_prepare(loop->trainer, batch)->launches.count == loop->profiled_launches;
    if (!loop->has_batch)
        trainer_update(loop->trainer, work->rate);
    else if (work->updates)
        work->result = trainer_step(loop->trainer, batch, work->rate,
                                    profiled ? loop->progress.launch_seconds : NULL);
    else
        work->result = trainer_accumulate(loop->trainer, batch);
    blame_pop(&blame);
    loop->progress.batches_profiled += profiled;
}

/* The data may be to blame for a loss that is not finite. */
static _Noreturn void explain_failure(const Loop *loop, const Error *error) {
    const char *fault =
        loop->source->sampling && ranks_leads(loop->options.compile.ranks)
            ? describe_not_finite(loop->arena, &loop->sampling, loop->progress.batch)
            : NULL;
    if (fault)
        reject("%s\n%s", error->message, fault);
    fail_again(error);
}

static void end_step(Loop *loop, double rate) {
    Progress *progress = &loop->progress;
    progress->step++;
    progress->loss = mean_of(loop->step_loss);
    PUSH(loop->arena, progress->step_seconds, loop->step_seconds);
    const double *scale = trainer_scaling(loop->trainer)->scale;
    LogValue values[] = {{"loss", progress->loss},
                         {"lr", rate},
                         {"ms", 1e3 * loop->step_seconds},
                         {"loss_scale", scale ? *scale : 1}};
    loop->step_loss = (Tally){0};
    loop->step_seconds = 0;
    log_write(loop->log, progress->step, progress->epoch, values, COUNT_OF(values) - !scale);
}

static void count_batch(Loop *loop, int64_t place, BatchLoss result) {
    Progress *progress = &loop->progress;
    if (!place)
        loop->epoch_loss = (Tally){0};
    for (int i = 0; i < 2 && result.weight > 0 && isfinite(result.loss); i++) {
        Tally *tally = i ? &loop->epoch_loss : &loop->step_loss;
        *tally = (Tally){tally->sum + result.loss * result.weight, tally->weight + result.weight};
    }
    progress->epoch_loss = mean_of(loop->epoch_loss);
    progress->samples += loop->batch.shard.all_rows;
    progress->batch++;
    progress->epoch += loop->epoch_is_over;
    loop->place = place + 1;
    loop->is_unreported = true;
    Samples *first_batches = loop->options.first_batches;
    if (first_batches && !samples_suffice(first_batches)) {
        samples_offer(loop->arena, first_batches, &loop->batch);
        samples_accept(first_batches);
    }
}

/* A data set knows its last batch, and a caller's is known only once there is no other. */
static void train_batch(Loop *loop) {
    const LoopOptions *options = &loop->options;
    Progress *progress = &loop->progress;
    if (trainer_phase(loop->trainer) != loop->profiled_phase)
        keep_on_failure(loop, compile_phase);
    double start = clock_seconds();
    keep_on_failure(loop, read_batch);
    int64_t place = loop->epoch_is_over ? 0 : loop->place;
    bool is_last =
        !loop->has_batch || (loop->source->sampling && place + 1 == loop->source->batches);
    Work work = {loop,
                 loop->has_batch ? is_last || (place + 1) % options->accumulate == 0
                                 : place % options->accumulate != 0,
                 .rate = rate_at(&options->schedule, progress->step, progress->steps)};
    Error error;
    if ((loop->has_batch || work.updates) && !attempt(run_batch, &work, &error))
        explain_failure(loop, &error);
    if (loop->has_batch)
        count_batch(loop, place, work.result);
    loop->has_run_out = !loop->has_batch && (!place || !loop->source->repeats);
    loop->epoch_is_over = is_last;
    loop->is_saved = false;
    loop->step_seconds += clock_seconds() - start;
    if (work.updates)
        end_step(loop, work.rate);
}

/* ---- Reports, and the end ---- */

/* The program holds a prepared copy of the weights, so each validation needs a new one. */
static void validate_batch(void *argument) {
    Loop *loop = argument;
    if (!loop->validation) {
        Arena *arena = loop->validation_arena = arena_create(loop->arena);
        const Map *trained = trainer_snapshots(loop->trainer);
        loop->validation = evaluation_start(
            arena, loop->validation_build, program_create(arena, loop->validation_build),
            loop->options.validation, loop->options.metric, trained);
    }
    bool more = evaluation_advance(loop->validation);
    loop->progress.validation = evaluation_score(loop->validation);
    if (!more) {
        arena_free(loop->validation_arena);
        loop->validation = NULL;
    }
}

static void log_report(const Loop *loop) {
    const Progress *progress = &loop->progress;
    Arena *scratch = arena_create(loop->arena);
    LogValue values[METRIC_COUNT + 1] = {{"train_loss", progress->epoch_loss}};
    int count = 1;
    for (Metric metric = 0; loop->options.validation && metric < METRIC_COUNT; metric++)
        if (metric <= METRIC_ACCURACY || !isnan(progress->validation.values[metric]))
            values[count++] = (LogValue){string_format(scratch, "val_%s", metric_info[metric].key),
                                         progress->validation.values[metric]};
    log_write(loop->log, progress->step, progress->epoch, values, count);
    arena_free(scratch);
}

static LoopEvent report(Loop *loop) {
    const LoopOptions *options = &loop->options;
    if (options->validation)
        keep_on_failure(loop, validate_batch);
    if (loop->validation)
        return LOOP_VALIDATED;
    if (tracks_best(options))
        best_offer(&loop->best, loop->trainer, options->compile.ranks, loop->progress.step,
                   loop->progress.validation);
    log_report(loop);
    loop->is_unreported = loop->is_saved = false;
    return LOOP_REPORTED;
}

static bool plan_is_done(const Loop *loop) {
    const LoopOptions *options = &loop->options;
    return options->steps ? loop->progress.step >= options->steps
                          : loop->epoch_is_over && loop->progress.epoch >= options->epochs;
}

static bool has_lost_patience(const Loop *loop) {
    return loop->options.patience && loop->best.misses >= loop->options.patience;
}

static bool validation_is_due(const Loop *loop) {
    int64_t steps = loop->options.validation_steps;
    return steps && loop->progress.step % steps == 0 && loop->place % loop->options.accumulate == 0;
}

static bool checkpoint_is_due(const Loop *loop) {
    const Progress *progress = &loop->progress;
    int64_t steps = loop->options.checkpoint_steps;
    if (!steps)
        return clock_seconds() - loop->saved_at >= CHECKPOINT_SECONDS;
    return progress->step % steps == 0 && progress->step > max_int(progress->saved_step, 0);
}

static void finish(Loop *loop) {
    Progress *progress = &loop->progress;
    if (!progress->batch)
        reject("the data has no batch left to train on");
    if (loop->has_run_out && !plan_is_done(loop))
        PUSH(
            loop->arena, progress->notes,
            string_format(loop->arena, "the data ran out after %" PRId64 " steps", progress->step));
    progress->stopped_early = has_lost_patience(loop) && !plan_is_done(loop);
    trainer_require_finite(loop->trainer);
    require_same_state(loop->arena, loop->options.compile.ranks, "what they have trained",
                       loop->trainer);
    best_swap(&loop->best, loop->trainer);
    if (!loop->best.is_swapped)
        return;
    progress->best_step = loop->best.step;
    progress->validation = loop->best.score;
}

LoopEvent loop_advance(Loop *loop) {
    bool is_over = plan_is_done(loop) || loop->has_run_out || has_lost_patience(loop);
    if (loop->is_unreported && (is_over || loop->epoch_is_over || validation_is_due(loop)))
        return report(loop);
    if (is_over) {
        finish(loop);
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
