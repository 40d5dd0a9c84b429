#include "cli/bar.h"
#include "cli/team.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

enum { STATUS_SUCCESS, STATUS_FAILURE, STATUS_USAGE };

typedef struct {
    Job job;
    int word_count;
    char **words;
} Invocation;

static void (*const commands[])(Job *) = {
#define X(name, takes_model, takes_inputs, about) command_##name,
    COMMANDS(X)
#undef X
};

static void read_command_line(void *argument) {
    Invocation *invocation = argument;
    Job *job = &invocation->job;
    job->arena = arena_create(NULL);
    job->out = text_start(job->arena);
    options_parse(job->arena, invocation->word_count, invocation->words, &job->options);
    FOR_EACH (target, job->options.targets)
        device_check_names(job->arena, job->options.device, *target);
    job->device = device_find(job->arena, job->options.device, job->options.target);
}

static void carry_out(void *argument) {
    Job *job = argument;
    Options *options = &job->options;
    team_agree(job);
    options->json &= !options->help && !options->version;
    if (options->json)
        json_open(&job->out, NULL, '{');
    if (options->help)
        options_help(&job->out, options->command);
    else if (options->version)
        text_add(&job->out, "taper %s\n", TAPER_VERSION);
    else
        commands[options->command](job);
}

static void join(void *job) {
    team_join(job);
}

static void finish(void *argument) {
    Job *job = argument;
    ranks_meet(job->ranks); /* so that no result is printed before another rank's failure */
    job_finish(job);
    ranks_leave(job->ranks);
}

/* Later lines are indented, so that none can pass for a message of its own. */
static void print_message(void *message) {
    Arena *arena = arena_create(NULL);
    const char *opening = "taper: ";
    for (char *rest = message, *line; (line = strsep(&rest, "\n")); opening = "  ")
        if (line[0])
            fprintf(stderr, "%s%s\n", opening, string_printable(arena, line));
    arena_free(arena);
}

static int report_failure(const Job *job, Error *error, int status) {
    Error another;
    ranks_report(job->ranks, error);
    if (!attempt(print_message, error->message, &another))
        fputs("taper: out of memory\n", stderr);
    return status;
}

static int execute(Invocation *invocation) {
    Job *job = &invocation->job;
    Error error, refusal;
    bool is_understood = attempt(read_command_line, invocation, &error);
    if (job->arena && !attempt(join, job, &refusal))
        return report_failure(job, &refusal, STATUS_FAILURE);
    if (is_understood) {
        if (attempt(carry_out, job, &error) && attempt(finish, job, &error))
            return STATUS_SUCCESS;
        bar_erase(job->bar);
        return report_failure(job, &error, STATUS_FAILURE);
    }
    if (error.kind != ERROR_INVALID)
        return report_failure(job, &error, STATUS_FAILURE);
    report_failure(job, &error, STATUS_USAGE);
    if (job->options.command != COMMAND_NONE) {
        fprintf(stderr, "Try 'taper %s --help'.\n", command_name(job->options.command));
    } else if (invocation->word_count) {
        fputs("Try 'taper --help'.\n", stderr);
    } else {
        options_help(&job->out, COMMAND_NONE);
        fprintf(stderr, "\n%s", job->out.chars);
    }
    return STATUS_USAGE;
}

static void do_nothing(int number) {
    (void)number;
}

int main(int argc, char **argv) {
    /* These signals would end the process at a failed write, before it can report or tidy up.
     * Unlike SIG_IGN, a handler is not passed on to the compilers that we start. */
    signal(SIGPIPE, do_nothing);
    signal(SIGXFSZ, do_nothing);
    Invocation invocation = {.word_count = argc - 1, .words = argv + 1};
    int status = execute(&invocation);
    if (status != STATUS_SUCCESS)
        ranks_abort(invocation.job.ranks, status);
    arena_free(invocation.job.arena);
    return status;
}
