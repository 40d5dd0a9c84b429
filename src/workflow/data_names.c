/* What a data set's arrays are called, before there is a model to open it for. */
#include "workflow/chain.h"

#include <sys/stat.h>

typedef struct {
    BatchReader reader;
    const BatchReader *source;
    StoredArrays first;
    bool has_first; /* which nobody has taken yet */
    bool has_any;
} Replay;

static void replay_start(void *context, int64_t epoch) {
    Replay *replay = context;
    replay->has_first &= epoch == 0;
    if (!replay->has_first)
        replay->source->start(replay->source->context, epoch);
}

static bool replay_next(void *context, Arena *arena, StoredArrays *arrays) {
    Replay *replay = context;
    if (!replay->has_first)
        return replay->source->next(replay->source->context, arena, arrays);
    replay->has_first = false;
    *arrays = replay->first;
    return replay->has_any;
}

static StoredArrays peek(Arena *arena, DataOption *data) {
    const BatchReader *source = data->batches;
    Replay *replay = NEW(arena, Replay);
    *replay = (Replay){{replay, source->count, source->repeats, replay_start, replay_next},
                       source,
                       .has_first = true};
    source->start(source->context, 0);
    replay->has_any = source->next(source->context, arena, &replay->first);
    data->batches = &replay->reader;
    return replay->first;
}

StoredArrays data_names(Arena *arena, DataOption *data) {
    StoredArrays arrays = data->arrays;
    struct stat status;
    Blame blame;
    blame_push(&blame, NULL, data->name);
    if (data->batches)
        arrays = peek(arena, data);
    else if (data->path && (stat(data->path, &status) != 0 || !S_ISDIR(status.st_mode)))
        arrays = array_file_open(arena, data->path)->arrays;
    blame_pop(&blame);
    return arrays;
}
