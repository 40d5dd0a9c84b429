#include "tune/search.h"

#include <math.h>
#include <stdlib.h>

enum { FAVOURITES = 3 };

/* The knobs that shape a tile, which the cost model knows and which must move together. */
static const Knob shaping[] = {KNOB_TILE_ROWS, KNOB_BLOCK_ROWS, KNOB_BLOCK_COLUMNS, KNOB_WAVES,
                               KNOB_SPLIT_K};

typedef struct {
    Search *search;
    const Build *build;
    const Tunable *tunable;
    KnobRows rows; /* those that bear on it */
} SearchSpace;

static SearchSpace space_of(Search *search, Arena *scratch, const Build *build) {
    SearchSpace space = {search, build, build_tunable(build, search->key), {0}};
    KnobRows all = device_knobs(scratch, build->options.device);
    FOR_EACH (row, all)
        if (setting_has(&space.tunable->knobs, row->knob))
            PUSH(scratch, space.rows, *row);
    return space;
}

static bool mark_tried(Search *search, const Setting *setting) {
    void **slot = map_slot(&search->tried, setting, sizeof *setting);
    bool is_new = !*slot;
    *slot = search;
    return is_new;
}

static bool enqueue(const SearchSpace *space, Setting setting) {
    Search *search = space->search;
    bool fits = isfinite(tunable_cost(space->build, space->tunable, &setting));
    if (fits)
        PUSH(search->arena, search->queue, setting);
    else
        search->pruned += mark_tried(search, &setting);
    return fits;
}

typedef struct {
    Setting setting;
    double cost;
    int serial;
} Ranked;

static int cheaper_first(const void *left, const void *right) {
    const Ranked *a = left, *b = right;
    return a->cost != b->cost ? (a->cost < b->cost ? -1 : 1) : a->serial - b->serial;
}

/* Combination number `serial` of the shaping knobs; false past the last. */
static bool combine_shapes(const SearchSpace *space, int serial, Setting *setting) {
    FOR_EACH (row, space->rows) {
        for (int i = 0; i < COUNT_OF(shaping); i++) {
            if (row->knob != shaping[i])
                continue;
            setting_put(setting, row->knob, row->values[serial % row->count]);
            serial /= row->count;
        }
    }
    return !serial;
}

/* The `count` cheapest shapes, with the setting's other knobs. */
static void enqueue_shapes(const SearchSpace *space, Setting setting, int count) {
    Arena *scratch = arena_create(space->search->arena);
    LIST(Ranked) ranked = {0};
    for (int i = 0; combine_shapes(space, i, &setting); i++)
        PUSH(scratch, ranked,
             (Ranked){setting, tunable_cost(space->build, space->tunable, &setting), i});
    if (ranked.count > 1)
        qsort(ranked.items, (size_t)ranked.count, sizeof(Ranked), cheaper_first);
    for (int i = 0, taken = 0; i < ranked.count && taken < count; i++) {
        if (i && ranked.items[i].cost == ranked.items[i - 1].cost)
            continue;
        enqueue(space, ranked.items[i].setting);
        taken++;
    }
    arena_free(scratch);
}

/* The nearest values of every knob come first, and then the next nearest. */
static void enqueue_steps(const SearchSpace *space) {
    for (int distance = 1; distance <= 2; distance++) {
        FOR_EACH (row, space->rows) {
            int value = space->tunable->knobs.values[row->knob], below = 0, above = 0;
            for (int i = 0; i < row->count; i++) {
                below += row->values[i] < value;
                above += row->values[i] <= value;
            }
            const int places[] = {above + distance - 1, below - distance};
            for (int i = 0; i < COUNT_OF(places); i++) {
                if (places[i] < 0 || places[i] >= row->count)
                    continue;
                Setting setting = space->search->best;
                setting_put(&setting, row->knob, row->values[places[i]]);
                /* A larger instruction may need a larger tile. */
                if (!enqueue(space, setting) && row->knob == KNOB_MATRIX_INSTR_NONKDIM)
                    enqueue_shapes(space, setting, 1);
            }
        }
    }
}

Search *search_create(Arena *arena, const Build *build, const Tunable *tunable) {
    Search *search = NEW(arena, Search);
    *search =
        (Search){arena,           string_copy(arena, tunable->key), tunable->wanted,
                 tunable->wanted, .tried = map_start(arena),        .compiled = map_start(arena)};
    mark_tried(search, &search->first);
    search_is_new(search, build);
    Arena *scratch = arena_create(arena);
    SearchSpace space = space_of(search, scratch, build);
    enqueue_shapes(&space, search->best, FAVOURITES);
    enqueue_steps(&space);
    arena_free(scratch);
    return search;
}

bool search_next(Search *search, Setting *setting) {
    while (search->next < search->queue.count) {
        *setting = search->queue.items[search->next++];
        if (mark_tried(search, setting))
            return true;
    }
    return false;
}

bool search_is_new(Search *search, const Build *build) {
    const Tunable *tunable = build_tunable(build, search->key);
    if (!tunable)
        return false;
    void **slot = map_slot(&search->compiled, &tunable->fingerprint, sizeof tunable->fingerprint);
    bool is_new = !*slot;
    *slot = search;
    return is_new;
}

void search_move(Search *search, const Build *build) {
    Arena *scratch = arena_create(search->arena);
    SearchSpace space = space_of(search, scratch, build);
    search->best = space.tunable->wanted;
    search->next = search->queue.count;
    enqueue_steps(&space);
    arena_free(scratch);
}
