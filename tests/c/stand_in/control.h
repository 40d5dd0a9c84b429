#ifndef TAPER_TESTS_STAND_IN_CONTROL_H
#define TAPER_TESTS_STAND_IN_CONTROL_H

/* For tests to find with dlsym. The call that is `countdown` calls away fails, the next being 1. */
typedef struct {
    int countdown;
    const char *failed_call;
    int captures_to_break; /* as another thread does, by waiting for the whole GPU */
    int longest_graph;     /* in launches */
    int objects;           /* that have been made and not released */
    int graph_launches, direct_launches, uploads, downloads, copies;
    int captures, modules_loaded, kernels_run;
} StandInControl;

#endif
