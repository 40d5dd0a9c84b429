/* How a picture is cropped and normalized. A model's graph does not tell, so nothing is assumed. */
#ifndef TAPER_DATA_PREPROCESS_H
#define TAPER_DATA_PREPROCESS_H

#include "data/picture.h"
#include "graph/model.h"

/* One number for all channels, or one for each. */
typedef struct {
    int count;
    double values[MAX_CHANNELS];
} Channels;

enum { PREPROCESS_UNNAMED = -1, PREPROCESS_IMAGENET };

/* What the user gave. The numbers, where there are any, replace those of the recipe. */
typedef struct {
    int recipe;
    Channels mean, std;
    double crop; /* or negative */
} Preprocessing;

/* One of the flags that were given, or NULL. */
const char *preprocess_flag(const Preprocessing *given);

/* Gives the layout its crop and, for floats, its mean and std: those given, or else those that the
 * model stores. Rejects floats for which neither says. */
void preprocess_choose(PictureLayout *layout, DType dtype, const Preprocessing *given,
                       const ModelMetadata *stored);
/* Puts the layout in the metadata that a written model stores. */
void preprocess_record(const PictureLayout *layout, ModelMetadata *metadata);

#endif
