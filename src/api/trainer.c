#include "api/api.h"
#include "data/output_name.h"
#include "pt2/export.h"
#include "pt2/write.h"
#include "train/checkpoint.h"
#include "train/settings.h"

#include <math.h>

struct taper_trainer {
    Handle handle;
    const taper_model *source;
    const Model *model;               /* the source's, or that with a new last layer */
    const taper_quantizer *quantizer; /* or NULL */
    TrainOptions options;
    Admission admission;
    bool loss_is_settled; /* it was chosen, or has met plain labels */
    CompileOptions compile;
    Arena *trainer_arena;
    Trainer *trainer;
    int64_t steps;
    int64_t planned_steps; /* of the workflow that it resumed, which place its freezes; or 0 */
    PropertyList settings; /* empty until a checkpoint needs them */
    QatStart start;        /* if it has a quantizer */
    Samples trained_on;    /* the first, if its quantized model must be judged by them */
    LIST(const char *) notes;
    int notes_collected; /* of the trainer's */
};

static void collect_notes(taper_trainer *trainer) {
    Arena *arena = trainer->handle.arena;
    int count;
    const Note *notes = trainer_notes(trainer->trainer, &count);
    for (int i = trainer->notes_collected; i < count; trainer->notes_collected = ++i)
        PUSH(arena, trainer->notes, api_word_note(arena, notes[i].layer, notes[i].text));
}

typedef struct {
    Call call;
    const taper_model *model;
    const taper_options *options;
    taper_trainer **result;
    taper_quantizer *quantizer;
} Creation;

static void create(void *argument) {
    Creation *given = argument;
    REQUIRE(given->model, "model");
    REQUIRE(given->result, "trainer");
    require_one_graph(given->model);
    taper_trainer *trainer = api_create_handle(&given->call, sizeof *trainer);
    Arena *arena = trainer->handle.arena;
    handle_depend(&trainer->handle, &given->model->handle);
    trainer->source = given->model;
    trainer->model = given->model->model;
    const Options *options = options_for(arena, given->options, TRAINER);
    if (given->quantizer) {
        if (options->classes)
            reject("the option 'classes' does not go with a quantizer: train the new layer first");
        handle_depend(&trainer->handle, &given->quantizer->handle);
        trainer->quantizer = given->quantizer;
        Testbed testbed = testbed_of(given->quantizer);
        trainer->start = qat_start(arena, &testbed, NULL);
        trainer->trained_on = samples_to_keep(trainer->model->graph);
    }
    if (options->classes)
        trainer->model =
            pt2_with_classes(arena, trainer->model, options->classes, (uint64_t)options->seed);
    CompileOptions compile = options_to_compile(arena, options);
    Objective objective = objective_open(arena, options, trainer->model, &compile);
    trainer->options = train_options(arena, options, &objective, false);
    trainer->options.quantizer = trainer->start.quantizer;
    trainer->compile = compile;
    trainer->loss_is_settled = options->loss;
    trainer->admission.resizes = options->resize;
    trainer->trainer_arena = arena_create(arena);
    trainer->trainer =
        trainer_create(trainer->trainer_arena, trainer->model, &trainer->options, &compile);
    collect_notes(trainer);
}

static void create_quantizing(void *argument) {
    Creation *given = argument;
    require_untrained(given->quantizer);
    create(given);
    given->quantizer->has_trainer = true;
}

/* Labels tell best whether training has helped. */
static bool is_judged_by_its_batches(const taper_trainer *trainer) {
    const Testbed *testbed = trainer->quantizer ? &trainer->quantizer->testbed : NULL;
    return testbed && quantizer_options(testbed->quantizer)->checks &&
           !testbed_has_labels(testbed, trainer->options.objective.loss.kind);
}

static taper_status create_with(Creation given, void (*body)(void *)) {
    given.call.file = given.model ? given.model->path : NULL;
    taper_status status = api_call(&given.call, body);
    if (given.result)
        *given.result = (taper_trainer *)given.call.created;
    return status;
}

taper_status taper_trainer_create(const taper_model *model, const taper_options *options,
                                  taper_trainer **trainer) {
    return create_with((Creation){{0}, model, options, trainer, NULL}, create);
}

taper_status taper_quantizer_train(taper_quantizer *quantizer, const taper_options *options,
                                   taper_trainer **trainer) {
    const taper_model *model = quantizer ? quantizer->model : NULL;
    return create_with((Creation){{0}, model, options, trainer, quantizer}, create_quantizing);
}

void taper_trainer_free(taper_trainer *trainer) {
    handle_release(trainer);
}

typedef struct {
    Call call;
    taper_trainer *trainer;
    const DLTensor *inputs, *labels;
    int input_count;
    enum { PREPARES, ACCUMULATES, UPDATES } action;
    double learning_rate, *loss;
} Training;

static void train(void *argument) {
    Training *given = argument;
    taper_trainer *trainer = given->trainer;
    REQUIRE(trainer, "trainer");
    const Objective *objective = &trainer->options.objective;
    if (!objective_takes(objective, 0))
        REQUIRE(given->labels, "labels");
    Batch batch = view_batch(&given->call, trainer->source, &trainer->admission, given->inputs,
                             given->input_count, given->labels, objective_target_count(objective));
    if (given->action == ACCUMULATES && !trainer->options.accumulates)
        reject("the trainer was created without the option 'accumulate'");
    trainer_prepare(trainer->trainer, &batch);
    collect_notes(trainer); /* before the step, so that no failure follows an update */
    if (given->action == PREPARES)
        return;
    if (!trainer->loss_is_settled && batch.target_count)
        require_plain_labels(&objective->loss, batch.input_count, batch.inputs, batch.targets);
    trainer->loss_is_settled |= batch.target_count > 0;
    bool keeps = is_judged_by_its_batches(trainer) && !samples_suffice(&trainer->trained_on);
    if (keeps)
        samples_offer(trainer->handle.arena, &trainer->trained_on, &batch);
    BatchLoss result = given->action == UPDATES
                           ? trainer_step(trainer->trainer, &batch, given->learning_rate, NULL)
                           : trainer_accumulate(trainer->trainer, &batch);
    if (keeps)
        samples_accept(&trainer->trained_on);
    trainer->steps += given->action == UPDATES;
    if (given->loss) /* a mean over no labels is NaN, as in PyTorch */
        *given->loss = result.weight > 0 ? result.loss : NAN;
}

static taper_status train_on(Training given) {
    given.call.file = given.trainer ? given.trainer->source->path : NULL;
    return api_call(&given.call, train);
}

taper_status taper_trainer_step(taper_trainer *trainer, const DLTensor *inputs, int input_count,
                                const DLTensor *labels, double learning_rate, double *loss) {
    return train_on(
        (Training){{0}, trainer, inputs, labels, input_count, UPDATES, learning_rate, loss});
}

taper_status taper_trainer_accumulate(taper_trainer *trainer, const DLTensor *inputs,
                                      int input_count, const DLTensor *labels, double *loss) {
    return train_on((Training){{0}, trainer, inputs, labels, input_count, ACCUMULATES, 0, loss});
}

taper_status taper_trainer_prepare(taper_trainer *trainer, const DLTensor *inputs, int input_count,
                                   const DLTensor *labels) {
    return train_on((Training){{0}, trainer, inputs, labels, input_count, PREPARES, 0, NULL});
}

int taper_trainer_target_count(const taper_trainer *trainer) {
    return trainer ? objective_target_count(&trainer->options.objective) : 0;
}

int64_t taper_trainer_step_count(const taper_trainer *trainer) {
    return trainer ? trainer->steps : 0;
}

typedef struct {
    Call call;
    taper_trainer *trainer;
    const char *path;
} Transfer;

static taper_trainer *checked(const Transfer *given) {
    REQUIRE(given->trainer, "trainer");
    REQUIRE(given->path, "path");
    return given->trainer;
}

static void save_quantized(Arena *scratch, taper_trainer *trainer, const char *path) {
    Testbed testbed = testbed_of(trainer->quantizer);
    if (trainer->trained_on.count)
        testbed.samples = trainer->trained_on;
    if (trainer->trained_on.count || !is_judged_by_its_batches(trainer))
        testbed.objective = trainer->options.objective;
    trainer_require_finite(trainer->trainer);
    const Map *trained = trainer_snapshots(trainer->trainer);
    Quantized result = quantize_finish(scratch, &testbed, trained, &trainer->start);
    Arena *arena = trainer->handle.arena;
    if (result.setback)
        PUSH(arena, trainer->notes, api_word_note(arena, "", result.setback));
    pt2_export(scratch, path, trainer->model, result.graph, &trainer->model->metadata);
}

static void save(void *argument) {
    Transfer *given = argument;
    taper_trainer *trainer = checked(given);
    output_check_name(given->path, OUTPUT_MODEL);
    trainer_require_finite(trainer->trainer);
    Arena *scratch = api_scratch(&given->call);
    if (trainer->quantizer && !names_weights_file(given->path))
        save_quantized(scratch, trainer, given->path);
    else
        save_weights(scratch, trainer->model, trainer_weights(trainer->trainer),
                     &trainer->model->metadata, given->path);
}

static void save_loss(void *argument) {
    Transfer *given = argument;
    taper_trainer *trainer = checked(given);
    const Model *module = trainer->options.objective.module;
    if (!module)
        reject("the trainer's loss is no module");
    output_check_name(given->path, OUTPUT_MODEL);
    trainer_require_finite(trainer->trainer);
    save_weights(api_scratch(&given->call), module, trainer_loss_weights(trainer->trainer),
                 &module->metadata, given->path);
}

taper_status taper_trainer_save_loss(taper_trainer *trainer, const char *path) {
    return api_call(&(Transfer){{0}, trainer, path}.call, save_loss);
}

static void check_save_path(void *argument) {
    const Transfer *given = argument;
    REQUIRE(given->path, "path");
    output_check_name(given->path, OUTPUT_MODEL);
}

taper_status taper_check_save_path(const char *path) {
    return api_call(&(Transfer){.path = path}.call, check_save_path);
}

taper_status taper_trainer_save(taper_trainer *trainer, const char *path) {
    return api_call(&(Transfer){{0}, trainer, path}.call, save);
}

static PropertyList settings_of(taper_trainer *trainer) {
    if (!trainer->settings.count)
        trainer->settings = trainer_settings(trainer->handle.arena, trainer->model,
                                             &trainer->options, trainer->compile.autocast);
    return trainer->settings;
}

static void write_checkpoint(void *argument) {
    Transfer *given = argument;
    PropertyList settings = settings_of(checked(given)), all = {0};
    Arena *scratch = api_scratch(&given->call);
    FOR_EACH (setting, settings)
        PUSH(scratch, all, *setting);
    add_integer(scratch, &all, "steps_done", given->trainer->steps);
    if (given->trainer->planned_steps)
        add_integer(scratch, &all, "steps", given->trainer->planned_steps);
    checkpoint_write(scratch, given->path, given->trainer->trainer, all, (TensorList){0});
}

taper_status taper_trainer_checkpoint(taper_trainer *trainer, const char *path) {
    return api_call(&(Transfer){{0}, trainer, path}.call, write_checkpoint);
}

typedef struct {
    taper_trainer trainer;
    const Checkpoint *checkpoint;
    const char *plan;
} Replacement;

static void make_replacement(void *argument) {
    Replacement *replacement = argument;
    taper_trainer *trainer = &replacement->trainer;
    Arena *arena = trainer->trainer_arena;
    Blame blame;
    blame_push(&blame, NULL, replacement->checkpoint->path);
    trainer->options.quantizer = trainer->start.quantizer =
        quantizer_to_resume(arena, trainer->quantizer->quantizer, replacement->plan);
    blame_pop(&blame);
    trainer->settings =
        trainer_settings(arena, trainer->model, &trainer->options, trainer->compile.autocast);
    checkpoint_require(replacement->checkpoint, trainer->settings);
    trainer->trainer = trainer_create(arena, trainer->model, &trainer->options, &trainer->compile);
    checkpoint_restore(arena, replacement->checkpoint, trainer->trainer);
}

/* Another calibration has led to another plan, whose state has other tensors. */
static void resume_with_plan(taper_trainer *trainer, const Checkpoint *checkpoint,
                             const char *plan) {
    Replacement replacement = {*trainer, checkpoint, plan};
    replacement.trainer.trainer_arena = arena_create(trainer->handle.arena);
    Error error;
    if (!attempt(make_replacement, &replacement, &error)) {
        arena_free(replacement.trainer.trainer_arena);
        fail_again(&error);
    }
    arena_free(trainer->trainer_arena);
    trainer->trainer_arena = replacement.trainer.trainer_arena;
    trainer->trainer = replacement.trainer.trainer;
    trainer->options.quantizer = trainer->start.quantizer = replacement.trainer.start.quantizer;
    trainer->settings = replacement.trainer.settings;
    trainer->notes_collected = 0;
}

static void resume(void *argument) {
    Transfer *given = argument;
    taper_trainer *trainer = checked(given);
    Arena *scratch = api_scratch(&given->call);
    Checkpoint checkpoint = checkpoint_read(scratch, given->path);
    int64_t steps = checkpoint_count(&checkpoint, "steps_done");
    bool has_plan = trainer->quantizer && checkpoint_has(&checkpoint, "steps");
    int64_t planned_steps = has_plan ? checkpoint_count(&checkpoint, "steps") : 0;
    const char *plan = trainer->quantizer && checkpoint_has(&checkpoint, "observer")
                           ? checkpoint_text(&checkpoint, "plan")
                           : NULL;
    if (plan && !string_equal(plan, quantizer_plan_text(scratch, trainer->start.quantizer))) {
        resume_with_plan(trainer, &checkpoint, plan);
    } else {
        checkpoint_require(&checkpoint, settings_of(trainer));
        checkpoint_restore(scratch, &checkpoint, trainer->trainer);
    }
    trainer_plan(trainer->trainer, planned_steps ? planned_steps : INT64_MAX);
    trainer->planned_steps = planned_steps;
    trainer->steps = steps;
    trainer->admission.has_begun |= steps > 0;
}

taper_status taper_trainer_resume(taper_trainer *trainer, const char *path) {
    return api_call(&(Transfer){{0}, trainer, path}.call, resume);
}

int taper_trainer_note_count(const taper_trainer *trainer) {
    return trainer ? trainer->notes.count : 0;
}

const char *taper_trainer_note(const taper_trainer *trainer, int index) {
    return index >= 0 && index < taper_trainer_note_count(trainer) ? trainer->notes.items[index]
                                                                   : NULL;
}
