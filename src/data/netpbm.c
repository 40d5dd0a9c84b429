/* PBM, PGM and PPM: a few decimal numbers, and then the samples as bytes or as more numbers.
 * libnetpbm reports errors through one jump buffer for all threads, and stb ignores the maximum. */
#include "data/decoders.h"

#include "base/error.h"

#include <math.h>

enum { MAX_NUMBER = 1 << 30 };

static _Noreturn void reject_picture(const char *cause) {
    reject("the Netpbm picture cannot be read (%s)", cause);
}

static int take_byte(Bytes *unread) {
    if (!unread->size)
        reject_picture("it is cut short");
    unread->size--;
    return (uint8_t)*unread->data++;
}

static bool is_digit(int byte) {
    return byte >= '0' && byte <= '9';
}

/* A comment counts as the end of its line. */
static int take_character(Bytes *unread) {
    int byte = take_byte(unread);
    if (byte == '#')
        while (byte != '\n' && byte != '\r')
            byte = take_byte(unread);
    return byte;
}

static int take_digit(Bytes *unread) {
    int byte;
    do
        byte = take_character(unread);
    while (byte == ' ' || (byte >= '\t' && byte <= '\r'));
    if (!is_digit(byte))
        reject_picture("a number is missing");
    return byte - '0';
}

/* With the one character that ends it. */
static int64_t take_number(Bytes *unread) {
    int64_t number = take_digit(unread);
    for (int byte; unread->size && is_digit(byte = take_character(unread));)
        if ((number = 10 * number + byte - '0') > MAX_NUMBER)
            reject_picture("a number is too large");
    return number;
}

/* A set bit is black. */
static void read_bits(Bytes *unread, bool is_text, Picture picture) {
    uint8_t *to = picture.pixels;
    for (int64_t y = 0; y < picture.height; y++) {
        for (int x = 0, byte = 0; x < picture.width; x++) {
            if (!is_text && x % 8 == 0)
                byte = take_byte(unread);
            *to++ = (is_text ? take_digit(unread) : byte & 0x80 >> x % 8) ? 0 : UINT8_MAX;
        }
    }
}

static void read_samples(Bytes *unread, bool is_text, int64_t white, Picture picture) {
    for (int64_t i = 0; i < picture.width * picture.height * picture.channels; i++) {
        int64_t sample = is_text ? take_number(unread) : take_byte(unread);
        if (!is_text && white > UINT8_MAX)
            sample = sample << 8 | take_byte(unread);
        if (sample > white)
            reject_picture("a sample is above its maximum");
        picture.pixels[i] = white == UINT8_MAX
                                ? (uint8_t)sample
                                : (uint8_t)nearbyint((double)sample / (double)white * UINT8_MAX);
    }
}

Decoded decode_netpbm(Arena *arena, Bytes bytes) {
    take_byte(&bytes);
    int kind = take_byte(&bytes) - '1'; /* bits, grey and colour as text, and then as bytes */
    bool is_text = kind < 3, has_bits = kind % 3 == 0;
    int64_t width = take_number(&bytes), height = take_number(&bytes);
    int64_t white = has_bits ? 1 : take_number(&bytes);
    if (white < 1 || white > UINT16_MAX)
        reject_picture("its maximum is not from 1 to 65535");
    Picture picture = picture_create(arena, width, height, kind % 3 == 2 ? 3 : 1);
    if (has_bits)
        read_bits(&bytes, is_text, picture);
    else
        read_samples(&bytes, is_text, white, picture);
    return (Decoded){.picture = picture, .is_deep = white == UINT16_MAX};
}
