#include "step/objective.h"

#include "autograd/rules.h"
#include "graph/counts.h"
#include "graph/exchange.h"
#include "graph/rewrite.h"
#include "graph/signature.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { PORTS_LISTED = 12 };

static bool is_built_in(const Objective *objective) {
    return objective->loss.kind < LOSS_OUTPUT;
}

static int module_input_count(const Objective *objective) {
    return objective->module ? objective->module->graph->inputs.count : 0;
}

static const Port *module_input(const Objective *objective, int index) {
    return &objective->module->graph->inputs.items[index];
}

/* Which of the teacher's outputs a module's input takes, or -1. A tuple's items are named as
 * `teacher.1`, and parameters of their own as `teacher_1`. */
static int teacher_output_for(const Objective *objective, int index) {
    static const char stem[] = "teacher";
    const char *name = module_input(objective, index)->name;
    if (!objective->teacher.model || index < objective->model->outputs.count ||
        !string_starts_with(name, stem))
        return -1;
    const char *rest = name + strlen(stem);
    if (!rest[0])
        return 0;
    size_t digits = strchr("._", rest[0]) ? strspn(rest + 1, "0123456789") : 0;
    return digits && digits < 6 && !rest[digits + 1] ? (int)strtol(rest + 1, NULL, 10) : -1;
}

bool objective_has_teacher_term(const Objective *objective) {
    for (int i = 0; i < module_input_count(objective); i++)
        if (teacher_output_for(objective, i) >= 0)
            return false;
    return objective->teacher.model;
}

int objective_scores(const Objective *objective) {
    int index = objective->loss.kind == LOSS_OUTPUT;
    return index < objective->model->outputs.count ? index : -1;
}

int objective_teacher_scores(const Objective *objective) {
    const Graph *graph = objective->teacher.model->graph;
    return graph->outputs.count > 1 && !rank_of(graph->outputs.items[0].node);
}

int objective_outputs_read(const Objective *objective) {
    if (objective->module || objective->teacher.matches_all)
        return objective->model->outputs.count;
    return objective_scores(objective) > 0 ? 2 : 1;
}

const Port *objective_target(const Objective *objective, int index) {
    for (int i = objective->model->outputs.count; i < module_input_count(objective); i++)
        if (teacher_output_for(objective, i) < 0 && !index--)
            return module_input(objective, i);
    return NULL;
}

int objective_target_count(const Objective *objective) {
    int count = 0;
    while (objective_target(objective, count))
        count++;
    return is_built_in(objective) ? 1 : count;
}

bool objective_takes(const Objective *objective, int target_count) {
    return target_count == objective_target_count(objective) ||
           (!target_count && is_built_in(objective) && objective->teacher.model);
}

void objective_require_targets(const Objective *objective, int target_count) {
    int wanted = objective_target_count(objective);
    if (!objective_takes(objective, target_count))
        reject("the loss takes %d target%s, and the batch has %d", wanted, wanted == 1 ? "" : "s",
               target_count);
}

bool objective_has_fractions(const Objective *objective) {
    return objective->loss.class_weights.data;
}

static void add_ports(Text *text, const char *title, const Port *ports, int count, bool named) {
    text_add(text, "%s%s", text->length ? "\n" : "", title);
    for (int i = 0; i < count && i < PORTS_LISTED; i++) {
        text_add(text, i ? ", " : " ");
        if (named)
            text_add(text, "'%.100s' ", string_printable(text->arena, ports[i].name));
        text_add(text, "%s", type_describe(text->arena, &ports[i].node->type));
    }
    text_add(text, "%s", !count ? " nothing" : count > PORTS_LISTED ? ", ..." : "");
}

const char *objective_describe_sides(Arena *arena, const Objective *objective) {
    const Graph *module = objective->module->graph, *model = objective->model;
    Text text = text_start(arena);
    add_ports(&text, "the loss takes", module->inputs.items, module->inputs.count, true);
    add_ports(&text, "the model gives", model->outputs.items, model->outputs.count, false);
    const Graph *teacher = objective->teacher.model ? objective->teacher.model->graph : NULL;
    if (teacher)
        add_ports(&text, "the teacher gives", teacher->outputs.items, teacher->outputs.count,
                  false);
    return text.chars;
}

static void require_one_number(Arena *arena, const Graph *graph, const char *whose) {
    const Node *node = graph->outputs.count ? graph->outputs.items[0].node : NULL;
    if (!node || !is_float(dtype_of(node)) || !expr_is(shape_count(&node->type.shape), 1))
        reject("a loss is one float, and %s first output is %s", whose,
               node ? type_describe(arena, &node->type) : "missing");
}

static void check_module(Arena *arena, const Objective *objective) {
    const Graph *module = objective->module->graph;
    Blame blame;
    blame_push(&blame, NULL, objective->module->path);
    require_one_number(arena, module, "its");
    for (int i = 0; i < module->inputs.count; i++)
        if (teacher_output_for(objective, i) >= 0 &&
            teacher_output_for(objective, i) >= objective->teacher.model->graph->outputs.count)
            reject("the teacher has no output for '%.300s'\n%s", module_input(objective, i)->name,
                   objective_describe_sides(arena, objective));
    blame_pop(&blame);
}

void objective_settle(Arena *arena, Objective *objective) {
    const Graph *model = objective->model;
    if (!model->outputs.count)
        reject("the model has no output to take a loss of");
    if (objective->loss.kind == LOSS_OUTPUT)
        require_one_number(arena, model, "the model's");
    if (objective->module)
        check_module(arena, objective);
    int scores = objective_scores(objective);
    if (scores >= 0)
        objective->loss.classes = loss_class_place(model->outputs.items[scores].node);
    else if (objective->teacher.model)
        reject("the model gives only its loss, and no scores to compare with the teacher's");
}

/* ---- Weighing ---- */

/* Floats are converted to the module's own. */
static Tensor *module_operands(Arena *arena, const Objective *objective, const Operands *operands) {
    int count = module_input_count(objective), outputs = objective->model->outputs.count;
    if (count < outputs)
        reject("it must take all %d of the model's outputs, and then its targets", outputs);
    Tensor *tensors = NEW_ARRAY(arena, Tensor, count);
    for (int i = 0, target = 0; i < count; i++) {
        int taught = teacher_output_for(objective, i);
        tensors[i] = i < outputs   ? operands->outputs[i]
                     : taught >= 0 ? operands->taught[taught]
                                   : operands->batch->targets[target++];
        DType wanted = dtype_of(module_input(objective, i)->node);
        if (i < outputs && is_float(wanted) && is_float(tensors[i].dtype))
            tensors[i].dtype = wanted;
    }
    return tensors;
}

static int64_t *module_sizes(Arena *arena, const Objective *objective, const Operands *operands) {
    const Graph *module = objective->module->graph;
    int64_t *sizes = NEW_ARRAY(arena, int64_t, module->symbols.count);
    Blame blame;
    blame_push(&blame, "the loss", objective->module->path);
    signature_match(arena, module, module->inputs.count,
                    module_operands(arena, objective, operands), sizes);
    blame_pop(&blame);
    return sizes;
}

static Loss teacher_loss(const Objective *objective) {
    Loss loss = objective->loss;
    loss.kind = objective->teacher.kind;
    return loss;
}

/* The labels, where they settle the axis of classes and which positions count. */
static const Tensor *class_labels(const Objective *objective, const Batch *batch) {
    return objective->loss.kind == LOSS_CROSS_ENTROPY && batch->target_count ? batch->targets
                                                                             : NULL;
}

static int class_axis(const Objective *objective, const Operands *operands) {
    const Tensor *scores = &operands->outputs[objective_scores(objective)];
    const Tensor *labels = class_labels(objective, operands->batch);
    return labels ? loss_class_axis(&objective->loss, scores, labels)
                  : loss_likely_axis(&objective->loss, scores->rank);
}

static bool is_taught(const Objective *objective, int output) {
    return output == objective_scores(objective) ||
           (objective->teacher.matches_all &&
            is_float(dtype_of(objective->model->outputs.items[output].node)));
}

void objective_require_known_size(const Objective *objective, int output) {
    if (is_sized_by_data(objective->model->outputs.items[output].node))
        reject("the size of the model's output %d depends on data, so nothing pairs its rows with "
               "labels or a teacher's; give --loss a module that does, or --loss output",
               output);
}

static void check_teacher(Arena *arena, const Objective *objective, const Operands *operands) {
    for (int i = 0; i < objective_outputs_read(objective); i++)
        if (is_taught(objective, i))
            objective_require_known_size(objective, i);
    const Tensor *scores = &operands->outputs[objective_scores(objective)];
    const Tensor *taught = &operands->taught[objective_teacher_scores(objective)];
    Tensor alike = *taught;
    alike.dtype = scores->dtype;
    if (!is_float(scores->dtype) || !is_float(taught->dtype) || !tensor_is_like(scores, &alike))
        reject("the teacher gives %s, and the model gives %s; they must be floats of one shape, or "
               "else --loss a module that takes 'teacher'",
               tensor_describe(arena, taught), tensor_describe(arena, scores));
    Loss loss = teacher_loss(objective);
    alike.data = NULL;
    if (loss.kind != LOSS_CROSS_ENTROPY)
        loss_check_labels(arena, &loss, scores, &alike);
    else if (scores->rank < 2 || scores->shape[class_axis(objective, operands)] < 2)
        reject("the model gives %s, which holds no classes; distil it with --loss mse or bce",
               tensor_describe(arena, scores));
}

double objective_weigh(Arena *scratch, const Objective *objective, const Operands *operands) {
    const Batch *batch = operands->batch;
    objective_require_targets(objective, batch->target_count);
    bool has_labels = is_built_in(objective) && batch->target_count;
    if (has_labels) {
        objective_require_known_size(objective, 0);
        loss_check_labels(scratch, &objective->loss, operands->outputs, batch->targets);
    }
    if (objective->module)
        module_sizes(scratch, objective, operands);
    if (objective_has_teacher_term(objective))
        check_teacher(scratch, objective, operands);
    if (!is_built_in(objective))
        return (double)batch_rows(batch);
    Loss loss = has_labels ? objective->loss : teacher_loss(objective);
    return loss_weigh(&loss, operands->outputs, has_labels ? batch->targets : NULL);
}

/* ---- Attaching ---- */

static int teacher_of_output(const Objective *objective, int output) {
    return objective->teacher.matches_all ? output : objective_teacher_scores(objective);
}

int objective_most_inputs(const Objective *objective) {
    return 1 + module_input_count(objective) + objective->model->outputs.count;
}

int objective_inputs(const Objective *objective, const Operands *operands, Tensor *inputs) {
    int count = 0, target = 0;
    if (is_built_in(objective) && operands->batch->target_count)
        inputs[count++] = operands->batch->targets[0];
    for (int i = objective->model->outputs.count; i < module_input_count(objective); i++) {
        int taught = teacher_output_for(objective, i);
        inputs[count++] =
            taught >= 0 ? operands->taught[taught] : operands->batch->targets[target++];
    }
    for (int i = 0; objective_has_teacher_term(objective) && i < objective_outputs_read(objective);
         i++)
        if (is_taught(objective, i))
            inputs[count++] = operands->taught[teacher_of_output(objective, i)];
    return count;
}

/* A mean that is known already weighs as much as its batch has rows. */
static Mean by_rows(Node *loss, Expr rows) {
    loss = widened(op_reshape(loss, (Shape){0}));
    Node *weight = op_cast(op_extent(loss->graph, rows), dtype_of(loss));
    return (Mean){op_mul(loss, weight), weight};
}

static Node *attach_module(const Objective *objective, Graph *graph, const Graph *module,
                           const Operands *operands) {
    int64_t *sizes = module_sizes(graph->arena, objective, operands);
    int outputs = objective->model->outputs.count;
    Node **inputs = NEW_ARRAY(graph->arena, Node *, module->inputs.count);
    for (int i = 0; i < outputs; i++)
        inputs[i] = op_cast(graph->outputs.items[i].node, dtype_of(module->inputs.items[i].node));
    /* A size that only a target has stays dynamic, unless it is the batch's. */
    for (int i = 0; i < module->symbols.count; i++) {
        SymbolSource source;
        if (signature_source(module, i, &source) &&
            (source.axis || sizes[i] != batch_rows(operands->batch)) && !operands->fixes_sizes)
            sizes[i] = -1;
    }
    return graph_inline(graph, module, inputs, sizes)[0];
}

static Node *add_labels(const Objective *objective, Graph *graph, const Operands *operands) {
    Type type = graph->outputs.items[0].node->type;
    if (!is_float(operands->batch->targets->dtype))
        type = (Type){I64, 0, shape_without(&type.shape, class_axis(objective, operands))};
    return graph_add_input(graph, "labels", type);
}

/* In units of the given weight, so that means over different things can be added. */
static Node *total_at(Mean mean, Node *weight) {
    Node *own = op_binary(OP_maximum, mean.weight, op_like(mean.weight, 1));
    Node *factor = op_detach(op_div(op_cast(weight, dtype_of(own)), own));
    return op_cast(op_mul(mean.total, factor), dtype_of(weight));
}

static Mean attach_teacher(const Objective *objective, Graph *graph, const Operands *operands,
                           Node *labels) {
    Loss loss = teacher_loss(objective);
    Mean sum = {0};
    for (int i = 0; i < objective_outputs_read(objective); i++) {
        if (!is_taught(objective, i))
            continue;
        Node *scores = graph->outputs.items[i].node;
        Type type = {operands->taught[teacher_of_output(objective, i)].dtype, 0,
                     scores->type.shape};
        Node *taught = graph_add_input(graph, "teacher", type);
        Mean mean = loss_teacher_term(&loss, scores, taught, objective->teacher.temperature, labels,
                                      class_axis(objective, operands));
        sum = sum.total ? (Mean){op_add(sum.total, total_at(mean, sum.weight)), sum.weight} : mean;
    }
    return sum;
}

Means objective_attach(const Objective *objective, Graph *graph, const Graph *module,
                       const Operands *operands, Expr rows) {
    Node *first =
        module ? attach_module(objective, graph, module, operands) : graph->outputs.items[0].node;
    graph->layer = "loss";
    Node *labels = NULL;
    Mean own = {0};
    if (!is_built_in(objective)) {
        own = by_rows(first, rows);
    } else if (operands->batch->target_count) {
        labels = add_labels(objective, graph, operands);
        own = loss_term(&objective->loss, first, labels, class_axis(objective, operands));
    }
    if (!objective_has_teacher_term(objective))
        return (Means){.main = own};
    Mean taught = attach_teacher(objective, graph, operands,
                                 class_labels(objective, operands->batch) ? labels : NULL);
    if (!own.total)
        return (Means){.main = taught};
    double share = objective->teacher.weight;
    own.total = share < 1 ? scaled_by(own.total, 1 - share) : op_like(own.total, 0);
    taught.total = scaled_by(taught.total, share);
    if (objective_has_fractions(objective))
        return (Means){own, taught};
    return (Means){.main = {means_total((Means){own, taught}, false), own.weight}};
}

Node *means_total(Means means, bool is_shared) {
    if (!means.apart.total)
        return means.main.total;
    Node *weights[] = {means.main.weight, means.apart.weight};
    if (is_shared)
        exchange_now(COMBINE_ADD, COUNT_OF(weights), weights);
    return op_add(means.main.total, total_at((Mean){means.apart.total, weights[1]}, weights[0]));
}
