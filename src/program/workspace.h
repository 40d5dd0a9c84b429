/* The memory that instances work in. Those that never run at once may share it, and on a GPU they
 * then share their live weights too, which stay there from one run to the next. */
#ifndef TAPER_PROGRAM_WORKSPACE_H
#define TAPER_PROGRAM_WORKSPACE_H

#include "base/map.h"
#include "device/driver.h"
#include "graph/weight.h"
#include "runtime/pages.h"

/* A block of a GPU's memory that is replaced when it must grow. */
typedef struct {
    Arena *arena;
    DeviceBlock *block;
    int64_t bytes;
} Room;

/* A live weight's copy on a GPU. Only one of the two holds its values at a time. */
typedef struct {
    void *host;
    DeviceBlock *block;
    int64_t bytes;
    bool is_on_device;
} Resident;

typedef struct Workspace {
    Arena *arena;
    Pages *pages;
    /* On a GPU */
    const Driver *driver;
    Queue *queue;
    Event *fence; /* the end of the latest run on a caller's stream; or NULL */
    bool is_busy; /* that run may still be going */
    Room working, scratch;
    int64_t moves; /* of those rooms, after which addresses in them are stale */
    LIST(Resident *) residents;
    Map by_host;
} Workspace;

Workspace *workspace_create(Arena *arena);

/* Call this before the host reads or writes `live`, a Weight's, or with NULL for all of them. It
 * costs nothing on a CPU. Until then a weight that a GPU holds reads as NaN, or -1, on the host. */
void workspace_claim(Workspace *workspace, const void *live);

/* Until a run that was left on a caller's stream has ended. */
void workspace_wait(Workspace *workspace);

/* For instances. */

/* Returns whether the block was replaced, in which case its contents are lost. */
bool room_reserve(Room *room, const Driver *driver, Arena *arena, int64_t bytes,
                  const char *purpose);
void workspace_connect(Workspace *workspace, const Driver *driver);
/* Around a run, which comes after the one before it whatever their queues are. The second is only
 * for a run that may be left going. */
void workspace_enter(Workspace *workspace, Queue *queue);
void workspace_leave(Workspace *workspace, Queue *queue);
Resident *workspace_resident(Workspace *workspace, void *live, int64_t bytes);
/* Hands the values to the GPU, unless it has them. */
void workspace_deliver(Workspace *workspace, Resident *resident);

#endif
