#include "cli/options.h"

#include "base/integer.h"
#include "standalone/standalone.h"
#include "train/settings.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 1024, MAX_COUNT = 100000000, MAX_SUGGESTED_LENGTH = 32 };

static const struct {
    const char *name;
    bool takes_model, takes_inputs;
    const char *about;
} commands[] = {
#define X(name, takes_model, takes_inputs, about) {#name, takes_model, takes_inputs, about},
    COMMANDS(X)
#undef X
};

static const char *const stage_names[] = {"", "graph", "kernels", "source", "binary"};

typedef enum {
    VALUE_NONE,
    VALUE_TEXT,
    VALUE_PATTERNS,
    VALUE_COUNT,
    VALUE_WHOLE,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_CHANNELS,
    VALUE_STAGE,
    VALUE_CHOICE, /* among the placeholder's words */
} Value;

/* Sets of commands. */
enum {
    RUN = 1 << COMMAND_run,
    BENCH = 1 << COMMAND_bench,
    INSPECT = 1 << COMMAND_inspect,
    VERIFY = 1 << COMMAND_verify,
    TUNE = 1 << COMMAND_tune,
    WITH_INPUTS = RUN | BENCH | VERIFY | TUNE,
    TRAIN = 1 << COMMAND_train,
    EVAL = 1 << COMMAND_eval,
    QUANTIZE = 1 << COMMAND_quantize,
    WITH_DATA = TRAIN | EVAL | QUANTIZE,
    COMPILE = 1 << COMMAND_compile,
    WITH_MODEL = WITH_INPUTS | INSPECT | COMPILE | WITH_DATA,
    ALL = (1 << COMMAND_NONE) - 1,
    ANYWHERE = ALL | 1 << COMMAND_NONE,
    IF_IT_TRAINS = 2 << COMMAND_NONE,
    QAT = QUANTIZE | IF_IT_TRAINS,
    TRAINERS = TRAIN | QAT,
};

typedef struct {
    const char *name;
    char letter;
    int commands;
    Value value;
    size_t offset; /* in Options */
    const char *placeholder, *about;
} Flag;

#define AT(member) offsetof(Options, member)
static const Flag flags[] = {
    {"--output", 'o', RUN, VALUE_TEXT, AT(output), "OUT.npz",
     "write the outputs as out0, out1, ..."},
    {"--top", 0, RUN, VALUE_COUNT, AT(top), "K", "list the K likeliest classes (5 for a picture)"},
    {"--labels", 0, RUN, VALUE_TEXT, AT(labels), "FILE", "the classes' names, one a line"},
    {"--runs", 0, BENCH, VALUE_COUNT, AT(runs), "N", "time N runs"},
    {"--seconds", 0, BENCH, VALUE_REAL, AT(seconds), "X", "time runs for X seconds (2)"},
    {"--profile", 0, BENCH, VALUE_NONE, AT(profile), "", "also time each kernel launch"},
    {"--seconds", 0, TUNE, VALUE_REAL, AT(seconds), "X", "search for about X seconds (60)"},
    {"--again", 0, TUNE, VALUE_NONE, AT(again), "", "search on, though the model is tuned"},
    {"--list", 0, TUNE, VALUE_NONE, AT(list), "", "print the target's knobs; needs no model"},
    {"--data", 0, TUNE, VALUE_TEXT, AT(training.data), "DATA", "tune a training step on this data"},
    {"--batch", 0, TUNE, VALUE_COUNT, AT(training.batch), "N", "of that step, as for train"},
    {"--stage", 0, INSPECT, VALUE_STAGE, AT(stage), "STAGE", "graph, kernels, source or binary"},
    {"--output", 'o', INSPECT, VALUE_TEXT, AT(output), "DIR", "keep the files of --stage binary"},
    {"--output", 'o', COMPILE, VALUE_TEXT, AT(output), "DIR", "the folder to write"},
    {"--name", 0, COMPILE, VALUE_TEXT, AT(name), "NAME",
     "of the files, and the prefix of the symbols (model)"},
    {"--weights", 0, COMPILE, VALUE_CHOICE, AT(weights), "embedded|file",
     "in the library, or beside it (embedded up to 1 GiB)"},
    {"--tolerance", 0, VERIFY, VALUE_REAL, AT(tolerance), "X",
     "the largest relative L2 error (1e-4 for float32)"},
    {"--data", 0, TRAIN | EVAL, VALUE_TEXT, AT(training.data), "DATA",
     "the samples and their labels"},
    {"--output", 'o', TRAIN, VALUE_TEXT, AT(output), "OUT.pt2",
     "the trained model, or OUT.safetensors"},
    {"--val", 0, TRAIN, VALUE_TEXT, AT(training.validation), "DATA",
     "evaluate on this after each epoch"},
    {"--epochs", 0, TRAIN, VALUE_COUNT, AT(training.epochs), "N", "passes over the data (1)"},
    {"--steps", 0, TRAIN, VALUE_COUNT, AT(training.steps), "N", "updates, in place of --epochs"},
    {"--data", 0, QUANTIZE, VALUE_TEXT, AT(training.data), "DATA",
     "the samples, with labels if it trains"},
    {"--output", 'o', QUANTIZE, VALUE_TEXT, AT(output), "OUT.pt2", "the quantized model"},
    {"--report", 0, QUANTIZE, VALUE_TEXT, AT(quantize.report), "FILE.html",
     "also write the report as a page with charts"},
    {"--val", 0, QUANTIZE, VALUE_TEXT, AT(training.validation), "DATA",
     "compare with the float model on this (some of --data)"},
    {"--weight-bits", 0, QUANTIZE, VALUE_CHOICE, AT(quantize.has_4_bits), "8|4",
     "of each weight (8)"},
    {"--weights-only", 0, QUANTIZE, VALUE_NONE, AT(quantize.weights_only), "",
     "leave activations in float; needs no data"},
    {"--per-tensor", 0, QUANTIZE, VALUE_NONE, AT(quantize.per_tensor), "",
     "one scale for a weight, and not one a channel"},
    {"--skip", 0, QUANTIZE, VALUE_PATTERNS, AT(quantize.skip), "PATTERN",
     "leave these layers in float; may be repeated"},
    {"--preset", 0, QUANTIZE, VALUE_CHOICE, AT(quantize.preset), "x86|xnnpack",
     "whose conventions to follow (x86)"},
    {"--observer", 0, QUANTIZE, VALUE_CHOICE, AT(quantize.observer),
     "histogram|min-max|moving-average",
     "what finds ranges (histogram; moving-average if it trains)"},
    {"--calibration-samples", 0, QUANTIZE, VALUE_COUNT, AT(quantize.samples), "N",
     "at most (1024; 256 if it trains)"},
    {"--epochs", 0, QUANTIZE, VALUE_COUNT, AT(training.epochs), "N",
     "train for N passes over the data"},
    {"--steps", 0, QUANTIZE, VALUE_COUNT, AT(training.steps), "N", "train for N updates"},
    {"--freeze-norms-after", 0, QAT, VALUE_WHOLE, AT(quantize.freeze_norms_after), "N",
     "steps that move the norms' statistics (two thirds)"},
    {"--freeze-observers-after", 0, QAT, VALUE_WHOLE, AT(quantize.freeze_observers_after), "N",
     "steps that move the ranges (two thirds)"},
    {"--scale-formula", 0, QAT, VALUE_CHOICE, AT(quantize.like_torchao), "deployed|torchao",
     "to train with (deployed)"},
    {"--batch", 0, WITH_DATA, VALUE_COUNT, AT(training.batch), "N", "samples at a time (32)"},
    {"--accumulate", 0, TRAINERS, VALUE_COUNT, AT(training.accumulate), "N",
     "batches in each update (1)"},
    {"--optimizer", 0, TRAINERS | TUNE, VALUE_CHOICE, AT(training.optimizer), "sgd|adamw",
     "as PyTorch's (adamw)"},
    {"--lr", 0, TRAIN, VALUE_REAL, AT(training.rate), "X",
     "the learning rate (0.001; 0.01 for sgd)"},
    {"--momentum", 0, TRAIN, VALUE_REAL, AT(training.momentum), "X",
     "sgd's (0), or adamw's first beta (0.9)"},
    {"--weight-decay", 0, TRAIN, VALUE_REAL, AT(training.weight_decay), "X",
     "of every parameter (0.01; 0 for sgd)"},
    {"--schedule", 0, TRAIN, VALUE_CHOICE, AT(training.schedule), "constant|cosine",
     "of the learning rate (constant)"},
    {"--warmup", 0, TRAIN, VALUE_WHOLE, AT(training.warm_up), "N",
     "steps in which the rate climbs to --lr (0)"},
    {"--lr", 0, QAT, VALUE_REAL, AT(training.rate), "X",
     "the learning rate (0.0001; 0.001 for sgd)"},
    {"--momentum", 0, QAT, VALUE_REAL, AT(training.momentum), "X",
     "sgd's, or adamw's first beta (0.9)"},
    {"--weight-decay", 0, QAT, VALUE_REAL, AT(training.weight_decay), "X",
     "of every parameter (0)"},
    {"--schedule", 0, QAT, VALUE_CHOICE, AT(training.schedule), "constant|cosine",
     "of the learning rate (cosine)"},
    {"--warmup", 0, QAT, VALUE_WHOLE, AT(training.warm_up), "N",
     "steps in which the rate climbs to --lr (0)"},
    {"--clip", 0, TRAINERS | TUNE, VALUE_REAL, AT(training.clip), "X",
     "limit the gradients' L2 norm to X"},
    {"--loss", 0, WITH_DATA, VALUE_CHOICE, AT(training.loss), "cross-entropy|mse",
     "of the first output (mse for float labels)"},
    {"--label-smoothing", 0, WITH_DATA, VALUE_REAL, AT(training.smoothing), "X",
     "of cross-entropy (0)"},
    {"--ignore-index", 0, WITH_DATA, VALUE_INTEGER, AT(training.ignore_index), "N",
     "a label that counts for nothing (-100)"},
    {"--freeze", 0, TRAINERS | TUNE, VALUE_PATTERNS, AT(training.freeze), "PATTERN",
     "leave these parameters alone; may be repeated"},
    {"--freeze-norms", 0, TRAINERS | TUNE, VALUE_NONE, AT(training.freeze_norms), "",
     "keep batch norms in eval mode"},
    {"--sync-bn", 0, TRAINERS, VALUE_NONE, AT(training.sync_norms), "",
     "under mpirun, normalize with all ranks' statistics"},
    {"--classes", 0, TRAIN, VALUE_COUNT, AT(training.classes), "N",
     "start with a fresh last layer of N outputs"},
    {"--labels", 0, WITH_DATA, VALUE_TEXT, AT(labels), "FILE",
     "the classes' names in order, one a line"},
    {"--seed", 0, TRAIN | QUANTIZE, VALUE_WHOLE, AT(training.seed), "N",
     "for all that is random (0)"},
    {"--no-shuffle", 0, TRAINERS, VALUE_NONE, AT(training.no_shuffle), "",
     "take the samples in order"},
    {"--no-augment", 0, TRAINERS, VALUE_NONE, AT(training.no_augment), "",
     "neither crop nor mirror pictures at random"},
    {"--no-flip", 0, TRAINERS, VALUE_NONE, AT(training.no_flip), "",
     "crop them, but do not mirror them"},
    {"--log", 0, TRAINERS, VALUE_TEXT, AT(training.log), "FILE", "write the metrics as JSON Lines"},
    {"--checkpoint", 0, TRAINERS, VALUE_TEXT, AT(training.checkpoint), "FILE",
     "where it is kept (OUT.pt2.checkpoint)"},
    {"--checkpoint-every", 0, TRAINERS, VALUE_COUNT, AT(training.checkpoint_steps), "N",
     "write it every N steps (every 5 minutes)"},
    {"--resume", 0, TRAINERS, VALUE_NONE, AT(training.resume), "", "continue from the checkpoint"},
    {"--profile", 0, TRAINERS, VALUE_NONE, AT(profile), "", "also time each kernel launch"},
    {"--mean", 0, WITH_INPUTS | WITH_DATA, VALUE_CHANNELS, AT(mean), "R,G,B",
     "subtracted from pixels scaled to 0..1 (ImageNet's)"},
    {"--std", 0, WITH_INPUTS | WITH_DATA, VALUE_CHANNELS, AT(std), "R,G,B",
     "divides the result (ImageNet's)"},
    {"--static", 0, WITH_MODEL & ~(TRAIN | QUANTIZE), VALUE_NONE, AT(specialize), "",
     "compile dynamic dimensions for these sizes alone"},
    {"--device", 0, WITH_MODEL, VALUE_TEXT, AT(device), "KIND", "cpu, cuda, hip or opencl (cpu)"},
    {"--target", 0, COMPILE, VALUE_PATTERNS, AT(targets), "NAME",
     "may be repeated; the library picks one (the best here)"},
    {"--target", 0, WITH_MODEL & ~COMPILE, VALUE_TEXT, AT(target), "NAME",
     "one that 'taper devices' lists (the best here)"},
    {"--threads", 0, WITH_MODEL, VALUE_COUNT, AT(threads), "N", "threads to use (one a core)"},
    {"--autocast", 0, WITH_MODEL, VALUE_CHOICE, AT(autocast), "bf16|fp16",
     "multiply in 16 bits, and add in float32"},
    {"--tuning", 0, WITH_MODEL, VALUE_TEXT, AT(tuning), "FILE",
     "the tuning database (the cache's)"},
    {"--no-winograd", 0, WITH_MODEL, VALUE_NONE, AT(no_winograd), "",
     "convolve directly: slower, in less memory"},
    {"--json", 0, ALL, VALUE_NONE, AT(json), "", "print one JSON object"},
    {"--quiet", 'q', ALL, VALUE_NONE, AT(quiet), "", "print no notes"},
    {"--help", 'h', ANYWHERE, VALUE_NONE, AT(help), "", "print this help"},
    {"--version", 0, ANYWHERE, VALUE_NONE, AT(version), "", "print the version"},
};
#undef AT

const char *command_name(Command command) {
    return commands[command].name;
}

static bool applies(const Flag *flag, Command command) {
    return flag->commands & 1 << command;
}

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
        known[command] = commands[command].name;
        if (string_equal(word, known[command]))
            return command;
    }
    if (string_ends_with(word, ".pt2"))
        reject("a command comes first, as in 'taper run %.1000s'", string_printable(arena, word));
    reject_unknown(arena, "command", word, COMMAND_NONE, known);
}

static const Flag *find_flag(Arena *arena, const char *word, Command command) {
    const char *known[COUNT_OF(flags)];
    int count = 0;
    bool elsewhere = false;
    for (const Flag *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        bool named =
            string_equal(word, flag->name) || (flag->letter && word[1] == flag->letter && !word[2]);
        if (named && applies(flag, command))
            return flag;
        elsewhere |= named;
        if (applies(flag, command))
            known[count++] = flag->name;
    }
    if (elsewhere && command == COMMAND_NONE)
        reject("a command must come before %s", word);
    if (elsewhere)
        reject("'taper %s' does not take %s", commands[command].name, word);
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
        if (string_equal(word, stage_names[*stage]))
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
    else if (commands[options->command].takes_model && !options->model)
        options->model = word;
    else if (commands[options->command].takes_inputs)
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
    if (names_weights_file(options->output))
        reject("a quantized model is a new program, so -o must be a .pt2 file");
    if (!trains && given->training_flag)
        reject("%s goes with training: give --epochs or --steps", given->training_flag);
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
    if (given->momentum >= 1)
        reject("--momentum must be below 1");
    if (given->smoothing > 1)
        reject("--label-smoothing can be at most 1");
    if (given->loss == LOSS_MSE &&
        (given->smoothing > 0 || given->ignore_index != DEFAULT_IGNORE_INDEX))
        reject("--label-smoothing and --ignore-index go with cross-entropy, and not with mse");
}

static void check_together(const Options *options) {
    if (options->command == COMMAND_NONE)
        reject("a command is needed");
    if (commands[options->command].takes_model && !options->model && !options->list)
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
    for (int i = 0; i < options->std.count; i++)
        if ((float)options->std.values[i] <= 0)
            reject("--std must be above zero");
}

void options_parse(Arena *arena, int count, char **words, Options *options) {
    *options = (Options){.command = COMMAND_NONE,
                         .name = "model",
                         .weights = -1,
                         .autocast = -1,
                         .seconds = -1,
                         .tolerance = -1};
    options->training = (Training){.ignore_index = DEFAULT_IGNORE_INDEX,
                                   .warm_up = -1,
                                   .loss = -1,
                                   .optimizer = -1,
                                   .schedule = -1,
                                   .rate = -1,
                                   .momentum = -1,
                                   .weight_decay = -1};
    options->quantize = (QuantizeFlags){
        .preset = -1, .observer = -1, .freeze_norms_after = -1, .freeze_observers_after = -1};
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

static const char *synopsis(Arena *arena, Command command) {
    return string_format(arena, "%s%s%s", commands[command].name,
                         commands[command].takes_model ? " MODEL" : "",
                         commands[command].takes_inputs ? " [INPUT...]"
                         : WITH_DATA & 1 << command     ? " --data DATA"
                                                        : "");
}

void options_help(Text *text, Command command) {
    if (command == COMMAND_NONE) {
        text_add(text, "Usage: taper COMMAND [OPTION...]\n\n"
                       "Compiles and runs a .pt2 model from torch.export.save, without Python.\n\n"
                       "Commands ('taper COMMAND --help' lists the options of each):\n");
        for (Command listed = 0; listed < COMMAND_NONE; listed++)
            text_add(text, "  %-28s%s\n", synopsis(text->arena, listed), commands[listed].about);
    } else {
        text_add(text, "Usage: taper %s [OPTION...]\n\n%s.\n", synopsis(text->arena, command),
                 commands[command].about);
        if (commands[command].takes_inputs)
            text_add(text,
                     "\nINPUT is a .npy array or a JPEG or PNG picture for each input in order, or "
                     "one\n.npz or .safetensors file that holds them by name.\n%s\n",
                     command == COMMAND_run ? "A model with one input takes any number of pictures."
                                            : "With none, inputs are made up.");
        if (WITH_DATA & 1 << command)
            text_add(text,
                     "\nDATA is a .npz or .safetensors file with x (or the inputs by name) and "
                     "y, or a\nfolder of class folders of JPEG and PNG pictures.\n");
        if (command == COMMAND_quantize)
            text_add(text, "\nWithout --epochs or --steps it only calibrates, which needs no "
                           "labels: x alone\nwill do, or a flat folder.\n");
    }
    text_add(text, "\nOptions:\n");
    for (const Flag *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        if (!applies(flag, command))
            continue;
        const char *letter = flag->letter ? string_format(text->arena, "-%c,", flag->letter) : "";
        const char *usage = string_format(text->arena, "%s %s", flag->name, flag->placeholder);
        int width = WITH_DATA & 1 << command ? 28 : 22;
        if ((int)strlen(usage) >= width && flag->value != VALUE_NONE) {
            text_add(text, "  %-4s%s\n", letter, usage);
            letter = usage = "";
        }
        text_add(text, "  %-4s%-*s%s\n", letter, width, usage, flag->about);
    }
}

static const char *choices_of(Arena *arena, const Flag *flag) {
    if (flag->value != VALUE_STAGE)
        return flag->value == VALUE_CHOICE ? flag->placeholder : NULL;
    Text stages = text_start(arena);
    for (Stage stage = STAGE_GRAPH; stage <= STAGE_BINARY; stage++)
        text_add(&stages, "%s%s", stages.length ? "|" : "", stage_names[stage]);
    return stages.chars;
}

CommandHelp command_help(Arena *arena, Command command) {
    CommandHelp help = {.synopsis = ""};
    for (const Flag *flag = flags; flag < flags + COUNT_OF(flags); flag++)
        if (applies(flag, command))
            PUSH(arena, help.flags,
                 ((FlagHelp){flag->name, flag->letter, flag->placeholder, choices_of(arena, flag),
                             flag->about}));
    if (command == COMMAND_NONE)
        return help;
    Text whole = text_start(arena);
    options_help(&whole, command);
    const char *start = strstr(whole.chars, commands[command].about);
    help.synopsis = synopsis(arena, command);
    help.about = commands[command].about;
    help.details = string_format(arena, "%.*s", (int)(strstr(start, "\nOptions:") - start), start);
    return help;
}
