/* Files for tests, in folders that go away with the arena. */
#ifndef TAPER_TESTS_FILES_H
#define TAPER_TESTS_FILES_H

#include "support/support.h"

char *temporary_folder(Arena *arena);
/* Writes folder/name, making the folders in `name`, and returns its path. */
char *put_file(Arena *arena, const char *folder, const char *name, const char *text);

typedef LIST(const char *) Paths;
/* The paths that match folder/pattern, sorted. */
Paths find_files(Arena *arena, const char *folder, const char *pattern);

/* Sets a variable, or unsets it for NULL, until the arena is freed. */
void set_variable(Arena *arena, const char *name, const char *value);

/* Runs body(argument) in a forked process, whose status is 0 unless the body fails. */
int start_process(void (*body)(void *), void *argument);
int await_process(int process);

#endif
