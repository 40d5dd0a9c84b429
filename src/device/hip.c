/* Finds AMD's GPUs. */
#include "device/streams.h"

#include "base/text.h"

#include <string.h>

/* The properties have room to spare: no release's structure takes half as much. */
enum { OLDEST_ROCM = 6, PROPERTIES_BYTES = 4096 };

static const char *status_name(const StreamApi *api, StreamStatus status) {
    return api->hipGetErrorName(status);
}

/* HIP makes a GPU's context at its first use. */
static void connect_gpu(StreamDriver *stream, Arena *arena) {
    (void)arena;
    stream_calls.available_bytes(&stream->driver);
}

static StreamStatus enter(const StreamDriver *stream, Current *before) {
    StreamStatus status = stream->api->hipGetDevice(&before->device);
    return status || before->device == stream->device ? status
                                                      : stream->api->hipSetDevice(stream->device);
}

static StreamStatus leave(const StreamDriver *stream, Current before) {
    return before.device == stream->device ? 0 : stream->api->hipSetDevice(before.device);
}

/* Shared memory is static, so that the compiler knows how many waves fit. */
static StreamStatus launch(const StreamDriver *stream, StreamHandle queue, const Dispatch *dispatch,
                           void **parameters) {
    return stream->api->hipModuleLaunchKernel(dispatch->function, (unsigned)dispatch->blocks, 1, 1,
                                              (unsigned)dispatch->threads, 1, 1, 0, queue,
                                              parameters, NULL);
}

static const LibraryQuery rccl = {"RCCL", (const char *const[]){"librccl.so.1", NULL}, "ROCM_PATH",
                                  "/opt/rocm", "install it, or set ROCM_PATH to its folder"};

static const StreamVendor amd = {
    status_name, connect_gpu,      enter,
    leave,       .launch = launch, .launch_symbol = "hipModuleLaunchKernel",
    &rccl};

static const StreamApi *load_api(Arena *arena) {
    static const char *const names[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so",
                                        NULL};
    VendorLibrary library = vendor_library_open(
        arena, &(LibraryQuery){"the HIP runtime", names, "ROCM_PATH", "/opt/rocm",
                               "install ROCm 6 or later, or set ROCM_PATH to its folder"});
    StreamApi *api = NEW(arena, StreamApi);
#define CALL(name, cuda, hip, parameters) \
    VENDOR_BIND(api->name, library, api->name##_symbol = #hip);
#define HIP_CALL(result, name, parameters) VENDOR_BIND(api->name, library, #name);
#include "device/vendor/rows.h"
    return api;
}

static void describe(Arena *arena, StreamDriver *stream) {
    char *properties = arena_alloc(arena, PROPERTIES_BYTES, 1);
    stream_check(stream, "hipGetDeviceProperties",
                 stream->api->hipGetDeviceProperties(properties, stream->device));
    char *architecture = properties + PROPERTY_ARCHITECTURE; /* "gfx90a:sramecc+:xnack-" */
    architecture[strcspn(architecture, ":")] = '\0';
    Driver *driver = &stream->driver;
    driver->target = architecture;
    driver->name = properties[PROPERTY_NAME] ? properties + PROPERTY_NAME : architecture;
    memcpy(&driver->units, properties + PROPERTY_UNITS, sizeof driver->units);
    memcpy(&driver->memory_bytes, properties + PROPERTY_MEMORY, sizeof driver->memory_bytes);
}

static Drivers find_drivers(Arena *arena) {
    StreamDriver common = {{.calls = &stream_calls}, &amd, .api = load_api(arena)};
    int version = 0, count = stream_start(&common, "the HIP runtime", &version);
    common.driver.major_version = version / 10000000;
    common.driver.version =
        string_format(arena, "HIP %d.%d", version / 10000000, version / 100000 % 100);
    if (common.driver.major_version < OLDEST_ROCM)
        unsupported("the runtime is %s, and taper needs HIP %d or later", common.driver.version,
                    OLDEST_ROCM);
    Drivers drivers = {0};
    for (int device = 0; device < count; device++) {
        StreamDriver *stream = arena_copy(arena, &common, 1, sizeof common);
        stream->device = device;
        describe(arena, stream);
        PUSH(arena, drivers, &stream->driver);
    }
    return drivers;
}

static const RuntimeCompiler hiprtc = {
    .what = "hiprtc",
    .newest = 7,
    .names = {"libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"},
    .home_variable = "ROCM_PATH",
    .home = "/opt/rocm",
    .remedy = "install ROCm 6 or later, or set ROCM_PATH to its folder",
    .shortcut = "--hiprtc-no-builtin-header",
};

const Platform hip_platform = {"hip",         DIALECT_HIP,  STREAM_BUFFERS,
                               {"hip", "co"}, find_drivers, &hiprtc};
