/* Non-maximum suppression. Each step rounds, since the last bit of an overlap may decide. */
#include "graph/interpret_ops.h"

#include <math.h>

static double rounded(double x, DType dtype) {
    return dtype == F32 ? (float)x : x;
}

/* Of the box that two have in common, which is a box's own area if both are that box. */
static double shared_area(const Scalar *a, const Scalar *b, double least_side, DType dtype) {
    double area = 1;
    for (int axis = 0; axis < 2; axis++) {
        double low = fmax(a[axis].real, b[axis].real);
        double side = rounded(fmin(a[2 + axis].real, b[2 + axis].real) - low, dtype);
        area *= side < least_side ? least_side : side;
    }
    return rounded(area, dtype);
}

static double intersection_over_union(const Scalar *a, const Scalar *b, DType dtype) {
    double shared = shared_area(a, b, 0, dtype);
    double areas = shared_area(a, a, -INFINITY, dtype) + shared_area(b, b, -INFINITY, dtype);
    return rounded(shared / rounded(rounded(areas, dtype) - shared, dtype), dtype);
}

void interpret_nms(const Step *step) {
    const Value *boxes = &step->inputs[0];
    Scalar *kept = step->result->data;
    for (int64_t i = 0; i < step->result->count; i++) {
        kept[i].integer = 1;
        for (int64_t j = 0; j < i && kept[i].integer; j++)
            if (kept[j].integer && intersection_over_union(boxes->data + 4 * i, boxes->data + 4 * j,
                                                           boxes->dtype) > step->at->threshold)
                kept[i].integer = 0;
    }
}
