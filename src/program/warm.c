/* An entry has three parts for each method, each of buffers end to end: the kept ones that ordinary
 * runs read, those that only rare branches do, and its state. */
#include "program/warm.h"

#include "compile/recipes.h"
#include "program/internal.h"

/* Less is prepared in a few hundredths of a second. */
enum { LEAST_CACHED_BYTES = 32 << 20 };
enum { PART_USUAL, PART_RARE, PART_STATE, PARTS };

static Buffers buffers_of(const Build *build, int part) {
    if (part % PARTS == PART_STATE)
        return build->plan->state;
    Buffers kept = build->plan->kept;
    int usual = kept.count;
    while (usual && !kept.items[usual - 1]->is_usual)
        usual--;
    if (part % PARTS == PART_RARE && usual)
        kept.items += usual;
    kept.count = part % PARTS == PART_RARE ? kept.count - usual : usual;
    return kept;
}

WeightEntry *warm_entry(Arena *arena, const Methods *methods, Builds builds) {
    const CompileOptions *options = &builds.items[0]->options;
    WeightEntry *entry = NEW(arena, WeightEntry);
    *entry =
        (WeightEntry){options->cache_directory, options->cache_limit, .threads = options->threads};
    size_t total = 0;
    for (int part = 0; part < PARTS * builds.count; part++) {
        size_t bytes = 0;
        Buffers buffers = buffers_of(builds.items[part / PARTS], part);
        FOR_EACH (buffer, buffers)
            bytes += (size_t)buffer_bytes(*buffer, NULL);
        PUSH(arena, entry->parts, (WeightPart){NULL, bytes, part % PARTS == PART_RARE});
        total += bytes;
    }
    if (total < LEAST_CACHED_BYTES || !entry->limit || !methods->each.items[0].model->stamp)
        return NULL;
    entry->key = builds_key(arena, builds, methods);
    return entry;
}

bool warm_map(Arena *arena, WeightEntry *entry, Program *const *programs, int count) {
    if (!cache_map_weights(arena, entry))
        return false;
    for (int i = 0; i < count; i++) {
        char **addresses = NEW_ARRAY(arena, char *, programs[i]->routine->buffer_count);
        for (int part = PARTS * i; part < PARTS * (i + 1); part++) {
            char *at = entry->parts.items[part].data;
            Buffers buffers = buffers_of(programs[i]->build, part);
            FOR_EACH (buffer, buffers) {
                addresses[(*buffer)->id] = at;
                at += buffer_bytes(*buffer, NULL);
            }
        }
        programs[i]->addresses = addresses;
    }
    return true;
}

const char *warm_keep(Arena *arena, WeightEntry *entry, Program *const *programs, int count) {
    for (int part = 0; part < PARTS * count; part++) {
        const Program *program = programs[part / PARTS];
        Buffers buffers = buffers_of(program->build, part);
        char *at = buffers.count ? program->addresses[buffers.items[0]->id] : NULL;
        entry->parts.items[part].data = at;
        FOR_EACH (buffer, buffers) {
            ensure(program->addresses[(*buffer)->id] == at);
            at += buffer_bytes(*buffer, NULL);
        }
    }
    return cache_keep_weights(arena, entry);
}
