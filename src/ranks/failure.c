/* Brings every rank out of a failed job, with one error and with nothing left in MPI's hands.
 *
 * A rank sends its error to rank 0, and rank 0 sends its own to all once it has unwound. MPI cannot
 * cancel an all-reduce, so those that only some ranks started are then completed with zeros. */
#include "base/clock.h"
#include "ranks/state.h"

#include <math.h>
#include <stdio.h>

typedef struct {
    Ranks *ranks;
    double deadline;
} Recovery;

/* Listening lets the sends of other ranks end. */
static void await(const Recovery *recovery, int request) {
    for (double start = clock_seconds(); !recovery->ranks->module->is_done(request);) {
        ranks_listen(recovery->ranks);
        if (clock_seconds() > recovery->deadline)
            fail_with(ERROR_IO, "a rank does not answer");
        lobby_rest(clock_seconds() - start);
    }
}

static int send_error(const Ranks *ranks, int to) {
    return ranks->module->send(ranks->communicator, to, &ranks->sent, sizeof ranks->sent);
}

static void tell_all(Recovery *recovery) {
    Ranks *ranks = recovery->ranks;
    int *requests = NEW_ARRAY(ranks->arena, int, ranks->count);
    for (int to = 1; to < ranks->count; to++)
        requests[to] = send_error(ranks, to);
    for (int to = 1; to < ranks->count; to++)
        await(recovery, requests[to]);
}

static void hear_from_leader(Recovery *recovery) {
    Ranks *ranks = recovery->ranks;
    if (!ranks_listen(ranks))
        await(recovery, send_error(ranks, 0));
    while (!ranks_listen(ranks)) /* rank 0 may write a checkpoint first */
        lobby_rest(INFINITY);
    /* Longer than rank 0 waits, so that it can tell of the failure before any rank exits. */
    recovery->deadline = clock_seconds() + 2 * SECONDS_TO_ANSWER;
}

/* On the lobby's communicator, since the ranks are out of step on the job's. */
static const double *greatest(const Recovery *recovery, const double *values, int count) {
    const Ranks *ranks = recovery->ranks;
    AllReduce call = {arena_copy(ranks->arena, values, (size_t)count, sizeof *values),
                      NEW_ARRAY(ranks->arena, double, count), count, true, REDUCE_MAX};
    await(recovery, ranks->module->all_reduce(ranks->lobby->communicator, &call));
    return call.result;
}

enum { COUNT, IS_DOUBLE, REDUCTION, FORM_SIZE };

static void exchange_zeros(const Recovery *recovery, const double *form) {
    const Ranks *ranks = recovery->ranks;
    Arena *scratch = arena_create(ranks->arena);
    AllReduce call = {NEW_ARRAY(scratch, double, form[COUNT]),
                      NEW_ARRAY(scratch, double, form[COUNT]), (int)form[COUNT],
                      form[IS_DOUBLE] > 0, (Reduction)form[REDUCTION]};
    await(recovery, ranks->module->all_reduce(ranks->communicator, &call));
    arena_free(scratch);
}

/* An exchange that some rank has not started is still pending on all that have, so they can say
 * what form it has. */
static void catch_up(const Recovery *recovery) {
    const Ranks *ranks = recovery->ranks;
    double started = (double)ranks->started;
    const double *extremes = greatest(recovery, (double[]){started, -started}, 2);
    int64_t most = (int64_t)extremes[0], least = (int64_t)-extremes[1];
    if (most == least)
        return;
    int count = (int)(most - least) * FORM_SIZE;
    double *known = NEW_ARRAY(ranks->arena, double, count);
    FOR_EACH (pending, ranks->pending) {
        if (pending->number < least)
            continue;
        double *form = known + (pending->number - least) * FORM_SIZE;
        form[COUNT] = pending->call.count;
        form[IS_DOUBLE] = pending->call.is_double;
        form[REDUCTION] = pending->call.reduction;
    }
    const double *forms = greatest(recovery, known, count);
    for (int64_t number = ranks->started; number < most; number++)
        exchange_zeros(recovery, forms + (number - least) * FORM_SIZE);
}

static void recover(void *argument) {
    Recovery *recovery = argument;
    if (ranks_leads(recovery->ranks))
        tell_all(recovery);
    else
        hear_from_leader(recovery);
    catch_up(recovery);
    FOR_EACH (pending, recovery->ranks->pending)
        if (!pending->is_done)
            await(recovery, pending->request);
}

bool ranks_fail(Ranks *ranks, Error *error) {
    if (!ranks || ranks->has_ended)
        return true;
    char origin[ORIGIN_BYTES];
    lobby_name_origin(origin);
    ranks->sent.kind = error->kind;
    snprintf(ranks->sent.message, sizeof ranks->sent.message, "%s%.*s", origin,
             ERROR_MESSAGE_BYTES - ORIGIN_BYTES, error->message);

    Error trouble;
    Recovery recovery = {ranks, clock_seconds() + SECONDS_TO_ANSWER};
    bool is_settled = attempt(recover, &recovery, &trouble);
    bool was_told = !ranks_leads(ranks) && ranks->heard.kind != ERROR_NONE;
    *error = was_told ? ranks->heard : ranks->sent;
    if (ranks->carrier)
        ranks->stop_carrier(ranks->carrier);
    if (is_settled)
        ranks_end(ranks);
    else
        lobby_abandon(was_told);
    arena_resume_frees(!is_settled);
    return is_settled;
}
