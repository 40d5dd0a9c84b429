#include "fuzz.h"

#include "base/json_edit.h"
#include "base/json_value.h"
#include "support/support.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <zip.h>

/* Near the old value, or near where some width of integer ends. */
static int64_t odd_integer(int64_t old, uint64_t *random) {
    static const int bits[] = {7, 8, 15, 16, 24, 31, 32, 40, 47, 48, 53, 62, 63, 63};
    uint64_t step = (uint64_t)random_int(random, -2, 2);
    uint64_t edge = (uint64_t)1 << bits[random_int(random, 0, COUNT_OF(bits) - 1)];
    switch (random_int(random, 0, 7)) {
    case 0: return (int64_t)(edge + step);
    case 1: return (int64_t)(step - edge);
    case 2:
    case 3: return (int64_t)((uint64_t)old + step);
    case 4: return random_int(random, 0, 70);
    default: return random_int(random, -2, 5);
    }
}

Bytes mutate_numbers(Arena *arena, Bytes input, uint64_t *random) {
    const char *end = input.data + input.size;
    const char *at = input.data + random_int(random, 0, (int64_t)input.size);
    while (at < end &&
           (!isdigit((unsigned char)*at) || at == input.data || !strchr(" [=(", at[-1])))
        at++;
    if (at == end)
        return (Bytes){0};
    char *rest;
    int64_t old = strtoll(at, &rest, 10);
    Text text = text_start(arena);
    text_add_bytes(&text, input.data, (size_t)(at - input.data));
    text_add(&text, "%" PRId64, odd_integer(old, random));
    text_add_bytes(&text, rest, (size_t)(end - rest));
    return (Bytes){text.chars, text.length};
}

static Bytes mutate_blindly(Arena *arena, Bytes input, Blind *blind) {
    size_t capacity = input.size + 64;
    char *data = memcpy(arena_alloc(arena, capacity + 1, 1), input.data, input.size);
    size_t size = blind((uint8_t *)data, input.size, capacity);
    data[size] = '\0';
    return (Bytes){data, size};
}

typedef struct {
    Json *parent;
    JsonEntry *entry;
    const char *key; /* its own, or that of the array that holds it */
} Place;

typedef LIST(Place) Places;

/* A call's arguments are listed several times, since most faults lie behind them. */
static void list_places(Arena *arena, Places *places, Json *json, const char *key, int copies) {
    if (!json_is_array(json) && !json_is_object(json))
        return;
    FOR_EACH (entry, json->entries) {
        const char *own = entry->key ? entry->key : key;
        for (int i = 0; i < copies; i++)
            PUSH(arena, *places, (Place){json, entry, own});
        list_places(arena, places, entry->value, own, string_equal(own, "arg") ? 8 : copies);
    }
}

static const Place *any_place(const Places *places, uint64_t *random) {
    return &places->items[random_int(random, 0, places->count - 1)];
}

/* A copy of some value, under the same key if one is found soon. */
static Json *relative_of(Arena *arena, const Places *places, const Place *place, uint64_t *random) {
    const Place *other = any_place(places, random);
    for (int i = 0; i < 200 && (!string_equal(other->key, place->key) ||
                                !other->entry->key != !place->entry->key);
         i++)
        other = any_place(places, random);
    return json_copy(arena, other->entry->value);
}

static Json *odd_argument(Arena *arena, uint64_t *random) {
    static const char *const texts[] = {"{\"as_none\":true}",
                                        "{\"as_int\":0}",
                                        "{\"as_int\":-1}",
                                        "{\"as_ints\":[]}",
                                        "{\"as_ints\":[0,0]}",
                                        "{\"as_tensors\":[]}",
                                        "{\"as_bool\":true}",
                                        "{\"as_float\":1e300}",
                                        "{\"as_float\":NaN}",
                                        "{\"as_string\":\"\"}",
                                        "{\"as_optional_tensors\":[{\"as_none\":true}]}",
                                        "{\"as_floats\":[-1.0,0.0]}",
                                        "{\"as_scalar_type\":12}"};
    const char *text = texts[random_int(random, 0, COUNT_OF(texts) - 1)];
    return json_try_parse(arena, text, strlen(text));
}

static void change_array(Arena *arena, Json *array, uint64_t *random) {
    ensure(array && array->entries.items);
    JsonEntry *item = &array->entries.items[random_int(random, 0, json_count(array) - 1)];
    if (random_int(random, 0, 1))
        json_append(array, json_copy(arena, item->value));
    else
        *item = array->entries.items[--array->entries.count];
}

Bytes mutate_json(Arena *arena, Bytes input, uint64_t *random, Blind *blind) {
    Json *root = json_try_parse(arena, input.data, input.size);
    Places places = {0};
    list_places(arena, &places, root, "", 1);
    if (!places.count)
        return (Bytes){0};
    const Place *place = any_place(&places, random);
    for (int i = 0; i < 2 && !json_is_integer(place->entry->value); i++)
        place = any_place(&places, random);
    Json **value = &place->entry->value;
    int64_t choice = random_int(random, 0, 9);
    if (json_is_integer(*value) && choice)
        *value = json_of_integer(arena, odd_integer(json_integer(*value), random));
    else if (*value && (*value)->kind == JSON_BOOL)
        *value = json_of_bool(arena, !json_truth(*value));
    else if (*value && (*value)->kind == JSON_REAL)
        *value = json_of_real(arena, (double)odd_integer(1, random) / (choice % 2 ? 1 : 64));
    else if (json_is_text(*value) && choice < 3)
        *value = json_of_text(
            arena, mutate_blindly(
                       arena, (Bytes){(char *)json_text(*value), strlen(json_text(*value))}, blind)
                       .data);
    else if (json_is_array(*value) && json_count(*value) && choice)
        change_array(arena, *value, random);
    else if (string_equal(place->key, "arg") && choice < 6)
        *value = odd_argument(arena, random);
    else if (!choice && place->entry->key)
        json_remove(place->parent, place->key);
    else
        *value = relative_of(arena, &places, place, random);
    return json_print(root);
}

static Bytes read_member(Arena *arena, zip_t *zip, zip_uint64_t index) {
    enum { MOST_BYTES = 1 << 18 };
    Bytes bytes = {arena_alloc(arena, MOST_BYTES + 1, 1), 0};
    zip_file_t *file = zip_fopen_index(zip, index, 0);
    zip_int64_t count = file ? zip_fread(file, bytes.data, MOST_BYTES) : 0;
    if (file)
        zip_fclose(file);
    bytes.size = count > 0 ? (size_t)count : 0;
    return bytes;
}

/* Changes one member, under a checksum that is right. */
static bool replace_member(Arena *arena, zip_t *zip, uint64_t *random, Blind *blind) {
    if (zip_get_num_entries(zip, 0) < 1)
        return false;
    zip_uint64_t index = 0;
    Bytes old = {0};
    for (int i = 0; i < 4 && old.size < 100; i++) {
        index = (zip_uint64_t)random_int(random, 0, zip_get_num_entries(zip, 0) - 1);
        old = read_member(arena, zip, index);
    }
    Bytes changed = (old.data[0] == 'P' ? mutate_zip : mutate_json)(arena, old, random, blind);
    if (!changed.data)
        changed = mutate_blindly(arena, old, blind);
    zip_source_t *source = zip_source_buffer(zip, changed.data, changed.size, 0);
    if (zip_file_replace(zip, index, source, 0) != 0) {
        zip_source_free(source);
        return false;
    }
    int method = random_int(random, 0, 7) ? ZIP_CM_STORE : ZIP_CM_DEFLATE;
    return zip_set_file_compression(zip, index, method, 0) == 0 && zip_close(zip) == 0;
}

Bytes mutate_zip(Arena *arena, Bytes input, uint64_t *random, Blind *blind) {
    Bytes result = {0};
    void *owned = malloc(input.size); /* libzip frees what it writes over */
    ensure(owned);
    // NOLINTBEGIN(clang-analyzer-unix.Malloc)
    zip_source_t *source =
        zip_source_buffer_create(memcpy(owned, input.data, input.size), input.size, 1, NULL);
    zip_t *zip = zip_open_from_source(source, 0, NULL);
    // NOLINTEND(clang-analyzer-unix.Malloc)
    zip_stat_t status;
    if (zip)
        zip_source_keep(source);
    if (zip && !replace_member(arena, zip, random, blind)) {
        zip_discard(zip);
    } else if (zip && zip_source_stat(source, &status) == 0 && zip_source_open(source) == 0) {
        result = (Bytes){arena_alloc(arena, status.size + 1, 1), status.size};
        zip_source_read(source, result.data, result.size);
        zip_source_close(source);
    }
    zip_source_free(source);
    return result;
}
