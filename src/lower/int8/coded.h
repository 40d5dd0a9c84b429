/* Finds the codes and scales behind a linear layer's operands, and behind an embedding's table. */
#ifndef TAPER_LOWER_INT8_CODED_H
#define TAPER_LOWER_INT8_CODED_H

#include "graph/graph.h"

/* A matrix in which each `group` neighbours of a row have one scale. */
typedef struct {
    const Node *dequantize; /* or NULL if it is no such matrix */
    int64_t depth, group;   /* a whole row is a group if they are equal */
    bool is_transposed;     /* the codes have a column for each of its rows */
} CodedMatrix;

/* With a row for each of the matmul's outputs. */
CodedMatrix coded_weight(const Node *matmul);
/* With a row for each of the table's. */
CodedMatrix coded_table(const Node *table);
/* With a row for each of the matmul's. */
CodedMatrix coded_input(const Node *matmul);

static inline bool has_groups(const CodedMatrix *matrix) {
    return matrix->dequantize && matrix->group < matrix->depth;
}

/* 4 or 8. */
int coded_bits(const CodedMatrix *matrix);

#endif
