/* The command line: what it may hold, and what it held. */
#ifndef TAPER_CLI_OPTIONS_H
#define TAPER_CLI_OPTIONS_H

#include "base/text.h"
#include "data/preprocess.h"

/* X(name, takes a model, takes inputs, what it does) */
#define COMMANDS(X) \
    X(run, true, true, "Run a model and summarize its outputs") \
    X(bench, true, true, "Time a model") \
    X(inspect, true, false, "Describe a model, or show a stage of its compilation") \
    X(verify, true, true, "Check the compiled model against the reference interpreter") \
    X(eval, true, false, "Measure a model's loss and accuracy on a data set") \
    X(train, true, false, "Train a model on a data set, and write it back") \
    X(quantize, true, false, "Quantize a model to int8, by calibration or by training") \
    X(tune, true, true, "Find the fastest schedules for a model on this device") \
    X(compile, true, false, "Make a C library of a model, which needs no taper") \
    X(devices, false, false, "List the targets, the C compiler and the cache")

typedef enum {
#define X(name, takes_model, takes_inputs, about) COMMAND_##name,
    COMMANDS(X)
#undef X
        COMMAND_NONE
} Command;

typedef enum { STAGE_NONE, STAGE_GRAPH, STAGE_KERNELS, STAGE_SOURCE, STAGE_BINARY } Stage;

typedef LIST(const char *) Patterns;

/* What was not given is zero, unless a comment says otherwise. */
typedef struct {
    const char *data, *validation, *log, *checkpoint;
    int epochs, steps, batch, accumulate, classes, checkpoint_steps;
    int64_t seed;
    int64_t warm_up;                     /* or negative */
    int64_t ignore_index;                /* has its default */
    int loss, optimizer, schedule;       /* places among the flag's choices, or negative */
    double rate, momentum, weight_decay; /* or negative */
    double clip, smoothing;
    Patterns freeze;
    bool freeze_norms, sync_norms, shuffle, no_shuffle, no_augment, no_flip, resume, restart;
} Training;

typedef struct {
    const char *report;
    int preset, observer; /* places among the flag's choices, or negative */
    int has_4_bits, like_torchao;
    int samples;
    int64_t freeze_norms_after, freeze_observers_after; /* or negative */
    Patterns skip;
    double max_drop, min_snr; /* or negative */
    bool per_tensor, weights_only, no_check;
    const char *training_flag; /* one that was given and that only training heeds, or NULL */
} QuantizeFlags;

typedef struct {
    const char *name, *value; /* or NULL for no value */
    bool names_file, repeats;
} GivenFlag;

/* What was not given is zero, except that `seconds` and `tolerance` are then negative. */
typedef struct {
    Command command;
    const char *model, *model_name;
    LIST(const char *) inputs;
    const char *output, *labels, *device, *target, *tuning;
    const char *name; /* has its default */
    Patterns targets; /* compile's, in place of `target` */
    int weights;      /* a place among the flag's choices, or negative */
    Preprocessing preprocessing;
    Stage stage;
    int autocast, mode; /* places among the flag's choices, or negative */
    int resets_state;
    int threads, top, runs;
    double seconds, tolerance;
    bool json, quiet, help, version, resize, specialize, profile, no_winograd, list, again;
    LIST(GivenFlag) given;
    Training training;
    QuantizeFlags quantize;
} Options;

/* Rejects wrong usage, and has by then filled in the command if there is one. */
void options_parse(Arena *arena, int count, char **words, Options *options);
/* COMMAND_NONE gives the list of commands. */
void options_help(Text *text, Command command);
const char *command_name(Command command);

/* The help in pieces, from which the man page and the shells' completions are made. */
typedef struct {
    const char *name;
    char letter;             /* or 0 */
    const char *placeholder; /* "" if it takes no value */
    const char *choices;     /* with | between them, or NULL */
    const char *about;
} FlagHelp;

typedef struct {
    const char *synopsis, *about;
    const char *details; /* all that --help says between the usage and the options */
    LIST(FlagHelp) flags;
} CommandHelp;

/* COMMAND_NONE has only flags. */
CommandHelp command_help(Arena *arena, Command command);

#endif
