/* Writes a model as a library that needs no taper and no compiler; docs/standalone.md describes the
 * folder. */
#ifndef TAPER_STANDALONE_STANDALONE_H
#define TAPER_STANDALONE_STANDALONE_H

#include "compile/methods.h"

typedef enum { WEIGHTS_EITHER, WEIGHTS_EMBEDDED, WEIGHTS_FILE } WeightPlace;

typedef struct {
    const char *folder;
    const char *name;       /* of the files, and the prefix of the symbols */
    DeviceList targets;     /* best first, and all of one architecture */
    CompileOptions compile; /* but for its device and sizes */
    bool fixes_threads;     /* instances get as many by default, whatever the machine */
    WeightPlace weights;
    bool prepacks_all; /* however large that makes them */
} StandaloneOptions;

/* The weights that a target must still prepack when it is loaded. */
typedef struct {
    int64_t bytes;
    bool is_forced; /* since its code does not run on this machine */
} LoadWork;

typedef struct {
    LIST(Builds) variants;    /* one for each target and companion, best first */
    LIST(LoadWork) loads;     /* for each of those */
    LIST(const char *) files; /* in the folder */
    int64_t weight_bytes;
    bool embeds;
} Standalone;

static inline const Device *variant_device(const Builds *variant) {
    return variant->items[0]->options.device;
}

/* Rejects what cannot be a library's name. */
void standalone_check_name(const char *name);
/* The folder may hold other files, and what an earlier call wrote there is replaced. A failure
 * before the libraries are complete leaves it as it was. */
Standalone standalone_write(Arena *arena, const Methods *methods, const StandaloneOptions *options);

#endif
