/* Settles a run's counts (graph/counts.h), and checks the guards that wait for each. */
#ifndef TAPER_EXECUTE_COUNTER_H
#define TAPER_EXECUTE_COUNTER_H

#include "execute/routine.h"

typedef struct Counter Counter;

/* NULL if the routine has no counts. */
Counter *counter_create(Arena *arena, const Routine *routine);
/* Rejects sizes for which a tensor's bound is past the limit. */
void counter_check_bounds(const Counter *counter, const int64_t *sizes);
void counter_forget(const Counter *counter, int64_t *sizes);
/* After a call that settles a count. */
void counter_settle(const Counter *counter, const KernelCall *call, int64_t value, int64_t *sizes);
/* Whether the call's tasks can only be told once its counts are settled. */
bool call_waits_for_counts(const KernelCall *call);

#endif
