#include "base/json.h"

#include "base/json_edit.h"
#include "base/json_value.h"
#include "base/text.h"

#include <math.h>

#define malformed(...) reject("the file is damaged: " __VA_ARGS__)

enum { FEW_MEMBERS = 12 }; /* are quicker to search than to hash */

Json *json_create(Arena *arena, JsonKind kind) {
    Json *json = NEW(arena, Json);
    json->arena = arena;
    json->kind = kind;
    return json;
}

static bool is_kind(const Json *json, JsonKind kind) {
    return json && json->kind == kind;
}

Json *json_expect(Json *json, JsonKind kind) {
    static const char *const names[] = {"true or false", "an integer", "a number",
                                        "a string",      "an array",   "an object"};
    if (!is_kind(json, kind))
        malformed("its JSON has %.60s in place of %s", json_show(json), names[kind]);
    return json;
}

JsonEntry *json_entry(const Json *object, const char *key) {
    if (object->places) {
        uintptr_t place = (uintptr_t)map_get(object->places, key);
        JsonEntry *entry = place ? &object->entries.items[place - 1] : NULL;
        return entry && entry->key ? entry : NULL;
    }
    FOR_EACH (entry, object->entries)
        if (entry->key && string_equal(entry->key, key))
            return entry;
    return NULL;
}

void json_put(Json *object, const char *key, Json *value) {
    JsonEntry *entry = json_entry(object, key);
    if (entry) {
        entry->value = value;
        return;
    }
    PUSH(object->arena, object->entries, (JsonEntry){key, value});
    int unplaced = object->entries.count - 1;
    if (!object->places && object->entries.count > FEW_MEMBERS) {
        object->places = NEW(object->arena, Map);
        *object->places = map_start(object->arena);
        unplaced = 0;
    }
    for (int i = unplaced; object->places && i < object->entries.count; i++)
        if (object->entries.items[i].key) // NOLINTNEXTLINE(performance-no-int-to-ptr)
            map_put(object->places, object->entries.items[i].key, (void *)((uintptr_t)i + 1));
}

Json *json_find(Json *object, const char *key) {
    const JsonEntry *entry = object ? json_entry(json_expect(object, JSON_OBJECT), key) : NULL;
    return entry ? entry->value : NULL;
}

Json *json_field(Json *object, const char *key) {
    Json *value = json_find(object, key);
    if (!value)
        malformed("its JSON lacks '%.200s'", key);
    return value;
}

static int member_count(const Json *object) {
    int count = 0;
    FOR_EACH (entry, object->entries)
        count += entry->key != NULL;
    return count;
}

Json *json_union(Json *object, const char **tag) {
    if (member_count(json_expect(object, JSON_OBJECT)) != 1)
        malformed("its JSON has %.60s in place of an object with one key", json_show(object));
    const JsonEntry *only = object->entries.items;
    while (!only->key)
        only++;
    *tag = only->key;
    return only->value;
}

void json_each(Json *object, void (*visit)(void *, const char *, Json *), void *context) {
    for (int i = 0; i < json_expect(object, JSON_OBJECT)->entries.count; i++)
        if (object->entries.items[i].key)
            visit(context, object->entries.items[i].key, object->entries.items[i].value);
}

int json_count(Json *array) {
    return json_expect(array, JSON_ARRAY)->entries.count;
}

Json *json_item(Json *array, int index) {
    if (index < 0 || index >= json_count(array))
        malformed("a list in its JSON is too short");
    return array->entries.items[index].value;
}

int64_t json_integer(Json *json) {
    bool is_bool = is_kind(json, JSON_BOOL); /* Python's bool is an int */
    return json_expect(json, is_bool ? JSON_BOOL : JSON_INTEGER)->integer;
}

double json_real(Json *json) {
    const char *word = json_is_text(json) ? json_text(json) : "";
    if (string_equal(word, "Infinity"))
        return INFINITY;
    if (string_equal(word, "-Infinity"))
        return -INFINITY;
    if (string_equal(word, "NaN"))
        return NAN;
    return json_expect(json, json_is_integer(json) ? JSON_INTEGER : JSON_REAL)->real;
}

bool json_truth(Json *json) {
    return json_expect(json, JSON_BOOL)->integer;
}

const char *json_text(Json *json) {
    return json_expect(json, JSON_TEXT)->text;
}

const char *json_text_at(Json *object, const char *key) {
    return json_text(json_field(object, key));
}

bool json_is_integer(const Json *json) {
    return is_kind(json, JSON_INTEGER);
}

bool json_is_text(const Json *json) {
    return is_kind(json, JSON_TEXT);
}

bool json_is_array(const Json *json) {
    return is_kind(json, JSON_ARRAY);
}

bool json_is_object(const Json *json) {
    return is_kind(json, JSON_OBJECT);
}

const char *json_show(Json *json) {
    return !json ? "null" : json_is_text(json) ? json->text : json_print(json).data;
}

static bool same_entries(const Json *a, const Json *b) {
    if (json_is_array(a) ? a->entries.count != b->entries.count
                         : member_count(a) != member_count(b))
        return false;
    for (int i = 0; i < a->entries.count; i++) {
        const JsonEntry *own = &a->entries.items[i];
        if (json_is_object(a) && !own->key)
            continue;
        const JsonEntry *other = own->key ? json_entry(b, own->key) : &b->entries.items[i];
        if (!other || !json_same(own->value, other->value))
            return false;
    }
    return true;
}

bool json_same(Json *a, Json *b) {
    if (a == b || !a || !b || a->kind != b->kind)
        return a == b;
    switch (a->kind) {
    case JSON_TEXT: return string_equal(a->text, b->text);
    case JSON_ARRAY:
    case JSON_OBJECT: return same_entries(a, b);
    default: return a->integer == b->integer && a->real == b->real;
    }
}
