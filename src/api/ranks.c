#include "api/api.h"
#include "ranks/launch.h"
#include "ranks/lobby.h"

typedef struct {
    Call call;
    const Lobby *lobby;
} Joining;

static void join(void *argument) {
    Joining *joining = argument;
    joining->lobby = lobby_open(api_scratch(&joining->call));
}

taper_status taper_ranks_join(int *rank, int *count) {
    Joining joining = {0};
    taper_status status = api_call(&joining.call, join);
    if (rank)
        *rank = joining.lobby ? joining.lobby->own : 0;
    if (count)
        *count = joining.lobby ? joining.lobby->count : 1;
    return status;
}

int taper_ranks_launched(void) {
    return launch_count();
}

int taper_ranks_give_up(int exit_status, void (*tell)(const char *origin, void *context),
                        void *context) {
    return lobby_give_up(exit_status, tell, context);
}
