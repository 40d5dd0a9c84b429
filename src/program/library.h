/* A folder from `taper compile`, as a model. Its library is called only through its header's
 * functions, which never change, so a folder outlasts the release that wrote it. */
#ifndef TAPER_PROGRAM_LIBRARY_H
#define TAPER_PROGRAM_LIBRARY_H

#include "graph/model.h"
#include "program/program.h"

/* A .pt2 file, or such a folder. */
Model *model_load_any(Arena *arena, const char *path, const char *name);
/* All the models of either. */
Models model_load_all(Arena *arena, const char *path);
/* Whether it is an archive of which model_load_any must be told a name. */
bool model_needs_name(Arena *arena, const char *path);
/* As build_create, for either. `graph` is the model's, or one made from it. */
Build *model_build(Arena *arena, const Model *model, const Graph *graph,
                   const CompileOptions *options);
/* As methods_build, for either. */
Builds model_build_all(Arena *arena, const Methods *methods, const CompileOptions *options);

/* Each does the work of the program_ or instance_ function of its name. `first` is that of the
 * first method, or NULL for that one. */
typedef struct Library Library;
typedef struct LibraryInstance LibraryInstance;

Library *library_load(Arena *arena, const Build *build, const Library *first);
LibraryInstance *library_instance_create(Arena *arena, const Library *library,
                                         const LibraryInstance *first);
/* The inputs have given these sizes. */
void library_bind(LibraryInstance *instance, const Tensor *inputs, const int64_t *sizes);
void library_run(LibraryInstance *instance, const Tensor *inputs, const Tensor *outputs);
void library_settle(const LibraryInstance *instance, int index, Tensor *output);
void library_reset(LibraryInstance *instance);

#endif
