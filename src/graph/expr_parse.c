#include "graph/expr_parse.h"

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

enum { DEEPEST_NESTING = 100 };

static Expr parse_call(Scanner *scanner, Expr (*function)(Expr, Expr)) {
    scan_token(scanner, "(");
    Expr a = scan_expr(scanner);
    scan_token(scanner, ",");
    Expr b = scan_expr(scanner);
    scan_token(scanner, ")");
    return function(a, b);
}

static Expr parse_scale(Scanner *scanner) {
    scan_token(scanner, "(");
    Expr a = scan_expr(scanner);
    scan_token(scanner, ",");
    double factor = scan_real(scanner);
    scan_token(scanner, ")");
    return expr_scale(a, factor);
}

static Expr parse_factor(Scanner *scanner) {
    static const struct {
        const char *name;
        Expr (*function)(Expr, Expr);
    } calls[] = {{"div", expr_div}, {"mod", expr_mod}, {"min", expr_min}, {"max", expr_max}};
    for (int i = 0; i < COUNT_OF(calls); i++)
        if (accept_token(scanner, calls[i].name))
            return parse_call(scanner, calls[i].function);
    if (accept_token(scanner, "scale"))
        return parse_scale(scanner);
    if (peek_token(scanner) != 's')
        return fixed(scan_integer(scanner));
    const char *name = scan_word(scanner);
    const Expr *symbol = map_get(&scanner->symbols, name);
    if (!symbol)
        reject("symbol %s is not declared", name);
    return *symbol;
}

Expr scan_expr(Scanner *scanner) {
    if (++scanner->nesting > DEEPEST_NESTING)
        reject("an expression is nested too deeply");
    Expr sum = fixed(0);
    bool negative = accept_token(scanner, "-");
    do {
        Expr product = parse_factor(scanner);
        while (accept_token(scanner, "*"))
            product = expr_mul(product, parse_factor(scanner));
        sum = negative ? expr_sub(sum, product) : expr_add(sum, product);
        negative = accept_token(scanner, "-");
    } while (negative || accept_token(scanner, "+"));
    scanner->nesting--;
    return sum;
}

Expr graph_parse_extent(Graph *graph, const char *text) {
    Arena *arena = graph->arena;
    Scanner scanner = {arena, text, .symbols = map_start(arena)};
    for (int i = 0; i < graph->symbols.count; i++) {
        Expr symbol = graph_symbol(graph, i);
        map_put(&scanner.symbols, string_format(arena, "s%d", i),
                arena_copy(arena, &symbol, 1, sizeof symbol));
    }
    Expr extent = scan_expr(&scanner);
    if (peek_token(&scanner))
        reject_token(&scanner, "the end");
    return extent;
}
