#include "base/zip_writer.h"

#include "base/zip_error.h"

#include <string.h>

enum {
    ALIGNMENT = 64,
    HEADER_BYTES = 30 + 4, /* before a member's data, without its name and the padding's zeros */
    ZIP64_FIELD_BYTES = 20,
    PADDING_FIELD = 'F' | 'B' << 8, /* torch's own */
    FIXED_DATE = 1 << 5 | 1,        /* 1980-01-01 */
    DEFLATE_LEVEL = 6,              /* zlib's default; libzip's is the much slower 9 */
};

typedef struct {
    Arena *arena;
    Draft *draft;
    zip_t *zip;
    uint64_t place, bytes;
    uint64_t planned_bytes; /* of the members that are added so far */
    /* A failure must not unwind through libzip, so it waits here. */
    Error failure;
    bool has_failed;
} Writer;

typedef struct {
    Writer *writer;
    const ZipMember *member;
    Arena *scratch;
    const char *body;
    size_t place;
} Reading;

static size_t bytes_of(const ZipMember *member) {
    return member->head.size + member->body_bytes;
}

static zip_int64_t guarded(Writer *writer, void (*body)(void *), void *argument, size_t result) {
    writer->has_failed = writer->has_failed || !attempt(body, argument, &writer->failure);
    return writer->has_failed ? -1 : (zip_int64_t)result;
}

static zip_int64_t tell_error(void *data, zip_uint64_t size) {
    return zip_error_to_data(&(zip_error_t){.zip_err = ZIP_ER_WRITE}, data, size);
}

static void open_member(void *argument) {
    Reading *reading = argument;
    const ZipMember *member = reading->member;
    reading->scratch = arena_create(reading->writer->arena);
    if (member->read_body)
        reading->body = member->read_body(reading->scratch, member->source);
}

static zip_int64_t read_member(Reading *reading, void *destination, size_t most) {
    Bytes head = reading->member->head;
    size_t at = reading->place,
           left = (at < head.size ? head.size : bytes_of(reading->member)) - at;
    size_t count = left < most ? left : most;
    if (count)
        memcpy(destination, at < head.size ? head.data + at : reading->body + (at - head.size),
               count);
    reading->place += count;
    return (zip_int64_t)count;
}

static zip_int64_t serve_member(void *state, void *data, zip_uint64_t size,
                                zip_source_cmd_t command) {
    Reading *reading = state;
    switch (command) {
    case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_READABLE;
    case ZIP_SOURCE_OPEN: return guarded(reading->writer, open_member, reading, 0);
    case ZIP_SOURCE_READ: return read_member(reading, data, size);
    case ZIP_SOURCE_CLOSE: arena_free(reading->scratch); return 0;
    case ZIP_SOURCE_STAT: {
        zip_stat_t *status = data;
        status->size = bytes_of(reading->member);
        status->valid |= ZIP_STAT_SIZE;
        return sizeof *status;
    }
    case ZIP_SOURCE_ERROR: return tell_error(data, size);
    default: return 0;
    }
}

typedef struct {
    Writer *writer;
    Bytes bytes;
} Piece;

static void write_piece(void *argument) {
    const Piece *piece = argument;
    Writer *writer = piece->writer;
    draft_put(writer->draft, (int64_t)writer->place, piece->bytes.data, piece->bytes.size);
    writer->place += piece->bytes.size;
    writer->bytes = writer->place > writer->bytes ? writer->place : writer->bytes;
}

/* The draft as an archive that starts empty. Committing it or not is file_write_with's job. */
static zip_int64_t serve_draft(void *state, void *data, zip_uint64_t size,
                               zip_source_cmd_t command) {
    Writer *writer = state;
    switch (command) {
    case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_WRITABLE;
    case ZIP_SOURCE_WRITE:
        return guarded(writer, write_piece, &(Piece){writer, {data, size}}, size);
    case ZIP_SOURCE_SEEK_WRITE:
        writer->place = (uint64_t)zip_source_seek_compute_offset(writer->place, writer->bytes, data,
                                                                 size, NULL);
        return 0;
    case ZIP_SOURCE_TELL_WRITE: return (zip_int64_t)writer->place;
    case ZIP_SOURCE_ERROR: return tell_error(data, size);
    default: return 0;
    }
}

static _Noreturn void fail_for(const Writer *writer, zip_error_t *error) {
    if (writer->has_failed)
        fail_again(&writer->failure);
    ZipCause cause = zip_cause(error);
    zip_error_fini(error);
    zip_error_init(error);
    fail_with(ERROR_IO, "cannot make the archive (%s)", zip_cause_text(&cause));
}

/* libzip does not align, but a stored member's place follows from those before it. */
static bool pad(Writer *writer, zip_uint64_t index, const ZipMember *member) {
    static const zip_uint8_t zeros[ALIGNMENT];
    uint64_t start = writer->planned_bytes + HEADER_BYTES + strlen(member->name) +
                     (bytes_of(member) > UINT32_MAX ? ZIP64_FIELD_BYTES : 0);
    zip_uint16_t padding = -start % ALIGNMENT;
    writer->planned_bytes = start + padding + bytes_of(member);
    return zip_file_extra_field_set(writer->zip, index, PADDING_FIELD, ZIP_EXTRA_FIELD_NEW, zeros,
                                    padding, ZIP_FL_LOCAL) == 0;
}

static void add_member(Writer *writer, const ZipMember *member) {
    if (strlen(member->name) > UINT16_MAX)
        reject("the name '%.100s...' is too long for an archive's member", member->name);
    if (bytes_of(member) == UINT32_MAX) /* zip64's marker, which libzip 1.7 writes as a size */
        unsupported("member '%.200s' has exactly 2^32 - 1 bytes, which libzip cannot write",
                    member->name);
    Reading *reading = NEW(writer->arena, Reading);
    *reading = (Reading){.writer = writer, .member = member};
    zip_t *zip = writer->zip;
    errno = 0;
    zip_source_t *source = zip_source_function(zip, serve_member, reading);
    zip_int64_t added = source ? zip_file_add(zip, member->name, source, ZIP_FL_ENC_UTF_8) : -1;
    if (added < 0)
        zip_source_free(source);
    zip_uint64_t index = (zip_uint64_t)added;
    zip_int32_t method = member->is_deflated ? ZIP_CM_DEFLATE : ZIP_CM_STORE;
    if (added < 0 || zip_set_file_compression(zip, index, method, DEFLATE_LEVEL) != 0 ||
        zip_file_set_dostime(zip, index, 0, FIXED_DATE, 0) != 0 ||
        zip_file_set_external_attributes(zip, index, 0, ZIP_OPSYS_UNIX, 0100644U << 16) != 0 ||
        (!member->is_deflated && !pad(writer, index, member)))
        fail_for(writer, zip_get_error(zip));
}

static void discard_zip(void *writer) {
    zip_discard(((Writer *)writer)->zip);
}

int64_t draft_add_zip(Arena *arena, Draft *draft, ZipMembers members) {
    if (!members.count) { /* libzip deletes an empty archive: write its closing record alone */
        static const char record[22] = "PK\5\6";
        draft_add(draft, record, sizeof record);
        return sizeof record;
    }
    Writer *writer = NEW(arena, Writer);
    writer->arena = arena;
    writer->draft = draft;
    arena_defer(arena, discard_zip, writer);
    zip_error_t error;
    zip_error_init(&error);
    errno = 0;
    zip_source_t *source = zip_source_function_create(serve_draft, writer, &error);
    writer->zip = source ? zip_open_from_source(source, ZIP_TRUNCATE, &error) : NULL;
    if (!writer->zip) {
        zip_source_free(source);
        fail_for(writer, &error);
    }
    for (int is_deflated = 0; is_deflated <= 1; is_deflated++)
        FOR_EACH (member, members)
            if (member->is_deflated == is_deflated)
                add_member(writer, member);
    errno = 0;
    if (zip_close(writer->zip) != 0)
        fail_for(writer, zip_get_error(writer->zip));
    writer->zip = NULL;
    return (int64_t)writer->bytes;
}
