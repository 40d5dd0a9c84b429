/* Reads what expr_print writes. Blanks and comments before a token are skipped, but never a line's
 * end. `scan_` functions reject a mismatch and `accept_` ones report it. */
#ifndef TAPER_GRAPH_EXPR_PARSE_H
#define TAPER_GRAPH_EXPR_PARSE_H

#include "base/map.h"
#include "graph/graph.h"

typedef struct {
    Arena *arena;
    const char *at;
    Map symbols; /* an Expr for each name */
    int nesting;
} Scanner;

/* The next character, which stays unread. */
char peek_token(Scanner *scanner);
_Noreturn void reject_token(Scanner *scanner, const char *expected);

/* Punctuation, or a whole word. */
bool accept_token(Scanner *scanner, const char *token);
void scan_token(Scanner *scanner, const char *token);
/* Letters, digits, dots and underscores. */
const char *scan_word(Scanner *scanner);
int64_t scan_integer(Scanner *scanner);
double scan_real(Scanner *scanner);
Expr scan_expr(Scanner *scanner);
/* A whole text, of the graph's symbols. */
Expr graph_parse_extent(Graph *graph, const char *text);

#endif
