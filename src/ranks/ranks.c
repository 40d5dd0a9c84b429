#include "ranks/ranks.h"

#include "base/clock.h"
#include "base/integer.h"
#include "base/text.h"
#include "ranks/state.h"
#include "runtime/cpu.h"
#include "runtime/pool.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <sched.h>
#include <string.h>

/* Where all ranks fail alike, this lets rank 0 come to that failure itself. */
#define SECONDS_BEFORE_REPORTS 0.25

int ranks_own(const Ranks *ranks) {
    return ranks ? ranks->own : 0;
}

int ranks_count(const Ranks *ranks) {
    return ranks ? ranks->count : 1;
}

int ranks_own_on_host(const Ranks *ranks) {
    return ranks ? ranks->own_on_host : 0;
}

int ranks_default_threads(const Ranks *ranks) {
    return ranks ? ranks->threads : pool_default_threads();
}

bool ranks_listen(Ranks *ranks) {
    for (Error error; ranks->module->receive(ranks->communicator, &error, sizeof error);)
        if (ranks->heard.kind == ERROR_NONE)
            ranks->heard = error;
    return ranks->heard.kind != ERROR_NONE;
}

/* Code that caught another rank's failure and carried on meets it again. */
static void require_no_failure(const Ranks *ranks) {
    ensure(!ranks->has_ended);
    if (ranks->heard.kind != ERROR_NONE)
        fail_again(&ranks->heard);
}

static void start_exchange(Ranks *ranks, AllReduce call) {
    require_no_failure(ranks);
    if (!call.count)
        return;
    PUSH(ranks->arena, ranks->pending, (Pending){.call = call, .number = ranks->started});
    ranks->started++;
    arena_postpone_frees();
    ranks->pending.items[ranks->pending.count - 1].request =
        ranks->module->all_reduce(ranks->communicator, &call);
}

static void rest_or_fail(Ranks *ranks, double waited) {
    if (waited > (ranks_leads(ranks) ? SECONDS_BEFORE_REPORTS : 0) && ranks_listen(ranks))
        fail_again(&ranks->heard);
    lobby_rest(waited);
}

static void await_exchange(Ranks *ranks, Pending *pending) {
    double start = clock_seconds();
    while (!pending->is_done && !ranks->module->is_done(pending->request))
        rest_or_fail(ranks, clock_seconds() - start);
    pending->is_done = true;
}

void ranks_wait_until(Ranks *ranks, bool (*is_over)(void *), void *context) {
    require_no_failure(ranks);
    for (double start = clock_seconds(); !is_over(context);) {
        ranks_poll(ranks);
        rest_or_fail(ranks, clock_seconds() - start);
    }
}

/* MPI works on copies, since a failure may unwind the caller's stack while it still uses them. */
void ranks_reduce(Ranks *ranks, Reduction reduction, double *values, int count) {
    if (!ranks)
        return;
    Arena *scratch = arena_create(ranks->arena);
    AllReduce call = {arena_copy(scratch, values, (size_t)count, sizeof *values),
                      NEW_ARRAY(scratch, double, count), count, true, reduction};
    start_exchange(ranks, call);
    ranks_wait(ranks, call.result);
    memcpy(values, call.result, (size_t)count * sizeof *values);
    arena_free(scratch);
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
    ranks->module->sum_on_host(ranks->communicator, users, COUNT_OF(users));
    int on_host = (int)users[CPU_SETSIZE], sharers = 1;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (!is_known || CPU_ISSET(cpu, &own))
            sharers = (int)max_int(sharers, (int)users[cpu]);
    int quota = cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup");
    return (int)max_int(min_int(cpu_count() / sharers, quota / on_host), 1);
}

Ranks *ranks_join(Arena *arena) {
    const Lobby *lobby = lobby_open(arena);
    if (!lobby)
        return NULL;
    Ranks *ranks = NEW(arena, Ranks);
    *ranks = (Ranks){.arena = arena,
                     .lobby = lobby,
                     .module = lobby->module,
                     .own = lobby->own,
                     .count = lobby->count};
    double *is_here = NEW_ARRAY(arena, double, ranks->count);
    lobby_enter();
    ranks->communicator = ranks->module->copy(lobby->communicator);
    ranks->threads = share_of_cores(ranks);
    is_here[ranks->own] = 1;
    ranks->module->sum_on_host(ranks->communicator, is_here, ranks->count);
    for (int other = 0; other < ranks->own; other++)
        ranks->own_on_host += is_here[other] > 0;
    return ranks;
}

void ranks_end(Ranks *ranks) {
    ranks->has_ended = true;
    ranks->module->release(ranks->communicator);
    lobby_return();
}

void ranks_leave(Ranks *ranks) {
    if (!ranks)
        return;
    ensure(!ranks->pending.count && !ranks->carried);
    ranks_meet(ranks);
    ranks_end(ranks);
}

const char *ranks_share_text(Ranks *ranks, const char *text) {
    if (!ranks)
        return text;
    bool leads = ranks_leads(ranks);
    double length = leads ? (double)strlen(text) : 0;
    ranks_reduce(ranks, REDUCE_MAX, &length, 1);
    ensure(length < INT_MAX);
    char *copy = NEW_ARRAY(ranks->arena, char, length + 1);
    Arena *scratch = arena_create(ranks->arena);
    double *bytes = NEW_ARRAY(scratch, double, length);
    for (int i = 0; leads && i < (int)length; i++)
        bytes[i] = (unsigned char)text[i];
    ranks_reduce(ranks, REDUCE_MAX, bytes, (int)length);
    for (int i = 0; i < (int)length; i++)
        copy[i] = (char)(unsigned char)bytes[i];
    arena_free(scratch);
    return copy;
}

static const char *quoted_line(Arena *arena, const char *line) {
    int length = (int)min_int((int64_t)strcspn(line, "\n"), 300);
    return length ? string_format(arena, "'%.*s'", length, line) : "nothing more";
}

void ranks_require_same(Ranks *ranks, const char *what, const char *text) {
    if (!ranks)
        return;
    const char *first = ranks_share_text(ranks, text);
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

bool ranks_is_idle(const Ranks *ranks) {
    return ranks->is_idle;
}

void fill_with_identity(Tensor *given, Reduction reduction) {
    memset(given->data, 0, (size_t)tensor_bytes(given));
    for (int64_t i = 0, count = tensor_count(given); reduction == REDUCE_MAX && i < count; i++)
        tensor_set(given, i, -INFINITY);
}

void ranks_start(Ranks *ranks, Reduction reduction, Tensor *given, void *result) {
    int64_t count = tensor_count(given);
    if (count > INT_MAX)
        unsupported("MPI cannot exchange %" PRId64 " numbers at once", count);
    if (ranks->is_idle)
        fill_with_identity(given, reduction);
    start_exchange(ranks,
                   (AllReduce){given->data, result, (int)count, given->dtype == F64, reduction});
}

void ranks_poll(Ranks *ranks) {
    FOR_EACH (pending, ranks->pending) {
        pending->is_done = pending->is_done || ranks->module->is_done(pending->request);
        if (!pending->is_done)
            return;
    }
}

void ranks_wait(Ranks *ranks, const void *result) {
    require_no_failure(ranks);
    FOR_EACH (pending, ranks->pending)
        if (pending->call.result == result)
            await_exchange(ranks, pending);
    int kept = 0;
    FOR_EACH (pending, ranks->pending)
        if (pending->call.result != result)
            ranks->pending.items[kept++] = *pending;
    ranks->pending.count = kept;
    if (!kept && !ranks->carried)
        arena_resume_frees(false);
}

void ranks_set_carrier(Ranks *ranks, void *carrier, void (*stop)(void *)) {
    ranks->carrier = carrier;
    ranks->stop_carrier = stop;
}

void *ranks_carrier(const Ranks *ranks) {
    return ranks->carrier;
}

void ranks_start_carried(Ranks *ranks) {
    ranks_meet(ranks);
    ranks->carried++;
    arena_postpone_frees();
}

void ranks_end_carried(Ranks *ranks) {
    if (!--ranks->carried && !ranks->pending.count)
        arena_resume_frees(false);
}
