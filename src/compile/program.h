/* From a graph to running code. A build is the generated source; a program is that source loaded,
 * with its weights prepared; an instance is a program's working memory, state and threads. */
#ifndef TAPER_COMPILE_PROGRAM_H
#define TAPER_COMPILE_PROGRAM_H

#include "codegen/gpu/schedule.h"
#include "compile/cache.h"
#include "compile/mode.h"
#include "compile/workspace.h"
#include "graph/graph.h"
#include "ranks/ranks.h"

typedef enum { AUTOCAST_OFF, AUTOCAST_BF16, AUTOCAST_FP16 } Autocast;

/* As users write them. */
extern const char *const autocast_names[3];

static inline DType autocast_dtype(Autocast autocast) {
    return autocast == AUTOCAST_BF16 ? BF16 : autocast == AUTOCAST_FP16 ? F16 : F32;
}

typedef struct {
    const Device *device;
    int threads;
    const char *cache_directory; /* or NULL for the default */
    const int64_t *sizes;        /* if not NULL, symbol i is specialized to sizes[i] */
    bool trains;   /* the graph is a training step, to be compiled in the mode that it has */
    Mode mode;     /* or else the one to put it in, */
    uint64_t seed; /* and for the draws of that */
    Autocast autocast;
    bool avoids_winograd;
    bool writes_inputs;      /* those that the model writes; otherwise only its outputs show that */
    bool resets_state;       /* over a data set, each batch starts from the file's buffers */
    Ranks *ranks;            /* those that share the work and the cache, on CPUs; or NULL */
    const char *tuning_file; /* the tuning database, or NULL for the cache's */
    const Map *settings;     /* if not NULL, a Setting by key, in place of that database */
    /* On a GPU: gives each buffer a block of its own and waits for each launch, so that a stray
     * access is caught and its kernel named. $TAPER_GPU_CAUTIOUS sets it too. */
    bool is_cautious;
    /* If not NULL, it may change each kernel's default schedule on a GPU. */
    void (*adjust_gpu_schedule)(void *context, const Kernel *kernel, GpuSchedule *schedule);
    void *adjust_context;
} CompileOptions;

/* One launch. Its figures are for the example's sizes. */
typedef struct {
    bool prepares;        /* runs once, on frozen weights */
    int kernel;           /* index into the build's sources, or -1 for an exchange's */
    const char *layer;    /* a file's text, so escape it */
    const char *summary;  /* what it computes: "conv+add+relu f32[1, 64, 56, 56]" */
    const char *schedule; /* how: "tile 6x16 ..." */
    double flops, bytes;
    double product_flops; /* the part that contractions do */
    DType multiplies;     /* their first operand's */
} Launch;

typedef struct Plan Plan;
typedef struct Tunable Tunable;

typedef struct {
    CompileOptions options;
    const Graph *graph;              /* after the passes; its notes are for the user */
    const struct Manifest *manifest; /* of a compiled folder, which has no source; or NULL */
    const char *prelude;
    LIST(const char *) sources; /* each distinct kernel once, as in CachedKernel */
    LIST(Launch) launches;
    int64_t weight_bytes, arena_bytes; /* prepared weights; working memory for the example */
    /* What a run gives to exchanges, and a checksum of their order, which all ranks must share. */
    int64_t exchanged_bytes;
    uint32_t exchanges_checksum;
    const Plan *plan;
    LIST(Tunable *) tunables;
    Map tunables_by_key;
} Build;

typedef struct Program Program;
typedef struct Instance Instance;

/* Switches to eval mode, optimizes, lowers and prints. Needs no compiler and reads no weight but
 * zero points. The graph is not touched, and its weights must stay readable until program_create
 * returns. */
Build *build_create(Arena *arena, const Graph *graph, const CompileOptions *options);

char *build_prelude(Arena *arena, const Device *device);

/* The prelude and all the kernels as one file, in which source i defines kernel_i. */
Text build_whole_source(Arena *arena, const Build *build);

/* Immutable, and independent of the model from here on. The build must outlive it. */
Program *program_create(Arena *arena, const Build *build);
CacheReport program_cache_report(const Program *program);

/* Serves one thread at a time. The program must outlive it. */
Instance *instance_create(Arena *arena, const Program *program);
/* Without this, live weights come back from a GPU after every run. */
void instance_share_memory(Instance *instance, Workspace *workspace);
/* Checks the inputs' dtypes and shapes, grows the working memory, and gives each output its dtype
 * and shape, leaving its data pointer alone. Cheap if the shapes are those of the last call. */
void instance_bind(Instance *instance, int input_count, const Tensor *inputs, Tensor *outputs);
/* Runs on dense tensors of the shapes last bound, and allocates nothing. Outputs must not overlap
 * inputs. If `seconds` is not NULL, each launch's time is added to its entry. */
void instance_run(Instance *instance, const Tensor *inputs, const Tensor *outputs, double *seconds);
/* The time that a GPU's kernels took in the last run, without the copies to and from it. */
double instance_device_seconds(const Instance *instance);
/* Puts the buffers that the model writes back to their values in the file. */
void instance_reset(Instance *instance);

#endif
