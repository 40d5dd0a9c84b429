#include "support/files.h"

#include "data/arrays.h"
#include "data/format.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    Arena *arena;
    Bytes bytes;
} Reading;

static void read_by_content(void *argument) {
    Reading *reading = argument;
    FileFormat format = format_of(reading->bytes);
    if (format == FORMAT_NPZ)
        npz_parse(reading->arena, reading->bytes);
    else if (format == FORMAT_SAFETENSORS)
        safetensors_parse(reading->arena, reading->bytes);
    else
        npy_parse(reading->arena, reading->bytes);
}

static void assert_refused(Arena *arena, Bytes bytes, ErrorKind kind, const char *words) {
    assert_fails(read_by_content, &(Reading){arena, bytes}, kind, words);
}

/* Both formats are an opening, the header's length, the header and the data. */
static Bytes join(Text file, size_t length_bytes, const char *header, const void *data,
                  size_t size) {
    uint64_t length = strlen(header);
    text_add_bytes(&file, (const char *)&length, length_bytes);
    text_add(&file, "%s", header);
    text_add_bytes(&file, data, size);
    return (Bytes){file.chars, file.length};
}

static Bytes npy(Arena *arena, int version, const char *header, const void *data, size_t size) {
    Text file = text_start(arena);
    text_add(&file, "\x93NUMPY%c%c", version, 0);
    return join(file, version == 1 ? 2 : 4, header, data, size);
}

static Bytes simple_npy(Arena *arena, const char *dtype, const char *shape, size_t size) {
    const char *header =
        string_format(arena, "{'descr': %s, 'fortran_order': False, 'shape': %s}", dtype, shape);
    return npy(arena, 1, header, arena_alloc(arena, size, 1), size);
}

static Bytes safetensors(Arena *arena, const char *table, const void *data, size_t size) {
    return join(text_start(arena), 8, table, data, size);
}

static void assert_holds(Arena *arena, const Tensor *tensor, const char *expected) {
    Text text = text_start(arena);
    text_add(&text, "%s", tensor_describe(arena, tensor));
    for (int64_t i = 0; i < tensor_count(tensor); i++)
        text_add(&text, " %g", tensor_get(tensor, i));
    assert_string_equal(text.chars, expected);
    assert_int_equal((uintptr_t)tensor->data % (size_t)dtype_info[tensor->dtype].bytes, 0);
}

TEST(npy_of_every_version_and_alignment) {
    const float values[] = {1.5F, -2};
    for (int version = 1; version <= 3; version++) {
        for (int padding = 0; padding < 4; padding++) {
            const char *header = string_format(
                arena, "{\"shape\":(1L,2L),'descr':'<f4','fortran_order':False, }%*s\n", padding,
                "");
            Tensor tensor = npy_parse(arena, npy(arena, version, header, values, sizeof values));
            assert_holds(arena, &tensor, "float32[1, 2] 1.5 -2");
        }
    }
}

TEST(npy_big_endian_in_column_order) {
    const char *header = "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3)}";
    Tensor tensor = npy_parse(arena, npy(arena, 1, header, "\0\1\0\4\0\2\0\5\0\3\1\0", 12));
    assert_holds(arena, &tensor, "int16[2, 3] 1 2 3 4 5 256");
}

TEST(npy_scalars_empties_and_bools) {
    Tensor scalar = npy_parse(arena, simple_npy(arena, "'<f8'", "()", 8));
    assert_holds(arena, &scalar, "float64[] 0");
    Tensor empty = npy_parse(arena, simple_npy(arena, "'<i8'", "(0, 3)", 0));
    assert_holds(arena, &empty, "int64[0, 3]");
    const char *header = "{'descr': '|b1', 'fortran_order': False, 'shape': (3,)}";
    assert_memory_equal(npy_parse(arena, npy(arena, 1, header, "\0\1\xff", 3)).data, "\0\1\1", 3);
}

TEST(npy_faults_are_named) {
    static const struct {
        const char *dtype, *shape;
        ErrorKind kind;
        const char *words;
    } cases[] = {
        {"'<f4'", "(3,)", ERROR_INVALID, "cut short: float32[3] takes 12 bytes, and there are 8"},
        {"'<f4'", "(1,)", ERROR_INVALID, "damaged: float32[1] takes 4 bytes"},
        {"'<f4'", "(-2,)", ERROR_INVALID, "header is damaged"},
        {"'<f4'", "(4294967296, 4294967296)", ERROR_INVALID, "64 bits"},
        {"'<f4'", "(99999999999999999999,)", ERROR_INVALID, "64 bits"},
        {"'<f4'", "(1,1,1,1,1,1,1,1,1,1,1,1,2)", ERROR_UNSUPPORTED, "more than 12 dimensions"},
        {"'<c8'", "(1,)", ERROR_UNSUPPORTED, "'<c8'"},
        {"'|O'", "(1,)", ERROR_UNSUPPORTED, "pickled"},
        {"[('a', '<f4')]", "(2,)", ERROR_UNSUPPORTED, "structured"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_refused(arena, simple_npy(arena, cases[i].dtype, cases[i].shape, 8), cases[i].kind,
                       cases[i].words);
    assert_refused(arena, npy(arena, 4, "{}", "", 0), ERROR_UNSUPPORTED, "version 4");
    assert_refused(arena, npy(arena, 1, "{'descr': '<f4'}", "abcd", 4), ERROR_INVALID, "damaged");
}

static Bytes two_safetensors(Arena *arena, const char *second) {
    const char *table = string_format(
        arena,
        "{\"__metadata__\": {}, \"b\": {\"dtype\": \"BF16\", \"shape\": [1], \"data_offsets\": "
        "[1, 3]}, \"a\": {%s}}",
        second);
    return safetensors(arena, table, "\7\xc0\x3f", 3);
}

static const char sound_entry[] = "\"dtype\": \"U8\", \"shape\": [], \"data_offsets\": [0, 1]";

TEST(safetensors_by_name) {
    TensorList tensors = safetensors_parse(arena, two_safetensors(arena, sound_entry));
    assert_int_equal(tensors.count, 2);
    assert_string_equal(tensors.items[0].name, "b");
    assert_holds(arena, &tensors.items[0].tensor, "bfloat16[1] 1.5");
    assert_holds(arena, &tensors.items[1].tensor, "uint8[] 7");
}

TEST(safetensors_faults_are_named) {
    static const char *const cases[][3] = {
        {"[2]", "[0, 1]", "tensor 'a': it is cut short"},
        {"[2]", "[0, 2]", "tensor 'b': its data overlaps"},
        {"[9]", "[0, 9]", "ends at byte 9 of 3"},
        {"[-1]", "[0, 1]", "other than a size"},
        {"[1.0]", "[0, 1]", "other than a size"},
        {"1", "[0, 1]", "not a JSON array"},
        {"[1]", "[1, 0]", "not a range"},
        {"[1]", "[0]", "not a range"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *entry =
            string_format(arena, "\"dtype\": \"U8\", \"shape\": %s, \"data_offsets\": %s",
                          cases[i][0], cases[i][1]);
        assert_refused(arena, two_safetensors(arena, entry), ERROR_INVALID, cases[i][2]);
    }
    assert_refused(arena, two_safetensors(arena, "\"dtype\": \"F8_E4M3\""), ERROR_UNSUPPORTED,
                   "F8_E4M3");
    assert_refused(arena, safetensors(arena, "{}", "x", 1), ERROR_INVALID, "belong to no tensor");
}

static Bytes written(Arena *arena, TensorList tensors) {
    char path[] = "/tmp/taper-test-XXXXXX";
    close(mkstemp(path));
    npz_write(arena, path, tensors);
    Bytes bytes = file_read(arena, path);
    unlink(path);
    return bytes;
}

static TensorList one_of_each_dtype(Arena *arena) {
    TensorList tensors = {0};
    for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        Tensor tensor = tensor_create(arena, dtype, 2, (int64_t[]){1, 2});
        tensor_set(&tensor, 1, 1);
        PUSH(arena, tensors, (NamedTensor){dtype_info[dtype].name, tensor});
    }
    return tensors;
}

TEST(npz_round_trip) {
    TensorList tensors = one_of_each_dtype(arena);
    PUSH(arena, tensors, (NamedTensor){"none", tensor_create(arena, F32, 1, (int64_t[]){0})});
    TensorList read = npz_parse(arena, written(arena, tensors));
    assert_int_equal(read.count, DTYPE_COUNT + 1);
    for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        const char *stored = dtype_info[dtype == BF16 ? F32 : dtype].name;
        assert_string_equal(read.items[dtype].name, dtype_info[dtype].name);
        assert_holds(arena, &read.items[dtype].tensor,
                     string_format(arena, "%s[1, 2] 0 1", stored));
    }
    assert_holds(arena, &read.items[DTYPE_COUNT].tensor, "float32[0]");
    assert_int_equal(npz_parse(arena, written(arena, (TensorList){0})).count, 0);
}

TEST(safetensors_round_trip) {
    TensorList tensors = one_of_each_dtype(arena);
    PUSH(arena, tensors, (NamedTensor){"\"none\"", tensor_create(arena, F32, 1, (int64_t[]){0})});
    PropertyList given = {0}, found;
    PUSH(arena, given, (Property){"version", "1"});
    PUSH(arena, given, (Property){"a\nb", "{\"c\": 2}"});
    const char *path = string_format(arena, "%s/a.safetensors", temporary_folder(arena));
    safetensors_write(arena, path, tensors, given);
    Bytes bytes = file_read(arena, path);
    TensorList read = safetensors_parse_all(arena, bytes, &found);
    assert_int_equal(read.count, DTYPE_COUNT + 1);
    for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        const Tensor *tensor = &read.items[dtype].tensor;
        assert_string_equal(read.items[dtype].name, dtype_info[dtype].name);
        assert_holds(arena, tensor, string_format(arena, "%s[1, 2] 0 1", dtype_info[dtype].name));
        assert_in_range((char *)tensor->data - bytes.data, 0, bytes.size); /* it was aligned */
    }
    assert_string_equal(read.items[DTYPE_COUNT].name, "\"none\"");
    assert_int_equal(found.count, 2);
    assert_string_equal(found.items[1].key, given.items[1].key);
    assert_string_equal(found.items[1].value, given.items[1].value);
}

TEST(npz_checksum_is_checked) {
    Bytes bytes = written(arena, one_of_each_dtype(arena));
    char *float_one = memmem(bytes.data, bytes.size, "\0\0\0\0\0\0\xf0\x3f", 8);
    assert_non_null(float_one);
    float_one[0] = 1;
    assert_refused(arena, bytes, ERROR_INVALID, "array 'float64': it is damaged");
}

/* Under the sanitizers, this also finds reads outside the file. */
TEST(damage_is_never_a_crash) {
    Bytes files[] = {simple_npy(arena, "'<f4'", "(2, 3)", 24), two_safetensors(arena, sound_entry),
                     written(arena, one_of_each_dtype(arena))};
    uint64_t seed = 1;
    for (const Bytes *file = files; file < files + COUNT_OF(files); file++) {
        for (size_t size = 0; size < 4 * file->size; size++) {
            bool cut = size < file->size;
            Reading reading = {arena_create(arena), {NULL, cut ? size : file->size}};
            reading.bytes.data = arena_copy(reading.arena, file->data, reading.bytes.size, 1);
            if (!cut)
                reading.bytes.data[random_int(&seed, 0, (int64_t)file->size - 1)] =
                    (char)random_int(&seed, 0, 255);
            Error error;
            bool read = attempt(read_by_content, &reading, &error);
            assert_false(cut && read);
            assert_true(read || error.kind == ERROR_INVALID || error.kind == ERROR_UNSUPPORTED);
            arena_free(reading.arena);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(npy_of_every_version_and_alignment),
        cmocka_unit_test(npy_big_endian_in_column_order),
        cmocka_unit_test(npy_scalars_empties_and_bools),
        cmocka_unit_test(npy_faults_are_named),
        cmocka_unit_test(safetensors_by_name),
        cmocka_unit_test(safetensors_faults_are_named),
        cmocka_unit_test(npz_round_trip),
        cmocka_unit_test(safetensors_round_trip),
        cmocka_unit_test(npz_checksum_is_checked),
        cmocka_unit_test(damage_is_never_a_crash),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
