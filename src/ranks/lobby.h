/* MPI as the process has it, between jobs and after the last.
 *
 * Each rank answers a roll call when it wants a job, and every roll call from when it starts to
 * exit. So none waits for a job with a rank that will never come. */
#ifndef TAPER_RANKS_LOBBY_H
#define TAPER_RANKS_LOBBY_H

#include "base/arena.h"
#include "ranks/module.h"

/* A rank hears of a failure at its next exchange, and may be compiling until then. */
#define SECONDS_TO_ANSWER 20.0
enum { ORIGIN_BYTES = 96 };

typedef struct {
    const MpiModule *module;
    int own, count;
    int communicator; /* from the first lobby_enter on; all ranks use it in step */
} Lobby;

/* NULL unless a launcher started several copies. Starts MPI unless it runs, and refuses if the
 * copies cannot work together. */
const Lobby *lobby_open(Arena *arena);
/* Waits until all ranks want a job. Fails if they cannot have one. */
void lobby_enter(void);
/* After a job that left the ranks in step. */
void lobby_return(void);
/* After one that did not. MPI is not called again, since it holds requests that will never end. */
void lobby_abandon(bool leader_knows_why);
/* As taper_ranks_give_up. */
int lobby_give_up(int exit_status, void (*tell)(const char *origin, void *context), void *context);

/* "rank 1 on HOST: ", or nothing on rank 0. */
void lobby_name_origin(char origin[ORIGIN_BYTES]);
/* What a wait does between two looks. */
void lobby_rest(double waited_seconds);

#endif
