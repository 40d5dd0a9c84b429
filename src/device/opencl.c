/* OpenCL 1.2, through the loader of installed drivers. */
#include "device/driver.h"

#include "base/text.h"
#include "device/vendor_library.h"

#include <pthread.h>
#include <string.h>

#define ROWS "device/vendor/opencl.def"
#define TYPE(name, type, khronos) typedef type name;
#define CONSTANT(name, value, khronos) enum { name = (value) };
#include "device/vendor/rows.h"

enum { MOST_LISTED = 16, SHOWN_BYTES = 2000 };

typedef struct {
#define CALL(result, name, parameters) result(*name) parameters;
#include "device/vendor/rows.h"
} OpenclApi;

typedef struct {
    Driver driver;
    const OpenclApi *api;
    ClDevice device;
    ClContext context;
    int64_t largest_block, parameter_bytes;
    bool divides_exactly; /* if asked to */
} Opencl;

struct DeviceFunction {
    ClKernel kernel;
    pthread_mutex_t arguments; /* are the kernel's own, and instances share the kernel */
};

struct Event {
    ClEvent marker; /* NULL until the first mark */
};

static const Opencl *opencl_of(const Driver *driver) {
    return (const Opencl *)driver;
}

static void check(const Driver *driver, const char *call, int status) {
    const char *on = driver->name ? " on " : "", *name = driver->name ? driver->name : "";
    if (status == OPENCL_ALLOCATION_FAILURE || status == OPENCL_OUT_OF_HOST_MEMORY)
        fail_with(ERROR_MEMORY, "out of device memory: %s failed%s%s with OpenCL error %d", call,
                  on, name, status);
    if (status)
        fail_with(ERROR_DEVICE, "%s failed%s%s with OpenCL error %d", call, on, name, status);
}

#define DO(driver, call, ...) check(driver, #call, opencl_of(driver)->api->call(__VA_ARGS__))

/* Makes an object with a call whose last argument is its status, to be released with the arena. */
#define MAKE(driver, arena, release, call, ...) \
    __extension__({ \
        int status_ = 0; \
        void *made_ = opencl_of(driver)->api->call(__VA_ARGS__, &status_); \
        check(driver, #call, status_); \
        driver_defer(driver, arena, release, made_); \
        made_; \
    })

/* A release has nobody to tell. It fails only after an error that has been reported. */
#define RELEASER(name, call) \
    static void name(const Driver *driver, void *handle) { \
        opencl_of(driver)->api->call(handle); \
    }
RELEASER(release_context, clReleaseContext)
RELEASER(release_memory, clReleaseMemObject)
RELEASER(release_program, clReleaseProgram)
RELEASER(release_kernel, clReleaseKernel)

static void connect_device(Driver *driver, Arena *arena) {
    Opencl *cl = (Opencl *)driver;
    cl->context =
        MAKE(driver, arena, release_context, clCreateContext, NULL, 1, &cl->device, NULL, NULL);
}

static DeviceBlock *allocate(const Driver *driver, Arena *arena, int64_t bytes) {
    const Opencl *cl = opencl_of(driver);
    int status = 0;
    ClMemory memory =
        cl->api->clCreateBuffer(cl->context, OPENCL_READ_WRITE, (size_t)bytes, NULL, &status);
    if (status == OPENCL_INVALID_BUFFER_SIZE || status == OPENCL_ALLOCATION_FAILURE ||
        status == OPENCL_OUT_OF_RESOURCES)
        return NULL;
    check(driver, "clCreateBuffer", status);
    driver_defer(driver, arena, release_memory, memory);
    return memory;
}

static int64_t available_bytes(const Driver *driver) {
    return opencl_of(driver)->largest_block;
}

static void *allocate_host(const Driver *driver, Arena *arena, int64_t bytes) {
    (void)driver;
    return arena_alloc(arena, (size_t)bytes, 1);
}

static void build(const Driver *driver, Arena *arena, ClProgram program, const char *options) {
    const Opencl *cl = opencl_of(driver);
    int status = cl->api->clBuildProgram(program, 1, &cl->device, options, NULL, NULL);
    if (!status)
        return;
    size_t bytes = 0;
    DO(driver, clGetProgramBuildInfo, program, cl->device, OPENCL_BUILD_LOG, 0, NULL, &bytes);
    char *log = arena_alloc(arena, bytes + 1, 1);
    DO(driver, clGetProgramBuildInfo, program, cl->device, OPENCL_BUILD_LOG, bytes, log, NULL);
    fail_with(ERROR_TOOLCHAIN, "clBuildProgram failed on %s with OpenCL error %d\n%.*s",
              driver->name, status, SHOWN_BYTES, log);
}

static Bytes compile(const Driver *driver, Arena *arena, const char *source,
                     const char *const *flags) {
    const Opencl *cl = opencl_of(driver);
    Arena *scratch = arena_create(arena);
    Text options = text_start(scratch);
    text_add(&options, "%s", cl->divides_exactly ? "-cl-fp32-correctly-rounded-divide-sqrt" : "");
    for (; *flags; flags++)
        text_add(&options, " %s", *flags);
    ClProgram program = MAKE(driver, scratch, release_program, clCreateProgramWithSource,
                             cl->context, 1, &source, NULL);
    build(driver, scratch, program, options.chars);
    Bytes binary = {0};
    DO(driver, clGetProgramInfo, program, OPENCL_BINARY_SIZES, sizeof binary.size, &binary.size,
       NULL);
    binary.data = arena_alloc(arena, binary.size + 1, 1);
    DO(driver, clGetProgramInfo, program, OPENCL_BINARIES, sizeof binary.data, &binary.data, NULL);
    arena_free(scratch);
    return binary;
}

static DeviceModule *load(const Driver *driver, Arena *arena, Bytes binary) {
    const Opencl *cl = opencl_of(driver);
    const unsigned char *bytes = (const unsigned char *)binary.data;
    ClProgram program = MAKE(driver, arena, release_program, clCreateProgramWithBinary, cl->context,
                             1, &cl->device, &binary.size, &bytes, NULL);
    build(driver, arena, program, "");
    return program;
}

static DeviceFunction *find_function(const Driver *driver, Arena *arena, DeviceModule *module,
                                     const char *name) {
    DeviceFunction *function = NEW(arena, DeviceFunction);
    *function = (DeviceFunction){MAKE(driver, arena, release_kernel, clCreateKernel, module, name),
                                 PTHREAD_MUTEX_INITIALIZER};
    return function;
}

/* Drivers differ on whether a kernel's private memory counts its registers, so it tells nothing. */
static int spilled_bytes(const Driver *driver, DeviceFunction *function) {
    (void)driver;
    (void)function;
    return 0;
}

static void release_queue(const Driver *driver, void *queue) {
    opencl_of(driver)->api->clFinish(queue);
    opencl_of(driver)->api->clReleaseCommandQueue(queue);
}

static Queue *create_queue(const Driver *driver, Arena *arena) {
    const Opencl *cl = opencl_of(driver);
    return MAKE(driver, arena, release_queue, clCreateCommandQueue, cl->context, cl->device,
                OPENCL_PROFILING);
}

/* Copies block, so that none is left to touch host memory after a failure has freed it. */
static void upload(const Driver *driver, Queue *queue, DeviceAddress to, const void *from,
                   int64_t bytes) {
    if (bytes)
        DO(driver, clEnqueueWriteBuffer, queue, to.block, true, (size_t)to.offset, (size_t)bytes,
           from, 0, NULL, NULL);
}

static void download(const Driver *driver, Queue *queue, void *to, DeviceAddress from,
                     int64_t bytes) {
    if (bytes)
        DO(driver, clEnqueueReadBuffer, queue, from.block, true, (size_t)from.offset, (size_t)bytes,
           to, 0, NULL, NULL);
}

static void copy(const Driver *driver, Queue *queue, DeviceAddress to, DeviceAddress from,
                 int64_t bytes) {
    if (bytes)
        DO(driver, clEnqueueCopyBuffer, queue, from.block, to.block, (size_t)from.offset,
           (size_t)to.offset, (size_t)bytes, 0, NULL, NULL);
}

static int set_arguments(const OpenclApi *api, const Dispatch *dispatch) {
    ClKernel kernel = dispatch->function->kernel;
    unsigned index = 0;
    int status = 0;
    for (int i = 0; i < dispatch->arguments.count && !status; i++) {
        const KernelArgument *argument = &dispatch->arguments.items[i];
        /* The block and either integer all lie at the start of the union. */
        size_t bytes = argument->kind == ARGUMENT_I32   ? sizeof(int32_t)
                       : argument->kind == ARGUMENT_I64 ? sizeof(int64_t)
                                                        : sizeof(ClMemory);
        status = api->clSetKernelArg(kernel, index++, bytes, &argument->address);
        if (!status && argument->kind == ARGUMENT_ADDRESS)
            status =
                api->clSetKernelArg(kernel, index++, sizeof(int64_t), &argument->address.offset);
    }
    return status;
}

/* No driver need notice that a kernel is past the limit. */
static void require_room_for_arguments(const Driver *driver, const Dispatch *dispatch) {
    int64_t bytes = 0, room = opencl_of(driver)->parameter_bytes;
    FOR_EACH (argument, dispatch->arguments)
        bytes += argument->kind == ARGUMENT_ADDRESS ? 16 : argument->kind == ARGUMENT_I32 ? 4 : 8;
    if (bytes > room)
        unsupported("its kernel's parameters take %d bytes, and %s has room for %d", (int)bytes,
                    driver->name, (int)room);
}

static void launch(const Driver *driver, Queue *queue, const Dispatch *dispatch) {
    require_room_for_arguments(driver, dispatch);
    const OpenclApi *api = opencl_of(driver)->api;
    DeviceFunction *function = dispatch->function;
    size_t local = (size_t)dispatch->threads, global = (size_t)dispatch->blocks * local;
    pthread_mutex_lock(&function->arguments);
    int set = set_arguments(api, dispatch);
    int queued = set ? 0
                     : api->clEnqueueNDRangeKernel(queue, function->kernel, 1, NULL, &global,
                                                   &local, 0, NULL, NULL);
    pthread_mutex_unlock(&function->arguments);
    check(driver, "clSetKernelArg", set);
    check(driver, "clEnqueueNDRangeKernel", queued);
}

static void finish(const Driver *driver, Queue *queue) {
    DO(driver, clFinish, queue);
}

static void release_marker(const Driver *driver, void *argument) {
    Event *event = argument;
    if (event->marker)
        opencl_of(driver)->api->clReleaseEvent(event->marker);
    event->marker = NULL;
}

static Event *create_event(const Driver *driver, Arena *arena) {
    Event *event = NEW(arena, Event);
    driver_defer(driver, arena, release_marker, event);
    return event;
}

static void mark(const Driver *driver, Queue *queue, Event *event) {
    release_marker(driver, event);
    DO(driver, clEnqueueMarkerWithWaitList, queue, 0, NULL, &event->marker);
}

static int64_t nanoseconds_at(const Driver *driver, const Event *event) {
    int64_t time = 0;
    DO(driver, clGetEventProfilingInfo, event->marker, OPENCL_COMMAND_END, sizeof time, &time,
       NULL);
    return time;
}

static double seconds_between(const Driver *driver, Event *start, Event *end) {
    return 1e-9 * (double)(nanoseconds_at(driver, end) - nanoseconds_at(driver, start));
}

static const DriverCalls opencl_calls = {.connect = connect_device,
                                         .allocate = allocate,
                                         .available_bytes = available_bytes,
                                         .allocate_host = allocate_host,
                                         .compile = compile,
                                         .load = load,
                                         .function = find_function,
                                         .spilled_bytes = spilled_bytes,
                                         .queue = create_queue,
                                         .upload = upload,
                                         .download = download,
                                         .copy = copy,
                                         .launch = launch,
                                         .finish = finish,
                                         .event = create_event,
                                         .mark = mark,
                                         .seconds_between = seconds_between};

static const char *text_about(Arena *arena, const Opencl *cl, unsigned what) {
    size_t bytes = 0;
    DO(&cl->driver, clGetDeviceInfo, cl->device, what, 0, NULL, &bytes);
    char *text = arena_alloc(arena, bytes + 1, 1);
    DO(&cl->driver, clGetDeviceInfo, cl->device, what, bytes, text, NULL);
    return text;
}

/* The number is of 32 or 64 bits, and the host is little-endian. */
static int64_t number_about(const Opencl *cl, unsigned what) {
    int64_t number = 0;
    DO(&cl->driver, clGetDeviceInfo, cl->device, what, sizeof number, &number, NULL);
    return number;
}

static void describe(Arena *arena, Opencl *cl) {
    Driver *driver = &cl->driver;
    driver->name = text_about(arena, cl, OPENCL_NAME);
    driver->target = "opencl";
    driver->version =
        string_format(arena, "driver %s", text_about(arena, cl, OPENCL_DRIVER_VERSION));
    driver->units = (int)number_about(cl, OPENCL_UNITS);
    driver->memory_bytes = number_about(cl, OPENCL_GLOBAL_BYTES);
    driver->block_threads = number_about(cl, OPENCL_GROUP_SIZE);
    driver->shared_bytes = number_about(cl, OPENCL_LOCAL_BYTES);
    cl->largest_block = number_about(cl, OPENCL_LARGEST_BLOCK);
    cl->parameter_bytes = number_about(cl, OPENCL_PARAMETER_BYTES);
    cl->divides_exactly = number_about(cl, OPENCL_SINGLE_PRECISION) & OPENCL_EXACT_DIVISION;
    if (!strstr(text_about(arena, cl, OPENCL_EXTENSIONS), "cl_khr_fp64"))
        driver->unusable = "it lacks float64, in which long sums are taken";
}

static void add_devices(Arena *arena, Drivers *drivers, const Opencl *common, ClPlatform platform,
                        int type) {
    ClDevice devices[MOST_LISTED];
    unsigned count = 0;
    int status = common->api->clGetDeviceIDs(platform, type, MOST_LISTED, devices, &count);
    if (status == OPENCL_DEVICE_NOT_FOUND)
        return;
    check(&common->driver, "clGetDeviceIDs", status);
    for (unsigned i = 0; i < count && i < MOST_LISTED; i++) {
        Opencl *cl = arena_copy(arena, common, 1, sizeof *common);
        cl->device = devices[i];
        cl->driver.is_processor = type == OPENCL_TYPE_CPU;
        describe(arena, cl);
        PUSH(arena, *drivers, &cl->driver);
    }
}

static Drivers find_drivers(Arena *arena) {
    static const int types[] = {OPENCL_TYPE_GPU, OPENCL_TYPE_ACCELERATOR, OPENCL_TYPE_CPU};
    VendorLibrary library = vendor_library_open(
        arena, &(LibraryQuery){"OpenCL", (const char *const[]){"libOpenCL.so.1", NULL},
                               .remedy = "install its loader (apt install ocl-icd-libopencl1) and "
                                         "the GPU's OpenCL driver"});
    OpenclApi *api = NEW(arena, OpenclApi);
#define CALL(result, name, parameters) VENDOR_BIND(api->name, library, #name);
#include "device/vendor/rows.h"
    Opencl common = {{.calls = &opencl_calls}, .api = api};
    ClPlatform platforms[MOST_LISTED];
    unsigned count = 0;
    int status = api->clGetPlatformIDs(MOST_LISTED, platforms, &count);
    if (status != OPENCL_NO_PLATFORM)
        check(&common.driver, "clGetPlatformIDs", status);
    Drivers drivers = {0};
    for (int type = 0; type < COUNT_OF(types); type++)
        for (unsigned i = 0; i < count && i < MOST_LISTED; i++)
            add_devices(arena, &drivers, &common, platforms[i], types[type]);
    if (!drivers.count)
        unsupported("OpenCL finds no device; install the GPU's OpenCL driver");
    return drivers;
}

/* A kernel's parameters may take 1 KiB, and a buffer needs 16 bytes. */
const Platform opencl_platform = {"opencl", DIALECT_OPENCL, 56, {"cl", "bin"}, find_drivers, NULL};
