/* Brings a step of an operand into shared memory. Lines past the end repeat the last. */
#include "codegen/gpu/gemm.h"

#include "base/integer.h"

/* Of global memory, the least that a wave reads without waste. */
enum { SECTOR_BYTES = 32 };

/* One of a thread's runs, and where it starts. */
typedef struct {
    Value waiting;
    Position position;
    Value scale; /* or NULL */
} Run;

static int count_runs(const Loader *loader) {
    return loader->layout.lines * loader->layout.depth / loader->width;
}

/* Whether a run's elements adjoin in shared memory too. */
static bool keeps_runs(const Loader *loader) {
    return loader->along_depth != loader->layout.is_across;
}

/* Narrow elements wait in whole words, or each would take a register. Returns how many share one.
 */
static int packing_of(const Loader *loader) {
    int bytes = dtype_info[loader->load->dtype].bytes;
    return bytes < 4 && loader->width * bytes >= 4 ? 4 / bytes : 1;
}

void gpu_choose_runs(Builder *b, Loader *loader, int width) {
    const Formula *load = loader->load;
    loader->width = width;
    loader->direct = keeps_runs(loader) && loader->operand == load->dtype && !loader->scale &&
                     gpu_copies_directly(b->device->gpu, load, loader->layout.dtype, width);
    int packing = packing_of(loader);
    ValueType run = memory_type(packing > 1 ? I32 : load->dtype, width / packing);
    loader->runs = fresh_variable(
        b, array_of(run, (int)ceil_div(count_runs(loader), b->gpu->schedule->threads)), "q");
}

Loader gpu_loader(Builder *b, const Tile *tile, int which) {
    const Contraction *c = tile->contraction;
    const Tiling *t = tile->tiling;
    const GpuSchedule *schedule = b->gpu->schedule;
    const Formula *operand = c->products[which ? which - 1 : 0]->operands[which > 0];
    Loader loader = {tile,
                     unrounded(operand),
                     which ? c->columns : c->rows,
                     which ? tile->first_column : tile->first_row,
                     t->operands[which > 0],
                     .operand = operand->dtype};
    if (loader.load->kind == FORMULA_APPLY) {
        loader.scale = loader.load->operands[1];
        loader.load = loader.load->operands[0]->operands[0];
    }
    Layout *layout = &loader.layout;
    layout->offset += which ? (which - 1) * layout_bytes(layout) : 0;
    const Access *access = &loader.load->access;
    bool along_depth = gpu_stride(access, c->depth) <= gpu_stride(access, loader.side);
    int most = (int)min_int(schedule->vector, along_depth ? t->depth : layout->lines);
    if (loader.scale && (loader.scale->variables & (along_depth ? c->depth : loader.side)))
        most = 1;
    loader.along_depth = along_depth;
    gpu_choose_runs(
        b, &loader,
        gpu_access_width(b->kernel, access, along_depth ? c->depth : loader.side, most));
    if (loader.scale)
        loader.scales =
            fresh_variable(b, array_of(IR_TYPE(F32), loader.runs->type.extents[0]), "q");
    return loader;
}

static Value waiting_element(const Loader *loader, Value run, int place) {
    int packing = packing_of(loader);
    Value word = gpu_element(run, place / packing);
    if (packing == 1)
        return word;
    return ir_cast(memory_type(loader->load->dtype, 1),
                   ir_operate_with(word, IR_SHIFT_RIGHT, place % packing * 32 / packing));
}

static void fill_with_border(Builder *b, const Loader *loader, Value run, Value exists) {
    Value outside = gpu_border_element(b, loader->load);
    int packing = packing_of(loader);
    if (!outside)
        return;
    if (packing > 1)
        outside = ir_times(
            ir_cast(IR_TYPE(U32), ir_cast(packing == 2 ? IR_TYPE(U16) : IR_TYPE(U8), outside)),
            packing == 2 ? 0x10001 : 0x1010101);
    open_if(b, 0, exists);
    for (int i = 0; i < loader->width / packing; i++)
        assign(b, gpu_element(run, i), outside);
    close_scopes(b, 1);
}

void gpu_loader_declare(Builder *b, const Loader *loader) {
    if (!loader->direct)
        declare(b, loader->runs, NULL);
    if (loader->scale)
        declare(b, loader->scales, list_of(b, 0, NULL));
}

/* Runs that lie across the layout are dealt a sector at a time and then in the other direction, so
 * that their elements go to different banks. */
static Spot spot_of(const Loader *loader, Value run) {
    const Layout *l = &loader->layout;
    if (keeps_runs(loader))
        return gpu_spot_of_run(l, run, loader->width);
    int64_t near = min_int(SECTOR_BYTES / (loader->width * dtype_info[loader->load->dtype].bytes),
                           layout_outer(l) / loader->width);
    Value outer = ir_scale_add(ir_div(run, near * layout_inner(l)), near, ir_mod(run, near));
    Value inner = ir_mod(ir_div(run, near), layout_inner(l));
    outer = ir_times(outer, loader->width);
    return l->is_across ? (Spot){inner, outer} : (Spot){outer, inner};
}

/* Opens a loop over the thread's runs. */
static Run open_runs(Builder *b, const Loader *loader) {
    int threads = b->gpu->schedule->threads;
    Value trip = gpu_open_unrolled(b, "trip", loader->runs->type.extents[0]);
    if (count_runs(loader) < threads)
        skip_from(b, b->gpu->thread, number(b, count_runs(loader)));
    Spot own = spot_of(loader, ir_mod(b->gpu->thread, threads));
    own.line = gpu_let(b, "line", own.line);
    own.k = gpu_let(b, "k", own.k);
    return (Run){ir_element(loader->runs, trip),
                 {own, spot_of(loader, ir_times(trip, threads))},
                 loader->scale ? ir_element(loader->scales, trip) : NULL};
}

static Value place_in_stage(Builder *b, const Loader *loader, Run run, Value stage, int element) {
    Value *along = loader->along_depth ? &run.position.fixed.k : &run.position.fixed.line;
    *along = ir_plus(*along, element);
    return gpu_address_in(b, &loader->layout, ir_add(gpu_shared(b, loader->layout.offset), stage),
                          run.position);
}

/* Returns the run's first point, and whether it exists. */
static const Point *find_run(Builder *b, const Loader *loader, Run run, Value step, bool whole,
                             Value *exists) {
    const Contraction *c = loader->tile->contraction;
    Position at = run.position;
    int along_side = loader->along_depth ? 1 : loader->width;
    int along_depth = loader->width / along_side;
    Expr lines = expr_div(kernel_count(b->kernel, loader->side), fixed(along_side));
    Value own = ir_add(ir_div(loader->first, along_side),
                       ir_div(ir_add(at.own.line, at.fixed.line), along_side));
    if (!expr_is(expr_mod(lines, fixed(loader->layout.lines / along_side)), 0))
        own = ir_operate(own, IR_MIN, index_of(b, expr_plus(lines, -1)));
    Expr line = gpu_define_index(b, GPU_ROW, lines, own);
    Expr depth_runs = expr_div(kernel_count(b->kernel, c->depth), fixed(along_depth));
    Expr k = gpu_define_index(b, GPU_DEPTH, depth_runs,
                              ir_scale_add(step, loader->layout.depth / along_depth,
                                           ir_div(ir_add(at.own.k, at.fixed.k), along_depth)));
    *exists = gpu_let(b, "exists", whole ? number(b, 1) : gpu_is_below(b, GPU_DEPTH, depth_runs));
    const Point *first = gpu_place(b, loader->tile->batch, loader->side, line, along_side);
    return gpu_place(b, gpu_alone(b, first), c->depth, k, along_depth);
}

/* A copy can only fill with zeros, so the thread itself stores any other border. */
static void start_copy(Builder *b, const Loader *loader, Run run, Value stage, Value source,
                       Value exists, Value reads) {
    Value place = place_in_stage(b, loader, run, stage, 0);
    bool has_border = gpu_border_element(b, loader->load);
    if (has_border) {
        open_if(b, 0, ir_operate(reads, IR_NE, exists));
        Value border = let(b, run.waiting->type, "run", list_of(b, 0, NULL));
        fill_with_border(b, loader, border, exists);
        assign(b, ir_dereference(border->type, place), border);
        close_scopes(b, 1);
        open_if(b, 0, ir_operate(reads, IR_EQ, exists));
    }
    int bytes = loader->width * dtype_info[loader->load->dtype].bytes;
    PERFORM(b, bytes == ACCESS_BYTES ? "copy_start" : "COPY_PIECE", ANY_DTYPE, place, source, reads,
            bytes == ACCESS_BYTES ? NULL : number(b, bytes));
    close_scopes(b, has_border);
}

void gpu_loader_fetch(Builder *b, const Loader *loader, Value step, bool whole, Value stage) {
    const Access *access = &loader->load->access;
    Value buffer = buffer_pointer(b, access->buffer), exists;
    Run run = open_runs(b, loader);
    const Point *point = find_run(b, loader, run, step, whole, &exists);
    /* What does not change from step to step stands apart, for the compiler to hoist. */
    Expr all = offset_at(access, point), moving = expr_part(all, VARIABLE(GPU_DEPTH));
    Value offset = ir_add(index_of(b, expr_sub(all, moving)), index_of(b, moving));
    Value reads = gpu_let(b, "reads", gpu_inside_border(b, access, point, exists));
    if (loader->direct) {
        start_copy(b, loader, run, stage, ir_add(buffer, ir_select(reads, offset, number(b, 0))),
                   exists, reads);
    } else {
        Value fetched = let(b, run.waiting->type, "run", list_of(b, 0, NULL));
        fill_with_border(b, loader, fetched, exists);
        open_if(b, 0, reads);
        assign(b, fetched, ir_dereference(fetched->type, ir_add(buffer, offset)));
        close_scopes(b, 1);
        assign(b, run.waiting, fetched);
    }
    if (run.scale) {
        open_if(b, 0, exists);
        assign(b, run.scale, value_of(b, loader->scale, gpu_alone(b, point)));
        close_scopes(b, 1);
    }
    close_scopes(b, 1);
}

/* `width` of the run's elements, in the dtype that the tile holds. */
static Value converted_piece(Builder *b, const Loader *loader, Value run, Value scale, int first,
                             int width) {
    DType dtype = loader->operand;
    Value piece =
        declare(b, fresh_variable(b, memory_type(loader->layout.dtype, width), "r"), NULL);
    for (int i = 0; i < width; i++) {
        Value element = waiting_element(loader, run, first + i);
        element = scale ? ir_operate(scale, IR_MUL, element) : element;
        element = dtype == loader->load->dtype ? element : gpu_narrow(b, dtype, element);
        assign(b, gpu_element(piece, i),
               dtype == loader->layout.dtype ? element : gpu_widen(b, dtype, element));
    }
    return piece;
}

void gpu_loader_deposit(Builder *b, const Loader *loader, Value stage) {
    if (loader->direct)
        return;
    int width = (int)min_int(keeps_runs(loader) && !loader->layout.parting ? loader->width : 1,
                             ACCESS_BYTES / dtype_info[loader->layout.dtype].bytes);
    bool is_ready = width == loader->width && loader->load->dtype == loader->layout.dtype &&
                    loader->operand == loader->layout.dtype;
    Run run = open_runs(b, loader);
    Value fetched = let(b, run.waiting->type, "run", run.waiting);
    for (int first = 0; first < loader->width; first += width) {
        Value piece =
            is_ready ? fetched : converted_piece(b, loader, fetched, run.scale, first, width);
        assign(b, ir_dereference(piece->type, place_in_stage(b, loader, run, stage, first)), piece);
    }
    close_scopes(b, 1);
}

void gpu_commit_copies(Builder *b) {
    PERFORM(b, "copy_commit", ANY_DTYPE, NULL);
}

void gpu_await_copies(Builder *b, int groups) {
    PERFORM(b, "COPY_WAIT", ANY_DTYPE, number(b, groups));
}
