/* Finds out which of PyTorch's layouts a file has, or what else it is. */
#ifndef TAPER_PT2_LAYOUT_H
#define TAPER_PT2_LAYOUT_H

#include "pt2/archive.h"

typedef struct {
    Archive *archive;
    const char *program;             /* the member that holds the graph */
    const char *weights, *constants; /* tables of raw payloads (.json), or pickles (.pt) */
    const char *samples;             /* the pickled example inputs */
    const char *extras;              /* the folder of the user's own files */
    const char *name;
} Layout;

typedef LIST(Layout) Layouts;

/* Of the model with that name; with NULL, of the only one, or the one that torch.export.load takes.
 * Rejects any other kind of file, saying what it is and how to export a model. */
Layout layout_open(Arena *arena, const char *path, const char *name);
/* Of all its models, in the archive's order. */
Layouts layout_open_all(Arena *arena, const char *path);
/* The one that layout_open gives for that name, or NULL. */
const Layout *layout_find(Layouts layouts, const char *name);

#endif
