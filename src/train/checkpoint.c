#include "train/checkpoint.h"

#include "base/checksum.h"
#include "base/integer.h"
#include "base/limits.h"
#include "data/format.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Raise it when the state's entries, the order of samples or their augmentation change. */
enum { VERSION = 3, OLDEST_VERSION = 2 };

static const char VERSION_KEY[] = "taper_checkpoint", CHECKSUM_KEY[] = "checksum";

/* What a run had whose checkpoint, of version 2, lacks these. */
static const Property optional_settings[] = {
    {"centre_crop", "1"}, {"state", "carry"},       {"is_finished", "0"}, {"loss_module", ""},
    {"teacher", ""},      {"class_weights", ""},    {"param_groups", ""}, {"decay", "all"},
    {"drop_last", "0"},   {"keep_best", "0"},       {"best_by", ""},      {"method", "plain"},
    {"plan", ""},         {"group_size", "default"}};

static uint32_t checksum_named(const char *name, const void *bytes, size_t count) {
    return checksum_add(checksum_add(0, name, strlen(name) + 1), bytes, count);
}

uint32_t checkpoint_checksum(const Checkpoint *checkpoint) {
    uint32_t sum = 0;
    FOR_EACH (named, checkpoint->tensors)
        sum +=
            checksum_named(named->name, named->tensor.data, (size_t)tensor_bytes(&named->tensor));
    FOR_EACH (property, checkpoint->properties)
        if (!string_equal(property->key, CHECKSUM_KEY))
            sum += checksum_named(property->key, property->value, strlen(property->value));
    return sum;
}

void checkpoint_write(Arena *arena, const char *path, const Trainer *trainer,
                      PropertyList properties, TensorList extras) {
    trainer_require_finite(trainer);
    Arena *scratch = arena_create(arena);
    Checkpoint checkpoint = {.path = path};
    int count;
    const StateEntry *state = trainer_state(trainer, &count);
    for (int i = 0; i < count; i++)
        PUSH(scratch, checkpoint.tensors, (NamedTensor){state[i].name, state[i].tensor});
    FOR_EACH (extra, extras)
        PUSH(scratch, checkpoint.tensors, *extra);
    add_integer(scratch, &checkpoint.properties, VERSION_KEY, VERSION);
    FOR_EACH (property, properties)
        PUSH(scratch, checkpoint.properties, *property);
    add_integer(scratch, &checkpoint.properties, CHECKSUM_KEY, checkpoint_checksum(&checkpoint));
    safetensors_write(scratch, path, checkpoint.tensors, checkpoint.properties);
    arena_free(scratch);
}

static const char *find_text(const Checkpoint *checkpoint, const char *key) {
    FOR_EACH (property, checkpoint->properties)
        if (string_equal(property->key, key))
            return property->value;
    return NULL;
}

bool checkpoint_has(const Checkpoint *checkpoint, const char *key) {
    return find_text(checkpoint, key);
}

const Tensor *checkpoint_tensor(const Checkpoint *checkpoint, const char *name) {
    return map_get(&checkpoint->by_name, name);
}

/* A run's checkpoint of version 2 has its position in batches alone. */
static void migrate(Arena *arena, Checkpoint *checkpoint) {
    for (int i = 0; i < COUNT_OF(optional_settings); i++)
        if (!find_text(checkpoint, optional_settings[i].key))
            PUSH(arena, checkpoint->properties, optional_settings[i]);
    if (find_text(checkpoint, "steps_done"))
        return;
    int64_t batch = checkpoint_count(checkpoint, "batches_done");
    int64_t per_epoch = max_int(checkpoint_count(checkpoint, "batches_per_epoch"), 1);
    int64_t accumulate = max_int(checkpoint_count(checkpoint, "accumulate"), 1);
    add_integer(arena, &checkpoint->properties, "steps_done",
                batch / per_epoch * ceil_div(per_epoch, accumulate) +
                    batch % per_epoch / accumulate);
}

Checkpoint checkpoint_read(Arena *arena, const char *path) {
    Bytes bytes = file_read(arena, path);
    Checkpoint checkpoint = {path, .by_name = map_start(arena)};
    Blame blame;
    blame_push(&blame, NULL, path);
    if (format_of(bytes) == FORMAT_SAFETENSORS)
        checkpoint.tensors = safetensors_parse_all(arena, bytes, &checkpoint.properties);
    const char *version = find_text(&checkpoint, VERSION_KEY);
    if (!version)
        reject("it is not a checkpoint of taper's");
    for (int known = OLDEST_VERSION; known <= VERSION; known++)
        if (string_equal(version, string_format(arena, "%d", known)))
            checkpoint.version = known;
    if (!checkpoint.version)
        unsupported("it has version %.20s of the checkpoint format, and this taper reads versions "
                    "%d to %d",
                    version, OLDEST_VERSION, VERSION);
    blame_pop(&blame);
    if (checkpoint_count(&checkpoint, CHECKSUM_KEY) != checkpoint_checksum(&checkpoint))
        reject("%s: the checkpoint is damaged: its checksum is wrong", path);
    if (checkpoint.version < VERSION)
        migrate(arena, &checkpoint);
    FOR_EACH (named, checkpoint.tensors)
        map_put(&checkpoint.by_name, named->name, &named->tensor);
    return checkpoint;
}

typedef struct {
    Arena *arena;
    const char *path;
    bool is_finished;
} Inquiry;

static void inquire(void *argument) {
    Inquiry *inquiry = argument;
    Checkpoint checkpoint = checkpoint_read(inquiry->arena, inquiry->path);
    inquiry->is_finished = checkpoint_count(&checkpoint, "is_finished");
}

bool checkpoint_is_finished(Arena *arena, const char *path) {
    Inquiry inquiry = {arena_create(arena), path, false};
    Error error;
    accepts(inquire, &inquiry, &error);
    arena_free(inquiry.arena);
    return inquiry.is_finished;
}

const char *checkpoint_text(const Checkpoint *checkpoint, const char *key) {
    const char *text = find_text(checkpoint, key);
    if (!text)
        reject("%s: the checkpoint has no '%s', so another kind of run wrote it", checkpoint->path,
               key);
    return text;
}

static _Noreturn void reject_number(const Checkpoint *checkpoint, const char *key) {
    reject("%s: the checkpoint is damaged: its '%s' is not a number", checkpoint->path, key);
}

int64_t checkpoint_count(const Checkpoint *checkpoint, const char *key) {
    const char *text = checkpoint_text(checkpoint, key);
    char *end;
    errno = 0;
    int64_t count = strtoll(text, &end, 10);
    if (end == text || *end || errno || count < 0 || count > MAX_ELEMENTS)
        reject_number(checkpoint, key);
    return count;
}

double checkpoint_real(const Checkpoint *checkpoint, const char *key) {
    const char *text = checkpoint_text(checkpoint, key);
    char *end;
    double real = string_to_real(text, &end);
    if (end == text || *end)
        reject_number(checkpoint, key);
    return real;
}

void checkpoint_require(const Checkpoint *checkpoint, PropertyList settings) {
    FOR_EACH (setting, settings) {
        const char *stored = checkpoint_text(checkpoint, setting->key);
        if (string_equal(stored, setting->value))
            continue;
        if (string_equal(setting->key, "model"))
            reject("%s: the checkpoint is of another model", checkpoint->path);
        if (string_equal(setting->key, "loss_module"))
            reject("%s: the checkpoint was trained with another loss", checkpoint->path);
        if (string_equal(setting->key, "teacher"))
            reject("%s: the checkpoint was trained with %s teacher", checkpoint->path,
                   !stored[0]          ? "no"
                   : setting->value[0] ? "another"
                                       : "a");
        if (string_equal(setting->key, "data"))
            reject("%s: the checkpoint was trained on other data", checkpoint->path);
        reject("%s: the checkpoint was trained with %s '%.300s', and this run has '%.300s'",
               checkpoint->path, setting->key, stored, setting->value);
    }
}

void checkpoint_restore(Arena *arena, const Checkpoint *checkpoint, Trainer *trainer) {
    Arena *scratch = arena_create(arena);
    int count, absent = 0, extras = 0;
    FOR_EACH (named, checkpoint->tensors)
        extras += string_equal(named->name, PICTURE_LIST_NAME) ||
                  string_starts_with(named->name, BEST_PREFIX);
    const StateEntry *state = trainer_state(trainer, &count);
    for (int i = 0; i < count; i++) {
        const Tensor *tensor = checkpoint_tensor(checkpoint, state[i].name);
        if (!tensor && state[i].is_optional) {
            absent++;
            continue;
        }
        const char *wanted = tensor_describe(scratch, &state[i].tensor);
        if (!tensor || !string_equal(tensor_describe(scratch, tensor), wanted))
            reject("%s: the checkpoint has no %s for '%.300s'", checkpoint->path, wanted,
                   state[i].name);
    }
    if (checkpoint->tensors.count != count - absent + extras)
        reject("%s: the checkpoint has %d tensors, and this run's state has %d", checkpoint->path,
               checkpoint->tensors.count, count);
    for (int i = 0; i < count; i++) {
        const Tensor *tensor = checkpoint_tensor(checkpoint, state[i].name);
        if (tensor)
            memcpy(state[i].tensor.data, tensor->data, (size_t)tensor_bytes(tensor));
    }
    arena_free(scratch);
}
