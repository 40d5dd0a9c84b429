/* torch.while_loop, scan, map and associative_scan. */
#include "graph/loops.h"
#include "pt2/importer.h"
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

/* A scan or map of a fixed length is unrolled if that makes no more copies of a body than this.
 * It then has gradients, int8 and GPUs, and its compiling takes longer with each copy. */
enum { MOST_COPIES = 32 };

typedef LIST(Value) Values;

/* A loop whose body is being imported. */
typedef struct {
    Call *call;
    Node *head;
    LIST(Node *) pairs; /* of a carry and its next value */
    int first_assertion;
    const Value *outside; /* the list of what the body reads and does not carry */
    Node **contents;      /* of their memory, before the loop */
} OpenLoop;

static const Value *arg_list_at(Call *call, int position) {
    const Value *list = arg_at(call, position);
    if (list->kind != VALUE_LIST)
        unsupported("it has a form from an older PyTorch; export it with a newer one");
    return list;
}

static Node *contents_of(const Value *value) {
    return value->alias ? alias_whole(value).node : NULL;
}

static void give_next(OpenLoop *loop, Node *carry, Node *next) {
    PUSH(loop->call->scratch, loop->pairs, carry);
    PUSH(loop->call->scratch, loop->pairs, next);
}

static OpenLoop open_loop(Call *call, Node *starts, const Value *outside) {
    OpenLoop loop = {.call = call,
                     .head = op_carry(starts, NULL),
                     .first_assertion = call->graph->assertions.count,
                     .outside = outside,
                     .contents = NEW_ARRAY(call->scratch, Node *, outside->count)};
    give_next(&loop, loop.head, NULL);
    for (int i = 0; i < outside->count; i++)
        loop.contents[i] = contents_of(&outside->items[i]);
    return loop;
}

/* An assertion that fails in the body ends the loop, and is carried out of it. */
static Node *close_loop(OpenLoop *loop, Node *goes_on) {
    Graph *graph = loop->call->graph;
    for (int i = 0; i < loop->outside->count; i++)
        if (contents_of(&loop->outside->items[i]) != loop->contents[i])
            unsupported("its body writes to a tensor from outside; carry that tensor instead");
    for (int i = loop->first_assertion; i < graph->assertions.count; i++) {
        Node **violated = &graph->assertions.items[i].violated;
        Node *carry = op_carry(op_integer(graph, BOOL, 0), loop->head);
        give_next(loop, carry, *violated);
        goes_on = both(goes_on, negated(*violated));
        *violated = carry;
    }
    loop->pairs.items[1] = goes_on;
    Node *closed = op_make_from(OP_while, NULL, loop->pairs.count, loop->pairs.items);
    for (int i = loop->first_assertion; i < graph->assertions.count; i++)
        graph->assertions.items[i].violated = op_final(closed, graph->assertions.items[i].violated);
    return closed;
}

/* The subgraph's results, of which there must be `least`. */
static Value import_on(Call *call, int position, Values own, const Value *outside, int least) {
    Values operands = {0};
    FOR_EACH (value, own)
        PUSH(call->scratch, operands, *value);
    for (int i = 0; i < outside->count; i++) {
        Value value = outside->items[i];
        value.node = value.alias ? alias_read(value.alias) : value.node;
        PUSH(call->scratch, operands, value);
    }
    Value results = import_subgraph(call->importer, arg_graph_at(call, position), operands.count,
                                    operands.items);
    if (results.count < least)
        damaged("a loop's subgraph gives too few results");
    return results;
}

/* A Python int is carried as a scalar. */
static Value carried(Call *call, const Value *value) {
    return value->kind == VALUE_TENSOR
               ? (Value){.kind = VALUE_TENSOR, .node = value->node}
               : (Value){.kind = VALUE_NUMBER, .node = value_as(call, value, I64)};
}

static Values all_carried(Call *call, const Value *list, int count) {
    Values values = {0};
    for (int i = 0; i < count; i++)
        PUSH(call->scratch, values, carried(call, &list->items[i]));
    return values;
}

static void make_carries(const OpenLoop *loop, Values values) {
    FOR_EACH (value, values)
        value->node = op_carry(value->node, loop->head);
}

static void give_finals(Call *call, Node *closed, Values carries) {
    FOR_EACH (carry, carries)
        give_value(call, (Value){.kind = carry->kind, .node = op_final(closed, carry->node)});
}

static Node *test(Call *call, Values state, const Value *outside) {
    Value results = import_on(call, 0, state, outside, 1);
    return op_reshape(value_as(call, &results.items[0], BOOL), (Shape){0});
}

/* The condition is imported twice: for the first values, and at the end of the body. */
static Node *while_loop(Call *call) {
    const Value *firsts = arg_list_at(call, 2), *outside = arg_list_at(call, 3);
    Values state = all_carried(call, firsts, firsts->count);
    OpenLoop loop = open_loop(call, test(call, state, outside), outside);
    make_carries(&loop, state);
    Value results = import_on(call, 1, state, outside, state.count);
    Values next = all_carried(call, &results, state.count);
    for (int i = 0; i < state.count; i++)
        give_next(&loop, state.items[i].node, next.items[i].node);
    give_finals(call, close_loop(&loop, test(call, next, outside)), state);
    return NULL;
}

/* A pass along the first axis of some tensors. The body takes the state, a row of each and what is
 * outside. It gives the next state, and from result `first_stacked` on, rows to be stacked. */
typedef struct {
    Values state, tensors;
    const Value *outside;
    int first_stacked;
} Sweep;

/* The row is `index` if there is one, and else `place`. */
static Value import_step(Call *call, const Sweep *sweep, Values state, Node *index, int place) {
    Values own = {0};
    FOR_EACH (value, state)
        PUSH(call->scratch, own, *value);
    FOR_EACH (tensor, sweep->tensors) {
        Node *row = index ? op_take(tensor->node, 0, index, false)
                          : op_select(tensor->node, 0, fixed(place));
        PUSH(call->scratch, own, (Value){.kind = VALUE_TENSOR, .node = row});
    }
    return import_on(call, 0, own, sweep->outside, state.count);
}

static void unroll(Call *call, const Sweep *sweep, int length) {
    Value *steps = NEW_ARRAY(call->scratch, Value, length);
    Values state = sweep->state;
    for (int i = 0; i < length; i++) {
        steps[i] = import_step(call, sweep, state, NULL, i);
        state = all_carried(call, &steps[i], state.count);
    }
    FOR_EACH (value, state)
        give_value(call, *value);
    Node **rows = NEW_ARRAY(call->scratch, Node *, length);
    for (int result = sweep->first_stacked; result < steps->count; result++) {
        bool is_given = steps->items[result].kind != VALUE_NONE;
        for (int i = 0; is_given && i < length; i++)
            rows[i] = op_unsqueeze(value_tensor(&steps[i].items[result]), 0);
        give(call, is_given ? op_concat(length, rows, 0) : NULL);
    }
}

/* Each stack is a carry into which the turn scatters its row, which lowering does in place. */
static void loop_along(Call *call, const Sweep *sweep, Expr length) {
    Graph *graph = call->graph;
    Node *zero = op_integer(graph, I64, 0), *end = op_extent(graph, length);
    OpenLoop loop = open_loop(call, op_binary(OP_lt, zero, end), sweep->outside);
    Node *index = op_carry(zero, loop.head);
    make_carries(&loop, sweep->state);
    Value results = import_step(call, sweep, sweep->state, index, 0);
    for (int i = 0; i < sweep->state.count; i++)
        give_next(&loop, sweep->state.items[i].node, carried(call, &results.items[i]).node);
    Node **stacks = NEW_ARRAY(call->scratch, Node *, results.count);
    for (int i = sweep->first_stacked; i < results.count; i++) {
        if (results.items[i].kind == VALUE_NONE)
            continue;
        Node *row = value_tensor(&results.items[i]);
        Node *empty = filled(graph, dtype_of(row), shape_with(&row->type.shape, 0, length), 0);
        stacks[i] = op_carry(empty, loop.head);
        give_next(&loop, stacks[i], op_scatter(stacks[i], row, 1, &index, false, COMBINE_REPLACE));
    }
    Node *next = op_add(index, op_integer(graph, I64, 1));
    give_next(&loop, index, next);
    Node *closed = close_loop(&loop, op_binary(OP_lt, next, end));
    give_finals(call, closed, sweep->state);
    for (int i = sweep->first_stacked; i < results.count; i++)
        give(call, stacks[i] ? op_final(closed, stacks[i]) : NULL);
}

static Values arg_rows_at(Call *call, int position) {
    const Value *list = arg_list_at(call, position);
    if (!list->count)
        reject("it has no tensor to go along");
    for (int i = 0; i < list->count; i++) {
        const Node *tensor = value_tensor(&list->items[i]);
        if (!rank_of(tensor) ||
            !graph_assume_eq(call->graph, extent_of(tensor, 0), extent_of(list->items->node, 0)))
            reject("its tensors must have first dimensions of one size");
    }
    return all_carried(call, list, list->count);
}

/* Gives the last state, and then the stacks. */
static void run_sweep(Call *call, const Sweep *sweep) {
    ensure(sweep->tensors.items);
    Expr length = extent_of(sweep->tensors.items->node, 0);
    int64_t *copies = &call->importer->unrolled_copies, outer = *copies;
    int64_t all = (outer ? outer : 1) * (expr_is_fixed(length) ? length.constant : 0);
    if (!all || all > MOST_COPIES) {
        loop_along(call, sweep, length);
        return;
    }
    *copies = all;
    unroll(call, sweep, (int)length.constant);
    *copies = outer;
}

static Node *scan(Call *call) {
    const Value *firsts = arg_list_at(call, 1);
    Values state = all_carried(call, firsts, firsts->count);
    run_sweep(call, &(Sweep){state, arg_rows_at(call, 2), arg_list_at(call, 3), state.count});
    return NULL;
}

static Node *map(Call *call) {
    run_sweep(call, &(Sweep){.tensors = arg_rows_at(call, 1), .outside = arg_list_at(call, 2)});
    return NULL;
}

/* From left to right: the first rows are the state, and each later state is stacked after them. */
static Node *associative_scan(Call *call) {
    Values whole = arg_rows_at(call, 1);
    Sweep sweep = {.outside = arg_list_at(call, 2)};
    FOR_EACH (tensor, whole) {
        Node *x = tensor->node, *first = op_select(x, 0, fixed(0));
        Node *rest = op_slice(x, 0, fixed(1), expr_plus(extent_of(x, 0), -1), 1);
        PUSH(call->scratch, sweep.state, (Value){.kind = VALUE_TENSOR, .node = first});
        PUSH(call->scratch, sweep.tensors, (Value){.kind = VALUE_TENSOR, .node = rest});
    }
    run_sweep(call, &sweep);
    if (call->results.count != 2 * whole.count)
        damaged("a loop's subgraph gives too many results");
    for (int i = 0; i < whole.count; i++) {
        Node *parts[] = {op_slice(whole.items[i].node, 0, fixed(0), fixed(1), 1),
                         call->results.items[whole.count + i].node};
        call->results.items[i].node = op_concat(2, parts, 0);
    }
    call->results.count = whole.count;
    return NULL;
}

const Operator looping_operators[] = {
    {"higher_order.while_loop", while_loop, 0, 0},
    {"higher_order.scan", scan, 0, 0},
    {"higher_order.map_impl", map, 0, 0},
    {"higher_order.associative_scan", associative_scan, 0, 0},
    {0},
};
