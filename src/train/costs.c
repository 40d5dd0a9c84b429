#include "train/costs.h"

#include "base/integer.h"
#include "train/compare.h"

#include <stdlib.h>
#include <string.h>

enum { SNR_SAMPLES = 32, MOST_BATCHES = 256, MOST_RUNS = 64 };

static void add_fidelity(Fidelity *fidelity, const Tensor *exact, const Tensor *rounded) {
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

int64_t measure_layers(Arena *arena, const Trial *trial, Candidate candidate,
                       LayerRecords records) {
    Arena *scratch = arena_create(arena);
    const Quantizer *quantizer = trial->quantizer;
    int64_t batches,
        rows = rows_that_fit(scratch, quantizer, &trial->compile, &trial->samples, &batches);
    Samples samples = samples_fewer(scratch, &trial->samples, rows, ceil_div(SNR_SAMPLES, rows));
    Graph *exact = with_trained_weights(scratch, candidate.trainer,
                                        graph_for_inputs(scratch, quantizer, samples.input_count,
                                                         samples_shapes(scratch, &samples)));
    Graph *rounded = conversion_apply(candidate.conversion, exact);
    quantizer_expose_results(quantizer, exact);
    quantizer_expose_results(quantizer, rounded);
    Runner *runners[] = {runner_for(scratch, exact, &trial->compile),
                         runner_for(scratch, rounded, &trial->compile)};
    Fidelity *fidelities = NEW_ARRAY(scratch, Fidelity, records.count);
    for (Feed *feed = feed_start(scratch, &samples, trial->compile.threads, NULL);
         feed_next(feed);) {
        const Tensor *expected = feed_run(feed, runners[0]), *found = feed_run(feed, runners[1]);
        for (int i = 0; i < records.count; i++)
            add_fidelity(&fidelities[i], &expected[i + 1], &found[i + 1]);
    }
    for (int i = 0; i < records.count; i++)
        records.items[i].result_snr = decibels(fidelities[i]);
    arena_free(scratch);
    return samples.count;
}

static int costlier_first(const void *left, const void *right) {
    const Cost *a = left, *b = right;
    return a->snr != b->snr ? (a->snr > b->snr) - (a->snr < b->snr) : strcmp(a->layer, b->layer);
}

void sort_costs(Costs costs) {
    if (costs.count)
        qsort(costs.items, (size_t)costs.count, sizeof *costs.items, costlier_first);
}

/* The layers from `first` up to, and not including, `end`; and the SNR with them alone rounded. */
typedef struct {
    int first, end;
    double snr;
} Stretch;

typedef struct {
    Arena *arena;
    const Trial *trial;
    Samples samples;
    const Graph *graph; /* which has a switch for each layer */
    const int *origins;
    LayerNames layers;
    Runner *runner;
    Tensor *inputs;
    bool *switches;
    LIST(Tensor *) expected; /* each batch's outputs with nothing rounded */
    int runs;
} Search;

static void keep_expected(Search *search, const Tensor *outputs) {
    int count = search->graph->outputs.count;
    Tensor *copies = arena_copy(search->arena, outputs, (size_t)count, sizeof *outputs);
    for (Tensor *copy = copies; copy < copies + count; copy++)
        copy->data = arena_copy(search->arena, copy->data, (size_t)tensor_bytes(copy), 1);
    PUSH(search->arena, search->expected, copies);
}

/* With an empty stretch, the first time. */
static Stretch try_stretch(Search *search, int first, int end) {
    Arena *scratch = arena_create(search->arena);
    int count = search->samples.input_count, outputs = search->graph->outputs.count;
    for (int i = 0; i < search->layers.count; i++)
        search->switches[i] = i >= first && i < end;
    PartSums **sums = start_part_sums(scratch, search->graph, search->origins);
    runner_reset(search->runner);
    Feed *feed = feed_start(scratch, &search->samples, search->trial->compile.threads, NULL);
    while (feed_next(feed)) {
        memcpy(search->inputs, feed_fill(feed), (size_t)count * sizeof(Tensor));
        if (!runner_takes(search->runner, search->graph->inputs.count, search->inputs))
            break;
        const Tensor *found = runner_run(search->runner, search->inputs);
        if (first == end)
            keep_expected(search, found);
        for (int i = 0; i < outputs; i++)
            if (sums[i])
                part_sums_add(sums[i], &search->expected.items[feed->batches - 1][i], &found[i],
                              NULL);
    }
    double snr = INFINITY;
    for (int i = 0; i < outputs; i++) {
        Parts parts = sums[i] ? part_sums_finish(scratch, sums[i], NULL) : (Parts){0};
        FOR_EACH (part, parts)
            snr = fmin(snr, fmin(decibels(part->fidelity), decibels(part->varying)));
    }
    arena_free(scratch);
    if (search->trial->show)
        search->trial->show(search->trial->context, "finding the layers that cost most",
                            search->runs, 0);
    search->runs++;
    return (Stretch){first, end, snr};
}

static void start_search(Search *search, Candidate candidate) {
    Arena *arena = search->arena;
    const Trial *trial = search->trial;
    int64_t batches,
        rows = rows_that_fit(arena, trial->quantizer, &trial->compile, &trial->samples, &batches);
    search->samples = samples_fewer(arena, &trial->samples, rows, min_int(batches, MOST_BATCHES));
    int count = search->samples.input_count, *origins;
    const Graph *graph = graph_to_compare(arena, trial->quantizer, count,
                                          samples_shapes(arena, &search->samples), &origins);
    search->origins = origins;
    search->graph = conversion_with_switches(candidate.conversion,
                                             with_trained_weights(arena, candidate.trainer, graph),
                                             &search->layers);
    CompileOptions compile = trial->compile;
    compile.avoids_winograd = true; /* which would transform the weights in every run */
    search->runner = runner_for(arena, search->graph, &compile);
    search->switches = NEW_ARRAY(arena, bool, search->layers.count);
    search->inputs = NEW_ARRAY(arena, Tensor, count + search->layers.count);
    for (int i = 0; i < search->layers.count; i++)
        search->inputs[count + i] = (Tensor){BOOL, .data = &search->switches[i]};
    try_stretch(search, 0, 0);
}

/* Noise adds up, so no layer costs more than a stretch that holds it. Halving the costliest stretch
 * therefore finds the layers in order. */
Costs find_costliest(Arena *arena, const Trial *trial, Candidate candidate, int wanted) {
    Search search = {arena_create(arena), .trial = trial};
    start_search(&search, candidate);
    LIST(Stretch) stretches = {0};
    PUSH(search.arena, stretches, try_stretch(&search, 0, search.layers.count));
    Costs costs = {0};
    while (stretches.count && costs.count < wanted) {
        /* Where the noise is spread evenly, the runs that are left go to the narrowest stretch. */
        bool hurries = search.runs > MOST_RUNS / 2;
        Stretch *next = stretches.items;
        FOR_EACH (each, stretches) {
            double spread =
                10 * log10((each->end - each->first) / (double)(next->end - next->first));
            next = each->snr + (hurries ? spread : 0) < next->snr ? each : next;
        }
        Stretch taken = *next;
        *next = stretches.items[--stretches.count];
        if (taken.snr == INFINITY || (costs.count && search.runs >= MOST_RUNS))
            break;
        int middle = (taken.first + taken.end) / 2;
        if (middle == taken.first) {
            PUSH(arena, costs, (Cost){string_copy(arena, search.layers.items[middle]), taken.snr});
            continue;
        }
        PUSH(search.arena, stretches, try_stretch(&search, taken.first, middle));
        PUSH(search.arena, stretches, try_stretch(&search, middle, taken.end));
    }
    arena_free(search.arena);
    sort_costs(costs);
    return costs;
}
