/* A run's checkpoints: the trainer's state, with the run's options and its position. */
#include "train/loop_state.h"

#include "base/clock.h"
#include "base/integer.h"
#include "quant/quantizer.h"
#include "train/agreement.h"
#include "train/picture_list.h"

#include <inttypes.h>

static void add_picture_settings(Loop *loop) {
    Arena *arena = loop->arena;
    const Sampling *sampling = &loop->sampling;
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

/* A caller's batches cannot be told apart without reading them all. */
static const char *digest_of(Arena *arena, const Sampling *sampling, int64_t batch,
                             bool by_entries) {
    if (sampling->dataset->file->is_passing)
        return "a caller's batches";
    return string_copy(arena, sampling_digest(arena, sampling, batch, by_entries).hex);
}

static const char *describe_best_by(Arena *arena, const LoopOptions *options) {
    if (!tracks_best(options))
        return "";
    const Dataset *dataset = options->validation->dataset;
    Sampling all = {dataset, dataset->count, .per_epoch = dataset->count};
    return string_format(arena, "%s on %.20s", metric_info[options->metric].key,
                         digest_of(arena, &all, 0, false));
}

static void add_run_settings(Loop *loop) {
    Arena *arena = loop->arena;
    const LoopOptions *options = &loop->options;
    const RateSchedule *schedule = &options->schedule;
    PropertyList *kept = &loop->settings;
    PUSH(arena, *kept, (Property){"data", NULL});
    add_integer(arena, kept, "accumulate", options->accumulate);
    if (loop->source->sampling) {
        add_integer(arena, kept, "batch", options->data->batch);
        add_integer(arena, kept, "shuffle", options->shuffles);
        add_integer(arena, kept, "drop_last", options->drops_last);
    }
    add_real(arena, kept, "lr", schedule->peak);
    add_integer(arena, kept, "warm_up", schedule->warm_up);
    PUSH(arena, *kept,
         (Property){"schedule", schedule->curve == RATE_COSINE ? "cosine" : "constant"});
    /* At a constant rate, a run may be made longer, unless that would move a freeze. */
    if (schedule->curve == RATE_COSINE || freezes_by_length(options->train.quantizer))
        add_integer(arena, kept, "steps", loop->progress.steps);
    if (loop->sampling.dataset->pictures)
        add_picture_settings(loop);
    add_integer(arena, kept, "keep_best", options->keeps_best);
    PUSH(arena, *kept, (Property){"best_by", describe_best_by(arena, options)});
}

static PropertyList own_settings(const Loop *loop, Arena *arena) {
    const LoopOptions *options = &loop->options;
    return trainer_settings(arena, loop->model, &options->train, options->compile.autocast);
}

/* With the data's digest for a run that has done so many batches. */
static PropertyList settings_at(Loop *loop, Arena *arena, int64_t batch, bool by_entries) {
    if (!loop->settings.count) {
        loop->settings = own_settings(loop, loop->arena);
        add_run_settings(loop);
    }
    PropertyList settings = {0};
    const char *data = digest_of(arena, &loop->sampling, batch, by_entries);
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

static void add_position(Arena *arena, const Loop *loop, PropertyList *all) {
    add_integer(arena, all, "batches_per_epoch", loop->source->batches);
    add_integer(arena, all, "batches_done", loop->progress.batch);
    add_integer(arena, all, "steps_done", loop->progress.step);
    add_integer(arena, all, "epoch", loop->progress.epoch);
    add_integer(arena, all, "epoch_batches", loop->place);
    add_integer(arena, all, "epoch_is_over", loop->epoch_is_over);
    add_integer(arena, all, "epoch_is_open", loop->is_unreported);
    add_real(arena, all, "step_loss_sum", loop->step_loss.sum);
    add_real(arena, all, "step_labels", loop->step_loss.weight);
    add_real(arena, all, "epoch_loss_sum", loop->epoch_loss.sum);
    add_real(arena, all, "epoch_labels", loop->epoch_loss.weight);
    add_integer(arena, all, "is_finished", loop->is_finished);
}

static void write_checkpoint(void *argument) {
    Loop *loop = argument;
    Arena *scratch = arena_create(loop->arena);
    PropertyList all = settings_at(loop, scratch, loop->progress.batch, false);
    PUSH(scratch, all, (Property){"machine", describe_machine(scratch, &loop->options.compile)});
    add_position(scratch, loop, &all);
    TensorList extras = {0};
    Tensor picture_list = picture_list_make(scratch, &loop->sampling, loop->progress.batch);
    if (picture_list.data)
        PUSH(scratch, extras, (NamedTensor){PICTURE_LIST_NAME, picture_list});
    if (tracks_best(&loop->options))
        best_record(scratch, &loop->best, &all, &extras);
    checkpoint_write(scratch, loop->options.checkpoint, loop->trainer, all, extras);
    arena_free(scratch);
}

void loop_checkpoint(Loop *loop) {
    if (!loop->options.checkpoint || loop->is_saved || !ranks_leads(loop->options.compile.ranks))
        return;
    /* A run goes on from its latest weights, though it has ended with its best. */
    bool swaps = loop->best.is_swapped;
    if (swaps)
        best_swap(&loop->best, loop->trainer);
    Error error;
    bool wrote = attempt(write_checkpoint, loop, &error);
    if (swaps)
        best_swap(&loop->best, loop->trainer);
    if (!wrote)
        fail_again(&error);
    loop->progress.saved_step = loop->progress.step;
    loop->is_saved = true;
    loop->saved_at = clock_seconds();
}

void loop_checkpoint_finished(Loop *loop) {
    loop->is_saved &= loop->is_finished;
    loop->is_finished = true;
    loop_checkpoint(loop);
}

/* ---- Resuming ---- */

/* Batches without a count are counted, up to `most`, if they can be read again. */
static int64_t epoch_length(Source *source, int64_t most) {
    if (source->batches || !source->repeats)
        return source->batches ? source->batches : most;
    source->seek(source, 0, 0);
    int64_t count = 0;
    for (Batch batch; count < most && source->next(source, &batch);)
        count++;
    return max_int(count, 1);
}

/* Sets the position to that after so many batches, in epochs of the usual length. */
static void move_to(Loop *loop, int64_t batch) {
    Progress *progress = &loop->progress;
    int64_t per_epoch = epoch_length(loop->source, batch + 1);
    int64_t accumulate = loop->options.accumulate;
    progress->batch = batch;
    progress->step =
        batch / per_epoch * ceil_div(per_epoch, accumulate) + batch % per_epoch / accumulate;
    progress->epoch = max_int(ceil_div(batch, per_epoch), 1);
    loop->place = batch - (progress->epoch - 1) * per_epoch;
    loop->epoch_is_over = loop->place == per_epoch;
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

/* Returns how many batches of a data set are done. */
static int64_t find_batch(Loop *loop, Arena *arena, const Checkpoint *saved,
                          PropertyList settings) {
    const LoopOptions *options = &loop->options;
    int64_t batch = checkpoint_count(saved, "batches_done");
    int64_t per_epoch = checkpoint_count(saved, "batches_per_epoch");
    int64_t deleted = picture_list_count_deleted(checkpoint_tensor(saved, PICTURE_LIST_NAME),
                                                 loop->sampling.dataset);
    if (deleted)
        settle_deletions(loop, arena, saved, settings);
    checkpoint_require(saved, settings);
    if (!deleted && per_epoch != loop->source->batches)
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

static void resume_run(Loop *loop, Arena *arena, const Checkpoint *saved) {
    Progress *progress = &loop->progress;
    int64_t batch = checkpoint_count(saved, "batches_done");
    PropertyList settings = settings_at(loop, arena, batch, saved->version == 2);
    if (loop->source->sampling) {
        move_to(loop, find_batch(loop, arena, saved, settings));
    } else {
        checkpoint_require(saved, settings);
        progress->batch = batch;
        progress->step = checkpoint_count(saved, "steps_done");
        progress->epoch = max_int(checkpoint_count(saved, "epoch"), 1);
        loop->place = checkpoint_count(saved, "epoch_batches");
        loop->epoch_is_over = checkpoint_count(saved, "epoch_is_over");
    }
    checkpoint_restore(arena, saved, loop->trainer);
    if (tracks_best(&loop->options))
        best_restore(arena, &loop->best, saved);
    loop->is_unreported = checkpoint_count(saved, "epoch_is_open");
    loop->step_loss =
        (Tally){checkpoint_real(saved, "step_loss_sum"), checkpoint_real(saved, "step_labels")};
    loop->epoch_loss =
        (Tally){checkpoint_real(saved, "epoch_loss_sum"), checkpoint_real(saved, "epoch_labels")};
    progress->epoch_loss = mean_of(loop->epoch_loss);
    const char *then = checkpoint_text(saved, "machine");
    const char *now = describe_machine(arena, &loop->options.compile);
    if (!string_equal(then, now))
        PUSH(loop->arena, progress->notes,
             string_format(loop->arena,
                           "the checkpoint is from %s, and this is %s, so rounding may differ from "
                           "an unbroken run's",
                           then, now));
}

/* One from taper_trainer_checkpoint, whose caller chose the batches and the rates, and named the
 * steps at which this run's freezes come by default. */
static void resume_trainer(Loop *loop, Arena *arena, const Checkpoint *saved) {
    PropertyList settings = own_settings(loop, arena);
    int64_t steps = loop->progress.steps;
    int64_t usual = freezing_step(FREEZE_BY_DEFAULT, steps);
    FOR_EACH (setting, settings) {
        if (!string_ends_with(setting->key, "_after") || setting->value[0] != '-')
            continue;
        const char *stored = checkpoint_text(saved, setting->key);
        if (stored[0] == '-' || !steps)
            continue;
        bool is_usual = freezing_step(checkpoint_count(saved, setting->key), steps) == usual;
        setting->value =
            is_usual ? stored : string_format(arena, "%" PRId64, min_int(usual, steps));
    }
    /* The trainer took over from a run, whose length has placed the freezes. */
    if (checkpoint_has(saved, "steps") && freezes_by_length(loop->options.train.quantizer))
        add_integer(arena, &settings, "steps", steps);
    checkpoint_require(saved, settings);
    checkpoint_restore(arena, saved, loop->trainer);
    move_to(loop, trainer_batches(loop->trainer));
    if (loop->progress.step != checkpoint_count(saved, "steps_done"))
        reject("%s: the checkpoint has made %" PRId64 " steps of %" PRId64
               " batches, and this run would have made %" PRId64,
               saved->path, checkpoint_count(saved, "steps_done"), loop->progress.batch,
               loop->progress.step);
    loop->is_unreported = loop->progress.batch > 0;
    PUSH(loop->arena, loop->progress.notes,
         "the checkpoint is a trainer's, and says nothing of its data or its learning rates");
}

void loop_resume(Loop *loop) {
    const LoopOptions *options = &loop->options;
    Progress *progress = &loop->progress;
    Arena *scratch = arena_create(loop->arena);
    Checkpoint saved = checkpoint_read(scratch, options->checkpoint);
    (checkpoint_has(&saved, "batches_done") ? resume_run : resume_trainer)(loop, scratch, &saved);
    bool is_beyond = loop->source->sampling ? progress->batch > progress->batches
                     : options->steps       ? progress->step > options->steps
                                            : progress->epoch > options->epochs;
    if (is_beyond)
        reject("%s: the checkpoint is at step %" PRId64 ", beyond this run's %" PRId64, saved.path,
               progress->step, progress->steps);
    require_same_state(scratch, options->compile.ranks, "their checkpoints", loop->trainer);
    progress->saved_step = progress->step;
    loop->is_saved = true;
    arena_free(scratch);
}
