/* The extra file in which an archive holds a model's class names and preprocessing. */
#ifndef TAPER_PT2_FACTS_H
#define TAPER_PT2_FACTS_H

#include "base/file.h"
#include "graph/model.h"

#define FACTS_FILE "taper.json"

/* NULL if there is nothing to say. */
const char *facts_print(Arena *arena, const DataFacts *facts);
/* Refuses a file of a later version. */
DataFacts facts_parse(Arena *arena, Bytes text);

#endif
