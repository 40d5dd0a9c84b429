/* Persistent worker threads. They spin briefly between jobs and then sleep. */
#ifndef TAPER_RUNTIME_POOL_H
#define TAPER_RUNTIME_POOL_H

#include <stdint.h>

typedef struct Pool Pool;

/* Does tasks from `begin` up to `end`. `thread` is below the pool's count; the caller is 0. */
typedef void PoolWork(void *context, int64_t begin, int64_t end, int thread);

/* The cores that this process may use: its affinity mask, limited by a container's quota. */
int pool_default_threads(void);

/* `threads` counts the caller. NULL if memory or threads ran out. */
Pool *pool_create(int threads);
void pool_destroy(Pool *pool);

/* Returns when all tasks are done, and allocates nothing. Thread i starts on the i-th equal share,
 * from its front and at least `grain` tasks a call, so that consecutive jobs find their data in
 * the same core's cache; a thread that finishes early helps the others. One caller at a time. */
void pool_run(Pool *pool, int64_t tasks, int64_t grain, PoolWork *work, void *context);

#endif
