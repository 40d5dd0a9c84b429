#include "calls.h"

PyObject *as_text(const char *text) {
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

PyObject *raise_failure(taper_status status) {
    PyObject *message = as_text(taper_last_error()), *errors = NULL, *kind = NULL;
    /* Ctrl-C also kills the C compiler, and must not pass for that compiler's failure. */
    if (message && PyErr_CheckSignals() == 0)
        errors = PyImport_ImportModule("taper._errors");
    if (errors)
        kind = PyObject_GetAttrString(errors, status == TAPER_ERROR_UNSUPPORTED ? "UnsupportedError"
                                                                                : "Error");
    if (kind)
        PyErr_SetObject(kind, message);
    Py_XDECREF(kind);
    Py_XDECREF(errors);
    Py_XDECREF(message);
    return NULL;
}
