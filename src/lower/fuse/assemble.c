/* Nodes that are put together in memory. Most only tell their inputs where to be stored. */
#include "lower/fuse/fuser.h"

#include "base/integer.h"

/* The box of this shape whose first element is at `corner`. */
static Place part_of(Fuser *fuser, Place place, const Shape *shape, const Expr *corner) {
    Shape index = index_of_all(fuser->graph->pool, shape);
    for (int axis = 0; axis < index.rank; axis++)
        index.dim[axis] = expr_add(index.dim[axis], corner[axis]);
    place.offset = place_offset(place, &index);
    return place;
}

static void deliver_input(Fuser *fuser, const Node *node, int input, Place place) {
    deliver(fuser, node->inputs[input], place, entry_of(fuser, node)->region, before_node(node));
}

static void fill_constant(Fuser *fuser, const Node *pad, const Shape *shape, Place place) {
    if (expr_is(shape_count(shape), 0))
        return;
    Request wanted =
        fill_place(fuser, pad, shape, place, entry_of(fuser, pad)->region, before_node(pad));
    *wanted.slot = formula_create(fuser, wanted.kernel, FORMULA_CONSTANT, dtype_of(pad));
    (*wanted.slot)->constant = pad->at->pad.value;
}

/* Both borders of one axis, given the box that is still unfilled. Equal ones share a kernel. */
static void fill_borders(Fuser *fuser, const Node *pad, int axis, Shape box, const Expr *corner) {
    Place place = entry_of(fuser, pad)->place;
    Expr before = pad->at->pad.before[axis], after = pad->at->pad.after[axis];
    Shape moved = shape_of(box.rank, corner);
    Expr far = expr_sub(box.dim[axis], after);
    if (expr_same(before, after) && box.rank < MAX_RANK) {
        box.dim[axis] = before;
        moved.dim[axis] = expr_mul(expr_variable(fuser->graph->pool, box.rank, fixed(2)), far);
        place = part_of(fuser, place, &box, moved.dim);
        shape_push(&box, fixed(2));
        fill_constant(fuser, pad, &box, place);
        return;
    }
    box.dim[axis] = before;
    fill_constant(fuser, pad, &box, part_of(fuser, place, &box, corner));
    box.dim[axis] = after;
    moved.dim[axis] = far;
    fill_constant(fuser, pad, &box, part_of(fuser, place, &box, moved.dim));
}

static void assemble_pad(Fuser *fuser, const Node *pad) {
    Place place = place_ensure(fuser, pad);
    Shape box = pad->type.shape;
    Expr corner[MAX_RANK] = {0};
    for (int axis = 0; axis < box.rank; axis++) {
        fill_borders(fuser, pad, axis, box, corner);
        box.dim[axis] = extent_of(pad->inputs[0], axis);
        corner[axis] = pad->at->pad.before[axis];
    }
    deliver_input(fuser, pad, 0, part_of(fuser, place, &box, corner));
}

/* Whether the pieces already lie side by side, as those of a longer concatenation. */
static bool pieces_adjoin(Fuser *fuser, const Node *concat, Place *whole) {
    Expr corner[MAX_RANK] = {0};
    *whole = entry_of(fuser, concat->inputs[0])->place;
    if (!whole->buffer || whole->overwritten)
        return false;
    *whole = part_of(fuser, *whole, &concat->type.shape, corner);
    for (int i = 0; i < concat->input_count; i++) {
        const Node *piece = concat->inputs[i];
        Place actual = entry_of(fuser, piece)->place;
        if (actual.buffer != whole->buffer ||
            !expr_same(actual.offset, part_of(fuser, *whole, &piece->type.shape, corner).offset))
            return false;
        corner[concat->at->axis] =
            expr_add(corner[concat->at->axis], extent_of(piece, (int)concat->at->axis));
    }
    return true;
}

static void assemble_concat(Fuser *fuser, const Node *concat) {
    Place place;
    if (!entry_of(fuser, concat)->place.buffer && pieces_adjoin(fuser, concat, &place)) {
        entry_of(fuser, concat)->place = place;
        return;
    }
    place = place_ensure(fuser, concat);
    int axis = (int)concat->at->axis;
    Expr corner[MAX_RANK] = {0};
    for (int i = 0; i < concat->input_count; i++) {
        deliver_input(fuser, concat, i,
                      part_of(fuser, place, &concat->inputs[i]->type.shape, corner));
        corner[axis] = expr_add(corner[axis], extent_of(concat->inputs[i], axis));
    }
}

static void assemble_stack(Fuser *fuser, const Node *stack) {
    const Shape *shape = &stack->inputs[0]->type.shape;
    Shape all = index_of_all(fuser->graph->pool, shape);
    Request wanted = {0};
    for (int i = 0; i < stack->input_count; i++) {
        Place layer = place_ensure(fuser, stack);
        Shape index = shape_with(&all, 0, fixed(i));
        layer.offset = place_offset(layer, &index);
        if (i == 0)
            wanted = fill_place(fuser, stack, shape, layer, entry_of(fuser, stack)->region,
                                at_node(stack));
        else
            wanted.slot = kernel_add_store(fuser, wanted.kernel, layer, &wanted.index);
        request(fuser, stack->inputs[i], wanted);
    }
}

static void assemble_choice(Fuser *fuser, const Node *choose) {
    Place place = place_ensure(fuser, choose);
    if (is_repair(choose)) { /* both choices are the same memory */
        entry_of(fuser, choose->inputs[2])->place = place;
        return;
    }
    for (int i = 0; i < 2; i++)
        deliver(fuser, choose->inputs[1 + i], place, entry_of(fuser, choose)->inner[i],
                before_node(choose));
}

/* The place that a view of reserved memory stands for. */
static Place place_of_view(Fuser *fuser, const Node *view) {
    Shape index = index_of_all(fuser->graph->pool, &view->type.shape);
    for (; is_view(view->op); view = view->inputs[0])
        index = index_in_input(view, &index);
    Place place = entry_of(fuser, view)->place;
    place.offset = place_offset(place, &index);
    return place;
}

static void assemble_repeat(Fuser *fuser, const Node *repeat) {
    entry_of(fuser, repeat->inputs[0])->place = place_ensure(fuser, repeat);
    for (int i = 1; i < repeat->input_count; i += 2)
        deliver(fuser, repeat->inputs[i + 1], place_of_view(fuser, repeat->inputs[i]),
                entry_of(fuser, repeat)->inner[0], before_node(repeat));
}

/* Opens a kernel of the node's own over the axes of `shape`, in their order, but for `skipped`. */
static Request open_kernel(Fuser *fuser, const Node *node, KernelKind kind, const Shape *shape,
                           int skipped) {
    Kernel *kernel = kernel_create(fuser, node, entry_of(fuser, node)->region, at_node(node));
    kernel->kind = kind;
    Request wanted = {.kernel = kernel, .index = {.rank = shape->rank}};
    for (int axis = 0; axis < shape->rank; axis++)
        if (axis != skipped)
            wanted.index.dim[axis] =
                kernel_add_variable(fuser, kernel, shape->dim[axis], &kernel->axes);
    wanted.loops = index_variables(&wanted.index);
    return wanted;
}

static void assemble_scatter(Fuser *fuser, const Node *scatter) {
    Place place = place_ensure(fuser, scatter);
    deliver_input(fuser, scatter, 0, (Place){place.buffer, place.offset, true});
    Request update =
        open_kernel(fuser, scatter, KERNEL_SCATTER, &scatter->inputs[1]->type.shape, -1);
    Kernel *kernel = update.kernel;
    if (!scatters_apart(fuser, scatter))
        kernel->ordered = kernel->axes & (VARIABLE(rank_of(scatter->inputs[2])) - 1);
    Request target = update;
    look_up(fuser, scatter, 2, &target);
    update.slot = kernel_add_store(fuser, kernel, place, &target.index);
    Formula *old = formula_load(fuser, &target, place);
    kernel->stores.items[0]->access = old->access;
    if (scatter->at->indexing.combine != COMBINE_REPLACE) {
        Formula *both = *update.slot = formula_create(fuser, kernel, FORMULA_APPLY, old->dtype);
        both->op = combining_op(scatter->at->indexing.combine);
        both->operands[0] = old;
        both->operand_count = 2;
        update.slot = &both->operands[1];
    }
    request(fuser, scatter->inputs[1], update);
}

static void assemble_scan(Fuser *fuser, const Node *scan) {
    int axis = (int)scan->at->scan.axis;
    Request element = open_kernel(fuser, scan, KERNEL_SCAN, &scan->type.shape, axis);
    Formula *running = formula_create(fuser, element.kernel, FORMULA_REDUCE, dtype_of(scan));
    running->op = combining_op(scan->at->scan.combine);
    running->operand_count = 1;
    element.index.dim[axis] =
        kernel_add_variable(fuser, element.kernel, extent_of(scan, axis), &running->over);
    *kernel_add_store(fuser, element.kernel, place_ensure(fuser, scan), &element.index) = running;
    element.slot = &running->operands[0];
    element.loops = index_variables(&element.index);
    request(fuser, scan->inputs[0], element);
}

/* Gives an input dense rows, in memory like that of the node's result. */
static Place dense_input(Fuser *fuser, const Node *node, int input) {
    const Type *type = &node->inputs[input]->type;
    Buffer *buffer = buffer_create(fuser, place_ensure(fuser, node).buffer->kind, type);
    Place rows = place_whole(fuser, buffer, &type->shape, NULL);
    deliver_input(fuser, node, input, rows);
    return rows;
}

/* How far along its rows the node is read. A top-k reads only their starts. */
static int64_t length_read(const Entry *entry) {
    int64_t last = entry->place.buffer ? INT64_MAX : 0;
    FOR_EACH (wanted, entry->requests)
        last = max_int(last, expr_high(wanted->index.dim[wanted->index.rank - 1]));
    return min_int(last, MAX_ELEMENTS) + 1;
}

static void assemble_sort(Fuser *fuser, const Node *sort) {
    int64_t wanted = length_read(entry_of(fuser, sort));
    Place rows = dense_input(fuser, sort, 0);
    Request row = open_kernel(fuser, sort, KERNEL_SORT, &sort->type.shape, rank_of(sort) - 1);
    row.kernel->length = extent_of(sort, -1);
    row.kernel->wanted = wanted;
    row.kernel->descending = sort->at->sort.descending;
    *kernel_add_store(fuser, row.kernel, place_ensure(fuser, sort), &row.index) =
        formula_load(fuser, &row, rows);
}

static void assemble_suppression(Fuser *fuser, const Node *node) {
    Place inputs[] = {dense_input(fuser, node, 0), dense_input(fuser, node, 1)};
    Request start = open_kernel(fuser, node, KERNEL_SUPPRESS, &node->type.shape, 0);
    start.kernel->length = extent_of(node, 0);
    Formula *kept = formula_create(fuser, start.kernel, FORMULA_APPLY, BOOL);
    kept->op = OP_suppress;
    *kernel_add_store(fuser, start.kernel, place_ensure(fuser, node), &start.index) = kept;
    for (int i = 0; i < COUNT_OF(inputs); i++) {
        start.index.rank = rank_of(node->inputs[i]);
        kept->operands[kept->operand_count++] = formula_load(fuser, &start, inputs[i]);
    }
}

/* Both calls name both buffers, which therefore last from the one to the other. */
static void assemble_await(Fuser *fuser, const Node *await) {
    const Node *exchange = await->inputs[0];
    const Shape *shape = &await->type.shape;
    Place result = place_ensure(fuser, await);
    Place given =
        place_whole(fuser, buffer_create(fuser, BUFFER_WORKING, &await->type), shape, NULL);
    for (int waits = 0; waits < 2; waits++) {
        Request all = open_kernel(fuser, waits ? await : exchange,
                                  waits ? KERNEL_AWAIT : KERNEL_EXCHANGE, shape, -1);
        *kernel_add_store(fuser, all.kernel, result, &all.index) = formula_load(fuser, &all, given);
    }
    deliver_input(fuser, exchange, 0, given);
}

void settle_count(Fuser *fuser, const Node *count) {
    Place value = {.buffer = buffer_create(fuser, BUFFER_WORKING, &count->type)};
    Request wanted = fill_place(fuser, count, &count->type.shape, value,
                                entry_of(fuser, count)->region, at_node(count));
    PUSH(fuser->arena, wanted.kernel->sites, (FaultSite){.layer = count->layer});
    request(fuser, count->inputs[0], wanted);
}

bool assemble(Fuser *fuser, const Node *node) {
    switch (node->op) {
    case OP_arrange: deliver_input(fuser, node, 0, place_ensure(fuser, node)); break;
    case OP_pad: assemble_pad(fuser, node); break;
    case OP_concat: assemble_concat(fuser, node); break;
    case OP_stack: assemble_stack(fuser, node); break;
    case OP_choose: assemble_choice(fuser, node); break;
    case OP_carry:
    case OP_reserve: break;
    case OP_final: assemble_final(fuser, node); break;
    case OP_repeat: assemble_repeat(fuser, node); break;
    case OP_scatter: assemble_scatter(fuser, node); break;
    case OP_scan: assemble_scan(fuser, node); break;
    case OP_argsort: assemble_sort(fuser, node); break;
    case OP_suppress: assemble_suppression(fuser, node); break;
    case OP_await: assemble_await(fuser, node); break;
    default: return assemble_attention(fuser, node);
    }
    return true;
}
