#include "lower/fuse/index.h"

Shape index_of_all(ExprPool *pool, const Shape *shape) {
    Shape index = {0};
    for (int axis = 0; axis < shape->rank; axis++)
        shape_push(&index, expr_variable(pool, axis, shape->dim[axis]));
    return index;
}

Variables index_variables(const Shape *index) {
    Variables variables = 0;
    for (int axis = 0; axis < index->rank; axis++)
        variables |= expr_variables(index->dim[axis]);
    return variables;
}

int count_index_steps(Expr e) {
    int count = 0;
    for (int i = 0; i < expr_term_count(e); i++) {
        for (int j = 0; j < expr_term(e, i)->degree; j++) {
            const Atom *atom = expr_term(e, i)->factors[j];
            if (atom->variables && atom->kind != ATOM_VARIABLE)
                count += 1 + count_index_steps(atom->a) + count_index_steps(atom->b);
        }
    }
    return count;
}

/* Any index will do for an empty shape, since no element of it is visited. */
static void unflatten(Expr flat, const Shape *shape, int first, int end, Shape *index) {
    while (first < end && expr_is(shape->dim[first], 1))
        first++;
    Expr stride = fixed(1);
    for (int axis = end - 1; axis >= first; axis--) {
        Expr quotient = expr_is(stride, 0) ? flat : expr_div(flat, stride);
        bool wraps = axis > first && !expr_is(shape->dim[axis], 0);
        index->dim[axis] = wraps ? expr_mod(quotient, shape->dim[axis]) : quotient;
        stride = expr_mul(stride, shape->dim[axis]);
    }
}

/* Takes the shortest runs of axes whose sizes are equal, so that other axes stay plain. */
static Shape reshape_index(const Shape *from, const Shape *to, const Shape *index) {
    Shape result = {.rank = to->rank};
    int source = 0, target = 0;
    while (target < to->rank) {
        int first = target;
        Expr made = to->dim[target++], taken = fixed(1), flat = fixed(0);
        while (!expr_same(made, taken) && (source < from->rank || target < to->rank)) {
            if (target == to->rank ||
                (source < from->rank && expr_hint(taken) <= expr_hint(made))) {
                flat = expr_add(expr_mul(flat, from->dim[source]), index->dim[source]);
                taken = expr_mul(taken, from->dim[source++]);
            } else {
                made = expr_mul(made, to->dim[target++]);
            }
        }
        unflatten(expr_rejoin(flat), to, first, target, &result);
    }
    return result;
}

static Shape index_in_packed(const Node *pack, const Shape *index) {
    int panel = (int)pack->at->contract.batch_axes;
    Shape result = shape_without(index, panel);
    Expr *column = &result.dim[result.rank - 1];
    *column = expr_add(expr_times(index->dim[panel], pack->at->contract.width), *column);
    *column = expr_min(*column, expr_plus(pack->at->contract.columns, -1));
    return result;
}

Shape index_in_input(const Node *view, const Shape *index) {
    const Node *x = view->inputs[0];
    const Attributes *at = view->at;
    Shape result = shape_part(index, 0, rank_of(x) < index->rank ? rank_of(x) : index->rank);
    switch (view->op) {
    case OP_reshape: return reshape_index(&view->type.shape, &x->type.shape, index);
    case OP_pack: return index_in_packed(view, index);
    case OP_broadcast:
        for (int axis = 0; axis < result.rank; axis++)
            result.dim[axis] = expr_is(extent_of(x, axis), 1) ? fixed(0) : index->dim[axis];
        break;
    case OP_permute:
        for (int axis = 0; axis < result.rank; axis++)
            result.dim[at->order[axis]] = index->dim[axis];
        break;
    case OP_slice:
        result.dim[at->slice.axis] =
            expr_add(at->slice.start, expr_times(index->dim[at->slice.axis], at->slice.step));
        break;
    case OP_unfold:
        result.dim[at->unfold.axis] =
            expr_add(expr_times(index->dim[at->unfold.axis], at->unfold.stride),
                     expr_times(index->dim[result.rank], at->unfold.dilation));
        break;
    default: unreachable();
    }
    return result;
}

Shape index_in_view(const Node *view, const Shape *index) {
    if (view->op == OP_reshape)
        return reshape_index(&view->inputs[0]->type.shape, &view->type.shape, index);
    ensure(view->op == OP_permute);
    Shape result = {0};
    for (int axis = 0; axis < index->rank; axis++)
        shape_push(&result, index->dim[view->at->order[axis]]);
    return result;
}
