/* What the files behind run_in_bands share.
 *
 * A band is some rows of a tensor, or some samples of a batch. A thread takes its band through
 * several neighbouring kernels, so a tensor that outgrows the caches is read while it is still in
 * one, and is never stored whole if no other kernel needs it. */
#ifndef TAPER_LOWER_MEMORY_BANDS_H
#define TAPER_LOWER_MEMORY_BANDS_H

#include "lower/memory/passes.h"

typedef struct {
    Kernels kernels;
    bool loops; /* over bands; or else they run one after another */
} Group;

typedef struct {
    Arena *arena, *scratch;
    Lowered *lowered;
    int threads;
    double cache_bytes; /* of one core */
    LIST(Group) groups; /* all of a run's kernels, in order */
} BandPlanner;

static inline double bytes_held(const Buffer *buffer) {
    return (double)expr_hint(buffer->count) * dtype_info[buffer->dtype].bytes;
}

static inline bool outgrows_caches(const BandPlanner *planner, const Buffer *buffer) {
    return bytes_held(buffer) > 2 * planner->cache_bytes * planner->threads;
}

/* slices.c: cutting a kernel along its outermost axis. */
/* That axis's extent is a number of units, such as a dynamic batch's samples, or else 1. */
Expr slices_units(const Kernel *kernel);
/* The extent of a unit, which its number of slices must divide; or 0 if it cannot be cut. */
int64_t slices_extent(const Kernel *kernel);
/* One iteration's share of a count that has the same units as the loop's. */
Expr slices_share(Expr count, const Region *loop);
/* Whether, of any number of slices, the nth touches only the nth equal part of the buffer. */
bool slices_keep_apart(const Kernel *kernel, const Buffer *buffer);
/* Whether every slice loads the same elements of the buffer. */
bool slices_all_read(const Kernel *kernel, const Buffer *buffer);
/* Makes the kernel do only the slice of the loop's iteration. Of a local buffer, that is all. */
void slices_take(Arena *arena, ExprPool *pool, Kernel *kernel, Region *loop);

/* groups.c */
/* How many bands to a unit suit all these kernels and share out evenly; or 0 if no number does. */
int64_t count_bands(const BandPlanner *planner, const Kernels *kernels);
void find_groups(BandPlanner *planner);

/* locals.c */
void substitute_buffer(BandPlanner *planner, const Kernels *kernels, const Buffer *old,
                       Buffer *fresh);
/* Has a loop's local buffers take over from those that its earlier kernels have done with. */
void reuse_locals(BandPlanner *planner, const Kernels *kernels);

/* recompute.c: has a later loop make its band of a tensor again, so that none need store it. */
void recompute_in_groups(BandPlanner *planner);

#endif
