/* The tables of commands and flags, from which come the parser, the help and the manuals. */
#ifndef TAPER_CLI_FLAGS_H
#define TAPER_CLI_FLAGS_H

#include "cli/options.h"

typedef struct {
    const char *name;
    bool takes_model, takes_inputs;
    const char *about;
} CommandRow;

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
} FlagValue;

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
    FlagValue value;
    size_t offset; /* in Options */
    const char *placeholder, *about;
} Flag;

extern const CommandRow command_table[COMMAND_NONE];
extern const char *const stage_words[STAGE_BINARY + 1];
extern const Flag flag_table[];
extern const int flag_count;

static inline bool flag_applies(const Flag *flag, Command command) {
    return flag->commands & 1 << command;
}

#endif
