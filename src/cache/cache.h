/* Turns kernel source into loaded code, through a cache on disk that is keyed by content. */
#ifndef TAPER_CACHE_CACHE_H
#define TAPER_CACHE_CACHE_H

#include "device/driver.h"

typedef struct {
    /* C text that defines the one external function KERNEL. Several are compiled as one file,
     * after the prelude, each with KERNEL defined as a name of its own. */
    const char *source;
    /* One of these is filled in. */
    void (*function)(void);
    DeviceFunction *on_device;
    int spilled_bytes; /* of a thread; 0 on a CPU, and where the driver does not tell */
} CachedKernel;

typedef struct {
    const Device *device;
    const char *prelude;
    const char *directory; /* NULL: $TAPER_CACHE, else $XDG_CACHE_HOME/taper, else ~/.cache/taper */
    int jobs;              /* compilers to run at once */
    bool takes_turns;      /* with other processes, which are likely to need the same kernels */
} CacheRequest;

typedef struct {
    int compiled, reused;
    double seconds;    /* spent finding, compiling and loading */
    const char *note;  /* such as why the cache could not be used; or NULL */
    bool maps_weights; /* they were there too, prepared */
} CacheReport;

/* The kernels' sources are distinct. Their code stays loaded until `arena` is freed. */
CacheReport cache_load(Arena *arena, const CacheRequest *request, int count, CachedKernel *kernels);

#endif
