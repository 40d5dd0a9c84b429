/* Python's arrays as DLPack tensors that borrow their memory. */
#ifndef TAPER_PYTHON_TENSORS_H
#define TAPER_PYTHON_TENSORS_H

#include <Python.h>
#include <stdbool.h>
#include <taper.h>

typedef struct {
    int count;
    DLTensor *items;
    Py_buffer *buffers; /* for each item; zero for one that came as a capsule */
} Tensors;

/* Each item of `list` is a DLPack capsule or has a C-contiguous buffer, and the list must not
 * change until the release. False comes with an exception, and leaves nothing to release. */
bool tensors_borrow(PyObject *list, Tensors *tensors);
void tensors_release(Tensors *tensors);

/* A new DLPack capsule of the same dense tensor, which does not keep that memory alive. */
PyObject *capsule_without_owner(PyObject *capsule);

/* A new tuple of integers, or NULL with an exception. */
PyObject *shape_as_tuple(int rank, const int64_t *shape);

#endif
