/* What trainer.c, step_programs.c and forward.c share. */
#ifndef TAPER_TRAIN_TRAINER_INTERNAL_H
#define TAPER_TRAIN_TRAINER_INTERNAL_H

#include "quant/quantizer.h"
#include "train/state.h"

/* An epoch has full batches and a short one. */
enum { MOST_PROGRAMS = 3 };
enum { KEY_WORDS = 3 }; /* the last is for ranks */

/* The bits of a phase. */
enum { NORMS_FROZEN = 1, OBSERVERS_FROZEN = 2 };

typedef struct {
    Arena *arena;
    int phase;
    int64_t all_rows;     /* of the ranks together */
    bool is_first;        /* of their shards */
    const Graph *forward; /* as imported or resized, with the batch size fixed */
    const Graph *whole;   /* with the objective, whose inputs come after the model's */
    const Build *build;
    Instance *instance;
    Tensor *inputs; /* the step's: see step_graph */
    int input_count, key_count;
    int32_t *keys;
    int64_t *sizes;
} StepProgram;

struct Trainer {
    Arena *arena;
    const Model *model;
    Objective objective;
    CompileOptions compile;
    uint64_t seed;
    bool syncs_norms, resets_state;
    TrainState *state;
    bool *was_finite;                  /* for each entry of the state, at the start */
    StepProgram recent[MOST_PROGRAMS]; /* latest first */
    StepProgram update;
    LIST(Note) notes;
    Map noted;
    Tensor *operands; /* for the inputs of `whole`, of the batch in hand */
    double *rates;
    Quantizer *quantizer;
    int first_phase;
    int64_t freeze_norms_after, freeze_observers_after; /* steps */
};

/* Unless it has that one already. */
void trainer_add_note(Trainer *trainer, const char *layer, const char *text);

/* The batch size is fixed, since long sums are cut up by it. Other dynamic sizes stay dynamic, and
 * are scheduled for the file's example, so that the bits never depend on which batch came first.
 * Only the first `outputs` are sure to stay. */
const Graph *forward_graph(Arena *arena, const Graph *graph, int outputs, const Batch *batch);
/* The same for the whole batch that this one is a shard of; NULL if the model cannot take that. */
const Graph *whole_forward_graph(Arena *arena, const Graph *graph, int outputs, const Batch *batch);

void step_program_compile(Trainer *trainer, StepProgram *compiled, const Graph *graph);
/* Finds or compiles the program for this batch, and gives it all inputs but its keys and rates.
 * `taught` are the teacher's outputs. Sets *weight to the batch's. */
StepProgram *step_program_for(Trainer *trainer, const Batch *batch, const Tensor *taught,
                              double *weight);

/* A batch in which nothing counts has no gradient, and not one of NaN. */
static inline double inverse_of(double weight) {
    return weight > 0 ? 1 / weight : 1;
}

#endif
