/* Brings a step of an operand into shared memory. Lines past the end repeat the last. */
#include "codegen/gpu/tiles.h"

#include "base/integer.h"

/* Of global memory, the least that a wave reads without waste. */
enum { SECTOR_BYTES = 32 };

Feed gpu_feed(Writer *w, const Tile *tile, int number) {
    const Contraction *c = tile->contraction;
    const Tiling *t = tile->tiling;
    const Formula *operand = c->products[number ? number - 1 : 0]->operands[number > 0];
    Feed feed = {tile,
                 unrounded(operand),
                 number ? c->columns : c->rows,
                 number ? tile->first_column : tile->first_row,
                 number ? t->columns : t->rows,
                 number ? (t->rows + (number - 1) * t->columns) * t->pitch : 0,
                 operand->dtype,
                 t->held[number > 0],
                 .runs = fresh_name(w->coder, 'q')};
    const Access *access = &feed.load->access;
    feed.along_depth = gpu_stride(access, c->depth) <= gpu_stride(access, feed.side);
    int most = (int)min_int(w->schedule->vector, feed.along_depth ? t->depth : feed.lines);
    feed.width = gpu_access_width(w->kernel, access, feed.along_depth ? c->depth : feed.side, most);
    feed.direct = feed.along_depth && operand == feed.load &&
                  gpu_copies_directly(w->gpu, feed.load, feed.held, feed.width);
    return feed;
}

static int count_runs(const Feed *feed) {
    return feed->lines * feed->tile->tiling->depth / feed->width;
}

static int count_turns(const Writer *w, const Feed *feed) {
    return (int)ceil_div(count_runs(feed), w->schedule->threads);
}

/* Narrow elements wait in whole words, or each would take a register. Returns how many share one.
 */
static int packing_of(const Feed *feed) {
    int bytes = dtype_info[feed->load->dtype].bytes;
    return bytes < 4 && feed->width * bytes >= 4 ? 4 / bytes : 1;
}

static const char *waiting_type(Writer *w, const Feed *feed) {
    int packing = packing_of(feed);
    return gpu_run_type(w, packing > 1 ? I32 : feed->load->dtype, feed->width / packing);
}

static const char *waiting_element(Writer *w, const Feed *feed, const char *run, int lane) {
    int packing = packing_of(feed);
    const char *word = gpu_element(w, run, feed->width / packing, lane / packing);
    if (packing == 1)
        return word;
    return string_format(w->arena, "(%s)(%s >> %d)", memory_type(feed->load->dtype), word,
                         lane % packing * 32 / packing);
}

static void fill_with_border(Writer *w, const Feed *feed) {
    const char *outside = gpu_border_element(w, feed->load);
    int packing = packing_of(feed), words = feed->width / packing;
    if (outside && packing > 1)
        outside = string_format(
            w->arena, packing == 2 ? "(u16)%s * 0x10001u" : "(u8)%s * 0x1010101u", outside);
    for (int i = 0; i < words && outside; i++)
        emit(w->coder, "if (exists) %s = %s;", gpu_element(w, "run", words, i), outside);
}

void gpu_feed_declare(Writer *w, const Feed *feed) {
    if (!feed->direct)
        emit(w->coder, "%s %s[%d];", waiting_type(w, feed), feed->runs, count_turns(w, feed));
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
    const char *type = waiting_type(w, feed);
    open_turns(w, feed);
    const Point *point = find_run(w, feed, step, whole);
    const char *offset = spell_in_two(w, gpu_offset(access, point));
    emit(coder, "const int reads = exists & %s;", gpu_inside_border(w, access, point));
    if (feed->direct) {
        emit(coder, "copy_start(%s, %s + (reads ? %s : 0), reads);",
             place_in_stage(w, feed, stage, 0), buffer, offset);
    } else {
        emit(coder, "%s run = {0};", type);
        fill_with_border(w, feed);
        emit(coder, "if (reads) run = *(GLOBAL const %s *)(%s + (%s));", type, buffer, offset);
        emit(coder, "%s[turn] = run;", feed->runs);
    }
    scope_close(coder);
}

/* Stores `width` of the run's elements, which then adjoin, in the dtype that the tile holds. */
static void deposit_piece(Writer *w, const Feed *feed, const char *stage, int first, int width) {
    DType dtype = feed->operand;
    const char *type = gpu_run_type(w, feed->held, width), *piece = fresh_name(w->coder, 'r');
    emit(w->coder, "%s %s;", type, piece);
    for (int i = 0; i < width; i++) {
        const char *element = waiting_element(w, feed, "run", first + i);
        element = dtype == feed->load->dtype ? element : gpu_narrow(w, dtype, element);
        emit(w->coder, "%s = %s;", gpu_element(w, piece, width, i),
             dtype == feed->held ? element : gpu_widen(w, dtype, element));
    }
    emit(w->coder, "*(LOCAL %s *)(%s) = %s;", type, place_in_stage(w, feed, stage, first), piece);
}

void gpu_feed_deposit(Writer *w, const Feed *feed, const char *stage) {
    if (feed->direct)
        return;
    const char *type = waiting_type(w, feed);
    int width = (int)min_int(feed->along_depth ? feed->width : 1,
                             ACCESS_BYTES / dtype_info[feed->held].bytes);
    open_turns(w, feed);
    emit(w->coder, "const %s run = %s[turn];", type, feed->runs);
    if (width == feed->width && feed->load->dtype == feed->held && feed->operand == feed->held)
        emit(w->coder, "*(LOCAL %s *)(%s) = run;", type, place_in_stage(w, feed, stage, 0));
    else
        for (int first = 0; first < feed->width; first += width)
            deposit_piece(w, feed, stage, first, width);
    scope_close(w->coder);
}
