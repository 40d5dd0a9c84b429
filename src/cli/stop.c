#include "cli/stop.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

static atomic_bool requested;

static void request_stop(int number) {
    (void)number;
    requested = true;
}

void stop_defer(bool defers) {
    struct sigaction action = {.sa_handler = defers ? request_stop : SIG_DFL,
                               .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

bool stop_is_requested(void) {
    return requested;
}
