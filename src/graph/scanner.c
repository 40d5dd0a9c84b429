#include "graph/scanner.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const char word_characters[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.";

char peek_token(Scanner *scanner) {
    scanner->at += strspn(scanner->at, " \t\r");
    if (*scanner->at == '#')
        scanner->at += strcspn(scanner->at, "\n");
    return *scanner->at;
}

void reject_token(Scanner *scanner, const char *expected) {
    peek_token(scanner);
    size_t length = strcspn(scanner->at, "\n");
    if (!length)
        reject("expected %s at the end of the line", expected);
    reject("expected %s before '%.*s'", expected, length < 24 ? (int)length : 24, scanner->at);
}

bool accept_token(Scanner *scanner, const char *token) {
    peek_token(scanner);
    size_t length = strlen(token);
    bool is_word = strchr(word_characters, token[0]) != NULL;
    if (!string_starts_with(scanner->at, token) ||
        (is_word && strspn(scanner->at, word_characters) != length))
        return false;
    scanner->at += length;
    return true;
}

void scan_token(Scanner *scanner, const char *token) {
    if (!accept_token(scanner, token))
        reject_token(scanner, string_format(scanner->arena, "'%s'", token));
}

const char *scan_word(Scanner *scanner) {
    peek_token(scanner);
    size_t length = strspn(scanner->at, word_characters);
    if (!length)
        reject_token(scanner, "a name");
    char *word = memcpy(NEW_ARRAY(scanner->arena, char, length + 1), scanner->at, length);
    scanner->at += length;
    return word;
}

int scan_choice(Scanner *scanner, const char *const *words) {
    for (int i = 0; words[i]; i++)
        if (accept_token(scanner, words[i]))
            return i;
    Text choices = text_start(scanner->arena);
    for (int i = 0; words[i]; i++)
        text_add(&choices, "%s%s", !i ? "" : words[i + 1] ? ", " : " or ", words[i]);
    reject_token(scanner, choices.chars);
}

/* The C library would skip a line's end to find a number. */
static bool line_has_more(Scanner *scanner) {
    return (unsigned char)peek_token(scanner) > ' ';
}

int64_t scan_integer(Scanner *scanner) {
    char *end = NULL;
    errno = 0;
    int64_t value = line_has_more(scanner) ? strtoll(scanner->at, &end, 10) : 0;
    if (!end || end == scanner->at || errno)
        reject_token(scanner, "a 64-bit integer");
    scanner->at = end;
    return value;
}

double scan_real(Scanner *scanner) {
    char *end = NULL;
    double value = line_has_more(scanner) ? string_to_real(scanner->at, &end) : 0;
    if (!end || end == scanner->at)
        reject_token(scanner, "a number");
    scanner->at = end;
    return value;
}

/* The four digits after \u, as UTF-8. */
static void scan_code_point(Scanner *scanner, Text *text) {
    char digits[5] = {0};
    if (strspn(scanner->at, "0123456789abcdefABCDEF") >= 4)
        memcpy(digits, scanner->at, 4);
    int code = (int)strtol(digits, NULL, 16);
    if (!code)
        reject_token(scanner, "four hexadecimal digits, not all zero");
    scanner->at += 4;
    if (code < 0x80)
        text_add(text, "%c", code);
    else if (code < 0x800)
        text_add(text, "%c%c", 0xc0 | code >> 6, 0x80 | (code & 0x3f));
    else
        text_add(text, "%c%c%c", 0xe0 | code >> 12, 0x80 | (code >> 6 & 0x3f),
                 0x80 | (code & 0x3f));
}

const char *scan_quoted(Scanner *scanner) {
    scan_token(scanner, "\"");
    Text text = text_start(scanner->arena);
    while (*scanner->at != '"') {
        if (!*scanner->at || *scanner->at == '\n')
            reject_token(scanner, "a closing quote");
        bool escaped = *scanner->at == '\\';
        scanner->at += escaped;
        if (escaped && *scanner->at == 'u') {
            scanner->at++;
            scan_code_point(scanner, &text);
        } else if (escaped && *scanner->at != '"' && *scanner->at != '\\') {
            reject_token(scanner, "\\\", \\\\ or \\u");
        } else {
            text_add_bytes(&text, scanner->at++, 1);
        }
    }
    scanner->at++;
    return text.chars;
}

bool scan_list_continues(Scanner *scanner, int64_t count, const char *closing) {
    if (accept_token(scanner, closing))
        return false;
    if (count && !accept_token(scanner, ","))
        reject_token(scanner, string_format(scanner->arena, "',' or '%s'", closing));
    return true;
}
