/* Keeps a program for each batch size, and runs steps on them. */
#include "train/trainer.h"

#include "autograd/random.h"
#include "graph/rewrite.h"
#include "graph/signature.h"
#include "passes/passes.h"
#include "quant/quantizer.h"
#include "train/fitting.h"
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
    bool is_soft;         /* its labels are floats */
    int64_t all_rows;     /* of the ranks together */
    const Graph *forward; /* as imported or relaxed, with the batch size fixed */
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
    CompileOptions compile;
    uint64_t seed;
    bool syncs_norms, resets_state;
    TrainState *state;
    bool *was_finite;               /* for each entry of the state, at the start */
    Compiled recent[MOST_PROGRAMS]; /* latest first */
    Compiled update;
    LIST(Note) notes;
    Map noted;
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

/* The last third learns to live with the statistics and the scales that will be deployed. Both
 * freeze together, since each freeze costs a compilation. */
static int64_t freezing_step(int64_t wanted, int64_t steps) {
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
}

Trainer *trainer_create(Arena *arena, const Model *model, const TrainOptions *options,
                        const CompileOptions *compile) {
    model_require_complete(arena, model);
    if (!model->graph->outputs.count)
        reject("the model has no output to take a loss of");
    Trainer *trainer = NEW(arena, Trainer);
    *trainer = (Trainer){arena,
                         model,
                         *compile,
                         options->seed,
                         options->syncs_norms,
                         options->resets_state,
                         train_state_create(arena, model, options),
                         .noted = map_start(arena)};
    trainer->compile.sizes = NULL;
    trainer->compile.trains = true;
    trainer->state->method.is_shared = compile->ranks;
    trainer->state->method.loss.classes = loss_class_place(model->graph);
    if (compile->tuning_file)
        trainer->compile.tuning_file = string_copy(arena, compile->tuning_file);
    if (compile->cache_directory)
        trainer->compile.cache_directory = string_copy(arena, compile->cache_directory);
    trainer->freeze_norms_after = options->freezes_norms ? 0 : INT64_MAX;
    if (options->quantizer)
        start_quantizing(trainer, options->quantizer);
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
    const Batch *batch;
    Arena *scratch; /* for the words of a note, or of a refusal of labels */
    int64_t labels;
} Work;

static void match_inputs(void *context) {
    Work *work = context;
    signature_match(work->trainer->arena, work->compiled->forward, work->batch->input_count,
                    work->batch->inputs, work->compiled->sizes);
}

static Tensor output_for(const Compiled *compiled, const int64_t *sizes) {
    return type_resolve(&compiled->forward->outputs.items[0].node->type, sizes);
}

static void note_unreached(Trainer *trainer, Arena *arena) {
    const char *first = NULL;
    int count = 0;
    FOR_EACH (parameter, trainer->state->method.parameters)
        if (!(*parameter)->reached && !count++)
            first = (*parameter)->value->name;
    if (count)
        add_note(trainer, "",
                 string_format(
                     arena, "no gradient reaches %d parameter%s from the first output, %s '%.300s'",
                     count, count == 1 ? "" : "s", count == 1 ? "namely" : "beginning with",
                     first));
}

static Graph *make_step(Work *work) {
    Compiled *compiled = work->compiled;
    Method *method = &work->trainer->state->method;
    const Batch *batch = work->batch;
    Arena *arena = compiled->arena;
    compiled->forward = forward_graph(arena, trainer_source(work->trainer), batch);
    compiled->sizes = NEW_ARRAY(arena, int64_t, compiled->forward->symbols.count);
    match_inputs(work);
    Tensor output = output_for(compiled, compiled->sizes), labels = batch->labels;
    labels.data = NULL;
    loss_check_labels(arena, &method->loss, &output, &labels);
    int class_axis = method->loss.kind == LOSS_CROSS_ENTROPY
                         ? loss_class_axis(&method->loss, &output, &labels)
                         : -1;
    method->loss.is_soft = class_axis >= 0 && is_float(labels.dtype);
    Graph forward = work->trainer->resets_state ? without_inference_writes(arena, compiled->forward)
                                                : *compiled->forward;
    const Graph *graph = train_state_attach(work->trainer->state, &forward, true);
    RangeUse moving = method->is_shared ? RANGES_MOVE_TOGETHER : RANGES_MOVE;
    if (work->trainer->quantizer)
        graph = quantizer_fake(work->trainer->quantizer, graph,
                               compiled->phase & OBSERVERS_FROZEN ? RANGES_STAY : moving);
    method->freezes_norms = compiled->phase & NORMS_FROZEN;
    if (!method->is_shared)
        return step_graph(graph, method, class_axis, NULL);
    Sharing sharing = {batch->shard.rows, batch->shard.all_rows, !batch->shard.first,
                       work->trainer->syncs_norms,
                       whole_forward_graph(work->scratch, trainer_source(work->trainer), batch)};
    return step_graph(graph, method, class_axis, &sharing);
}

static void compile_step(void *context) {
    Work *work = context;
    Compiled *compiled = work->compiled;
    compile_graph(work->trainer, compiled, make_step(work));
    note_unreached(work->trainer, work->scratch);
    compiled->key_count = compiled->input_count - work->batch->input_count - 2;
    compiled->keys = NEW_ARRAY(compiled->arena, int32_t, KEY_WORDS * compiled->key_count);
}

static void check_labels(void *context) {
    Work *work = context;
    Tensor output = output_for(work->compiled, work->compiled->sizes);
    work->labels = loss_check_labels(work->scratch, &work->trainer->state->method.loss, &output,
                                     &work->batch->labels);
}

/* A trainer may be refused any number of times, and must not grow by it. */
static bool try_work(void (*body)(void *), Work *work, Error *error) {
    work->scratch = arena_create(work->trainer->arena);
    bool done = attempt(body, work, error);
    arena_free(work->scratch);
    return done;
}

/* Leaves the batch's sizes in the program, which becomes the first of the recent ones. */
static Compiled *program_for(Trainer *trainer, const Batch *batch) {
    Compiled *recent = trainer->recent;
    Work work = {trainer, .batch = batch};
    Error error;
    int at = 0, phase = trainer_phase(trainer);
    bool is_soft = is_float(batch->labels.dtype);
    for (; at < MOST_PROGRAMS; at++) {
        work.compiled = &recent[at];
        if (recent[at].arena && recent[at].phase == phase && recent[at].is_soft == is_soft &&
            recent[at].all_rows == batch->shard.all_rows && accepts(match_inputs, &work, &error))
            break;
    }
    Compiled found = at < MOST_PROGRAMS ? recent[at]
                                        : (Compiled){arena_create(trainer->arena), phase, is_soft,
                                                     .all_rows = batch->shard.all_rows};
    if (at == MOST_PROGRAMS) {
        work.compiled = &found;
        if (!try_work(compile_step, &work, &error)) {
            arena_free(found.arena);
            fail_again(&error);
        }
        arena_free(recent[--at].arena);
    }
    memmove(recent + 1, recent, (size_t)at * sizeof *recent);
    recent[0] = found;
    return recent;
}

const Build *trainer_prepare(Trainer *trainer, const Batch *batch) {
    return program_for(trainer, batch)->build;
}

const Graph *trainer_rehearsal(Arena *arena, Trainer *trainer, const Batch *batch,
                               Tensor **inputs) {
    Work work = {trainer, &(Compiled){.arena = arena}, batch, arena, 0};
    Graph *graph = make_step(&work);
    check_labels(&work);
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
        all[i] = i < batch->input_count ? batch->inputs[i]
                 : i == count - 2       ? batch->labels
                                        : tensor_create(arena, type.dtype, type.rank, type.shape);
    }
    double *rates = all[count - 1].data;
    rates[RATE_MEAN] = 1 / fmax((double)work.labels, 1);
    rates[RATE_SCALE] = 1;
    /* Gradients show in the first moments, or else in the weights. */
    const Optimizer *optimizer = &trainer->state->method.optimizer;
    optimizer_rates(optimizer, !optimizer_moments(optimizer), 1, rates);
    return graph;
}

typedef struct {
    double loss;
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

/* Returns the labels of all ranks. Each has compiled its own step, and exchanges that did not pair
 * up would hang or add up the wrong numbers. */
static int64_t meet_ranks(Ranks *ranks, const Build *build, const Shard *shard, int64_t labels) {
    double sums[] = {shard->is_idle ? 0 : (double)labels, build->exchanges_checksum};
    ranks_reduce(ranks, REDUCE_SUM, sums, COUNT_OF(sums));
    if (sums[1] != (double)build->exchanges_checksum * ranks_count(ranks))
        unsupported("the model's step is not the same for shards of different sizes: make the "
                    "batch a multiple of the number of ranks");
    ranks_set_idle(ranks, shard->is_idle);
    return (int64_t)sums[0];
}

static Outcome run_batch(Trainer *trainer, const Batch *batch, double *rates, double *seconds) {
    Compiled *compiled = program_for(trainer, batch);
    Counters *counters = &trainer->state->counters;
    Work work = {trainer, compiled, .batch = batch};
    Error error;
    if (!try_work(check_labels, &work, &error))
        fail_again(&error);
    work.labels = meet_ranks(trainer->compile.ranks, compiled->build, &batch->shard, work.labels);
    for (int i = 0; i < batch->input_count; i++)
        compiled->inputs[i] = batch->inputs[i];
    for (int i = 0; i < compiled->key_count; i++) {
        int32_t *key = compiled->inputs[batch->input_count + i].data =
            compiled->keys + (ptrdiff_t)KEY_WORDS * i;
        draw_key(trainer->seed, (uint64_t)*counters->batches, (uint64_t)i, key);
        key[KEY_WORDS - 1] = (int32_t)batch->shard.first;
    }
    compiled->inputs[compiled->input_count - 2] = batch->labels;
    rates[RATE_MEAN] = 1 / fmax((double)work.labels, 1);
    bool scales = trainer->state->method.scales_loss;
    Outcome outcome = scales ? run_scaled(trainer, compiled, rates, seconds)
                             : run_graph(compiled, rates, seconds);
    if (!scales)
        require_taken(outcome);
    ++*counters->batches;
    *counters->labels += outcome.taken ? work.labels : 0;
    return outcome;
}

double trainer_accumulate(Trainer *trainer, const Batch *batch) {
    if (!trainer->state->method.accumulates)
        reject("this trainer was not made to accumulate gradients");
    return run_batch(trainer, batch, (double[RATE_COUNT]){0}, NULL).loss;
}

static void update_from_sums(Trainer *trainer, double *rates) {
    Compiled *update = &trainer->update;
    if (!update->inputs) {
        arena_free(update->arena); /* of an attempt that failed */
        update->arena = arena_create(trainer->arena);
        compile_graph(trainer, update, update_graph(update->arena, &trainer->state->method));
    }
    rates[RATE_MEAN] = 1 / fmax((double)*trainer->state->counters.labels, 1);
    *trainer->state->counters.labels = 0; /* the sums are cleared even if they are refused */
    require_taken(run_graph(update, rates, NULL));
}

double trainer_step(Trainer *trainer, const Batch *batch, double learning_rate, double *seconds) {
    TrainState *state = trainer->state;
    double rates[RATE_COUNT] = {0};
    if (!(learning_rate >= 0) || isinf(learning_rate))
        reject("the learning rate must be finite and not negative");
    optimizer_rates(&state->method.optimizer, learning_rate, *state->counters.updates + 1, rates);
    Outcome outcome = run_batch(trainer, batch, rates, seconds);
    if (!outcome.taken && !*state->counters.labels) /* nor did an earlier batch add anything */
        return outcome.loss;
    if (state->method.accumulates)
        update_from_sums(trainer, rates);
    *state->counters.labels = 0;
    ++*state->counters.updates;
    return outcome.loss;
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

const Graph *trainer_graph(Arena *arena, const Trainer *trainer, const Graph *graph) {
    trainer_fetch(trainer);
    return train_state_attach(trainer->state, graph_copy(arena, graph, NULL, NULL), false);
}

const Graph *trainer_source(const Trainer *trainer) {
    return trainer->quantizer ? quantizer_graph(trainer->quantizer) : trainer->model->graph;
}

const Note *trainer_notes(const Trainer *trainer, int *count) {
    *count = trainer->notes.count;
    return trainer->notes.items;
}
