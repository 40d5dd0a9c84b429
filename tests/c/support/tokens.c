#include "support/tokens.h"

#include <stdlib.h>
#include <string.h>

int scan_choice(Scanner *scanner, const char *const *words) {
    for (int i = 0; words[i]; i++)
        if (accept_token(scanner, words[i]))
            return i;
    Text choices = text_start(scanner->arena);
    for (int i = 0; words[i]; i++)
        text_add(&choices, "%s%s", !i ? "" : words[i + 1] ? ", " : " or ", words[i]);
    reject_token(scanner, choices.chars);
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
