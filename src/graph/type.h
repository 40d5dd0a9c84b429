/* Shapes with symbolic extents, and the types of a graph's values. */
#ifndef TAPER_GRAPH_TYPE_H
#define TAPER_GRAPH_TYPE_H

#include "base/tensor.h"
#include "graph/expr.h"

/* Also an index: one expression for each axis. Entries beyond the rank are zero. */
typedef struct {
    int rank;
    int zero; /* stands where padding would, so that shapes compare as bytes */
    Expr dim[MAX_RANK];
} Shape;

typedef struct {
    DType dtype;
    int zero;
    Shape shape;
} Type;

/* SHAPE(fixed(2), rows) */
#define SHAPE(...) shape_of(COUNT_OF(((Expr[]){__VA_ARGS__})), (Expr[]){__VA_ARGS__})
Shape shape_of(int rank, const Expr *dims);
Shape shape_fixed(int rank, const int64_t *dims);
void shape_push(Shape *shape, Expr extent);
/* Axes from `first` up to, and not including, `end`. */
Shape shape_part(const Shape *shape, int first, int end);
Shape shape_join(Shape front, Shape back);
Shape shape_without(const Shape *shape, int axis);
Shape shape_with(const Shape *shape, int axis, Expr extent); /* inserted before `axis` */
Expr shape_count(const Shape *shape);
/* The product of the extents after `axis`. */
Expr shape_count_after(const Shape *shape, int axis);
bool shape_same(const Shape *a, const Shape *b);
bool shape_is_fixed(const Shape *shape);
/* "[s0, 3, 224, 224]" and "float32[s0, 3, 224, 224]" */
char *shape_describe(Arena *arena, const Shape *shape);
char *type_describe(Arena *arena, const Type *type);

#endif
