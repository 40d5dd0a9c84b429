/* Measures settings on the device in hand, and keeps the best in the tuning database. */
#ifndef TAPER_TUNE_TUNER_H
#define TAPER_TUNE_TUNER_H

#include "tune/variant.h"

typedef struct {
    Subject subject;
    double seconds;
    bool again; /* search even where the database says that a search is finished */
    /* Called now and then with the share of the time that is spent. False stops the search. */
    bool (*goes_on)(void *context, double share, int measured);
    void *context;
} TuneRequest;

/* A layer or a kernel. The times are of all its launches in a run. */
typedef struct {
    bool is_layer;
    const Launch *costliest;
    int launches;
    Setting setting;
    double before_ms, after_ms; /* the first is NaN for a kernel that a layer's new setting made */
} TuneRow;

typedef struct {
    LIST(TuneRow) rows;                  /* costliest first */
    double before_ms, after_ms;          /* of a run */
    int measured, pruned, failed, wrong; /* candidates */
    bool was_tuned;                      /* already, so that nothing has run */
    bool interrupted, out_of_time;
    const char *database, *note;
    const char *first_failure; /* why a candidate failed; or NULL */
} TuneResult;

TuneResult tune(Arena *arena, const TuneRequest *request);

#endif
