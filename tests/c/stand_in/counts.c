/* Counts what a wave's accesses cost. Lanes run one after another, so each notes its own, and the
 * nth of every lane at one place in the code are taken for one instruction. */
#include "stand_in/stand_in.h"

#include <inttypes.h>
#include <stdlib.h>

enum { BANKS = 32, WORD_BYTES = 4, SECTOR_BYTES = 32 };

static struct {
    CountedAccess *accesses;
    size_t count, room;
    int64_t passes, conflicts, sectors;
} counts;

unsigned counts_wanted(void) {
    const char *samples = getenv("STAND_IN_COUNTS");
    return samples ? (unsigned)strtoul(samples, NULL, 10) : 0;
}

void counts_add(CountedAccess access) {
    if (counts.count == counts.room) {
        counts.room = 2 * counts.room + 1024;
        CountedAccess *grown = realloc(counts.accesses, counts.room * sizeof access);
        if (!grown)
            abort();
        counts.accesses = grown;
    }
    access.turn = counts.count;
    counts.accesses[counts.count++] = access;
}

static int order_of(uintptr_t a, uintptr_t b) {
    return (a > b) - (a < b);
}

static int by_lane(const void *left, const void *right) {
    const CountedAccess *a = left, *b = right;
    return a->site != b->site   ? order_of(a->site, b->site)
           : a->lane != b->lane ? a->lane - b->lane
                                : order_of(a->turn, b->turn);
}

static int by_instruction(const void *left, const void *right) {
    const CountedAccess *a = left, *b = right;
    return a->site != b->site   ? order_of(a->site, b->site)
           : a->turn != b->turn ? order_of(a->turn, b->turn)
                                : a->lane - b->lane;
}

static bool is_first_in(const CountedAccess *first, const CountedAccess *own, uintptr_t unit) {
    while (first->address / unit != own->address / unit)
        first++;
    return first == own;
}

/* Lanes that want the same word share it. Each other word of a bank takes another pass. */
static void count_phase(const CountedAccess *first, const CountedAccess *end) {
    int words[BANKS] = {0}, most = 0;
    for (const CountedAccess *at = first; at < end; at++) {
        for (int i = 0; i * WORD_BYTES < at->bytes && is_first_in(first, at, WORD_BYTES); i++) {
            int *bank = &words[(at->address / WORD_BYTES + (uintptr_t)i) % BANKS];
            most = ++*bank > most ? *bank : most;
        }
    }
    counts.passes += most;
    counts.conflicts += most - 1;
}

/* Shared memory serves as many neighbouring lanes at once as fill its banks. */
static void count_instruction(const CountedAccess *first, const CountedAccess *end) {
    int lanes = first->bytes > WORD_BYTES ? BANKS * WORD_BYTES / first->bytes : BANKS;
    for (const CountedAccess *at = first; at < end && !first->is_shared; at++)
        counts.sectors += is_first_in(first, at, SECTOR_BYTES);
    for (const CountedAccess *next = first; first < end && first->is_shared; first = next) {
        while (next < end && next->lane / lanes == first->lane / lanes)
            next++;
        count_phase(first, next);
    }
}

void counts_end_wave(void) {
    if (!counts.count)
        return;
    CountedAccess *all = counts.accesses, *end = all + counts.count;
    qsort(all, counts.count, sizeof *all, by_lane);
    for (CountedAccess *at = all; at < end; at++)
        at->turn =
            at > all && at[-1].site == at->site && at[-1].lane == at->lane ? at[-1].turn + 1 : 0;
    qsort(all, counts.count, sizeof *all, by_instruction);
    for (const CountedAccess *first = all, *next = all; first < end; first = next) {
        while (next < end && next->site == first->site && next->turn == first->turn)
            next++;
        count_instruction(first, next);
    }
    counts.count = 0;
}

void counts_report(int64_t clusters, int64_t samples) {
    stand_in_log("counts passes %" PRId64 " conflicts %" PRId64 " bytes %" PRId64 "\n",
                 counts.passes * clusters / samples, counts.conflicts * clusters / samples,
                 counts.sectors * SECTOR_BYTES * clusters / samples);
    counts.passes = counts.conflicts = counts.sectors = 0;
}
