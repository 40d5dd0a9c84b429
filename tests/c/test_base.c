/* Arenas, errors, maps, text, dtypes, tensors and files. */
#include "support/files.h"

#include "base/file.h"
#include "base/integer.h"
#include "base/map.h"
#include "base/tensor.h"
#include "base/work_folder.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

TEST(allocations_are_zeroed_aligned_and_apart) {
    uint64_t random = 1;
    for (int i = 0; i < 2000; i++) {
        size_t size = (size_t)random_int(&random, 0, i % 100 ? 200 : 100000);
        char *memory = arena_alloc(arena, size, 1);
        assert_int_equal((uintptr_t)memory % (size >= 64 ? 64 : 16), 0);
        assert_null(memchr(memory, 1, size));
        memset(memory, 1, size);
    }
    LIST(int) list = {0};
    for (int i = 0; i < 1000; i++)
        PUSH(arena, list, list.count);
    FOR_EACH (item, list)
        assert_int_equal(*item, item - list.items);
    assert_int_equal(list.count, 1000);
}

typedef struct {
    Text *log;
    char letter;
} Resource;

static void release(void *argument) {
    Resource *resource = argument;
    text_add(resource->log, "%c", resource->letter);
}

TEST(resources_go_once_children_and_latest_first) {
    Text log = text_start(arena);
    Resource resources[] = {{&log, 'a'}, {&log, 'b'}, {&log, 'c'}, {&log, 'd'}, {&log, 'e'}};
    Arena *parent = arena_create(arena), *children[3];
    arena_defer(parent, release, &resources[0]);
    arena_defer(parent, release, &resources[1]);
    for (int i = 0; i < 3; i++)
        arena_defer(children[i] = arena_create(parent), release, &resources[2 + i]);
    arena_free(children[1]);
    arena_free(parent);
    assert_string_equal(log.chars, "decba");
}

TEST(postponed_frees_happen_in_their_order) {
    Text log = text_start(arena);
    Resource resources[] = {{&log, 'a'}, {&log, 'b'}};
    Arena *parent = arena_create(arena), *child = arena_create(parent);
    arena_defer(parent, release, &resources[0]);
    arena_defer(child, release, &resources[1]);
    arena_postpone_frees();
    arena_free(child);
    arena_free(parent);
    size_t released_early = log.length;
    arena_resume_frees(false);
    assert_int_equal(released_early, 0);
    assert_string_equal(log.chars, "ba");
}

static void allocate_too_much(void *arena) {
    arena_alloc(arena, SIZE_MAX / 2, 8);
}

static void make_huge_tensor(void *arena) {
    tensor_create(arena, F32, 2, (int64_t[]){1LL << 40, 1LL << 40});
}

static void make_negative_tensor(void *arena) {
    tensor_create(arena, F32, 2, (int64_t[]){-1, -1});
}

TEST(impossible_sizes_are_errors) {
    assert_fails(allocate_too_much, arena, ERROR_MEMORY, "out of memory");
    assert_fails(make_huge_tensor, arena, ERROR_INVALID, "64 bits");
    assert_fails(make_negative_tensor, arena, ERROR_INVALID, "negative extent -1");
}

static void fail_in_layer(void *name) {
    Blame blame;
    blame_push(&blame, "layer", name);
    reject("%d is wrong", 7);
}

TEST(errors_name_their_blames) {
    Blame file;
    blame_push(&file, NULL, "a.pt2");
    Error named, unnamed;
    assert_false(attempt(fail_in_layer, "fc", &named));
    assert_false(attempt(fail_in_layer, "", &unnamed));
    blame_pop(&file);
    assert_string_equal(named.message, "a.pt2: layer 'fc': 7 is wrong");
    assert_string_equal(unnamed.message, "a.pt2: 7 is wrong");
    assert_fails(fail_in_layer, string_format(arena, "%9000s", ""), ERROR_INVALID, "7 is wrong");
}

TEST(maps_keep_their_slots_as_they_grow) {
    Map map = map_start(arena);
    assert_null(map_get(&map, ""));
    void **first = map_slot(&map, "", 0);
    for (int i = 0; i < 5000; i++) {
        char *key = string_format(arena, "%d", i);
        map_put(&map, key, key);
    }
    assert_ptr_equal(map_slot(&map, "", 0), first);
    for (int i = 0; i < 5000; i++) {
        char *key = string_format(arena, "%d", i);
        assert_string_equal(map_get(&map, key), key);
    }
    assert_null(map_get(&map, "5000"));
    assert_null(map_find(&map, "1\0", 2));
}

TEST(strange_bytes_are_escaped) {
    static const char *const cases[][3] = {
        {"a\"b\\", "\"a\\\"b\\\\\"", "a\"b\\"},
        {"\x1b[2J\n", "\"\\u001b[2J\\u000a\"", "\\x1b[2J\\x0a"},
        {"\xc3\xa9\xf0\x9f\x99\x82", "\"\xc3\xa9\xf0\x9f\x99\x82\"", "\xc3\xa9\xf0\x9f\x99\x82"},
        {"\xc2\x9b", "\"\\u009b\"", "\\xc2\\x9b"},
        {"\xc0\xaf", "\"\\ufffd\\ufffd\"", "\\xc0\\xaf"},
        {"\xed\xa0\x80", "\"\\ufffd\\ufffd\\ufffd\"", "\\xed\\xa0\\x80"},
        {"\xf8\x90\x80\x80", "\"\\ufffd\\ufffd\\ufffd\\ufffd\"", "\\xf8\\x90\\x80\\x80"},
        {"\xe2\x82", "\"\\ufffd\\ufffd\"", "\\xe2\\x82"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Text text = text_start(arena);
        text_add_quoted(&text, cases[i][0]);
        assert_string_equal(text.chars, cases[i][1]);
        assert_string_equal(string_printable(arena, cases[i][0]), cases[i][2]);
    }
}

TEST(reals_read_back) {
    Text text = text_start(arena);
    static const double values[] = {0.1, -0.0, 1e-5, 0.1 + 0.2, -INFINITY, NAN};
    for (int i = 0; i < COUNT_OF(values); i++) {
        text_add_real(&text, values[i]);
        text_add(&text, " ");
    }
    assert_string_equal(text.chars, "0.1 -0 1e-05 0.30000000000000004 -inf nan ");
    for (uint64_t random = 1, i = 0; i < 1000; i++) {
        double value = ldexp(random_real(&random), (int)random_int(&random, -1070, 1020));
        text = text_start(arena);
        text_add_real(&text, value);
        assert_true(string_to_real(text.chars, NULL) == value);
    }
}

static uint16_t half_bits(DType dtype, double value) {
    uint16_t bits;
    scalar_store(dtype, &bits, 0, (Scalar){.real = value});
    return bits;
}

TEST(every_half_survives_and_ties_go_to_even) {
    for (DType dtype = F16; dtype <= BF16; dtype++) {
        uint16_t infinity = half_bits(dtype, INFINITY);
        assert_int_equal(infinity, dtype == F16 ? 0x7c00 : 0x7f80);
        assert_int_equal(half_bits(dtype, 1), dtype == F16 ? 0x3c00 : 0x3f80);
        assert_true(isnan(scalar_convert((Scalar){.real = NAN}, F64, dtype).real));
        for (uint16_t bits = 0; bits + 1 < infinity; bits++) {
            uint16_t pair[] = {bits, bits + 1};
            double low = scalar_load(dtype, pair, 0).real, high = scalar_load(dtype, pair, 1).real;
            float tie = (float)((low + high) / 2);
            assert_int_equal(half_bits(dtype, -low), bits | 0x8000);
            assert_int_equal(half_bits(dtype, tie), pair[bits % 2]);
            assert_int_equal(half_bits(dtype, nextafterf(tie, 0)), pair[0]);
            assert_int_equal(half_bits(dtype, nextafterf(tie, INFINITY)), pair[1]);
        }
    }
    assert_int_equal(half_bits(F16, 65519), 0x7bff);
    assert_int_equal(half_bits(F16, 65520), 0x7c00);
}

TEST(conversions_truncate_and_wrap) {
    static const struct {
        double value;
        DType to;
        int64_t expected;
    } cases[] = {{-2.9, I32, -2}, {200, I8, -56},        {-1, U8, 255},          {0.5, BOOL, 1},
                 {NAN, BOOL, 1},  {NAN, I64, INT64_MIN}, {1e30, I64, INT64_MIN}, {-0.0, BOOL, 0}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(scalar_convert((Scalar){.real = cases[i].value}, F64, cases[i].to).integer,
                         cases[i].expected);
    assert_int_equal(scalar_convert((Scalar){.integer = 256}, I32, BOOL).integer, 1);
    assert_true(scalar_convert((Scalar){.integer = (1 << 24) + 1}, I32, F32).real == 1 << 24);
    assert_int_equal(scalar_lowest(I16).integer, -32768);
    assert_int_equal(scalar_highest(U8).integer, 255);
    assert_int_equal(scalar_lowest(I64).integer, INT64_MIN);
    assert_int_equal(floor_div(-7, 2), -4);
    assert_int_equal(floor_mod(-7, 2), 1);
    assert_int_equal(ceil_div(-7, 2), -3);
}

static void read_file(void *argument) {
    const Text *path = argument;
    file_read(path->arena, path->chars);
}

static void write_file(void *argument) {
    const Text *path = argument;
    file_write(path->arena, path->chars, "x", 1);
}

TEST(files_are_replaced_whole) {
    const char *folder = temporary_folder(arena), *path = put_file(arena, folder, "a", "older");
    const char *link = string_format(arena, "%s/link", folder);
    assert_int_equal(chmod(path, 0600) | symlink(path, link), 0);
    file_write(arena, link, "n\0w", 3);
    Bytes bytes = file_read(arena, path);
    assert_int_equal(bytes.size, 3);
    assert_memory_equal(bytes.data, "n\0w", 4);
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    assert_int_equal(status.st_mode & 0777, 0600);
    assert_int_equal(find_files(arena, folder, "*").count, 2);

    Text other = text_start(arena);
    text_add(&other, "%s", folder);
    assert_fails(read_file, &other, ERROR_IO, "cannot read it");
    text_add(&other, "/absent/b");
    assert_fails(read_file, &other, ERROR_IO, "absent/b: cannot open it");
    assert_fails(write_file, &other, ERROR_IO, "absent/b: cannot write it");
}

static void write_over(Arena *arena, Draft *draft, void *path) {
    draft_add(draft, "outer", 5);
    file_write(arena, path, "inner", 5);
}

static void die_writing(Arena *arena, Draft *draft, void *unused) {
    (void)arena, (void)unused;
    draft_add(draft, "half", 4);
    raise(SIGKILL);
}

static void start_writing(void *path) {
    file_write_with(arena_create(NULL), path, die_writing, NULL);
}

TEST(only_the_drafts_of_dead_writers_are_swept) {
    const char *folder = temporary_folder(arena);
    char *path = string_format(arena, "%s/out", folder);
    await_process(start_process(start_writing, string_format(arena, "%s.checkpoint", path)));
    await_process(start_process(start_writing, path));
    assert_int_equal(find_files(arena, folder, "out.taper-*.tmp").count, 1);
    put_file(arena, folder, "out.2024-01.tmp", "the user's");
    put_file(arena, folder, "outer.taper-1-0.tmp", "perhaps a live one, on another host");
    const char *old = put_file(arena, folder, "other.taper-1-0.tmp", "");
    assert_int_equal(utimensat(AT_FDCWD, old, (struct timespec[]){{1, 0}, {1, 0}}, 0), 0);
    file_write_with(arena, path, write_over, path);
    assert_string_equal(file_read(arena, path).data, "outer");
    Paths left = find_files(arena, folder, "*.tmp");
    assert_int_equal(left.count, 2);
    assert_true(strstr(left.items[0], "out.2024") && strstr(left.items[1], "outer."));
}

static void die_working(void *parent) {
    Arena *arena = arena_create(NULL);
    put_file(arena, work_folder_create(arena, parent, "work-"), "deep/file", "");
    raise(SIGKILL);
}

TEST(only_the_work_folders_of_dead_processes_are_swept) {
    char *parent = temporary_folder(arena);
    await_process(start_process(die_working, parent));
    Arena *own = arena_create(arena);
    const char *live = work_folder_create(own, parent, "work-");
    assert_int_equal(find_files(arena, parent, "*").count, 2);
    work_folders_sweep(arena, parent, "work-");
    Paths left = find_files(arena, parent, "*");
    assert_true(left.count == 1 && string_equal(left.items[0], live));
    arena_free(own);
    assert_int_equal(find_files(arena, parent, "*").count, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(allocations_are_zeroed_aligned_and_apart),
        cmocka_unit_test(resources_go_once_children_and_latest_first),
        cmocka_unit_test(postponed_frees_happen_in_their_order),
        cmocka_unit_test(impossible_sizes_are_errors),
        cmocka_unit_test(errors_name_their_blames),
        cmocka_unit_test(maps_keep_their_slots_as_they_grow),
        cmocka_unit_test(strange_bytes_are_escaped),
        cmocka_unit_test(reals_read_back),
        cmocka_unit_test(every_half_survives_and_ties_go_to_even),
        cmocka_unit_test(conversions_truncate_and_wrap),
        cmocka_unit_test(files_are_replaced_whole),
        cmocka_unit_test(only_the_drafts_of_dead_writers_are_swept),
        cmocka_unit_test(only_the_work_folders_of_dead_processes_are_swept),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
