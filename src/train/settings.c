#include "train/settings.h"

#include "base/checksum.h"
#include "base/sha256.h"
#include "data/format.h"
#include "pt2/origin.h"
#include "pt2/write.h"
#include "quant/plan.h"

#include <inttypes.h>

const char *const optimizer_names[2] = {[OPTIMIZER_SGD] = "sgd", [OPTIMIZER_ADAMW] = "adamw"};

Optimizer default_optimizer(OptimizerKind kind) {
    if (kind == OPTIMIZER_SGD)
        return (Optimizer){.kind = kind};
    return (Optimizer){
        .kind = kind, .momentum = 0.9, .beta2 = 0.999, .epsilon = 1e-8, .weight_decay = 0.01};
}

Optimizer default_qat_optimizer(OptimizerKind kind) {
    Optimizer optimizer = default_optimizer(kind);
    optimizer.momentum = 0.9;
    optimizer.weight_decay = 0;
    return optimizer;
}

/* A tenth of the rates of float training. They fall to zero, so that weights stop flipping between
 * two codes before the end. */
RateSchedule default_qat_schedule(OptimizerKind kind) {
    return (RateSchedule){RATE_COSINE, kind == OPTIMIZER_SGD ? 1e-3 : 1e-4, 0};
}

void add_integer(Arena *arena, PropertyList *properties, const char *key, int64_t value) {
    PUSH(arena, *properties, (Property){key, string_format(arena, "%" PRId64, value)});
}

void add_real(Arena *arena, PropertyList *properties, const char *key, double value) {
    Text text = text_start(arena);
    text_add_real(&text, value);
    PUSH(arena, *properties, (Property){key, text.chars});
}

Digest model_digest(Arena *arena, const Model *model) {
    Sha256 hash = sha256_start();
    FOR_EACH (weight, model->weights) {
        Arena *scratch = arena_create(arena);
        Tensor values = weight_read(scratch, *weight);
        uint32_t checksum = checksum_add(0, values.data, (size_t)tensor_bytes(&values));
        sha256_add_string(&hash, (*weight)->name);
        sha256_add(&hash, &checksum, sizeof checksum);
        arena_free(scratch);
    }
    if (model->origin)
        origin_hash_calls(arena, model, &hash);
    return sha256_finish(hash);
}

static const char *joined(Arena *arena, int count, const char *const *patterns) {
    Text text = text_start(arena);
    for (int i = 0; i < count; i++)
        text_add(&text, "%s%s", i ? "," : "", patterns[i]);
    return text.chars;
}

static void add_quantization(Arena *arena, PropertyList *settings, const Quantizer *quantizer) {
    const QuantOptions *options = quantizer_options(quantizer);
    PUSH(arena, *settings, (Property){"method", method_names[options->method]});
    PUSH(arena, *settings, (Property){"preset", preset_names[options->preset]});
    PUSH(arena, *settings, (Property){"observer", observer_names[options->observer]});
    add_integer(arena, settings, "weight_bits", options->weight_bits);
    if (options->group_size < 0)
        PUSH(arena, *settings, (Property){"group_size", "default"});
    else
        add_integer(arena, settings, "group_size", options->group_size);
    add_integer(arena, settings, "per_tensor", options->per_tensor);
    add_integer(arena, settings, "weights_only", options->weights_only);
    add_integer(arena, settings, "like_torchao", options->like_torchao);
    add_integer(arena, settings, "freeze_norms_after", options->freeze_norms_after);
    add_integer(arena, settings, "freeze_observers_after", options->freeze_observers_after);
    PUSH(arena, *settings, (Property){"skip", joined(arena, options->skip_count, options->skip)});
    PUSH(arena, *settings, (Property){"plan", quantizer_plan_text(arena, quantizer)});
}

static void add_digest(Arena *arena, PropertyList *settings, const char *key, const Model *model) {
    const char *digest = model ? string_copy(arena, model_digest(arena, model).hex) : "";
    PUSH(arena, *settings, (Property){key, digest});
}

static void add_objective(Arena *arena, PropertyList *settings, const Objective *objective) {
    const Loss *loss = &objective->loss;
    const Distillation *teacher = &objective->teacher;
    PUSH(arena, *settings, (Property){"loss", loss_name(loss)});
    add_digest(arena, settings, "loss_module", objective->module);
    add_integer(arena, settings, "ignore_index", loss->ignore_index);
    add_real(arena, settings, "label_smoothing", loss->smoothing);
    Text weights = text_start(arena);
    for (int64_t i = 0; loss->class_weights.data && i < loss->class_weights.shape[0]; i++) {
        text_add(&weights, "%s", i ? "," : "");
        text_add_real(&weights, tensor_get(&loss->class_weights, i));
    }
    PUSH(arena, *settings, (Property){"class_weights", weights.chars});
    add_digest(arena, settings, "teacher", teacher->model);
    if (!teacher->model)
        return;
    PUSH(arena, *settings, (Property){"teacher_loss", loss_name(&(Loss){.kind = teacher->kind})});
    add_real(arena, settings, "temperature", teacher->temperature);
    add_real(arena, settings, "teacher_weight", teacher->weight);
}

static const char *describe_groups(Arena *arena, const TrainOptions *options) {
    Text text = text_start(arena);
    FOR_EACH (rule, options->groups) {
        text_add(&text, "%s%s at ", text.length ? "," : "", rule->pattern);
        text_add_real(&text, rule->group.rate_factor);
        text_add(&text, " of the rate and a decay of ");
        text_add_real(&text, rule->group.weight_decay);
    }
    return text.chars;
}

PropertyList trainer_settings(Arena *arena, const Model *model, const TrainOptions *options,
                              Autocast autocast) {
    PropertyList settings = {0};
    const Optimizer *optimizer = &options->optimizer;
    add_integer(arena, &settings, "seed", (int64_t)options->seed);
    add_digest(arena, &settings, "model", model);
    add_objective(arena, &settings, &options->objective);
    PUSH(arena, settings, (Property){"optimizer", optimizer_names[optimizer->kind]});
    add_real(arena, &settings, "momentum", optimizer->momentum);
    add_real(arena, &settings, "beta2", optimizer->beta2);
    add_real(arena, &settings, "epsilon", optimizer->epsilon);
    add_real(arena, &settings, "weight_decay", optimizer->weight_decay);
    PUSH(arena, settings, (Property){"param_groups", describe_groups(arena, options)});
    PUSH(arena, settings, (Property){"decay", options->spares_norms ? "weights" : "all"});
    add_real(arena, &settings, "clip", optimizer->clip);
    PUSH(arena, settings,
         (Property){"freeze", joined(arena, options->freeze_count, options->freeze)});
    PUSH(arena, settings, (Property){"freeze_norms", options->freezes_norms ? "true" : "false"});
    PUSH(arena, settings, (Property){"state", options->resets_state ? "reset" : "carry"});
    if (options->quantizer)
        add_quantization(arena, &settings, options->quantizer);
    PUSH(arena, settings, (Property){"autocast", autocast_names[autocast]});
    return settings;
}

bool names_weights_file(const char *path) {
    return name_has_ending(path, "safetensors");
}

void save_weights(Arena *arena, const Model *model, const Weight *const *weights,
                  const ModelMetadata *metadata, const char *path) {
    Arena *scratch = arena_create(arena);
    if (names_weights_file(path))
        safetensors_write_state(scratch, path, model, weights);
    else
        pt2_write(scratch, path, model, weights, metadata);
    arena_free(scratch);
}
