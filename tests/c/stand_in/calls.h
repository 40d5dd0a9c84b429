/* What the stand-in driver's entry points share. */
#ifndef TAPER_TESTS_STAND_IN_CALLS_H
#define TAPER_TESTS_STAND_IN_CALLS_H

#include "device/streams.h"
#include "stand_in/stand_in.h"

#ifdef EMULATED_HIP
#define VENDOR(cuda, hip) hip
#else
#define VENDOR(cuda, hip) cuda
#endif

/* Each call is written once, and linked under its vendor's name. */
#define CALL(name, cuda, hip, parameters) \
    EXPORTED StreamStatus stand_in_##name parameters __asm__(VENDOR(#cuda, #hip));
#ifdef EMULATED_HIP
#define HIP_CALL(result, name, parameters) EXPORTED result name parameters;
#else
#define CUDA_CALL(name, parameters) EXPORTED StreamStatus name parameters;
#endif
#include "device/vendor/rows.h"

typedef struct {
    char target[TARGET_BYTES];
    int number, wave_width;
    int capability, shared_bytes; /* of NVIDIA's */
    int users;                    /* of its context */
    int status;                   /* of a kernel that failed, which spoils the context */
} PretendGpu;

/* The thread's current one, or NULL. */
PretendGpu *current_gpu(void);

typedef enum {
    NEEDS_NOTHING,
    NEEDS_CONTEXT,
    RELEASES, /* needs a context, but does its work even after a failure */
} Needs;

/* Takes the one lock, logs the call, and says whether it is to fail. */
int call_begin(const char *function, Needs needs);
void call_end(const int *status);
#define BEGIN(needs) \
    __attribute__((cleanup(call_end))) const int refusal = call_begin(__func__, needs); \
    if (refusal) \
    return refusal

/* Does the work that waits on every stream, as a real driver does before it frees memory. */
void finish_all_streams(void);
/* Work that ends when attempt_it(argument) says so, which may depend on another process. */
StreamStatus enqueue_errand(StreamHandle stream, bool (*attempt_it)(const void *),
                            const void *argument, size_t bytes);
/* Whether this thread is capturing, when it may not allocate or wait. */
bool thread_is_capturing(void);

#endif
