/* Weights as `contract_groups` takes them: panels of packed codes, and of their scales. */
#ifndef TAPER_LOWER_INT8_PANELS_H
#define TAPER_LOWER_INT8_PANELS_H

#include "device/device.h"
#include "graph/graph.h"

/* Sums of so many products fit 16 bits if the weights have 4. The shortest fills a lane of those.
 */
enum { LONGEST_CHUNK = 32, SHORTEST_CHUNK = 8 };

/* A matrix with a row for each output. */
typedef struct {
    Node *codes, *scales; /* i8 [n, k], and floats [n, groups] */
    int bits;
    int64_t chunk; /* the neighbours that are summed as integers; it divides a group */
} PackedMatrix;

/* x [rows, depth] is i8 with `x_scales` [rows, groups] or NULL; or it is f32. Gives f32 [rows, n].
 */
Node *packed_product(const Device *device, Node *x, Node *x_scales, const PackedMatrix *w);
/* The rows of w at `index`, in f32, from the same panels. */
Node *packed_rows(const Device *device, const PackedMatrix *w, Node *index, bool wraps);
/* The sum of each row's values, f32 [n]. */
Node *packed_row_sums(const PackedMatrix *w);

#endif
