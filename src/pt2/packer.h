/* Writes a zip in one pass, so that no more than a member need be in memory and a pipe will do.
 * As in torch's own archives, members begin at multiples of 64 bytes. */
#ifndef TAPER_PT2_PACKER_H
#define TAPER_PT2_PACKER_H

#include "base/file.h"

typedef struct Packer Packer;

Packer *packer_start(Arena *arena, Draft *draft);
void packer_add(Packer *packer, const char *name, Bytes contents);
void packer_add_deflated(Packer *packer, const char *name, Bytes contents);
/* Returns the archive's size. */
int64_t packer_finish(Packer *packer);

#endif
