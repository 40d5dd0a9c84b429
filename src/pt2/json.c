#include "pt2/json.h"

#include "base/text.h"

#include <json.h>
#include <limits.h>
#include <math.h>

/* A subgraph lies eight levels below its parent. The limit also bounds our own recursion. */
enum { MAX_DEPTH = 200 };

static void release(void *json) {
    json_object_put(json);
}

Json *json_try_parse(Arena *arena, const char *text, size_t size) {
    if (size >= INT_MAX)
        return NULL;
    json_tokener *tokener = json_tokener_new_ex(MAX_DEPTH);
    if (!tokener)
        fail_with(ERROR_MEMORY, "out of memory");
    Json *json = json_tokener_parse_ex(tokener, text, (int)size);
    json_tokener_free(tokener);
    if (json)
        arena_defer(arena, release, json);
    return json;
}

static Json *expect(Json *json, json_type type) {
    if (!json_object_is_type(json, type))
        damaged("its JSON has %.60s in place of a value of type %s", json_show(json),
                json_type_to_name(type));
    return json;
}

Json *json_find(Json *object, const char *key) {
    Json *value = NULL;
    if (object)
        json_object_object_get_ex(expect(object, json_type_object), key, &value);
    return value;
}

Json *json_field(Json *object, const char *key) {
    Json *value = json_find(object, key);
    if (!value)
        damaged("its JSON lacks '%.200s'", key);
    return value;
}

Json *json_union(Json *object, const char **tag) {
    if (json_object_object_length(expect(object, json_type_object)) != 1)
        damaged("its JSON has %.60s in place of an object with one key", json_show(object));
    struct json_object_iterator first = json_object_iter_begin(object);
    *tag = json_object_iter_peek_name(&first);
    return json_object_iter_peek_value(&first);
}

void json_each(Json *object, void (*visit)(void *, const char *, Json *), void *context) {
    struct json_object_iterator at = json_object_iter_begin(expect(object, json_type_object));
    struct json_object_iterator end = json_object_iter_end(object);
    for (; !json_object_iter_equal(&at, &end); json_object_iter_next(&at))
        visit(context, json_object_iter_peek_name(&at), json_object_iter_peek_value(&at));
}

int json_count(Json *array) {
    return (int)json_object_array_length(expect(array, json_type_array));
}

Json *json_item(Json *array, int index) {
    if (index >= json_count(array))
        damaged("a list in its JSON is too short");
    return json_object_array_get_idx(array, (size_t)index);
}

int64_t json_integer(Json *json) {
    if (json_object_is_type(json, json_type_boolean)) /* Python's bool is an int */
        return json_truth(json);
    return json_object_get_int64(expect(json, json_type_int));
}

double json_real(Json *json) {
    const char *word = json_is_text(json) ? json_text(json) : "";
    if (string_equal(word, "Infinity"))
        return INFINITY;
    if (string_equal(word, "-Infinity"))
        return -INFINITY;
    if (string_equal(word, "NaN"))
        return NAN;
    if (json_object_is_type(json, json_type_int))
        return (double)json_integer(json);
    return json_object_get_double(expect(json, json_type_double));
}

bool json_truth(Json *json) {
    return json_object_get_boolean(expect(json, json_type_boolean));
}

const char *json_text(Json *json) {
    return json_object_get_string(expect(json, json_type_string));
}

const char *json_text_at(Json *object, const char *key) {
    return json_text(json_field(object, key));
}

bool json_is_text(Json *json) {
    return json_object_is_type(json, json_type_string);
}

bool json_is_array(Json *json) {
    return json_object_is_type(json, json_type_array);
}

const char *json_show(Json *json) {
    const char *text = json_object_get_string(json);
    return text ? text : "null";
}

bool json_same(Json *a, Json *b) {
    return json_object_equal(a, b);
}
