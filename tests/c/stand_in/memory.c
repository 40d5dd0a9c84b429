/* Device memory. Each allocation lies against a guard page, at its end or, now and then, its start.
 */
#include "stand_in/stand_in.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { GUARD_BYTES = 64 << 10, ALIGNMENT = 16 };

/* No process has addresses this high. */
static const ptrdiff_t device_bias = (ptrdiff_t)1 << 54;

typedef struct {
    char *start;
    size_t bytes;
    char *mapping;
    size_t mapped_bytes;
} Allocation;

static void *allocations; /* a tree */
static int64_t used_bytes, allocations_made;

/* The end counts as inside, since an empty buffer may start there. */
static int compare(const void *left, const void *right) {
    const Allocation *a = left, *b = right;
    return a->start + a->bytes < b->start ? -1 : b->start + b->bytes < a->start;
}

static Allocation *allocation_at(const void *pointer) {
    Allocation **found =
        tfind(&(Allocation){.start = (char *)pointer - device_bias}, &allocations, compare);
    return found ? *found : NULL;
}

int64_t memory_total(void) {
    const char *bytes = getenv("STAND_IN_MEMORY");
    return bytes ? strtoll(bytes, NULL, 10) : (int64_t)8 << 30;
}

int64_t memory_available(void) {
    return memory_total() - used_bytes;
}

static size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
}

void *memory_allocate(size_t bytes) {
    if ((int64_t)bytes > memory_available())
        return NULL;
    size_t inside = round_up(bytes, GUARD_BYTES), mapped = inside + (size_t)2 * GUARD_BYTES;
    char *mapping = mmap(NULL, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping + GUARD_BYTES, inside, PROT_READ | PROT_WRITE))
        abort();
    size_t padded = round_up(bytes, ALIGNMENT);
    Allocation *allocation = must_allocate(sizeof *allocation);
    *allocation =
        (Allocation){mapping + GUARD_BYTES + (++allocations_made % 3 ? inside - padded : 0), bytes,
                     mapping, mapped};
    memset(allocation->start, 0xff, padded);
    if (!tsearch(allocation, &allocations, compare))
        abort();
    used_bytes += (int64_t)bytes;
    return allocation->start + device_bias;
}

int memory_free(void *pointer) {
    Allocation *allocation = allocation_at(pointer);
    if (!allocation || allocation->start + device_bias != pointer)
        return complain(INVALID_VALUE, "%p is freed, but was not allocated", pointer);
    for (size_t i = allocation->bytes; i % ALIGNMENT; i++)
        if (allocation->start[i] != (char)0xff) { /* a status would be lost on a release */
            complain(0, "a kernel wrote just past an allocation of %zu bytes", allocation->bytes);
            abort();
        }
    tdelete(allocation, &allocations, compare);
    used_bytes -= (int64_t)allocation->bytes;
    munmap(allocation->mapping, allocation->mapped_bytes);
    free(allocation);
    return SUCCESS;
}

void *memory_resolve(const void *pointer, size_t bytes) {
    const Allocation *allocation = allocation_at(pointer);
    char *start = (char *)pointer - device_bias;
    return allocation && start + bytes <= allocation->start + allocation->bytes ? start : NULL;
}

bool memory_holds(const void *resolved) {
    return allocation_at((const char *)resolved + device_bias) != NULL;
}
