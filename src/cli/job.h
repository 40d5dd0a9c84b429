/* One use of the command, and the steps that its commands share. */
#ifndef TAPER_CLI_JOB_H
#define TAPER_CLI_JOB_H

#include "cli/options.h"
#include "cli/report.h"
#include "compile/timing.h"
#include "graph/model.h"

typedef struct {
    Arena *arena;
    Options options;
    const Device *device;
    Ranks *ranks; /* or NULL */
    Text out;     /* the result; with --json, an object that is already open */
    Blame blame;  /* names the model's file in failures, once it is loaded */
    const Model *model;
    bool is_finished; /* `out` has been written */
    struct Bar *bar;  /* or NULL; notes and failures erase it first */
} Job;

#define X(name, takes_model, takes_inputs, about) void command_##name(Job *job);
COMMANDS(X)
#undef X

/* A line on standard error, escaped, unless --quiet. */
void job_note(const Job *job, const char *format, ...) PRINTF_LIKE(2, 3);
/* A line for each distinct text among the graph's notes. */
void job_show_notes(const Job *job, const Graph *graph);
void job_show_note_list(const Job *job, const Note *notes, int count);
/* Ends the result and writes it to standard output, once. */
void job_finish(Job *job);

/* With `to_compile`, the model must have no unsupported operator. */
const Model *job_load(Job *job, bool to_compile);
/* For dynamic sizes, whatever --static says. */
CompileOptions job_compile_options(const Job *job);
/* `sizes` are those of the symbols, for --static. Prints no notes. */
Build *job_build(const Job *job, Arena *arena, const Graph *graph, const int64_t *sizes);
/* Shows the notes of the build and of the cache. */
Program *job_program(const Job *job, Arena *arena, const Build *build);

/* Each symbol's value in the exported example. */
int64_t *example_sizes(Arena *arena, const Graph *graph);
/* "out0", "out1", ... */
const char *output_name(Arena *arena, int index);
/* What bench and inspect both say of a launch: JSON members, or four cells. */
void json_launch(Text *json, const Launch *launch);
void table_add_launch(Table *table, const Launch *launch);

#endif
