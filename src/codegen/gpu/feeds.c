/* Brings a step of an operand into shared memory. Lines past the end repeat the last. */
#include "codegen/gpu/tiles.h"

#include "base/integer.h"

/* Of global memory, the least that a wave reads without waste. */
enum { SECTOR_BYTES = 32 };

Feed gpu_feed(Writer *w, const Tile *tile, int number) {
    const Contraction *c = tile->contraction;
    const Tiling *t = tile->tiling;
    Feed feed = {tile,
                 c->products[number ? number - 1 : 0]->operands[number > 0],
                 number ? c->columns : c->rows,
                 number ? tile->first_column : tile->first_row,
                 number ? t->columns : t->rows,
                 number ? (t->rows + (number - 1) * t->columns) * t->pitch : 0,
                 t->held[number > 0],
                 .runs = fresh_name(w->coder, 'q')};
    const Access *access = &feed.load->access;
    feed.along_depth = gpu_stride(access, c->depth) <= gpu_stride(access, feed.side);
    int most = (int)min_int(w->schedule->vector, feed.along_depth ? t->depth : feed.lines);
    feed.width = gpu_access_width(w->kernel, access, feed.along_depth ? c->depth : feed.side, most);
    feed.direct = feed.along_depth && gpu_copies_directly(w->gpu, feed.load, feed.held, feed.width);
    return feed;
}

static int count_runs(const Feed *feed) {
    return feed->lines * feed->tile->tiling->depth / feed->width;
}

static int count_turns(const Writer *w, const Feed *feed) {
    return (int)ceil_div(count_runs(feed), w->schedule->threads);
}

void gpu_feed_declare(Writer *w, const Feed *feed) {
    if (!feed->direct)
        emit(w->coder, "%s %s[%d];", gpu_run_type(w, feed->load->dtype, feed->width), feed->runs,
             count_turns(w, feed));
}

/* Opens a loop over the thread's runs. Of `line` and `k`, the one that a run goes along counts
 * runs. Runs along the side are dealt a sector at a time and then along the depth, so that their
 * elements go to different banks. */
static void open_turns(Writer *w, const Feed *feed) {
    int depth = feed->tile->tiling->depth, threads = w->schedule->threads;
    gpu_open_unrolled(w, "turn", count_turns(w, feed));
    emit(w->coder, "const u32 at = turn * %d + thread %% %d;", threads, threads);
    if (count_runs(feed) % threads)
        emit(w->coder, "if (at >= %d) continue;", count_runs(feed));
    if (feed->along_depth) {
        emit(w->coder, "const int line = at / %d, k = at %% %d;", depth / feed->width,
             depth / feed->width);
        return;
    }
    int near = (int)min_int(SECTOR_BYTES / (feed->width * dtype_info[feed->load->dtype].bytes),
                            feed->lines / feed->width);
    emit(w->coder, "const int line = at %% %d + at / %d * %d, k = at / %d %% %d;", near,
         near * depth, near, near, depth);
}

static const char *place_in_stage(Writer *w, const Feed *feed, const char *stage, int element) {
    int pitch = feed->tile->tiling->pitch, bytes = dtype_info[feed->held].bytes;
    return string_format(w->arena, "shared + %s + line * %d + k * %d + %d", stage,
                         feed->along_depth ? pitch : pitch * feed->width,
                         feed->along_depth ? bytes * feed->width : bytes,
                         feed->offset + element * (feed->along_depth ? bytes : pitch));
}

/* Returns the run's first point, and declares whether it `exists`. */
static const Point *find_run(Writer *w, const Feed *feed, const char *step, bool whole) {
    const Contraction *c = feed->tile->contraction;
    int along_side = feed->along_depth ? 1 : feed->width, along_depth = feed->width / along_side;
    Expr lines = expr_div(kernel_count(w->kernel, feed->side), fixed(along_side));
    const char *own = string_format(w->arena, "%s / %d + line", feed->first, along_side);
    if (!expr_is(expr_mod(lines, fixed(feed->lines / along_side)), 0))
        own =
            string_format(w->arena, "minimum_%s(%s, %s)", w->coder->narrow_indices ? "i32" : "i64",
                          own, gpu_spell(w, expr_plus(lines, -1)));
    Expr line = gpu_define_index(w, GPU_ROW, lines, "%s", own);
    Expr depth_runs = expr_div(kernel_count(w->kernel, c->depth), fixed(along_depth));
    Expr k = gpu_define_index(w, GPU_DEPTH, depth_runs, "(%s) * %d + k", step,
                              feed->tile->tiling->depth / along_depth);
    if (whole)
        emit(w->coder, "const int exists = 1;");
    else
        emit(w->coder, "const int exists = i%d < %s;", GPU_DEPTH, gpu_spell(w, depth_runs));
    Strand run = gpu_place(w, feed->tile->batch, feed->side, line, along_side);
    return gpu_place(w, (Strand){run.points, 1}, c->depth, k, along_depth).points;
}

/* What does not change from step to step stands apart, for the compiler to hoist. */
static const char *spell_in_two(Writer *w, Expr offset) {
    Expr moving = expr_part(offset, VARIABLE(GPU_DEPTH));
    return string_format(w->arena, "(%s) + (%s)", gpu_spell(w, expr_sub(offset, moving)),
                         gpu_spell(w, moving));
}

void gpu_feed_fetch(Writer *w, const Feed *feed, const char *step, bool whole, const char *stage) {
    Coder *coder = w->coder;
    const Access *access = &feed->load->access;
    const char *buffer = gpu_buffer_name(w, access->buffer);
    const char *type = gpu_run_type(w, feed->load->dtype, feed->width);
    open_turns(w, feed);
    const Point *point = find_run(w, feed, step, whole);
    const char *offset = spell_in_two(w, gpu_offset(access, point));
    emit(coder, "const int reads = exists & %s;", gpu_inside_border(w, access, point));
    if (feed->direct) {
        emit(coder, "copy_start(%s, %s + (reads ? %s : 0), reads);",
             place_in_stage(w, feed, stage, 0), buffer, offset);
    } else {
        emit(coder, "%s run = {0};", type);
        gpu_fill_border(w, feed->load, "if (exists) ", "run", feed->width);
        emit(coder, "if (reads) run = *(GLOBAL const %s *)(%s + (%s));", type, buffer, offset);
        emit(coder, "%s[turn] = run;", feed->runs);
    }
    scope_close(coder);
}

void gpu_feed_deposit(Writer *w, const Feed *feed, const char *stage) {
    if (feed->direct)
        return;
    Coder *coder = w->coder;
    DType dtype = feed->load->dtype;
    const char *run = string_format(w->arena, "%s[turn]", feed->runs);
    int width = (int)min_int(feed->along_depth ? feed->width : 1,
                             ACCESS_BYTES / dtype_info[feed->held].bytes);
    const char *type = gpu_run_type(w, feed->held, width);
    open_turns(w, feed);
    for (int first = 0; first < feed->width; first += width) {
        const char *piece = run;
        if (width < feed->width || dtype != feed->held) {
            piece = fresh_name(coder, 'r');
            emit(coder, "%s %s;", type, piece);
        }
        for (int i = 0; i < width && piece != run; i++) {
            const char *element = gpu_element(w, run, feed->width, first + i);
            emit(coder, "%s = %s;", gpu_element(w, piece, width, i),
                 dtype == feed->held ? element : gpu_widen(w, dtype, element));
        }
        emit(coder, "*(LOCAL %s *)(%s) = %s;", type, place_in_stage(w, feed, stage, first), piece);
    }
    scope_close(coder);
}
