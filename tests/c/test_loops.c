/* Random nests of loops and branches, compiled against interpreted. They work on integers, so that
 * every result is exact however many turns it takes. TAPER_SEEDS runs more. */
#include "compile/plan.h"
#include "graph/build.h"
#include "graph/loops.h"
#include "support/trials.h"

enum { DEEPEST = 3, MOST_CARRIES = 4, MOST_VALUES = 128 };

/* Every value is an i32 matrix of one square shape. */
typedef struct {
    Graph *graph;
    uint64_t random;
    Expr side;
    int count, depth;
    Node *values[MOST_VALUES]; /* that are in scope */
} Draft;

static int draw(Draft *draft, int low, int high) {
    return (int)random_int(&draft->random, low, high);
}

static Node *pick(Draft *draft) {
    int first = draw(draft, 0, 1) && draft->count > 3 ? draft->count - 3 : 0;
    return draft->values[draw(draft, first, draft->count - 1)];
}

static void add_value(Draft *draft, Node *value) {
    ensure(draft->count < MOST_VALUES);
    draft->values[draft->count++] = value;
}

static Node *low_bits(Node *x, int mask) {
    return op_binary(OP_bit_and, x, op_like(x, mask));
}

static Node *scalar_of(Node *x, int mask) {
    return low_bits(op_reshape(op_reduce(OP_sum, x, AXIS(0) | AXIS(1)), (Shape){0}), mask);
}

static Node *row_written(Draft *draft, Node *x, Node *from) {
    Node *index = op_cast(scalar_of(pick(draft), 1), I64);
    return op_scatter(x, op_select(from, 0, fixed(0)), 1, &index, false,
                      draw(draft, 0, 1) ? COMBINE_ADD : COMBINE_REPLACE);
}

static Node *draw_operation(Draft *draft) {
    Node *a = pick(draft), *b = pick(draft);
    Expr rest = expr_plus(draft->side, -1);
    switch (draw(draft, 0, 9)) {
    case 0: return op_add(a, b);
    case 1: return op_binary(OP_bit_xor, op_mul(a, op_like(a, 3)), b);
    case 2: return op_transpose(a, 0, 1);
    case 3: return row_written(draft, a, b);
    case 4: return op_sub(a, op_reduce(OP_max, b, AXIS(1)));
    case 5: return op_pad_axis(op_slice(a, 1, fixed(1), rest, 1), 1, fixed(0), fixed(1));
    case 6: return op_take(a, 0, op_cast(low_bits(op_select(b, 1, fixed(0)), 1), I64), false);
    case 7: {
        Node *parts[] = {op_slice(a, 0, fixed(1), rest, 1), op_slice(b, 0, fixed(0), fixed(1), 1)};
        return op_concat(2, parts, 0);
    }
    case 8: {
        Node *left = op_cast(low_bits(a, 7), F32);
        return op_cast(op_matmul(left, op_cast(low_bits(b, 7), F32)), I32);
    }
    default: return op_broadcast(op_like(a, draw(draft, 0, 2)), a->type.shape);
    }
}

static void draw_steps(Draft *draft, int count);

static void draw_branch(Draft *draft) {
    Node *inputs[3] = {op_cast(scalar_of(pick(draft), 1), BOOL)};
    for (int side = 1, outer = draft->count; side <= 2; side++) {
        draw_steps(draft, draw(draft, 0, 2));
        inputs[side] = draft->values[draft->count - 1];
        draft->count = outer;
    }
    add_value(draft, op_make_from(OP_choose, NULL, 3, inputs));
}

static Node *draw_next(Draft *draft, Node *carry) {
    switch (draw(draft, 0, 5)) {
    case 0: return row_written(draft, carry, pick(draft));
    case 1: return op_transpose(row_written(draft, op_transpose(carry, 0, 1), pick(draft)), 0, 1);
    default: return pick(draft);
    }
}

/* It turns from 0 to 3 times. */
static void draw_loop(Draft *draft) {
    Node *turns = scalar_of(pick(draft), 3), *pairs[4 + 2 * MOST_CARRIES];
    Node *head = pairs[0] = op_carry(op_cast(turns, BOOL), NULL);
    pairs[2] = op_carry(turns, head);
    int outer = draft->count, end = 4 + 2 * draw(draft, 1, MOST_CARRIES);
    for (int i = 4; i < end; i += 2)
        pairs[i] = op_carry(draw(draft, 0, 1) ? pick(draft) : draw_operation(draft), head);
    for (int i = 4; i < end; i += 2)
        if (draw(draft, 0, 3))
            add_value(draft, pairs[i]);
    draw_steps(draft, draw(draft, 0, 4));
    for (int i = 4; i < end; i += 2)
        pairs[i + 1] = draw_next(draft, pairs[i]);
    pairs[3] = op_sub(pairs[2], op_like(turns, 1));
    pairs[1] = op_cast(pairs[3], BOOL);
    Node *loop = op_make_from(OP_while, NULL, end, pairs);
    draft->count = outer;
    for (int i = 4; i < end; i += 2)
        add_value(draft, op_final(loop, pairs[i]));
}

static void draw_steps(Draft *draft, int count) {
    draft->depth++;
    while (count--) {
        int kind = draft->depth > DEEPEST ? 2 : draw(draft, 0, 4);
        if (kind == 0)
            draw_loop(draft);
        else if (kind == 1)
            draw_branch(draft);
        else
            add_value(draft, draw_operation(draft));
    }
    draft->depth--;
}

static Graph *random_loops(Arena *arena, uint64_t seed) {
    Draft draft = {.graph = graph_create(arena), .random = seed};
    draft.side =
        draw(&draft, 0, 3) ? fixed(draw(&draft, 2, 9)) : graph_add_symbol(draft.graph, 2, 9, 3);
    Type type = {.dtype = I32, .shape = SHAPE(draft.side, draft.side)};
    add_value(&draft, graph_add_input(draft.graph, "x", type));
    add_value(&draft, graph_add_input(draft.graph, "y", type));
    draw_steps(&draft, draw(&draft, 0, 2));
    draw_loop(&draft);
    draw_steps(&draft, draw(&draft, 0, 3));
    graph_add_output(draft.graph, "last", draft.values[draft.count - 1]);
    for (int more = draw(&draft, 0, 3); more; more--)
        graph_add_output(draft.graph, "other", pick(&draft));
    return draft.graph;
}

static void try_seeds(Arena *arena, bool compiles, int usual) {
    Trials *trials = trials_create(arena, compiles);
    Seeds seeds = seeds_to_try(usual);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++)
        trials_add(trials, random_loops(trials_arena(trials), seed), seed);
    trials_finish(trials);
}

TEST(simulated_loops_match_the_interpreter) {
    try_seeds(arena, false, 150);
}

TEST(compiled_loops_match_the_interpreter) {
    try_seeds(arena, true, 8);
}

#define STACKING \
    "%x = input \"x\" f32[1000, 8]\n%row = input \"row\" f32[8]\n%n = input \"n\" i64[]\n" \
    "%zero = constant() dtype=i64 value=0\n%one = constant() dtype=i64 value=1\n" \
    "%starts = lt(%zero, %n)\n%head = carry(%starts) in \"body\"\n" \
    "%i = carry(%zero, %head) in \"body\"\n%stack = carry(%x, %head) in \"body\"\n" \
    "%written = scatter(%stack, %row, %i)\n%next = add(%i, %one)\n%goes = lt(%next, %n)\n" \
    "%loop = while(%head, %goes, %i, %next, %stack, %written)\n%y = final(%loop, %stack)\n"

static void build(void *graph) {
    Arena *arena = ((Graph *)graph)->arena;
    build_create(arena, graph, &(CompileOptions){device_find(arena, NULL, NULL), .threads = 1});
}

TEST(a_turn_writes_its_row_and_copies_no_other) {
    const Build *built =
        build_create(arena, graph_of_text(arena, STACKING),
                     &(CompileOptions){device_find(arena, NULL, NULL), .threads = 1});
    double elements = 0;
    FOR_EACH (step, built->plan->run)
        if (while_around(step->kernel->region, NULL))
            elements += kernel_trips(step->kernel, step->kernel->axes);
    assert_in_range(elements, 8, 12);
}

TEST(only_a_final_leads_out_of_a_loop) {
    Graph *graph = graph_of_text(arena, STACKING "%leak = add(%y, %written)\n");
    assert_fails(build, graph, ERROR_UNSUPPORTED, "layer 'body': its loop has an effect outside");
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(simulated_loops_match_the_interpreter),
        cmocka_unit_test(compiled_loops_match_the_interpreter),
        cmocka_unit_test(a_turn_writes_its_row_and_copies_no_other),
        cmocka_unit_test(only_a_final_leads_out_of_a_loop),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
