/* Checks of the files that a job is going to write, made before it spends any time. */
#ifndef TAPER_WORKFLOW_OUTPUTS_H
#define TAPER_WORKFLOW_OUTPUTS_H

#include "base/arena.h"

#include <stdbool.h>

/* Either may be NULL. `flag` is the one that named the output. */
void refuse_to_overwrite(const char *flag, const char *output, const char *source);
/* The same for two outputs, which need not exist yet. */
void refuse_same_output(Arena *arena, const char *first, const char *second);
/* Fails unless a file of that size could be written there now. It changes nothing. */
void require_room(Arena *arena, const char *path, int64_t bytes);
/* Whether the path is a device or a pipe. */
bool is_special_file(const char *path);

#endif
