/* The modules that a written program's calls belong to, as its nn_module_stack gives them. */
#ifndef TAPER_PT2_EXPORT_MODULES_H
#define TAPER_PT2_EXPORT_MODULES_H

#include "pt2/records.h"

typedef struct Modules Modules;

/* Their names and classes come from the source's graph. */
Modules *modules_read(Arena *arena, Json *source_graph);
/* Puts a call in the module `layer`. The top graph's calls must come in their order. */
void modules_assign(Modules *modules, Json *call, const char *layer, bool in_subgraph);

#endif
