#include "support/support.h"

#include "base/json_edit.h"

#include <math.h>
#include <string.h>

static Json *parse(Arena *arena, const char *text) {
    return json_try_parse(arena, text, strlen(text));
}

TEST(text_comes_back_as_it_was) {
    static const char *const texts[] = {
        "{\"a\":[1,-2,0.10,1E+400,null,true,false],\"\":{},\"b\":[]}",
        "[9223372036854775807,-9223372036854775808,18446744073709551616]",
        "[NaN,Infinity,-Infinity,-0.0]",
        "\"\\\"\\\\/\\b\\f\\n\\r\\t\\u0001\\u0000\xc3\xa9\"",
    };
    for (int i = 0; i < COUNT_OF(texts); i++) {
        Json *json = parse(arena, texts[i]);
        assert_string_equal(json_print(json_copy(arena, json)).data, texts[i]);
    }
}

TEST(values_are_pythons) {
    Json *json = parse(arena, " [ -9223372036854775808 , 18446744073709551616, 1e-3, -Infinity,\r\n"
                              "\"\\u00e9\\u20ac\\ud83d\\ude00\\ud83dx\\/\", {\"a\":1,\"a\":2} ] ");
    assert_true(json_integer(json_item(json, 0)) == INT64_MIN);
    assert_true(json_integer(json_item(json, 1)) == INT64_MAX);
    assert_true(json_real(json_item(json, 1)) == 0x1p64 && json_real(json_item(json, 2)) == 1e-3);
    assert_true(json_real(json_item(json, 3)) == -INFINITY);
    assert_string_equal(json_text(json_item(json, 4)),
                        "\xc3\xa9\xe2\x82\xac\xf0\x9f\x98\x80\xef\xbf\xbdx/");
    assert_string_equal(json_show(json_item(json, 5)), "{\"a\":2}");
}

TEST(what_is_not_json_is_refused) {
    static const char *const texts[] = {
        "",    "[1,]", "{\"a\":1,}", "{a:1}",  "{\"a\" 1}", "[1 2]",     "[01]",    "[1.]",
        "[-]", "[1e]", "[+1]",       "[-NaN]", "[\"\\x\"]", "\"\\u12\"", "[1] [2]", "[tru]"};
    for (int i = 0; i < COUNT_OF(texts); i++)
        assert_null(parse(arena, texts[i]));
    static const char whole[] = "{\"a\":[1.5e3,\"\\ud83d\\ude00\\\\\",true,null]}";
    for (size_t size = 0; size < strlen(whole); size++)
        assert_null(json_try_parse(arena, arena_copy(arena, whole, size, 1), size));
}

TEST(a_large_object_keeps_its_order_through_changes) {
    Json *object = json_empty_object(arena);
    for (int i = 0; i < 100; i++)
        json_set(object, string_format(arena, "%d", i), json_of_integer(arena, i));
    for (int i = 1; i < 99; i++)
        json_remove(object, string_format(arena, "%d", i));
    json_set(object, "5", NULL);
    json_set(object, "0", json_of_real(arena, 2));
    assert_null(json_find(object, "6"));
    assert_string_equal(json_show(object), "{\"0\":2.0,\"99\":99,\"5\":null}");
    assert_true(json_same(object, parse(arena, "{\"5\":null,\"99\":99,\"0\":2.00}")));
    assert_false(json_same(object, parse(arena, "{\"6\":null,\"99\":99,\"0\":2.00}")));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_comes_back_as_it_was),
        cmocka_unit_test(values_are_pythons),
        cmocka_unit_test(what_is_not_json_is_refused),
        cmocka_unit_test(a_large_object_keeps_its_order_through_changes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
