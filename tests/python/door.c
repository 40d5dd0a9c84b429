/* door WORKFLOW MODEL STOP NAME=VALUE...: a workflow through taper.h, on 24 samples that it reads
 * from standard input into memory. It stops after that step, unless STOP is 0. */
#include <taper.h>

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SAMPLES = 24, FEATURES = 6 };

static int hear(void *stop, const taper_event *event) {
    bool stops = event->kind == TAPER_EVENT_STEP && event->done == strtol(stop, NULL, 10);
    return stops ? TAPER_STOP : TAPER_GO_ON;
}

int main(int argc, char **argv) {
    static float x[SAMPLES][FEATURES];
    static int64_t y[SAMPLES];
    if (argc < 4 || fread(x, sizeof x, 1, stdin) + fread(y, sizeof y, 1, stdin) != 2)
        return 2;
    DLTensor tensors[] = {
        {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, (int64_t[]){SAMPLES, FEATURES}, NULL, 0},
        {y, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, (int64_t[]){SAMPLES}, NULL, 0}};
    taper_options *options = NULL;
    int failed = taper_options_create(&options) ||
                 taper_options_set_arrays(options, "data", &(taper_arrays){2, tensors, NULL}) ||
                 taper_options_set_listener(options, hear, argv[3]);
    for (int i = 4; i < argc && !failed; i++) {
        char *value = strchr(argv[i], '=');
        *value++ = '\0';
        failed = taper_options_set(options, argv[i], value);
    }
    for (int i = 0; !failed && taper_workflow_at(i); i++)
        if (strcmp(taper_workflow_at(i)->name, argv[1]) == 0)
            failed = taper_workflow_at(i)->function(argv[2], options, NULL) != TAPER_OK;
    fputs(failed ? taper_last_error() : "", stderr);
    taper_options_free(options);
    return failed;
}
