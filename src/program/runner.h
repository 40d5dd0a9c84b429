/* Runs a model on batch after batch, and keeps the outputs. Buffers carry over, unless the build's
 * options say otherwise. */
#ifndef TAPER_PROGRAM_RUNNER_H
#define TAPER_PROGRAM_RUNNER_H

#include "program/program.h"

typedef struct Runner Runner;

Runner *runner_create(Arena *arena, const Build *build, const Program *program);
/* Compiles the graph for inference in eval mode. */
Runner *runner_for(Arena *arena, const Graph *graph, const CompileOptions *compile);
/* After the passes; its notes are for the user. */
const Graph *runner_graph(const Runner *runner);
/* Whether it takes inputs of these shapes. */
bool runner_takes(Runner *runner, int count, const Tensor *inputs);
/* Copies of the last sample fill the columns, which have the room, to that many rows. */
void fill_with_copies(Tensor *columns, int count, int64_t rows);
/* Puts the buffers back to the file's values. */
void runner_reset(Runner *runner);
/* The outputs last until the next run. */
const Tensor *runner_run(Runner *runner, const Tensor *inputs);

#endif
