/* The metrics log: a JSON object on each line, which opens with its step. */
#ifndef TAPER_TRAIN_LOG_H
#define TAPER_TRAIN_LOG_H

#include "base/arena.h"

typedef struct Log Log;

typedef struct {
    const char *key;
    double value; /* null unless finite */
} LogValue;

/* Keeps the lines of steps up to `step` and drops the rest, which a resumed run writes again. */
Log *log_open(Arena *arena, const char *path, int64_t step);
/* The line is in the file when this returns, or else is lost: a run is worth more than
 * its log. A NULL log takes anything. */
void log_write(Log *log, int64_t step, int64_t epoch, const LogValue *values, int count);
/* The errno with which the latest lost line was, or 0. */
int log_fault(const Log *log);

#endif
