/* Holds compiled graphs to the interpreter. A failure prints the graph, and so does a crash. */
#ifndef TAPER_TESTS_TRIALS_H
#define TAPER_TESTS_TRIALS_H

#include "program/program.h"
#include "support/graphs.h"

/* The targets that this machine runs, best first. */
DeviceList runnable_targets(Arena *arena);

Instance *compiled_instance(Arena *arena, const Graph *graph, const CompileOptions *options);
/* Returns the outputs. */
Tensor *run_instance(Arena *arena, Instance *instance, const Graph *graph, const Tensor *inputs);

typedef struct Trials Trials;

/* Unless `compiles`, the kernels are simulated. */
Trials *trials_create(Arena *arena, bool compiles);
/* Every trial has these options, and is built when it is added. See gpu_for_tests. */
Trials *trials_create_on_gpu(Arena *arena, const CompileOptions *options);
/* The arena for the next trial's graph. */
Arena *trials_arena(Trials *trials);
/* The seed picks the target, the threads, the knobs and the inputs (see runs_for). The trial may
 * wait, so that one run of the compiler serves many. */
void trials_add(Trials *trials, const Graph *graph, uint64_t seed);
/* The graph of this text, on the best target for each width of vector. */
void trials_add_text(Trials *trials, const char *format, ...) PRINTF_LIKE(2, 3);
/* Runs those that wait, and asserts that none has failed. */
void trials_finish(Trials *trials);

#endif
