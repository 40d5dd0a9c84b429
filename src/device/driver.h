/* A GPU's driver, whichever vendor's it is. Every call checks its status and fails in the vendor's
 * words. What a call makes belongs to the arena that it is given, which must not outlive the
 * device's. Any thread may call, and a queue serves one at a time. */
#ifndef TAPER_DEVICE_DRIVER_H
#define TAPER_DEVICE_DRIVER_H

#include "base/bytes.h"
#include "device/gpu.h"

typedef struct Queue Queue;
typedef struct Event Event;
typedef struct Recording Recording;
typedef struct DeviceBlock DeviceBlock;
typedef struct DeviceModule DeviceModule;
typedef struct DeviceFunction DeviceFunction;

typedef struct {
    DeviceBlock *block;
    int64_t offset; /* in bytes */
} DeviceAddress;

typedef enum {
    ARGUMENT_ADDRESS, /* in OpenCL, which cannot point into a block, two: the block and the offset
                       */
    ARGUMENT_BLOCK,   /* the address of a block's start */
    ARGUMENT_I64,
    ARGUMENT_I32,
} KernelArgumentKind;

typedef struct {
    KernelArgumentKind kind;
    union {
        DeviceAddress address;
        int64_t i64;
        int32_t i32;
    };
} KernelArgument;

typedef struct {
    DeviceFunction *function;
    int64_t blocks;
    int threads;
    int shared_bytes;
    int cluster;   /* blocks that run together and read each other's shared memory; or 0 */
    bool overlaps; /* it may start before the launch ahead of it ends, and waits for that itself */
    LIST(KernelArgument) arguments;
} Dispatch;

typedef struct {
    /* Makes the context. Nothing else may be called before it. */
    void (*connect)(Driver *, Arena *);

    /* NULL if the device has too little memory. The contents are undefined. */
    DeviceBlock *(*allocate)(const Driver *, Arena *, int64_t bytes);
    /* The size of the largest block that might be had now. */
    int64_t (*available_bytes)(const Driver *);
    /* Host memory that is quick to copy to and from. */
    void *(*allocate_host)(const Driver *, Arena *, int64_t bytes);

    /* NULL if the driver's source goes to a compiler of its own: see gpu_compile. */
    Bytes (*compile)(const Driver *, Arena *, const char *source, const char *const *flags);
    DeviceModule *(*load)(const Driver *, Arena *, Bytes binary);
    DeviceFunction *(*function)(const Driver *, Arena *, DeviceModule *, const char *name);
    /* A thread's memory outside its registers: spills, and the stack of a function such as sin. */
    int (*spilled_bytes)(const Driver *, DeviceFunction *);

    /* A queue works in order. Host memory that it was given must be left alone until `finish`. */
    Queue *(*queue)(const Driver *, Arena *);
    void (*upload)(const Driver *, Queue *, DeviceAddress to, const void *from, int64_t bytes);
    void (*download)(const Driver *, Queue *, void *to, DeviceAddress from, int64_t bytes);
    void (*copy)(const Driver *, Queue *, DeviceAddress to, DeviceAddress from, int64_t bytes);
    void (*launch)(const Driver *, Queue *, const Dispatch *);
    void (*finish)(const Driver *, Queue *);

    /* Captures what launch_all(context) launches on the queue, without running it. The result is
     * NULL if another thread of the process broke the capture. Both are NULL if the driver has no
     * such thing. */
    Recording *(*record)(const Driver *, Arena *, Queue *, void (*launch_all)(void *),
                         void *context);
    void (*replay)(const Driver *, Queue *, Recording *);

    /* An event takes the device's time when the queue reaches its latest mark. */
    Event *(*event)(const Driver *, Arena *);
    void (*mark)(const Driver *, Queue *, Event *);
    double (*seconds_between)(const Driver *, Event *start, Event *end);

    /* All NULL, unless the caller's streams can serve as queues, and its pointers as blocks. */
    Event *(*fence)(const Driver *, Arena *); /* an event that takes no time */
    /* The queue's later work, or else the host, waits for the fence's latest mark. */
    void (*queue_behind)(const Driver *, Queue *, Event *fence);
    void (*wait_for)(const Driver *, Event *fence);
    bool (*has_passed)(const Driver *, Event *fence);
    bool (*is_being_recorded)(const Driver *, Queue *);
} DriverCalls;

/* One GPU, as its driver reports it. */
struct Driver {
    const DriverCalls *calls;
    const char *name;           /* "NVIDIA H100 80GB HBM3" */
    const char *target;         /* which the table may lack */
    const char *virtual_target; /* which serves it too; or NULL */
    const char *version;        /* of the driver */
    int major_version; /* of the newest compiler whose code it loads; 0 if it has its own */
    int units;
    int64_t memory_bytes;
    int64_t block_threads, shared_bytes; /* its limits; 0 where the target settles them */
    bool is_processor;                   /* an OpenCL device that is the CPU */
    const char *unusable;                /* what it lacks, or NULL */
    int number;                          /* among its platform's, as in "cuda:1" */
};

typedef LIST(Driver *) Drivers;

/* NVRTC or hiprtc. */
typedef struct {
    const char *what;
    bool is_nvrtc;
    int newest; /* the major version of the first name; that of the second is one less */
    const char *names[4];
    const char *home_variable, *home, *remedy;
    const char *shortcut; /* a flag that only saves time, and that some versions refuse; or NULL */
} RuntimeCompiler;

/* All that a kind of GPU has in common. Its driver's file defines it. */
struct Platform {
    const char *kind;
    Dialect dialect;
    int most_buffers; /* that fit among a kernel's parameters, beside its sizes */
    GpuSuffixes suffixes;
    /* Lists the GPUs in the order of preference, and fails if it has none. */
    Drivers (*find_drivers)(Arena *arena);
    const RuntimeCompiler *compiler; /* NULL if the driver compiles */
};

/* For device_find: a row of the table as this machine has it, and the default of a kind. */
enum { ANY_GPU = -1 };
typedef struct {
    int number; /* or ANY_GPU, */
    int turn;   /* and then the search starts so many further, around those that serve */
} GpuChoice;
const Device *gpu_of_target(Arena *arena, const Device *row, GpuChoice choice);
const Device *gpu_of_kind(Arena *arena, const char *kind, GpuChoice choice);

/* A cubin, a code object or an OpenCL binary. Only OpenCL needs the device to be available. */
Bytes gpu_compile(Arena *arena, const Device *device, const char *source);
/* Which compiler that uses. Fails if there is none. */
const char *gpu_compiler_name(Arena *arena, const Device *device);

/* Fails in a child that was forked after the first call, where a driver would hang. */
void drivers_require_own_process(void);

/* Fails, naming the purpose and what is left, if there is too little memory. */
DeviceBlock *device_allocate(const Driver *driver, Arena *arena, int64_t bytes,
                             const char *purpose);

/* Calls release(driver, handle) when the arena is freed. */
void driver_defer(const Driver *driver, Arena *arena, void (*release)(const Driver *, void *),
                  void *handle);

#endif
