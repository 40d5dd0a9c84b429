/* A packed product for a few tokens. A group of threads has a run of columns, and its threads take
 * turns along their chunks. Each asks for all of its codes at once, while the launch before still
 * runs, and multiplies every token with them. */
#include "codegen/gpu/backend.h"
#include "codegen/gpu/packed.h"

#include "base/integer.h"

enum { WORD_BYTES = 4, HIGH_HALVES = (int32_t)0xf0f0f0f0 };

typedef struct {
    Packed packed;
    const Point *columns;
    Expr chunks;
    int trips, batches;  /* a thread holds one batch of its chunks at a time */
    Value codes, scales; /* [trip][column], and the codes then [word] */
} Stream;

Value gpu_unpack_codes(Builder *b, Value word, int half) {
    return ir_operate(half ? word : ir_operate_with(word, IR_SHIFT_LEFT, 4), IR_BIT_AND,
                      ir_cast(IR_TYPE(U32), number(b, HIGH_HALVES)));
}

/* Fills the array from memory, `run` of its elements at a time. */
static void load_array(Builder *b, Value array, const Formula *load, const Point *point, int run) {
    ValueType type = {array->type.element, .run = run};
    Value start = ir_add(buffer_pointer(b, load->access.buffer),
                         index_of(b, offset_at(&load->access, point)));
    for (int first = 0; first < array->type.extents[0]; first += run) {
        int skipped = first * WORD_BYTES / dtype_info[load->dtype].bytes;
        Value loaded = define(b, ir_dereference(type, ir_plus(start, skipped)));
        for (int i = 0; i < run; i++)
            assign(b, ir_element_at(array, first + i), ir_element_at(loaded, i));
    }
}

static int words_in_run(const Packed *p) {
    return (int)min_int(packed_chunk_bytes(p), ACCESS_BYTES) / WORD_BYTES;
}

/* Opens a loop over the batch's chunks, and returns their points. One past the end is the last
 * again, so that no load is in a branch. */
static const Point *open_trips(Builder *b, const Stream *s, const Point *outer, Value batch,
                               Value *trip, Value *exists) {
    int size = b->gpu->schedule->group_size;
    *trip = gpu_open_unrolled(b, "trip", s->trips);
    Value chunk = ir_scale_add(ir_scale_add(batch, s->trips, *trip), size, b->gpu->member);
    chunk = let(b, IR_TYPE(INDEX), "chunk", chunk);
    *exists = NULL;
    if (!expr_is(s->chunks, (int64_t)s->batches * s->trips * size)) {
        *exists = ir_operate(chunk, IR_LT, index_of(b, s->chunks));
        chunk = ir_operate(chunk, IR_MIN, index_of(b, expr_plus(s->chunks, -1)));
    }
    Expr index = gpu_define_index(b, GPU_DEPTH, s->chunks, chunk);
    return gpu_place(b, outer, s->packed.contraction.depth, index, 1);
}

static void load_weights(Builder *b, const Stream *s, Value batch) {
    const Packed *p = &s->packed;
    declare(b, s->codes, NULL);
    declare(b, s->scales, NULL);
    Value trip, exists;
    const Point *points = open_trips(b, s, s->columns, batch, &trip, &exists);
    for (int i = 0; i < points->width; i++)
        load_array(b, ir_element_at(ir_element(s->codes, trip), i), p->codes, &points[i],
                   words_in_run(p));
    for (int i = 0; i < points->width; i++)
        assign(b, ir_element_at(ir_element(s->scales, trip), i),
               value_of(b, p->scales, &points[i]));
    close_scopes(b, 1);
}

/* `input` has as many words as `codes` would if they were bytes. */
static Value dot_codes(Builder *b, const Packed *p, Value input, Value codes) {
    int words = codes->type.extents[0];
    Value sum = define(b, constant(b, I32, (Scalar){0}));
    Value w = gpu_open_unrolled(b, "w", words);
    for (int half = 0; half < 8 / p->bits; half++) {
        Value word = ir_element(codes, w);
        word = p->bits == 4 ? gpu_unpack_codes(b, word, half) : word;
        assign(b, sum,
               CALL_FOR(b, sum->type, "dot_signed_bytes", ANY_DTYPE,
                        ir_element(input, ir_plus(w, half * words)), word, sum));
    }
    close_scopes(b, 1);
    return ir_cast(IR_TYPE(F32), sum);
}

static Value dot_floats(Builder *b, const Packed *p, Value input, Value codes) {
    int bytes = packed_chunk_bytes(p);
    Value sum = define(b, constant(b, F32, (Scalar){0}));
    Value at = gpu_open_unrolled(b, "at", bytes);
    for (int half = 0; half < 8 / p->bits; half++) {
        Value word = ir_element(codes, ir_div(at, WORD_BYTES));
        word = p->bits == 4 ? gpu_unpack_codes(b, word, half) : word;
        Value code = ir_operate(word, IR_SHIFT_RIGHT, ir_times(ir_mod(at, WORD_BYTES), 8));
        assign(b, sum,
               multiply_add(F32, ir_element(input, ir_plus(at, half * bytes)),
                            ir_cast(IR_TYPE(F32), ir_cast(IR_TYPE(I8), code)), sum));
    }
    close_scopes(b, 1);
    return sum;
}

static void add_batch(Builder *b, const Stream *s, const Point *row, Value batch,
                      const Total *totals) {
    const Packed *p = &s->packed;
    bool has_codes = p->input->dtype == I8;
    Value trip, exists;
    const Point *points = open_trips(b, s, row, batch, &trip, &exists);
    ValueType type = has_codes ? array_of(IR_TYPE(U32), p->chunk / WORD_BYTES)
                               : array_of(IR_TYPE(F32), p->chunk);
    Value input = let(b, type, "input", NULL);
    load_array(b, input, p->input, points, has_codes ? words_in_run(p) : ACCESS_BYTES / WORD_BYTES);
    Value input_scale = p->input_scales ? value_of(b, p->input_scales, points) : NULL;
    for (int i = 0; i < points->width; i++) {
        Value codes = ir_element_at(ir_element(s->codes, trip), i), total = totals[i].variable;
        Value sum = (has_codes ? dot_codes : dot_floats)(b, p, input, codes);
        Value scale = ir_element_at(ir_element(s->scales, trip), i);
        if (input_scale)
            scale = combine(b, OP_mul, F32, scale, input_scale);
        Value next = multiply_add(F32, sum, scale, total);
        assign(b, total, exists ? ir_select(exists, next, total) : next);
    }
    close_scopes(b, 1);
}

/* The sums then hide the latency of what the epilogue reads. */
static void load_ahead(Builder *b, const Point *points) {
    FOR_EACH (formula, b->kernel->formulas)
        for (int i = 0; i < points->width && gpu_can_load_ahead(b, *formula); i++)
            value_of(b, *formula, &points[i]);
}

static void multiply_row(Builder *b, const Stream *s, const Point *row) {
    const Formula *product = s->packed.contraction.products[0];
    Total *totals = NEW_ARRAY(b->arena, Total, row->width);
    for (int i = 0; i < row->width; i++)
        totals[i] = gpu_start_total(b, product);
    load_ahead(b, row);
    Value batch = open_loop(b, variable(b, IR_TYPE(I32), "batch"), number(b, 0),
                            number(b, s->batches), 1, s->batches > 1 ? UNROLL_NEVER : UNROLL_FULLY);
    if (s->batches > 1)
        load_weights(b, s, batch);
    add_batch(b, s, row, batch, totals);
    close_scopes(b, 1);
    gpu_fold(b, totals, row->width, b->gpu->schedule->group_size, 1);
    Value unit = constant(b, F32, (Scalar){.real = s->packed.bits == 4 ? 1. / 16 : 1});
    for (int i = 0; i < row->width; i++)
        remember_formula(b, product, &row[i], combine(b, OP_mul, F32, totals[i].variable, unit));
    gpu_open_active(b, ir_operate_with(b->gpu->member, IR_EQ, 0));
    gpu_store(b, row);
    close_scopes(b, 1);
}

/* Returns the block's first row. An idle group repeats the last columns, and stores nothing. */
static Value deal_columns(Builder *b, Stream *s, Expr rows, int width) {
    GpuBuilder *gpu = b->gpu;
    Variables columns = s->packed.contraction.columns;
    int size = gpu->schedule->group_size, groups = gpu->schedule->threads / size;
    int64_t runs = (int64_t)kernel_trips(b->kernel, columns) / width,
            across = ceil_div(runs, groups);
    gpu->blocks = expr_times(expr_ceil_div(rows, fixed(STREAMED_ROWS)), across);
    gpu->member = gpu_let(b, "member", ir_mod(gpu->thread, size));
    Value run = let(b, IR_TYPE(INDEX), "run",
                    ir_scale_add(ir_mod(gpu->block, across), groups, ir_div(gpu->thread, size)));
    gpu->active = gpu_let(b, "active", ir_operate_with(run, IR_LT, runs));
    Expr index =
        gpu_define_index(b, GPU_COLUMN, fixed(runs), ir_operate_with(run, IR_MIN, runs - 1));
    s->columns = gpu_place(b, NULL, columns, index, width);
    return let(b, IR_TYPE(INDEX), "first_row",
               ir_times(ir_cast(IR_TYPE(INDEX), ir_div(gpu->block, across)), STREAMED_ROWS));
}

void gpu_build_packed_streams(Builder *b) {
    const Kernel *kernel = b->kernel;
    const GpuSchedule *schedule = b->gpu->schedule;
    Stream s = {0};
    const Packed *p = &s.packed;
    gpu_find_packed(kernel, &s.packed);
    int width = gpu_streamed_columns(kernel, p, schedule);
    s.chunks = kernel_count(kernel, p->contraction.depth);
    s.trips = gpu_streamed_chunks(kernel, p, schedule);
    s.batches = (int)ceil_div(s.chunks.constant, (int64_t)s.trips * schedule->group_size);
    ValueType chunk = array_of(IR_TYPE(U32), packed_chunk_bytes(p) / WORD_BYTES);
    s.codes = variable(b, array_of(array_of(chunk, width), s.trips), "codes");
    s.scales = variable(b, array_of(array_of(IR_TYPE(F32), width), s.trips), "scales");
    Expr rows = kernel_count(kernel, p->contraction.rows);
    Value first = deal_columns(b, &s, rows, width);
    if (!gpu_is_constant(b, p->codes->access.buffer) ||
        !gpu_is_constant(b, p->scales->access.buffer))
        gpu_await_launch(b);
    if (s.batches == 1)
        load_weights(b, &s, number(b, 0));
    gpu_await_launch(b);
    Value end = ir_operate(ir_plus(first, STREAMED_ROWS), IR_MIN, index_of(b, rows));
    Value row = open_loop(b, variable(b, IR_TYPE(INDEX), "row"), first, end, 1, UNROLL_NEVER);
    Expr index = gpu_define_index(b, GPU_ROW, rows, row);
    multiply_row(b, &s, gpu_place(b, s.columns, p->contraction.rows, index, 1));
    close_scopes(b, 1);
}
