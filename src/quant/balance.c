#include "quant/balance.h"

#include "passes/passes.h"
#include "quant/round.h"
#include "quant/values.h"

#include <stdlib.h>

/* A balance costs a multiplication, and forgoes the histogram's trimming. */
#define LEAST_GAIN 1.5
/* No channel is magnified more than this against another. */
#define WIDEST_SPAN 1024.0
/* What GPTQ leaves of the noise of nearest codes, about. */
#define WEIGHT_NOISE_LEFT 0.4
/* Clamping costs more than its squared error says, as it takes the values that say most. With so
 * many values seen, it costs about as much as a wider range would. */
#define ENOUGH_VALUES 1e6
/* The tail where a single batch tells nothing of it, and the heaviest that is believed. */
#define USUAL_TAIL 0.15
#define HEAVIEST_TAIL 0.3
/* How lopsided a balanced range may be made. */
#define MOST_SKEW 6.0

/* ---- Where it can be done ---- */

typedef struct {
    Arena *arena;
    const Quantizer *quantizer;
    Readers *readers;
    bool *is_listed; /* by tensor */
} Listing;

static void list_reader(void *context, const Point *point, const Node *reader) {
    Listing *listing = context;
    Readers *readers = &listing->readers[point->qparams->index];
    if (!listing->is_listed[point->tensor])
        PUSH(listing->arena, readers->tensors, point->tensor);
    listing->is_listed[point->tensor] = true;
    if (is_product_layer(listing->quantizer, reader))
        PUSH(listing->arena, readers->layers, reader);
    else
        readers->others += reader != NULL;
}

static int input_axis(const Node *layer) {
    return layer->op == OP_matmul ? rank_of(layer) - 1 : 1;
}

/* ReLU(x) / s is ReLU(x / s), and a norm or a bias is folded into its layer. */
static int find_writer(const Quantizer *quantizer, const int *uses, const Node *x, int axis) {
    while (x->op == OP_relu || quantizer->annotations[x->id].is_folded) {
        x = x->inputs[quantizer->annotations[x->id].onward];
        if (uses[x->id] > 1 || quantizer->annotations[x->id].result.qparams)
            return NO_NODE;
    }
    if (!is_product_layer(quantizer, x) || x->op == OP_conv_transpose || input_axis(x) != axis)
        return NO_NODE;
    const QParams *qparams = weight_qparams_of(quantizer, x->id);
    bool has_bias = input_of(x, 2) && !quantizer->annotations[x->id].has_own_bias;
    return qparams->reader_count > 1 || qparams->axis == PER_TENSOR || qparams->group || has_bias ||
                   dtype_of(x) != F32
               ? NO_NODE
               : x->id;
}

static void examine(const Quantizer *quantizer, const int *uses, const Spread *spread,
                    Readers *readers) {
    const Node *x = own_node(quantizer, readers->tensors.items[0]);
    readers->can_balance = spread->axis != NO_AXIS && spread->channels > 1;
    readers->can_scale_tokens = spread->has_tokens && readers->layers.count && !readers->others;
    readers->can_group = quantizer->input_group && readers->layers.count && !readers->others &&
                         spread->axis != NO_AXIS && spread->channels > quantizer->input_group &&
                         spread->channels % quantizer->input_group == 0;
    FOR_EACH (layer, readers->layers) {
        const Node *operand = (*layer)->inputs[0];
        readers->can_group &= (*layer)->op == OP_matmul;
        readers->can_scale_tokens &= (*layer)->op == OP_matmul;
        readers->can_balance &= (*layer)->op != OP_conv_transpose &&
                                input_axis(*layer) == spread->axis &&
                                expr_is(extent_of(operand, spread->axis), spread->channels) &&
                                weight_qparams_of(quantizer, (*layer)->id)->reader_count == 1;
    }
    readers->writer = find_writer(quantizer, uses, x, spread->axis);
    if (quantizer->options.preset != PRESET_XNNPACK)
        return;
    /* Its operators go from codes to codes, with no room for a multiplication between them. */
    readers->can_scale_tokens = false;
    readers->can_balance &= readers->writer != NO_NODE && uses[x->id] == readers->layers.count;
}

Readers *find_readers(Arena *arena, const Quantizer *quantizer, const Statistics *statistics) {
    Graph rest = without_norm_updates(arena, quantizer->own);
    const int *uses = graph_count_uses(arena, &rest, NULL);
    Listing listing = {arena, quantizer, NEW_ARRAY(arena, Readers, quantizer->qparams.count),
                       NEW_ARRAY(arena, bool, quantizer->own->nodes.count)};
    visit_points(quantizer, list_reader, &listing);
    for (Readers *readers = listing.readers; readers < listing.readers + quantizer->qparams.count;
         readers++) {
        const Spread *spread =
            readers->tensors.count == 1 ? statistics->spread_of[readers->tensors.items[0]] : NULL;
        if (spread)
            examine(quantizer, uses, spread, readers);
    }
    return listing.readers;
}

void set_balance(Quantizer *quantizer, QParams *qparams, const Readers *readers,
                 const Spread *spread, Tensor balance) {
    qparams->balance = balance;
    qparams->channel_axis = spread->axis;
    qparams->tensor = readers->tensors.items[0];
    qparams->writer = readers->writer;
    FOR_EACH (layer, readers->layers)
        weight_qparams_of(quantizer, (*layer)->id)->input = qparams;
    if (qparams->writer != NO_NODE)
        weight_qparams_of(quantizer, qparams->writer)->output = qparams;
}

void set_per_token(QParams *qparams) {
    qparams->per_token = true;
    tensor_set(&qparams->ends[0], 0, -128.0 / 127);
    tensor_set(&qparams->ends[1], 0, 1);
}

/* ---- What it gains ---- */

/* Hill's estimate, from each channel's two greatest values: with n times the values, a peak grows
 * by n to this power. */
static double tail_of(const Spread *spread) {
    double sum = 0, weights = 0;
    for (int64_t c = 0; c < spread->channels; c++) {
        if (!(spread->second[c] > 0))
            continue;
        sum += log(spread_peak(spread, c) / spread->second[c]);
        weights++;
    }
    return fmin((sum + 2 * USUAL_TAIL) / (weights + 2), HEAVIEST_TAIL);
}

void observed_range(const Spread *spread, double *low, double *high) {
    *low = *high = 0;
    for (int64_t c = 0; c < spread->channels; c++) {
        *low = fmin(*low, spread->low[c]);
        *high = fmax(*high, spread->high[c]);
    }
}

/* Each channel gets room for what other samples will bring, but no more than all of them have used.
 */
void balanced_range(const Spread *spread, const Tensor *balance, double *low, double *high) {
    double lowest, highest, tail = tail_of(spread);
    observed_range(spread, &lowest, &highest);
    double room = pow(fmax(ENOUGH_VALUES / spread->count, 1), tail);
    *low = *high = 0;
    for (int64_t c = 0; c < spread->channels; c++) {
        *low = fmin(*low, fmax(spread->low[c] * room, lowest) / tensor_get(balance, c));
        *high = fmax(*high, fmin(spread->high[c] * room, highest) / tensor_get(balance, c));
    }
}

double gain_of_tokens(const Spread *spread) {
    double low, high;
    observed_range(spread, &low, &high);
    return (high - low) / (2 * sqrt(spread->peaks / spread->count));
}

/* A reader's weight, by output and input channel, with the taps taken together. */
typedef struct {
    int64_t rows, columns, groups, taps;
    float *squares, *peaks;
    double *importance; /* of each row's noise */
    double levels;
    bool per_tensor;
} Reader;

typedef struct {
    const Spread *spread;
    double gain;
    int others;
    double *powers, mean_power; /* the channels' mean squares */
    LIST(Reader) readers;
} Forecast;

static int64_t first_channel(const Reader *reader, int64_t row) {
    return row / (reader->rows / reader->groups) * reader->columns;
}

/* A row's noise counts against its own result, since what follows may well scale that up. */
static void weigh_rows(Reader *reader, const double *powers) {
    double mean = 0;
    for (int64_t row = 0; row < reader->rows; row++) {
        for (int64_t c = 0; c < reader->columns; c++)
            reader->importance[row] +=
                reader->squares[row * reader->columns + c] * powers[first_channel(reader, row) + c];
        mean += reader->importance[row] / (double)reader->rows;
    }
    for (int64_t row = 0; row < reader->rows; row++)
        reader->importance[row] =
            mean > 0 ? 1 / (reader->importance[row] + 0.1 * mean) / (double)reader->rows : 0;
}

static Reader describe_reader(Arena *arena, const Quantizer *quantizer, const Graph *graph,
                              const Node *layer, const double *powers, int64_t channels) {
    const QParams *qparams = weight_qparams_of(quantizer, layer->id);
    Arena *scratch = arena_create(arena);
    Tensor weight = folded_weight(scratch, quantizer, graph, layer->id, qparams->source);
    const float *next = weight_rows(scratch, qparams, &weight);
    Reader reader = {weight.shape[qparams->output_axis], weight.shape[!qparams->output_axis],
                     .levels = (double)qparams->most, .per_tensor = qparams->axis == PER_TENSOR};
    int64_t count = reader.rows * reader.columns;
    reader.groups = channels / reader.columns;
    reader.taps = tensor_count(&weight) / count;
    reader.squares = NEW_ARRAY(arena, float, count);
    reader.peaks = NEW_ARRAY(arena, float, count);
    reader.importance = NEW_ARRAY(arena, double, reader.rows);
    for (int64_t i = 0; i < count; i++) {
        for (const float *end = next + reader.taps; next < end; next++) {
            reader.squares[i] += *next * *next;
            reader.peaks[i] = fabsf(*next) > reader.peaks[i] ? fabsf(*next) : reader.peaks[i];
        }
    }
    weigh_rows(&reader, powers);
    arena_free(scratch);
    return reader;
}

static double reader_noise(const Reader *reader, const double *powers, const float *balance,
                           double step) {
    double noise = 0, exposure = 0, highest = 0, power = 0;
    for (int64_t row = 0; row < reader->rows; row++) {
        const float *own = balance + first_channel(reader, row);
        const float *squares = reader->squares + row * reader->columns,
                    *peaks = reader->peaks + row * reader->columns;
        if (row % (reader->rows / reader->groups) == 0) {
            power = 0;
            for (int64_t c = 0; c < reader->columns; c++)
                power += (double)reader->taps * powers[own - balance + c] / own[c] / own[c];
        }
        float sum = 0, peak = 0;
        for (int64_t c = 0; c < reader->columns; c++) {
            sum += squares[c] * own[c] * own[c];
            peak = peaks[c] * own[c] > peak ? peaks[c] * own[c] : peak;
        }
        noise += reader->importance[row] * sum * step * step;
        exposure +=
            reader->importance[row] * power * (reader->per_tensor ? 1 : (double)peak * peak);
        highest = fmax(highest, peak);
    }
    exposure *= reader->per_tensor ? highest * highest : 1;
    return noise + WEIGHT_NOISE_LEFT * exposure / (reader->levels * reader->levels);
}

/* Rounding adds a twelfth of the square of its step, to the input and to the weights alike. */
static double noise_with(const Forecast *forecast, const Tensor *balance) {
    const Spread *spread = forecast->spread;
    const float *factors = balance->data;
    double low, high, noise = 0;
    balanced_range(spread, balance, &low, &high);
    double step = (high - low) / UINT8_MAX / forecast->gain;
    FOR_EACH (reader, forecast->readers)
        noise += reader_noise(reader, forecast->powers, factors, step);
    for (int64_t c = 0; forecast->others && c < spread->channels; c++)
        noise += pow(step * factors[c], 2) / (forecast->powers[c] + 0.1 * forecast->mean_power) /
                 (double)spread->channels;
    return noise;
}

static int rising(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Divides them by their median. Zeros say nothing of what is to come, and become 1. */
static void normalize(Arena *arena, double *sizes, int64_t count) {
    double *sorted = arena_copy(arena, sizes, (size_t)count, sizeof *sizes);
    qsort(sorted, (size_t)count, sizeof *sorted, rising);
    int64_t zeros = 0;
    while (zeros < count - 1 && sorted[zeros] == 0)
        zeros++;
    double median = sorted[(zeros + count) / 2];
    double floor = fmin(sorted[count - 1] / WIDEST_SPAN, median / 4);
    for (int64_t i = 0; i < count; i++)
        sizes[i] = sizes[i] > 0 ? fmax(sizes[i], floor) / median : 1;
}

/* Where the values are lopsided, as after a SiLU, a channel that lies on the short side would make
 * that as long as the other for all. With `skews` it counts as larger, and the range stays
 * lopsided.
 */
static void measure_channels(Arena *arena, const Spread *spread, bool skews, double *sizes) {
    double low, high;
    observed_range(spread, &low, &high);
    double skew =
        skews && low < 0 && high > 0 ? fmax(fmin(high / -low, MOST_SKEW), 1 / MOST_SKEW) : 1;
    for (int64_t c = 0; c < spread->channels; c++)
        sizes[c] = fmax(-spread->low[c] * skew, spread->high[c]);
    normalize(arena, sizes, spread->channels);
}

Tensor choose_balance(Arena *arena, const Quantizer *quantizer, const Graph *graph,
                      const Readers *readers, const Spread *spread, double gain) {
    /* The exponents of a channel's range, and of its weights'. */
    static const double exponents[][2] = {{0, 0}, {0.25, 0},    {0.5, 0},   {0.75, 0},
                                          {1, 0}, {0.25, 0.75}, {0.5, 0.5}, {0.75, 0.25}};
    Arena *scratch = arena_create(arena);
    int64_t channels = spread->channels;
    Forecast forecast = {spread, gain, readers->others,
                         .powers = NEW_ARRAY(scratch, double, channels)};
    double *ranges = NEW_ARRAY(scratch, double, 2 * channels),
           *weights = NEW_ARRAY(scratch, double, channels);
    for (int64_t c = 0; c < channels; c++) {
        forecast.powers[c] = spread->squares[c] / spread->count;
        forecast.mean_power += forecast.powers[c] / (double)channels;
    }
    FOR_EACH (layer, readers->layers) {
        Reader reader =
            describe_reader(scratch, quantizer, graph, *layer, forecast.powers, channels);
        PUSH(scratch, forecast.readers, reader);
        for (int64_t row = 0; row < reader.rows; row++) {
            double *own = weights + first_channel(&reader, row),
                   factor = sqrt(reader.importance[row]);
            for (int64_t c = 0; c < reader.columns; c++) {
                double peak = reader.peaks[row * reader.columns + c] * factor;
                own[c] = peak > own[c] ? peak : own[c];
            }
        }
    }
    for (int skews = 0; skews < 2; skews++)
        measure_channels(scratch, spread, skews, ranges + skews * channels);
    normalize(scratch, weights, channels);
    Tensor best = {0};
    double least = 0;
    for (int i = 0; i < 2 * COUNT_OF(exponents); i++) {
        const double *powers = exponents[i / 2], *sizes = ranges + i % 2 * channels;
        Tensor balance = tensor_create(scratch, F32, 1, &channels);
        for (int64_t c = 0; c < channels; c++)
            tensor_set(&balance, c, pow(sizes[c], powers[0]) / pow(weights[c], powers[1]));
        double noise = noise_with(&forecast, &balance) / (i ? 1 : LEAST_GAIN);
        best = i && noise < least ? balance : best;
        least = !i || noise < least ? noise : least;
    }
    if (best.data)
        best.data = arena_copy(arena, best.data, (size_t)channels, sizeof(float));
    arena_free(scratch);
    return best;
}
