/* The file that says what a folder from `taper compile` holds; docs/standalone.md describes it. */
#ifndef TAPER_PROGRAM_MANIFEST_H
#define TAPER_PROGRAM_MANIFEST_H

#include "compile/build.h"
#include "graph/model.h"

#define MANIFEST_FILE "model.json"

typedef struct {
    const char *name;
    int64_t weight_bytes, arena_bytes; /* as a build has them */
} ManifestTarget;

typedef LIST(const char *) FileNames;

/* As one of the library's methods sees it. */
typedef struct Manifest {
    const char *folder; /* absolute; only reading sets it */
    const char *name;
    const char *weights; /* their file, or NULL if they are embedded */
    LIST(ManifestTarget) targets;
    Autocast autocast;
    Mode mode;     /* never unchosen */
    uint64_t seed; /* of that mode's draws, and of random nodes, */
    bool draws;    /* if some method has any */
    ModelMetadata metadata;
    FileNames files;
    /* The rest differs from one method to the next. */
    const char *method;
    int index;         /* only reading sets it, */
    bool has_siblings; /* and this */
    Graph *graph;      /* only its inputs, constants and symbols and its outputs' types count */
    bool has_state;
    bool mixes_rows; /* copies that filled up a batch of pictures would change its results */
} Manifest;

typedef LIST(Manifest) Manifests;

const char *manifest_print(Arena *arena, Manifests methods);
Manifests manifest_read(Arena *arena, const char *folder);
/* Only the files, whatever the version; none if the manifest is not taper's. */
FileNames manifest_files(Arena *arena, const char *folder);
/* Whether it is a letter, and then letters, digits and underscores. */
bool manifest_is_name(const char *name);

#endif
