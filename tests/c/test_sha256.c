#include "base/sha256.h"
#include "support/support.h"

TEST(matches_the_standards_example) {
    Sha256 hash = sha256_start();
    sha256_add(&hash, "abc", 3);
    Digest digest = sha256_finish(hash);
    assert_string_equal(digest.hex,
                        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

/* From Python: sha256("".join(sha256(bytes(range(n))).hexdigest() for n in range(200)).encode()) */
TEST(matches_hashlib_at_every_length_however_the_bytes_arrive) {
    uint8_t bytes[200];
    Sha256 all = sha256_start();
    for (size_t length = 0; length < sizeof bytes; length++) {
        bytes[length] = (uint8_t)length;
        Sha256 hash = sha256_start();
        sha256_add(&hash, bytes, length / 3);
        sha256_add(&hash, bytes + length / 3, length - length / 3);
        Digest digest = sha256_finish(hash);
        sha256_add(&all, digest.hex, SHA256_HEX_DIGITS);
    }
    Digest digest = sha256_finish(all);
    assert_string_equal(digest.hex,
                        "7a38a844c9e159de39f0862ee2e28569a8250831150a3fbf0a59c001129b2fb2");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matches_the_standards_example),
        cmocka_unit_test(matches_hashlib_at_every_length_however_the_bytes_arrive),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
