/* Contractions, pooling, batch norm, attention and recurrent layers. */
#include "graph/interpret_ops.h"

#include "base/integer.h"

#include <math.h>
#include <string.h>

typedef struct {
    Scalar *data;
    int64_t rows, columns, row_stride, column_stride;
} Matrix;

static Matrix dense(Scalar *data, int64_t rows, int64_t columns) {
    return (Matrix){data, rows, columns, columns, 1};
}

static void add_scaled_row(Scalar *restrict to, const Scalar *restrict from, double factor,
                           int64_t count) {
    int64_t j = 0;
    for (; j + 1 < count; j += 2) { /* in pairs, which compilers turn into vector code at -O2 */
        to[j].real += factor * from[j].real;
        to[j + 1].real += factor * from[j + 1].real;
    }
    if (j < count)
        to[j].real += factor * from[j].real;
}

/* c += a b, where the rows of b and c are contiguous. */
static void multiply_add(DType dtype, Matrix c, Matrix a, Matrix b) {
    enum { DEPTH_BLOCK = 16 }; /* rows of b that stay in cache while every row of c uses them */
    for (int64_t first = 0; first < a.columns; first += DEPTH_BLOCK) {
        for (int64_t i = 0; i < c.rows; i++) {
            for (int64_t k = first; k < min_int(first + DEPTH_BLOCK, a.columns); k++) {
                Scalar factor = a.data[i * a.row_stride + k * a.column_stride];
                Scalar *to = c.data + i * c.row_stride, *from = b.data + k * b.row_stride;
                if (is_float(dtype))
                    add_scaled_row(to, from, factor.real, c.columns);
                else
                    for (int64_t j = 0; j < c.columns; j++)
                        to[j].integer =
                            (int64_t)((uint64_t)to[j].integer +
                                      (uint64_t)factor.integer * (uint64_t)from[j].integer);
            }
        }
    }
}

/* b holds, for each batch, panels of [depth, width]. An unpacked b is one panel. */
static void multiply_batches(const Step *step, int batch_axes, int64_t depth, int64_t width) {
    const Value *a = &step->inputs[0], *c = step->result;
    int64_t rows = value_span(c, batch_axes, c->rank - 1), columns = c->shape[c->rank - 1];
    Scalar *panel = step->inputs[1].data;
    for (int64_t g = 0; g < value_span(c, 0, batch_axes); g++) {
        for (int64_t first = 0; first < columns; first += width, panel += depth * width) {
            Matrix part = {c->data + g * rows * columns + first, rows,
                           min_int(width, columns - first), columns, 1};
            multiply_add(c->dtype, part, dense(a->data + g * rows * depth, rows, depth),
                         dense(panel, depth, width));
        }
    }
}

void interpret_matmul(const Step *step) {
    const Value *b = &step->inputs[1];
    multiply_batches(step, b->rank - 2, b->shape[b->rank - 2], b->shape[b->rank - 1]);
}

void interpret_contract(const Step *step) {
    Value operands[] = {step->inputs[0], step->inputs[1]}, *a = &operands[0], *b = &operands[1];
    for (Value *x = a; x <= b; x++) {
        x->data = arena_copy(step->scratch, x->data, (size_t)x->count, sizeof(Scalar));
        for (int64_t i = 0; i < x->count; i++)
            x->data[i] = scalar_convert(x->data[i], x->dtype, step->result->dtype);
    }
    Step widened = *step;
    widened.inputs = operands;
    int64_t depth = value_span(a, a->rank - (int)step->at->contract.depth_axes, a->rank);
    multiply_batches(&widened, (int)step->at->contract.batch_axes, depth, b->shape[b->rank - 1]);
}

enum { IN_PADDING = -1, BEYOND_PADDING = -2 };

/* For each pixel of `windows`, sets which pixel of `image` lies under the given tap. */
static void locate_tap(const Window *window, const int64_t *size, int64_t tap, const Value *image,
                       const Value *windows, int64_t *sources) {
    for (int64_t pixel = 0; pixel < value_stride(windows, 1); pixel++) {
        int64_t pixel_rest = pixel, tap_rest = tap, source = 0, outside = 0;
        for (int i = image->rank - 3; i >= 0; i--) {
            int64_t extent = image->shape[2 + i];
            int64_t index = pixel_rest % windows->shape[2 + i] * window->stride[i] +
                            tap_rest % size[i] * window->dilation[i] - window->before[i];
            pixel_rest /= windows->shape[2 + i];
            tap_rest /= size[i];
            if (index < 0 || index >= extent)
                outside = min_int(outside,
                                  index >= extent + window->after[i] ? BEYOND_PADDING : IN_PADDING);
            else
                source += index * value_stride(image, 2 + i);
        }
        sources[pixel] = outside ? outside : source;
    }
}

static void start_from_bias(const Step *step) {
    const Value *bias = &step->inputs[2], *y = step->result;
    int64_t pixels = value_stride(y, 1);
    for (int64_t i = 0; bias->data && i < y->count; i++)
        y->data[i] = bias->data[i / pixels % y->shape[1]];
}

/* For each tap: shift the image, then multiply by that tap's [outputs, channels] weights. */
void interpret_conv(const Step *step) {
    const Value *x = &step->inputs[0], *w = &step->inputs[1], *y = step->result;
    int64_t groups = step->at->conv.groups, channels = w->shape[1], outputs = w->shape[0] / groups;
    int64_t taps = value_stride(w, 1), pixels = value_stride(y, 1), plane = value_stride(x, 1);
    int64_t *sources = NEW_ARRAY(step->scratch, int64_t, pixels);
    Scalar *shifted = NEW_ARRAY(step->scratch, Scalar, checked_mul(channels, pixels));
    start_from_bias(step);
    for (int64_t tap = 0; tap < taps; tap++) {
        locate_tap(&step->at->conv.window, w->shape + 2, tap, x, y, sources);
        for (int64_t part = 0; part < x->shape[0] * groups; part++) {
            const Scalar *image = x->data + part * channels * plane;
            for (int64_t c = 0; c < channels; c++)
                for (int64_t p = 0; p < pixels; p++)
                    shifted[c * pixels + p] =
                        sources[p] < 0 ? (Scalar){0} : image[c * plane + sources[p]];
            Matrix weights = {w->data + part % groups * outputs * channels * taps + tap, outputs,
                              channels, channels * taps, taps};
            multiply_add(y->dtype, dense(y->data + part * outputs * pixels, outputs, pixels),
                         weights, dense(shifted, channels, pixels));
        }
    }
}

/* The same backwards: multiply, then add the product to the shifted result. */
void interpret_conv_transpose(const Step *step) {
    const Value *x = &step->inputs[0], *w = &step->inputs[1], *y = step->result;
    int64_t groups = step->at->conv.groups, channels = w->shape[0] / groups, outputs = w->shape[1];
    int64_t taps = value_stride(w, 1), pixels = value_stride(x, 1), plane = value_stride(y, 1);
    int64_t *targets = NEW_ARRAY(step->scratch, int64_t, pixels);
    Scalar *product = NEW_ARRAY(step->scratch, Scalar, checked_mul(outputs, pixels));
    start_from_bias(step);
    for (int64_t tap = 0; tap < taps; tap++) {
        locate_tap(&step->at->conv.window, w->shape + 2, tap, y, x, targets);
        for (int64_t part = 0; part < x->shape[0] * groups; part++) {
            Matrix weights = {w->data + part % groups * channels * outputs * taps + tap, outputs,
                              channels, taps, outputs * taps};
            memset(product, 0, (size_t)(outputs * pixels) * sizeof *product);
            multiply_add(y->dtype, dense(product, outputs, pixels), weights,
                         dense(x->data + part * channels * pixels, channels, pixels));
            for (int64_t i = 0; i < outputs * pixels; i++) {
                if (targets[i % pixels] < 0)
                    continue;
                Scalar *to = &y->data[(part * outputs + i / pixels) * plane + targets[i % pixels]];
                *to = combine_scalars(COMBINE_ADD, y->dtype, *to, product[i]);
            }
        }
    }
}

void interpret_correlate(const Step *step) {
    const Value *x = &step->inputs[0], *dy = &step->inputs[2], *dw = step->result;
    int64_t channels = dw->shape[1], outputs = dw->shape[0] / step->at->conv.groups;
    int64_t taps = value_stride(dw, 1), pixels = value_stride(dy, 1);
    int64_t *sources = NEW_ARRAY(step->scratch, int64_t, pixels);
    for (int64_t tap = 0; tap < taps; tap++) {
        locate_tap(&step->at->conv.window, dw->shape + 2, tap, x, dy, sources);
        for (int64_t pair = 0; pair < dw->shape[0] * channels; pair++) {
            int64_t o = pair / channels, c = o / outputs * channels + pair % channels;
            for (int64_t n = 0; n < x->shape[0]; n++) {
                const Scalar *image = x->data + (n * x->shape[1] + c) * value_stride(x, 1);
                const Scalar *plane = dy->data + (n * dy->shape[1] + o) * pixels;
                for (int64_t p = 0; p < pixels; p++)
                    dw->data[pair * taps + tap].real +=
                        plane[p].real * (sources[p] < 0 ? 0 : image[sources[p]].real);
            }
        }
    }
}

static void divide_by_counts(const Step *step, const int64_t *counts) {
    const Value *y = step->result;
    int64_t pixels = value_stride(y, 1);
    for (int64_t i = 0; i < y->count; i++) {
        int64_t divisor = step->at->pool.divisor;
        divisor = divisor ? divisor : max_int(counts[i % pixels], 1);
        y->data[i].real /= (double)divisor;
    }
}

void interpret_pool(const Step *step) {
    const Value *x = &step->inputs[0], *y = step->result;
    bool averages = step->node->op == OP_avg_pool;
    int64_t taps = 1, pixels = value_stride(y, 1), plane = value_stride(x, 1);
    for (int i = 0; i < x->rank - 2; i++)
        taps = checked_mul(taps, step->at->pool.size[i]);
    int64_t *sources = NEW_ARRAY(step->scratch, int64_t, pixels);
    int64_t *counts = NEW_ARRAY(step->scratch, int64_t, pixels);
    for (int64_t i = 0; !averages && i < y->count; i++)
        y->data[i] = scalar_lowest(y->dtype);
    for (int64_t tap = 0; tap < taps; tap++) {
        locate_tap(&step->at->pool.window, step->at->pool.size, tap, x, y, sources);
        for (int64_t p = 0; p < pixels; p++)
            counts[p] += sources[p] >= (step->at->pool.counts_padding ? IN_PADDING : 0);
        for (int64_t i = 0; i < y->count; i++)
            if (sources[i % pixels] >= 0)
                y->data[i] =
                    combine_scalars(averages ? COMBINE_ADD : COMBINE_MAX, y->dtype, y->data[i],
                                    x->data[i / pixels * plane + sources[i % pixels]]);
    }
    if (averages)
        divide_by_counts(step, counts);
}

void interpret_batch_norm(const Step *step) {
    ensure(!step->at->batch_norm.training);
    const Value *x = &step->inputs[0], *gamma = x + 1, *beta = x + 2, *mean = x + 3,
                *variance = x + 4;
    int64_t pixels = value_stride(x, 1);
    for (int64_t plane = 0; plane < value_span(x, 0, 2); plane++) {
        int64_t c = plane % x->shape[1];
        double scale =
            gamma->data[c].real / sqrt(variance->data[c].real + step->at->batch_norm.epsilon);
        for (int64_t i = plane * pixels; i < (plane + 1) * pixels; i++)
            step->result->data[i].real =
                (x->data[i].real - mean->data[c].real) * scale + beta->data[c].real;
    }
}

static double dot(const Scalar *a, const Scalar *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i].real * b[i].real;
    return sum;
}

static double apply_mask(const Value *mask, int64_t index, double score) {
    if (!mask->data)
        return score;
    if (mask->dtype == BOOL)
        return mask->data[index].integer ? score : -INFINITY;
    /* Rounded, since models count on a large mask to absorb the score. */
    double sum = score + mask->data[index].real;
    return mask->dtype == F64 ? sum : (float)sum;
}

/* The keys that a row of queries sees. */
typedef struct {
    int64_t first, count;
} SeenKeys;

static SeenKeys weigh_keys(const Step *step, int64_t row, double *weights) {
    const Value *q = &step->inputs[0], *k = q + 1, *mask = q + 3;
    int64_t queries = q->shape[2], keys = k->shape[2], depth = q->shape[3];
    SeenKeys seen = {row / queries / (q->shape[1] / k->shape[1]) * keys,
                     step->at->attention.causal ? min_int(row % queries + 1, keys) : keys};
    bool empty = true;
    for (int64_t j = 0; j < seen.count; j++) {
        double score = dot(q->data + row * depth, k->data + (seen.first + j) * depth, depth);
        weights[j] = apply_mask(mask, row * keys + j, score * step->at->attention.scale);
        empty &= weights[j] == -INFINITY;
    }
    softmax_row(weights, seen.count);
    for (int64_t j = 0; j < seen.count && empty && step->at->attention.zero_empty; j++)
        weights[j] = 0;
    return seen;
}

void interpret_attention(const Step *step) {
    const Value *q = &step->inputs[0], *v = q + 2;
    int64_t width = v->shape[3];
    double *weights = NEW_ARRAY(step->scratch, double, v->shape[2]);
    for (int64_t row = 0; row < value_span(q, 0, 3); row++) {
        SeenKeys seen = weigh_keys(step, row, weights);
        for (int64_t j = 0; j < seen.count; j++)
            add_scaled_row(step->result->data + row * width, v->data + (seen.first + j) * width,
                           weights[j], width);
    }
}

void interpret_attention_adjoint(const Step *step) {
    const Value *q = &step->inputs[0], *k = q + 1, *v = q + 2, *y = q + 4, *dy = q + 5;
    int64_t depth = q->shape[3], width = v->shape[3], gives = step->at->attention.gives;
    double *weights = NEW_ARRAY(step->scratch, double, v->shape[2]);
    Scalar *result = step->result->data;
    for (int64_t row = 0; row < value_span(q, 0, 3); row++) {
        SeenKeys seen = weigh_keys(step, row, weights);
        const Scalar *given = dy->data + row * width;
        double delta = dot(given, y->data + row * width, width);
        for (int64_t j = 0, key = seen.first; j < seen.count; j++, key++) {
            double slope = weights[j] * (dot(given, v->data + key * width, width) - delta) *
                           step->at->attention.scale;
            if (gives == GIVES_DQ)
                add_scaled_row(result + row * depth, k->data + key * depth, slope, depth);
            else if (gives == GIVES_DK)
                add_scaled_row(result + key * depth, q->data + row * depth, slope, depth);
            else
                add_scaled_row(result + key * width, given, weights[j], width);
        }
    }
}

/* The values as an RNN's product takes them: rounded, into `room`, if its operands are 16-bit. */
static Scalar *as_operand(const Step *step, const Scalar *values, int64_t count, Scalar *room) {
    DType dtype = rnn_operand_dtype(step->node);
    if (!is_half(dtype))
        return (Scalar *)values;
    for (int64_t i = 0; i < count; i++)
        room[i] = scalar_convert(values[i], F64, dtype);
    return room;
}

static Value weight_operand(const Step *step, int input) {
    Value w = step->inputs[input];
    if (w.data && step->at->rnn.operands)
        w.data = as_operand(step, w.data, w.count, NEW_ARRAY(step->scratch, Scalar, w.count));
    return w;
}

static void apply_linear(const Value *w, const Value *bias, const Scalar *x, Scalar *y) {
    for (int64_t i = 0; i < w->shape[0]; i++)
        y[i].real = dot(w->data + i * w->shape[1], x, w->shape[1]) +
                    (bias && bias->data ? bias->data[i].real : 0);
}

static double logistic(double x) {
    return 1 / (1 + exp(-x));
}

/* One unit's new h, before any projection. Its gates lie `hidden` apart in `in` and `back`. */
static double advance_unit(Cell cell, const Scalar *in, const Scalar *back, int64_t hidden,
                           const Scalar *h, Scalar *c) {
    double gate[4] = {0};
    for (int i = 0; i < cell_gates(cell); i++)
        gate[i] = in[i * hidden].real + back[i * hidden].real;
    switch (cell) {
    case CELL_RELU: return gate[0] < 0 ? 0 : gate[0];
    case CELL_TANH: return tanh(gate[0]);
    case CELL_LSTM:
        c->real = logistic(gate[1]) * c->real + logistic(gate[0]) * tanh(gate[2]);
        return logistic(gate[3]) * tanh(c->real);
    case CELL_GRU: {
        double fresh = tanh(in[2 * hidden].real + logistic(gate[0]) * back[2 * hidden].real);
        return fresh + logistic(gate[1]) * (h->real - fresh);
    }
    }
    unreachable();
}

void interpret_rnn(const Step *step) {
    const Value *x = &step->inputs[0], *h0 = x + 1, *c0 = x + 2, *b_ih = x + 5, *b_hh = x + 6;
    Value w_ih = weight_operand(step, 3), w_hh = weight_operand(step, 4),
          w_hr = weight_operand(step, 7);
    Cell cell = (Cell)step->at->rnn.cell;
    int64_t steps = x->shape[0], batch = x->shape[1], width = step->result->shape[2];
    int64_t hidden = w_ih.shape[0] / cell_gates(cell), shown = h0->shape[1];
    Scalar *in = NEW_ARRAY(step->scratch, Scalar, w_ih.shape[0]);
    Scalar *back = NEW_ARRAY(step->scratch, Scalar, w_ih.shape[0]);
    Scalar *fresh = NEW_ARRAY(step->scratch, Scalar, hidden);
    Scalar *h = NEW_ARRAY(step->scratch, Scalar, shown + hidden), *c = h + shown;
    int64_t features = x->shape[2];
    Scalar *room = NEW_ARRAY(step->scratch, Scalar, features + shown + hidden);
    for (int64_t b = 0; b < batch; b++) {
        memcpy(h, h0->data + b * shown, (size_t)shown * sizeof *h);
        for (int64_t i = 0; i < hidden; i++)
            c[i] = c0->data ? c0->data[b * hidden + i] : (Scalar){0};
        for (int64_t t = 0; t < steps; t++) {
            int64_t row = (step->at->rnn.reverse ? steps - 1 - t : t) * batch + b;
            apply_linear(&w_ih, b_ih, as_operand(step, x->data + row * features, features, room),
                         in);
            apply_linear(&w_hh, b_hh, as_operand(step, h, shown, room), back);
            for (int64_t i = 0; i < hidden; i++)
                fresh[i].real = advance_unit(cell, in + i, back + i, hidden, h + i, c + i);
            if (w_hr.data)
                apply_linear(&w_hr, NULL, as_operand(step, fresh, hidden, room), h);
            else
                memcpy(h, fresh, (size_t)hidden * sizeof *h);
            memcpy(step->result->data + row * width, h, (size_t)width * sizeof *h);
        }
    }
}

/* `last` is the same sample's row of the step before, or zeros. `u` has room for two rows. */
static void step_back(const Step *step, const Value weights[2], int64_t row, const Scalar *last,
                      Scalar *u) {
    const Value *dy = &step->inputs[0], *w_hh = weights, *w_hr = weights + 1, *factors = dy + 3;
    Scalar *room = u + step->result->shape[2];
    ensure(w_hh->data);
    Cell cell = (Cell)step->at->rnn.cell;
    int64_t gates = cell_gates(cell), hidden = factors->shape[2], shown = w_hh->shape[1];
    Scalar *to = step->result->data + row * step->result->shape[2], *dh = to + gates * hidden;
    const Scalar *given = dy->data + row * dy->shape[2], *kept = last + gates * hidden + shown;
    for (int64_t i = 0; i < shown; i++)
        dh[i].real = given[i].real + (cell == CELL_GRU ? kept[i].real : 0);
    multiply_add(F64, dense(dh, 1, shown),
                 dense(as_operand(step, last, gates * hidden, room), 1, gates * hidden),
                 dense(w_hh->data, gates * hidden, shown));
    memset(u, 0, (size_t)hidden * sizeof *u);
    if (w_hr->data)
        multiply_add(F64, dense(u, 1, hidden), dense(as_operand(step, dh, shown, room), 1, shown),
                     dense(w_hr->data, shown, hidden));
    for (int64_t i = 0, at = row * hidden; i < hidden; i++, at++) {
        double unit = w_hr->data ? u[i].real : dh[i].real, s = unit;
        if (cell == CELL_LSTM)
            s = given[shown + i].real + unit * factors[gates + 1].data[at].real + kept[i].real;
        for (int64_t gate = 0; gate < gates; gate++)
            to[gate * hidden + i].real = (gate == 3 ? unit : s) * factors[gate].data[at].real;
        if (gates > 1)
            dh[shown + i].real = s * factors[gates].data[at].real;
    }
}

void interpret_rnn_adjoint(const Step *step) {
    const Value *result = step->result;
    int64_t steps = result->shape[0], batch = result->shape[1], width = result->shape[2];
    Value weights[] = {weight_operand(step, 1), weight_operand(step, 2)};
    Scalar *u = NEW_ARRAY(step->scratch, Scalar, 2 * width),
           *zeros = NEW_ARRAY(step->scratch, Scalar, width);
    for (int64_t b = 0; b < batch; b++) {
        const Scalar *last = zeros;
        for (int64_t t = 0; t < steps; t++) {
            int64_t row = (step->at->rnn.reverse ? t : steps - 1 - t) * batch + b;
            step_back(step, weights, row, last, u);
            last = result->data + row * width;
        }
    }
}
