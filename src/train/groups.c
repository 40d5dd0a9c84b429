/* Which parameters have a learning rate or a weight decay of their own. */
#include "train/state.h"

void reject_pattern(const Model *model, const char *pattern, const char *purpose) {
    const char *example = "";
    for (int i = model->weights.count - 1; i >= 0; i--)
        if (model->weights.items[i]->role == WEIGHT_PARAMETER)
            example = model->weights.items[i]->name;
    reject("no parameter's name matches the pattern '%.200s' %s; the first is named '%.200s'",
           pattern, purpose, example);
}

static const Node *behind_views(const Node *node) {
    while (is_view(node->op) || node->op == OP_cast)
        node = node->inputs[0];
    return node;
}

/* Those that scale a norm's result, as a layer norm's over several axes does. */
static Map find_gains(Arena *arena, const Graph *graph) {
    Map gains = map_start(arena);
    FOR_EACH (node, graph->nodes) {
        for (int i = 0; (*node)->op == OP_mul && i < 2; i++) {
            const Node *gain = behind_views((*node)->inputs[i]);
            if (gain->op == OP_weight && behind_views((*node)->inputs[!i])->op == OP_normalize)
                map_put(&gains, gain->at->weight->name, *node);
        }
    }
    return gains;
}

static bool is_bias_or_gain(const Map *gains, const Weight *weight) {
    return weight->rank <= 1 || string_ends_with(weight->name, ".bias") ||
           string_equal(weight->name, "bias") || map_get(gains, weight->name);
}

int group_place(Arena *arena, Optimizer *optimizer, ParameterGroup wanted) {
    if (wanted.rate_factor == 1 && wanted.weight_decay == optimizer->weight_decay)
        return 0;
    FOR_EACH (group, optimizer->groups)
        if (group->rate_factor == wanted.rate_factor && group->weight_decay == wanted.weight_decay)
            return (int)(group - optimizer->groups.items) + 1;
    PUSH(arena, optimizer->groups, wanted);
    return optimizer->groups.count;
}

typedef struct {
    const char *name;     /* as patterns see it */
    Parameter *parameter; /* NULL if it is frozen */
    bool is_spared;
} Member;

typedef LIST(Member) Members;

static void add_members(Arena *arena, Members *members, const TrainState *state, const Model *model,
                        const char *prefix, bool spares_norms) {
    Map gains = find_gains(arena, model->graph);
    FOR_EACH (weight, model->weights)
        if ((*weight)->role == WEIGHT_PARAMETER)
            PUSH(arena, *members,
                 (Member){string_format(arena, "%s%s", prefix, (*weight)->name),
                          train_state_parameter(state, *weight),
                          spares_norms && is_bias_or_gain(&gains, *weight)});
}

static void join(Arena *arena, Optimizer *optimizer, const Member *member, ParameterGroup group) {
    group.weight_decay = member->is_spared ? 0 : group.weight_decay;
    if (member->parameter)
        member->parameter->group = group_place(arena, optimizer, group);
}

void train_state_group(Arena *arena, TrainState *state, const Model *model,
                       const TrainOptions *options) {
    if (!options->groups.count && !options->spares_norms)
        return;
    Arena *scratch = arena_create(arena);
    Optimizer *optimizer = &state->method.optimizer;
    Members members = {0};
    add_members(scratch, &members, state, model, "", options->spares_norms);
    if (options->objective.module)
        add_members(scratch, &members, state, options->objective.module, LOSS_PREFIX,
                    options->spares_norms);
    FOR_EACH (member, members)
        join(arena, optimizer, member, (ParameterGroup){1, optimizer->weight_decay});
    /* From the last, so that the first wins, by any name of a tied parameter. */
    for (int i = options->groups.count - 1; i >= 0; i--) {
        const GroupRule *rule = &options->groups.items[i];
        bool found = false;
        FOR_EACH (member, members) {
            if (!name_matches(scratch, rule->pattern, member->name))
                continue;
            found = true;
            join(arena, optimizer, member, rule->group);
        }
        if (!found)
            reject_pattern(model, rule->pattern, "of a group");
    }
    arena_free(scratch);
}
