/* Symbolic sizes, which the file writes in SymPy's constructor form:
 * Add(FloorDiv(Symbol('s53', positive=True, integer=True), Integer(2)), Integer(1)). */
#include "pt2/importer.h"

#include "base/integer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NESTING = 64 };

typedef struct {
    Importer *importer;
    const char *at;
    const char *stranger; /* the first symbol met that is not declared */
    int64_t guess;        /* stands for it */
    bool guesses_counts;  /* it stands for every symbol from data too */
    bool failed;
} Reader;

static bool accept(Reader *reader, const char *text) {
    if (!string_starts_with(reader->at, text))
        return false;
    reader->at += strlen(text);
    return true;
}

static Expr give_up(Reader *reader) {
    reader->failed = true;
    reader->at = "";
    return fixed(1);
}

static Expr read_symbol(Reader *reader) {
    Importer *importer = reader->importer;
    const char *name =
        string_format(importer->scratch, "%.*s", (int)strcspn(reader->at, "'"), reader->at);
    reader->at += strcspn(reader->at, ")");
    const Expr *known = map_get(&importer->symbols, name);
    if (reader->guesses_counts && (!known || expr_has_count(*known)))
        return fixed(reader->guess);
    if (known)
        return *known;
    if (reader->stranger && !string_equal(reader->stranger, name))
        return give_up(reader);
    reader->stranger = name;
    return fixed(reader->guess);
}

static Expr read_integer(Reader *reader) {
    char *end;
    errno = 0;
    int64_t value = strtoll(reader->at, &end, 10);
    if (errno || end == reader->at)
        return give_up(reader);
    reader->at = end;
    return fixed(value);
}

static const struct {
    const char *head;
    Expr (*combine)(Expr, Expr);
} functions[] = {
    {"Add(", expr_add}, {"Mul(", expr_mul},       {"FloorDiv(", expr_div}, {"CleanDiv(", expr_div},
    {"Mod(", expr_mod}, {"PythonMod(", expr_mod}, {"Max(", expr_max},      {"Min(", expr_min},
};

static Expr read_expression(Reader *reader, int depth);

static Expr read_function(Reader *reader, int depth) {
    for (int i = 0; i < COUNT_OF(functions) && depth < MAX_NESTING; i++) {
        if (!accept(reader, functions[i].head))
            continue;
        bool divides = functions[i].combine == expr_div || functions[i].combine == expr_mod;
        Expr value = read_expression(reader, depth + 1);
        while (accept(reader, ", ")) {
            Expr next = read_expression(reader, depth + 1);
            if (divides && (expr_low(next) < 0 || expr_is(next, 0)))
                return give_up(reader);
            value = functions[i].combine(value, next);
        }
        return value;
    }
    return give_up(reader);
}

static Expr read_expression(Reader *reader, int depth) {
    Expr value = accept(reader, "Symbol('")   ? read_symbol(reader)
                 : accept(reader, "Integer(") ? read_integer(reader)
                                              : read_function(reader, depth);
    return accept(reader, ")") ? value : give_up(reader);
}

static Expr read_recorded(Reader *reader, Json *recorded) {
    Json *expression = json_find(recorded, "as_expr");
    if (!expression)
        return fixed(meta_hint(recorded));
    reader->at = json_text_at(expression, "expr_str");
    return read_expression(reader, 0);
}

bool sizes_read(Importer *importer, Json *recorded, Expr *size) {
    Reader reader = {.importer = importer, .guess = 1};
    *size = read_recorded(&reader, recorded);
    if (!reader.failed && !reader.stranger)
        return true;
    *size = fixed(meta_hint(recorded) == UNKNOWN_SIZE ? 1 : meta_hint(recorded));
    return false;
}

static int64_t typical_value(Importer *importer, Json *recorded) {
    enum { MUCH_DIVISIBLE = 840 };
    if (meta_hint(recorded) != UNKNOWN_SIZE)
        return meta_hint(recorded);
    Reader reader = {.importer = importer, .guess = MUCH_DIVISIBLE, .guesses_counts = true};
    Expr value = read_recorded(&reader, recorded);
    return reader.failed ? UNKNOWN_SIZE : expr_hint(value);
}

Geometry sizes_typical_geometry(Importer *importer, Json *meta) {
    Geometry geometry = meta_geometry(meta);
    for (int i = 0; i < geometry.rank; i++) {
        geometry.sizes[i] = typical_value(importer, json_item(json_field(meta, "sizes"), i));
        geometry.strides[i] = typical_value(importer, json_item(json_field(meta, "strides"), i));
    }
    return geometry;
}

/* Declares s, if the size is slope * s + offset for a new symbol s. */
static void declare(Importer *importer, Json *recorded, Json *ranges, bool only_bare) {
    Reader at_zero = {.importer = importer}, at_one = {.importer = importer, .guess = 1};
    Expr offset = read_recorded(&at_zero, recorded);
    Expr slope = expr_sub(read_recorded(&at_one, recorded), offset);
    if (at_one.failed || !at_one.stranger || !expr_is_fixed(offset) || !expr_is_fixed(slope) ||
        slope.constant < 1 || (only_bare && (offset.constant || slope.constant != 1)))
        return;
    int64_t hint = expr_sub(fixed(meta_hint(recorded)), offset).constant / slope.constant;
    Json *range = json_find(ranges, at_one.stranger);
    Json *least = json_find(range, "min_val"), *most = json_find(range, "max_val");
    /* A range that begins at 2 is the tracer's own assumption, and PyTorch then accepts 1. */
    int64_t declared = least ? max_int(json_integer(least), 0) : 1;
    int64_t low = declared > 2 ? declared : min_int(declared, min_int(hint, 1));
    int64_t high = most ? json_integer(most) : INT64_MAX;
    if (hint < 0 || hint < low || hint > high)
        damaged("the example's value of the size '%.100s' is out of its range", at_one.stranger);
    Expr *symbol = NEW(importer->scratch, Expr);
    *symbol = graph_add_symbol(importer->graph, low, high, hint);
    map_put(&importer->symbols, at_one.stranger, symbol);
}

void sizes_declare(Importer *importer, int count, Json *const *metas, Json *ranges) {
    for (int round = 0; round < 2; round++)
        for (int i = 0; i < count; i++) {
            Json *sizes = json_field(metas[i], "sizes");
            for (int axis = 0; axis < json_count(sizes); axis++)
                declare(importer, json_item(sizes, axis), ranges, round == 0);
        }
}

/* Its name, if the size is just a symbol that is not known yet. */
static const char *new_symbol(Importer *importer, Json *recorded) {
    Json *expression = json_find(recorded, "as_expr");
    if (!expression || !string_starts_with(json_text_at(expression, "expr_str"), "Symbol('"))
        return NULL;
    Reader reader = {.importer = importer};
    read_recorded(&reader, recorded);
    return reader.stranger;
}

void sizes_learn(Importer *importer, Json *meta, const Node *node) {
    Json *sizes = json_field(meta, "sizes");
    for (int axis = 0; importer->graph->has_counts && axis < json_count(sizes); axis++) {
        const char *name = new_symbol(importer, json_item(sizes, axis));
        if (name)
            map_put(&importer->symbols, name,
                    arena_copy(importer->scratch, &node->type.shape.dim[axis], 1, sizeof(Expr)));
    }
}

int64_t sizes_recorded_bound(Importer *importer, Json *meta) {
    Json *sizes = json_find(meta, "sizes");
    for (int axis = 0; sizes && axis < json_count(sizes); axis++) {
        const char *name = new_symbol(importer, json_item(sizes, axis));
        Json *most = name ? json_find(json_find(importer->constraints, name), "max_val") : NULL;
        if (name)
            return most && json_integer(most) < MAX_ELEMENTS ? max_int(json_integer(most), 1)
                                                             : INT64_MAX;
    }
    return INT64_MAX;
}

static Expr is_below(Expr a, Expr b) {
    return expr_min(expr_max(expr_sub(b, a), fixed(0)), fixed(1));
}

Expr sizes_compare(Expr a, Expr b, bool below, bool equal, bool above) {
    Expr truth = fixed(equal);
    if (below != equal)
        truth = expr_add(truth, expr_times(is_below(a, b), below ? 1 : -1));
    if (above != equal)
        truth = expr_add(truth, expr_times(is_below(b, a), above ? 1 : -1));
    return truth;
}
