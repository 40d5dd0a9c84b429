/* Nodes whose sizes depend on data. Their counts join the draft's symbols, so that other makers
 * meet them in any place. */
#include "support/random_graphs.h"

#include "graph/counts.h"
#include "pt2/ops/composite.h"

static Expr add_count(GraphDraft *draft, Node *value, Expr bound) {
    Expr count = op_count(value, bound);
    PUSH(draft->graph->arena, draft->symbols, count);
    return count;
}

static Node *draw_number(GraphDraft *draft) {
    return draw_operand(draft, I64, (Shape){0});
}

/* The threshold is data too, so that none and all are often selected. */
static Node *make_masked(GraphDraft *draft) {
    Node *x = draw_array(draft);
    int axis = draw(draft, rank_of(x));
    Expr all = extent_of(x, axis);
    Node *keys = op_broadcast(draw_operand(draft, I64, SHAPE(all)), SHAPE(all));
    Node *mask = op_binary(OP_lt, keys, draw_number(draft));
    Expr count = add_count(draft, sum_along(op_cast(mask, I64), AXIS(0)), all);
    return op_take(x, axis, places_of_true(mask, count), false);
}

static Node *make_counted_slice(GraphDraft *draft) {
    Node *x = draw_array(draft), *number = draw_number(draft);
    int axis = draw(draft, rank_of(x));
    Expr all = extent_of(x, axis);
    number = one_in(draft, 2) ? op_add(number, op_like(number, 6)) : number;
    number = lesser_of(at_least(number, 0), op_extent(draft->graph, all));
    Expr count = add_count(draft, number, all);
    switch (draw(draft, 4)) {
    case 0: return op_slice(x, axis, count, expr_sub(all, count), 1);
    case 1: return op_slice(x, axis, fixed(0), expr_ceil_div(count, fixed(2)), 2);
    default: return op_slice(x, axis, fixed(0), count, 1);
    }
}

/* Of pieces that are counted one after another, and at times with a count for the whole. */
static Node *make_counted_concat(GraphDraft *draft) {
    Node *x = draw_array(draft), *pieces[3];
    int axis = draw(draft, rank_of(x)), count = 2 + draw(draft, 2);
    Expr all = extent_of(x, axis);
    for (int i = 0; i < count; i++) {
        Node *number = lesser_of(at_least(draw_number(draft), 0), op_extent(draft->graph, all));
        Node *part = op_slice(x, axis, fixed(0), add_count(draft, number, all), 1);
        pieces[i] = one_in(draft, 4) ? x : op_binary(OP_maximum, part, op_like(x, i));
    }
    Node *whole = op_concat(count, pieces, axis);
    Expr total = extent_of(whole, axis);
    if (one_in(draft, 2))
        return whole;
    return op_slice(whole, axis, fixed(0), add_count(draft, op_extent(draft->graph, total), total),
                    1);
}

/* As the importer makes a cond whose sides have different sizes. */
static Node *make_uneven_choose(GraphDraft *draft) {
    Graph *graph = draft->graph;
    Node *operands[3] = {draw_operand(draft, BOOL, (Shape){0})};
    operands[1] = one_in(draft, 2) ? make_masked(draft) : draw_array(draft);
    int axis = draw(draft, rank_of(operands[1]));
    Shape shape = operands[1]->type.shape;
    shape.dim[axis] = draw_extent(draft, 9);
    operands[2] = draw_operand(draft, dtype_of(operands[1]), shape);
    Expr yes = extent_of(operands[1], axis), no = extent_of(operands[2], axis);
    Node *sizes[] = {operands[0], op_extent(graph, yes), op_extent(graph, no)};
    Expr count = add_count(draft, graph_make(graph, OP_choose, 3, sizes, NULL), expr_max(yes, no));
    graph->waiver = fixed(1);
    for (int side = 1; side <= 2; side++)
        operands[side] = op_slice(operands[side], axis, fixed(0), count, 1);
    graph->waiver = fixed(0);
    return graph_make(graph, OP_choose, 3, operands, NULL);
}

Node *make_counted(GraphDraft *draft) {
    static Maker *const makers[] = {make_masked,        make_masked,         make_counted_slice,
                                    make_counted_slice, make_counted_concat, make_uneven_choose};
    return makers[draw(draft, COUNT_OF(makers))](draft);
}

bool can_meet_guards(const Graph *graph) {
    FOR_EACH (guard, graph->guards)
        if (expr_is(guard->waiver, 0) && expr_has_count(guard->value) &&
            !expr_at_most(expr_plus(guard->value, 1), NULL))
            return false;
    return true;
}

void settle_guarded_counts(Graph *graph) {
    bool *is_guarded = NEW_ARRAY(graph->arena, bool, graph->symbols.count);
    FOR_EACH (guard, graph->guards) {
        FOR_EACH_COUNT (id, guard->value)
            is_guarded[id] |= expr_is(guard->waiver, 0);
    }
    for (int id = 0; id < graph->symbols.count; id++)
        if (is_guarded[id])
            graph_add_output(graph, string_format(graph->arena, "count%d", id),
                             op_extent(graph, graph_symbol(graph, id)));
}
