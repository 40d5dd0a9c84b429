#include "data/loader.h"

#include "base/integer.h"

#include <pthread.h>

/* One batch is in use while the next is read. A picture takes a thread a few milliseconds, so 16
 * threads keep up with any processor's training. */
enum { SLOT_COUNT = 2, MOST_THREADS = 16 };

typedef struct {
    Tensor *columns;
    int64_t rows_done;
    int64_t failed_row; /* the lowest, so that the message does not depend on timing; or -1 */
    Error error;
} Slot;

struct Loader {
    Sampling sampling;
    int64_t end, grain;
    Tensor *current; /* what the caller was last given */
    pthread_t threads[MOST_THREADS];
    int thread_count;
    pthread_mutex_t lock; /* guards all that follows, but not the columns' data */
    pthread_cond_t room, ready;
    Slot slots[SLOT_COUNT];
    int64_t given, released; /* the first batch not yet handed out, and not yet handed back */
    int64_t number, row;     /* the first row that no thread has claimed */
    bool stopping;
};

/* Rows of one batch. */
typedef struct {
    Loader *loader;
    int64_t number, row, end;
    Arena *scratch;
} Claim;

static void read_rows(void *argument) {
    Claim *claim = argument;
    Loader *loader = claim->loader;
    claim->scratch = arena_create(NULL);
    for (; claim->row < claim->end; claim->row++)
        sampling_read(claim->scratch, &loader->sampling, claim->number, claim->row,
                      loader->slots[claim->number % SLOT_COUNT].columns);
}

/* Called with the lock held, which it lets go of while it reads. */
static void take_turn(Loader *loader) {
    int64_t rows = sampling_shard(&loader->sampling, loader->number).rows, first = loader->row;
    Claim claim = {loader, loader->number, first, min_int(first + loader->grain, rows), NULL};
    loader->row = claim.end % rows;
    loader->number += claim.end == rows;
    pthread_mutex_unlock(&loader->lock);
    Error error;
    bool read = attempt(read_rows, &claim, &error);
    arena_free(claim.scratch);
    pthread_mutex_lock(&loader->lock);
    Slot *slot = &loader->slots[claim.number % SLOT_COUNT];
    if (!read && (slot->failed_row < 0 || claim.row < slot->failed_row)) {
        slot->failed_row = claim.row;
        slot->error = error;
    }
    slot->rows_done += claim.end - first;
    if (slot->rows_done == rows)
        pthread_cond_signal(&loader->ready);
}

static void *work(void *argument) {
    Loader *loader = argument;
    pthread_mutex_lock(&loader->lock);
    while (!loader->stopping && loader->number < loader->end) {
        if (loader->number < loader->released + SLOT_COUNT)
            take_turn(loader);
        else
            pthread_cond_wait(&loader->room, &loader->lock);
    }
    pthread_mutex_unlock(&loader->lock);
    return NULL;
}

static void stop(void *argument) {
    Loader *loader = argument;
    pthread_mutex_lock(&loader->lock);
    loader->stopping = true;
    pthread_cond_broadcast(&loader->room);
    pthread_mutex_unlock(&loader->lock);
    for (int i = 0; i < loader->thread_count; i++)
        pthread_join(loader->threads[i], NULL);
    pthread_cond_destroy(&loader->room);
    pthread_cond_destroy(&loader->ready);
    pthread_mutex_destroy(&loader->lock);
}

Loader *loader_start(Arena *arena, const Sampling *sampling, int64_t first, int64_t end,
                     int threads) {
    const Dataset *dataset = sampling->dataset;
    Loader *loader = NEW(arena, Loader);
    loader->sampling = *sampling;
    loader->end = end;
    loader->current = NEW_ARRAY(arena, Tensor, dataset->columns.count);
    loader->given = loader->released = loader->number = first;
    /* Threads share out a batch of pictures. One suffices to copy arrays. */
    loader->grain = dataset->pictures ? 1 : sampling->batch;
    threads = dataset->pictures ? (int)min_int(threads, MOST_THREADS) : 1;
    for (Slot *slot = loader->slots; slot < loader->slots + SLOT_COUNT; slot++) {
        Tensor *columns = slot->columns =
            dataset_shapes(arena, dataset, sampling_widest_shard(sampling));
        for (int i = 0; i < dataset->columns.count; i++)
            columns[i] = tensor_create(arena, columns[i].dtype, columns[i].rank, columns[i].shape);
        slot->failed_row = -1;
    }
    pthread_mutex_init(&loader->lock, NULL);
    pthread_cond_init(&loader->room, NULL);
    pthread_cond_init(&loader->ready, NULL);
    arena_defer(arena, stop, loader);
    for (; loader->thread_count < threads; loader->thread_count++)
        if (pthread_create(&loader->threads[loader->thread_count], NULL, work, loader) != 0)
            fail_with(ERROR_MEMORY, "cannot start %d threads to read the data", threads);
    return loader;
}

const Tensor *loader_next(Loader *loader) {
    ensure(loader->given < loader->end);
    int64_t rows = sampling_shard(&loader->sampling, loader->given).rows;
    Slot *slot = &loader->slots[loader->given % SLOT_COUNT];
    pthread_mutex_lock(&loader->lock);
    loader->released = loader->given++;
    pthread_cond_broadcast(&loader->room);
    while (slot->rows_done < rows)
        pthread_cond_wait(&loader->ready, &loader->lock);
    slot->rows_done = 0;
    pthread_mutex_unlock(&loader->lock);
    if (slot->failed_row >= 0)
        fail_again(&slot->error);
    for (int i = 0; i < loader->sampling.dataset->columns.count; i++) {
        loader->current[i] = slot->columns[i];
        loader->current[i].shape[0] = rows;
    }
    return loader->current;
}
