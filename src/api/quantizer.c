#include "api/api.h"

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
    graph_require_nodes(given->model->model->graph);
    taper_quantizer *quantizer = api_create_handle(&given->call, sizeof *quantizer);
    Arena *arena = quantizer->handle.arena;
    handle_depend(&quantizer->handle, &given->model->handle);
    quantizer->model = given->model;
    QuantOptions options = quant_options_parse(arena, options_values(given->options));
    quantizer->quantizer = quantizer_create(arena, given->model->model, &options);
    CompileOptions compile = options_resolve(arena, given->options, NULL);
    quantizer->admission.resizes =
        option_truth(arena, options_values(given->options), RESIZE, false);
    quantizer->calibration = calibration_create(arena, quantizer->quantizer, &compile);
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
} Sample;

static void calibrate(void *argument) {
    Sample *given = argument;
    require_untrained(given->quantizer);
    Tensor *inputs = NEW_ARRAY(api_scratch(&given->call), Tensor,
                               taper_model_input_count(given->quantizer->model));
    view_inputs(given->quantizer->model, given->inputs, given->input_count, inputs);
    admit_batch(&given->call, &given->quantizer->admission, given->quantizer->model->model->graph,
                inputs);
    calibration_add(given->quantizer->calibration, given->input_count, inputs);
}

taper_status taper_quantizer_calibrate(taper_quantizer *quantizer, const DLTensor *inputs,
                                       int input_count) {
    Sample given = {
        {.file = quantizer ? quantizer->model->path : NULL}, quantizer, inputs, input_count};
    return api_call(&given.call, calibrate);
}

void save_quantized(Arena *scratch, const taper_quantizer *quantizer, const Trainer *trainer,
                    const char *path) {
    const Model *model = quantizer->model->model;
    Quantized result = quantize_finish(scratch, quantizer->quantizer, trainer, NULL, NULL);
    pt2_export(scratch, path, model, result.graph, &model->facts);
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
    save_quantized(api_scratch(&given->call), given->quantizer, NULL, given->path);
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
