#include "pt2/archive.h"

#include "base/limits.h"
#include "base/map.h"
#include "base/text.h"
#include "base/zip_error.h"

#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zip.h>

/* Weights may be of any size, and hardly shrink. */
enum { MOST_GROWTH = 4 };

struct Archive {
    Arena *arena;
    const char *path, *folder, *stamp;
    zip_t *zip;
    int64_t bytes, file_bytes; /* its own, and those of the outermost */
    pthread_mutex_t *lock; /* libzip serves one thread at a time; inner archives share the lock */
    Map storages;
};

typedef struct {
    Archive *archive;
    zip_uint64_t index;
    int64_t bytes;
    bool is_stored;
    uint32_t checksum;
    const char *name, *weight;
    /* For reading parts of it; the lock guards them. */
    bool is_checked;
    char *unpacked;
} Member;

static void close_zip(void *zip) {
    zip_discard(zip);
}

static void destroy_lock(void *lock) {
    pthread_mutex_destroy(lock);
}

/* Takes over the source, which may be NULL with the cause in `error`, and the error. */
static bool open_source(Archive *archive, zip_source_t *source, zip_error_t *error,
                        const char **problem) {
    archive->zip = source ? zip_open_from_source(source, ZIP_RDONLY, error) : NULL;
    ZipCause cause = {0};
    if (!archive->zip) {
        zip_source_free(source);
        cause = zip_cause(error);
    }
    zip_error_fini(error);
    if (archive->zip)
        arena_defer(archive->arena, close_zip, archive->zip);
    archive->folder = "";
    archive->storages = map_start(archive->arena);
    *problem = string_copy(archive->arena, zip_cause_text(&cause));
    return archive->zip;
}

/* A file as a seekable source. It keeps its own place, since a descriptor's is shared with every
 * process that is forked from this one. */
typedef struct {
    int descriptor;
    zip_uint64_t place, bytes;
    const char *stamp;
    zip_error_t error;
} OpenFile;

static void close_file(void *file) {
    close(((OpenFile *)file)->descriptor);
}

static zip_int64_t serve_file(void *state, void *data, zip_uint64_t size,
                              zip_source_cmd_t command) {
    OpenFile *file = state;
    zip_int64_t result;
    switch (command) {
    case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    case ZIP_SOURCE_OPEN: file->place = 0; return 0;
    case ZIP_SOURCE_READ:
        result = pread(file->descriptor, data, size, (off_t)file->place);
        if (result < 0)
            zip_error_set(&file->error, ZIP_ER_READ, errno);
        file->place += result < 0 ? 0 : (zip_uint64_t)result;
        return result;
    case ZIP_SOURCE_SEEK:
        result = zip_source_seek_compute_offset(file->place, file->bytes, data, size, &file->error);
        file->place = result < 0 ? file->place : (zip_uint64_t)result;
        return result < 0 ? -1 : 0;
    case ZIP_SOURCE_TELL: return (zip_int64_t)file->place;
    case ZIP_SOURCE_STAT: {
        zip_stat_t *status = data;
        status->size = file->bytes;
        status->valid |= ZIP_STAT_SIZE;
        return sizeof *status;
    }
    case ZIP_SOURCE_ERROR: return zip_error_to_data(&file->error, data, size);
    case ZIP_SOURCE_CLOSE:
    case ZIP_SOURCE_FREE: return 0;
    default: return -1;
    }
}

static OpenFile *open_file(Arena *arena, const char *path) {
    OpenFile *file = NEW(arena, OpenFile);
    file->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (file->descriptor < 0)
        fail_with(ERROR_IO, "cannot open it: %s", strerror(errno));
    arena_defer(arena, close_file, file);
    struct stat status;
    if (fstat(file->descriptor, &status) != 0)
        return file;
    file->bytes = (zip_uint64_t)status.st_size;
    /* A program can set the time of the last write back, but not that of the last change. */
    file->stamp = string_format(arena, "%ju %ju %jd %jd.%ld", (uintmax_t)status.st_dev,
                                (uintmax_t)status.st_ino, (intmax_t)status.st_size,
                                (intmax_t)status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
    return file;
}

Archive *archive_open(Arena *arena, const char *path, const char **problem) {
    Archive *archive = NEW(arena, Archive);
    OpenFile *file = open_file(arena, path);
    *archive = (Archive){.arena = arena,
                         .path = string_copy(arena, path),
                         .stamp = file->stamp,
                         .bytes = (int64_t)file->bytes,
                         .lock = NEW(arena, pthread_mutex_t)};
    archive->file_bytes = archive->bytes;
    pthread_mutex_init(archive->lock, NULL);
    arena_defer(arena, destroy_lock, archive->lock);
    zip_error_t error;
    zip_error_init(&error);
    errno = 0;
    zip_source_t *source = zip_source_function_create(serve_file, file, &error);
    return open_source(archive, source, &error, problem) ? archive : NULL;
}

const char *archive_stamp(const Archive *archive) {
    return archive->stamp;
}

const char *archive_find_suffix(const Archive *archive, const char *suffix) {
    for (zip_int64_t i = 0; i < zip_get_num_entries(archive->zip, 0); i++) {
        const char *name = zip_get_name(archive->zip, (zip_uint64_t)i, 0);
        if (name && string_ends_with(name, suffix))
            return name;
    }
    return NULL;
}

bool archive_enter(Archive *archive, const char *name) {
    for (zip_int64_t i = 0; i < zip_get_num_entries(archive->zip, 0); i++) {
        const char *whole = zip_get_name(archive->zip, (zip_uint64_t)i, 0);
        const char *slash = whole ? strchr(whole, '/') : NULL;
        if (whole && (string_equal(whole, name) || (slash && string_equal(slash + 1, name)))) {
            int length = (int)(strlen(whole) - strlen(name));
            archive->folder = string_format(archive->arena, "%.*s", length, whole);
            return true;
        }
    }
    return false;
}

static zip_int64_t locate(Archive *archive, const char *name) {
    return zip_name_locate(archive->zip,
                           string_format(archive->arena, "%s%s", archive->folder, name), 0);
}

MemberNames archive_list(Arena *arena, const Archive *archive, const char *prefix) {
    MemberNames names = {0};
    const char *start = string_format(arena, "%s%s", archive->folder, prefix);
    for (zip_int64_t i = 0; i < zip_get_num_entries(archive->zip, 0); i++) {
        const char *name = zip_get_name(archive->zip, (zip_uint64_t)i, 0);
        if (name && string_starts_with(name, start) && !string_ends_with(name, "/") &&
            zip_name_locate(archive->zip, name, 0) == i) /* a name may be there twice */
            PUSH(arena, names, string_copy(arena, name + strlen(archive->folder)));
    }
    return names;
}

bool archive_has(Archive *archive, const char *name) {
    return locate(archive, name) >= 0;
}

static Member *find_member(Archive *archive, const char *name) {
    zip_int64_t index = locate(archive, name);
    zip_stat_t status;
    if (index < 0 || zip_stat_index(archive->zip, (zip_uint64_t)index, 0, &status) != 0)
        damaged("it has no member '%.200s'", name);
    bool is_stored = status.comp_method == ZIP_CM_STORE;
    if (status.size / MAX_COMPRESSION > (zip_uint64_t)archive->file_bytes ||
        (is_stored && status.size > (zip_uint64_t)archive->bytes))
        damaged("member '%.200s' claims more bytes than the file can hold", name);
    Member *member = NEW(archive->arena, Member);
    *member = (Member){.archive = archive,
                       .index = (zip_uint64_t)index,
                       .bytes = (int64_t)status.size,
                       .is_stored = is_stored,
                       .checksum = status.crc,
                       .name = string_copy(archive->arena, name)};
    return member;
}

static ZipCause cause_in(zip_file_t *file) {
    bool has_cause = zip_error_code_zip(zip_file_get_error(file)) != ZIP_ER_OK;
    return has_cause ? zip_cause(zip_file_get_error(file))
                     : (ZipCause){errno == ENOMEM, "wrong size"};
}

/* These take the member just opened, and are called under the lock, so they must not fail. */
typedef struct {
    int64_t offset, bytes;
    char *destination;
} Part;
typedef bool Reader(Member *member, zip_file_t *file, Part part);

/* libzip compares the checksum once a read has met the end. */
static bool read_whole(Member *member, zip_file_t *file, Part part) {
    char beyond;
    return zip_fread(file, part.destination, (zip_uint64_t)member->bytes) == member->bytes &&
           zip_fread(file, &beyond, 1) == 0;
}

static bool check_whole(Member *member, zip_file_t *file, Part unused) {
    (void)unused;
    char chunk[1 << 15];
    int64_t left = member->bytes, count = 0;
    while (!member->is_checked && (count = zip_fread(file, chunk, sizeof chunk)) > 0)
        left -= count;
    return member->is_checked |= !left && !count;
}

static bool read_stored(Member *member, zip_file_t *file, Part part) {
    (void)member;
    return zip_fseek(file, part.offset, SEEK_SET) == 0 &&
           zip_fread(file, part.destination, (zip_uint64_t)part.bytes) == part.bytes;
}

/* Compressed data cannot be read from the middle, so it is unpacked once and kept. */
static bool read_unpacked(Member *member, zip_file_t *file, Part part) {
    if (!member->unpacked && !(member->unpacked = malloc((size_t)member->bytes)))
        return false;
    member->is_checked =
        member->is_checked || read_whole(member, file, (Part){.destination = member->unpacked});
    if (member->is_checked)
        memcpy(part.destination, member->unpacked + part.offset, (size_t)part.bytes);
    return member->is_checked;
}

static void read_member(Member *member, Reader *read, Part part) {
    Archive *archive = member->archive;
    ZipCause cause = {0};
    pthread_mutex_lock(archive->lock);
    errno = 0;
    zip_file_t *file = zip_fopen_index(archive->zip, member->index, 0);
    if (!file)
        cause = zip_cause(zip_get_error(archive->zip));
    else if (!read(member, file, part))
        cause = cause_in(file);
    if (file)
        zip_fclose(file);
    pthread_mutex_unlock(archive->lock);
    if (cause.text[0])
        damaged("member '%.200s' cannot be read (%s)", member->name, zip_cause_text(&cause));
}

Bytes archive_read(Arena *arena, Archive *archive, const char *name) {
    Member *member = find_member(archive, name);
    if (member->bytes > MAX_PARSED_BYTES && member->bytes / MOST_GROWTH > archive->file_bytes)
        unsupported("member '%.200s' unpacks to %" PRId64 " bytes, and the limit is %d", name,
                    member->bytes, MAX_PARSED_BYTES);
    Bytes bytes = {arena_alloc(arena, (size_t)member->bytes + 1, 1), (size_t)member->bytes};
    read_member(member, read_whole, (Part){.destination = bytes.data});
    return bytes;
}

void archive_require_little_endian(Archive *archive) {
    if (archive_has(archive, "byteorder") &&
        !string_equal(archive_read(archive->arena, archive, "byteorder").data, "little"))
        unsupported("it was saved on a big-endian machine");
}

Json *archive_read_json(Arena *arena, Archive *archive, const char *name) {
    Arena *scratch = arena_create(arena);
    Bytes text = archive_read(scratch, archive, name);
    Json *json = json_try_parse(arena, text.data, text.size);
    arena_free(scratch);
    if (!json)
        damaged("member '%s' is not JSON", name);
    return json;
}

static void read_weight(Member *member, Reader *read, Part part) {
    Blame file, weight;
    blame_push(&file, NULL, member->archive->path);
    blame_push(&weight, "weight", member->weight);
    read_member(member, read, part);
    blame_pop(&weight);
    blame_pop(&file);
}

static void read_storage(const Storage *storage, void *destination) {
    read_weight(storage->source, read_whole, (Part){.destination = destination});
}

static void read_part(const Storage *storage, int64_t offset, int64_t bytes, void *destination) {
    Member *member = storage->source;
    if (member->is_stored)
        read_weight(member, check_whole, (Part){0});
    read_weight(member, member->is_stored ? read_stored : read_unpacked,
                (Part){offset, bytes, destination});
}

static void free_unpacked(void *member) {
    free(((Member *)member)->unpacked);
}

const Storage *archive_storage(Archive *archive, const char *name, const char *weight) {
    Storage *storage = map_get(&archive->storages, name);
    if (!storage) {
        Member *member = find_member(archive, name);
        member->weight = weight;
        storage = NEW(archive->arena, Storage);
        *storage =
            (Storage){member->bytes,          read_storage,         member,
                      .read_part = read_part, .has_checksum = true, .checksum = member->checksum};
        arena_defer(archive->arena, free_unpacked, member);
        map_put(&archive->storages, name, storage);
    }
    return storage;
}

/* A stored member as a seekable source, so that an inner zip need not be held in memory. */
typedef struct {
    const Member *member;
    zip_file_t *file;
    zip_error_t error;
} Inner;

static zip_int64_t serve_inner(void *state, void *data, zip_uint64_t size,
                               zip_source_cmd_t command) {
    Inner *inner = state;
    switch (command) {
    case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    case ZIP_SOURCE_OPEN:
        inner->file = zip_fopen_index(inner->member->archive->zip, inner->member->index, 0);
        return inner->file ? 0 : -1;
    case ZIP_SOURCE_READ: return zip_fread(inner->file, data, size);
    case ZIP_SOURCE_SEEK: {
        const zip_source_args_seek_t *seek = data;
        return zip_fseek(inner->file, seek->offset, seek->whence);
    }
    case ZIP_SOURCE_TELL: return zip_ftell(inner->file);
    case ZIP_SOURCE_CLOSE: zip_fclose(inner->file); return 0;
    case ZIP_SOURCE_STAT: {
        zip_stat_t *status = data;
        status->size = (zip_uint64_t)inner->member->bytes;
        status->valid |= ZIP_STAT_SIZE;
        return sizeof *status;
    }
    case ZIP_SOURCE_ERROR:
        zip_error_set(&inner->error, ZIP_ER_INCONS, 0);
        return zip_error_to_data(&inner->error, data, size);
    case ZIP_SOURCE_FREE: return 0;
    default: return -1;
    }
}

Archive *archive_open_member(Archive *outer, const char *name) {
    Arena *arena = outer->arena;
    Inner *inner = NEW(arena, Inner);
    inner->member = find_member(outer, name);
    Archive *archive = NEW(arena, Archive);
    *archive = (Archive){.arena = arena,
                         .path = outer->path,
                         .bytes = inner->member->bytes,
                         .file_bytes = outer->file_bytes,
                         .lock = outer->lock};
    Bytes inflated = inner->member->is_stored ? (Bytes){0} : archive_read(arena, outer, name);
    zip_error_t error;
    zip_error_init(&error);
    errno = 0;
    zip_source_t *source = inflated.data
                               ? zip_source_buffer_create(inflated.data, inflated.size, 0, &error)
                               : zip_source_function_create(serve_inner, inner, &error);
    const char *problem;
    if (!open_source(archive, source, &error, &problem))
        damaged("member '%s' cannot be opened (%s)", name, problem);
    return archive;
}
