/* The extra file in which an archive holds a model's class names and preprocessing. */
#ifndef TAPER_PT2_FACTS_H
#define TAPER_PT2_FACTS_H

#include "base/file.h"
#include "graph/model.h"

#define FACTS_FILE "taper.json"

/* NULL if there is nothing to say. */
const char *facts_print(Arena *arena, const DataFacts *facts);
/* A file of a later version gives no facts, and a note in `graph`. */
DataFacts facts_parse(Arena *arena, Bytes text, Graph *graph);

#endif
