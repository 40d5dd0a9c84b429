#include "quant/ptq/ptq.h"

#include "base/checksum.h"
#include "quant/ptq/judge.h"

#include <inttypes.h>

QatStart qat_start(Arena *arena, const Testbed *testbed, const char *plan_text) {
    Quantizer *observer = testbed->quantizer;
    const QuantOptions *options = quantizer_options(observer);
    QatStart start = {.quantizer = observer};
    if (options->like_torchao)
        return start;
    quantizer_settle(observer);
    bool is_plain = options->method == METHOD_PLAIN;
    if (options->checks || !(is_plain || plan_text))
        start.calibrated = calibrated_model(arena, testbed, true);
    if (!is_plain)
        start.quantizer = plan_text ? quantizer_to_resume(arena, observer, plan_text)
                                    : quantizer_to_train(arena, start.calibrated.conversion);
    if (!options->checks)
        start.calibrated = (Calibrated){0};
    return start;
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

static const char *describe_setback(Arena *arena, const Testbed *testbed, const Difference *trained,
                                    const Difference *calibrated) {
    const char *fault = find_fault(arena, testbed, trained, true);
    return string_format(
        arena, "training ended worse than calibration alone, which is written in its place: %s",
        fault ? string_format(arena, "after it, %s", fault)
              : string_format(arena, "%s against %s", describe_score(arena, trained),
                              describe_score(arena, calibrated)));
}

/* Leaves in `result` the better of its candidate and the calibrated one, which may be NULL.
 * So may the candidate's `known` difference. */
static void try_candidates(Arena *arena, const Testbed *testbed, const Conversion *calibrated,
                           const Difference *known, Quantized *result) {
    Candidate candidates[] = {result->candidate, {NULL, calibrated}};
    const Difference *differences =
        known ? known : compare_candidates(arena, testbed, calibrated ? 2 : 1, candidates);
    int best = calibrated && prefers_calibration(arena, testbed, &differences[0], &differences[1]);
    result->candidate = candidates[best];
    result->difference = differences[best];
    if (!quantizer_options(testbed->quantizer)->checks)
        return;
    require_findings(testbed, &differences[best]);
    const char *fault = find_fault(arena, testbed, &differences[best], candidates[best].trained);
    if (fault)
        refuse_candidate(arena, testbed, candidates[best], &differences[best], fault,
                         candidates[0].trained);
    if (best)
        result->setback = describe_setback(arena, testbed, &differences[0], &differences[1]);
}

static void require_same_weights(Arena *arena, Ranks *ranks, const Graph *graph) {
    if (!ranks)
        return;
    const bool *live = graph_live_nodes(arena, graph);
    Text text = text_start(arena);
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        if (live[node->id] && node->op == OP_constant) /* such as an activation's scale */
            text_add(&text, "a constant of %.200s, bits %" PRIx64 "\n", node->layer,
                     (uint64_t)node->at->constant.value.integer);
        if (!live[node->id] || node->op != OP_weight)
            continue;
        Arena *scratch = arena_create(arena);
        Tensor values = weight_read(scratch, node->at->weight);
        text_add(&text, "%.200s, checksum %08" PRIx32 "\n", node->at->weight->name,
                 checksum_add(0, values.data, (size_t)tensor_bytes(&values)));
        arena_free(scratch);
    }
    ranks_require_same(ranks, "their quantized models", text.chars);
}

Quantized quantize_finish(Arena *arena, const Testbed *testbed, const Map *trained,
                          const QatStart *start) {
    Quantizer *quantizer = testbed->quantizer;
    quantizer_settle(trained ? start->quantizer : quantizer);
    require_evidence(testbed);
    Calibrated calibrated = trained ? start->calibrated : calibrated_model(arena, testbed, false);
    const Graph *graph = with_trained_weights(arena, trained, quantizer_graph(quantizer));
    Quantized result = {
        .candidate = {trained, trained ? conversion_create(arena, start->quantizer, graph, false)
                                       : calibrated.conversion},
        .difference = {no_score(), no_score(), NAN, .labels = NAN, .divergence = NAN,
                       .cosine = NAN},
        .attempts = calibrated.attempts};
    if (testbed->samples.count)
        try_candidates(arena, testbed, trained ? calibrated.conversion : NULL,
                       trained ? NULL : calibrated.difference, &result);
    if (result.setback)
        graph = with_trained_weights(arena, NULL, quantizer_graph(quantizer));
    result.layers = conversion_records(arena, result.candidate.conversion);
    if (!testbed->samples.count && quantizer_options(quantizer)->checks)
        require_sound_weights(arena, testbed, result.layers);
    result.graph = conversion_apply(result.candidate.conversion, graph);
    require_same_weights(arena, testbed->compile.ranks, result.graph);
    return result;
}
