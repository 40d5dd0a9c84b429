/* Layers are tuned before kernels, since a layer's setting decides which kernels there are. */
#include "tune/rounds.h"

#include "base/clock.h"

#include <math.h>
#include <stdlib.h>

static const double layers_share = 0.35, final_seconds = 1;
/* What takes less of a run than this could gain nothing that shows. */
static const double least_share = 0.002;

static bool is_open(const Tuner *tuner, const char *key) {
    return tuner->request->again || !map_get(&tuner->known.finished, key);
}

/* A search that has tried nothing gets no entry, and so comes first the next time. Until the last
 * comparison has confirmed the winners, none is finished. */
static void save(const Tuner *tuner, bool is_confirmed) {
    Arena *scratch = arena_create(tuner->arena);
    const Build *build = tuner->incumbent->build;
    LIST(Tuning) entries = {0};
    FOR_EACH (item, tuner->searches) {
        const Search *search = *item;
        bool finished = is_confirmed && search_has_ended(search);
        if (finished || search_has_begun(search))
            PUSH(scratch, entries, (Tuning){search->key, search->best, finished});
    }
    FOR_EACH (tunable, build->tunables)
        if (is_confirmed && map_get(&tuner->negligible, (*tunable)->key))
            PUSH(scratch, entries, (Tuning){(*tunable)->key, (*tunable)->wanted, true});
    TuningPlace place = tuning_place(&build->options);
    tunings_write(scratch, &place, entries.count, entries.items);
    arena_free(scratch);
}

/* Untried ones come first, and then the costlier. */
static int sooner_search(const void *left, const void *right) {
    const Search *a = *(Search *const *)left, *b = *(Search *const *)right;
    return a->resumes != b->resumes ? a->resumes - b->resumes : (a->ms < b->ms) - (a->ms > b->ms);
}

static void open_searches(Tuner *tuner, bool layers) {
    Arena *scratch = arena_create(tuner->arena);
    const Build *build = tuner->incumbent->build;
    Comparison times = variants_compare(scratch, tuner->incumbent, tuner->incumbent, 0);
    double least = least_share * timings_median(scratch, &times.whole, 0);
    int first = tuner->first_open = tuner->searches.count;
    FOR_EACH (item, build->tunables) {
        const Tunable *tunable = *item;
        double ms = timings_median(scratch, map_get(&times.by_key, tunable->key), 0);
        if (tunable->is_layer != layers || !is_open(tuner, tunable->key))
            continue;
        if (ms < least) {
            map_put(&tuner->negligible, tunable->key, tuner);
            continue;
        }
        Search *search = search_create(tuner->arena, build, tunable);
        search->ms = ms;
        search->resumes = map_get(&tuner->known.settings, tunable->key);
        PUSH(tuner->arena, tuner->searches, search);
    }
    arena_free(scratch);
    if (tuner->searches.count > first)
        qsort(tuner->searches.items + first, (size_t)(tuner->searches.count - first),
              sizeof(Search *), sooner_search);
}

/* Its first round is played however late it is, so that every run gets further than the last. */
static void run_phase(Tuner *tuner, bool layers, double last_share) {
    open_searches(tuner, layers);
    bool has_more = true;
    for (int round = 0; has_more && tuner_goes_on(tuner, round ? last_share : INFINITY); round++) {
        const Variant *before = tuner->incumbent;
        has_more = play_round(tuner);
        if (tuner->incumbent != before)
            save(tuner, false);
    }
    FOR_EACH (search, tuner->searches)
        tuner->result.out_of_time |= !search_has_ended(*search) && !tuner->result.interrupted;
}

static int costlier_row(const void *left, const void *right) {
    double a = ((const TuneRow *)left)->after_ms, b = ((const TuneRow *)right)->after_ms;
    return (a < b) - (a > b);
}

static void add_rows(Tuner *tuner, const Comparison *comparison, int original_side) {
    Arena *arena = tuner->arena;
    const Build *build = tuner->incumbent->build;
    FOR_EACH (search, tuner->searches) {
        const Tunable *tunable = build_tunable(build, (*search)->key);
        tuner->result.pruned += (*search)->pruned;
        if (!tunable || (tunable->is_layer && !tunable->wanted.given))
            continue;
        const Timings *timings = map_get(&comparison->by_key, tunable->key);
        const Launch *launches = build->launches.items;
        int costliest = tunable->launches.items[0];
        FOR_EACH (index, tunable->launches)
            costliest = launches[*index].flops > launches[costliest].flops ? *index : costliest;
        PUSH(arena, tuner->result.rows,
             (TuneRow){tunable->is_layer, &launches[costliest], tunable->launches.count,
                       tunable->wanted, timings_median(arena, timings, original_side),
                       timings_median(arena, timings, 0)});
    }
    if (tuner->result.rows.count)
        qsort(tuner->result.rows.items, (size_t)tuner->result.rows.count, sizeof(TuneRow),
              costlier_row);
}

/* A kernel can gain at its neighbours' cost, so the whole run has the last word. */
static void conclude(Tuner *tuner, double seconds) {
    Arena *arena = tuner->arena;
    Comparison comparison = variants_compare(arena, tuner->incumbent, tuner->original, seconds);
    bool gains = tuner->incumbent != tuner->original;
    if (gains && timings_ratio(arena, &comparison.whole, 0.5) <= 1) {
        gains = false;
        FOR_EACH (search, tuner->searches)
            (*search)->best = (*search)->first;
        tuner->incumbent = tuner->original;
        comparison = variants_compare(arena, tuner->original, tuner->original, 0);
    }
    tuner->result.before_ms = timings_median(arena, &comparison.whole, gains);
    tuner->result.after_ms = timings_median(arena, &comparison.whole, 0);
    add_rows(tuner, &comparison, gains);
    save(tuner, !tuner->result.interrupted);
}

TuneResult tune(Arena *arena, const TuneRequest *request) {
    TuningPlace place = tuning_place(&request->subject.options);
    Tuner tuner = {arena, request, tunings_read(arena, &place, false),
                   .negligible = map_start(arena), .start = clock_seconds()};
    tuner.result = (TuneResult){
        .was_tuned = true, .database = tunings_path(arena, &place), .note = tuner.known.note};
    tuner.incumbent = tuner.original = best_variant(&tuner);
    FOR_EACH (tunable, tuner.original->build->tunables)
        tuner.result.was_tuned &= !is_open(&tuner, (*tunable)->key);
    if (tuner.result.was_tuned)
        return tuner.result;
    save(&tuner, false); /* so that a database that cannot be written is found out now */
    variant_load(tuner.original);
    double closing = fmin(final_seconds, request->seconds / 10);
    run_phase(&tuner, true, layers_share);
    if (!tuner.result.interrupted)
        run_phase(&tuner, false, 1 - closing / request->seconds);
    conclude(&tuner, closing);
    return tuner.result;
}
