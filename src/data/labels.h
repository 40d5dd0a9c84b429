/* The names of a classifier's classes: a text file with one on each line. */
#ifndef TAPER_DATA_LABELS_H
#define TAPER_DATA_LABELS_H

#include "base/file.h"

/* Gives `classes` names in UTF-8, and rejects a file that has another number of them. Takes UTF-8,
 * UTF-16 and UTF-32 with a byte order mark, and any line ending. Space around a name is dropped,
 * and so are blank lines, unless they stand for classes without a name. */
const char **labels_parse(Arena *arena, Bytes bytes, int64_t classes);

#endif
