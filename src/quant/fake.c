/* Fake quantization: the graph of quantization-aware training (QAT).
 *
 * A layer with a batch norm reads round(W * k) / k, where k = gamma / sqrt(running variance + eps)
 * is what convert will fold in. The norm itself stays, so activations cost what they do in float.
 * An activation is rounded with the range from before this step, so that nothing waits for its
 * extremes. A weight is rounded with its own range. */
#include "quant/values.h"

#include "graph/build.h"
#include "graph/exchange.h"
#include "quant/groups.h"
#include "quant/sets.h"

/* Below this a channel's weights vanish when they are folded. Left unrounded, they keep the norm's
 * statistics and gamma's gradient alive, and add as little to the output. */
static const double LEAST_GAMMA = 1e-6;

typedef struct {
    ValueRange stored, latest; /* the weights that hold it; and what they are to hold */
    ValueRange seen;           /* in this step, at all of its points together */
    Node *balance;
    Node *held, *codes; /* the weight that holds those of the last step; and this step's */
} Observer;

typedef struct {
    Applier applier;
    RangeUse use;
    Observer *observers; /* by qparams */
} Faker;

static bool ranges_move(const Faker *faker) {
    return faker->use == RANGES_MOVE || faker->use == RANGES_MOVE_TOGETHER;
}

static Node *state_node(const Faker *faker, const QParams *qparams, const char *what,
                        const Tensor *tensor) {
    Graph *graph = faker->applier.rewrite->to;
    Weight *weight = weight_of_tensor(
        graph->arena, string_format(graph->arena, "%s.%s", qparams->name, what), tensor);
    weight->role = WEIGHT_BUFFER;
    weight->live = faker->use == RANGES_COPIED ? NULL : tensor->data;
    return op_weight(graph, weight);
}

static Node *stretch_of(const Faker *faker, const QParams *qparams) {
    if (!qparams->stretch.data)
        return NULL;
    return faker->use == RANGES_COPIED
               ? state_node(faker, qparams, "stretch", &qparams->stretch)
               : op_weight(faker->applier.rewrite->to, qparams->stretch_parameter);
}

static Node *balance_of(const Faker *faker, const QParams *qparams) {
    Node **balance = &faker->observers[qparams->index].balance;
    *balance = *balance ? *balance : state_node(faker, qparams, "balance", &qparams->balance);
    return *balance;
}

/* An activation's rows go first, which threads can share while the tensor is still in cache. */
static Node *extreme_of(const QParams *qparams, Op op, Node *x) {
    Axes axes = (AXIS(rank_of(x)) - 1) & ~(qparams->axis == PER_TENSOR ? 0 : AXIS(qparams->axis));
    if (qparams->axis == PER_TENSOR && rank_of(x) > 1)
        x = op_reduce(op, x, is_for_weight(qparams) ? axes & ~AXIS(0) : AXIS(rank_of(x) - 1));
    const Tensor *end = &qparams->ends[0];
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
    if (old.low->graph->has_counts) { /* An empty selection has no range. */
        Node *is_empty = op_binary(OP_lt, seen.high, seen.low);
        Node *is_set = op_binary(OP_le, old.low, old.high);
        ValueRange same = {op_where(is_set, old.low, op_like(old.low, 0)),
                           op_where(is_set, old.high, op_like(old.low, 0))};
        seen = (ValueRange){op_where(is_empty, same.low, seen.low),
                            op_where(is_empty, same.high, seen.high)};
    }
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

/* A weight near the border of two codes would flip at every step. It keeps the one that it has
 * until it is well into the other's ground. */
static Node *held_back(const Faker *faker, const QParams *qparams, const Quantization *quantization,
                       Node *x) {
    Observer *observer = &faker->observers[qparams->index];
    observer->held = state_node(faker, qparams, "held", &qparams->held);
    Node *held = op_cast(as_groups(qparams, observer->held), F32);
    Node *distance = op_unary(OP_abs, op_sub(round_trip_of(x, quantization).scaled, held));
    Node *kept = op_mul(held, quantization_spread(quantization, quantization->scale, rank_of(x)));
    Node *value = op_where(
        op_binary(OP_lt, distance, op_like(x, ranges_move(faker) ? EARLY_HYSTERESIS : HYSTERESIS)),
        kept, x);
    observer->codes = from_groups(qparams, op_cast(round_trip_of(value, quantization).clamped, I8),
                                  observer->held->type.shape);
    return op_surrogate(value, x);
}

/* LSQ (Esser et al., 2019): stretching the range moves a clamped value with it, and any other by
 * its rounding error. */
static Node *with_learned_range(const Quantization *quantization, Node *x, Node *stretch) {
    Node *y = op_fake_quantize(x, quantization);
    RoundTrip trip = round_trip_of(x, quantization);
    Node *slope = op_sub(y, op_where(op_binary(OP_eq, trip.steps, trip.clamped), x, op_like(x, 0)));
    Node *factor = quantization_spread(quantization, stretch, rank_of(x));
    return op_surrogate(y, op_add(y, op_mul(factor, op_detach(slope))));
}

/* `rounded` stands for x, whose sets may pass their limit. Those that do move with the range, as a
 * clamped value does, if `stretch` is given. */
static Node *within_sets(const QParams *qparams, const Quantization *quantization, Node *x,
                         Node *rounded, Node *stretch) {
    Node *codes = round_trip_of(op_detach(x), quantization).clamped;
    Node *fitted = fitted_sets(qparams, codes);
    Node *y = op_detach(
        op_mul(fitted, quantization_spread(quantization, quantization->scale, rank_of(x))));
    if (stretch) {
        Node *slope = op_where(op_binary(OP_eq, fitted, codes), op_like(y, 0), y);
        rounded = op_add(rounded, op_mul(quantization_spread(quantization, stretch, rank_of(x)),
                                         op_detach(slope)));
    }
    return op_surrogate(y, rounded);
}

/* x is in float32, as the qparams have it. */
static Node *round_with(Applier *applier, Point point, Node *x) {
    const Faker *faker = (Faker *)applier;
    const QuantOptions *options = &applier->quantizer->options;
    const QParams *qparams = point.qparams;
    Observer *observer = &faker->observers[qparams->index];
    if (!observer->stored.low)
        observer->latest = observer->stored =
            (ValueRange){state_node(faker, qparams, "low", &qparams->ends[0]),
                         state_node(faker, qparams, "high", &qparams->ends[1])};
    if (ranges_move(faker) && !qparams->per_token) {
        ValueRange seen = {extreme_of(qparams, OP_min, x), extreme_of(qparams, OP_max, x)};
        if (options->like_torchao && faker->use == RANGES_MOVE_TOGETHER && !is_for_weight(qparams))
            unite_with_ranks(1, &(ValueRange *){&seen});
        if (options->like_torchao)
            observer->latest = moved(options, observer->latest, seen);
        else if (is_for_weight(qparams))
            observer->latest = seen;
        else if (options->observer != OBSERVER_HISTOGRAM)
            observer->seen = united(observer->seen, seen);
    }
    Quantization quantization = codes_of(qparams);
    Node *stretch = stretch_of(faker, qparams);
    if (options->like_torchao)
        fit_codes_as_torchao_trains(&quantization, observer->latest, is_for_weight(qparams));
    else
        fit_stretched(&quantization, qparams, observer->latest, stretch);
    if (qparams->held.data)
        x = held_back(faker, qparams, &quantization, x);
    stretch = stretch && ranges_move(faker) ? size_of_stretch(qparams, stretch) : NULL;
    Node *y = stretch ? with_learned_range(&quantization, x, stretch)
                      : op_fake_quantize(x, &quantization);
    return qparams->short_steps ? within_sets(qparams, &quantization, x, y, stretch) : y;
}

/* Rounds x / factor, which may be NULL, and multiplies again. */
static Node *round_divided(Applier *applier, Point point, Node *x, Node *factor) {
    if (!factor)
        return round_with(applier, point, x);
    Node *inverse = op_div(op_like(factor, 1), factor);
    return op_mul(round_with(applier, point, op_mul(x, inverse)), factor);
}

static Node *fake_round(Applier *applier, Point point, Node *x) {
    const QParams *qparams = point.qparams;
    if (point.is_rounded && !applier->quantizer->options.like_torchao)
        return x;
    Node *wide = widened(x);
    Node *factor = qparams->balance.data ? op_along(balance_of((Faker *)applier, qparams),
                                                    qparams->channel_axis, rank_of(x))
                                         : NULL;
    if (!qparams->per_token)
        return op_cast(round_divided(applier, point, wide, factor), dtype_of(x));
    wide = factor ? op_mul(wide, op_div(op_like(factor, 1), factor)) : wide;
    wide = as_groups(qparams, wide);
    wide = round_divided(applier, point, wide, op_detach(token_peaks(wide)));
    wide = from_groups(qparams, wide, x->type.shape);
    return op_cast(factor ? op_mul(wide, factor) : wide, dtype_of(x));
}

static Node *round_groups(Applier *applier, const QParams *qparams, Node *weight) {
    Node *rounded =
        round_with(applier, (Point){.qparams = (QParams *)qparams}, as_groups(qparams, weight));
    return from_groups(qparams, rounded, weight->type.shape);
}

static Node *round_balanced(Applier *applier, const QParams *qparams, const Node *layer,
                            Node *weight) {
    if (!qparams->input)
        return round_groups(applier, qparams, weight);
    Node *balance = along_inputs(layer, balance_of((Faker *)applier, qparams->input),
                                 applier->quantizer->annotations[qparams->reader].is_transposed);
    Node *rounded = round_groups(applier, qparams, op_mul(weight, balance));
    return op_mul(rounded, op_div(op_like(balance, 1), balance));
}

static Node *round_folded(Applier *applier, const QParams *qparams, int id, const Node *layer,
                          Node *weight) {
    const Annotation *annotation = &applier->quantizer->annotations[id];
    if (annotation->norm == NO_NODE)
        return round_balanced(applier, qparams, layer, weight);
    const Node *norm = applier->rewrite->from->tracked.items[annotation->norm];
    Node *gamma = norm_parameter(weight->graph, norm, 1);
    Node *variance = norm_parameter(weight->graph, norm, 4);
    variance = op_add(variance, op_like(variance, norm->at->batch_norm.epsilon));
    Node *k = op_div(gamma, op_unary(OP_sqrt, variance));
    /* The scale follows k, so that the result hardly depends on it. */
    k = applier->quantizer->options.like_torchao ? k : op_detach(k);
    Node *vanishes = op_binary(OP_lt, op_unary(OP_abs, gamma), op_like(gamma, LEAST_GAMMA));
    Node *inverse = op_div(op_like(k, 1), op_where(vanishes, op_like(k, 1), k));
    bool transposed = annotation->is_transposed;
    Node *rounded =
        round_balanced(applier, qparams, layer, op_mul(weight, along_weight(layer, k, transposed)));
    return op_where(along_weight(layer, vanishes, transposed), weight,
                    op_mul(rounded, along_weight(layer, inverse, transposed)));
}

/* Unless its range is learned, a weight lies within it, so then its gradient passes whole, and the
 * update has no mask to compute. */
static Node *fake_weight(Applier *applier, const QParams *qparams, int id, const Node *layer,
                         Node *weight) {
    const Faker *faker = (Faker *)applier;
    if (qparams->offset.data) {
        Node *moved =
            op_add(widened(weight), state_node(faker, qparams, "offset", &qparams->offset));
        return op_cast(round_folded(applier, qparams, id, layer, moved), dtype_of(weight));
    }
    Node *rounded = round_folded(applier, qparams, id, layer, weight);
    if (!ranges_move(faker) || applier->quantizer->options.like_torchao)
        return rounded;
    return op_add(op_detach(rounded), op_sub(weight, op_detach(weight)));
}

static Node *shift_result(Applier *applier, int id, const Node *old, Node **inputs) {
    const QParams *qparams = weight_qparams_of(applier->quantizer, id);
    if (!qparams || !qparams->shift.data)
        return NULL;
    Node *shift =
        op_cast(state_node((Faker *)applier, qparams, "shift", &qparams->shift), dtype_of(old));
    if (old->op == OP_matmul)
        return op_add(op_matmul(inputs[0], inputs[1]), shift);
    Node *bias = input_of(old, 2) ? op_add(inputs[2], shift) : shift;
    return op_make_from(OP_conv, old->at, 3, (Node *[]){inputs[0], inputs[1], bias});
}

Graph *quantizer_fake(const Quantizer *quantizer, const Graph *graph, RangeUse use) {
    Faker faker = {{quantizer, .actions = &(Actions){fake_round, fake_weight, shift_result}},
                   use,
                   NEW_ARRAY(graph->arena, Observer, quantizer->qparams.count)};
    Graph *result = apply_annotations(&faker.applier, graph);
    LIST(ValueRange *) seen = {0};
    for (int i = 0; use == RANGES_MOVE_TOGETHER && i < quantizer->qparams.count; i++)
        if (faker.observers[i].seen.low)
            PUSH(graph->arena, seen, &faker.observers[i].seen);
    unite_with_ranks(seen.count, seen.items);
    for (int i = 0; i < quantizer->qparams.count; i++) {
        Observer *observer = &faker.observers[i];
        result->layer = quantizer->qparams.items[i]->layer;
        if (observer->seen.low)
            observer->latest = moved(&quantizer->options, observer->stored, observer->seen);
        if (observer->stored.low) {
            graph_add_update(result, observer->stored.low, observer->latest.low);
            graph_add_update(result, observer->stored.high, observer->latest.high);
        }
        if (observer->held && use != RANGES_COPIED)
            graph_add_update(result, observer->held, observer->codes);
    }
    result->layer = "";
    return result;
}

void quantizer_start_training(Quantizer *quantizer, const Graph *graph) {
    const QuantOptions *options = &quantizer->options;
    if (options->like_torchao &&
        (!options->freeze_observers_after || options->observer == OBSERVER_HISTOGRAM))
        reject("training as torchao does starts from empty observers, which must then move");
    if (options->like_torchao || quantizer->is_given)
        return;
    quantizer_settle(quantizer);
    FOR_EACH (each, quantizer->qparams) {
        QParams *qparams = *each;
        if (!is_for_weight(qparams))
            continue;
        Arena *scratch = arena_create(graph->arena);
        Tensor weight = folded_weight(scratch, quantizer, graph, qparams->reader, qparams->source);
        measure_weight(qparams, &weight, qparams->ends);
        arena_free(scratch);
    }
}

void quantizer_visit_state(Quantizer *quantizer,
                           void (*visit)(void *context, const char *name, Tensor tensor),
                           void *context) {
    static const char *const names[] = {"low",    "high",  "balance", "stretch",
                                        "offset", "shift", "held"};
    FOR_EACH (each, quantizer->qparams) {
        const QParams *qparams = *each;
        Tensor tensors[] = {qparams->ends[0], qparams->ends[1], qparams->balance, qparams->stretch,
                            qparams->offset,  qparams->shift,   qparams->held};
        for (int i = 0; i < COUNT_OF(tensors); i++)
            if (tensors[i].data)
                visit(context, string_format(quantizer->arena, "%s/%s", names[i], qparams->name),
                      tensors[i]);
    }
}

void quantizer_visit_parameters(Quantizer *quantizer,
                                void (*visit)(void *context, const Weight *parameter),
                                void *context) {
    FOR_EACH (qparams, quantizer->qparams)
        if ((*qparams)->stretch_parameter)
            visit(context, (*qparams)->stretch_parameter);
}
