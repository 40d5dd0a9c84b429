/* Every size and offset is written in zip64's wide form, so large archives are no special case. */
#include "pt2/packer.h"

#include "base/text.h"

#include <string.h>
#include <zlib.h>

enum {
    LOCAL_HEADER = 0x04034b50,
    DIRECTORY_ENTRY = 0x02014b50,
    WIDE_END = 0x06064b50,
    WIDE_END_LOCATOR = 0x07064b50,
    END = 0x06054b50,
    WIDE_FIELD = 1,
    STORED = 0,
    DEFLATED = 8,
    PADDING_FIELD = 'F' | 'B' << 8, /* torch's own */
    VERSION = 45,                   /* the first with zip64 */
    NAME_IS_UTF8 = 1 << 11,
    FIXED_DATE = 1 << 5 | 1, /* 1980-01-01, so that equal contents give equal files */
    LOCAL_HEADER_BYTES = 30,
    FIELD_HEADER_BYTES = 4,
    WIDE_END_BYTES = 44, /* after its signature and this number */
    ALIGNMENT = 64,
};

static const uint64_t SEE_WIDE = UINT64_MAX;

struct Packer {
    Arena *arena;
    Draft *draft;
    uint64_t written, members;
    Text directory;
};

/* The host is little-endian, as zip is. */
static void put(Text *text, int bytes, uint64_t number) {
    text_add_bytes(text, (const char *)&number, (size_t)bytes);
}

static void emit(Packer *packer, const void *data, size_t size) {
    draft_add(packer->draft, data, size);
    packer->written += size;
}

/* The fields that a member's header and its directory entry share. */
static void put_description(Text *text, const char *name, int method, uint64_t checksum,
                            size_t extra_bytes) {
    put(text, 2, VERSION);
    put(text, 2, NAME_IS_UTF8);
    put(text, 2, (uint64_t)method);
    put(text, 2, 0); /* midnight */
    put(text, 2, FIXED_DATE);
    put(text, 4, checksum);
    put(text, 8, SEE_WIDE); /* both sizes */
    put(text, 2, strlen(name));
    put(text, 2, extra_bytes);
}

static void put_field(Text *text, int kind, const void *data, size_t size) {
    put(text, 2, (uint64_t)kind);
    put(text, 2, size);
    text_add_bytes(text, data, size);
}

Packer *packer_start(Arena *arena, Draft *draft) {
    Packer *packer = NEW(arena, Packer);
    *packer = (Packer){.arena = arena, .draft = draft, .directory = text_start(arena)};
    return packer;
}

static void add_member(Packer *packer, const char *name, Bytes contents, int method, Bytes stored) {
    if (strlen(name) > UINT16_MAX)
        reject("the name '%.100s...' is too long for an archive's member", name);
    uint64_t checksum = crc32_z(0, (const Bytef *)contents.data, contents.size),
             wide[] = {contents.size, stored.size, packer->written};

    Text *entry = &packer->directory;
    put(entry, 4, DIRECTORY_ENTRY);
    put(entry, 2, VERSION);
    put_description(entry, name, method, checksum, FIELD_HEADER_BYTES + sizeof wide);
    put(entry, 4, 0);        /* no comment, and the first disk */
    put(entry, 6, 0);        /* no attributes */
    put(entry, 4, SEE_WIDE); /* the header's offset */
    text_add_bytes(entry, name, strlen(name));
    put_field(entry, WIDE_FIELD, wide, sizeof wide);
    packer->members++;

    static const char zeros[ALIGNMENT];
    size_t sizes_bytes = 2 * sizeof *wide, extra_bytes = 2 * FIELD_HEADER_BYTES + sizes_bytes;
    size_t padding =
        -(packer->written + LOCAL_HEADER_BYTES + strlen(name) + extra_bytes) % ALIGNMENT;
    Text header = text_start(packer->arena);
    put(&header, 4, LOCAL_HEADER);
    put_description(&header, name, method, checksum, extra_bytes + padding);
    text_add_bytes(&header, name, strlen(name));
    put_field(&header, WIDE_FIELD, wide, sizes_bytes);
    put_field(&header, PADDING_FIELD, zeros, padding);
    emit(packer, header.chars, header.length);
    emit(packer, stored.data, stored.size);
}

void packer_add(Packer *packer, const char *name, Bytes contents) {
    add_member(packer, name, contents, STORED, contents);
}

/* A zip has deflate's stream without the header and the checksum that zlib puts around it. */
void packer_add_deflated(Packer *packer, const char *name, Bytes contents) {
    enum { HEADER_BYTES = 2, CHECKSUM_BYTES = 4 };
    uLongf size = compressBound(contents.size);
    char *stream = arena_alloc(packer->arena, size, 1);
    if (compress((Bytef *)stream, &size, (const Bytef *)contents.data, contents.size) != Z_OK)
        fail_with(ERROR_MEMORY, "out of memory");
    add_member(packer, name, contents, DEFLATED,
               (Bytes){stream + HEADER_BYTES, size - HEADER_BYTES - CHECKSUM_BYTES});
}

int64_t packer_finish(Packer *packer) {
    Text *text = &packer->directory;
    uint64_t directory_bytes = text->length;
    put(text, 4, WIDE_END);
    put(text, 8, WIDE_END_BYTES);
    put(text, 2, VERSION);
    put(text, 2, VERSION);
    put(text, 8, 0);               /* this disk and the directory's */
    put(text, 8, packer->members); /* on this disk */
    put(text, 8, packer->members);
    put(text, 8, directory_bytes);
    put(text, 8, packer->written);

    put(text, 4, WIDE_END_LOCATOR);
    put(text, 4, 0);
    put(text, 8, packer->written + directory_bytes);
    put(text, 4, 1); /* disks in all */

    put(text, 4, END);
    put(text, 4, 0);
    put(text, 4, SEE_WIDE); /* both counts */
    put(text, 8, SEE_WIDE); /* the directory's size and offset */
    put(text, 2, 0);        /* no comment */
    emit(packer, text->chars, text->length);
    return (int64_t)packer->written;
}
