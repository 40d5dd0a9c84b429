/* The file of weights, which bundle.h describes. Each is stored once, as the model has it, unless
 * only what is prepacked from it is. */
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

typedef struct {
    StoredWeight place;
    int64_t bytes;
    bool is_written;
} Entry;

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

/* In place. */
static void pack_nibbles(uint8_t *codes, int64_t count) {
    for (int64_t i = 0; i < count; i += 2)
        codes[i / 2] = (uint8_t)((codes[i] & 15) | (i + 1 < count ? codes[i + 1] << 4 : 0));
}

static Entry *entry_of(Writer *writer, const Weight *weight) {
    Entry **entry = (Entry **)map_slot(&writer->stored, &weight, sizeof weight);
    if (*entry)
        return *entry;
    Arena *scratch = arena_create(writer->arena);
    Tensor values = weight_read(scratch, weight);
    int64_t bytes = tensor_bytes(&values);
    *entry = NEW(writer->arena, Entry);
    **entry = is_all_zeros(&values)   ? (Entry){{.as = STORED_ZEROS}, .bytes = 0}
              : fits_nibbles(&values) ? (Entry){{.as = STORED_NIBBLES}, .bytes = ceil_div(bytes, 2)}
                                      : (Entry){{.as = STORED_PLAIN}, .bytes = bytes};
    arena_free(scratch);
    return *entry;
}

int64_t weight_stored_bytes(Writer *writer, const Weight *weight) {
    return ceil_div(entry_of(writer, weight)->bytes, BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT;
}

static void add_padded(WeightFile *file, const void *data, int64_t bytes) {
    static const char zeros[BLOCK_ALIGNMENT];
    int64_t padding = floor_mod(-bytes, BLOCK_ALIGNMENT);
    draft_add(file->draft, data, (size_t)bytes);
    draft_add(file->draft, zeros, (size_t)padding);
    file->checksum = checksum_add(file->checksum, data, (size_t)bytes);
    file->writer->result.weight_bytes += bytes + padding;
}

static StoredWeight store_weight(WeightFile *file, const Weight *weight) {
    Writer *writer = file->writer;
    Entry *entry = entry_of(writer, weight);
    if (entry->is_written || !entry->bytes)
        return entry->place;
    Arena *scratch = arena_create(writer->arena);
    Tensor values = weight_read(scratch, weight);
    if (entry->place.as == STORED_NIBBLES)
        pack_nibbles(values.data, tensor_count(&values));
    entry->place.offset = writer->result.weight_bytes;
    entry->is_written = true;
    add_padded(file, values.data, entry->bytes);
    arena_free(scratch);
    return entry->place;
}

/* In the order in which loading reads them, and then a run. Returns the bytes that loading must
 * still prepare. */
static int64_t store_part(WeightFile *file, Part *part, Prepared prepared) {
    const Plan *plan = part->build->plan;
    int64_t left = 0;
    FOR_EACH (buffer, plan->transient)
        if ((*buffer)->weight && !part->is_ahead[(*buffer)->id])
            part->stored[(*buffer)->id] = store_weight(file, (*buffer)->weight);
    FOR_EACH (buffer, plan->kept) {
        StoredWeight *stored = &part->stored[(*buffer)->id];
        if (is_prepacked(part, *buffer)) {
            ensure(prepared);
            *stored = (StoredWeight){STORED_PLAIN, file->writer->result.weight_bytes};
            add_padded(file, prepared[(*buffer)->id], buffer_bytes(*buffer, NULL));
        } else if ((*buffer)->weight) {
            *stored = store_weight(file, (*buffer)->weight);
        }
        if (stored->as != STORED_PLAIN && stored->as != STORED_ZEROS)
            left += buffer_bytes(*buffer, NULL);
    }
    FOR_EACH (buffer, plan->state)
        if ((*buffer)->weight)
            part->stored[(*buffer)->id] = store_weight(file, (*buffer)->weight);
    return left;
}

static void store_variant(WeightFile *file, int variant) {
    Writer *writer = file->writer;
    Arena *scratch = arena_create(writer->arena);
    const Prepared *prepared =
        variant_prepacks(writer, variant) ? prepack_variant(scratch, writer, variant) : NULL;
    LoadWork work = {.is_forced = !writer_part(writer, variant, 0)->can_prepack};
    for (int method = 0; method < writer->methods->each.count; method++)
        work.bytes += store_part(file, writer_part(writer, variant, method),
                                 prepared ? prepared[method] : NULL);
    PUSH(writer->arena, writer->result.loads, work);
    arena_free(scratch);
}

static void fill_weights(Arena *scratch, Draft *draft, void *context) {
    (void)scratch;
    Writer *writer = context;
    WeightFile file = {writer, draft, 0};
    for (int variant = 0; variant < writer->result.variants.count; variant++)
        store_variant(&file, variant);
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
