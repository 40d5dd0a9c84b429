/* Quantization, alone and as the operands of layers. */
#include "support/random_graphs.h"

#include "graph/quantize.h"

static Quantization draw_quantization(GraphDraft *draft, const Shape *shape, int axis) {
    static const Quantization kinds[] = {{.dtype = U8, .least = 0, .most = 255},
                                         {.dtype = I8, .least = -128, .most = 127},
                                         {.dtype = I8, .least = -7, .most = 7},
                                         {.dtype = I16, .least = -500, .most = 500}};
    Quantization q = kinds[draw(draft, one_in(draft, 4) ? COUNT_OF(kinds) : 2)];
    int64_t zero = one_in(draft, 2) ? 0 : q.least + draw(draft, (int)(q.most - q.least));
    q.zero_point = op_integer(draft->graph, I32, zero);
    q.scale = op_real(draft->graph, F32, (1 + draw(draft, 40)) / 400.);
    if (axis >= 0) {
        Node *values = finite_only(draw_parameter(draft, F32, SHAPE(shape->dim[axis])));
        q.axis = axis;
        q.scale =
            op_mul(op_add(op_unary(OP_abs, exact(draft, values)), op_like(values, 1)), q.scale);
    }
    return q;
}

Node *make_quantization(GraphDraft *draft) {
    Node *x = draw_node(draft);
    x = exact(draft, converted(draft, x, is_float(dtype_of(x)) ? dtype_of(x) : F32));
    Quantization q = draw_quantization(draft, &x->type.shape, draw(draft, rank_of(x) + 1) - 1);
    if (one_in(draft, 3))
        return op_fake_quantize(x, &q);
    Node *codes = op_quantize(x, &q);
    return one_in(draft, 3) ? codes : op_dequantize(codes, &q, dtype_of(x));
}

/* Operators that may be done on the codes. */
static Node *moved(GraphDraft *draft, Node *x) {
    switch (draw(draft, 8)) {
    case 0: return op_unary(OP_relu, x);
    case 1: return op_flip(x, draw(draft, rank_of(x)));
    default: return x;
    }
}

void narrow_operands(GraphDraft *draft, Node **x, Node **w, int output_axis) {
    Shape shape = (*w)->type.shape;
    if (dtype_of(*x) != F32 || !shape_is_fixed(&shape) || !(draft->narrows || one_in(draft, 6)))
        return;
    if (one_in(draft, 3)) {
        DType half = one_in(draft, 4) ? F16 : BF16;
        *x = one_in(draft, 4) ? *x : op_cast(op_cast(exact(draft, *x), half), F32);
        *w = op_cast(op_cast(exact(draft, *w), half), F32);
        return;
    }
    Quantization q = draw_quantization(draft, &(*x)->type.shape, one_in(draft, 16) - 1);
    if (!one_in(draft, 6))
        *x = moved(draft, op_dequantize(op_quantize(exact(draft, *x), &q), &q, F32));
    int axis = one_in(draft, 4) ? draw(draft, shape.rank + 1) - 1 : output_axis;
    Quantization by = draw_quantization(draft, &shape, axis);
    by.zero_point = op_integer(draft->graph, I32, one_in(draft, 16));
    by.scale = op_mul(by.scale, op_like(by.scale, 0.1));
    by.least = -128, by.most = 127;
    *w = op_dequantize(draw_codes(draft, I8, shape), &by, F32);
}

Node *make_narrow_layer(GraphDraft *draft) {
    draft->narrows = true;
    draft->dtype = F32;
    return one_in(draft, 3)   ? make_matmul(draft)
           : one_in(draft, 6) ? make_conv_transpose(draft)
                              : make_conv(draft);
}
