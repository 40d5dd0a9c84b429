/* What the readers share: numbers and arrays as files store them. */
#ifndef TAPER_DATA_STORED_H
#define TAPER_DATA_STORED_H

#include "base/file.h"
#include "base/tensor.h"

uint64_t stored_number(const void *at, int width_bytes, bool big_endian);

/* Gives data to a tensor that has its dtype and shape, and rejects `bytes` of another size. They
 * are used in place where their alignment allows. */
void stored_attach(Arena *arena, Tensor *tensor, Bytes bytes, bool big_endian);

#endif
