/* Names for layers and kernels that depend on their work alone, and so hold from model to model.
 * They key the tuning database: changing one orphans its entries. */
#ifndef TAPER_LOWER_KEYS_H
#define TAPER_LOWER_KEYS_H

#include "lower/kernel.h"

/* `stored` is the dtype that the second operand is kept in. One that is not frozen is packed in
 * every run, which makes other settings the best. */
char *layer_key(Arena *arena, const Node *layer, DType stored, bool is_frozen);
char *kernel_key(Arena *arena, const Kernel *kernel);

#endif
