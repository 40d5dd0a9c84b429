/* The stand-in's modules, streams, graphs and events. */
#include "stand_in/calls.h"

#include "base/clock.h"
#include "device/vendor/cuda_launch.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_PARAMETERS = 512, NAME_BYTES = 128 };

typedef struct Function {
    Emulated *module;
    const EmulatedKernel *kernel;
    char name[NAME_BYTES];
    PretendGpu *gpu;
    unsigned most_shared_bytes;
    struct Function *next;
} Function;

typedef struct {
    void *library;
    Function *functions;
} Module;

typedef struct {
    enum { UNRECORDED, WAITING, REACHED } state;
    double seconds;
    bool is_untimed;
    int64_t latest; /* the number of its latest record */
} Time;

typedef struct Work {
    enum { UPLOAD, DOWNLOAD, COPY, LAUNCH, RECORD, WAIT, ERRAND } kind;
    void *to; /* or the event */
    const void *from;
    size_t bytes;
    const Function *function;
    GridShape shape;
    int64_t record; /* that it is, or waits for */
    bool (*attempt_it)(const void *);
    struct Work *next;
    long long arguments[]; /* of which there are `bytes` */
} Work;

/* A stream's, a graph's or an executable graph's. */
typedef struct {
    Work *first, *last;
} WorkList;

typedef struct Stream {
    WorkList waiting, *capture;
    bool capture_is_broken;
    PretendGpu *gpu;
    struct Stream *next;
} Stream;

static Stream *streams;
static Stream default_stream; /* of whichever GPU used it last */
static int64_t records;
static _Thread_local bool is_capturing;

bool thread_is_capturing(void) {
    return is_capturing;
}

static void *make_object(size_t bytes) {
    stand_in_control.objects++;
    return must_allocate(bytes);
}

static StreamStatus free_object(void *object) {
    stand_in_control.objects--;
    free(object);
    return SUCCESS;
}

static void append(WorkList *list, const Work *work, const long long *arguments) {
    size_t bytes = work->kind == LAUNCH || work->kind == ERRAND ? work->bytes : 0;
    Work *copy = memcpy(must_allocate(sizeof *work + bytes), work, sizeof *work);
    if (arguments)
        memcpy(copy->arguments, arguments, bytes);
    copy->next = NULL;
    *(list->last ? &list->last->next : &list->first) = copy;
    list->last = copy;
}

static void append_all(WorkList *list, const WorkList *more) {
    for (const Work *work = more->first; work; work = work->next)
        append(list, work, work->arguments);
}

static void clear(WorkList *list) {
    for (Work *work = list->first, *next; work; work = next) {
        next = work->next;
        free(work);
    }
    *list = (WorkList){0};
}

static Stream *stream_of(StreamHandle handle) {
    if (!handle)
        default_stream.gpu = current_gpu();
    return handle ? handle : &default_stream;
}

static StreamStatus enqueue(StreamHandle handle, const Work *work, const long long *arguments) {
    Stream *stream = stream_of(handle);
    if (stream->gpu != current_gpu())
        return complain(INVALID_CONTEXT, "a stream is used while another GPU is current");
    if (stream->capture && stream->capture->first && stand_in_control.captures_to_break &&
        !stream->capture_is_broken) {
        stand_in_control.captures_to_break--;
        stream->capture_is_broken = true;
    }
    if (stream->capture_is_broken)
        return CAPTURE_INVALIDATED;
    append(stream->capture ? stream->capture : &stream->waiting, work, arguments);
    return SUCCESS;
}

StreamStatus enqueue_errand(StreamHandle stream, bool (*attempt_it)(const void *),
                            const void *argument, size_t bytes) {
    return enqueue(stream, &(Work){ERRAND, .bytes = bytes, .attempt_it = attempt_it}, argument);
}

/* Addresses are checked only now, since a graph may outlive its memory. */
static int run_kernel(const Work *work) {
    const Function *function = work->function;
    const char *signature = function->kernel->signature;
    long long arguments[MOST_PARAMETERS];
    memcpy(arguments, work->arguments, work->bytes);
    for (int i = 0; signature[i]; i++) {
        void *pointer;
        memcpy(&pointer, &arguments[i], sizeof pointer);
        if (signature[i] == 'p' && pointer &&
            !(arguments[i] = (intptr_t)memory_resolve(pointer, 0)))
            return complain(ILLEGAL_ADDRESS, "argument %d of %s is not device memory", i,
                            function->name);
    }
    stand_in_control.kernels_run++;
    stand_in_log("kernel %s blocks %u threads %u\n", function->name, work->shape.blocks,
                 work->shape.threads);
    return grid_run(&(Grid){function->module, function->kernel, function->name,
                            function->gpu->wave_width, work->shape, arguments});
}

static bool reach(int64_t record, bool waits);

static int perform(const Work *work) {
    if (work->kind == LAUNCH)
        return run_kernel(work);
    if (work->kind == RECORD) {
        Time *time = work->to;
        time->state = REACHED;
        time->seconds = clock_seconds();
        return SUCCESS;
    }
    if (work->kind == WAIT)
        reach(work->record, true);
    if (work->kind == WAIT || work->kind == ERRAND)
        return SUCCESS;
    void *to = work->kind == DOWNLOAD ? work->to : memory_resolve(work->to, work->bytes);
    const void *from = work->kind == UPLOAD ? work->from : memory_resolve(work->from, work->bytes);
    if (!to || !from)
        return complain(ILLEGAL_ADDRESS, "a copy of %zu bytes leaves its allocation", work->bytes);
    memcpy(to, from, work->bytes);
    return SUCCESS;
}

/* These three return false if they would have to wait for an errand, and may not. */
static bool advance(Stream *stream, bool waits) {
    Work *work = stream->waiting.first;
    while (work->kind == ERRAND && !work->attempt_it(work->arguments)) {
        if (!waits)
            return false;
        usleep(100);
    }
    if (!(stream->waiting.first = work->next))
        stream->waiting.last = NULL;
    int status = stream->gpu->status ? SUCCESS : perform(work);
    stream->gpu->status = status ? status : stream->gpu->status;
    free(work);
    return true;
}

static bool advance_through(Stream *stream, int64_t record, bool waits) {
    int count = 0, needed = 0;
    for (const Work *work = stream->waiting.first; work && !needed; work = work->next) {
        count++;
        needed = work->kind == RECORD && work->record == record ? count : 0;
    }
    while (needed && advance(stream, waits))
        needed--;
    return !needed;
}

/* Does no more work than that record needs. */
static bool reach(int64_t record, bool waits) {
    bool is_reached = advance_through(&default_stream, record, waits);
    for (Stream *stream = streams; stream; stream = stream->next)
        is_reached &= advance_through(stream, record, waits);
    return is_reached;
}

/* Unlike a real context, the GPU recovers once its streams are gone, for the next test's sake. */
static int finish(Stream *stream) {
    while (stream->waiting.first)
        advance(stream, true);
    return stream->gpu ? stream->gpu->status : SUCCESS;
}

void finish_all_streams(void) {
    for (Stream *stream = streams; stream; stream = stream->next)
        finish(stream);
    finish(&default_stream);
}

StreamStatus stand_in_load_module(ModuleHandle *handle, const void *image) {
    BEGIN(NEEDS_CONTEXT);
    const ImageHead *head = image;
    if (memcmp(head->magic, IMAGE_MAGIC, sizeof head->magic) != 0)
        return INVALID_IMAGE;
    bool is_ptx = strncmp(head->target, "compute_", strlen("compute_")) == 0;
    if (!is_ptx && strcmp(head->target, current_gpu()->target) != 0)
        return NO_BINARY_FOR_GPU;
    char *path = temporary_file(head + 1, head->bytes);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    unlink(path);
    free(path);
    if (!library)
        return complain(INVALID_IMAGE, "%s", dlerror());
    Module *module = *handle = make_object(sizeof *module);
    module->library = library;
    stand_in_control.modules_loaded++;
    return SUCCESS;
}

StreamStatus stand_in_unload_module(ModuleHandle handle) {
    BEGIN(RELEASES);
    Module *module = handle;
    finish_all_streams();
    for (Function *function = module->functions, *next; function; function = next) {
        next = function->next;
        free(function);
    }
    dlclose(module->library);
    return free_object(module);
}

StreamStatus stand_in_get_function(FunctionHandle *handle, ModuleHandle from, const char *name) {
    BEGIN(NEEDS_CONTEXT);
    Module *module = from;
    char symbol[NAME_BYTES];
    snprintf(symbol, sizeof symbol, "about_%s", name);
    const EmulatedKernel *kernel = dlsym(module->library, symbol);
    if (!kernel)
        return NOT_FOUND;
    ptrdiff_t shared_bytes = kernel->shared_end - kernel->shared_start;
    if (shared_bytes > VENDOR(48 << 10, 64 << 10) || strlen(kernel->signature) > MOST_PARAMETERS)
        return complain(INVALID_IMAGE, "%s has too many parameters, or too much shared memory: %td",
                        name, shared_bytes);
    Function *function = *handle = must_allocate(sizeof *function);
    *function = (Function){
        dlsym(module->library, "emulated"), kernel, "", current_gpu(), 48 << 10, module->functions};
    snprintf(function->name, sizeof function->name, "%s", name);
    module->functions = function;
    return SUCCESS;
}

StreamStatus stand_in_get_function_attribute(int *value, FunctionAttribute attribute,
                                             FunctionHandle function) {
    BEGIN(NEEDS_CONTEXT);
    *value = 0; /* nothing spills here */
    return function && attribute == FUNCTION_LOCAL_BYTES ? SUCCESS : INVALID_VALUE;
}

static StreamStatus launch(const Function *function, GridShape shape, StreamHandle stream,
                           void **parameters) {
    BEGIN(NEEDS_CONTEXT);
    if (!shape.blocks || !shape.threads || shape.threads > MOST_THREADS ||
        shape.cluster > MOST_CLUSTERED || shape.blocks % shape.cluster ||
        shape.shared_bytes > function->most_shared_bytes || function->gpu != current_gpu())
        return INVALID_VALUE;
    const char *signature = function->kernel->signature;
    long long arguments[MOST_PARAMETERS];
    size_t count = strlen(signature);
    for (size_t i = 0; i < count; i++)
        if (signature[i] == '4')
            arguments[i] = *(const int32_t *)parameters[i];
        else
            memcpy(&arguments[i], parameters[i], sizeof arguments[i]);
    stand_in_control.direct_launches += !is_capturing;
    return enqueue(stream, &(Work){LAUNCH, .bytes = count * sizeof *arguments, function, shape},
                   arguments);
}

#ifdef EMULATED_HIP

StreamStatus hipModuleLaunchKernel(FunctionHandle function, unsigned grid_x, unsigned grid_y,
                                   unsigned grid_z, unsigned block_x, unsigned block_y,
                                   unsigned block_z, unsigned shared_bytes, StreamHandle stream,
                                   void **parameters, void **extra) {
    if (grid_y * grid_z * block_y * block_z != 1 || shared_bytes || extra)
        return INVALID_VALUE;
    return launch(function, (GridShape){grid_x, block_x, .cluster = 1}, stream, parameters);
}

#else

StreamStatus cuFuncSetAttribute(FunctionHandle handle, FunctionAttribute attribute, int value) {
    BEGIN(NEEDS_CONTEXT);
    Function *function = handle;
    if (attribute != FUNCTION_MOST_SHARED_BYTES || value > function->gpu->shared_bytes)
        return INVALID_VALUE;
    function->most_shared_bytes = (unsigned)value;
    return SUCCESS;
}

StreamStatus cuLaunchKernelEx(LaunchRecord given, FunctionHandle function, void **parameters,
                              void **extra) {
    const CudaLaunch *record = given;
    GridShape shape = {record->grid[0], record->block[0], record->shared_bytes, .cluster = 1};
    if (record->grid[1] * record->grid[2] * record->block[1] * record->block[2] != 1 || extra ||
        (record->attribute_count && ((const Function *)function)->gpu->capability < 90))
        return INVALID_VALUE;
    for (unsigned i = 0; i < record->attribute_count; i++) {
        const CudaLaunchAttribute *attribute = &record->attributes[i];
        shape.cluster = attribute->id == LAUNCH_CLUSTER ? attribute->values[0] : shape.cluster;
        shape.overlaps |= attribute->id == LAUNCH_OVERLAPS && attribute->values[0];
    }
    return launch(function, shape, record->stream, parameters);
}

#endif

StreamStatus stand_in_upload(DevicePointer to, HostSource from, size_t bytes, StreamHandle stream) {
    BEGIN(NEEDS_CONTEXT);
    stand_in_control.uploads++;
    return enqueue(stream, &(Work){UPLOAD, to, from, .bytes = bytes}, NULL);
}

StreamStatus stand_in_download(void *to, DevicePointer from, size_t bytes, StreamHandle stream) {
    BEGIN(NEEDS_CONTEXT);
    stand_in_control.downloads++;
    return enqueue(stream, &(Work){DOWNLOAD, to, from, .bytes = bytes}, NULL);
}

StreamStatus stand_in_copy(DevicePointer to, DevicePointer from, size_t bytes,
                           StreamHandle stream) {
    BEGIN(NEEDS_CONTEXT);
    stand_in_control.copies++;
    return enqueue(stream, &(Work){COPY, to, from, .bytes = bytes}, NULL);
}

StreamStatus stand_in_create_stream(StreamHandle *handle, unsigned flags) {
    BEGIN(NEEDS_CONTEXT);
    if (flags != STREAM_NON_BLOCKING)
        return INVALID_VALUE;
    Stream *stream = *handle = make_object(sizeof *stream);
    *stream = (Stream){.gpu = current_gpu(), .next = streams};
    streams = stream;
    return SUCCESS;
}

StreamStatus stand_in_destroy_stream(StreamHandle handle) {
    BEGIN(RELEASES);
    Stream *stream = handle, **link = &streams;
    finish(stream);
    while (*link != stream)
        link = &(*link)->next;
    *link = stream->next;
    if (!streams)
        stream->gpu->status = SUCCESS;
    return free_object(stream);
}

/* A wait that is made to fail has still waited, as one that reports a kernel's failure has. */
StreamStatus stand_in_synchronize(StreamHandle stream) {
    __attribute__((cleanup(call_end))) const int refusal = call_begin(__func__, NEEDS_CONTEXT);
    int status = is_capturing ? CAPTURE_UNSUPPORTED : finish(stream_of(stream));
    return refusal ? refusal : status;
}

StreamStatus stand_in_begin_capture(StreamHandle handle, CaptureMode mode) {
    BEGIN(NEEDS_CONTEXT);
    Stream *stream = handle;
    if (stream->capture || mode != CAPTURE_THREAD_LOCAL)
        return INVALID_VALUE;
    stream->capture = make_object(sizeof(WorkList));
    stand_in_control.captures++;
    is_capturing = true;
    return SUCCESS;
}

/* It ends the capture even if it fails. */
StreamStatus stand_in_end_capture(StreamHandle handle, GraphHandle *graph) {
    __attribute__((cleanup(call_end))) const int refusal = call_begin(__func__, NEEDS_CONTEXT);
    Stream *stream = handle;
    *graph = stream->capture;
    stream->capture = NULL;
    is_capturing = false;
    if (stream->capture_is_broken) {
        stream->capture_is_broken = false;
        clear(*graph);
        free_object(*graph);
        *graph = NULL;
        return CAPTURE_INVALIDATED;
    }
    return refusal ? refusal : *graph ? SUCCESS : INVALID_VALUE;
}

StreamStatus stand_in_get_capture_status(StreamHandle stream, CaptureStatus *status) {
    BEGIN(NEEDS_CONTEXT);
    *status = stream_of(stream)->capture != NULL;
    return SUCCESS;
}

StreamStatus stand_in_destroy_graph(GraphHandle graph) {
    BEGIN(RELEASES);
    clear(graph);
    return free_object(graph);
}

StreamStatus stand_in_instantiate(ExecutableHandle *executable, GraphHandle graph,
                                  unsigned long long flags) {
    BEGIN(NEEDS_CONTEXT);
    if (flags)
        return INVALID_VALUE;
    int length = 0;
    for (const Work *work = ((WorkList *)graph)->first; work; work = work->next)
        length++;
    if (length > stand_in_control.longest_graph)
        stand_in_control.longest_graph = length;
    append_all(*executable = make_object(sizeof(WorkList)), graph);
    return SUCCESS;
}

StreamStatus stand_in_launch_graph(ExecutableHandle executable, StreamHandle stream) {
    BEGIN(NEEDS_CONTEXT);
    stand_in_control.graph_launches++;
    append_all(&stream_of(stream)->waiting, executable);
    return SUCCESS;
}

StreamStatus stand_in_destroy_executable(ExecutableHandle executable) {
    BEGIN(RELEASES);
    clear(executable);
    return free_object(executable);
}

StreamStatus stand_in_create_event(EventHandle *event, unsigned flags) {
    BEGIN(NEEDS_CONTEXT);
    if (flags && flags != EVENT_UNTIMED)
        return INVALID_VALUE;
    Time *time = *event = make_object(sizeof(Time));
    time->is_untimed = flags;
    return SUCCESS;
}

StreamStatus stand_in_destroy_event(EventHandle event) {
    BEGIN(RELEASES);
    finish_all_streams();
    return free_object(event);
}

StreamStatus stand_in_record_event(EventHandle event, StreamHandle stream) {
    BEGIN(NEEDS_CONTEXT);
    Time *time = event;
    time->state = WAITING;
    time->latest = ++records;
    return enqueue(stream, &(Work){RECORD, .to = event, .record = time->latest}, NULL);
}

StreamStatus stand_in_wait_for_event(StreamHandle stream, EventHandle event, unsigned flags) {
    BEGIN(NEEDS_CONTEXT);
    return flags ? INVALID_VALUE
                 : enqueue(stream, &(Work){WAIT, .record = ((Time *)event)->latest}, NULL);
}

StreamStatus stand_in_synchronize_event(EventHandle event) {
    BEGIN(NEEDS_CONTEXT);
    reach(((Time *)event)->latest, true);
    return current_gpu()->status;
}

StreamStatus stand_in_query_event(EventHandle event) {
    BEGIN(NEEDS_CONTEXT);
    return reach(((Time *)event)->latest, false) ? current_gpu()->status : NOT_READY;
}

StreamStatus stand_in_elapsed_time(float *milliseconds, EventHandle start, EventHandle end) {
    BEGIN(NEEDS_CONTEXT);
    const Time *first = start, *last = end;
    if (first->is_untimed || last->is_untimed)
        return INVALID_VALUE;
    *milliseconds = (float)(1e3 * (last->seconds - first->seconds));
    return first->state == REACHED && last->state == REACHED ? SUCCESS : NOT_READY;
}
