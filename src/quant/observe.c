/* Calibration: the float model gives up its activations, and the observers take them in. */
#include "quant/annotation.h"

#include "graph/build.h"
#include "quant/statistics.h"
#include "quant/values.h"

#include <math.h>

typedef struct {
    Applier applier;
    LIST(Port) tensors;
    LIST(int) qparams;
    Readings *readings;
} Prober;

static Node *collect(Applier *applier, Point point, Node *x) {
    Prober *prober = (Prober *)applier;
    if (!point.is_rounded) {
        PUSH(x->graph->arena, prober->tensors, (Port){point.qparams->name, widened(x)});
        PUSH(x->graph->arena, prober->qparams, point.qparams->index);
    }
    const Statistics *statistics = applier->quantizer->statistics;
    if (statistics)
        readings_add_spread(prober->readings, statistics->spread_of[point.tensor], x);
    return x;
}

static Node *collect_moments(Applier *applier, int id, const Node *old, Node **inputs) {
    const Statistics *statistics = applier->quantizer->statistics;
    Moments *moments = statistics ? statistics->moments_of[id] : NULL;
    if (moments && moments->layer == id)
        readings_add_moments(((Prober *)applier)->readings, moments, old, inputs[0]);
    return NULL;
}

Probe quantizer_probe(const Quantizer *quantizer, const Graph *graph, int64_t samples) {
    Actions actions = {collect, .rebuild = collect_moments};
    Prober prober = {{quantizer, .actions = &actions},
                     .readings = readings_start(graph->arena, samples)};
    Graph *probe = apply_annotations(&prober.applier, graph);
    probe->outputs.count = 0;
    FOR_EACH (tensor, prober.tensors)
        graph_add_output(probe, tensor->name, tensor->node);
    readings_expose(prober.readings, probe);
    return (Probe){probe, prober.tensors.count, prober.qparams.items, prober.readings};
}

static void observe_range(const Quantizer *quantizer, QParams *qparams, Extremes seen) {
    float *low = qparams->ends[0].data, *high = qparams->ends[1].data;
    /* A stream's state starts as zeros, from which an average would take hundreds of batches. */
    bool has_begun = *low <= *high && (*low != 0 || *high != 0);
    if (quantizer->options.observer == OBSERVER_MOVING_AVERAGE && has_begun) {
        *low += AVERAGING_RATE * (seen.low - *low);
        *high += AVERAGING_RATE * (seen.high - *high);
    } else {
        *low = fminf(*low, seen.low);
        *high = fmaxf(*high, seen.high);
    }
}

typedef struct {
    const Quantizer *quantizer;
    const QParams *qparams;
    bool is_multiplied;
} Inquiry;

static void ask_of_point(void *context, const Point *point, const Node *reader) {
    Inquiry *inquiry = context;
    inquiry->is_multiplied |= point->qparams == inquiry->qparams && !point->is_rounded &&
                              is_product_layer(inquiry->quantizer, reader);
}

/* An infinity that no layer multiplies is padding or a mask, which a plan leaves in float. */
static bool is_meant(const Quantizer *quantizer, int qparams, const Tensor *values) {
    Inquiry inquiry = {quantizer, quantizer->qparams.items[qparams], false};
    visit_points(quantizer, ask_of_point, &inquiry);
    bool is_meant = quantizer->statistics && !inquiry.is_multiplied;
    for (int64_t i = 0, count = tensor_count(values); is_meant && i < count; i++)
        is_meant = !isnan(tensor_get(values, i));
    return is_meant;
}

/* The first output that is not finite by mistake, or -1. */
static int find_extremes(const Quantizer *quantizer, const Probe *probe, const Tensor *outputs,
                         Extremes *seen) {
    for (int i = 0; outputs && i < probe->count; i++)
        if (!extremes_add(&seen[probe->qparams[i]], outputs[i].data, tensor_count(&outputs[i])) &&
            !is_meant(quantizer, probe->qparams[i], &outputs[i]))
            return i;
    return -1;
}

/* Each rank has filled in its own, and left the others empty. */
static void share_extremes(Arena *scratch, Ranks *ranks, Extremes *all, int count) {
    double(*ends)[2] = arena_alloc(scratch, (size_t)count, sizeof *ends);
    for (int i = 0; i < count; i++) {
        ends[i][0] = -all[i].low;
        ends[i][1] = all[i].high;
    }
    ranks_reduce(ranks, REDUCE_MAX, ends[0], 2 * count);
    for (int i = 0; i < count; i++)
        all[i] = (Extremes){(float)-ends[i][0], (float)ends[i][1]};
}

/* Without outputs the batch is another rank's, and a histogram only widens to it. */
static void observe_batch(Quantizer *quantizer, const Probe *probe, const Tensor *outputs,
                          const Extremes *seen) {
    const QuantOptions *options = &quantizer->options;
    /* A moving average is for training, which is later held against the histograms' ranges. */
    bool counts = options->observer == OBSERVER_HISTOGRAM ||
                  (options->observer == OBSERVER_MOVING_AVERAGE && options->checks);
    for (int i = 0; i < quantizer->qparams.count; i++)
        quantizer->qparams.items[i]->is_unbounded |=
            seen[i].low == -INFINITY || seen[i].high == INFINITY;
    for (int i = 0; counts && i < probe->count; i++) {
        QParams *qparams = quantizer->qparams.items[probe->qparams[i]];
        Extremes range = seen[qparams->index];
        if (!qparams->histogram)
            qparams->histogram = NEW(quantizer->arena, Histogram);
        if (range.low <= range.high && !qparams->is_unbounded)
            histogram_add(qparams->histogram, outputs ? outputs[i].data : NULL,
                          outputs ? tensor_count(&outputs[i]) : 0, range.low, range.high);
    }
    for (int i = 0; i < quantizer->qparams.count; i++)
        if (seen[i].low <= seen[i].high)
            observe_range(quantizer, quantizer->qparams.items[i], seen[i]);
}

void quantizer_observe(Quantizer *quantizer, const Probe *probe, const Tensor *outputs,
                       Ranks *ranks) {
    Arena *scratch = arena_create(quantizer->arena);
    ptrdiff_t each = quantizer->qparams.count;
    int own = ranks_own(ranks), count = ranks_count(ranks) * (int)each;
    Extremes *seen = NEW_ARRAY(scratch, Extremes, count);
    for (int i = 0; i < count; i++)
        seen[i] = NO_EXTREMES;
    int faulty = find_extremes(quantizer, probe, outputs, seen + own * each);
    if (faulty >= 0) {
        arena_free(scratch);
        reject("the calibration data brings a NaN or an infinity to layer '%.300s'; if the model "
               "means to, leave that layer in float with --skip (the option skip)",
               quantizer->qparams.items[probe->qparams[faulty]]->layer);
    }
    share_extremes(scratch, ranks, seen, count);
    if (quantizer->statistics)
        statistics_make_room(quantizer->arena, probe->readings);
    for (int rank = 0; rank < ranks_count(ranks); rank++)
        observe_batch(quantizer, probe, rank == own ? outputs : NULL, seen + rank * each);
    if (outputs)
        statistics_add(probe->readings, outputs + probe->count);
    quantizer->has_observed = true;
    quantizer->is_settled = false;
    arena_free(scratch);
}

/* Widening is linear in the counts, so the order of widening and adding makes no difference. */
void quantizer_gather(Quantizer *quantizer, Ranks *ranks) {
    FOR_EACH (qparams, quantizer->qparams)
        if ((*qparams)->histogram)
            ranks_reduce(ranks, REDUCE_SUM, (*qparams)->histogram->counts, HISTOGRAM_BINS);
    if (quantizer->statistics && ranks)
        statistics_gather(quantizer->arena, quantizer->statistics, ranks);
}

void quantizer_settle(Quantizer *quantizer) {
    if (quantizer->is_given)
        return;
    bool is_first = true;
    FOR_EACH (each, quantizer->qparams) {
        QParams *qparams = *each;
        if (is_for_weight(qparams) || qparams->is_unbounded)
            continue;
        float *low = qparams->ends[0].data, *high = qparams->ends[1].data;
        bool is_unreached = !(*low <= *high);
        bool is_passed_over = quantizer->has_observed && quantizer->own->has_counts;
        if (is_unreached && is_passed_over && quantizer->statistics) /* a plan sees to it */
            continue;
        if (is_unreached)
            reject("no data has reached layer '%.300s': %s", qparams->layer,
                   is_passed_over ? "no sample selects any rows for it; give others, or leave it "
                                    "in float with --skip (the option skip)"
                                  : "calibrate on some samples first");
        if (quantizer->options.observer == OBSERVER_HISTOGRAM && !quantizer->is_settled)
            histogram_choose(qparams->histogram, qparams->most - qparams->least + 1, low, high);
        if (is_first && *low == 0 && *high == 0)
            reject("the calibration data brings only zeros to layer '%.300s'", qparams->layer);
        is_first = false;
    }
    quantizer->is_settled = true;
}
