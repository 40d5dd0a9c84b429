#include "program/workspace.h"

#include "compile/plan.h"

#include <string.h>

Workspace *workspace_create(Arena *arena) {
    Workspace *workspace = NEW(arena, Workspace);
    *workspace = (Workspace){arena, pages_in(arena), .by_host = map_start(arena)};
    return workspace;
}

bool room_reserve(Room *room, const Driver *driver, Arena *arena, int64_t bytes,
                  const char *purpose) {
    if (room->block && room->bytes >= bytes)
        return false;
    arena_free(room->arena);
    *room = (Room){0};
    room->arena = arena_create(arena);
    room->block = device_allocate(driver, room->arena, bytes, purpose);
    room->bytes = bytes;
    return true;
}

void workspace_connect(Workspace *workspace, const Driver *driver) {
    if (!workspace->driver) {
        workspace->queue = driver->calls->queue(driver, workspace->arena);
        workspace->driver = driver;
    }
    ensure(workspace->driver == driver);
}

void workspace_wait(Workspace *workspace) {
    if (workspace->is_busy)
        workspace->driver->calls->wait_for(workspace->driver, workspace->fence);
    workspace->is_busy = false;
}

void workspace_enter(Workspace *workspace, Queue *queue) {
    if (workspace->is_busy)
        workspace->driver->calls->queue_behind(workspace->driver, queue, workspace->fence);
}

void workspace_leave(Workspace *workspace, Queue *queue) {
    const Driver *driver = workspace->driver;
    if (!workspace->fence)
        workspace->fence = driver->calls->fence(driver, workspace->arena);
    driver->calls->mark(driver, queue, workspace->fence);
    workspace->is_busy = true;
}

Resident *workspace_resident(Workspace *workspace, void *live, int64_t bytes) {
    void **slot = map_slot(&workspace->by_host, &live, sizeof live);
    if (!*slot) {
        Resident *resident = NEW(workspace->arena, Resident);
        *resident = (Resident){live,
                               device_allocate(workspace->driver, workspace->arena, bytes,
                                               "holding the state of training"),
                               .bytes = bytes};
        PUSH(workspace->arena, workspace->residents, resident);
        *slot = resident;
    }
    return *slot;
}

void workspace_deliver(Workspace *workspace, Resident *resident) {
    const Driver *driver = workspace->driver;
    if (resident->is_on_device)
        return;
    driver->calls->upload(driver, workspace->queue, (DeviceAddress){resident->block, 0},
                          resident->host, resident->bytes);
    driver->calls->finish(driver, workspace->queue);
    resident->is_on_device = true;
    memset(resident->host, 0xff, (size_t)resident->bytes); /* stale values must not pass for new */
}

static void claim(Workspace *workspace, Resident *resident) {
    const Driver *driver = workspace->driver;
    if (!resident || !resident->is_on_device)
        return;
    driver->calls->download(driver, workspace->queue, resident->host,
                            (DeviceAddress){resident->block, 0}, resident->bytes);
    driver->calls->finish(driver, workspace->queue);
    resident->is_on_device = false;
}

void workspace_claim(Workspace *workspace, const void *live) {
    if (live) {
        claim(workspace, map_find(&workspace->by_host, &live, sizeof live));
        return;
    }
    FOR_EACH (resident, workspace->residents)
        claim(workspace, *resident);
}
