#include "program/runner.h"

#include "passes/fit.h"

#include <string.h>

struct Runner {
    Arena *arena, *memory;
    const Graph *graph;
    bool resets_state;
    Instance *instance;
    Tensor *outputs;
    int64_t *room; /* each output's bytes */
};

Runner *runner_create(Arena *arena, const Build *build, const Program *program) {
    Runner *runner = NEW(arena, Runner);
    int count = build->graph->outputs.count;
    *runner = (Runner){arena,
                       NULL,
                       build->graph,
                       build->options.resets_state,
                       instance_create(arena, program),
                       NEW_ARRAY(arena, Tensor, count),
                       NEW_ARRAY(arena, int64_t, count)};
    return runner;
}

Runner *runner_for(Arena *arena, const Graph *graph, const CompileOptions *compile) {
    CompileOptions options = *compile;
    options.sizes = NULL;
    options.mode = MODE_EVAL;
    const Build *build = build_create(arena, graph, &options);
    return runner_create(arena, build, program_create(arena, build));
}

const Graph *runner_graph(const Runner *runner) {
    return runner->graph;
}

typedef struct {
    Arena *scratch;
    const Graph *graph;
    int count;
    const Tensor *inputs;
} Match;

static void match_inputs(void *argument) {
    const Match *match = argument;
    sizes_of_inputs(match->scratch, match->graph, match->count, match->inputs);
}

bool runner_takes(Runner *runner, int count, const Tensor *inputs) {
    Match match = {arena_create(runner->arena), runner->graph, count, inputs};
    Error error;
    bool takes = accepts(match_inputs, &match, &error);
    arena_free(match.scratch);
    return takes;
}

void runner_reset(Runner *runner) {
    instance_reset(runner->instance);
}

void fill_with_copies(Tensor *columns, int count, int64_t rows) {
    int64_t given = columns[0].shape[0];
    for (Tensor *column = columns; column < columns + count; column++) {
        if (!column->rank || column->shape[0] != given)
            continue;
        int64_t bytes = tensor_bytes(column) / given;
        char *data = column->data;
        for (int64_t row = given; row < rows; row++)
            memcpy(data + row * bytes, data + (given - 1) * bytes, (size_t)bytes);
        column->shape[0] = rows;
    }
}

const Tensor *runner_run(Runner *runner, const Tensor *inputs) {
    int count = runner->graph->outputs.count;
    Tensor *outputs = runner->outputs;
    instance_bind(runner->instance, runner->graph->inputs.count, inputs, outputs);
    bool fits = runner->memory;
    for (int i = 0; i < count; i++)
        fits &= tensor_bytes(&outputs[i]) <= runner->room[i];
    if (!fits) {
        arena_free(runner->memory);
        runner->memory = NULL;
        Arena *memory = arena_create(runner->arena);
        for (int i = 0; i < count; i++) {
            outputs[i] = tensor_create(memory, outputs[i].dtype, outputs[i].rank, outputs[i].shape);
            runner->room[i] = tensor_bytes(&outputs[i]);
        }
        runner->memory = memory;
    }
    if (runner->resets_state)
        instance_reset(runner->instance);
    instance_run(runner->instance, inputs, outputs, NULL);
    instance_settle(runner->instance, outputs);
    return outputs;
}
