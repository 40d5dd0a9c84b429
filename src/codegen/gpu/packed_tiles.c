/* A packed product for a prompt, on the integer matrix instructions. The codes go through the ring
 * of stages as they are, with their scales, and are unpacked in registers. */
#include "codegen/gpu/gemm.h"
#include "codegen/gpu/packed.h"

#include "base/integer.h"

typedef struct {
    Tile tile; /* first, as the pipeline hands only that back */
    Packed packed;
    PackedTiling tiling;
} PackedTile;

/* Each operand has a depth of its own: so many codes, bytes or scales. */
static Loader loader_of(Builder *b, const PackedTile *p, const Formula *load, int side,
                        const Layout *layout, Variables in_chunk) {
    Tile *tile = arena_copy(b->arena, &p->tile, 1, sizeof *tile);
    Contraction *c = arena_copy(b->arena, tile->contraction, 1, sizeof *c);
    c->depth |= in_chunk;
    tile->contraction = c;
    Loader loader = {tile,
                     load,
                     side ? c->columns : c->rows,
                     side ? tile->first_column : tile->first_row,
                     *layout,
                     load->dtype,
                     .along_depth = !layout->is_across};
    int most = (int)min_int(b->gpu->schedule->vector, layout_inner(layout));
    /* The weights' scales lie in panels that are as wide as any access. */
    gpu_choose_runs(
        b, &loader,
        layout->is_across
            ? gpu_run_width(b->kernel, c->columns,
                            (int)min_int(most, ACCESS_BYTES / dtype_info[load->dtype].bytes))
            : gpu_access_width(b->kernel, &load->access, c->depth, most));
    /* Scales are few, so even a word of them is better copied than waited for. */
    loader.direct |= !in_chunk && b->device->gpu->copies_directly &&
                     loader.width * dtype_info[load->dtype].bytes >= 4;
    return loader;
}

/* A thread's words of so many bytes of a fragment's lines, the `turn`th that its slice takes. */
static void read_bytes(Builder *b, const PackedTile *p, Unit unit, int side, Value stage,
                       Value fragment, Value turn, int bytes, Value words) {
    Tiling t = *p->tile.tiling;
    /* A lane of AMD's takes adjoining bytes, which must not span the two halves of a chunk. */
    t.read_depth /= tiling_has(&t, MATRIX_MMA) ? 1 : 2;
    unit.slice = ir_times(unit.slice, t.operands[side].depth / t.slices / t.read_depth);
    t.slices = 1;
    for (int i = 0, reads = bytes / t.read_depth; i < reads; i++)
        gpu_read_fragment(b, &t, &unit, side, stage, fragment, ir_plus(ir_times(turn, reads), i),
                          ir_plus(words, i * gpu_fragment_words(&t, side)));
}

/* For each of a thread's fragments along one side, the scale of each of its sums. */
static Value read_scales(Builder *b, const PackedTile *p, int side, Value stage, Value chunk) {
    const Layout *l = side ? &p->tiling.scales : &p->tiling.input_scales;
    Tiling t = *p->tile.tiling;
    *(side ? &t.row_fragments : &t.column_fragments) = 1;
    Tile line = p->tile;
    line.tiling = &t;
    ValueType type = array_of(IR_TYPE(F32), t.fragment_sums);
    Value scales = let(b, array_of(type, t.row_fragments * t.column_fragments),
                       side ? "column_scales" : "row_scales", NULL);
    OneSum one = gpu_open_sums(b, &line);
    Position at = one.position;
    at = (Position){{side ? at.own.k : at.own.line, ir_times(one.slice, l->depth / t.slices)},
                    {side ? at.fixed.k : at.fixed.line, chunk}};
    Value place = ir_add(ir_add(gpu_shared(b, l->offset), stage), gpu_offset_in(b, l, at));
    Value own = ir_element(scales, side ? one.column_fragment : one.row_fragment);
    assign(b, ir_element(own, one.element),
           gpu_widen(b, l->dtype, ir_dereference(memory_type(l->dtype, 1), place)));
    close_scopes(b, 3);
    return scales;
}

/* The instruction adds to the bits of a float whose last place is worth one product, so nothing has
 * to be converted. Unpacked 4-bit codes are 16 times too large, and the float as much smaller. */
static float bias_of(const Packed *p) {
    return p->bits == 4 ? 0x1.8p19F : 0x1.8p23F;
}

/* Adds one fragment of a chunk's products, times their scales, of which the rows' may be NULL. */
static void add_fragment(Builder *b, const PackedTile *p, Value sums, Value left, Value right,
                         Value row_scales, Value column_scales) {
    int count = p->tile.tiling->fragment_sums;
    Scalar start = {.real = bias_of(&p->packed)};
    Value bias = constant(b, F32, (Scalar){.real = -start.real});
    Value exact = let(b, array_of(IR_TYPE(I32), count), "exact", NULL);
    assign(b, ir_element(exact, gpu_open_unrolled(b, "e", count)),
           CALL_FOR(b, IR_TYPE(U32), "u32_of_f32", ANY_DTYPE, constant(b, F32, start)));
    close_scopes(b, 1);
    gpu_multiply_fragments(b, p->tile.tiling, exact, left, right);
    Value e = gpu_open_unrolled(b, "e", count);
    Value sum = ir_element(sums, e), scale = ir_element(column_scales, e);
    Value term = CALL_FOR(b, IR_TYPE(F32), "f32_of_u32", ANY_DTYPE, ir_element(exact, e));
    if (row_scales && p->packed.scales->dtype == F16) { /* whose product with the bias is exact */
        term = multiply_add(F32, term, scale, combine(b, OP_mul, F32, bias, scale));
        scale = ir_element(row_scales, e);
    } else {
        term = combine(b, OP_add, F32, term, bias);
        scale = row_scales ? combine(b, OP_mul, F32, scale, ir_element(row_scales, e)) : scale;
    }
    assign(b, sum, multiply_add(F32, term, scale, sum));
    close_scopes(b, 1);
}

/* One of a pair of chunks, for each fragment of the columns. */
static Value unpack(Builder *b, const PackedTile *p, Value codes, Value which) {
    const Tiling *t = p->tile.tiling;
    int words = codes->type.extents[1] / 2;
    ValueType type = array_of(IR_TYPE(U32), gpu_fragment_words(t, 1));
    Value rights = let(b, array_of(type, t->column_fragments), "b", NULL);
    Value j = gpu_open_unrolled(b, "j", t->column_fragments), w = gpu_open_unrolled(b, "w", words);
    Value word = ir_element(ir_element(codes, j), ir_scale_add(which, words, w));
    for (int half = 0; half < 8 / p->packed.bits; half++)
        assign(b, ir_element(ir_element(rights, j), ir_plus(w, half * words)),
               p->packed.bits == 4 ? gpu_unpack_codes(b, word, half) : word);
    close_scopes(b, 2);
    return rights;
}

static void multiply(Builder *b, const Tile *tile, Value stage) {
    const PackedTile *p = (const PackedTile *)tile;
    const Tiling *t = p->tile.tiling;
    /* AMD's compiler would read all of an unrolled step ahead, and spill. */
    Value pair = open_loop(b, variable(b, IR_TYPE(I32), "pair"), number(b, 0),
                           number(b, t->depth / t->slices / TILED_CHUNK / 2), 1,
                           tiling_has(t, MATRIX_MMA) ? UNROLL_FULLY : UNROLL_NEVER);
    Unit unit = gpu_declare_unit(b, t);
    ValueType type = array_of(IR_TYPE(U32), 2 * gpu_fragment_words(t, 1) * p->packed.bits / 8);
    Value codes = let(b, array_of(type, t->column_fragments), "codes", NULL);
    Value j = gpu_open_unrolled(b, "j", t->column_fragments);
    read_bytes(b, p, unit, 1, stage, j, pair, 2 * packed_chunk_bytes(&p->packed),
               ir_element(codes, j));
    close_scopes(b, 1);
    Value which = gpu_open_unrolled(b, "which", 2), chunk = ir_scale_add(pair, 2, which);
    Value rights = unpack(b, p, codes, which);
    Value columns = p->packed.has_one_scale ? NULL : read_scales(b, p, 1, stage, chunk);
    Value rows = p->packed.input_scales ? read_scales(b, p, 0, stage, chunk) : NULL;
    Value i = gpu_open_unrolled(b, "i", t->row_fragments);
    Value left = let(b, array_of(IR_TYPE(U32), gpu_fragment_words(t, 0)), "a", NULL);
    read_bytes(b, p, unit, 0, stage, i, chunk, TILED_CHUNK, left);
    j = gpu_open_unrolled(b, "j", t->column_fragments);
    Value sums = ir_element(ir_element(tile->sums, i), j), right = ir_element(rights, j);
    if (columns)
        add_fragment(b, p, sums, left, right, rows ? ir_element(rows, i) : NULL,
                     ir_element(columns, j));
    else
        gpu_multiply_fragments(b, t, sums, left, right);
    close_scopes(b, 4);
}

/* Sums all the chunks as integers, and scales them once. */
static void sum_exactly(Builder *b, PackedTile *p, const Pipeline *pipeline) {
    Tile *tile = &p->tile;
    Tiling integers = p->tiling.tiling;
    integers.sum = I32;
    tile->tiling = &integers;
    gpu_run_pipeline(b, pipeline, "exact");
    Value exact = tile->sums;
    tile->tiling = &p->tiling.tiling;
    gpu_start_sums(b, tile, "sums");
    OneSum one = gpu_open_sums(b, tile);
    Variables columns = tile->contraction->columns;
    Expr count = kernel_count(b->kernel, columns);
    Expr column = gpu_define_index(b, GPU_COLUMN, count,
                                   ir_operate(ir_add(tile->first_column, one.column), IR_MIN,
                                              index_of(b, expr_plus(count, -1))));
    Value scale = value_of(b, p->packed.scales, gpu_place(b, NULL, columns, column, 1));
    Value sum = ir_element(ir_element(ir_element(exact, one.row_fragment), one.column_fragment),
                           one.element);
    assign(b, one.sum,
           combine(b, OP_mul, F32,
                   ir_cast(IR_TYPE(F32), ir_operate_with(sum, IR_SHIFT_RIGHT, 8 - p->packed.bits)),
                   scale));
    close_scopes(b, 3);
}

void gpu_build_packed_tiles(Builder *b) {
    PackedTile p;
    const Packed *packed = &p.packed;
    const Tiling *t = &p.tiling.tiling;
    bool suits = gpu_find_packed(b->kernel, &p.packed) &&
                 !gpu_tile_packed(b->device->gpu, packed, b->gpu->schedule, &p.tiling);
    ensure(suits);
    gpu_take_shared(b, tiling_bytes(t));
    p.tile = gpu_start_tile(b, &packed->contraction, t);
    Variables in_chunk = packed->in_chunk->over;
    Loader loaders[4] = {
        loader_of(b, &p, packed->input, 0, &t->operands[0], in_chunk),
        loader_of(b, &p, packed->codes, 1, &t->operands[1], in_chunk & packed->codes->variables),
        loader_of(b, &p, packed->scales, 1, &p.tiling.scales, 0)};
    if (packed->input_scales)
        loaders[3] = loader_of(b, &p, packed->input_scales, 0, &p.tiling.input_scales, 0);
    Contraction of_codes = packed->contraction; /* whose depth counts as a step's does */
    of_codes.depth |= in_chunk;
    p.tile.contraction = &of_codes;
    Pipeline pipeline = gpu_start_pipeline_of(b, &p.tile, loaders,
                                              packed->has_one_scale  ? 2
                                              : packed->input_scales ? 4
                                                                     : 3);
    pipeline.multiply = multiply;
    Epilogue epilogue = gpu_start_epilogue(b, &p.tile, true);
    if (packed->has_one_scale)
        sum_exactly(b, &p, &pipeline);
    else
        gpu_run_pipeline(b, &pipeline, "sums");
    gpu_finish_tile(b, &epilogue);
}
