#include "cli/flags.h"

#include "base/integer.h"
#include "data/output_name.h"
#include "standalone/standalone.h"
#include "train/settings.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 1024, MAX_COUNT = 100000000, MAX_SUGGESTED_LENGTH = 32 };

/* Insertions, deletions, replacements and swaps of neighbours. */
static int64_t edit_distance(const char *a, const char *b) {
    int64_t cost[MAX_SUGGESTED_LENGTH + 1][MAX_SUGGESTED_LENGTH + 1] = {{0}};
    int rows = (int)strnlen(a, MAX_SUGGESTED_LENGTH);
    int columns = (int)strnlen(b, MAX_SUGGESTED_LENGTH);
    for (int i = 0; i <= rows; i++) {
        for (int j = 0; j <= columns; j++) {
            int64_t best = i + j;
            if (i && j)
                best = min_int(cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]),
                               min_int(cost[i - 1][j], cost[i][j - 1]) + 1);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = min_int(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[rows][columns];
}

static _Noreturn void reject_unknown(Arena *arena, const char *noun, const char *word, int count,
                                     const char *const *known) {
    const char *nearest = NULL, *bare = word + strspn(word, "-");
    int64_t least = strlen(bare) > 4 ? 3 : 2;
    for (int i = 0; i < count; i++) {
        const char *name = known[i] + strspn(known[i], "-");
        bool related =
            bare[0] && (string_starts_with(name, bare) || string_starts_with(bare, name));
        int64_t distance = min_int(edit_distance(bare, name), related ? 1 : least);
        if (distance < least) {
            nearest = known[i];
            least = distance;
        }
    }
    reject("unknown %s '%.100s'%s", noun, string_printable(arena, word),
           nearest ? string_format(arena, "; did you mean '%s'?", nearest) : "");
}

static Command find_command(Arena *arena, const char *word) {
    const char *known[COMMAND_NONE];
    for (Command command = 0; command < COMMAND_NONE; command++) {
        known[command] = command_table[command].name;
        if (string_equal(word, known[command]))
            return command;
    }
    if (string_ends_with(word, ".pt2"))
        reject("a command comes first, as in 'taper run %.1000s'", string_printable(arena, word));
    reject_unknown(arena, "command", word, COMMAND_NONE, known);
}

static const Flag *find_flag(Arena *arena, const char *word, Command command) {
    const char **known = NEW_ARRAY(arena, const char *, flag_count);
    int count = 0;
    bool elsewhere = false;
    for (const Flag *flag = flag_table; flag < flag_table + flag_count; flag++) {
        bool named =
            string_equal(word, flag->name) || (flag->letter && word[1] == flag->letter && !word[2]);
        if (named && flag_applies(flag, command))
            return flag;
        elsewhere |= named;
        if (flag_applies(flag, command))
            known[count++] = flag->name;
    }
    if (elsewhere && command == COMMAND_NONE)
        reject("a command must come before %s", word);
    if (elsewhere)
        reject("'taper %s' does not take %s", command_table[command].name, word);
    reject_unknown(arena, "option", word, count, known);
}

static bool parse_count(const char *word, int *count) {
    char *end;
    long number = strtol(word, &end, 10);
    *count = (int)number;
    return !*end && number >= 1 && number <= MAX_COUNT;
}

static bool parse_integer(const char *word, int64_t least, int64_t *integer) {
    char *end;
    errno = 0;
    *integer = strtoll(word, &end, 10);
    return !*end && !errno && *integer >= least;
}

static bool parse_choice(const char *word, const char *choices, int *choice) {
    for (*choice = 0; *choices; ++*choice) {
        size_t length = strcspn(choices, "|");
        if (strlen(word) == length && string_starts_with(choices, word))
            return true;
        choices += length + (choices[length] == '|');
    }
    return false;
}

static bool parse_real(const char *word, double *real) {
    char *end;
    *real = string_to_real(word, &end);
    return !*end && isfinite(*real) && *real >= 0;
}

static bool parse_channels(const char *word, Channels *channels) {
    for (channels->count = 0; channels->count < MAX_CHANNELS;) {
        char *end;
        double value = string_to_real(word, &end);
        if (end == word || !isfinite((float)value) || (*end && *end != ','))
            return false;
        channels->values[channels->count++] = value;
        if (!*end)
            return channels->count == 1 || channels->count == MAX_CHANNELS;
        word = end + 1;
    }
    return false;
}

static bool parse_stage(const char *word, Stage *stage) {
    for (*stage = STAGE_GRAPH; *stage <= STAGE_BINARY; ++*stage)
        if (string_equal(word, stage_words[*stage]))
            return true;
    return false;
}

/* Returns NULL, or what the value should have been. */
static const char *store_value(Arena *arena, const Flag *flag, const char *word, Options *options) {
    void *member = (char *)options + flag->offset;
    switch (flag->value) {
    case VALUE_NONE: *(bool *)member = true; return word ? "no value" : NULL;
    case VALUE_TEXT: *(const char **)member = word; return NULL;
    case VALUE_COUNT: return parse_count(word, member) ? NULL : "a whole number, 1 to 100000000";
    case VALUE_PATTERNS: PUSH(arena, *(Patterns *)member, word); return NULL;
    case VALUE_WHOLE: return parse_integer(word, 0, member) ? NULL : "a whole number, 0 or more";
    case VALUE_INTEGER: return parse_integer(word, INT64_MIN, member) ? NULL : "an integer";
    case VALUE_CHOICE:
        return parse_choice(word, flag->placeholder, member) ? NULL : flag->placeholder;
    case VALUE_REAL: return parse_real(word, member) ? NULL : "a number that is not negative";
    case VALUE_CHANNELS:
        return parse_channels(word, member) ? NULL : "one number, or three with commas between";
    case VALUE_STAGE: return parse_stage(word, member) ? NULL : flag->about;
    }
    unreachable();
}

/* Returns whether it took `next`, which may be NULL, as its value. */
static bool parse_flag(Arena *arena, const char *word, const char *next, Options *options) {
    char *name = string_copy(arena, word), *attached = strchr(name, '=');
    if (attached)
        *attached++ = '\0';
    const Flag *flag = find_flag(arena, name, options->command);
    bool takes_next = flag->value != VALUE_NONE && !attached;
    const char *value = takes_next ? next : attached;
    if (flag->value != VALUE_NONE &&
        (!value || !value[0] || (takes_next && string_starts_with(value, "--"))))
        reject("%s needs a value: %s %s", name, name, flag->placeholder);
    const char *wanted = store_value(arena, flag, value, options);
    if (wanted)
        reject("%s takes %s, not '%.100s'", name, wanted, string_printable(arena, value));
    PUSH(arena, options->given,
         (GivenFlag){flag->name, value, flag->value == VALUE_TEXT, flag->value == VALUE_PATTERNS});
    if (flag->commands & IF_IT_TRAINS)
        options->quantize.training_flag = flag->name;
    return takes_next;
}

static void parse_operand(Arena *arena, const char *word, Options *options) {
    if (options->command == COMMAND_NONE && string_equal(word, "help"))
        options->help = true;
    else if (options->command == COMMAND_NONE)
        options->command = find_command(arena, word);
    else if (!word[0])
        reject("a file's name is empty");
    else if (command_table[options->command].takes_model && !options->model)
        options->model = word;
    else if (command_table[options->command].takes_inputs)
        PUSH(arena, options->inputs, word);
    else
        reject("unexpected argument '%.1000s'", string_printable(arena, word));
}

static void check_quantizing(const Options *options) {
    const QuantizeFlags *given = &options->quantize;
    bool trains = options->training.epochs || options->training.steps;
    if (!options->training.data && (trains || !given->weights_only))
        reject("--data is needed%s: a .npz or .safetensors file, or a folder of pictures",
               trains ? " to train" : ", unless --weights-only is given");
    if (!options->output)
        reject("-o is needed: the .pt2 file to write");
    if (!trains && given->training_flag)
        reject("%s goes with training: give --epochs or --steps", given->training_flag);
    if (given->no_check && (given->max_drop >= 0 || given->min_snr >= 0))
        reject("--max-drop and --min-snr are bounds of the check, which --no-check turns off");
    if (given->weights_only && (given->observer >= 0 || given->samples))
        reject("--observer and --calibration-samples are for activations, which --weights-only "
               "leaves in float");
}

static void check_training(const Options *options) {
    const Training *given = &options->training;
    if (options->command == COMMAND_quantize)
        check_quantizing(options);
    else if (!given->data)
        reject("--data is needed: a .npz or .safetensors file, or a folder of class folders");
    if (options->command == COMMAND_train && !options->output)
        reject("-o is needed: the .pt2 or .safetensors file to write");
    if (given->epochs && given->steps)
        reject("give --epochs or --steps, not both");
    if (given->shuffle && given->no_shuffle)
        reject("give --shuffle or --no-shuffle, not both");
    if (given->resume && given->restart)
        reject("give --resume or --restart, not both");
    if (given->momentum >= 1)
        reject("--momentum must be below 1");
    if (given->smoothing > 1)
        reject("--label-smoothing can be at most 1");
    if (given->loss == LOSS_MSE &&
        (given->smoothing > 0 || given->ignore_index != DEFAULT_IGNORE_INDEX))
        reject("--label-smoothing and --ignore-index go with cross-entropy, and not with mse");
}

static void check_preprocessing(const Preprocessing *given) {
    for (int i = 0; i < given->std.count; i++)
        if ((float)given->std.values[i] <= 0)
            reject("--std must be above zero");
    if (given->crop >= 0 && (given->crop < LEAST_CROP || given->crop > 1))
        reject("--crop takes a share of the side, from %g to 1, such as 0.875 for 224 of 256",
               LEAST_CROP);
}

static void check_outputs(const Options *options) {
    Command command = options->command;
    output_check_name(options->output, command == COMMAND_run        ? OUTPUT_ARRAYS
                                       : command == COMMAND_train    ? OUTPUT_MODEL
                                       : command == COMMAND_quantize ? OUTPUT_QUANTIZED
                                                                     : OUTPUT_FOLDER);
    output_check_name(options->quantize.report, OUTPUT_PAGE);
    output_check_name(options->training.log, OUTPUT_LOG);
}

static void check_together(const Options *options) {
    if (options->command == COMMAND_NONE)
        reject("a command is needed");
    if (command_table[options->command].takes_model && !options->model && !options->list)
        reject("a model is needed: a .pt2 file from torch.export.save");
    if (WITH_DATA & 1 << options->command)
        check_training(options);
    if (options->command == COMMAND_compile && !options->output)
        reject("-o is needed: the folder to write");
    standalone_check_name(options->name);
    if (options->threads > MAX_THREADS)
        reject("--threads can be at most %d", MAX_THREADS);
    if (options->command == COMMAND_tune && options->seconds == 0)
        reject("--seconds must be above zero");
    if (options->command == COMMAND_tune &&
        (options->training.data ? options->inputs.count : options->training.batch))
        reject("give inputs to tune inference, or --data and --batch to tune training");
    if (options->runs && options->seconds >= 0)
        reject("give --runs or --seconds, not both");
    if (options->command == COMMAND_inspect && options->output && options->stage != STAGE_BINARY)
        reject("-o goes with --stage binary; the other stages print to standard output");
    check_preprocessing(&options->preprocessing);
    check_outputs(options);
}

void options_parse(Arena *arena, int count, char **words, Options *options) {
    *options = (Options){.command = COMMAND_NONE,
                         .name = "model",
                         .weights = -1,
                         .autocast = -1,
                         .mode = -1,
                         .seconds = -1,
                         .tolerance = -1};
    options->preprocessing = (Preprocessing){.recipe = PREPROCESS_UNNAMED, .crop = -1};
    options->training = (Training){.ignore_index = DEFAULT_IGNORE_INDEX,
                                   .warm_up = -1,
                                   .loss = -1,
                                   .optimizer = -1,
                                   .schedule = -1,
                                   .rate = -1,
                                   .momentum = -1,
                                   .weight_decay = -1};
    options->quantize = (QuantizeFlags){.preset = -1,
                                        .observer = -1,
                                        .freeze_norms_after = -1,
                                        .freeze_observers_after = -1,
                                        .max_drop = -1,
                                        .min_snr = -1};
    bool only_operands = false;
    for (int i = 0; i < count; i++) {
        if (only_operands || words[i][0] != '-' || !words[i][1])
            parse_operand(arena, words[i], options);
        else if (string_equal(words[i], "--"))
            only_operands = true;
        else
            i += parse_flag(arena, words[i], i + 1 < count ? words[i + 1] : NULL, options);
    }
    if (!options->help && !options->version)
        check_together(options);
}
