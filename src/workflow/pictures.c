#include "workflow/pictures.h"

#include "graph/signature.h"

#include <inttypes.h>
#include <string.h>

static bool is_channel_count(int64_t extent) {
    return extent == 1 || extent == MAX_CHANNELS;
}

static void describe_values(Text *note, const char *flag, const double *values, int count) {
    text_add(note, " %s ", flag);
    for (int c = 0; c < count; c++)
        text_add(note, "%s%g", c ? "," : "", values[c]);
}

static void note_layout(const Job *job, DType dtype, const PictureLayout *layout) {
    Preprocessing given = preprocessing(&job->options);
    Text note = text_start(job->arena);
    text_add(&note, "pictures are fitted to %" PRId64 "x%" PRId64 " %s", layout->width,
             layout->height, layout->channels == 1 ? "grey" : "RGB");
    if (layout->crop)
        text_add(&note, " with --crop %g", layout->crop);
    if (is_float(dtype)) {
        text_add(&note, ", scaled to 0..1 and normalized with%s",
                 preprocess_flag(&given) ? "" : " the model's");
        describe_values(&note, "--mean", layout->mean, layout->channels);
        describe_values(&note, "--std", layout->std, layout->channels);
    } else {
        text_add(&note, ", as pixels from 0 to 255");
    }
    job_info(job, "%s", note.chars);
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
    Preprocessing given = preprocessing(&job->options);
    preprocess_choose(&layout, wanted.dtype, &given, &job->model->metadata);
    blame_pop(&blame);
    note_layout(job, wanted.dtype, &layout);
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
