#include "base/json_edit.h"
#include "base/json_value.h"
#include "base/limits.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

/* A fault sets `failed` and skips to the end, so that every loop stops. */
typedef struct {
    Arena *arena, *scratch;
    const char *at, *end;
    bool failed;
    LIST(JsonEntry) open; /* the entries so far of every array and object that is not closed */
} Parser;

static void *give_up(Parser *parser) {
    parser->failed = true;
    parser->at = parser->end;
    return NULL;
}

static char peek(const Parser *parser) {
    return parser->at < parser->end ? *parser->at : '\0';
}

static void skip_spaces(Parser *parser) {
    for (char next; (next = peek(parser)) == ' ' || next == '\n' || next == '\r' || next == '\t';)
        parser->at++;
}

static bool take(Parser *parser, const char *word) {
    size_t length = strlen(word);
    bool is_next =
        (size_t)(parser->end - parser->at) >= length && memcmp(parser->at, word, length) == 0;
    parser->at += is_next ? length : 0;
    return is_next;
}

static uint32_t read_hex(Parser *parser) {
    char digits[5] = "";
    memcpy(digits, parser->at, parser->end - parser->at >= 4 ? 4 : 0);
    if (strspn(digits, "0123456789abcdefABCDEF") != 4) {
        give_up(parser);
        return 0;
    }
    parser->at += 4;
    return (uint32_t)strtoul(digits, NULL, 16);
}

/* What follows \u. Half a surrogate pair becomes U+FFFD. */
static uint32_t read_code(Parser *parser) {
    uint32_t code = read_hex(parser);
    if (code < 0xd800 || code >= 0xe000)
        return code;
    Parser ahead = *parser;
    uint32_t low = code < 0xdc00 && take(&ahead, "\\u") ? read_hex(&ahead) : 0;
    if (low < 0xdc00 || low >= 0xe000)
        return 0xfffd;
    parser->at = ahead.at;
    return 0x10000 + ((code - 0xd800) << 10) + (low - 0xdc00);
}

/* Zero takes two bytes: see JSON_ZERO. */
static char *put_code(char *out, uint32_t code) {
    int more = code && code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    *out++ = (char)((more ? 0xff80U >> more : 0) | code >> 6 * more);
    while (more--)
        *out++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    return out;
}

/* What follows the opening quote. No escape stands for more bytes than it takes. */
static const char *read_string(Parser *parser) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    size_t length = 0, left = (size_t)(parser->end - parser->at);
    while (length < left && parser->at[length] != '"')
        length += parser->at[length] == '\\' ? 2 : 1;
    if (length >= left || memchr(parser->at, '\0', length))
        return give_up(parser);
    char *string = arena_alloc(parser->arena, length + 1, 1), *out = string;
    for (const char *close = parser->at + length; parser->at < close;) {
        const char *letter;
        if (*parser->at != '\\')
            *out++ = *parser->at++;
        else if (take(parser, "\\u"))
            out = put_code(out, read_code(parser));
        else if ((letter = strchr(letters, parser->at[1])))
            *out++ = meanings[letter - letters], parser->at += 2;
        else
            give_up(parser);
    }
    return take(parser, "\"") ? string : give_up(parser);
}

static bool skip_digits(Parser *parser) {
    const char *start = parser->at;
    while (peek(parser) >= '0' && peek(parser) <= '9')
        parser->at++;
    return parser->at > start;
}

static Json *read_number(Parser *parser) {
    enum { SAFE_DIGITS = 18 };
    const char *start = parser->at;
    bool is_negative = take(parser, "-"), is_real = true;
    if (!take(parser, "Infinity") && (is_negative || !take(parser, "NaN"))) {
        bool is_sound = take(parser, "0") || skip_digits(parser);
        const char *whole = parser->at;
        if (take(parser, "."))
            is_sound &= skip_digits(parser);
        if (take(parser, "e") || take(parser, "E")) {
            if (!take(parser, "+"))
                take(parser, "-");
            is_sound &= skip_digits(parser);
        }
        if (!is_sound)
            return give_up(parser);
        is_real = parser->at != whole;
    }
    size_t length = (size_t)(parser->at - start);
    if (!is_real && length <= SAFE_DIGITS) {
        int64_t size = 0;
        for (const char *digit = start + is_negative; digit < parser->at; digit++)
            size = size * 10 + (*digit - '0');
        return json_of_integer(parser->arena, is_negative ? -size : size);
    }
    Json *json = json_create(parser->arena, is_real ? JSON_REAL : JSON_INTEGER);
    json->text = memcpy(arena_alloc(parser->arena, length + 1, 1), start, length);
    json->real = string_to_real(json->text, NULL);
    json->integer = is_real ? 0 : strtoll(json->text, NULL, 10);
    return json;
}

static Json *read_value(Parser *parser, int depth);

static JsonEntry read_entry(Parser *parser, JsonKind kind, int depth) {
    const char *key = NULL;
    if (kind == JSON_OBJECT) {
        skip_spaces(parser);
        key = take(parser, "\"") ? read_string(parser) : give_up(parser);
        skip_spaces(parser);
        if (!take(parser, ":"))
            give_up(parser);
    }
    return (JsonEntry){key, read_value(parser, depth)};
}

static Json *read_entries(Parser *parser, JsonKind kind, const char *closing, int depth) {
    if (depth > MAX_JSON_DEPTH)
        unsupported("its JSON is nested more than %d deep, which is the limit", MAX_JSON_DEPTH);
    int first = parser->open.count;
    skip_spaces(parser);
    if (!take(parser, closing)) {
        do {
            JsonEntry entry = read_entry(parser, kind, depth);
            PUSH(parser->scratch, parser->open, entry);
        } while (take(parser, ","));
        if (!take(parser, closing))
            return give_up(parser);
    }
    Json *json = json_create(parser->arena, kind);
    json->entries.capacity = parser->open.count - first;
    json->entries.items = NEW_ARRAY(parser->arena, JsonEntry, json->entries.capacity);
    for (int i = first; i < parser->open.count; i++) {
        const JsonEntry *entry = &parser->open.items[i];
        if (kind == JSON_OBJECT)
            json_put(json, entry->key, entry->value);
        else
            json_append(json, entry->value);
    }
    parser->open.count = first;
    return json;
}

static Json *read_bare_value(Parser *parser, int depth) {
    if (take(parser, "{"))
        return read_entries(parser, JSON_OBJECT, "}", depth + 1);
    if (take(parser, "\"")) {
        Json *json = json_create(parser->arena, JSON_TEXT);
        json->text = read_string(parser);
        return json;
    }
    if (take(parser, "["))
        return read_entries(parser, JSON_ARRAY, "]", depth + 1);
    if (take(parser, "null"))
        return NULL;
    bool is_true = take(parser, "true");
    return is_true || take(parser, "false") ? json_of_bool(parser->arena, is_true)
                                            : read_number(parser);
}

static Json *read_value(Parser *parser, int depth) {
    skip_spaces(parser);
    Json *json = read_bare_value(parser, depth);
    skip_spaces(parser);
    return json;
}

/* Before any memory goes to them. Each but the first follows a comma or a bracket. */
static void require_few_values(const char *text, size_t size) {
    int64_t count = 1;
    bool is_quoted = false;
    for (size_t at = 0; size > MAX_PARSED_VALUES && at < size; at += text[at] == '\\' ? 2 : 1) {
        is_quoted ^= text[at] == '"';
        count += !is_quoted && (text[at] == ',' || text[at] == '[' || text[at] == '{');
    }
    if (count > MAX_PARSED_VALUES)
        unsupported("its JSON has more than %d values, which is the limit", MAX_PARSED_VALUES);
}

Json *json_try_parse(Arena *arena, const char *text, size_t size) {
    require_few_values(text, size);
    Parser parser = {
        .arena = arena, .scratch = arena_create(arena), .at = text, .end = text + size};
    Json *json = read_value(&parser, 0);
    arena_free(parser.scratch);
    return parser.failed || parser.at != parser.end ? NULL : json;
}
