#include "program/timing.h"

#include "base/clock.h"

#include <math.h>
#include <stdlib.h>

Tensor *bind_outputs(Arena *arena, Instance *instance, const Graph *graph, const Tensor *inputs) {
    Tensor *outputs = NEW_ARRAY(arena, Tensor, graph->outputs.count);
    instance_bind(instance, graph->inputs.count, inputs, outputs);
    for (Tensor *output = outputs; output < outputs + graph->outputs.count; output++)
        *output = tensor_create(arena, output->dtype, output->rank, output->shape);
    return outputs;
}

/* A model with state starts afresh each time, or its cache of keys and values would overflow. */
double time_one_run(Instance *instance, const Tensor *inputs, const Tensor *outputs,
                    double *launch_seconds) {
    instance_reset(instance);
    double start = clock_seconds();
    instance_run(instance, inputs, outputs, launch_seconds);
    return 1e3 * (clock_seconds() - start);
}

static int compare_reals(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

void sort_reals(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, compare_reals);
}

double quantile(const double *sorted, int count, double share) {
    double place = share * (count - 1), below = sorted[(int)floor(place)];
    return below + (sorted[(int)ceil(place)] - below) * (place - floor(place));
}
