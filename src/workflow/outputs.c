#include "workflow/outputs.h"

#include "base/file.h"
#include "workflow/report.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

void refuse_to_overwrite(const char *flag, const char *output, const char *source) {
    struct stat written, read;
    if (output && source && stat(output, &written) == 0 && S_ISREG(written.st_mode) &&
        stat(source, &read) == 0 && written.st_dev == read.st_dev && written.st_ino == read.st_ino)
        reject("%s: %s would overwrite a file that this command reads", output, flag);
}

bool is_special_file(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode);
}

/* With links followed, as far as the path exists. */
static const char *resolve(Arena *arena, const char *path) {
    char resolved[PATH_MAX];
    if (realpath(path, resolved))
        return string_copy(arena, resolved);
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    const char *folder = string_format(arena, "%.*s.", (int)(name - path), path);
    return realpath(folder, resolved) ? string_format(arena, "%s/%s", resolved, name) : path;
}

void refuse_same_output(Arena *arena, const char *first, const char *second) {
    if (first && second && !is_special_file(first) &&
        string_equal(resolve(arena, first), resolve(arena, second)))
        reject("%s: two of the files that this command writes would have this name", second);
}

void require_room(Arena *arena, const char *path, int64_t bytes) {
    struct stat status;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode))
        fail_with(ERROR_IO, "%s: cannot write it: %s", path, strerror(EISDIR));
    if (is_special_file(path))
        return;
    const char *target = resolve(arena, path);
    file_sweep_drafts(target);
    char *testbed = string_format(arena, "%s.XXXXXX", target);
    int file = mkostemp(testbed, O_CLOEXEC);
    if (file < 0)
        fail_with(ERROR_IO, "%s: cannot write it: %s", path, strerror(errno));
    unlink(testbed);
    int cause = bytes && fallocate(file, 0, 0, bytes) != 0 ? errno : 0;
    close(file);
    /* Any other failure only means that this file system cannot tell. */
    if (cause == ENOSPC || cause == EDQUOT || cause == EFBIG)
        fail_with(ERROR_IO, "%s: cannot write its %s: %s", path, describe_bytes(arena, bytes),
                  strerror(cause));
}
