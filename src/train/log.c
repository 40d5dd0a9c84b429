#include "train/log.h"

#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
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
    int file;
    int fault;
};

static _Noreturn void fail_on(const Log *log) {
    fail_with(ERROR_IO, "%s: cannot write it: %s", log->path, strerror(errno));
}

static void close_file(void *log) {
    close(((Log *)log)->file);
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
    *log = (Log){arena, path, .file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)};
    if (log->file < 0)
        fail_on(log);
    arena_defer(arena, close_file, log);
    struct stat status;
    if (fstat(log->file, &status) == 0 && S_ISREG(status.st_mode) &&
        ftruncate(log->file, bytes_up_to(path, step)) != 0)
        fail_on(log);
    return log;
}

/* Half a line is taken back, or it would spoil the next one, for which there may be room again. */
static void append(Log *log, const Text *line) {
    for (size_t done = 0; done < line->length;) {
        ssize_t count = write(log->file, line->chars + done, line->length - done);
        done += count > 0 ? (size_t)count : 0;
        if (count >= 0 || errno == EINTR)
            continue;
        log->fault = errno;
        if (done && ftruncate(log->file, lseek(log->file, 0, SEEK_END) - (off_t)done) != 0)
            log->fault = errno;
        return;
    }
}

void log_write(Log *log, int64_t step, int64_t epoch, const LogValue *values, int count) {
    if (!log)
        return;
    Arena *scratch = arena_create(log->arena);
    Text line = text_start(scratch);
    text_add(&line, "%s%" PRId64 ", \"epoch\": %" PRId64, OPENING, step, epoch);
    for (const LogValue *each = values; each < values + count; each++) {
        text_add(&line, ", \"%s\": ", each->key);
        if (isfinite(each->value))
            text_add_real(&line, each->value);
        else
            text_add(&line, "null");
    }
    text_add(&line, "}\n");
    append(log, &line);
    arena_free(scratch);
}

int log_fault(const Log *log) {
    return log ? log->fault : 0;
}
