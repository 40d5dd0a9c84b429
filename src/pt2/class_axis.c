/* Imports a program whose heads have another number of classes than it records. The graph infers
 * every shape from the new weights, but for those that a call spells out. There the trace cannot
 * tell a size that was read from the scores from one that was written as a number. */
#include "pt2/importer.h"

#include "base/integer.h"
#include "pt2/records.h"

enum { NO_AXIS = -1 };

bool is_class_axis(const Importer *importer, Expr extent, int64_t recorded) {
    ClassChange classes = importer->classes;
    return classes.before != classes.after && recorded == classes.before &&
           expr_is(extent, classes.after);
}

/* An axis survives a reshape if as many elements lie before it as did. Among axes of extent 1,
 * that leaves a choice, and then it stays as near as it can to where it was. */
static int after_reshaping(const Geometry *from, int axis, const Geometry *to) {
    int64_t outer = 1, reached = 1;
    for (int i = 0; i < axis; i++)
        outer = checked_mul(outer, from->sizes[i]);
    int wanted = axis == from->rank - 1 ? to->rank - 1 : axis, found = NO_AXIS;
    for (int i = 0; i < to->rank; reached = checked_mul(reached, to->sizes[i++]))
        if (reached == outer && to->sizes[i] == from->sizes[axis] &&
            (found == NO_AXIS || i <= wanted))
            found = i;
    return found;
}

/* A checkpoint knows its model by a hash of the calls, with the numbers that they were run with. */
static void record_size(const Call *call, int axis, int64_t size) {
    Json *argument = record_argument(call->record, "size shape");
    json_set_item(record_value(argument), axis,
                  json_find(argument, "as_ints") ? json_of_integer(call->scratch, size)
                                                 : record_int(call->scratch, size));
}

void class_axis_follow(Call *call) {
    ClassChange classes = call->importer->classes;
    if (classes.before == classes.after || !call->first_meta ||
        !call_is(call, "view _unsafe_view reshape expand as_strided"))
        return;
    const Node *x = arg_self(call);
    const Value *sizes = arg(call, "size|shape");
    Geometry from = meta_geometry(arg_at(call, 0)->json), to = meta_geometry(call->first_meta);
    for (int i = 0; i < from.rank && i < rank_of(x); i++) {
        if (!is_class_axis(call->importer, extent_of(x, i), from.sizes[i]))
            continue;
        int axis = call_is(call, "expand as_strided") ? i + to.rank - from.rank
                                                      : after_reshaping(&from, i, &to);
        if (axis >= 0 && axis < sizes->count &&
            expr_is(sizes->items[axis].integer, classes.before)) {
            sizes->items[axis].integer = fixed(classes.after);
            record_size(call, axis, classes.after);
        }
    }
}
