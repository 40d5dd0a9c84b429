/* Calibration: the float model gives up its activations, and the observers take them in. */
#include "quant/annotation.h"

#include "quant/values.h"

#include <math.h>

typedef struct {
    Applier applier;
    LIST(Port) tensors;
    LIST(int) grids;
} Prober;

static Node *collect(Applier *applier, Point point, Node *x) {
    Prober *prober = (Prober *)applier;
    if (!point.is_rounded) {
        PUSH(x->graph->arena, prober->tensors, (Port){point.grid->name, x});
        PUSH(x->graph->arena, prober->grids, point.grid->index);
    }
    return x;
}

Probe quantizer_probe(const Quantizer *quantizer, const Graph *graph) {
    Prober prober = {.applier = {quantizer, .actions = &(Actions){.round = collect}}};
    Graph *probe = apply_annotations(&prober.applier, graph);
    probe->outputs.count = 0;
    FOR_EACH (tensor, prober.tensors)
        graph_add_output(probe, tensor->name, tensor->node);
    return (Probe){probe, prober.grids.items};
}

static void observe_range(const Quantizer *quantizer, Grid *grid, Extremes seen) {
    float *low = grid->ends[0].data, *high = grid->ends[1].data;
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

/* The first output that is not finite, or -1. */
static int find_extremes(const Probe *probe, const Tensor *outputs, Extremes *seen) {
    for (int i = 0; outputs && i < probe->graph->outputs.count; i++)
        if (!extremes_add(&seen[probe->grids[i]], outputs[i].data, tensor_count(&outputs[i])))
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
    for (int i = 0; counts && i < probe->graph->outputs.count; i++) {
        Grid *grid = quantizer->grids.items[probe->grids[i]];
        Extremes range = seen[grid->index];
        if (!grid->histogram)
            grid->histogram = NEW(quantizer->arena, Histogram);
        if (range.low <= range.high)
            histogram_add(grid->histogram, outputs ? outputs[i].data : NULL,
                          outputs ? tensor_count(&outputs[i]) : 0, range.low, range.high);
    }
    for (int i = 0; i < quantizer->grids.count; i++)
        if (seen[i].low <= seen[i].high)
            observe_range(quantizer, quantizer->grids.items[i], seen[i]);
}

void quantizer_observe(Quantizer *quantizer, const Probe *probe, const Tensor *outputs,
                       Ranks *ranks) {
    Arena *scratch = arena_create(quantizer->arena);
    ptrdiff_t grids = quantizer->grids.count;
    int own = ranks_own(ranks), count = ranks_count(ranks) * (int)grids;
    Extremes *seen = NEW_ARRAY(scratch, Extremes, count);
    for (int i = 0; i < count; i++)
        seen[i] = NO_EXTREMES;
    int faulty = find_extremes(probe, outputs, seen + own * grids);
    if (faulty >= 0) {
        arena_free(scratch);
        reject("the calibration data brings a NaN or an infinity to layer '%.300s'; if the model "
               "means to, as in padding or a mask, leave that layer in float with --skip (the "
               "option skip)",
               quantizer->grids.items[probe->grids[faulty]]->layer);
    }
    share_extremes(scratch, ranks, seen, count);
    for (int rank = 0; rank < ranks_count(ranks); rank++)
        observe_batch(quantizer, probe, rank == own ? outputs : NULL, seen + rank * grids);
    quantizer->is_settled = false;
    arena_free(scratch);
}

/* Widening is linear in the counts, so the order of widening and adding makes no difference. */
void quantizer_gather(Quantizer *quantizer, Ranks *ranks) {
    FOR_EACH (grid, quantizer->grids)
        if ((*grid)->histogram)
            ranks_reduce(ranks, REDUCE_SUM, (*grid)->histogram->counts, HISTOGRAM_BINS);
}

void quantizer_settle(Quantizer *quantizer) {
    bool is_first = true;
    FOR_EACH (each, quantizer->grids) {
        Grid *grid = *each;
        if (is_weight_grid(grid))
            continue;
        float *low = grid->ends[0].data, *high = grid->ends[1].data;
        if (!(*low <= *high))
            reject("no data has reached layer '%.300s': calibrate on some samples first",
                   grid->layer);
        if (quantizer->options.observer == OBSERVER_HISTOGRAM && !quantizer->is_settled)
            histogram_choose(grid->histogram, grid->most - grid->least + 1, low, high);
        if (is_first && *low == 0 && *high == 0)
            reject("the calibration data brings only zeros to layer '%.300s'", grid->layer);
        is_first = false;
    }
    quantizer->is_settled = true;
}
