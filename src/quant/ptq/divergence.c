#include "quant/ptq/divergence.h"

#include "base/integer.h"

#include <ctype.h>
#include <string.h>

/* A softmax costs much, so only some of each batch's tokens are compared. */
enum { TOKENS_A_BATCH = 128 };
enum { RANKED_TOKENS = 512, MOST_RUNS = 32 };

static double highest_of(const Tensor *scores, int64_t first, int64_t end) {
    double highest = -INFINITY;
    for (int64_t i = first; i < end; i++)
        highest = tensor_get(scores, i) > highest ? tensor_get(scores, i) : highest;
    return highest;
}

static double token_divergence(const Tensor *exact, const Tensor *found, int64_t first,
                               int64_t end) {
    double peaks[] = {highest_of(exact, first, end), highest_of(found, first, end)};
    double totals[] = {0, 0}, gap = 0;
    for (int64_t i = first; i < end; i++) {
        double p = tensor_get(exact, i) - peaks[0], q = tensor_get(found, i) - peaks[1];
        double weight = expf((float)p);
        totals[0] += weight;
        totals[1] += expf((float)q);
        gap += isinf(p) ? 0 : weight * (p - q);
    }
    return gap / totals[0] + log(totals[1] / totals[0]);
}

void divergence_add(Divergence *divergence, const Tensor *exact, const Tensor *found) {
    ensure(exact);
    int64_t words = exact->shape[exact->rank - 1], tokens = tensor_count(exact) / words;
    /* An odd step, since lengths are mostly even and a sequence's first token is unlike the rest.
     */
    for (int64_t token = 0; token < tokens; token += tokens / TOKENS_A_BATCH | 1) {
        double own = token_divergence(exact, found, token * words, (token + 1) * words);
        divergence->sum += isnan(own) ? 0 : own;
        divergence->tokens++;
    }
}

/* ---- Ranking ---- */

/* The switches from `first` up to `end`, and the nats that they add together. */
typedef struct {
    int first, end;
    double nats;
} Stretch;

typedef struct {
    Arena *arena;
    const Testbed *testbed;
    Samples samples;
    Switches all; /* those of one role side by side */
    int output;   /* that has the scores */
    LIST(Tensor) expected;
    Runner *runner;
    bool *switches;
    int runs;
} Search;

/* The same layer of each block, as "layers.3.mlp.up" and "layers.12.mlp.up" are. */
static bool have_one_role(const char *a, const char *b) {
    for (;; a++, b++) {
        while (isdigit((unsigned char)*a))
            a++;
        while (isdigit((unsigned char)*b))
            b++;
        if (*a != *b || !*a)
            return *a == *b;
    }
}

/* Roles differ far more than blocks do, so the first stretches are theirs. */
static Switches by_roles(Arena *arena, Switches given) {
    Switches sorted = {.work = given.work};
    bool *is_placed = NEW_ARRAY(arena, bool, given.list.count);
    for (int first = 0; first < given.list.count; first++) {
        int end = is_placed[first] ? first : given.list.count;
        for (int i = first; i < end; i++) {
            if (is_placed[i] ||
                !have_one_role(given.list.items[first].name, given.list.items[i].name))
                continue;
            is_placed[i] = true;
            PUSH(arena, sorted.list, given.list.items[i]);
        }
    }
    return sorted;
}

static void keep_expected(Search *search, const Graph *graph) {
    const Testbed *testbed = search->testbed;
    Arena *scratch = arena_create(search->arena);
    Cuts cuts = testbed_cuts(scratch, testbed, &search->samples, graph, false);
    for (Relay *relay = relay_start(scratch, cuts); relay_open(relay); relay_close(relay)) {
        Runner *runner = runner_for(relay->segment_arena, relay->segment.graph, &testbed->compile);
        for (BatchIterator *iterator = iterator_start(relay->segment_arena, &search->samples,
                                                      testbed->compile.threads, NULL);
             iterator_next(iterator);) {
            iterator_fill(iterator);
            const Tensor *outputs = relay_run(relay, runner, iterator);
            if (!relay_is_last(relay))
                continue;
            Tensor scores = outputs[search->output];
            scores.data = arena_copy(search->arena, scores.data, (size_t)tensor_bytes(&scores), 1);
            PUSH(search->arena, search->expected, scores);
        }
    }
    arena_free(scratch);
}

/* With those weights in 4 bits, and the others in 8. */
static double try_narrow(Search *search, int first, int end) {
    Arena *scratch = arena_create(search->arena);
    int count = search->samples.input_count, switches = search->all.list.count;
    Tensor *inputs = NEW_ARRAY(scratch, Tensor, count + switches);
    for (int i = 0; i < switches; i++) {
        search->switches[i] = i >= first && i < end;
        inputs[count + i] = (Tensor){BOOL, .data = &search->switches[i]};
    }
    Divergence divergence = {0};
    runner_reset(search->runner);
    for (BatchIterator *iterator =
             iterator_start(scratch, &search->samples, search->testbed->compile.threads, NULL);
         iterator_next(iterator);) {
        memcpy(inputs, iterator_fill(iterator), (size_t)count * sizeof *inputs);
        divergence_add(&divergence, &search->expected.items[iterator->batches - 1],
                       &runner_run(search->runner, inputs)[search->output]);
    }
    arena_free(scratch);
    watcher_tell(search->testbed->watcher, "ranking", search->runs++, MOST_RUNS);
    return divergence.sum / divergence.tokens;
}

static void start_search(Search *search, const Conversion *narrow, const Conversion *wide) {
    Arena *arena = search->arena;
    const Testbed *testbed = search->testbed;
    const Tensor *first = samples_shapes(arena, &testbed->samples);
    int64_t rows = rows_that_fit(arena, testbed->quantizer, &testbed->compile, &testbed->samples,
                                 &(int64_t){0});
    int64_t tokens = max_int(tensor_count(first) / max_int(first->shape[0], 1) * rows, 1);
    search->samples =
        samples_fewer(arena, &testbed->samples, rows, ceil_div(RANKED_TOKENS, tokens));
    int *origins;
    Graph *graph = graph_to_compare(arena, testbed->quantizer, search->samples.input_count,
                                    samples_shapes(arena, &search->samples), &origins);
    search->output = output_of_predictions(graph, origins);
    search->all = by_roles(arena, conversion_width_switches(arena, narrow, graph));
    keep_expected(search, graph);
    search->runner = runner_for(arena, conversion_with_widths(narrow, wide, graph, &search->all),
                                &testbed->compile);
    return_freed_memory();
    search->switches = NEW_ARRAY(arena, bool, search->all.list.count);
}

/* Divergences add up. The costliest stretch is halved again and again, and one run serves both
 * halves. */
Costs measure_divergences(Arena *arena, const Testbed *testbed, const Conversion *narrow,
                          const Conversion *wide) {
    Search search = {arena_create(arena), .testbed = testbed};
    start_search(&search, narrow, wide);
    const Switch *all = search.all.list.items;
    int count = search.all.list.count;
    double floor = try_narrow(&search, 0, 0);
    LIST(Stretch) stretches = {0};
    for (int first = 0, end = 1; end <= count; end++) {
        if (end < count &&
            (have_one_role(all[first].name, all[end].name) || search.runs >= MOST_RUNS / 2))
            continue;
        PUSH(search.arena, stretches,
             (Stretch){first, end, fmax(try_narrow(&search, first, end) - floor, 0)});
        first = end;
    }
    while (search.runs < MOST_RUNS) {
        Stretch *next = NULL;
        FOR_EACH (each, stretches)
            if (each->end - each->first > 1 && (!next || each->nats > next->nats))
                next = each;
        if (!next)
            break;
        Stretch whole = *next;
        int middle = (whole.first + whole.end) / 2;
        double nats = fmin(fmax(try_narrow(&search, whole.first, middle) - floor, 0), whole.nats);
        *next = (Stretch){whole.first, middle, nats};
        PUSH(search.arena, stretches, (Stretch){middle, whole.end, whole.nats - nats});
    }
    Costs costs = {0};
    FOR_EACH (stretch, stretches)
        for (int i = stretch->first; i < stretch->end; i++)
            PUSH(arena, costs, (Cost){all[i], stretch->nats / (stretch->end - stretch->first)});
    arena_free(search.arena);
    return costs;
}
