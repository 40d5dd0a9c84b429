/* FlashAttention on a CPU: a tile of queries goes through the keys a block at a time, with an
 * online softmax, and stops at the last key that one of them sees. Keys and values are read where
 * they lie. A tile's rows are first the heads that share keys, so that decoding reads those once.
 */
#include "codegen/cpu/backend.h"

#include "base/integer.h"

#include <math.h>

enum { BLOCK_KEYS = 64, MOST_ROWS = 4, MOST_WIDTH = 4 };
enum { BATCH, HEAD, QUERY, COLUMN, KEY, DEPTH }; /* the kernel's variables */
/* Those of the loops here. */
enum { GROUP = VARIABLE_CHUNK, BLOCK = VARIABLE_BLOCK, STEP = VARIABLE_STEP, PART = VARIABLE_PART };

typedef struct {
    Builder *b;
    const Formula *result, *dot;
    int rows, width, lanes, vectors; /* `width` keys, or vectors of columns, at once */
    Point points[MOST_ROWS];
    Expr first_key; /* of the block in hand, */
    Value count;    /* which has so many */
    /* For each row: the block's scores, then their exponentials; the greatest score so far; the
     * exponentials' sum; what the block multiplies the earlier sums by; and the sums of values. */
    Value weights[MOST_ROWS], peaks[MOST_ROWS], totals[MOST_ROWS], factors[MOST_ROWS],
        sums[MOST_ROWS];
} Flash;

static Expr sharing_of(const Kernel *kernel) {
    return expr_div(extent_of(kernel->subject, 1), extent_of(kernel->subject->inputs[1], 1));
}

void schedule_attention(const Device *device, const Kernel *kernel, Schedule *schedule) {
    Expr sharing = sharing_of(kernel), rows = expr_mul(sharing, kernel->extents[QUERY]);
    bool by_threes =
        device->vector_registers < 32 && (sharing.constant % 3 == 0 || sharing.constant == 1);
    schedule->rows = (int)min_int(by_threes ? 3 : MOST_ROWS, max_int(expr_high(rows), 1));
    schedule->vectors =
        device->vector_registers < 32 && schedule->rows == MOST_ROWS ? 2 : MOST_WIDTH;
    schedule->lane_axis = COLUMN;
    schedule->row_tiles = expr_ceil_div(rows, fixed(schedule->rows));
    schedule->tasks =
        expr_mul(expr_mul(kernel->extents[BATCH], expr_div(kernel->extents[HEAD], sharing)),
                 schedule->row_tiles);
    int64_t a_key = (kernel->extents[DEPTH].constant + kernel->extents[COLUMN].constant) *
                    schedule->rows / device->lanes;
    schedule->task_cycles = expr_times(kernel->extents[KEY], a_key + 1);
}

static Value real(const Flash *f, double value) {
    return constant(f->b, F32, (Scalar){.real = value});
}

static Value splat(const Flash *f, Value x) {
    return CALL_FOR(f->b, register_type(F32, true), "splat", F32, x);
}

static Value folded(const Flash *f, const char *how, Value x) {
    return define(f->b, CALL_FOR(f->b, register_type(F32, false), how, F32, x));
}

static Value exponential(const Flash *f, Value x) {
    return define(f->b,
                  CALL_FOR(f->b, register_type(F32, true), "vexp", F32, as_vector(f->b, F32, x)));
}

static Value replaced(const Flash *f, Value x, double from, double to) {
    Value is_it = combine(f->b, OP_eq, F32, x, real(f, from));
    return define(f->b, ir_select(is_it, real(f, to), x));
}

static Value local_array(const Flash *f, bool of_vectors, int count, Value initial) {
    ValueType type = array_of(register_type(F32, of_vectors), count);
    return declare(f->b, fresh_variable(f->b, type, "t"), initial);
}

/* A loop whose count only the run knows. It is at most `most`. */
static Expr open_until(const Flash *f, int id, Value count, Expr most) {
    open_loop(f->b, index_variable(f->b, id), number(f->b, 0), count, 1, UNROLL_DEFAULT);
    f->b->scope->defines = VARIABLE(id);
    return expr_variable(f->b->pool, id, most);
}

static Expr open_vectors_of_keys(const Flash *f) {
    Value count = ir_div(ir_plus(f->count, f->lanes - 1), f->lanes);
    return expr_times(open_until(f, STEP, count, fixed(BLOCK_KEYS / f->lanes)), f->lanes);
}

static Point along_lanes(const Flash *f, Point point, int id, Expr first) {
    Expr extent = f->b->kernel->extents[id], lanes = fixed(f->lanes);
    point.values[id] = expr_add(first, lane_variable(f->b));
    point.active =
        expr_is(expr_mod(extent, lanes), 0) ? lanes : expr_min(expr_sub(extent, first), lanes);
    return point;
}

/* ---- Scores ---- */

static void add_dots(const Flash *f, const Value *sums, Expr first_key, Expr depth) {
    Expr last_key = expr_plus(f->b->kernel->extents[KEY], -1);
    bool is_whole = expr_is(expr_mod(f->b->kernel->extents[KEY], fixed(f->lanes)), 0);
    for (int i = 0; i < f->width * f->rows; i++) {
        Point point = along_lanes(f, f->points[i % f->rows], DEPTH, depth);
        Expr key = expr_plus(first_key, i / f->rows);
        point.values[KEY] = is_whole ? key : expr_min(key, last_key);
        accumulate(f->b, f->dot, &point, sums[i], !expr_is(point.active, f->lanes));
    }
}

/* Leaves each row a vector for each of a vector's worth of keys, whose lanes add up to its dot. */
static void spread_dots(const Flash *f, const Value *dots, Expr first_key) {
    Builder *b = f->b;
    Expr parts = fixed(f->lanes / f->width), depth = b->kernel->extents[DEPTH];
    Expr at = expr_times(expr_variable(b->pool, PART, parts), f->width);
    open_counted_loop(b, PART, parts);
    Value sums[MOST_WIDTH * MOST_ROWS] = {0};
    for (int i = 0; i < f->width * f->rows; i++)
        sums[i] = start_total(b, f->dot, true);
    int64_t whole = depth.constant / f->lanes;
    if (whole) {
        open_counted_loop(b, DEPTH, fixed(whole));
        b->scope->statement->unroll = UNROLL_NEVER; /* or the queries would be kept, and spilled */
        add_dots(f, sums, expr_add(first_key, at),
                 expr_times(expr_variable(b->pool, DEPTH, fixed(whole)), f->lanes));
        close_scopes(b, 1);
    }
    if (depth.constant % f->lanes)
        add_dots(f, sums, expr_add(first_key, at), fixed(whole * f->lanes));
    for (int i = 0; i < f->width * f->rows; i++)
        assign(b, ir_element(dots[i % f->rows], index_of(b, expr_plus(at, i / f->rows))), sums[i]);
    close_scopes(b, 1);
}

/* Sets `highest` to each row's greatest score in the block. */
static void score_block(const Flash *f, Value *highest) {
    Builder *b = f->b;
    Value dots[MOST_ROWS] = {0};
    for (int row = 0; row < f->rows; row++) {
        highest[row] = define(b, splat(f, real(f, -INFINITY)));
        dots[row] = local_array(f, true, f->lanes, NULL);
    }
    Expr at = open_vectors_of_keys(f), first_key = expr_add(f->first_key, at);
    spread_dots(f, dots, first_key);
    for (int row = 0; row < f->rows; row++) {
        Point point = along_lanes(f, f->points[row], KEY, first_key);
        remember_formula(
            b, f->dot, &point,
            define(b, CALL_FOR(b, register_type(F32, true), "fold_each", F32, dots[row])));
        Value score = value_of(b, f->result->operands[0], &point);
        if (!expr_is(point.active, f->lanes)) {
            Value exists = CALL_FOR(b, register_type(BOOL, true), "first_lanes", ANY_DTYPE,
                                    index_of(b, point.active));
            score = define(b, ir_apply(OP_where, F32, score->type, 3,
                                       (Value[]){exists, score, splat(f, real(f, -INFINITY))}));
        }
        PERFORM(b, "store", F32, ir_add(f->weights[row], index_of(b, at)), score);
        assign(b, highest[row], combine(b, OP_maximum, F32, highest[row], score));
    }
    close_scopes(b, 1);
}

static void weigh_block(Flash *f, const Value *highest) {
    Builder *b = f->b;
    Value shifts[MOST_ROWS];
    for (int row = 0; row < f->rows; row++) {
        Value peak =
            combine(b, OP_maximum, F32, f->peaks[row], folded(f, "fold_maximum", highest[row]));
        shifts[row] = replaced(f, peak, -INFINITY, 0);
        f->factors[row] = exponential(f, combine(b, OP_sub, F32, f->peaks[row], shifts[row]));
        assign(b, f->peaks[row], peak);
        assign(b, f->totals[row], combine(b, OP_mul, F32, f->totals[row], f->factors[row]));
    }
    Value at = index_of(b, open_vectors_of_keys(f));
    for (int row = 0; row < f->rows; row++) {
        Value address = ir_add(f->weights[row], at);
        Value scores = define(b, CALL_FOR(b, register_type(F32, true), "load", F32, address));
        Value powers = exponential(f, combine(b, OP_sub, F32, scores, shifts[row]));
        PERFORM(b, "store", F32, address, powers);
        assign(b, f->totals[row], combine(b, OP_add, F32, f->totals[row], powers));
    }
    close_scopes(b, 1);
}

/* ---- Values ---- */

static void add_values(const Flash *f, int first, int count) {
    Builder *b = f->b;
    Value sums[MOST_WIDTH * MOST_ROWS];
    open_block(b, 0);
    for (int i = 0; i < count * f->rows; i++)
        sums[i] = combine(b, OP_mul, F32, f->factors[i / count],
                          ir_element_at(f->sums[i / count], first + i % count));
    Expr at = open_until(f, KEY, f->count, fixed(BLOCK_KEYS));
    for (int i = 0; i < count * f->rows; i++) {
        Point point = along_lanes(f, f->points[i / count], COLUMN,
                                  fixed((int64_t)(first + i % count) * f->lanes));
        point.values[KEY] = expr_add(f->first_key, at);
        if (i % count == 0)
            remember_formula(b, f->result->operands[0], &point,
                             define(b, ir_element(f->weights[i / count], index_of(b, at))));
        accumulate(b, f->result, &point, sums[i], false);
    }
    close_scopes(b, 1);
    for (int i = 0; i < count * f->rows; i++)
        assign(b, ir_element_at(f->sums[i / count], first + i % count), sums[i]);
    close_scopes(b, 1);
}

static void store_rows(const Flash *f) {
    Builder *b = f->b;
    const Store *store = b->kernel->stores.items[0];
    for (int row = 0; row < f->rows; row++) {
        Value total = folded(f, "fold_add", f->totals[row]);
        if (b->kernel->subject->at->attention.zero_empty)
            total = replaced(f, total, 0, 1);
        Value inverse = combine(b, OP_div, F32, real(f, 1), total);
        open_block(b, 0);
        for (int i = 0; i < f->vectors; i++) {
            Point point = along_lanes(f, f->points[row], COLUMN, fixed((int64_t)i * f->lanes));
            remember_formula(b, f->result, &point,
                             combine(b, OP_mul, F32, ir_element_at(f->sums[row], i), inverse));
            store_value(b, &store->access, value_of(b, store->value, &point), &point);
        }
        close_scopes(b, 1);
    }
}

/* ---- Tiles ---- */

static Expr take_digit(Builder *b, Value rest, int id, Expr count) {
    declare(b, index_variable(b, id), ir_operate(rest, IR_MOD, index_of(b, count)));
    assign(b, rest, ir_operate(rest, IR_DIV, index_of(b, count)));
    b->scope->defines |= VARIABLE(id);
    return expr_variable(b->pool, id, count);
}

/* Rows past the end repeat the last. Returns how many keys the tile needs. */
static Value place_rows(Flash *f, Value task) {
    Builder *b = f->b;
    const Expr *extents = b->kernel->extents;
    Expr sharing = sharing_of(b->kernel);
    Value rest = let(b, IR_TYPE(U64), "rest", task),
          end = let(b, IR_TYPE(I32), "keys", number(b, 0));
    Expr tile = take_digit(b, rest, VARIABLE_TILE, b->cpu->schedule->row_tiles);
    Expr group = take_digit(b, rest, GROUP, expr_div(extents[HEAD], sharing));
    Expr batch = take_digit(b, rest, BATCH, extents[BATCH]);
    Expr last = expr_plus(expr_mul(sharing, extents[QUERY]), -1);
    for (int i = 0; i < f->rows; i++) {
        Expr row = expr_plus(expr_times(tile, f->rows), i);
        row = sharing.constant % f->rows ? expr_min(row, last) : row;
        f->points[i] = (Point){{[BATCH] = batch,
                                [HEAD] = expr_add(expr_mul(group, sharing), expr_mod(row, sharing)),
                                [QUERY] = expr_div(row, sharing)},
                               .active = fixed(f->lanes)};
        assign(
            b, end,
            combine(b, OP_maximum, I32, end, value_of(b, f->result->operands[2], &f->points[i])));
    }
    return end;
}

void build_attention(Builder *b, Value task) {
    const Kernel *kernel = b->kernel;
    Flash f = {b, .rows = b->cpu->schedule->rows, b->cpu->schedule->vectors, b->device->lanes,
               (int)ceil_div(kernel->extents[COLUMN].constant, b->device->lanes)};
    FOR_EACH (formula, kernel->formulas)
        if ((*formula)->kind == FORMULA_PRODUCT)
            *((*formula)->operand_count == 3 ? &f.result : &f.dot) = *formula;
    ensure(f.result && f.dot);
    b->scope->defines = VARIABLE(VARIABLE_LANE);
    Value end = place_rows(&f, task);
    for (int row = 0; row < f.rows; row++) {
        f.weights[row] = local_array(&f, false, BLOCK_KEYS, NULL);
        f.peaks[row] = define(b, real(&f, -INFINITY));
        f.totals[row] = define(b, splat(&f, real(&f, 0)));
        f.sums[row] = local_array(&f, true, f.vectors, list_of(b, 0, NULL));
    }
    Expr block = open_until(&f, BLOCK, ir_div(ir_plus(end, BLOCK_KEYS - 1), BLOCK_KEYS),
                            expr_ceil_div(kernel->extents[KEY], fixed(BLOCK_KEYS)));
    f.first_key = expr_times(block, BLOCK_KEYS);
    f.count = let(
        b, IR_TYPE(INDEX), "count",
        ir_operate_with(ir_operate(ir_cast(IR_TYPE(INDEX), end), IR_SUB, index_of(b, f.first_key)),
                        IR_MIN, BLOCK_KEYS));
    Value highest[MOST_ROWS];
    score_block(&f, highest);
    weigh_block(&f, highest);
    for (int first = 0; first < f.vectors; first += f.width)
        add_values(&f, first, (int)min_int(f.vectors - first, f.width));
    close_scopes(b, 1);
    store_rows(&f);
}
