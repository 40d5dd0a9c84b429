/* Each rule against finite differences in the interpreter, and its compiled code against that. */
#include "support/graphs.h"

#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/signature.h"
#include "passes/passes.h"
#include "program/program.h"
#include "step/draws.h"

#include <math.h>

enum { USUAL_PROBES = 12, MOST_LEAVES = 8 };

/* The elements of each input whose slope is measured. */
static int probes = USUAL_PROBES;
static bool recomputes_scores;

typedef struct {
    int count;
    Node *leaves[MOST_LEAVES], *gradients[MOST_LEAVES];
} Found;

static bool is_given(void *context, const Node *leaf) {
    (void)context;
    return leaf->op == OP_input &&
           !string_equal(leaf->graph->inputs.items[leaf->at->input.index].name, "mix");
}

static void keep(void *context, Node *leaf, Node *gradient) {
    Found *found = context;
    assert_true(found->count < MOST_LEAVES);
    found->leaves[found->count] = leaf;
    found->gradients[found->count++] = gradient;
}

static double loss_at(Arena *arena, const Graph *graph, const Tensor *inputs) {
    Arena *scratch = arena_create(arena);
    double loss = tensor_get(interpreted(scratch, graph, inputs), 0);
    arena_free(scratch);
    return loss;
}

static void assert_slopes(Arena *arena, const char *text, const Graph *loss, Tensor *inputs,
                          int64_t leaf, const Tensor *gradient) {
    const double step = 1e-6;
    uint64_t seed = 5;
    for (int probe = 0; probe < probes; probe++) {
        int64_t at = random_int(&seed, 0, tensor_count(gradient) - 1);
        double *element = (double *)inputs[leaf].data + at, middle = *element;
        *element = middle + step;
        double above = loss_at(arena, loss, inputs);
        *element = middle - step;
        double slope = (above - loss_at(arena, loss, inputs)) / (2 * step);
        *element = middle;
        if (!is_close(tensor_get(gradient, at), slope, 2e-6))
            fail_msg("input %d, element %d: %.9g, but the slope is %.9g\n%s", (int)leaf, (int)at,
                     tensor_get(gradient, at), slope, text);
    }
}

static Node *narrow(Rewrite *rewrite, const Node *old, Node **inputs) {
    (void)rewrite;
    if (old->op != OP_conv && old->op != OP_conv_transpose && old->op != OP_correlate &&
        old->op != OP_matmul && old->op != OP_rnn_adjoint)
        return NULL;
    for (int i = 0; i < old->input_count; i++)
        inputs[i] = inputs[i] ? op_cast(inputs[i], F32) : NULL;
    return op_cast(op_make_from(old->op, old->at, old->input_count, inputs), F64);
}

static const Build *build_to_train(Arena *arena, const Graph *graph) {
    CompileOptions options = {device_find(arena, NULL, NULL), .threads = 2, .trains = true};
    return build_create(arena, graph, &options);
}

static void assert_compiles(Arena *arena, const char *text, const Graph *graph,
                            const Tensor *inputs, const Tensor *expected) {
    const Build *build = build_to_train(arena, graph);
    Instance *instance = instance_create(arena, program_create(arena, build));
    Tensor *outputs = NEW_ARRAY(arena, Tensor, graph->outputs.count);
    instance_bind(instance, graph->inputs.count, inputs, outputs);
    for (int i = 0; i < graph->outputs.count; i++)
        outputs[i] = tensor_create(arena, outputs[i].dtype, outputs[i].rank, outputs[i].shape);
    instance_run(instance, inputs, outputs, NULL);
    for (int i = 0; i < graph->outputs.count; i++) {
        double error = 0, size = 0;
        for (int64_t at = 0; at < tensor_count(&outputs[i]); at++) {
            error = hypot(error, tensor_get(&outputs[i], at) - tensor_get(&expected[i], at));
            size = hypot(size, tensor_get(&expected[i], at));
        }
        if (!(error <= 2e-5 * size))
            fail_msg("compiled gradient %d is off by %g of its size\n%s", i, error / size, text);
    }
}

/* The loss is a random mix of the elements of the text's last node. */
static Graph *gradients_of(Arena *arena, const char *text, Found *found, Node **loss) {
    GradientRequest request = {is_given, keep, found, recomputes_scores};
    Graph *graph = write_out_draws(graph_of_text(arena, text), &request, NULL);
    Node *y = graph->outputs.items[0].node;
    Node *mixed = op_mul(y, graph_add_input(graph, "mix", y->type));
    *loss = op_reshape(op_reduce(OP_sum, mixed, AXIS(rank_of(y)) - 1), (Shape){0});
    gradients_add(*loss, op_like(*loss, 1), &request);
    assert_true(found->count > 0);
    graph->outputs.count = 0;
    for (int i = 0; i < found->count; i++)
        graph_add_output(graph, "gradient", found->gradients[i]);
    return graph;
}

/* Symbols are run at 5. */
static void check(Arena *outer, const char *text, bool compiles) {
    Arena *arena = arena_create(outer);
    Found found = {0};
    Node *loss = NULL;
    const Graph *graph = gradients_of(arena, text, &found, &loss);
    Tensor *inputs = random_inputs(arena, graph, (int64_t[]){5, 5}, 11);
    const Tensor *gradients = interpreted(arena, pass_expand_norms(graph), inputs);
    const Graph *forward = pass_expand_norms(graph_copy(arena, graph, NULL, loss));
    for (int i = 0; i < found.count; i++)
        assert_slopes(arena, text, forward, inputs, found.leaves[i]->at->input.index,
                      &gradients[i]);
    int floats = 0;
    FOR_EACH (input, graph->inputs)
        floats += is_float(dtype_of(input->node));
    assert_int_equal(found.count, floats - 1);
    if (compiles) /* in float32, which has tiles and algorithms of its own */
        assert_compiles(arena, text, graph_rewrite(graph, narrow, NULL), inputs, gradients);
    arena_free(arena);
}

static void check_all(Arena *arena, const char *const *texts, int count) {
    for (int i = 0; i < count; i++)
        check(arena, texts[i], true);
}

#define IN(name, shape) "%" name " = input \"" name "\" f64[" shape "]\n"
#define INDEX(name, shape) "%" name " = input \"" name "\" i64[" shape "]\n"
#define DYNAMIC "symbol s0 from 1 example 3\n"

/* Keeps the operand within the function's domain. */
static const char *operand_for(Op op) {
    if (op == OP_acosh)
        return "%v = exp(%x)\n%u = exp(%v)\n";
    if (op == OP_sqrt || op == OP_pow || op == OP_log || op == OP_log2 || op == OP_log10)
        return "%u = exp(%x)\n";
    if (op == OP_asin || op == OP_acos || op == OP_atanh || op == OP_log1p)
        return "%u = tanh(%x)\n";
    return "%v = add(%x, %x)\n%u = add(%v, %v)\n";
}

TEST(every_elementwise_operator) {
    for (Op op = 0; (int)op < OP_COUNT; op++) {
        OpClass class = op_info[op].class;
        if (!is_elementwise(op) || class == CLASS_LOWERED || class == CLASS_COMPARISON ||
            class == CLASS_BITWISE || op == OP_cast || op == OP_where || op == OP_detach ||
            op == OP_surrogate)
            continue;
        bool binary = op_info[op].least_inputs == 2;
        check(arena,
              string_format(arena, "%s%s%s%%y = %s(%%u%s)\n", IN("x", "19"),
                            binary ? IN("z", "19") : "", operand_for(op), op_info[op].name,
                            binary ? ", %z" : ""),
              false);
    }
}

TEST(a_detached_value_passes_nothing) {
    Found found = {0};
    Graph *graph =
        graph_of_text(arena, IN("x", "") IN("z", "") "%d = detach(%x)\n%y = mul(%d, %z)\n");
    Node *loss = graph->outputs.items[0].node;
    gradients_add(loss, op_like(loss, 1), &(GradientRequest){is_given, keep, .context = &found});
    assert_int_equal(found.count, 1);
    assert_ptr_equal(found.leaves[0], graph->inputs.items[1].node);
}

TEST(a_surrogate_passes_all_to_its_stand_in) {
    Found found = {0};
    Graph *graph = graph_of_text(arena, IN("x", "") IN("z", "") "%y = surrogate(%x, %z)\n");
    Node *loss = graph->outputs.items[0].node;
    gradients_add(loss, op_like(loss, 1), &(GradientRequest){is_given, keep, .context = &found});
    assert_int_equal(found.count, 1);
    assert_ptr_equal(found.leaves[0], graph->inputs.items[1].node);
}

TEST(movement) {
    static const char *const texts[] = {
        IN("x", "3, 1, 4") "%b = broadcast(%x) shape=[3, 5, 4]\n%p = permute(%b) order=[2, 0, "
                           "1]\n%y = reshape(%p) shape=[6, 10]\n",
        DYNAMIC IN("x", "s0, 11") "%a = slice(%x) axis=1 start=9 count=3 step=-3\n%b = slice(%x) "
                                  "axis=1 start=2 count=3 step=4\n%y = concat(%a, %b, %a) axis=0\n",
        IN("x", "2, 12, 3") "%u = unfold(%x) axis=1 size=3 stride=2 dilation=2\n%y = pad(%u) "
                            "before=[1, 0, 0, 2] after=[0, 1, 0, 1] value=3\n",
        IN("x", "4, 5, 3") INDEX("i", "9") INDEX("j", "9") "%y = gather(%x, %i, %j)\n",
        IN("x", "4, 3") IN("u", "1, 3") INDEX("i", "1") "%y = scatter(%x, %u, %i)\n",
        IN("x", "4, 3") IN("u", "9, 3") INDEX(
            "i", "9") "%a = scatter(%x, %u, %i) combine=add\n%b = scatter(%x, %u, %i) combine=mul\n"
                      "%c = scatter(%x, %u, %i) combine=max\n%d = scatter(%x, %u, %i) "
                      "combine=min\n%y = concat(%a, %b, %c, %d) axis=0\n",
        IN("x", "6") IN("z", "6") "%c = lt(%x, %z)\n%e = exp(%x)\n%y = where(%c, %e, %z)\n",
    };
    check_all(arena, texts, COUNT_OF(texts));
}

/* The side not taken is NaN, and so are its slopes. */
TEST(only_the_branch_taken_counts) {
    check(arena,
          IN("x",
             "6") "%e = exp(%x)\n%n = neg(%e)\n%s = sum(%n) axes=[0]\n%t = reshape(%s) shape=[]\n"
                  "%zero = constant() dtype=f64 value=0\n%c = lt(%t, %zero)\n%good = mul(%e, "
                  "%x)\n%bad = sqrt(%n)\n%y = choose(%c, %good, %bad)\n",
          true);
}

TEST(rows) {
    static const char *const texts[] = {
        DYNAMIC IN("x", "s0, 4, 3") "%a = sum(%x) axes=[0, 2]\n%b = mean(%x) axes=[0, 2]\n%c = "
                                    "max(%x) axes=[0, 2]\n%d = min(%x) axes=[0, 2]\n"
                                    "%y = concat(%a, %b, %c, %d) axis=0\n",
        IN("x", "9, 3") "%r = relu(%x)\n%a = product(%r) axes=[1]\n%b = scan(%r) axis=1 "
                        "combine=mul\n%y = concat(%a, %b) axis=1\n",
        IN("x", "5, 3") "%a = scan(%x) axis=0 combine=add\n%b = scan(%x) axis=0 combine=max\n%c = "
                        "scan(%x) axis=0 combine=mul\n%y = concat(%a, %b, %c) axis=0\n",
        IN("x", "3, 20") "%a = softmax(%x) axis=1\n%b = log_softmax(%x) axis=0\n%y = add(%a, %b)\n",
        IN("x", "3, 4, 19") "%a = normalize(%x) axes=[1, 2] centered=true epsilon=0.01\n%b = "
                            "normalize(%x) axes=[2] epsilon=0.01\n%y = add(%a, %b)\n",
        IN("x", "5, 18, 17, 15") IN("g", "18")
            IN("b", "18") "%m = weight \"m\" f64[18]\n%v = weight \"v\" f64[18] range=[0.5, 1]\n"
                          "%w = weight \"w\" f64[18, 18, 1, 1]\n%c = conv(%x, %w)\n"
                          "%a = batch_norm(%c, %g, %b, %m, %v) training=true epsilon=0.02\n%e = "
                          "batch_norm(%c, %g, %b, %m, %v) epsilon=0.02\n%y = add(%a, %e)\n",
    };
    check_all(arena, texts, COUNT_OF(texts));
}

TEST(products) {
    static const char *const texts[] = {
        DYNAMIC IN("a", "2, s0, 7") IN("b", "2, 7, 20") "%y = matmul(%a, %b)\n",
        IN("a", "3, 5, 7")
            IN("w", "18, 7") "%t = permute(%w) order=[1, 0]\n%r = reshape(%t) shape=[1, 7, 18]\n%b "
                             "= broadcast(%r) shape=[3, 7, 18]\n%y = matmul(%a, %b)\n",
        IN("x", "4, 16, 25, 24") IN("w", "32, 16, 3, 3")
            IN("b", "32") "%y = conv(%x, %w, %b) before=[1, 1] after=[1, 1]\n",
        IN("x", "2, 6, 10, 9") IN(
            "w",
            "8, 3, 3, 2") "%y = conv(%x, %w) stride=[2, 3] before=[1, 0] after=[1, 2] groups=2\n",
        IN("x", "3, 20, 9, 8") IN(
            "w",
            "20, 1, 3, 3") "%y = conv(%x, %w) stride=[2, 1] before=[1, 1] after=[1, 1] groups=20\n",
        "symbol s0 from 5 example 8\n" IN("x", "2, 3, s0")
            IN("w", "5, 3, 2") "%y = conv(%x, %w) stride=[2] dilation=[3] before=[1]\n",
        IN("x", "1, 2, 4, 5, 4") IN("w", "4, 2, 1, 2, 3") "%y = conv(%x, %w) stride=[2, 1, 1]\n",
        IN("x", "2, 4, 5, 4") IN("w", "4, 3, 3, 2")
            IN("b", "6") "%y = conv_transpose(%x, %w, %b) stride=[2, 3] before=[1, 0] after=[0, "
                         "-2] groups=2\n",
    };
    check_all(arena, texts, COUNT_OF(texts));
}

/* One block of tiles; blocks of images; blocks of rows, and the weight's gradient in parts. */
TEST(winograd) {
    static const char *const texts[] = {
        IN("x", "4, 33, 10, 9")
            IN("w", "35, 33, 3, 3") "%y = conv(%x, %w) before=[1, 2] after=[1, 0]\n",
        IN("x", "24, 32, 7, 7")
            IN("w", "32, 32, 3, 3") "%y = conv_transpose(%x, %w) before=[1, 1] after=[1, 1]\n",
        IN("x", "4, 32, 55, 59") IN("w", "32, 32, 3, 3") "%y = conv(%x, %w)\n",
    };
    probes = 1;
    check_all(arena, texts, COUNT_OF(texts));
    probes = USUAL_PROBES;
}

TEST(pools) {
    static const char *const settings[] = {
        "size=[3, 3] stride=[2, 2] before=[1, 1] after=[1, 1]",
        "size=[3, 3] stride=[2, 2] ceil_mode=true",
        "size=[3, 3] stride=[2, 2] before=[1, 1] after=[1, 1] ceil_mode=true counts_padding=true",
        "size=[2, 2] stride=[4, 1] dilation=[1, 3]",
    };
    for (int i = 0; i < COUNT_OF(settings); i++)
        check(arena,
              string_format(
                  arena, "%s%%a = max_pool(%%x) %s\n%%b = avg_pool(%%x) %s\n%%y = add(%%a, %%b)\n",
                  IN("x", "2, 3, 6, 8"), settings[i], settings[i]),
              true);
}

TEST(attention) {
    static const char *const texts[] = {
        DYNAMIC IN("q", "2, 4, s0, 6") IN("k", "2, 2, s0, 6")
            IN("v", "2, 2, s0, 5") "%y = attention(%q, %k, %v) scale=0.4 causal=true\n",
        IN("q", "1, 2, 5, 6") IN("k", "1, 2, 4, 6") IN("v", "1, 2, 4, 5")
            IN("m", "1, 2, 5, 4") "%y = attention(%q, %k, %v, %m) scale=0.4\n",
        IN("q", "1, 2, 9, 6") IN("k", "1, 2, 2, 6")
            IN("v", "1, 2, 2, 5") "%m = input \"m\" bool[1, 2, 9, 2]\n%y = attention(%q, %k, %v, "
                                  "%m) scale=1 zero_empty=true\n",
    };
    check_all(arena, texts, COUNT_OF(texts));
    recomputes_scores = true; /* as only a GPU compiles it */
    for (int i = 0; i < COUNT_OF(texts); i++)
        check(arena, texts[i], false);
    recomputes_scores = false;
}

#define CELL(rows, shown) \
    DYNAMIC IN("x", "s0, 3, 4") IN("h", "3, " shown) IN("wi", rows ", 4") \
        IN("wh", rows ", " shown) IN("bi", rows) IN("bh", rows)

TEST(recurrent_layers) {
    static const char *const texts[] = {
        CELL("6", "6") "%y = rnn(%x, %h, _, %wi, %wh, %bi, %bh, _) cell=tanh\n",
        CELL("6", "6") "%y = rnn(%x, %h, _, %wi, %wh, %bi, %bh, _) cell=relu reverse=true\n",
        CELL("18", "6") "%y = rnn(%x, %h, _, %wi, %wh, %bi, %bh, _) cell=gru reverse=true\n",
        CELL("24", "6") IN("c", "3, 6") "%y = rnn(%x, %h, %c, %wi, %wh, %bi, %bh, _) cell=lstm\n",
        CELL("24", "5") IN("c", "3, 6") IN(
            "wr", "5, 6") "%y = rnn(%x, %h, %c, %wi, %wh, %bi, %bh, %wr) cell=lstm reverse=true\n",
    };
    check_all(arena, texts, COUNT_OF(texts));
}

#define LONG_CELL(rows) \
    "symbol s0 from 1 example 9\n" IN("x", "s0, 3, 4") IN("h", "3, 6") IN("wi", rows ", 4") \
        IN("wh", rows ", 6") IN("b", rows)

/* The products are the input's, a step's each way, and the gradients of x, h and both weights. */
TEST(an_rnn_keeps_its_steps_products_for_its_gradient) {
    static const char *const texts[] = {
        LONG_CELL("18") "%y = rnn(%x, %h, _, %wi, %wh, %b, %b, _) cell=gru reverse=true\n",
        LONG_CELL("24") "%y = rnn(%x, %h, %h, %wi, %wh, %b, _, _) cell=lstm\n",
    };
    for (int i = 0; i < COUNT_OF(texts); i++) {
        const Graph *graph = gradients_of(arena, texts[i], &(Found){0}, &(Node *){NULL});
        int products = 0;
        const Build *build = build_to_train(arena, graph);
        FOR_EACH (launch, build->launches)
            products += launch->product_flops > 0;
        assert_int_equal(products, 7);
        const Tensor *inputs = random_inputs(arena, graph, (int64_t[]){5}, 11);
        assert_compiles(arena, texts[i], graph, inputs, interpreted(arena, graph, inputs));
    }
}

static const double *dropout_mask(Arena *arena, const char *attributes, uint64_t seed,
                                  uint64_t batch, uint64_t layer) {
    Graph *graph = graph_of_text(
        arena, string_format(arena, "%s%%y = dropout(%%x) training=true rate=0.3 %s\n",
                             IN("x", "200, 100"), attributes));
    graph = write_out_draws(graph, &(GradientRequest){.wanted = is_given}, NULL);
    Tensor *inputs = random_inputs(arena, graph, NULL, 1);
    for (int64_t i = 0; i < tensor_count(inputs); i++)
        tensor_set(inputs, i, 0.7);
    draw_key(seed, batch, layer, inputs[1].data);
    return interpreted(arena, graph, inputs)->data;
}

/* Of 20,000 draws, a share is within 0.015 of its expectation at more than four deviations. */
TEST(draws_are_fair_and_independent) {
    const double *mask = dropout_mask(arena, "", 1, 0, 0);
    const double *others[] = {dropout_mask(arena, "", 2, 0, 0), dropout_mask(arena, "", 1, 1, 0),
                              dropout_mask(arena, "", 1, 0, 1), mask + 1, mask + 100};
    assert_memory_equal(mask, dropout_mask(arena, "", 1, 0, 0), 20000 * sizeof *mask);
    for (int other = 0; other < COUNT_OF(others); other++) {
        double kept = 0, both = 0;
        for (int i = 0; i < 19900; i++) {
            assert_true(mask[i] == 0 || is_close(mask[i], 1, 1e-12));
            kept += mask[i] / 19900;
            both += mask[i] * others[other][i] / 19900;
        }
        assert_true(fabs(kept - 0.7) < 0.015 && fabs(both - 0.49) < 0.015);
    }
    mask = dropout_mask(arena, "shared=[1]", 1, 0, 0);
    for (int i = 0; i < 20000; i++)
        assert_true(mask[i] == mask[i - i % 100]);
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_elementwise_operator),
        cmocka_unit_test(a_detached_value_passes_nothing),
        cmocka_unit_test(a_surrogate_passes_all_to_its_stand_in),
        cmocka_unit_test(movement),
        cmocka_unit_test(only_the_branch_taken_counts),
        cmocka_unit_test(rows),
        cmocka_unit_test(products),
        cmocka_unit_test(winograd),
        cmocka_unit_test(pools),
        cmocka_unit_test(attention),
        cmocka_unit_test(recurrent_layers),
        cmocka_unit_test(an_rnn_keeps_its_steps_products_for_its_gradient),
        cmocka_unit_test(draws_are_fair_and_independent),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
