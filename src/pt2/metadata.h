/* The extra file in which an archive holds a model's class names and preprocessing. */
#ifndef TAPER_PT2_METADATA_H
#define TAPER_PT2_METADATA_H

#include "base/file.h"
#include "graph/model.h"

#define METADATA_FILE "taper.json"

/* NULL if there is nothing to say. */
const char *metadata_print(Arena *arena, const ModelMetadata *metadata);
/* Refuses a file of a later version. */
ModelMetadata metadata_parse(Arena *arena, Bytes text);

#endif
