/* What only reads expressions. Standalone libraries are built with this part alone. */
#include "graph/expr_internal.h"

#include "graph/type.h"

#include <inttypes.h>

static double factor_of(int64_t bits) {
    return (Scalar){.integer = bits}.real;
}

double atom_factor(const Atom *scale) {
    return factor_of(scale->b.constant);
}

int64_t atom_apply(AtomKind kind, int64_t a, int64_t b) {
    if (kind == ATOM_SCALE) {
        double product = (double)a * factor_of(b);
        return product >= 0x1p63 ? INT64_MAX : product < -0x1p63 ? INT64_MIN : (int64_t)product;
    }
    if (kind == ATOM_MIN || kind == ATOM_MAX)
        return kind == ATOM_MIN ? min_int(a, b) : max_int(a, b);
    if (b <= 0) /* only the sizes of empty tensors come here */
        return 0;
    return kind == ATOM_DIV ? floor_div(a, b) : floor_mod(a, b);
}

int64_t expr_hint(Expr e) {
    return checked_add(e.constant, e.terms ? e.terms->hint : 0);
}

int64_t expr_evaluate(Expr e, const int64_t *symbols) {
    int64_t sum = e.constant;
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        int64_t product = term->coefficient;
        for (int j = 0; j < term->degree; j++) {
            const Atom *atom = term->factors[j];
            ensure(atom->kind != ATOM_VARIABLE);
            product =
                checked_mul(product, atom->kind == ATOM_SYMBOL
                                         ? symbols[atom->id]
                                         : atom_apply(atom->kind, expr_evaluate(atom->a, symbols),
                                                      expr_evaluate(atom->b, symbols)));
        }
        sum = checked_add(sum, product);
    }
    return sum;
}

bool expr_has_count(Expr e) {
    return e.terms && e.terms->has_count;
}

static int earlier_count(int a, int b) {
    return a < 0 || (b >= 0 && b < a) ? b : a;
}

int expr_next_count(Expr e, int after) {
    int next = -1;
    for (int i = 0; expr_has_count(e) && i < e.terms->count; i++) {
        const Term *term = expr_term(e, i);
        for (int j = 0; j < term->degree; j++) {
            const Atom *atom = term->factors[j];
            if (atom->kind > ATOM_VARIABLE)
                next = earlier_count(next, earlier_count(expr_next_count(atom->a, after),
                                                         expr_next_count(atom->b, after)));
            else if (atom->is_count && atom->id > after)
                next = earlier_count(next, atom->id);
        }
    }
    return next;
}

/* Its ends stop far beyond any size, so that sums of many cannot overflow. */
typedef struct {
    int64_t low, high;
} Interval;

static int64_t capped_product(int64_t a, int64_t b) {
    const double cap = 0x1p54;
    double product = (double)a * (double)b;
    return product > cap ? (int64_t)cap : product < -cap ? -(int64_t)cap : a * b;
}

static Interval over_corners(Interval a, Interval b, int64_t (*combine)(int64_t, int64_t)) {
    int64_t w = combine(a.low, b.low), x = combine(a.low, b.high);
    int64_t y = combine(a.high, b.low), z = combine(a.high, b.high);
    return (Interval){min_int(min_int(w, x), min_int(y, z)), max_int(max_int(w, x), max_int(y, z))};
}

static Interval interval_of(Expr e, const int64_t *symbols);

static Interval interval_of_atom(const Atom *atom, const int64_t *symbols) {
    if (atom->kind == ATOM_SYMBOL && !atom->is_count) {
        int64_t value = symbols ? symbols[atom->id] : atom->hint;
        return (Interval){value, value};
    }
    Interval a = interval_of(atom->a, symbols), b = interval_of(atom->b, symbols);
    if (atom->is_count || atom->kind == ATOM_VARIABLE)
        return (Interval){0, max_int(a.high - !atom->is_count, 0)};
    if (atom->kind == ATOM_MOD && (a.low < a.high || b.low < b.high))
        return (Interval){0, max_int(b.high - 1, 0)};
    if (atom->kind == ATOM_DIV && b.high > 0) {
        Interval quotient = over_corners(a, (Interval){max_int(b.low, 1), b.high}, floor_div);
        return b.low > 0 ? quotient
                         : (Interval){min_int(quotient.low, 0), max_int(quotient.high, 0)};
    }
    return (Interval){atom_apply(atom->kind, a.low, b.low), atom_apply(atom->kind, a.high, b.high)};
}

static Interval interval_of(Expr e, const int64_t *symbols) {
    Interval sum = {e.constant, e.constant};
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        Interval product = {term->coefficient, term->coefficient};
        for (int j = 0; j < term->degree; j++)
            product =
                over_corners(product, interval_of_atom(term->factors[j], symbols), capped_product);
        sum = (Interval){checked_add(sum.low, product.low), checked_add(sum.high, product.high)};
    }
    return sum;
}

int64_t expr_at_most(Expr e, const int64_t *symbols) {
    if (expr_has_count(e))
        return max_int(interval_of(e, symbols).high, 0);
    return symbols ? expr_evaluate(e, symbols) : expr_hint(e);
}

static int64_t magnitude_of(Interval range) {
    return max_int(capped_product(range.low, -1), capped_product(range.high, 1));
}

int64_t expr_magnitude(Expr e, const int64_t *symbols) {
    int64_t sum = magnitude_of((Interval){e.constant, e.constant});
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        int64_t product = magnitude_of((Interval){term->coefficient, term->coefficient});
        for (int j = 0; j < term->degree; j++) /* a factor of 0 may come last */
            product = capped_product(
                product, max_int(magnitude_of(interval_of_atom(term->factors[j], symbols)), 1));
        sum = checked_add(sum, product);
    }
    return sum;
}

int expr_term_count(Expr e) {
    return e.terms ? e.terms->count : 0;
}

const Term *expr_term(Expr e, int index) {
    ensure(e.terms);
    return &e.terms->term[index];
}

static void print_atom(Text *text, const Atom *atom) {
    static const char *const names[] = {"s", "i", "div", "mod", "scale", "min", "max"};
    if (atom->kind <= ATOM_VARIABLE) {
        text_add(text, "%s%d", names[atom->kind], atom->id);
        return;
    }
    text_add(text, "%s(", names[atom->kind]);
    expr_print(text, atom->a);
    text_add(text, ", ");
    if (atom->kind == ATOM_SCALE)
        text_add_real(text, atom_factor(atom));
    else
        expr_print(text, atom->b);
    text_add(text, ")");
}

/* Prints the sign, and returns the magnitude. */
static uint64_t print_sign(Text *text, int64_t value, bool first) {
    text_add(text, "%s", value < 0 ? (first ? "-" : " - ") : (first ? "" : " + "));
    return value < 0 ? -(uint64_t)value : (uint64_t)value;
}

void expr_print(Text *text, Expr e) {
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        uint64_t size = print_sign(text, term->coefficient, i == 0);
        if (size != 1)
            text_add(text, "%" PRIu64 "*", size);
        for (int j = 0; j < term->degree; j++) {
            if (j)
                text_add(text, "*");
            print_atom(text, term->factors[j]);
        }
    }
    if (e.constant || !e.terms) {
        uint64_t size = print_sign(text, e.constant, !e.terms);
        text_add(text, "%" PRIu64, size);
    }
}

char *shape_describe(Arena *arena, const Shape *shape) {
    Text text = text_start(arena);
    text_add(&text, "[");
    for (int i = 0; i < shape->rank; i++) {
        text_add(&text, "%s", i ? ", " : "");
        expr_print(&text, shape->dim[i]);
    }
    text_add(&text, "]");
    return text.chars;
}

char *type_describe(Arena *arena, const Type *type) {
    return string_format(arena, "%s%s", dtype_info[type->dtype].name,
                         shape_describe(arena, &type->shape));
}
