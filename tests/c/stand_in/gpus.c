/* The stand-in's GPUs, their contexts and their memory. */
#include "stand_in/calls.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_GPUS = 4, UNITS = 108 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static PretendGpu gpus[MOST_GPUS];
static int gpu_count;
static _Thread_local PretendGpu *current = VENDOR(NULL, gpus);

static int count_units(void) {
    const char *units = getenv("STAND_IN_UNITS");
    return units ? (int)strtol(units, NULL, 10) : UNITS;
}

PretendGpu *current_gpu(void) {
    return current;
}

int call_begin(const char *function, Needs needs) {
    const char *name = strncmp(function, "stand_in_", 9) ? function : function + 9;
    pthread_mutex_lock(&lock);
    stand_in_log("call %s\n", name);
    if (needs != NEEDS_NOTHING && (!current || !VENDOR(current->users, gpu_count)))
        return complain(INVALID_CONTEXT, "%s is called without a context", name);
    if (needs == RELEASES)
        return SUCCESS;
    if (stand_in_control.countdown && !--stand_in_control.countdown) {
        stand_in_control.failed_call = name;
        return UNKNOWN;
    }
    return needs == NEEDS_CONTEXT ? current->status : SUCCESS;
}

void call_end(const int *status) {
    (void)status;
    pthread_mutex_unlock(&lock);
}

StreamStatus stand_in_init(unsigned flags) {
    BEGIN(NEEDS_NOTHING);
    const char *names = getenv("STAND_IN_GPUS");
    names = names ? names : VENDOR("sm_90,sm_80", "gfx942,gfx90a,gfx1100");
    for (gpu_count = 0; *names && gpu_count < MOST_GPUS; gpu_count++) {
        PretendGpu *gpu = &gpus[gpu_count];
        int length = (int)strcspn(names, ",");
        snprintf(gpu->target, sizeof gpu->target, "%.*s", length, names);
        gpu->number = gpu_count;
        gpu->wave_width = strncmp(names, "gfx9", 4) ? 32 : 64;
        gpu->capability = (int)strtol(names + strlen("sm_"), NULL, 10);
        gpu->shared_bytes = (gpu->capability == 80 || gpu->capability == 87   ? 163
                             : gpu->capability >= 90 && gpu->capability < 120 ? 227
                                                                              : 99)
                            << 10;
        names += length + (names[length] == ',');
    }
    return flags ? INVALID_VALUE : gpu_count ? SUCCESS : NO_DEVICE;
}

StreamStatus stand_in_get_version(int *version) {
    BEGIN(NEEDS_NOTHING);
    *version = VENDOR(13000, 60342134);
    return SUCCESS;
}

StreamStatus stand_in_count_devices(int *count) {
    BEGIN(NEEDS_NOTHING);
    *count = gpu_count;
    return SUCCESS;
}

StreamStatus stand_in_get_bus_address(char *address, int bytes, int device) {
    BEGIN(NEEDS_NOTHING);
    snprintf(address, (size_t)bytes, "0000:%02X:00.0", device);
    return SUCCESS;
}

StreamStatus stand_in_get_memory(size_t *available, size_t *total) {
    BEGIN(NEEDS_CONTEXT);
    *available = (size_t)memory_available();
    *total = (size_t)memory_total();
    return SUCCESS;
}

StreamStatus stand_in_allocate(DevicePointer *pointer, size_t bytes) {
    BEGIN(NEEDS_CONTEXT);
    if (!bytes || thread_is_capturing())
        return bytes ? CAPTURE_UNSUPPORTED : INVALID_VALUE;
    *pointer = memory_allocate(bytes);
    stand_in_control.objects += *pointer != NULL;
    return *pointer ? SUCCESS : OUT_OF_MEMORY;
}

StreamStatus stand_in_free(DevicePointer pointer) {
    BEGIN(RELEASES);
    finish_all_streams();
    stand_in_control.objects--;
    return memory_free(pointer);
}

StreamStatus stand_in_allocate_host(void **pointer, size_t bytes, unsigned flags) {
    BEGIN(NEEDS_CONTEXT);
    if (!bytes || flags || thread_is_capturing())
        return INVALID_VALUE;
    *pointer = memset(must_allocate(bytes), 0xff, bytes);
    stand_in_control.objects++;
    return SUCCESS;
}

StreamStatus stand_in_free_host(void *pointer) {
    BEGIN(RELEASES);
    finish_all_streams();
    free(pointer);
    stand_in_control.objects--;
    return SUCCESS;
}

static const char *name_of(StreamStatus status) {
    switch (status) {
    case OUT_OF_MEMORY: return VENDOR("CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory");
    case NO_DEVICE: return VENDOR("CUDA_ERROR_NO_DEVICE", "hipErrorNoDevice");
    case ILLEGAL_ADDRESS: return VENDOR("CUDA_ERROR_ILLEGAL_ADDRESS", "hipErrorIllegalAddress");
    case LAUNCH_FAILED: return VENDOR("CUDA_ERROR_LAUNCH_FAILED", "hipErrorLaunchFailure");
    default: return VENDOR("CUDA_ERROR_UNKNOWN", "hipErrorUnknown");
    }
}

#ifdef EMULATED_HIP

const char *hipGetErrorName(StreamStatus status) {
    return name_of(status);
}

StreamStatus hipGetDevice(int *device) {
    *device = (int)(current - gpus);
    return SUCCESS;
}

StreamStatus hipSetDevice(int device) {
    if (device < 0 || device >= gpu_count)
        return INVALID_VALUE;
    current = &gpus[device];
    return SUCCESS;
}

StreamStatus hipGetDeviceProperties(DeviceProperties properties, int device) {
    BEGIN(NEEDS_NOTHING);
    char *bytes = properties;
    sprintf(bytes + PROPERTY_NAME, "Stand-in %s", gpus[device].target);
    sprintf(bytes + PROPERTY_ARCHITECTURE, "%s:sramecc+:xnack-", gpus[device].target);
    memcpy(bytes + PROPERTY_UNITS, &(int){count_units()}, sizeof(int));
    memcpy(bytes + PROPERTY_MEMORY, &(int64_t){memory_total()}, sizeof(int64_t));
    return SUCCESS;
}

#else

StreamStatus cuGetErrorName(StreamStatus status, const char **name) {
    *name = name_of(status);
    return SUCCESS;
}

StreamStatus cuDeviceGet(int *device, int ordinal) {
    BEGIN(NEEDS_NOTHING);
    *device = ordinal;
    return ordinal < gpu_count ? SUCCESS : INVALID_VALUE;
}

StreamStatus cuDeviceGetName(char *name, int bytes, int device) {
    BEGIN(NEEDS_NOTHING);
    snprintf(name, (size_t)bytes, "Stand-in %s", gpus[device].target);
    return SUCCESS;
}

StreamStatus cuDeviceGetAttribute(int *value, DeviceAttribute attribute, int device) {
    BEGIN(NEEDS_NOTHING);
    *value = attribute == ATTRIBUTE_MAJOR          ? gpus[device].capability / 10
             : attribute == ATTRIBUTE_MINOR        ? gpus[device].capability % 10
             : attribute == ATTRIBUTE_SHARED_BYTES ? gpus[device].shared_bytes
                                                   : count_units();
    return SUCCESS;
}

StreamStatus cuDeviceTotalMem_v2(size_t *bytes, int device) {
    BEGIN(NEEDS_NOTHING);
    *bytes = (size_t)memory_total();
    return device < gpu_count ? SUCCESS : INVALID_VALUE;
}

StreamStatus cuDevicePrimaryCtxRetain(ContextHandle *context, int device) {
    BEGIN(NEEDS_NOTHING);
    *context = &gpus[device];
    gpus[device].users++;
    stand_in_control.objects++;
    return SUCCESS;
}

StreamStatus cuDevicePrimaryCtxRelease_v2(int device) {
    pthread_mutex_lock(&lock);
    gpus[device].users--;
    stand_in_control.objects--;
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

StreamStatus cuCtxGetCurrent(ContextHandle *context) {
    *context = current;
    return SUCCESS;
}

StreamStatus cuCtxSetCurrent(ContextHandle context) {
    current = context;
    return SUCCESS;
}

#endif
