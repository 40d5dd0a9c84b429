/* taper verify */
#include "workflow/inputs.h"

#include "graph/counts.h"
#include "graph/interpret.h"
#include "graph/loops.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

#include <inttypes.h>
#include <math.h>

/* Relative L2 errors. For the half types, five units in the last place. */
static const double tolerances[DTYPE_COUNT] = {
    [F16] = 5e-3, [BF16] = 4e-2, [F32] = 1e-4, [F64] = 1e-9};

typedef struct {
    double relative_l2, max_error;
    int64_t unmatched; /* places where one is NaN or infinite, and the other is not the same */
    double tolerance;
} Difference;

typedef struct {
    Job *job;
    const Graph *graph; /* in eval mode */
    Inputs inputs;
} Verifier;

static bool agrees(const Difference *difference) {
    return !difference->unmatched && difference->relative_l2 <= difference->tolerance;
}

/* For each node by id, whether it is `node` or something that `node` depends on. */
static bool *ancestry(Arena *arena, const Node *node) {
    bool *marked = NEW_ARRAY(arena, bool, node->graph->nodes.count);
    marked[node->id] = true;
    for (int id = node->id; id >= 0; id--)
        if (marked[id])
            mark_reads(node->graph->nodes.items[id], marked);
    return marked;
}

/* A result is no more exact than the coarsest arithmetic that led to it. */
static double tolerance_for(const Job *job, Arena *arena, const Node *node) {
    if (HAS(&job->options, tolerance))
        return job->options.tolerance;
    const bool *upstream = ancestry(arena, node);
    Autocast autocast = job_compile_options(job).autocast;
    DType alike = autocast == AUTOCAST_TF32 ? F16 : autocast_dtype(autocast); /* in precision */
    const DType *cast = autocast ? autocast_dtypes(arena, node->graph, alike) : NULL;
    double tolerance = tolerances[dtype_of(node)];
    for (int id = 0; tolerance > 0 && id <= node->id; id++) {
        const Node *earlier = node->graph->nodes.items[id];
        if (upstream[id] && op_info[earlier->op].class != CLASS_LEAF && !is_view(earlier->op))
            tolerance = fmax(tolerance, tolerances[cast ? cast[id] : dtype_of(earlier)]);
    }
    return tolerance;
}

/* Sums are long doubles, in which every int64 is exact and no square of a double overflows. */
static Difference compare(const Tensor *actual, const Tensor *expected, double tolerance) {
    Difference difference = {.tolerance = tolerance};
    int64_t count = tensor_count(expected);
    ensure(actual->dtype == expected->dtype);
    if (!tensor_is_like(actual, expected)) /* they have selected different numbers of things */
        return (Difference){INFINITY, INFINITY, .tolerance = tolerance};
    long double error_squares = 0, squares = 0;
    for (int64_t i = 0; i < count; i++) {
        Scalar left = scalar_load(actual->dtype, actual->data, i);
        Scalar right = scalar_load(actual->dtype, expected->data, i);
        long double a = is_float(actual->dtype) ? left.real : (long double)left.integer;
        long double b = is_float(actual->dtype) ? right.real : (long double)right.integer;
        if (isfinite(a) && isfinite(b)) {
            error_squares += (a - b) * (a - b);
            squares += b * b;
            difference.max_error = fmax(difference.max_error, (double)fabsl(a - b));
        } else {
            difference.unmatched += a != b && !(isnan(a) && isnan(b));
        }
    }
    difference.relative_l2 = (double)sqrtl(squares ? error_squares / squares : error_squares);
    return difference;
}

/* One difference for each of the graph's outputs. */
static Difference *measure(const Verifier *verifier, Arena *arena, const Graph *graph, bool noted) {
    const Job *job = verifier->job;
    const Tensor *inputs = verifier->inputs.tensors;
    Arena *scratch = arena_create(arena);
    const Build *build = job_build(job, scratch, graph, verifier->inputs.sizes);
    const Program *program =
        noted ? job_program(job, scratch, build) : program_create(scratch, build);
    Instance *instance = instance_create(scratch, program);
    Tensor *actual = bind_outputs(arena, instance, graph, inputs);
    instance_run(instance, inputs, actual, NULL);
    instance_settle(instance, actual);
    arena_free(scratch);

    Tensor *expected = NEW_ARRAY(arena, Tensor, graph->outputs.count + graph->updates.count);
    interpret(arena, graph, inputs, expected);
    Difference *differences = NEW_ARRAY(arena, Difference, graph->outputs.count);
    for (int i = 0; i < graph->outputs.count; i++)
        differences[i] = compare(&actual[i], &expected[i],
                                 tolerance_for(job, arena, graph->outputs.items[i].node));
    return differences;
}

/* The middle one of the nodes that `wrong` depends on and that are not yet cleared, or NULL. */
static const Node *middle_suspect(Arena *arena, const Node *wrong, const bool *cleared) {
    const bool *upstream = ancestry(arena, wrong);
    LIST(const Node *) suspects = {0};
    for (int id = 0; id < wrong->id; id++) {
        const Node *node = wrong->graph->nodes.items[id];
        if (upstream[id] && !cleared[id] && op_info[node->op].class != CLASS_LEAF)
            PUSH(arena, suspects, node);
    }
    return suspects.count ? suspects.items[suspects.count / 2] : NULL;
}

/* Bisects to a node that differs while its operands agree. Each step compiles the part of the graph
 * that ends at one node; if that agrees, all that it depends on is cleared. */
static const Node *find_culprit(const Verifier *verifier, const Node *wrong) {
    const Graph *graph = verifier->graph;
    bool *cleared = nodes_in_loops(verifier->job->arena, graph); /* which have no one value */
    job_note(verifier->job, "the outputs differ; looking for the first layer that does");
    for (const Node *suspect = wrong; suspect;) {
        Arena *step = arena_create(verifier->job->arena);
        suspect = middle_suspect(step, wrong, cleared);
        if (suspect &&
            !agrees(measure(verifier, step, graph_copy(step, graph, NULL, suspect), false))) {
            wrong = suspect;
        } else if (suspect) {
            const bool *upstream = ancestry(step, suspect);
            for (int id = 0; id <= suspect->id; id++)
                cleared[id] |= upstream[id];
        }
        arena_free(step);
    }
    return wrong;
}

static void report_json(Text *json, int count, const Difference *differences, const Node *culprit) {
    json_add_bool(json, "agrees", !culprit);
    json_open(json, "outputs", '[');
    for (int i = 0; i < count; i++) {
        json_open(json, NULL, '{');
        json_add_string(json, "name", output_name(json->arena, i));
        json_add_bool(json, "agrees", agrees(&differences[i]));
        json_add_real(json, "relative_l2", differences[i].relative_l2);
        json_add_real(json, "max_error", differences[i].max_error);
        json_add_integer(json, "unmatched", differences[i].unmatched);
        json_add_real(json, "tolerance", differences[i].tolerance);
        json_close(json, '}');
    }
    json_close(json, ']');
    json_add_string(json, "layer", culprit ? culprit->layer : NULL);
    json_add_string(json, "op", culprit ? op_info[culprit->op].name : NULL);
}

static void report_text(Text *text, int count, const Difference *differences) {
    Table table = {text->arena, .alignments = "llllll"};
    for (int i = 0; i < count; i++) {
        const Difference *difference = &differences[i];
        table_add(&table, "%s", output_name(text->arena, i));
        table_add(&table, "%s", agrees(difference) ? "agrees" : "DIFFERS");
        table_add(&table, "relative L2 %.2g", difference->relative_l2);
        table_add(&table, "(tolerance %g)", difference->tolerance);
        table_add(&table, "largest error %.2g", difference->max_error);
        if (difference->unmatched)
            table_add(&table, "%" PRId64 " NaN or infinite on one side", difference->unmatched);
        else
            table_add(&table, "%s", "");
    }
    table_print(text, &table, 0);
}

void workflow_verify(Job *job) {
    job_load(job, true);
    Inputs inputs = inputs_load(job);
    CompileOptions options = job_compile_options(job);
    Graph *in_mode = graph_in_mode(inputs.graph, options.mode, options.seed);
    Verifier verifier = {job, graph_with_draws(in_mode, options.mode, options.seed, 0), inputs};
    const Graph *graph = verifier.graph;
    const Difference *differences = measure(&verifier, job->arena, graph, true);
    const Node *wrong = NULL;
    for (int i = 0; i < graph->outputs.count; i++) {
        const Node *node = graph->outputs.items[i].node;
        if (!agrees(&differences[i]) && (!wrong || node->id < wrong->id))
            wrong = node;
    }
    const Node *culprit = wrong ? find_culprit(&verifier, wrong) : NULL;
    report_json(&job->json, graph->outputs.count, differences, culprit);
    report_text(&job->text, graph->outputs.count, differences);
    if (!culprit)
        return;
    job_finish(job);
    Blame blame;
    blame_push(&blame, "layer", culprit->layer);
    Autocast autocast = options.autocast;
    if (autocast)
        reject("under --autocast %s the model first strays from the interpreter's float32 here, at "
               "%s %s",
               autocast_names[autocast], op_info[culprit->op].name,
               type_describe(job->arena, &culprit->type));
    if (culprit->op == OP_quantize)
        reject("the model first differs from the interpreter here, at quantize %s, whose codes are "
               "up to %g apart. A value near a tie may round either way, and later layers magnify "
               "that, so judge a quantized model on data",
               type_describe(job->arena, &culprit->type),
               measure(&verifier, job->arena, graph_copy(job->arena, graph, NULL, culprit), false)
                   ->max_error);
    fail_with(ERROR_INTERNAL,
              "the compiled model first differs from the interpreter here, at %s %s",
              op_info[culprit->op].name, type_describe(job->arena, &culprit->type));
}
