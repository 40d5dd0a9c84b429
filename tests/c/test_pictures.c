/* tests/python/test_picture_files.py compares whole pictures with Pillow's. */
#include "support/support.h"

#include "data/decoders.h"

#include <png.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

static Picture noise(Arena *arena, int64_t width, int64_t height, int channels) {
    Picture picture = picture_create(arena, width, height, channels);
    uint64_t seed = 1;
    for (int64_t i = 0; i < width * height * channels; i++)
        picture.pixels[i] = (uint8_t)random_int(&seed, 0, 255);
    return picture;
}

static Bytes encode_png(Arena *arena, Picture picture) {
    png_image image = {.version = PNG_IMAGE_VERSION,
                       .width = (png_uint_32)picture.width,
                       .height = (png_uint_32)picture.height,
                       .format = PNG_FORMAT_RGB};
    Bytes bytes = {arena_alloc(arena, 4096, 1), 4096};
    assert_true(
        png_image_write_to_memory(&image, bytes.data, &bytes.size, 0, picture.pixels, 0, NULL));
    return bytes;
}

static Bytes encode_jpeg(Arena *arena, Picture picture, bool progressive) {
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct jpeg = {.err = jpeg_std_error(&errors)};
    jpeg_create_compress(&jpeg);
    unsigned char *data = NULL;
    unsigned long size = 0;
    jpeg_mem_dest(&jpeg, &data, &size);
    jpeg.image_width = (JDIMENSION)picture.width;
    jpeg.image_height = (JDIMENSION)picture.height;
    jpeg.input_components = 3;
    jpeg.in_color_space = JCS_RGB;
    jpeg_set_defaults(&jpeg);
    if (progressive)
        jpeg_simple_progression(&jpeg);
    jpeg_start_compress(&jpeg, TRUE);
    for (int64_t y = 0; y < picture.height; y++)
        jpeg_write_scanlines(&jpeg, &(uint8_t *){picture.pixels + 3 * y * picture.width}, 1);
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    arena_defer(arena, free, data);
    return (Bytes){(char *)data, size};
}

TEST(png_is_exact) {
    Picture original = noise(arena, 5, 3, 3);
    Picture decoded = picture_decode(arena, encode_png(arena, original));
    assert_int_equal(decoded.width, 5);
    assert_int_equal(decoded.height, 3);
    assert_memory_equal(decoded.pixels, original.pixels, 45);
}

typedef struct {
    Arena *arena;
    Bytes bytes;
} Decoding;

static void decode(void *argument) {
    const Decoding *decoding = argument;
    picture_decode(decoding->arena, decoding->bytes);
}

TEST(a_picture_cut_anywhere_is_refused) {
    Picture original = noise(arena, 17, 9, 3);
    Bytes files[] = {encode_png(arena, original), encode_jpeg(arena, original, false),
                     encode_jpeg(arena, original, true)};
    for (const Bytes *file = files; file < files + COUNT_OF(files); file++) {
        assert_int_equal(picture_decode(arena, *file).width, 17);
        for (size_t size = 0; size < file->size; size++) {
            Arena *scratch = arena_create(arena);
            Decoding decoding = {scratch, {arena_copy(scratch, file->data, size, 1), size}};
            assert_fails(decode, &decoding, ERROR_INVALID, "picture");
            arena_free(scratch);
        }
    }
}

TEST(a_huge_claimed_size_is_refused) {
    Decoding decoding = {arena, encode_jpeg(arena, noise(arena, 8, 8, 3), false)};
    char *frame = memmem(decoding.bytes.data, decoding.bytes.size, "\xff\xc0", 2);
    assert_non_null(frame);
    memset(frame + 5, 0xf0, 4);
    assert_fails(decode, &decoding, ERROR_INVALID, "61680x61680 is outside the limits");
}

TEST(exif_turns_every_way) {
    static const char *const upright[] = {"abcdef", "abcdef", "cbafed", "fedcba", "defabc",
                                          "adbecf", "daebfc", "fcebda", "cfbead", "abcdef"};
    Picture stored = {3, 2, 1, (uint8_t[]){"abcdef"}};
    char exif[] = "MM\0*\0\0\0\x08\0\1\x01\x12\0\3\0\0\0\1\0?\0\0";
    for (int orientation = 0; orientation < COUNT_OF(upright); orientation++) {
        exif[19] = (char)orientation;
        Picture turned =
            exif_turn_upright(arena, stored, exif_orientation((Bytes){exif, sizeof exif - 1}));
        assert_int_equal(turned.width, orientation >= 5 && orientation <= 8 ? 2 : 3);
        assert_memory_equal(turned.pixels, upright[orientation], 6);
    }
    exif[19] = 3;
    for (size_t size = 0; size < sizeof exif - 1; size++) {
        Bytes cut = {arena_copy(arena, exif, size, 1), size};
        assert_ptr_equal(exif_turn_upright(arena, stored, exif_orientation(cut)).pixels,
                         stored.pixels);
    }
}

TEST(fitting_crops_the_centre_and_keeps_a_flat_colour) {
    Picture strip = {5, 1, 1, (uint8_t[]){"abcde"}};
    assert_memory_equal(picture_fit(arena, strip, 3, 1, 0).pixels, "bcd", 3);
    assert_ptr_equal(picture_fit(arena, strip, 5, 1, 0).pixels, strip.pixels);
    uint64_t seed = 1;
    for (int round = 0; round < 300; round++) {
        int64_t sizes[4];
        for (int i = 0; i < COUNT_OF(sizes); i++)
            sizes[i] = random_int(&seed, 1, 40);
        Picture flat = picture_create(arena, sizes[0], sizes[1], 3);
        memset(flat.pixels, 255, (size_t)(3 * sizes[0] * sizes[1]));
        Picture fitted = picture_fit(arena, flat, sizes[2], sizes[3], round % 2 ? 0.875 : 0);
        for (int64_t i = 0; i < 3 * sizes[2] * sizes[3]; i++)
            assert_int_equal(fitted.pixels[i], 255);
    }
}

TEST(storing_follows_the_layout) {
    Picture picture = {2, 1, 3, (uint8_t[]){255, 0, 0, 0, 255, 0}};
    PictureLayout layout = {2, 1, 3, false, {0.5, 0, 1}, {0.25, 1, 1}, 0};
    Tensor floats = tensor_create(arena, F32, 4, (int64_t[]){2, 3, 1, 2});
    picture_store(arena, picture, &layout, &floats, 1);
    const float expected[] = {0, 0, 0, 0, 0, 0, 2, -2, 0, 1, -1, -1};
    assert_memory_equal(floats.data, expected, sizeof expected);

    Tensor bytes = tensor_create(arena, U8, 3, (int64_t[]){1, 2, 3});
    layout.channels_last = true;
    picture_store(arena, picture, &layout, &bytes, 0);
    assert_memory_equal(bytes.data, picture.pixels, 6);
    layout.channels = 1;
    picture_store(arena, picture, &layout, &bytes, 0);
    assert_memory_equal(bytes.data, ((uint8_t[]){76, 150}), 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(png_is_exact),
        cmocka_unit_test(a_picture_cut_anywhere_is_refused),
        cmocka_unit_test(a_huge_claimed_size_is_refused),
        cmocka_unit_test(exif_turns_every_way),
        cmocka_unit_test(fitting_crops_the_centre_and_keeps_a_flat_colour),
        cmocka_unit_test(storing_follows_the_layout),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
