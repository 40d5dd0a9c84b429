/* Knowledge distillation: runs a teacher on a student's batches, as a program of its own: so its
 * norms are folded, and it may be quantized. */
#ifndef TAPER_EVALUATE_TEACHER_H
#define TAPER_EVALUATE_TEACHER_H

#include "data/sampling.h"
#include "graph/model.h"
#include "program/program.h"

typedef struct Teacher Teacher;

/* It takes the student's inputs of the same names, or else all in order. The model and what the
 * options point to must outlive it. */
Teacher *teacher_create(Arena *arena, const Model *model, const Graph *student,
                        const CompileOptions *compile, bool resizes);

/* Each of these takes NULL, and then gives NULL. The outputs without data, and nothing compiled: */
const Tensor *teacher_shapes(Arena *arena, const Teacher *teacher, const Batch *batch);
/* With data, until the next call. */
const Tensor *teacher_run(Teacher *teacher, const Batch *batch);
/* The graph of the latest run, whose notes are for the user. */
const Graph *teacher_graph(const Teacher *teacher);

#endif
