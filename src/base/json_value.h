/* How a JSON value is held, for json*.c alone. */
#ifndef TAPER_BASE_JSON_VALUE_H
#define TAPER_BASE_JSON_VALUE_H

#include "base/json.h"
#include "base/map.h"

typedef enum { JSON_BOOL, JSON_INTEGER, JSON_REAL, JSON_TEXT, JSON_ARRAY, JSON_OBJECT } JsonKind;

/* A string's U+0000, so that it cannot cut the string short. It is not UTF-8 for anything else. */
#define JSON_ZERO "\xc0\x80"

typedef struct {
    const char *key; /* NULL in an array, and for a member that was removed */
    Json *value;
} JsonEntry;

struct Json {
    Arena *arena;
    JsonKind kind;
    union {
        struct {
            int64_t integer;
            double real;
            const char *text; /* a number keeps its digits, unless `integer` gives them */
        };
        struct {
            LIST(JsonEntry) entries;
            Map *places; /* of a large object: each key's place, plus one */
        };
    };
};

Json *json_create(Arena *arena, JsonKind kind);
/* Rejects a value of another kind. */
Json *json_expect(Json *json, JsonKind kind);
JsonEntry *json_entry(const Json *object, const char *key);
/* The key is not copied. */
void json_put(Json *object, const char *key, Json *value);

#endif
