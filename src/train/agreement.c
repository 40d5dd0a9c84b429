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

void require_same_data(Arena *arena, Ranks *ranks, const Dataset *dataset,
                       const ModelMetadata *metadata) {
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
    for (int i = 0; i < metadata->class_count; i++)
        text_add(&text, "class %d = %s\n", i, metadata->class_names[i]);
    ranks_require_same(ranks, "their data", text.chars);
}

void require_same_state(Arena *arena, Ranks *ranks, const char *what, const Trainer *trainer) {
    if (!ranks)
        return;
    int count;
    const StateEntry *state = trainer_state(trainer, &count);
    Text text = text_start(arena);
    for (int i = 0; i < count; i++)
        text_add(&text, "%.200s, checksum %08" PRIx32 "\n", state[i].name,
                 checksum_add(0, state[i].tensor.data, (size_t)tensor_bytes(&state[i].tensor)));
    ranks_require_same(ranks, what, text.chars);
}
