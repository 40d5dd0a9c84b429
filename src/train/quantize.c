#include "train/quantize.h"

#include "graph/rewrite.h"
#include "train/agreement.h"
#include "train/judge.h"
#include "train/settings.h"

Optimizer default_qat_optimizer(OptimizerKind kind) {
    Optimizer optimizer = default_optimizer(kind);
    optimizer.momentum = 0.9;
    optimizer.weight_decay = 0;
    return optimizer;
}

/* A tenth of the rates of float training. They fall to zero, so that weights stop flipping between
 * two codes before the end. */
RateSchedule default_qat_schedule(OptimizerKind kind) {
    return (RateSchedule){RATE_COSINE, kind == OPTIMIZER_SGD ? 1e-3 : 1e-4, 0};
}

const Conversion *convert_before_training(Arena *arena, Quantizer *quantizer) {
    const QuantOptions *options = quantizer_options(quantizer);
    if (!options->checks || options->like_torchao)
        return NULL;
    quantizer_settle(quantizer);
    return conversion_of_calibration(arena, quantizer,
                                     graph_copy(arena, quantizer_graph(quantizer), NULL, NULL));
}

static const char *describe_score(Arena *arena, const Difference *difference) {
    const Score *score = &difference->other;
    if (isnan(score->loss))
        return string_format(arena, "an SNR of %.1f dB",
                             decibels(weakest_part(difference)->fidelity));
    return isnan(score->accuracy) ? string_format(arena, "a loss of %.4g", score->loss)
                                  : string_format(arena, "a loss of %.4g and %.2f%% right",
                                                  score->loss, 100 * score->accuracy);
}

static const char *describe_setback(Arena *arena, const Trial *trial, const Difference *trained,
                                    const Difference *calibrated) {
    const char *fault = find_fault(arena, trial, trained, true);
    return string_format(
        arena, "training ended worse than calibration alone, which is written in its place: %s",
        fault ? string_format(arena, "after it, %s", fault)
              : string_format(arena, "%s against %s", describe_score(arena, trained),
                              describe_score(arena, calibrated)));
}

/* Leaves in `result` the better of its candidate and the calibrated one. */
static void try_candidates(Arena *arena, const Trial *trial, const Conversion *calibrated,
                           Quantized *result) {
    Candidate candidates[] = {result->candidate, {NULL, calibrated}};
    const Difference *differences =
        compare_candidates(arena, trial, calibrated ? 2 : 1, candidates);
    int best = calibrated && prefers_calibration(arena, trial, &differences[0], &differences[1]);
    result->candidate = candidates[best];
    result->difference = differences[best];
    if (!quantizer_options(trial->quantizer)->checks)
        return;
    const char *fault = find_fault(arena, trial, &differences[best], candidates[best].trainer);
    if (fault)
        refuse_candidate(arena, trial, candidates[best], fault, candidates[0].trainer);
    if (best)
        result->setback = describe_setback(arena, trial, &differences[0], &differences[1]);
}

Quantized quantize_finish(Arena *arena, const Trial *trial, const Trainer *trainer,
                          const Conversion *calibrated) {
    Quantizer *quantizer = trial->quantizer;
    if (trainer)
        trainer_require_finite(trainer);
    quantizer_settle(quantizer);
    require_evidence(trial);
    const Graph *graph = with_trained_weights(arena, trainer, quantizer_graph(quantizer));
    Quantized result = {.candidate = {trainer, conversion_create(arena, quantizer, graph)},
                        .difference = {no_score(), no_score(), NAN, .labels = NAN}};
    if (trial->samples.count)
        try_candidates(arena, trial, calibrated, &result);
    if (result.setback)
        graph = with_trained_weights(arena, NULL, quantizer_graph(quantizer));
    result.layers = conversion_records(arena, result.candidate.conversion);
    if (!trial->samples.count && quantizer_options(quantizer)->checks)
        require_sound_weights(arena, trial, result.layers);
    result.graph = conversion_apply(result.candidate.conversion, graph);
    require_same_weights(arena, trial->compile.ranks, "their quantized models", result.graph);
    return result;
}
