#include "train/checkpoint.h"

#include "base/checksum.h"
#include "base/limits.h"
#include "data/format.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Raise it when the state's entries, the order of samples or their augmentation change. */
enum { VERSION = 2 };

static const char VERSION_KEY[] = "taper_checkpoint", CHECKSUM_KEY[] = "checksum";
static const char ROSTER_NAME[] = "data/pictures";

/* What a run had whose checkpoint lacks these, as those of release 0.1.0 do. */
static const Property optional_settings[] = {
    {"centre_crop", "1"}, {"state", "carry"}, {"is_finished", "0"}};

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
                      PropertyList properties, const Tensor *roster) {
    trainer_require_finite(trainer);
    Arena *scratch = arena_create(arena);
    Checkpoint checkpoint = {.path = path};
    int count;
    const StateEntry *state = trainer_state(trainer, &count);
    for (int i = 0; i < count; i++)
        PUSH(scratch, checkpoint.tensors, (NamedTensor){state[i].name, state[i].tensor});
    if (roster)
        PUSH(scratch, checkpoint.tensors, (NamedTensor){ROSTER_NAME, *roster});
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

Checkpoint checkpoint_read(Arena *arena, const char *path) {
    Bytes bytes = file_read(arena, path);
    Checkpoint checkpoint = {.path = path};
    Blame blame;
    blame_push(&blame, NULL, path);
    if (format_of(bytes) == FORMAT_SAFETENSORS)
        checkpoint.tensors = safetensors_parse_all(arena, bytes, &checkpoint.properties);
    const char *version = find_text(&checkpoint, VERSION_KEY);
    if (!version)
        reject("it is not a checkpoint of taper's");
    if (!string_equal(version, string_format(arena, "%d", VERSION)))
        unsupported(
            "it has version %.20s of the checkpoint format, and this taper reads version %d",
            version, VERSION);
    blame_pop(&blame);
    if (checkpoint_count(&checkpoint, CHECKSUM_KEY) != checkpoint_checksum(&checkpoint))
        reject("%s: the checkpoint is damaged: its checksum is wrong", path);
    for (int i = 0; i < COUNT_OF(optional_settings); i++)
        if (!find_text(&checkpoint, optional_settings[i].key))
            PUSH(arena, checkpoint.properties, optional_settings[i]);
    FOR_EACH (named, checkpoint.tensors)
        if (string_equal(named->name, ROSTER_NAME))
            checkpoint.roster = &named->tensor;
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
        if (string_equal(setting->key, "data"))
            reject("%s: the checkpoint was trained on other data", checkpoint->path);
        reject("%s: the checkpoint was trained with %s '%.300s', and this run has '%.300s'",
               checkpoint->path, setting->key, stored, setting->value);
    }
}

void checkpoint_restore(Arena *arena, const Checkpoint *checkpoint, Trainer *trainer) {
    Arena *scratch = arena_create(arena);
    Map stored = map_start(scratch);
    FOR_EACH (named, checkpoint->tensors)
        map_put(&stored, named->name, &named->tensor);
    int count, absent = 0;
    const StateEntry *state = trainer_state(trainer, &count);
    for (int i = 0; i < count; i++) {
        const Tensor *tensor = map_get(&stored, state[i].name);
        if (!tensor && state[i].is_optional) {
            absent++;
            continue;
        }
        const char *wanted = tensor_describe(scratch, &state[i].tensor);
        if (!tensor || !string_equal(tensor_describe(scratch, tensor), wanted))
            reject("%s: the checkpoint has no %s for '%.300s'", checkpoint->path, wanted,
                   state[i].name);
    }
    if (checkpoint->tensors.count != count - absent + (checkpoint->roster != NULL))
        reject("%s: the checkpoint has %d tensors, and this run's state has %d", checkpoint->path,
               checkpoint->tensors.count, count);
    for (int i = 0; i < count; i++) {
        const Tensor *tensor = map_get(&stored, state[i].name);
        if (tensor)
            memcpy(state[i].tensor.data, tensor->data, (size_t)tensor_bytes(tensor));
    }
    arena_free(scratch);
}
