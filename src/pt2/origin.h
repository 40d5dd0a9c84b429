/* What a model keeps of its archive besides the weights, so that it can be written back. */
#ifndef TAPER_PT2_ORIGIN_H
#define TAPER_PT2_ORIGIN_H

#include "base/sha256.h"
#include "graph/model.h"
#include "pt2/layout.h"
#include "pt2/tensor_meta.h"

typedef struct {
    const char *name;
    const Storage *contents;
} ExtraFile;
typedef LIST(ExtraFile) ExtraFiles;

/* The number of classes that a program records, and that of the heads which have replaced its own.
 */
typedef struct {
    int64_t before, after;
} ClassChange;

typedef struct Origin {
    const Storage *program; /* its JSON */
    const Storage *samples; /* the pickled example inputs, or NULL */
    ExtraFiles extras;      /* the user's, and not taper's own */
    ClassChange classes;    /* or zeros */
    const char *calls;      /* with new heads, as origin_calls gave them; otherwise NULL */
} Origin;

/* Sets the model's origin and metadata. */
void origin_attach(Arena *arena, const Layout *layout, Model *model);
/* A tree that the caller may change. */
Json *origin_program(Arena *arena, const Model *model);
/* The program's operators and their arguments. Unlike the graph's text, they stay the same in every
 * version of taper. This drops the nodes' metadata from `program`. */
const char *origin_calls(Arena *arena, Json *program);
void origin_hash_calls(Arena *arena, const Model *model, Sha256 *hash);
/* A copy of the model, with copies of its weights, whose graph is imported from `program`. */
Model *origin_reimport(Arena *arena, const Model *model, Json *program);

/* All its bytes. */
Bytes storage_read(Arena *arena, const Storage *storage);
Geometry geometry_of(const Weight *weight);

/* pt2.c: gives a model that has its weights, which must be its own to change, a graph. */
void program_import(Arena *arena, Model *model, Json *root);

#endif
