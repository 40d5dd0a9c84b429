#include "cli/bar.h"
#include "cli/team.h"
#include "taper.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

enum { STATUS_SUCCESS, STATUS_FAILURE, STATUS_USAGE };

typedef struct {
    Job job;
    int word_count;
    char **words;
    Error error;
    const char *origin; /* of the error */
    bool is_misused, must_keep_arena;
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
    team_join(job);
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

static void finish(void *argument) {
    Job *job = argument;
    ranks_meet(job->ranks); /* so that no result is printed before another rank's failure */
    job_finish(job);
    ranks_leave(job->ranks);
}

/* Later lines are indented, so that none can pass for a message of its own. */
static void print_message(void *argument) {
    Invocation *invocation = argument;
    Arena *arena = arena_create(NULL);
    const char *opening = string_format(arena, "taper: %s", invocation->origin);
    for (char *rest = invocation->error.message, *line; (line = strsep(&rest, "\n"));
         opening = "  ")
        if (line[0])
            fprintf(stderr, "%s%s\n", opening, string_printable(arena, line));
    arena_free(arena);
}

static void tell_failure(const char *origin, void *argument) {
    Invocation *invocation = argument;
    Job *job = &invocation->job;
    Error another;
    invocation->origin = origin;
    if (!attempt(print_message, invocation, &another))
        fputs("taper: out of memory\n", stderr);
    if (!invocation->is_misused)
        return;
    if (job->options.command != COMMAND_NONE) {
        fprintf(stderr, "Try 'taper %s --help'.\n", command_name(job->options.command));
    } else if (invocation->word_count) {
        fputs("Try 'taper --help'.\n", stderr);
    } else {
        options_help(&job->out, COMMAND_NONE);
        fprintf(stderr, "\n%s", job->out.chars);
    }
}

static int execute(Invocation *invocation) {
    Job *job = &invocation->job;
    Error *error = &invocation->error;
    if (!attempt(read_command_line, invocation, error)) {
        /* So that one rank can speak for all. */
        if (job->options.command == COMMAND_NONE || team_shares(job->options.command))
            taper_ranks_join(NULL, NULL);
        invocation->is_misused = error->kind == ERROR_INVALID;
        return invocation->is_misused ? STATUS_USAGE : STATUS_FAILURE;
    }
    if (attempt(carry_out, job, error) && attempt(finish, job, error))
        return STATUS_SUCCESS;
    bar_erase(job->bar);
    invocation->must_keep_arena = !ranks_fail(job->ranks, error);
    return STATUS_FAILURE;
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
        status = taper_ranks_give_up(status, tell_failure, &invocation);
    if (!invocation.must_keep_arena)
        arena_free(invocation.job.arena);
    return status;
}
