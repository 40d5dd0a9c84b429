/* --help, in pieces from which the manual page and the shells' completions are made too. Each takes
 * NULL for the command before any workflow is named. */
#ifndef TAPER_CLI_HELP_H
#define TAPER_CLI_HELP_H

#include "taper.h"

#include <stdio.h>

enum { HELP_LINE_BYTES = 160 };

/* Its options that have flags; NULL past the last. */
const taper_option *flag_at(const taper_workflow *workflow, int index);
/* The o of -o, or 0. */
char flag_letter(const taper_option *option);

/* These two return `line`. The first ends with any default. */
const char *flag_about(char line[HELP_LINE_BYTES], const taper_option *option);
const char *help_synopsis(char line[HELP_LINE_BYTES], const taper_workflow *workflow);
/* What --help says between the usage and the options. */
void help_print_details(FILE *stream, const taper_workflow *workflow);
void help_print(FILE *stream, const taper_workflow *workflow);

#endif
