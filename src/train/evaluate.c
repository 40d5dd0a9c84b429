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
    int64_t rows;   /* how many of the latest one's are the data set's */
    Tensor *columns;
    const Tensor *outputs;
    int64_t labels, correct; /* this rank's */
    double loss_sum;
    Score score;
};

Evaluation *evaluation_start(Arena *arena, const Build *build, const Program *program,
                             const Dataset *dataset, const Loss *loss, int64_t batch,
                             int64_t samples) {
    Sampling sampling = {dataset, batch, .per_epoch = samples};
    return evaluation_of_samples(arena, build, program, &sampling, loss);
}

Evaluation *evaluation_of_samples(Arena *arena, const Build *build, const Program *program,
                                  const Sampling *sampling, const Loss *loss) {
    const Dataset *dataset = sampling->dataset;
    Evaluation *evaluation = NEW(arena, Evaluation);
    *evaluation = (Evaluation){.runner = runner_create(arena, build, program),
                               .ranks = build->options.ranks,
                               .score = {0, NAN, NAN},
                               .loss = *loss,
                               .sampling = *sampling,
                               .columns = NEW_ARRAY(arena, Tensor, dataset->columns.count)};
    /* State passes through every batch, so each rank runs them all. */
    if (evaluation->ranks && !build->options.resets_state &&
        graph_carries_state(arena, build->graph)) {
        evaluation->sampling.batch = ceil_div(sampling->batch, ranks_count(evaluation->ranks));
        evaluation->ranks = NULL;
    }
    evaluation->sampling.dealing =
        (Dealing){ranks_own(evaluation->ranks), ranks_count(evaluation->ranks), true};
    evaluation->loader =
        loader_start(arena, &evaluation->sampling, 0,
                     sampling_batches_per_epoch(&evaluation->sampling), build->options.threads);
    return evaluation;
}

static double element(const Tensor *tensor, int64_t index) {
    return tensor->dtype == F32 ? ((const float *)tensor->data)[index] : tensor_get(tensor, index);
}

/* The scores of one label, which are `stride` apart. */
typedef struct {
    int64_t first, stride, classes;
} Line;

/* The first of equal ones wins, as in torch.argmax. */
static int64_t highest_of(const Tensor *tensor, Line line) {
    int64_t best = 0;
    double highest = -INFINITY;
    for (int64_t c = 0; c < line.classes; c++) {
        double score = element(tensor, line.first + c * line.stride);
        if (score > highest) {
            highest = score;
            best = c;
        }
    }
    return best;
}

/* With `soft` labels, `label` is their likeliest class. */
static void score_label(Evaluation *evaluation, const Tensor *output, Line line, int64_t label,
                        const Tensor *soft) {
    int64_t best = highest_of(output, line);
    double highest = element(output, line.first + best * line.stride);
    double total = 0, exponentials = 0, shares = soft ? 0 : 1;
    double expected = soft ? 0 : element(output, line.first + label * line.stride);
    for (int64_t c = 0, at = line.first; c < line.classes; c++, at += line.stride) {
        double score = element(output, at);
        total += score;
        exponentials += exp(score - highest);
        shares += soft ? element(soft, at) : 0;
        expected += soft ? element(soft, at) * score : 0;
    }
    double normalizer = highest + log(exponentials), smoothing = evaluation->loss.smoothing;
    evaluation->loss_sum += (1 - smoothing) * (shares * normalizer - expected);
    if (smoothing > 0) /* or a masked class's minus infinity would make a NaN */
        evaluation->loss_sum += smoothing * (normalizer - total / (double)line.classes);
    evaluation->correct += best == label && !isnan(normalizer);
    evaluation->labels++;
}

/* Only the first `count` labels are the data set's. */
static void score_batch(Evaluation *evaluation, const Tensor *labels, int64_t count) {
    const Tensor *output = evaluation->outputs;
    if (evaluation->loss.kind == LOSS_MSE) {
        ensure(tensor_count(output) == tensor_count(labels));
        for (int64_t i = 0; i < count; i++)
            evaluation->loss_sum += pow(element(output, i) - element(labels, i), 2);
        evaluation->labels += count;
        return;
    }
    int axis = loss_class_axis(output, labels);
    ensure(axis >= 0);
    int64_t classes = output->shape[axis], stride = 1;
    while (++axis < output->rank)
        stride *= output->shape[axis];
    const Tensor *soft = is_float(labels->dtype) ? labels : NULL;
    int shift = evaluation->loss.shifts;
    for (int64_t i = 0; i < (soft ? count / classes : count); i++) {
        if (shift && (i + 1) % labels->shape[1] == 0)
            continue;
        Line line = {i / stride * classes * stride + i % stride, stride, classes};
        int64_t label = soft ? highest_of(soft, line) : ((const int64_t *)labels->data)[i + shift];
        if (!soft && label == evaluation->loss.ignore_index)
            continue;
        if (label < 0 || label >= classes)
            reject("%s: it has changed while in use", evaluation->sampling.dataset->path);
        score_label(evaluation, output, line, label, soft);
    }
}

static void add_up(Evaluation *evaluation, int64_t rows) {
    double sums[] = {evaluation->loss_sum, (double)evaluation->correct, (double)evaluation->labels};
    ranks_reduce(evaluation->ranks, REDUCE_SUM, sums, COUNT_OF(sums));
    evaluation->score = (Score){evaluation->score.samples + rows, sums[0] / sums[2],
                                evaluation->loss.kind == LOSS_MSE ? NAN : sums[1] / sums[2]};
}

bool evaluation_advance(Evaluation *evaluation) {
    const Sampling *sampling = &evaluation->sampling;
    const Dataset *dataset = sampling->dataset;
    Tensor *columns = evaluation->columns, *labels = &columns[dataset->input_count];
    memcpy(columns, loader_next(evaluation->loader),
           (size_t)dataset->columns.count * sizeof(Tensor));
    Shard shard = sampling_shard(sampling, evaluation->number);
    evaluation->rows = shard.is_idle ? 0 : shard.rows;
    int64_t count = dataset->unlabelled ? 0 : tensor_count(labels);
    runner_fill(evaluation->runner, columns, dataset->columns.count,
                sampling_widest_shard(sampling));
    Blame blame;
    blame_push(&blame, NULL, dataset->path);
    evaluation->outputs = runner_run(evaluation->runner, columns);
    blame_pop(&blame);
    if (!dataset->unlabelled && !shard.is_idle)
        score_batch(evaluation, labels, count);
    add_up(evaluation, shard.all_rows);
    return ++evaluation->number < sampling_batches_per_epoch(sampling);
}

Tensor evaluation_output(const Evaluation *evaluation, int *class_axis) {
    const Dataset *dataset = evaluation->sampling.dataset;
    Tensor output = evaluation->outputs[0];
    bool classifies = !dataset->unlabelled && evaluation->loss.kind == LOSS_CROSS_ENTROPY;
    *class_axis =
        classifies ? loss_class_axis(&output, &evaluation->columns[dataset->input_count]) : -1;
    if (output.rank && output.shape[0] == evaluation->columns[0].shape[0])
        output.shape[0] = evaluation->rows;
    return output;
}

Score evaluation_score(const Evaluation *evaluation) {
    return evaluation->score;
}
