#include "evaluate/score.h"

#include "evaluate/teacher.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "passes/fit.h"
#include "passes/passes.h"
#include "program/runner.h"

#include <string.h>

enum { TOTAL, APART, APART_WEIGHT, FIRST_OF_METRICS }; /* its program's outputs */

struct Scorer {
    Arena *arena, *program_arena;
    Objective objective;
    Metric asked;
    const Graph *module;
    CompileOptions compile;
    Runner *runner; /* NULL until a program is ready */
    MetricSums *sums;
    int output_count;
    Tensor *inputs; /* the model's outputs, the rows, the objective's inputs, and the reference */
};

Scorer *scorer_create(Arena *arena, const Objective *objective, Metric asked, const Map *trained,
                      const CompileOptions *compile) {
    Scorer *scorer = NEW(arena, Scorer);
    *scorer = (Scorer){arena, NULL, *objective, asked, .compile = *compile};
    scorer->compile.autocast = AUTOCAST_OFF;
    scorer->compile.trains = false;
    const Graph *module = objective->module ? objective->module->graph : NULL;
    scorer->module = module && trained
                         ? pass_replace_weights(graph_copy(arena, module, NULL, NULL), trained)
                         : module;
    scorer->output_count = objective_outputs_read(objective);
    scorer->inputs =
        NEW_ARRAY(arena, Tensor, scorer->output_count + objective_most_inputs(objective) + 2);
    return scorer;
}

/* The rows are dynamic, and so is whatever the model's graph has so. */
static void add_outputs(const Scorer *scorer, Graph *graph, const Operands *operands, Expr rows) {
    typedef struct {
        Expr old, new;
    } Size;
    LIST(Size) sizes = {0};
    for (int i = 0; i < scorer->output_count; i++) {
        const Tensor *output = &operands->outputs[i];
        Type type = {output->dtype, 0, {.rank = output->rank}};
        for (int axis = 0; axis < output->rank; axis++) {
            Expr old = extent_of(scorer->objective.model->outputs.items[i].node, axis);
            int64_t extent = output->shape[axis];
            Expr *dim = &type.shape.dim[axis];
            bool is_found = expr_has_count(old); /* anew in each batch, and perhaps 0 */
            *dim = !axis && !is_found && extent == expr_hint(rows) ? rows : fixed(extent);
            FOR_EACH (size, sizes)
                *dim = expr_is_fixed(*dim) && expr_same(size->old, old) ? size->new : *dim;
            if (expr_is_fixed(*dim) && !expr_is_fixed(old) && (extent > 1 || is_found)) {
                *dim = graph_add_symbol(graph, is_found ? 0 : 2, INT64_MAX, extent);
                PUSH(graph->arena, sizes, (Size){old, *dim});
            }
        }
        graph_add_output(graph, "output", graph_add_input(graph, "output", type));
    }
}

typedef struct {
    Scorer *scorer;
    Operands operands;
    const MetricPlan *plan;
    int input_count;
} Compilation;

static void compile_graph(void *argument) {
    const Compilation *wanted = argument;
    Scorer *scorer = wanted->scorer;
    const Operands *operands = &wanted->operands;
    scorer->runner = NULL;
    arena_free(scorer->program_arena);
    scorer->program_arena = NULL;
    Arena *arena = scorer->program_arena = arena_create(scorer->arena);
    Graph *graph = graph_create(arena);
    int64_t count = batch_rows(operands->batch);
    Expr rows = count > 1 ? graph_add_symbol(graph, 1, INT64_MAX, count) : fixed(count);
    add_outputs(scorer, graph, operands, rows);
    graph_add_input(graph, "rows", (Type){I64, 0, SHAPE(rows, fixed(0))});
    Means means = objective_attach(&scorer->objective, graph, scorer->module, operands, rows);
    int scores = objective_scores(&scorer->objective);
    Node *output = scores < 0 ? NULL : graph->outputs.items[scores].node;
    graph->outputs.count = 0;
    Node *zero = op_like(means.main.total, 0);
    graph_add_output(graph, "total", means.main.total);
    graph_add_output(graph, "apart", means.apart.total ? means.apart.total : zero);
    graph_add_output(graph, "apart_weight", means.apart.total ? means.apart.weight : zero);
    metrics_attach(wanted->plan, &scorer->objective, output);
    sizes_of_inputs(arena, graph, wanted->input_count, scorer->inputs); /* or it rejects them */
    scorer->runner = runner_for(arena, graph, &scorer->compile);
}

/* A size that only a module's target has stays dynamic, if its example's fits the others. */
static void compile_scorer(Compilation *wanted) {
    Error error;
    if (accepts(compile_graph, wanted, &error))
        return;
    wanted->operands.fixes_sizes = true;
    compile_graph(wanted);
}

Guesses scorer_add(Scorer *scorer, const Batch *batch, const Tensor *outputs) {
    Arena *scratch = arena_create(scorer->arena);
    const Objective *objective = &scorer->objective;
    Operands operands = {outputs, batch, teacher_run(objective->teacher.runner, batch), false};
    double weight = objective_weigh(scratch, objective, &operands);
    MetricPlan plan = metrics_plan(scratch, objective, &operands, scorer->asked);
    arena_free(scratch);
    if (!scorer->sums)
        scorer->sums =
            metrics_start(scorer->arena, &plan, outputs + (objective_scores(objective) > 0));
    if (batch->shard.is_idle)
        return (Guesses){0};
    int count = scorer->output_count;
    Tensor *inputs = memcpy(scorer->inputs, outputs, (size_t)count * sizeof *outputs);
    inputs[count++] = (Tensor){I64, 2, {batch_rows(batch), 0}, NULL};
    count += objective_inputs(objective, &operands, inputs + count);
    if (plan.form != COMPARES_NOTHING)
        inputs[count++] = plan.reference;
    if (!scorer->runner || !runner_takes(scorer->runner, count, inputs))
        compile_scorer(&(Compilation){scorer, operands, &plan, count});
    const Tensor *results = runner_run(scorer->runner, inputs);
    metrics_add_loss(scorer->sums, tensor_get(&results[TOTAL], 0), weight);
    metrics_add_term(scorer->sums, tensor_get(&results[APART], 0),
                     tensor_get(&results[APART_WEIGHT], 0));
    return metrics_add(scorer->sums, &results[FIRST_OF_METRICS]);
}

Score scorer_score(const Scorer *scorer, int64_t samples, Ranks *ranks) {
    return scorer && scorer->sums ? metrics_finish(scorer->sums, samples, ranks) : no_score();
}
