/* Contractions: when and how to pack an operand, and matmul. */
#include "lower/decomposer.h"

#include "base/integer.h"
#include "lower/tile.h"

/* With fewer columns than this most lanes would idle; with fewer rows, packing at run time would
 * cost more than the product. */
enum { FEWEST_PACKED_COLUMNS = 4, FEWEST_ROWS_TO_PACK_FOR = 4 };

Node *arranged(Node *x, const int *order) {
    Attributes attributes = {.order = {0}};
    for (int i = 0; i < rank_of(x); i++)
        attributes.order[i] = order ? order[i] : i;
    return op_make(OP_arrange, attributes, x);
}

Node *split_axis(Node *x, int axis, Expr outer) {
    Shape shape = x->type.shape;
    shape.dim[axis] = expr_div(shape.dim[axis], outer);
    return op_reshape(x, shape_with(&shape, axis, outer));
}

/* Whole panels are read as quickly where they lie as after a copy, unless their rows are so far
 * apart that they crowd into a part of the cache, or each comes from a page of its own. */
static bool lies_as_panels(Decomposer *d, const Node *b, int64_t width) {
    enum { CROWDING_STRIDE = 256, LONGEST_STRIDE = 1024 };
    const Fact *fact = fact_of(d->facts, b);
    int64_t stride = fact->strides[rank_of(b) - 2];
    return !fact->frozen && !fact->tangled && rank_of(b) < MAX_RANK &&
           fact->strides[rank_of(b) - 1] == 1 && stride % CROWDING_STRIDE &&
           stride < LONGEST_STRIDE && expr_is(expr_mod(extent_of(b, -1), fixed(width)), 0);
}

Multiplier multiplier_create(Decomposer *d, Node *b, int batch_axes, Expr rows, int siblings) {
    int depth_axes = rank_of(b) - 1 - batch_axes;
    Expr columns = extent_of(b, -1);
    Multiplier result = {
        b, {.contract = {.batch_axes = batch_axes, .depth_axes = depth_axes, .columns = columns}}};
    bool few_rows = expr_high(rows) < FEWEST_ROWS_TO_PACK_FOR && !fact_of(d->facts, b)->frozen;
    if (few_rows || expr_high(columns) < FEWEST_PACKED_COLUMNS)
        return result;
    Shape depth = shape_part(&b->type.shape, batch_axes, rank_of(b) - 1);
    Product product = {dtype_of(b), max_int(expr_hint(rows), 1), max_int(expr_hint(columns), 1),
                       expr_hint(shape_count(&depth)), siblings + 1};
    result.attributes.contract.width = tile_width(d->target.device, &product);
    int last = rank_of(b) - 1;
    if (lies_as_panels(d, b, result.attributes.contract.width))
        result.node = op_move_axis(
            split_axis(b, last, expr_div(columns, fixed(result.attributes.contract.width))), last,
            batch_axes);
    else
        result.node = op_make(OP_pack, result.attributes, b);
    result.attributes.contract.siblings = siblings;
    return result;
}

Node *multiply(Decomposer *d, Node *a, const Multiplier *b) {
    int order[MAX_RANK];
    order_by_strides(rank_of(a), fact_of(d->facts, a)->strides, order);
    if (fact_of(d->facts, a)->tangled)
        a = arranged(a, order);
    return op_make(OP_contract, b->attributes, a, b->node);
}

/* Batch axes along which b only repeats become more rows, so that b is packed once. */
Node *decompose_matmul(Decomposer *d, Node *a, Node *b) {
    int rank = rank_of(a), order[MAX_RANK], back[MAX_RANK], placed = 0;
    Node *source = b->op == OP_broadcast ? b->inputs[0] : b;
    Axes repeated = 0;
    Expr rows = extent_of(a, -2);
    for (int axis = 0; axis < rank - 2; axis++) {
        if (expr_is(extent_of(source, axis), 1))
            repeated |= AXIS(axis);
        else
            order[placed++] = axis;
    }
    int batch_axes = placed;
    for (int axis = 0; axis < rank; axis++)
        if (axis >= rank - 2 || (repeated & AXIS(axis)))
            order[placed++] = axis;
    for (int axis = 0; axis < rank; axis++) {
        back[order[axis]] = axis;
        rows = repeated & AXIS(axis) ? expr_mul(rows, extent_of(a, axis)) : rows;
    }
    source = op_drop_axes(source, repeated);
    Shape batch = shape_part(&source->type.shape, 0, batch_axes);
    source = op_broadcast(source, shape_join(batch, SHAPE(extent_of(b, -2), extent_of(b, -1))));
    Multiplier multiplier = multiplier_create(d, source, batch_axes, rows, 0);
    return op_permute(multiply(d, op_permute(a, order), &multiplier), back);
}
