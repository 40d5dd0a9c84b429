/* From a build to running code. A program is its source loaded, with the weights prepared (folded
 * and prepacked); an instance is a program's working memory, state and threads. */
#ifndef TAPER_PROGRAM_PROGRAM_H
#define TAPER_PROGRAM_PROGRAM_H

#include "cache/cache.h"
#include "compile/methods.h"
#include "program/workspace.h"

typedef struct Program Program;
typedef struct Instance Instance;

/* Immutable, and independent of the model from here on. The build must outlive it. */
Program *program_create(Arena *arena, const Build *build);
/* The same for each of a model's methods, which are the ones that were built. A large model's
 * prepared weights come from the cache, or go there. */
Program *const *programs_create(Arena *arena, const Methods *methods, Builds builds);
const Device *program_device(const Program *program);
CacheReport program_cache_report(const Program *program);
/* The most bytes that one of that tunable's kernels keeps outside its registers. */
int program_spills(const Program *program, const char *key);

/* Serves one thread at a time. The program must outlive it. */
Instance *instance_create(Arena *arena, const Program *program);
/* One for each of those programs. They have one state, and together serve one thread at a time. */
Instance *const *instances_create(Arena *arena, Program *const *programs, int count);
/* Without this, live weights come back from a GPU after every run. */
void instance_share_memory(Instance *instance, Workspace *workspace);
/* Checks the inputs' dtypes and shapes, grows the working memory, and gives each output its dtype
 * and shape, leaving its data pointer alone. A size that depends on data is at its bound. Cheap if
 * the shapes are those of the last call. */
void instance_bind(Instance *instance, int input_count, const Tensor *inputs, Tensor *outputs);
/* Runs on dense tensors of the shapes last bound, and on a CPU allocates nothing. Outputs must not
 * overlap inputs. If `seconds` is not NULL, each launch's time is added to its entry. */
void instance_run(Instance *instance, const Tensor *inputs, const Tensor *outputs, double *seconds);

/* A caller's CUDA or HIP stream, and which of its tensors lie on that GPU. */
typedef struct {
    Queue *stream;
    bool *inputs, *outputs;
} OnDevice;

/* As instance_run, but behind the stream's work. The run is left going, unless it has a tensor in
 * host memory or a fault to look for. */
void instance_enqueue(Instance *instance, const Tensor *inputs, const Tensor *outputs,
                      const OnDevice *on_device);
/* Until that run has ended. It must have, before the instance is freed. */
void instance_wait(Instance *instance);
/* Gives each output the shape that it came to in the last run. Its elements are dense in that. */
void instance_settle(const Instance *instance, Tensor *outputs);
/* The time that a GPU's kernels took in the last run, without the copies to and from it. */
double instance_device_seconds(const Instance *instance);
/* Puts the buffers that the model writes back to their values in the file. Reset all the methods'
 * instances, since each resets only a part. */
void instance_reset(Instance *instance);

#endif
