/* Counts values, to find the range that quantizes them with the least squared error. */
#ifndef TAPER_QUANT_HISTOGRAM_H
#define TAPER_QUANT_HISTOGRAM_H

#include <stdbool.h>
#include <stdint.h>

enum { HISTOGRAM_BINS = 2048 };

/* Zero is an empty one. */
typedef struct {
    float low, high;
    bool has_range;
    double counts[HISTOGRAM_BINS];
} Histogram;

/* The values are finite, and lie from `low` to `high`. With none, it only widens. */
void histogram_add(Histogram *histogram, const float *values, int64_t count, float low, float high);
/* For that many quantization levels. */
void histogram_choose(const Histogram *histogram, int64_t levels, float *low, float *high);

#endif
