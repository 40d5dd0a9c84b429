/* A process holds a lock on a file in its folder. Some network file systems keep each host's locks
 * apart, so the file is named after the host, and another host's folder goes only by its age. */
#include "base/work_folder.h"

#include "base/text.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

enum {
    STALE_SECONDS = 6 * 3600, /* no compiler runs this long without touching its folder */
    OPEN_FOLDERS = 8,
};

static const char unique_part[] = "XXXXXX";

typedef struct {
    char *path;
    bool exists;
    int lock;
} WorkFolder;

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    remove(path);
    return 0;
}

static void remove_tree(const char *path) {
    nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
}

/* NFS keeps a file that is open, and with it the folder. */
static void remove_own(void *argument) {
    const WorkFolder *folder = argument;
    if (folder->lock >= 0)
        close(folder->lock);
    if (folder->exists)
        remove_tree(folder->path);
}

static const char *lock_path(Arena *arena, const char *folder) {
    struct utsname system = {0};
    uname(&system);
    return string_format(arena, "%s/lock-%s", folder, system.nodename);
}

const char *work_folder_create(Arena *arena, const char *parent, const char *prefix) {
    WorkFolder *folder = NEW(arena, WorkFolder);
    *folder =
        (WorkFolder){string_format(arena, "%s/%s%s", parent, prefix, unique_part), .lock = -1};
    arena_defer(arena, remove_own, folder);
    if (!(folder->exists = mkdtemp(folder->path)))
        return NULL;
    /* It gets its name only once it is locked. */
    const char *unnamed = string_format(arena, "%s/lock", folder->path);
    const char *named = lock_path(arena, folder->path);
    folder->lock = open(unnamed, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (folder->lock >= 0 && flock(folder->lock, LOCK_EX | LOCK_NB) == 0)
        rename(unnamed, named);
    return folder->path;
}

static bool is_abandoned(Arena *arena, const char *path) {
    struct stat status;
    if (lstat(path, &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
        status.st_mode & (S_IWGRP | S_IWOTH))
        return false;
    int lock = open(lock_path(arena, path), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (lock < 0)
        return status.st_mtime < time(NULL) - STALE_SECONDS;
    bool is_free = flock(lock, LOCK_SH | LOCK_NB) == 0;
    close(lock);
    return is_free;
}

static void close_listing(void *listing) {
    closedir(listing);
}

void work_folders_sweep(Arena *arena, const char *parent, const char *prefix) {
    Arena *scratch = arena_create(arena);
    DIR *listing = opendir(parent);
    if (listing)
        arena_defer(scratch, close_listing, listing);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (!string_starts_with(entry->d_name, prefix) ||
            strlen(entry->d_name) != strlen(prefix) + strlen(unique_part))
            continue;
        const char *path = string_format(scratch, "%s/%s", parent, entry->d_name);
        if (is_abandoned(scratch, path))
            remove_tree(path);
    }
    arena_free(scratch);
}
