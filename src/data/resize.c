/* Antialiased bilinear scaling, one axis at a time. Models are trained on what Pillow gives, so
 * this rounds as it does: weights to 22 bits, and pixels to bytes after each axis. */
#include "data/picture.h"

#include "base/integer.h"

#include <math.h>

enum { WEIGHT_BITS = 22 };

/* The source pixels that one result pixel averages. */
typedef struct {
    int64_t first, count;
    int32_t *weights;
} Taps;

static double triangle(double distance) {
    return fmax(0, 1 - fabs(distance));
}

/* Taps for the middle `kept` pixels of an axis that is scaled from `source` to `scaled` pixels. */
static Taps *plan_axis(Arena *arena, int64_t source, int64_t scaled, int64_t kept) {
    int64_t skipped = (int64_t)nearbyint((double)(scaled - kept) / 2);
    double step = (double)source / (double)scaled, radius = fmax(step, 1), slope = 1 / radius;
    Taps *axis = NEW_ARRAY(arena, Taps, kept);
    for (int64_t i = 0; i < kept; i++) {
        double centre = ((double)(skipped + i) + 0.5) * step, total = 0;
        int64_t first = max_int((int64_t)(centre - radius + 0.5), 0);
        int64_t count = min_int((int64_t)(centre + radius + 0.5), source) - first;
        axis[i] = (Taps){first, count, NEW_ARRAY(arena, int32_t, count)};
        for (int64_t k = 0; k < count; k++)
            total += triangle(((double)(first + k) - centre + 0.5) * slope);
        for (int64_t k = 0; k < count; k++) {
            double weight = triangle(((double)(first + k) - centre + 0.5) * slope) / total;
            axis[i].weights[k] = (int32_t)lround(weight * (1 << WEIGHT_BITS));
        }
    }
    return axis;
}

/* `first` is the pixel under the first tap. */
static uint8_t average(const Taps *taps, const uint8_t *first, int64_t stride) {
    int64_t sum = 1 << (WEIGHT_BITS - 1);
    for (int64_t k = 0; k < taps->count; k++)
        sum += (int64_t)taps->weights[k] * first[k * stride];
    return (uint8_t)min_int(sum >> WEIGHT_BITS, UINT8_MAX);
}

Picture picture_fit(Arena *arena, Picture picture, int64_t width, int64_t height, double crop) {
    int64_t least_width = crop ? llround((double)width / crop) : width;
    int64_t least_height = crop ? llround((double)height / crop) : height;
    if (picture.width == width && picture.height == height && least_width == width &&
        least_height == height)
        return picture;
    int channels = picture.channels;
    Picture fitted = picture_create(arena, width, height, channels);
    Arena *scratch = arena_create(arena);
    int64_t scaled_width = max_int(least_width, least_height * picture.width / picture.height);
    int64_t scaled_height = max_int(least_height, least_width * picture.height / picture.width);
    const Taps *columns = plan_axis(scratch, picture.width, scaled_width, width);
    const Taps *rows = plan_axis(scratch, picture.height, scaled_height, height);

    /* Only the rows that survive the crop are scaled across. */
    int64_t top = rows[0].first, bottom = rows[height - 1].first + rows[height - 1].count;
    int64_t row_bytes = width * channels;
    uint8_t *narrowed = NEW_ARRAY(scratch, uint8_t, (bottom - top) * row_bytes), *to = narrowed;
    for (int64_t y = top; y < bottom; y++) {
        for (const Taps *taps = columns; taps < columns + width; taps++) {
            const uint8_t *from = picture.pixels + (y * picture.width + taps->first) * channels;
            for (int c = 0; c < channels; c++)
                *to++ = average(taps, from + c, channels);
        }
    }
    to = fitted.pixels;
    for (const Taps *taps = rows; taps < rows + height; taps++)
        for (int64_t i = 0; i < row_bytes; i++)
            *to++ = average(taps, narrowed + (taps->first - top) * row_bytes + i, row_bytes);
    arena_free(scratch);
    return fitted;
}
