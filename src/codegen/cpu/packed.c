/* One chunk of a tile whose panel holds packed codes. Its rows share each unpacking, and its
 * vectors each broadcast. */
#include "codegen/cpu/backend.h"

enum { LANE_BYTES = 4, LANE_BITS = 32 };

typedef struct {
    Builder *b;
    const Formula *product;
    int count, depth;
    Value *rows, *panels; /* for each point: where its chunk starts */
} Chunk;

static const Formula *load_behind(const Formula *product, int side) {
    const Formula *load = product->operands[side];
    while (load->kind != FORMULA_LOAD)
        load = load->operands[0];
    return load;
}

/* In a panel, that of its first lane. */
static Value chunk_address(Builder *b, const Formula *product, int side, Point point) {
    const Access *access = &load_behind(product, side)->access;
    for (int id = 0; id < b->kernel->variable_count; id++)
        point.values[id] = product->over & VARIABLE(id) ? fixed(0) : point.values[id];
    Expr offset = offset_at(access, &point);
    return address_of(b, access->buffer,
                      expr_sub(offset, expr_part(offset, VARIABLE(VARIABLE_LANE))));
}

static Value word_of(const Chunk *c, int point, int at) {
    int64_t word = at * c->product->code_bits / LANE_BITS;
    return CALL_FOR(c->b, register_type(I32, true), "panel_word", ANY_DTYPE,
                    ir_plus(c->panels[point], word * c->b->kernel->panel_width * LANE_BYTES));
}

/* A lone row reads each code once, and waits for memory. The next kernel's weights follow its own.
 */
static void prefetch_codes(const Chunk *c) {
    enum { BYTES_AHEAD = 2048 };
    int bytes = c->depth * c->product->code_bits / 8 * c->b->kernel->panel_width;
    for (int at = 0; at < bytes; at += CACHE_LINE_BYTES)
        PERFORM(c->b, "prefetch", ANY_DTYPE, ir_plus(c->panels[0], BYTES_AHEAD + at));
}

/* Adds to `sums` the products of whole bytes, or with `plane` of only their low or high halves. */
static void add_integers(const Chunk *c, Value *sums, int plane) {
    Builder *b = c->b;
    ValueType type = register_type(I32, true);
    Value *parts = NEW_ARRAY(b->arena, Value, c->count);
    for (int i = 0; i < c->count; i++)
        parts[i] = start_total(b, c->product, true);
    open_block(b, 0);
    for (int at = 0; at < c->depth; at += LANE_BYTES) {
        int half = c->product->code_bits == 4 ? at / LANE_BYTES % 2 : plane;
        for (int i = 0; i < c->count; i++) {
            Value codes = word_of(c, i, at);
            codes = define_once(
                b, half < 0 ? codes
                            : CALL_FOR(b, type, "half_codes", ANY_DTYPE, codes, number(b, half)));
            assign(b, parts[i],
                   CALL_FOR(b, type, "add_quads", ANY_DTYPE, parts[i], codes, c->rows[i],
                            number(b, at), number(b, c->depth)));
        }
    }
    close_scopes(b, 1);
    for (int i = 0; i < c->count; i++) {
        Value sum = define(
            b, CALL_FOR(b, type, "join_sums", ANY_DTYPE, parts[i], number(b, plane == 1 ? 16 : 1)));
        sums[i] = sums[i] ? combine(b, OP_add, I32, sums[i], sum) : sum;
    }
}

static void multiply_floats(const Chunk *c, Value *sums) {
    enum { BUSY_SUMS = 8 }; /* two units, each with a latency of four cycles */
    Builder *b = c->b;
    int bits = c->product->code_bits, ways = c->count < BUSY_SUMS / 2 ? 2 : 1;
    Value is_biased = number(b, load_behind(c->product, 1)->dtype == U8);
    Value *parts = NEW_ARRAY(b->arena, Value, c->count * ways);
    for (int i = 0; i < c->count * ways; i++)
        parts[i] = start_total(b, c->product, true);
    for (int at = 0; at < c->depth; at++) {
        int lowest = at % LANE_BYTES * 8 + (bits == 4 ? at / LANE_BYTES % 2 * 4 : 0);
        for (int i = 0; i < c->count; i++) {
            Value code = define_once(b, CALL_FOR(b, register_type(F32, true), "code_at", ANY_DTYPE,
                                                 word_of(c, i, at), number(b, lowest),
                                                 number(b, bits), is_biased));
            Value x = as_vector(b, F32, ir_element_at(c->rows[i], at)),
                  part = parts[i * ways + at % ways];
            assign(b, part, multiply_add(F32, x, code, part));
        }
    }
    for (ptrdiff_t i = 0; i < c->count; i++)
        sums[i] = ways == 1 ? parts[i] : combine(b, OP_add, F32, parts[2 * i], parts[2 * i + 1]);
}

void dot_packed(Builder *b, const Formula *product, const Point *points, int count) {
    Chunk c = {b,
               product,
               count,
               (int)kernel_count(b->kernel, product->over).constant,
               NEW_ARRAY(b->arena, Value, count),
               NEW_ARRAY(b->arena, Value, count)};
    for (int i = 0; i < count; i++) {
        c.rows[i] = chunk_address(b, product, 0, points[i]);
        c.panels[i] = chunk_address(b, product, 1, points[i]);
    }
    if (count <= b->cpu->schedule->vectors)
        prefetch_codes(&c);
    Value *sums = NEW_ARRAY(b->arena, Value, count);
    if (product->dtype == F32) {
        multiply_floats(&c, sums);
    } else if (product->code_bits == 8 && b->device->int8_depth == 2 &&
               !b->device->has_signed_dots) {
        add_integers(&c, sums, 0); /* pmaddubsw would saturate on whole bytes */
        add_integers(&c, sums, 1);
    } else {
        add_integers(&c, sums, -1);
    }
    for (int i = 0; i < count; i++)
        remember_formula(b, product, &points[i], sums[i]);
}
