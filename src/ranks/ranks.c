#include "ranks/ranks.h"

#include "base/clock.h"
#include "base/integer.h"
#include "base/text.h"
#include "ranks/launch.h"
#include "runtime/cpu.h"
#include "runtime/pool.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* A wait only yields its core at first, and then sleeps between looks. */
#define YIELDING_SECONDS 0.005
enum { NAP_MICROSECONDS = 50 };
/* Where all ranks fail alike, this lets rank 0 come to that failure itself. */
#define SECONDS_BEFORE_REPORTS 0.25
/* Rank 0 hears of a failure at its next exchange, and may be compiling until then. */
#define SECONDS_TO_ANSWER 20.0

typedef struct {
    const void *result;
    int request;
    bool is_done;
} Pending;

struct Ranks {
    Arena *arena;
    const MpiModule *module;
    int own, count, threads;
    bool is_idle;
    LIST(Pending) pending; /* oldest first */
};

int ranks_own(const Ranks *ranks) {
    return ranks ? ranks->own : 0;
}

int ranks_count(const Ranks *ranks) {
    return ranks ? ranks->count : 1;
}

int ranks_default_threads(const Ranks *ranks) {
    return ranks ? ranks->threads : pool_default_threads();
}

static void rest(double waited) {
    if (waited < YIELDING_SECONDS)
        sched_yield();
    else
        usleep(NAP_MICROSECONDS);
}

static void await_request(const Ranks *ranks, int request) {
    double start = clock_seconds();
    while (!ranks->module->is_done(request)) {
        double waited = clock_seconds() - start;
        Error error;
        if (ranks_leads(ranks) && waited > SECONDS_BEFORE_REPORTS &&
            ranks->module->take_report((char *)&error, sizeof error))
            fail_again(&error);
        rest(waited);
    }
}

/* The copies stay behind after a failure, when MPI may still be using them. */
static void reduce_among(Ranks *ranks, bool on_host, Reduction reduction, double *values,
                         int count) {
    Arena *scratch = arena_create(ranks->arena);
    AllReduce call = {arena_copy(scratch, values, (size_t)count, sizeof *values),
                      NEW_ARRAY(scratch, double, count),
                      count,
                      true,
                      reduction,
                      on_host};
    await_request(ranks, ranks->module->all_reduce(&call));
    memcpy(values, call.result, (size_t)count * sizeof *values);
    arena_free(scratch);
}

void ranks_reduce(Ranks *ranks, Reduction reduction, double *values, int count) {
    if (ranks)
        reduce_among(ranks, false, reduction, values, count);
}

bool ranks_any(Ranks *ranks, bool value) {
    double most = value;
    ranks_reduce(ranks, REDUCE_MAX, &most, 1);
    return most > 0;
}

void ranks_meet(Ranks *ranks) {
    ranks_any(ranks, false);
}

/* Ranks that a launcher bound to cores of their own share none, but they do share a quota. */
static int share_of_cores(Ranks *ranks) {
    double users[CPU_SETSIZE + 1];
    cpu_set_t own;
    bool is_known = sched_getaffinity(0, sizeof own, &own) == 0;
    for (int cpu = 0; cpu <= CPU_SETSIZE; cpu++)
        users[cpu] = cpu == CPU_SETSIZE || !is_known || CPU_ISSET(cpu, &own);
    reduce_among(ranks, true, REDUCE_SUM, users, COUNT_OF(users));
    int on_host = (int)users[CPU_SETSIZE], sharers = 1;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (!is_known || CPU_ISSET(cpu, &own))
            sharers = (int)max_int(sharers, (int)users[cpu]);
    int quota = cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup");
    return (int)max_int(min_int(cpu_count() / sharers, quota / on_host), 1);
}

Ranks *ranks_join(Arena *arena) {
    if (launch_count() == 1)
        return NULL;
    Ranks *ranks = NEW(arena, Ranks);
    *ranks = (Ranks){.arena = arena, .module = launch_module(arena)};
    ranks->module->start(&ranks->own, &ranks->count);
    if (ranks->count != launch_count()) {
        ranks->module->finish();
        launch_refuse(string_format(arena,
                                    "MPI finds %d: use the launcher of the MPI that taper was "
                                    "built with, or srun --mpi=pmix",
                                    ranks->count));
    }
    ranks->threads = share_of_cores(ranks);
    return ranks;
}

void ranks_leave(Ranks *ranks) {
    ranks_meet(ranks);
    if (ranks)
        ranks->module->finish();
}

static char *text_of_leader(Ranks *ranks, const char *text) {
    double length = ranks_leads(ranks) ? (double)strlen(text) : 0;
    ranks_reduce(ranks, REDUCE_MAX, &length, 1);
    char *copy = NEW_ARRAY(ranks->arena, char, length + 1);
    if (ranks_leads(ranks))
        memcpy(copy, text, (size_t)length);
    await_request(ranks, ranks->module->broadcast(copy, (int)length));
    return copy;
}

static const char *quoted_line(Arena *arena, const char *line) {
    int length = (int)min_int((int64_t)strcspn(line, "\n"), 300);
    return length ? string_format(arena, "'%.*s'", length, line) : "nothing more";
}

void ranks_require_same(Ranks *ranks, const char *what, const char *text) {
    if (!ranks)
        return;
    const char *first = text_of_leader(ranks, text);
    size_t line = 0;
    for (size_t at = 0; text[at] && text[at] == first[at]; at++)
        line = text[at] == '\n' ? at + 1 : line;
    if (!string_equal(first, text))
        reject("the ranks differ in %s: rank 0 has %s where rank %d has %s", what,
               quoted_line(ranks->arena, first + line), ranks->own,
               quoted_line(ranks->arena, text + line));
    ranks_meet(ranks);
}

void ranks_set_idle(Ranks *ranks, bool is_idle) {
    if (ranks)
        ranks->is_idle = is_idle;
}

void ranks_start(Ranks *ranks, Reduction reduction, Tensor *given, void *result) {
    int64_t count = tensor_count(given);
    if (count > INT_MAX)
        unsupported("MPI cannot exchange %" PRId64 " numbers at once", count);
    if (ranks->is_idle)
        memset(given->data, 0, (size_t)tensor_bytes(given));
    for (int64_t i = 0; ranks->is_idle && reduction == REDUCE_MAX && i < count; i++)
        tensor_set(given, i, -INFINITY);
    AllReduce call = {given->data, result, (int)count, given->dtype == F64, reduction, false};
    PUSH(ranks->arena, ranks->pending, (Pending){result, ranks->module->all_reduce(&call), false});
}

void ranks_poll(Ranks *ranks) {
    FOR_EACH (pending, ranks->pending) {
        pending->is_done = pending->is_done || ranks->module->is_done(pending->request);
        if (!pending->is_done)
            return;
    }
}

void ranks_wait(Ranks *ranks, const void *result) {
    int kept = 0;
    FOR_EACH (pending, ranks->pending) {
        if (pending->result != result)
            ranks->pending.items[kept++] = *pending;
        else if (!pending->is_done)
            await_request(ranks, pending->request);
    }
    ranks->pending.count = kept;
}

void ranks_report(Ranks *ranks, Error *error) {
    if (ranks_leads(ranks))
        return;
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    const Error own = *error;
    snprintf(error->message, sizeof error->message, "rank %d on %s: %.3900s", ranks->own, host,
             own.message);
    int request = ranks->module->report((const char *)error, sizeof *error);
    for (double start = clock_seconds(); !ranks->module->is_done(request); rest(INFINITY))
        if (clock_seconds() - start > SECONDS_TO_ANSWER)
            return;
    for (;;) /* rank 0 may write a checkpoint first */
        pause();
}

void ranks_abort(Ranks *ranks, int status) {
    if (ranks)
        ranks->module->abort(status);
}
