#include "cli/pictures.h"

#include "graph/signature.h"

#include <inttypes.h>
#include <string.h>

/* ImageNet's statistics: for red, green and blue, and then their mean for grey. */
static const double imagenet_mean[] = {0.485, 0.456, 0.406, 0.449};
static const double imagenet_std[] = {0.229, 0.224, 0.225, 0.226};

static bool is_channel_count(int64_t extent) {
    return extent == 1 || extent == MAX_CHANNELS;
}

static void choose_values(const Job *job, const char *flag, const Channels *given,
                          const double *defaults, const char *whose, int channels, double *values,
                          Text *note) {
    if (given->count > channels)
        reject("%s has %d values, and the model takes grey pictures", flag, given->count);
    text_add(note, " %s ", flag);
    for (int c = 0; c < channels; c++) {
        values[c] = given->count ? given->values[c % given->count] : defaults[c];
        text_add(note, "%s%g", c ? "," : "", values[c]);
    }
    if (!given->count && (job->options.mean.count || job->options.std.count))
        text_add(note, " (%s)", whose);
}

static void choose_scaling(const Job *job, DType dtype, PictureLayout *layout, Text *note) {
    const Options *options = &job->options;
    bool chosen = options->mean.count || options->std.count;
    if (!is_float(dtype)) {
        if (chosen)
            reject("--mean and --std do not apply, since the model takes pixels as uint8");
        text_add(note, ", as pixels from 0 to 255");
        return;
    }
    const DataFacts *facts = &job->model->facts;
    int channels = layout->channels, first = channels == 1 ? MAX_CHANNELS : 0;
    bool stored = facts->channels == channels;
    const char *whose = stored ? "the model's" : "ImageNet's";
    text_add(note, ", scaled to 0..1 and normalized with%s%s", chosen ? "" : " ",
             chosen ? "" : whose);
    choose_values(job, "--mean", &options->mean, stored ? facts->mean : imagenet_mean + first,
                  whose, channels, layout->mean, note);
    choose_values(job, "--std", &options->std, stored ? facts->std : imagenet_std + first, whose,
                  channels, layout->std, note);
    for (int i = 0; i < channels; i++)
        if ((float)layout->std[i] <= 0)
            reject("the std that the model's file gives is not above zero; give --mean and --std");
}

PictureLayout pictures_layout(const Job *job, const Port *input) {
    const Type *type = &input->node->type;
    Tensor wanted = type_resolve(type, NULL);
    bool batched = wanted.rank == 4;
    const int64_t *axes = wanted.shape + batched;
    Blame blame;
    blame_push(&blame, "input", input->name);
    if ((wanted.rank != 3 && !batched) || (!is_float(wanted.dtype) && wanted.dtype != U8) ||
        (!is_channel_count(axes[0]) && !is_channel_count(axes[2])) || !tensor_count(&wanted))
        reject("a picture cannot be %s; it can be floats or uint8 in [N, C, H, W] or "
               "[N, H, W, C], with 1 or 3 channels",
               type_describe(job->arena, type));

    bool last = !is_channel_count(axes[0]);
    PictureLayout layout = {axes[last ? 1 : 2], axes[last ? 0 : 1], (int)axes[last ? 2 : 0],
                            .channels_last = last};
    Text note = text_start(job->arena);
    text_add(&note, "pictures are fitted to %" PRId64 "x%" PRId64 " %s", layout.width,
             layout.height, layout.channels == 1 ? "grey" : "RGB");
    choose_scaling(job, wanted.dtype, &layout, &note);
    blame_pop(&blame);
    job_note(job, "%s", note.chars);
    return layout;
}

PictureSlots pictures_plan(const Job *job, const Port *input) {
    PictureSlots slots = {.layout = pictures_layout(job, input)};
    Tensor wanted = type_resolve(&input->node->type, NULL);
    bool batched = wanted.rank == 4;
    if (batched && expr_low(extent_of(input->node, 0)) <= 1)
        wanted.shape[0] = 1;
    slots.tensor = tensor_create(job->arena, wanted.dtype, wanted.rank, wanted.shape);
    slots.batch = batched ? wanted.shape[0] : 1;
    if (slots.batch > 1)
        job_note(job, "the model takes %" PRId64 " pictures at a time; copies fill any gap",
                 slots.batch);
    return slots;
}

void pictures_fill(Arena *arena, Picture picture, const PictureLayout *layout, Tensor *tensor,
                   int64_t first, int64_t end) {
    picture_store(arena, picture, layout, tensor, first);
    int64_t bytes =
        layout->width * layout->height * layout->channels * dtype_info[tensor->dtype].bytes;
    char *slots = tensor->data;
    for (int64_t slot = first + 1; slot < end; slot++)
        memcpy(slots + slot * bytes, slots + first * bytes, (size_t)bytes);
}
