/* A folder from `taper compile`, as a model. Its library is called only through its header's
 * functions, which never change, so a folder outlasts the release that wrote it. */
#ifndef TAPER_PROGRAM_LIBRARY_H
#define TAPER_PROGRAM_LIBRARY_H

#include "graph/model.h"
#include "program/program.h"

/* A .pt2 file, or such a folder. */
Model *model_load_any(Arena *arena, const char *path, const char *name);
/* As build_create, for either. `graph` is the model's, or one made from it. */
Build *model_build(Arena *arena, const Model *model, const Graph *graph,
                   const CompileOptions *options);

/* Each does the work of the program_ or instance_ function of its name. */
typedef struct Library Library;
typedef struct LibraryInstance LibraryInstance;

Library *library_load(Arena *arena, const Build *build);
LibraryInstance *library_instance_create(Arena *arena, const Library *library);
/* The inputs have given these sizes. */
void library_bind(LibraryInstance *instance, const Tensor *inputs, const int64_t *sizes);
void library_run(LibraryInstance *instance, const Tensor *inputs, const Tensor *outputs);
void library_reset(LibraryInstance *instance);

#endif
