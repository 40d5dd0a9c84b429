#include "evaluate/metrics.h"

#include "autograd/rules.h"

#include <math.h>

enum { TOP = 5 };

const MetricInfo metric_info[METRIC_COUNT] = {
    [METRIC_LOSS] = {"loss", "loss", false, false},
    [METRIC_ACCURACY] = {"accuracy", "accuracy", true, true},
    [METRIC_TOP5] = {"top5", "top-5", true, true},
    [METRIC_PERPLEXITY] = {"perplexity", "perplexity", false, false},
    [METRIC_MEAN_IOU] = {"mean_iou", "mean IoU", true, true},
    [METRIC_AGREEMENT] = {"teacher_agreement", "agreement", true, true},
    [METRIC_COSINE] = {"cosine", "cosine", false, true},
    [METRIC_MAE] = {"mae", "MAE", false, false},
    [METRIC_RMSE] = {"rmse", "RMSE", false, false},
};

Score no_score(void) {
    Score score = {0};
    for (int i = 0; i < METRIC_COUNT; i++)
        score.values[i] = NAN;
    return score;
}

#define BIT(metric) (1U << METRIC_##metric)
#define VALUE_METRICS (BIT(COSINE) | BIT(MAE) | BIT(RMSE))

/* ---- Planning ---- */

static Tensor shaped_like(Tensor tensor, const Tensor *like) {
    Tensor result = *like;
    result.dtype = tensor.dtype;
    result.data = tensor.data;
    return result;
}

/* Each of these returns the metrics that its plan could also give. */
static unsigned plan_classes(MetricPlan *plan, const Loss *loss, const Tensor *scores, int axis) {
    bool is_dense = scores->rank > 3 || (scores->rank == 3 && axis == 1);
    bool is_text = scores->rank == 3 && !is_dense && !is_float(plan->reference.dtype);
    plan->form = COMPARES_CLASSES;
    plan->axis = axis;
    plan->wanted = BIT(ACCURACY) | (is_dense ? BIT(MEAN_IOU) : 0) |
                   (is_text || loss->shifts ? BIT(PERPLEXITY) : 0) |
                   (!is_dense && scores->shape[axis] > TOP ? BIT(TOP5) : 0);
    return BIT(TOP5) | BIT(MEAN_IOU) | (is_float(plan->reference.dtype) ? 0 : BIT(PERPLEXITY));
}

static unsigned plan_flags(MetricPlan *plan, const Tensor *scores) {
    *plan = (MetricPlan){COMPARES_FLAGS, BIT(ACCURACY) | BIT(MEAN_IOU), scores->rank > 1 ? 1 : -1,
                         shaped_like(plan->reference, scores)};
    return 0;
}

static unsigned plan_values(MetricPlan *plan, const Tensor *scores) {
    bool has_vectors = scores->rank > 1 && scores->shape[scores->rank - 1] > 1;
    *plan = (MetricPlan){COMPARES_VALUES, BIT(MAE) | BIT(RMSE) | (has_vectors ? BIT(COSINE) : 0),
                         .reference = shaped_like(plan->reference, scores)};
    return 0;
}

static unsigned plan_built_in(MetricPlan *plan, const Objective *objective,
                              const Operands *operands) {
    const Tensor *scores = operands->outputs;
    const Loss *loss = &objective->loss;
    bool has_labels = operands->batch->target_count;
    LossKind kind = has_labels ? loss->kind : objective->teacher.kind;
    plan->reference = has_labels ? operands->batch->targets[0]
                                 : operands->taught[objective_teacher_scores(objective)];
    if (kind != LOSS_CROSS_ENTROPY && kind != LOSS_BCE)
        return plan_values(plan, scores);
    unsigned others =
        kind == LOSS_BCE ? plan_flags(plan, scores)
                         : plan_classes(plan, loss, scores,
                                        has_labels ? loss_class_axis(loss, scores, &plan->reference)
                                                   : loss_likely_axis(loss, scores->rank));
    if (!has_labels)
        plan->wanted = BIT(AGREEMENT);
    return has_labels ? others : 0;
}

/* A model that gives its own loss has its labels among its inputs. */
static unsigned plan_output(MetricPlan *plan, const Objective *objective,
                            const Operands *operands) {
    const Tensor *labels = NULL, *scores = &operands->outputs[1];
    for (int i = 0; i < objective->model->inputs.count; i++)
        if (string_equal(objective->model->inputs.items[i].name, "labels"))
            labels = &operands->batch->inputs[i];
    unsigned of_loss = objective->teacher.model ? 0 : BIT(PERPLEXITY);
    if (!labels || objective_scores(objective) < 0 || is_float(labels->dtype) ||
        !is_float(scores->dtype) || labels->rank != scores->rank - 1)
        return of_loss;
    /* Whether a text's labels are to be shifted is the model's secret. */
    plan->wanted = labels->rank == 2 ? of_loss : 0;
    if (labels->rank != 1 || labels->shape[0] != scores->shape[0] || scores->shape[1] < 2)
        return of_loss;
    plan->reference = *labels;
    return plan_classes(plan, &objective->loss, scores, 1);
}

/* Nothing shows what a module makes of its target, so only the user can ask for a metric. */
static unsigned plan_module(MetricPlan *plan, const Objective *objective, const Operands *operands,
                            Metric asked) {
    const Tensor *scores = operands->outputs;
    if (asked == METRIC_LOSS || !operands->batch->target_count || !is_float(scores->dtype))
        return 0;
    Tensor labels = plan->reference = operands->batch->targets[0];
    if (tensor_count(&labels) == tensor_count(scores) && VALUE_METRICS & 1U << asked)
        return plan_values(plan, scores);
    if (tensor_count(&labels) == tensor_count(scores)) /* one-hot, or several labels? */
        return scores->rank > 1 && scores->shape[1] > 1 ? 0 : plan_flags(plan, scores);
    if (labels.rank == scores->rank && labels.rank > 1 && labels.shape[1] == 1) {
        for (int axis = 1; axis + 1 < labels.rank; axis++)
            labels.shape[axis] = labels.shape[axis + 1];
        labels.rank--;
    }
    plan->reference = labels;
    int axis = is_float(labels.dtype) ? -1 : loss_class_axis(&objective->loss, scores, &labels);
    return axis < 0 ? 0 : plan_classes(plan, &objective->loss, scores, axis);
}

MetricPlan metrics_plan(Arena *arena, const Objective *objective, const Operands *operands,
                        Metric asked) {
    MetricPlan plan = {0};
    LossKind kind = objective->loss.kind;
    unsigned others = kind == LOSS_MODULE   ? plan_module(&plan, objective, operands, asked)
                      : kind == LOSS_OUTPUT ? plan_output(&plan, objective, operands)
                                            : plan_built_in(&plan, objective, operands);
    plan.wanted |= BIT(LOSS);
    if ((plan.wanted | others) & 1U << asked) {
        plan.wanted |= 1U << asked;
        return plan;
    }
    Text known = text_start(arena);
    for (Metric metric = 0; metric < METRIC_COUNT; metric++)
        if ((plan.wanted | others) & 1U << metric)
            text_add(&known, "%s%s", known.length ? ", " : "", metric_info[metric].key);
    const Batch *batch = operands->batch;
    if (asked == METRIC_AGREEMENT && batch->target_count)
        reject("the metric %s is for data without labels; those for this data are %s",
               metric_info[asked].key, known.chars);
    reject("the metric %s cannot be measured of the model's %s and %s; those that can are %s",
           metric_info[asked].key, tensor_describe(arena, operands->outputs),
           batch->target_count
               ? string_format(arena, "targets of %s", tensor_describe(arena, batch->targets))
               : "no targets",
           known.chars);
}

/* ---- The graph ---- */

enum { LABEL, GUESS, PLACE, SURPRISE };

static void attach_classes(const MetricPlan *plan, const Loss *loss, Node *scores,
                           Node *reference) {
    Graph *graph = scores->graph;
    int axis = plan->axis;
    Node *label = is_float(dtype_of(reference))
                      ? op_cast(op_on_axis(OP_argmax, widened(reference), axis), I32)
                      : loss_class_labels(loss, op_cast(reference, I64), axis);
    Node *classes =
        op_along(op_cast(op_iota(graph, extent_of(scores, axis)), I32), axis, rank_of(scores));
    Node *is_label = op_binary(OP_eq, classes, label);
    Node *own = op_reduce(OP_sum, only_where(is_label, scores), AXIS(axis));
    /* Of equal scores the first wins, as in torch.argmax. */
    Node *is_ahead = op_where(op_binary(OP_lt, classes, label), op_binary(OP_le, own, scores),
                              op_binary(OP_lt, own, scores));
    Node *logs = op_on_axis(OP_log_softmax, scores, axis);
    graph_add_output(graph, "label", label);
    graph_add_output(graph, "guess", op_on_axis(OP_argmax, scores, axis));
    graph_add_output(graph, "place", op_reduce(OP_sum, op_cast(is_ahead, I32), AXIS(axis)));
    graph_add_output(graph, "surprise",
                     op_unary(OP_neg, op_reduce(OP_sum, only_where(is_label, logs), AXIS(axis))));
}

enum { BOTH, EITHER, ELEMENTS };

static void attach_flags(const MetricPlan *plan, Node *scores, Node *reference) {
    Graph *graph = scores->graph;
    bool is_logit = plan->wanted & BIT(AGREEMENT);
    Node *guess = exceeds(scores, 0);
    Node *truth = exceeds(op_cast(reference, dtype_of(scores)), is_logit ? 0 : 0.5);
    Axes others = (AXIS(rank_of(scores)) - 1) & ~(plan->axis < 0 ? 0 : AXIS(plan->axis));
    for (int i = 0; i < 2; i++) {
        Node *counted = op_cast(op_binary(i ? OP_bit_or : OP_bit_and, guess, truth), I32);
        graph_add_output(graph, i ? "either" : "both", op_reduce(OP_sum, counted, others));
    }
    graph_add_output(graph, "elements", op_extent(graph, shape_count(&scores->type.shape)));
}

enum { ABSOLUTE, SQUARED, VALUES, COSINES, VECTORS };

static void attach_values(const MetricPlan *plan, Node *scores, Node *reference) {
    Graph *graph = scores->graph;
    reference = op_cast(reference, dtype_of(scores));
    Node *error = op_sub(scores, reference);
    graph_add_output(graph, "absolute", sum_of_all(op_unary(OP_abs, error)));
    graph_add_output(graph, "squared", sum_of_all(op_mul(error, error)));
    graph_add_output(graph, "values", op_extent(graph, shape_count(&scores->type.shape)));
    if (!(plan->wanted & BIT(COSINE)))
        return;
    Node *cosines = cosine_similarity(scores, reference);
    graph_add_output(graph, "cosines", sum_of_all(cosines));
    graph_add_output(graph, "vectors", op_extent(graph, shape_count(&cosines->type.shape)));
}

void metrics_attach(const MetricPlan *plan, const Objective *objective, Node *scores) {
    if (plan->form == COMPARES_NOTHING)
        return;
    Type type = {plan->reference.dtype, 0, scores->type.shape};
    if (plan->reference.rank < rank_of(scores))
        type.shape = shape_without(&scores->type.shape, plan->axis);
    Node *reference = graph_add_input(scores->graph, "reference", type);
    if (plan->form == COMPARES_CLASSES)
        attach_classes(plan, &objective->loss, widened(scores), reference);
    else
        (plan->form == COMPARES_FLAGS ? attach_flags : attach_values)(plan, widened(scores),
                                                                      reference);
}

/* ---- The sums ---- */

/* A metric is a sum over a count. The loss's second term comes after, and then each class's
 * intersection and union. */
typedef struct {
    double sum, count;
} Ratio;

enum { SECOND_TERM = METRIC_COUNT, FIRST_CLASS };

struct MetricSums {
    Arena *arena;
    MetricPlan plan;
    int64_t classes;
    Ratio *ratios;
    int ratio_count;
    Guesses guesses;
};

MetricSums *metrics_start(Arena *arena, const MetricPlan *plan, const Tensor *scores) {
    MetricSums *sums = NEW(arena, MetricSums);
    bool has_classes = plan->form == COMPARES_CLASSES || plan->form == COMPARES_FLAGS;
    int64_t classes = has_classes && plan->axis >= 0 ? scores->shape[plan->axis] : 1;
    int count = FIRST_CLASS + (plan->wanted & BIT(MEAN_IOU) ? (int)classes : 0);
    *sums =
        (MetricSums){arena, *plan, classes, NEW_ARRAY(arena, Ratio, count), .ratio_count = count};
    return sums;
}

static void add(MetricSums *sums, int64_t index, double sum, double count) {
    if (index >= sums->ratio_count)
        return;
    sums->ratios[index].sum += sum;
    sums->ratios[index].count += count;
}

void metrics_add_loss(MetricSums *sums, double total, double weight) {
    add(sums, METRIC_LOSS, total, weight);
    if (sums->plan.form == COMPARES_NOTHING)
        add(sums, METRIC_PERPLEXITY, total, weight);
}

void metrics_add_term(MetricSums *sums, double total, double weight) {
    add(sums, SECOND_TERM, total, weight);
}

static void add_classes(MetricSums *sums, const Tensor *results) {
    for (int64_t i = 0, count = tensor_count(&results[LABEL]); i < count; i++) {
        Guess guess = {((const int32_t *)results[LABEL].data)[i],
                       ((const int64_t *)results[GUESS].data)[i]};
        if (guess.label < 0 || guess.label >= sums->classes)
            continue;
        double surprise = tensor_get(&results[SURPRISE], i);
        bool is_right = guess.class == guess.label && !isnan(surprise);
        add(sums, METRIC_ACCURACY, is_right, 1);
        add(sums, METRIC_TOP5, ((const int32_t *)results[PLACE].data)[i] < TOP && !isnan(surprise),
            1);
        add(sums, METRIC_PERPLEXITY, surprise, 1);
        add(sums, FIRST_CLASS + guess.label, is_right, 1);
        add(sums, FIRST_CLASS + guess.class, 0, guess.class != guess.label);
        PUSH(sums->arena, sums->guesses, guess);
    }
}

static void add_flags(MetricSums *sums, const Tensor *results) {
    double elements = tensor_get(&results[ELEMENTS], 0), wrong = 0;
    for (int64_t i = 0, count = tensor_count(&results[BOTH]); i < count; i++) {
        double both = tensor_get(&results[BOTH], i), either = tensor_get(&results[EITHER], i);
        add(sums, FIRST_CLASS + i, both, either);
        wrong += either - both;
    }
    add(sums, METRIC_ACCURACY, elements - wrong, elements);
}

static void add_values(MetricSums *sums, const Tensor *results) {
    double count = tensor_get(&results[VALUES], 0);
    add(sums, METRIC_MAE, tensor_get(&results[ABSOLUTE], 0), count);
    add(sums, METRIC_RMSE, tensor_get(&results[SQUARED], 0), count);
    if (sums->plan.wanted & BIT(COSINE))
        add(sums, METRIC_COSINE, tensor_get(&results[COSINES], 0),
            tensor_get(&results[VECTORS], 0));
}

Guesses metrics_add(MetricSums *sums, const Tensor *results) {
    sums->guesses.count = 0;
    switch (sums->plan.form) {
    case COMPARES_NOTHING: break;
    case COMPARES_CLASSES: add_classes(sums, results); break;
    case COMPARES_FLAGS: add_flags(sums, results); break;
    case COMPARES_VALUES: add_values(sums, results); break;
    }
    return sums->guesses;
}

Score metrics_finish(const MetricSums *sums, int64_t samples, Ranks *ranks) {
    Arena *scratch = arena_create(sums->arena);
    Ratio *all = arena_copy(scratch, sums->ratios, (size_t)sums->ratio_count, sizeof *all);
    ranks_reduce(ranks, REDUCE_SUM, (double *)all, 2 * sums->ratio_count);
    all[METRIC_AGREEMENT] = all[METRIC_ACCURACY];
    /* A class that is neither there nor guessed has no IoU. */
    for (const Ratio *class = all + FIRST_CLASS; class < all + sums->ratio_count; class ++) {
        all[METRIC_MEAN_IOU].sum += class->count > 0 ? class->sum / class->count : 0;
        all[METRIC_MEAN_IOU].count += class->count > 0;
    }
    Score score = no_score();
    score.samples = samples;
    for (Metric metric = 0; metric < METRIC_COUNT; metric++)
        if (sums->plan.wanted & 1U << metric)
            score.values[metric] = all[metric].sum / all[metric].count;
    if (all[SECOND_TERM].count > 0)
        score.values[METRIC_LOSS] += all[SECOND_TERM].sum / all[SECOND_TERM].count;
    score.values[METRIC_PERPLEXITY] = exp(score.values[METRIC_PERPLEXITY]);
    score.values[METRIC_RMSE] = sqrt(score.values[METRIC_RMSE]);
    arena_free(scratch);
    return score;
}
