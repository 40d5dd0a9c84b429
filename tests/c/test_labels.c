#include "support/support.h"

#include "data/labels.h"

#define BYTES(literal) ((Bytes){(char[]){literal}, sizeof(literal) - 1})

TEST(every_spelling_gives_the_same_names) {
    const Bytes files[] = {
        BYTES("a b\n\xc3\xa9"),
        BYTES("a b\n\xc3\xa9\n\n\n"),
        BYTES("\xef\xbb\xbf a b \r\n\xc3\xa9\t\r\n\x1a"),
        BYTES("a b\r\xc3\xa9\r"),
        BYTES("\na b\r\r\n\xc3\xa9\r\r\n"),
        BYTES("\xff\xfe\x61\0 \0b\0\r\0\n\0\xe9\0"),
        BYTES("\xfe\xff\0a\0 \0b\0\n\0\xe9"),
        BYTES("\xff\xfe\0\0a\0\0\0 \0\0\0b\0\0\0\n\0\0\0\xe9\0\0\0"),
    };
    for (int i = 0; i < COUNT_OF(files); i++) {
        const char **labels = labels_parse(arena, files[i], 2);
        assert_string_equal(labels[0], "a b");
        assert_string_equal(labels[1], "\xc3\xa9");
    }
}

TEST(a_blank_line_may_be_a_class) {
    const char **labels = labels_parse(arena, BYTES("a\r\n\r\nc\r\n"), 3);
    assert_string_equal(labels[1], "");
    assert_string_equal(labels[2], "c");
}

typedef struct {
    Arena *arena;
    Bytes bytes;
    const char *words;
} Fault;

static void read_three(void *argument) {
    const Fault *fault = argument;
    labels_parse(fault->arena, fault->bytes, 3);
}

TEST(faults_are_named) {
    Fault faults[] = {
        {arena, BYTES("a\nb\n"), "it has 2 labels, one a line, and the model has 3 classes"},
        {arena, BYTES("a\nb\nc\nd"), "it has 4 labels"},
        {arena, BYTES(""), "it has 0 labels"},
        {arena, BYTES("a\r\ncaf\xe9\r\nc"), "line 2 is not UTF-8"},
        {arena, BYTES("a\0\n\0b\0\n\0c\0"), "line 1 is not UTF-8"},
        {arena, BYTES("\xff\xfe\x61\0\n\0b"), "line 2 is not UTF-16LE"},
    };
    for (int i = 0; i < COUNT_OF(faults); i++)
        assert_fails(read_three, &faults[i], ERROR_INVALID, faults[i].words);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spelling_gives_the_same_names),
        cmocka_unit_test(a_blank_line_may_be_a_class),
        cmocka_unit_test(faults_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
