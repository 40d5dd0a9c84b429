/* Replays tests/fuzz/corpus, which has an input for each kind of fault that fuzzing has found. */
#include "fuzz/fuzz.h"
#include "support/files.h"

#include "base/file.h"

#include <string.h>

TEST(no_input_of_the_corpus_meets_a_fault) {
    for (const FuzzTarget *target = fuzz_targets; target->name; target++) {
        Paths paths =
            find_files(arena, TEST_ROOT "/fuzz/corpus", string_format(arena, "%s/*", target->name));
        assert_true(paths.count > 0);
        FOR_EACH (path, paths) {
            Bytes input = file_read(arena, *path);
            Error error;
            if (!fuzz_survives(target, input.data, input.size, &error))
                fail_msg("%s: %s", *path, error.message);
            /* Or the target may have stopped reaching what it is for. */
            if (strstr(*path, "/sound") && error.kind != ERROR_NONE)
                fail_msg("%s is refused: %s", *path, error.message);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(no_input_of_the_corpus_meets_a_fault)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
