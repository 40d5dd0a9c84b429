#include "train/log.h"

#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_LINE_BYTES = 1024 };

static const char OPENING[] = "{\"step\": ";

struct Log {
    Arena *arena;
    const char *path;
    FILE *stream;
};

static _Noreturn void fail_on(const Log *log) {
    fail_with(ERROR_IO, "%s: cannot write it: %s", log->path, strerror(errno));
}

static void close_stream(void *stream) {
    fclose(stream);
}

static off_t bytes_up_to(const char *path, int64_t step) {
    FILE *stream = fopen(path, "re");
    off_t bytes = 0;
    for (char line[MAX_LINE_BYTES]; stream && fgets(line, sizeof line, stream);) {
        if (!string_starts_with(line, OPENING) || !string_ends_with(line, "\n") ||
            strtoll(line + strlen(OPENING), NULL, 10) > step)
            break;
        bytes = ftello(stream);
    }
    if (stream)
        fclose(stream);
    return bytes;
}

Log *log_open(Arena *arena, const char *path, int64_t step) {
    Log *log = NEW(arena, Log);
    *log = (Log){arena, path, fopen(path, "ae")};
    if (!log->stream)
        fail_on(log);
    arena_defer(arena, close_stream, log->stream);
    struct stat status;
    if (fstat(fileno(log->stream), &status) == 0 && S_ISREG(status.st_mode) &&
        ftruncate(fileno(log->stream), bytes_up_to(path, step)) != 0)
        fail_on(log);
    return log;
}

void log_write(Log *log, int64_t step, int64_t epoch, const Metric *metrics, int count) {
    if (!log)
        return;
    Arena *scratch = arena_create(log->arena);
    Text line = text_start(scratch);
    text_add(&line, "%s%" PRId64 ", \"epoch\": %" PRId64, OPENING, step, epoch);
    for (const Metric *metric = metrics; metric < metrics + count; metric++) {
        text_add(&line, ", \"%s\": ", metric->key);
        if (isfinite(metric->value))
            text_add_real(&line, metric->value);
        else
            text_add(&line, "null");
    }
    if (fprintf(log->stream, "%s}\n", line.chars) < 0 || fflush(log->stream) != 0)
        fail_on(log);
    arena_free(scratch);
}
