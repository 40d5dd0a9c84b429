#include "device/streams.h"

#include "base/integer.h"
#include "base/text.h"

#include <inttypes.h>

/* More than fit in the 4 KiB that a kernel's parameters may take. */
enum { MOST_PARAMETERS = 512 };

static const StreamDriver *stream_of(const Driver *driver) {
    return (const StreamDriver *)driver;
}

void stream_check(const StreamDriver *stream, const char *call, StreamStatus status) {
    if (status)
        fail_with(status == STREAM_OUT_OF_MEMORY ? ERROR_MEMORY : ERROR_DEVICE,
                  "%s failed%s%s: %s (%d)", call, stream->driver.name ? " on " : "",
                  stream->driver.name ? stream->driver.name : "",
                  stream->vendor->status_name(stream->api, status), status);
}

int stream_start(const StreamDriver *stream, const char *what, int *version) {
    const StreamApi *api = stream->api;
    int count = 0;
    StreamStatus status = api->init(0);
    if (status)
        unsupported("%s finds no GPU that it can use: %s says %s (%d)", what, api->init_symbol,
                    stream->vendor->status_name(api, status), status);
    stream_check(stream, api->get_version_symbol, api->get_version(version));
    stream_check(stream, api->count_devices_symbol, api->count_devices(&count));
    if (!count)
        unsupported("%s finds no GPU", what);
    return count;
}

/* The status of a call that is made with the GPU current. */
#define TRY(driver, call, ...) WHILE_CURRENT(driver, stream_of(driver)->api->call(__VA_ARGS__))
#define WHILE_CURRENT(driver, call) \
    __extension__({ \
        const StreamDriver *stream_ = stream_of(driver); \
        Current before_; \
        StreamStatus status_ = stream_->vendor->enter(stream_, &before_); \
        if (!status_) { \
            status_ = (call); \
            StreamStatus left_ = stream_->vendor->leave(stream_, before_); \
            status_ = status_ ? status_ : left_; \
        } \
        status_; \
    })
#define CHECK(driver, call, status) \
    stream_check(stream_of(driver), stream_of(driver)->api->call##_symbol, status)
#define DO(driver, call, ...) CHECK(driver, call, TRY(driver, call, __VA_ARGS__))
#define DO_VENDORS(driver, call, ...) \
    stream_check( \
        stream_of(driver), stream_of(driver)->vendor->call##_symbol, \
        WHILE_CURRENT(driver, stream_of(driver)->vendor->call(stream_of(driver), __VA_ARGS__)))

/* A release has nobody to tell. It fails only after an error that has been reported. */
#define RELEASER(call) \
    static void release_by_##call(const Driver *driver, void *handle) { \
        (void)TRY(driver, call, handle); \
    }
RELEASER(free)
RELEASER(free_host)
RELEASER(unload_module)
RELEASER(destroy_stream)
RELEASER(destroy_graph)
RELEASER(destroy_executable)
RELEASER(destroy_event)

static void connect_gpu(Driver *driver, Arena *arena) {
    stream_of(driver)->vendor->connect((StreamDriver *)driver, arena);
}

static DeviceBlock *allocate(const Driver *driver, Arena *arena, int64_t bytes) {
    DevicePointer pointer = NULL;
    StreamStatus status = TRY(driver, allocate, &pointer, (size_t)bytes);
    if (status == STREAM_OUT_OF_MEMORY)
        return NULL;
    CHECK(driver, allocate, status);
    driver_defer(driver, arena, release_by_free, pointer);
    return pointer;
}

static int64_t available_bytes(const Driver *driver) {
    size_t available = 0, total = 0;
    DO(driver, get_memory, &available, &total);
    return (int64_t)available;
}

static void *allocate_host(const Driver *driver, Arena *arena, int64_t bytes) {
    void *pointer = NULL;
    DO(driver, allocate_host, &pointer, (size_t)max_int(bytes, 1), 0);
    driver_defer(driver, arena, release_by_free_host, pointer);
    return pointer;
}

static DeviceModule *load(const Driver *driver, Arena *arena, Bytes binary) {
    ModuleHandle module = NULL;
    /* A driver may read the image again when a kernel is first launched. */
    DO(driver, load_module, &module, arena_copy(arena, binary.data, binary.size, 1));
    driver_defer(driver, arena, release_by_unload_module, module);
    return module;
}

static DeviceFunction *find_function(const Driver *driver, Arena *arena, DeviceModule *module,
                                     const char *name) {
    FunctionHandle function = NULL;
    (void)arena;
    DO(driver, get_function, &function, module, name);
    if (stream_of(driver)->vendor->prepare)
        DO_VENDORS(driver, prepare, function);
    return function;
}

static int spilled_bytes(const Driver *driver, DeviceFunction *function) {
    int bytes = 0;
    DO(driver, get_function_attribute, &bytes, FUNCTION_LOCAL_BYTES, function);
    return bytes;
}

static Queue *create_queue(const Driver *driver, Arena *arena) {
    StreamHandle queue = NULL;
    DO(driver, create_stream, &queue, STREAM_NON_BLOCKING);
    driver_defer(driver, arena, release_by_destroy_stream, queue);
    return queue;
}

static void upload(const Driver *driver, Queue *queue, DeviceAddress to, const void *from,
                   int64_t bytes) {
    if (bytes)
        DO(driver, upload, stream_pointer(to), from, (size_t)bytes, queue);
}

static void download(const Driver *driver, Queue *queue, void *to, DeviceAddress from,
                     int64_t bytes) {
    if (bytes)
        DO(driver, download, to, stream_pointer(from), (size_t)bytes, queue);
}

static void copy(const Driver *driver, Queue *queue, DeviceAddress to, DeviceAddress from,
                 int64_t bytes) {
    if (bytes)
        DO(driver, copy, stream_pointer(to), stream_pointer(from), (size_t)bytes, queue);
}

static void launch(const Driver *driver, Queue *queue, const Dispatch *dispatch) {
    DevicePointer pointers[MOST_PARAMETERS];
    void *parameters[MOST_PARAMETERS];
    if (dispatch->arguments.count > MOST_PARAMETERS)
        unsupported("a kernel has more parameters than a GPU takes");
    /* HIP counts a grid's threads in 32 bits. */
    if (dispatch->blocks > INT32_MAX || dispatch->blocks * dispatch->threads > UINT32_MAX)
        unsupported("a kernel has more blocks, %" PRId64 ", than a GPU takes", dispatch->blocks);
    for (int i = 0; i < dispatch->arguments.count; i++) {
        KernelArgument *argument = &dispatch->arguments.items[i];
        bool is_integer = argument->kind == ARGUMENT_I64 || argument->kind == ARGUMENT_I32;
        pointers[i] = is_integer ? NULL : stream_pointer(argument->address);
        parameters[i] = is_integer ? (void *)&argument->i64 : &pointers[i];
    }
    DO_VENDORS(driver, launch, queue, dispatch, parameters);
}

static void finish(const Driver *driver, Queue *queue) {
    DO(driver, synchronize, queue);
}

static Recording *record(const Driver *driver, Arena *arena, Queue *queue,
                         void (*launch_all)(void *), void *context) {
    GraphHandle graph = NULL;
    ExecutableHandle executable = NULL;
    Error error;
    DO(driver, begin_capture, queue, CAPTURE_THREAD_LOCAL);
    bool launched = attempt(launch_all, context, &error);
    StreamStatus status = TRY(driver, end_capture, queue, &graph); /* or the queue stays captive */
    if (graph)
        driver_defer(driver, arena, release_by_destroy_graph, graph);
    if (status == STREAM_CAPTURE_BROKEN) /* as by another thread that waited for the whole GPU */
        return NULL;
    if (!launched)
        fail_again(&error);
    CHECK(driver, end_capture, status);
    DO(driver, instantiate, &executable, graph, 0);
    driver_defer(driver, arena, release_by_destroy_executable, executable);
    return executable;
}

static void replay(const Driver *driver, Queue *queue, Recording *recording) {
    DO(driver, launch_graph, recording, queue);
}

static Event *event_with(const Driver *driver, Arena *arena, unsigned flags) {
    EventHandle event = NULL;
    DO(driver, create_event, &event, flags);
    driver_defer(driver, arena, release_by_destroy_event, event);
    return event;
}

static Event *create_event(const Driver *driver, Arena *arena) {
    return event_with(driver, arena, 0);
}

static void mark(const Driver *driver, Queue *queue, Event *event) {
    DO(driver, record_event, event, queue);
}

static double seconds_between(const Driver *driver, Event *start, Event *end) {
    float milliseconds = 0;
    DO(driver, elapsed_time, &milliseconds, start, end);
    return 1e-3 * milliseconds;
}

static Event *create_fence(const Driver *driver, Arena *arena) {
    return event_with(driver, arena, EVENT_UNTIMED);
}

static void queue_behind(const Driver *driver, Queue *queue, Event *fence) {
    DO(driver, wait_for_event, queue, fence, 0);
}

static void wait_for(const Driver *driver, Event *fence) {
    DO(driver, synchronize_event, fence);
}

static bool has_passed(const Driver *driver, Event *fence) {
    StreamStatus status = TRY(driver, query_event, fence);
    if (status != STREAM_NOT_READY)
        CHECK(driver, query_event, status);
    return !status;
}

static bool is_being_recorded(const Driver *driver, Queue *queue) {
    CaptureStatus status = CAPTURE_NONE;
    DO(driver, get_capture_status, queue, &status);
    return status != CAPTURE_NONE;
}

const DriverCalls stream_calls = {.connect = connect_gpu,
                                  .allocate = allocate,
                                  .available_bytes = available_bytes,
                                  .allocate_host = allocate_host,
                                  .load = load,
                                  .function = find_function,
                                  .spilled_bytes = spilled_bytes,
                                  .queue = create_queue,
                                  .upload = upload,
                                  .download = download,
                                  .copy = copy,
                                  .launch = launch,
                                  .finish = finish,
                                  .record = record,
                                  .replay = replay,
                                  .event = create_event,
                                  .mark = mark,
                                  .seconds_between = seconds_between,
                                  .fence = create_fence,
                                  .queue_behind = queue_behind,
                                  .wait_for = wait_for,
                                  .has_passed = has_passed,
                                  .is_being_recorded = is_being_recorded};
