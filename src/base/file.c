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
    fail_with(cause == ENOMEM ? ERROR_MEMORY : ERROR_IO, "%s: cannot %s it: %s", path, verb,
              strerror(cause));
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

char *path_absolute(Arena *arena, const char *path) {
    char here[4096];
    if (path[0] == '/')
        return string_copy(arena, path);
    if (!getcwd(here, sizeof here))
        fail_on(path, "find", errno);
    return string_format(arena, "%s/%s", here, path);
}

static int write_all(int file, const char *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(file, data + done, size - done);
        if (count >= 0)
            done += (size_t)count;
        else if (errno != EINTR)
            return errno;
    }
    return 0;
}

int file_write_and_close(int file, const char *data, size_t size, bool sync) {
    int cause = write_all(file, data, size);
    if (!cause && sync && fsync(file) != 0 && errno != EINVAL)
        cause = errno;
    return close(file) != 0 && !cause ? errno : cause;
}

struct Draft {
    Arena *arena;
    const char *path, *target; /* as given, and with links followed */
    const char *temporary;     /* NULL unless there is one on the disk */
    int file;
    void (*fill)(Arena *, Draft *, void *);
    void *context;
};

static void open_draft(Draft *draft) {
    struct stat status;
    bool exists = stat(draft->path, &status) == 0;
    if (exists && !S_ISREG(status.st_mode)) { /* A rename would replace the pipe or device. */
        draft->file = open(draft->path, O_WRONLY | O_CLOEXEC);
        if (draft->file < 0)
            fail_on(draft->path, "write", errno);
        return;
    }
    char resolved[4096];
    draft->target = string_copy(draft->arena,
                                exists && realpath(draft->path, resolved) ? resolved : draft->path);
    for (int serial = 0; draft->file < 0; serial++) {
        const char *name =
            string_format(draft->arena, "%s.%ld-%d.tmp", draft->target, (long)getpid(), serial);
        draft->file = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                           exists ? status.st_mode & 0777 : 0666);
        if (draft->file >= 0)
            draft->temporary = name;
        else if (errno != EEXIST)
            fail_on(draft->path, "write", errno);
    }
}

void draft_add(Draft *draft, const void *data, size_t size) {
    int cause = write_all(draft->file, data, size);
    if (cause)
        fail_on(draft->path, "write", cause);
}

static void write_draft(void *argument) {
    Draft *draft = argument;
    open_draft(draft);
    draft->fill(draft->arena, draft, draft->context);
    int cause = file_write_and_close(draft->file, NULL, 0, draft->temporary);
    draft->file = -1;
    if (!cause && draft->temporary && rename(draft->temporary, draft->target) != 0)
        cause = errno;
    if (cause)
        fail_on(draft->path, "write", cause);
    draft->temporary = NULL;
}

void file_write_with(Arena *arena, const char *path, void (*fill)(Arena *, Draft *, void *),
                     void *context) {
    Draft draft = {arena_create(arena), path, .file = -1, .fill = fill, .context = context};
    Error error;
    bool written = attempt(write_draft, &draft, &error);
    if (draft.file >= 0)
        close(draft.file);
    if (draft.temporary)
        unlink(draft.temporary);
    arena_free(draft.arena);
    if (!written)
        fail_again(&error);
}

static void add_bytes(Arena *arena, Draft *draft, void *context) {
    (void)arena;
    const Bytes *bytes = context;
    draft_add(draft, bytes->data, bytes->size);
}

void file_write(Arena *arena, const char *path, const void *data, size_t size) {
    file_write_with(arena, path, add_bytes, &(Bytes){(char *)data, size});
}
