/* The tuning database. */
#include "base/file.h"
#include "compile/tunings.h"
#include "support/files.h"
#include "support/support.h"

#include <string.h>
#include <unistd.h>

static TuningPlace place_in(Arena *arena) {
    return (TuningPlace){string_format(arena, "%s/tuning", temporary_folder(arena)), NULL,
                         device_find(arena, NULL, "x86-64-v3"), 2};
}

static void write_rows(Arena *arena, const TuningPlace *place, const char *key, int rows) {
    Tuning entry = {key, .finished = true};
    setting_put(&entry.setting, KNOB_TILE_ROWS, rows);
    tunings_write(arena, place, 1, &entry);
}

static int rows_of(Arena *arena, const TuningPlace *place, const char *key) {
    Tunings tunings = tunings_read(arena, place, true);
    const Setting *setting = map_get(&tunings.settings, key);
    return setting ? setting->values[KNOB_TILE_ROWS] : 0;
}

TEST(entries_are_kept_apart_by_target_and_threads) {
    TuningPlace place = place_in(arena), more = place, wider = place;
    more.threads = 3;
    wider.device = device_find(arena, NULL, "x86-64-v4");
    write_rows(arena, &place, "a", 1);
    write_rows(arena, &more, "a", 2);
    write_rows(arena, &wider, "a", 3);
    write_rows(arena, &place, "a", 4);
    assert_int_equal(rows_of(arena, &place, "a"), 4);
    assert_int_equal(rows_of(arena, &more, "a"), 2);
    assert_int_equal(rows_of(arena, &wider, "a"), 3);
    assert_int_equal(tunings_read(arena, &place, true).entries.count, 1);
}

typedef struct {
    Arena *arena;
    TuningPlace place;
} Use;

enum { PROCESSES = 8, ENTRIES = 10 };

static void write_many(void *argument) {
    const Use *use = argument;
    for (int i = 0; i < ENTRIES; i++)
        write_rows(use->arena, &use->place, string_format(use->arena, "%d-%d", getpid(), i), 1 + i);
}

TEST(processes_that_write_at_once_lose_nothing) {
    Use use = {arena, place_in(arena)};
    int processes[PROCESSES];
    for (int i = 0; i < PROCESSES; i++)
        processes[i] = start_process(write_many, &use);
    for (int i = 0; i < PROCESSES; i++)
        assert_int_equal(await_process(processes[i]), 0);
    assert_int_equal(tunings_read(arena, &use.place, true).entries.count, PROCESSES * ENTRIES);
}

TEST(a_changed_byte_loses_only_its_lines) {
    TuningPlace place = place_in(arena);
    for (int i = 0; i < 3; i++)
        write_rows(arena, &place, string_format(arena, "%d", i), 5);
    Bytes whole = file_read(arena, place.path);
    for (size_t at = strcspn(whole.data, "\n") + 1; at < whole.size; at += 3) {
        whole.data[at] ^= 1;
        file_write(arena, place.path, whole.data, whole.size);
        whole.data[at] ^= 1;
        Tunings tunings = tunings_read(arena, &place, true);
        assert_non_null(strstr(tunings.note, "damaged"));
        assert_in_range(tunings.entries.count, 1, 2);
        FOR_EACH (entry, tunings.entries)
            assert_int_equal(entry->setting.values[KNOB_TILE_ROWS], 5);
    }
}

/* This text must open in every later version. */
TEST(format_1_opens_as_windows_would_save_it) {
    static const char text[] = "\xef\xbb\xbftaper tuning 1\r\n"
                               "x86-64-v3 2 a 1 finished tile_rows=6,prefetch=none 564f5b94\r\n"
                               "x86-64-v3 2 old 0 finished tile_rows=6 9b3cd11d\r\n"
                               "x86-64-v3 2 odd 1 begun kpack=2 afb71bc3";
    TuningPlace place = place_in(arena);
    file_write(arena, place.path, text, strlen(text));
    write_rows(arena, &place, "new", 2);
    Tunings tunings = tunings_read(arena, &place, true);
    assert_null(tunings.note);
    assert_int_equal(rows_of(arena, &place, "a"), 6);
    assert_true(map_get(&tunings.stale, "old") && map_get(&tunings.stale, "odd"));
    assert_int_equal(tunings.entries.count, 2);
}

static void write_one(void *argument) {
    const Use *use = argument;
    write_rows(use->arena, &use->place, "a", 1);
}

TEST(another_file_is_never_written_over) {
    static const char *const texts[] = {"my notes\n", "taper tuning 2\n"};
    for (int i = 0; i < COUNT_OF(texts); i++) {
        Use use = {arena, place_in(arena)};
        file_write(arena, use.place.path, texts[i], strlen(texts[i]));
        assert_fails(write_one, &use, i ? ERROR_UNSUPPORTED : ERROR_INVALID, use.place.path);
        assert_string_equal(file_read(arena, use.place.path).data, texts[i]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(entries_are_kept_apart_by_target_and_threads),
        cmocka_unit_test(processes_that_write_at_once_lose_nothing),
        cmocka_unit_test(a_changed_byte_loses_only_its_lines),
        cmocka_unit_test(format_1_opens_as_windows_would_save_it),
        cmocka_unit_test(another_file_is_never_written_over),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
