#include "graph/channels.h"

#include "base/text.h"

/* The axis that comes at `axis` when those from `first` on are rotated by one, either way. */
static int source_axis(int axis, int first, int rank, int turn) {
    int count = rank - first;
    return axis < first ? axis : first + (axis - first + turn + count) % count;
}

static bool fits_turned(const Type *type, const Tensor *given, int first, int turn) {
    for (int axis = first; axis < given->rank; axis++) {
        int64_t extent = given->shape[source_axis(axis, first, given->rank, turn)];
        if (extent < expr_low(type->shape.dim[axis]) || extent > expr_high(type->shape.dim[axis]))
            return false;
    }
    return true;
}

const char *channels_advice(Arena *arena, const Type *type, const Tensor *given) {
    int rank = given->rank;
    if (rank != type->shape.rank || rank < 3 || fits_turned(type, given, 1, 0))
        return NULL;
    for (int first = 1; first >= (rank > 3); first--) { /* three axes may be one picture */
        for (int turn = -1; turn <= 1; turn += 2) {
            if (!fits_turned(type, given, first, turn))
                continue;
            Text order = text_start(arena);
            for (int axis = 0; axis < rank; axis++)
                text_add(&order, "%s%d", axis ? ", " : "", source_axis(axis, first, rank, turn));
            return string_format(arena,
                                 "its channels seem to be at the other end: transpose it, as with "
                                 "NumPy's x.transpose(%s) or torch's x.permute(%s)",
                                 order.chars, order.chars);
        }
    }
    return NULL;
}
