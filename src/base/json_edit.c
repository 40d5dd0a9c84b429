#include "base/json_edit.h"

#include "base/json_value.h"
#include "base/text.h"

#include <math.h>
#include <string.h>

Json *json_of_bool(Arena *arena, bool value) {
    Json *json = json_create(arena, JSON_BOOL);
    json->integer = value;
    return json;
}

Json *json_of_integer(Arena *arena, int64_t value) {
    Json *json = json_create(arena, JSON_INTEGER);
    json->integer = value;
    json->real = (double)value;
    return json;
}

Json *json_of_real(Arena *arena, double value) {
    if (!isfinite(value))
        return json_of_text(arena, isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity");
    Text text = text_start(arena);
    text_add_real(&text, value);
    if (!strpbrk(text.chars, ".e")) /* Python would read an int */
        text_add(&text, ".0");
    Json *json = json_create(arena, JSON_REAL);
    json->real = value;
    json->text = text.chars;
    return json;
}

Json *json_of_text(Arena *arena, const char *value) {
    Json *json = json_create(arena, JSON_TEXT);
    json->text = string_copy(arena, value);
    return json;
}

Json *json_empty_array(Arena *arena) {
    return json_create(arena, JSON_ARRAY);
}

Json *json_empty_object(Arena *arena) {
    return json_create(arena, JSON_OBJECT);
}

Json *json_pair(Arena *arena, const char *key, Json *value) {
    Json *object = json_empty_object(arena);
    json_set(object, key, value);
    return object;
}

Json *json_copy(Arena *arena, Json *json) {
    if (!json)
        return NULL;
    Json *copy = json_create(arena, json->kind);
    if (json_is_array(json) || json_is_object(json)) {
        FOR_EACH (entry, json->entries)
            if (entry->key)
                json_set(copy, entry->key, json_copy(arena, entry->value));
            else if (json_is_array(json))
                json_append(copy, json_copy(arena, entry->value));
    } else {
        copy->integer = json->integer;
        copy->real = json->real;
        copy->text = json->text ? string_copy(arena, json->text) : NULL;
    }
    return copy;
}

void json_set(Json *object, const char *key, Json *value) {
    json_expect(object, JSON_OBJECT);
    json_put(object, string_copy(object->arena, key), value);
}

void json_set_item(Json *array, int index, Json *value) {
    json_item(array, index);
    array->entries.items[index].value = value;
}

void json_remove(Json *object, const char *key) {
    JsonEntry *entry = json_is_object(object) ? json_entry(object, key) : NULL;
    if (entry)
        *entry = (JsonEntry){0};
}

void json_append(Json *array, Json *value) {
    json_expect(array, JSON_ARRAY);
    PUSH(array->arena, array->entries, (JsonEntry){NULL, value});
}

void json_walk(Json *json, bool (*visit)(void *, Json *), void *context) {
    if (json_is_array(json) || (json_is_object(json) && visit(context, json)))
        for (int i = 0; i < json->entries.count; i++)
            json_walk(json->entries.items[i].value, visit, context);
}
