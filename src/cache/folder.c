#include "cache/folder.h"

#include "base/file.h"
#include "base/sha256.h"
#include "base/text.h"
#include "base/work_folder.h"
#include "cache/toolchain.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum {
    LEAST_FREE_BYTES = 16 << 20, /* room for a large model's sources and libraries */
    PRIVATE_FOLDER = 0700,
    PRIVATE_FILE = 0600,
};

static const char work_prefix[] = "taper-work-";

const char *cache_root(Arena *arena, const char *directory) {
    const char *path = directory && directory[0] ? directory : environment_value("TAPER_CACHE");
    if (path)
        return path;
    path = environment_value("XDG_CACHE_HOME");
    if (path && path[0] == '/') /* the XDG specification says to ignore a relative one */
        return string_format(arena, "%s/taper", path);
    path = environment_value("HOME");
    return path ? string_format(arena, "%s/.cache/taper", path) : NULL;
}

/* Why someone else may have chosen the file's contents, or NULL. */
static const char *exposure(const struct stat *status) {
    if (status->st_uid != geteuid())
        return "another user owns it";
    return status->st_mode & (S_IWGRP | S_IWOTH)
               ? "other users can write to it (chmod go-w mends that)"
               : NULL;
}

bool is_private(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && !exposure(&status);
}

/* Why code cannot be loaded from the folder or, when `writing`, built in it; or NULL. */
static const char *file_system_fault(const char *path, bool writing) {
    struct statvfs system;
    if (statvfs(path, &system) != 0)
        return NULL; /* using it will tell */
    if (system.f_flag & ST_NOEXEC)
        return "its file system is mounted noexec";
    bool full = system.f_blocks && (uint64_t)system.f_bavail * system.f_frsize < LEAST_FREE_BYTES;
    return writing && full ? "its file system is full" : NULL;
}

static void give_up(CacheFolder *folder, const char *path, const char *reason) {
    folder->problem = string_format(folder->arena, "the cache %s cannot be used: %s", path, reason);
}

/* Returns 0 or an errno. */
static int make_folders(char *path) {
    if (mkdir(path, PRIVATE_FOLDER) == 0 || errno == EEXIST)
        return 0;
    char *slash = strrchr(path, '/');
    if (errno != ENOENT || !slash || slash == path)
        return errno;
    *slash = '\0';
    int cause = make_folders(path);
    *slash = '/';
    if (cause)
        return cause;
    return mkdir(path, PRIVATE_FOLDER) == 0 || errno == EEXIST ? 0 : errno;
}

/* The folder's absolute path, or NULL after recording the problem. */
static const char *open_private(CacheFolder *folder, const char *path) {
    char resolved[PATH_MAX];
    struct stat status;
    const char *reason;
    int cause = make_folders(string_copy(folder->arena, path));
    if (cause || !realpath(path, resolved) || stat(resolved, &status) != 0)
        reason = strerror(cause ? cause : errno);
    else if (!S_ISDIR(status.st_mode))
        reason = "it is not a folder";
    else if (!(reason = exposure(&status)) && !(reason = file_system_fault(resolved, false)))
        return string_copy(folder->arena, resolved);
    give_up(folder, path, reason);
    return NULL;
}

const char *cache_folder_part(CacheFolder *folder, const char *name) {
    return folder->root
               ? open_private(folder, string_format(folder->arena, "%s/%s", folder->root, name))
               : NULL;
}

CacheFolder cache_folder_open(Arena *arena, const char *directory) {
    CacheFolder folder = {.arena = arena};
    const char *root = cache_root(arena, directory);
    if (!root)
        folder.problem = "there is no cache, since TAPER_CACHE, XDG_CACHE_HOME and HOME are unset";
    else
        folder.root = open_private(&folder, root);
    folder.entries = cache_folder_part(&folder, "kernels");
    return folder;
}

static const char *entry_path(const CacheFolder *folder, const char *key) {
    return string_format(folder->arena, "%s/%s.so", folder->entries, key);
}

/* An entry is a library followed by its SHA-256 in hexadecimal, which the loader ignores. */
static bool is_intact(int file) {
    struct stat status;
    if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode) || exposure(&status) ||
        status.st_size <= SHA256_HEX_DIGITS)
        return false;
    char buffer[16384];
    Sha256 hash = sha256_start();
    for (off_t left = status.st_size - SHA256_HEX_DIGITS; left > 0;) {
        ssize_t count =
            read(file, buffer, left < (off_t)sizeof buffer ? (size_t)left : sizeof buffer);
        if (count <= 0)
            return false;
        sha256_add(&hash, buffer, (size_t)count);
        left -= count;
    }
    Digest digest = sha256_finish(hash);
    return read(file, buffer, sizeof buffer) == SHA256_HEX_DIGITS &&
           memcmp(buffer, digest.hex, SHA256_HEX_DIGITS) == 0;
}

const char *cache_folder_find(const CacheFolder *folder, const char *key) {
    if (!folder->entries)
        return NULL;
    const char *path = entry_path(folder, key);
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (file < 0)
        return NULL;
    bool intact = is_intact(file);
    close(file);
    return intact ? path : NULL;
}

/* Returns why it could not be done, or NULL. */
static const char *start_work_in(CacheFolder *folder, const char *parent) {
    char resolved[PATH_MAX];
    if (!realpath(parent, resolved))
        return strerror(errno);
    work_folders_sweep(folder->arena, resolved, work_prefix);
    const char *fault = file_system_fault(resolved, true);
    if (fault)
        return fault;
    folder->work = work_folder_create(folder->arena, resolved, work_prefix);
    return folder->work ? NULL : strerror(errno);
}

static void end_turn(void *descriptor) {
    close(*(int *)descriptor);
}

void cache_folder_take_turn(const CacheFolder *folder) {
    if (!folder->entries || folder->problem)
        return;
    int *descriptor = NEW(folder->arena, int);
    *descriptor = open(folder->entries, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*descriptor < 0)
        return;
    arena_defer(folder->arena, end_turn, descriptor);
    flock(*descriptor, LOCK_EX);
}

void cache_folder_start_work_inside(CacheFolder *folder) {
    const char *fault = folder->problem ? NULL : start_work_in(folder, folder->root);
    if (fault)
        give_up(folder, folder->root, fault);
}

void cache_folder_start_work(CacheFolder *folder) {
    cache_folder_start_work_inside(folder);
    const char *places[] = {environment_value("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm"};
    for (int i = 0; i < COUNT_OF(places) && !folder->work; i++)
        if (places[i])
            start_work_in(folder, places[i]);
    if (!folder->work)
        fail_with(ERROR_IO,
                  "%s; nor can a temporary folder. Set TAPER_CACHE to a writable folder "
                  "from which code may run",
                  folder->problem);
}

/* Returns 0 or an errno. Nothing is synced, since the checksum finds what a power cut tore. */
static int append(const char *path, int flags, const void *data, size_t size) {
    int file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC | flags, PRIVATE_FILE);
    return file < 0 ? errno : file_write_and_close(file, data, size, false);
}

void cache_folder_write(const char *path, const void *data, size_t size) {
    int cause = append(path, O_CREAT | O_EXCL, data, size);
    if (cause)
        fail_with(ERROR_IO, "%s: cannot write it: %s", path, strerror(cause));
}

void cache_folder_keep(CacheFolder *folder, const char *library, int count,
                       const char *const *keys) {
    if (folder->problem)
        return;
    Bytes bytes = file_read(folder->arena, library);
    Sha256 hash = sha256_start();
    sha256_add(&hash, bytes.data, bytes.size);
    Digest digest = sha256_finish(hash);
    int cause = chmod(library, PRIVATE_FILE) == 0
                    ? append(library, 0, digest.hex, SHA256_HEX_DIGITS)
                    : errno;
    const char *staged = string_format(folder->arena, "%s/entry", folder->work);
    for (int i = 0; i < count && !cause; i++) {
        if (link(library, staged) != 0) { /* some file systems have no hard links */
            cause = append(staged, O_CREAT | O_EXCL, bytes.data, bytes.size);
            cause = cause ? cause : append(staged, 0, digest.hex, SHA256_HEX_DIGITS);
        }
        const char *entry = entry_path(folder, keys[i]);
        if (!cause && rename(staged, entry) != 0)
            cause = errno;
    }
    if (cause)
        give_up(folder, folder->entries, strerror(cause));
}
