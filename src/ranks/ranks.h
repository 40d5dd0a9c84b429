/* The processes of one data-parallel job. NULL stands for a process that works alone.
 *
 * Every rank must make the same exchanges in the same order, from the thread that joined. A rank
 * that fails reports to rank 0, where the wait in hand then fails with that cause. Once rank 0 has
 * unwound, so do the waits of the others. */
#ifndef TAPER_RANKS_RANKS_H
#define TAPER_RANKS_RANKS_H

#include "base/error.h"
#include "base/tensor.h"
#include "ranks/module.h"

typedef struct Ranks Ranks;

/* Begins a job, which ends when ranks_leave or ranks_fail returns. A process may run any number,
 * one at a time. NULL unless a launcher started several copies. Refuses if they cannot work
 * together, and then there is no job to end. */
Ranks *ranks_join(Arena *arena);
/* Waits for all. It fails like any exchange, and ranks_fail is then due. */
void ranks_leave(Ranks *ranks);

int ranks_own(const Ranks *ranks);
int ranks_count(const Ranks *ranks);
/* Rank 0 alone prints and writes. */
static inline bool ranks_leads(const Ranks *ranks) {
    return ranks_own(ranks) == 0;
}

/* Its number among the ranks of its host. */
int ranks_own_on_host(const Ranks *ranks);
/* This rank's part of the cores that it shares with others on its host. */
int ranks_default_threads(const Ranks *ranks);

/* ---- Exchanges that wait for all ranks ---- */

void ranks_reduce(Ranks *ranks, Reduction reduction, double *values, int count);
bool ranks_any(Ranks *ranks, bool value);
void ranks_meet(Ranks *ranks);
/* Fails with "the ranks differ in <what>", and the first line in which two texts differ. */
void ranks_require_same(Ranks *ranks, const char *what, const char *text);
/* Rank 0's text, in the job's arena. The others may give NULL. Without ranks, `text` itself. */
const char *ranks_share_text(Ranks *ranks, const char *text);

/* ---- Exchanges that go on beside other work ---- */

/* `given` is a vector of f32 or f64, and `result` has room for another. Both are in use until
 * ranks_wait, which is given the same `result`. Until then, or until ranks_fail, this thread's
 * calls of arena_free are postponed. */
void ranks_start(Ranks *ranks, Reduction reduction, Tensor *given, void *result);
/* MPI moves data only while it is being called. */
void ranks_poll(Ranks *ranks);
void ranks_wait(Ranks *ranks, const void *result);
/* While a rank is idle, ranks_start overwrites what it gives with values that count for nothing. */
void ranks_set_idle(Ranks *ranks, bool is_idle);
bool ranks_is_idle(const Ranks *ranks);
/* Writes those values. */
void fill_with_identity(Tensor *given, Reduction reduction);
/* Polls, and fails like any wait if another rank has. */
void ranks_wait_until(Ranks *ranks, bool (*is_over)(void *), void *context);

/* ---- Exchanges that another library carries, such as NCCL ---- */

/* After a failure, ranks_fail calls stop(carrier) before any memory is freed. That is not until
 * rank 0 has unwound, which could otherwise take a stopped exchange for a finished one. */
void ranks_set_carrier(Ranks *ranks, void *carrier, void (*stop)(void *));
/* Or NULL. */
void *ranks_carrier(const Ranks *ranks);
/* Around each. The first waits for all ranks, so that the library never has to wait for one that
 * has failed. In between, frees are postponed. */
void ranks_start_carried(Ranks *ranks);
void ranks_end_carried(Ranks *ranks);

/* ---- Failing ---- */

/* Ends a job that has unwound with `error`, and leaves there the one that all ranks return with:
 * rank 0's, which names the rank that it heard it from. It never fails itself.
 *
 * False if some rank did not answer in time. The errors may then differ, the process can run no
 * other job, and the job's arena must never be freed, since MPI still points into it. */
bool ranks_fail(Ranks *ranks, Error *error);

#endif
