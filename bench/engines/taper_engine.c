#include "engine.h"

#include <taper.h>

#include <stdio.h>
#include <stdlib.h>

static taper_instance *instance;
static int64_t *wide_tokens, logits_shape[2];
static float *logits;

static void check(taper_status status) {
    if (status != TAPER_OK)
        stop(taper_last_error());
}

int engine_open(const char *path, int threads, int context) {
    taper_model *model;
    taper_options *options;
    taper_program *program;
    char number[16];
    snprintf(number, sizeof number, "%d", threads);
    check(taper_model_load(path, &model));
    const taper_port *output = taper_model_output(model, 0);
    if (!output || output->ndim != 2 || output->dtype.code != kDLFloat || output->dtype.bits != 32)
        stop("the model must give the float32 logits of its last token");
    logits_shape[0] = 1;
    logits_shape[1] = output->shape[1];
    check(taper_options_create(&options));
    check(taper_options_set(options, "threads", number));
    check(taper_program_create(model, options, &program));
    check(taper_instance_create(program, &instance));
    wide_tokens = calloc((size_t)context, sizeof *wide_tokens);
    logits = calloc((size_t)logits_shape[1], sizeof *logits);
    if (!wide_tokens || !logits)
        stop("out of memory");
    return (int)logits_shape[1];
}

void engine_forget(void) {
    check(taper_instance_reset(instance));
}

const float *engine_feed(const int32_t *tokens, int count) {
    for (int i = 0; i < count; i++)
        wide_tokens[i] = tokens[i];
    DLTensor input = {wide_tokens, {kDLCPU, 0}, 2, {kDLInt, 64, 1}, (int64_t[]){1, count}, NULL, 0};
    DLTensor output = {logits, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, logits_shape, NULL, 0};
    check(taper_instance_run(instance, &input, 1, &output, 1));
    return logits;
}
