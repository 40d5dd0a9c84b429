/* A zip file that stays open as long as its arena. Any thread may read its storages. */
#ifndef TAPER_PT2_ARCHIVE_H
#define TAPER_PT2_ARCHIVE_H

#include "base/file.h"
#include "base/json.h"
#include "graph/weight.h"
#include "pt2/damaged.h"

typedef struct Archive Archive;

/* NULL, with *problem set, if the file is not a sound zip. */
Archive *archive_open(Arena *arena, const char *path, const char **problem);
/* A member that is itself a zip. */
Archive *archive_open_member(Archive *outer, const char *name);

/* The whole name of the first member that ends with `suffix`, or NULL. */
const char *archive_find_suffix(const Archive *archive, const char *suffix);
/* Looks for `name` at the top and under any one folder. If it is there, later names are taken
 * from that folder. */
bool archive_enter(Archive *archive, const char *name);

/* As a Model has it. */
const char *archive_stamp(const Archive *archive);

void archive_require_little_endian(Archive *archive);

typedef LIST(const char *) MemberNames;
/* The files whose names begin with `prefix`. */
MemberNames archive_list(Arena *arena, const Archive *archive, const char *prefix);
bool archive_has(Archive *archive, const char *name);
Bytes archive_read(Arena *arena, Archive *archive, const char *name);
Json *archive_read_json(Arena *arena, Archive *archive, const char *name);
/* The same storage for the same member. Failures to read it name the weight first given. */
const Storage *archive_storage(Archive *archive, const char *name, const char *weight);

#endif
