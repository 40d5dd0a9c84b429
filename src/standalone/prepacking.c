/* Which weights are stored prepacked, so that a load only maps them. That takes running the
 * target's kernels here, and by default it must not make the file much larger. */
#include "standalone/writer.h"

/* Padding and wider scales stay under it. Winograd's weights do not, nor 4-bit codes that take a
 * byte each, nor a copy for each of several targets. */
#define MOST_GROWTH 1.25

/* Weights, and the buffers that all targets and methods make from them. A family is stored
 * prepacked as a whole or not at all, since a weight that stays would be there twice. */
typedef struct Family {
    struct Family *joined; /* the one that stands in for it */
    double plain_bytes, prepacked_bytes;
} Family;

typedef struct {
    const Weight *weight;
    Family *family;
    bool stays; /* a load reads it as it is, in any case */
} Source;

typedef struct {
    Arena *arena;
    Writer *writer;
    Map by_weight;
    LIST(Source *) sources;
    Family ***families; /* by part, and then by buffer id */
    Family all;         /* for its bytes */
} Census;

static Family *head_of(Family *family) {
    Family *head = family;
    while (head->joined)
        head = head->joined;
    for (Family *next; (next = family->joined); family = next)
        family->joined = head;
    return head;
}

static void join(Family *first, Family *second) {
    first = head_of(first);
    second = head_of(second);
    if (first != second)
        second->joined = first;
}

static Source *source_of(Census *census, const Weight *weight) {
    Source **source = (Source **)map_slot(&census->by_weight, &weight, sizeof weight);
    if (!*source) {
        *source = NEW(census->arena, Source);
        **source = (Source){weight, .family = NEW(census->arena, Family)};
        PUSH(census->arena, census->sources, *source);
    }
    return *source;
}

static Family **find_families(Census *census, const Part *part) {
    const Plan *plan = part->build->plan;
    Family **families = NEW_ARRAY(census->arena, Family *, plan->lowered->buffers.count);
    FOR_EACH (buffer, plan->lowered->buffers)
        families[(*buffer)->id] = NEW(census->arena, Family);
    const Buffers *lists[] = {&plan->transient, &plan->kept, &plan->state};
    for (int i = 0; i < COUNT_OF(lists); i++) {
        FOR_EACH (buffer, *lists[i]) {
            if (!(*buffer)->weight)
                continue;
            Source *source = source_of(census, (*buffer)->weight);
            source->stays |= lists[i] != &plan->transient || !part->can_prepack;
            join(source->family, families[(*buffer)->id]);
        }
    }
    FOR_EACH (step, plan->prepare)
        FOR_EACH (buffer, step->kernel->buffers)
            join(families[step->kernel->buffers.items[0]->id], families[(*buffer)->id]);
    return families;
}

static void add_bytes(Census *census, Family *family, int64_t plain, int64_t prepacked) {
    Family *both[] = {head_of(family), &census->all};
    for (int i = 0; i < COUNT_OF(both); i++) {
        both[i]->plain_bytes += (double)plain;
        both[i]->prepacked_bytes += (double)prepacked;
    }
}

static void weigh_families(Census *census) {
    Writer *writer = census->writer;
    FOR_EACH (each, census->sources) {
        int64_t bytes = weight_stored_bytes(writer, (*each)->weight);
        add_bytes(census, (*each)->family, bytes, (*each)->stays ? bytes : 0);
    }
    for (int i = 0; i < writer->parts.count; i++) {
        const Part *part = &writer->parts.items[i];
        FOR_EACH (buffer, part->build->plan->kept)
            if (part->can_prepack && !(*buffer)->weight)
                add_bytes(census, census->families[i][(*buffer)->id], 0,
                          buffer_bytes(*buffer, NULL));
    }
}

static bool stays_small(const Family *family) {
    return family->prepacked_bytes <= MOST_GROWTH * family->plain_bytes;
}

static void choose_buffers(Writer *writer) {
    Arena *scratch = arena_create(writer->arena);
    Census census = {scratch, writer, map_start(scratch),
                     .families = NEW_ARRAY(scratch, Family **, writer->parts.count)};
    for (int i = 0; i < writer->parts.count; i++)
        census.families[i] = find_families(&census, &writer->parts.items[i]);
    weigh_families(&census);
    bool takes_all = writer->options->prepacks_all || stays_small(&census.all);
    for (int i = 0; i < writer->parts.count; i++) {
        Part *part = &writer->parts.items[i];
        FOR_EACH (buffer, part->build->plan->lowered->buffers)
            part->is_ahead[(*buffer)->id] =
                part->can_prepack &&
                (takes_all || stays_small(head_of(census.families[i][(*buffer)->id])));
    }
    arena_free(scratch);
}

/* ---- Running the kernels ---- */

bool variant_prepacks(const Writer *writer, int variant) {
    for (int method = 0; method < writer->methods->each.count; method++) {
        const Part *part = writer_part(writer, variant, method);
        FOR_EACH (buffer, part->build->plan->kept)
            if (is_prepacked(part, *buffer))
                return true;
    }
    return false;
}

typedef struct {
    Writer *writer;
    int variant;
} Loading;

/* Only those that prepare, so that the others are not compiled twice. */
static void load_kernels(void *argument) {
    const Loading *loading = argument;
    Arena *arena = loading->writer->arena;
    for (int method = 0; method < loading->writer->methods->each.count; method++) {
        Part *part = writer_part(loading->writer, loading->variant, method);
        const Build *build = part->build;
        part->kernels = NEW_ARRAY(arena, CachedKernel, build->sources.count);
        int count = 0; /* A build numbers its sources as it meets them, and these come first. */
        FOR_EACH (step, build->plan->prepare)
            count = step->source < count ? count : step->source + 1;
        for (int i = 0; i < count; i++)
            part->kernels[i].source = build->sources.items[i];
        cache_load(arena,
                   &(CacheRequest){build->options.device, build->prelude,
                                   build->options.cache_directory, .jobs = pool_default_threads()},
                   count, part->kernels);
    }
}

/* A compiler for another system may make code that cannot be loaded here, and a library needs no
 * cache. */
static bool try_kernels(Writer *writer, int variant) {
    Error error;
    if (!variant_prepacks(writer, variant) ||
        attempt(load_kernels, &(Loading){writer, variant}, &error))
        return true;
    if (error.kind != ERROR_TOOLCHAIN && error.kind != ERROR_IO)
        fail_again(&error);
    for (int method = 0; method < writer->methods->each.count; method++)
        writer_part(writer, variant, method)->can_prepack = false;
    return false;
}

void plan_prepacking(Writer *writer) {
    Arena *arena = writer->arena;
    FOR_EACH (variant, writer->result.variants) {
        FOR_EACH (build, *variant) {
            int count = (*build)->plan->lowered->buffers.count;
            PUSH(arena, writer->parts,
                 (Part){*build, !variant_device(variant)->unavailable,
                        NEW_ARRAY(arena, bool, count),
                        .stored = NEW_ARRAY(arena, StoredWeight, count)});
        }
    }
    for (bool holds = false; !holds;) {
        choose_buffers(writer);
        holds = true;
        for (int variant = 0; variant < writer->result.variants.count; variant++)
            holds &= try_kernels(writer, variant);
    }
}

static char *read_weight(const void *context, Arena *scratch, const Buffer *buffer, char *room) {
    (void)context;
    if (buffer->weight && buffer->kind != BUFFER_STATE)
        weight_read_into(scratch, buffer->weight, room);
    return room;
}

const Prepared *prepack_variant(Arena *arena, const Writer *writer, int variant) {
    int count = writer->methods->each.count;
    Prepared *prepared = NEW_ARRAY(arena, Prepared, count);
    for (int method = 0; method < count; method++) {
        const Part *part = writer_part(writer, variant, method);
        prepared[method] = routine_prepare(arena, routine_of(arena, part->build, part->kernels),
                                           pool_default_threads(), read_weight, NULL, prepared);
    }
    return prepared;
}

const Routine *routine_to_ship(Arena *arena, const Part *part) {
    const Routine *whole = routine_of(arena, part->build, NULL);
    Routine *routine = arena_copy(arena, whole, 1, sizeof *whole);
    routine->prepare = (KernelCalls){0};
    routine->kept = routine->transient = (Buffers){0};
    FOR_EACH (call, whole->prepare)
        if (!part->is_ahead[call->buffers.items[0]->id])
            PUSH(arena, routine->prepare, *call);
    FOR_EACH (buffer, whole->transient)
        if (!part->is_ahead[(*buffer)->id])
            PUSH(arena, routine->transient, *buffer);
    FOR_EACH (buffer, whole->kept) {
        Buffers *list =
            part->stored[(*buffer)->id].as == STORED_PLAIN ? &routine->mapped : &routine->kept;
        PUSH(arena, *list, *buffer);
    }
    return routine;
}
