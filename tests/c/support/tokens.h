/* The tokens that a graph's text has beyond those of expressions. */
#ifndef TAPER_TESTS_TOKENS_H
#define TAPER_TESTS_TOKENS_H

#include "graph/expr_parse.h"

/* Which of the NULL-terminated `words` comes next. */
int scan_choice(Scanner *scanner, const char *const *words);
/* As text_add_quoted writes it. */
const char *scan_quoted(Scanner *scanner);
/* Call after the opening bracket with `count` items read: whether another item follows. */
bool scan_list_continues(Scanner *scanner, int64_t count, const char *closing);

#endif
