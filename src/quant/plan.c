#include "quant/plan.h"

#include "graph/counts.h"
#include "quant/balance.h"
#include "quant/conversion.h"
#include "quant/groups.h"
#include "quant/round.h"
#include "quant/sets.h"
#include "quant/values.h"

/* A mask lies this far below zero at least, and so many times farther than the values beside it. */
#define MASK_DEPTH 1e4
#define MASK_FACTOR 100.0
/* Operands that share a scale lose four bits if their ranges are so far apart. */
#define MOST_MISMATCH 16.0
/* Finding a token's scale takes a pass over it. */
#define LEAST_TOKEN_GAIN 1.4
/* The range of fewer selected rows says little of the next. */
#define LEAST_ROWS 8

struct Planner {
    Arena *arena;
    const Quantizer *observer;
    const Statistics *statistics;
    const Graph *graph; /* a copy of the observer's */
    Ranks *ranks;
    Gemm *gemm;
    Watcher watcher;
    Tensor **balances; /* by tensor, or NULL until it is chosen */
    Map rounded;
};

Planner *planner_create(Arena *arena, const Quantizer *quantizer, const CompileOptions *compile,
                        Watcher watcher) {
    Planner *planner = NEW(arena, Planner);
    *planner = (Planner){arena,
                         quantizer,
                         quantizer->statistics,
                         graph_copy(arena, quantizer->graph, NULL, NULL),
                         compile->ranks,
                         gemm_create(arena, compile),
                         watcher,
                         NEW_ARRAY(arena, Tensor *, quantizer->own->nodes.count),
                         map_start(arena)};
    return planner;
}

/* ---- Plans ---- */

static void widen_weights(const Planner *planner, Choice *plan, int first, int bits,
                          const char *why) {
    for (int id = first; id < planner->observer->own->nodes.count; id++) {
        const QParams *qparams = weight_qparams_of(planner->observer, id);
        if (qparams && qparams->reader == first && plan[id].weight_bits < bits)
            plan[id] = (Choice){bits, plan[id].float_input, .why = why};
    }
}

void planner_widen(const Planner *planner, Choice *plan, const Switch *which, int bits,
                   const char *why) {
    const QParams *qparams = weight_qparams_of(planner->observer, which->layer);
    if (which->of_weights) {
        widen_weights(planner, plan, qparams->reader, bits, why);
        return;
    }
    plan[which->layer].float_input = true;
    plan[which->layer].short_steps = 0;
    plan[which->layer].why =
        plan[which->layer].weight_bits == FLOAT_BITS ? plan[which->layer].why : why;
    /* XNNPACK has no operator for codes of weights alone. */
    if (qparams && planner->observer->options.preset == PRESET_XNNPACK)
        widen_weights(planner, plan, qparams->reader, FLOAT_BITS, why);
}

typedef struct {
    const Planner *planner;
    Choice *plan;
    double *narrowest, *widest; /* by layer: of its operands' ranges */
} Screening;

static void keep_in_float(const Screening *screening, int layer, const char *why) {
    planner_widen(screening->planner, screening->plan, &(Switch){.layer = layer}, 0, why);
}

static void screen_point(void *context, const Point *point, const Node *reader) {
    const Screening *screening = context;
    const Spread *spread = screening->planner->statistics->spread_of[point->tensor];
    double low, high;
    observed_range(spread, &low, &high);
    if (spread->count < LEAST_ROWS &&
        is_sized_by_data(own_node(screening->planner->observer, point->tensor)))
        keep_in_float(screening, point->owner, "calibration selects too few rows for it");
    else if (isinf(high - low))
        keep_in_float(screening, point->owner, "it meets infinities, as in padding or a mask");
    else if (low < -MASK_DEPTH && low < -MASK_FACTOR * high)
        keep_in_float(screening, point->owner, "it meets a mask, far below its other values");
    if (!reader || reader->op != OP_concat || high == low)
        return;
    double *narrowest = &screening->narrowest[reader->id], *widest = &screening->widest[reader->id];
    *narrowest = *narrowest > 0 ? fmin(*narrowest, high - low) : high - low;
    *widest = fmax(*widest, high - low);
    if (*widest > MOST_MISMATCH * *narrowest && !screening->plan[reader->id].why)
        keep_in_float(screening, reader->id, "its operands' ranges are too unlike for one scale");
}

Choice *planner_first_plan(Arena *arena, const Planner *planner) {
    int count = planner->observer->own->nodes.count;
    Screening screening = {planner, NEW_ARRAY(arena, Choice, count),
                           NEW_ARRAY(arena, double, count), NEW_ARRAY(arena, double, count)};
    for (int id = 0; id < count; id++)
        screening.plan[id].short_steps = useful_short_steps(planner->observer, id);
    visit_points(planner->observer, screen_point, &screening);
    return screening.plan;
}

Choice *planner_copy_plan(Arena *arena, const Planner *planner, const Choice *plan) {
    return arena_copy(arena, plan, (size_t)planner->observer->own->nodes.count, sizeof *plan);
}

/* ---- Activations ---- */

/* That of its own tensors, within what the observer has chosen for those that they were joined to.
 */
static void take_range(const Planner *planner, QParams *qparams, const Readers *readers) {
    double ends[] = {0, 0};
    FOR_EACH (tensor, readers->tensors) {
        const Spread *spread = planner->statistics->spread_of[*tensor];
        double low, high;
        if (qparams->balance.data)
            balanced_range(spread, &qparams->balance, &low, &high);
        else
            observed_range(spread, &low, &high);
        if (!qparams->balance.data && !spread->qparams->is_unbounded) {
            low = fmax(low, tensor_get(&spread->qparams->ends[0], 0));
            high = fmin(high, tensor_get(&spread->qparams->ends[1], 0));
        }
        ends[0] = fmin(ends[0], low);
        ends[1] = fmax(ends[1], high);
    }
    for (int end = 0; end < 2; end++)
        tensor_set(&qparams->ends[end], 0, ends[end]);
}

static void settle_activation(Planner *planner, Quantizer *quantizer, QParams *qparams,
                              const Readers *readers) {
    if (readers->can_group) { /* which leaves a balance nothing to gain */
        set_input_group(qparams, quantizer->input_group);
        return;
    }
    int tensor = readers->tensors.items[0];
    const Spread *spread = planner->statistics->spread_of[tensor];
    double gain = readers->can_scale_tokens ? gain_of_tokens(spread) : 0;
    bool per_token = gain >= LEAST_TOKEN_GAIN;
    Tensor **balance = &planner->balances[tensor];
    if (readers->can_balance && !*balance) {
        Tensor chosen = choose_balance(planner->arena, quantizer, planner->graph, readers, spread,
                                       per_token ? gain : 1);
        *balance = arena_copy(planner->arena, &chosen, 1, sizeof chosen);
    }
    if (readers->can_balance && (*balance)->data)
        set_balance(quantizer, qparams, readers, spread, **balance);
    if (per_token)
        set_per_token(qparams);
    else
        take_range(planner, qparams, readers);
}

/* ---- Weights ---- */

static const Moments *moments_for(const Planner *planner, const QParams *qparams) {
    const Moments *moments =
        qparams->product == NO_NODE ? NULL : planner->statistics->moments_of[qparams->product];
    return moments && moments->products && moments->rows > 0 ? moments : NULL;
}

/* What calibration has rounded already, or NULL. A layer that is widened later needs no GPTQ. */
static const RoundedWeight *rounded_early(const Planner *planner, const QParams *qparams) {
    const RoundedWeight **early = planner->statistics->rounded_early;
    const QParams *first =
        qparams->product == NO_NODE ? NULL : weight_qparams_of(planner->observer, qparams->product);
    return early && first && first->bits == qparams->bits && !qparams->input ? early[first->index]
                                                                             : NULL;
}

static void share_rounded(const Planner *planner, RoundedWeight *rounded) {
    double numbers[] = {rounded->low, rounded->high, rounded->fidelity.signal,
                        rounded->fidelity.noise};
    ranks_reduce(planner->ranks, REDUCE_SUM, numbers, COUNT_OF(numbers));
    rounded->low = numbers[0];
    rounded->high = numbers[1];
    rounded->fidelity = (Fidelity){numbers[2], numbers[3]};
    Tensor *tensors[] = {&rounded->codes.bytes, &rounded->scales, &rounded->shift};
    for (int i = 0; i < COUNT_OF(tensors); i++)
        if (tensors[i]->data)
            sum_over_ranks(planner->arena, planner->ranks, tensors[i]);
}

/* Where the planner keeps the weight once it is rounded. */
static void **slot_of(Planner *planner, const QParams *qparams) {
    int key[] = {qparams->source, qparams->reader, qparams->bits, qparams->input != NULL,
                 qparams->short_steps};
    return map_slot(&planner->rounded, key, sizeof key);
}

static void find_rounded(Planner *planner, Quantizer *quantizer) {
    FOR_EACH (each, quantizer->qparams) {
        QParams *qparams = *each;
        if (!is_for_weight(qparams))
            continue;
        const RoundedWeight *early = rounded_early(planner, qparams);
        qparams->rounded = early ? early : *slot_of(planner, qparams);
    }
}

/* Ranks take the weights in turn, and leave zeros for the others' until all are added up. */
static void round_weights(Planner *planner, Quantizer *quantizer) {
    Arena *scratch = arena_create(planner->arena);
    QParams **new = NEW_ARRAY(scratch, QParams *, quantizer->qparams.count);
    int count = 0;
    FOR_EACH (each, quantizer->qparams) {
        QParams *qparams = *each;
        if (!is_for_weight(qparams) || qparams->rounded)
            continue;
        void **known = slot_of(planner, qparams);
        if (!*known) {
            *known =
                rounded_create(planner->arena, quantizer, qparams, moments_for(planner, qparams));
            new[count++] = qparams;
        }
        qparams->rounded = *known;
    }
    for (int i = ranks_own(planner->ranks); i < count; i += ranks_count(planner->ranks)) {
        watcher_tell(planner->watcher, "rounding", i, count);
        Arena *step = arena_create(scratch);
        const QParams *qparams = new[i];
        Tensor weight = weight_to_round(step, quantizer, planner->graph, qparams);
        round_weight(step, planner->gemm, qparams, &weight, moments_for(planner, qparams),
                     (RoundedWeight *)qparams->rounded);
        arena_free(step);
    }
    for (int i = 0; planner->ranks && i < count; i++)
        share_rounded(planner, (RoundedWeight *)new[i]->rounded);
    arena_free(scratch);
}

/* With its activations settled, and those weights that have been rounded; or NULL. */
static Quantizer *quantizer_for(Arena *arena, Planner *planner, const Choice *plan) {
    Quantizer *quantizer = quantizer_with_plan(arena, planner->observer, plan);
    if (!quantizer->qparams.count)
        return NULL;
    Arena *scratch = arena_create(arena);
    const Readers *readers = find_readers(scratch, quantizer, planner->statistics);
    FOR_EACH (qparams, quantizer->qparams)
        if (!is_for_weight(*qparams))
            settle_activation(planner, quantizer, *qparams, &readers[(*qparams)->index]);
    arena_free(scratch);
    find_rounded(planner, quantizer);
    return quantizer;
}

const Conversion *planner_convert(Arena *arena, Planner *planner, const Choice *plan) {
    Quantizer *quantizer = quantizer_for(arena, planner, plan);
    if (!quantizer)
        return NULL;
    round_weights(planner, quantizer);
    return conversion_create(arena, quantizer, planner->graph, false);
}

const Conversion *planner_sketch(Arena *arena, Planner *planner, const Choice *plan) {
    Quantizer *quantizer = quantizer_for(arena, planner, plan);
    return quantizer ? conversion_sketch(arena, quantizer, planner->graph) : NULL;
}
