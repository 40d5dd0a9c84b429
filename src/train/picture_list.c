#include "train/picture_list.h"

#include "base/checksum.h"
#include "base/integer.h"
#include "base/text.h"
#include "data/picture_file.h"

#include <inttypes.h>
#include <string.h>

/* More than one picture in so many is missing for another reason than damage. */
enum { DELETED_AT_MOST_ONE_IN = 10, FAULTS_LISTED = 8 };

typedef struct {
    uint32_t identity; /* a checksum of its class and its name */
    uint32_t bytes;    /* 0 until it has been trained on, so that it may be mended */
} Entry;

static uint32_t identity_of(const Dataset *dataset, int64_t sample) {
    const char *name = dataset->pictures[sample].path + strlen(dataset->path);
    name += strspn(name, "/");
    const int64_t *labels = dataset_labels(dataset)->array->tensor.data;
    return checksum_add(checksum_add(0, &labels[sample], sizeof *labels), name, strlen(name));
}

/* Which samples the batches from `first` up to `end` read, or more. */
static bool *samples_in(Arena *arena, const Sampling *sampling, int64_t first, int64_t end) {
    bool *marks = NEW_ARRAY(arena, bool, sampling->dataset->count);
    if (end - first > sampling_batches_per_epoch(sampling))
        return memset(marks, true, (size_t)sampling->dataset->count);
    for (int64_t number = first; number < end; number++)
        for (int64_t row = 0; row < sampling_rows(sampling, number); row++)
            marks[sampling_sample(sampling, number, row)] = true;
    return marks;
}

Tensor picture_list_make(Arena *arena, const Sampling *sampling, int64_t batches) {
    const Dataset *dataset = sampling->dataset;
    if (!dataset->pictures)
        return (Tensor){0};
    const bool *seen =
        samples_in(arena, sampling, 0, min_int(batches, sampling_batches_per_epoch(sampling)));
    Tensor picture_list = tensor_create(arena, I32, 2, (int64_t[]){dataset->count, 2});
    Entry *entries = picture_list.data;
    for (int64_t i = 0; i < dataset->count; i++)
        entries[i] =
            (Entry){identity_of(dataset, i), seen[i] ? (uint32_t)dataset->pictures[i].bytes : 0};
    return picture_list;
}

int64_t picture_list_count_deleted(const Tensor *picture_list, const Dataset *dataset) {
    if (!picture_list || !dataset->pictures || picture_list->dtype != I32 ||
        picture_list->rank != 2 || picture_list->shape[1] != 2)
        return 0;
    const Entry *entries = picture_list->data;
    int64_t listed = picture_list->shape[0], kept = 0;
    for (const Entry *entry = entries; entry < entries + listed && kept < dataset->count; entry++)
        kept += entry->identity == identity_of(dataset, kept) &&
                (!entry->bytes || entry->bytes == (uint32_t)dataset->pictures[kept].bytes);
    bool few = listed - kept <= ceil_div(listed, DELETED_AT_MOST_ONE_IN);
    return kept == dataset->count && few ? listed - kept : 0;
}

typedef struct {
    Arena *arena;
    const char *path;
} Check;

static void check_picture(void *argument) {
    const Check *check = argument;
    picture_file_check(check->arena, check->path);
}

void picture_list_check(Arena *arena, const Sampling *sampling, int64_t first, int64_t end) {
    const Dataset *dataset = sampling->dataset;
    if (!dataset->pictures)
        return;
    Arena *scratch = arena_create(arena);
    const bool *needed = samples_in(scratch, sampling, first, end);
    Text faults = text_start(scratch);
    int64_t count = 0;
    for (int64_t i = 0; i < dataset->count; i++) {
        if (!needed[i])
            continue;
        Check check = {arena_create(scratch), dataset->pictures[i].path};
        Error error;
        if (!accepts(check_picture, &check, &error) && count++ < FAULTS_LISTED)
            text_add(&faults, "\n%.400s", error_cause(&error));
        arena_free(check.arena);
    }
    if (count)
        reject("%s has %" PRId64 " damaged picture%s, to be replaced or deleted:%s%s",
               dataset->path, count, count == 1 ? "" : "s", faults.chars,
               count > FAULTS_LISTED ? "\n..." : "");
    arena_free(scratch);
}
