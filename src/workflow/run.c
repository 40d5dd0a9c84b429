/* taper run */
#include "base/integer.h"
#include "data/arrays.h"
#include "data/format.h"
#include "program/manifest.h"
#include "workflow/classes.h"
#include "workflow/outputs.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { VALUES_SHOWN = 6 };

/* Of the finite values. */
typedef struct {
    double min, max, mean;
    int64_t nans, infinities;
} Summary;

/* Room for all the pictures' results, given one batch's. */
static Tensor room_for_pictures(Arena *arena, const Inputs *inputs, Tensor part, int index) {
    bool has_batch_axis =
        inputs->tensors[0].rank == 4 && part.rank && part.shape[0] == inputs->batch;
    if (!has_batch_axis && inputs->batch > 1)
        reject("%s is %s, which has no row for each of a batch's %" PRId64 " pictures; give "
               "exactly that many",
               output_name(arena, index), tensor_describe(arena, &part), inputs->batch);
    int64_t shape[MAX_RANK + 1] = {inputs->picture_count};
    int rank = 1;
    for (int axis = has_batch_axis; axis < part.rank; axis++)
        shape[rank++] = part.shape[axis];
    return tensor_create(arena, part.dtype, rank, shape);
}

static void require_exact_filling(const Job *job, const Graph *graph, const Inputs *inputs) {
    if (!inputs->picture_count || inputs->picture_count % inputs->batch == 0)
        return;
    const Manifest *manifest = job->model->manifest;
    Mode mode = job_compile_options(job).mode;
    if (manifest ? manifest->mixes_rows
                 : !mode_keeps_rows_apart(job->arena, graph, inputs->sizes, mode))
        reject("it takes %" PRId64 " pictures at a time, and one may bear on another's result, so "
               "copies cannot fill the gap: give a multiple of %" PRId64,
               inputs->batch, inputs->batch);
}

/* Each batch starts from the model's saved state, so a picture's result is its own. */
static Tensor *run_in_batches(const Job *job, Arena *scratch, Instance *instance,
                              const Graph *graph, const Inputs *inputs) {
    FOR_EACH (output, graph->outputs)
        if (expr_has_count(shape_count(&output->node->type.shape)))
            reject("the size of its output '%.300s' depends on the picture, so results cannot be "
                   "stacked: give %" PRId64 " at a time",
                   output->name, inputs->batch);
    const Tensor *parts = bind_outputs(scratch, instance, graph, inputs->tensors);
    Tensor *outputs = NEW_ARRAY(job->arena, Tensor, graph->outputs.count);
    for (int i = 0; i < graph->outputs.count; i++)
        outputs[i] = room_for_pictures(job->arena, inputs, parts[i], i);
    bool only_draws = !graph->updates.count && graph_draws(job->arena, graph);
    for (int64_t first = 0; first < inputs->picture_count; first += inputs->batch) {
        if (first) {
            inputs_load_batch(job, inputs, first);
            if (!only_draws)
                instance_reset(instance);
        }
        instance_run(instance, inputs->tensors, parts, NULL);
        int64_t rows = min_int(inputs->batch, inputs->picture_count - first);
        for (int i = 0; i < graph->outputs.count; i++) {
            int64_t row_bytes = tensor_bytes(&parts[i]) / inputs->batch;
            memcpy((char *)outputs[i].data + first * row_bytes, parts[i].data,
                   (size_t)(rows * row_bytes));
        }
    }
    return outputs;
}

/* The program's memory is gone by the time the outputs are written. */
static Tensor *compute(const Job *job, const Graph *graph, const Inputs *inputs) {
    Arena *scratch = arena_create(job->arena);
    const Build *build = job_build(job, scratch, graph, inputs->sizes);
    Instance *instance = instance_create(scratch, job_program(job, scratch, build));
    Tensor *outputs;
    if (inputs->picture_count != inputs->batch) {
        outputs = run_in_batches(job, scratch, instance, graph, inputs);
    } else {
        outputs = bind_outputs(job->arena, instance, graph, inputs->tensors);
        instance_run(instance, inputs->tensors, outputs, NULL);
        instance_settle(instance, outputs);
    }
    arena_free(scratch);
    return outputs;
}

static void save(const Job *job, int count, const Tensor *outputs) {
    const char *path = job->options.output;
    bool is_numpys = !name_has_ending(path, "safetensors");
    TensorList tensors = {0};
    for (int i = 0; i < count; i++) {
        const char *name = output_name(job->arena, i);
        PUSH(job->arena, tensors, (NamedTensor){name, outputs[i]});
        if (outputs[i].dtype == BF16 && is_numpys)
            job_note(job, "%s is written as float32, since NumPy has no bfloat16", name);
    }
    if (!is_numpys)
        safetensors_write(job->arena, path, tensors, (PropertyList){0});
    else if (name_has_ending(path, "npy"))
        npy_write(job->arena, path, outputs[0]);
    else
        npz_write(job->arena, path, tensors);
}

static Summary summarize(const Tensor *tensor) {
    Summary summary = {.min = INFINITY, .max = -INFINITY};
    int64_t count = tensor_count(tensor);
    for (int64_t i = 0; i < count; i++) {
        double value = tensor_get(tensor, i);
        if (isfinite(value)) {
            summary.min = value < summary.min ? value : summary.min;
            summary.max = value > summary.max ? value : summary.max;
            summary.mean += value;
        } else {
            ++*(isnan(value) ? &summary.nans : &summary.infinities);
        }
    }
    summary.mean /= (double)(count - summary.nans - summary.infinities);
    return summary;
}

static void report_json(Text *json, int index, const Tensor *output, Summary summary) {
    json_open(json, NULL, '{');
    json_add_string(json, "name", output_name(json->arena, index));
    json_tensor_type(json, output);
    json_add_real(json, "min", summary.min);
    json_add_real(json, "max", summary.max);
    json_add_real(json, "mean", summary.mean);
    json_add_integer(json, "nans", summary.nans);
    json_add_integer(json, "infinities", summary.infinities);
    json_close(json, '}');
}

static void report_text(Text *text, int index, const Tensor *output, Summary summary) {
    int64_t count = tensor_count(output);
    text_add(text, "%s  %s", output_name(text->arena, index), tensor_describe(text->arena, output));
    if (count > VALUES_SHOWN && summary.min <= summary.max)
        text_add(text, "  min %g  max %g  mean %g", summary.min, summary.max, summary.mean);
    if (summary.nans)
        text_add(text, "  %" PRId64 " NaN", summary.nans);
    if (summary.infinities)
        text_add(text, "  %" PRId64 " infinite", summary.infinities);
    for (int64_t i = 0; i < min_int(count, VALUES_SHOWN); i++) {
        Scalar value = scalar_load(output->dtype, output->data, i);
        text_add(text, "%s", i ? ", " : "\n  ");
        if (is_float(output->dtype))
            text_add(text, "%g", value.real);
        else
            text_add(text, "%" PRId64, value.integer);
    }
    text_add(text, "%s\n", count > VALUES_SHOWN ? ", ..." : "");
}

void workflow_run(Job *job) {
    const Options *options = &job->options;
    refuse_to_overwrite(SPELT(options, output), options->output, job->path);
    refuse_to_overwrite(SPELT(options, output), options->output, options->labels);
    FOR_EACH (input, options->inputs)
        refuse_to_overwrite(SPELT(options, output), options->output, *input);
    if (options->output)
        require_room(job->arena, options->output, 0);

    job_load(job, true);
    Inputs inputs = inputs_load(job);
    const Graph *graph = inputs.graph;
    if (options->output && name_has_ending(options->output, "npy") && graph->outputs.count != 1)
        reject("it has %d outputs, and %s can hold one array; write a .npz or .safetensors file",
               graph->outputs.count, options->output);
    require_exact_filling(job, graph, &inputs);
    Ranking ranking = classes_plan(job, graph, &inputs);
    const Tensor *outputs = compute(job, graph, &inputs);
    blame_pop(&job->blame);
    if (options->output)
        save(job, graph->outputs.count, outputs);
    json_open(&job->json, "outputs", '[');
    for (int i = 0; i < graph->outputs.count; i++) {
        Summary summary = summarize(&outputs[i]);
        report_json(&job->json, i, &outputs[i], summary);
        report_text(&job->text, i, &outputs[i], summary);
    }
    json_close(&job->json, ']');
    classes_report(job, &ranking, &inputs, outputs);
}
