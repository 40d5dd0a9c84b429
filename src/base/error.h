/* Failure travels by unwinding to the nearest attempt(), so code between the two needs no checks.
 * Nothing leaks on the way, because every resource belongs to an arena (see arena_defer). */
#ifndef TAPER_BASE_ERROR_H
#define TAPER_BASE_ERROR_H

#include <stdbool.h>

#define PRINTF_LIKE(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

typedef enum {
    ERROR_NONE,
    ERROR_INVALID,     /* a damaged file, a wrong shape, a bad option */
    ERROR_UNSUPPORTED, /* sound input that taper cannot handle */
    ERROR_IO,
    ERROR_MEMORY,
    ERROR_TOOLCHAIN, /* no compiler, or it failed */
    ERROR_DEVICE,    /* a GPU or its driver failed */
    ERROR_INTERNAL,  /* a bug of ours */
    ERROR_STOPPED,   /* the caller asked for it */
} ErrorKind;

enum { ERROR_MESSAGE_BYTES = 4096 };

typedef struct {
    ErrorKind kind;
    char message[ERROR_MESSAGE_BYTES]; /* may hold a file's text: escape it for a terminal */
} Error;

/* Runs body(argument). Returns false, with *error filled in, if it failed. Attempts nest. */
bool attempt(void (*body)(void *), void *argument, Error *error);

/* The same, but it catches only a refusal: ERROR_INVALID or ERROR_UNSUPPORTED. For callers that
 * carry on another way, which would be wrong after a want of memory or a failed read. */
bool accepts(void (*body)(void *), void *argument, Error *refusal);

/* Each message is prefixed with the blames in force, outermost first. */
_Noreturn void fail_with(ErrorKind kind, const char *format, ...) PRINTF_LIKE(2, 3);
#define reject(...) fail_with(ERROR_INVALID, __VA_ARGS__)
#define unsupported(...) fail_with(ERROR_UNSUPPORTED, __VA_ARGS__)

/* Passes a caught error on as it is. */
_Noreturn void fail_again(const Error *error);

/* A caught error's message, without the blames that are still in force. */
const char *error_cause(const Error *error);

/* An assertion that reports our own bug as an error, since a library must not abort. */
#define ensure(condition) ((condition) ? (void)0 : fail_internally(__func__, #condition))
#define unreachable() fail_internally(__func__, "unreachable")
_Noreturn void fail_internally(const char *function, const char *condition);

/* What is being worked on: ("layer", "fc") reads "layer 'fc': ", (NULL, "a.pt2") reads "a.pt2: ".
 * A blame lives on its caller's stack, and one with a NULL or empty name is left out. */
typedef struct Blame {
    const char *noun;
    const char *name;
    struct Blame *outer;
} Blame;

void blame_push(Blame *blame, const char *noun, const char *name);
void blame_pop(Blame *blame);
/* Until the attempt in hand ends: for a call of the library from within one of its callbacks. */
void blame_forget(void);

#endif
