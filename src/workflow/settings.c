#include "workflow/settings.h"

#include "base/integer.h"
#include "evaluate/teacher.h"
#include "program/library.h"
#include "train/settings.h"

static const double usual_rates[] = {[OPTIMIZER_SGD] = 0.01, [OPTIMIZER_ADAMW] = 0.001};

CompileOptions compile_options(const Options *options, const Device *device, Ranks *ranks) {
    return (CompileOptions){.device = device,
                            .threads = options->threads ? (int)options->threads
                                                        : ranks_default_threads(ranks),
                            .cache_directory = options->cache,
                            .cache_limit = min_int(options->cache_limit, INT64_MAX >> 20) << 20,
                            .mode = (Mode)(MODE_EVAL + options->mode),
                            .seed = (uint64_t)options->seed,
                            .autocast = (Autocast)(AUTOCAST_BF16 + options->autocast),
                            .avoids_winograd = !options->winograd,
                            .resets_state = options->state,
                            .ranks = ranks,
                            .tuning_file = options->tuning};
}

Fit fit_wanted_shapes(Arena *arena, const Options *options, const Model *model) {
    const Graph *graph = model->graph;
    Shapes shapes = options->input_shapes;
    if (!shapes.count)
        return (Fit){graph, NULL};
    Blame blame;
    blame_push(&blame, "option", SPELT(options, input_shapes));
    for (int i = 0; i < shapes.count && i < graph->inputs.count; i++)
        shapes.items[i].dtype = dtype_of(graph->inputs.items[i].node);
    Fit fit = fit_model(arena, model, shapes.count, shapes.items, options->resize);
    blame_pop(&blame);
    return fit;
}

Preprocessing preprocessing(const Options *options) {
    return (Preprocessing){options->preprocess, options->mean, options->std,
                           HAS(options, crop) ? options->crop : -1};
}

static const Model *load_helper(Arena *arena, const char *role, const char *path) {
    Blame blame;
    blame_push(&blame, NULL, role);
    const Model *model = model_load_any(arena, path, NULL);
    model_require_complete(arena, model);
    model_require_nodes(model);
    blame_pop(&blame);
    return model;
}

static Tensor class_weights(Arena *arena, const Options *options) {
    Reals given = options->class_weights;
    Tensor weights = tensor_create(arena, F32, 1, &(int64_t){given.count});
    double sum = 0;
    for (int i = 0; i < given.count; i++) {
        tensor_set(&weights, i, given.items[i]);
        sum += tensor_get(&weights, i);
    }
    if (!(sum > 0))
        reject("%s gives every class a weight of 0", SPELT(options, class_weights));
    return weights;
}

void objective_set_teacher(Arena *arena, Objective *objective, const Options *options,
                           const Model *teacher, const CompileOptions *compile) {
    LossKind kind = objective->loss.kind;
    objective->teacher = (Distillation){
        teacher, teacher_create(arena, teacher, objective->model, compile, options->resize),
        kind < LOSS_OUTPUT ? kind : LOSS_CROSS_ENTROPY, options->temperature,
        .weight = options->teacher_weight};
}

Objective objective_open(Arena *arena, const Options *options, const Model *model,
                         const CompileOptions *compile) {
    Objective objective = {loss_named(options->loss ? options->loss : "cross-entropy"),
                           .model = model->graph};
    objective.loss.ignore_index = options->ignore_index;
    objective.loss.smoothing = options->label_smoothing;
    if (HAS(options, class_weights))
        objective.loss.class_weights = class_weights(arena, options);
    if (objective.loss.kind == LOSS_MODULE)
        objective.module = load_helper(arena, "the loss", options->loss);
    if (options->teacher)
        objective_set_teacher(arena, &objective, options,
                              load_helper(arena, "the teacher", options->teacher), compile);
    objective_settle(arena, &objective);
    if (options->teacher && !objective_has_teacher_term(&objective) &&
        (HAS(options, temperature) || HAS(options, teacher_weight)))
        reject("the loss takes the teacher's outputs itself, so %s and %s have no part in it",
               SPELT(options, temperature), SPELT(options, teacher_weight));
    return objective;
}

QuantOptions quant_options(const Options *options, bool is_qat) {
    bool is_plain = options->method == METHOD_PLAIN || options->like_torchao;
    QuantOptions quant = default_quant_options(is_plain ? METHOD_PLAIN : METHOD_BEST, is_qat);
    quant.preset = (Preset)options->preset;
    if (HAS(options, observer))
        quant.observer = (ObserverKind)options->observer;
    if (HAS(options, freeze_norms_after))
        quant.freeze_norms_after = options->freeze_norms_after;
    if (HAS(options, freeze_observers_after))
        quant.freeze_observers_after = options->freeze_observers_after;
    if (HAS(options, max_drop))
        quant.max_drop = options->max_drop;
    if (HAS(options, min_snr))
        quant.min_snr = options->min_snr;
    quant.weight_bits = options->weight_bits ? 4 : 8;
    if (HAS(options, group_size))
        quant.group_size = (int64_t)options->group_size;
    if (HAS(options, kv_bits))
        quant.cache_bits = (const int[]){16, 8, 32}[options->kv_bits];
    quant.per_tensor = options->per_tensor;
    quant.full_range = options->full_range;
    quant.weights_only = options->weights_only;
    quant.like_torchao = options->like_torchao;
    quant.skip_count = options->skip.count;
    quant.skip = options->skip.items;
    quant.checks = options->check;
    quant.widens = options->mixed_precision;
    return quant;
}

RateSchedule rate_schedule(const Options *options, bool is_qat) {
    OptimizerKind kind = (OptimizerKind)options->optimizer;
    RateSchedule schedule =
        is_qat ? default_qat_schedule(kind) : (RateSchedule){RATE_CONSTANT, usual_rates[kind], 0};
    if (HAS(options, schedule))
        schedule.curve = (RateCurve)options->schedule;
    if (HAS(options, lr))
        schedule.peak = options->lr;
    schedule.warm_up = options->warmup;
    return schedule;
}

TrainOptions train_options(Arena *arena, const Options *options, const Objective *objective,
                           bool is_qat) {
    Optimizer optimizer =
        (is_qat ? default_qat_optimizer : default_optimizer)((OptimizerKind)options->optimizer);
    if (HAS(options, momentum))
        optimizer.momentum = options->momentum;
    if (HAS(options, weight_decay))
        optimizer.weight_decay = options->weight_decay;
    optimizer.clip = options->clip;
    TrainOptions train = {*objective,
                          optimizer,
                          .spares_norms = options->decay,
                          .accumulates = options->accumulate != 1,
                          .freezes_norms = options->freeze_norms,
                          .syncs_norms = options->sync_bn,
                          .resets_state = options->state,
                          .seed = (uint64_t)options->seed,
                          .freeze_count = options->freeze.count,
                          .freeze = options->freeze.items};
    double peak = rate_schedule(options, is_qat).peak;
    FOR_EACH (given, options->param_groups) {
        ParameterGroup group = {given->lr < 0 ? 1 : given->lr / peak, given->weight_decay < 0
                                                                          ? optimizer.weight_decay
                                                                          : given->weight_decay};
        PUSH(arena, train.groups, (GroupRule){given->pattern, group});
    }
    return train;
}
