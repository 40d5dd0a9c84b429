#include "support/oracle.h"

#include "base/integer.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/signature.h"
#include "support/graphs.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SHAKES = 32, MARGIN = 4, MOST_GROWTH = 50, MOST_ELEMENTS = 300000 };

static Scalar special_value(DType dtype, uint64_t *random) {
    int64_t kind = random_int(random, 0, 4);
    if (kind < 2)
        return kind ? scalar_lowest(dtype) : scalar_highest(dtype);
    if (is_float(dtype))
        return (Scalar){.real = kind == 2 ? NAN : kind == 3 ? 0.0 : -0.0};
    return (Scalar){.integer = random_int(random, -(INT64_MAX / 2), INT64_MAX / 2)};
}

static void fill_input(Tensor *tensor, const char *name, uint64_t *random) {
    int64_t count = tensor_count(tensor), low = tensor->dtype == BOOL ? 0 : -9;
    int64_t high = tensor->dtype == BOOL ? 1 : 9;
    if (string_starts_with(name, "below ")) {
        low = 0;
        high = strtol(name + strlen("below "), NULL, 10) - 1;
    }
    for (int64_t i = 0; i < count; i++)
        tensor_set(tensor, i,
                   is_float(tensor->dtype) ? 2 * random_real(random)
                                           : (double)random_int(random, low, high));
    for (int64_t i = 0; string_starts_with(name, "special") && i < min_int(count / 4, 3); i++)
        scalar_store(tensor->dtype, tensor->data, random_int(random, 0, count - 1),
                     special_value(tensor->dtype, random));
}

static bool can_run_at(Arena *arena, const Graph *graph, const int64_t *sizes) {
    for (int i = 0; i < graph->symbols.count; i++)
        if (!graph->symbols.items[i].is_count &&
            (sizes[i] < graph->symbols.items[i].low || sizes[i] > graph->symbols.items[i].high))
            return false;
    FOR_EACH (guard, graph->guards) {
        int64_t value = expr_has_count(guard->value) ? 0 : expr_evaluate(guard->value, sizes);
        if (guard->exact ? value != 0 : value < 0)
            return false;
    }
    const bool *live = graph_live_nodes(arena, graph);
    FOR_EACH (node, graph->nodes) {
        Expr count = shape_count(&(*node)->type.shape);
        int64_t usual = expr_at_most(count, NULL);
        int64_t most = max_int(min_int(MOST_GROWTH * (usual + 30), MOST_ELEMENTS), usual);
        if ((live[(*node)->id] || (*node)->op == OP_input) && expr_at_most(count, sizes) > most)
            return false;
    }
    return true;
}

/* The example, the least, 1, and then any that are smaller or larger. */
static int64_t size_for_run(const Symbol *symbol, int run, uint64_t *random) {
    if (symbol->is_count)
        return UNSETTLED;
    int64_t far = 2 * symbol->hint + (run == 3 ? 36 : 3);
    int64_t size = run == 0   ? symbol->hint
                   : run == 1 ? symbol->low
                   : run == 2 ? 1
                              : random_int(random, 0, run % 2 ? far : symbol->hint);
    return min_int(max_int(size, symbol->low), symbol->high);
}

Runs runs_for(Arena *arena, const Graph *graph, uint64_t seed) {
    Runs runs = {0};
    for (int i = 0; i < (graph->symbols.count ? 7 : graph->updates.count ? 5 : 2); i++) {
        Run run = {runs.count == 3, NEW_ARRAY(arena, int64_t, graph->symbols.count),
                   NEW_ARRAY(arena, Tensor, graph->inputs.count)};
        for (int j = 0; j < graph->symbols.count; j++)
            run.sizes[j] = size_for_run(&graph->symbols.items[j], i, &seed);
        if (graph->symbols.count >= 2 && !graph->symbols.items[1].is_count &&
            (graph->symbols.count == 2 || graph->has_counts) &&
            !can_run_at(arena, graph, run.sizes))
            run.sizes[1] = run.sizes[0];
        if (!can_run_at(arena, graph, run.sizes))
            continue;
        for (int j = 0; j < graph->inputs.count; j++) {
            Tensor type = type_resolve(&graph->inputs.items[j].node->type, run.sizes);
            run.inputs[j] = tensor_create(arena, type.dtype, type.rank, type.shape);
            fill_input(&run.inputs[j], graph->inputs.items[j].name, &seed);
        }
        PUSH(arena, runs, run);
    }
    ensure(runs.count);
    return runs;
}

/* Whether the order of its sums or products is the compiler's to choose. */
static bool accumulates(const Node *node) {
    Op op = node->op;
    int64_t combine = op == OP_scan      ? node->at->scan.combine
                      : op == OP_scatter ? node->at->indexing.combine
                                         : COMBINE_REPLACE;
    return combine == COMBINE_ADD || combine == COMBINE_MUL || op == OP_sum || op == OP_product ||
           op == OP_mean || (op >= OP_matmul && op != OP_max_pool && op != OP_dropout);
}

static bool approximates(Op op) {
    return op == OP_pow || (op >= OP_exp && op <= OP_hypot) ||
           (op_info[op].class == CLASS_ACTIVATION && op != OP_relu);
}

bool *rough_nodes(Arena *arena, const Graph *graph) {
    bool *rough = NEW_ARRAY(arena, bool, graph->nodes.count);
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        bool is_rough = accumulates(node) || approximates(node->op) ||
                        (node->op == OP_weight && node->at->weight->role == WEIGHT_BUFFER);
        for (int i = 0; i < node->input_count; i++)
            is_rough |= node->inputs[i] && rough[node->inputs[i]->id];
        rough[node->id] = is_rough && is_float(dtype_of(node));
    }
    return rough;
}

/* The relative error that one node is allowed. Halves are computed in f32 and rounded once. */
static double node_error(DType dtype) {
    return dtype == F64 ? 0x1p-49 : dtype == F32 ? 0x1p-20 : dtype == F16 ? 0x1p-10 : 0x1p-7;
}

struct Oracle {
    Arena *arena;
    const Graph *graph;
    const Runs *runs;
    const bool *rough;
    /* By run, then by output. The shaken ones are made when first needed. */
    Tensor **expected, **shaken[SHAKES];
};

typedef struct {
    const Oracle *oracle;
    int shake; /* from 1, or 0 for none; each even one is the opposite of the one before */
    int draws;
    Tensor *states;
} Variant;

/* Moves each element by up to the node_error of `dtype`, as a share of itself or of `least`. */
static Node *shaken(Variant *variant, Node *x, DType dtype, double least) {
    Graph *graph = x->graph;
    Node *place = op_cast(op_iota(graph, shape_count(&x->type.shape)), F64);
    int start = 977 * ++variant->draws + 131 * ((variant->shake + 1) / 2);
    place = op_add(place, op_like(place, start));
    Node *noise = op_reshape(op_unary(OP_sin, op_mul(place, place)), x->type.shape);
    Node *wide = op_cast(x, F64);
    Node *size = op_clamp(op_unary(OP_abs, wide), least, 1e300);
    double step = node_error(dtype) * (variant->shake % 2 ? 1 : -1);
    return op_cast(op_add(wide, op_mul(size, op_mul(noise, op_like(wide, step)))), dtype_of(x));
}

/* To round attention's weights or slopes moves each term of a sum as far as to round its other
 * factor would: v for the result, k for dq, q for dk, and the result's gradient for dv. */
static DType rounding_of(const Node *node, int input) {
    static const int factors[] = {
        [GIVES_RESULT] = 2, [GIVES_DQ] = 1, [GIVES_DK] = 0, [GIVES_DV] = 5};
    bool rounds = op_info[node->op].attributes == ATTRIBUTES_ATTENTION &&
                  node->at->attention.operands && input == factors[node->at->attention.gives];
    return rounds ? (DType)node->at->attention.operands : dtype_of(node->inputs[input]);
}

static Node *vary(Rewrite *rewrite, const Node *old, Node **inputs) {
    Variant *variant = rewrite->context;
    for (int i = 0; i < rewrite->from->updates.count; i++)
        if (rewrite->from->updates.items[i].target == old)
            return op_weight(rewrite->to,
                             weight_of_tensor(rewrite->to->arena, "state", &variant->states[i]));
    bool computes = accumulates(old) || (is_elementwise(old->op) && old->op != OP_where);
    if (!variant->shake || !variant->oracle->rough[old->id] || !computes)
        return NULL;
    for (int i = 0; i < old->input_count && accumulates(old); i++)
        if (inputs[i] && is_float(dtype_of(inputs[i])))
            inputs[i] = shaken(variant, inputs[i], rounding_of(old, i), 0);
    return shaken(variant, graph_make(rewrite->to, old->op, old->input_count, inputs, old->at),
                  dtype_of(old), 1);
}

typedef struct {
    Arena *arena;
    const Graph *graph;
    const Tensor *inputs;
    Tensor *results;
} Interpretation;

static void interpret_run(void *argument) {
    Interpretation *run = argument;
    run->results = interpreted(run->arena, run->graph, run->inputs);
}

bool breaks_a_guard(const Error *error) {
    return error->kind == ERROR_INVALID && strstr(error->message, "the sizes must satisfy");
}

/* NULL if its counts break a guard. What state is left is then unknown, so the next run resets. */
static Tensor *results_of_run(const Oracle *oracle, const Graph *graph, int index) {
    Interpretation run = {oracle->arena, graph, oracle->runs->items[index].inputs, NULL};
    Error error;
    if (attempt(interpret_run, &run, &error))
        return run.results;
    if (!breaks_a_guard(&error))
        fail_again(&error);
    if (index + 1 < oracle->runs->count)
        oracle->runs->items[index + 1].resets = true;
    return NULL;
}

static Tensor **results_of(const Oracle *oracle, int shake) {
    Arena *arena = oracle->arena;
    const Graph *graph = oracle->graph;
    Variant variant = {oracle, shake, .states = NEW_ARRAY(arena, Tensor, graph->updates.count)};
    for (int i = 0; i < graph->updates.count; i++)
        variant.states[i] = weight_read(arena, graph->updates.items[i].target->at->weight);
    Graph *varied = graph_rewrite(graph, vary, &variant);
    Tensor **results = NEW_ARRAY(arena, Tensor *, oracle->runs->count);
    for (int run = 0; run < oracle->runs->count; run++) {
        for (int i = 0; i < graph->updates.count && oracle->runs->items[run].resets; i++)
            weight_read_into(arena, graph->updates.items[i].target->at->weight,
                             variant.states[i].data);
        results[run] = results_of_run(oracle, varied, run);
        for (int i = 0; results[run] && i < graph->updates.count; i++)
            memcpy(variant.states[i].data, results[run][graph->outputs.count + i].data,
                   (size_t)tensor_bytes(&variant.states[i]));
    }
    return results;
}

Oracle *oracle_create(Arena *arena, const Graph *graph, const Runs *runs) {
    Oracle *oracle = NEW(arena, Oracle);
    *oracle = (Oracle){arena, graph, runs, .rough = rough_nodes(arena, graph)};
    oracle->expected = results_of(oracle, 0);
    return oracle;
}

/* Nothing is known of an element if a shake changes whether it is a number. */
static bool rounding_explains(Oracle *oracle, int run, int output, int64_t element, double got) {
    double expected = tensor_get(&oracle->expected[run][output], element);
    for (int i = 0; i < SHAKES; i++) {
        oracle->shaken[i] = oracle->shaken[i] ? oracle->shaken[i] : results_of(oracle, i + 1);
        double other = tensor_get(&oracle->shaken[i][run][output], element);
        if (!is_close(other, expected, 0) &&
            (!isfinite(other - expected) ||
             fabs(got - expected) <= MARGIN * fabs(other - expected)))
            return true;
    }
    return false;
}

static bool is_right(Oracle *oracle, int run, int output, const Tensor *actual, int64_t element) {
    const Tensor *wanted = &oracle->expected[run][output];
    if (!is_float(wanted->dtype))
        return scalar_load(wanted->dtype, actual->data, element).integer ==
               scalar_load(wanted->dtype, wanted->data, element).integer;
    double got = tensor_get(actual, element), expected = tensor_get(wanted, element);
    if (!oracle->rough[oracle->graph->outputs.items[output].node->id])
        return is_close(got, expected, 0);
    return is_close(got, expected,
                    node_error(wanted->dtype) * (is_half(wanted->dtype) ? 1 : MARGIN)) ||
           rounding_explains(oracle, run, output, element, got);
}

bool oracle_refuses(const Oracle *oracle, int run) {
    return !oracle->expected[run];
}

void oracle_check(Oracle *oracle, int run, const Tensor *outputs) {
    for (int i = 0; i < oracle->graph->outputs.count; i++) {
        const Tensor *wanted = &oracle->expected[run][i];
        const char *type = tensor_describe(oracle->arena, wanted);
        if (!string_equal(tensor_describe(oracle->arena, &outputs[i]), type))
            reject("output %d is not %s", i, type);
        for (int64_t j = 0, count = tensor_count(wanted); j < count; j++)
            if (!is_right(oracle, run, i, &outputs[i], j))
                reject("element %" PRId64 " of output %d, %s, is %.17g and not %.17g", j, i, type,
                       tensor_get(&outputs[i], j), tensor_get(wanted, j));
    }
}
