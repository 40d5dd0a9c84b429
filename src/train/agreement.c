#include "train/agreement.h"

#include "base/checksum.h"
#include "base/integer.h"
#include "data/sampling.h"
#include "train/settings.h"

#include <inttypes.h>

void require_same_model(Arena *arena, Ranks *ranks, const char *what, const Model *model) {
    if (ranks && model)
        ranks_require_same(ranks, what,
                           string_format(arena, "digest %.16s", model_digest(arena, model).hex));
}

void require_same_data(Arena *arena, Ranks *ranks, const Dataset *dataset, const DataFacts *facts) {
    if (!ranks)
        return;
    int64_t count = max_int(dataset->count, 1);
    Sampling all = {dataset, count, .per_epoch = count};
    Text text = text_start(arena);
    if (dataset->file->is_passing) /* each rank may have batches of its own */
        text_add(&text, "a caller's batches\n");
    else
        text_add(&text, "%" PRId64 " samples\ndigest %.16s\n", dataset->count,
                 sampling_digest(arena, &all, dataset->count > 0, false).hex);
    for (int i = 0; i < facts->class_count; i++)
        text_add(&text, "class %d = %s\n", i, facts->class_names[i]);
    ranks_require_same(ranks, "their data", text.chars);
}

static void add_tensor(Text *text, const char *name, const Tensor *tensor) {
    text_add(text, "%.200s, checksum %08" PRIx32 "\n", name,
             checksum_add(0, tensor->data, (size_t)tensor_bytes(tensor)));
}

void require_same_state(Arena *arena, Ranks *ranks, const char *what, const Trainer *trainer) {
    if (!ranks)
        return;
    int count;
    const StateEntry *state = trainer_state(trainer, &count);
    Text text = text_start(arena);
    for (int i = 0; i < count; i++)
        add_tensor(&text, state[i].name, &state[i].tensor);
    ranks_require_same(ranks, what, text.chars);
}

void require_same_weights(Arena *arena, Ranks *ranks, const char *what, const Graph *graph) {
    if (!ranks)
        return;
    const bool *live = graph_live_nodes(arena, graph);
    Text text = text_start(arena);
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        if (live[node->id] && node->op == OP_constant) /* such as an activation's scale */
            text_add(&text, "a constant of %.200s, bits %" PRIx64 "\n", node->layer,
                     (uint64_t)node->at->constant.value.integer);
        if (!live[node->id] || node->op != OP_weight)
            continue;
        Arena *scratch = arena_create(arena);
        Tensor values = weight_read(scratch, node->at->weight);
        add_tensor(&text, node->at->weight->name, &values);
        arena_free(scratch);
    }
    ranks_require_same(ranks, what, text.chars);
}
