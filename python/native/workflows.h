/* A workflow whose data and listener are Python's. */
#ifndef TAPER_PYTHON_WORKFLOWS_H
#define TAPER_PYTHON_WORKFLOWS_H

#include "calls.h"

/* As _native.pyi describes workflow_run. `options` are of no further use afterwards. */
PyObject *run_workflow(const taper_workflow *workflow, const char *model, taper_options *options,
                       PyObject *data, PyObject *listener);

#endif
