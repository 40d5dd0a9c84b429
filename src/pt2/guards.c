/* What the trace assumed of the inputs' sizes, as when the model branched on one. The file has each
 * assumption as Python text, such as "(L['x'].size()[0] % 2) != 0", which is parsed and not run. */
#include "pt2/importer.h"

#include "base/integer.h"
#include "graph/signature.h"

#include <ctype.h>
#include <string.h>

enum { MAX_NESTING = 64 };

/* A fraction with a positive denominator. Truth is 1, and falsehood 0. */
typedef struct {
    Expr top, bottom;
    /* If not 0, the number is also factor * size, which Python rounds as a float. */
    double factor;
    Expr size;
} Number;

typedef struct {
    Importer *importer;
    const Map *inputs;
    const char *at;
    int depth;
    /* The last comparison's truth, and the same in a form that reads well in a message: whether
     * `margin` is zero (if exact) or not negative. */
    Expr truth, margin;
    bool exact;
} Reader;

static _Noreturn void give_up(void) {
    unsupported("it cannot be read");
}

static bool accept(Reader *reader, const char *text) {
    reader->at += strspn(reader->at, " ");
    if (!string_starts_with(reader->at, text))
        return false;
    reader->at += strlen(text);
    return true;
}

static void expect(Reader *reader, const char *text) {
    if (!accept(reader, text))
        give_up();
}

static Number whole(Expr value) {
    return (Number){.top = value, .bottom = fixed(1)};
}

static Expr integer_of(Number number) {
    if (!expr_is(number.bottom, 1))
        give_up();
    return number.top;
}

static Number read_literal(Reader *reader) {
    int64_t top = 0, bottom = 1;
    const char *start = reader->at;
    if (!isdigit((unsigned char)*reader->at))
        give_up();
    for (bool after_point = false;; reader->at++) {
        if (*reader->at == '.' && !after_point) {
            after_point = true;
        } else if (isdigit((unsigned char)*reader->at)) {
            top = checked_add(checked_mul(top, 10), *reader->at - '0');
            bottom = checked_mul(bottom, after_point ? 10 : 1);
        } else {
            double factor = after_point ? string_to_real(start, NULL) : 0;
            return (Number){fixed(top), fixed(bottom), factor, fixed(1)};
        }
    }
}

/* The input d.a.1 is L['d']['a'][1]; the first of *args, args_0, is L['args'][0]; and k in
 * **kwargs is L['kwargs']['k']. */
static Node *find_input(Reader *reader) {
    Text path = text_start(reader->importer->scratch);
    while (*reader->at == '[' ||
           (*reader->at == '.' && !string_starts_with(reader->at, ".size("))) {
        reader->at += strspn(reader->at, ".['");
        size_t length = strcspn(reader->at, ".['](");
        text_add(&path, "%s%.*s", path.length ? "." : "", (int)length, reader->at);
        reader->at += length;
        reader->at += strspn(reader->at, "']");
    }
    Node *input = map_get(reader->inputs, path.chars);
    char *dot = strchr(path.chars, '.');
    if (!input && dot) {
        *dot = '_';
        input = map_get(reader->inputs, path.chars);
        input = input ? input : map_get(reader->inputs, dot + 1);
    }
    if (!input)
        give_up();
    return input;
}

static Number read_size(Reader *reader) {
    const Node *input = find_input(reader);
    if (input_is_number(input) && !string_starts_with(reader->at, ".size("))
        return whole(extent_of(input, 0));
    expect(reader, ".size()[");
    int64_t axis = integer_of(read_literal(reader)).constant;
    expect(reader, "]");
    if (axis >= rank_of(input))
        give_up();
    return whole(extent_of(input, (int)axis));
}

static Number combined(Expr (*combine)(Expr, Expr), Number a, Number b) {
    Expr left = expr_mul(a.top, b.bottom), right = expr_mul(b.top, a.bottom);
    return (Number){.top = combine(left, right), .bottom = expr_mul(a.bottom, b.bottom)};
}

static Number read_condition(Reader *reader);

/* The rest of a call or a parenthesis. */
static Number read_arguments(Reader *reader, Expr (*combine)(Expr, Expr)) {
    Number value = read_condition(reader);
    while (combine && accept(reader, ","))
        value = combined(combine, value, read_condition(reader));
    expect(reader, ")");
    return value;
}

static Number read_rounded(Reader *reader, bool up, bool toward_zero) {
    Number value = read_arguments(reader, NULL);
    if (toward_zero && value.factor > 0)
        return whole(expr_scale(value.size, value.factor));
    if (toward_zero && !graph_assume_le(reader->importer->graph, fixed(0), value.top))
        up = true;
    return whole((up ? expr_ceil_div : expr_div)(value.top, value.bottom));
}

static Number read_operand(Reader *reader) {
    if (accept(reader, "(") || accept(reader, "torch.sym_float("))
        return read_arguments(reader, NULL);
    if (accept(reader, "max(") || accept(reader, "torch.sym_max("))
        return read_arguments(reader, expr_max);
    if (accept(reader, "min(") || accept(reader, "torch.sym_min("))
        return read_arguments(reader, expr_min);
    if (accept(reader, "math.trunc("))
        return read_rounded(reader, false, true);
    if (accept(reader, "math.floor("))
        return read_rounded(reader, false, false);
    if (accept(reader, "math.ceil("))
        return read_rounded(reader, true, false);
    if (accept(reader, "abs(")) {
        Number value = read_arguments(reader, NULL);
        return (Number){.top = expr_max(value.top, expr_times(value.top, -1)),
                        .bottom = value.bottom};
    }
    return accept(reader, "L") ? read_size(reader) : read_literal(reader);
}

static Number read_signed(Reader *reader) {
    int64_t sign = accept(reader, "-") ? -1 : 1;
    Number value = read_operand(reader);
    return (Number){expr_times(value.top, sign), value.bottom, value.factor * (double)sign,
                    value.size};
}

static Expr positive(Reader *reader, Expr divisor) {
    if (!graph_assume_le(reader->importer->graph, fixed(1), divisor))
        give_up();
    return divisor;
}

static Number read_product(Reader *reader) {
    Number a = read_signed(reader);
    for (;;) {
        if (accept(reader, "*")) {
            Number b = read_signed(reader);
            bool scales = expr_is(a.size, 1) && expr_is(b.bottom, 1);
            a = (Number){expr_mul(a.top, b.top), expr_mul(a.bottom, b.bottom),
                         scales ? a.factor : 0, b.top};
        } else if (accept(reader, "//")) {
            a = whole(expr_div(integer_of(a), positive(reader, integer_of(read_signed(reader)))));
        } else if (accept(reader, "%")) {
            a = whole(expr_mod(integer_of(a), positive(reader, integer_of(read_signed(reader)))));
        } else if (accept(reader, "/")) {
            Number b = read_signed(reader);
            a = (Number){.top = expr_mul(a.top, b.bottom),
                         .bottom = expr_mul(a.bottom, positive(reader, b.top))};
        } else {
            return a;
        }
    }
}

static Number read_sum(Reader *reader) {
    Number sum = read_product(reader);
    for (bool adds; (adds = accept(reader, "+")) || accept(reader, "-");)
        sum = combined(adds ? expr_add : expr_sub, sum, read_product(reader));
    return sum;
}

static const struct {
    const char *text;
    bool below, equal, above;
} relations[] = {{"==", 0, 1, 0}, {"!=", 1, 0, 1}, {"<=", 1, 1, 0},
                 {">=", 0, 1, 1}, {"<", 1, 0, 0},  {">", 0, 0, 1}};

static Number read_comparison(Reader *reader) {
    bool negates = accept(reader, "not ");
    Number a = read_sum(reader);
    for (int i = 0; i < COUNT_OF(relations); i++) {
        if (!accept(reader, relations[i].text))
            continue;
        Expr difference = combined(expr_sub, a, read_sum(reader)).top;
        a = whole(sizes_compare(difference, fixed(0), relations[i].below, relations[i].equal,
                                relations[i].above));
        Expr opposite = expr_times(difference, -1);
        reader->truth = a.top;
        reader->exact = !relations[i].below && !relations[i].above;
        reader->margin = !relations[i].below   ? difference
                         : !relations[i].above ? opposite
                                               : expr_max(difference, opposite);
        reader->margin = expr_plus(reader->margin, relations[i].equal - 1);
        break;
    }
    return negates ? whole(expr_sub(fixed(1), integer_of(a))) : a;
}

static Number read_conjunction(Reader *reader) {
    Number truth = read_comparison(reader);
    while (accept(reader, "and "))
        truth = combined(expr_min, truth, read_comparison(reader));
    return truth;
}

static Number read_condition(Reader *reader) {
    if (++reader->depth > MAX_NESTING)
        give_up();
    Number truth = read_conjunction(reader);
    while (accept(reader, "or "))
        truth = combined(expr_max, truth, read_conjunction(reader));
    reader->depth--;
    return truth;
}

static void assume(void *context) {
    Reader *reader = context;
    Expr truth = integer_of(read_condition(reader));
    Graph *graph = reader->importer->graph;
    if (*reader->at || expr_hint(truth) < 1)
        give_up();
    if (!expr_same(truth, reader->truth))
        graph_assume_le(graph, fixed(1), truth);
    else if (reader->exact)
        graph_assume_eq(graph, reader->margin, fixed(0));
    else
        graph_assume_le(graph, fixed(0), reader->margin);
}

/* Tracing takes no dynamic size, or product of them, to be 1, and yet a size of 1 is allowed: the
 * graph's own guards cover what that does to broadcasts. And taper's inputs are always dense. */
static bool is_about_layout(const char *text) {
    bool is_simple = !strstr(text, " or ") && !strstr(text, " and ") && !strstr(text, "not ");
    bool excludes_one =
        string_ends_with(text, " != 1") && !strpbrk(text, "%/-") && strstr(text, ".size()");
    return (is_simple && excludes_one) || strstr(text, ".stride()") ||
           strstr(text, ".storage_offset()");
}

static void pin(Graph *graph, Expr size) {
    graph_assume_eq(graph, size, fixed(expr_hint(size)));
}

static void pin_mentioned_sizes(void *context) {
    Reader *reader = context;
    while ((reader->at = strstr(reader->at, "L[")) != NULL) {
        reader->at++;
        pin(reader->importer->graph, read_size(reader).top);
    }
}

/* What cannot be read is known to hold only for the example. */
static void keep_to_example(Importer *importer, const Map *inputs, const char *text) {
    Graph *graph = importer->graph;
    graph->reason =
        string_format(importer->arena, "the export assumed %.300s, which taper cannot check", text);
    Error error;
    if (!accepts(pin_mentioned_sizes, &(Reader){importer, inputs, .at = text}, &error)) {
        FOR_EACH (input, graph->inputs)
            for (int axis = 0; axis < rank_of(input->node); axis++)
                pin(graph, extent_of(input->node, axis));
    }
    graph->reason = NULL;
}

void guards_import(Importer *importer, Json *texts, const Map *inputs) {
    for (int i = 0; texts && importer->graph->symbols.count && i < json_count(texts); i++) {
        const char *text = json_text(json_item(texts, i));
        Reader reader = {.importer = importer, .inputs = inputs, .at = text};
        Error error;
        if (!is_about_layout(text) && !accepts(assume, &reader, &error))
            keep_to_example(importer, inputs, text);
    }
}
