/* Builds a contraction as a tiled GEMM. A convolution is an implicit one: its rows are pixels and
 * its depth the taps and channels, so no window is ever copied but into shared memory. */
#include "codegen/gpu/gemm.h"

enum { BAND_TILES = 8 };

static Expr count_tiles(const Builder *b, Variables side, int lines) {
    return expr_ceil_div(kernel_count(b->kernel, side), fixed(lines));
}

static Value let_first(Builder *b, const char *name, Value tile, int lines) {
    return let(b, IR_TYPE(INDEX), name, ir_times(ir_cast(IR_TYPE(INDEX), tile), lines));
}

/* The blocks that run at one time should cover a square, whose operands then stay in the cache. */
static int band_height(Expr down, Expr across) {
    int height = expr_hint(across) > 2 * (int64_t)BAND_TILES ? BAND_TILES : 1;
    while (!expr_is(expr_mod(down, fixed(height)), 0))
        height /= 2;
    return height;
}

Tile gpu_start_tile(Builder *b, const Contraction *c, const Tiling *t) {
    Expr down = count_tiles(b, c->rows, t->rows), across = count_tiles(b, c->columns, t->columns);
    Expr batch = kernel_count(b->kernel, c->batch);
    int splits = b->gpu->schedule->splits, height = band_height(down, across);
    b->gpu->blocks = expr_times(expr_mul(expr_mul(down, across), batch), splits);
    Value columns = ir_cast(IR_TYPE(U32), index_of(b, across));
    Value bands = ir_cast(IR_TYPE(U32), index_of(b, expr_div(down, fixed(height))));
    Value number = let(b, IR_TYPE(U32), "tile", ir_div(b->gpu->block, t->cluster));
    Value column = ir_div(number, height), band = ir_operate(column, IR_DIV, columns);
    Value row = ir_scale_add(ir_operate(band, IR_MOD, bands), height, ir_mod(number, height));
    Tile tile = {c, .tiling = t};
    tile.first_column =
        let_first(b, "first_column", ir_operate(column, IR_MOD, columns), t->columns);
    tile.first_row = let_first(b, "first_row", row, t->rows);
    Value layer = let(b, IR_TYPE(U32), "layer", ir_operate(band, IR_DIV, bands));
    if (splits > 1)
        gpu_define_index(b, GPU_SPLIT, fixed(splits),
                         ir_mod(t->cluster > 1 ? b->gpu->block : layer, splits));
    Expr item = gpu_define_index(b, GPU_ITEM, batch, ir_div(layer, splits / t->cluster));
    tile.batch = gpu_place(b, NULL, c->batch, item, 1);
    return tile;
}

void gpu_build_gemm(Builder *b) {
    Contraction contraction;
    Tiling tiling;
    bool suits = gpu_find_contraction(b->kernel, &contraction) &&
                 !gpu_tile(b->device->gpu, &contraction, b->gpu->schedule, &tiling);
    ensure(suits);
    gpu_take_shared(b, tiling_bytes(&tiling));
    Tile tile = gpu_start_tile(b, &contraction, &tiling);
    Pipeline pipeline = gpu_start_pipeline(b, &tile);
    Epilogue epilogue = gpu_start_epilogue(b, &tile, true);
    gpu_run_pipeline(b, &pipeline, "sums");
    gpu_finish_tile(b, &epilogue);
}
