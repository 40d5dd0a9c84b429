/* Builds attention as one kernel in which no score leaves the block, as FlashAttention does. A
 * block has a tile of queries and goes through the keys a tile at a time. Its online softmax keeps
 * each row's greatest score so far, and rescales what it has summed when that grows. */
#include "codegen/gpu/attention_tiling.h"
#include "codegen/gpu/gemm.h"

#include <math.h>

typedef struct {
    Attention work;
    AttentionTiling tiling;
    Tile scores, result;
    DType dtype;
    int group_size, share; /* threads for a row of scores, and the scores that each has */
    Expr keys;
    Value never, row, member;
    Value factors;       /* for each row, in shared memory */
    Value before, total; /* the row's greatest score so far, and the thread's sum of weights */
} Softmax;

static Value evaluate(const Softmax *s, Op op, int count, const Value *operands) {
    return ir_apply(op, s->dtype, s->never->type, count, operands);
}

static Value exp_of_difference(const Softmax *s, Value x, Value shift) {
    return evaluate(s, OP_exp, 1, (Value[]){ir_operate(x, IR_SUB, shift)});
}

/* Leaves the thread's scores in `found`, and returns the row's greatest. */
static Value score(Builder *b, const Softmax *s, Value found) {
    const Contraction *c = &s->work.scores;
    Expr queries = kernel_count(b->kernel, c->rows);
    Value greatest = let(b, s->never->type, "greatest", s->before);
    Value trip = gpu_open_unrolled(b, "trip", s->share), own = ir_element(found, trip);
    Value column = gpu_let(b, "column", ir_scale_add(trip, s->group_size, s->member));
    assign(b, own, s->never);
    Expr query = gpu_define_index(b, GPU_ROW, queries, ir_add(s->scores.first_row, s->row));
    Expr key = gpu_define_index(b, GPU_COLUMN, s->keys, ir_add(s->scores.first_column, column));
    leave_if(b, STATEMENT_CONTINUE,
             ir_operate(ir_operate(index_variable(b, GPU_ROW), IR_GE, index_of(b, queries)), IR_OR,
                        ir_operate(index_variable(b, GPU_COLUMN), IR_GE, index_of(b, s->keys))));
    b->scope->defines |= VARIABLE(GPU_ITEM) | ALL_KERNEL_VARIABLES;
    const Point *at =
        gpu_place(b, gpu_place(b, s->scores.batch, c->rows, query, 1), c->columns, key, 1);
    Value product;
    gpu_gather_results(b, &s->tiling.scores,
                       (Position){{s->row, column}, {number(b, 0), number(b, 0)}}, 0, 1, &product);
    remember_formula(b, c->products[0], at, product);
    assign(b, own, value_of(b, s->work.result.products[0]->operands[0], at));
    Total maximum = {greatest, OP_maximum, s->dtype};
    gpu_add_to(b, maximum, own);
    close_scopes(b, 1);
    gpu_fold(b, &maximum, 1, s->group_size, 1);
    return greatest;
}

static void put_weight(Builder *b, const Softmax *s, int offset, Value trip, Value weight) {
    Position at = {{s->row, s->member}, {number(b, 0), ir_times(trip, s->group_size)}};
    Value place = ir_add(gpu_shared(b, offset), gpu_offset_in(b, s->tiling.result.operands, at));
    assign(b, ir_dereference(weight->type, place), weight);
}

static void put_factor(Builder *b, const Softmax *s, Value factor) {
    open_if(b, 0, ir_operate_with(s->member, IR_EQ, 0));
    assign(b, ir_element(s->factors, s->row), factor);
    close_scopes(b, 1);
}

/* Puts the weights in shared memory, and each row's factor for the older sums. A matrix instruction
 * takes a weight as the sum of two 16-bit numbers, since the graph does not round it. */
static void weigh(Builder *b, const Softmax *s) {
    ValueType type = s->never->type;
    DType held = s->tiling.result.held[0];
    Value found = let(b, array_of(type, s->share), "found", NULL), greatest = score(b, s, found);
    Value shift = let(b, type, "shift",
                      ir_select(ir_operate(greatest, IR_EQ, s->never), number(b, 0), greatest));
    Value factor = let(b, type, "factor", exp_of_difference(s, s->before, shift));
    assign(b, s->before, greatest);
    assign(b, s->total, ir_operate(s->total, IR_MUL, factor));
    put_factor(b, s, factor);
    Value trip = gpu_open_unrolled(b, "trip", s->share);
    Value weight = let(b, type, "weight", exp_of_difference(s, ir_element(found, trip), shift));
    assign(b, s->total, ir_add(s->total, weight));
    Value rounded = let(b, memory_type(held, 1), "rounded", gpu_narrow(b, held, weight));
    put_weight(b, s, s->tiling.weights_at, trip, rounded);
    if (s->tiling.remainders_at) {
        Value rest = let(b, type, "rest", ir_operate(weight, IR_SUB, gpu_widen(b, held, rounded)));
        put_weight(b, s, s->tiling.remainders_at, trip, gpu_narrow(b, held, rest));
    }
    close_scopes(b, 1);
}

/* The block stops after the last key that its last query sees. */
static Value count_seen_keys(Builder *b, const Softmax *s) {
    const Formula *result = s->work.result.products[0];
    Variables rows = s->work.scores.rows;
    bool by_queries = rows == VARIABLE(ATTENTION_QUERY);
    Value seen = index_of(b, s->keys), end = ir_plus(s->scores.first_row, s->tiling.scores.rows);
    if (b->kernel->subject->at->attention.causal && by_queries)
        seen = ir_operate(seen, IR_MIN, end);
    seen = let(b, IR_TYPE(INDEX), "seen", seen);
    if (result->operand_count < 3)
        return seen;
    Expr queries = kernel_count(b->kernel, rows);
    Value all = index_of(b, queries);
    open_block(b, ALL_KERNEL_VARIABLES | VARIABLE(GPU_ITEM));
    Expr last = gpu_define_index(b, GPU_ROW, queries,
                                 ir_plus(by_queries ? ir_operate(end, IR_MIN, all) : all, -1));
    Value ends = value_of(b, result->operands[2], gpu_place(b, s->scores.batch, rows, last, 1));
    assign(b, seen, ir_operate(seen, IR_MIN, ir_cast(IR_TYPE(INDEX), ends)));
    close_scopes(b, 1);
    return seen;
}

static void attend_to_keys(Builder *b, Softmax *s, Value seen) {
    int keys = s->tiling.scores.columns;
    Value stage = number(b, s->tiling.weights_at), first_key = s->scores.first_column;
    Loader values = gpu_loader(b, &s->result, 1);
    open_loop(b, first_key, number(b, 0), seen, keys, UNROLL_NEVER);
    gpu_loader_declare(b, &values);
    gpu_loader_fetch(b, &values, ir_div(first_key, keys),
                     expr_is(expr_mod(s->keys, fixed(keys)), 0), stage);
    Pipeline pipeline = gpu_start_pipeline(b, &s->scores);
    gpu_run_pipeline(b, &pipeline, "scores");
    gpu_loader_deposit(b, &values, stage);
    gpu_spill_sums(b, &s->scores, number(b, 0));
    if (values.direct) {
        gpu_commit_copies(b);
        gpu_await_copies(b, 0);
    }
    gpu_barrier(b);
    weigh(b, s);
    gpu_barrier(b);
    OneSum at = gpu_open_sums(b, &s->result);
    assign(b, at.sum, ir_operate(at.sum, IR_MUL, ir_element(s->factors, at.row)));
    close_scopes(b, 3);
    gpu_multiply(b, &s->result, stage, 0);
    if (s->tiling.remainders_at)
        gpu_multiply(b, &s->result, stage, s->tiling.remainders_at - s->tiling.weights_at);
    gpu_barrier(b);
    close_scopes(b, 1);
}

void gpu_build_attention(Builder *b) {
    const GpuSchedule *schedule = b->gpu->schedule;
    Softmax s = {.work = gpu_find_attention(b->kernel)};
    bool suits = !gpu_tile_attention(b->device->gpu, b->kernel, schedule, &s.tiling);
    ensure(suits);
    gpu_take_shared(b, s.tiling.bytes);
    s.dtype = s.tiling.result.sum;
    s.never = constant(b, s.dtype, (Scalar){.real = -INFINITY});
    s.group_size = schedule->threads / schedule->rows;
    s.share = schedule->columns / s.group_size;
    s.keys = kernel_count(b->kernel, s.work.scores.columns);
    s.result = gpu_start_tile(b, &s.work.result, &s.tiling.result);
    s.scores = (Tile){&s.work.scores, &s.tiling.scores, s.result.batch, s.result.first_row,
                      .first_column = variable(b, IR_TYPE(INDEX), "first_key")};
    s.row = gpu_let(b, "row", ir_div(b->gpu->thread, s.group_size));
    s.member = gpu_let(b, "member", ir_mod(b->gpu->thread, s.group_size));
    s.factors = gpu_shared_array(b, "factors", s.dtype, s.tiling.factors_at);
    s.before = let(b, s.never->type, "before", s.never);
    s.total = let(b, s.never->type, "total", number(b, 0));
    gpu_start_sums(b, &s.result, "sums");
    Value seen = count_seen_keys(b, &s);
    attend_to_keys(b, &s, seen);
    gpu_fold(b, &(Total){s.total, OP_add, s.dtype}, 1, s.group_size, 1);
    /* A row that sees no key has sums of 0, which an infinite factor makes NaN. */
    Value stays_zero = ir_operate_with(s.total, IR_EQ, 0), one = number(b, 1);
    if (!b->kernel->subject->at->attention.zero_empty)
        stays_zero = ir_operate(stays_zero, IR_AND, ir_operate_with(seen, IR_EQ, 0));
    put_factor(b, &s, ir_select(stays_zero, one, ir_operate(one, IR_DIV, s.total)));
    Epilogue epilogue = gpu_start_epilogue(b, &s.result, false);
    gpu_finish_tile(b, &epilogue, s.factors);
}
