/* The operators that make complex tensors and take them apart. */
#include "pt2/ops/families.h"
#include "pt2/ops/pairs.h"

static Node *from_parts(Call *call) {
    return pairs_of((Complex){arg_tensor(call, "real"), arg_tensor(call, "imag")});
}

static Node *polar(Call *call) {
    return pairs_of(complex_polar(arg_tensor(call, "abs"), arg_tensor(call, "angle")));
}

static Node *same_pairs(Call *call) {
    return arg_self(call);
}

static Node *imaginary_part(Call *call) {
    return value_parts(arg_at(call, 0)).im;
}

/* The imaginary part of a lazy conjugate. */
static Node *negated_view(Call *call) {
    return op_unary(OP_neg, arg_self(call));
}

const Operator complex_operators[] = {
    {"complex", from_parts, 0, TAKES_COMPLEX},
    {"polar", polar, 0, TAKES_COMPLEX},
    {"view_as_complex view_as_real", same_pairs, 0, TAKES_COMPLEX | VIEW},
    {"view_as_complex_copy view_as_real_copy", same_pairs, 0, TAKES_COMPLEX},
    {"imag", imaginary_part, 0, TAKES_COMPLEX | VIEW},
    {"_neg_view", negated_view, 0, TAKES_COMPLEX | VIEW},
    {0},
};
