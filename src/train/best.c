#include "train/best.h"

#include <math.h>
#include <string.h>

/* The optimizer's state is no part of a written model. */
static bool is_written(const StateEntry *entry) {
    return string_starts_with(entry->name, "model/") ||
           string_starts_with(entry->name, "observer_");
}

Best best_start(Arena *arena, Metric metric, const Trainer *trainer, bool keeps_weights) {
    Best best = {metric, .score = no_score()};
    int count;
    const StateEntry *state = trainer_state(trainer, &count);
    for (const StateEntry *entry = state; keeps_weights && entry < state + count; entry++) {
        const Tensor *like = &entry->tensor;
        if (is_written(entry))
            PUSH(arena, best.copies,
                 (NamedTensor){string_format(arena, BEST_PREFIX "%s", entry->name),
                               tensor_create(arena, like->dtype, like->rank, like->shape)});
    }
    return best;
}

static void exchange(char *a, char *b, size_t bytes) {
    char piece[4096];
    for (size_t at = 0; at < bytes; at += sizeof piece) {
        size_t count = bytes - at < sizeof piece ? bytes - at : sizeof piece;
        memcpy(piece, a + at, count);
        memcpy(a + at, b + at, count);
        memcpy(b + at, piece, count);
    }
}

static void transfer(Best *best, const Trainer *trainer, bool both_ways) {
    int count;
    const StateEntry *entry = trainer_state(trainer, &count);
    FOR_EACH (copy, best->copies) {
        while (!is_written(entry))
            entry++;
        size_t bytes = (size_t)tensor_bytes(&copy->tensor);
        if (both_ways)
            exchange(copy->tensor.data, entry->tensor.data, bytes);
        else
            memcpy(copy->tensor.data, entry->tensor.data, bytes);
        entry++;
    }
}

void best_offer(Best *best, const Trainer *trainer, Ranks *ranks, int64_t step, Score score) {
    double value = score.values[best->metric], record = best->score.values[best->metric];
    bool is_better = !best->step                       ? !isnan(value)
                     : metric_info[best->metric].rises ? value > record
                                                       : value < record;
    if (!ranks_any(ranks, is_better)) {
        best->misses++;
        return;
    }
    best->score = score;
    best->step = step;
    best->misses = 0;
    transfer(best, trainer, false);
}

void best_swap(Best *best, const Trainer *trainer) {
    if (!best->step || !best->copies.count)
        return;
    transfer(best, trainer, true);
    best->is_swapped = !best->is_swapped;
}

static const char *key_of(Arena *arena, Metric metric) {
    return string_format(arena, "best_%s", metric_info[metric].key);
}

void best_record(Arena *arena, const Best *best, PropertyList *properties, TensorList *extras) {
    ensure(!best->is_swapped);
    add_integer(arena, properties, "best_step", best->step);
    add_integer(arena, properties, "best_misses", best->misses);
    add_integer(arena, properties, "best_samples", best->score.samples);
    for (Metric metric = 0; metric < METRIC_COUNT; metric++)
        add_real(arena, properties, key_of(arena, metric), best->score.values[metric]);
    for (int i = 0; best->step && i < best->copies.count; i++)
        PUSH(arena, *extras, best->copies.items[i]);
}

void best_restore(Arena *arena, Best *best, const Checkpoint *checkpoint) {
    best->step = checkpoint_count(checkpoint, "best_step");
    best->misses = checkpoint_count(checkpoint, "best_misses");
    best->score.samples = checkpoint_count(checkpoint, "best_samples");
    for (Metric metric = 0; metric < METRIC_COUNT; metric++)
        best->score.values[metric] = checkpoint_real(checkpoint, key_of(arena, metric));
    for (int i = 0; best->step && i < best->copies.count; i++) {
        const NamedTensor *copy = &best->copies.items[i];
        const Tensor *stored = checkpoint_tensor(checkpoint, copy->name);
        if (!stored || !tensor_is_like(stored, &copy->tensor))
            reject("%s: the checkpoint has no %s for '%.300s'", checkpoint->path,
                   tensor_describe(arena, &copy->tensor), copy->name);
        memcpy(copy->tensor.data, stored->data, (size_t)tensor_bytes(stored));
    }
}
