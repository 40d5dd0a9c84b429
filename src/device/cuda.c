/* Finds NVIDIA's GPUs. taper works in a GPU's primary context, as the CUDA runtime does. */
#include "device/streams.h"

#include "base/text.h"
#include "device/vendor/cuda_launch.h"

enum { OLDEST_CUDA = 12, FIRST_TO_RECORD_OVERLAPS = 12030, NAME_BYTES = 256 };

#define DO(stream, call, ...) stream_check(stream, #call, (stream)->api->call(__VA_ARGS__))

static const char *status_name(const StreamApi *api, StreamStatus status) {
    const char *name = NULL;
    return api->cuGetErrorName(status, &name) || !name ? "an unknown error" : name;
}

static void release_context(void *argument) {
    const StreamDriver *stream = argument;
    stream->api->cuDevicePrimaryCtxRelease_v2(stream->device);
}

static void connect_gpu(StreamDriver *stream, Arena *arena) {
    DO(stream, cuDevicePrimaryCtxRetain, &stream->context, stream->device);
    arena_defer(arena, release_context, stream);
}

static StreamStatus enter(const StreamDriver *stream, Current *before) {
    StreamStatus status = stream->api->cuCtxGetCurrent(&before->context);
    return status || before->context == stream->context
               ? status
               : stream->api->cuCtxSetCurrent(stream->context);
}

static StreamStatus leave(const StreamDriver *stream, Current before) {
    return before.context == stream->context ? 0 : stream->api->cuCtxSetCurrent(before.context);
}

/* Unasked, a block gets 48 KiB. */
static StreamStatus allow_shared_memory(const StreamDriver *stream, FunctionHandle function) {
    return stream->api->cuFuncSetAttribute(function, FUNCTION_MOST_SHARED_BYTES,
                                           (int)stream->driver.shared_bytes);
}

static StreamStatus launch(const StreamDriver *stream, StreamHandle queue, const Dispatch *dispatch,
                           void **parameters) {
    CudaLaunchAttribute attributes[2];
    CudaLaunch record = {{(unsigned)dispatch->blocks, 1, 1},
                         {(unsigned)dispatch->threads, 1, 1},
                         (unsigned)dispatch->shared_bytes,
                         queue,
                         .attributes = attributes};
    if (dispatch->cluster)
        attributes[record.attribute_count++] =
            (CudaLaunchAttribute){LAUNCH_CLUSTER, {(unsigned)dispatch->cluster, 1, 1}};
    if (dispatch->overlaps && stream->records_overlaps)
        attributes[record.attribute_count++] = (CudaLaunchAttribute){LAUNCH_OVERLAPS, {1}};
    return stream->api->cuLaunchKernelEx(&record, dispatch->function, parameters, NULL);
}

static const LibraryQuery nccl = {"NCCL", (const char *const[]){"libnccl.so.2", NULL}, "CUDA_HOME",
                                  "/usr/local/cuda", "add its folder to LD_LIBRARY_PATH"};

static const StreamVendor nvidia = {
    status_name,          connect_gpu,        enter, leave, allow_shared_memory, launch,
    "cuFuncSetAttribute", "cuLaunchKernelEx", &nccl};

static const StreamApi *load_api(Arena *arena) {
    VendorLibrary library = vendor_library_open(
        arena, &(LibraryQuery){"the CUDA driver", (const char *const[]){"libcuda.so.1", NULL},
                               .remedy = "it comes with NVIDIA's driver for the GPU"});
    StreamApi *api = NEW(arena, StreamApi);
#define CALL(name, cuda, hip, parameters) \
    VENDOR_BIND(api->name, library, api->name##_symbol = #cuda);
#define CUDA_CALL(name, parameters) VENDOR_BIND(api->name, library, #name);
#include "device/vendor/rows.h"
    return api;
}

static void describe(Arena *arena, StreamDriver *stream, int ordinal) {
    char *name = arena_alloc(arena, NAME_BYTES + 1, 1);
    int major = 0, minor = 0, shared_bytes = 0;
    size_t bytes = 0;
    DO(stream, cuDeviceGet, &stream->device, ordinal);
    DO(stream, cuDeviceGetName, name, NAME_BYTES, stream->device);
    DO(stream, cuDeviceGetAttribute, &major, ATTRIBUTE_MAJOR, stream->device);
    DO(stream, cuDeviceGetAttribute, &minor, ATTRIBUTE_MINOR, stream->device);
    DO(stream, cuDeviceGetAttribute, &stream->driver.units, ATTRIBUTE_UNITS, stream->device);
    DO(stream, cuDeviceGetAttribute, &shared_bytes, ATTRIBUTE_SHARED_BYTES, stream->device);
    DO(stream, cuDeviceTotalMem_v2, &bytes, stream->device);
    stream->driver.name = name;
    stream->driver.target = string_format(arena, "sm_%d%d", major, minor);
    stream->driver.virtual_target = major >= 8 ? "compute_80" : NULL;
    stream->driver.memory_bytes = (int64_t)bytes;
    stream->driver.shared_bytes = shared_bytes;
}

static Drivers find_drivers(Arena *arena) {
    StreamDriver common = {{.calls = &stream_calls}, &nvidia, .api = load_api(arena)};
    int version = 0, count = stream_start(&common, "the CUDA driver", &version);
    common.driver.major_version = version / 1000;
    common.records_overlaps = version >= FIRST_TO_RECORD_OVERLAPS;
    common.driver.version = string_format(arena, "CUDA %d.%d", version / 1000, version % 1000 / 10);
    if (common.driver.major_version < OLDEST_CUDA)
        unsupported("the driver is for %s, and taper needs CUDA %d or later", common.driver.version,
                    OLDEST_CUDA);
    Drivers drivers = {0};
    for (int ordinal = 0; ordinal < count; ordinal++) {
        StreamDriver *stream = arena_copy(arena, &common, 1, sizeof common);
        describe(arena, stream, ordinal);
        PUSH(arena, drivers, &stream->driver);
    }
    return drivers;
}

static const RuntimeCompiler nvrtc = {
    .what = "NVRTC",
    .is_nvrtc = true,
    .newest = 13,
    .names = {"libnvrtc.so.13", "libnvrtc.so.12"},
    .home_variable = "CUDA_HOME",
    .home = "/usr/local/cuda",
    .remedy = "install the CUDA toolkit, in a version no newer than the driver's, and set "
              "CUDA_HOME to its folder",
};

const Platform cuda_platform = {"cuda",          DIALECT_CUDA, STREAM_BUFFERS,
                                {"cu", "cubin"}, find_drivers, &nvrtc};
