#include "step/step.h"

#include "autograd/rules.h"
#include "graph/norms.h"
#include "passes/passes.h"
#include "step/draws.h"

typedef struct {
    const Parameter *parameter;
    Node *gradient;
} Received;

typedef struct {
    const Method *method;
    Graph *graph;
    Node *rates, *taken;
    Node *scale;         /* of the loss, or NULL */
    bool accumulates;    /* gradients go to their sums, and not to the optimizer */
    bool reached;        /* any parameter */
    LIST(Received) held; /* until the norm of them all is known */
    Writes writes;       /* of the forward pass, which must wait for the loss */
    Buckets buckets;
    LIST(const Parameter *) sent; /* whose gradients are in them */
} Stepper;

static Parameter *parameter_of(const Method *method, const Node *leaf) {
    return leaf->op == OP_weight ? map_find(&method->by_value, &leaf->at->weight, sizeof(Weight *))
                                 : NULL;
}

static bool is_trained(void *stepper, const Node *leaf) {
    return parameter_of(((Stepper *)stepper)->method, leaf);
}

static Node *is_finite(Node *x) {
    return compare_with(OP_eq, op_sub(x, x), 0);
}

/* What the forward pass leaves in a weight. */
static Node *value_after_forward(const Stepper *stepper, const Weight *weight) {
    FOR_EACH (write, stepper->writes)
        if (write->target->at->weight == weight)
            return write->value;
    return op_weight(stepper->graph, weight);
}

static void apply_gradient(const Stepper *stepper, const Parameter *parameter, Node *gradient) {
    if (stepper->accumulates) {
        Node *sum = op_weight(stepper->graph, parameter->sum);
        update_if(stepper->taken, sum, op_add(sum, gradient));
    } else {
        optimizer_update(&stepper->method->optimizer, parameter,
                         value_after_forward(stepper, parameter->value), gradient, stepper->rates,
                         stepper->taken);
    }
}

static bool clips(const Stepper *stepper) {
    return stepper->method->optimizer.clip > 0 && !stepper->accumulates;
}

static void apply_or_hold(Stepper *stepper, const Parameter *parameter, Node *gradient) {
    if (stepper->scale || clips(stepper))
        PUSH(stepper->graph->arena, stepper->held, (Received){parameter, gradient});
    else
        apply_gradient(stepper, parameter, gradient);
}

static void apply_held(Stepper *stepper) {
    if (!stepper->held.count)
        return;
    Node *total = op_real(stepper->graph, F64, 0);
    FOR_EACH (held, stepper->held) {
        Node *g = held->gradient, *squares = op_reduce(OP_sum, op_mul(g, g), AXIS(rank_of(g)) - 1);
        total = op_add(total, op_cast(op_reshape(squares, (Shape){0}), F64));
    }
    if (stepper->method->is_shared) /* or ranks that round it differently would drift apart */
        exchange_now(COMBINE_MAX, 1, &total);
    Node *factor = op_like(total, 1);
    if (clips(stepper)) {
        Node *norm = op_add(op_unary(OP_sqrt, total), op_like(total, 1e-6));
        factor = op_binary(OP_minimum,
                           op_div(op_like(total, stepper->method->optimizer.clip), norm), factor);
    }
    stepper->taken = op_binary(OP_bit_and, stepper->taken, is_finite(total));
    FOR_EACH (held, stepper->held)
        apply_gradient(stepper, held->parameter,
                       op_mul(held->gradient, op_cast(factor, dtype_of(held->gradient))));
}

static void take_gradient(Stepper *stepper, const Parameter *parameter, Node *gradient) {
    if (stepper->scale) {
        Node *inverse = op_div(op_like(stepper->scale, 1), stepper->scale);
        gradient = op_mul(gradient, op_cast(inverse, dtype_of(gradient)));
    }
    apply_or_hold(stepper, parameter, gradient);
}

static void take_sum(void *context, int index, Node *sum) {
    Stepper *stepper = context;
    take_gradient(stepper, stepper->sent.items[index], sum);
}

static void receive(void *context, Node *leaf, Node *gradient) {
    Stepper *stepper = context;
    Parameter *parameter = parameter_of(stepper->method, leaf);
    parameter->reached = stepper->reached = true;
    if (stepper->method->is_shared) {
        buckets_add(&stepper->buckets, gradient);
        PUSH(stepper->graph->arena, stepper->sent, parameter);
    } else {
        take_gradient(stepper, parameter, gradient);
    }
}

static void write_buffers(Stepper *stepper) {
    FOR_EACH (write, stepper->writes)
        if (!parameter_of(stepper->method, write->target))
            update_if(stepper->taken, write->target, write->value);
}

/* Those that the model writes, unless the optimizer has already gone on from the new value. */
static void write_parameters(Stepper *stepper) {
    FOR_EACH (write, stepper->writes) {
        bool waits = parameter_of(stepper->method, write->target);
        for (int i = 0; waits && i < stepper->graph->updates.count; i++)
            waits = stepper->graph->updates.items[i].target != write->target;
        if (waits)
            update_if(stepper->taken, write->target, write->value);
    }
}

/* The value that the buffer is to get, which starts as its own. A layer may be called twice. */
static Node **pending_value(Stepper *stepper, Node *buffer) {
    FOR_EACH (write, stepper->writes)
        if (write->target == buffer)
            return &write->value;
    PUSH(stepper->graph->arena, stepper->writes, (Update){buffer, buffer});
    return &stepper->writes.items[stepper->writes.count - 1].value;
}

static void track_statistic(Stepper *stepper, const Node *norm, Node *buffer, Node *statistic) {
    Node **value = pending_value(stepper, buffer);
    double momentum = norm->at->batch_norm.momentum;
    statistic = op_reduce(OP_mean, statistic, AXIS(0)); /* an instance norm has one a sample */
    statistic = op_cast(op_reshape(statistic, buffer->type.shape), dtype_of(buffer));
    *value = op_add(scaled_by(*value, 1 - momentum), scaled_by(statistic, momentum));
}

/* Whether new values of a statistic that is no buffer itself would come to be in one: through a
 * view, or by a write of the model's. A copy, or a tiling, is otherwise thrown away. */
static bool reaches_buffer(const Node *statistic) {
    bool is_copy = false;
    for (; statistic->input_count; statistic = statistic->inputs[0])
        is_copy |= !is_view(statistic->op) || statistic->op == OP_broadcast;
    FOR_EACH (update, statistic->graph->updates)
        is_copy &= update->target != statistic;
    return statistic->op == OP_weight && !is_copy;
}

static void track_batch_norm(Stepper *stepper, const Node *node) {
    Graph *graph = stepper->graph;
    Norm norm = norm_of(node, node->inputs);
    Expr count = count_along_axes(node, norm.axes);
    bool has_more = norm.share > 0 && norm.share < 1; /* on other ranks */
    bool per_sample = node->at->batch_norm.per_sample;
    if (per_sample && !graph_assume_le(graph, fixed(2), count))
        reject("an instance norm cannot train on one value for each channel of a sample");
    if (!has_more && !graph_assume_le(graph, fixed(2), count))
        reject("a batch norm cannot train on one value for each channel: use a larger batch (for a "
               "static export, with --resize)%s",
               stepper->method->is_shared && !(norm.share > 0) ? ", or --sync-bn" : "");
    if (node->inputs[3]->op != OP_weight || node->inputs[4]->op != OP_weight) {
        if (reaches_buffer(node->inputs[3]) || reaches_buffer(node->inputs[4]))
            unsupported("its running statistics are parts or copies of buffers, which taper "
                        "cannot update: give it buffers of its own, or use --freeze-norms");
        return;
    }
    Node *n = op_cast(op_extent(graph, count), dtype_of(norm.variance));
    n = has_more ? scaled_by(n, 1 / norm.share) : n;
    track_statistic(stepper, node, node->inputs[3], norm.mean);
    track_statistic(stepper, node, node->inputs[4],
                    op_mul(norm.variance, op_div(n, op_sub(n, op_like(n, 1)))));
    const Weight *counter =
        map_get(&stepper->method->buffers,
                batch_counter_name(graph->arena, node->inputs[3]->at->weight->name));
    if (counter && !per_sample) {
        Node **value = pending_value(stepper, op_weight(graph, counter));
        *value = op_add(*value, op_like(*value, 1));
    }
}

/* The graph has no node for a statistic's new value, so a later reader would get the old one. */
static void require_statistics_unread(const Node *node, const bool *is_updated) {
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && is_updated[node->inputs[i]->id])
            unsupported(
                "the model reads '%.300s' after its norm has updated it, which taper cannot "
                "train: read it before, or use --freeze-norms",
                node->inputs[i]->at->weight->name);
}

/* Takes over the file's own updates, and adds those of the batch norms. */
static void track_buffers(Stepper *stepper, const bool *live, int count) {
    Graph *graph = stepper->graph;
    bool *is_updated = NEW_ARRAY(graph->arena, bool, count);
    for (int id = 0; id < count; id++) {
        const Node *node = graph->nodes.items[id];
        if (!live[id])
            continue;
        Blame blame;
        blame_push(&blame, "layer", graph->layer = node->layer);
        if (is_training_norm(node)) {
            track_batch_norm(stepper, node);
            for (int i = 3; i < 5; i++)
                is_updated[node->inputs[i]->id] = node->inputs[i]->op == OP_weight;
        } else {
            require_statistics_unread(node, is_updated);
        }
        blame_pop(&blame);
    }
    graph->layer = "";
    FOR_EACH (update, graph->updates) {
        Node **value = pending_value(stepper, update->target);
        *value = *value == update->target ? update->value : *value;
    }
    graph->updates.count = 0;
}

static Node *add_rates(Graph *graph, const Method *method) {
    Type type = {F64, 0, SHAPE(fixed(optimizer_rate_count(&method->optimizer)))};
    return graph_add_input(graph, "rates", type);
}

static void set_outputs(Stepper *stepper, Node *loss) {
    stepper->graph->outputs.count = 0;
    graph_add_output(stepper->graph, "loss", loss);
    graph_add_output(stepper->graph, "taken", stepper->taken);
}

/* Unless a scaled gradient may yet overflow, the buffers are written now. */
static Node *accept_loss(Stepper *stepper, Node *total) {
    stepper->taken = is_finite(total);
    Node *loss = op_cast(op_mul(total, rate_of(stepper->rates, RATE_MEAN, dtype_of(total))), F64);
    if (!stepper->scale)
        write_buffers(stepper);
    return loss;
}

/* Nothing is waited for until the backward pass has ended. */
static Node *go_backward_with_ranks(Stepper *stepper, const Sharing *sharing, Node *total,
                                    Node *seed, const GradientRequest *request) {
    Graph *graph = stepper->graph;
    graph->layer = "";
    ForwardSums sums = forward_sums_start(sharing, total, &stepper->writes);
    gradients_add(total, seed, request);
    buckets_close(&stepper->buckets);
    Node *loss = accept_loss(stepper, forward_sums_finish(&sums));
    buckets_finish(&stepper->buckets, take_sum, stepper);
    return loss;
}

Graph *step_graph(const Graph *forward, Method *method, const Sharing *sharing) {
    Stepper stepper = {.method = method, .accumulates = method->accumulates};
    GradientRequest request = {is_trained, receive, &stepper, method->recomputes_scores};
    Graph *graph = stepper.graph =
        write_out_draws(sharing ? share_norms(forward, sharing) : forward, &request, sharing);
    track_buffers(&stepper, graph_live_nodes(graph->arena, graph), graph->nodes.count);
    Node *total = graph->outputs.items[graph->outputs.count - 1].node;
    graph->layer = "loss";
    stepper.rates = add_rates(graph, method);
    Node *seed = method->accumulates ? op_like(total, 1)
                                     : rate_of(stepper.rates, RATE_MEAN, dtype_of(total));
    if (method->scales_loss) {
        stepper.scale = rate_of(stepper.rates, RATE_SCALE, dtype_of(total));
        seed = op_mul(seed, stepper.scale);
    }
    Node *loss;
    if (sharing) {
        loss = go_backward_with_ranks(&stepper, sharing, total, seed, &request);
    } else {
        loss = accept_loss(&stepper, total);
        gradients_add(total, seed, &request);
    }
    if (!stepper.reached)
        reject("there is nothing to train: the loss depends on no parameter that is not frozen");
    apply_held(&stepper);
    if (method->scales_loss)
        write_buffers(&stepper);
    write_parameters(&stepper);
    set_outputs(&stepper, loss);
    return graph;
}

Graph *update_graph(Arena *arena, const Method *method) {
    Graph *graph = graph_create(arena);
    Stepper stepper = {method, graph, add_rates(graph, method),
                       .taken = op_integer(graph, BOOL, 1)};
    FOR_EACH (parameter, method->parameters) {
        if (!(*parameter)->reached)
            continue;
        Node *sum = op_weight(graph, (*parameter)->sum);
        apply_or_hold(&stepper, *parameter,
                      op_mul(sum, rate_of(stepper.rates, RATE_MEAN, dtype_of(sum))));
        graph_add_update(graph, sum, zeros_like(sum));
    }
    apply_held(&stepper);
    set_outputs(&stepper, op_real(graph, F64, 0));
    return graph;
}
