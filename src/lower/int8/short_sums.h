/* Short sums. x86 without VNNI multiplies bytes twice as fast as 16-bit codes, by pmaddubsw, but
 * its sums are 16 bits wide. A step takes four neighbours along the depth, and adds the first
 * pair's products in one half of a lane and the second's in the other. Several steps then add up in
 * those halves before they are widened.
 *
 * That is exact for any input if, among the weights that meet in one half, the positive ones add up
 * to 128 at most, and the negative ones likewise. Such weights are a *set*. */
#ifndef TAPER_LOWER_INT8_SHORT_SUMS_H
#define TAPER_LOWER_INT8_SHORT_SUMS_H

#include "graph/graph.h"

enum { STEP_CODES = 4, MOST_SHORT_STEPS = 4, SET_LIMIT = INT16_MAX / UINT8_MAX };

/* The most steps that a depth allows; 0 for no short sums. */
static inline int most_short_steps(int64_t depth) {
    int steps = depth < 2 * (int64_t)STEP_CODES ? 0 : MOST_SHORT_STEPS;
    while (steps && depth % ((int64_t)steps * STEP_CODES))
        steps /= 2;
    return steps;
}

/* The sets of a dense array, whose neighbours along the depth lie `stride` apart. */
typedef struct {
    int steps;
    int64_t stride;
} Sets;

static inline int set_size(Sets sets) {
    return 2 * sets.steps;
}

/* How far a member lies from its set's first. */
static inline int64_t set_member(Sets sets, int member) {
    return (member / 2 * STEP_CODES + member % 2) * sets.stride;
}

/* Where the set of the element `at` starts. */
static inline int64_t set_around(Sets sets, int64_t at) {
    return at - (at / sets.stride % ((int64_t)sets.steps * STEP_CODES) & ~2) * sets.stride;
}

/* From where one set starts to where the next does. The first is at 0. */
static inline int64_t next_set(Sets sets, int64_t at) {
    int64_t block = sets.stride * sets.steps * STEP_CODES, within = at % block + 1;
    return within == sets.stride       ? at + 1 + sets.stride
           : within == 3 * sets.stride ? at + 1 + block - within
                                       : at + 1;
}

/* How many steps along that axis of frozen codes are sure to be exact; or 0. It reads them all,
 * since what a file says of their range binds nothing. */
int exact_short_steps(const Node *codes, int axis);
/* The same from a few of them, for a choice that bears only on speed. They may be dequantized. */
int likely_short_steps(const Node *codes, int axis);

#endif
