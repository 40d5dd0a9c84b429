#include "ranks/lobby.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "ranks/launch.h"

#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* A wait only yields its core at first, and then sleeps between looks. */
#define YIELDING_SECONDS 0.005
enum { NAP_MICROSECONDS = 50 };
enum { EXIT_STATUSES = 256 };

typedef enum {
    UNOPENED,
    FREE,
    TAKEN,     /* by a job, or by the last roll calls */
    ABANDONED, /* the ranks are out of step */
    CLOSED,    /* every rank is exiting */
} State;

/* The greatest over all ranks. Ranks are counted down, so that the lowest wins and 0 is none. */
typedef struct {
    double wants_job;
    double exiting;
    double failing; /* the rank times EXIT_STATUSES, plus its exit status */
} Roll;

/* MPI starts once in a process, so this cannot belong to a handle. */
static struct {
    Lobby lobby;
    World world;
    _Atomic State state;
    pid_t owner;
    bool has_communicator;
    Roll answer, roll; /* not on a stack, since a roll call may be left unfinished */
    /* The rank that tells why the program fails, and its exit status. */
    bool has_speaker;
    int speaker, exit_status;
} process;

void lobby_rest(double waited_seconds) {
    if (waited_seconds < YIELDING_SECONDS)
        sched_yield();
    else
        usleep(NAP_MICROSECONDS);
}

void lobby_name_origin(char origin[ORIGIN_BYTES]) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    origin[0] = '\0';
    if (process.lobby.own)
        snprintf(origin, ORIGIN_BYTES, "rank %d on %s: ", process.lobby.own, host);
}

static void make_communicator(void) {
    if (!process.has_communicator)
        process.lobby.communicator = process.lobby.module->copy(process.world.communicator);
    process.has_communicator = true;
}

/* False if some rank has not answered by the deadline. */
static bool call_roll(Roll answer, double deadline) {
    const Lobby *lobby = &process.lobby;
    process.answer = answer;
    AllReduce call = {&process.answer, &process.roll, sizeof(Roll) / sizeof(double), true,
                      REDUCE_MAX};
    int request = lobby->module->all_reduce(lobby->communicator, &call);
    for (double start = clock_seconds(); !lobby->module->is_done(request);) {
        if (clock_seconds() > deadline)
            return false;
        lobby_rest(clock_seconds() - start);
    }
    int64_t failing = (int64_t)process.roll.failing;
    if (failing && !process.has_speaker) {
        process.has_speaker = true;
        process.speaker = lobby->count - (int)(failing / EXIT_STATUSES);
        process.exit_status = (int)(failing % EXIT_STATUSES);
    }
    return true;
}

static bool take(void) {
    return atomic_compare_exchange_strong(&process.state, &(State){FREE}, TAKEN);
}

/* A forked child has a copy of this state, but is no rank. */
static bool is_rank(void) {
    return process.state != UNOPENED && process.owner == getpid();
}

typedef struct {
    int status;
    void (*tell)(const char *origin, void *context); /* NULL where there is nothing to tell */
    void *context;
} Exit;

static void tell_once(Exit *leaving) {
    char origin[ORIGIN_BYTES];
    lobby_name_origin(origin);
    if (leaving->tell)
        leaving->tell(origin, leaving->context);
    leaving->tell = NULL;
}

/* Answers until no rank wants a job. One roll call follows the choice of a speaker, since the
 * launcher would kill it at the first rank's exit. */
static void see_others_out(Exit *leaving, double deadline) {
    double place = process.lobby.count - process.lobby.own;
    Roll answer = {0, place, leaving->status ? place * EXIT_STATUSES + leaving->status : 0};
    for (;;) {
        bool had_speaker = process.has_speaker;
        bool all_came = call_roll(answer, deadline);
        if (process.has_speaker ? process.speaker == process.lobby.own : !all_came)
            tell_once(leaving);
        if (!all_came || (!process.roll.wants_job && had_speaker == process.has_speaker)) {
            process.state = all_came ? CLOSED : ABANDONED;
            return;
        }
    }
}

static void before_finalizing(void) {
    if (is_rank() && process.has_communicator && take())
        see_others_out(&(Exit){0}, INFINITY);
}

/* MPI_Finalize waits for all ranks. One that exits without it has the launcher end the others. */
static void at_exit(int status, void *unused) {
    (void)unused;
    if (is_rank() && (process.state == CLOSED || (process.state == FREE && !status)))
        process.lobby.module->finish();
}

static void require_usable(const MpiModule *module) {
    const char *obstacle = module->obstacle();
    if (obstacle)
        reject("the ranks cannot work together: %s", obstacle);
}

static void start(void *arena) {
    if (process.state != UNOPENED)
        return;
    const MpiModule *module = launch_module(arena);
    require_usable(module);
    launch_stay_loaded();
    World world = process.world = module->start(before_finalizing);
    process.lobby = (Lobby){.module = module, .own = world.rank, .count = world.count};
    process.owner = getpid();
    /* Otherwise the other ranks need not be calling taper now, and the first job makes it. */
    if (!world.was_running) {
        make_communicator();
        on_exit(at_exit, NULL);
    }
    process.state = FREE;
}

const Lobby *lobby_open(Arena *arena) {
    static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
    if (launch_count() == 1)
        return NULL;
    if (process.state == UNOPENED) {
        Error error;
        pthread_mutex_lock(&starting);
        bool has_started = attempt(start, arena, &error);
        pthread_mutex_unlock(&starting);
        if (!has_started)
            fail_again(&error);
    }
    if (process.lobby.count != launch_count())
        launch_refuse(string_format(arena,
                                    "MPI finds %d: use the launcher of the MPI that taper was "
                                    "built with, or srun --mpi=pmix",
                                    process.lobby.count));
    return &process.lobby;
}

void lobby_enter(void) {
    if (!is_rank())
        reject("this process was forked from a rank, and cannot take part in the ranks' jobs: "
               "set TAPER_MPI=off in it to work alone");
    if (process.state != TAKEN)
        require_usable(process.lobby.module);
    if (!take()) {
        State state = process.state;
        reject("%s",
               state == ABANDONED ? "the ranks lost touch when an earlier job failed, and can "
                                    "run no other: start the program again"
               : state == CLOSED  ? "the ranks have given up, and can run no other job"
                                  : "this rank is in another job, and ranks run one at a time");
    }
    make_communicator();
    call_roll((Roll){.wants_job = 1}, INFINITY);
    int absent = process.lobby.count - (int)process.roll.exiting;
    if (absent < process.lobby.count) {
        lobby_return();
        reject("rank %d is exiting, and a job needs every rank", absent);
    }
}

void lobby_return(void) {
    process.state = FREE;
}

void lobby_abandon(bool leader_knows_why) {
    process.has_speaker = leader_knows_why;
    process.speaker = 0;
    process.state = ABANDONED;
}

int lobby_give_up(int exit_status, void (*tell)(const char *origin, void *context), void *context) {
    Exit leaving = {exit_status > 0 && exit_status < EXIT_STATUSES ? exit_status : 1, tell,
                    context};
    bool can_ask = is_rank() && process.state == FREE && process.has_communicator &&
                   !process.lobby.module->obstacle();
    if (can_ask && take()) {
        see_others_out(&leaving, clock_seconds() + SECONDS_TO_ANSWER);
        return process.has_speaker ? process.exit_status : leaving.status;
    }
    if (tell && (!is_rank() || !process.has_speaker || process.speaker == process.lobby.own))
        tell("", context);
    return leaving.status;
}
