/* The graph of quantization-aware training.
 *
 * A layer with a batch norm reads round(W * k) / k, where k = gamma / sqrt(running variance + eps)
 * is what convert will fold in. The norm itself stays, so activations cost what they do in float.
 * An activation is rounded with the range from before this step, so that nothing waits for its
 * extremes. A weight is rounded with its own range. */
#include "quant/values.h"

#include "graph/build.h"
#include "graph/exchange.h"

/* Below this a channel's weights vanish when they are folded. Left unrounded, they keep the norm's
 * statistics and gamma's gradient alive, and add as little to the output. */
static const double LEAST_GAMMA = 1e-6;

typedef struct {
    ValueRange stored, latest; /* the weights that hold it; and what they are to hold */
    ValueRange seen;           /* in this step, at all of its points together */
} Observer;

typedef struct {
    Applier applier;
    RangeUse use;
    Observer *observers; /* by grid */
} Faker;

static bool ranges_move(const Faker *faker) {
    return faker->use == RANGES_MOVE || faker->use == RANGES_MOVE_TOGETHER;
}

static Node *range_end(Graph *graph, const Grid *grid, int end, RangeUse use) {
    const char *name = string_format(graph->arena, "%s.%s", grid->name, end ? "high" : "low");
    Weight *weight = weight_of_tensor(graph->arena, name, &grid->ends[end]);
    weight->role = WEIGHT_BUFFER;
    weight->live = use == RANGES_COPIED ? NULL : grid->ends[end].data;
    return op_weight(graph, weight);
}

/* An activation's rows go first, which threads can share while the tensor is still in cache. */
static Node *extreme_of(const Grid *grid, Op op, Node *x) {
    Axes axes = (AXIS(rank_of(x)) - 1) & ~(grid->axis == PER_TENSOR ? 0 : AXIS(grid->axis));
    if (grid->axis == PER_TENSOR && rank_of(x) > 1)
        x = op_reduce(op, x, is_weight_grid(grid) ? axes & ~AXIS(0) : AXIS(rank_of(x) - 1));
    const Tensor *end = &grid->ends[0];
    return op_detach(op_reshape(op_reduce(op, x, axes), shape_fixed(end->rank, end->shape)));
}

static ValueRange united(ValueRange a, ValueRange b) {
    return a.low ? (ValueRange){op_binary(OP_minimum, a.low, b.low),
                                op_binary(OP_maximum, a.high, b.high)}
                 : b;
}

static ValueRange moved(const QuantOptions *options, ValueRange old, ValueRange seen) {
    if (options->observer == OBSERVER_MIN_MAX)
        return united(old, seen);
    Node *rate = op_like(old.low, AVERAGING_RATE);
    return (ValueRange){moving_average(old.low, seen.low, rate),
                        moving_average(old.high, seen.high, rate)};
}

/* Makes each range take in those of the other ranks, in one exchange. */
static void unite_with_ranks(int count, ValueRange *const *ranges) {
    Exchange exchange = {0};
    for (int i = 0; i < count; i++) {
        exchange_add(&exchange, op_unary(OP_neg, ranges[i]->low));
        exchange_add(&exchange, ranges[i]->high);
    }
    exchange_start(&exchange, COMBINE_MAX);
    for (int i = 0; i < count; i++)
        *ranges[i] = (ValueRange){op_unary(OP_neg, exchange_result(&exchange, 2 * i)),
                                  exchange_result(&exchange, 2 * i + 1)};
}

static Node *fake_round(Applier *applier, Point point, Node *x) {
    const Faker *faker = (Faker *)applier;
    const QuantOptions *options = &applier->quantizer->options;
    const Grid *grid = point.grid;
    if (point.is_rounded && !options->like_torchao)
        return x;
    Observer *observer = &faker->observers[grid->index];
    if (!observer->stored.low)
        observer->latest = observer->stored = (ValueRange){
            range_end(x->graph, grid, 0, faker->use), range_end(x->graph, grid, 1, faker->use)};
    if (ranges_move(faker)) {
        ValueRange seen = {extreme_of(grid, OP_min, x), extreme_of(grid, OP_max, x)};
        if (options->like_torchao && faker->use == RANGES_MOVE_TOGETHER && !is_weight_grid(grid))
            unite_with_ranks(1, &(ValueRange *){&seen});
        if (options->like_torchao)
            observer->latest = moved(options, observer->latest, seen);
        else if (is_weight_grid(grid))
            observer->latest = seen;
        else if (options->observer != OBSERVER_HISTOGRAM)
            observer->seen = united(observer->seen, seen);
    }
    Quantization quantization = codes_of(grid);
    if (options->like_torchao)
        fit_codes_as_torchao_trains(&quantization, observer->latest, is_weight_grid(grid));
    else
        fit_codes(&quantization, observer->latest, is_weight_grid(grid), least_scale_of(grid));
    return op_fake_quantize(x, &quantization);
}

static Node *round_folded(Applier *applier, const Grid *grid, int id, const Node *layer,
                          Node *weight) {
    const Annotation *annotation = &applier->quantizer->annotations[id];
    Point point = {(Grid *)grid, false};
    if (annotation->norm == NO_NODE)
        return fake_round(applier, point, weight);
    const Node *norm = applier->rewrite->from->marks.items[annotation->norm];
    Node *gamma = norm_parameter(weight->graph, norm, 1);
    Node *variance = norm_parameter(weight->graph, norm, 4);
    variance = op_add(variance, op_like(variance, norm->at->batch_norm.epsilon));
    Node *k = op_div(gamma, op_unary(OP_sqrt, variance));
    /* The scale follows k, so that the result hardly depends on it. */
    k = applier->quantizer->options.like_torchao ? k : op_detach(k);
    Node *vanishes = op_binary(OP_lt, op_unary(OP_abs, gamma), op_like(gamma, LEAST_GAMMA));
    Node *inverse = op_div(op_like(k, 1), op_where(vanishes, op_like(k, 1), k));
    bool transposed = annotation->is_transposed;
    Node *rounded = fake_round(applier, point, op_mul(weight, along_weight(layer, k, transposed)));
    return op_where(along_weight(layer, vanishes, transposed), weight,
                    op_mul(rounded, along_weight(layer, inverse, transposed)));
}

/* A weight lies within its own range, so then its gradient passes whole, and the update has no mask
 * to compute. */
static Node *fake_weight(Applier *applier, const Grid *grid, int id, const Node *layer,
                         Node *weight) {
    Node *rounded = round_folded(applier, grid, id, layer, weight);
    if (!ranges_move((Faker *)applier) || applier->quantizer->options.like_torchao)
        return rounded;
    return op_add(op_detach(rounded), op_sub(weight, op_detach(weight)));
}

Graph *quantizer_fake(const Quantizer *quantizer, const Graph *graph, RangeUse use) {
    Faker faker = {{quantizer, .actions = &(Actions){.round = fake_round, .weigh = fake_weight}},
                   use,
                   NEW_ARRAY(graph->arena, Observer, quantizer->grids.count)};
    Graph *result = apply_annotations(&faker.applier, graph);
    LIST(ValueRange *) seen = {0};
    for (int i = 0; use == RANGES_MOVE_TOGETHER && i < quantizer->grids.count; i++)
        if (faker.observers[i].seen.low)
            PUSH(graph->arena, seen, &faker.observers[i].seen);
    unite_with_ranks(seen.count, seen.items);
    for (int i = 0; i < quantizer->grids.count; i++) {
        Observer *observer = &faker.observers[i];
        result->layer = quantizer->grids.items[i]->layer;
        if (observer->seen.low)
            observer->latest = moved(&quantizer->options, observer->stored, observer->seen);
        if (observer->stored.low) {
            graph_add_update(result, observer->stored.low, observer->latest.low);
            graph_add_update(result, observer->stored.high, observer->latest.high);
        }
    }
    result->layer = "";
    return result;
}

void quantizer_start_training(Quantizer *quantizer, const Graph *graph) {
    const QuantOptions *options = &quantizer->options;
    if (options->like_torchao &&
        (!options->freeze_observers_after || options->observer == OBSERVER_HISTOGRAM))
        reject("training as torchao does starts from empty observers, which must then move");
    if (options->like_torchao)
        return;
    quantizer_settle(quantizer);
    FOR_EACH (each, quantizer->grids) {
        Grid *grid = *each;
        if (!is_weight_grid(grid))
            continue;
        Arena *scratch = arena_create(graph->arena);
        Tensor weight = folded_weight(scratch, quantizer, graph, grid->reader, grid->source);
        measure_weight(grid, &weight, grid->ends);
        arena_free(scratch);
    }
}

void quantizer_visit_state(Quantizer *quantizer,
                           void (*visit)(void *context, const char *name, Tensor tensor),
                           void *context) {
    FOR_EACH (grid, quantizer->grids)
        for (int end = 0; end < 2; end++)
            visit(context,
                  string_format(quantizer->arena, "%s/%s", end ? "high" : "low", (*grid)->name),
                  (*grid)->ends[end]);
}
