/* Dynamic sizes, which a program holds in three forms: as calls, as SymPy's text in its metas, and
 * as Python in its guards. */
#include "pt2/export/spell.h"

#include "graph/signature.h"

#include <inttypes.h>

typedef struct {
    const char *call, *sympy;
    const char *python, *python_between; /* FIRST a BETWEEN b ")" */
} Function;

static const Function functions[] = {
    [ATOM_DIV] = {"_operator.floordiv", "FloorDiv", "(", " // "},
    [ATOM_MOD] = {"_operator.mod", "PythonMod", "(", " % "},
    [ATOM_MIN] = {"torch.sym_min", "Min", "min(", ", "},
    [ATOM_MAX] = {"torch.sym_max", "Max", "max(", ", "},
};
static const Function sum = {"_operator.add", "Add", "(", " + "};
static const Function product = {"_operator.mul", "Mul", "(", " * "};

static const Atom *as_scale(Expr e) {
    const Atom *atom = expr_atom(e);
    return atom && atom->kind == ATOM_SCALE ? atom : NULL;
}

static Expr value_of_term(const Term *term, int first_factor) {
    Expr value = fixed(term->coefficient);
    for (int i = first_factor; i < term->degree; i++)
        value = expr_mul(value, expr_of_atom(term->factors[i]));
    return value;
}

/* Finds the function and operands that give an expression which is not fixed. NULL for a symbol. */
static const Function *take_apart(Expr e, Expr *a, Expr *b) {
    const Atom *atom = expr_atom(e);
    if (atom) {
        *a = atom->a;
        *b = atom->b;
        return atom->kind == ATOM_SYMBOL ? NULL : &functions[atom->kind];
    }
    const Term *term = expr_term(e, 0);
    if (expr_term_count(e) > 1 || e.constant) {
        *a = value_of_term(term, 0);
        *b = expr_sub(e, *a);
        return &sum;
    }
    *a = expr_of_atom(term->factors[0]);
    *b = value_of_term(term, 1);
    return &product;
}

static SymbolSource source_of(const Graph *graph, Expr symbol) {
    SymbolSource source;
    if (!signature_source(graph, expr_atom(symbol)->id, &source))
        unsupported("no input gives one of its dynamic sizes");
    return source;
}

static Item *combine(Listing *listing, Expr result, const char *target, Given a, Given b) {
    return listing_size_call(listing, result, target, 2, (Given[]){a, b});
}

static Item *read_symbol(Listing *listing, Expr symbol) {
    Node *count = listing->graph->symbols.items[expr_atom(symbol)->id].node;
    if (count)
        return combine(listing, symbol, "aten.sym_size.int", NODE("self", count), INT("dim", 0));
    SymbolSource source = source_of(listing->graph, symbol);
    Item *input = listing->inputs.items[source.input];
    Expr extent = input->type.shape.dim[source.axis];
    Item *item = input->is_size ? input
                                : combine(listing, extent, "aten.sym_size.int",
                                          TENSOR("self", input), INT("dim", source.axis));
    if (source.shift)
        item = combine(listing, expr_plus(extent, -source.shift), "_operator.sub",
                       TENSOR("a", item), INT("b", source.shift));
    if (source.scale != 1)
        item = combine(listing, symbol, "_operator.floordiv", TENSOR("a", item),
                       INT("b", source.scale));
    return item;
}

static void print_sympy(Text *text, Expr e);

static void print_sympy_product(Text *text, const Atom *scale) {
    text_add(text, "Mul(Float('");
    text_add_real(text, atom_factor(scale));
    text_add(text, "', precision=53), ToFloat(");
    print_sympy(text, scale->a);
    text_add(text, "))");
}

static void print_sympy(Text *text, Expr e) {
    if (as_scale(e)) {
        text_add(text, "TruncToInt(");
        print_sympy_product(text, as_scale(e));
        text_add(text, ")");
        return;
    }
    Expr a, b;
    const Function *function = expr_is_fixed(e) ? NULL : take_apart(e, &a, &b);
    if (function) {
        text_add(text, "%s(", function->sympy);
        print_sympy(text, a);
        text_add(text, ", ");
        print_sympy(text, b);
        text_add(text, ")");
    } else if (expr_is_fixed(e)) {
        text_add(text, "Integer(%" PRId64 ")", e.constant);
    } else if (expr_atom(e)->is_count) {
        text_add(text, "Symbol('u%d', integer=True)", expr_atom(e)->id);
    } else {
        text_add(text, "Symbol('s%d', positive=True, integer=True)", expr_atom(e)->id);
    }
}

static Json *formula_record(Arena *arena, const char *sympy, Json *hint) {
    Json *record = json_pair(arena, "expr_str", json_of_text(arena, sympy));
    json_set(record, "hint", hint);
    return json_pair(arena, "as_expr", record);
}

Json *size_record(Arena *arena, Expr size) {
    if (expr_is_fixed(size))
        return record_int(arena, size.constant);
    Text text = text_start(arena);
    print_sympy(&text, size);
    return formula_record(arena, text.chars,
                          expr_has_count(size) ? NULL : record_int(arena, expr_hint(size)));
}

/* For a call whose result has turned out to be no integer. */
static Item *with_new_record(Arena *arena, Item *item) {
    json_set(item->call, "outputs", json_empty_array(arena));
    json_append(json_field(item->call, "outputs"), item_record(arena, item));
    return item;
}

Item *listing_order(Listing *listing, Expr lower, Expr higher) {
    Text text = text_start(listing->arena);
    text_add(&text, "LessThan(");
    print_sympy(&text, lower);
    text_add(&text, ", ");
    print_sympy(&text, higher);
    text_add(&text, ")");
    Item *item = combine(listing, fixed(1), "_operator.le", SIZE("a", lower), SIZE("b", higher));
    item->truth = formula_record(listing->arena, text.chars, NULL);
    return with_new_record(listing->arena, item);
}

static Item *scaled_size(Listing *listing, const Atom *scale) {
    Arena *arena = listing->arena;
    Text text = text_start(arena);
    print_sympy_product(&text, scale);
    double factor = atom_factor(scale), hint = (double)expr_hint(scale->a) * factor;
    Item *real =
        combine(listing, scale->a, "_operator.mul", SIZE("a", scale->a), REAL("b", factor));
    real->real = formula_record(arena, text.chars,
                                expr_has_count(scale->a) ? NULL : record_real(arena, hint));
    return listing_size_call(listing, expr_of_atom(scale), "math.trunc", 1,
                             (Given[]){TENSOR("x", with_new_record(arena, real))});
}

Item *listing_size(Listing *listing, Expr size) {
    void **slot = map_slot(&listing->sizes, &size, sizeof size);
    if (!*slot && as_scale(size))
        *slot = scaled_size(listing, as_scale(size));
    if (!*slot) {
        Expr a, b;
        const Function *function = take_apart(size, &a, &b);
        *slot = function ? combine(listing, size, function->call, SIZE("a", a), SIZE("b", b))
                         : read_symbol(listing, size);
    }
    return *slot;
}

Json *ranges_record(Arena *arena, const Graph *graph) {
    Json *ranges = json_empty_object(arena);
    for (int i = 0; i < graph->symbols.count; i++) {
        const Symbol *symbol = &graph->symbols.items[i];
        if (symbol->is_count && !symbol->node)
            continue;
        /* A range that begins at 2 takes 1 too, and is what PyTorch's tracing counts on. */
        int64_t least = symbol->low == 1 && symbol->hint >= 2 ? 2 : symbol->low;
        Json *range = json_pair(arena, "min_val", json_of_integer(arena, least));
        json_set(range, "max_val",
                 symbol->high == INT64_MAX ? NULL : json_of_integer(arena, symbol->high));
        json_set(ranges, string_format(arena, "%c%d", symbol->is_count ? 'u' : 's', i), range);
    }
    return ranges;
}

static void print_python(Text *text, const Graph *graph, const int *places, Expr e) {
    if (as_scale(e)) {
        text_add(text, "math.trunc(");
        text_add_real(text, atom_factor(as_scale(e)));
        text_add(text, "*torch.sym_float(");
        print_python(text, graph, places, as_scale(e)->a);
        text_add(text, "))");
        return;
    }
    Expr a, b;
    const Function *function = expr_is_fixed(e) ? NULL : take_apart(e, &a, &b);
    if (function) {
        text_add(text, "%s", function->python);
        print_python(text, graph, places, a);
        text_add(text, "%s", function->python_between);
        print_python(text, graph, places, b);
        text_add(text, ")");
    } else if (expr_is_fixed(e)) {
        text_add(text, "%" PRId64, e.constant);
    } else {
        SymbolSource source = source_of(graph, e);
        const char *size = string_format(text->arena, "L['flat_args'][%d]", places[source.input]);
        if (!input_is_number(graph->inputs.items[source.input].node))
            size = string_format(text->arena, "%s.size()[%d]", size, source.axis);
        if (source.shift || source.scale != 1)
            text_add(text, "((%s - %" PRId64 ") // %" PRId64 ")", size, source.shift, source.scale);
        else
            text_add(text, "%s", size);
    }
}

const char *guard_code(Arena *arena, const Graph *graph, const Guard *guard, const int *places) {
    Text text = text_start(arena);
    print_python(&text, graph, places, guard->value);
    text_add(&text, guard->exact ? " == 0" : " >= 0");
    return text.chars;
}
