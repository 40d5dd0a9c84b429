#include "pt2/json_edit.h"

#include "base/text.h"

#include <json.h>
#include <math.h>
#include <string.h>

static void require_memory(bool has_it) {
    if (!has_it)
        fail_with(ERROR_MEMORY, "out of memory");
}

static void release(void *json) {
    json_object_put(json);
}

static Json *owned(Arena *arena, Json *json) {
    require_memory(json);
    arena_defer(arena, release, json);
    return json;
}

Json *json_of_bool(Arena *arena, bool value) {
    return owned(arena, json_object_new_boolean(value));
}

Json *json_of_integer(Arena *arena, int64_t value) {
    return owned(arena, json_object_new_int64(value));
}

Json *json_of_real(Arena *arena, double value) {
    if (!isfinite(value))
        return json_of_text(arena, isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity");
    Text text = text_start(arena);
    text_add_real(&text, value);
    if (!strpbrk(text.chars, ".e")) /* Python would read an int */
        text_add(&text, ".0");
    return owned(arena, json_object_new_double_s(value, text.chars));
}

Json *json_of_text(Arena *arena, const char *value) {
    return owned(arena, json_object_new_string(value));
}

Json *json_empty_array(Arena *arena) {
    return owned(arena, json_object_new_array());
}

Json *json_empty_object(Arena *arena) {
    return owned(arena, json_object_new_object());
}

Json *json_pair(Arena *arena, const char *key, Json *value) {
    Json *object = json_empty_object(arena);
    json_set(object, key, value);
    return object;
}

Json *json_copy(Arena *arena, Json *json) {
    Json *copy = NULL;
    require_memory(json_object_deep_copy(json, &copy, NULL) == 0);
    return owned(arena, copy);
}

void json_set(Json *object, const char *key, Json *value) {
    if (!json_object_is_type(object, json_type_object))
        damaged("its JSON has %.60s in place of an object", json_show(object));
    require_memory(json_object_object_add(object, key, json_object_get(value)) == 0);
}

void json_set_item(Json *array, int index, Json *value) {
    json_item(array, index);
    require_memory(json_object_array_put_idx(array, (size_t)index, json_object_get(value)) == 0);
}

void json_remove(Json *object, const char *key) {
    if (json_object_is_type(object, json_type_object))
        json_object_object_del(object, key);
}

void json_append(Json *array, Json *value) {
    ensure(json_is_array(array));
    require_memory(json_object_array_add(array, json_object_get(value)) == 0);
}

void json_walk(Json *json, bool (*visit)(void *, Json *), void *context) {
    for (int i = 0; json_is_array(json) && i < json_count(json); i++)
        json_walk(json_item(json, i), visit, context);
    if (!json_object_is_type(json, json_type_object) || !visit(context, json))
        return;
    struct json_object_iterator at = json_object_iter_begin(json), end = json_object_iter_end(json);
    for (; !json_object_iter_equal(&at, &end); json_object_iter_next(&at))
        json_walk(json_object_iter_peek_value(&at), visit, context);
}

Bytes json_print(Json *json) {
    size_t size;
    const char *text = json_object_to_json_string_length(
        json, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE, &size);
    require_memory(text);
    return (Bytes){(char *)text, size};
}
