/* A warm start: programs whose prepared weights, and first values of state, are the cache's. */
#ifndef TAPER_PROGRAM_WARM_H
#define TAPER_PROGRAM_WARM_H

#include "cache/weights.h"
#include "program/program.h"

/* The entry that these builds for a CPU have or would have; NULL if they are not worth one. */
WeightEntry *warm_entry(Arena *arena, const Methods *methods, Builds builds);
/* Gives the programs their addresses, if the cache has the entry. */
bool warm_map(Arena *arena, WeightEntry *entry, Program *const *programs, int count);
/* For programs that have been prepared. Returns a note, or NULL. */
const char *warm_keep(Arena *arena, WeightEntry *entry, Program *const *programs, int count);

#endif
