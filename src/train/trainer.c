/* Keeps a program for each batch size, and runs steps on them. */
#include "train/trainer.h"

#include "evaluate/data_checks.h"
#include "evaluate/teacher.h"
#include "graph/rewrite.h"
#include "graph/signature.h"
#include "passes/passes.h"
#include "quant/quantizer.h"
#include "step/draws.h"
#include "train/forward.h"
#include "train/state.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* An epoch has full batches and a short one. */
enum { MOST_PROGRAMS = 3 };
enum { KEY_WORDS = 3 }; /* the last is for ranks */

/* The bits of a phase. */
enum { NORMS_FROZEN = 1, OBSERVERS_FROZEN = 2 };

typedef struct {
    Arena *arena;
    int phase;
    int64_t all_rows;     /* of the ranks together */
    bool is_first;        /* of their shards */
    const Graph *forward; /* as imported or relaxed, with the batch size fixed */
    const Graph *whole;   /* with the objective, whose inputs come after the model's */
    const Build *build;
    Instance *instance;
    Tensor *inputs; /* the step's: see step_graph */
    int input_count, key_count;
    int32_t *keys;
    int64_t *sizes;
} Compiled;

struct Trainer {
    Arena *arena;
    const Model *model;
    Objective objective;
    CompileOptions compile;
    uint64_t seed;
    bool syncs_norms, resets_state;
    TrainState *state;
    bool *was_finite;               /* for each entry of the state, at the start */
    Compiled recent[MOST_PROGRAMS]; /* latest first */
    Compiled update;
    LIST(Note) notes;
    Map noted;
    Tensor *operands; /* for the inputs of `whole`, of the batch in hand */
    double *rates;
    Quantizer *quantizer;
    int first_phase;
    int64_t freeze_norms_after, freeze_observers_after; /* steps */
};

static void add_note(Trainer *trainer, const char *layer, const char *text) {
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
    trainer->operands = NEW_ARRAY(
        arena, Tensor, model->graph->inputs.count + objective_feed_room(&options->objective));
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
        add_note(trainer, "",
                 "every parameter was exported with requires_grad off, which is taken to mean "
                 "nothing: all are trained unless frozen by name");
    else if (fixed_count)
        add_note(trainer, "",
                 string_format(arena,
                               "%d parameter%s exported with requires_grad off, and so left alone",
                               fixed_count, fixed_count == 1 ? " was" : "s were"));
    int count = trainer->state->entries.count;
    trainer->was_finite = NEW_ARRAY(arena, bool, count);
    for (int i = 0; i < count; i++)
        trainer->was_finite[i] = find_not_finite(&trainer->state->entries.items[i].tensor) < 0;
    return trainer;
}

static void compile_graph(Trainer *trainer, Compiled *compiled, const Graph *graph) {
    Arena *arena = compiled->arena;
    compiled->build = build_create(arena, graph, &trainer->compile);
    const Program *program = program_create(arena, compiled->build);
    compiled->instance = instance_create(arena, program);
    instance_share_memory(compiled->instance, trainer->state->workspace);
    compiled->input_count = graph->inputs.count;
    compiled->inputs = NEW_ARRAY(arena, Tensor, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++)
        compiled->inputs[i] = type_resolve(&graph->inputs.items[i].node->type, NULL);
    /* A later phase has only the same to say, in other words. */
    if (!trainer->recent[0].arena)
        trainer->first_phase = compiled->phase;
    FOR_EACH (note, compiled->build->graph->notes)
        if (compiled->phase == trainer->first_phase)
            add_note(trainer, note->layer, note->text);
    if (program_cache_report(program).note)
        add_note(trainer, "", program_cache_report(program).note);
}

typedef struct {
    Trainer *trainer;
    Compiled *compiled;
    Operands operands; /* whose outputs are set by weighing */
    int count;         /* of the trainer's `operands` */
    Arena *scratch;    /* for the words of a note, or of a refusal */
    double weight;
} Work;

/* `taught` need have no data, unless the batch is to run. */
static Work start_work(Trainer *trainer, const Batch *batch, const Tensor *taught) {
    objective_require_targets(&trainer->objective, batch->target_count);
    ensure(batch->input_count == trainer->model->graph->inputs.count);
    Work work = {trainer, .operands = {.batch = batch, .taught = taught}};
    memcpy(trainer->operands, batch->inputs, (size_t)batch->input_count * sizeof(Tensor));
    work.count = batch->input_count + objective_feed(&trainer->objective, &work.operands,
                                                     trainer->operands + batch->input_count);
    return work;
}

static void match_operands(void *context) {
    Work *work = context;
    signature_match(work->trainer->arena, work->compiled->whole, work->count,
                    work->trainer->operands, work->compiled->sizes);
}

static void weigh(void *context) {
    Work *work = context;
    work->operands.outputs =
        output_shapes(work->scratch, work->compiled->forward, work->compiled->sizes);
    work->weight = objective_weigh(work->scratch, &work->trainer->objective, &work->operands);
}

static void note_unreached(Trainer *trainer, Arena *arena) {
    const char *first = NULL;
    int count = 0;
    FOR_EACH (parameter, trainer->state->method.parameters)
        if (!(*parameter)->reached && !count++)
            first = (*parameter)->value->name;
    if (count)
        add_note(trainer, "",
                 string_format(arena, "no gradient reaches %d parameter%s from the %s, %s '%.300s'",
                               count, count == 1 ? "" : "s",
                               trainer->objective.module ? "loss" : "first output",
                               count == 1 ? "namely" : "beginning with", first));
}

/* By the shapes alone, since preparing reads no data. */
static void check_shapes(Work *work) {
    const Batch *batch = work->operands.batch;
    Tensor *targets =
        arena_copy(work->scratch, batch->targets, (size_t)batch->target_count, sizeof(Tensor));
    for (int i = 0; i < batch->target_count; i++)
        targets[i].data = NULL;
    Batch bare = *batch;
    bare.targets = targets;
    work->operands.batch = &bare;
    weigh(work);
    work->operands.batch = batch;
}

/* It runs in the mode that it was exported in. */
static const Graph *module_graph(const Trainer *trainer, Arena *arena) {
    const Model *module = trainer->objective.module;
    if (!module)
        return NULL;
    Graph rest = without_norm_updates(arena, graph_copy(arena, module->graph, NULL, NULL));
    return pass_replace_weights(&rest, &trainer->state->replacements);
}

static void attach_objective(void *context) {
    Work *work = context;
    const Trainer *trainer = work->trainer;
    Compiled *compiled = work->compiled;
    Arena *arena = compiled->arena;
    Graph forward = trainer->resets_state ? without_inference_writes(arena, compiled->forward)
                                          : *compiled->forward;
    const Graph *model = pass_replace_weights(&forward, &trainer->state->replacements);
    RangeUse moving = trainer->state->method.is_shared ? RANGES_MOVE_TOGETHER : RANGES_MOVE;
    if (trainer->quantizer)
        model = quantizer_fake(trainer->quantizer, model,
                               compiled->phase & OBSERVERS_FROZEN ? RANGES_STAY : moving);
    Graph *graph = pass_train_mode(model, compiled->phase & NORMS_FROZEN);
    Means means = objective_attach(&trainer->objective, graph, module_graph(trainer, arena),
                                   &work->operands, fixed(batch_rows(work->operands.batch)));
    graph_add_output(graph, "total", means_total(means, trainer->state->method.is_shared));
    int64_t *sizes = NEW_ARRAY(arena, int64_t, graph->symbols.count);
    signature_match(arena, graph, work->count, trainer->operands, sizes);
    compiled->whole = graph;
    compiled->sizes = sizes;
}

static Graph *make_step(Work *work) {
    Trainer *trainer = work->trainer;
    Compiled *compiled = work->compiled;
    const Batch *batch = work->operands.batch;
    Arena *arena = compiled->arena;
    int outputs = objective_outputs_read(&trainer->objective);
    compiled->forward = forward_graph(arena, trainer_source(trainer), outputs, batch);
    compiled->sizes = NEW_ARRAY(arena, int64_t, compiled->forward->symbols.count);
    signature_match(arena, compiled->forward, batch->input_count, batch->inputs, compiled->sizes);
    check_shapes(work);
    /* A module may fit this batch and not the model's example, as when it fixes a length. */
    Error error;
    if (!accepts(attach_objective, work, &error)) {
        if (!trainer->objective.module)
            fail_again(&error);
        compiled->forward = graph_copy(arena, compiled->forward, compiled->sizes, NULL);
        work->operands.fixes_sizes = true;
        attach_objective(work);
    }
    Method *method = &trainer->state->method;
    if (!method->is_shared)
        return step_graph(compiled->whole, method, NULL);
    Sharing sharing = {batch->shard.rows, batch->shard.all_rows, !batch->shard.first,
                       trainer->syncs_norms,
                       whole_forward_graph(work->scratch, trainer_source(trainer), outputs, batch)};
    return step_graph(compiled->whole, method, &sharing);
}

static void compile_step(void *context) {
    Work *work = context;
    Compiled *compiled = work->compiled;
    compile_graph(work->trainer, compiled, make_step(work));
    note_unreached(work->trainer, work->scratch);
    compiled->key_count = compiled->input_count - work->count - 1;
    compiled->keys = NEW_ARRAY(compiled->arena, int32_t, KEY_WORDS * compiled->key_count);
}

/* A batch in which nothing counts has no gradient, and not one of NaN. */
static double inverse_of(double weight) {
    return weight > 0 ? 1 / weight : 1;
}

/* A trainer may be refused any number of times, and must not grow by it. */
static bool try_work(void (*body)(void *), Work *work, Error *error) {
    work->scratch = arena_create(work->trainer->arena);
    bool done = attempt(body, work, error);
    arena_free(work->scratch);
    return done;
}

/* Leaves the batch's sizes in the program, which becomes the first of the recent ones. */
static void find_program(Work *work) {
    Trainer *trainer = work->trainer;
    Compiled *recent = trainer->recent;
    Error error;
    int at = 0, phase = trainer_phase(trainer);
    int64_t all_rows = work->operands.batch->shard.all_rows;
    bool is_first = !work->operands.batch->shard.first;
    for (; at < MOST_PROGRAMS; at++) {
        work->compiled = &recent[at];
        if (recent[at].arena && recent[at].phase == phase && recent[at].all_rows == all_rows &&
            recent[at].is_first == is_first && accepts(match_operands, work, &error))
            break;
    }
    Compiled found = at < MOST_PROGRAMS ? recent[at]
                                        : (Compiled){arena_create(trainer->arena), phase, all_rows,
                                                     .is_first = is_first};
    if (at == MOST_PROGRAMS) {
        work->compiled = &found;
        if (!try_work(compile_step, work, &error)) {
            arena_free(found.arena);
            fail_again(&error);
        }
        arena_free(recent[--at].arena);
    }
    memmove(recent + 1, recent, (size_t)at * sizeof *recent);
    recent[0] = found;
    work->compiled = recent;
}

static void prepare(void *context) {
    Work *given = context;
    Trainer *trainer = given->trainer;
    const Batch *batch = given->operands.batch;
    Work work = start_work(
        trainer, batch, teacher_shapes(given->scratch, trainer->objective.teacher.runner, batch));
    find_program(&work);
}

const Build *trainer_prepare(Trainer *trainer, const Batch *batch) {
    Error error;
    if (!try_work(prepare, &(Work){trainer, .operands.batch = batch}, &error))
        fail_again(&error);
    return trainer->recent->build;
}

const Graph *trainer_rehearsal(Arena *arena, Trainer *trainer, const Batch *batch,
                               Tensor **inputs) {
    Work work = start_work(trainer, batch, teacher_run(trainer->objective.teacher.runner, batch));
    work.compiled = &(Compiled){.arena = arena};
    work.scratch = arena;
    Graph *graph = make_step(&work);
    weigh(&work);
    Map moments = map_start(arena);
    FOR_EACH (parameter, trainer->state->method.parameters)
        *map_slot(&moments, &(*parameter)->moments[0], sizeof(Weight *)) = *parameter;
    for (int gradients = 0; gradients < 2; gradients++)
        FOR_EACH (update, graph->updates)
            if ((map_find(&moments, &update->target->at->weight, sizeof(Weight *)) != NULL) ==
                gradients)
                graph_add_output(graph, gradients ? "gradient" : "state", update->value);
    graph->updates.count = 0;
    int count = graph->inputs.count;
    Tensor *all = *inputs = NEW_ARRAY(arena, Tensor, count);
    for (int i = 0; i < count; i++) {
        Tensor type = type_resolve(&graph->inputs.items[i].node->type, NULL);
        all[i] = i < work.count ? trainer->operands[i]
                                : tensor_create(arena, type.dtype, type.rank, type.shape);
    }
    double *rates = all[count - 1].data;
    rates[RATE_MEAN] = inverse_of(work.weight);
    rates[RATE_SCALE] = 1;
    /* Gradients show in the first moments, or else in the weights. */
    const Optimizer *optimizer = &trainer->state->method.optimizer;
    optimizer_rates(optimizer, !optimizer_moments(optimizer), 1, rates);
    return graph;
}

typedef struct {
    double loss, weight;
    bool taken;
} Outcome;

static Outcome run_graph(Compiled *compiled, double *rates, double *seconds) {
    Outcome outcome = {0};
    Tensor outputs[] = {{.data = &outcome.loss}, {.data = &outcome.taken}};
    compiled->inputs[compiled->input_count - 1].data = rates;
    instance_bind(compiled->instance, compiled->input_count, compiled->inputs, outputs);
    instance_run(compiled->instance, compiled->inputs, outputs, seconds);
    return outcome;
}

static void require_taken(Outcome outcome) {
    if (!outcome.taken)
        reject("the %s; a lower learning rate or clipping may help, unless the data holds such a "
               "value itself",
               isnan(outcome.loss)   ? "loss is NaN"
               : isinf(outcome.loss) ? "loss is infinite"
                                     : "gradient is not finite");
}

static Outcome run_scaled(Trainer *trainer, Compiled *compiled, double *rates, double *seconds) {
    const Scaling *scaling = &trainer->state->scaling;
    rates[RATE_SCALE] = *scaling->scale;
    Outcome outcome = run_graph(compiled, rates, seconds);
    scaling_adjust(scaling, outcome.taken, outcome.loss);
    if (!outcome.taken)
        add_note(
            trainer, "",
            isfinite(outcome.loss)
                ? "a batch whose gradients overflow float16 is skipped, and the loss scale halved"
                : "a batch whose loss is not finite is skipped: it overflows float16, or holds "
                  "such a value itself");
    return outcome;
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
            add_note(trainer, note->layer,
                     string_format(trainer->arena, "in the teacher, %s", note->text));
    return taught;
}

static Outcome run_batch(Trainer *trainer, const Batch *batch, double *seconds) {
    Work work = start_work(trainer, batch, run_teacher(trainer, batch));
    find_program(&work);
    Compiled *compiled = work.compiled;
    Counters *counters = &trainer->state->counters;
    Error error;
    if (!try_work(weigh, &work, &error))
        fail_again(&error);
    double weight = meet_ranks(trainer->compile.ranks, compiled->build, &batch->shard, work.weight);
    memcpy(compiled->inputs, trainer->operands, (size_t)work.count * sizeof(Tensor));
    for (int i = 0; i < compiled->key_count; i++) {
        int32_t *key = compiled->inputs[work.count + i].data =
            compiled->keys + (ptrdiff_t)KEY_WORDS * i;
        draw_key(trainer->seed, (uint64_t)*counters->batches, (uint64_t)i, key);
        key[KEY_WORDS - 1] = (int32_t)batch->shard.first;
    }
    trainer->rates[RATE_MEAN] = inverse_of(weight);
    bool scales = trainer->state->method.scales_loss;
    Outcome outcome = scales ? run_scaled(trainer, compiled, trainer->rates, seconds)
                             : run_graph(compiled, trainer->rates, seconds);
    if (!scales)
        require_taken(outcome);
    ++*counters->batches;
    set_pending_weight(counters, pending_weight(counters) + (outcome.taken ? weight : 0));
    outcome.weight = weight;
    return outcome;
}

BatchLoss trainer_accumulate(Trainer *trainer, const Batch *batch) {
    if (!trainer->state->method.accumulates)
        reject("this trainer was not made to accumulate gradients");
    Outcome outcome = run_batch(trainer, batch, NULL);
    return (BatchLoss){outcome.loss, outcome.weight};
}

static void set_rates(Trainer *trainer, double learning_rate) {
    if (!(learning_rate >= 0) || isinf(learning_rate))
        reject("the learning rate must be finite and not negative");
    optimizer_rates(&trainer->state->method.optimizer, learning_rate,
                    *trainer->state->counters.updates + 1, trainer->rates);
}

static void update_from_sums(Trainer *trainer) {
    Compiled *update = &trainer->update;
    if (!update->inputs) {
        arena_free(update->arena); /* of an attempt that failed */
        update->arena = arena_create(trainer->arena);
        compile_graph(trainer, update, update_graph(update->arena, &trainer->state->method));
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
    Outcome outcome = run_batch(trainer, batch, seconds);
    if (outcome.taken || pending_weight(&trainer->state->counters) > 0)
        end_step(trainer);
    return (BatchLoss){outcome.loss, outcome.weight};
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

void trainer_fetch(const Trainer *trainer) {
    workspace_claim(trainer->state->workspace, NULL);
}

const StateEntry *trainer_state(const Trainer *trainer, int *count) {
    trainer_fetch(trainer);
    *count = trainer->state->entries.count;
    return trainer->state->entries.items;
}

/* An infinity that the model came with, as in a mask, is no sign of trouble. */
void trainer_require_finite(const Trainer *trainer) {
    const TrainState *state = trainer->state;
    trainer_fetch(trainer);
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
    trainer_fetch(trainer);
    return &trainer->state->snapshots;
}

const Graph *trainer_source(const Trainer *trainer) {
    return trainer->quantizer ? quantizer_graph(trainer->quantizer) : trainer->model->graph;
}

const Note *trainer_notes(const Trainer *trainer, int *count) {
    *count = trainer->notes.count;
    return trainer->notes.items;
}
