#include "api/api.h"

#include "data/output_name.h"
#include "passes/caches.h"
#include "pt2/export.h"

typedef struct {
    Call call;
    const taper_model *model;
    const taper_options *options;
    taper_quantizer **result;
} Creation;

static void create(void *argument) {
    Creation *given = argument;
    REQUIRE(given->model, "model");
    REQUIRE(given->result, "quantizer");
    require_one_graph(given->model);
    taper_quantizer *quantizer = api_create_handle(&given->call, sizeof *quantizer);
    Arena *arena = quantizer->handle.arena;
    handle_depend(&quantizer->handle, &given->model->handle);
    quantizer->model = given->model;
    const Model *model = given->model->model;
    const Options *options = options_for(arena, given->options, QUANTIZER);
    QuantOptions quant = quant_options(options, options->like_torchao);
    quantizer->quantizer = quantizer_create(arena, model, &quant);
    CompileOptions compile = options_to_compile(arena, options);
    compile.resets_state |= !HAS(options, state) && graph_has_cache(arena, model->graph);
    quantizer->admission.resizes = options->resize;
    quantizer->calibration = calibration_create(arena, quantizer->quantizer, &compile, 0);
    quantizer->observed = samples_to_keep(model->graph);
    quantizer->testbed = (Testbed){quantizer->quantizer, compile, quantizer->observed,
                                   .objective = objective_open(arena, options, model, &compile)};
    quantizer->loss_is_named = options->loss;
    LayerRecords records = quantizer_records(arena, quantizer->quantizer);
    FOR_EACH (record, records)
        if (record->reason)
            PUSH(arena, quantizer->notes,
                 api_word_note(arena, record->name,
                               string_format(arena, "this %s stays in float, since %s",
                                             record->kind, record->reason)));
}

taper_status taper_quantizer_create(const taper_model *model, const taper_options *options,
                                    taper_quantizer **quantizer) {
    Creation given = {{.file = model ? model->path : NULL}, model, options, quantizer};
    taper_status status = api_call(&given.call, create);
    if (quantizer)
        *quantizer = (taper_quantizer *)given.call.created;
    return status;
}

void taper_quantizer_free(taper_quantizer *quantizer) {
    handle_release(quantizer);
}

void require_untrained(const taper_quantizer *quantizer) {
    REQUIRE(quantizer, "quantizer");
    if (quantizer->has_trainer)
        reject("the quantizer has gone to a trainer, whose weights its ranges now belong to");
}

typedef struct {
    Call call;
    taper_quantizer *quantizer;
    const DLTensor *inputs;
    int input_count;
    const DLTensor *labels;
} Sample;

static Batch take_batch(Sample *given) {
    taper_quantizer *quantizer = given->quantizer;
    require_untrained(quantizer);
    if (!taper_model_input_count(quantizer->model))
        reject("the model takes no input, so it cannot take data");
    return view_batch(&given->call, quantizer->model, &quantizer->admission, given->inputs,
                      given->input_count, given->labels,
                      objective_target_count(&quantizer->testbed.objective));
}

static void calibrate(void *argument) {
    Sample *given = argument;
    Batch batch = take_batch(given);
    taper_quantizer *quantizer = given->quantizer;
    bool keeps =
        quantizer_options(quantizer->quantizer)->checks && !samples_suffice(&quantizer->observed);
    if (keeps)
        samples_offer(quantizer->handle.arena, &quantizer->observed, &batch);
    calibration_add(api_scratch(&given->call), quantizer->calibration, &batch,
                    quantizer->observed.rows);
    if (keeps)
        samples_accept(&quantizer->observed);
}

taper_status taper_quantizer_calibrate(taper_quantizer *quantizer, const DLTensor *inputs,
                                       int input_count) {
    Sample given = {
        {.file = quantizer ? quantizer->model->path : NULL}, quantizer, inputs, input_count, NULL};
    return api_call(&given.call, calibrate);
}

/* Rejects a batch that the model does not take even filled up, and labels that do not fit. */
static void check_batch(Arena *scratch, const taper_quantizer *quantizer, const Batch *batch) {
    if (!batch_rows(batch))
        reject("the batch is empty");
    Samples one = samples_to_keep(quantizer->model->model->graph);
    samples_offer(scratch, &one, batch);
    samples_accept(&one);
    const Tensor *filled = samples_shapes(scratch, &one);
    const Graph *graph =
        graph_for_inputs(scratch, quantizer->quantizer, batch->input_count, filled);
    if (!batch->target_count)
        return;
    const Objective *objective = &quantizer->testbed.objective;
    require_objective(scratch, objective, batch, graph, filled->rank ? filled->shape[0] : 1);
    if (!quantizer->loss_is_named && !quantizer->testbed.samples.count)
        require_plain_labels(&objective->loss, batch->input_count, batch->inputs, batch->targets);
}

static void validate(void *argument) {
    Sample *given = argument;
    Batch batch = take_batch(given);
    taper_quantizer *quantizer = given->quantizer;
    check_batch(api_scratch(&given->call), quantizer, &batch);
    if (!quantizer_options(quantizer->quantizer)->checks)
        return;
    samples_offer(quantizer->handle.arena, &quantizer->testbed.samples, &batch);
    samples_accept(&quantizer->testbed.samples);
}

taper_status taper_quantizer_validate(taper_quantizer *quantizer, const DLTensor *inputs,
                                      int input_count, const DLTensor *labels) {
    Sample given = {{.file = quantizer ? quantizer->model->path : NULL},
                    quantizer,
                    inputs,
                    input_count,
                    labels};
    return api_call(&given.call, validate);
}

Testbed testbed_of(const taper_quantizer *quantizer) {
    Testbed testbed = quantizer->testbed;
    if (!testbed.samples.count)
        testbed.samples = quantizer->observed;
    return testbed;
}

typedef struct {
    Call call;
    taper_quantizer *quantizer;
    const char *path;
} Saving;

static void save(void *argument) {
    Saving *given = argument;
    require_untrained(given->quantizer);
    REQUIRE(given->path, "path");
    output_check_name(given->path, OUTPUT_QUANTIZED);
    Arena *scratch = api_scratch(&given->call);
    const Model *model = given->quantizer->model->model;
    Testbed testbed = testbed_of(given->quantizer);
    pt2_export(scratch, given->path, model, quantize_finish(scratch, &testbed, NULL, NULL).graph,
               &model->metadata);
}

taper_status taper_quantizer_save(taper_quantizer *quantizer, const char *path) {
    return api_call(&(Saving){{0}, quantizer, path}.call, save);
}

int taper_quantizer_note_count(const taper_quantizer *quantizer) {
    return quantizer ? quantizer->notes.count : 0;
}

const char *taper_quantizer_note(const taper_quantizer *quantizer, int index) {
    return index >= 0 && index < taper_quantizer_note_count(quantizer)
               ? quantizer->notes.items[index]
               : NULL;
}
