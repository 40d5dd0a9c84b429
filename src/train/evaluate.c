#include "train/evaluate.h"

#include "base/integer.h"
#include "data/loader.h"
#include "passes/passes.h"
#include "train/runner.h"

#include <math.h>
#include <string.h>

struct Evaluation {
    Runner *runner;
    Ranks *ranks;
    Loss loss;
    Sampling sampling;
    Loader *loader;
    int64_t number; /* of the next batch */
    Tensor *columns;
    ScoreSums sums; /* this rank's */
    Score score;
};

Evaluation *evaluation_start(Arena *arena, const Build *build, const Program *program,
                             const Dataset *dataset, const Loss *loss, int64_t batch,
                             int64_t samples) {
    Evaluation *evaluation = NEW(arena, Evaluation);
    *evaluation = (Evaluation){.runner = runner_create(arena, build, program),
                               .ranks = build->options.ranks,
                               .score = {0, NAN, NAN},
                               .loss = *loss,
                               .sampling = {dataset, batch, .per_epoch = samples},
                               .columns = NEW_ARRAY(arena, Tensor, dataset->columns.count)};
    /* State passes through every batch, so each rank runs them all. */
    if (evaluation->ranks && !build->options.resets_state &&
        graph_carries_state(arena, build->graph)) {
        evaluation->sampling.batch = ceil_div(batch, ranks_count(evaluation->ranks));
        evaluation->ranks = NULL;
    }
    evaluation->sampling.dealing =
        (Dealing){ranks_own(evaluation->ranks), ranks_count(evaluation->ranks), true};
    evaluation->loader =
        loader_start(arena, &evaluation->sampling, 0,
                     sampling_batches_per_epoch(&evaluation->sampling), build->options.threads);
    return evaluation;
}

bool evaluation_advance(Evaluation *evaluation) {
    const Sampling *sampling = &evaluation->sampling;
    const Dataset *dataset = sampling->dataset;
    Tensor *columns = evaluation->columns, *labels = &columns[dataset->input_count];
    memcpy(columns, loader_next(evaluation->loader),
           (size_t)dataset->columns.count * sizeof(Tensor));
    Shard shard = sampling_shard(sampling, evaluation->number);
    int64_t count = tensor_count(labels);
    runner_fill(evaluation->runner, columns, dataset->columns.count,
                sampling_widest_shard(sampling));
    Blame blame;
    blame_push(&blame, NULL, dataset->path);
    const Tensor *outputs = runner_run(evaluation->runner, columns);
    if (!shard.is_idle)
        score_add(&evaluation->sums, &evaluation->loss, outputs, labels, count, NULL);
    blame_pop(&blame);
    evaluation->score = score_of(&evaluation->sums, &evaluation->loss,
                                 evaluation->score.samples + shard.all_rows, evaluation->ranks);
    return ++evaluation->number < sampling_batches_per_epoch(sampling);
}

Score evaluation_score(const Evaluation *evaluation) {
    return evaluation->score;
}
