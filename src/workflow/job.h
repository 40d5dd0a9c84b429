/* One run of a workflow, and the steps that workflows share. Nothing here prints: what a user
 * should hear goes to the listener, and the result into the report. */
#ifndef TAPER_WORKFLOW_JOB_H
#define TAPER_WORKFLOW_JOB_H

#include "program/timing.h"
#include "workflow/report.h"
#include "workflow/settings.h"

typedef struct {
    Arena *arena;
    Workflow workflow;
    const Given *given; /* or NULL */
    const char *path;   /* of the model */
    Options options;
    const Device *device;
    Ranks *ranks; /* or NULL */
    /* The report. The first is an object that is already open; without a page, the text is one. */
    Text json, text, page;
    taper_report report; /* once it is complete */
    bool *is_stopping;   /* the listener has asked for it */
    Blame blame;         /* names the model's file in failures, once it is loaded */
    const Model *model;
} Job;

#define X(name, command, takes_inputs, about) void workflow_##name(Job *job);
WORKFLOW_ROWS(X)
#undef X

/* Its first four members are set, and the rest are zero. After a failure, `ranks` need to be told.
 */
void job_carry_out(Job *job);
/* Completes the report and hands it to the listener, once. */
void job_finish(Job *job);

/* The message opens with this word, after which the command puts the reason. */
#define fail_stopped(...) (blame_forget(), fail_with(ERROR_STOPPED, "stopped" __VA_ARGS__))

/* Fails if the listener abandons the job. */
void job_tell(const Job *job, const taper_event *event);
/* An event with that text, made safe to print, from rank 0. */
void job_say(const Job *job, int kind, const char *format, ...) PRINTF_LIKE(3, 4);
#define job_note(job, ...) job_say(job, TAPER_EVENT_NOTE, __VA_ARGS__)
#define job_info(job, ...) job_say(job, TAPER_EVENT_INFO, __VA_ARGS__)
/* The samples of a phase that has nothing to keep, and so fails if the listener stops it. */
void job_progress(const Job *job, const char *phase, int64_t done, int64_t total, double loss);
/* "step 3/10", or "step 3" if the total is not known. */
enum { PROGRESS_BYTES = 96 };
const char *word_progress(char words[PROGRESS_BYTES], const char *doing, int64_t done,
                          int64_t total);
/* A note for each distinct text among the graph's. */
void job_show_notes(const Job *job, const Graph *graph);
void job_show_note_list(const Job *job, const Note *notes, int count);

/* ranks.c: joins any others, and refuses those that were told different things, and copies that
 * would write over each other. */
void job_join_ranks(Job *job);
/* Before a step is compiled. It tells why, if the ranks' GPUs must exchange through the host. */
void job_connect_gpus(const Job *job);
/* The rows of the widest shard of a batch. */
int64_t job_shard_rows(const Job *job, int64_t batch);

/* With `to_compile`, the model must have no unsupported operator. */
const Model *job_load(Job *job, bool to_compile);
/* To compile. It takes all of an archive's models if the options ask that, or pick none. */
Methods job_load_methods(Job *job);
/* For dynamic sizes, whatever --static says. */
CompileOptions job_compile_options(const Job *job);
/* `sizes` are those of the symbols, for --static. Shows no notes. */
Build *job_build(const Job *job, Arena *arena, const Graph *graph, const int64_t *sizes);
/* Shows the notes of the build and of the cache. */
Program *job_program(const Job *job, Arena *arena, const Build *build);

/* "out0", "out1", ... */
const char *output_name(Arena *arena, int index);
/* What bench and inspect both say of a launch: JSON members, or four cells. */
void json_launch(Text *json, const Launch *launch);
void table_add_launch(Table *table, const Launch *launch);

#endif
