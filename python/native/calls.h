/* What every call of the library needs. */
#ifndef TAPER_PYTHON_CALLS_H
#define TAPER_PYTHON_CALLS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>
#include <taper.h>

#define WITHOUT_GIL(statement) \
    do { \
        PyThreadState *thread = PyEval_SaveThread(); \
        statement; \
        PyEval_RestoreThread(thread); \
    } while (0)

PyObject *as_text(const char *text);
/* Raises the library's last error, and returns NULL. */
PyObject *raise_failure(taper_status status);

#endif
