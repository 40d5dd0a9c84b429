/* The processes of one data-parallel job. NULL stands for a process that works alone.
 *
 * Every rank must make the same exchanges in the same order, from the thread that joined. A rank
 * that fails reports to rank 0, where the wait in hand then fails with that cause. */
#ifndef TAPER_RANKS_RANKS_H
#define TAPER_RANKS_RANKS_H

#include "base/error.h"
#include "base/tensor.h"
#include "ranks/module.h"

typedef struct Ranks Ranks;

/* NULL unless a launcher started several copies. Refuses if they cannot work together. */
Ranks *ranks_join(Arena *arena);
/* Waits for all, and shuts MPI down. */
void ranks_leave(Ranks *ranks);

int ranks_own(const Ranks *ranks);
int ranks_count(const Ranks *ranks);
/* Rank 0 alone prints and writes. */
static inline bool ranks_leads(const Ranks *ranks) {
    return ranks_own(ranks) == 0;
}

/* This rank's part of the cores that it shares with others on its host. */
int ranks_default_threads(const Ranks *ranks);

/* ---- Exchanges that wait for all ranks ---- */

void ranks_reduce(Ranks *ranks, Reduction reduction, double *values, int count);
bool ranks_any(Ranks *ranks, bool value);
void ranks_meet(Ranks *ranks);
/* Fails with "the ranks differ in <what>", and the first line in which two texts differ. */
void ranks_require_same(Ranks *ranks, const char *what, const char *text);

/* ---- Exchanges that go on beside other work ---- */

/* `given` is a vector of f32 or f64, and `result` has room for another. Both are in use until
 * ranks_wait, which is given the same `result`. */
void ranks_start(Ranks *ranks, Reduction reduction, Tensor *given, void *result);
/* MPI moves data only while it is being called. */
void ranks_poll(Ranks *ranks);
void ranks_wait(Ranks *ranks, const void *result);
/* While a rank is idle, ranks_start overwrites what it gives with values that count for nothing. */
void ranks_set_idle(Ranks *ranks, bool is_idle);

/* ---- Failing ---- */

/* Hands the error to rank 0, and waits for it to end the job. Returns on rank 0 itself, and where
 * rank 0 does not answer; the message then names this rank. */
void ranks_report(Ranks *ranks, Error *error);
/* Ends every rank. */
void ranks_abort(Ranks *ranks, int status);

#endif
