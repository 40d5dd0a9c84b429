/* step_binary MODEL.pt2 TARGET FILE compiles the kernels of a classifier's step of
 * quantization-aware training, at batch 16. It needs no GPU. */
#include "base/file.h"
#include "device/driver.h"
#include "graph/signature.h"
#include "pt2/pt2.h"
#include "quant/ptq/calibrate.h"
#include "train/settings.h"

#include <stdio.h>

typedef struct {
    Arena *arena;
    char **arguments;
} Job;

static const Graph *step_of(Arena *arena, const Model *model) {
    QuantOptions quant = default_quant_options(METHOD_PLAIN, true);
    TrainOptions options = {.objective = {loss_named("cross-entropy"), .model = model->graph},
                            .optimizer = default_qat_optimizer(OPTIMIZER_ADAMW),
                            .quantizer = quantizer_create(arena, model, &quant)};
    CompileOptions on_cpu = {.device = device_find(arena, NULL, NULL), .threads = 1};
    Tensor input = type_resolve(&model->graph->inputs.items[0].node->type, NULL);
    input.shape[0] = 16;
    input = tensor_create(arena, input.dtype, input.rank, input.shape);
    for (int64_t i = 0; i < tensor_count(&input); i++)
        tensor_set(&input, i, (double)(i % 13) / 6 - 1);
    Tensor labels = tensor_create(arena, I64, 1, input.shape);
    Batch batch = {1, 1, &input, .targets = &labels};
    calibration_add(arena, calibration_create(arena, options.quantizer, &on_cpu, 0), &batch, 0);
    return trainer_prepare(trainer_create(arena, model, &options, &on_cpu), &batch)->graph;
}

static void compile_step(void *argument) {
    Job *job = argument;
    Arena *arena = job->arena = arena_create(NULL);
    const Graph *step = step_of(arena, pt2_load(arena, job->arguments[0], NULL));
    const Device *device = device_find(arena, NULL, job->arguments[1]);
    CompileOptions options = {.device = device, .threads = 1, .trains = true};
    const Build *build = build_create(arena, step, &options);
    FOR_EACH (launch, build->launches)
        printf("kernel_%d %s: %s\n", launch->kernel, launch->summary, launch->schedule);
    Bytes binary = gpu_compile(arena, device, build_whole_source(arena, build).chars);
    file_write(arena, job->arguments[2], binary.data, binary.size);
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("Usage: step_binary MODEL.pt2 TARGET FILE\n", stderr);
        return 2;
    }
    Job job = {NULL, argv + 1};
    Error error;
    bool wrote = attempt(compile_step, &job, &error);
    if (!wrote)
        fprintf(stderr, "%s\n", error.message);
    arena_free(job.arena);
    return !wrote;
}
