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
