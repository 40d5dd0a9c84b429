#include "device/nccl.h"

#include "base/text.h"
#include "device/streams.h"

#include <string.h>

#undef ROWS
#define ROWS "device/vendor/nccl.def"
#define TYPE(name, type, nccl) typedef type name;
#define CONSTANT(name, value, nccl) enum { name = (value) };
#include "device/vendor/rows.h"

struct Nccl {
    Arena *arena;
    const StreamDriver *stream;
    Queue *queue;
    NcclCommunicator communicator; /* or NULL */
#define CALL(result, name, parameters) result(*name) parameters;
#include "device/vendor/rows.h"
};

static void check(const Nccl *nccl, const char *call, NcclStatus status) {
    if (status)
        fail_with(ERROR_DEVICE, "%s failed on %s: %s (%d)", call, nccl->stream->driver.name,
                  nccl->ncclGetErrorString(status), status);
}

/* The library works on the thread's current GPU. */
#define DO(nccl, call, ...) \
    do { \
        const StreamDriver *stream = (nccl)->stream; \
        Current before; \
        stream_check(stream, #call, stream->vendor->enter(stream, &before)); \
        NcclStatus outcome = (nccl)->call(__VA_ARGS__); \
        stream_check(stream, #call, stream->vendor->leave(stream, before)); \
        check(nccl, #call, outcome); \
    } while (0)

static void disconnect(Nccl *nccl, NcclStatus (*call)(NcclCommunicator)) {
    const StreamDriver *stream = nccl->stream;
    Current before;
    if (nccl->communicator && !stream->vendor->enter(stream, &before)) {
        call(nccl->communicator);
        stream->vendor->leave(stream, before);
    }
    nccl->communicator = NULL;
}

void nccl_abort(void *nccl) {
    disconnect(nccl, ((Nccl *)nccl)->ncclCommAbort);
}

static void destroy(void *nccl) {
    disconnect(nccl, ((Nccl *)nccl)->ncclCommDestroy);
}

Nccl *nccl_load(Arena *arena, const Driver *driver) {
    if (driver->calls != &stream_calls)
        unsupported("only CUDA and HIP have a library for that");
    Nccl *nccl = NEW(arena, Nccl);
    nccl->arena = arena;
    nccl->stream = (const StreamDriver *)driver;
    VendorLibrary library = vendor_library_open(arena, nccl->stream->vendor->collectives);
#define CALL(result, name, parameters) VENDOR_BIND(nccl->name, library, #name);
#include "device/vendor/rows.h"
    nccl->queue = driver->calls->queue(driver, arena);
    arena_defer(arena, destroy, nccl);
    return nccl;
}

const char *nccl_bus_address(const Nccl *nccl) {
    enum { ADDRESS_BYTES = 32 };
    const StreamDriver *stream = nccl->stream;
    char *address = arena_alloc(nccl->arena, ADDRESS_BYTES + 1, 1);
    stream_check(stream, stream->api->get_bus_address_symbol,
                 stream->api->get_bus_address(address, ADDRESS_BYTES, stream->device));
    return address;
}

/* Two letters for each byte. */
const char *nccl_invitation(const Nccl *nccl) {
    NcclId id = {0};
    DO(nccl, ncclGetUniqueId, &id);
    Text text = text_start(nccl->arena);
    for (size_t i = 0; i < sizeof id; i++)
        text_add(&text, "%c%c", 'a' + (uint8_t)id.bytes[i] / 16, 'a' + (uint8_t)id.bytes[i] % 16);
    return text.chars;
}

void nccl_connect(Nccl *nccl, const char *invitation, int rank, int count) {
    NcclId id;
    ensure(strlen(invitation) == 2 * sizeof id);
    for (size_t i = 0; i < sizeof id; i++)
        id.bytes[i] = (char)((invitation[2 * i] - 'a') * 16 + invitation[2 * i + 1] - 'a');
    NcclCommunicator communicator = NULL;
    DO(nccl, ncclCommInitRank, &communicator, count, id, rank);
    nccl->communicator = communicator;
}

Queue *nccl_queue(const Nccl *nccl) {
    return nccl->queue;
}

void nccl_all_reduce(const Nccl *nccl, const Tensor *form, bool adds, DeviceAddress given,
                     DeviceAddress result) {
    DO(nccl, ncclAllReduce, stream_pointer(given), stream_pointer(result),
       (size_t)tensor_count(form), form->dtype == F64 ? NCCL_F64 : NCCL_F32,
       adds ? NCCL_SUM : NCCL_MAXIMUM, nccl->communicator, nccl->queue);
}

void nccl_check(const Nccl *nccl) {
    NcclStatus status = 0;
    DO(nccl, ncclCommGetAsyncError, nccl->communicator, &status);
    check(nccl, "an all-reduce", status);
}
