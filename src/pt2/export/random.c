/* Random numbers. */
#include "pt2/export/spell.h"

/* A shape that comes from a tensor is left to it, so that the draws follow another batch. */
Item *spell_random(Listing *listing, Node *node) {
    const Shape *shape = &node->type.shape;
    const Attributes *at = node->at;
    bool has_sizes = node_is_constant(node->inputs[0], &(Scalar){0});
    Given like = has_sizes ? SIZES("size", shape->rank, shape->dim) : NODE("self", node->inputs[0]);
    Given dtype = DTYPE("*dtype", dtype_of(node));
    if (at->random.distribution == DISTRIBUTION_INTEGERS) {
        Given low = SIZE("low", at->random.low), high = SIZE("high", at->random.high);
        return has_sizes ? CALL(node->type, "aten.randint.low", low, high, like, dtype, ON_CPU)
                         : CALL(node->type, "aten.randint_like.low_dtype", like, low, high, dtype);
    }
    bool is_normal = at->random.distribution == DISTRIBUTION_NORMAL;
    if (has_sizes)
        return CALL(node->type, is_normal ? "aten.randn.default" : "aten.rand.default", like, dtype,
                    ON_CPU);
    return CALL(node->type, is_normal ? "aten.randn_like.default" : "aten.rand_like.default", like,
                dtype);
}
