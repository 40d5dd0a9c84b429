#include "quant/ptq/compare.h"

#include "base/integer.h"
#include "graph/counts.h"
#include "graph/signature.h"
#include "quant/ptq/divergence.h"

#include <string.h>

/* The float model, or a candidate. */
typedef struct {
    Runner *runner;
    const Tensor *outputs;
    Scorer *scorer; /* or NULL */
    PartSums **parts;
    Guesses guesses; /* for the batch in hand */
    double agreements, disputed, cosines, vectors;
    Divergence divergence;
    double *errors;
} Side;

typedef struct {
    Arena *arena, *programs;
    const Testbed *testbed;
    Ranks *ranks; /* that take the batches in turn */
    Relay *relay; /* of the float model, at its last segment */
    const Candidate *candidates;
    int count, output_count;
    int predictions; /* the output that has a language model's scores, if it is one */
    Side *sides;     /* the float model's is first */
    double guesses;
    double selections, selected; /* the float model's outputs that data sizes, and their elements */
    double *class_counts;        /* of the labels */
    int64_t classes;
} Comparison;

PartSums **start_part_sums(Arena *arena, const Graph *graph, const int *origins) {
    PartSums **sums = NEW_ARRAY(arena, PartSums *, graph->outputs.count);
    const Node *input = graph->inputs.items[0].node;
    for (int i = 0; i < graph->outputs.count; i++) {
        const Node *node = graph->outputs.items[i].node;
        if (!is_compared(graph, origins, i))
            continue;
        Tensor like = type_resolve(&node->type, NULL);
        for (int axis = 0; axis < like.rank; axis++)
            if (!expr_is_fixed(extent_of(node, axis)) ||
                (!axis && rank_of(input) && expr_same(extent_of(node, 0), extent_of(input, 0))))
                like.shape[axis] = 0;
        const char *name = string_format(arena, "%soutput %d",
                                         origins[i] == i ? "" : "what is behind ", origins[i]);
        sums[i] = part_sums_create(arena, name, &like);
    }
    return sums;
}

/* All but the float model's last segment run ahead. That leaves only what it takes from them to
 * keep, which is far less than a language model's scores are. Returns its runner. */
static Runner *run_ahead(Comparison *comparison, const Graph *graph) {
    const Testbed *testbed = comparison->testbed;
    const Samples *samples = &testbed->samples;
    Arena *arena = comparison->programs;
    Relay *relay = comparison->relay =
        relay_start(arena, testbed_cuts(arena, testbed, samples, graph, false));
    for (;; relay_close(relay)) {
        relay_open(relay);
        Runner *runner = runner_for(relay->segment_arena, relay->segment.graph, &testbed->compile);
        if (relay_is_last(relay))
            return runner;
        for (BatchIterator *iterator = iterator_start(relay->segment_arena, samples,
                                                      testbed->compile.threads, comparison->ranks);
             iterator_next(iterator);) {
            relay_run(relay, runner, iterator);
            watcher_tell(testbed->watcher, "comparing", 0, samples->count);
        }
    }
}

static void prepare(Comparison *comparison, const Tensor *shapes) {
    const Testbed *testbed = comparison->testbed;
    int count = testbed->samples.input_count, *origins;
    if (comparison->programs && (relay_is_cut(comparison->relay) ||
                                 runner_takes(comparison->sides[0].runner, count, shapes)))
        return;
    arena_free(comparison->programs);
    Arena *arena = comparison->programs = arena_create(comparison->arena);
    const Graph *graph = graph_to_compare(arena, testbed->quantizer, count, shapes, &origins);
    comparison->sides[0].runner = run_ahead(comparison, graph);
    ensure(!comparison->output_count || comparison->output_count == graph->outputs.count);
    comparison->output_count = graph->outputs.count;
    comparison->predictions = output_of_predictions(graph, origins);
    for (int i = 0; i < comparison->count; i++) {
        Candidate candidate = comparison->candidates[i];
        Side *side = &comparison->sides[i + 1];
        side->runner =
            runner_for(arena,
                       conversion_apply(candidate.conversion,
                                        with_trained_weights(arena, candidate.trained, graph)),
                       &testbed->compile);
        if (!side->parts)
            side->parts = start_part_sums(comparison->arena, graph, origins);
    }
}

/* Without labels, each sample's likeliest class: the first of equal ones, as in torch.argmax. */
static Guesses guess_classes(Arena *arena, const Tensor *scores) {
    Guesses guesses = {0};
    for (int64_t row = 0, classes = scores->shape[1]; row < scores->shape[0]; row++) {
        int64_t best = 0;
        for (int64_t c = 1; c < classes; c++)
            if (tensor_get(scores, row * classes + c) > tensor_get(scores, row * classes + best))
                best = c;
        PUSH(arena, guesses, (Guess){-1, best});
    }
    return guesses;
}

static void score_side(Arena *scratch, const Testbed *testbed, const BatchIterator *iterator,
                       Side *side) {
    int count = objective_outputs_read(&testbed->objective);
    Tensor *outputs = NEW_ARRAY(scratch, Tensor, count);
    for (int i = 0; i < count; i++)
        outputs[i] = iterator_trim(iterator, side->outputs[i]);
    Batch batch = iterator_batch(scratch, iterator);
    side->guesses = side->scorer ? scorer_add(side->scorer, &batch, outputs) : (Guesses){0};
    if (!testbed_has_labels(testbed, LOSS_CROSS_ENTROPY))
        side->guesses =
            testbed->has_classes && !testbed->samples.target_count && !iterator->shard.is_idle
                ? guess_classes(scratch, outputs)
                : (Guesses){0};
}

static void count_classes(Comparison *comparison, const BatchIterator *iterator) {
    const Testbed *testbed = comparison->testbed;
    const Side *exact = comparison->sides;
    if (!testbed_has_labels(testbed, LOSS_CROSS_ENTROPY))
        return;
    if (!comparison->class_counts) {
        const Tensor *labels = &iterator->columns[testbed->samples.input_count];
        comparison->classes =
            exact->outputs
                ->shape[loss_class_axis(&testbed->objective.loss, exact->outputs, labels)];
        comparison->class_counts = NEW_ARRAY(comparison->arena, double, comparison->classes);
    }
    FOR_EACH (guess, exact->guesses)
        comparison->class_counts[min_int(guess->label, comparison->classes - 1)]++;
}

static void count_selected(Comparison *comparison) {
    const Graph *graph = runner_graph(comparison->sides->runner);
    for (int i = 0; i < quantizer_graph(comparison->testbed->quantizer)->outputs.count; i++) {
        if (!is_sized_by_data(graph->outputs.items[i].node))
            continue;
        comparison->selections++;
        comparison->selected += (double)tensor_count(&comparison->sides->outputs[i]);
    }
}

static bool has_integer_input(const BatchIterator *iterator) {
    for (int i = 0; i < iterator->samples->input_count; i++)
        if (!is_float(iterator->columns[i].dtype))
            return true;
    return false;
}

static void compare_predictions(const BatchIterator *iterator, Tensor exact, const Tensor *found,
                                Side *side) {
    if (exact.rank > 1 && is_float(exact.dtype) &&
        exact.shape[exact.rank - 1] >= LEAST_VOCABULARY && has_integer_input(iterator))
        divergence_add(&side->divergence, &exact, found);
}

/* Along the last axis, as of embeddings. */
static void compare_directions(Tensor exact, Side *side) {
    int64_t length = exact.rank > 1 && is_float(exact.dtype) ? exact.shape[exact.rank - 1] : 0;
    for (int64_t at = 0, count = length > 1 ? tensor_count(&exact) : 0; at < count;) {
        double product = 0, squares[] = {0, 0};
        for (int64_t end = at + length; at < end; at++) {
            double a = tensor_get(&exact, at), b = tensor_get(side->outputs, at);
            product += a * b;
            squares[0] += a * a;
            squares[1] += b * b;
        }
        bool counts = squares[0] > 0 && isfinite(squares[0]);
        side->cosines += counts && squares[1] > 0 ? product / sqrt(squares[0] * squares[1]) : 0;
        side->vectors += counts;
    }
}

static void add_sample_errors(const BatchIterator *iterator, Tensor exact, const Tensor *found,
                              double *errors) {
    if (!exact.rank || exact.shape[0] != iterator->shard.rows || !tensor_count(&exact))
        return;
    int64_t length = tensor_count(&exact) / exact.shape[0];
    for (int64_t row = 0, at = 0; row < exact.shape[0]; row++) {
        double sum = 0;
        for (int64_t end = at + length; at < end; at++) {
            double error = tensor_get(found, at) - tensor_get(&exact, at);
            sum += isfinite(error) ? error * error : 0;
        }
        errors[iterator_place(iterator, row)] += sum;
    }
}

/* Two programs may differ in the last bit of a score that lies at its threshold. */
static bool can_compare(const Side *exact, const Side *side, int output) {
    return side->parts[output] && tensor_is_like(&exact->outputs[output], &side->outputs[output]);
}

static void compare_side(const Comparison *comparison, const BatchIterator *iterator, Side *side) {
    const Testbed *testbed = comparison->testbed;
    const Side *exact = comparison->sides;
    for (int i = 0; i < exact->guesses.count; i++) {
        Guess a = exact->guesses.items[i], b = side->guesses.items[i];
        side->agreements += a.class == b.class;
        side->disputed += (a.class == a.label) != (b.class == b.label);
    }
    if (can_compare(exact, side, comparison->predictions))
        compare_predictions(iterator,
                            iterator_trim(iterator, exact->outputs[comparison->predictions]),
                            &side->outputs[comparison->predictions], side);
    if (can_compare(exact, side, 0))
        compare_directions(iterator_trim(iterator, exact->outputs[0]), side);
    bool has_targets = testbed_has_labels(testbed, LOSS_MSE);
    for (int i = 0; i < comparison->output_count; i++) {
        Tensor counted = iterator_trim(iterator, exact->outputs[i]);
        if (!can_compare(exact, side, i))
            continue;
        part_sums_add(side->parts[i], &counted, &side->outputs[i],
                      has_targets && !i ? &iterator->columns[testbed->samples.input_count] : NULL);
        add_sample_errors(iterator, counted, &side->outputs[i], side->errors);
    }
}

static void compare_batch(Comparison *comparison, BatchIterator *iterator) {
    prepare(comparison, iterator->shapes);
    Arena *scratch = arena_create(comparison->arena);
    for (Side *side = comparison->sides; side <= comparison->sides + comparison->count; side++) {
        side->outputs = side == comparison->sides
                            ? relay_run(comparison->relay, side->runner, iterator)
                            : iterator_run(iterator, side->runner);
        score_side(scratch, comparison->testbed, iterator, side);
        if (iterator->shard.is_idle)
            continue;
        if (side == comparison->sides) {
            comparison->guesses += side->guesses.count;
            count_selected(comparison);
        } else {
            compare_side(comparison, iterator, side);
        }
    }
    count_classes(comparison, iterator);
    arena_free(scratch);
}

static Score score_of(const Side *side, int64_t samples, Ranks *ranks) {
    Score score = scorer_score(side->scorer, samples, ranks);
    score.samples = samples;
    return score;
}

static Difference difference_of(Arena *arena, const Comparison *comparison, const Side *side,
                                Ranks *ranks) {
    const Testbed *testbed = comparison->testbed;
    double sums[] = {side->agreements,     side->disputed,          comparison->guesses,
                     side->divergence.sum, side->divergence.tokens, side->cosines,
                     side->vectors,        comparison->selections,  comparison->selected},
           commonest = 0;
    ranks_reduce(ranks, REDUCE_SUM, sums, COUNT_OF(sums));
    for (int64_t i = 0; i < comparison->classes; i++)
        commonest = fmax(commonest, comparison->class_counts[i]);
    int64_t samples = testbed->samples.count;
    Difference difference = {score_of(comparison->sides, samples, ranks),
                             score_of(side, samples, ranks),
                             sums[0] / sums[2],
                             comparison->classes ? sums[2] : NAN,
                             sums[1],
                             .commonest = commonest / sums[2],
                             .divergence = sums[3] / sums[4],
                             .cosine = sums[5] / sums[6],
                             .finds_nothing = sums[7] > 0 && sums[8] == 0,
                             .errors = side->errors};
    ranks_reduce(ranks, REDUCE_SUM, side->errors, (int)samples);
    for (int i = 0; i < comparison->output_count; i++) {
        Parts parts = side->parts[i] ? part_sums_finish(arena, side->parts[i], ranks) : (Parts){0};
        FOR_EACH (part, parts) {
            part->name = string_copy(arena, part->name);
            PUSH(arena, difference.parts, *part);
        }
        difference.first_parts += i ? 0 : parts.count;
        difference.read_parts += i < objective_outputs_read(&testbed->objective) ? parts.count : 0;
    }
    return difference;
}

Difference *compare_candidates(Arena *arena, const Testbed *testbed, int count,
                               const Candidate *candidates) {
    Arena *scratch = arena_create(arena);
    const Samples *samples = &testbed->samples;
    Ranks *ranks =
        is_stream(scratch, testbed->quantizer, &testbed->compile) ? NULL : testbed->compile.ranks;
    Comparison comparison = {scratch,        .testbed = testbed,
                             .ranks = ranks, .candidates = candidates,
                             .count = count, .sides = NEW_ARRAY(scratch, Side, count + 1)};
    for (int i = 0; i <= count && objective_takes(&testbed->objective, samples->target_count); i++)
        comparison.sides[i].scorer =
            scorer_create(scratch, &testbed->objective, testbed->metric,
                          i ? candidates[i - 1].trained : NULL, &testbed->compile);
    for (int i = 1; i <= count; i++)
        comparison.sides[i].errors = NEW_ARRAY(arena, double, samples->count);
    for (BatchIterator *iterator =
             iterator_start(scratch, samples, testbed->compile.threads, ranks);
         iterator_next(iterator);) {
        Blame blame;
        blame_push(&blame, NULL, samples->dataset ? samples->dataset->path : NULL);
        compare_batch(&comparison, iterator);
        blame_pop(&blame);
        watcher_tell(testbed->watcher, "comparing", iterator->done, samples->count);
    }
    if (comparison.classes)
        ranks_reduce(ranks, REDUCE_SUM, comparison.class_counts, (int)comparison.classes);
    Difference *differences = NEW_ARRAY(arena, Difference, count);
    for (int i = 0; i < count; i++)
        differences[i] = difference_of(arena, &comparison, &comparison.sides[i + 1], ranks);
    arena_free(scratch);
    return differences;
}

double least_snr(const Difference *difference) {
    double least = INFINITY;
    FOR_EACH (part, difference->parts)
        least = fmin(least, fmin(part_snr(part), decibels(part->varying)));
    return least;
}
