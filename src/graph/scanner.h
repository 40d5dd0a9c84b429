/* The tokens of the graph's text form. Each function skips the blanks and comments before its
 * token, but never a line's end; `scan_` functions reject a mismatch and `accept_` ones report it.
 */
#ifndef TAPER_GRAPH_SCANNER_H
#define TAPER_GRAPH_SCANNER_H

#include "base/text.h"

typedef struct {
    Arena *arena;
    const char *at;
} Scanner;

/* The next character, which stays unread. */
char peek_token(Scanner *scanner);
_Noreturn void reject_token(Scanner *scanner, const char *expected);

/* Punctuation, or a whole word. */
bool accept_token(Scanner *scanner, const char *token);
void scan_token(Scanner *scanner, const char *token);
/* Letters, digits, dots and underscores. */
const char *scan_word(Scanner *scanner);
/* Which of the NULL-terminated `words` comes next. */
int scan_choice(Scanner *scanner, const char *const *words);
int64_t scan_integer(Scanner *scanner);
double scan_real(Scanner *scanner);
/* As text_add_quoted writes it. */
const char *scan_quoted(Scanner *scanner);
/* Call after the opening bracket with `count` items read: whether another item follows. */
bool scan_list_continues(Scanner *scanner, int64_t count, const char *closing);

#endif
