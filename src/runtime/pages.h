/* Large blocks straight from the system, on huge pages where it grants them. */
#ifndef TAPER_RUNTIME_PAGES_H
#define TAPER_RUNTIME_PAGES_H

#include <stddef.h>

typedef struct {
    char *start; /* zeroed and page-aligned; NULL if the memory could not be had */
    size_t bytes;
} Pages;

Pages pages_acquire(size_t bytes);
/* The start of a file, read-only, and aligned as those are. */
Pages pages_map(int file, size_t bytes);
/* If this part of acquired pages holds only zeros, gives its memory back. It still reads as zeros.
 */
void pages_forget_zeros(char *start, size_t bytes);
/* Leaves *pages empty, and accepts an empty one. */
void pages_release(Pages *pages);

#endif
