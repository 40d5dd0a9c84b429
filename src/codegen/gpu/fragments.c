/* Multiplies tiles that lie in shared memory, on tensor cores (AMD's matrix cores) or without.
 *
 * The order of a sum's terms is free as long as both operands agree on it. So where there is no
 * ldmatrix a thread reads adjoining elements, whichever ones the manual gives its lane. */
#include "codegen/gpu/gemm.h"

#include "base/integer.h"

enum { FOUR_SIGN_BITS = (int32_t)0x80808080, WORD_BYTES = 4 };

/* One fragment's part of the depth in a stage. */
typedef struct {
    const Layout *layout;
    Value start; /* of its part's layout */
    Position position;
} Source;

static int fragment_lines(const Tiling *t, int side) {
    return side ? t->fragment_columns : t->fragment_rows;
}

static Source source_of(Builder *b, const Tiling *t, const Unit *unit, int side, Value stage,
                        Value fragment, Value read) {
    const Layout *l = &t->operands[side];
    int64_t apart = (int64_t)(side ? t->column_units : t->row_units) * fragment_lines(t, side);
    Value line = ir_times(fragment, apart), start = ir_add(gpu_shared(b, l->offset), stage);
    if (side && t->parts > 1) {
        start = ir_add(start, ir_times(ir_div(line, l->lines), layout_bytes(l)));
        line = ir_mod(line, l->lines);
    }
    return (Source){l,
                    start,
                    {{side ? unit->column : unit->row, ir_times(unit->slice, t->read_depth)},
                     {line, ir_times(read, (int64_t)t->slices * t->read_depth)}}};
}

static Value address_of(Builder *b, const Source *s, Spot lane, int line, int k) {
    Position at = s->position;
    at.own = (Spot){ir_add(at.own.line, lane.line), ir_add(at.own.k, lane.k)};
    at.fixed = (Spot){ir_plus(at.fixed.line, line), ir_plus(at.fixed.k, k)};
    return gpu_address_in(b, s->layout, s->start, at);
}

/* RDNA 3 wants all of the depth in both halves of a wave. */
static int lanes_of_a_line(const Tiling *t, int side) {
    return tiling_has(t, MATRIX_WMMA) ? 1 : t->unit_threads / fragment_lines(t, side);
}

int gpu_fragment_words(const Tiling *t, int side) {
    int bytes = t->read_depth * dtype_info[t->held[1]].bytes;
    return tiling_has(t, MATRIX_MMA)
               ? bytes * fragment_lines(t, side) / t->unit_threads / WORD_BYTES
               : bytes / lanes_of_a_line(t, side) / WORD_BYTES;
}

/* Eight lanes each give ldmatrix the address of 16 bytes, and so make one word of every lane. */
static void load_matrices(Builder *b, const Tiling *t, const Source *s, int side, Value lane,
                          Value words) {
    int count = side ? 2 * t->kpack : 4, halves = side ? 1 : 2;
    int piece = ACCESS_BYTES / dtype_info[s->layout->dtype].bytes;
    Value matrix = ir_mod(ir_div(lane, 8), count), within = ir_mod(lane, 8);
    Spot at = {ir_times(ir_mod(matrix, halves), 8), ir_times(ir_div(matrix, halves), piece)};
    if (s->layout->is_across)
        at.k = ir_add(at.k, within);
    else
        at.line = ir_add(at.line, within);
    const char *name = string_format(b->arena, "load_matrices_%d%s", count,
                                     s->layout->is_across ? "_transposed" : "");
    for (int first = 0; first < gpu_fragment_words(t, side); first += count)
        PERFORM(b, name, ANY_DTYPE, ir_plus(words, first),
                address_of(b, s, at, 0, first / halves * piece));
}

/* ldmatrix transposes only 16-bit elements. */
static void load_words_across(Builder *b, const Tiling *t, const Source *s, int side, Value lane,
                              Value words) {
    int halves = side ? 1 : 2;
    Spot at = {ir_div(lane, 4), ir_times(ir_mod(lane, 4), t->is_chained ? 2 : 1)};
    for (int i = 0; i < gpu_fragment_words(t, side); i++) {
        int k = t->is_chained ? i / 2 * 8 + i % 2 : i / halves * 4;
        assign(b, ir_element_at(words, i),
               ir_dereference(IR_TYPE(U32), address_of(b, s, at, i % halves * 8, k)));
    }
}

static void load_adjoining(Builder *b, const Tiling *t, const Source *s, int side, Value lane,
                           Value words) {
    int count = gpu_fragment_words(t, side), lines = fragment_lines(t, side);
    int in_word = WORD_BYTES / dtype_info[s->layout->dtype].bytes;
    ValueType type = {IR_U32, .run = (int)min_int(count, ACCESS_BYTES / WORD_BYTES)};
    Spot at = {ir_mod(lane, lines), ir_times(ir_mod(ir_div(lane, lines), lanes_of_a_line(t, side)),
                                             (int64_t)count * in_word)};
    for (int first = 0; first < count; first += type.run) {
        Value run = define(b, ir_dereference(type, address_of(b, s, at, 0, first * in_word)));
        for (int i = 0; i < type.run; i++)
            assign(b, ir_element_at(words, first + i), ir_element_at(run, i));
    }
}

void gpu_read_fragment(Builder *b, const Tiling *t, const Unit *unit, int side, Value stage,
                       Value fragment, Value read, Value words) {
    Source s = source_of(b, t, unit, side, stage, fragment, read);
    if (!t->instruction) {
        Value address = address_of(b, &s, (Spot){number(b, 0), number(b, 0)}, 0, 0);
        assign(b, words, ir_dereference(words->type, address));
        return;
    }
    bool is_tf32 = t->held[side] == F32;
    (!tiling_has(t, MATRIX_MMA)       ? load_adjoining
     : is_tf32 && s.layout->is_across ? load_words_across
                                      : load_matrices)(b, t, &s, side, unit->lane, words);
    bool shifts = tiling_has(t, MATRIX_MFMA) && t->held[side] == U8;
    if (!is_tf32 && !shifts)
        return;
    /* The instruction would cut off the low bits, and so shrink every product. */
    Value word = ir_element(words, gpu_open_unrolled(b, "w", gpu_fragment_words(t, side)));
    assign(b, word,
           is_tf32 ? CALL_FOR(b, word->type, "round_to_tf32", ANY_DTYPE, word)
                   : ir_operate(word, IR_BIT_XOR, ir_cast(word->type, number(b, FOUR_SIGN_BITS))));
    close_scopes(b, 1);
}

void gpu_multiply_fragments(Builder *b, const Tiling *t, Value sums, Value left, Value right) {
    const MatrixInstruction *instruction = t->instruction;
    ensure(instruction);
    const char *name =
        string_format(b->arena, "matrix_%dx%dx%d", instruction->m, instruction->n, instruction->k);
    bool swaps = tiling_is_swapped(t);
    for (int i = 0; i < t->kpack; i++)
        PERFORM(b, name, t->held[tiling_has(t, MATRIX_MFMA)], sums,
                ir_plus(swaps ? right : left, i * gpu_fragment_words(t, 0) / t->kpack),
                ir_plus(swaps ? left : right, i * gpu_fragment_words(t, 1) / t->kpack));
}

ValueType gpu_fragment_type(const Tiling *t, int side) {
    return t->instruction     ? array_of(IR_TYPE(U32), gpu_fragment_words(t, side))
           : t->held[0] == U8 ? (ValueType){IR_U32, .run = ACCESS_BYTES / WORD_BYTES}
                              : memory_type(t->sum, t->read_depth);
}

/* One fragment of the first operand by all of the second's. */
static void multiply_row(Builder *b, const Tiling *t, Value sums, Value left, Value rights) {
    bool bytes = t->held[0] == U8;
    Value e = t->instruction ? NULL : gpu_open_unrolled(b, "e", left->type.run);
    Value j = gpu_open_unrolled(b, "j", t->column_fragments);
    if (!e) {
        gpu_multiply_fragments(b, t, ir_element(sums, j), left, ir_element(rights, j));
        close_scopes(b, 1);
        return;
    }
    Value sum = ir_element_at(ir_element(sums, j), 0);
    Value x = ir_element(left, e), y = ir_element(ir_element(rights, j), e);
    assign(b, sum,
           bytes ? CALL_FOR(b, sum->type, "dot_bytes", ANY_DTYPE, x, y, sum)
                 : multiply_add(t->sum, x, y, sum));
    close_scopes(b, 2);
}

/* AMD's compiler moves all of a plain tile's reads ahead of its products, and then spills. */
Unroll gpu_unrolling_of_reads(const Builder *b, const Tiling *t) {
    return t->instruction || !b->device->gpu->most_waves_per_eu ? UNROLL_FULLY : UNROLL_NEVER;
}

void gpu_multiply(Builder *b, const Tile *tile, Value stage) {
    const Tiling *t = tile->tiling;
    Value read =
        open_loop(b, variable(b, IR_TYPE(I32), "k"), number(b, 0),
                  number(b, t->depth / t->read_depth / t->slices), 1, gpu_unrolling_of_reads(b, t));
    Unit unit = gpu_declare_unit(b, t);
    Value rights = let(b, array_of(gpu_fragment_type(t, 1), t->column_fragments), "b", NULL);
    Value j = gpu_open_unrolled(b, "j", t->column_fragments);
    gpu_read_fragment(b, t, &unit, 1, stage, j, read, ir_element(rights, j));
    close_scopes(b, 1);
    if (tile->shifts) {
        Value sign = ir_cast(IR_TYPE(U32), number(b, FOUR_SIGN_BITS));
        Value signs = list_of(b, gpu_fragment_words(t, 0), (Value[]){sign, sign, sign, sign});
        multiply_row(b, t, tile->shifts, let(b, gpu_fragment_type(t, 0), "signs", signs), rights);
    }
    Value i = gpu_open_unrolled(b, "i", t->row_fragments);
    Value left = let(b, gpu_fragment_type(t, 0), "a", NULL);
    gpu_read_fragment(b, t, &unit, 0, stage, i, read, left);
    multiply_row(b, t, ir_element(tile->sums, i), left, rights);
    close_scopes(b, 2);
}
