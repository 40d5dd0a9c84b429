/* A tile's results go through shared memory. That adds the slices and a cluster's blocks, lets
 * neighbouring threads store neighbouring elements whatever the instruction's layout, and builds
 * the epilogue once. */
#include "codegen/gpu/gemm.h"

#include "base/integer.h"

/* Registers for what has been loaded ahead, and statements in a batch of runs. */
enum { MOST_LOADED = 32, MOST_STATEMENTS = 320 };

static int count_passes(const Tiling *t) {
    return t->row_fragments / t->pass_fragments;
}

static int count_trips(const Builder *b, const Epilogue *e) {
    return (int)ceil_div(e->runs, b->gpu->schedule->threads);
}

/* A thread past the end loads the last element, which another thread must not be writing. */
bool gpu_can_load_ahead(const Builder *b, const Formula *load) {
    return load->kind == FORMULA_LOAD && !load->access.lookup_count &&
           !(load->variables & ~b->kernel->axes) && !kernel_unmentioned_variables(b->kernel) &&
           buffer_pointer(b, load->access.buffer)->type.read_only;
}

/* Declares one side's index. Past the end it is the last if it `stays`, and else is skipped. */
static const Point *place_side(Builder *b, const Point *outer, int id, Variables side, int lines,
                               int width, Value index, bool stays) {
    Expr count = kernel_count(b->kernel, side), runs = expr_div(count, fixed(width));
    bool is_whole = expr_is(expr_mod(count, fixed(lines)), 0);
    index = ir_div(index, width);
    if (stays && !is_whole)
        index = ir_operate(index, IR_MIN, index_of(b, expr_plus(runs, -1)));
    Expr run = gpu_define_index(b, id, runs, index);
    if (!stays && !is_whole)
        skip_from(b, index_variable(b, id), index_of(b, runs));
    return gpu_place(b, outer, side, run, width);
}

typedef struct {
    Value trip, row; /* the row is in the tile */
    Position position;
    const Point *points;
} Run;

/* Opens a loop over a batch of the thread's runs. */
static Run open_batch(Builder *b, const Epilogue *e, Value pass, Value batch, bool stays) {
    const Tile *tile = e->tile;
    const Tiling *t = tile->tiling;
    int threads = b->gpu->schedule->threads, down = t->results.is_across ? e->width : 1;
    Run run = {.trip = gpu_open_unrolled(b, "trip", e->batch)};
    if (!stays && e->runs < threads)
        skip_from(b, b->gpu->thread, number(b, e->runs));
    Value own = ir_scale_add(batch, (int64_t)e->batch * threads,
                             ir_mod(b->gpu->thread, min_int(threads, e->runs)));
    if (t->cluster > 1)
        own = ir_scale_add(index_variable(b, GPU_SPLIT), e->runs, own);
    own = let(b, IR_TYPE(U32), "at", own);
    run.position = (Position){gpu_spot_of_run(&t->results, own, e->width),
                              gpu_spot_of_run(&t->results, ir_times(run.trip, threads), e->width)};
    run.row = gpu_let(b, "row",
                      ir_scale_add(pass, tiling_pass_rows(t),
                                   ir_add(run.position.own.line, run.position.fixed.line)));
    Value column = gpu_let(b, "column", ir_add(run.position.own.k, run.position.fixed.k));
    run.points = place_side(b, tile->batch, GPU_ROW, tile->contraction->rows, t->rows, down,
                            ir_add(tile->first_row, run.row), stays);
    run.points = place_side(b, run.points, GPU_COLUMN, tile->contraction->columns, t->columns,
                            e->width / down, ir_add(tile->first_column, column), stays);
    b->scope->defines |= VARIABLE(GPU_ITEM);
    return run;
}

static Value loaded_element(const Epilogue *e, int load, const Run *run, int place) {
    return ir_element_at(ir_element(e->loaded[load], run->trip), place);
}

static void load_batch(Builder *b, const Epilogue *e, Value pass, Value batch) {
    if (!e->loads.count)
        return;
    for (int i = 0; i < e->loads.count; i++)
        declare(b, e->loaded[i], NULL);
    Run run = open_batch(b, e, pass, batch, true);
    for (int i = 0; i < e->loads.count; i++)
        for (int place = 0; place < e->width; place++)
            assign(b, loaded_element(e, i, &run, place),
                   value_of(b, e->loads.items[i], &run.points[place]));
    close_scopes(b, 1);
}

Epilogue gpu_start_epilogue(Builder *b, const Tile *tile, bool may_load) {
    const Contraction *c = tile->contraction;
    const Tiling *t = tile->tiling;
    const GpuSchedule *schedule = b->gpu->schedule;
    int results = t->results.lines * t->results.depth / t->cluster;
    int64_t most = min_int(min_int(schedule->vector, min_int(t->results.grain, ACCESS_BYTES) /
                                                         dtype_info[t->sum].bytes),
                           min_int(layout_inner(&t->results), results / schedule->threads));
    Epilogue e = {tile,
                  .width = gpu_run_width(b->kernel, t->results.is_across ? c->rows : c->columns,
                                         (int)max_int(most, 1))};
    e.runs = results / e.width;
    FOR_EACH (formula, b->kernel->formulas)
        if (gpu_can_load_ahead(b, *formula) && (e.loads.count + 1) * e.width <= MOST_LOADED)
            PUSH(b->arena, e.loads, *formula);
    int statements = b->kernel->formulas.count * e.width + t->cluster * t->slices * t->parts;
    e.batch = count_trips(b, &e);
    while (e.batch > 1 && (e.batch * e.width * e.loads.count > MOST_LOADED ||
                           e.batch * statements > MOST_STATEMENTS))
        e.batch /= 2;
    e.loaded = NEW_ARRAY(b->arena, Value, e.loads.count);
    for (int i = 0; i < e.loads.count; i++) {
        ValueType run = array_of(register_type(e.loads.items[i]->dtype, false), e.width);
        e.loaded[i] = fresh_variable(b, array_of(run, e.batch), "loaded");
    }
    e.is_loaded = may_load && count_passes(t) == 1 && e.batch == count_trips(b, &e);
    if (e.is_loaded)
        load_batch(b, &e, number(b, 0), number(b, 0));
    return e;
}

static void store_batch(Builder *b, const Epilogue *e, Value pass, Value batch) {
    const Tiling *t = e->tile->tiling;
    Run run = open_batch(b, e, pass, batch, false);
    for (int i = 0; i < e->loads.count; i++)
        for (int place = 0; place < e->width; place++)
            remember_formula(b, e->loads.items[i], &run.points[place],
                             loaded_element(e, i, &run, place));
    for (int part = 0; part < t->parts; part++) {
        Value results[ACCESS_BYTES];
        gpu_gather_results(b, t, run.position, part, e->width, results);
        for (int i = 0; i < e->width; i++)
            remember_formula(b, e->tile->contraction->products[part], &run.points[i], results[i]);
    }
    gpu_store(b, run.points);
    close_scopes(b, 1);
}

static Value open_count(Builder *b, const char *name, int count) {
    return open_loop(b, variable(b, IR_TYPE(I32), name), number(b, 0), number(b, count), 1,
                     count > 1 ? UNROLL_NEVER : UNROLL_FULLY);
}

void gpu_finish_tile(Builder *b, const Epilogue *e) {
    const Tiling *t = e->tile->tiling;
    Value pass = open_count(b, "pass", count_passes(t));
    gpu_spill_sums(b, e->tile, pass);
    if (t->cluster > 1)
        PERFORM(b, "sync_cluster", ANY_DTYPE, NULL);
    else
        gpu_barrier(b);
    Value batch = open_count(b, "batch", count_trips(b, e) / e->batch);
    if (!e->is_loaded)
        load_batch(b, e, pass, batch);
    store_batch(b, e, pass, batch);
    close_scopes(b, 1);
    /* No block may overwrite its sums, or leave, while another still reads them. */
    if (t->cluster > 1)
        PERFORM(b, count_passes(t) > 1 ? "sync_cluster" : "await_cluster", ANY_DTYPE, NULL);
    else if (count_passes(t) > 1)
        gpu_barrier(b);
    close_scopes(b, 1);
}
