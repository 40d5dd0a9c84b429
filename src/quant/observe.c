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
    if (quantizer->options.observer == OBSERVER_MOVING_AVERAGE && *low <= *high) {
        *low += AVERAGING_RATE * (seen.low - *low);
        *high += AVERAGING_RATE * (seen.high - *high);
    } else {
        *low = fminf(*low, seen.low);
        *high = fmaxf(*high, seen.high);
    }
}

void quantizer_observe(Quantizer *quantizer, const Probe *probe, const Tensor *outputs) {
    Arena *scratch = arena_create(quantizer->arena);
    int count = probe->graph->outputs.count;
    Extremes *seen = NEW_ARRAY(scratch, Extremes, quantizer->grids.count);
    for (int i = 0; i < quantizer->grids.count; i++)
        seen[i] = NO_EXTREMES;
    for (int i = 0; i < count; i++) {
        if (extremes_add(&seen[probe->grids[i]], outputs[i].data, tensor_count(&outputs[i])))
            continue;
        arena_free(scratch);
        reject("the calibration data brings a NaN or an infinity to layer '%.300s'",
               quantizer->grids.items[probe->grids[i]]->layer);
    }
    for (int i = 0; quantizer->options.observer == OBSERVER_HISTOGRAM && i < count; i++) {
        Grid *grid = quantizer->grids.items[probe->grids[i]];
        if (!grid->histogram)
            grid->histogram = NEW(quantizer->arena, Histogram);
        if (tensor_count(&outputs[i]))
            histogram_add(grid->histogram, outputs[i].data, tensor_count(&outputs[i]),
                          seen[grid->index].low, seen[grid->index].high);
    }
    for (int i = 0; i < quantizer->grids.count; i++)
        if (seen[i].low <= seen[i].high)
            observe_range(quantizer, quantizer->grids.items[i], seen[i]);
    quantizer->is_settled = false;
    arena_free(scratch);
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
        if (grid->histogram && !quantizer->is_settled)
            histogram_choose(grid->histogram, grid->most - grid->least + 1, low, high);
        if (is_first && *low == 0 && *high == 0)
            reject("the calibration data brings only zeros to layer '%.300s'", grid->layer);
        is_first = false;
    }
    quantizer->is_settled = true;
}
