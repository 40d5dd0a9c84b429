#include "runtime/pages.h"

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HUGE_PAGE_BYTES = 2 << 20 };

Pages pages_acquire(size_t bytes) {
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    if (bytes > SIZE_MAX / 2)
        return (Pages){NULL, 0};
    bytes = bytes ? (bytes + page_bytes - 1) / page_bytes * page_bytes : page_bytes;
    size_t huge_bytes = bytes / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    size_t slack = huge_bytes ? HUGE_PAGE_BYTES : 0;
    char *mapping =
        mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return (Pages){NULL, 0};
    if (!huge_bytes)
        return (Pages){mapping, bytes};

    size_t lead = -(uintptr_t)mapping & (HUGE_PAGE_BYTES - 1);
    char *start = mapping + lead;
    if (lead)
        munmap(mapping, lead);
    munmap(start + bytes, slack - lead);
    /* The tail stays on small pages, so no more than `bytes` can become resident. */
    madvise(start, huge_bytes, MADV_HUGEPAGE);
    return (Pages){start, bytes};
}

Pages pages_map(int file, size_t bytes) {
    Pages pages = pages_acquire(bytes);
    if (!pages.start)
        return pages;
    if (mmap(pages.start, bytes, PROT_READ, MAP_PRIVATE | MAP_FIXED, file, 0) == MAP_FAILED)
        pages_release(&pages);
    else
        madvise(pages.start, bytes, MADV_HUGEPAGE); /* for what must be read from the disk */
    return pages;
}

void pages_forget_zeros(char *start, size_t bytes) {
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE), lead = -(uintptr_t)start & (page_bytes - 1);
    if (bytes >= lead + page_bytes && !start[0] && memcmp(start, start + 1, bytes - 1) == 0)
        madvise(start + lead, (bytes - lead) / page_bytes * page_bytes, MADV_DONTNEED);
}

void pages_release(Pages *pages) {
    if (pages->start)
        munmap(pages->start, pages->bytes);
    *pages = (Pages){NULL, 0};
}
