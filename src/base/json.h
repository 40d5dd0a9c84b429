/* Checked access to a file's JSON: whatever is absent or of the wrong type is rejected.
 * NULL is JSON's null. */
#ifndef TAPER_BASE_JSON_H
#define TAPER_BASE_JSON_H

#include "base/arena.h"
#include "base/error.h"

typedef struct Json Json;

/* The tree lives until `arena` is freed. NULL if the text is not JSON. Like Python, this takes NaN
 * and Infinity for numbers, and the last of two members with one key. */
Json *json_try_parse(Arena *arena, const char *text, size_t size);

/* NULL if the key is absent or its value is null, or if `object` is NULL. */
Json *json_find(Json *object, const char *key);
Json *json_field(Json *object, const char *key);
/* A union is an object with one key. Sets *tag to the key and returns its value. */
Json *json_union(Json *object, const char **tag);
/* Calls visit(context, key, value) for each member, in the file's order. */
void json_each(Json *object, void (*visit)(void *, const char *, Json *), void *context);

int json_count(Json *array);
Json *json_item(Json *array, int index);

int64_t json_integer(Json *json); /* the nearest, if it does not fit */
double json_real(Json *json);     /* also "Infinity", "-Infinity" and "NaN" as strings */
bool json_truth(Json *json);
const char *json_text(Json *json);
const char *json_text_at(Json *object, const char *key);

bool json_is_integer(const Json *json);
bool json_is_text(const Json *json);
bool json_is_array(const Json *json);
bool json_is_object(const Json *json);
/* Any value as JSON text, or a string as itself. */
const char *json_show(Json *json);
bool json_same(Json *a, Json *b);

#endif
