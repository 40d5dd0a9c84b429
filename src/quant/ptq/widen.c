/* Each rounding's noise is measured once, on a few samples. Since noise adds up, that foretells
 * which of them a model must give up to gain so many decibels. The model is then built and
 * compared, and if it still falls short, more are given up. */
#include "quant/ptq/widen.h"

#include "base/integer.h"
#include "graph/rewrite.h"
#include "quant/ptq/costs.h"
#include "quant/ptq/divergence.h"
#include "quant/ptq/judge.h"

#include <stdlib.h>

enum { QUICK_SAMPLES = 128, PATIENT_ROUNDS = 3, MOST_RANKINGS = 3 };

#define MARGIN 0.3 /* in decibels */
/* The share of the noise that is allowed, under which roundings are not told apart. */
#define NEGLIGIBLE 0.08
/* What 8 bits leave of the noise of 4. */
#define LEFT_AT_8_BITS (1.0 / 256)
/* What their full range leaves of the noise of weights that keep to short sums, and how much of the
 * time that it takes in float a layer then takes more. */
#define LEFT_AT_FULL_RANGE 0.25
#define PRICE_OF_FULL_RANGE 0.4
/* What the number of widened layers counts for, beside their shares of the work and of the bytes.
 */
#define PRICE_OF_ALL_LAYERS 0.2

/* The share of the weights that may go to float for an aim; and where that is too little, how many
 * times the noise that must stay is good enough. */
#define MOST_FLOAT_BYTES 0.25
#define NEAR_ENOUGH 1.5

/* A 4-bit language model's aim, in nats, and the share of its weights that may take 8 bits for it,
 * which makes it about a quarter larger. */
#define DIVERGENCE_AIM 0.03
#define MOST_WIDENED_BYTES (1.0 / 3)

/* One way to widen a layer. */
typedef struct {
    const Cost *cost;
    int bits; /* for weights */
    double noise, price;
    int place;
    bool is_taken, is_new;
} Step;

typedef struct {
    Arena *arena;
    const Testbed *testbed;
    Planner *planner;
    LIST(Step) steps;   /* the best bargains first */
    double float_bytes; /* of the steps that are taken */
    bool has_settled;   /* for less than the aim */
    Calibrated result;
} Search;

/* A plan, converted and compared. */
typedef struct {
    Arena *arena;
    const Conversion *conversion; /* NULL if it leaves nothing to quantize */
    Choice *plan;
    Testbed testbed; /* with the samples that it was compared on */
    const Difference *difference;
    double shortfall;
    int attempt;
} Round;

static int better_first(const void *left, const void *right) {
    const Step *a = left, *b = right;
    double lead = a->noise * b->price - b->noise * a->price;
    return lead != 0 ? (lead < 0) - (lead > 0) : a->place - b->place;
}

static void list_steps(Search *search, Costs costs) {
    const QuantOptions *options = quantizer_options(search->testbed->quantizer);
    search->steps.count = 0;
    double each = PRICE_OF_ALL_LAYERS / costs.count, growth = 8.0 / options->weight_bits;
    FOR_EACH (cost, costs) {
        const Switch *rounding = &cost->rounding;
        bool is_narrow = rounding->of_weights && rounding->weight_bits < 8;
        /* Float weights take a float input, and so does XNNPACK the other way round. */
        double to_float = each + rounding->work + 3 * growth * rounding->bytes;
        bool has_sets = rounding->of_weights && rounding->short_steps;
        double left = is_narrow ? LEFT_AT_8_BITS : has_sets ? LEFT_AT_FULL_RANGE : 1;
        if (left < 1)
            PUSH(search->arena, search->steps,
                 (Step){cost, 8, cost->noise * (1 - left),
                        .price = has_sets ? PRICE_OF_FULL_RANGE * (each + rounding->work)
                                          : each + rounding->bytes});
        PUSH(search->arena, search->steps,
             (Step){cost, FLOAT_BITS, cost->noise * left,
                    .price = rounding->of_weights || options->preset == PRESET_XNNPACK
                                 ? to_float
                                 : each + rounding->work});
    }
    for (int i = 0; i < search->steps.count; i++)
        search->steps.items[i].place = i;
    qsort(search->steps.items, (size_t)search->steps.count, sizeof(Step), better_first);
}

/* Rank 0 measures for all, so that they decide alike. */
static void rank_steps(Search *search, const Round *round) {
    const Testbed *testbed = &round->testbed;
    Ranks *ranks = testbed->compile.ranks;
    double allowed = pow(10, -(least_snr(round->difference) + round->shortfall) / 10);
    Costs costs = {0};
    if (ranks_leads(ranks)) {
        costs = measure_costs(search->arena, testbed, (Candidate){NULL, round->conversion},
                              round->difference, NEGLIGIBLE * fmin(allowed, 0.1));
    } else {
        Switches all = conversion_switches(
            search->arena, round->conversion,
            graph_copy(search->arena, quantizer_graph(testbed->quantizer), NULL, NULL));
        FOR_EACH (each, all.list)
            PUSH(search->arena, costs, (Cost){*each, 0});
    }
    FOR_EACH (cost, costs) {
        double numbers[] = {cost->noise, ranks_leads(ranks) ? cost->rounding.work : 0};
        ranks_reduce(ranks, REDUCE_SUM, numbers, COUNT_OF(numbers));
        cost->noise = numbers[0];
        cost->rounding.work = numbers[1];
    }
    list_steps(search, costs);
}

static bool is_pending(const Step *step) {
    return step->is_taken && step->is_new;
}

/* The share of the weights that it leaves in float. */
static double float_bytes(const Search *search, const Step *step) {
    const Switch *rounding = &step->cost->rounding;
    bool is_tied = quantizer_options(search->testbed->quantizer)->preset == PRESET_XNNPACK;
    return step->bits == FLOAT_BITS && (rounding->of_weights || is_tied) ? rounding->bytes : 0;
}

/* Takes the best bargains until they promise that gain, and then returns those that it can do
 * without. False if none was left. For an aim it takes only what it can afford, and if that falls
 * short it settles for coming near the noise that must stay. */
static bool take_steps(Search *search, double decibels, bool aims) {
    double left = 0, stuck = 0, spent = search->float_bytes;
    FOR_EACH (step, search->steps)
        left += step->is_taken ? 0 : step->noise;
    double wanted = left * pow(10, -decibels / 10);
    int taken = 0;
    FOR_EACH (step, search->steps) {
        step->is_new = !step->is_taken && (left > wanted || !taken || wanted == 0);
        if (step->is_new && aims && spent + float_bytes(search, step) > MOST_FLOAT_BYTES) {
            step->is_new = false;
            stuck += step->noise;
        }
        step->is_taken |= step->is_new;
        left -= step->is_new ? step->noise : 0;
        spent += step->is_new ? float_bytes(search, step) : 0;
        taken += step->is_new;
    }
    search->has_settled = left > wanted;
    wanted = search->has_settled ? fmax(left, NEAR_ENOUGH * stuck) : wanted;
    for (int i = search->steps.count - 1; i >= 0 && taken > 1 && wanted > 0; i--) {
        Step *step = &search->steps.items[i];
        if (!step->is_new || left + step->noise > wanted)
            continue;
        step->is_taken = false;
        left += step->noise;
        taken--;
    }
    FOR_EACH (step, search->steps)
        search->float_bytes += is_pending(step) ? float_bytes(search, step) : 0;
    return taken;
}

/* For XNNPACK a layer's weights keep their codes only if its input does. NULL for any other. */
static Step *step_tied_to(const Search *search, const Step *weights) {
    if (quantizer_options(search->testbed->quantizer)->preset != PRESET_XNNPACK)
        return NULL;
    FOR_EACH (step, search->steps)
        if (!step->cost->rounding.of_weights &&
            step->cost->rounding.layer == weights->cost->rounding.layer)
            return step;
    return NULL;
}

static bool was_taken(const Step *step) {
    return step && step->is_taken && !step->is_new;
}

/* Returns those new steps that would leave the quietest layer's weights in float. False if no
 * others are left. */
static bool spare_quietest(Search *search) {
    Step *spared[2] = {0};
    double least = INFINITY;
    FOR_EACH (step, search->steps) {
        if (!step->cost->rounding.of_weights || step->bits != FLOAT_BITS)
            continue;
        Step *tied = step_tied_to(search, step);
        double noise = step->noise + (tied ? tied->noise : 0);
        if (noise < least && !was_taken(step) && !was_taken(tied)) {
            least = noise;
            spared[0] = step;
            spared[1] = tied;
        }
    }
    for (int i = 0; i < COUNT_OF(spared) && spared[i]; i++)
        spared[i]->is_taken = false;
    bool has_others = false;
    FOR_EACH (step, search->steps)
        has_others |= is_pending(step);
    return spared[0] && has_others;
}

static Choice *with_new_steps(const Search *search, const Choice *old) {
    Arena *arena = search->arena;
    Choice *plan = planner_copy_plan(arena, search->planner, old);
    FOR_EACH (step, search->steps) {
        if (!is_pending(step))
            continue;
        const Switch *rounding = &step->cost->rounding;
        const char *what = !rounding->of_weights   ? "its input in 8 bits"
                           : step->bits != 8       ? "its weights in 8 bits"
                           : rounding->short_steps ? "its weights in the range for short sums"
                                                   : "its weights in 4 bits";
        const char *why = step->noise > 0
                              ? string_format(arena, "%s would alone leave an SNR of about %.0f dB",
                                              what, -10 * log10(step->noise))
                              : string_format(arena, "%s would not keep the bounds", what);
        planner_widen(search->planner, plan, rounding, step->bits, why);
    }
    return plan;
}

static Attempt describe(const Search *search, const Round *round) {
    Arena *scratch = arena_create(search->arena);
    const Graph *graph =
        graph_copy(scratch, quantizer_graph(search->testbed->quantizer), NULL, NULL);
    Attempt attempt = {.weight_bytes =
                           graph_weight_bytes(scratch, conversion_apply(round->conversion, graph)),
                       .snr = least_snr(round->difference),
                       .samples = round->difference->other.samples};
    LayerRecords records = conversion_records(scratch, round->conversion);
    FOR_EACH (record, records)
        attempt.widened += record->widened != NULL;
    Switches switches = conversion_switches(scratch, round->conversion, graph);
    FOR_EACH (each, switches.list)
        attempt.integer_work += each->of_weights ? 0 : each->work;
    arena_free(scratch);
    return attempt;
}

static void compare(Search *search, Round *round, const Testbed *testbed, bool aims) {
    round->testbed = *testbed;
    round->difference =
        compare_candidates(round->arena, testbed, 1, &(Candidate){NULL, round->conversion});
    search->result.attempts.items[round->attempt] = describe(search, round);
    round->shortfall = find_shortfall(round->arena, testbed, round->difference, aims);
    /* Ranks that each ran a whole stream may differ in the last bits. */
    ranks_reduce(testbed->compile.ranks, REDUCE_MAX, &round->shortfall, 1);
}

/* A model that misses its aim on a few samples is spared the rest. */
static Round try_plan(Search *search, Choice *plan, bool aims) {
    const Testbed *testbed = search->testbed;
    Round round = {arena_create(search->arena), .plan = plan,
                   .attempt = search->result.attempts.count};
    round.conversion = planner_convert(round.arena, search->planner, plan);
    if (!round.conversion)
        return round;
    PUSH(search->arena, search->result.attempts, (Attempt){0});
    if (aims && testbed->samples.dataset && testbed->samples.count > 2 * QUICK_SAMPLES) {
        Testbed quick = *testbed;
        quick.samples =
            samples_of_dataset(testbed->samples.dataset, testbed->samples.first, QUICK_SAMPLES,
                               testbed->samples.rows, testbed->samples.shuffle);
        compare(search, &round, &quick, aims);
    }
    if (round.shortfall <= MARGIN)
        compare(search, &round, testbed, aims);
    return round;
}

/* The result has no conversion if nothing helped. */
static Round widen(Search *search, const Round *first, bool aims) {
    Round round = *first;
    bool is_surprised = true;
    for (int count = 0, rankings = 0; round.conversion && round.shortfall > 0; count++) {
        if (is_surprised && rankings++ < MOST_RANKINGS)
            rank_steps(search, &round);
        double before = round.shortfall;
        double haste = count < PATIENT_ROUNDS ? MARGIN : 1 << min_int(count - PATIENT_ROUNDS, 16);
        if (!take_steps(search, before + haste, aims))
            return aims ? round : (Round){0};
        const Choice *old = round.plan;
        if (count)
            arena_free(round.arena);
        round = try_plan(search, with_new_steps(search, old), aims);
        /* Estimates and haste overshoot, which is no ground for a refusal. */
        if (!round.conversion && !aims && spare_quietest(search))
            round = try_plan(search, with_new_steps(search, old), aims);
        if (aims && search->has_settled)
            break;
        /* Then other samples are now the hardest, or noise had drowned out the differences. */
        is_surprised = round.shortfall > fmax(before / 2, 1);
    }
    return round;
}

/* ---- A language model's weights ---- */

/* Rank 0 measures for all. */
static Costs rank_widths(Search *search, const Round *round) {
    Arena *scratch = arena_create(search->arena);
    const Testbed *testbed = search->testbed;
    Switches narrow = conversion_width_switches(
        scratch, round->conversion,
        graph_copy(scratch, quantizer_graph(testbed->quantizer), NULL, NULL));
    Choice *plan = planner_copy_plan(scratch, search->planner, round->plan);
    FOR_EACH (each, narrow.list)
        planner_widen(search->planner, plan, each, 8, NULL);
    const Conversion *wide = planner_sketch(scratch, search->planner, plan);
    Costs measured = {0}, costs = {0};
    if (narrow.list.count && ranks_leads(testbed->compile.ranks))
        measured = measure_divergences(scratch, testbed, round->conversion, wide);
    FOR_EACH (each, narrow.list) {
        Cost cost = {*each, 0};
        FOR_EACH (own, measured)
            cost.noise += own->rounding.layer == each->layer ? own->noise : 0;
        ranks_reduce(testbed->compile.ranks, REDUCE_SUM, &cost.noise, 1);
        PUSH(search->arena, costs, cost);
    }
    arena_free(scratch);
    return costs;
}

/* Gives 8 bits to the weights that add the most divergence for their bytes. */
static Round spare_costliest_weights(Search *search, const Round *first) {
    Costs costs = rank_widths(search, first);
    Step *steps = NEW_ARRAY(search->arena, Step, costs.count);
    double all = 0, spent = 0;
    for (int i = 0; i < costs.count; i++) {
        const Cost *cost = &costs.items[i];
        steps[i] = (Step){cost, 8, cost->noise, cost->rounding.bytes, .place = i};
        all += cost->noise;
    }
    if (!(all > 0))
        return *first;
    qsort(steps, (size_t)costs.count, sizeof *steps, better_first);
    Choice *plan = planner_copy_plan(search->arena, search->planner, first->plan);
    double whole = first->difference->divergence, left = whole;
    for (const Step *step = steps; step < steps + costs.count && left > DIVERGENCE_AIM; step++) {
        if (step->noise == 0 || spent + step->price > MOST_WIDENED_BYTES)
            continue;
        spent += step->price;
        left -= step->noise / all * whole;
        planner_widen(search->planner, plan, &step->cost->rounding, 8,
                      string_format(search->arena,
                                    "its weights in 4 bits would add a divergence of about %.1g",
                                    step->noise / all * whole));
    }
    if (spent == 0)
        return *first;
    arena_free(first->arena);
    return try_plan(search, plan, true);
}

static void choose(Search *search, const Round *round) {
    search->result.conversion = round->conversion;
    search->result.difference = round->difference;
    search->result.attempts.items[round->attempt].is_chosen = true;
}

static _Noreturn void reject_all_float(void) {
    reject("there is nothing to quantize: every layer meets a mask or an infinity");
}

static void search_plans(Search *search) {
    bool aims = has_aim(search->testbed);
    Round first = try_plan(search, planner_first_plan(search->arena, search->planner), aims);
    if (!first.conversion)
        reject_all_float();
    ensure(first.difference || !aims);
    if (aims && quantizer_options(search->testbed->quantizer)->weight_bits < 8 &&
        first.difference->divergence > DIVERGENCE_AIM)
        first = spare_costliest_weights(search, &first);
    Round round = widen(search, &first, aims);
    if (aims && (!round.conversion || round.shortfall > 0)) { /* The bounds must still hold. */
        first = round.conversion ? round : first;
        compare(search, &first, search->testbed, false);
        round = widen(search, &first, false);
    }
    choose(search, round.conversion ? &round : &first);
}

Calibrated calibrated_model(Arena *arena, const Testbed *testbed, bool takes_histograms) {
    const Quantizer *quantizer = testbed->quantizer;
    const QuantOptions *options = quantizer_options(quantizer);
    if (options->method == METHOD_PLAIN)
        return (Calibrated){.conversion = conversion_create(
                                arena, quantizer,
                                graph_copy(arena, quantizer_graph(quantizer), NULL, NULL),
                                takes_histograms)};
    Search search = {arena, testbed,
                     .planner =
                         planner_create(arena, quantizer, &testbed->compile, testbed->watcher)};
    if (options->checks && options->widens && testbed->samples.count)
        search_plans(&search);
    else
        search.result.conversion =
            planner_convert(arena, search.planner, planner_first_plan(arena, search.planner));
    if (!search.result.conversion)
        reject_all_float();
    return search.result;
}
