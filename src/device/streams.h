/* The one driver that serves CUDA and HIP. Each vendor's file finds the GPUs and their contexts. */
#ifndef TAPER_DEVICE_STREAMS_H
#define TAPER_DEVICE_STREAMS_H

#include "device/driver.h"
#include "device/vendor_library.h"

#define ROWS "device/vendor/streams.def"

#define TYPE(name, type, cuda, hip) typedef type name;
#define CONSTANT(name, value, cuda, hip) enum { name = (value) };
#define CUDA_CONSTANT(name, value, cuda) enum { name = (value) };
#define HIP_PROPERTY(name, offset, field) enum { name = (offset) };
#include "device/vendor/rows.h"

/* Only one vendor's own calls are bound. */
typedef struct {
#define CALL(name, cuda, hip, parameters) \
    StreamStatus(*name) parameters; \
    const char *name##_symbol;
#define CUDA_CALL(name, parameters) StreamStatus(*name) parameters;
#define HIP_CALL(result, name, parameters) result(*name) parameters;
#include "device/vendor/rows.h"
} StreamApi;

/* Which GPU a thread's calls go to: a context in CUDA, and a device's number in HIP. */
typedef union {
    ContextHandle context;
    int device;
} Current;

typedef struct StreamDriver StreamDriver;

typedef struct {
    const char *(*status_name)(const StreamApi *, StreamStatus);
    void (*connect)(StreamDriver *, Arena *);
    /* Makes the GPU the thread's current one, and then puts back what the host program had. */
    StreamStatus (*enter)(const StreamDriver *, Current *before);
    StreamStatus (*leave)(const StreamDriver *, Current before);
    /* These are called with the GPU current. The first, if any, readies a function for launches. */
    StreamStatus (*prepare)(const StreamDriver *, FunctionHandle);
    StreamStatus (*launch)(const StreamDriver *, StreamHandle, const Dispatch *, void **parameters);
    const char *prepare_symbol, *launch_symbol;
    const LibraryQuery *collectives; /* NCCL or RCCL */
} StreamVendor;

struct StreamDriver {
    Driver driver;
    const StreamVendor *vendor;
    const StreamApi *api;
    int device;
    ContextHandle context;
    bool records_overlaps; /* a graph can hold launches that overlap */
};

extern const DriverCalls stream_calls;

static inline DevicePointer stream_pointer(DeviceAddress address) {
    return (char *)address.block + address.offset;
}

/* Fails unless the status is success. */
void stream_check(const StreamDriver *stream, const char *call, StreamStatus status);
/* Starts the vendor's library, and returns its count of GPUs, which is not 0. */
int stream_start(const StreamDriver *stream, const char *what, int *version);

/* A kernel's parameters may take 4 KiB. */
enum { STREAM_BUFFERS = 480 };

#endif
