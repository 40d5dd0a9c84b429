#include "data/preprocess.h"

#include "base/error.h"

#include <string.h>

/* torchvision's Resize(256), CenterCrop(224) and Normalize. Grey takes the channels' mean. */
static const ModelMetadata imagenet_colour = {.channels = 3,
                                              .mean = {0.485, 0.456, 0.406},
                                              .std = {0.229, 0.224, 0.225},
                                              .crop = 224.0 / 256};
static const ModelMetadata imagenet_grey = {
    .channels = 1, .mean = {0.449}, .std = {0.226}, .crop = 224.0 / 256};

const char *preprocess_flag(const Preprocessing *given) {
    if (given->recipe != PREPROCESS_UNNAMED)
        return "--preprocess";
    if (given->mean.count || given->std.count)
        return given->mean.count ? "--mean" : "--std";
    return given->crop >= 0 ? "--crop" : NULL;
}

static void choose_values(const char *flag, const Channels *given, const double *known,
                          int channels, double *values) {
    if (given->count > channels)
        reject("%s has %d values, and the model takes grey pictures", flag, given->count);
    for (int c = 0; c < channels; c++)
        values[c] = given->count ? given->values[c % given->count] : known[c];
}

void preprocess_choose(PictureLayout *layout, DType dtype, const Preprocessing *given,
                       const ModelMetadata *stored) {
    const ModelMetadata *known = given->recipe == PREPROCESS_UNNAMED ? stored
                                 : layout->channels == 1             ? &imagenet_grey
                                                                     : &imagenet_colour;
    bool applies = known->channels == layout->channels;
    double crop = given->crop >= 0 ? given->crop : applies ? known->crop : 0;
    layout->crop = crop < 1 ? crop : 0;
    if (!is_float(dtype)) {
        if (given->mean.count || given->std.count)
            reject("--mean and --std do not apply, since the model takes pixels as uint8");
        return;
    }
    if (!applies && !(given->mean.count && given->std.count))
        reject("the file does not say how its pictures were normalized: give --preprocess imagenet "
               "(torchvision's crop, mean and std), or both --mean and --std (0 and 1 for pixels "
               "from 0 to 1)");
    choose_values("--mean", &given->mean, known->mean, layout->channels, layout->mean);
    choose_values("--std", &given->std, known->std, layout->channels, layout->std);
    for (int c = 0; c < layout->channels; c++)
        if ((float)layout->std[c] <= 0)
            reject("the std that the model's file gives is not above zero; give --mean and --std");
}

void preprocess_record(const PictureLayout *layout, ModelMetadata *metadata) {
    metadata->channels = layout->channels;
    metadata->width = layout->width;
    metadata->height = layout->height;
    metadata->crop = layout->crop;
    memcpy(metadata->mean, layout->mean, sizeof metadata->mean);
    memcpy(metadata->std, layout->std, sizeof metadata->std);
}
