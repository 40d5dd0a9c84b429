/* The attributes of operators as named fields: one table for the printer and the parser. */
#ifndef TAPER_GRAPH_FIELDS_H
#define TAPER_GRAPH_FIELDS_H

#include "graph/graph.h"

typedef enum {
    FIELD_INTEGER,
    FIELD_WORD, /* an int64_t that picks one of `words` */
    FIELD_DTYPE,
    FIELD_REAL,
    FIELD_SCALAR, /* of the result's dtype */
    FIELD_EXPR,
    FIELD_AXES,
    FIELD_SHAPE,
} FieldType;

typedef enum { FIELD_SINGLE, FIELD_EACH_AXIS, FIELD_EACH_SPATIAL_AXIS } FieldRepeat;

/* What a field holds when the text leaves it out. */
typedef enum { FIELD_ZERO, FIELD_ONE, FIELD_REQUIRED } FieldDefault;

typedef struct {
    AttributeKind kind;
    FieldType type;
    const char *name;
    size_t offset; /* in Attributes */
    FieldDefault absent;
    FieldRepeat repeat;
    const char *const *words; /* NULL-terminated */
} Field;

/* Ends with a row that has no name. Inputs and weights have a syntax of their own. */
extern const Field attribute_fields[];
/* By WeightRole, NULL-terminated. */
extern const char *const weight_role_words[];

/* How many items the field has on a node whose first input has `rank` axes. */
int field_item_count(const Field *field, int rank);
size_t field_item_bytes(const Field *field);

#endif
