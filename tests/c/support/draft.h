/* A random graph in the making, and operands for its next node. */
#ifndef TAPER_TESTS_DRAFT_H
#define TAPER_TESTS_DRAFT_H

#include "graph/build.h"
#include "support/support.h"

typedef struct {
    Graph *graph;
    uint64_t random;
    DType dtype;       /* the one that most nodes have */
    int scale;         /* of a layer's extents: 1, or more for a layer that stands alone */
    int largest;       /* extent to be drawn */
    int branching;     /* of ten first operands, how many need not be the last node */
    int empty_odds;    /* one extent in so many is 0 */
    int odds[32];      /* of each kind of operator */
    bool narrows;      /* whether every contraction has 8-bit or 16-bit operands */
    bool is_live;      /* whether buffers are changed in memory of their own, as in training */
    bool has_specials; /* whether inputs may hold NaNs and infinities */
    LIST(Expr) symbols;
    LIST(Node *) made, states;
} GraphDraft;

GraphDraft draft_start(Arena *arena, uint64_t seed, int scale, int largest);
/* Gives each buffer an update, and makes outputs of what nothing else uses, and of a few more. */
Graph *draft_finish(GraphDraft *draft);

/* From 0 up to, and not including, `count`. */
int draw(GraphDraft *draft, int count);
bool one_in(GraphDraft *draft, int count);
DType draw_dtype(GraphDraft *draft);
/* From 1 to `most`, and often next to a multiple of a vector's lanes. */
int64_t draw_size(GraphDraft *draft, int most);
/* The same, but at times dynamic, and rarely 0. */
Expr draw_extent(GraphDraft *draft, int most);
Shape draw_shape(GraphDraft *draft, int rank);
Node *shuffle_axes(GraphDraft *draft, Node *x);

/* One that was made before, most often the last. */
Node *draw_node(GraphDraft *draft);
/* The same with an axis at least. */
Node *draw_array(GraphDraft *draft);
/* An input, a weight, a buffer or a constant, in any layout. */
Node *draw_leaf(GraphDraft *draft, DType dtype, Shape shape);
/* A node that was made before and can take this type, or else a leaf. */
Node *draw_operand(GraphDraft *draft, DType dtype, Shape shape);
/* Most often a weight, as a layer's would be. */
Node *draw_parameter(GraphDraft *draft, DType dtype, Shape shape);
/* Where the shape has counts, it is a part of an input that has their bounds. */
Node *add_named_input(GraphDraft *draft, const char *name, DType dtype, Shape shape);
/* A frozen weight of any values of the dtype. */
Node *draw_codes(GraphDraft *draft, DType dtype, Shape shape);
/* A weight that the graph will write. */
Node *draw_buffer(GraphDraft *draft, DType dtype, Shape shape);

bool is_rough(const Node *x);
/* x, or a leaf in its stead if it is rough. What has a step in it would magnify rounding. */
Node *exact(GraphDraft *draft, Node *x);
/* x as `dtype`, kept exact or small where the cast needs that. */
Node *converted(GraphDraft *draft, Node *x, DType dtype);
/* x without NaNs and infinities. */
Node *finite_only(Node *x);

#endif
