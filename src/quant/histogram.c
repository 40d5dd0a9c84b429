/* The bins and the search are those of torchao's HistogramObserver, with sums in double. */
#include "quant/histogram.h"

#include <math.h>
#include <string.h>

enum { LAST_BIN = HISTOGRAM_BINS - 1, PIECES = 16 };

static const double QUANTILE_STEP = 1e-5;

static double bin_width(const Histogram *histogram) {
    return ((double)histogram->high - histogram->low) / HISTOGRAM_BINS;
}

static int bin_at(double position) {
    return position < LAST_BIN ? (int)position : LAST_BIN;
}

/* Each old bin is cut into pieces, which go where their midpoints fall. */
static void widen(Histogram *histogram, float low, float high) {
    const Histogram old = *histogram;
    memset(histogram->counts, 0, sizeof histogram->counts);
    histogram->low = low;
    histogram->high = high;
    for (int bin = 0; bin < HISTOGRAM_BINS; bin++) {
        for (int piece = 0; piece < PIECES; piece++) {
            double offset =
                ((double)old.low - low) + (bin + (piece + 0.5) / PIECES) * bin_width(&old);
            histogram->counts[bin_at(offset / bin_width(histogram))] += old.counts[bin] / PIECES;
        }
    }
}

void histogram_add(Histogram *histogram, const float *values, int64_t count, float low,
                   float high) {
    if (!histogram->has_range) {
        histogram->has_range = true;
        histogram->low = low;
        histogram->high = high;
    } else if (low < histogram->low || high > histogram->high) {
        widen(histogram, fminf(low, histogram->low), fmaxf(high, histogram->high));
    }
    double width = bin_width(histogram), per_unit = width > 0 ? 1 / width : 0;
    double start = histogram->low;
    /* Integers, since half of a ReLU's results wait on one counter. */
    int64_t counts[HISTOGRAM_BINS] = {0};
    for (int64_t i = 0; i < count; i++)
        counts[bin_at((values[i] - start) * per_unit)]++;
    for (int bin = 0; bin < HISTOGRAM_BINS; bin++)
        histogram->counts[bin] += (double)counts[bin];
}

/* The integral, from 0 to x, of the squared distance to the nearest of the cells' midpoints. */
static double error_up_to(double x, double cell, int64_t levels) {
    double whole = fmin(fmax(floor(x / cell), 0), (double)(levels - 1));
    double rest = x - (whole + 0.5) * cell;
    return (whole + 0.5) * cell * cell * cell / 12 + rest * rest * rest / 3;
}

/* Of that many levels over these bins, if the density is flat within each. */
static double squared_error(const Histogram *histogram, int64_t levels, int first, int last) {
    double cell = (last - first + 1) / (double)levels, total = 0;
    double before = error_up_to(-first, cell, levels);
    for (int bin = 0; bin < HISTOGRAM_BINS; bin++) {
        double after = error_up_to(bin + 1 - first, cell, levels);
        total += histogram->counts[bin] * (after - before);
        before = after;
    }
    return total;
}

/* Trims a quantile off whichever tail loses more bins by it, until the error rises. */
void histogram_choose(const Histogram *histogram, int64_t levels, float *low, float *high) {
    double below[HISTOGRAM_BINS], sum = 0;
    for (int bin = 0; bin < HISTOGRAM_BINS; bin++)
        below[bin] = sum += histogram->counts[bin];
    int first = 0, last = LAST_BIN;
    double lower = 0, upper = 1, least_error = INFINITY;
    while (lower < upper) {
        int left = first, right = last;
        while (left < last && below[left] < (lower + QUANTILE_STEP) * sum)
            left++;
        while (right > first && below[right] > (upper - QUANTILE_STEP) * sum)
            right--;
        bool trims_left = left - first > last - right;
        lower += trims_left ? QUANTILE_STEP : 0;
        upper -= trims_left ? 0 : QUANTILE_STEP;
        left = trims_left ? left : first;
        right = trims_left ? last : right;
        if (left == first && right == last)
            continue;
        double error = squared_error(histogram, levels, left, right);
        if (error > least_error)
            break;
        least_error = error;
        first = left;
        last = right;
    }
    *low = (float)(histogram->low + bin_width(histogram) * first);
    *high = (float)(histogram->low + bin_width(histogram) * (last + 1));
}
