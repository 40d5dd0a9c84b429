/* Makes a trainer's step for each shape of batch and each phase, and keeps the recent programs. */
#include "train/trainer_internal.h"

#include "evaluate/data_checks.h"
#include "evaluate/teacher.h"
#include "graph/rewrite.h"
#include "graph/signature.h"
#include "passes/passes.h"

#include <string.h>

void step_program_compile(Trainer *trainer, StepProgram *compiled, const Graph *graph) {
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
            trainer_add_note(trainer, note->layer, note->text);
    if (program_cache_report(program).note)
        trainer_add_note(trainer, "", program_cache_report(program).note);
}

typedef struct {
    Trainer *trainer;
    StepProgram *compiled;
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
    work.count = batch->input_count + objective_inputs(&trainer->objective, &work.operands,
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
        trainer_add_note(
            trainer, "",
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
    StepProgram *compiled = work->compiled;
    Arena *arena = compiled->arena;
    Graph forward = trainer->resets_state ? without_inference_writes(arena, compiled->forward)
                                          : *compiled->forward;
    const Graph *model = pass_replace_weights(&forward, &trainer->state->replacements);
    RangeUse moving = trainer->state->method.is_shared ? RANGES_MOVE_TOGETHER : RANGES_MOVE;
    if (trainer->quantizer)
        model = quantizer_fake(trainer->quantizer, model,
                               compiled->phase & OBSERVERS_FROZEN ? RANGES_STAY : moving);
    Graph *graph =
        pass_train_mode(model, compiled->phase & NORMS_FROZEN, trainer->model->is_modeless);
    Means means = objective_attach(&trainer->objective, graph, module_graph(trainer, arena),
                                   &work->operands, fixed(batch_rows(work->operands.batch)));
    graph_add_output(graph, "total", means_total(means, trainer->state->method.is_shared));
    compiled->sizes = sizes_of_inputs(arena, graph, work->count, trainer->operands);
    compiled->whole = graph;
}

static Graph *make_step(Work *work) {
    Trainer *trainer = work->trainer;
    StepProgram *compiled = work->compiled;
    const Batch *batch = work->operands.batch;
    Arena *arena = compiled->arena;
    int outputs = objective_outputs_read(&trainer->objective);
    compiled->forward = forward_graph(arena, trainer_source(trainer), outputs, batch);
    compiled->sizes = sizes_of_inputs(arena, compiled->forward, batch->input_count, batch->inputs);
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
    StepProgram *compiled = work->compiled;
    step_program_compile(work->trainer, compiled, make_step(work));
    note_unreached(work->trainer, work->scratch);
    compiled->key_count = compiled->input_count - work->count - 1;
    compiled->keys = NEW_ARRAY(compiled->arena, int32_t, KEY_WORDS * compiled->key_count);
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
    StepProgram *recent = trainer->recent;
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
    StepProgram found = at < MOST_PROGRAMS ? recent[at]
                                           : (StepProgram){arena_create(trainer->arena), phase,
                                                           all_rows, .is_first = is_first};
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

StepProgram *step_program_for(Trainer *trainer, const Batch *batch, const Tensor *taught,
                              double *weight) {
    Work work = start_work(trainer, batch, taught);
    find_program(&work);
    Error error;
    if (!try_work(weigh, &work, &error))
        fail_again(&error);
    *weight = work.weight;
    memcpy(work.compiled->inputs, trainer->operands, (size_t)work.count * sizeof(Tensor));
    return work.compiled;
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
    work.compiled = &(StepProgram){.arena = arena};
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
