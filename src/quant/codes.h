/* A weight's codes as the file has them: with a row for each group if there are any, and two to a
 * byte where they can be. They are kept only so, since a large model's take much memory. */
#ifndef TAPER_QUANT_CODES_H
#define TAPER_QUANT_CODES_H

#include "quant/annotation.h"

/* Without data. */
StoredCodes codes_like(const Quantizer *quantizer, const QParams *qparams);
/* Zeros. */
StoredCodes codes_create(Arena *arena, const Quantizer *quantizer, const QParams *qparams);
/* These two take and give a code in each byte, shaped like the weight. Nothing else stays in
 * `arena`. */
void codes_store(Arena *arena, const QParams *qparams, const Tensor *codes, StoredCodes *stored);
Tensor codes_load(Arena *arena, const QParams *qparams, const Tensor *weight,
                  const StoredCodes *stored);
/* The codes as groups.h views them, from a node that has the stored bytes. */
Node *codes_unpacked(const StoredCodes *stored, Node *bytes);

/* Swaps the first two axes of [outer, middle, inner] bytes. */
void swap_axes(char *to, const char *from, int64_t outer, int64_t middle, int64_t inner);

#endif
