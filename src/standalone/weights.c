/* The file of weights, which bundle.h describes. Each is stored once, as the model has it. */
#include "standalone/writer.h"

#include "base/checksum.h"
#include "base/file.h"
#include "base/integer.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Code reaches its data by 32-bit offsets, and the program that is linked with it needs some. */
static const int64_t most_embedded_bytes = (int64_t)1 << 30;

typedef struct {
    Writer *writer;
    Draft *draft;
    uint32_t checksum;
} WeightFile;

static bool fits_nibbles(const Tensor *tensor) {
    const int8_t *codes = tensor->data;
    int64_t count = tensor_count(tensor), at = 0;
    while (tensor->dtype == I8 && at < count && codes[at] >= -8 && codes[at] <= 7)
        at++;
    return count && at == count;
}

static bool is_all_zeros(const Tensor *tensor) {
    const char *bytes = tensor->data;
    size_t count = (size_t)tensor_bytes(tensor);
    return count && !bytes[0] && memcmp(bytes, bytes + 1, count - 1) == 0;
}

/* In place. Returns the bytes that they take. */
static int64_t pack_nibbles(uint8_t *codes, int64_t count) {
    for (int64_t i = 0; i < count; i += 2)
        codes[i / 2] = (uint8_t)((codes[i] & 15) | (i + 1 < count ? codes[i + 1] << 4 : 0));
    return ceil_div(count, 2);
}

static void add_padded(WeightFile *file, const void *data, int64_t bytes) {
    static const char zeros[BLOCK_ALIGNMENT];
    int64_t padding = floor_mod(-bytes, BLOCK_ALIGNMENT);
    draft_add(file->draft, data, (size_t)bytes);
    draft_add(file->draft, zeros, (size_t)padding);
    file->checksum = checksum_add(file->checksum, data, (size_t)bytes);
    file->writer->result.weight_bytes += bytes + padding;
}

static void store_weight(WeightFile *file, const Weight *weight) {
    Writer *writer = file->writer;
    StoredWeight **stored = (StoredWeight **)map_slot(&writer->stored, &weight, sizeof weight);
    if (*stored)
        return;
    Arena *scratch = arena_create(writer->arena);
    Tensor values = weight_read(scratch, weight);
    StoredAs as = is_all_zeros(&values)   ? STORED_ZEROS
                  : fits_nibbles(&values) ? STORED_NIBBLES
                                          : STORED_PLAIN;
    *stored = NEW(writer->arena, StoredWeight);
    **stored = (StoredWeight){as, writer->result.weight_bytes};
    int64_t bytes = tensor_bytes(&values);
    if (as != STORED_ZEROS)
        add_padded(file, values.data,
                   as == STORED_NIBBLES ? pack_nibbles(values.data, bytes) : bytes);
    arena_free(scratch);
}

/* In the order in which loading reads them. */
static void store_weights(WeightFile *file, const Plan *plan) {
    const Buffers *lists[] = {&plan->transient, &plan->kept, &plan->state};
    for (int i = 0; i < COUNT_OF(lists); i++)
        FOR_EACH (buffer, *lists[i])
            if ((*buffer)->weight)
                store_weight(file, (*buffer)->weight);
}

static void fill_weights(Arena *scratch, Draft *draft, void *context) {
    (void)scratch;
    Writer *writer = context;
    WeightFile file = {writer, draft, 0};
    FOR_EACH (variant, writer->result.variants)
        FOR_EACH (build, *variant)
            store_weights(&file, (*build)->plan);
    char *stamp = NEW_ARRAY(writer->arena, char, STAMP_BYTES);
    snprintf(stamp, STAMP_BYTES, "taper weights 1 %08" PRIx32, file.checksum);
    writer->stamp = stamp;
    add_padded(&file, stamp, STAMP_BYTES);
}

void write_weights(Writer *writer) {
    Arena *arena = writer->arena;
    WeightPlace place = writer->options->weights;
    const char *file = string_format(arena, "%s.weights", writer->options->name);
    file_write_with(arena, writer_path(writer, file), fill_weights, writer);
    bool fits = writer->result.weight_bytes <= most_embedded_bytes;
    if (place == WEIGHTS_EMBEDDED && !fits)
        unsupported("the weights take %" PRId64 " bytes, and at most 1 GiB can be embedded; use "
                    "--weights file",
                    writer->result.weight_bytes);
    writer->result.embeds = place != WEIGHTS_FILE && fits;
    writer->weights_path = writer->result.embeds ? string_format(arena, "src/%s", file) : file;
    if (rename(writer_path(writer, file), writer_path(writer, writer->weights_path)) != 0)
        fail_with(ERROR_IO, "%s: cannot move the weights", writer->work);
}
