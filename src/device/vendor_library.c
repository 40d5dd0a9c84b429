#include "device/vendor_library.h"

#include "base/environment.h"
#include "base/text.h"

#include <dlfcn.h>
#include <limits.h>
#include <string.h>

typedef LIST(const char *) Prefixes;

static void add_home(Arena *arena, Prefixes *prefixes, const char *home) {
    if (!home)
        return;
    PUSH(arena, *prefixes, string_format(arena, "%s/lib/", home));
    PUSH(arena, *prefixes, string_format(arena, "%s/lib64/", home));
}

VendorLibrary vendor_library_open(Arena *arena, const LibraryQuery *query) {
    const char *only = environment_value("TAPER_GPU_LIBRARIES");
    Prefixes prefixes = {0};
    PUSH(arena, prefixes, only ? string_format(arena, "%s/", only) : "");
    if (!only && query->home) {
        add_home(arena, &prefixes, environment_value(query->home_variable));
        add_home(arena, &prefixes, query->home);
    }
    const char *fault = NULL; /* of a file that is there */
    for (const char *const *name = query->names; *name; name++) {
        FOR_EACH (prefix, prefixes) {
            const char *path = string_format(arena, "%s%s", *prefix, *name);
            void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
            if (handle)
                return (VendorLibrary){handle, path};
            const char *said = dlerror();
            bool is_absent = string_starts_with(said, path) && strstr(said, "cannot open");
            if (!fault && !is_absent)
                fault = string_copy(arena, said);
        }
    }
    if (fault)
        unsupported("%s cannot be loaded: %s", query->what, fault);
    if (only)
        unsupported("%s (%s) is not in TAPER_GPU_LIBRARIES, %s", query->what, query->names[0],
                    only);
    unsupported("%s (%s) was not found; %s", query->what, query->names[0], query->remedy);
}

void vendor_library_open_beside(Arena *arena, VendorLibrary library, const char *name) {
    char folder[PATH_MAX];
    if (dlinfo(library.handle, RTLD_DI_ORIGIN, folder) != 0 ||
        !dlopen(string_format(arena, "%s/%s", folder, name), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE))
        dlerror(); /* the library will seek it elsewhere, and say so if it fails */
}

void *vendor_symbol(VendorLibrary library, const char *name) {
    void *symbol = dlsym(library.handle, name);
    if (!symbol)
        unsupported("%s is too old: it lacks %s", library.name, name);
    return symbol;
}
