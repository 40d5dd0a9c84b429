/* The options of a trainer and of a quantizer, from their text. */
#include "api/api.h"
#include "train/settings.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const char *const truths[] = {"false", "true"};

typedef struct {
    Arena *arena;
    const char *const *values;
    Blame blame; /* names the option that was last asked for */
} Reader;

/* NULL if it was not given. */
static const char *value_of(Reader *reader, Option option) {
    reader->blame.name = option_names[option];
    return reader->values[option];
}

static int read_one_of(Reader *reader, Option option, const char *const *names, int count,
                       int usual) {
    const char *value = value_of(reader, option);
    if (!value)
        return usual;
    Text choices = text_start(reader->arena);
    for (int i = 0; i < count; i++) {
        if (string_equal(value, names[i]))
            return i;
        text_add(&choices, "%s%s", i == count - 1 ? " or " : i ? ", " : "", names[i]);
    }
    reject("expected %s, got '%.100s'", choices.chars, value);
}

static int read_choice(Reader *reader, Option option, const char *const names[2], int usual) {
    return read_one_of(reader, option, names, 2, usual);
}

int option_choice(Arena *arena, const char *const *values, Option option,
                  const char *const names[2], int usual) {
    Reader reader = {.arena = arena, .values = values};
    blame_push(&reader.blame, "option", NULL);
    int choice = read_choice(&reader, option, names, usual);
    blame_pop(&reader.blame);
    return choice;
}

bool option_truth(Arena *arena, const char *const *values, Option option, bool usual) {
    return option_choice(arena, values, option, truths, usual);
}

/* From 0 up to, and not including, `limit`. */
static double read_real(Reader *reader, Option option, double limit, const char *range,
                        double usual) {
    const char *value = value_of(reader, option);
    if (!value)
        return usual;
    char *end;
    double real = string_to_real(value, &end);
    if (end == value || *end || !(real >= 0 && real < limit))
        reject("expected a number %s, got '%.100s'", range, value);
    return real;
}

static int64_t read_integer(Reader *reader, Option option, int64_t least, const char *kind,
                            int64_t usual) {
    const char *value = value_of(reader, option);
    if (!value)
        return usual;
    char *end;
    errno = 0;
    int64_t integer = strtoll(value, &end, 10);
    if (end == value || *end || errno || integer < least)
        reject("expected %s, got '%.100s'", kind, value);
    return integer;
}

static const char *const *read_patterns(Reader *reader, Option option, int *count) {
    const char *value = value_of(reader, option);
    LIST(const char *) patterns = {0};
    for (char *rest = value ? string_copy(reader->arena, value) : NULL; rest;)
        PUSH(reader->arena, patterns, strsep(&rest, ","));
    *count = patterns.count;
    return patterns.items;
}

TrainOptions train_options_parse(Arena *arena, const char *const *values, int64_t *classes) {
    static const char positive[] = "that is not negative";
    Reader reader = {.arena = arena, .values = values};
    blame_push(&reader.blame, "option", NULL);
    TrainOptions options = {.optimizer = default_optimizer((OptimizerKind)read_choice(
                                &reader, OPTIMIZER, optimizer_names, OPTIMIZER_ADAMW))};
    Optimizer *optimizer = &options.optimizer;
    optimizer->momentum = read_real(&reader, MOMENTUM, 1, "from 0 to below 1", optimizer->momentum);
    optimizer->weight_decay =
        read_real(&reader, WEIGHT_DECAY, INFINITY, positive, optimizer->weight_decay);
    optimizer->clip = read_real(&reader, CLIP, INFINITY, positive, 0);
    Loss *loss = &options.loss;
    *loss = named_loss(
        read_one_of(&reader, LOSS, loss_names, COUNT_OF(loss_names), LOSS_CROSS_ENTROPY));
    loss->smoothing = read_real(&reader, LABEL_SMOOTHING, nextafter(1, 2), "from 0 to 1", 0);
    loss->ignore_index =
        read_integer(&reader, IGNORE_INDEX, INT64_MIN, "an integer", DEFAULT_IGNORE_INDEX);
    options.accumulates = read_choice(&reader, ACCUMULATE, truths, false);
    options.freezes_norms = read_choice(&reader, FREEZE_NORMS, truths, false);
    options.seed = (uint64_t)read_integer(&reader, SEED, 0, "a whole number", 0);
    *classes = read_integer(&reader, CLASSES, 1, "a whole number above 0", 0);
    options.freeze = read_patterns(&reader, FREEZE, &options.freeze_count);
    blame_pop(&reader.blame);
    if (loss->kind == LOSS_MSE && (values[LABEL_SMOOTHING] || values[IGNORE_INDEX]))
        reject("the options label_smoothing and ignore_index go with cross-entropy, not with mse");
    return options;
}

QuantOptions quant_options_parse(Arena *arena, const char *const *values) {
    static const char *const bits[] = {"8", "4"};
    Reader reader = {.arena = arena, .values = values};
    blame_push(&reader.blame, "option", NULL);
    bool like_torchao = read_choice(&reader, LIKE_TORCHAO, truths, false);
    QuantOptions options = default_quant_options(like_torchao);
    options.like_torchao = like_torchao;
    options.preset = (Preset)read_choice(&reader, PRESET, preset_names, options.preset);
    options.observer = (ObserverKind)read_one_of(&reader, OBSERVER, observer_names,
                                                 COUNT_OF(observer_names), options.observer);
    options.weight_bits = read_choice(&reader, WEIGHT_BITS, bits, 0) ? 4 : 8;
    options.per_tensor = read_choice(&reader, PER_TENSOR, truths, false);
    options.weights_only = read_choice(&reader, WEIGHTS_ONLY, truths, false);
    options.skip = read_patterns(&reader, SKIP, &options.skip_count);
    options.freeze_norms_after =
        read_integer(&reader, FREEZE_NORMS_AFTER, 0, "a whole number", FREEZE_BY_DEFAULT);
    options.freeze_observers_after =
        read_integer(&reader, FREEZE_OBSERVERS_AFTER, 0, "a whole number", FREEZE_BY_DEFAULT);
    options.checks = read_choice(&reader, CHECK, truths, true);
    options.max_drop = read_real(&reader, MAX_DROP, INFINITY, "that is not negative", -1);
    options.min_snr = read_real(&reader, MIN_SNR, INFINITY, "that is not negative", -1);
    blame_pop(&reader.blame);
    if (!options.checks && (values[MAX_DROP] || values[MIN_SNR]))
        reject("the options max_drop and min_snr are bounds of the check, which is turned off");
    return options;
}
