/* Operators that work on each row along some axes. */
#include "graph/interpret_ops.h"

#include <math.h>
#include <stdlib.h>

/* Element j of row i is at starts[i] + offsets[j]. Both run in row-major order. */
typedef struct {
    int64_t count, length;
    const int64_t *starts, *offsets;
} Rows;

static Rows rows_along(const Step *step, Axes axes) {
    const Value *x = &step->inputs[0];
    int64_t across[MAX_RANK], along[MAX_RANK], strides[MAX_RANK];
    Rows rows = {.count = 1, .length = 1};
    for (int axis = 0; axis < x->rank; axis++) {
        across[axis] = axes & AXIS(axis) ? 1 : x->shape[axis];
        along[axis] = axes & AXIS(axis) ? x->shape[axis] : 1;
        strides[axis] = value_stride(x, axis);
        rows.count *= across[axis];
        rows.length *= along[axis];
    }
    rows.starts = strided_offsets(step->scratch, x->rank, across, strides);
    rows.offsets = strided_offsets(step->scratch, x->rank, along, strides);
    return rows;
}

static int64_t place(const Rows *rows, int64_t i, int64_t j) {
    return rows->starts[i] + rows->offsets[j];
}

Scalar combine_scalars(Combine combine, DType dtype, Scalar a, Scalar b) {
    static const Op ops[] = {[COMBINE_ADD] = OP_add,
                             [COMBINE_MUL] = OP_mul,
                             [COMBINE_MAX] = OP_maximum,
                             [COMBINE_MIN] = OP_minimum};
    DType wide = is_float(dtype) ? F64 : I64;
    Scalar result = b;
    if (combine != COMBINE_REPLACE)
        evaluate_element(ops[combine], wide, wide, (Scalar[]){a, b}, &result);
    return result;
}

void interpret_reduction(const Step *step) {
    const Value *x = &step->inputs[0];
    Op op = step->node->op;
    Combine combine = op == OP_product ? COMBINE_MUL
                      : op == OP_max   ? COMBINE_MAX
                      : op == OP_min   ? COMBINE_MIN
                                       : COMBINE_ADD;
    Scalar identity = op == OP_max ? scalar_lowest(x->dtype)
                      : op == OP_min
                          ? scalar_highest(x->dtype)
                          : scalar_convert((Scalar){.integer = op == OP_product}, I64, x->dtype);
    Rows rows = rows_along(step, step->at->axes);
    for (int64_t i = 0; i < rows.count; i++) {
        Scalar total = identity;
        for (int64_t j = 0; j < rows.length; j++)
            total = combine_scalars(combine, x->dtype, total, x->data[place(&rows, i, j)]);
        if (op == OP_mean)
            total.real /= (double)rows.length;
        step->result->data[i] = total;
    }
}

void interpret_scan(const Step *step) {
    const Value *x = &step->inputs[0];
    Rows rows = rows_along(step, AXIS(step->at->scan.axis));
    for (int64_t i = 0; i < rows.count; i++) {
        Scalar total = {0};
        for (int64_t j = 0; j < rows.length; j++) {
            Combine combine = j ? (Combine)step->at->scan.combine : COMBINE_REPLACE;
            total = combine_scalars(combine, x->dtype, total, x->data[place(&rows, i, j)]);
            step->result->data[place(&rows, i, j)] = total;
        }
    }
}

/* Negative, zero or positive, with NaN greater than every number. */
static int compare(bool floats, Scalar a, Scalar b) {
    if (!floats)
        return (a.integer > b.integer) - (a.integer < b.integer);
    if (isnan(a.real) || isnan(b.real))
        return (isnan(a.real) != 0) - (isnan(b.real) != 0);
    return (a.real > b.real) - (a.real < b.real);
}

void interpret_argmax(const Step *step) {
    const Value *x = &step->inputs[0];
    bool floats = is_float(x->dtype);
    int direction = step->node->op == OP_argmax ? 1 : -1;
    Rows rows = rows_along(step, AXIS(step->at->axis));
    for (int64_t i = 0; i < rows.count; i++) {
        int64_t best = 0;
        for (int64_t j = 1; j < rows.length; j++) {
            Scalar leader = x->data[place(&rows, i, best)], next = x->data[place(&rows, i, j)];
            if (floats && isnan(leader.real))
                break;
            if ((floats && isnan(next.real)) || compare(floats, next, leader) == direction)
                best = j;
        }
        step->result->data[i].integer = best;
    }
}

typedef struct {
    Scalar value;
    int64_t index;
    int direction;
    bool floats;
} SortKey;

static int compare_keys(const void *first, const void *second) {
    const SortKey *a = first, *b = second;
    int order = a->direction * compare(a->floats, a->value, b->value);
    return order ? order : (a->index > b->index) - (a->index < b->index);
}

void interpret_argsort(const Step *step) {
    const Value *x = &step->inputs[0];
    Rows rows = rows_along(step, AXIS(step->at->sort.axis));
    SortKey *keys = NEW_ARRAY(step->scratch, SortKey, rows.length);
    for (int64_t i = 0; i < rows.count; i++) {
        for (int64_t j = 0; j < rows.length; j++)
            keys[j] = (SortKey){x->data[place(&rows, i, j)], j, step->at->sort.descending ? -1 : 1,
                                is_float(x->dtype)};
        qsort(keys, (size_t)rows.length, sizeof *keys, compare_keys);
        for (int64_t j = 0; j < rows.length; j++)
            step->result->data[place(&rows, i, j)].integer = keys[j].index;
    }
}

static void subtract_maximum(double *row, int64_t count) {
    double greatest = -INFINITY;
    for (int64_t j = 0; j < count; j++)
        greatest = fmax(greatest, row[j]);
    for (int64_t j = 0; j < count; j++)
        row[j] -= greatest;
}

static double sum_of_exponentials(const double *row, int64_t count) {
    double sum = 0;
    for (int64_t j = 0; j < count; j++)
        sum += exp(row[j]);
    return sum;
}

void softmax_row(double *row, int64_t count) {
    subtract_maximum(row, count);
    double sum = sum_of_exponentials(row, count);
    for (int64_t j = 0; j < count; j++)
        row[j] = exp(row[j]) / sum;
}

static void softmax_step(const Step *step, double *row, int64_t count) {
    if (step->node->op == OP_softmax) {
        softmax_row(row, count);
        return;
    }
    subtract_maximum(row, count);
    double shift = log(sum_of_exponentials(row, count));
    for (int64_t j = 0; j < count; j++)
        row[j] -= shift;
}

static void normalize_step(const Step *step, double *row, int64_t count) {
    double sum = 0, squares = 0;
    for (int64_t j = 0; j < count && step->at->normalize.centered; j++)
        sum += row[j];
    for (int64_t j = 0; j < count; j++) {
        row[j] -= sum / (double)count;
        squares += row[j] * row[j];
    }
    double deviation = sqrt(squares / (double)count + step->at->normalize.epsilon);
    for (int64_t j = 0; j < count; j++)
        row[j] /= deviation;
}

static void map_rows(const Step *step, Axes axes, void (*change)(const Step *, double *, int64_t)) {
    Rows rows = rows_along(step, axes);
    double *row = NEW_ARRAY(step->scratch, double, rows.length);
    for (int64_t i = 0; i < rows.count; i++) {
        for (int64_t j = 0; j < rows.length; j++)
            row[j] = step->inputs[0].data[place(&rows, i, j)].real;
        change(step, row, rows.length);
        for (int64_t j = 0; j < rows.length; j++)
            step->result->data[place(&rows, i, j)].real = row[j];
    }
}

void interpret_softmax(const Step *step) {
    map_rows(step, AXIS(step->at->axis), softmax_step);
}

void interpret_normalize(const Step *step) {
    map_rows(step, step->at->normalize.axes, normalize_step);
}
