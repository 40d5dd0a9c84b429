/* taper._native: taper.h's functions, with handles as capsules and failures as exceptions.
 * _native.pyi has their signatures. Whatever may take long runs without the GIL, and it is the
 * caller that keeps a handle that changes to one thread. */
#include "calls.h"
#include "tensors.h"
#include "workflows.h"

/* Its first argument is the module, which none of them needs. */
#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *arguments)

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

HANDLE(model)
HANDLE(options)
HANDLE(program)
HANDLE(instance)

FUNCTION(model_load) {
    const char *path, *name;
    taper_model *model;
    taper_status status;
    if (!PyArg_ParseTuple(arguments, "yz", &path, &name))
        return NULL;
    WITHOUT_GIL(status = taper_model_load_named(path, name, &model));
    return wrap_model(status, model);
}

FUNCTION(model_load_all) {
    const char *path;
    taper_model *model;
    taper_status status;
    if (!PyArg_ParseTuple(arguments, "y", &path))
        return NULL;
    WITHOUT_GIL(status = taper_model_load_all(path, &model));
    return wrap_model(status, model);
}

static void release_owner(PyObject *capsule) {
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

/* Its capsule keeps that of the whole model alive. */
static PyObject *wrap_method(const taper_model *method, PyObject *owner) {
    PyObject *capsule = PyCapsule_New((void *)method, "taper_model", release_owner);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(owner));
    return capsule;
}

FUNCTION(model_methods) {
    PyObject *owner;
    taper_model *model;
    if (!PyArg_ParseTuple(arguments, "O", &owner) || !to_model(owner, &model))
        return NULL;
    PyObject *methods = PyList_New(0);
    const taper_model *method;
    for (int i = 0; methods && (method = taper_model_method(model, i)); i++)
        append(&methods,
               Py_BuildValue("NN", as_text(taper_model_name(method)), wrap_method(method, owner)));
    return methods;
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

FUNCTION(model_has_state) {
    taper_model *model;
    if (!PyArg_ParseTuple(arguments, "O&", to_model, &model))
        return NULL;
    return PyBool_FromLong(taper_model_has_state(model));
}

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
    int adds;
    if (!PyArg_ParseTuple(arguments, "O&syp", to_options, &options, &name, &value, &adds))
        return NULL;
    return none_or_failure((adds ? taper_options_add : taper_options_set)(options, name, value));
}

FUNCTION(options_check) {
    taper_options *options;
    const char *reader;
    if (!PyArg_ParseTuple(arguments, "O&s", to_options, &options, &reader))
        return NULL;
    return none_or_failure(taper_options_check(options, reader));
}

FUNCTION(options_of) {
    const char *reader;
    if (!PyArg_ParseTuple(arguments, "s", &reader))
        return NULL;
    PyObject *rows = PyList_New(0);
    const taper_option *row;
    for (int i = 0; rows && (row = taper_option_at(reader, i)); i++)
        if (row->name)
            append(&rows, Py_BuildValue("szszss", row->name, row->flag, row->kind,
                                        row->default_value, row->placeholder, row->help));
    return rows;
}

FUNCTION(workflow_names) {
    if (!PyArg_ParseTuple(arguments, ""))
        return NULL;
    PyObject *names = PyList_New(0);
    for (int i = 0; names && taper_workflow_at(i); i++)
        append(&names, as_text(taper_workflow_at(i)->name));
    return names;
}

FUNCTION(workflow_run) {
    int index;
    const char *model;
    Py_ssize_t length;
    taper_options *options;
    PyObject *data, *listener;
    if (!PyArg_ParseTuple(arguments, "iz#O&O!O", &index, &model, &length, to_options, &options,
                          &PyList_Type, &data, &listener))
        return NULL;
    if (!taper_workflow_at(index) || (model && strlen(model) != (size_t)length))
        return PyErr_Format(PyExc_ValueError, "no such workflow, or a null byte in the path");
    return run_workflow(taper_workflow_at(index), model, options, data, listener);
}

FUNCTION(ranks_join) {
    int rank, count;
    taper_status status;
    if (!PyArg_ParseTuple(arguments, ""))
        return NULL;
    WITHOUT_GIL(status = taper_ranks_join(&rank, &count));
    return status == TAPER_OK ? Py_BuildValue("ii", rank, count) : raise_failure(status);
}

FUNCTION(program_create) {
    taper_model *model;
    taper_options *options;
    taper_program *program;
    taper_status status;
    if (!PyArg_ParseTuple(arguments, "O&O&", to_model, &model, to_options, &options))
        return NULL;
    WITHOUT_GIL(status = taper_program_create(model, options, &program));
    return wrap_program(status, program);
}

FUNCTION(program_notes) {
    taper_program *program;
    if (!PyArg_ParseTuple(arguments, "O&", to_program, &program))
        return NULL;
    PyObject *notes = PyList_New(0);
    for (int i = 0; notes && i < taper_program_note_count(program); i++)
        append(&notes, as_text(taper_program_note(program, i)));
    return notes;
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

FUNCTION(instance_select) {
    taper_instance *instance;
    const char *method;
    if (!PyArg_ParseTuple(arguments, "O&s", to_instance, &instance, &method))
        return NULL;
    return none_or_failure(taper_instance_select(instance, method));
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

/* None if every output has the shape that it was given. */
static PyObject *result_shapes(const taper_instance *instance, const Tensors *outputs) {
    bool shrinks = false;
    for (int i = 0; i < outputs->count; i++)
        for (int axis = 0; axis < outputs->items[i].ndim; axis++)
            shrinks |=
                taper_instance_result_shape(instance, i)[axis] != outputs->items[i].shape[axis];
    if (!shrinks)
        Py_RETURN_NONE;
    PyObject *shapes = PyList_New(0);
    for (int i = 0; shapes && i < outputs->count; i++)
        append(&shapes,
               shape_as_tuple(outputs->items[i].ndim, taper_instance_result_shape(instance, i)));
    return shapes;
}

FUNCTION(instance_run) {
    taper_instance *instance;
    PyObject *input_list, *output_list, *given_stream, *result = NULL;
    Tensors inputs, outputs;
    if (!PyArg_ParseTuple(arguments, "O&OOO", to_instance, &instance, &input_list, &output_list,
                          &given_stream))
        return NULL;
    bool enqueues = given_stream != Py_None;
    void *stream = enqueues ? PyLong_AsVoidPtr(given_stream) : NULL;
    if (PyErr_Occurred() || !tensors_borrow(input_list, &inputs))
        return NULL;
    if (tensors_borrow(output_list, &outputs)) {
        taper_status status;
        WITHOUT_GIL(status = enqueues ? taper_instance_enqueue(instance, inputs.items, inputs.count,
                                                               outputs.items, outputs.count, stream)
                                      : taper_instance_run(instance, inputs.items, inputs.count,
                                                           outputs.items, outputs.count));
        result = status == TAPER_OK ? result_shapes(instance, &outputs) : raise_failure(status);
        tensors_release(&outputs);
    }
    tensors_release(&inputs);
    return result;
}

FUNCTION(instance_wait) {
    taper_instance *instance;
    taper_status status;
    if (!PyArg_ParseTuple(arguments, "O&", to_instance, &instance))
        return NULL;
    WITHOUT_GIL(status = taper_instance_wait(instance));
    return none_or_failure(status);
}

FUNCTION(tensor_disowned) {
    PyObject *capsule;
    return PyArg_ParseTuple(arguments, "O", &capsule) ? capsule_without_owner(capsule) : NULL;
}

FUNCTION(instance_reset) {
    taper_instance *instance;
    taper_status status;
    if (!PyArg_ParseTuple(arguments, "O&", to_instance, &instance))
        return NULL;
    WITHOUT_GIL(status = taper_instance_reset(instance));
    return none_or_failure(status);
}

#define METHOD(name) \
    { #name, name, METH_VARARGS, NULL }
static PyMethodDef methods[] = {
    METHOD(model_load),      METHOD(model_load_all),  METHOD(model_methods),
    METHOD(model_inputs),    METHOD(model_outputs),   METHOD(model_constants),
    METHOD(model_has_state), METHOD(options_create),  METHOD(options_set),
    METHOD(options_check),   METHOD(options_of),      METHOD(workflow_names),
    METHOD(workflow_run),    METHOD(ranks_join),      METHOD(program_create),
    METHOD(program_notes),   METHOD(instance_create), METHOD(instance_select),
    METHOD(instance_bind),   METHOD(instance_run),    METHOD(instance_reset),
    METHOD(instance_wait),   METHOD(tensor_disowned), {0},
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
