/* NumPy's .npz: a zip archive of .npy files. */
#include "data/arrays.h"

#include "base/checksum.h"
#include "base/limits.h"
#include "base/map.h"
#include "base/text.h"
#include "base/zip_error.h"
#include "base/zip_writer.h"
#include "data/array_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <zip.h>

static void close_zip(void *zip) {
    zip_discard(zip);
}

/* With a stream, that is read in place of `bytes`, and belongs to the archive. */
static zip_t *open_archive(Arena *arena, Bytes bytes, FILE *stream) {
    zip_error_t error;
    zip_error_init(&error);
    errno = 0;
    zip_source_t *source = stream ? zip_source_filep_create(stream, 0, -1, &error)
                                  : zip_source_buffer_create(bytes.data, bytes.size, 0, &error);
    if (stream && !source)
        fclose(stream);
    zip_t *zip = source ? zip_open_from_source(source, ZIP_RDONLY, &error) : NULL;
    if (!zip) {
        ZipCause cause = zip_cause(&error);
        zip_error_fini(&error);
        zip_source_free(source);
        reject("the archive is damaged or cut short (%s)", zip_cause_text(&cause));
    }
    arena_defer(arena, close_zip, zip);
    return zip;
}

static _Noreturn void reject_for(const char *fault, zip_error_t *error) {
    ZipCause cause = zip_cause(error);
    reject("%s (%s)", fault, zip_cause_text(&cause));
}

static void close_entry(void *entry) {
    zip_fclose(entry);
}

static zip_file_t *open_entry(Arena *arena, zip_t *zip, const zip_stat_t *status) {
    errno = 0;
    zip_file_t *entry = zip_fopen_index(zip, status->index, 0);
    if (!entry)
        reject_for("it cannot be read", zip_get_error(zip));
    arena_defer(arena, close_entry, entry);
    return entry;
}

static size_t read_some(zip_file_t *entry, char *destination, size_t bytes) {
    errno = 0;
    zip_int64_t count = zip_fread(entry, destination, bytes);
    if (count < 0)
        reject_for("it is damaged", zip_file_get_error(entry));
    return (size_t)count;
}

static Bytes read_entry(Arena *arena, zip_t *zip, const zip_stat_t *status) {
    Arena *scratch = arena_create(arena);
    zip_file_t *entry = open_entry(scratch, zip, status);
    Bytes bytes = {arena_alloc(arena, status->size + 1, 1), 0};
    /* Asking for a byte too many reaches the end, where libzip checks the CRC. */
    for (size_t count = 1; count > 0 && bytes.size <= status->size; bytes.size += count)
        count = read_some(entry, bytes.data + bytes.size, status->size + 1 - bytes.size);
    if (bytes.size != status->size)
        reject("it is damaged (its size is not the recorded one)");
    arena_free(scratch);
    return bytes;
}

static void refuse_torch_archive(zip_t *zip) {
    if (zip_name_locate(zip, "data.pkl", ZIP_FL_NODIR) >= 0)
        reject("it comes from torch.save; save inputs with numpy.save or numpy.savez instead");
    if (zip_name_locate(zip, "archive_format", ZIP_FL_NODIR) >= 0)
        reject("it is a model, where an input was expected");
}

static zip_stat_t status_of(zip_t *zip, int64_t index) {
    zip_stat_t status;
    errno = 0;
    if (zip_stat_index(zip, (zip_uint64_t)index, 0, &status) != 0)
        reject_for("the archive is damaged", zip_get_error(zip));
    return status;
}

/* By their names alone. */
static StoredArrays list_arrays(Arena *arena, zip_t *zip, uint64_t archive_bytes) {
    refuse_torch_archive(zip);
    StoredArrays arrays = {0};
    Map seen = map_start(arena);
    for (zip_int64_t i = 0; i < zip_get_num_entries(zip, 0); i++) {
        zip_stat_t status = status_of(zip, i);
        char *name = string_copy(arena, status.name);
        if (string_ends_with(name, ".npy"))
            name[strlen(name) - strlen(".npy")] = '\0';
        Blame blame;
        blame_push(&blame, "array", name);
        if (map_get(&seen, name))
            reject("the archive holds it twice");
        map_put(&seen, name, name);
        if (status.size / MAX_COMPRESSION > archive_bytes)
            reject("it is damaged (its recorded size is more than the archive can hold)");
        PUSH(arena, arrays, (StoredArray){.name = name});
        blame_pop(&blame);
    }
    return arrays;
}

TensorList npz_parse(Arena *arena, Bytes bytes) {
    Arena *scratch = arena_create(arena);
    zip_t *zip = open_archive(scratch, bytes, NULL);
    StoredArrays arrays = list_arrays(arena, zip, bytes.size);
    TensorList tensors = {0};
    for (int i = 0; i < arrays.count; i++) {
        zip_stat_t status = status_of(zip, i);
        Blame blame;
        blame_push(&blame, "array", arrays.items[i].name);
        Tensor tensor = npy_parse(arena, read_entry(arena, zip, &status));
        PUSH(arena, tensors, (NamedTensor){arrays.items[i].name, tensor});
        blame_pop(&blame);
    }
    arena_free(scratch);
    return tensors;
}

void npz_list(ArrayFile *file) {
    int copy = fcntl(file->descriptor, F_DUPFD_CLOEXEC, 0);
    file->stream = copy < 0 ? NULL : fdopen(copy, "rb");
    if (!file->stream) {
        int cause = errno;
        if (copy >= 0)
            close(copy);
        fail_with(ERROR_IO, "cannot open it: %s", strerror(cause));
    }
    file->zip = open_archive(file->arena, (Bytes){0}, file->stream);
    file->arrays = list_arrays(file->arena, file->zip, (uint64_t)file->bytes);
}

/* libzip does not tell where a member starts, but leaves its stream just after what it has read.
 * Returns -1 unless the file shows that this is so. */
static int64_t find_start(Arena *arena, const ArrayFile *file, Bytes opening) {
    int64_t start = ftello(file->stream) - (int64_t)opening.size;
    if (start < 0)
        return -1;
    char *found = NEW_ARRAY(arena, char, opening.size);
    stored_read(file->descriptor, start, (int64_t)opening.size, found);
    return memcmp(found, opening.data, opening.size) == 0 ? start : -1;
}

void npz_locate(ArrayFile *file, int index) {
    Arena *scratch = arena_create(file->arena);
    zip_stat_t status = status_of(file->zip, index);
    zip_file_t *entry = open_entry(scratch, file->zip, &status);
    Bytes chunk = {NEW_ARRAY(scratch, char, STREAM_CHUNK_BYTES + 1), 0};
    chunk.size = read_some(entry, chunk.data, STREAM_CHUNK_BYTES);
    StoredArray array = npy_describe(scratch, chunk);
    stored_check_size(scratch, &array.tensor, status.size - (uint64_t)array.offset);
    uint32_t header_checksum = checksum_add(0, chunk.data, (size_t)array.offset);
    bool plain = status.comp_method == ZIP_CM_STORE && !array.big_endian && !array.column_major;
    int64_t start = plain ? find_start(scratch, file, chunk) : -1;
    while (start >= 0 && read_some(entry, chunk.data, STREAM_CHUNK_BYTES))
        continue; /* to the end, where libzip checks the CRC */
    arena_free(scratch);
    if (start >= 0)
        array.offset += start;
    else
        npy_attach(file->arena, &array, read_entry(file->arena, file->zip, &status));
    array.name = file->arrays.items[index].name;
    size_t bytes = (size_t)tensor_bytes(&array.tensor);
    array.checksum = start >= 0 ? checksum_of_rest(status.crc, header_checksum, bytes)
                                : checksum_add(0, array.tensor.data, bytes);
    array.entry_checksum = status.crc;
    file->arrays.items[index] = array;
}

static const void *read_values(Arena *scratch, const void *values) {
    (void)scratch;
    return values;
}

static void write_arrays(Arena *arena, Draft *draft, void *tensors) {
    ZipMembers members = {0};
    FOR_EACH (named, *(TensorList *)tensors) {
        Tensor tensor = npy_storable(arena, &named->tensor);
        PUSH(arena, members,
             (ZipMember){.name = string_format(arena, "%s.npy", named->name),
                         .head = npy_header(arena, &tensor),
                         .body_bytes = (size_t)tensor_bytes(&tensor),
                         .read_body = read_values,
                         .source = tensor.data});
    }
    draft_add_zip(arena, draft, members);
}

void npz_write(Arena *arena, const char *path, TensorList tensors) {
    file_write_with(arena, path, write_arrays, &tensors);
}
