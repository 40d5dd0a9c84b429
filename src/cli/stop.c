#include "cli/stop.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

static atomic_bool requested;

static void request_stop(int number) {
    (void)number;
    requested = true;
}

/* Ctrl-C; kill; a terminal that closes; and the warnings of limits and of batch schedulers. */
static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGXCPU, SIGUSR1, SIGUSR2};

void stop_defer(void) {
    struct sigaction action = {.sa_handler = request_stop, .sa_flags = SA_RESTART};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        struct sigaction before;
        sigaction(signals[i], NULL, &before);
        if (signals[i] != SIGHUP || before.sa_handler != SIG_IGN) /* as nohup leaves it */
            sigaction(signals[i], &action, NULL);
    }
}

bool stop_is_requested(void) {
    return requested;
}
