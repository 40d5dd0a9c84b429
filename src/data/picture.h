/* Pictures, and the way from one to a model's input. */
#ifndef TAPER_DATA_PICTURE_H
#define TAPER_DATA_PICTURE_H

#include "base/file.h"
#include "base/tensor.h"

enum { MAX_CHANNELS = 3 };

typedef struct {
    int64_t width, height;
    int channels;    /* 1 for grey, or 3 for red, green and blue */
    uint8_t *pixels; /* [height, width, channels] */
} Picture;

/* How a model takes a picture. */
typedef struct {
    int64_t width, height;
    int channels;
    bool channels_last;
    double mean[MAX_CHANNELS], std[MAX_CHANNELS];
    double crop; /* the share of each side that is kept, at the centre; 0 stands for all of it */
} PictureLayout;

/* Black. Rejects a size that no real picture has. */
Picture picture_create(Arena *arena, int64_t width, int64_t height, int channels);

/* The first frame, upright as its EXIF data says. Alpha is dropped, and 16 bits are scaled to 8. */
Picture picture_decode(Arena *arena, Bytes bytes);

/* Scales until the picture just covers the size divided by `crop` (unless that is 0), and cuts the
 * size from the centre: the very pixels that torchvision's Resize and CenterCrop give for a Pillow
 * image. The result may share pixels. */
Picture picture_fit(Arena *arena, Picture picture, int64_t width, int64_t height, double crop);

/* Converts the colours, fits, and writes the `index`th picture of `batch`. A float tensor gets
 * (pixel / 255 - mean) / std, and any other the pixels themselves. */
void picture_store(Arena *arena, Picture picture, const PictureLayout *layout, Tensor *batch,
                   int64_t index);

#endif
