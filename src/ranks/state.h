/* What the exchanges and the handling of a failure share. */
#ifndef TAPER_RANKS_STATE_H
#define TAPER_RANKS_STATE_H

#include "ranks/lobby.h"
#include "ranks/ranks.h"

/* Every exchange is an all-reduce, so none is done on any rank before all have started it. */
typedef struct {
    AllReduce call;
    int64_t number; /* the same on every rank */
    int request;
    bool is_done;
} Pending;

struct Ranks {
    Arena *arena;
    const Lobby *lobby;
    const MpiModule *module;
    int communicator;
    int own, count, own_on_host, threads;
    bool is_idle, has_ended;
    int64_t started;       /* exchanges */
    LIST(Pending) pending; /* oldest first */
    void *carrier;
    void (*stop_carrier)(void *);
    int carried; /* exchanges under way there */
    /* On rank 0, the first failure of another rank. On the others, rank 0's last word. */
    Error heard;
    Error sent;
};

/* Takes in what other ranks have sent. True once there is something in `heard`. */
bool ranks_listen(Ranks *ranks);
/* With no exchange under way on this rank. */
void ranks_end(Ranks *ranks);

#endif
