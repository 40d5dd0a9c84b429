#include "api/api.h"
#include "workflow/job.h"

static const taper_workflow workflows[WORKFLOW_COUNT] = {
#define X(name, command, takes_inputs, about) \
    {#name,        command, \
     about,        (WITH_MODEL >> WORKFLOW_##name) & 1, \
     takes_inputs, (WITH_DATA >> WORKFLOW_##name) & 1, \
     taper_##name},
    WORKFLOW_ROWS(X)
#undef X
};

const taper_workflow *taper_workflow_at(int index) {
    return index >= 0 && index < WORKFLOW_COUNT ? &workflows[index] : NULL;
}

typedef struct {
    taper_report public;
    Arena *arena;
} Report;

typedef struct {
    Call call;
    Job job;
    Report *report; /* if the caller wants one */
    bool wants_report;
} Running;

static void carry_out(void *job) {
    job_carry_out(job);
}

static void keep_report(Running *running) {
    Arena *arena = api_scratch(&running->call);
    const taper_report *made = &running->job.report;
    Report *report = NEW(arena, Report);
    *report = (Report){{string_copy(arena, made->text), string_copy(arena, made->json),
                        string_copy(arena, made->html)},
                       arena};
    running->report = report;
    running->call.scratch = NULL;
}

static void run(void *argument) {
    Running *running = argument;
    Job *job = &running->job;
    job->arena = arena_create(NULL);
    Error error;
    if (!attempt(carry_out, job, &error)) {
        if (!ranks_fail(job->ranks, &error))
            job->arena = NULL; /* MPI may yet write to its buffers */
        fail_again(&error);
    }
    if (running->wants_report)
        keep_report(running);
}

static taper_status run_workflow(Workflow workflow, const char *model, const taper_options *options,
                                 taper_report **report) {
    Running running = {
        .job = {.workflow = workflow, .given = options_given(options), .path = model},
        .wants_report = report};
    taper_status status = api_call(&running.call, run);
    arena_free(running.job.arena);
    if (report)
        *report = (taper_report *)running.report;
    return status;
}

#define X(name, command, takes_inputs, about) \
    taper_status taper_##name(const char *model, const taper_options *options, \
                              taper_report **report) { \
        return run_workflow(WORKFLOW_##name, model, options, report); \
    }
WORKFLOW_ROWS(X)
#undef X

void taper_report_free(taper_report *report) {
    if (report)
        arena_free(((Report *)report)->arena);
}
