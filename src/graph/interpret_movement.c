/* Operators that move elements. */
#include "graph/interpret_ops.h"

#include "base/integer.h"

#include <inttypes.h>
#include <string.h>

void interpret_view(const Step *step) {
    const Value *x = &step->inputs[0];
    const Attributes *at = step->at;
    Op op = step->node->op;
    int64_t strides[MAX_RANK] = {0}, start = 0;
    for (int axis = 0; axis < x->rank; axis++) {
        bool repeats = op == OP_broadcast && x->shape[axis] == 1;
        int source = op == OP_permute ? (int)at->order[axis] : axis;
        strides[axis] = repeats ? 0 : value_stride(x, source);
    }
    if (op == OP_slice) {
        start = expr_evaluate(at->slice.start, step->sizes) * strides[at->slice.axis];
        strides[at->slice.axis] = checked_mul(strides[at->slice.axis], at->slice.step);
    } else if (op == OP_unfold) {
        strides[x->rank] = checked_mul(strides[at->unfold.axis], at->unfold.dilation);
        strides[at->unfold.axis] = checked_mul(strides[at->unfold.axis], at->unfold.stride);
    }
    Value *y = step->result;
    const int64_t *offsets = strided_offsets(step->scratch, y->rank, y->shape, strides);
    for (int64_t i = 0; i < y->count; i++) {
        ensure(start + offsets[i] >= 0 && start + offsets[i] < x->count);
        y->data[i] = x->data[start + offsets[i]];
    }
}

void interpret_pad(const Step *step) {
    const Value *x = &step->inputs[0];
    Value *y = step->result;
    int64_t before[MAX_RANK] = {0};
    for (int axis = 0; axis < x->rank; axis++)
        before[axis] = expr_evaluate(step->at->pad.before[axis], step->sizes);
    for (int64_t i = 0; i < y->count; i++) {
        int64_t rest = i, source = 0, stride = 1;
        bool inside = true;
        for (int axis = x->rank - 1; axis >= 0 && inside; axis--) {
            int64_t index = rest % y->shape[axis] - before[axis];
            rest /= y->shape[axis];
            inside = index >= 0 && index < x->shape[axis];
            source += inside ? index * stride : 0;
            stride *= x->shape[axis];
        }
        y->data[i] = inside ? x->data[source] : step->at->pad.value;
    }
}

void interpret_concat(const Step *step) {
    int axis = (int)step->at->axis;
    Scalar *to = step->result->data;
    for (int64_t outer = 0; outer < value_span(step->result, 0, axis); outer++) {
        for (int i = 0; i < step->node->input_count; i++) {
            const Value *piece = &step->inputs[i];
            int64_t length = value_span(piece, axis, piece->rank);
            memcpy(to, piece->data + outer * length, (size_t)length * sizeof *to);
            to += length;
        }
    }
}

/* The row of x that element `place` of the indices names. */
static int64_t indexed_row(const Step *step, int first_index, int64_t place) {
    const Value *x = &step->inputs[0];
    int64_t row = 0;
    for (int axis = 0; axis < step->node->input_count - first_index; axis++) {
        int64_t index = step->inputs[first_index + axis].data[place].integer;
        int64_t extent = x->shape[axis];
        if (index < (step->at->indexing.wraps ? -extent : 0) || index >= extent)
            reject("index %" PRId64 " is out of range for a dimension of size %" PRId64, index,
                   extent);
        row = row * extent + (index < 0 ? index + extent : index);
    }
    return row;
}

void interpret_gather(const Step *step) {
    const Value *x = &step->inputs[0];
    int64_t length = value_span(x, step->node->input_count - 1, x->rank);
    for (int64_t place = 0; place < step->inputs[1].count; place++)
        memcpy(step->result->data + place * length, x->data + indexed_row(step, 1, place) * length,
               (size_t)length * sizeof(Scalar));
}

/* Each update is rounded, as in PyTorch: many into one element drift from their exact sum. */
void interpret_scatter(const Step *step) {
    const Value *x = &step->inputs[0], *updates = &step->inputs[1];
    int64_t length = value_span(x, step->node->input_count - 2, x->rank);
    memcpy(step->result->data, x->data, (size_t)x->count * sizeof(Scalar));
    for (int64_t place = 0; place < step->inputs[2].count; place++) {
        Scalar *row = step->result->data + indexed_row(step, 2, place) * length;
        for (int64_t i = 0; i < length; i++) {
            row[i] = combine_scalars((Combine)step->at->indexing.combine, x->dtype, row[i],
                                     updates->data[place * length + i]);
            if (is_float(x->dtype) && x->dtype != F64)
                row[i].real = (float)row[i].real;
        }
    }
}

void interpret_pack(const Step *step) {
    const Value *b = &step->inputs[0];
    int batch_axes = (int)step->at->contract.batch_axes;
    int64_t width = step->at->contract.width, columns = b->shape[b->rank - 1];
    int64_t depth = value_span(b, batch_axes, b->rank - 1);
    Scalar *to = step->result->data;
    for (int64_t g = 0; g < value_span(b, 0, batch_axes); g++)
        for (int64_t first = 0; first < columns; first += width)
            for (int64_t k = 0; k < depth; k++)
                for (int64_t j = first; j < first + width; j++)
                    *to++ = b->data[(g * depth + k) * columns + min_int(j, columns - 1)];
}
