/* The command line. */
#ifndef TAPER_CLI_ARGUMENTS_H
#define TAPER_CLI_ARGUMENTS_H

#include "taper.h"

#include <stdbool.h>

enum { STATUS_SUCCESS, STATUS_FAILURE, STATUS_USAGE };
enum { MESSAGE_BYTES = 8192 };

typedef struct {
    const taper_workflow *workflow; /* or NULL */
    const char *model;
    taper_options *options;
    bool json, quiet, help, version, list;
    char problem[MESSAGE_BYTES]; /* why the command fails; safe to print */
} Arguments;

/* `words` end with NULL. Returns an exit status. After a failure it has still filled in the
 * workflow, if there is one. */
int arguments_parse(char **words, Arguments *arguments);

#endif
