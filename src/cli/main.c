/* The command parses its arguments, calls a workflow of taper.h, and prints what that tells it. */
#include "cli/arguments.h"
#include "cli/bar.h"
#include "cli/help.h"
#include "cli/stop.h"

#include <errno.h>
#include <signal.h>
#include <string.h>

typedef struct {
    Arguments arguments;
    bool has_words;
    int rank, status;
    Bar bar;
    bool defers_signals;
    int output_fault; /* the errno with which the result could not be printed */
} Command;

static bool flush_output(Command *command) {
    if (fflush(stdout) != 0 || ferror(stdout))
        command->output_fault = errno;
    return !command->output_fault;
}

static void print_line(Command *command, const char *opening, const char *text) {
    bar_erase(&command->bar);
    fprintf(stderr, "%s%s\n", opening, text);
}

static int hear(void *context, const taper_event *event) {
    Command *command = context;
    const Arguments *arguments = &command->arguments;
    if (event->keeps_work && !command->defers_signals)
        stop_defer();
    command->defers_signals |= event->keeps_work;
    bool speaks = !arguments->quiet && !command->rank;
    if (speaks && (event->kind == TAPER_EVENT_NOTE || event->kind == TAPER_EVENT_INFO))
        print_line(command, "note: ", event->text);
    if (speaks && event->kind == TAPER_EVENT_EPOCH)
        print_line(command, "", event->text);
    if (speaks && event->kind == TAPER_EVENT_PROGRESS)
        bar_show(&command->bar, event);
    if (event->kind == TAPER_EVENT_WARNING)
        print_line(command, "taper: ", event->text);
    if (event->kind == TAPER_EVENT_REPORT) {
        bar_erase(&command->bar);
        printf("%s%s", arguments->json ? event->report->json : event->report->text,
               arguments->json ? "\n" : "");
        if (!flush_output(command))
            return TAPER_ABANDON;
    }
    return stop_is_requested() ? TAPER_STOP : TAPER_GO_ON;
}

/* The library knows only that it was told to stop, and its message opens with that word. */
static int explain(Command *command, taper_status status) {
    static const char stopped[] = "stopped";
    const char *message = status ? taper_last_error() : "";
    const char *word = status == TAPER_ERROR_STOPPED ? strstr(message, stopped) : NULL;
    char *problem = command->arguments.problem;
    if (command->output_fault)
        snprintf(problem, MESSAGE_BYTES, "cannot write to standard output: %s%s",
                 strerror(command->output_fault), message + strcspn(message, "\n"));
    else if (word)
        snprintf(problem, MESSAGE_BYTES, "%.*sstopped by a signal%s", (int)(word - message),
                 message, word + strlen(stopped));
    else
        snprintf(problem, MESSAGE_BYTES, "%s", message);
    return STATUS_FAILURE;
}

static int execute(Command *command, char **words) {
    Arguments *arguments = &command->arguments;
    int parsed = arguments_parse(words, arguments);
    const taper_workflow *workflow = arguments->workflow;
    /* Even after wrong usage, so that one rank can speak for all. */
    bool joins = workflow ? workflow->takes_data : parsed;
    taper_status status = joins ? taper_ranks_join(&command->rank, NULL) : TAPER_OK;
    if (parsed)
        return parsed;
    if (status)
        return explain(command, status);
    if (arguments->help || arguments->version || !workflow) {
        if (!command->rank && arguments->help)
            help_print(stdout, workflow);
        else if (!command->rank)
            printf("taper %s\n", taper_version());
        return flush_output(command) ? STATUS_SUCCESS : explain(command, TAPER_OK);
    }
    status = taper_options_set_listener(arguments->options, hear, command);
    if (!status)
        status = workflow->function(arguments->model, arguments->options, NULL);
    return status ? explain(command, status) : STATUS_SUCCESS;
}

/* Later lines are indented, so that none can pass for a message of its own. */
static void tell_failure(const char *origin, void *context) {
    Command *command = context;
    const taper_workflow *workflow = command->arguments.workflow;
    bar_erase(&command->bar);
    char *rest = command->arguments.problem;
    fprintf(stderr, "taper: %s%s\n", origin, strsep(&rest, "\n"));
    for (const char *line; (line = strsep(&rest, "\n"));)
        if (line[0])
            fprintf(stderr, "  %s\n", line);
    if (command->status != STATUS_USAGE)
        return;
    if (workflow) {
        fprintf(stderr, "Try 'taper %s --help'.\n", workflow->command);
    } else if (command->has_words) {
        fputs("Try 'taper --help'.\n", stderr);
    } else {
        fputs("\n", stderr);
        help_print(stderr, NULL);
    }
}

static void do_nothing(int number) {
    (void)number;
}

int main(int argc, char **argv) {
    /* These signals would end the process at a failed write, before it can report or tidy up.
     * Unlike SIG_IGN, a handler is not passed on to the compilers that we start. */
    signal(SIGPIPE, do_nothing);
    signal(SIGXFSZ, do_nothing);
    Command command = {.has_words = argc > 1};
    command.status = execute(&command, argv + (argc > 0));
    taper_options_free(command.arguments.options);
    return command.status ? taper_ranks_give_up(command.status, tell_failure, &command)
                          : STATUS_SUCCESS;
}
