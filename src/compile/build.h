/* From a graph to generated source, which is called a build. */
#ifndef TAPER_COMPILE_BUILD_H
#define TAPER_COMPILE_BUILD_H

#include "codegen/gpu/schedule.h"
#include "compile/mode.h"
#include "ranks/ranks.h"

typedef enum { AUTOCAST_OFF, AUTOCAST_BF16, AUTOCAST_FP16, AUTOCAST_TF32 } Autocast;

/* As users write them. */
extern const char *const autocast_names[4];

static inline DType autocast_dtype(Autocast autocast) {
    return autocast == AUTOCAST_BF16 ? BF16 : autocast == AUTOCAST_FP16 ? F16 : F32;
}

typedef struct {
    const Device *device;
    int threads;
    const char *cache_directory; /* or NULL for the default */
    int64_t cache_limit;         /* the bytes of prepared weights that it may hold */
    const int64_t *sizes;        /* if not NULL, symbol i is specialized to sizes[i] */
    bool trains;   /* the graph is a training step, to be compiled in the mode that it has */
    Mode mode;     /* or else the one to put it in, */
    uint64_t seed; /* and for its random numbers */
    Autocast autocast;
    bool avoids_winograd;
    bool writes_inputs;      /* those that the model writes; otherwise only its outputs show that */
    bool resets_state;       /* over a data set, each batch starts from the file's buffers */
    Ranks *ranks;            /* those that share the work and the cache; or NULL */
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
    bool has_short_sums;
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

/* One for each method. */
typedef LIST(const Build *) Builds;

/* Switches to eval mode, optimizes, lowers and prints. Needs no compiler and reads no weight but
 * zero points. The graph is not touched, and its weights must stay readable until program_create
 * returns. */
Build *build_create(Arena *arena, const Graph *graph, const CompileOptions *options);

/* The prelude and all the kernels as one file, in which source i defines kernel_i. */
Text build_whole_source(Arena *arena, const Build *build);

#endif
