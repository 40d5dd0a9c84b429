/* The order in which one tunable's settings are tried: a few that a cost model likes, and then a
 * step along one knob at a time from the best so far. */
#ifndef TAPER_TUNE_SEARCH_H
#define TAPER_TUNE_SEARCH_H

#include "compile/tunables.h"

typedef struct {
    Arena *arena;
    const char *key;
    Setting first, best;
    double ms;    /* of the first, in a run */
    bool resumes; /* an earlier run's search */
    LIST(Setting) queue;
    int next;
    Map tried;    /* settings */
    Map compiled; /* fingerprints, since several settings may come to the same code */
    int pruned;   /* by the cost model, as not fitting the device */
} Search;

/* Starts from the setting that the tunable has in this build. */
Search *search_create(Arena *arena, const Build *build, const Tunable *tunable);
/* False if nothing is left. */
bool search_next(Search *search, Setting *setting);
static inline bool search_has_begun(const Search *search) {
    return search->next > 0;
}

static inline bool search_has_ended(const Search *search) {
    return search->next == search->queue.count;
}

/* Whether its tunable's code in this build has not been seen yet. */
bool search_is_new(Search *search, const Build *build);
/* Goes on from the setting that its tunable has in this build. */
void search_move(Search *search, const Build *build);

#endif
