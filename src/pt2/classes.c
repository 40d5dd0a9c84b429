/* Gives a model new last layers, by building its graph again around new weights. */
#include "pt2/write.h"

#include "base/text.h"
#include "pt2/heads.h"
#include "pt2/origin.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* The Mersenne Twister, MT19937, so that a seed gives the layer that torch.manual_seed would. */
enum { TWISTER_WORDS = 624, TWISTER_LAG = 397 };

typedef struct {
    uint32_t words[TWISTER_WORDS];
    int next;
} Twister;

static void twister_seed(Twister *twister, uint64_t seed) {
    uint32_t *words = twister->words;
    words[0] = (uint32_t)seed;
    for (uint32_t i = 1; i < TWISTER_WORDS; i++)
        words[i] = 1812433253U * (words[i - 1] ^ words[i - 1] >> 30) + i;
    twister->next = 0;
}

/* In [0, 1), with float32's 24 bits. */
static float twister_draw(Twister *twister) {
    uint32_t *words = twister->words;
    int i = twister->next;
    twister->next = (i + 1) % TWISTER_WORDS;
    uint32_t y = (words[i] & 0x80000000U) | (words[twister->next] & 0x7fffffffU);
    y = words[i] = words[(i + TWISTER_LAG) % TWISTER_WORDS] ^ y >> 1 ^ (y & 1 ? 0x9908b0dfU : 0);
    y ^= y >> 11;
    y ^= y << 7 & 0x9d2c5680U;
    y ^= y << 15 & 0xefc60000U;
    y ^= y >> 18;
    return (float)(y & 0xffffff) / (1 << 24);
}

typedef struct {
    Arena *arena;
    const Model *model;
    Heads heads;
    int64_t before, after;
    uint64_t seed;
    Model *result;
} Change;

/* Uniform within 1 / sqrt(fan_in), which is what Linear and Conv come to for weight and bias. */
static Weight *fresh_weight(Arena *arena, const Weight *old, const int64_t *shape, int64_t fan_in,
                            Twister *twister) {
    Tensor tensor = tensor_create(arena, old->dtype, old->rank, shape);
    double bound = fan_in ? 1 / sqrt((double)fan_in) : 0;
    for (int64_t i = 0, count = tensor_count(&tensor); i < count; i++)
        tensor_set(&tensor, i, (2.0 * twister_draw(twister) - 1) * (float)bound);
    return weight_of_tensor(arena, old->name, &tensor);
}

/* Under each of the old weight's names. */
static void replace_weight(Arena *arena, Model *model, const Weight *old, const Weight *fresh) {
    FOR_EACH (entry, model->weights) {
        if (!weights_are_tied(*entry, old))
            continue;
        Weight *named = arena_copy(arena, fresh, 1, sizeof *fresh);
        named->name = (*entry)->name;
        *entry = named;
    }
}

static void replace_heads(const Change *change, Model *model) {
    Arena *arena = change->arena;
    Twister twister;
    twister_seed(&twister, change->seed);
    FOR_EACH (head, change->heads) {
        const Weight *old = head->weight;
        int64_t shape[MAX_RANK], fan_in = 1;
        memcpy(shape, old->shape, sizeof shape);
        shape[head->axis] = change->after;
        /* PyTorch leaves out the first axis even of a transposed convolution's weight. */
        for (int i = 0; i < old->rank; i++)
            fan_in *= i == (old->rank == 2 ? head->axis : 0) ? 1 : shape[i];
        replace_weight(arena, model, old, fresh_weight(arena, old, shape, fan_in, &twister));
        if (head->bias)
            replace_weight(arena, model, head->bias,
                           fresh_weight(arena, head->bias, &change->after, fan_in, &twister));
    }
}

static void require_one_axis_changed(const Change *change) {
    const Node *old = change->model->graph->outputs.items[0].node;
    const Node *new = change->result->graph->outputs.items[0].node;
    int changed = 0, resized = 0;
    for (int i = 0; i < rank_of(old); i++) {
        changed += expr_hint(extent_of(old, i)) != expr_hint(extent_of(new, i));
        resized +=
            expr_is(extent_of(old, i), change->before) && expr_is(extent_of(new, i), change->after);
    }
    if (changed != 1 || resized != 1)
        unsupported("the first output does not have one score for each class");
}

static void make_change(void *argument) {
    Change *change = argument;
    Arena *arena = change->arena, *scratch = arena_create(arena);
    Model changed = *change->model;
    changed.weights.items = arena_copy(scratch, changed.weights.items,
                                       (size_t)changed.weights.count, sizeof(const Weight *));
    replace_heads(change, &changed);
    Origin *origin = arena_copy(arena, changed.origin, 1, sizeof *origin);
    origin->classes = (ClassChange){change->before, change->after};
    changed.origin = origin;
    changed.metadata.class_count = 0;
    changed.metadata.class_names = NULL;
    Json *program = origin_program(scratch, change->model);
    change->result = origin_reimport(arena, &changed, program);
    origin->calls = origin_calls(arena, program);
    arena_free(scratch);
    const Missing *missing = change->result->missing.items;
    if (missing)
        unsupported("layer '%.200s': %.200s: %.400s", missing->first_layer, missing->name,
                    missing->reason ? missing->reason : "it is unknown");
    if (change->after != change->before)
        require_one_axis_changed(change);
}

static _Noreturn void refuse(const Model *model, int64_t classes, const char *cause) {
    unsupported("%.500s: it cannot be given %" PRId64 " classes: %.2000s. Replace the layer in "
                "PyTorch, and export the model again",
                model->path, classes, cause);
}

static void find_heads(void *argument) {
    Change *change = argument;
    change->heads = heads_find(change->arena, change->model);
}

static void change_or_refuse(Change *change, int64_t classes) {
    Error error;
    if (accepts(make_change, change, &error))
        return;
    refuse(change->model, classes,
           string_format(
               change->arena, "what follows '%.200s' counts on its %" PRId64 " outputs (%s)",
               head_name(change->arena, change->heads.items), change->before, error_cause(&error)));
}

Model *pt2_with_classes(Arena *arena, const Model *model, int64_t classes, uint64_t seed) {
    model_require_complete(arena, model);
    if (classes < 1)
        reject("a model needs at least one class");
    Change change = {.arena = arena, .model = model, .after = classes, .seed = seed};
    Error error;
    if (!accepts(find_heads, &change, &error))
        refuse(model, classes, error_cause(&error));
    change.before = change.heads.items->weight->shape[change.heads.items->axis];
    if (classes == change.before) { /* Only another number shows whether these layers are heads. */
        Change trial = change;
        trial.arena = arena_create(arena);
        trial.after++;
        change_or_refuse(&trial, classes);
        arena_free(trial.arena);
    }
    change_or_refuse(&change, classes);

    Graph *graph = change.result->graph;
    FOR_EACH (head, change.heads) {
        graph->layer = head_name(arena, head);
        graph_note(graph, "it is new, with %" PRId64 " outputs in place of %" PRId64 "%s", classes,
                   change.before,
                   head->is_auxiliary ? ", and is not trained: the loss reads the first output"
                                      : "");
    }
    graph->layer = "";
    return change.result;
}
