/* An instance on a GPU, for the files that make it up. */
#ifndef TAPER_PROGRAM_GPU_INSTANCE_H
#define TAPER_PROGRAM_GPU_INSTANCE_H

#include "program/internal.h"

enum { KEPT_BINDINGS = 16 };

/* An input or output. Recorded launches have fixed addresses, so kernels use a caller's device
 * memory only for as long as each run brings the same, as it does a weight's. Any other tensor is
 * copied. */
typedef struct {
    const Buffer *buffer;
    bool is_input, is_written;
    void *home;     /* the caller's memory, in every run so far; or NULL */
    bool is_copied; /* from now on */
    /* In the run in hand */
    void *data;
    bool is_on_device;
} GpuPort;

typedef struct {
    int64_t bytes;
    void *home;     /* or NULL, if it is copied to and from */
    int64_t offset; /* this place in the instance's room for ports */
} BoundPort;

typedef struct {
    int step;
    int64_t iteration;
} StepLaunch;

/* Some consecutive launches of a run, which are recorded together. */
typedef struct {
    LIST(StepLaunch) launches;
    Recording *recording; /* or NULL */
    bool calls_ranks;     /* in its one step, which has no kernel */
} Segment;

/* All that depends on where the ports are. */
typedef struct {
    Arena *arena;
    bool is_whole, is_recorded;
    int64_t moves;                      /* of the room for ports, when it was made */
    int64_t inputs_offset, ports_bytes; /* the fault comes first, and then the outputs */
    ReadyStep *steps;
    LIST(Segment) segments;
} Launches;

/* All that depends on the sizes. */
typedef struct {
    Arena *arena;
    Workspace *workspace; /* NULL until the binding is whole */
    int64_t moves;        /* the workspace's, at that time */
    int64_t last_use;
    bool is_on_trial; /* it displaced another, and has not run yet */
    int64_t *sizes;
    DeviceAddress *addresses; /* by buffer id */
    BoundPort *ports;
    LIST(Resident *) residents;
    CachedKernel **wide_kernels; /* by step, where its indices need 64 bits */
    Launches launches;
} Binding;

typedef struct {
    Event *event;
    int step; /* that ends at it */
} Mark;

typedef struct GpuExchange GpuExchange;

struct GpuInstance {
    Arena *arena;
    const Program *program;
    const Plan *plan;
    const Driver *driver;
    bool is_cautious, can_fault;
    Queue *queue;
    DeviceAddress *addresses; /* by buffer id, of those that no size bears on */
    LIST(GpuPort) ports;      /* the outputs first */
    Room room;                /* for the fault, and the ports that are copied */
    int64_t moves;            /* of that room */
    Arena *staging_arena;
    char *staging; /* the room's first bytes, on the host */
    int64_t staging_bytes;
    bool fault_is_clear;
    Binding bindings[KEPT_BINDINGS], *binding;
    int64_t binds;
    Map wide_kernels;            /* by source */
    GpuExchange **exchanges;     /* by step, for those that start one or wait for it; or NULL */
    LIST(GpuExchange *) offered; /* and not yet started */
    Event *start, *end;
    LIST(Mark) marks;
    int marked; /* in the run in hand, or -1 if it is not timed step by step */
};

/* ---- gpu_bindings.c ---- */

/* Makes the binding's launches again, if the ports are no longer where they have them. */
void gpu_renew_launches(GpuInstance *instance);

/* ---- gpu_exchanges.c ---- */

void gpu_list_exchanges(GpuInstance *instance);
/* Offers that step's exchange, or waits for it. */
void gpu_call_ranks(GpuInstance *instance, int step);
void gpu_start_exchanges(GpuInstance *instance);

/* ---- gpu_ports.c ---- */

void gpu_list_ports(GpuInstance *instance);
/* Notes where this run's tensors are. Returns whether any lies in host memory. */
bool gpu_take_ports(GpuInstance *instance, const Tensor *inputs, const Tensor *outputs,
                    const OnDevice *on_device);
bool gpu_ports_have_moved(const GpuInstance *instance);
void gpu_place_ports(GpuInstance *instance);
void gpu_send_inputs(GpuInstance *instance, Queue *queue, bool uses_host);
/* If it `waits`, it reports any fault, which leaves the inputs as they were. */
void gpu_fetch_outputs(GpuInstance *instance, Queue *queue, bool waits);

#endif
