/* Finds the kernels that can share a loop over bands. Small ones that stand between them move to
 * before or after it. */
#include "lower/memory/bands.h"

#include "base/integer.h"

#include <math.h>

/* These bound the search, which compares each kernel with those in hand. */
enum { MOST_MEMBERS = 32, MOST_POSTPONED = 32, MOST_BANDS = 4096 };

typedef struct {
    BandPlanner *planner;
    Kernels members;
    Kernels postponed; /* they need the members, and now follow them */
} Search;

static double largest_cut_bytes(const Kernel *kernel) {
    double bytes = 0;
    FOR_EACH (buffer, kernel->buffers)
        bytes = slices_keep_apart(kernel, *buffer) ? fmax(bytes, bytes_held(*buffer)) : bytes;
    return bytes;
}

/* Every band reads the whole of what is not cut, such as weights, and must repay that. */
static double most_bands(const BandPlanner *planner, const Kernel *kernel) {
    enum { FEWEST_ROWS = 48 };
    double cut = 0, whole = 0;
    double most = (double)slices_extent(kernel) * (double)expr_hint(slices_units(kernel));
    FOR_EACH (buffer, kernel->buffers)
        *(slices_all_read(kernel, *buffer) ? &whole : &cut) += bytes_held(*buffer);
    if (__builtin_popcountll(kernel->row_axes ? kernel->row_axes : kernel->axes) == 1)
        most /= 2; /* the axis must remain */
    if (kernel->panel_width)
        most = fmin(most,
                    kernel_trips(kernel, kernel->axes & ~VARIABLE(kernel->column)) / FEWEST_ROWS);
    return whole > planner->cache_bytes / 4 ? fmin(most, cut / whole) : most;
}

/* The fewest that leave a few bands in a core's cache together; or else the most. Each thread gets
 * several, so that one which falls behind can be helped. Failing that, each of a dynamic number of
 * units is a band, if the threads can share one that is left over. */
int64_t count_bands(const BandPlanner *planner, const Kernels *kernels) {
    enum { CACHED_BANDS = 4 };
    Expr units = slices_units(kernels->items[0]);
    int64_t common = 0, best = 0, threads = planner->threads;
    double most = MOST_BANDS, enough = 0, example = (double)expr_hint(units);
    FOR_EACH (kernel, *kernels) {
        if (!expr_same(slices_units(*kernel), units))
            return 0;
        common = gcd(common, slices_extent(*kernel));
        most = fmin(most, most_bands(planner, *kernel) / example);
        enough = fmax(enough, CACHED_BANDS * largest_cut_bytes(*kernel) / planner->cache_bytes);
    }
    enough /= example;
    for (int64_t count = 2; (double)count <= most && (double)best < fmax(enough, 1); count++)
        if (common % count == 0 && count >= (count % threads ? 8 : 4) * threads)
            best = count;
    return best ? best : !expr_is_fixed(units) && most >= 1 && enough >= (double)threads;
}

static bool conflicts(const Kernel *kernel, const Kernels *others) {
    FOR_EACH (other, *others)
        if (kernels_conflict(kernel, *other))
            return true;
    return false;
}

static bool cuts_something_large(const BandPlanner *planner, const Kernel *kernel) {
    FOR_EACH (buffer, kernel->buffers)
        if (outgrows_caches(planner, *buffer) && slices_extent(kernel) &&
            slices_keep_apart(kernel, *buffer))
            return true;
    return false;
}

static bool only_fills(const Kernel *kernel) {
    return kernel->buffers.count == 1 && kernel->stores.items[0]->value->kind == FORMULA_CONSTANT;
}

/* No band may need another's results, and the kernel must share some with a member. */
static bool fits_with(const Kernel *kernel, const Kernels *members) {
    bool shares = !members->count || only_fills(kernel);
    FOR_EACH (member, *members) {
        FOR_EACH (buffer, kernel->buffers) {
            if (!kernel_touches(*member, *buffer))
                continue;
            bool apart = slices_keep_apart(kernel, *buffer) && slices_keep_apart(*member, *buffer);
            if (!apart && (store_to(kernel, *buffer) || store_to(*member, *buffer)))
                return false;
            shares |= apart;
        }
    }
    return shares;
}

static bool try_to_join(Search *search, Kernel *kernel) {
    Kernels *members = &search->members;
    if (!slices_extent(kernel) || members->count == MOST_MEMBERS || !fits_with(kernel, members))
        return false;
    PUSH(search->planner->scratch, *members, kernel);
    bool joins = count_bands(search->planner, members);
    members->count -= !joins;
    return joins;
}

static bool share_something_large(const BandPlanner *planner, const Kernels *members) {
    FOR_EACH (member, *members) {
        FOR_EACH (buffer, (*member)->buffers) {
            int users = 0;
            FOR_EACH (other, *members)
                users += kernel_touches(*other, *buffer) && !only_fills(*other) &&
                         slices_keep_apart(*other, *buffer);
            if (users > 1 && outgrows_caches(planner, *buffer))
                return true;
        }
    }
    return false;
}

static void add_alone(BandPlanner *planner, Kernel *kernel) {
    Group group = {0};
    PUSH(planner->scratch, group.kernels, kernel);
    PUSH(planner->scratch, planner->groups, group);
}

static void close_group(Search *search) {
    BandPlanner *planner = search->planner;
    if (search->members.count)
        PUSH(planner->scratch, planner->groups,
             (Group){search->members, share_something_large(planner, &search->members)});
    FOR_EACH (kernel, search->postponed)
        add_alone(planner, *kernel);
    *search = (Search){.planner = planner};
}

static void place_kernel(Search *search, Kernel *kernel) {
    bool is_large = cuts_something_large(search->planner, kernel);
    bool waits = conflicts(kernel, &search->postponed);
    if (!waits && (is_large || search->members.count) && try_to_join(search, kernel))
        return;
    if (is_large || kernel->region->kind != REGION_RUN || is_host_call(kernel) ||
        settles_count(kernel) || search->postponed.count == MOST_POSTPONED) {
        close_group(search);
        if (!is_large || !try_to_join(search, kernel))
            add_alone(search->planner, kernel);
    } else if (waits || conflicts(kernel, &search->members)) {
        PUSH(search->planner->scratch, search->postponed, kernel);
    } else {
        add_alone(search->planner, kernel);
    }
}

void find_groups(BandPlanner *planner) {
    Search search = {.planner = planner};
    FOR_EACH (kernel, planner->lowered->run)
        place_kernel(&search, *kernel);
    close_group(&search);
}
