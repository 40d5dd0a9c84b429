/* Options are kept as text. Each is checked when it is set, and parsed again when it is used. */
#include "api/api.h"
#include "graph/signature.h"
#include "passes/passes.h"
#include "runtime/pool.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_THREADS = 1024 };

const char *const option_names[OPTION_COUNT] = {
    [DEVICE] = "device",
    [TARGET] = "target",
    [THREADS] = "threads",
    [CACHE] = "cache",
    [INPUT_SHAPES] = "input_shapes",
    [AUTOCAST] = "autocast",
    [WINOGRAD] = "winograd",
    [TUNING] = "tuning",
    [MODE] = "mode",
    [RESIZE] = "resize",
    [STATE] = "state",
    [LOSS] = "loss",
    [LABEL_SMOOTHING] = "label_smoothing",
    [IGNORE_INDEX] = "ignore_index",
    [OPTIMIZER] = "optimizer",
    [MOMENTUM] = "momentum",
    [WEIGHT_DECAY] = "weight_decay",
    [CLIP] = "clip",
    [ACCUMULATE] = "accumulate",
    [FREEZE] = "freeze",
    [FREEZE_NORMS] = "freeze_norms",
    [CLASSES] = "classes",
    [SEED] = "seed",
    [PRESET] = "preset",
    [OBSERVER] = "observer",
    [WEIGHT_BITS] = "weight_bits",
    [PER_TENSOR] = "per_tensor",
    [WEIGHTS_ONLY] = "weights_only",
    [SKIP] = "skip",
    [FREEZE_NORMS_AFTER] = "freeze_norms_after",
    [FREEZE_OBSERVERS_AFTER] = "freeze_observers_after",
    [LIKE_TORCHAO] = "like_torchao",
    [CHECK] = "check",
    [MAX_DROP] = "max_drop",
    [MIN_SNR] = "min_snr",
};

static const char *const state_names[] = {"carry", "reset"};

struct taper_options {
    Handle handle;
    const char *values[OPTION_COUNT]; /* NULL for the default */
};

/* Skips spaces, then `mark` if it comes next. */
static bool take(const char **text, char mark) {
    *text += strspn(*text, " ");
    if (**text != mark)
        return false;
    *text += mark != '\0';
    return true;
}

/* Negative if no whole number comes next. */
static int64_t take_number(const char **text) {
    char *end;
    errno = 0;
    int64_t number = strtoll(*text, &end, 10);
    bool taken = end != *text && !errno;
    *text = end;
    return taken ? number : -1;
}

static int parse_threads(const char *value) {
    const char *rest = value;
    int64_t threads = take_number(&rest);
    if (threads < 1 || threads > MOST_THREADS || !take(&rest, '\0'))
        reject("expected a number from 1 to %d, got '%.100s'", MOST_THREADS, value);
    return (int)threads;
}

static Autocast parse_autocast(const char *value) {
    for (Autocast autocast = AUTOCAST_BF16; autocast <= AUTOCAST_FP16; autocast++)
        if (string_equal(value, autocast_names[autocast]))
            return autocast;
    reject("expected bf16 or fp16, got '%.100s'", value);
}

static bool take_shape(const char **text, Tensor *tensor) {
    if (!take(text, '['))
        return false;
    if (take(text, ']'))
        return true;
    do {
        int64_t extent = take_number(text);
        if (extent < 0 || tensor->rank == MAX_RANK)
            return false;
        tensor->shape[tensor->rank++] = extent;
    } while (take(text, ','));
    return take(text, ']');
}

typedef LIST(Tensor) Shapes;

static Shapes parse_shapes(Arena *arena, const char *value) {
    Shapes shapes = {0};
    const char *rest = value;
    bool valid;
    do {
        Tensor tensor = {0};
        valid = take_shape(&rest, &tensor);
        PUSH(arena, shapes, tensor);
    } while (valid && take(&rest, ','));
    if (!valid || !take(&rest, '\0'))
        reject("expected shapes such as [1,3,224,224],[1,8], got '%.100s'", value);
    return shapes;
}

static const int64_t *resolve_sizes(Arena *arena, const Graph **relaxed,
                                    const char *const *values) {
    const Graph *graph = *relaxed;
    bool resizes = option_truth(arena, values, RESIZE, false);
    Blame blame;
    blame_push(&blame, "option", option_names[INPUT_SHAPES]);
    Shapes shapes = parse_shapes(arena, values[INPUT_SHAPES]);
    for (int i = 0; i < shapes.count && i < graph->inputs.count; i++)
        shapes.items[i].dtype = dtype_of(graph->inputs.items[i].node);
    graph = *relaxed = pass_resize(arena, graph, shapes.count, shapes.items, resizes);
    int64_t *sizes = NEW_ARRAY(arena, int64_t, graph->symbols.count);
    signature_match(arena, graph, shapes.count, shapes.items, sizes);
    blame_pop(&blame);
    return sizes;
}

const char *const *options_values(const taper_options *options) {
    static const char *const defaults[OPTION_COUNT] = {0};
    return options ? options->values : defaults;
}

CompileOptions options_resolve(Arena *arena, const taper_options *options, const Graph **graph) {
    const char *const *values = options_values(options);
    return (CompileOptions){
        .device = device_find(arena, values[DEVICE], values[TARGET]),
        .threads = values[THREADS] ? parse_threads(values[THREADS]) : pool_default_threads(),
        .mode = (Mode)(MODE_EVAL + option_choice(arena, values, MODE, mode_names, -1)),
        .seed = values[SEED] ? strtoull(values[SEED], NULL, 10) : 0,
        .resets_state = option_choice(arena, values, STATE, state_names, 0),
        .autocast = values[AUTOCAST] ? parse_autocast(values[AUTOCAST]) : AUTOCAST_OFF,
        .avoids_winograd = !option_truth(arena, values, WINOGRAD, true),
        .tuning_file = values[TUNING] ? string_copy(arena, values[TUNING]) : NULL,
        .cache_directory = values[CACHE] ? string_copy(arena, values[CACHE]) : NULL,
        .sizes = graph && values[INPUT_SHAPES] ? resolve_sizes(arena, graph, values) : NULL};
}

static void check_value(Arena *scratch, Option option, const char *value) {
    Blame blame;
    blame_push(&blame, "option", option_names[option]);
    if (!value[0])
        reject("the value is empty; NULL gives the default");
    if (option == DEVICE)
        device_check_names(scratch, value, NULL);
    else if (option == TARGET)
        device_check_names(scratch, NULL, value);
    else if (option == THREADS)
        parse_threads(value);
    else if (option == INPUT_SHAPES)
        parse_shapes(scratch, value);
    else if (option == AUTOCAST)
        parse_autocast(value);
    blame_pop(&blame);
    const char *alone[OPTION_COUNT] = {0};
    alone[option] = value;
    option_truth(scratch, alone, WINOGRAD, true);
    option_truth(scratch, alone, RESIZE, false);
    option_choice(scratch, alone, MODE, mode_names, 0);
    option_choice(scratch, alone, STATE, state_names, 0);
    train_options_parse(scratch, alone, &(int64_t){0});
    quant_options_parse(scratch, alone);
}

static Option find_option(Arena *scratch, const char *name) {
    Text known = text_start(scratch);
    for (Option option = 0; option < OPTION_COUNT; option++) {
        if (string_equal(name, option_names[option]))
            return option;
        text_add(&known, "%s%s", option ? ", " : "", option_names[option]);
    }
    reject("unknown option '%.100s'; the options are %s", name, known.chars);
}

typedef struct {
    Call call;
    taper_options *options;
    const char *name, *value;
} Assignment;

static void set(void *argument) {
    Assignment *given = argument;
    REQUIRE(given->options, "options");
    REQUIRE(given->name, "name");
    Arena *scratch = api_scratch(&given->call);
    Option option = find_option(scratch, given->name);
    if (given->value)
        check_value(scratch, option, given->value);
    given->options->values[option] =
        given->value ? string_copy(given->options->handle.arena, given->value) : NULL;
}

taper_status taper_options_set(taper_options *options, const char *name, const char *value) {
    Assignment given = {{0}, options, name, value};
    return api_call(&given.call, set);
}

typedef struct {
    Call call;
    taper_options **result;
} Creation;

static void create(void *argument) {
    Creation *given = argument;
    REQUIRE(given->result, "options");
    api_create_handle(&given->call, sizeof(taper_options));
}

taper_status taper_options_create(taper_options **options) {
    Creation given = {{0}, options};
    taper_status status = api_call(&given.call, create);
    if (options)
        *options = (taper_options *)given.call.created;
    return status;
}

void taper_options_free(taper_options *options) {
    handle_release(options);
}
