/* Indices, and the loops that count them. */
#include "codegen/gpu/writer.h"

#include "base/integer.h"

#include <inttypes.h>

/* A loop is written out if that takes no more statements than this. */
enum { MOST_UNROLLED = 320, PARTLY_UNROLLED = 4 };

/* With a bit to spare, for the threads past the end and for partial sums. */
static bool is_narrow(Expr e) {
    const int64_t limit = INT32_MAX / 2;
    Expr terms = {0, e.terms};
    if (expr_low(terms) < -limit || expr_high(terms) > limit || e.constant < -limit ||
        e.constant > limit)
        return false;
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        for (int j = 0; j < term->degree; j++)
            if (term->factors[j]->kind > ATOM_VARIABLE &&
                !(is_narrow(term->factors[j]->a) && is_narrow(term->factors[j]->b)))
                return false;
    }
    return true;
}

const char *gpu_spell(Writer *w, Expr e) {
    w->overflows |= !is_narrow(e);
    return spell(w->coder, e);
}

Expr gpu_define_index(Writer *w, int id, Expr extent, const char *format, ...) {
    Text text = text_start(w->arena);
    va_list arguments;
    va_start(arguments, format);
    text_add_list(&text, format, arguments);
    va_end(arguments);
    emit(w->coder, "const idx i%d = %s;", id, text.chars);
    w->overflows |= !is_narrow(extent);
    w->coder->scope->defines |= VARIABLE(id);
    return expr_variable(w->coder->pool, id, extent);
}

Strand gpu_origin(Writer *w) {
    return (Strand){NEW(w->arena, Point), 1};
}

Strand gpu_place(Writer *w, Strand outer, Variables set, Expr number, int width) {
    ensure(outer.width == 1 || width == 1);
    Strand strand = {NEW_ARRAY(w->arena, Point, outer.width * width), outer.width * width};
    for (int lane = 0; lane < strand.width; lane++)
        strand.points[lane] = outer.points[lane % outer.width];
    for (; set; width = 1) {
        int id = innermost_of(set);
        set &= ~VARIABLE(id);
        Expr runs = expr_div(w->kernel->extents[id], fixed(width));
        runs = expr_is(runs, 0) ? fixed(1) : runs;
        Expr first = expr_times(set ? expr_mod(number, runs) : number, width);
        for (int lane = 0; lane < strand.width; lane++)
            strand.points[lane].values[id] = expr_plus(first, lane % width);
        number = expr_div(number, runs);
    }
    return strand;
}

void gpu_open_loop(Writer *w, const char *counter, const char *start, int64_t stride, Expr count,
                   int statements) {
    const char *end = gpu_spell(w, count);
    int64_t trips = ceil_div(min_int(expr_high(count), INT32_MAX), stride);
    if (trips > 1 && (!expr_is_fixed(count) || trips * statements > MOST_UNROLLED)) {
        bool partly = statements * PARTLY_UNROLLED <= MOST_UNROLLED / 2;
        scope_open(w->coder, 0, "%s for (idx %s = %s; %s < %s; %s += %" PRId64 ") {",
                   partly ? "UNROLL_4" : "ROLLED", counter, start, counter, end, counter, stride);
        return;
    }
    gpu_open_unrolled(w, "trip", (int)trips);
    emit(w->coder, "const idx %s = trip * %" PRId64 " + %s;", counter, stride, start);
    if (!expr_is(count, trips * stride))
        emit(w->coder, "if (%s >= %s) continue;", counter, end);
}

Strand gpu_open_runs(Writer *w, Strand outer, Variables set, int width, const char *start,
                     int64_t stride) {
    int id = set ? innermost_of(set) : GPU_DEPTH, statements = 1;
    FOR_EACH (formula, w->kernel->formulas)
        statements += ((*formula)->variables & set) != 0;
    Expr count = expr_div(kernel_count(w->kernel, set), fixed(width));
    gpu_open_loop(w, string_format(w->arena, "i%d", id), start, stride, count,
                  statements * width * outer.width);
    w->coder->scope->defines |= set;
    return gpu_place(w, outer, set, expr_variable(w->coder->pool, id, count), width);
}

void gpu_open_unrolled(Writer *w, const char *counter, int count) {
    scope_open(w->coder, 0, "UNROLL for (int %s = 0; %s < %d; %s++) {", counter, counter, count,
               counter);
}

void gpu_close(Writer *w, int scopes) {
    for (int i = 0; i < scopes; i++)
        scope_close(w->coder);
}

int gpu_take_shared(Writer *w, int bytes) {
    int offset = w->shared_used;
    w->shared_used += (int)ceil_div(bytes, ACCESS_BYTES) * ACCESS_BYTES;
    w->shared_bytes = (int)max_int(w->shared_bytes, w->shared_used);
    return offset;
}
