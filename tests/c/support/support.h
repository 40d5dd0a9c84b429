/* What every C test needs: cmocka, an arena for each test, and checks on failures. */
#ifndef TAPER_TESTS_SUPPORT_H
#define TAPER_TESTS_SUPPORT_H

#include "base/text.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* TEST(name) { ... } has a fresh `arena`, and fails with the message if the library does.
 * List it in main as cmocka_unit_test(name). */
#define TEST(name) \
    static void name##_body(Arena *arena); \
    static void name(void **state) { \
        (void)state; \
        run_with_arena(name##_body); \
    } \
    static void name##_body(__attribute__((unused)) Arena *arena)
void run_with_arena(void (*body)(Arena *));

/* Asserts that body(argument) fails with this kind, and with `words` in its message. */
void assert_fails(void (*body)(void *), void *argument, ErrorKind kind, const char *words);

/* A seeded generator. random_int's bounds are inclusive, and random_real is in [-1, 1). */
int64_t random_int(uint64_t *state, int64_t low, int64_t high);
double random_real(uint64_t *state);

typedef struct {
    uint64_t first, end;
} Seeds;
/* The first `usual` seeds, unless TAPER_SEEDS says FIRST-LAST, or names one seed. */
Seeds seeds_to_try(int usual);

#endif
