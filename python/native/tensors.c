/* NumPy's arrays come through the buffer protocol, since before version 2.1 it does not export a
 * read-only array through DLPack. */
#include "tensors.h"

#include <string.h>

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "a buffer's shape serves as DLPack's");

static bool read_format(const Py_buffer *buffer, DLDataType *dtype) {
    static const struct {
        const char *letters; /* as in Python's struct module */
        uint8_t code;
    } kinds[] = {{"efd", kDLFloat}, {"bhilq", kDLInt}, {"BHILQ", kDLUInt}, {"?", TAPER_DL_BOOL}};
    const char *format = buffer->format + strspn(buffer->format, PY_LITTLE_ENDIAN ? "@=<" : "@=>");
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (strlen(format) == 1 && strchr(kinds[i].letters, format[0])) {
            *dtype = (DLDataType){kinds[i].code, (uint8_t)(8 * buffer->itemsize), 1};
            return true;
        }
    PyErr_Format(PyExc_TypeError,
                 "expected an array of real numbers or booleans, got the format '%.100s'", format);
    return false;
}

static bool borrow(PyObject *object, DLTensor *tensor, Py_buffer *buffer) {
    if (PyCapsule_CheckExact(object)) {
        /* The capsule is not consumed, so it goes on owning the tensor. */
        const DLManagedTensor *managed = PyCapsule_GetPointer(object, "dltensor");
        if (managed)
            *tensor = managed->dl_tensor;
        return managed != NULL;
    }
    if (PyObject_GetBuffer(object, buffer, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0)
        return false;
    *tensor = (DLTensor){.data = buffer->buf,
                         .device = {kDLCPU, 0},
                         .ndim = buffer->ndim,
                         .shape = (int64_t *)buffer->shape};
    return read_format(buffer, &tensor->dtype);
}

bool tensors_borrow(PyObject *list, Tensors *tensors) {
    Py_ssize_t count = PyList_Size(list);
    if (count < 0)
        return false;
    *tensors = (Tensors){.items = PyMem_Calloc((size_t)count, sizeof(DLTensor)),
                         .buffers = PyMem_Calloc((size_t)count, sizeof(Py_buffer))};
    bool borrowed = tensors->items && tensors->buffers;
    if (!borrowed)
        PyErr_NoMemory();
    for (int i = 0; borrowed && i < count; i++) {
        tensors->count++;
        borrowed = borrow(PyList_GetItem(list, i), &tensors->items[i], &tensors->buffers[i]);
    }
    if (!borrowed)
        tensors_release(tensors);
    return borrowed;
}

void tensors_release(Tensors *tensors) {
    for (int i = 0; i < tensors->count; i++)
        PyBuffer_Release(&tensors->buffers[i]);
    PyMem_Free(tensors->items);
    PyMem_Free(tensors->buffers);
    *tensors = (Tensors){0};
}

static void free_description(PyObject *capsule) {
    PyMem_Free(PyCapsule_GetPointer(capsule, "dltensor"));
}

PyObject *capsule_without_owner(PyObject *capsule) {
    const DLManagedTensor *owned = PyCapsule_GetPointer(capsule, "dltensor");
    if (!owned)
        return NULL;
    DLTensor tensor = owned->dl_tensor;
    size_t shape_bytes = (size_t)tensor.ndim * sizeof *tensor.shape;
    DLManagedTensor *copy = PyMem_Malloc(sizeof *copy + shape_bytes);
    if (!copy)
        return PyErr_NoMemory();
    tensor.shape = shape_bytes ? memcpy(copy + 1, tensor.shape, shape_bytes) : NULL;
    tensor.strides = NULL;
    *copy = (DLManagedTensor){.dl_tensor = tensor};
    PyObject *result = PyCapsule_New(copy, "dltensor", free_description);
    if (!result)
        PyMem_Free(copy);
    return result;
}

PyObject *shape_as_tuple(int rank, const int64_t *shape) {
    PyObject *tuple = PyTuple_New(rank);
    for (int axis = 0; tuple && axis < rank; axis++) {
        PyObject *extent = PyLong_FromLongLong(shape[axis]);
        if (!extent || PyTuple_SetItem(tuple, axis, extent) != 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}
