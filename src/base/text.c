#include "base/text.h"

#include <fnmatch.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

Text text_start(Arena *arena) {
    return (Text){arena, NEW_ARRAY(arena, char, 48), 0, 48};
}

static void reserve(Text *text, size_t more) {
    if (text->length + more < text->capacity)
        return;
    text->capacity = (text->length + more + 1) * 2;
    text->chars = memcpy(arena_alloc(text->arena, text->capacity, 1), text->chars, text->length);
}

void text_add_bytes(Text *text, const char *bytes, size_t count) {
    reserve(text, count);
    memcpy(text->chars + text->length, bytes, count);
    text->length += count;
    text->chars[text->length] = '\0';
}

void text_add_list(Text *text, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    size_t room = text->capacity - text->length;
    int count = vsnprintf(text->chars + text->length, room, format, again);
    va_end(again);
    ensure(count >= 0);
    if ((size_t)count >= room) {
        reserve(text, (size_t)count);
        vsnprintf(text->chars + text->length, (size_t)count + 1, format, arguments);
    }
    text->length += (size_t)count;
}

void text_add(Text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    text_add_list(text, format, arguments);
    va_end(arguments);
}

/* The length of the UTF-8 character at `at`, or 0 if there is no valid one. */
static int decode(const char *at, uint32_t *code) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    unsigned lead = (unsigned char)at[0];
    int length = lead < 0x80 ? 1 : lead < 0xc0 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    *code = length > 1 ? lead & (0xffU >> length) : lead;
    for (int i = 1; i < length; i++) {
        if (((unsigned char)at[i] & 0xc0) != 0x80)
            return 0;
        *code = *code << 6 | ((unsigned char)at[i] & 0x3f);
    }
    bool surrogate = *code >= 0xd800 && *code < 0xe000;
    return *code < least[length] || *code > 0x10ffff || surrogate ? 0 : length;
}

/* Includes the marks that reorder text, with which a name could pass for another. */
static bool is_control(uint32_t code) {
    return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

void text_add_quoted(Text *text, const char *string) {
    text_add_bytes(text, "\"", 1);
    while (*string) {
        uint32_t code;
        int length = decode(string, &code);
        if (!length || is_control(code))
            text_add(text, "\\u%04x", length ? code : 0xfffd);
        else if (code == '"' || code == '\\')
            text_add(text, "\\%c", *string);
        else
            text_add_bytes(text, string, (size_t)length);
        string += length ? length : 1;
    }
    text_add_bytes(text, "\"", 1);
}

char *string_printable(Arena *arena, const char *string) {
    Text text = text_start(arena);
    while (*string) {
        uint32_t code;
        int length = decode(string, &code);
        if (length && !is_control(code)) {
            text_add_bytes(&text, string, (size_t)length);
            string += length;
        } else {
            text_add(&text, "\\x%02x", (unsigned char)*string++);
        }
    }
    return text.chars;
}

static locale_t plain_locale(void) {
    locale_t locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!locale)
        fail_with(ERROR_MEMORY, "out of memory");
    return locale;
}

void text_add_real(Text *text, double value) {
    char digits[40] = "nan";
    locale_t plain = plain_locale(), callers = uselocale(plain);
    for (int precision = 15; precision <= 17 && !isnan(value); precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtod(digits, NULL) == value)
            break;
    }
    uselocale(callers);
    freelocale(plain);
    text_add(text, "%s", digits);
}

bool word_is_among(const char *word, size_t length, const char *words, const char *separators) {
    for (const char *at = words; *at; at += strspn(at, separators)) {
        size_t own = strcspn(at, separators);
        if (own == length && memcmp(at, word, length) == 0)
            return true;
        at += own;
    }
    return false;
}

bool name_matches(Arena *arena, const char *pattern, const char *name) {
    return fnmatch(pattern, name, 0) == 0 ||
           fnmatch(string_format(arena, "%s.*", pattern), name, 0) == 0;
}

double string_to_real(const char *string, char **end) {
    locale_t plain = plain_locale(), callers = uselocale(plain);
    double value = strtod(string, end);
    uselocale(callers);
    freelocale(plain);
    return value;
}

char *string_format(Arena *arena, const char *format, ...) {
    Text text = text_start(arena);
    va_list arguments;
    va_start(arguments, format);
    text_add_list(&text, format, arguments);
    va_end(arguments);
    return text.chars;
}

char *string_copy(Arena *arena, const char *string) {
    return arena_copy(arena, string, strlen(string) + 1, 1);
}

bool string_equal(const char *a, const char *b) {
    return strcmp(a, b) == 0;
}

bool string_starts_with(const char *string, const char *prefix) {
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

bool string_ends_with(const char *string, const char *suffix) {
    size_t length = strlen(string), wanted = strlen(suffix);
    return length >= wanted && string_equal(string + length - wanted, suffix);
}
