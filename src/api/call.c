/* The boundary: failures become status codes and a message, and handles count references. */
#include "api/api.h"

#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[ERROR_MESSAGE_BYTES];

const char *taper_version(void) {
    return TAPER_VERSION;
}

const char *taper_last_error(void) {
    return last_error;
}

static taper_status status_of(ErrorKind kind) {
    switch (kind) {
    case ERROR_NONE: return TAPER_OK;
    case ERROR_INVALID: return TAPER_ERROR_INVALID;
    case ERROR_UNSUPPORTED: return TAPER_ERROR_UNSUPPORTED;
    case ERROR_IO: return TAPER_ERROR_IO;
    case ERROR_MEMORY: return TAPER_ERROR_MEMORY;
    case ERROR_TOOLCHAIN: return TAPER_ERROR_TOOLCHAIN;
    case ERROR_DEVICE: return TAPER_ERROR_DEVICE;
    case ERROR_STOPPED: return TAPER_ERROR_STOPPED;
    case ERROR_INTERNAL: break;
    }
    return TAPER_ERROR_INTERNAL;
}

typedef struct {
    Call *call;
    void (*body)(void *);
    Error error;
} Guarded;

static void run_body(void *argument) {
    Guarded *guarded = argument;
    blame_forget();
    Blame blame;
    blame_push(&blame, NULL, guarded->call->file);
    guarded->body(guarded->call);
    blame_pop(&blame);
}

static void record_error(void *argument) {
    Guarded *guarded = argument;
    Arena *scratch = api_scratch(guarded->call);
    Text text = text_start(scratch);
    char *rest = guarded->error.message;
    for (const char *line; (line = strsep(&rest, "\n"));)
        text_add(&text, "%s%s", string_printable(scratch, line), rest ? "\n" : "");
    snprintf(last_error, sizeof last_error, "%s", text.chars);
}

taper_status api_call(Call *call, void (*body)(void *)) {
    Guarded guarded;
    guarded.call = call;
    guarded.body = body;
    if (!attempt(run_body, &guarded, &guarded.error)) {
        handle_release(call->created);
        call->created = NULL;
        Error another;
        if (!attempt(record_error, &guarded, &another))
            snprintf(last_error, sizeof last_error, "%s", "out of memory");
    }
    arena_free(call->scratch);
    return status_of(guarded.error.kind);
}

Arena *api_scratch(Call *call) {
    if (!call->scratch)
        call->scratch = arena_create(NULL);
    return call->scratch;
}

void *api_create_handle(Call *call, size_t bytes) {
    /* The new arena stands as the scratch until a handle owns it, so a failure frees it. */
    ensure(!call->scratch);
    Arena *arena = api_scratch(call);
    call->created = arena_alloc(arena, 1, bytes);
    call->created->arena = arena;
    atomic_init(&call->created->references, 1);
    call->scratch = NULL;
    return call->created;
}

void handle_depend(Handle *handle, const Handle *needed) {
    /* The count is no part of a handle's value. */
    Handle *counted = (Handle *)(needed->owner ? needed->owner : needed);
    atomic_fetch_add(&counted->references, 1);
    arena_defer(handle->arena, handle_release, counted);
}

void handle_release(void *handle) {
    Handle *counted = handle;
    if (counted && !counted->owner && atomic_fetch_sub(&counted->references, 1) == 1)
        arena_free(counted->arena);
}
