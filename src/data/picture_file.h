/* What can be told of a picture's file without decoding it. */
#ifndef TAPER_DATA_PICTURE_FILE_H
#define TAPER_DATA_PICTURE_FILE_H

#include "base/arena.h"

#include <stdbool.h>

/* Whether the name's ending is that of a format which taper reads; or of one which it does not. */
bool names_a_picture(const char *name);
bool names_a_foreign_picture(const char *name);
/* Whether its first bytes are those of a format which taper reads. False if it cannot be opened. */
bool file_holds_a_picture(const char *path);

/* Fails as decoding would, if the file is no picture or is cut short. Only a file whose two ends
 * are not those of a whole picture is read through. TIFF and Netpbm have no end to look at. */
void picture_file_check(Arena *arena, const char *path);

#endif
