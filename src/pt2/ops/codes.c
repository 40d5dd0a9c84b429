#include "pt2/ops/codes.h"

#include "pt2/importer.h"

#include <inttypes.h>

static _Noreturn void misfit(const Node *x, const Shape *size) {
    Arena *arena = x->graph->arena;
    reject("blocks of %s do not divide a tensor of %s", shape_describe(arena, size),
           shape_describe(arena, &x->type.shape));
}

Blocks blocks_of(Node *x, Shape size) {
    if (size.rank != rank_of(x))
        misfit(x, &size);
    Shape shape = {0};
    Axes within = 0;
    for (int i = 0; i < size.rank; i++) {
        Expr extent = extent_of(x, i), block = size.dim[i];
        if (expr_is(block, 1)) {
            shape_push(&shape, extent);
            continue;
        }
        if (!graph_assume_eq(x->graph, block, extent)) {
            if (expr_hint(block) < 1 ||
                !graph_assume_eq(x->graph, expr_mod(extent, block), fixed(0)))
                misfit(x, &size);
            shape_push(&shape, expr_div(extent, block));
            extent = block;
        }
        within |= AXIS(shape.rank);
        shape_push(&shape, extent);
    }
    return (Blocks){op_reshape(x, shape), within};
}

Blocks blocks_of_rows(Node *x, const Expr *size) {
    if (!rank_of(x))
        reject("it takes no scalar");
    Shape block = {0};
    while (block.rank < rank_of(x) - 1)
        shape_push(&block, fixed(1));
    shape_push(&block, size ? *size : extent_of(x, -1));
    return blocks_of(x, block);
}

Shape blocks_grid(const Blocks *blocks) {
    Shape shape = blocks->split->type.shape;
    for (int i = 0; i < shape.rank; i++)
        if (blocks->within & AXIS(i))
            shape.dim[i] = fixed(1);
    return shape;
}

Quantization arg_code_range(Call *call, DType dtype) {
    if (dtype < U8 || dtype > I32)
        unsupported("its codes are %s, and taper takes integers of 32 bits or fewer",
                    dtype_info[dtype].name);
    int64_t lowest = scalar_lowest(dtype).integer, highest = scalar_highest(dtype).integer;
    Quantization q = {.dtype = dtype,
                      .least = arg_int(call, "quant_min|weight_quant_min", lowest),
                      .most = arg_int(call, "quant_max|weight_quant_max", highest)};
    if (q.least < lowest || q.least >= q.most || q.most > highest)
        reject("%s has no range of codes from %" PRId64 " to %" PRId64, dtype_info[dtype].name,
               q.least, q.most);
    return q;
}

Node *narrowest_scale(Node *scale) {
    Node *whole = scale->op == OP_reshape ? scale->inputs[0] : scale;
    bool was_widened =
        dtype_of(whole) == F64 && whole->op == OP_cast && dtype_of(whole->inputs[0]) == F32;
    return was_widened ? op_reshape(whole->inputs[0], scale->type.shape) : scale;
}

Node *without_gradient(Call *call, Node *x) {
    importer_cut_gradient(call->importer, x,
                          "it is quantized, and passes no gradient: train the float model");
    return x;
}
