/* The command line: what it may hold, and what it held. */
#ifndef TAPER_CLI_OPTIONS_H
#define TAPER_CLI_OPTIONS_H

#include "base/text.h"
#include "data/picture.h"

/* X(name, takes a model, takes inputs, what it does) */
#define COMMANDS(X) \
    X(run, true, true, "Run a model and summarize its outputs") \
    X(bench, true, true, "Time a model") \
    X(inspect, true, false, "Describe a model, or show a stage of its compilation") \
    X(verify, true, true, "Check the compiled model against the reference interpreter") \
    X(eval, true, false, "Measure a model's loss and accuracy on a data set") \
    X(train, true, false, "Train a model on a data set, and write it back") \
    X(devices, false, false, "List the targets, the C compiler and the cache")

typedef enum {
#define X(name, takes_model, takes_inputs, about) COMMAND_##name,
    COMMANDS(X)
#undef X
        COMMAND_NONE
} Command;

typedef enum { STAGE_NONE, STAGE_GRAPH, STAGE_KERNELS, STAGE_SOURCE, STAGE_BINARY } Stage;

/* One number for all channels, or one for each. */
typedef struct {
    int count;
    double values[MAX_CHANNELS];
} Channels;

typedef LIST(const char *) Patterns;

/* What was not given is zero, unless a comment says otherwise. */
typedef struct {
    const char *data, *validation, *log, *checkpoint;
    int epochs, steps, batch, accumulate, classes, checkpoint_steps;
    int64_t warm_up, seed;
    int64_t ignore_index;                /* has its default */
    int loss, optimizer, schedule;       /* places among the flag's choices, or negative */
    double rate, momentum, weight_decay; /* or negative */
    double clip, smoothing;
    Patterns freeze;
    bool freeze_norms, no_shuffle, no_augment, no_flip, resume;
} Training;

/* What was not given is zero, except that `seconds` and `tolerance` are then negative. */
typedef struct {
    Command command;
    const char *model;
    LIST(const char *) inputs;
    const char *output, *labels, *device, *target;
    Channels mean, std;
    Stage stage;
    int autocast; /* a place among the flag's choices, or negative */
    int threads, top, runs;
    double seconds, tolerance;
    bool json, quiet, help, version, specialize, profile;
    Training training;
} Options;

/* Rejects wrong usage, and has by then filled in the command if there is one. */
void options_parse(Arena *arena, int count, char **words, Options *options);
/* COMMAND_NONE gives the list of commands. */
void options_help(Text *text, Command command);
const char *command_name(Command command);

#endif
