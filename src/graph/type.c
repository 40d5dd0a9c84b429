#include "graph/type.h"

void shape_push(Shape *shape, Expr extent) {
    if (shape->rank == MAX_RANK)
        unsupported("a tensor would have more than %d dimensions", MAX_RANK);
    shape->dim[shape->rank++] = extent;
}

Shape shape_of(int rank, const Expr *dims) {
    Shape shape = {0};
    for (int i = 0; i < rank; i++)
        shape_push(&shape, dims[i]);
    return shape;
}

Shape shape_fixed(int rank, const int64_t *dims) {
    Shape shape = {0};
    for (int i = 0; i < rank; i++)
        shape_push(&shape, fixed(dims[i]));
    return shape;
}

Shape shape_part(const Shape *shape, int first, int end) {
    ensure(0 <= first && first <= end && end <= shape->rank);
    return shape_of(end - first, shape->dim + first);
}

Shape shape_join(Shape front, Shape back) {
    for (int i = 0; i < back.rank; i++)
        shape_push(&front, back.dim[i]);
    return front;
}

Shape shape_without(const Shape *shape, int axis) {
    return shape_join(shape_part(shape, 0, axis), shape_part(shape, axis + 1, shape->rank));
}

Shape shape_with(const Shape *shape, int axis, Expr extent) {
    Shape front = shape_part(shape, 0, axis);
    shape_push(&front, extent);
    return shape_join(front, shape_part(shape, axis, shape->rank));
}

Expr shape_count(const Shape *shape) {
    Expr count = fixed(1);
    for (int i = 0; i < shape->rank; i++)
        count = expr_mul(count, shape->dim[i]);
    return count;
}

bool shape_same(const Shape *a, const Shape *b) {
    bool same = a->rank == b->rank;
    for (int i = 0; same && i < a->rank; i++)
        same = expr_same(a->dim[i], b->dim[i]);
    return same;
}

bool shape_is_fixed(const Shape *shape) {
    for (int i = 0; i < shape->rank; i++)
        if (!expr_is_fixed(shape->dim[i]))
            return false;
    return true;
}

Expr shape_count_after(const Shape *shape, int axis) {
    Shape rest = shape_part(shape, axis + 1, shape->rank);
    return shape_count(&rest);
}
