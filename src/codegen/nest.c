/* Builds a kernel's function: the loop over tasks, the schedule's levels, and the tiles inside. */
#include "codegen/codegen.h"

#include "base/integer.h"
#include "codegen/coder.h"

extern const char prelude_vectors[], prelude_memory[], prelude_functions[],
    prelude_wide_functions[], prelude_dots[];

/* The tile that the open scopes have arrived at. */
typedef struct {
    Expr row, column; /* its first */
    int rows, vectors;
    Expr last_lanes; /* how many are active in its last vector */
} Tile;

static void place_row(const Coder *coder, Expr row, Point *point) {
    const Kernel *kernel = coder->kernel;
    Variables left = coder->schedule->row_axes;
    if (coder->schedule->ending == ROWS_CLAMPED)
        row = expr_min(row, expr_plus(kernel_count(kernel, left), -1));
    for (int axis = KERNEL_VARIABLES - 1; axis >= 0; axis--) {
        if (!(left & VARIABLE(axis)))
            continue;
        left &= ~VARIABLE(axis);
        point->values[axis] = left ? expr_mod(row, kernel->extents[axis]) : row;
        row = expr_div(row, kernel->extents[axis]);
    }
}

static void build_sort(Coder *coder, const Store *store, const Point *point) {
    const Access *keys = &store->value->access;
    const char *from = address_of(coder, keys->buffer, at_point(keys->offset, point));
    const char *to = address_of(coder, store->access.buffer, at_point(store->access.offset, point));
    emit(coder, "sort_%s(%s, %s, %s, %d);", register_type(keys->buffer->dtype), to, from,
         spell(coder, coder->kernel->length), coder->kernel->descending);
}

static void prefetch_epilogue(Coder *coder, const Point *point) {
    const Kernel *kernel = coder->kernel;
    FOR_EACH (item, kernel->formulas) {
        const Formula *load = *item;
        if (load->kind == FORMULA_LOAD && !(load->variables & ~kernel->axes) &&
            (load->variables & coder->schedule->row_axes))
            prefetch_access(coder, &load->access, point);
    }
}

/* Another core may hold the lines that a tile will write. Asking for them before its sums hides
 * the wait, which would otherwise hold up the next tile behind the stores. */
static void claim_results(Coder *coder, const Point *point, int column) {
    FOR_EACH (store, coder->kernel->stores) {
        const Access *access = &(*store)->access;
        if (column * dtype_info[access->buffer->dtype].bytes % CACHE_LINE_BYTES == 0)
            claim_access(coder, access, point);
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
static void build_stores(Coder *coder, const Point *point) {
    FOR_EACH (store, coder->kernel->stores)
        if (coder->kernel->overwrites)
            value_of(coder, stored_value(*store), point);
    FOR_EACH (store, coder->kernel->stores)
        store_value(coder, &(*store)->access, value_of(coder, stored_value(*store), point), point);
}

static void build_tile(Coder *coder, const Tile *tile) {
    const Kernel *kernel = coder->kernel;
    int axis = coder->schedule->lane_axis, lanes = coder->device->lanes,
        count = tile->rows * tile->vectors;
    Point *points = NEW_ARRAY(coder->arena, Point, count);
    for (int i = 0; i < count; i++) {
        int vector = i % tile->vectors;
        for (int id = 0; id < kernel->variable_count; id++)
            points[i].values[id] = expr_variable(coder->pool, id, kernel->extents[id]);
        place_row(coder, expr_plus(tile->row, i / tile->vectors), &points[i]);
        points[i].active = vector == tile->vectors - 1 ? tile->last_lanes : fixed(lanes);
        if (axis != NO_AXIS)
            points[i].values[axis] =
                expr_add(expr_plus(tile->column, (int64_t)vector * lanes), lane_variable(coder));
    }
    scope_open(coder, VARIABLE(VARIABLE_LANE), "{");
    if (kernel->kind == KERNEL_SORT) {
        build_sort(coder, kernel->stores.items[0], &points[0]);
    } else if (kernel->kind == KERNEL_SCAN) {
        scan_point(coder, kernel->stores.items[0], &points[0]);
    } else {
        for (int i = 0; i < count && coder->schedule->prefetches_epilogue; i++)
            prefetch_epilogue(coder, &points[i]);
        for (int i = 0; i < count && kernel->panel_width; i++)
            claim_results(coder, &points[i], i % tile->vectors * lanes);
        FOR_EACH (formula, kernel->formulas)
            if (coder->schedule->transposes && count == lanes && (*formula)->kind == FORMULA_LOAD)
                load_square(coder, *formula, points);
        reduce_tile(coder, points, count);
        for (int i = 0; i < count; i++)
            build_stores(coder, &points[i]);
    }
    scope_close(coder);
}

static void build_level(Coder *coder, int level, Tile tile);

/* Names the place that a run and a member of it come to, and skips it if it is past the end. */
static void join_digits(Coder *coder, const char *name, LevelKind outer, int run,
                        const char *member, Expr per_run, Expr total) {
    Expr runs = fixed(1);
    for (int i = 0; i < coder->schedule->level_count; i++)
        runs = coder->schedule->levels[i].kind == outer ? coder->schedule->levels[i].count : runs;
    if (expr_is(runs, 1))
        emit(coder, "const i64 %s = %s;", name, member);
    else
        emit(coder, "const i64 %s = i%d * (%s) + %s;", name, run, spell(coder, per_run), member);
    if (!expr_same(expr_mul(runs, per_run), total))
        emit(coder, "if (%s >= %s) continue;", name, spell(coder, total));
}

static void build_rows_from(Coder *coder, int level, Tile tile, int rows, const char *first) {
    Expr count = kernel_count(coder->kernel, coder->schedule->row_axes);
    Expr starts = coder->schedule->ending == ROWS_CLAMPED ? count : expr_plus(count, 1 - rows);
    emit(coder, "const i64 i%d = %s;", VARIABLE_ROW, first);
    tile.rows = rows;
    tile.row = expr_variable(coder->pool, VARIABLE_ROW, starts);
    build_level(coder, level + 1, tile);
    scope_close(coder);
}

static void build_rows(Coder *coder, int level, Tile tile) {
    const Schedule *schedule = coder->schedule;
    Expr count = kernel_count(coder->kernel, schedule->row_axes);
    int rows = schedule->rows;
    join_digits(coder, "tile", LEVEL_BLOCK, VARIABLE_BLOCK,
                string_format(coder->arena, "i%d", VARIABLE_TILE), schedule->tiles_per_block,
                schedule->row_tiles);
    const char *first = string_format(coder->arena, "tile * %d", rows);
    if (schedule->ending == ROWS_MIXED) {
        const char *tall = spell(coder, expr_sub(count, expr_times(schedule->row_tiles, rows - 1)));
        scope_open(coder, VARIABLE(VARIABLE_ROW), "if (tile >= %s) {", tall);
        build_rows_from(coder, level, tile, rows - 1,
                        string_format(coder->arena, "tile * %d + %s", rows - 1, tall));
        scope_open(coder, VARIABLE(VARIABLE_ROW), "if (tile < %s) {", tall);
    } else {
        if (schedule->ending == ROWS_SHIFTED &&
            !expr_same(expr_times(schedule->row_tiles, rows), count))
            first = string_format(coder->arena, "minimum_i64(%s, %s)", first,
                                  spell(coder, expr_plus(count, -rows)));
        scope_open(coder, VARIABLE(VARIABLE_ROW), "{");
    }
    build_rows_from(coder, level, tile, rows, first);
}

/* A last step of unknown width goes a vector at a time, so that none lies wholly past the end. */
static void build_last_step(Coder *coder, int level, Tile tile, Expr left) {
    Expr lanes = fixed(coder->device->lanes), vectors = expr_ceil_div(left, lanes);
    if (expr_is_fixed(left)) {
        tile.vectors = (int)vectors.constant;
        tile.last_lanes = expr_sub(left, expr_mul(expr_plus(vectors, -1), lanes));
        build_level(coder, level + 1, tile);
        return;
    }
    Expr at =
        expr_mul(expr_variable(coder->pool, VARIABLE_PART, fixed(coder->schedule->vectors)), lanes);
    scope_open_loop(coder, VARIABLE_PART, vectors);
    tile.vectors = 1;
    tile.column = expr_add(tile.column, at);
    tile.last_lanes = expr_min(expr_sub(left, at), lanes);
    build_level(coder, level + 1, tile);
    scope_close(coder);
}

static void build_steps(Coder *coder, int level, Tile tile) {
    const Schedule *schedule = coder->schedule;
    Expr extent = coder->kernel->extents[schedule->lane_axis];
    Expr width = fixed((int64_t)schedule->vectors * coder->device->lanes),
         whole = expr_div(extent, width);
    Expr left = expr_mod(extent, width);
    const char *step = string_format(coder->arena, "i%d", VARIABLE_STEP);
    const char *counter = "step";
    if (schedule->alternates) {
        const char *share = spell(coder, expr_div(schedule->steps, fixed(schedule->alternates)));
        counter =
            string_format(coder->arena, "(i%d & 1 ? step + (%s) - 1 - step %% (%s) * 2 : step)",
                          VARIABLE_ITERATION, share, share);
    }
    join_digits(coder, step, LEVEL_CHUNK, VARIABLE_CHUNK, counter, schedule->steps_per_chunk,
                schedule->steps);
    if (!expr_is(whole, 0)) {
        if (expr_is(left, 0))
            scope_open(coder, VARIABLE(VARIABLE_STEP), "{");
        else
            scope_open(coder, VARIABLE(VARIABLE_STEP), "if (%s < %s) {", step, spell(coder, whole));
        tile.vectors = schedule->vectors;
        tile.column = expr_mul(expr_variable(coder->pool, VARIABLE_STEP, whole), width);
        build_level(coder, level + 1, tile);
        scope_close(coder);
    }
    if (!expr_is(left, 0)) {
        scope_open(coder, VARIABLE(VARIABLE_STEP), "if (%s == %s) {", step, spell(coder, whole));
        tile.column = expr_mul(whole, width);
        build_last_step(coder, level, tile, left);
        scope_close(coder);
    }
}

static const char *counter_of(Coder *coder, const Level *level) {
    static const int variables[] = {[LEVEL_BLOCK] = VARIABLE_BLOCK,
                                    [LEVEL_TILE] = VARIABLE_TILE,
                                    [LEVEL_CHUNK] = VARIABLE_CHUNK};
    if (level->kind == LEVEL_STEP)
        return "step";
    return string_format(coder->arena, "i%d",
                         level->kind == LEVEL_AXIS ? level->axis : variables[level->kind]);
}

static void build_level(Coder *coder, int index, Tile tile) {
    const Schedule *schedule = coder->schedule;
    if (index == schedule->level_count) {
        build_tile(coder, &tile);
        return;
    }
    const Level *level = &schedule->levels[index];
    const char *counter = counter_of(coder, level);
    Variables defines = level->kind == LEVEL_AXIS ? VARIABLE(level->axis) : 0;
    if (index < schedule->task_levels)
        scope_open(coder, defines, "{");
    else
        scope_open(coder, defines, "for (i64 %s = 0; %s < %s; %s++) {", counter, counter,
                   spell(coder, level->count), counter);
    if (level->kind == LEVEL_TILE)
        build_rows(coder, index, tile);
    else if (level->kind == LEVEL_STEP)
        build_steps(coder, index, tile);
    else
        build_level(coder, index + 1, tile);
    scope_close(coder);
}

static void build_tasks(Coder *coder) {
    const Schedule *schedule = coder->schedule;
    scope_open(coder, 0, "for (i64 task = begin; task < end; task++) {");
    emit(coder, "u64 rest = task;");
    for (int i = schedule->task_levels - 1; i >= 0; i--) {
        const char *counter = counter_of(coder, &schedule->levels[i]);
        const char *count = spell(coder, schedule->levels[i].count);
        if (i)
            emit(coder, "const i64 %s = rest %% (%s); rest /= %s;", counter, count, count);
        else
            emit(coder, "const i64 %s = rest;", counter);
    }
    build_level(coder, 0,
                (Tile){.rows = 1, .vectors = 1, .last_lanes = fixed(coder->device->lanes)});
    scope_close(coder);
}

static int count_lookups(const Kernel *kernel) {
    int64_t most = kernel->stores.items[0]->access.lookup_count;
    FOR_EACH (formula, kernel->formulas)
        most = max_int(most, (*formula)->access.lookup_count);
    return (int)most;
}

char *codegen_kernel(Arena *arena, ExprPool *pool, const Device *device, const Kernel *kernel,
                     const Schedule *schedule) {
    Arena *scratch = arena_create(arena);
    Scope body = {.depth = 1, .text = text_start(scratch), .known = map_start(scratch)};
    Coder coder = {scratch, pool, device, kernel, schedule, .scope = &body};
    for (int i = 0; i < kernel->buffers.count; i++)
        emit(&coder, "%s *const b%d = buffers[%d];", memory_type(kernel->buffers.items[i]->dtype),
             i, i);
    for (int i = 0; i < count_lookups(kernel); i++)
        emit(&coder, "i64 i%d;", VARIABLE_LOOKUP + i);
    build_tasks(&coder);
    if (coder.streams)
        emit(&coder, "finish_streams();");

    Text text = text_start(scratch);
    text_add(&text,
             "void KERNEL(void *const *buffers, const i64 *sizes, i64 i%d, i64 begin, i64 end, i64 "
             "*fault) {\n",
             VARIABLE_ITERATION);
    FOR_EACH (symbol, coder.symbols)
        text_add(&text, "  const i64 s%d = sizes[%d];\n", *symbol, *symbol);
    text_add(&text, "%s}\n", body.text.chars);
    char *source = string_copy(arena, text.chars);
    arena_free(scratch);
    return source;
}

char *codegen_prelude(Arena *arena, const Device *device) {
    return string_format(
        arena, "#define LANES %d\n#define INT8_DEPTH %d\n#define BF16_DEPTH %d\n%s%s%s%s%s",
        device->lanes, device->int8_depth, device->bf16_depth, prelude_vectors, prelude_memory,
        prelude_functions, prelude_wide_functions, prelude_dots);
}
