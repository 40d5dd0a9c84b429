#include "data/augment.h"

#include "base/integer.h"
#include "data/random.h"

#include <math.h>
#include <string.h>

/* A window's side is at least this share of the largest that fits. Evaluation sees the largest, so
 * a much smaller one would train on objects of another size. */
#define LEAST_SIDE 0.75

enum { DRAW_SIDE, DRAW_LEFT, DRAW_TOP, DRAW_FLIP };

typedef struct {
    int64_t left, top, width, height;
} Window;

static Window draw_window(Picture picture, const PictureLayout *layout, uint64_t noise) {
    double scale = fmin((double)picture.width / (double)layout->width,
                        (double)picture.height / (double)layout->height) *
                   (LEAST_SIDE + (1 - LEAST_SIDE) * random_fraction(noise, DRAW_SIDE));
    int64_t width = min_int(max_int(llround(scale * (double)layout->width), 1), picture.width);
    int64_t height = min_int(max_int(llround(scale * (double)layout->height), 1), picture.height);
    return (Window){
        (int64_t)(random_bits(noise, DRAW_LEFT) % (uint64_t)(picture.width - width + 1)),
        (int64_t)(random_bits(noise, DRAW_TOP) % (uint64_t)(picture.height - height + 1)), width,
        height};
}

Picture augment_picture(Arena *arena, Picture picture, const PictureLayout *layout,
                        Augmentation augmentation, uint64_t noise) {
    bool flip = augmentation.flip && random_bits(noise, DRAW_FLIP) % 2;
    if (!augmentation.crop && !flip)
        return picture;
    Window window = augmentation.crop ? draw_window(picture, layout, noise)
                                      : (Window){0, 0, picture.width, picture.height};
    int channels = picture.channels;
    Picture result = picture_create(arena, window.width, window.height, channels);
    for (int64_t y = 0; y < window.height; y++) {
        const uint8_t *from =
            picture.pixels + ((window.top + y) * picture.width + window.left) * channels;
        uint8_t *to = result.pixels + y * window.width * channels;
        if (!flip)
            memcpy(to, from, (size_t)(window.width * channels));
        for (int64_t x = window.width - 1; flip && x >= 0; x--)
            for (int c = 0; c < channels; c++)
                *to++ = from[x * channels + c];
    }
    return result;
}
