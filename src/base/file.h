/* Whole files. Failures name the path and the system's reason. */
#ifndef TAPER_BASE_FILE_H
#define TAPER_BASE_FILE_H

#include "base/arena.h"
#include "base/bytes.h"

#include <stdbool.h>

/* The data is followed by a zero byte. Also reads pipes. */
Bytes file_read(Arena *arena, const char *path);
/* Writes a temporary name and renames it, so that `path` is either as it was or complete. */
void file_write(Arena *arena, const char *path, const void *data, size_t size);
/* The same a piece at a time: fill(scratch, draft, context) gives the contents to draft_add. If it
 * fails, nothing is left behind. */
typedef struct Draft Draft;
void file_write_with(Arena *arena, const char *path, void (*fill)(Arena *, Draft *, void *),
                     void *context);
void draft_add(Draft *draft, const void *data, size_t size);
/* In place of draft_add, for a writer that goes back. A pipe gets the contents at the end. */
void draft_put(Draft *draft, int64_t offset, const void *data, size_t size);

/* Removes the temporary files that killed processes left beside `path`, as writing it does. */
void file_sweep_drafts(const char *path);

/* From the root, without following links. */
char *path_absolute(Arena *arena, const char *path);

/* Writes everything to a descriptor and closes it, without failing. Returns 0 or an errno. */
int file_write_and_close(int file, const char *data, size_t size, bool sync);

#endif
