/* What training makes small: a graph from the model's outputs, the data's targets and a teacher's
 * outputs to one number. */
#ifndef TAPER_STEP_OBJECTIVE_H
#define TAPER_STEP_OBJECTIVE_H

#include "data/sampling.h"
#include "graph/model.h"
#include "step/loss.h"

/* A frozen model that runs on the same inputs. */
typedef struct {
    const Model *model;     /* NULL for none */
    struct Teacher *runner; /* see evaluate/teacher.h */
    LossKind kind;          /* of its term */
    double temperature;
    double weight;    /* of its term, beside the labels' */
    bool matches_all; /* its term covers every float output, and not only the scores */
} Distillation;

typedef struct {
    Loss loss;
    const Graph *model;  /* only its inputs and outputs are read */
    const Model *module; /* for LOSS_MODULE */
    Distillation teacher;
} Objective;

/* The tensors of one batch. Only the targets' data is read, where they have any. */
typedef struct {
    const Tensor *outputs; /* the model's first objective_outputs_read */
    const Batch *batch;
    const Tensor *taught; /* the teacher's outputs */
    bool fixes_sizes;     /* a graph that it is attached to need take no others */
} Operands;

/* Completes it, and rejects what no data could make work. */
void objective_settle(Arena *arena, Objective *objective);

/* How many of the model's first outputs it reads. */
int objective_outputs_read(const Objective *objective);
/* Which output holds the scores, or -1 if the model gives only its loss. */
int objective_scores(const Objective *objective);
/* Which of the teacher's: the first, unless that is its own loss. */
int objective_teacher_scores(const Objective *objective);
/* A module that takes the teacher's outputs does its own distilling, and has no such term. */
bool objective_has_teacher_term(const Objective *objective);
/* A module's input for a target, or NULL past the last. */
const Port *objective_target(const Objective *objective, int index);
/* A built-in loss takes one, which a teacher can stand in for. */
int objective_target_count(const Objective *objective);
/* Whether a batch with so many targets will do. */
bool objective_takes(const Objective *objective, int target_count);
/* Rejects an output of the model's whose size depends on data, which no built-in loss takes. */
void objective_require_known_size(const Objective *objective, int output);
void objective_require_targets(const Objective *objective, int target_count);
/* "the loss takes ...\nthe model gives ...", for a module. */
const char *objective_describe_sides(Arena *arena, const Objective *objective);

/* Rejects operands that do not fit. Returns what the batch's total is divided by, which is also its
 * weight beside other batches: the labels that count, or else its rows. */
double objective_weigh(Arena *scratch, const Objective *objective, const Operands *operands);
/* Whether that may be other than a whole number. */
bool objective_has_fractions(const Objective *objective);

/* The objective is the sum of two means. Class weights count in the labels' and not in a teacher's,
 * whose term is then kept apart, so that parts of a batch add up. Otherwise `apart` is zero. */
typedef struct {
    Mean main, apart;
} Means;

/* Adds it to a graph whose first outputs are the model's, for operands that were weighed. `module`
 * is the module's graph, in the mode and with the weights to use. `rows` are the batch's. Rejects
 * a module that does not fit the graph's example sizes. */
Means objective_attach(const Objective *objective, Graph *graph, const Graph *module,
                       const Operands *operands, Expr rows);
/* Both in one, to be divided by objective_weigh's result: that of all ranks, if they share. */
Node *means_total(Means means, bool is_shared);
/* Writes the tensors for the inputs that attaching adds, and returns their number. `inputs` has
 * room for objective_most_inputs. */
int objective_inputs(const Objective *objective, const Operands *operands, Tensor *inputs);
int objective_most_inputs(const Objective *objective);

#endif
