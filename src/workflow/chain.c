#include "workflow/chain.h"

#include "graph/build.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

#include <string.h>

/* A buffer that several models have, and some write. Those of one model stay as they are. */
typedef struct {
    const Weight *weight;
    Node *latest; /* what it holds after the models so far */
} State;

typedef struct {
    Job *job;
    Arena *arena;
    Chain *chain;
    Graph *graph;
    bool has_data;
    StoredArrays arrays;
    LIST(State *) states;
    Map by_weight;  /* State * */
    Node **outputs; /* of the chain; NULL until their model is in it */
    bool *is_taken; /* for each of those, by the present model */
} Joining;

/* A model's graph with that state as further inputs and outputs. */
typedef struct {
    Joining *joining;
    LIST(State *) read, written;
} Opening;

static State *state_of(const Joining *joining, const Weight *weight) {
    return map_find(&joining->by_weight, &weight, sizeof(Weight *));
}

static Node *read_state(Rewrite *rewrite, const Node *old, Node **inputs) {
    (void)inputs;
    Opening *opening = rewrite->context;
    State *state = old->op == OP_weight ? state_of(opening->joining, old->at->weight) : NULL;
    if (!state)
        return NULL;
    PUSH(opening->joining->arena, opening->read, state);
    return graph_add_input(rewrite->to, state->weight->name, old->type);
}

static const char *prefixed(Arena *arena, const Link *link, const char *name) {
    return string_format(arena, "%s%s%s", link->model->name, name[0] ? "." : "", name);
}

static Graph *open_state(Opening *opening, const Link *link, const Graph *graph) {
    Arena *arena = opening->joining->arena;
    Graph pure = *graph;
    memset(&pure.updates, 0, sizeof pure.updates);
    memset(&pure.outputs, 0, sizeof pure.outputs);
    FOR_EACH (output, graph->outputs)
        PUSH(arena, pure.outputs, *output);
    FOR_EACH (update, graph->updates) {
        State *state = state_of(opening->joining, update->target->at->weight);
        if (state) {
            PUSH(arena, opening->written, state);
            PUSH(arena, pure.outputs, (Port){"", update->value});
        } else {
            PUSH(arena, pure.updates, *update);
        }
    }
    Graph *opened = graph_rewrite(&pure, read_state, opening);
    FOR_EACH (node, opened->nodes)
        (*node)->layer = prefixed(arena, link, (*node)->layer);
    FOR_EACH (assertion, opened->assertions)
        assertion->layer = prefixed(arena, link, assertion->layer);
    return opened;
}

static Node *add_seam(Joining *joining, Seam seam, Node *value, Node *otherwise) {
    Arena *arena = joining->arena;
    Tensor truth = tensor_create(arena, BOOL, 0, NULL);
    tensor_set(&truth, 0, 1);
    const char *name = string_format(arena, "seam %d", joining->chain->seams.count);
    Weight *flag = weight_of_tensor(arena, name, &truth);
    flag->role = WEIGHT_CONSTANT;
    seam.flag = flag;
    PUSH(arena, joining->chain->seams, seam);
    return op_where(op_weight(joining->graph, flag), value, otherwise);
}

/* ---- Where inputs come from ---- */

static bool has_array(const Joining *joining, const char *name) {
    FOR_EACH (array, joining->arrays)
        if (string_equal(array->name, name))
            return true;
    return false;
}

static bool is_array_taken(const Joining *joining, const char *name) {
    FOR_EACH (input, joining->graph->inputs)
        if (string_equal(input->name, name))
            return true;
    return false;
}

static bool fits(const Node *output, const Node *input) {
    bool same = dtype_of(output) == dtype_of(input) && rank_of(output) == rank_of(input);
    for (int axis = 0; same && axis < rank_of(input); axis++)
        same = !expr_is_fixed(extent_of(input, axis)) ||
               expr_same(extent_of(input, axis), extent_of(output, axis));
    return same;
}

/* The latest of that name, or else the next of the model just before; or -1. */
static int find_output(const Joining *joining, int index, const Port *input) {
    for (int by_name = 1; by_name >= 0; by_name--) {
        for (int earlier = index - 1; earlier >= 0 && (by_name || earlier == index - 1);
             earlier--) {
            const Link *link = &joining->chain->links[earlier];
            const Graph *graph = link->model->graph;
            for (int i = 0, at = link->first_output; i < graph->outputs.count; i++, at++)
                if (fits(joining->outputs[at], input->node) &&
                    (by_name ? string_equal(graph->outputs.items[i].name, input->name)
                             : !joining->is_taken[at]))
                    return at;
        }
    }
    return -1;
}

/* The array that the input would be if its model were alone. */
static const char *array_for(const Joining *joining, const Link *link, const Port *input) {
    const char *own = prefixed(joining->arena, link, input->name);
    if (has_array(joining, own))
        return own;
    bool is_x = link->model->graph->inputs.count == 1 && !has_array(joining, input->name) &&
                has_array(joining, "x");
    return is_x ? "x" : input->name;
}

/* Gives the node for an input, or else NULL, and the port then has its array's name. */
static Node *feed_input(Joining *joining, int index, int input, Port *port, int *next_input) {
    Link *link = &joining->chain->links[index];
    const char *array = array_for(joining, link, port);
    bool is_own = has_array(joining, array) && !is_array_taken(joining, array);
    int output = joining->has_data && !is_own ? find_output(joining, index, port) : -1;
    link->feeds[input] = (Feed){output >= 0, output >= 0 ? output : (*next_input)++};
    if (output < 0) {
        port->name = array;
        return NULL;
    }
    joining->is_taken[output] = true;
    Node *value = joining->outputs[output];
    return add_seam(joining, (Seam){.link = index, .input = input}, value, op_like(value, 0));
}

/* ---- The models in turn ---- */

static void add_link(Joining *joining, int index, const Graph *graph) {
    Arena *arena = joining->arena;
    Link *link = &joining->chain->links[index];
    if (graph->input_updates.count)
        unsupported("it writes to an input, so it can be quantized only alone, with --model");
    Opening opening = {.joining = joining};
    Graph *opened = open_state(&opening, link, graph);
    Node **inputs = NEW_ARRAY(arena, Node *, opened->inputs.count);
    link->feeds = NEW_ARRAY(arena, Feed, graph->inputs.count);
    int next_input = joining->graph->inputs.count;
    for (int i = 0; i < opened->inputs.count; i++)
        inputs[i] = i < graph->inputs.count
                        ? feed_input(joining, index, i, &opened->inputs.items[i], &next_input)
                        : opening.read.items[i - graph->inputs.count]->latest;
    int64_t *sizes = NEW_ARRAY(arena, int64_t, opened->symbols.count);
    for (int i = 0; i < opened->symbols.count; i++)
        sizes[i] = -1;
    Node **results = graph_inline(joining->graph, opened, inputs, sizes);
    for (int i = 0; i < graph->outputs.count; i++)
        joining->outputs[link->first_output + i] = *results++;
    FOR_EACH (written, opening.written) {
        State *state = *written;
        state->latest = add_seam(joining, (Seam){.link = index, .state = state->weight}, *results++,
                                 state->latest);
    }
}

static void find_states(Joining *joining, const Graph *graph) {
    FOR_EACH (update, graph->updates) {
        const Weight *weight = update->target->at->weight;
        if (!weight->is_shared || state_of(joining, weight))
            continue;
        State **state = (State **)map_slot(&joining->by_weight, &weight, sizeof(Weight *));
        *state = NEW(joining->arena, State);
        **state = (State){weight, op_weight(joining->graph, weight)};
        PUSH(joining->arena, joining->states, *state);
    }
}

static void add_results(const Joining *joining) {
    const Chain *chain = joining->chain;
    Graph *graph = joining->graph;
    for (int i = chain->models.count - 1; i >= 0; i--)
        FOR_EACH (output, chain->models.items[i]->graph->outputs)
            graph_add_output(graph, prefixed(joining->arena, &chain->links[i], output->name),
                             joining->outputs[graph->outputs.count]);
    FOR_EACH (state, joining->states)
        graph_add_update(graph, op_weight(graph, (*state)->weight), (*state)->latest);
}

static void tell_of_feeds(const Joining *joining, const Link *link) {
    const Graph *own = link->model->graph;
    for (int i = 0; i < own->inputs.count; i++)
        if (link->feeds[i].is_output)
            job_info(joining->job, "the input '%.300s' of '%.100s' is the output '%.400s'",
                     own->inputs.items[i].name, link->model->name,
                     joining->graph->outputs.items[link->feeds[i].index].name);
}

static const Model *whole_model(const Joining *joining) {
    const Model *first = joining->chain->models.items[0];
    Model *whole = NEW(joining->arena, Model);
    *whole = (Model){first->path, first->producer, joining->graph, .metadata = first->metadata};
    FOR_EACH (model, joining->chain->models)
        FOR_EACH (weight, (*model)->weights)
            PUSH(joining->arena, whole->weights, *weight);
    return whole;
}

const Chain *chain_join(Job *job, const Methods *methods) {
    Arena *arena = job->arena;
    int count = methods->each.count, outputs = 0;
    Chain *chain = NEW(arena, Chain);
    chain->links = NEW_ARRAY(arena, Link, count);
    DataOption *data = job->options.data.name ? &job->options.data : &job->options.val;
    Joining joining = {
        job, arena, chain, graph_create(arena), data->name, .by_weight = map_start(arena)};
    blame_pop(&job->blame);
    joining.arrays = data_names(arena, data);
    blame_push(&job->blame, NULL, job->path);
    const Graph **graphs = NEW_ARRAY(arena, const Graph *, count);
    for (int i = 0; i < count; i++) {
        const Model *model = methods->each.items[i].model;
        if (strchr(model->name, '.')) /* which would not tell whose a layer is */
            unsupported("the model '%.100s' has a dot in its name, so it can be quantized only "
                        "alone, with --model",
                        model->name);
        PUSH(arena, chain->models, model);
        graphs[i] = pass_eval_mode(graph_copy(arena, methods->each.items[i].graph, NULL, NULL));
        find_states(&joining, graphs[i]);
    }
    for (int i = count - 1; i >= 0; i--) {
        const Model *model = chain->models.items[i];
        chain->links[i] = (Link){model, .first_output = outputs};
        outputs += model->graph->outputs.count;
    }
    joining.outputs = NEW_ARRAY(arena, Node *, outputs);
    for (int i = 0; i < count; i++) {
        Blame blame;
        blame_push(&blame, "model", chain->links[i].model->name);
        joining.is_taken = NEW_ARRAY(arena, bool, outputs);
        add_link(&joining, i, graphs[i]);
        blame_pop(&blame);
    }
    add_results(&joining);
    for (int i = 0; i < count; i++)
        tell_of_feeds(&joining, &chain->links[i]);
    chain->whole = whole_model(&joining);
    return chain;
}
