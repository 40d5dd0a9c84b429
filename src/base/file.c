#include "base/file.h"

#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static _Noreturn void fail_on(const char *path, const char *verb, int cause) {
    fail_with(ERROR_IO, "%s: cannot %s it: %s", path, verb, strerror(cause));
}

static void close_stream(void *stream) {
    fclose(stream);
}

Bytes file_read(Arena *arena, const char *path) {
    Arena *scratch = arena_create(arena);
    FILE *stream = fopen(path, "rbe");
    if (!stream)
        fail_on(path, "open", errno);
    arena_defer(scratch, close_stream, stream);
    struct stat status;
    bool sized = fstat(fileno(stream), &status) == 0 && S_ISREG(status.st_mode);
    size_t capacity = sized ? (size_t)status.st_size + 1 : 1 << 16;
    Bytes bytes = {arena_alloc(arena, capacity, 1), 0};
    while ((bytes.size += fread(bytes.data + bytes.size, 1, capacity - bytes.size, stream)) ==
           capacity) {
        bytes.data = memcpy(arena_alloc(arena, capacity, 2), bytes.data, capacity);
        capacity *= 2;
    }
    if (ferror(stream))
        fail_on(path, "read", errno);
    arena_free(scratch);
    return bytes;
}

int file_write_and_close(int file, const char *data, size_t size, bool sync) {
    int cause = 0;
    for (size_t done = 0; done < size && !cause;) {
        ssize_t count = write(file, data + done, size - done);
        if (count >= 0)
            done += (size_t)count;
        else if (errno != EINTR)
            cause = errno;
    }
    if (!cause && sync && fsync(file) != 0 && errno != EINVAL)
        cause = errno;
    return close(file) != 0 && !cause ? errno : cause;
}

void file_write(Arena *arena, const char *path, const void *data, size_t size) {
    struct stat status;
    bool exists = stat(path, &status) == 0;
    if (exists && !S_ISREG(status.st_mode)) { /* A rename would replace the pipe or device. */
        int file = open(path, O_WRONLY | O_CLOEXEC);
        int cause = file < 0 ? errno : file_write_and_close(file, data, size, false);
        if (cause)
            fail_on(path, "write", cause);
        return;
    }
    char resolved[4096];
    const char *target = exists && realpath(path, resolved) ? resolved : path;
    const char *temporary = NULL;
    int file = -1;
    for (int serial = 0; file < 0; serial++) {
        temporary = string_format(arena, "%s.%ld-%d.tmp", target, (long)getpid(), serial);
        file = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                    exists ? status.st_mode & 0777 : 0666);
        if (file < 0 && errno != EEXIST)
            fail_on(path, "write", errno);
    }
    int cause = file_write_and_close(file, data, size, true);
    if (!cause && rename(temporary, target) != 0)
        cause = errno;
    if (cause) {
        unlink(temporary);
        fail_on(path, "write", cause);
    }
}
