/* A round gives each of the costliest tunables its next candidate, compiles them all as one
 * program, and times that in turns with the incumbent. */
#ifndef TAPER_TUNE_ROUNDS_H
#define TAPER_TUNE_ROUNDS_H

#include "tune/search.h"
#include "tune/tuner.h"

typedef struct {
    Arena *arena;
    const TuneRequest *request;
    Tunings known;
    Variant *original, *incumbent;
    LIST(Search *) searches; /* those from `first_open` on are in play, in order of priority */
    int first_open;
    Map negligible; /* the keys of tunables that take too little time for a search */
    double start;
    TuneResult result;
} Tuner;

/* With what the database knows, and each search's best. */
Variant *best_variant(Tuner *tuner);
/* Tells the caller how far it is. False once interrupted, or past this share of the time. */
bool tuner_goes_on(Tuner *tuner, double last_share);
/* False if no candidate was left. */
bool play_round(Tuner *tuner);

#endif
