/* Finds a vendor's shared library at run time, so that one binary runs with or without it. */
#ifndef TAPER_DEVICE_VENDOR_LIBRARY_H
#define TAPER_DEVICE_VENDOR_LIBRARY_H

#include "base/arena.h"

typedef struct {
    const char *what;         /* "the CUDA driver" */
    const char *const *names; /* best first, and NULL-terminated */
    /* The toolkit's folder, by variable and by custom, for what the loader misses. Or NULL. */
    const char *home_variable, *home;
    const char *remedy;
} LibraryQuery;

typedef struct {
    void *handle;
    const char *name;
} VendorLibrary;

/* $TAPER_GPU_LIBRARIES, if set, is the only folder that is searched. The library is never
 * unloaded, since drivers leave threads and exit handlers behind. */
VendorLibrary vendor_library_open(Arena *arena, const LibraryQuery *query);
/* Loads a file from the library's own folder, if it is there, so that the library finds it. */
void vendor_library_open_beside(Arena *arena, VendorLibrary library, const char *name);
/* Fails if the library lacks it. */
void *vendor_symbol(VendorLibrary library, const char *name);

#define VENDOR_BIND(pointer, library, name) \
    ((pointer) = (__typeof__(pointer))vendor_symbol(library, name))

#endif
