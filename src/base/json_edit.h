/* Makes and changes JSON. A value lives until its arena is freed, so that must outlast whatever
 * holds it. One value may be held in several places. */
#ifndef TAPER_BASE_JSON_EDIT_H
#define TAPER_BASE_JSON_EDIT_H

#include "base/bytes.h"
#include "base/json.h"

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

void json_set(Json *object, const char *key, Json *value);
void json_set_item(Json *array, int index, Json *value);
void json_remove(Json *object, const char *key);
void json_append(Json *array, Json *value);

/* Calls visit(context, object) for each object at any depth, outermost first, and goes into those
 * for which it returns true. */
void json_walk(Json *json, bool (*visit)(void *, Json *), void *context);

/* Without spaces. The text lasts as long as the value, which is not null. */
Bytes json_print(Json *json);

#endif
