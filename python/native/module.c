/* taper._native: taper.h's functions, with handles as capsules and failures as exceptions.
 * _native.pyi has their signatures. Whatever may take long runs without the GIL, and it is the
 * caller that keeps a handle that changes to one thread. */
#include "tensors.h"

#include <string.h>

/* Its first argument is the module, which none of them needs. */
#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *arguments)

#define WITHOUT_GIL(statement) \
    do { \
        PyThreadState *thread = PyEval_SaveThread(); \
        statement; \
        PyEval_RestoreThread(thread); \
    } while (0)

static PyObject *as_text(const char *text) {
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

static PyObject *raise_failure(taper_status status) {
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

static PyObject *none_or_failure(taper_status status) {
    return status == TAPER_OK ? Py_NewRef(Py_None) : raise_failure(status);
}

/* Takes over `item`, which may be NULL. A failure clears the list. */
static void append(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) != 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

/* Defines wrap_KIND, which takes over the result of a call, and to_KIND, a converter for "O&". */
#define HANDLE(kind) \
    static void free_##kind(PyObject *capsule) { \
        taper_##kind##_free(PyCapsule_GetPointer(capsule, "taper_" #kind)); \
    } \
    static PyObject *wrap_##kind(taper_status status, taper_##kind *handle) { \
        if (status != TAPER_OK) \
            return raise_failure(status); \
        PyObject *capsule = PyCapsule_New(handle, "taper_" #kind, free_##kind); \
        if (!capsule) \
            taper_##kind##_free(handle); \
        return capsule; \
    } \
    static int to_##kind(PyObject *capsule, taper_##kind **handle) { \
        *handle = PyCapsule_GetPointer(capsule, "taper_" #kind); \
        return *handle != NULL; \
    }

/* Defines KIND_notes. */
#define NOTES(kind) \
    FUNCTION(kind##_notes) { \
        taper_##kind *handle; \
        if (!PyArg_ParseTuple(arguments, "O&", to_##kind, &handle)) \
            return NULL; \
        PyObject *notes = PyList_New(0); \
        for (int i = 0; notes && i < taper_##kind##_note_count(handle); i++) \
            append(&notes, as_text(taper_##kind##_note(handle, i))); \
        return notes; \
    }

/* Defines a function that makes a handle of one kind from one of another, and options. */
#define CREATE(name, from, kind) \
    FUNCTION(name) { \
        taper_##from *source; \
        taper_options *options; \
        taper_##kind *made; \
        taper_status status; \
        if (!PyArg_ParseTuple(arguments, "O&O&", to_##from, &source, to_options, &options)) \
            return NULL; \
        WITHOUT_GIL(status = taper_##name(source, options, &made)); \
        return wrap_##kind(status, made); \
    }

/* Defines KIND_ACTION, which takes a path. */
#define WITH_PATH(kind, action) \
    FUNCTION(kind##_##action) { \
        taper_##kind *handle; \
        const char *path; \
        taper_status status; \
        if (!PyArg_ParseTuple(arguments, "O&y", to_##kind, &handle, &path)) \
            return NULL; \
        WITHOUT_GIL(status = taper_##kind##_##action(handle, path)); \
        return none_or_failure(status); \
    }

HANDLE(model)
HANDLE(options)
HANDLE(program)
HANDLE(instance)
HANDLE(trainer)
HANDLE(quantizer)
CREATE(program_create, model, program)
CREATE(trainer_create, model, trainer)
CREATE(quantizer_create, model, quantizer)
CREATE(quantizer_train, quantizer, trainer)
NOTES(program)
NOTES(trainer)
NOTES(quantizer)
WITH_PATH(trainer, save)
WITH_PATH(trainer, checkpoint)
WITH_PATH(trainer, resume)
WITH_PATH(quantizer, save)

FUNCTION(check_save_path) {
    const char *path;
    return PyArg_ParseTuple(arguments, "y", &path) ? none_or_failure(taper_check_save_path(path))
                                                   : NULL;
}

FUNCTION(model_load) {
    const char *path, *name;
    taper_model *model;
    taper_status status;
    if (!PyArg_ParseTuple(arguments, "yz", &path, &name))
        return NULL;
    WITHOUT_GIL(status = taper_model_load_named(path, name, &model));
    return wrap_model(status, model);
}

static PyObject *describe_ports(const taper_model *model,
                                const taper_port *(*port_at)(const taper_model *, int)) {
    PyObject *ports = PyList_New(0);
    const taper_port *port;
    for (int i = 0; ports && (port = port_at(model, i)); i++)
        append(&ports,
               Py_BuildValue("NiiNi", as_text(port->name), port->dtype.code, port->dtype.bits,
                             shape_as_tuple(port->ndim, port->shape), port->is_written));
    return ports;
}

FUNCTION(model_inputs) {
    taper_model *model;
    if (!PyArg_ParseTuple(arguments, "O&", to_model, &model))
        return NULL;
    return describe_ports(model, taper_model_input);
}

FUNCTION(model_outputs) {
    taper_model *model;
    if (!PyArg_ParseTuple(arguments, "O&", to_model, &model))
        return NULL;
    return describe_ports(model, taper_model_output);
}

/* Defines model_QUESTION, which gives a bool. */
#define ASK(question) \
    FUNCTION(model_##question) { \
        taper_model *model; \
        if (!PyArg_ParseTuple(arguments, "O&", to_model, &model)) \
            return NULL; \
        return PyBool_FromLong(taper_model_##question(model)); \
    }

ASK(has_state)
ASK(carries_state)

FUNCTION(model_constants) {
    taper_model *model;
    if (!PyArg_ParseTuple(arguments, "O&", to_model, &model))
        return NULL;
    PyObject *constants = PyList_New(0);
    const taper_constant *constant;
    for (int i = 0; constants && (constant = taper_model_constant(model, i)); i++)
        append(&constants, Py_BuildValue("NiN", as_text(constant->name), constant->position,
                                         as_text(constant->value)));
    return constants;
}

FUNCTION(options_create) {
    taper_options *options;
    if (!PyArg_ParseTuple(arguments, ""))
        return NULL;
    taper_status status = taper_options_create(&options);
    return wrap_options(status, options);
}

FUNCTION(options_set) {
    taper_options *options;
    const char *name, *value;
    if (!PyArg_ParseTuple(arguments, "O&sy", to_options, &options, &name, &value))
        return NULL;
    return none_or_failure(taper_options_set(options, name, value));
}

FUNCTION(instance_create) {
    taper_program *program;
    taper_instance *instance;
    taper_status status;
    if (!PyArg_ParseTuple(arguments, "O&", to_program, &program))
        return NULL;
    WITHOUT_GIL(status = taper_instance_create(program, &instance));
    return wrap_instance(status, instance);
}

/* It keeps the GIL: binding is quick, and getting the GIL back from a busy thread is not. */
static PyObject *output_shapes(taper_instance *instance, const Tensors *inputs, int count) {
    DLTensor *outputs = PyMem_Calloc((size_t)count, sizeof *outputs);
    if (!outputs)
        return PyErr_NoMemory();
    taper_status status =
        taper_instance_bind(instance, inputs->items, inputs->count, outputs, count);
    PyObject *shapes = status == TAPER_OK ? PyList_New(0) : raise_failure(status);
    for (int i = 0; shapes && i < count; i++)
        append(&shapes, shape_as_tuple(outputs[i].ndim, outputs[i].shape));
    PyMem_Free(outputs);
    return shapes;
}

FUNCTION(instance_bind) {
    taper_instance *instance;
    PyObject *list;
    int output_count;
    Tensors inputs;
    if (!PyArg_ParseTuple(arguments, "O&Oi", to_instance, &instance, &list, &output_count) ||
        !tensors_borrow(list, &inputs))
        return NULL;
    PyObject *shapes = output_shapes(instance, &inputs, output_count);
    tensors_release(&inputs);
    return shapes;
}

FUNCTION(instance_run) {
    taper_instance *instance;
    PyObject *input_list, *output_list, *result = NULL;
    Tensors inputs, outputs;
    if (!PyArg_ParseTuple(arguments, "O&OO", to_instance, &instance, &input_list, &output_list) ||
        !tensors_borrow(input_list, &inputs))
        return NULL;
    if (tensors_borrow(output_list, &outputs)) {
        taper_status status;
        WITHOUT_GIL(status = taper_instance_run(instance, inputs.items, inputs.count, outputs.items,
                                                outputs.count));
        result = none_or_failure(status);
        tensors_release(&outputs);
    }
    tensors_release(&inputs);
    return result;
}

FUNCTION(instance_reset) {
    taper_instance *instance;
    taper_status status;
    if (!PyArg_ParseTuple(arguments, "O&", to_instance, &instance))
        return NULL;
    WITHOUT_GIL(status = taper_instance_reset(instance));
    return none_or_failure(status);
}

FUNCTION(trainer_step) {
    taper_trainer *trainer;
    PyObject *list;
    double rate, loss = 0;
    Tensors batch; /* the inputs, then the labels */
    taper_status status;
    if (!PyArg_ParseTuple(arguments, "O&Od", to_trainer, &trainer, &list, &rate) ||
        !tensors_borrow(list, &batch))
        return NULL;
    const DLTensor *labels = batch.count ? &batch.items[batch.count - 1] : NULL;
    WITHOUT_GIL(status =
                    taper_trainer_step(trainer, batch.items, batch.count - 1, labels, rate, &loss));
    PyObject *result = status == TAPER_OK ? PyFloat_FromDouble(loss) : raise_failure(status);
    tensors_release(&batch);
    return result;
}

FUNCTION(trainer_prepare) {
    taper_trainer *trainer;
    PyObject *list;
    Tensors batch;
    taper_status status;
    if (!PyArg_ParseTuple(arguments, "O&O", to_trainer, &trainer, &list) ||
        !tensors_borrow(list, &batch))
        return NULL;
    const DLTensor *labels = batch.count ? &batch.items[batch.count - 1] : NULL;
    WITHOUT_GIL(status = taper_trainer_prepare(trainer, batch.items, batch.count - 1, labels));
    PyObject *result = none_or_failure(status);
    tensors_release(&batch);
    return result;
}

FUNCTION(quantizer_calibrate) {
    taper_quantizer *quantizer;
    PyObject *list;
    Tensors inputs;
    taper_status status;
    if (!PyArg_ParseTuple(arguments, "O&O", to_quantizer, &quantizer, &list) ||
        !tensors_borrow(list, &inputs))
        return NULL;
    WITHOUT_GIL(status = taper_quantizer_calibrate(quantizer, inputs.items, inputs.count));
    PyObject *result = none_or_failure(status);
    tensors_release(&inputs);
    return result;
}

FUNCTION(quantizer_validate) {
    taper_quantizer *quantizer;
    PyObject *list;
    int has_labels;
    Tensors batch; /* the inputs, then any labels */
    taper_status status;
    if (!PyArg_ParseTuple(arguments, "O&Op", to_quantizer, &quantizer, &list, &has_labels) ||
        !tensors_borrow(list, &batch))
        return NULL;
    const DLTensor *labels = has_labels && batch.count ? &batch.items[batch.count - 1] : NULL;
    WITHOUT_GIL(status = taper_quantizer_validate(quantizer, batch.items, batch.count - has_labels,
                                                  labels));
    PyObject *result = none_or_failure(status);
    tensors_release(&batch);
    return result;
}

#define METHOD(name) \
    { #name, name, METH_VARARGS, NULL }
static PyMethodDef methods[] = {
    METHOD(model_load),
    METHOD(model_inputs),
    METHOD(model_outputs),
    METHOD(model_constants),
    METHOD(model_has_state),
    METHOD(model_carries_state),
    METHOD(options_create),
    METHOD(options_set),
    METHOD(program_create),
    METHOD(program_notes),
    METHOD(instance_create),
    METHOD(instance_bind),
    METHOD(instance_run),
    METHOD(instance_reset),
    METHOD(trainer_create),
    METHOD(trainer_step),
    METHOD(trainer_prepare),
    METHOD(trainer_save),
    METHOD(trainer_checkpoint),
    METHOD(trainer_resume),
    METHOD(check_save_path),
    METHOD(trainer_notes),
    METHOD(quantizer_create),
    METHOD(quantizer_calibrate),
    METHOD(quantizer_validate),
    METHOD(quantizer_train),
    METHOD(quantizer_save),
    METHOD(quantizer_notes),
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "taper._native",
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void);
PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "version", taper_version()) != 0)
        Py_CLEAR(module);
    return module;
}
