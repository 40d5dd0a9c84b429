#include "lower/register_tile.h"

#include "base/integer.h"

#include <math.h>

/* Each row may need a pointer of its own, and general registers run out beyond this. */
enum { MOST_ROWS = 10, MOST_VECTORS = 4 };

int tile_most_rows(const Device *device, DType dtype, int vectors) {
    int registers = device->vector_registers * 4 / dtype_info[dtype].bytes;
    bool fuses = is_float(dtype) ? device->has_fma : device->int8_depth == 4;
    int spare = fuses ? 1 : 2; /* for an element of `a`, and for the product */
    int rows = (int)max_int(min_int((registers - vectors - spare) / vectors, MOST_ROWS), 1);
    return device->has_row_pairs && dtype == I32 && rows > 1 ? rows / 2 * 2 : rows;
}

double tile_step_cycles(double rows, int vectors, double cycles_per_vector) {
    const double latency = 4, loop_overhead = 0.25;
    double arithmetic = rows * vectors / 2, loads = (rows + vectors) / 2;
    /* Loads take issue slots even where they are not the limit. */
    return fmax(fmax(arithmetic, loads), fmax(latency, vectors * cycles_per_vector)) +
           loop_overhead + loads / 8;
}

/* To load a vector of a panel from the second-level cache, or if it is far from the third. */
static double vector_cycles(const Device *device, bool is_far) {
    return (is_far ? 5 : 2) * device->lanes / 16.;
}

static double product_cycles(const Device *device, const Product *product, int vectors) {
    int64_t all = ceil_div(product->columns, device->lanes), whole = all / vectors;
    int64_t tiles =
        ceil_div(product->rows, tile_most_rows(device, product->dtype, vectors * product->parts));
    double rows = (double)product->rows / (double)tiles;
    double panel_bytes = (double)product->depth * vectors * product->parts * device->lanes *
                         dtype_info[product->dtype].bytes;
    /* A panel that crowds the second-level cache comes from the third for every tile. */
    double per_vector = vector_cycles(device, panel_bytes > (double)device->l2_bytes * 0.6);
    double cycles = (double)whole * tile_step_cycles(rows, vectors * product->parts, per_vector);
    if (all % vectors) /* the narrow last panel also costs a second copy of the code */
        cycles = 1.02 * (cycles +
                         tile_step_cycles(rows, (int)(all % vectors) * product->parts, per_vector));
    return cycles * (double)tiles;
}

int tile_width(const Device *device, const Product *product) {
    int best = 1;
    for (int vectors = 2; vectors * product->parts <= MOST_VECTORS; vectors++)
        if (product_cycles(device, product, vectors) < product_cycles(device, product, best))
            best = vectors;
    return best * device->lanes;
}

/* The first tile fetches the panels, and leaves them near for the others. */
static double passes_cycles(const Device *device, const Product *product, int vectors, int parts) {
    int64_t tiles =
        ceil_div(product->rows, tile_most_rows(device, product->dtype, vectors * parts));
    double rows = (double)product->rows / (double)tiles;
    double first = tile_step_cycles(rows, vectors * parts, vector_cycles(device, true)),
           later = tile_step_cycles(rows, vectors * parts, vector_cycles(device, false));
    return (first + later * (double)(tiles - 1)) * product->parts / parts;
}

int tile_parts_per_pass(const Device *device, const Product *product, int vectors) {
    int best = product->parts;
    for (int parts = best / 2; parts; parts--)
        if (product->parts % parts == 0 && passes_cycles(device, product, vectors, parts) <
                                               passes_cycles(device, product, vectors, best))
            best = parts;
    return best;
}
