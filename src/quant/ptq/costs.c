#include "quant/ptq/costs.h"

#include "base/integer.h"
#include "graph/rewrite.h"
#include "passes/fit.h"
#include "quant/ptq/choices.h"
#include "quant/ptq/compare.h"

#include <string.h>

enum { SNR_SAMPLES = 32 };
/* What a ranking may take, in samples, runs and multiplications. */
enum { MOST_KEPT_BATCHES = 8, MOST_SAMPLES = 256, LEAST_RUNS = 24, MOST_RUNS = 400 };
#define MOST_NOISE 1e3
#define WORK_A_RUN 2e10
#define WORK_IN_ALL 1.5e12

static void add_fidelity(Fidelity *fidelity, const Tensor *exact, const Tensor *rounded) {
    if (!tensor_is_like(exact, rounded))
        return;
    double signal = 0, noise = 0;
    for (int64_t i = 0, count = tensor_count(exact); i < count; i++) {
        double value = tensor_get(exact, i);
        double error = tensor_get(rounded, i) - value;
        if (!isfinite(value)) /* masked */
            continue;
        signal += value * value;
        noise += error * error;
    }
    fidelity->signal += signal;
    fidelity->noise += noise;
}

/* Of the results that the two segments in hand give, which follow the model's first output. */
static void compare_segments(const Testbed *testbed, const Samples *samples, Relay *exact,
                             Relay *rounded, Fidelity *fidelities) {
    Arena *arena = exact->segment_arena;
    Runner *runners[] = {runner_for(arena, exact->segment.graph, &testbed->compile),
                         runner_for(arena, rounded->segment.graph, &testbed->compile)};
    for (BatchIterator *iterator = iterator_start(arena, samples, testbed->compile.threads, NULL);
         iterator_next(iterator);) {
        const Tensor *expected = relay_run(exact, runners[0], iterator),
                     *found = relay_run(rounded, runners[1], iterator);
        for (int i = 0; i < exact->segment.gives.count; i++)
            if (exact->segment.gives.items[i])
                add_fidelity(&fidelities[exact->segment.gives.items[i] - 1], &expected[i],
                             &found[i]);
    }
}

int64_t measure_layers(Arena *arena, const Testbed *testbed, Candidate candidate,
                       LayerRecords records) {
    Arena *scratch = arena_create(arena);
    const Quantizer *quantizer = conversion_quantizer(candidate.conversion);
    int64_t batches,
        rows = rows_that_fit(scratch, quantizer, &testbed->compile, &testbed->samples, &batches);
    Samples samples = samples_fewer(scratch, &testbed->samples, rows, ceil_div(SNR_SAMPLES, rows));
    Graph *exact = with_trained_weights(scratch, candidate.trained,
                                        graph_for_inputs(scratch, quantizer, samples.input_count,
                                                         samples_shapes(scratch, &samples)));
    quantizer_expose_results(quantizer, exact);
    const bool *unlike = find_unlike(scratch, exact);
    bool has_unlike = false;
    for (int i = 1; i < exact->outputs.count; i++)
        has_unlike |= unlike[exact->outputs.items[i].node->id];
    exact = has_unlike ? with_float_choices(exact) : exact;
    Graph *rounded = conversion_apply(candidate.conversion, exact);
    Cuts cuts = testbed_cuts(scratch, testbed, &samples, exact, true);
    Relay *relays[] = {relay_start(scratch, cuts),
                       relay_start(scratch, cuts_in_step(scratch, rounded, &cuts))};
    Fidelity *fidelities = NEW_ARRAY(scratch, Fidelity, records.count);
    while (relay_open(relays[0]) && relay_open(relays[1])) {
        compare_segments(testbed, &samples, relays[0], relays[1], fidelities);
        relay_close(relays[0]);
        relay_close(relays[1]);
    }
    for (int i = 0; i < records.count; i++)
        records.items[i].result_snr = decibels(fidelities[i]);
    arena_free(scratch);
    return samples.count;
}

/* The switches from `first` up to, and not including, `end`; and the noise with them alone on. */
typedef struct {
    int first, end;
    double noise;
} Stretch;

typedef struct {
    Arena *arena;
    const Testbed *testbed;
    Samples samples;
    const double *weights; /* of their errors, or NULL */
    const Graph *graph;    /* which has the switches */
    const int *origins;
    Switches all;
    Runner *runner;
    Tensor *inputs;
    bool *switches;
    LIST(Tensor *) expected; /* each batch's outputs with nothing rounded */
    int runs, most_runs;
} Search;

static void keep_expected(Search *search, const Tensor *outputs) {
    int count = search->graph->outputs.count;
    Tensor *copies = arena_copy(search->arena, outputs, (size_t)count, sizeof *outputs);
    for (Tensor *copy = copies; copy < copies + count; copy++)
        copy->data = arena_copy(search->arena, copy->data, (size_t)tensor_bytes(copy), 1);
    PUSH(search->arena, search->expected, copies);
}

/* Moves each row of an output as far from `exact` as its sample's weight says. */
static Tensor weighted(Arena *arena, const Search *search, const BatchIterator *iterator,
                       const Tensor *exact, Tensor found) {
    if (!search->weights || !found.rank || found.shape[0] != iterator->columns->shape[0])
        return found;
    Tensor result = tensor_create(arena, F32, found.rank, found.shape);
    int64_t length = tensor_count(&found) / found.shape[0];
    for (int64_t row = 0, at = 0; row < found.shape[0]; row++) {
        double factor =
            row < iterator->shard.rows ? sqrt(search->weights[iterator_place(iterator, row)]) : 0;
        for (int64_t end = at + length; at < end; at++) {
            double value = tensor_get(exact, at), other = tensor_get(&found, at);
            ((float *)result.data)[at] =
                (float)(isfinite(other - value) ? value + factor * (other - value) : other);
        }
    }
    return result;
}

/* Accuracy turns on the gap between the two likeliest classes, however clear the scores are. */
static void add_margins(Fidelity *fidelity, const Tensor *exact, const Tensor *found) {
    for (int64_t at = 0, classes = exact->shape[1]; at < tensor_count(exact); at += classes) {
        int64_t best = at, second = at + 1;
        for (int64_t i = at + 1; i < at + classes; i++) {
            bool leads = tensor_get(exact, i) > tensor_get(exact, best);
            second = leads ? best : tensor_get(exact, i) > tensor_get(exact, second) ? i : second;
            best = leads ? i : best;
        }
        double gap = tensor_get(exact, best) - tensor_get(exact, second);
        double error = tensor_get(found, best) - tensor_get(found, second) - gap;
        fidelity->signal += isfinite(error) ? gap * gap : 0;
        fidelity->noise += isfinite(error) ? error * error : 0;
    }
}

/* With an empty stretch, the first time. */
static Stretch try_stretch(Search *search, int first, int end) {
    Arena *scratch = arena_create(search->arena);
    int count = search->samples.input_count, outputs = search->graph->outputs.count;
    for (int i = 0; i < search->all.list.count; i++)
        search->switches[i] = i >= first && i < end;
    PartSums **sums = start_part_sums(scratch, search->graph, search->origins);
    Fidelity margins = {0};
    runner_reset(search->runner);
    BatchIterator *iterator =
        iterator_start(scratch, &search->samples, search->testbed->compile.threads, NULL);
    while (iterator_next(iterator)) {
        memcpy(search->inputs, iterator_fill(iterator), (size_t)count * sizeof(Tensor));
        if (!runner_takes(search->runner, search->graph->inputs.count, search->inputs))
            break;
        const Tensor *found = runner_run(search->runner, search->inputs);
        if (first == end)
            keep_expected(search, found);
        for (int i = 0; i < outputs; i++) {
            const Tensor *exact = &search->expected.items[iterator->batches - 1][i];
            if (!sums[i] || !tensor_is_like(exact, &found[i]))
                continue;
            Tensor moved = weighted(scratch, search, iterator, exact, found[i]);
            part_sums_add(sums[i], exact, &moved, NULL);
            if (!i && exact->rank == 2 && exact->shape[1] > 1 &&
                testbed_has_labels(search->testbed, LOSS_CROSS_ENTROPY))
                add_margins(&margins, exact, &moved);
        }
    }
    double snr = fmin(decibels(margins), INFINITY);
    for (int i = 0; i < outputs; i++) {
        Parts parts = sums[i] ? part_sums_finish(scratch, sums[i], NULL) : (Parts){0};
        FOR_EACH (part, parts)
            snr = fmin(snr, fmin(decibels(part->fidelity), decibels(part->varying)));
    }
    arena_free(scratch);
    watcher_tell(search->testbed->watcher, "ranking", search->runs++,
                 min_int(search->most_runs + 2, 2 * search->all.list.count + 1));
    return (Stretch){first, end, fmin(pow(10, -snr / 10), MOST_NOISE)};
}

static Graph *graph_for(Search *search, Candidate candidate) {
    const Testbed *testbed = search->testbed;
    int *origins;
    const Graph *graph =
        graph_to_compare(search->arena, testbed->quantizer, search->samples.input_count,
                         samples_shapes(search->arena, &search->samples), &origins);
    search->origins = origins;
    return with_trained_weights(search->arena, candidate.trained, graph);
}

/* Of one run, on a full batch of the search's samples. */
static Switches list_switches(Arena *arena, Search *search, Candidate candidate) {
    const Graph *graph = graph_for(search, candidate);
    const int64_t *sizes = sizes_of_inputs(search->arena, graph, search->samples.input_count,
                                           samples_shapes(search->arena, &search->samples));
    return conversion_switches(arena, candidate.conversion,
                               graph_copy(search->arena, graph, sizes, NULL));
}

static void start_search(Arena *keep, Search *search, Candidate candidate, const double *errors) {
    Arena *arena = search->arena;
    const Testbed *testbed = search->testbed;
    int64_t batches, rows = rows_that_fit(arena, testbed->quantizer, &testbed->compile,
                                          &testbed->samples, &batches);
    search->samples = samples_fewer(arena, &testbed->samples, rows, 1);
    search->all = list_switches(keep, search, candidate);
    batches = min_int(MOST_KEPT_BATCHES * batches, ceil_div(MOST_SAMPLES, rows));
    batches = (int64_t)fmax(fmin((double)batches, round(WORK_A_RUN / search->all.work)), 1);
    bool must_begin = is_stream(arena, testbed->quantizer, &testbed->compile);
    search->samples = must_begin ? samples_fewer(arena, &testbed->samples, rows, batches)
                                 : samples_hardest(arena, &testbed->samples, errors, rows, batches,
                                                   testbed->compile.threads, &search->weights);
    search->most_runs =
        (int)fmax(fmin(WORK_IN_ALL / search->all.work / (double)batches, MOST_RUNS), LEAST_RUNS);
    int count = search->samples.input_count;
    search->graph =
        conversion_with_switches(candidate.conversion, graph_for(search, candidate), &search->all);
    CompileOptions compile = testbed->compile;
    compile.avoids_winograd = true; /* which would transform the weights in every run */
    search->runner = runner_for(arena, search->graph, &compile);
    search->switches = NEW_ARRAY(arena, bool, search->all.list.count);
    search->inputs = NEW_ARRAY(arena, Tensor, count + search->all.list.count);
    for (int i = 0; i < search->all.list.count; i++)
        search->inputs[count + i] = (Tensor){BOOL, .data = &search->switches[i]};
    try_stretch(search, 0, 0);
}

/* Noise adds up, so no layer costs more than a stretch that holds it. The costliest stretch is
 * halved again and again, and the switches of one that stays whole share its noise. */
Costs measure_costs(Arena *arena, const Testbed *testbed, Candidate candidate,
                    const Difference *difference, double negligible) {
    Search search = {arena_create(arena), .testbed = testbed};
    start_search(arena, &search, candidate, difference->errors);
    const Switches *all = &search.all;
    int inputs = 0;
    FOR_EACH (each, all->list)
        inputs += !each->of_weights;
    LIST(Stretch) stretches = {0};
    if (inputs)
        PUSH(search.arena, stretches, try_stretch(&search, 0, inputs));
    if (inputs < all->list.count)
        PUSH(search.arena, stretches, try_stretch(&search, inputs, all->list.count));
    /* A few samples tell the shares better than the sum. */
    double total = 0;
    FOR_EACH (each, stretches)
        total += each->noise;
    double factor = total > 0 ? fmin(pow(10, -least_snr(difference) / 10), MOST_NOISE) / total : 1;
    while (search.runs < search.most_runs) {
        Stretch *next = NULL;
        FOR_EACH (each, stretches)
            if (each->end - each->first > 1 &&
                each->noise > (next ? next->noise : negligible / factor))
                next = each;
        if (!next)
            break;
        Stretch whole = *next;
        int middle = (whole.first + whole.end) / 2;
        *next = try_stretch(&search, whole.first, middle);
        PUSH(search.arena, stretches, try_stretch(&search, middle, whole.end));
    }
    Costs costs = {0};
    costs.items = NEW_ARRAY(arena, Cost, all->list.count);
    FOR_EACH (each, all->list)
        costs.items[costs.count++].rounding = *each;
    FOR_EACH (stretch, stretches)
        for (int i = stretch->first; i < stretch->end; i++)
            costs.items[i].noise = factor * stretch->noise / (stretch->end - stretch->first);
    arena_free(search.arena);
    return costs;
}
