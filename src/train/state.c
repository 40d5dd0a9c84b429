#include "train/state.h"

#include "autograd/slopes.h"
#include "passes/passes.h"

#include <string.h>

/* The entries of the model's table that are one tensor. */
typedef struct Tie {
    const Weight *first;
    const char *prefix; /* of its name in the state */
    bool frozen, written;
    bool is_statistic;      /* of a norm, which no gradient may move */
    bool is_per_sample;     /* of an instance norm */
    const Weight *live;     /* NULL if training leaves it alone */
    const Storage *storage; /* gives the live values, in the model's dtype */
    struct Tie *next;       /* in the same storage */
} Tie;

static bool is_same_view(const Weight *a, const Weight *b) {
    bool same = a->dtype == b->dtype && a->rank == b->rank && a->offset == b->offset;
    for (int i = 0; same && i < a->rank; i++)
        same = a->shape[i] == b->shape[i] && (a->shape[i] == 1 || a->strides[i] == b->strides[i]);
    return same;
}

static Tie *tie_of(Map *storages, const Weight *weight) {
    Tie **link = (Tie **)map_slot(storages, &weight->storage, sizeof(Storage *));
    while (*link && (*link)->first != weight &&
           !(weight_end(weight) && is_same_view((*link)->first, weight)))
        link = &(*link)->next;
    if (!*link) {
        *link = NEW(storages->arena, Tie);
        (*link)->first = weight;
    }
    return *link;
}

static void require_apart(Map *storages, const Tie *tie) {
    for (const Tie *other = map_find(storages, &tie->first->storage, sizeof(Storage *)); other;
         other = other->next)
        if (other != tie && weights_overlap(tie->first, other->first))
            unsupported("'%.200s' and '%.200s' are different views of the same memory, which "
                        "training cannot keep tied; "
                        "give each its own, or freeze both",
                        tie->first->name, other->first->name);
}

/* Returns whether the pattern matches any parameter. */
static bool freeze_in(Map *storages, const Model *model, const char *prefix, const char *pattern) {
    Arena *arena = storages->arena;
    bool found = false;
    FOR_EACH (weight, model->weights)
        if ((*weight)->role == WEIGHT_PARAMETER &&
            name_matches(arena, pattern, string_format(arena, "%s%s", prefix, (*weight)->name)))
            found = tie_of(storages, *weight)->frozen = true;
    return found;
}

static void freeze(Map *storages, const Model *model, const Model *module, const char *pattern) {
    bool found = freeze_in(storages, model, "", pattern);
    if (module)
        found |= freeze_in(storages, module, LOSS_PREFIX, pattern);
    if (!found)
        reject_pattern(model, pattern, "to freeze");
}

/* A call whose result nothing uses is not computed, and so moves no statistics. */
static void require_norms_used(Arena *arena, const Graph *graph) {
    const bool *live = graph_live_nodes(arena, graph);
    FOR_EACH (item, graph->nodes) {
        const Node *norm = *item;
        if (!is_training_norm(norm) || live[norm->id] || norm->inputs[3]->op != OP_weight)
            continue;
        FOR_EACH (other, graph->nodes)
            if ((*other)->op == OP_batch_norm && live[(*other)->id] &&
                (*other)->inputs[3] == norm->inputs[3])
                unsupported("one call of '%.200s' only moves its statistics, which taper cannot "
                            "train: return that call's result too, or use --freeze-norms",
                            norm->layer);
    }
}

static void mark_written(Map *storages, const Model *model) {
    Map counters = map_start(storages->arena);
    FOR_EACH (update, model->graph->updates)
        tie_of(storages, update->target->at->weight)->written = true;
    FOR_EACH (node, model->graph->nodes) {
        for (int i = 3; (*node)->op == OP_batch_norm && i < 5; i++) {
            if ((*node)->inputs[i]->op != OP_weight)
                continue;
            const Weight *statistic = (*node)->inputs[i]->at->weight;
            Tie *tie = tie_of(storages, statistic);
            tie->written = tie->is_statistic = true;
            tie->is_per_sample = (*node)->at->batch_norm.per_sample;
            map_put(&counters, batch_counter_name(storages->arena, statistic->name), tie);
        }
    }
    FOR_EACH (weight, model->weights) {
        const Tie *statistic = map_get(&counters, (*weight)->name);
        if (statistic) {
            tie_of(storages, *weight)->written = true;
            tie_of(storages, *weight)->is_per_sample = statistic->is_per_sample;
        }
    }
}

typedef struct {
    Storage storage;
    Workspace *workspace;
} LiveStorage;

static void read_live(const Storage *storage, void *destination) {
    workspace_claim(((const LiveStorage *)storage)->workspace, storage->source);
    memcpy(destination, storage->source, (size_t)storage->bytes);
}

/* Zeroed memory shaped like `like`, listed in the state as "kind/name". */
static Weight *add_entry(Arena *arena, TrainState *state, const char *kind, const Weight *like) {
    Tensor tensor = tensor_create(arena, like->dtype, like->rank, like->shape);
    PUSH(arena, state->entries,
         (StateEntry){string_format(arena, "%s/%s", kind, like->name), tensor, false});
    Weight *weight = weight_of_tensor(arena, like->name, &tensor);
    weight->role = like->role;
    weight->live = tensor.data;
    LiveStorage *live = NEW(arena, LiveStorage);
    *live =
        (LiveStorage){{tensor_bytes(&tensor), read_live, .source = tensor.data}, state->workspace};
    weight->storage = &live->storage;
    return weight;
}

static void *add_counter(Arena *arena, TrainState *state, const char *name, DType dtype) {
    return add_entry(arena, state, "count", &(Weight){.name = name, .dtype = dtype})->live;
}

static void add_parameter(Arena *arena, TrainState *state, const Weight *value) {
    static const char *const moment_names[] = {"first_moment", "second_moment"};
    Method *method = &state->method;
    Parameter *parameter = NEW(arena, Parameter);
    parameter->value = value;
    for (int i = 0; i < COUNT_OF(moment_names) && i < optimizer_moments(&method->optimizer); i++)
        parameter->moments[i] = add_entry(arena, state, moment_names[i], value);
    if (method->accumulates)
        parameter->sum = add_entry(arena, state, "gradient_sum", value);
    PUSH(arena, method->parameters, parameter);
    *map_slot(&method->by_value, &value, sizeof(Weight *)) = parameter;
}

void train_state_add_parameter(Arena *arena, TrainState *state, const Weight *value,
                               double rate_factor) {
    Method *method = &state->method;
    add_parameter(arena, state, value);
    method->parameters.items[method->parameters.count - 1]->group =
        group_place(arena, &method->optimizer, (ParameterGroup){rate_factor, 0});
}

/* Small updates are lost in 16 bits, so such a parameter is trained as a float32 master copy. */
static const Weight *add_master(Arena *arena, TrainState *state, const Weight *weight) {
    Weight wide = *weight;
    wide.dtype = F32;
    const Weight *master = add_entry(arena, state, "model", &wide);
    Arena *scratch = arena_create(arena);
    Tensor values = weight_read(scratch, weight);
    for (int64_t i = 0, count = tensor_count(&values); i < count; i++)
        scalar_store(F32, master->live, i, scalar_load(values.dtype, values.data, i));
    arena_free(scratch);
    return master;
}

typedef struct {
    const float *master;
    DType dtype;
    Workspace *workspace;
} Rounded;

static void read_rounded(const Storage *storage, void *destination) {
    const Rounded *rounded = storage->source;
    workspace_claim(rounded->workspace, rounded->master);
    for (int64_t i = 0; i < storage->bytes / dtype_info[rounded->dtype].bytes; i++)
        scalar_store(rounded->dtype, destination, i, (Scalar){.real = rounded->master[i]});
}

static const Storage *rounded_storage(Arena *arena, const Weight *master, DType dtype) {
    Workspace *workspace = ((const LiveStorage *)master->storage)->workspace;
    Rounded *rounded =
        arena_copy(arena, &(Rounded){master->live, dtype, workspace}, 1, sizeof(Rounded));
    int64_t bytes = master->storage->bytes / dtype_info[F32].bytes * dtype_info[dtype].bytes;
    return arena_copy(arena, &(Storage){bytes, read_rounded, .source = rounded}, 1,
                      sizeof(Storage));
}

static void bring_to_life(Arena *arena, TrainState *state, Map *storages, Tie *tie) {
    Weight *weight = arena_copy(arena, tie->first, 1, sizeof *weight);
    weight->name = string_format(arena, "%s%s", tie->prefix, weight->name);
    bool is_models = !tie->prefix[0]; /* a loss may well hold nothing but a frozen network */
    bool wanted = weight->role == WEIGHT_PARAMETER && is_float(weight->dtype) && !tie->frozen;
    wanted &= !tie->is_statistic;
    bool trained = wanted && (!weight->fixed || (is_models && state->all_fixed));
    state->fixed_count += is_models && wanted && weight->fixed;
    if (!trained && !tie->written)
        return;
    require_apart(storages, tie);
    int first = state->entries.count;
    if (trained && is_half(weight->dtype)) {
        tie->live = add_master(arena, state, weight);
        tie->storage = rounded_storage(arena, tie->live, weight->dtype);
    } else {
        tie->live = add_entry(arena, state, "model", weight);
        tie->storage = tie->live->storage;
        weight_read_into(arena, weight, tie->live->live);
    }
    if (trained)
        add_parameter(arena, state, tie->live);
    /* Version 2 of the checkpoint format may lack a written parameter's moments, and an instance
     * norm's buffers. */
    for (int i = first + !tie->is_per_sample; tie->written && i < state->entries.count; i++)
        state->entries.items[i].is_optional = true;
}

/* The live weight, under the name and with the flags of one entry of the model's table. */
static const Weight *as_entry(Arena *arena, const Tie *tie, const Weight *entry) {
    Weight *weight = arena_copy(arena, entry, 1, sizeof *entry);
    memcpy(weight->strides, tie->live->strides, sizeof weight->strides);
    weight->offset = 0;
    weight->storage = tie->storage;
    return weight;
}

Parameter *train_state_parameter(const TrainState *state, const Weight *weight) {
    const Weight *live = map_find(&state->replacements, &weight, sizeof(Weight *));
    return map_find(&state->method.by_value, &live, sizeof(Weight *));
}

typedef struct {
    const TrainState *state;
    int inputs; /* how many of the first want a gradient */
} Wanted;

static bool is_wanted(void *context, const Node *leaf) {
    const Wanted *wanted = context;
    if (leaf->op == OP_input)
        return leaf->at->input.index < wanted->inputs;
    return train_state_parameter(wanted->state, leaf->at->weight);
}

static void check_slopes(Arena *arena, const TrainState *state, const Model *model,
                         const Objective *objective) {
    int outputs = model->graph->outputs.count;
    const Model *module = objective->module;
    const bool *reached = NULL;
    if (module) {
        bool *first = NEW_ARRAY(arena, bool, module->graph->outputs.count);
        *first = true;
        Blame blame;
        blame_push(&blame, "the loss", module->path);
        reached =
            require_slopes(arena, module, first,
                           &(GradientRequest){is_wanted, .context = &(Wanted){state, outputs}});
        blame_pop(&blame);
    }
    bool *roots = NEW_ARRAY(arena, bool, outputs);
    for (int i = 0; i < objective_outputs_read(objective); i++) {
        bool is_taught = objective_has_teacher_term(objective) && i == objective_scores(objective);
        roots[i] = !module || is_taught || (i < module->graph->inputs.count && reached[i]);
    }
    require_slopes(arena, model, roots,
                   &(GradientRequest){is_wanted, .context = &(Wanted){state, 0}});
}

/* Returns the weights that read its table's values as they then are. */
static const Weight **add_model(Arena *arena, TrainState *state, Map *storages, const Model *model,
                                const char *prefix) {
    const Weight **weights = NEW_ARRAY(arena, const Weight *, model->weights.count);
    mark_written(storages, model);
    for (int i = 0; i < model->weights.count; i++) {
        const Weight *weight = model->weights.items[i];
        Tie *tie = tie_of(storages, weight);
        tie->prefix = prefix;
        if (tie->first == weight)
            bring_to_life(arena, state, storages, tie);
        weights[i] = tie->live ? as_entry(arena, tie, weight) : weight;
        *map_slot(&state->replacements, &weight, sizeof(Weight *)) = (void *)tie->live;
        *map_slot(&state->snapshots, &weight, sizeof(Weight *)) = (void *)weights[i];
        if (tie->written)
            map_put(&state->method.buffers, string_format(arena, "%s%s", prefix, weight->name),
                    (void *)tie->live);
    }
    return weights;
}

TrainState *train_state_create(Arena *arena, const Model *model, const TrainOptions *options) {
    model_require_plain_weights(model);
    const Model *module = options->objective.module;
    TrainState *state = NEW(arena, TrainState);
    state->workspace = workspace_create(arena);
    state->method = (Method){options->optimizer, options->accumulates, .by_value = map_start(arena),
                             .buffers = map_start(arena)};
    state->counters.updates = add_counter(arena, state, "updates", I64);
    state->counters.batches = add_counter(arena, state, "batches", I64);
    if (objective_has_fractions(&options->objective))
        state->counters.weight = add_counter(arena, state, "weight", F64);
    else
        state->counters.labels = add_counter(arena, state, "labels", I64);
    state->replacements = map_start(arena);
    state->snapshots = map_start(arena);
    Arena *scratch = arena_create(arena);
    Map storages = map_start(scratch);
    FOR_EACH (weight, model->weights)
        tie_of(&storages, *weight);
    for (int i = 0; module && i < module->weights.count; i++)
        tie_of(&storages, module->weights.items[i]);
    for (int i = 0; i < options->freeze_count; i++)
        freeze(&storages, model, module, options->freeze[i]);
    if (!options->freezes_norms)
        require_norms_used(scratch, model->graph);
    state->all_fixed = true;
    FOR_EACH (weight, model->weights)
        state->all_fixed &= (*weight)->role != WEIGHT_PARAMETER || (*weight)->fixed;
    state->weights = add_model(arena, state, &storages, model, "");
    if (module)
        state->loss_weights = add_model(arena, state, &storages, module, LOSS_PREFIX);
    train_state_group(arena, state, model, options);
    check_slopes(scratch, state, model, &options->objective);
    arena_free(scratch);
    return state;
}

static void *add_scaling_entry(Arena *arena, TrainState *state, const char *name, DType dtype) {
    return add_entry(arena, state, SCALING_KIND, &(Weight){.name = name, .dtype = dtype})->live;
}

void train_state_add_scaling(Arena *arena, TrainState *state) {
    Scaling *scaling = &state->scaling;
    scaling->scale = add_scaling_entry(arena, state, "scale", F64);
    scaling->clean = add_scaling_entry(arena, state, "clean", I64);
    scaling->skipped = add_scaling_entry(arena, state, "skipped", I64);
    scaling->in_a_row = add_scaling_entry(arena, state, "skipped_in_a_row", I64);
    *scaling->scale = FIRST_LOSS_SCALE;
    state->method.scales_loss = true;
}
