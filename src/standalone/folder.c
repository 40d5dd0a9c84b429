/* The folder is put together inside itself, under a hidden name, and then moved into place. */
#include "standalone/writer.h"

#include "base/file.h"
#include "base/work_folder.h"
#include "program/manifest.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char work_prefix[] = ".taper-work-";

static _Noreturn void fail_to(const char *verb, const char *path) {
    fail_with(ERROR_IO, "%s: cannot %s it: %s", path, verb, strerror(errno));
}

static void remove_if_empty(void *path) {
    rmdir(path);
}

static void make_parents(Arena *arena, const char *path) {
    for (const char *end = strchr(path + 1, '/'); end; end = strchr(end + 1, '/')) {
        char *parent = string_format(arena, "%.*s", (int)(end - path), path);
        if (mkdir(parent, 0777) == 0)
            arena_defer(arena, remove_if_empty, parent);
        else if (errno != EEXIST)
            fail_to("make", parent);
    }
}

void writer_open(Writer *writer) {
    Arena *arena = writer->arena;
    const char *folder = writer->options->folder;
    make_parents(arena, string_format(arena, "%s/", folder));
    work_folders_sweep(arena, folder, work_prefix);
    writer->work_arena = arena_create(arena);
    const char *work = work_folder_create(writer->work_arena, folder, work_prefix);
    if (!work)
        fail_to("write in", folder);
    writer->work = path_absolute(arena, work);
}

const char *writer_path(Writer *writer, const char *path) {
    const char *full = string_format(writer->arena, "%s/%s", writer->work, path);
    make_parents(writer->arena, full);
    return full;
}

void writer_add(Writer *writer, const char *path, const char *text) {
    int file = open(writer_path(writer, path), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0 || (errno = file_write_and_close(file, text, strlen(text), false)))
        fail_to("write", string_format(writer->arena, "%s/%s", writer->options->folder, path));
}

void writer_add_source(Writer *writer, const char *stem, const Device *device, const char *text) {
    const char *path = string_format(writer->arena, "src/%s", stem);
    writer_add(writer, string_format(writer->arena, "%s.c", path), text);
    PUSH(writer->arena, writer->sources, (SourceFile){path, device});
}

void writer_add_link(Writer *writer, const char *path, const char *target) {
    if (symlink(target, writer_path(writer, path)) != 0)
        fail_to("link", path);
}

static char *final_path(const Writer *writer, const char *file) {
    return string_format(writer->arena, "%s/%s", writer->options->folder, file);
}

static bool exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

static FileNames earlier_files(const Writer *writer) {
    if (!exists(final_path(writer, MANIFEST_FILE)))
        return (FileNames){0};
    return manifest_files(writer->arena, writer->options->folder);
}

static bool is_among(const char *file, const char *const *files, int count) {
    for (int i = 0; i < count; i++)
        if (string_equal(file, files[i]))
            return true;
    return false;
}

static _Noreturn void refuse_to_replace(const Writer *writer, const char *file) {
    reject("%s exists, and 'taper compile' did not write it; move it or choose another folder",
           final_path(writer, file));
}

static void close_listing(void *listing) {
    closedir(listing);
}

/* src/ is replaced whole. Its folders differ from one target to the next, but its files do not. */
static void require_no_stray_source(const Writer *writer) {
    Arena *scratch = arena_create(writer->arena);
    DIR *listing = opendir(final_path(writer, "src"));
    if (listing)
        arena_defer(scratch, close_listing, listing);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        const char *file = string_format(scratch, "src/%s", entry->d_name);
        if (!exists(string_format(scratch, "%s/%s", writer->work, file)) &&
            !string_ends_with(file, ".o") && !string_ends_with(file, ".weights") &&
            entry->d_name[0] != '.' &&
            !exists(final_path(writer, string_format(scratch, "%s/prelude.h", file))))
            refuse_to_replace(writer, file);
    }
    arena_free(scratch);
}

void writer_check_room(const Writer *writer) {
    FileNames earlier = earlier_files(writer);
    FOR_EACH (file, writer->result.files)
        if (exists(final_path(writer, *file)) && !is_among(*file, earlier.items, earlier.count))
            refuse_to_replace(writer, *file);
}

/* What is replaced goes into the work folder, and away with it. */
static void set_aside(Writer *writer, const char *file) {
    const char *path = final_path(writer, file);
    const char *aside = writer_path(writer, string_format(writer->arena, "earlier/%s", file));
    if (rename(path, aside) != 0 && errno != ENOENT)
        fail_to("replace", path);
}

/* The manifest is the first to go and the last to come, so a folder that has one is whole. */
void writer_close(Writer *writer) {
    require_no_stray_source(writer);
    FileNames earlier = earlier_files(writer);
    set_aside(writer, MANIFEST_FILE);
    FOR_EACH (file, earlier)
        set_aside(writer, *file);
    FOR_EACH (file, writer->result.files)
        if (rename(writer_path(writer, *file), final_path(writer, *file)) != 0)
            fail_to("write", final_path(writer, *file));
    arena_free(writer->work_arena);
}
