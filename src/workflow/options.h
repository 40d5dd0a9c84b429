/* The options of options.def: as their user gave them, and as their readers take them. */
#ifndef TAPER_WORKFLOW_OPTIONS_H
#define TAPER_WORKFLOW_OPTIONS_H

#include "data/preprocess.h"
#include "evaluate/source.h"
#include "taper.h"

/* X(name, the command's, takes inputs, what it does) */
#define WORKFLOW_ROWS(X) \
    X(run, "run", true, "Run a model and summarize its outputs") \
    X(bench, "bench", true, "Time a model") \
    X(inspect, "inspect", false, "Describe a model, or show a stage of its compilation") \
    X(verify, "verify", true, "Check the compiled model against the reference interpreter") \
    X(evaluate, "eval", false, "Measure a model's loss and metrics on a data set") \
    X(train, "train", false, "Train a model on a data set, and write it back") \
    X(quantize, "quantize", false, "Quantize a model to int8, by calibration or by training") \
    X(tune, "tune", true, "Find the fastest schedules for a model on this device") \
    X(compile, "compile", false, "Make a C library of a model, which needs no taper") \
    X(devices, "devices", false, "List the targets, the C compiler and the cache")

typedef enum {
#define X(name, command, takes_inputs, about) WORKFLOW_##name,
    WORKFLOW_ROWS(X)
#undef X
        WORKFLOW_COUNT
} Workflow;

/* Who reads an option: sets of workflows, and of taper.h's handles. */
enum {
    RUN = 1 << WORKFLOW_run,
    BENCH = 1 << WORKFLOW_bench,
    INSPECT = 1 << WORKFLOW_inspect,
    VERIFY = 1 << WORKFLOW_verify,
    EVALUATE = 1 << WORKFLOW_evaluate,
    TRAIN = 1 << WORKFLOW_train,
    QUANTIZE = 1 << WORKFLOW_quantize,
    TUNE = 1 << WORKFLOW_tune,
    COMPILE = 1 << WORKFLOW_compile,
    DEVICES = 1 << WORKFLOW_devices,
    WORKFLOWS = (1 << WORKFLOW_COUNT) - 1,
    NO_WORKFLOW = 1 << WORKFLOW_COUNT,
    PROGRAM = NO_WORKFLOW << 1,
    TRAINER = PROGRAM << 1,
    QUANTIZER = TRAINER << 1,
    IF_IT_TRAINS = QUANTIZER << 1,

    QAT = QUANTIZE | IF_IT_TRAINS,
    WITH_MODEL = WORKFLOWS & ~DEVICES,
    WITH_INPUTS = RUN | BENCH | VERIFY | TUNE,
    WITH_DATA = TRAIN | EVALUATE | QUANTIZE,
    LOOPS = TRAIN | QAT,
    STEPS = LOOPS | TUNE | TRAINER,
    QUANTIZERS = QUANTIZE | QUANTIZER,
    OBJECTIVES = WITH_DATA | TUNE | TRAINER | QUANTIZER,
    COMPILERS = WITH_MODEL | PROGRAM | TRAINER | QUANTIZER,
};

typedef LIST(const char *) Strings;
typedef LIST(double) Reals;
typedef LIST(Tensor) Shapes;

/* One of the three is given, unless `name` is NULL. */
typedef struct {
    const char *name; /* for messages */
    const char *path;
    StoredArrays arrays;
    const BatchReader *batches;
} DataOption;

/* What is not given is negative. */
typedef struct {
    const char *pattern;
    double lr, weight_decay;
} GroupOption;

typedef LIST(GroupOption) GroupOptions;

/* X(type, what holds it, its kind in taper.h, what a value must be) */
#define OPTION_TYPES(X) \
    X(SWITCH, bool, "switch", "false or true") \
    X(CHOICE, int, "choice", NULL) /* a place among the placeholder's words, or -1 */ \
    X(LOSS, const char *, "loss", NULL) \
    X(TEXT, const char *, "text", NULL) \
    X(NAME, const char *, "text", NULL) \
    X(DEVICE, const char *, "text", NULL) \
    X(TARGET, const char *, "text", NULL) \
    X(FILE, const char *, "file", NULL) \
    X(PATTERNS, Strings, "texts", NULL) \
    X(TARGETS, Strings, "texts", NULL) \
    X(FILES, Strings, "files", NULL) \
    X(GROUPS, GroupOptions, "groups", "a pattern, and then :lr=X or :weight_decay=Y or both") \
    X(COUNT, int64_t, "integer", "a whole number above 0, up to 100000000") \
    X(THREADS, int64_t, "integer", "a number from 1 to 1024") \
    X(ACCUMULATION, int64_t, "integer", "a whole number above 0") /* or -1 for a trainer's true */ \
    X(WHOLE, int64_t, "integer", "a whole number, 0 or more") \
    X(INTEGER, int64_t, "integer", "an integer") \
    X(REAL, double, "real", "a number that is not negative") \
    X(POSITIVE, double, "real", "a number above zero") \
    X(SHARE, double, "real", "a number from 0 to 1") \
    X(FRACTION, double, "real", "a number from 0 to below 1") \
    X(CROP, double, "real", "a share of the side, from 0.01 to 1, such as 0.875 for 224 of 256") \
    X(REALS, Reals, "reals", "numbers that are not negative, with commas between") \
    X(CHANNELS, Channels, "reals", "one number, or three with commas between") \
    X(SPREADS, Channels, "reals", "one number, or three with commas between, all above zero") \
    X(SHAPES, Shapes, "shapes", "shapes such as [1,3,224,224],[1,8]") \
    X(DATA, DataOption, "data", NULL) \
    X(ARRAYS, DataOption, "arrays", "arrays in memory")

#define X(type, holder, kind, range) typedef holder Option##type;
OPTION_TYPES(X)
#undef X

#define ALSO(...)
#define COMMAND(...)

typedef enum {
#define OPTION(name, ...) OPTION_##name,
#include "workflow/options.def"
#undef OPTION
    OPTION_COUNT
} Option;

/* What has no default and was not given is zero, or -1 for a choice. */
typedef struct {
#define OPTION(name, type, ...) Option##type name;
#include "workflow/options.def"
#undef OPTION
    bool has[OPTION_COUNT];             /* it was given, */
    const char *spelling[OPTION_COUNT]; /* and its flag or its name, as the user would write it */
    bool by_flags;
    const char *needs_training; /* the spelling of one that is heeded only then, or NULL */
} Options;

#undef ALSO
#undef COMMAND

#define HAS(options, name) ((options)->has[OPTION_##name])
#define SPELT(options, name) ((options)->spelling[OPTION_##name])

/* ---- As they were given: options.c ---- */

typedef struct {
    Strings texts;   /* several only for a list */
    DataOption data; /* that is in memory */
} GivenOption;

typedef struct {
    GivenOption options[OPTION_COUNT];
    bool by_flags;
    taper_listener *listener;
    void *context;
} Given;

/* The rows that a reader has, in order; NULL past the last. */
const taper_option *option_row(int reader, int index);
/* Rejects an unknown one. */
Option option_named(Arena *scratch, const char *name);

/* Each checks the text, which it copies into `arena`, and changes nothing if it fails. `adds` makes
 * it one more item of a list; otherwise commas divide it into all of them. */
void given_set(Arena *arena, Arena *scratch, Given *given, Option option, const char *text,
               bool adds);
/* `text` is NULL for a flag that takes none. */
void given_set_flag(Arena *arena, Arena *scratch, Given *given, const taper_option *row,
                    const char *text);
void given_set_data(Given *given, Option option, DataOption data);

/* Those that the reader has, in `arena`. Nothing but data in memory still points into `given`,
 * which may be NULL. */
Options *options_read(Arena *arena, const Given *given, int reader);
/* A line for each that bears on the result, but for the names of files. */
const char *options_describe(Arena *arena, const Given *given, int reader);

/* values.c: stores the text in a member of that type, or one more item of it. Returns NULL, or
 * what it should have been; `words` are a choice's. */
typedef enum {
#define X(type, holder, kind, range) TYPE_##type,
    OPTION_TYPES(X)
#undef X
} OptionType;

const char *value_store(Arena *arena, OptionType type, const char *words, const char *text,
                        void *member);

/* usage.c: rejects options that do not go together, or that the reader cannot do without. */
void options_check(Arena *arena, const Options *options, int reader);

#endif
