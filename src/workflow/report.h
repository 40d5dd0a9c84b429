/* Results as JSON and as tables. Both escape every string that they are given. */
#ifndef TAPER_WORKFLOW_REPORT_H
#define TAPER_WORKFLOW_REPORT_H

#include "base/tensor.h"
#include "base/text.h"
#include "evaluate/metrics.h"

/* Each adds a member to the open object, or an item to the open array if `key` is NULL. */
void json_open(Text *json, const char *key, char bracket);
void json_close(Text *json, char bracket);
void json_add_string(Text *json, const char *key, const char *value); /* NULL is null */
void json_add_integer(Text *json, const char *key, int64_t value);
void json_add_real(Text *json, const char *key, double value); /* null unless finite */
void json_add_bool(Text *json, const char *key, bool value);
/* The members "dtype" and "shape". */
void json_tensor_type(Text *json, const Tensor *tensor);
/* A member for each metric, named with that prefix. */
void json_add_score(Text *json, const char *prefix, const Score *score);

typedef struct {
    Arena *arena;
    const char *alignments; /* 'l' or 'r' for each column */
    LIST(const char *) cells;
} Table;

/* Cells fill the rows from left to right. */
void table_add(Table *table, const char *format, ...) PRINTF_LIKE(2, 3);
/* A row of headings, with '|' between them. */
void table_add_headings(Table *table, const char *headings);
void table_print(Text *text, const Table *table, int indent);

/* "12.3 MiB" */
const char *describe_bytes(Arena *arena, int64_t bytes);
/* "1:05" or "2:01:05" */
const char *describe_duration(Arena *arena, double seconds);
/* "91.20%" */
const char *describe_metric(Arena *arena, Metric metric, double value);
/* "loss 0.286, accuracy 91.20%" */
const char *describe_score(Arena *arena, const Score *score);
/* "s", unless the count is one. */
const char *plural(int64_t count);

#endif
