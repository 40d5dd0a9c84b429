/* All-reduces between the GPUs of several processes, through NCCL or RCCL. */
#ifndef TAPER_DEVICE_NCCL_H
#define TAPER_DEVICE_NCCL_H

#include "base/tensor.h"
#include "device/driver.h"

typedef struct Nccl Nccl;

/* Fails if the library is missing, or the driver has no such thing. */
Nccl *nccl_load(Arena *arena, const Driver *driver);
/* The GPU's place on its host, such as "0000:3B:00.0". NCCL takes one process for each. */
const char *nccl_bus_address(const Nccl *nccl);
/* One process makes this text, and then all connect with it, which waits for them all. */
const char *nccl_invitation(const Nccl *nccl);
void nccl_connect(Nccl *nccl, const char *invitation, int rank, int count);

/* The one on which its all-reduces run. */
Queue *nccl_queue(const Nccl *nccl);
/* `form` has the dtype, f32 or f64, and the shape. It takes sums, or else maxima. */
void nccl_all_reduce(const Nccl *nccl, const Tensor *form, bool adds, DeviceAddress given,
                     DeviceAddress result);
/* Fails if the library has met an error in the background, after which its queue never ends. */
void nccl_check(const Nccl *nccl);
/* Ends the all-reduces that are under way, and the connection. It never fails. */
void nccl_abort(void *nccl);

#endif
