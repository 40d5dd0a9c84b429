#include "quant/round.h"

#include "base/integer.h"
#include "graph/signature.h"
#include "quant/codes.h"
#include "quant/gptq.h"
#include "quant/groups.h"
#include "quant/sets.h"
#include "quant/values.h"

#include <string.h>

/* Ranges are tried from the whole one down, in steps of about a fifth of a code at 4 bits. */
enum { RANGES_AT_4_BITS = 20, RANGES_AT_8_BITS = 6, RANGES_OF_SETS = 20 };
/* A group's peak is tried at so many places, from the one to the other share of the least code. */
enum { GROUP_RANGES = 16 };
#define WIDEST_GROUP_RANGE 1.15F
#define NARROWEST_GROUP_RANGE 0.85F
/* Where rows are also looked up, their plain error counts as that share of the product's. */
#define LOOKUP_WEIGHT 0.3F
/* Grouped weights mostly read text, whose inputs on another subject are less alike than were seen.
 */
#define OTHER_SUBJECTS 0.1F
#define MOST_GAIN_CORRECTION 0.2
#define STEP_AT_4_BITS 0.03F
#define STEP_AT_8_BITS 0.01F
#define STEP_OF_SETS 0.02F

static int64_t inner_count(const Tensor *weight) {
    return tensor_count(weight) / weight->shape[0] / weight->shape[1];
}

const float *weight_rows(Arena *arena, const QParams *qparams, const Tensor *weight) {
    if (!qparams->output_axis)
        return weight->data;
    float *rows = NEW_ARRAY(arena, float, tensor_count(weight));
    swap_axes((char *)rows, weight->data, weight->shape[0], weight->shape[1],
              inner_count(weight) * (int64_t)sizeof(float));
    return rows;
}

RoundedWeight *rounded_create(Arena *arena, const Quantizer *quantizer, const QParams *qparams,
                              const Moments *moments) {
    Tensor like = type_resolve(&own_node(quantizer, qparams->source)->type, NULL);
    RoundedWeight *rounded = NEW(arena, RoundedWeight);
    rounded->codes = codes_create(arena, quantizer, qparams);
    rounded->scales = tensor_create(arena, F32, qparams->ends->rank, qparams->ends->shape);
    if (moments && quantizer->annotations[qparams->reader].has_own_bias)
        rounded->shift = tensor_create(arena, F32, 1, &like.shape[qparams->output_axis]);
    return rounded;
}

typedef struct {
    Arena *arena;
    const QParams *qparams;
    Panel whole; /* with a row for each output */
    int64_t groups;
    const Moments *moments;
    /* For each column of each group: what its input is divided by; then that input's mean, which is
     * zero if no bias can take it; and how much its error counts. */
    float *divisors, *means, *sizes;
} Rounding;

static void describe_inputs(Rounding *rounding, bool centers) {
    const Moments *moments = rounding->moments;
    const QParams *input = moments ? rounding->qparams->input : NULL;
    int64_t count = rounding->groups * rounding->whole.width;
    float **arrays[] = {&rounding->divisors, &rounding->means, &rounding->sizes};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        *arrays[i] = NEW_ARRAY(rounding->arena, float, count);
    double mean_size = 0;
    for (int64_t i = 0; i < count; i++) {
        double divisor =
            input ? tensor_get(&input->balance, i / (count / input->balance.shape[0])) : 1;
        double mean = moments && centers ? moments->sums[i] / moments->rows / divisor : 0;
        double square = moments ? moments->products[i * moments->width + i % moments->width] /
                                      moments->rows / divisor / divisor
                                : 1;
        rounding->divisors[i] = (float)divisor;
        rounding->means[i] = isfinite(mean) ? (float)mean : 0;
        rounding->sizes[i] = (float)fmax(square - mean * mean, 0);
        mean_size += rounding->sizes[i] / (double)count;
    }
    /* An input that calibration found idle need not stay so. */
    for (int64_t i = 0; i < count; i++)
        rounding->sizes[i] = mean_size > 0 && mean_size < INFINITY
                                 ? (float)(rounding->sizes[i] / mean_size) +
                                       (rounding->qparams->reader_count > 1 ? LOOKUP_WEIGHT : 0.01F)
                                 : 1;
}

static int64_t first_input_of(const Rounding *rounding, int64_t row) {
    return row / (rounding->whole.rows / rounding->groups) * rounding->whole.width;
}

static float error_of(float steps, float least, float most) {
    float error = steps - nearest_code(steps, least, most);
    return error * error;
}

/* Of the row's group that starts at that column. */
static double group_error(const Rounding *rounding, int64_t row, int64_t column, float scale) {
    enum { LANES = 8 }; /* independent ones, which compilers make a vector of */
    const Panel *whole = &rounding->whole;
    const float *values = whole->values + row * whole->width + column;
    const float *sizes = rounding->sizes + first_input_of(rounding, row) + column;
    float sums[LANES] = {0}, inverse = 1 / scale, least = whole->least, most = whole->most;
    int64_t i = 0;
    for (; i + LANES <= whole->group; i += LANES)
        for (int j = 0; j < LANES; j++)
            sums[j] += sizes[i + j] * error_of(values[i + j] * inverse, least, most);
    double sum = 0;
    for (; i < whole->group; i++)
        sum += sizes[i] * error_of(values[i] * inverse, least, most);
    for (int j = 0; j < LANES; j++)
        sum += sums[j];
    return sum * scale * scale;
}

/* For the rows from `first` up to `end`, which share it. */
static float search_scale(const Rounding *rounding, int64_t first, int64_t end, double peak) {
    bool is_narrow = rounding->qparams->bits < 8;
    float best = 0, step = is_narrow ? STEP_AT_4_BITS : STEP_AT_8_BITS;
    double least_error = INFINITY;
    for (int i = 0; i < (is_narrow ? RANGES_AT_4_BITS : RANGES_AT_8_BITS); i++) {
        float scale = (float)fmax(peak / rounding->whole.most * (1 - (float)i * step),
                                  rounding->qparams->least_scale);
        double error = 0;
        for (int64_t row = first; row < end; row++)
            error += group_error(rounding, row, 0, scale);
        if (!i || error < least_error) {
            least_error = error;
            best = scale;
        }
    }
    return best;
}

/* The same where sets limit the codes. A set that passes its limit shrinks in proportion, and any
 * value's rounding adds a twelfth of a squared step. */
static float search_scale_of_sets(const Rounding *rounding, int64_t first, int64_t end) {
    const Panel *whole = &rounding->whole;
    Sets sets = whole->sets;
    Arena *scratch = arena_create(rounding->arena);
    /* For each set's values of each sign: their size, and the error of losing them all. */
    float(*sides)[2] =
        arena_alloc(scratch, (size_t)((end - first) * whole->width / sets.steps), sizeof *sides),
    (*next)[2] = sides, widest = 0;
    double noise = 0;
    for (int64_t row = first; row < end; row++) {
        const float *values = whole->values + row * whole->width,
                    *sizes = rounding->sizes + first_input_of(rounding, row);
        for (int64_t at = 0; at < whole->width; at = next_set(sets, at), next += 2) {
            for (int member = 0; member < set_size(sets); member++) {
                int64_t i = at + set_member(sets, member);
                next[values[i] > 0][0] += fabsf(values[i]);
                next[values[i] > 0][1] += sizes[i] * values[i] * values[i];
                noise += sizes[i] / 12;
            }
            widest = fmaxf(widest, fmaxf(next[0][0], next[1][0]));
        }
    }
    float best = 0;
    double last_error = INFINITY;
    for (int i = 0; i < RANGES_OF_SETS; i++) {
        float scale = (float)fmax(widest / whole->most * (1 - (float)i * STEP_OF_SETS),
                                  rounding->qparams->least_scale),
              limit = scale * whole->most;
        double error = noise * scale * scale;
        for (float(*side)[2] = sides; side < next; side++)
            if ((*side)[0] > limit)
                error += (*side)[1] * (1 - limit / (*side)[0]) * (1 - limit / (*side)[0]);
        if (i && !(error < last_error))
            break;
        last_error = error;
        best = scale;
    }
    arena_free(scratch);
    return best;
}

/* The codes reach further below zero than above, so the scale's sign puts the peak there. */
static float search_group_scale(const Rounding *rounding, int64_t row, int64_t column, float peak) {
    bool is_narrow = rounding->qparams->bits < 8;
    float whole = peak / rounding->whole.least, best = whole;
    double least_error = INFINITY;
    for (int i = 0; is_narrow && i < GROUP_RANGES && fabsf(whole) > LEAST_GROUP_SCALE; i++) {
        float step = (WIDEST_GROUP_RANGE - NARROWEST_GROUP_RANGE) / (GROUP_RANGES - 1);
        float scale = whole * (WIDEST_GROUP_RANGE - (float)i * step);
        double error = group_error(rounding, row, column, scale);
        best = error < least_error ? scale : best;
        least_error = error < least_error ? error : least_error;
    }
    return stored_group_scale(best);
}

static float *search_scales(const Rounding *rounding, const Tensor *weight,
                            RoundedWeight *rounded) {
    const Tensor *like = &rounded->scales;
    Tensor ends[] = {tensor_create(rounding->arena, F32, like->rank, like->shape),
                     tensor_create(rounding->arena, F32, like->rank, like->shape)};
    measure_weight(rounding->qparams, weight, ends);
    int64_t rows = rounding->whole.rows, groups = scale_stride(&rounding->whole);
    int64_t sharing = rows * groups / tensor_count(like);
    float *by_row = NEW_ARRAY(rounding->arena, float, rows *groups);
    rounded->low = INFINITY;
    rounded->high = -INFINITY;
    for (int64_t c = 0; c < tensor_count(like); c++) {
        double low = tensor_get(&ends[0], c), high = tensor_get(&ends[1], c);
        rounded->low = fmin(rounded->low, low);
        rounded->high = fmax(rounded->high, high);
        float scale =
            rounding->qparams->group
                ? search_group_scale(rounding, c / groups, c % groups * rounding->whole.group,
                                     (float)(high > -low ? high : low))
            : rounding->whole.sets.steps
                ? search_scale_of_sets(rounding, c * sharing, (c + 1) * sharing)
                : search_scale(rounding, c * sharing, (c + 1) * sharing, fmax(-low, high));
        for (int64_t row = c * sharing; row < (c + 1) * sharing; row++)
            by_row[row] = scale;
    }
    return by_row;
}

/* The covariance of a block's inputs as the layer gets them, where their means go to the bias. */
static void fill_h(const Rounding *rounding, int64_t block, float *h) {
    const Moments *moments = rounding->moments;
    int64_t width = moments->width;
    const float *products = moments->products + block * width * width;
    const float *divisors = rounding->divisors + block * width,
                *means = rounding->means + block * width;
    for (int64_t i = 0; i < width; i++) {
        float factor = (float)(1 / moments->rows / divisors[i]);
        for (int64_t j = 0; j < width; j++)
            h[i * width + j] = products[i * width + j] * factor / divisors[j] - means[i] * means[j];
        /* What is left of a large mean is rounding's noise. */
        h[i * width + i] = fmaxf(h[i * width + i], 0) + 1e-4F * means[i] * means[i];
    }
    float mean = 0;
    for (int64_t i = 0; rounding->qparams->reader_count > 1 && i < width; i++)
        mean += h[i * width + i] / (float)width;
    for (int64_t i = 0; i < width; i++)
        h[i * width + i] += LOOKUP_WEIGHT * mean +
                            (rounding->qparams->group ? OTHER_SUBJECTS * h[i * width + i] : 0);
}

/* Adds to each row's sums w H w and w H q, where q is what its codes stand for. */
static void add_gains(Gemm *gemm, const Panel *panel, const float *h, float *room,
                      double (*sums)[2]) {
    int64_t width = panel->width;
    for (int64_t first = 0; first < panel->rows; first += GEMM_ROWS) {
        int64_t count = min_int(panel->rows - first, GEMM_ROWS);
        for (int64_t row = 0; row < count; row++)
            memcpy(room + row * width, panel->values + (first + row) * panel->stride,
                   (size_t)width * sizeof(float));
        const float *next = gemm_run(gemm, count, width, width, room, h);
        for (int64_t row = first; row < first + count; row++) {
            Panel line = rows_of(panel, row, 1);
            for (int64_t at = 0; at < width; at++, next++) {
                sums[row][0] += (double)*next * line.values[at];
                sums[row][1] += (double)*next * line.codes[at] * *column_scales(&line, at);
            }
        }
    }
}

/* Codes of the least error make a layer's results a little small, and layer upon layer that adds up
 * where noise does not. So each scale then takes the gain back to 1. A language model's norms do
 * that for it. */
static void round_blocks(const Rounding *rounding, Gemm *gemm, float *scales) {
    const Moments *moments = rounding->moments;
    const Panel *whole = &rounding->whole;
    Arena *arena = rounding->arena;
    if (!moments) {
        gptq_round(arena, gemm, whole, NULL, 0);
        return;
    }
    bool corrects_gain = rounding->qparams->axis != PER_TENSOR && !moments->caps_tokens;
    int64_t parts = moments->blocks / rounding->groups, rows = whole->rows / rounding->groups;
    float *h = NEW_ARRAY(arena, float, moments->width * moments->width);
    float *room = NEW_ARRAY(arena, float, GEMM_ROWS * moments->width);
    double(*sums)[2] = arena_alloc(arena, (size_t)whole->rows, sizeof *sums);
    for (int64_t block = 0; block < moments->blocks; block++) {
        int64_t row = block / parts * rows;
        Panel panel = rows_of(whole, row, rows);
        panel.width = moments->width;
        panel.first = block % parts * moments->width;
        panel.values += panel.first;
        panel.codes += panel.first;
        fill_h(rounding, block, h);
        gptq_round(arena, gemm, &panel, h, moments->rows);
        if (corrects_gain)
            add_gains(gemm, &panel, h, room, sums + row);
    }
    for (int64_t row = 0; corrects_gain && row < whole->rows; row++) {
        double factor = sums[row][0] / sums[row][1];
        float *scale = scales + row * scale_stride(whole), *end = scale + scale_stride(whole);
        for (; scale < end && fabs(factor - 1) < MOST_GAIN_CORRECTION; scale++)
            *scale = rounding->qparams->group
                         ? stored_group_scale(*scale * factor)
                         : (float)fmax(*scale * factor, rounding->qparams->least_scale);
    }
}

/* Each value gets a share of its set's limit, which those that are rounded earlier cannot take. */
static void start_sets(const Panel *whole) {
    for (int64_t row = 0; whole->sets.steps && row < whole->rows; row++) {
        Panel line = rows_of(whole, row, 1);
        for (int64_t i = 0; i < line.width; i++)
            line.codes[i] =
                (int8_t)nearest_code(line.values[i] / *line.scales, line.least, line.most);
        fit_sets(line.sets, line.codes, line.width);
    }
}

static void measure_errors(const Rounding *rounding, RoundedWeight *rounded) {
    const Panel *whole = &rounding->whole;
    for (int64_t row = 0; row < whole->rows; row++) {
        const float *means = rounding->means + first_input_of(rounding, row);
        double shift = 0, signal = 0, noise = 0;
        Panel line = rows_of(whole, row, 1);
        for (int64_t i = 0; i < whole->width; i++) {
            double value = line.values[i],
                   error = value - (double)line.codes[i] * *column_scales(&line, i);
            signal += value * value;
            noise += error * error;
            shift += error * means[i];
        }
        rounded->fidelity.signal += signal;
        rounded->fidelity.noise += noise;
        if (rounded->shift.data)
            tensor_set(&rounded->shift, row, shift);
    }
}

void round_weight(Arena *arena, Gemm *gemm, const QParams *qparams, const Tensor *weight,
                  const Moments *moments, RoundedWeight *rounded) {
    Arena *scratch = arena_create(arena);
    int64_t count = tensor_count(weight), rows = weight->shape[qparams->output_axis],
            width = count / rows;
    Tensor shaped = tensor_create(scratch, I8, weight->rank, weight->shape);
    int8_t *codes = qparams->output_axis ? NEW_ARRAY(scratch, int8_t, count) : shaped.data;
    Rounding rounding = {
        scratch,
        qparams,
        {rows, width, width, weight_rows(scratch, qparams, weight), NULL, (float)qparams->least,
         (float)qparams->most, codes, .group = qparams->group ? qparams->group : width,
         .sets = {qparams->short_steps, qparams->short_steps ? inner_count(weight) : 1}},
        moments ? moments->blocks * moments->width / width : 1,
        .moments = moments};
    describe_inputs(&rounding, rounded->shift.data);
    float *scales = search_scales(&rounding, weight, rounded);
    rounding.whole.scales = scales;
    start_sets(&rounding.whole);
    round_blocks(&rounding, gemm, scales);
    memcpy(rounded->scales.data, scales, (size_t)tensor_bytes(&rounded->scales));
    measure_errors(&rounding, rounded);
    if (qparams->output_axis)
        swap_axes(shaped.data, (char *)codes, rows, weight->shape[0], inner_count(weight));
    codes_store(scratch, qparams, &shaped, &rounded->codes);
    arena_free(scratch);
}

void round_early(Quantizer *observer, Gemm *gemm, Ranks *ranks) {
    Arena *copy = arena_create(observer->arena);
    const Graph *graph = graph_copy(copy, observer->graph, NULL, NULL);
    Statistics *statistics = observer->statistics;
    FOR_EACH (each, statistics->moments) {
        Moments *moments = *each;
        if (!moments->passes || !moments->products)
            continue;
        moments_gather(moments->room, moments, ranks);
        FOR_EACH (item, observer->qparams) {
            const QParams *qparams = *item;
            if (!is_for_weight(qparams) || qparams->product == NO_NODE ||
                statistics->moments_of[qparams->product] != moments || !(moments->rows > 0))
                continue;
            Arena *scratch = arena_create(moments->room);
            Tensor weight = weight_to_round(scratch, observer, graph, qparams);
            RoundedWeight *rounded = rounded_create(observer->arena, observer, qparams, moments);
            round_weight(scratch, gemm, qparams, &weight, moments, rounded);
            statistics->rounded_early[qparams->index] = rounded;
            arena_free(scratch);
        }
        moments->products = NULL;
        arena_free(moments->room);
    }
    arena_free(copy);
}
