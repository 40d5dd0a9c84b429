/* Random changes to a training picture. */
#ifndef TAPER_DATA_AUGMENT_H
#define TAPER_DATA_AUGMENT_H

#include "data/picture.h"

typedef struct {
    bool crop, flip;
} Augmentation;

/* Crops a window with the layout's proportions, and mirrors half of all pictures. The result is a
 * function of `noise`, is not yet scaled, and may share pixels. */
Picture augment_picture(Arena *arena, Picture picture, const PictureLayout *layout,
                        Augmentation augmentation, uint64_t noise);

#endif
