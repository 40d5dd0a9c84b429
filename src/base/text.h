/* Strings that grow in an arena. */
#ifndef TAPER_BASE_TEXT_H
#define TAPER_BASE_TEXT_H

#include "base/arena.h"
#include "base/error.h"

#include <stdarg.h>

typedef struct {
    Arena *arena;
    char *chars; /* always terminated */
    size_t length, capacity;
} Text;

Text text_start(Arena *arena);
void text_add(Text *text, const char *format, ...) PRINTF_LIKE(2, 3);
void text_add_list(Text *text, const char *format, va_list arguments) PRINTF_LIKE(2, 0);
void text_add_bytes(Text *text, const char *bytes, size_t count);
/* A JSON string with its quotes. Bytes that are not UTF-8 become U+FFFD. */
void text_add_quoted(Text *text, const char *string);
/* The shortest decimal that reads back as `value`, whatever the locale; or inf, -inf, nan. */
void text_add_real(Text *text, double value);

char *string_format(Arena *arena, const char *format, ...) PRINTF_LIKE(2, 3);
char *string_copy(Arena *arena, const char *string);
/* Safe for a terminal: control characters and bytes that are not UTF-8 become \xNN. */
char *string_printable(Arena *arena, const char *string);
bool string_equal(const char *a, const char *b);
bool string_starts_with(const char *string, const char *prefix);
bool string_ends_with(const char *string, const char *suffix);
/* Whether the first `length` bytes of `word` are one of `words`, which `separators` divide. */
bool word_is_among(const char *word, size_t length, const char *words, const char *separators);
/* Whether a pattern, as fnmatch takes it, matches the dotted name or a module that holds it. */
bool name_matches(Arena *arena, const char *pattern, const char *name);
/* strtod, whatever the locale. */
double string_to_real(const char *string, char **end);

#endif
