#include "evaluate/samples.h"

#include "base/integer.h"
#include "evaluate/data_checks.h"

#include <math.h>
#include <string.h>

enum { ENOUGH_SAMPLES = 1024, ENOUGH_BYTES = 128 << 20 };

Samples samples_of_dataset(const Dataset *dataset, int64_t first, int64_t count, int64_t rows,
                           bool shuffle) {
    return (Samples){count,   rows,  dataset->input_count, dataset_target_count(dataset),
                     dataset, first, .shuffle = shuffle};
}

Samples samples_to_keep(const Graph *graph) {
    return (Samples){.rows = graph_exported_batch(graph), .input_count = graph->inputs.count};
}

static int column_count(const Samples *samples) {
    return samples->input_count + samples->target_count;
}

static int64_t rows_of(const Tensor *columns) {
    return columns[0].rank ? columns[0].shape[0] : 1;
}

/* Whether rows can be added or taken away. */
static bool is_table(const Samples *samples, const Tensor *columns) {
    for (int i = 0; i < column_count(samples); i++)
        if (!columns[i].rank || columns[i].shape[0] != columns[0].shape[0])
            return false;
    return rows_of(columns) > 0;
}

static int64_t full_rows(const Samples *samples, const Tensor *columns) {
    return max_int(rows_of(columns), is_table(samples, columns) ? samples->rows : 0);
}

void samples_offer(Arena *arena, Samples *samples, const Batch *batch) {
    if (samples->kept.count && samples->target_count != batch->target_count)
        reject("either every batch has labels, or none");
    samples->target_count = batch->target_count;
    samples->kept.items = arena_make_room(arena, samples->kept.items, samples->kept.count,
                                          &samples->kept.capacity, sizeof(KeptBatch));
    arena_free(samples->offered.arena);
    samples->offered = (KeptBatch){0};
    arena = samples->offered.arena = arena_create(arena);
    int count = column_count(samples);
    Tensor *columns = NEW_ARRAY(arena, Tensor, count);
    for (int i = 0; i < count; i++)
        columns[i] =
            i < batch->input_count ? batch->inputs[i] : batch->targets[i - batch->input_count];
    int64_t rows = rows_of(columns), full = full_rows(samples, columns);
    for (Tensor *column = columns; column < columns + count; column++) {
        int64_t bytes = tensor_bytes(column);
        void *room = arena_alloc(arena, (size_t)(full > rows ? bytes / rows * full : bytes), 1);
        column->data = bytes ? memcpy(room, column->data, (size_t)bytes) : room;
    }
    samples->offered.columns = columns;
    samples->offered.shard = batch->shard.all_rows ? batch->shard : (Shard){0, rows, rows, false};
}

void samples_accept(Samples *samples) {
    const Tensor *columns = samples->offered.columns;
    samples->count += samples->offered.shard.all_rows;
    samples->kept.items[samples->kept.count++] = samples->offered;
    samples->offered = (KeptBatch){0};
    for (int i = 0; i < column_count(samples); i++)
        samples->bytes += tensor_bytes(&columns[i]);
}

bool samples_suffice(const Samples *samples) {
    return max_int(samples->count, samples->kept.count) >= ENOUGH_SAMPLES ||
           samples->bytes >= ENOUGH_BYTES;
}

static void fill_shapes(const Samples *samples, const Tensor *columns, Tensor *shapes) {
    int64_t full = full_rows(samples, columns);
    for (int i = 0; i < samples->input_count; i++) {
        shapes[i] = columns[i];
        shapes[i].data = NULL;
        if (full > rows_of(columns))
            shapes[i].shape[0] = full;
    }
}

Tensor *samples_shapes(Arena *arena, const Samples *samples) {
    if (samples->dataset)
        return dataset_shapes(arena, samples->dataset, samples->rows);
    Tensor *shapes = NEW_ARRAY(arena, Tensor, samples->input_count);
    fill_shapes(samples, samples->kept.items[0].columns, shapes);
    return shapes;
}

Samples samples_joined(Arena *arena, const Samples *first, const Samples *second) {
    Samples all = *first;
    FOR_EACH (batch, second->kept)
        PUSH(arena, all.kept, *batch);
    all.count += second->count;
    all.bytes += second->bytes;
    return all;
}

Samples samples_fewer(Arena *arena, const Samples *samples, int64_t rows, int64_t batches) {
    if (samples->dataset)
        return samples_of_dataset(samples->dataset, samples->first,
                                  min_int(samples->count, rows * batches), rows, samples->shuffle);
    Samples fewer = {0, min_int(samples->rows, rows), samples->input_count,
                     .target_count = samples->target_count};
    int count = column_count(samples);
    for (int i = 0; i < min_int(samples->kept.count, batches); i++) {
        Tensor *columns =
            arena_copy(arena, samples->kept.items[i].columns, (size_t)count, sizeof(Tensor));
        for (int j = 0, cuts = is_table(samples, columns); cuts && j < count; j++)
            columns[j].shape[0] = min_int(columns[j].shape[0], rows);
        int64_t kept = rows_of(columns);
        PUSH(arena, fewer.kept, (KeptBatch){NULL, columns, {0, kept, kept, false}});
        fewer.count += kept;
    }
    return fewer;
}

/* Those on which evenly spaced marks fall, when the errors are laid end to end, get a weight that
 * makes each mark stand for a sample of the mean error. The others get 0. */
static double *weigh_by_error(Arena *arena, const double *errors, int64_t count, int64_t wanted) {
    double *weights = NEW_ARRAY(arena, double, count), total = 0, sum = 0;
    for (int64_t i = 0; i < count; i++)
        total += errors[i];
    for (int64_t i = 0, marks = 0; i < count && marks < wanted && total > 0; i++) {
        sum += errors[i];
        int64_t passed = min_int(llround(sum / total * (double)wanted), wanted);
        weights[i] =
            passed > marks ? (double)(passed - marks) * total / (double)count / errors[i] : 0;
        marks = passed;
    }
    return weights;
}

/* Adds a row of `columns` to those of `stack`, if it is like them. The first gives them room. */
static bool stack_row(Arena *arena, Tensor *stack, const Tensor *columns, int count, int64_t row,
                      int64_t room) {
    for (int i = 0; i < count; i++) {
        Tensor like = columns[i];
        like.shape[0] = stack[i].data ? stack[i].shape[0] : room;
        if (!stack[i].data) {
            stack[i] = tensor_create(arena, like.dtype, like.rank, like.shape);
            stack[i].shape[0] = 0;
        } else if (!tensor_is_like(&stack[i], &like)) {
            return false;
        }
    }
    for (int i = 0; i < count; i++) {
        int64_t bytes = tensor_bytes(&columns[i]) / columns[i].shape[0];
        memcpy((char *)stack[i].data + stack[i].shape[0]++ * bytes,
               (char *)columns[i].data + row * bytes, (size_t)bytes);
    }
    return true;
}

Samples samples_hardest(Arena *arena, const Samples *samples, const double *errors, int64_t rows,
                        int64_t batches, int threads, const double **weights) {
    int64_t wanted = rows * batches;
    *weights = NULL;
    if (wanted >= samples->count)
        return samples_fewer(arena, samples, rows, batches);
    Arena *scratch = arena_create(arena);
    const double *all = weigh_by_error(scratch, errors, samples->count, wanted);
    int count = samples->input_count;
    Samples hardest = {.rows = rows, .input_count = count};
    double *own = NEW_ARRAY(arena, double, wanted);
    Tensor *stack = NEW_ARRAY(scratch, Tensor, count);
    for (BatchIterator *iterator = iterator_start(scratch, samples, threads, NULL);
         iterator_next(iterator);)
        for (int64_t row = 0; row < iterator->shard.rows && is_table(&hardest, iterator->columns);
             row++)
            if (!iterator->shard.is_idle && all[iterator_place(iterator, row)] > 0 &&
                stack_row(scratch, stack, iterator->columns, count, row, wanted))
                own[stack->shape[0] - 1] = all[iterator_place(iterator, row)];
    for (int64_t left = stack->shape[0]; left > 0; left -= rows) {
        for (int i = 0; i < count; i++)
            stack[i].shape[0] = min_int(left, rows);
        samples_offer(arena, &hardest, &(Batch){count, .inputs = stack, .targets = stack + count});
        samples_accept(&hardest);
        for (int i = 0; i < count; i++)
            stack[i].data = (char *)stack[i].data + tensor_bytes(&stack[i]);
    }
    arena_free(scratch);
    *weights = hardest.count ? own : NULL;
    return hardest.count ? hardest : samples_fewer(arena, samples, rows, batches);
}

BatchIterator *iterator_start(Arena *arena, const Samples *samples, int threads,
                              const Ranks *ranks) {
    BatchIterator *iterator = NEW(arena, BatchIterator);
    *iterator = (BatchIterator){samples, .columns = NEW_ARRAY(arena, Tensor, column_count(samples)),
                                .shapes = NEW_ARRAY(arena, Tensor, samples->input_count)};
    if (!samples->dataset)
        return iterator;
    iterator->sampling = (Sampling){samples->dataset,
                                    samples->rows * ranks_count(ranks),
                                    samples->count,
                                    .shuffle = samples->shuffle,
                                    .dealing = {ranks_own(ranks), ranks_count(ranks), true},
                                    .skipped = samples->first};
    iterator->loader = loader_start(arena, &iterator->sampling, 0,
                                    sampling_batches_per_epoch(&iterator->sampling), threads);
    return iterator;
}

bool iterator_next(BatchIterator *iterator) {
    const Samples *samples = iterator->samples;
    if (iterator->done == samples->count)
        return false;
    const Tensor *columns = iterator->loader ? loader_next(iterator->loader)
                                             : samples->kept.items[iterator->batches].columns;
    memcpy(iterator->columns, columns, (size_t)column_count(samples) * sizeof(Tensor));
    iterator->shard = iterator->loader ? sampling_shard(&iterator->sampling, iterator->batches)
                                       : samples->kept.items[iterator->batches].shard;
    iterator->done += iterator->shard.all_rows;
    iterator->batches++;
    fill_shapes(samples, columns, iterator->shapes);
    return true;
}

const Tensor *iterator_fill(BatchIterator *iterator) {
    const Samples *samples = iterator->samples;
    if (rows_of(iterator->shapes) > rows_of(iterator->columns))
        fill_with_copies(iterator->columns, column_count(samples), rows_of(iterator->shapes));
    return iterator->columns;
}

const Tensor *iterator_run(BatchIterator *iterator, Runner *runner) {
    bool is_short = rows_of(iterator->shapes) > rows_of(iterator->columns);
    if (is_short && !runner_takes(runner, iterator->samples->input_count, iterator->columns))
        iterator_fill(iterator);
    return runner_run(runner, iterator->columns);
}

Tensor iterator_trim(const BatchIterator *iterator, Tensor tensor) {
    return trim_rows(tensor, rows_of(iterator->columns), iterator->shard.rows);
}

Batch iterator_batch(Arena *arena, const BatchIterator *iterator) {
    const Samples *samples = iterator->samples;
    Tensor *columns = NEW_ARRAY(arena, Tensor, column_count(samples));
    for (int i = 0; i < column_count(samples); i++)
        columns[i] = iterator_trim(iterator, iterator->columns[i]);
    return (Batch){samples->input_count, samples->target_count, columns,
                   columns + samples->input_count, iterator->shard};
}
