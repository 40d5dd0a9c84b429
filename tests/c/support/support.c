#include "support/support.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    void (*body)(Arena *);
    Arena *arena;
} Run;

static void run_body(void *argument) {
    Run *run = argument;
    run->arena = arena_create(NULL);
    run->body(run->arena);
}

void run_with_arena(void (*body)(Arena *)) {
    Run run = {body, NULL};
    Error error;
    bool passed = attempt(run_body, &run, &error);
    arena_free(run.arena);
    if (!passed)
        fail_msg("%s", error.message);
}

void assert_fails(void (*body)(void *), void *argument, ErrorKind kind, const char *words) {
    Error error;
    if (attempt(body, argument, &error))
        fail_msg("no failure, where one with '%s' was expected", words);
    if (error.kind != kind || !strstr(error.message, words))
        fail_msg("expected kind %d with '%s', got kind %d: %s", kind, words, error.kind,
                 error.message);
}

static uint64_t random_bits(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
}

int64_t random_int(uint64_t *state, int64_t low, int64_t high) {
    return low + (int64_t)(random_bits(state) % (uint64_t)(high - low + 1));
}

double random_real(uint64_t *state) {
    return (double)(random_bits(state) >> 11) * 0x1p-52 - 1;
}

Seeds seeds_to_try(int usual) {
    const char *range = getenv("TAPER_SEEDS");
    if (!range || !range[0])
        return (Seeds){0, (uint64_t)usual};
    char *rest;
    uint64_t first = strtoull(range, &rest, 10);
    uint64_t last = *rest == '-' ? strtoull(rest + 1, &rest, 10) : first;
    if (*rest || last < first)
        reject("TAPER_SEEDS must be one seed or FIRST-LAST, not '%s'", range);
    return (Seeds){first, last + 1};
}
