/* Private folders for work in progress, which a kill does not leave behind for ever. */
#ifndef TAPER_BASE_WORK_FOLDER_H
#define TAPER_BASE_WORK_FOLDER_H

#include "base/arena.h"

/* Makes parent/PREFIXxxxxxx, which goes away with the arena. Returns NULL, and sets errno, if it
 * cannot. */
const char *work_folder_create(Arena *arena, const char *parent, const char *prefix);
/* Removes those of this user's whose process has ended. */
void work_folders_sweep(Arena *arena, const char *parent, const char *prefix);

#endif
