#include "base/file.h"

#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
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

/* A draft is named TARGET.taper-PID-N.tmp, and its writer holds a lock on it. */
static bool is_named_as_draft(const char *name) {
    return fnmatch("?*.taper-+([0-9])-+([0-9]).tmp", name, FNM_EXTMATCH) == 0;
}

/* Some network file systems keep each host's locks apart. So unless it is of the file in hand or of
 * one named after that, such as its checkpoint, a draft must also have lain untouched for long. */
static void remove_if_abandoned(int folder, const char *name, bool is_related) {
    enum { STALE_SECONDS = 6 * 3600 };
    int file = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    struct stat status;
    if (file < 0)
        return;
    if (fstat(file, &status) == 0 && status.st_uid == geteuid() &&
        (is_related || status.st_mtime < time(NULL) - STALE_SECONDS) &&
        flock(file, LOCK_SH | LOCK_NB) == 0)
        unlinkat(folder, name, 0);
    close(file);
}

void file_sweep_drafts(const char *path) {
    char folder[PATH_MAX];
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    snprintf(folder, sizeof folder, "%.*s.", (int)(name - path), path);
    DIR *listing = opendir(folder);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (string_ends_with(entry->d_name, ".tmp") && is_named_as_draft(entry->d_name))
            remove_if_abandoned(dirfd(listing), entry->d_name,
                                string_starts_with(entry->d_name, name) &&
                                    entry->d_name[strlen(name)] == '.');
    closedir(listing);
}

/* False if a sweep took the file first. Where there are no locks, no sweep takes any. */
static bool lock_draft(int file) {
    struct stat status;
    if (flock(file, LOCK_EX | LOCK_NB) != 0)
        return errno != EWOULDBLOCK;
    return fstat(file, &status) != 0 || status.st_nlink;
}

struct Draft {
    Arena *arena;
    const char *path, *target; /* as given, and with links followed */
    const char *temporary;     /* NULL unless there is one on the disk */
    int file;
    FILE *spool; /* or NULL: holds a pipe's contents until they are complete */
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
    file_sweep_drafts(draft->target);
    for (int serial = 0; !draft->temporary; serial++) {
        const char *name = string_format(draft->arena, "%s.taper-%ld-%d.tmp", draft->target,
                                         (long)getpid(), serial);
        draft->file = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                           exists ? status.st_mode & 0777 : 0666);
        if (draft->file < 0 && errno != EEXIST)
            fail_on(draft->path, "write", errno);
        if (draft->file >= 0 && lock_draft(draft->file)) {
            draft->temporary = name;
        } else if (draft->file >= 0) {
            close(draft->file);
            draft->file = -1;
        }
    }
}

void draft_add(Draft *draft, const void *data, size_t size) {
    int cause = write_all(draft->file, data, size);
    if (cause)
        fail_on(draft->path, "write", cause);
}

void draft_put(Draft *draft, int64_t offset, const void *data, size_t size) {
    if (!draft->spool && lseek(draft->file, offset, SEEK_SET) >= 0) {
        draft_add(draft, data, size);
        return;
    }
    if (!draft->spool && errno == ESPIPE && (draft->spool = tmpfile()))
        arena_defer(draft->arena, close_stream, draft->spool);
    if (!draft->spool || fseeko(draft->spool, offset, SEEK_SET) != 0 ||
        fwrite(data, 1, size, draft->spool) != size)
        fail_on(draft->path, "write", errno);
}

static void empty_spool(Draft *draft) {
    char chunk[1 << 14];
    bool is_rewound = fseeko(draft->spool, 0, SEEK_SET) == 0;
    for (size_t count; is_rewound && (count = fread(chunk, 1, sizeof chunk, draft->spool));)
        draft_add(draft, chunk, count);
    if (!is_rewound || ferror(draft->spool))
        fail_on(draft->path, "write", errno);
}

static void write_draft(void *argument) {
    Draft *draft = argument;
    open_draft(draft);
    draft->fill(draft->arena, draft, draft->context);
    if (draft->spool)
        empty_spool(draft);
    /* Closing a copy reports what a close would, and leaves the lock in place until the rename. */
    int copy = fcntl(draft->file, F_DUPFD_CLOEXEC, 0);
    int cause = copy < 0 ? errno : file_write_and_close(copy, NULL, 0, draft->temporary);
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
    if (draft.temporary)
        unlink(draft.temporary);
    if (draft.file >= 0)
        close(draft.file);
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
