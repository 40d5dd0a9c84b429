/* A GEMM's register tile: rows of `a` by vectors of `b`. Lowering needs its width to
 * prepack `b`, and the schedule then needs its height. */
#ifndef TAPER_LOWER_REGISTER_TILE_H
#define TAPER_LOWER_REGISTER_TILE_H

#include "base/dtype.h"
#include "device/device.h"

typedef struct {
    DType dtype;
    int64_t rows, columns, depth;
    int parts; /* contractions that share `a` and the pass over it */
} Product;

/* The columns in a panel of `b`: a whole number of vectors. */
int tile_width(const Device *device, const Product *product);
/* How many of the parts a tile takes in one pass along the depth: fewer leave room for more rows.
 */
int tile_parts_per_pass(const Device *device, const Product *product, int vectors);
/* The most rows that fit in registers beside `vectors` vectors of `b`. */
int tile_most_rows(const Device *device, DType dtype, int vectors);
/* For one step along the depth, on a core with two multiply-adds and two loads a cycle. */
double tile_step_cycles(double rows, int vectors, double cycles_per_vector);

#endif
