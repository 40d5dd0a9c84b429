/* What taper.h's functions share. Each handle lives in an arena of its own. */
#ifndef TAPER_API_API_H
#define TAPER_API_API_H

#include "graph/model.h"
#include "program/program.h"
#include "quant/ptq/ptq.h"
#include "taper.h"
#include "workflow/settings.h"

#include <stdatomic.h>

/* The first member of every handle. The caller holds one reference and each dependant another. */
typedef struct Handle {
    Arena *arena;
    _Atomic int64_t references;
    const struct Handle *owner; /* if not NULL, it is a part of that one, which has the count */
} Handle;

struct taper_model {
    Handle handle;
    const char *path;
    const Model *model;
    const taper_port *inputs, *outputs;
    const taper_constant *constants;
    bool has_state, carries_state;
    Methods methods;
    const taper_model *described; /* one for each of those */
};

struct taper_program {
    Handle handle;
    const taper_model *model;
    Program *const *programs; /* by method */
    bool is_specialized;      /* by input_shapes */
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
    Testbed testbed;    /* whose samples are those of taper_quantizer_validate */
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
typedef Model *ModelReader(Arena *arena, const char *path, const char *name);
taper_status model_open(ModelReader *read, const char *path, const char *name, taper_model **model);

/* Rejects a compiled folder, and several methods. */
void require_one_graph(const taper_model *model);

/* Each takes NULL options, for the defaults. */
const Given *options_given(const taper_options *options);
/* They are checked, and all in `arena`. */
const Options *options_for(Arena *arena, const taper_options *options, int reader);
CompileOptions options_to_compile(Arena *arena, const Options *options);

/* A caller's batch, in the call's scratch. `labels` are that many, or NULL. Rejects other sizes
 * than the export fixed, unless the caller resizes them, or they are only fewer rows than before.
 */
Batch view_batch(Call *call, const taper_model *model, Admission *admission, const DLTensor *inputs,
                 int input_count, const DLTensor *labels, int label_count);

/* Rejects NULL too. */
void require_untrained(const taper_quantizer *quantizer);
/* What it would be judged on without training. */
Testbed testbed_of(const taper_quantizer *quantizer);

DLDataType dlpack_dtype(DType dtype);
/* The dtype and shape, without data. */
Tensor dlpack_describe(const DLTensor *given);
/* The same with data, which must be dense, aligned and in host memory. */
Tensor dlpack_view(const DLTensor *given);
/* The same, but it may also lie on `gpu`, which is a program's device. */
Tensor dlpack_view_on(const DLTensor *given, DLDevice gpu);
/* The same for data. Only the tensors' own data is not in `arena`. */
StoredArrays view_arrays(Arena *arena, const taper_arrays *given);
const BatchReader *view_batches(Arena *arena, const taper_batches *given);

#endif
