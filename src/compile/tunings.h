/* The tuning database: a text file with a line for each tuned site. docs/tuning.md has its format.
 */
#ifndef TAPER_COMPILE_TUNINGS_H
#define TAPER_COMPILE_TUNINGS_H

#include "base/map.h"
#include "device/knobs.h"

/* Raise it when a knob's meaning, or the code around it, changes enough to void old timings. */
enum { TUNING_GENERATION = 1 };

typedef struct {
    const char *key;
    Setting setting;
    bool finished; /* its search has no candidate left */
} Tuning;

/* The entries for one target and number of threads. */
typedef struct {
    LIST(Tuning) entries;
    Map settings;     /* their Setting by key */
    Map finished;     /* of those keys */
    Map stale;        /* the keys whose entries cannot be used */
    const char *note; /* about damage; or NULL */
} Tunings;

typedef struct {
    const char *path;            /* or NULL for the cache's own */
    const char *cache_directory; /* or NULL for the default */
    const Device *device;
    int threads;
} TuningPlace;

/* NULL if there is no cache. */
const char *tunings_path(Arena *arena, const TuningPlace *place);
/* A file that the place names must be a database, if it `must_exist` or does. */
Tunings tunings_read(Arena *arena, const TuningPlace *place, bool must_exist);
/* Adds the entries, or replaces their like. Other processes may do so at the same time. */
void tunings_write(Arena *arena, const TuningPlace *place, int count, const Tuning *entries);

#endif
