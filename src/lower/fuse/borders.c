/* A pad as a view. Where a launch costs more than a test at each load, as on a GPU, nothing fills a
 * border: the loads know where it is. */
#include "lower/fuse/fuser.h"

static bool can_see_through(const Fuser *fuser, const Node *pad) {
    const Entry *entry = entry_of(fuser, pad);
    if (entry->place.buffer || entry->region == fuser->prepare ||
        traits_of(fuser->analysis, pad->inputs[0])->needs_division)
        return false;
    FOR_EACH (wanted, entry->requests)
        if (wanted->border || wanted->lookup_count)
            return false;
    return true;
}

bool see_through_pad(Fuser *fuser, const Node *node) {
    if (node->op != OP_pad || !fuser->device->has_slow_launches || !can_see_through(fuser, node))
        return false;
    const Node *x = node->inputs[0];
    FOR_EACH (wanted, entry_of(fuser, node)->requests) {
        Request passed = *wanted;
        Border *border = NEW(fuser->scratch, Border);
        border->value = node->at->pad.value;
        for (int axis = 0; axis < rank_of(x); axis++) {
            if (expr_is(node->at->pad.before[axis], 0) && expr_is(node->at->pad.after[axis], 0))
                continue;
            passed.index.dim[axis] = expr_sub(wanted->index.dim[axis], node->at->pad.before[axis]);
            border->indices[border->count] = passed.index.dim[axis];
            border->extents[border->count++] = extent_of(x, axis);
        }
        passed.border = border->count ? border : NULL;
        passed.must_load = true;
        request(fuser, x, passed);
    }
    return true;
}
