#include "quant/ptq/judge.h"

#include "quant/ptq/costs.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The defaults. Less their mean, the scores of pretrained ResNets keep 11 to 16 dB at 8 bits, and
 * those of an EfficientNet that loses ten points keep 5. Sound 8-bit weights keep 30 or more. */
#define USUAL_MAX_DROP 2.0
#define USUAL_MIN_SNR 10.0
#define LEAST_VARYING_SNR 8.0
#define LEAST_WEIGHT_SNR 20.0
/* A regression's error may grow by that factor, or else by that share of the output's variance. */
#define MOST_ERROR_FACTOR 2.0
#define HARMLESS_ERROR 0.01
/* In nats: a language model's perplexity grows by about that share. */
#define MOST_DIVERGENCE 0.15
/* What widening aims at where no bound is given: each part's SNR, and that less its mean. */
#define AIM_AT_8_BITS 22.0
#define VARYING_AIM_AT_8_BITS 19.0
#define ALLOWANCE_AT_4_BITS 7.0
/* What is taken to be lacking where a fault has no measure in decibels. */
#define UNKNOWN_SHORTFALL 2.0
#define MOST_SHORTFALL 30.0
/* How many standard errors of a measurement may be chance. */
#define CHANCE 2.0

enum { LAYERS_NAMED = 3 };

static const char *spell(const Testbed *testbed, const char *flag, const char *option) {
    return testbed->names_flags ? flag : option;
}

static const char *unchecked(const Testbed *testbed) {
    return spell(testbed, "--no-check", "check=false");
}

static const QuantOptions *options_of(const Testbed *testbed) {
    return quantizer_options(testbed->quantizer);
}

void require_evidence(const Testbed *testbed) {
    const QuantOptions *options = options_of(testbed);
    if (!options->checks)
        return;
    if (!testbed->samples.count && !options->weights_only)
        reject("there are no samples to judge the quantized model by; %s writes it unjudged",
               unchecked(testbed));
    if (!testbed->samples.count && options->weight_bits < 8)
        reject("%d-bit weights ruin many models, and only data can tell: give some samples%s, or "
               "write it unjudged with %s",
               options->weight_bits, spell(testbed, " with --data", ""), unchecked(testbed));
    if (options->max_drop >= 0 && !testbed_has_labels(testbed, LOSS_CROSS_ENTROPY))
        reject("%s bounds the accuracy, which takes samples with classes for labels; %s needs none",
               spell(testbed, "--max-drop", "max_drop"), spell(testbed, "--min-snr", "min_snr"));
}

void require_findings(const Testbed *testbed, const Difference *difference) {
    if (difference->finds_nothing)
        reject("the float model finds nothing in the %" PRId64 " samples that are judged, so they "
               "cannot show that the quantized one still would: give samples that hold what it "
               "looks for, or write it unjudged with %s",
               testbed->samples.count, unchecked(testbed));
}

/* In points, as are the two below. */
static double drop_of(const Difference *difference) {
    /* Whole labels, so that a drop equal to its bound is not past it by rounding. */
    double lost =
        (difference->reference.accuracy - difference->other.accuracy) * difference->labels;
    return 100 * round(lost) / difference->labels;
}

/* Both models saw the same samples, so only those that one of them gets right leave doubt. */
static double doubt_of(double disputed, double labels) {
    return 100 * CHANCE * sqrt(disputed) / labels;
}

static double drop_bound(const QuantOptions *options) {
    return options->max_drop >= 0 ? options->max_drop : USUAL_MAX_DROP;
}

/* Whether labels show the first output to be good, however far it has moved. They show nothing if
 * the float model hardly beats a guess of the commonest class. */
static bool labels_vouch(const QuantOptions *options, const Difference *difference,
                         bool was_trained) {
    if (isnan(difference->labels) || options->min_snr >= 0)
        return false;
    double lead = 100 * (difference->reference.accuracy - difference->commonest);
    double drop = drop_of(difference);
    double doubt = was_trained || options->max_drop >= 0
                       ? 0
                       : doubt_of(difference->disputed + 1, difference->labels);
    return lead > doubt_of(difference->labels, difference->labels) && drop <= lead / 2 &&
           drop + doubt <= drop_bound(options);
}

/* How many of the first parts need no SNR. Training on a loss moves what the loss reads on purpose,
 * and has done no harm if that has not risen. A mean squared error is weighed part by part. */
static int parts_vouched_for(const Testbed *testbed, const Difference *difference,
                             bool was_trained) {
    const QuantOptions *options = options_of(testbed);
    bool has_learnt = was_trained && options->min_snr < 0 &&
                      !testbed_has_labels(testbed, LOSS_MSE) &&
                      difference->other.loss <= difference->reference.loss;
    if (has_learnt)
        return difference->read_parts;
    return labels_vouch(options, difference, was_trained) ? difference->first_parts : 0;
}

const Part *weakest_part(const Difference *difference) {
    const Part *weakest = difference->parts.items;
    FOR_EACH (part, difference->parts)
        weakest = part_snr(part) < part_snr(weakest) ? part : weakest;
    return weakest;
}

static const char *describe_snr(Arena *arena, double snr) {
    return snr > -INFINITY ? string_format(arena, "%.1f dB", snr) : "minus infinity";
}

static const char *find_noisy_part(Arena *arena, const Testbed *testbed,
                                   const Difference *difference, bool was_trained) {
    const QuantOptions *options = options_of(testbed);
    double bound = options->min_snr >= 0 ? options->min_snr : USUAL_MIN_SNR;
    bool has_targets = testbed_has_labels(testbed, LOSS_MSE);
    int vouched = parts_vouched_for(testbed, difference, was_trained);
    Part weakest = {.fidelity = {1, 0}}, flattest = {.varying = {1, 0}};
    for (int i = vouched; i < difference->parts.count; i++) {
        Part part = difference->parts.items[i];
        /* Training may move an output on purpose: then only what it adds to the error is noise. */
        if (was_trained && has_targets && options->min_snr < 0 && i < difference->first_parts &&
            !isinf(part.fidelity.noise)) {
            part.fidelity.noise = fmin(part.fidelity.noise, fmax(part.added_error, 0));
            part.varying.noise = fmin(part.varying.noise, part.fidelity.noise);
        }
        weakest = part_snr(&part) < part_snr(&weakest) ? part : weakest;
        flattest = decibels(part.varying) < decibels(flattest.varying) ? part : flattest;
    }
    if (isinf(weakest.fidelity.noise))
        return string_format(arena, "%s differs from the float model's in a NaN or an infinity",
                             weakest.name);
    if (part_snr(&weakest) < bound)
        return string_format(arena, "the SNR of %s is %s, and the least allowed is %g (%s)",
                             weakest.name, describe_snr(arena, part_snr(&weakest)), bound,
                             spell(testbed, "--min-snr", "min_snr"));
    if (bound >= USUAL_MIN_SNR && decibels(flattest.varying) < LEAST_VARYING_SNR)
        return string_format(arena,
                             "less its mean, the SNR of %s is %s, and the least allowed is %g "
                             "(unless %s is under %g)",
                             flattest.name, describe_snr(arena, decibels(flattest.varying)),
                             LEAST_VARYING_SNR, spell(testbed, "--min-snr", "min_snr"),
                             USUAL_MIN_SNR);
    if (!vouched && options->min_snr < 0 && difference->divergence > MOST_DIVERGENCE)
        return string_format(arena,
                             "the KL divergence of its predictions is %.2f, and the most allowed "
                             "is %g; %s would bound the SNR instead",
                             difference->divergence, MOST_DIVERGENCE,
                             spell(testbed, "--min-snr", "min_snr"));
    return NULL;
}

/* A model that fits its targets closely is spoilt by noise that is small beside its output. Targets
 * that it fits exactly are its own outputs, and tell no more than the SNR. */
static bool misses_targets(const Testbed *testbed, const Difference *difference) {
    double before = difference->reference.loss, after = difference->other.loss;
    if (!testbed_has_labels(testbed, LOSS_MSE) || options_of(testbed)->min_snr >= 0)
        return false;
    const Part *whole = difference->parts.items;
    return after > MOST_ERROR_FACTOR * before && before > 1e-6 * after &&
           whole->added_error > HARMLESS_ERROR * whole->varying.signal;
}

const char *find_fault(Arena *arena, const Testbed *testbed, const Difference *difference,
                       bool was_trained) {
    const QuantOptions *options = options_of(testbed);
    /* A bound that the user set is kept to the letter. */
    double doubt = options->max_drop >= 0 ? 0 : doubt_of(difference->disputed, difference->labels);
    if (drop_of(difference) - doubt > drop_bound(options))
        return string_format(arena,
                             "accuracy falls from %.2f%% to %.2f%%, and the most allowed is %g "
                             "points (%s)",
                             100 * difference->reference.accuracy, 100 * difference->other.accuracy,
                             drop_bound(options), spell(testbed, "--max-drop", "max_drop"));
    if (misses_targets(testbed, difference))
        return string_format(
            arena, "the mean squared error rises from %.4g to %.4g; %s would bound the SNR instead",
            difference->reference.loss, difference->other.loss,
            spell(testbed, "--min-snr", "min_snr"));
    bool has_signal = false;
    FOR_EACH (part, difference->parts)
        has_signal |= part->fidelity.signal > 0;
    if (!has_signal)
        return "the float model's outputs hold no number but zero, so nothing can be compared";
    return find_noisy_part(arena, testbed, difference, was_trained);
}

bool has_aim(const Testbed *testbed) {
    return options_of(testbed)->min_snr < 0 && options_of(testbed)->max_drop < 0;
}

double find_shortfall(Arena *arena, const Testbed *testbed, const Difference *difference,
                      bool aims) {
    const QuantOptions *options = options_of(testbed);
    double allowance = options->weight_bits < 8 ? ALLOWANCE_AT_4_BITS : 0;
    double least = aims                    ? AIM_AT_8_BITS - allowance
                   : options->min_snr >= 0 ? options->min_snr
                                           : USUAL_MIN_SNR;
    double least_varying = aims                     ? VARYING_AIM_AT_8_BITS - allowance
                           : least >= USUAL_MIN_SNR ? LEAST_VARYING_SNR
                                                    : -INFINITY;
    int vouched = aims ? 0 : parts_vouched_for(testbed, difference, false);
    double shortfall = 0;
    for (const Part *part = difference->parts.items + vouched;
         part < difference->parts.items + difference->parts.count; part++)
        shortfall =
            fmax(shortfall, fmax(least - part_snr(part), least_varying - decibels(part->varying)));
    if (!vouched && options->min_snr < 0)
        shortfall = fmax(shortfall, 10 * log10(difference->divergence / MOST_DIVERGENCE));
    if (shortfall <= 0 && find_fault(arena, testbed, difference, false))
        return UNKNOWN_SHORTFALL;
    return fmin(shortfall, MOST_SHORTFALL);
}

bool prefers_calibration(Arena *arena, const Testbed *testbed, const Difference *trained,
                         const Difference *calibrated) {
    bool trained_fails = find_fault(arena, testbed, trained, true);
    if (trained_fails != (find_fault(arena, testbed, calibrated, false) != NULL))
        return trained_fails;
    if (isnan(calibrated->other.loss))
        return trained->parts.count &&
               part_snr(weakest_part(calibrated)) > part_snr(weakest_part(trained));
    double lead = drop_of(trained) - drop_of(calibrated); /* NaN without classes */
    if (lead > doubt_of(trained->disputed + calibrated->disputed, trained->labels))
        return true;
    return calibrated->other.loss < trained->other.loss && !(lead < 0);
}

/* A layer, and the SNR that it alone leaves. */
typedef struct {
    const char *name;
    double snr;
} Culprit;

typedef LIST(Culprit) Culprits;

static int worse_first(const void *left, const void *right) {
    const Culprit *a = left, *b = right;
    return a->snr != b->snr ? (a->snr > b->snr) - (a->snr < b->snr) : strcmp(a->name, b->name);
}

static void add_worst(Text *text, Culprits culprits) {
    if (culprits.count)
        qsort(culprits.items, (size_t)culprits.count, sizeof(Culprit), worse_first);
    for (int i = 0; i < culprits.count && i < LAYERS_NAMED; i++)
        text_add(text, "%s'%.300s' (%s)", i ? ", " : "",
                 string_printable(text->arena, culprits.items[i].name),
                 describe_snr(text->arena, culprits.items[i].snr));
}

typedef struct {
    Arena *arena;
    const Testbed *testbed;
    Candidate candidate;
    const Difference *difference;
    Culprits culprits;
} Ranking;

static void rank_layers(void *argument) {
    static const double NEGLIGIBLE = 1e-4;
    Ranking *ranking = argument;
    Arena *arena = ranking->arena;
    Costs costs =
        measure_costs(arena, ranking->testbed, ranking->candidate, ranking->difference, NEGLIGIBLE);
    Map sums = map_start(arena);
    FOR_EACH (cost, costs) {
        Cost *first = map_get(&sums, cost->rounding.name);
        if (first)
            first->noise += cost->noise;
        else
            map_put(&sums, cost->rounding.name, cost);
    }
    FOR_EACH (cost, costs)
        if (cost == map_get(&sums, cost->rounding.name) && cost->noise > 0)
            PUSH(arena, ranking->culprits,
                 (Culprit){cost->rounding.name, -10 * log10(cost->noise)});
}

static void add_advice(Text *text, const Testbed *testbed, bool has_trained) {
    const QuantOptions *options = options_of(testbed);
    if (options->method != METHOD_PLAIN && options->widens && testbed->samples.count) {
        text_add(text,
                 "\nno widening of layers keeps the bounds, short of leaving them all in float; %s "
                 "writes "
                 "it as it is",
                 unchecked(testbed));
        return;
    }
    text_add(text, "\nleave such layers in float with %s", spell(testbed, "--skip", "skip"));
    if (options->weight_bits < 8)
        text_add(text, ", or take 8 bits");
    else if (options->per_tensor)
        text_add(text, ", or leave out %s", spell(testbed, "--per-tensor", "per_tensor"));
    else if (!options->weights_only)
        text_add(text, ", or all activations with %s",
                 spell(testbed, "--weights-only", "weights_only"));
    if (has_trained)
        text_add(text, ", or train for longer or at another rate");
    else if (testbed->samples.count)
        text_add(text, ", or train%s", spell(testbed, " with --epochs", ""));
    else
        text_add(text, ", or give samples to judge by%s", spell(testbed, " with --data", ""));
    text_add(text, "; %s writes it as it is", unchecked(testbed));
}

void refuse_candidate(Arena *arena, const Testbed *testbed, Candidate candidate,
                      const Difference *difference, const char *fault, bool has_trained) {
    if (!ranks_leads(testbed->compile.ranks))
        ranks_meet(testbed->compile.ranks); /* rank 0 ends the job, once it has more to say */
    Text text = text_start(arena);
    text_add(&text, "quantizing loses too much, so nothing is written\non %" PRId64 " sample%s, %s",
             testbed->samples.count, testbed->samples.count == 1 ? "" : "s", fault);
    Ranking ranking = {arena, testbed, candidate, difference, {0}};
    Error error;
    if (!accepts(rank_layers, &ranking, &error))
        text_add(&text, "\nthe layers are not ranked: %.500s", error_cause(&error));
    if (ranking.culprits.count)
        text_add(&text, "\nthese layers cost most (the least SNR with only that one rounded): ");
    add_worst(&text, ranking.culprits);
    add_advice(&text, testbed, has_trained);
    reject("%s", text.chars);
}

void require_sound_weights(Arena *arena, const Testbed *testbed, LayerRecords records) {
    const QuantOptions *options = options_of(testbed);
    double bound = options->min_snr >= 0 ? options->min_snr : LEAST_WEIGHT_SNR;
    Culprits costs = {0};
    FOR_EACH (record, records)
        if (record->weight_snr < bound)
            PUSH(arena, costs, (Culprit){record->name, record->weight_snr});
    if (!costs.count)
        return;
    Text text = text_start(arena);
    text_add(&text,
             "quantizing loses too much, so nothing is written\nthe SNR of the weights is under %g "
             "dB (%s) in %d layer%s: ",
             bound, spell(testbed, "--min-snr", "min_snr"), costs.count,
             costs.count == 1 ? "" : "s");
    add_worst(&text, costs);
    add_advice(&text, testbed, false);
    reject("%s", text.chars);
}
