/* Reports as pages that need no other file, no script and no network. Every string from a file goes
 * through escaped(). */
#ifndef TAPER_WORKFLOW_PAGE_H
#define TAPER_WORKFLOW_PAGE_H

#include "base/text.h"

const char *escaped(Arena *arena, const char *string);
const char *file_name(const char *path);

/* `title` is HTML. */
Text page_start(Arena *arena, const char *title);
/* `output` is what was written, or NULL. */
void page_end(Text *page, const char *output);
/* A report's text as it is. */
void page_add_text(Text *page, const char *text);
Text page_of_text(Arena *arena, const char *model, const char *text);

#endif
