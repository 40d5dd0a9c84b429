/* What `taper inspect` says of a model when no stage is asked for. */
#ifndef TAPER_WORKFLOW_OVERVIEW_H
#define TAPER_WORKFLOW_OVERVIEW_H

#include "workflow/job.h"

/* The model may have unsupported operators. */
void overview_report(Job *job, const Model *model);

#endif
