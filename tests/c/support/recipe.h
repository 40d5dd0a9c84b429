/* Storage whose values are stated in a graph's text, and made only when they are read. */
#ifndef TAPER_TESTS_RECIPE_H
#define TAPER_TESTS_RECIPE_H

#include "graph/weight.h"

typedef struct {
    DType dtype;
    int64_t count;
    const Scalar *values; /* `count` of them, or NULL for random ones: */
    int64_t seed;
    double low, high; /* uniform; integers take both bounds */
} Recipe;

/* Just enough values for the weight, from -1 (0 if unsigned) to 1 and seeded by its name. */
Recipe recipe_for_weight(const Weight *weight);
Storage *storage_of_recipe(Arena *arena, const Recipe *recipe);

#endif
