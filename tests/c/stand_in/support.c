#include "stand_in/stand_in.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

StandInControl stand_in_control;

void stand_in_log(const char *format, ...) {
    const char *path = getenv("STAND_IN_LOG");
    FILE *file = path ? fopen(path, "ae") : NULL;
    if (!file)
        return;
    va_list arguments;
    char *text = NULL;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0 ||
        write(fileno(file), text, (size_t)length) != length) /* whole, among threads */
        abort();
    free(text);
    fclose(file);
}

int complain(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("stand-in: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    return status;
}

void *must_allocate(size_t bytes) {
    void *memory = calloc(1, bytes + 1);
    if (!memory)
        abort();
    return memory;
}

char *temporary_file(const void *data, size_t bytes) {
    const char *folder = getenv("TMPDIR");
    char *path = NULL;
    if (asprintf(&path, "%s/stand-in-XXXXXX", folder ? folder : "/tmp") < 0)
        abort();
    int file = mkstemp(path);
    if (file < 0 || write(file, data, bytes) != (ssize_t)bytes || close(file) != 0)
        abort();
    return path;
}
