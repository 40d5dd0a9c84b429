#include "device/driver.h"

#include "base/integer.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <unistd.h>

void drivers_require_own_process(void) {
    static _Atomic pid_t user;
    pid_t first = 0, own = getpid();
    if (!atomic_compare_exchange_strong(&user, &first, own) && first != own)
        fail_with(ERROR_DEVICE, "a GPU's driver does not survive fork; start the process afresh, "
                                "or fork before the first use of a GPU");
}

DeviceBlock *device_allocate(const Driver *driver, Arena *arena, int64_t bytes,
                             const char *purpose) {
    /* Drivers refuse an empty block. */
    DeviceBlock *block = driver->calls->allocate(driver, arena, max_int(bytes, 1));
    if (!block)
        fail_with(ERROR_MEMORY,
                  "out of device memory: %s needs %" PRId64 " bytes, and %s can give %" PRId64,
                  purpose, bytes, driver->name, driver->calls->available_bytes(driver));
    return block;
}

typedef struct {
    const Driver *driver;
    void (*release)(const Driver *, void *);
    void *handle;
} Owned;

static void release_owned(void *argument) {
    const Owned *owned = argument;
    owned->release(owned->driver, owned->handle);
}

void driver_defer(const Driver *driver, Arena *arena, void (*release)(const Driver *, void *),
                  void *handle) {
    arena_defer(arena, release_owned,
                arena_copy(arena, &(Owned){driver, release, handle}, 1, sizeof(Owned)));
}
