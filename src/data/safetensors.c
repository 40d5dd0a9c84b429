/* Safetensors: the length of a JSON table of tensors, that table, and their data end to end. */
#include "data/arrays.h"

#include "base/json.h"
#include "base/text.h"
#include "data/array_file.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH_BYTES = 8, MAX_TABLE_BYTES = 100000000 /* the format's own limit */ };

static const char METADATA[] = "__metadata__";

static const char *const type_names[DTYPE_COUNT] = {
    [BOOL] = "BOOL", [U8] = "U8",   [I8] = "I8",     [I16] = "I16", [I32] = "I32",
    [I64] = "I64",   [F16] = "F16", [BF16] = "BF16", [F32] = "F32", [F64] = "F64",
};

/* Where a tensor's data lies. */
typedef struct {
    int64_t begin, end;
    int tensor;
} Span;

static Json *member(Json *entry, const char *key, bool (*is_right)(const Json *),
                    const char *kind) {
    Json *value = json_is_object(entry) ? json_find(entry, key) : NULL;
    if (!is_right(value))
        reject("its '%s' is missing or is not a JSON %s", key, kind);
    return value;
}

/* Reads an array of at most `capacity` sizes, and returns their count. */
static int read_sizes(Json *entry, const char *key, int64_t *sizes, int capacity) {
    Json *array = member(entry, key, json_is_array, "array");
    if (json_count(array) > capacity)
        reject("its '%s' has more than %d entries", key, capacity);
    for (int i = 0; i < json_count(array); i++) {
        Json *item = json_item(array, i);
        sizes[i] = json_is_integer(item) ? json_integer(item) : -1;
        if (sizes[i] < 0)
            reject("its '%s' holds something other than a size", key);
    }
    return json_count(array);
}

static DType read_dtype(Arena *arena, Json *entry, bool *is_unsigned) {
    const char *name = json_text(member(entry, "dtype", json_is_text, "string"));
    *is_unsigned = name[0] == 'U' && !string_equal(name, type_names[U8]);
    const char *as_signed = *is_unsigned ? string_format(arena, "I%s", name + 1) : name;
    for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (string_equal(as_signed, type_names[dtype]))
            return dtype;
    unsupported("its dtype '%.40s' is not supported", string_printable(arena, name));
}

static int compare_spans(const void *left, const void *right) {
    const Span *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

typedef struct {
    Arena *arena, *scratch;
    StoredArrays arrays;
    LIST(Span) spans;
    PropertyList metadata;
} Table;

static void read_property(void *context, const char *key, Json *value) {
    Table *table = context;
    Arena *arena = table->arena;
    if (json_is_text(value))
        PUSH(arena, table->metadata,
             (Property){string_copy(arena, key), string_copy(arena, json_text(value))});
}

static void read_entry(void *context, const char *name, Json *entry) {
    Table *table = context;
    if (string_equal(name, METADATA)) {
        if (json_is_object(entry))
            json_each(entry, read_property, table);
        return;
    }
    Blame blame;
    blame_push(&blame, "tensor", name);
    StoredArray array = {.name = string_copy(table->arena, name)};
    array.tensor.dtype = read_dtype(table->scratch, entry, &array.is_unsigned);
    array.tensor.rank = read_sizes(entry, "shape", array.tensor.shape, MAX_RANK);
    int64_t offsets[2] = {0};
    if (read_sizes(entry, "data_offsets", offsets, 2) != 2 || offsets[0] > offsets[1])
        reject("its 'data_offsets' are not a range");
    PUSH(table->scratch, table->spans, (Span){offsets[0], offsets[1], table->arrays.count});
    PUSH(table->arena, table->arrays, array);
    blame_pop(&blame);
}

/* Where the data starts, in a file of that size which opens with those bytes. */
static int64_t data_start(const char *opening, uint64_t file_bytes) {
    uint64_t length = file_bytes < LENGTH_BYTES ? 0 : stored_number(opening, LENGTH_BYTES, false);
    if (!length || length > file_bytes - LENGTH_BYTES || length > MAX_TABLE_BYTES)
        reject("its safetensors header is damaged or cut short");
    return (int64_t)(LENGTH_BYTES + length);
}

/* `header` is the file up to its data. */
static StoredArrays locate_arrays(Arena *arena, Bytes header, int64_t file_bytes,
                                  PropertyList *metadata) {
    Arena *scratch = arena_create(arena);
    Json *root = json_try_parse(scratch, header.data + LENGTH_BYTES, header.size - LENGTH_BYTES);
    if (!json_is_object(root))
        reject("its safetensors header is not a JSON object");
    Table table = {.arena = arena, .scratch = scratch};
    json_each(root, read_entry, &table);
    *metadata = table.metadata;

    if (table.spans.count)
        qsort(table.spans.items, (size_t)table.spans.count, sizeof(Span), compare_spans);
    int64_t reached = 0, data_bytes = file_bytes - (int64_t)header.size;
    FOR_EACH (span, table.spans) {
        StoredArray *array = &table.arrays.items[span->tensor];
        Blame blame;
        blame_push(&blame, "tensor", array->name);
        if (span->end > data_bytes)
            reject("it is cut short: it ends at byte %" PRId64 " of %" PRId64, span->end,
                   data_bytes);
        if (span->begin != reached)
            reject("its data overlaps another's or leaves a gap");
        stored_check_size(scratch, &array->tensor, (uint64_t)(span->end - span->begin));
        array->offset = (int64_t)header.size + span->begin;
        reached = span->end;
        blame_pop(&blame);
    }
    if (reached != data_bytes)
        reject("it is damaged: %" PRId64 " bytes belong to no tensor", data_bytes - reached);
    arena_free(scratch);
    return table.arrays;
}

void safetensors_list(ArrayFile *file) {
    char opening[LENGTH_BYTES];
    stored_read(file->descriptor, 0, LENGTH_BYTES, opening);
    int64_t start = data_start(opening, (uint64_t)file->bytes);
    Bytes header = {NEW_ARRAY(file->arena, char, start + 1), (size_t)start};
    stored_read(file->descriptor, 0, start, header.data);
    PropertyList metadata;
    file->arrays = locate_arrays(file->arena, header, file->bytes, &metadata);
}

TensorList safetensors_parse_all(Arena *arena, Bytes bytes, PropertyList *metadata) {
    Bytes header = {bytes.data, (size_t)data_start(bytes.data, bytes.size)};
    StoredArrays arrays = locate_arrays(arena, header, (int64_t)bytes.size, metadata);
    TensorList tensors = {0};
    FOR_EACH (array, arrays) {
        Tensor *tensor = &array->tensor;
        stored_attach(arena, tensor,
                      (Bytes){bytes.data + array->offset, (size_t)tensor_bytes(tensor)}, false);
        PUSH(
            arena, tensors,
            (NamedTensor){array->name, array->is_unsigned ? array_as(arena, array, I64) : *tensor});
    }
    return tensors;
}

TensorList safetensors_parse(Arena *arena, Bytes bytes) {
    PropertyList metadata;
    return safetensors_parse_all(arena, bytes, &metadata);
}

/* A tensor to write. If it has a weight, that is read when its turn comes. */
typedef struct {
    NamedTensor named;
    const Weight *weight;
} Entry;

typedef struct {
    LIST(Entry) entries;
    PropertyList metadata;
} Contents;

static void add_key(Text *table, bool is_first, const char *key) {
    text_add(table, "%s", is_first ? "" : ",");
    text_add_quoted(table, key);
    text_add(table, ":");
}

static Text make_table(Arena *arena, const Contents *contents, const int64_t *offsets) {
    Text table = text_start(arena);
    text_add(&table, "{\"%s\":{", METADATA);
    FOR_EACH (property, contents->metadata) {
        add_key(&table, property == contents->metadata.items, property->key);
        text_add_quoted(&table, property->value);
    }
    text_add(&table, "}");
    for (int i = 0; i < contents->entries.count; i++) {
        const NamedTensor *named = &contents->entries.items[i].named;
        if (string_equal(named->name, METADATA))
            reject("safetensors keeps the name '%s' for itself", METADATA);
        add_key(&table, false, named->name);
        text_add(&table, "{\"dtype\":\"%s\",\"shape\":[", type_names[named->tensor.dtype]);
        for (int axis = 0; axis < named->tensor.rank; axis++)
            text_add(&table, "%s%" PRId64, axis ? "," : "", named->tensor.shape[axis]);
        text_add(&table, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", offsets[i],
                 offsets[i] + tensor_bytes(&named->tensor));
    }
    text_add(&table, "}");
    while (table.length % LENGTH_BYTES)
        text_add(&table, " ");
    return table;
}

static void write_contents(Arena *arena, Draft *draft, void *context) {
    const Contents *contents = context;
    /* With the widest dtypes first, every tensor is aligned though the format allows no gaps. */
    int64_t *offsets = NEW_ARRAY(arena, int64_t, contents->entries.count), reached = 0;
    LIST(const Entry *) order = {0};
    for (int width = 8; width; width /= 2) {
        FOR_EACH (entry, contents->entries) {
            if (dtype_info[entry->named.tensor.dtype].bytes != width)
                continue;
            offsets[entry - contents->entries.items] = reached;
            reached += tensor_bytes(&entry->named.tensor);
            PUSH(arena, order, entry);
        }
    }
    Text table = make_table(arena, contents, offsets);
    draft_add(draft, &(uint64_t){table.length}, LENGTH_BYTES);
    draft_add(draft, table.chars, table.length);
    FOR_EACH (entry, order) {
        Arena *scratch = arena_create(arena);
        Tensor tensor =
            (*entry)->weight ? weight_read(scratch, (*entry)->weight) : (*entry)->named.tensor;
        draft_add(draft, tensor.data, (size_t)tensor_bytes(&tensor));
        arena_free(scratch);
    }
}

void safetensors_write(Arena *arena, const char *path, TensorList tensors, PropertyList metadata) {
    Arena *scratch = arena_create(arena);
    Contents contents = {.metadata = metadata};
    FOR_EACH (named, tensors)
        PUSH(scratch, contents.entries, (Entry){*named, NULL});
    file_write_with(scratch, path, write_contents, &contents);
    arena_free(scratch);
}

void safetensors_write_state(Arena *arena, const char *path, const Model *model,
                             const Weight *const *weights) {
    Arena *scratch = arena_create(arena);
    Contents contents = {0};
    PUSH(scratch, contents.metadata, (Property){"format", "pt"}); /* transformers asks for it */
    for (int i = 0; i < model->weights.count; i++) {
        if (model->weights.items[i]->unlisted)
            continue;
        Tensor tensor = {.dtype = weights[i]->dtype, .rank = weights[i]->rank};
        memcpy(tensor.shape, weights[i]->shape, sizeof tensor.shape);
        PUSH(scratch, contents.entries,
             (Entry){{model->weights.items[i]->name, tensor}, weights[i]});
    }
    file_write_with(scratch, path, write_contents, &contents);
    arena_free(scratch);
}
