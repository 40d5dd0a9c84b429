/* Builds a kernel's function: the loop over tasks, the schedule's levels, and the tiles inside. */
#include "codegen/cpu/function.h"

#include "base/integer.h"
#include "codegen/cpu/backend.h"

/* The tile that the open scopes have arrived at. */
typedef struct {
    Expr row, column; /* its first */
    int rows, vectors;
    Expr last_lanes; /* how many are active in its last vector */
} Tile;

static void open_counter(Builder *b, Variables defines, Value counter, Expr count) {
    open_loop(b, counter, number(b, 0), index_of(b, count), 1, UNROLL_DEFAULT);
    b->scope->defines = defines;
}

void open_counted_loop(Builder *b, int id, Expr count) {
    if (expr_is(count, 1))
        open_block(b, VARIABLE(id));
    else
        open_counter(b, VARIABLE(id), index_variable(b, id), count);
}

static void place_row(const Builder *b, Expr row, Point *point) {
    const Kernel *kernel = b->kernel;
    Variables left = b->cpu->schedule->row_axes;
    if (b->cpu->schedule->ending == ROWS_CLAMPED)
        row = expr_min(row, expr_plus(kernel_count(kernel, left), -1));
    for (int axis = KERNEL_VARIABLES - 1; axis >= 0; axis--) {
        if (!(left & VARIABLE(axis)))
            continue;
        left &= ~VARIABLE(axis);
        point->values[axis] = left ? expr_mod(row, kernel->extents[axis]) : row;
        row = expr_div(row, kernel->extents[axis]);
    }
}

static void build_sort(Builder *b, const Store *store, const Point *point) {
    const Access *keys = &store->value->access;
    Value from = address_of(b, keys->buffer, at_point(keys->offset, point));
    Value to = address_of(b, store->access.buffer, at_point(store->access.offset, point));
    PERFORM(b, "sort", keys->buffer->dtype, to, from, index_of(b, b->kernel->length),
            number(b, b->kernel->wanted), number(b, b->kernel->descending));
}

static void build_suppression(Builder *b, const Store *store) {
    const Access *table = &store->value->operands[0]->access;
    const Access *turns = &store->value->operands[1]->access;
    DType dtype = table->buffer->dtype;
    PERFORM(b, "suppress", dtype, address_of(b, store->access.buffer, store->access.offset),
            address_of(b, table->buffer, table->offset),
            address_of(b, turns->buffer, turns->offset), index_of(b, b->kernel->length),
            constant(b, dtype, (Scalar){.real = b->kernel->subject->at->threshold}));
}

static void prefetch_epilogue(Builder *b, const Point *point) {
    const Kernel *kernel = b->kernel;
    FOR_EACH (item, kernel->formulas) {
        const Formula *load = *item;
        if (load->kind == FORMULA_LOAD && !(load->variables & ~kernel->axes) &&
            (load->variables & b->cpu->schedule->row_axes))
            prefetch_access(b, &load->access, point);
    }
}

/* Another core may hold the lines that a tile will write. Asking for them before its sums hides
 * the wait, which would otherwise hold up the next tile behind the stores. */
static void claim_results(Builder *b, const Point *point, int column) {
    FOR_EACH (store, b->kernel->stores) {
        const Access *access = &(*store)->access;
        if (column * dtype_info[access->buffer->dtype].bytes % CACHE_LINE_BYTES == 0)
            claim_access(b, access, point);
    }
}

/* A store narrows its value, so a cast that only does the same is left out. */
static const Formula *stored_value(const Store *store) {
    const Formula *value = store->value;
    bool narrows = value->kind == FORMULA_APPLY && value->op == OP_cast && value->dtype != BOOL &&
                   value->dtype != BF16 &&
                   value->operands[0]->dtype == register_dtype(value->dtype);
    return narrows ? value->operands[0] : value;
}

/* Where a store may overwrite what another value reads, all the values come first. */
static void build_stores(Builder *b, const Point *point) {
    FOR_EACH (store, b->kernel->stores)
        if (b->kernel->overwrites)
            value_of(b, stored_value(*store), point);
    FOR_EACH (store, b->kernel->stores)
        store_value(b, &(*store)->access, value_of(b, stored_value(*store), point), point);
}

static void build_tile(Builder *b, const Tile *tile) {
    const Kernel *kernel = b->kernel;
    int axis = b->cpu->schedule->lane_axis, lanes = b->device->lanes,
        count = tile->rows * tile->vectors;
    Point *points = NEW_ARRAY(b->arena, Point, count);
    for (int i = 0; i < count; i++) {
        int vector = i % tile->vectors;
        for (int id = 0; id < kernel->variable_count; id++)
            points[i].values[id] = expr_variable(b->pool, id, kernel->extents[id]);
        place_row(b, expr_plus(tile->row, i / tile->vectors), &points[i]);
        points[i].active = vector == tile->vectors - 1 ? tile->last_lanes : fixed(lanes);
        if (axis != NO_AXIS)
            points[i].values[axis] =
                expr_add(expr_plus(tile->column, (int64_t)vector * lanes), lane_variable(b));
    }
    open_block(b, VARIABLE(VARIABLE_LANE));
    if (kernel->kind == KERNEL_SORT) {
        build_sort(b, kernel->stores.items[0], &points[0]);
    } else if (kernel->kind == KERNEL_SUPPRESS) {
        build_suppression(b, kernel->stores.items[0]);
    } else if (kernel->kind == KERNEL_SCAN) {
        scan_point(b, kernel->stores.items[0], &points[0]);
    } else {
        for (int i = 0; i < count && b->cpu->schedule->prefetches_epilogue; i++)
            prefetch_epilogue(b, &points[i]);
        if (b->cpu->schedule->prefetches_windows)
            prefetch_windows(b, &points[0]);
        for (int i = 0; i < count && kernel->panel_width; i++)
            claim_results(b, &points[i], i % tile->vectors * lanes);
        FOR_EACH (formula, kernel->formulas)
            if (b->cpu->schedule->transposes && count == lanes && (*formula)->kind == FORMULA_LOAD)
                load_square(b, *formula, points);
        reduce_tile(b, points, count);
        interleave_functions(b, points, count);
        for (int i = 0; i < count; i++)
            build_stores(b, &points[i]);
    }
    close_scopes(b, 1);
}

static void build_level(Builder *b, int level, Tile tile);

/* Names the place that a run and a member of it come to, and skips it if it is past the end. */
static void join_digits(Builder *b, Value place, LevelKind outer, int run, Value member,
                        Expr per_run, Expr total) {
    const Schedule *schedule = b->cpu->schedule;
    Expr runs = fixed(1);
    for (int i = 0; i < schedule->level_count; i++)
        runs = schedule->levels[i].kind == outer ? schedule->levels[i].count : runs;
    if (!expr_is(runs, 1))
        member = ir_add(ir_operate(index_variable(b, run), IR_MUL, index_of(b, per_run)), member);
    declare(b, place, member);
    if (!expr_same(expr_mul(runs, per_run), total))
        skip_from(b, place, index_of(b, total));
}

static void build_rows_from(Builder *b, int level, Tile tile, int rows, Value first) {
    Expr count = kernel_count(b->kernel, b->cpu->schedule->row_axes);
    RowEnding ending = b->cpu->schedule->ending;
    Expr starts =
        ending == ROWS_CLAMPED || ending == ROWS_SINGLY ? count : expr_plus(count, 1 - rows);
    declare(b, index_variable(b, VARIABLE_ROW), first);
    tile.rows = rows;
    tile.row = expr_variable(b->pool, VARIABLE_ROW, starts);
    build_level(b, level + 1, tile);
    close_scopes(b, 1);
}

static void build_rows(Builder *b, int level, Tile tile) {
    const Schedule *schedule = b->cpu->schedule;
    Expr count = kernel_count(b->kernel, schedule->row_axes);
    int rows = schedule->rows;
    Value place = variable(b, IR_TYPE(INDEX), "tile"), first = ir_times(place, rows);
    join_digits(b, place, LEVEL_BLOCK, VARIABLE_BLOCK, index_variable(b, VARIABLE_TILE),
                schedule->tiles_per_block, schedule->row_tiles);
    if (schedule->ending == ROWS_MIXED) {
        Value tall = index_of(b, expr_sub(count, expr_times(schedule->row_tiles, rows - 1)));
        open_if(b, VARIABLE(VARIABLE_ROW), ir_operate(place, IR_GE, tall));
        build_rows_from(b, level, tile, rows - 1, ir_scale_add(place, rows - 1, tall));
        open_if(b, VARIABLE(VARIABLE_ROW), ir_operate(place, IR_LT, tall));
    } else if (schedule->ending == ROWS_SINGLY) {
        Value whole = index_of(b, expr_div(count, fixed(rows))),
              row = variable(b, IR_TYPE(INDEX), "row");
        open_if(b, 0, ir_operate(place, IR_GE, whole));
        open_loop(b, row, first, index_of(b, count), 1, UNROLL_NEVER);
        b->scope->defines = VARIABLE(VARIABLE_ROW);
        build_rows_from(b, level, tile, 1, row);
        close_scopes(b, 1);
        open_if(b, VARIABLE(VARIABLE_ROW), ir_operate(place, IR_LT, whole));
    } else {
        if (schedule->ending == ROWS_SHIFTED &&
            !expr_same(expr_times(schedule->row_tiles, rows), count))
            first = ir_operate(first, IR_MIN, index_of(b, expr_plus(count, -rows)));
        open_block(b, VARIABLE(VARIABLE_ROW));
    }
    build_rows_from(b, level, tile, rows, first);
}

/* A last step of unknown width goes a vector at a time, so that none lies wholly past the end. */
static void build_last_step(Builder *b, int level, Tile tile, Expr left) {
    Expr lanes = fixed(b->device->lanes), vectors = expr_ceil_div(left, lanes);
    if (expr_is_fixed(left)) {
        tile.vectors = (int)vectors.constant;
        tile.last_lanes = expr_sub(left, expr_mul(expr_plus(vectors, -1), lanes));
        build_level(b, level + 1, tile);
        return;
    }
    /* A loop that is known to run once declares no counter. */
    Expr parts = expr_is(vectors, 1) ? vectors : fixed(b->cpu->schedule->vectors);
    Expr at = expr_mul(expr_variable(b->pool, VARIABLE_PART, parts), lanes);
    open_counted_loop(b, VARIABLE_PART, vectors);
    tile.vectors = 1;
    tile.column = expr_add(tile.column, at);
    tile.last_lanes = expr_min(expr_sub(left, at), lanes);
    build_level(b, level + 1, tile);
    close_scopes(b, 1);
}

static void build_steps(Builder *b, int level, Tile tile) {
    const Schedule *schedule = b->cpu->schedule;
    Expr extent = b->kernel->extents[schedule->lane_axis];
    Expr width = fixed((int64_t)schedule->vectors * b->device->lanes),
         whole = expr_div(extent, width);
    Expr left = expr_mod(extent, width);
    Value step = index_variable(b, VARIABLE_STEP), counter = variable(b, IR_TYPE(INDEX), "step");
    if (schedule->alternates) {
        Value share = index_of(b, expr_div(schedule->steps, fixed(schedule->alternates)));
        Value mirrored = ir_operate(ir_operate_with(ir_add(counter, share), IR_SUB, 1), IR_SUB,
                                    ir_times(ir_operate(counter, IR_MOD, share), 2));
        counter = ir_select(ir_operate_with(index_variable(b, VARIABLE_ITERATION), IR_BIT_AND, 1),
                            mirrored, counter);
    }
    join_digits(b, step, LEVEL_CHUNK, VARIABLE_CHUNK, counter, schedule->steps_per_chunk,
                schedule->steps);
    if (!expr_is(whole, 0)) {
        if (expr_is(left, 0))
            open_block(b, VARIABLE(VARIABLE_STEP));
        else
            open_if(b, VARIABLE(VARIABLE_STEP), ir_operate(step, IR_LT, index_of(b, whole)));
        tile.vectors = schedule->vectors;
        tile.column = expr_mul(expr_variable(b->pool, VARIABLE_STEP, whole), width);
        build_level(b, level + 1, tile);
        close_scopes(b, 1);
    }
    if (!expr_is(left, 0)) {
        open_if(b, VARIABLE(VARIABLE_STEP), ir_operate(step, IR_EQ, index_of(b, whole)));
        tile.column = expr_mul(whole, width);
        build_last_step(b, level, tile, left);
        close_scopes(b, 1);
    }
}

static Value counter_of(Builder *b, const Level *level) {
    static const int variables[] = {[LEVEL_BLOCK] = VARIABLE_BLOCK,
                                    [LEVEL_TILE] = VARIABLE_TILE,
                                    [LEVEL_CHUNK] = VARIABLE_CHUNK};
    if (level->kind == LEVEL_STEP)
        return variable(b, IR_TYPE(INDEX), "step");
    return index_variable(b, level->kind == LEVEL_AXIS ? level->axis : variables[level->kind]);
}

static void build_level(Builder *b, int index, Tile tile) {
    const Schedule *schedule = b->cpu->schedule;
    if (index == schedule->level_count) {
        build_tile(b, &tile);
        return;
    }
    const Level *level = &schedule->levels[index];
    Variables defines = level->kind == LEVEL_AXIS ? VARIABLE(level->axis) : 0;
    if (index < schedule->task_levels)
        open_block(b, defines);
    else
        open_counter(b, defines, counter_of(b, level), level->count);
    if (level->kind == LEVEL_TILE)
        build_rows(b, index, tile);
    else if (level->kind == LEVEL_STEP)
        build_steps(b, index, tile);
    else
        build_level(b, index + 1, tile);
    close_scopes(b, 1);
}

static void build_task(Builder *b, Value task) {
    const Schedule *schedule = b->cpu->schedule;
    Value rest = let(b, IR_TYPE(U64), "rest", task);
    for (int i = schedule->task_levels - 1; i >= 0; i--) {
        Value count = index_of(b, schedule->levels[i].count);
        declare(b, counter_of(b, &schedule->levels[i]), i ? ir_operate(rest, IR_MOD, count) : rest);
        if (i)
            assign(b, rest, ir_operate(rest, IR_DIV, count));
    }
    build_level(b, 0, (Tile){.rows = 1, .vectors = 1, .last_lanes = fixed(b->device->lanes)});
}

static void build_tasks(Builder *b) {
    ValueType index = IR_TYPE(INDEX);
    Value task = open_loop(b, variable(b, index, "task"), variable(b, index, "begin"),
                           variable(b, index, "end"), 1, UNROLL_DEFAULT);
    (b->kernel->kind == KERNEL_ATTENTION ? build_attention : build_task)(b, task);
    close_scopes(b, 1);
}

/* The compiler would load such an element again after every store, which might have changed it. A
 * tile with sums has no register to spare for it. */
static bool hoists_fixed_loads(const Kernel *kernel) {
    FOR_EACH (formula, kernel->formulas)
        if (is_reduction(*formula))
            return false;
    return kernel->kind == KERNEL_MAP && !kernel->overwrites;
}

const Function *cpu_function(Arena *arena, ExprPool *pool, const Device *device,
                             const Kernel *kernel, const Schedule *schedule) {
    static const Backend backend = {true, load_value, reduce_alone};
    CpuBuilder cpu = {.schedule = schedule};
    Builder b = builder_start(arena, pool, device, kernel, &backend);
    b.cpu = &cpu;
    b.hoists_fixed_loads = hoists_fixed_loads(kernel);
    for (int i = 0; i < kernel->buffers.count; i++)
        PUSH(arena, b.function->buffers, b.buffers[i]);
    build_tasks(&b);
    if (cpu.streams)
        PERFORM(&b, "finish_streams", ANY_DTYPE, NULL);
    const Symbol *symbols = kernel->subject->graph->symbols.items;
    if (b.function->symbols.count && symbols[b.function->symbols.items[0]].is_count)
        b.function->first_symbol = b.function->symbols.items[0];
    return b.function;
}
