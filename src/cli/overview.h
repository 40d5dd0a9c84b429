/* What `taper inspect` says of a model when no stage is asked for. */
#ifndef TAPER_CLI_OVERVIEW_H
#define TAPER_CLI_OVERVIEW_H

#include "cli/job.h"

/* The model may have unsupported operators. */
void overview_report(Job *job, const Model *model);

#endif
