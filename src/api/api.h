/* What taper.h's functions share. Each handle lives in an arena of its own. */
#ifndef TAPER_API_API_H
#define TAPER_API_API_H

#include "compile/program.h"
#include "graph/model.h"
#include "taper.h"
#include "train/quantize.h"

#include <stdatomic.h>

/* The first member of every handle. The caller holds one reference and each dependant another. */
typedef struct {
    Arena *arena;
    _Atomic int64_t references;
} Handle;

struct taper_model {
    Handle handle;
    const char *path;
    const Model *model;
    const taper_port *inputs, *outputs;
    const taper_constant *constants;
    bool has_state, carries_state;
};

struct taper_program {
    Handle handle;
    const taper_model *model;
    const Program *program;
    bool is_specialized; /* by input_shapes */
    LIST(const char *) notes;
};

/* Whether a trainer or a quantizer takes other sizes than the export fixed. */
typedef struct {
    bool resizes, has_begun;
} Admission;

struct taper_quantizer {
    Handle handle;
    Admission admission;
    const taper_model *model;
    Quantizer *quantizer;
    Calibration *calibration;
    Trial trial;        /* whose samples are those of taper_quantizer_validate */
    Samples observed;   /* the first that it calibrated on */
    bool loss_is_named; /* in its options */
    bool has_trainer;
    LIST(const char *) notes;
};

/* One call across the API. Its body finds the arguments by embedding this as its first member. */
typedef struct {
    const char *file; /* named in errors, if not NULL */
    Handle *created;
    Arena *scratch;
} Call;

/* Runs body(call). On failure it records the error, and frees and clears call->created. */
taper_status api_call(Call *call, void (*body)(void *));
/* A zeroed handle of that size, which becomes call->created. */
void *api_create_handle(Call *call, size_t bytes);
/* Memory until the call ends. It is made on demand, since a run must allocate nothing. */
Arena *api_scratch(Call *call);
/* Safe to print. */
const char *api_word_note(Arena *arena, const char *layer, const char *text);

#define REQUIRE(pointer, name) ((pointer) ? (void)0 : reject("the argument '%s' is NULL", name))

/* Keeps `needed` alive for as long as `handle`. */
void handle_depend(Handle *handle, const Handle *needed);
void handle_release(void *handle);

/* taper_model_load with another reader, so that tests can state a model as a graph's text. */
typedef Model *ModelReader(Arena *arena, const char *path);
taper_status model_open(ModelReader *read, const char *path, taper_model **model);

typedef enum {
    DEVICE,
    TARGET,
    THREADS,
    CACHE,
    INPUT_SHAPES,
    AUTOCAST,
    WINOGRAD,
    TUNING,
    MODE,
    RESIZE,
    STATE,
    /* Only a trainer reads these. */
    LOSS,
    LABEL_SMOOTHING,
    IGNORE_INDEX,
    OPTIMIZER,
    MOMENTUM,
    WEIGHT_DECAY,
    CLIP,
    ACCUMULATE,
    FREEZE,
    FREEZE_NORMS,
    CLASSES,
    SEED,
    /* And only a quantizer these. */
    PRESET,
    OBSERVER,
    WEIGHT_BITS,
    PER_TENSOR,
    WEIGHTS_ONLY,
    SKIP,
    FREEZE_NORMS_AFTER,
    FREEZE_OBSERVERS_AFTER,
    LIKE_TORCHAO,
    CHECK,
    MAX_DROP,
    MIN_SNR,
    OPTION_COUNT
} Option;

extern const char *const option_names[OPTION_COUNT];
/* By Option, with NULL for a default. `options` may be NULL. */
const char *const *options_values(const taper_options *options);
bool option_truth(Arena *arena, const char *const *values, Option option, bool usual);
/* The value's place among the two names, or `usual`. */
int option_choice(Arena *arena, const char *const *values, Option option,
                  const char *const names[2], int usual);
/* The result is all in `arena`. *classes is 0 if the last layer stays. */
TrainOptions train_options_parse(Arena *arena, const char *const *values, int64_t *classes);
QuantOptions quant_options_parse(Arena *arena, const char *const *values);

/* Rejects a batch of other sizes than the export fixed, unless the caller resizes it, or it only
 * has fewer rows than one before. */
void admit_batch(Call *call, Admission *admission, const Graph *graph, const Tensor *inputs);

/* Rejects NULL too. */
void require_untrained(const taper_quantizer *quantizer);
/* What it would be judged on without training. */
Trial trial_of(const taper_quantizer *quantizer);

/* NULL options give the defaults. The result is all in `arena`. Replaces the graph if the
 * options ask for another batch or length than it has; without a graph, they are not asked. */
CompileOptions options_resolve(Arena *arena, const taper_options *options, const Graph **graph);

DLDataType dlpack_dtype(DType dtype);
/* The dtype and shape, without data. */
Tensor dlpack_describe(const DLTensor *given);
/* The same with data, which must be dense, aligned and in host memory. */
Tensor dlpack_view(const DLTensor *given);
/* The same for each of the model's inputs, of which there must be `count`. */
void view_inputs(const taper_model *model, const DLTensor *given, int count, Tensor *inputs);

#endif
