/* Runs steps and counts them: accumulation, loss scaling, and the freezes of QAT. */
#include "train/trainer_internal.h"

#include "evaluate/data_checks.h"
#include "evaluate/teacher.h"
#include "graph/rewrite.h"
#include "step/draws.h"

#include <inttypes.h>
#include <math.h>

void trainer_add_note(Trainer *trainer, const char *layer, const char *text) {
    Arena *arena = trainer->arena, *scratch = arena_create(arena);
    const char *key = string_format(scratch, "%s\n%s", layer, text);
    if (!map_get(&trainer->noted, key)) {
        map_put(&trainer->noted, string_copy(arena, key), trainer);
        PUSH(arena, trainer->notes, (Note){string_copy(arena, layer), string_copy(arena, text)});
    }
    arena_free(scratch);
}

static void keep_range(void *argument, const char *name, Tensor tensor) {
    Trainer *trainer = argument;
    PUSH(trainer->arena, trainer->state->entries,
         (StateEntry){string_format(trainer->arena, "observer_%s", name), tensor, false});
}

/* AdamW moves a value by about its rate, which is far more of a weight than of a stretch of 1. */
static void learn_range(void *argument, const Weight *stretch) {
    enum { ADAMW_FACTOR = 10 };
    Trainer *trainer = argument;
    bool is_adamw = trainer->state->method.optimizer.kind == OPTIMIZER_ADAMW;
    train_state_add_parameter(trainer->arena, trainer->state, stretch, is_adamw ? ADAMW_FACTOR : 1);
}

/* The last third learns to live with the statistics and the scales that will be deployed. Both
 * freeze together, since each freeze costs a compilation. */
int64_t freezing_step(int64_t wanted, int64_t steps) {
    int64_t step = wanted == FREEZE_BY_DEFAULT ? steps - steps / 3 : wanted;
    return step < steps ? step : INT64_MAX; /* or the end would call for a build with no step */
}

void trainer_plan(Trainer *trainer, int64_t steps) {
    if (!trainer->quantizer)
        return;
    const QuantOptions *options = quantizer_options(trainer->quantizer);
    if (trainer->freeze_norms_after) /* or they are frozen from the start */
        trainer->freeze_norms_after = freezing_step(options->freeze_norms_after, steps);
    trainer->freeze_observers_after = freezing_step(options->freeze_observers_after, steps);
}

int trainer_phase(const Trainer *trainer) {
    int64_t step = *trainer->state->counters.updates;
    return (step >= trainer->freeze_norms_after ? NORMS_FROZEN : 0) |
           (step >= trainer->freeze_observers_after ? OBSERVERS_FROZEN : 0);
}

static void start_quantizing(Trainer *trainer, Quantizer *quantizer) {
    trainer->quantizer = quantizer;
    trainer_plan(trainer, INT64_MAX);
    Arena *scratch = arena_create(trainer->arena);
    quantizer_start_training(quantizer, graph_copy(scratch, trainer_source(trainer), NULL, NULL));
    arena_free(scratch);
    quantizer_visit_state(quantizer, keep_range, trainer);
    quantizer_visit_parameters(quantizer, learn_range, trainer);
}

Trainer *trainer_create(Arena *arena, const Model *model, const TrainOptions *options,
                        const CompileOptions *compile) {
    model_require_complete(arena, model);
    Trainer *trainer = NEW(arena, Trainer);
    *trainer = (Trainer){arena,
                         model,
                         options->objective,
                         *compile,
                         options->seed,
                         options->syncs_norms,
                         options->resets_state,
                         train_state_create(arena, model, options),
                         .noted = map_start(arena)};
    trainer->compile.sizes = NULL;
    trainer->compile.trains = true;
    trainer->state->method.is_shared = compile->ranks;
    trainer->state->method.recomputes_scores = compile->device->fuses_attention;
    trainer->operands = NEW_ARRAY(
        arena, Tensor, model->graph->inputs.count + objective_most_inputs(&options->objective));
    if (compile->tuning_file)
        trainer->compile.tuning_file = string_copy(arena, compile->tuning_file);
    if (compile->cache_directory)
        trainer->compile.cache_directory = string_copy(arena, compile->cache_directory);
    trainer->freeze_norms_after = options->freezes_norms ? 0 : INT64_MAX;
    if (options->quantizer)
        start_quantizing(trainer, options->quantizer);
    trainer->rates =
        NEW_ARRAY(arena, double, optimizer_rate_count(&trainer->state->method.optimizer));
    if (scaling_is_needed(model->graph, compile->autocast))
        train_state_add_scaling(arena, trainer->state);
    int fixed_count = trainer->state->fixed_count;
    if (fixed_count && trainer->state->all_fixed)
        trainer_add_note(
            trainer, "",
            "every parameter was exported with requires_grad off, which is taken to mean "
            "nothing: all are trained unless frozen by name");
    else if (fixed_count)
        trainer_add_note(
            trainer, "",
            string_format(arena,
                          "%d parameter%s exported with requires_grad off, and so left alone",
                          fixed_count, fixed_count == 1 ? " was" : "s were"));
    int count = trainer->state->entries.count;
    trainer->was_finite = NEW_ARRAY(arena, bool, count);
    for (int i = 0; i < count; i++)
        trainer->was_finite[i] = find_not_finite(&trainer->state->entries.items[i].tensor) < 0;
    return trainer;
}

typedef struct {
    double loss, weight;
    bool taken;
} StepResult;

static StepResult run_graph(StepProgram *compiled, double *rates, double *seconds) {
    StepResult result = {0};
    Tensor outputs[] = {{.data = &result.loss}, {.data = &result.taken}};
    compiled->inputs[compiled->input_count - 1].data = rates;
    instance_bind(compiled->instance, compiled->input_count, compiled->inputs, outputs);
    instance_run(compiled->instance, compiled->inputs, outputs, seconds);
    return result;
}

static void require_taken(StepResult result) {
    if (!result.taken)
        reject("the %s; a lower learning rate or clipping may help, unless the data holds such a "
               "value itself",
               isnan(result.loss)   ? "loss is NaN"
               : isinf(result.loss) ? "loss is infinite"
                                    : "gradient is not finite");
}

static StepResult run_scaled(Trainer *trainer, StepProgram *compiled, double *rates,
                             double *seconds) {
    const Scaling *scaling = &trainer->state->scaling;
    rates[RATE_SCALE] = *scaling->scale;
    StepResult result = run_graph(compiled, rates, seconds);
    scaling_adjust(scaling, result.taken, result.loss);
    if (!result.taken)
        trainer_add_note(
            trainer, "",
            isfinite(result.loss)
                ? "a batch whose gradients overflow float16 is skipped, and the loss scale halved"
                : "a batch whose loss is not finite is skipped: it overflows float16, or holds "
                  "such a value itself");
    return result;
}

/* Returns the weight of all ranks. Each has compiled its own step, and exchanges that did not pair
 * up would hang or add up the wrong numbers. */
static double meet_ranks(Ranks *ranks, const Build *build, const Shard *shard, double weight) {
    double sums[] = {shard->is_idle ? 0 : weight, build->exchanges_checksum};
    ranks_reduce(ranks, REDUCE_SUM, sums, COUNT_OF(sums));
    if (sums[1] != (double)build->exchanges_checksum * ranks_count(ranks))
        unsupported("the model's step is not the same for shards of different sizes: make the "
                    "batch a multiple of the number of ranks");
    ranks_set_idle(ranks, shard->is_idle);
    return sums[0];
}

static double pending_weight(const Counters *counters) {
    return counters->weight ? *counters->weight : (double)*counters->labels;
}

static void set_pending_weight(const Counters *counters, double weight) {
    if (counters->weight)
        *counters->weight = weight;
    else
        *counters->labels = (int64_t)weight;
}

static const Tensor *run_teacher(Trainer *trainer, const Batch *batch) {
    Teacher *teacher = trainer->objective.teacher.runner;
    const Graph *before = teacher_graph(teacher);
    const Tensor *taught = teacher_run(teacher, batch);
    if (taught && !before)
        FOR_EACH (note, teacher_graph(teacher)->notes)
            trainer_add_note(trainer, note->layer,
                             string_format(trainer->arena, "in the teacher, %s", note->text));
    return taught;
}

static StepResult run_batch(Trainer *trainer, const Batch *batch, double *seconds) {
    double weight;
    StepProgram *compiled = step_program_for(trainer, batch, run_teacher(trainer, batch), &weight);
    Counters *counters = &trainer->state->counters;
    weight = meet_ranks(trainer->compile.ranks, compiled->build, &batch->shard, weight);
    Tensor *keys = compiled->inputs + compiled->input_count - 1 - compiled->key_count;
    for (int i = 0; i < compiled->key_count; i++) {
        int32_t *key = keys[i].data = compiled->keys + (ptrdiff_t)KEY_WORDS * i;
        draw_key(trainer->seed, (uint64_t)*counters->batches, (uint64_t)i, key);
        key[KEY_WORDS - 1] = (int32_t)batch->shard.first;
    }
    trainer->rates[RATE_MEAN] = inverse_of(weight);
    bool scales = trainer->state->method.scales_loss;
    StepResult result = scales ? run_scaled(trainer, compiled, trainer->rates, seconds)
                               : run_graph(compiled, trainer->rates, seconds);
    if (!scales)
        require_taken(result);
    ++*counters->batches;
    set_pending_weight(counters, pending_weight(counters) + (result.taken ? weight : 0));
    result.weight = weight;
    return result;
}

BatchLoss trainer_accumulate(Trainer *trainer, const Batch *batch) {
    if (!trainer->state->method.accumulates)
        reject("this trainer was not made to accumulate gradients");
    StepResult result = run_batch(trainer, batch, NULL);
    return (BatchLoss){result.loss, result.weight};
}

static void set_rates(Trainer *trainer, double learning_rate) {
    if (!(learning_rate >= 0) || isinf(learning_rate))
        reject("the learning rate must be finite and not negative");
    optimizer_rates(&trainer->state->method.optimizer, learning_rate,
                    *trainer->state->counters.updates + 1, trainer->rates);
}

static void update_from_sums(Trainer *trainer) {
    StepProgram *update = &trainer->update;
    if (!update->inputs) {
        arena_free(update->arena); /* of an attempt that failed */
        update->arena = arena_create(trainer->arena);
        step_program_compile(trainer, update, update_graph(update->arena, &trainer->state->method));
    }
    trainer->rates[RATE_MEAN] = inverse_of(pending_weight(&trainer->state->counters));
    set_pending_weight(&trainer->state->counters, 0); /* the sums are cleared even if refused */
    require_taken(run_graph(update, trainer->rates, NULL));
}

static void end_step(Trainer *trainer) {
    if (trainer->state->method.accumulates)
        update_from_sums(trainer);
    set_pending_weight(&trainer->state->counters, 0);
    ++*trainer->state->counters.updates;
}

BatchLoss trainer_step(Trainer *trainer, const Batch *batch, double learning_rate,
                       double *seconds) {
    set_rates(trainer, learning_rate);
    StepResult result = run_batch(trainer, batch, seconds);
    if (result.taken || pending_weight(&trainer->state->counters) > 0)
        end_step(trainer);
    return (BatchLoss){result.loss, result.weight};
}

void trainer_update(Trainer *trainer, double learning_rate) {
    set_rates(trainer, learning_rate);
    if (pending_weight(&trainer->state->counters) > 0)
        end_step(trainer);
}

int64_t trainer_batches(const Trainer *trainer) {
    return *trainer->state->counters.batches;
}

const Scaling *trainer_scaling(const Trainer *trainer) {
    return &trainer->state->scaling;
}

const StateEntry *trainer_state(const Trainer *trainer, int *count) {
    workspace_claim(trainer->state->workspace, NULL);
    *count = trainer->state->entries.count;
    return trainer->state->entries.items;
}

/* An infinity that the model came with, as in a mask, is no sign of trouble. */
void trainer_require_finite(const Trainer *trainer) {
    const TrainState *state = trainer->state;
    workspace_claim(trainer->state->workspace, NULL);
    for (int i = 0; i < state->entries.count; i++)
        if (trainer->was_finite[i] && find_not_finite(&state->entries.items[i].tensor) >= 0)
            reject("after step %" PRId64 ", '%.300s' holds a NaN or an infinity; a lower learning "
                   "rate or gradient clipping may help",
                   *state->counters.updates, state->entries.items[i].name);
}

const Weight *const *trainer_weights(const Trainer *trainer) {
    return trainer->state->weights;
}

const Weight *const *trainer_loss_weights(const Trainer *trainer) {
    return trainer->state->loss_weights;
}

const Map *trainer_snapshots(const Trainer *trainer) {
    workspace_claim(trainer->state->workspace, NULL);
    return &trainer->state->snapshots;
}

const Graph *trainer_source(const Trainer *trainer) {
    return trainer->quantizer ? quantizer_graph(trainer->quantizer) : trainer->model->graph;
}

const Note *trainer_notes(const Trainer *trainer, int *count) {
    *count = trainer->notes.count;
    return trainer->notes.items;
}
