#include "evaluate/evaluate.h"

#include "base/integer.h"
#include "passes/passes.h"
#include "program/runner.h"

#include <string.h>

struct Evaluation {
    const Data *data;
    Runner *runner;
    Scorer *scorer;
    Ranks *ranks;
    Source *source;
    int64_t number; /* of the next batch */
    Tensor *filled, *outputs;
    Score score;
};

int64_t evaluation_length(const Data *data) {
    return data->batches ? batches_reader(data->batches)->count * data->batch : data->samples;
}

void require_short_batch(void *context, const Batch *batch) {
    const Data *data = context;
    Arena *scratch = arena_create(data->dataset->file->arena);
    require_objective(scratch, &data->objective, batch, data->fit.graph,
                      data->fills ? max_int(data->rows, batch_rows(batch)) : batch_rows(batch));
    arena_free(scratch);
}

Evaluation *evaluation_start(Arena *arena, const Build *build, const Program *program,
                             const Data *data, Metric asked, const Map *trained) {
    Evaluation *evaluation = NEW(arena, Evaluation);
    *evaluation =
        (Evaluation){data,
                     runner_create(arena, build, program),
                     scorer_create(arena, &data->objective, asked, trained, &build->options),
                     build->options.ranks,
                     .filled = NEW_ARRAY(arena, Tensor, data->dataset->input_count),
                     .outputs = NEW_ARRAY(arena, Tensor, build->graph->outputs.count),
                     .score = no_score()};
    Sampling sampling = {data->dataset, data->batch, .per_epoch = data->samples};
    /* State passes through every batch, so each rank runs them all. */
    if (evaluation->ranks && !build->options.resets_state &&
        graph_carries_state(arena, build->graph)) {
        if (data->batches)
            unsupported("the model carries state from batch to batch, so ranks can evaluate it "
                        "only on arrays; or give --state reset");
        sampling.batch = data->rows;
        evaluation->ranks = NULL;
    }
    sampling.dealing =
        (Dealing){ranks_own(evaluation->ranks), ranks_count(evaluation->ranks), true};
    Source *source = evaluation->source =
        source_open(arena, data, &sampling, build->options.threads);
    source->check = require_short_batch;
    source->context = (void *)data;
    source->seek(source, 0, 0);
    return evaluation;
}

bool evaluation_advance(Evaluation *evaluation) {
    const Data *data = evaluation->data;
    Source *source = evaluation->source;
    Batch batch;
    if (!source->next(source, &batch))
        return false;
    Tensor *inputs =
        memcpy(evaluation->filled, batch.inputs, (size_t)batch.input_count * sizeof(Tensor));
    int64_t rows = batch_rows(&batch);
    if (rows < data->rows && !runner_takes(evaluation->runner, batch.input_count, inputs))
        fill_with_copies(inputs, batch.input_count, data->rows);
    Blame blame;
    blame_push(&blame, NULL, data->dataset->path);
    const Tensor *outputs = runner_run(evaluation->runner, inputs);
    for (int i = 0; i < data->fit.graph->outputs.count; i++)
        evaluation->outputs[i] = trim_rows(outputs[i], inputs->rank ? inputs->shape[0] : 1, rows);
    scorer_add(evaluation->scorer, &batch, evaluation->outputs);
    blame_pop(&blame);
    evaluation->score = scorer_score(
        evaluation->scorer, evaluation->score.samples + batch.shard.all_rows, evaluation->ranks);
    return ++evaluation->number < source->batches || !source->sampling;
}

Score evaluation_score(const Evaluation *evaluation) {
    return evaluation->score;
}
