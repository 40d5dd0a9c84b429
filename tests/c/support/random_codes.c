/* Quantization, alone and as the operands of layers. */
#include "support/random_graphs.h"

#include "graph/quantize.h"

static Quantization draw_quantization(Draft *draft, const Shape *shape, int axis) {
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

Node *make_quantization(Draft *draft) {
    Node *x = draw_node(draft);
    x = exact(draft, converted(draft, x, is_float(dtype_of(x)) ? dtype_of(x) : F32));
    Quantization q = draw_quantization(draft, &x->type.shape, draw(draft, rank_of(x) + 1) - 1);
    if (one_in(draft, 3))
        return op_fake_quantize(x, &q);
    Node *codes = op_quantize(x, &q);
    return one_in(draft, 3) ? codes : op_dequantize(codes, &q, dtype_of(x));
}
