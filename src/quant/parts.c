#include "quant/parts.h"

#include "base/integer.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* An axis of up to so many indices is a table's columns, each with a meaning of its own. A longer
 * one may be positions or features, of which a few are always faint. */
enum { MOST_COLUMNS = 32, LONGEST_AXIS = 1 << 18 };
/* A part ends where the next slice is that many times smaller; among columns, also where it is that
 * many times smaller than the part's first. */
enum { GAP = 4, SPAN = 16 };
/* Values are also sorted by their binary exponent, since a mask of -1e4 may stand anywhere. */
enum { EXPONENTS = 128, EXPONENT_GAP = 6 };
enum { LEAST_VALUES = 8, RANGES_NAMED = 4 };
/* Beside the greatest, such values are under float32's resolution. */
#define NEGLIGIBLE 1e-7

/* Doubles alone, so that ranks can reduce an array of them. */
typedef struct {
    double count, total, signal, drift, noise,
        added_error; /* of x, x^2, errors and their squares */
} Sums;
typedef struct {
    double above, below; /* how far the values reach from zero */
} Reach;

typedef struct {
    int64_t extent; /* 0 if the axis has no parts */
    Sums *sums;
    Reach *reach;
} Slices;

struct PartSums {
    const char *name;
    int rank;
    Slices axes[MAX_RANK];
    Sums by_exponent[EXPONENTS];
};

PartSums *part_sums_create(Arena *arena, const char *name, const Tensor *like) {
    PartSums *sums = NEW(arena, PartSums);
    sums->name = name;
    sums->rank = like->rank;
    for (int axis = 0; axis < like->rank; axis++) {
        int64_t extent = like->shape[axis];
        if (extent > 1 && extent <= LONGEST_AXIS)
            sums->axes[axis] =
                (Slices){extent, NEW_ARRAY(arena, Sums, extent), NEW_ARRAY(arena, Reach, extent)};
    }
    return sums;
}

static inline void add_sums(Sums *sums, const Sums *more) {
    sums->count += more->count;
    sums->total += more->total;
    sums->signal += more->signal;
    sums->drift += more->drift;
    sums->noise += more->noise;
    sums->added_error += more->added_error;
}

static inline void widen(Reach *reach, Reach other) {
    reach->above = other.above > reach->above ? other.above : reach->above;
    reach->below = other.below > reach->below ? other.below : reach->below;
}

/* 0 for all that is under 1, and then n for what is under 2^n. */
static inline int64_t exponent_of(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return min_int(max_int((int64_t)(bits >> 52 & 0x7FF) - 1022, 0), EXPONENTS - 1);
}

void part_sums_add(PartSums *sums, const Tensor *exact, const Tensor *rounded,
                   const Tensor *targets) {
    int last = sums->rank - 1;
    for (int axis = 0; axis <= last; axis++)
        if (exact->shape[axis] != sums->axes[axis].extent)
            sums->axes[axis].extent = 0;
    int64_t count = tensor_count(exact), width = last < 0 ? 1 : exact->shape[last];
    Slices *columns = last >= 0 && sums->axes[last].extent ? &sums->axes[last] : NULL;
    int64_t place[MAX_RANK] = {0}; /* of the row */
    for (int64_t first = 0; first < count; first += width) {
        Sums row = {0};
        Reach reach = {0};
        for (int64_t i = 0; i < width; i++) {
            double value = tensor_get(exact, first + i), found = tensor_get(rounded, first + i);
            if (isnan(value) || (isinf(value) && found == value)) /* masked */
                continue;
            double error = isfinite(found - value) ? found - value : INFINITY;
            value = isinf(value) ? 0 : value;
            Sums one = {1, value, value * value, error, error * error, 0};
            if (targets)
                one.added_error = error * (error + 2 * (value - tensor_get(targets, first + i)));
            add_sums(&sums->by_exponent[exponent_of(value)], &one);
            add_sums(&row, &one);
            widen(&reach, (Reach){value, -value});
            if (columns) {
                add_sums(&columns->sums[i], &one);
                widen(&columns->reach[i], (Reach){value, -value});
            }
        }
        for (int axis = 0; axis < last; axis++) {
            if (!sums->axes[axis].extent)
                continue;
            add_sums(&sums->axes[axis].sums[place[axis]], &row);
            widen(&sums->axes[axis].reach[place[axis]], reach);
        }
        for (int axis = last - 1; axis >= 0 && ++place[axis] == exact->shape[axis]; axis--)
            place[axis] = 0;
    }
}

static Fidelity less_mean(const Sums *sums) {
    double variation = sums->signal - sums->total * sums->total / sums->count;
    return (Fidelity){sums->count < LEAST_VALUES ? NAN : variation, sums->noise};
}

static Part part_of(const char *name, const Sums *sums, Fidelity varying) {
    varying.signal = varying.signal > NEGLIGIBLE * sums->signal ? varying.signal : NAN;
    return (Part){name, {sums->signal, sums->noise}, varying, sums->added_error};
}

typedef struct {
    int64_t index;
    double size;
} Ranked;

static int larger_first(const void *left, const void *right) {
    const Ranked *a = left, *b = right;
    return a->size != b->size ? (a->size < b->size) - (a->size > b->size)
                              : (a->index > b->index) - (a->index < b->index);
}

/* The slices that matter, from the largest. Those that may be probabilities all count as large as
 * 1: a rare class's is small because it matters little. Returns how many there are. */
static int64_t rank_slices(const Slices *slices, Ranked *ranked) {
    double greatest = 0;
    for (int64_t i = 0; i < slices->extent; i++)
        greatest = fmax(greatest, fmax(slices->reach[i].above, slices->reach[i].below));
    int64_t count = 0;
    for (int64_t i = 0; i < slices->extent; i++) {
        Reach reach = slices->reach[i];
        double size = fmax(reach.above, reach.below);
        if (size > NEGLIGIBLE * greatest)
            ranked[count++] = (Ranked){i, reach.below == 0 ? fmax(size, 1) : size};
    }
    qsort(ranked, (size_t)count, sizeof *ranked, larger_first);
    return count;
}

static const char *name_slices(Arena *arena, const PartSums *sums, int axis, const Ranked *members,
                               int64_t count) {
    int64_t extent = sums->axes[axis].extent;
    bool *is_member = NEW_ARRAY(arena, bool, extent + 1);
    for (int64_t i = 0; i < count; i++)
        is_member[members[i].index] = true;
    Text text = text_start(arena);
    text_add(&text, "%s at", sums->name);
    for (int64_t i = 0, ranges = 0; i < extent && ranges <= RANGES_NAMED; i++) {
        int64_t first = i;
        while (is_member[i])
            i++;
        if (i == first)
            continue;
        text_add(&text, "%s", ranges++ ? ", " : " ");
        if (ranges > RANGES_NAMED)
            text_add(&text, "...");
        else if (i - first == 1)
            text_add(&text, "%" PRId64, first);
        else
            text_add(&text, "%" PRId64 " to %" PRId64, first, i - 1);
    }
    text_add(&text, " along axis %d", axis);
    return text.chars;
}

static void split_axis(Arena *arena, const PartSums *sums, int axis, Parts *parts) {
    const Slices *slices = &sums->axes[axis];
    bool has_columns = slices->extent <= MOST_COLUMNS;
    Ranked *ranked = NEW_ARRAY(arena, Ranked, slices->extent);
    int64_t count = rank_slices(slices, ranked), least = ceil_div(slices->extent, MOST_COLUMNS);
    for (int64_t first = 0, end = 1; end <= count; end++) {
        bool is_cut = count - end >= least && (first == 0 || end - first >= least) &&
                      (ranked[end].size * GAP <= ranked[end - 1].size ||
                       (has_columns && ranked[end].size * SPAN <= ranked[first].size));
        if (end < count && !is_cut)
            continue;
        Sums all = {0};
        Fidelity within = {0}; /* each column varies about a mean of its own */
        for (int64_t i = first; i < end; i++) {
            const Sums *slice = &slices->sums[ranked[i].index];
            add_sums(&all, slice);
            within.signal += less_mean(slice).signal;
            within.noise += fmax(slice->noise - slice->drift * slice->drift / slice->count, 0);
        }
        const char *name = end - first == count
                               ? sums->name
                               : name_slices(arena, sums, axis, ranked + first, end - first);
        if (end - first < count && all.count >= LEAST_VALUES) /* or they are small by chance */
            PUSH(arena, *parts, part_of(name, &all, less_mean(&all)));
        /* Quantities in units of their own, as a price or a latitude, may be mostly offset. */
        if (has_columns && all.signal > all.count && !isnan(within.signal))
            PUSH(arena, *parts, part_of(name, &all, within));
        first = end;
    }
}

static void split_by_exponent(Arena *arena, const PartSums *sums, Parts *parts) {
    Sums below = {0};
    for (int i = 0, latest = 0; i < EXPONENTS; i++) {
        if (sums->by_exponent[i].count == 0)
            continue;
        if (i - latest > EXPONENT_GAP && below.count >= LEAST_VALUES && below.signal > 0)
            PUSH(arena, *parts,
                 part_of(string_format(arena, "%s where its size is under %g", sums->name,
                                       ldexp(1, latest)),
                         &below, less_mean(&below)));
        add_sums(&below, &sums->by_exponent[i]);
        latest = i;
    }
}

static void gather(Ranks *ranks, Reduction reduction, void *doubles, int64_t bytes) {
    ranks_reduce(ranks, reduction, doubles, (int)(bytes / (int64_t)sizeof(double)));
}

Parts part_sums_finish(Arena *arena, PartSums *sums, Ranks *ranks) {
    gather(ranks, REDUCE_SUM, sums->by_exponent, sizeof sums->by_exponent);
    Sums whole = {0};
    for (int i = 0; i < EXPONENTS; i++)
        add_sums(&whole, &sums->by_exponent[i]);
    Parts parts = {0};
    PUSH(arena, parts, part_of(sums->name, &whole, less_mean(&whole)));
    for (int axis = 0; axis < sums->rank; axis++) {
        Slices *slices = &sums->axes[axis];
        if (ranks_any(ranks, !slices->extent))
            continue;
        gather(ranks, REDUCE_SUM, slices->sums, slices->extent * (int64_t)sizeof(Sums));
        gather(ranks, REDUCE_MAX, slices->reach, slices->extent * (int64_t)sizeof(Reach));
        split_axis(arena, sums, axis, &parts);
    }
    split_by_exponent(arena, sums, &parts);
    return parts;
}
