/* Makes and changes JSON. A new value lives until its arena is freed, and for as long after as an
 * object or array holds it. One value may be held in several places. NULL is JSON's null. */
#ifndef TAPER_PT2_JSON_EDIT_H
#define TAPER_PT2_JSON_EDIT_H

#include "base/file.h"
#include "pt2/json.h"

Json *json_of_bool(Arena *arena, bool value);
Json *json_of_integer(Arena *arena, int64_t value);
Json *json_of_real(Arena *arena, double value); /* a string if it is not finite, as torch has it */
Json *json_of_text(Arena *arena, const char *value);
Json *json_empty_array(Arena *arena);
Json *json_empty_object(Arena *arena);
/* {key: value} */
Json *json_pair(Arena *arena, const char *key, Json *value);
/* A copy that shares nothing. */
Json *json_copy(Arena *arena, Json *json);

/* What these replace or remove is gone at once, unless something else holds it. */
void json_set(Json *object, const char *key, Json *value);
void json_set_item(Json *array, int index, Json *value);
void json_remove(Json *object, const char *key);
void json_append(Json *array, Json *value);

/* Calls visit(context, object) for each object at any depth, outermost first, and goes into those
 * for which it returns true. */
void json_walk(Json *json, bool (*visit)(void *, Json *), void *context);

/* The text lasts until the value is freed or printed again. */
Bytes json_print(Json *json);

#endif
