/* Checkpoints hold a hash of this text, so its form must stay as it is. */
#include "base/json_edit.h"
#include "base/json_value.h"
#include "base/text.h"

#include <inttypes.h>
#include <string.h>

static void print_string(Text *out, const char *string) {
    static const char special[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    text_add_bytes(out, "\"", 1);
    for (const char *at = string; *at; at++) {
        const char *found = strchr(special, *at);
        if (found)
            text_add(out, "\\%c", letters[found - special]);
        else if ((unsigned char)*at < ' ')
            text_add(out, "\\u%04x", *at);
        else if (*at == JSON_ZERO[0] && at[1] == JSON_ZERO[1])
            text_add(out, "\\u0000"), at++;
        else
            text_add_bytes(out, at, 1);
    }
    text_add_bytes(out, "\"", 1);
}

static void print_value(Text *out, const Json *json);

static void print_entries(Text *out, const Json *json, const char brackets[2]) {
    text_add_bytes(out, &brackets[0], 1);
    size_t start = out->length;
    FOR_EACH (entry, json->entries) {
        if (json_is_object(json) && !entry->key)
            continue;
        text_add_bytes(out, ",", out->length > start);
        if (entry->key) {
            print_string(out, entry->key);
            text_add_bytes(out, ":", 1);
        }
        print_value(out, entry->value);
    }
    text_add_bytes(out, &brackets[1], 1);
}

static void print_value(Text *out, const Json *json) {
    if (!json)
        text_add(out, "null");
    else if (json->kind == JSON_BOOL)
        text_add(out, "%s", json->integer ? "true" : "false");
    else if (json->kind == JSON_TEXT)
        print_string(out, json->text);
    else if (json->kind == JSON_ARRAY || json->kind == JSON_OBJECT)
        print_entries(out, json, json->kind == JSON_ARRAY ? "[]" : "{}");
    else if (json->text)
        text_add(out, "%s", json->text);
    else
        text_add(out, "%" PRId64, json->integer);
}

Bytes json_print(Json *json) {
    Arena *scratch = arena_create(json->arena);
    Text out = text_start(scratch);
    print_value(&out, json);
    Bytes text = {arena_copy(json->arena, out.chars, out.length + 1, 1), out.length};
    arena_free(scratch);
    return text;
}
