#include "base/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct Trap {
    jmp_buf landing;
    Error *error;
    Blame *blames;
    struct Trap *outer;
} Trap;

static _Thread_local Trap *innermost_trap;
static _Thread_local Blame *innermost_blame;

bool attempt(void (*body)(void *), void *argument, Error *error) {
    Trap trap = {.error = error, .blames = innermost_blame, .outer = innermost_trap};
    error->kind = ERROR_NONE;
    error->message[0] = '\0';
    innermost_trap = &trap;
    if (setjmp(trap.landing) == 0)
        body(argument);
    innermost_trap = trap.outer;
    innermost_blame = trap.blames;
    return trap.error->kind == ERROR_NONE;
}

bool accepts(void (*body)(void *), void *argument, Error *refusal) {
    if (attempt(body, argument, refusal))
        return true;
    if (refusal->kind != ERROR_INVALID && refusal->kind != ERROR_UNSUPPORTED)
        fail_again(refusal);
    return false;
}

/* A file may be blamed by several layers of code. */
static bool is_repeated(const Blame *blame) {
    for (const Blame *outer = blame->outer; outer && !blame->noun; outer = outer->outer)
        if (!outer->noun && outer->name && strcmp(outer->name, blame->name) == 0)
            return true;
    return false;
}

static void write_blames(char *message, const Blame *blame) {
    if (!blame)
        return;
    write_blames(message, blame->outer);
    if (!blame->name || !blame->name[0] || is_repeated(blame))
        return;
    /* Names are cut short so that a hostile one cannot crowd out the cause. */
    size_t used = strlen(message);
    if (blame->noun)
        snprintf(message + used, ERROR_MESSAGE_BYTES - used, "%s '%.300s': ", blame->noun,
                 blame->name);
    else
        snprintf(message + used, ERROR_MESSAGE_BYTES - used, "%.1000s: ", blame->name);
}

void fail_with(ErrorKind kind, const char *format, ...) {
    Error error = {.kind = kind};
    write_blames(error.message, innermost_blame);
    size_t used = strlen(error.message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.message + used, sizeof error.message - used, format, arguments);
    va_end(arguments);
    fail_again(&error);
}

void fail_again(const Error *error) {
    if (!innermost_trap) { /* Every entry point sets one, so only a test can come here. */
        fprintf(stderr, "failure outside attempt(): %s\n", error->message);
        abort();
    }
    if (innermost_trap->error != error)
        *innermost_trap->error = *error;
    longjmp(innermost_trap->landing, 1);
}

void fail_internally(const char *function, const char *condition) {
    fail_with(ERROR_INTERNAL, "internal error in %s (%s); please report it", function, condition);
}

void blame_push(Blame *blame, const char *noun, const char *name) {
    *blame = (Blame){noun, name, innermost_blame};
    innermost_blame = blame;
}

void blame_pop(Blame *blame) {
    innermost_blame = blame->outer;
}

void blame_forget(void) {
    innermost_blame = NULL;
}

static void fail_blankly(void *unused) {
    (void)unused;
    reject("%s", "");
}

const char *error_cause(const Error *error) {
    Error blames;
    attempt(fail_blankly, NULL, &blames);
    size_t length = strlen(blames.message);
    return error->message + (strncmp(error->message, blames.message, length) == 0 ? length : 0);
}
