#include "workflows.h"

#include "tensors.h"

enum { MOST_FEEDS = 3 }; /* data, val and example */

typedef struct {
    PyThreadState *thread; /* while the library has the turn */
    PyObject *listener;
    PyObject *type, *value, *traceback; /* the first exception of a callback */
    bool keeps_work;
} Run;

/* The arrays of one option, or the batch in hand. */
typedef struct {
    Run *run;
    PyObject *batches, *held;
    Tensors tensors;
    const char **names;
} Feed;

static void let_go(Feed *feed) {
    tensors_release(&feed->tensors);
    PyMem_Free((void *)feed->names);
    feed->names = NULL;
    Py_CLEAR(feed->held);
}

/* `pair` is a list of names and one of arrays. */
static bool hold(Feed *feed, PyObject *pair, taper_arrays *arrays) {
    PyObject *names, *list;
    feed->held = Py_NewRef(pair);
    if (!PyArg_ParseTuple(pair, "OO", &names, &list) || !tensors_borrow(list, &feed->tensors))
        return false;
    int count = feed->tensors.count;
    feed->names = (const char **)PyMem_Calloc((size_t)count, sizeof(char *));
    if (!feed->names)
        return PyErr_NoMemory();
    for (int i = 0; i < count; i++) {
        PyObject *name = PyList_GetItem(names, i);
        feed->names[i] = name ? PyBytes_AsString(name) : NULL;
        if (!feed->names[i])
            return false;
    }
    *arrays = (taper_arrays){count, feed->tensors.items, feed->names};
    return true;
}

/* A callback runs Python between these two. After an exception it is not called again. */
static bool enter(Run *run) {
    if (!run->type)
        PyEval_RestoreThread(run->thread);
    return !run->type;
}

static bool leave(Run *run, PyObject *result) {
    PyErr_Fetch(&run->type, &run->value, &run->traceback);
    Py_XDECREF(result);
    run->thread = PyEval_SaveThread();
    return !run->type;
}

static int start_epoch(void *context, int64_t epoch) {
    Feed *feed = context;
    if (!enter(feed->run))
        return -1;
    PyObject *result = PyObject_CallMethod(feed->batches, "start", "L", (long long)epoch);
    return leave(feed->run, result) ? 0 : -1;
}

static int next_batch(void *context, taper_arrays *batch) {
    Feed *feed = context;
    if (!enter(feed->run))
        return -1;
    let_go(feed);
    PyObject *pair = PyObject_CallMethod(feed->batches, "next", NULL);
    bool has_one = pair && pair != Py_None && hold(feed, pair, batch);
    return leave(feed->run, pair) ? has_one : -1;
}

static int hear(void *context, const taper_event *event) {
    Run *run = context;
    run->keeps_work |= event->keeps_work != 0;
    if (enter(run) &&
        leave(run, PyObject_CallFunction(run->listener, "iNzLLd", event->kind, as_text(event->text),
                                         event->phase, (long long)event->done,
                                         (long long)event->total, event->loss)))
        return TAPER_GO_ON;
    return run->keeps_work ? TAPER_STOP : TAPER_ABANDON;
}

static bool give(Feed *feed, taper_options *options, PyObject *entry) {
    const char *name;
    PyObject *source;
    long long count = -1;
    int repeats = 0;
    if (!PyArg_ParseTuple(entry, "sO|Lp", &name, &source, &count, &repeats))
        return false;
    taper_arrays arrays;
    if (count < 0 && !hold(feed, source, &arrays))
        return false;
    feed->batches = source;
    taper_batches batches = {feed, count, repeats ? start_epoch : NULL, next_batch};
    taper_status status = count < 0 ? taper_options_set_arrays(options, name, &arrays)
                                    : taper_options_set_batches(options, name, &batches);
    return status == TAPER_OK || raise_failure(status);
}

/* The library's message says where its work is kept. */
static PyObject *raise_again(Run *run, taper_status status) {
    PyErr_NormalizeException(&run->type, &run->value, &run->traceback);
    if (status != TAPER_OK && run->keeps_work)
        Py_XDECREF(PyObject_CallMethod(run->value, "add_note", "N", as_text(taper_last_error())));
    PyErr_Restore(run->type, run->value, run->traceback);
    return NULL;
}

static PyObject *carry_out(Run *run, const taper_workflow *workflow, const char *model,
                           taper_options *options) {
    taper_report *report = NULL;
    taper_status status = taper_options_set_listener(options, hear, run);
    run->thread = PyEval_SaveThread();
    if (status == TAPER_OK)
        status = workflow->function(model, options, &report);
    PyEval_RestoreThread(run->thread);
    PyObject *result = run->type ? raise_again(run, status)
                       : !report ? raise_failure(status)
                                 : Py_BuildValue("NNN", as_text(report->text),
                                                 as_text(report->json), as_text(report->html));
    taper_report_free(report);
    return result;
}

PyObject *run_workflow(const taper_workflow *workflow, const char *model, taper_options *options,
                       PyObject *data, PyObject *listener) {
    Run run = {.listener = listener};
    Feed feeds[MOST_FEEDS] = {0};
    Py_ssize_t count = PyList_Size(data);
    bool is_ready = count <= MOST_FEEDS || PyErr_Format(PyExc_ValueError, "too much data");
    for (Py_ssize_t i = 0; is_ready && i < count; i++) {
        feeds[i].run = &run;
        is_ready = give(&feeds[i], options, PyList_GetItem(data, i));
    }
    PyObject *result = is_ready ? carry_out(&run, workflow, model, options) : NULL;
    for (int i = 0; i < MOST_FEEDS; i++)
        let_go(&feeds[i]);
    return result;
}
