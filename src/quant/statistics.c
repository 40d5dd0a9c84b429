#include "quant/statistics.h"

#include "base/integer.h"
#include "graph/build.h"
#include "graph/windows.h"
#include "quant/balance.h"
#include "quant/products.h"

/* A wider block would cost more to take and to factor, and want more rows than a calibration has.
 */
enum { WIDEST_BLOCK = 1536, WIDEST_PASSING_BLOCK = 4096, MOST_MOMENT_BYTES = 512 << 20 };
/* A convolution has far more windows than its moments need. */
enum { LEAST_WINDOWS = 16384, WINDOWS_A_COLUMN = 8 };

static int channel_axis_for(const Quantizer *quantizer, const Node *x, const Node *reader) {
    if (is_product_layer(quantizer, reader))
        return reader->op == OP_matmul ? rank_of(x) - 1 : 1;
    return rank_of(x) > 2 ? 1 : NO_AXIS;
}

typedef struct {
    const Quantizer *quantizer;
    Statistics *statistics;
} Listing;

/* The first layer to read a tensor says which axis has its channels. */
static void list_spread(void *context, const Point *point, const Node *reader) {
    const Listing *listing = context;
    const Quantizer *quantizer = listing->quantizer;
    const Node *x = own_node(quantizer, point->tensor);
    Spread **spread = &listing->statistics->spread_of[point->tensor];
    if (*spread && !is_product_layer(quantizer, reader))
        return;
    if (!*spread) {
        *spread = NEW(quantizer->arena, Spread);
        PUSH(quantizer->arena, listing->statistics->spreads, *spread);
    }
    int axis = channel_axis_for(quantizer, x, reader);
    axis = axis != NO_AXIS && expr_is_fixed(extent_of(x, axis)) ? axis : NO_AXIS;
    **spread = (Spread){point->qparams, axis,
                        .channels = axis == NO_AXIS ? 1 : extent_of(x, axis).constant};
    const Node *whole = x->op == OP_reshape ? x->inputs[0] : x;
    (*spread)->has_tokens = is_product_layer(quantizer, reader) && reader->op == OP_matmul &&
                            (rank_of(x) > 2 || rank_of(whole) > 2) && axis != NO_AXIS &&
                            expr_same(extent_of(whole, -1), extent_of(x, -1));
}

/* Sets its blocks, which hold whole channels. */
static void divide(const Quantizer *quantizer, Moments *moments, int64_t widest) {
    const Node *layer = own_node(quantizer, moments->layer), *weight = layer->inputs[1];
    bool is_linear = layer->op == OP_matmul;
    int64_t channels = extent_of(weight, is_linear ? -2 : 1).constant, parts = 1;
    int64_t taps = is_linear ? 1 : shape_count_after(&weight->type.shape, 1).constant;
    while (parts < channels && (channels % parts || channels / parts * taps > widest))
        parts++;
    moments->blocks = parts * (is_linear ? 1 : layer->at->conv.groups);
    moments->width = channels / parts * taps;
}

static void list_moments(const Quantizer *quantizer, Statistics *statistics, Map *known,
                         const Node *layer, bool caps_tokens) {
    struct {
        const Node *x;
        int64_t op, groups, taps[MAX_SPATIAL];
        Window window;
    } key = {layer->inputs[0], .op = layer->op};
    for (int i = 0; layer->op == OP_conv && i < rank_of(layer) - 2; i++) {
        key.groups = layer->at->conv.groups;
        key.taps[i] = extent_of(layer->inputs[1], 2 + i).constant;
        key.window = layer->at->conv.window;
    }
    Moments **moments = (Moments **)map_slot(known, &key, sizeof key);
    if (!*moments) {
        *moments = NEW(quantizer->arena, Moments);
        (*moments)->layer = layer->id;
        (*moments)->caps_tokens = caps_tokens;
        PUSH(quantizer->arena, statistics->moments, *moments);
    }
    statistics->moments_of[layer->id] = *moments;
}

static int64_t product_count(const Moments *moments) {
    return moments->blocks * moments->width * moments->width;
}

static int64_t moment_bytes(const Moments *moments) {
    return product_count(moments) * (int64_t)sizeof(float);
}

static void divide_lasting(const Quantizer *quantizer, const Statistics *statistics) {
    int64_t bytes = INT64_MAX;
    for (int64_t widest = WIDEST_BLOCK; widest && bytes > MOST_MOMENT_BYTES; widest /= 2) {
        bytes = 0;
        FOR_EACH (moments, statistics->moments) {
            if ((*moments)->passes)
                continue;
            divide(quantizer, *moments, widest);
            bytes += moment_bytes(*moments);
        }
    }
}

Statistics *statistics_create(const Quantizer *quantizer) {
    Arena *arena = quantizer->arena, *scratch = arena_create(arena);
    Statistics *statistics = NEW(arena, Statistics);
    statistics->spread_of = NEW_ARRAY(arena, Spread *, quantizer->own->nodes.count);
    statistics->moments_of = NEW_ARRAY(arena, Moments *, quantizer->own->nodes.count);
    visit_points(quantizer, list_spread, &(Listing){quantizer, statistics});
    FOR_EACH (each, statistics->spreads) {
        Spread *spread = *each;
        spread->low = NEW_ARRAY(arena, double, spread->channels);
        spread->high = NEW_ARRAY(arena, double, spread->channels);
        spread->second = NEW_ARRAY(arena, double, spread->channels);
        spread->squares = NEW_ARRAY(arena, double, spread->channels);
    }
    Map known = map_start(scratch);
    bool caps_tokens = quantizer->input_group && is_language_model(scratch, quantizer->own);
    FOR_EACH (node, quantizer->own->nodes)
        if (is_product_layer(quantizer, *node) && (*node)->op != OP_conv_transpose &&
            weight_qparams_of(quantizer, (*node)->id)->product == (*node)->id)
            list_moments(quantizer, statistics, &known, *node, caps_tokens);
    divide_lasting(quantizer, statistics);
    arena_free(scratch);
    return statistics;
}

bool statistics_let_pass(Quantizer *quantizer) {
    Statistics *statistics = quantizer->statistics;
    if (!statistics)
        return false;
    Arena *scratch = arena_create(quantizer->arena);
    const Readers *readers = find_readers(scratch, quantizer, statistics);
    int64_t bytes = 0;
    FOR_EACH (each, statistics->moments) {
        Moments *moments = *each;
        const QParams *input = quantizer->annotations[moments->layer].operands[0].qparams;
        moments->passes = own_node(quantizer, moments->layer)->op == OP_matmul &&
                          (!input || readers[input->index].can_group);
        if (!moments->passes)
            continue;
        divide(quantizer, moments, WIDEST_PASSING_BLOCK);
        bytes += moment_bytes(moments);
    }
    FOR_EACH (moments, statistics->moments)
        (*moments)->passes &= bytes > SEGMENT_BYTES;
    divide_lasting(quantizer, statistics);
    statistics->rounded_early =
        NEW_ARRAY(quantizer->arena, const RoundedWeight *, quantizer->qparams.count);
    arena_free(scratch);
    return bytes > SEGMENT_BYTES;
}

/* ---- The probe's part ---- */

enum { LOW, HIGH, SQUARES, VALUES, PEAKS, SPREAD_OUTPUTS };
enum { PRODUCTS, SUMS, ROWS, MOMENT_OUTPUTS };

typedef struct {
    Spread *spread; /* one of these two */
    Moments *moments;
    Node *nodes[SPREAD_OUTPUTS];
} Reading;

struct Readings {
    Arena *arena;
    int64_t samples;
    LIST(Reading) list;
};

Readings *readings_start(Arena *arena, int64_t samples) {
    Readings *readings = NEW(arena, Readings);
    *readings = (Readings){arena, .samples = max_int(samples, 1)};
    return readings;
}

static int output_count(const Reading *reading) {
    return reading->spread ? SPREAD_OUTPUTS - !reading->spread->has_tokens : MOMENT_OUTPUTS;
}

void readings_add_spread(Readings *readings, Spread *spread, Node *x) {
    x = widened(x);
    Axes all = AXIS(rank_of(x)) - 1,
         others = all & ~(spread->axis == NO_AXIS ? 0 : AXIS(spread->axis));
    Reading reading = {spread, .nodes = {op_reduce(OP_min, x, others), op_reduce(OP_max, x, others),
                                         op_reduce(OP_sum, op_mul(x, x), others),
                                         op_extent(x->graph, shape_count(&x->type.shape))}};
    if (spread->has_tokens)
        reading.nodes[PEAKS] = op_reduce(OP_sum, op_mul(token_peaks(x), token_peaks(x)), all);
    PUSH(readings->arena, readings->list, reading);
}

/* Some of the windows, evenly spaced, as [C, taps..., N, places...]. */
static Node *windows_of(const Node *conv, Node *x, double wanted) {
    int spatial = rank_of(conv) - 2, order[MAX_RANK] = {1};
    Window window = conv->at->conv.window;
    double places = (double)expr_hint(shape_count_after(&conv->type.shape, 1));
    int64_t skip = max_int((int64_t)pow(places / wanted, 1.0 / spatial), 1);
    for (int i = 0; i < spatial; i++) {
        Expr extent = extent_of(conv, 2 + i);
        int64_t own = max_int(min_int(skip, expr_hint(extent)), 1);
        if (expr_is_fixed(extent)) /* or the padded edge would count for too much */
            window.before[i] -= window.stride[i] * (own / 2);
        window.stride[i] *= own;
        order[1 + i] = 2 + spatial + i;
        order[2 + spatial + i] = 2 + i;
    }
    x = pad_spatial(x, window.before, window.after, (Scalar){0});
    for (int i = 0; i < spatial; i++)
        x = op_unfold(x, 2 + i, extent_of(conv->inputs[1], 2 + i), window.stride[i],
                      window.dilation[i]);
    return op_permute(x, order);
}

/* A language model's first token may be a hundred times the rest, and would own the Hessian. Norms
 * follow, so its error counts only beside its own size. */
static Node *with_capped_rows(Node *x) {
    Node *sizes = op_unary(OP_sqrt, op_reduce(OP_sum, op_mul(x, x), AXIS(rank_of(x) - 1)));
    Node *mean = op_reduce(OP_mean, sizes, AXIS(rank_of(x)) - 1);
    return op_mul(x, op_where(op_binary(OP_lt, mean, sizes), op_div(mean, sizes), op_like(x, 1)));
}

void readings_add_moments(Readings *readings, Moments *moments, const Node *layer, Node *x) {
    x = widened(x);
    Expr blocks = fixed(moments->blocks), width = fixed(moments->width), rows;
    if (layer->op == OP_conv) {
        double wanted = (double)max_int(LEAST_WINDOWS, WINDOWS_A_COLUMN * moments->width);
        x = windows_of(layer, x, wanted / (double)readings->samples);
        rows = shape_count_after(&x->type.shape, rank_of(layer) - 2);
    } else {
        x = op_move_axis(moments->caps_tokens ? with_capped_rows(x) : x, rank_of(x) - 1, 0);
        rows = shape_count_after(&x->type.shape, 0);
    }
    x = op_reshape(x, SHAPE(blocks, width, rows));
    PUSH(readings->arena, readings->list,
         (Reading){.moments = moments,
                   .nodes = {op_matmul(x, op_transpose(x, 1, 2)), op_reduce(OP_sum, x, AXIS(2)),
                             op_extent(x->graph, rows)}});
}

int64_t *readings_passing_bytes(Arena *arena, const Readings *readings, int count) {
    int64_t *bytes = NEW_ARRAY(arena, int64_t, count);
    FOR_EACH (reading, readings->list)
        if (reading->moments && reading->moments->passes)
            bytes[reading->nodes[0]->id] += moment_bytes(reading->moments);
    return bytes;
}

Readings *readings_between(Arena *arena, const Readings *readings, int first, int end) {
    Readings *part = readings_start(arena, readings->samples);
    FOR_EACH (reading, readings->list)
        if (reading->nodes[0]->id >= first && reading->nodes[0]->id < end)
            PUSH(arena, part->list, *reading);
    return part;
}

void readings_place(const Readings *readings, int *ids) {
    FOR_EACH (reading, readings->list)
        for (int i = 0; i < output_count(reading); i++)
            *ids++ = reading->nodes[0]->id;
}

void readings_expose(const Readings *readings, Graph *probe) {
    FOR_EACH (reading, readings->list)
        for (int i = 0; i < output_count(reading); i++)
            PUSH(probe->arena, probe->outputs, (Port){"statistic", reading->nodes[i]});
}

/* ---- The host's part ---- */

void statistics_make_room(Arena *arena, const Readings *readings) {
    FOR_EACH (reading, readings->list) {
        Moments *moments = reading->moments;
        if (!moments || moments->products)
            continue;
        moments->room = arena_create(arena);
        moments->sums = NEW_ARRAY(moments->room, double, moments->blocks * moments->width);
        moments->products = NEW_ARRAY(moments->room, float, product_count(moments));
    }
}

/* Every range holds zero, so that is where they start. */
static void add_spread(Spread *spread, const Tensor *outputs) {
    for (int64_t c = 0; c < spread->channels; c++) {
        double low = tensor_get(&outputs[LOW], c), high = tensor_get(&outputs[HIGH], c);
        spread->second[c] = fmax(spread->second[c], fmin(spread_peak(spread, c), fmax(-low, high)));
        spread->low[c] = fmin(spread->low[c], low);
        spread->high[c] = fmax(spread->high[c], high);
        spread->squares[c] += tensor_get(&outputs[SQUARES], c);
    }
    spread->count += tensor_get(&outputs[VALUES], 0) / (double)max_int(spread->channels, 1);
    spread->peaks += spread->has_tokens ? tensor_get(&outputs[PEAKS], 0) : 0;
}

static void add_moments(Moments *moments, const Tensor *outputs) {
    add_scaled(moments->products, 1, outputs[PRODUCTS].data, product_count(moments));
    for (int64_t i = 0; i < moments->blocks * moments->width; i++)
        moments->sums[i] += tensor_get(&outputs[SUMS], i);
    moments->rows += tensor_get(&outputs[ROWS], 0);
}

void statistics_add(const Readings *readings, const Tensor *outputs) {
    FOR_EACH (reading, readings->list) {
        if (reading->spread)
            add_spread(reading->spread, outputs);
        else
            add_moments(reading->moments, outputs);
        outputs += output_count(reading);
    }
}

void sum_over_ranks(Arena *arena, Ranks *ranks, Tensor *values) {
    enum { AT_ONCE = 1 << 18 };
    Arena *scratch = arena_create(arena);
    int64_t total = ranks ? tensor_count(values) : 0;
    double *wide = NEW_ARRAY(scratch, double, min_int(total, AT_ONCE));
    for (int64_t first = 0; first < total; first += AT_ONCE) {
        int count = (int)min_int(total - first, AT_ONCE);
        for (int i = 0; i < count; i++)
            wide[i] = tensor_get(values, first + i);
        ranks_reduce(ranks, REDUCE_SUM, wide, count);
        for (int i = 0; i < count; i++)
            tensor_set(values, first + i, wide[i]);
    }
    arena_free(scratch);
}

static void negate(double *values, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        values[i] = -values[i];
}

static void gather_extremes(Arena *arena, Spread *spread, Ranks *ranks) {
    Arena *scratch = arena_create(arena);
    int channels = (int)spread->channels;
    double *own = NEW_ARRAY(scratch, double, channels),
           *ties = NEW_ARRAY(scratch, double, channels);
    for (int c = 0; c < channels; c++)
        own[c] = spread_peak(spread, c);
    negate(spread->low, channels);
    ranks_reduce(ranks, REDUCE_MAX, spread->low, channels);
    negate(spread->low, channels);
    ranks_reduce(ranks, REDUCE_MAX, spread->high, channels);
    for (int c = 0; c < channels; c++)
        ties[c] = own[c] == spread_peak(spread, c);
    ranks_reduce(ranks, REDUCE_SUM, ties, channels);
    for (int c = 0; c < channels; c++)
        if (own[c] < spread_peak(spread, c) || ties[c] > 1)
            spread->second[c] = own[c];
    ranks_reduce(ranks, REDUCE_MAX, spread->second, channels);
    arena_free(scratch);
}

void moments_gather(Arena *arena, Moments *moments, Ranks *ranks) {
    sum_over_ranks(arena, ranks, &(Tensor){F32, 1, {product_count(moments)}, moments->products});
    ranks_reduce(ranks, REDUCE_SUM, moments->sums, (int)(moments->blocks * moments->width));
    ranks_reduce(ranks, REDUCE_SUM, &moments->rows, 1);
}

void statistics_gather(Arena *arena, Statistics *statistics, Ranks *ranks) {
    FOR_EACH (each, statistics->spreads) {
        Spread *spread = *each;
        int channels = (int)spread->channels;
        gather_extremes(arena, spread, ranks);
        ranks_reduce(ranks, REDUCE_SUM, spread->squares, channels);
        ranks_reduce(ranks, REDUCE_SUM, &spread->count, 1);
        ranks_reduce(ranks, REDUCE_SUM, &spread->peaks, 1);
    }
    FOR_EACH (moments, statistics->moments)
        if ((*moments)->products)
            moments_gather(arena, *moments, ranks);
}
