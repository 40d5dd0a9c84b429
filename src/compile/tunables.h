/* What a build has that can be tuned, and the settings that it takes for each. */
#ifndef TAPER_COMPILE_TUNABLES_H
#define TAPER_COMPILE_TUNABLES_H

#include "compile/build.h"
#include "compile/tunings.h"

/* A layer, whose setting decides what kernels it becomes; or a kernel. Equal ones are one. */
struct Tunable {
    const char *key;
    bool is_layer;
    const Kernel *kernel; /* the first */
    Setting knobs;        /* those that bear on it, with the values that they took */
    Setting wanted;       /* those that were not left to the defaults */
    LIST(int) launches;
    uint64_t fingerprint; /* of its code */
};

TuningPlace tuning_place(const CompileOptions *options);

/* NULL if it has none of that key. */
const Tunable *build_tunable(const Build *build, const char *key);
/* A rough cost, to rank settings. Infinite for one that does not fit the device. */
double tunable_cost(const Build *build, const Tunable *tunable, const Setting *setting);

/* Serves the making of one build. */
typedef struct {
    Arena *arena;
    Build *build;
    Graph *graph; /* takes the notes */
    const Map *settings;
    Tunings database;
} Chooser;

Chooser *chooser_create(Arena *arena, Arena *scratch, Build *build, Graph *graph);
/* The setting for a kernel, which fits it; or NULL. */
const Setting *chooser_setting(Chooser *chooser, const Kernel *kernel, const char *key);
/* The build's launches from `first` on are this kernel's. */
void chooser_record(Chooser *chooser, const Kernel *kernel, const char *key, const Setting *knobs,
                    int first);

#endif
