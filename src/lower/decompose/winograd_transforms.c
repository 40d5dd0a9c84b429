#include "lower/decompose/winograd_transforms.h"

#include "lower/decompose/decomposer.h"

enum { MOST_POINTS = 6 };

static Node *times(double factor, Node *x) {
    return op_mul(x, op_like(x, factor));
}

static void sum_and_difference(Node *a, Node *b, Node **out) {
    out[0] = op_add(a, b);
    out[1] = op_sub(a, b);
}

/* The interpolation points are 0, 1, -1, 2, -2 and infinity. */
static void inputs_to_points(Node *const *d, Node **v) {
    Node *even = op_sub(d[4], d[2]), *odd = op_sub(d[3], d[1]);
    v[0] = op_add(times(4, op_sub(d[0], d[2])), even);
    Node *far = op_sub(d[4], times(4, d[2]));
    sum_and_difference(far, op_sub(d[3], times(4, d[1])), &v[1]);
    sum_and_difference(even, times(2, odd), &v[3]);
    Node *rise = op_sub(d[5], d[3]);
    v[5] = op_sub(rise, times(4, odd));
}

static void taps_to_points(Node *const *g, Node **u) {
    u[0] = times(1. / 4, g[0]);
    Node *ends = times(-1. / 6, op_add(g[0], g[2]));
    sum_and_difference(ends, times(-1. / 6, g[1]), &u[1]);
    ends = times(1. / 24, op_add(g[0], times(4, g[2])));
    sum_and_difference(ends, times(1. / 12, g[1]), &u[3]);
    u[5] = g[2];
}

static void points_to_outputs(Node *const *m, Node **y) {
    Node *near[2], *far[2];
    sum_and_difference(m[1], m[2], near);
    sum_and_difference(m[3], m[4], far);
    y[0] = op_add(op_add(m[0], near[0]), far[0]);
    y[1] = op_add(near[1], times(2, far[1]));
    y[2] = op_add(near[0], times(4, far[0]));
    y[3] = op_add(op_add(near[1], times(8, far[1])), m[5]);
}

/* The transposes of the last two, for the weight's gradient. */
static void outputs_to_points(Node *const *y, Node **m) {
    m[0] = y[0];
    Node *even = op_add(y[0], y[2]);
    sum_and_difference(even, op_add(y[1], y[3]), &m[1]);
    even = op_add(y[0], times(4, y[2]));
    sum_and_difference(even, times(2, op_add(y[1], times(4, y[3]))), &m[3]);
    m[5] = y[3];
}

static void points_to_taps(Node *const *u, Node **g) {
    Node *near[2], *far[2];
    sum_and_difference(u[2], u[1], near);
    sum_and_difference(u[3], u[4], far);
    Node *rest = times(1. / 24, op_sub(far[0], times(4, near[0])));
    g[0] = op_add(rest, times(1. / 4, u[0]));
    g[1] = times(1. / 12, op_add(far[1], times(2, near[1])));
    g[2] = op_add(times(1. / 6, op_sub(far[0], near[0])), u[5]);
}

/* The points are 0, 1, -1 and infinity. */
static void inputs_to_four_points(Node *const *d, Node **v) {
    v[0] = op_sub(d[0], d[2]);
    sum_and_difference(d[2], d[1], &v[1]);
    v[3] = op_sub(d[1], d[3]);
}

static void taps_to_four_points(Node *const *g, Node **u) {
    u[0] = g[0];
    Node *ends = times(0.5, op_add(g[0], g[2]));
    sum_and_difference(ends, times(0.5, g[1]), &u[1]);
    u[3] = g[2];
}

static void four_points_to_outputs(Node *const *m, Node **y) {
    Node *near[2];
    sum_and_difference(m[1], m[2], near);
    y[0] = op_add(m[0], near[0]);
    y[1] = op_sub(near[1], m[3]);
}

/* For integers, the fractions are scaled away: by 2 along each axis here, and by 24 below. */
static void codes_to_four_points(Node *const *g, Node **u) {
    u[0] = times(2, g[0]);
    sum_and_difference(op_add(g[0], g[2]), g[1], &u[1]);
    u[3] = times(2, g[2]);
}

/* The last point gets only 6 of its 24, or it would outgrow 16 bits. */
static void codes_to_points(Node *const *g, Node **u) {
    u[0] = times(6, g[0]);
    Node *ends = times(-4, op_add(g[0], g[2]));
    sum_and_difference(ends, times(-4, g[1]), &u[1]);
    ends = op_add(g[0], times(4, g[2]));
    sum_and_difference(ends, times(2, g[1]), &u[3]);
    u[5] = times(6, g[2]);
}

static void points_to_sums(Node *const *m, Node **y) {
    points_to_outputs((Node *[]){m[0], m[1], m[2], m[3], m[4], times(4, m[5])}, y);
}

static Node *to_16_bits(Node *x) {
    return op_cast(x, I16);
}

static Node *shifted_right(Node *x, int bits) {
    return op_binary(OP_shift_right, x, op_like(x, bits));
}

static Node *divided_by_4(Node *x) {
    return shifted_right(x, 2);
}

/* 576 is 9 * 64. Modulo 2^32, a product undoes the 9 even if the multiple has overflowed. */
static Node *divided_by_576(Node *x) {
    enum { INVERSE_OF_9 = 0x38e38e39 };
    return shifted_right(times(INVERSE_OF_9, x), 6);
}

const Winograd winograd_2 = {{4, 4, inputs_to_four_points, NULL},
                             {3, 4, taps_to_four_points, NULL},
                             .result = {4, 2, four_points_to_outputs, NULL}};
const Winograd winograd_4 = {{6, 6, inputs_to_points, NULL},
                             {3, 6, taps_to_points, NULL},
                             .result = {6, 4, points_to_outputs, NULL}};
const Winograd winograd_gradient = {{6, 6, inputs_to_points, NULL},
                                    {4, 6, outputs_to_points, NULL},
                                    .result = {6, 3, points_to_taps, NULL}};
/* The points reach 100 times an input and 144 times a weight. */
const Winograd winograd_codes_2 = {{4, 4, inputs_to_four_points, to_16_bits},
                                   {3, 4, codes_to_four_points, to_16_bits},
                                   {4, 2, four_points_to_outputs, divided_by_4},
                                   .sum_bits = 29};
const Winograd winograd_codes_4 = {{6, 6, inputs_to_points, to_16_bits},
                                   {3, 6, codes_to_points, to_16_bits},
                                   {6, 4, points_to_sums, divided_by_576},
                                   .sum_bits = 25};

Node *transform_tiles(Node *x, Transform transform) {
    Node *half[MOST_POINTS][MOST_POINTS], *all[MOST_POINTS * MOST_POINTS] = {0}, *line[MOST_POINTS],
                                                             *result[MOST_POINTS];
    x = expr_is(extent_of(x, 0), transform.from) ? x : split_axis(x, 0, fixed(transform.from));
    for (int column = 0; column < transform.from; column++) {
        for (int row = 0; row < transform.from; row++)
            line[row] = op_cast(op_select(op_select(x, 0, fixed(row)), 0, fixed(column)),
                                register_dtype(dtype_of(x)));
        transform.apply(line, result);
        for (int row = 0; row < transform.to; row++)
            half[row][column] = result[row];
    }
    for (int row = 0; row < transform.to; row++)
        transform.apply(half[row], all + (ptrdiff_t)row * transform.to);
    for (int i = 0; transform.finish && i < transform.to * transform.to; i++)
        all[i] = transform.finish(all[i]);
    return op_make_from(OP_stack, NULL, transform.to * transform.to, all);
}
