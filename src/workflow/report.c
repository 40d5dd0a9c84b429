#include "workflow/report.h"

#include "base/integer.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* A cell wider than this pushes the rest of its row aside, and not the whole column. */
enum { MAX_COLUMN_WIDTH = 60 };

static void begin_value(Text *json, const char *key) {
    if (json->length && !strchr("[{", json->chars[json->length - 1]))
        text_add(json, ", ");
    if (key) {
        text_add_quoted(json, key);
        text_add(json, ": ");
    }
}

void json_open(Text *json, const char *key, char bracket) {
    begin_value(json, key);
    text_add(json, "%c", bracket);
}

void json_close(Text *json, char bracket) {
    text_add(json, "%c", bracket);
}

void json_add_string(Text *json, const char *key, const char *value) {
    begin_value(json, key);
    if (value)
        text_add_quoted(json, value);
    else
        text_add(json, "null");
}

void json_add_integer(Text *json, const char *key, int64_t value) {
    begin_value(json, key);
    text_add(json, "%" PRId64, value);
}

void json_add_real(Text *json, const char *key, double value) {
    begin_value(json, key);
    if (isfinite(value))
        text_add_real(json, value);
    else
        text_add(json, "null");
}

void json_add_bool(Text *json, const char *key, bool value) {
    begin_value(json, key);
    text_add(json, "%s", value ? "true" : "false");
}

void json_tensor_type(Text *json, const Tensor *tensor) {
    json_add_string(json, "dtype", dtype_info[tensor->dtype].name);
    json_open(json, "shape", '[');
    for (int i = 0; i < tensor->rank; i++)
        json_add_integer(json, NULL, tensor->shape[i]);
    json_close(json, ']');
}

void json_add_score(Text *json, const char *prefix, const Score *score) {
    for (Metric metric = 0; metric < METRIC_COUNT; metric++)
        json_add_real(json, string_format(json->arena, "%s%s", prefix, metric_info[metric].key),
                      score->values[metric]);
}

void table_add(Table *table, const char *format, ...) {
    Text cell = text_start(table->arena);
    va_list arguments;
    va_start(arguments, format);
    text_add_list(&cell, format, arguments);
    va_end(arguments);
    PUSH(table->arena, table->cells, string_printable(table->arena, cell.chars));
}

void table_add_headings(Table *table, const char *headings) {
    for (int length = 0; *headings; headings += length + (headings[length] == '|')) {
        length = (int)strcspn(headings, "|");
        table_add(table, "%.*s", length, headings);
    }
}

static int64_t character_count(const char *utf8) {
    int64_t count = 0;
    for (; *utf8; utf8++)
        count += (*utf8 & 0xc0) != 0x80;
    return count;
}

void table_print(Text *text, const Table *table, int indent) {
    int columns = (int)strlen(table->alignments);
    ensure(columns && table->cells.count % columns == 0);
    int64_t *widths = NEW_ARRAY(table->arena, int64_t, columns);
    for (int i = 0; i < table->cells.count; i++)
        widths[i % columns] = max_int(
            widths[i % columns], min_int(character_count(table->cells.items[i]), MAX_COLUMN_WIDTH));
    for (int row = 0; row < table->cells.count; row += columns) {
        int gap = indent; /* held back until a cell follows, so that no line ends in spaces */
        for (int column = 0; column < columns; column++) {
            const char *cell = table->cells.items[row + column];
            int spare = (int)max_int(widths[column] - character_count(cell), 0);
            bool right = table->alignments[column] == 'r';
            gap += right ? spare : 0;
            if (cell[0]) {
                text_add(text, "%*s%s", gap, "", cell);
                gap = 0;
            }
            gap += (right ? 0 : spare) + (widths[column] ? 2 : 0);
        }
        text_add(text, "\n");
    }
}

const char *describe_bytes(Arena *arena, int64_t bytes) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB"};
    double amount = (double)bytes;
    int unit = 0;
    for (; amount >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        amount /= 1024;
    return string_format(arena, "%.*f %s", amount == floor(amount) ? 0 : 1, amount, units[unit]);
}

const char *describe_duration(Arena *arena, double seconds) {
    long whole = lround(fmin(seconds, 1e9));
    if (whole < 3600)
        return string_format(arena, "%ld:%02ld", whole / 60, whole % 60);
    return string_format(arena, "%ld:%02ld:%02ld", whole / 3600, whole / 60 % 60, whole % 60);
}

const char *describe_metric(Arena *arena, Metric metric, double value) {
    return metric_info[metric].is_share ? string_format(arena, "%.2f%%", 100 * value)
                                        : string_format(arena, "%.4g", value);
}

const char *describe_score(Arena *arena, const Score *score) {
    Text text = text_start(arena);
    for (Metric metric = 0; metric < METRIC_COUNT; metric++)
        if (metric == METRIC_LOSS || !isnan(score->values[metric]))
            text_add(&text, "%s%s %s", metric ? ", " : "", metric_info[metric].title,
                     describe_metric(arena, metric, score->values[metric]));
    return text.chars;
}

const char *plural(int64_t count) {
    return count == 1 ? "" : "s";
}
