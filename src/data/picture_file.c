#include "data/picture_file.h"

#include "base/error.h"
#include "base/integer.h"
#include "data/format.h"
#include "data/picture.h"
#include "data/stored.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

enum { END_BYTES = 32 };

bool names_a_picture(const char *name) {
    return name_has_ending(name, "jpg jpeg jpe jfif png apng webp tif tiff gif bmp dib "
                                 "pbm pgm ppm pnm");
}

bool names_a_foreign_picture(const char *name) {
    return name_has_ending(name, "heic heif avif jxl jp2 j2k tga pcx psd exr hdr qoi dcm "
                                 "dng cr2 cr3 nef arw orf rw2 raf");
}

typedef struct {
    FileFormat format; /* unknown if the file cannot be read */
    int64_t bytes;
    char head[END_BYTES], tail[END_BYTES];
} Ends;

static Ends read_ends(const char *path) {
    Ends ends = {0};
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return ends;
    ends.bytes = lseek(file, 0, SEEK_END);
    int64_t count = min_int(ends.bytes, END_BYTES);
    if (count > 0 && pread(file, ends.head, (size_t)count, 0) == count &&
        pread(file, ends.tail + END_BYTES - count, (size_t)count, ends.bytes - count) == count)
        ends.format = format_of((Bytes){ends.head, (size_t)count});
    close(file);
    return ends;
}

bool file_holds_a_picture(const char *path) {
    return format_is_picture(read_ends(path).format);
}

static bool ends_with(const Ends *ends, const char *mark) {
    return memcmp(ends->tail + END_BYTES - strlen(mark), mark, strlen(mark)) == 0;
}

static bool looks_whole(const Ends *ends) {
    switch (ends->format) {
    case FORMAT_JPEG: return ends_with(ends, "\xff\xd9");
    case FORMAT_PNG: return ends_with(ends, "IEND\xae\x42\x60\x82");
    case FORMAT_GIF: return ends_with(ends, ";");
    case FORMAT_WEBP: return stored_number(ends->head + 4, 4, false) + 8 <= (uint64_t)ends->bytes;
    case FORMAT_BMP: return stored_number(ends->head + 2, 4, false) <= (uint64_t)ends->bytes;
    default: return format_is_picture(ends->format);
    }
}

/* Some phones put data of their own after every JPEG. Neither marker can occur within a scan. */
static bool last_scan_ends(Bytes jpeg) {
    for (size_t at = jpeg.size; at >= 2; at--) {
        if (memcmp(jpeg.data + at - 2, "\xff\xda", 2) == 0)
            return memmem(jpeg.data + at, jpeg.size - at, "\xff\xd9", 2);
    }
    return false;
}

void picture_file_check(Arena *arena, const char *path) {
    Ends ends = read_ends(path);
    if (looks_whole(&ends))
        return;
    Arena *scratch = arena_create(arena);
    Bytes bytes = file_read(scratch, path);
    Blame blame;
    blame_push(&blame, NULL, path);
    if (ends.format != FORMAT_JPEG || !last_scan_ends(bytes))
        picture_decode(scratch, bytes);
    blame_pop(&blame);
    arena_free(scratch);
}
