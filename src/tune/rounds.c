#include "tune/rounds.h"

#include "base/clock.h"

#include <math.h>

enum { ROUND_CANDIDATES = 12 };
static const double timing_seconds = 0.25;

typedef struct {
    Search *search;
    Setting setting;
} Proposal;

typedef LIST(Proposal) Proposals;

static Variant *vary(Tuner *tuner, Proposal *changes, int count) {
    Arena *scratch = arena_create(tuner->arena);
    Map settings = map_start(scratch);
    FOR_EACH (entry, tuner->known.entries)
        map_put(&settings, entry->key, &entry->setting);
    FOR_EACH (search, tuner->searches)
        map_put(&settings, (*search)->key, &(*search)->best);
    for (int i = 0; i < count; i++)
        map_put(&settings, changes[i].search->key, &changes[i].setting);
    Variant *variant = variant_create(tuner->arena, &tuner->request->subject, &settings);
    arena_free(scratch);
    return variant;
}

Variant *best_variant(Tuner *tuner) {
    return vary(tuner, NULL, 0);
}

bool tuner_goes_on(Tuner *tuner, double last_share) {
    const TuneRequest *request = tuner->request;
    double share = (clock_seconds() - tuner->start) / request->seconds;
    tuner->result.interrupted |=
        !request->goes_on(request->context, fmin(share, 1), tuner->result.measured);
    return !tuner->result.interrupted && share < last_share;
}

static void load_variant(void *variant) {
    variant_load(variant);
}

/* NULL if it compiles, runs and gives the original's outputs. Otherwise it is freed, and this is
 * the count that its fault belongs to. */
static int *find_fault(Tuner *tuner, Variant *variant) {
    Error error;
    bool runs = attempt(load_variant, variant, &error);
    if (runs && variant_agrees(variant, tuner->original))
        return NULL;
    if (!runs && !tuner->result.first_failure)
        tuner->result.first_failure = string_copy(tuner->arena, error_cause(&error));
    arena_free(variant->arena);
    return runs ? &tuner->result.wrong : &tuner->result.failed;
}

/* Halves proposals that had this fault until it has found the culprits, and keeps the others. */
static void keep_sound(Tuner *tuner, Arena *arena, Proposals suspects, int *fault,
                       Proposals *kept) {
    if (!tuner_goes_on(tuner, INFINITY)) /* Ctrl-C stops the compiler too */
        return;
    *fault += suspects.count == 1;
    int half = suspects.count / 2;
    Proposals halves[] = {{suspects.items, half, 0},
                          {suspects.items + half, suspects.count - half, 0}};
    for (Proposals *part = halves; half && part < halves + 2; part++) {
        Variant *variant = vary(tuner, part->items, part->count);
        int *own_fault = find_fault(tuner, variant);
        if (own_fault) {
            keep_sound(tuner, arena, *part, own_fault, kept);
            continue;
        }
        arena_free(variant->arena);
        FOR_EACH (proposal, *part)
            PUSH(arena, *kept, *proposal);
    }
}

/* Loads the variant; or, if that has a fault, one without the proposals that cause it; or NULL. */
static Variant *load_sound(Tuner *tuner, Arena *arena, Variant *variant, Proposals *proposals) {
    int *fault = find_fault(tuner, variant);
    if (!fault)
        return variant;
    Proposals kept = {0};
    keep_sound(tuner, arena, *proposals, fault, &kept);
    *proposals = kept;
    variant = kept.count ? vary(tuner, kept.items, kept.count) : NULL;
    return variant && !find_fault(tuner, variant) ? variant : NULL;
}

/* Fills the round with candidates whose code is new, and returns the variant that has them. */
static Variant *propose(Tuner *tuner, Arena *arena, Proposals *proposals) {
    for (int settled = 0;;) {
        for (int i = tuner->first_open; i < tuner->searches.count; i++) {
            Proposal proposal = {tuner->searches.items[i], {0}};
            bool has_room = proposals->count < ROUND_CANDIDATES;
            for (int j = 0; j < settled; j++)
                has_room &= proposals->items[j].search != proposal.search;
            if (has_room && search_next(proposal.search, &proposal.setting))
                PUSH(arena, *proposals, proposal);
        }
        int count = proposals->count;
        if (!count)
            return NULL;
        Variant *variant = vary(tuner, proposals->items, count);
        for (int i = settled; i < count; i++)
            if (search_is_new(proposals->items[i].search, variant->build))
                proposals->items[settled++] = proposals->items[i];
        proposals->count = settled;
        if (settled == count)
            return variant;
        arena_free(variant->arena);
    }
}

/* Keeps the proposals that beat the incumbent in this variant, and spill no more than it. */
static void keep_winners(Tuner *tuner, Arena *arena, const Variant *variant, Proposals *proposals) {
    Comparison comparison = variants_compare(arena, tuner->incumbent, variant, timing_seconds);
    int kept = 0;
    FOR_EACH (proposal, *proposals) {
        const char *key = proposal->search->key;
        bool spills =
            program_spills(variant->program, key) > program_spills(tuner->incumbent->program, key);
        tuner->result.pruned += spills;
        if (!spills && timings_show_gain(arena, map_get(&comparison.by_key, key)))
            proposals->items[kept++] = *proposal;
    }
    proposals->count = kept;
}

/* Where a program lies in memory moves its times, so winners must win again in another. */
static void crown(Tuner *tuner, Arena *arena, Proposals *winners) {
    for (bool confirmed = false; winners->count; confirmed = true) {
        Variant *variant =
            load_sound(tuner, arena, vary(tuner, winners->items, winners->count), winners);
        if (!variant)
            return;
        int count = winners->count;
        if (!confirmed)
            keep_winners(tuner, arena, variant, winners);
        if (winners->count < count) {
            arena_free(variant->arena);
            continue;
        }
        if (tuner->incumbent != tuner->original)
            arena_free(tuner->incumbent->arena);
        tuner->incumbent = variant;
        FOR_EACH (winner, *winners)
            search_move(winner->search, variant->build);
        return;
    }
}

bool play_round(Tuner *tuner) {
    Arena *arena = arena_create(tuner->arena);
    Proposals proposals = {0};
    Variant *variant = propose(tuner, arena, &proposals);
    bool played = variant;
    variant = played ? load_sound(tuner, arena, variant, &proposals) : NULL;
    if (variant) {
        tuner->result.measured += proposals.count;
        keep_winners(tuner, arena, variant, &proposals);
        arena_free(variant->arena);
        crown(tuner, arena, &proposals);
    }
    arena_free(arena);
    return played;
}
