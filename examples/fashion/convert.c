/* convert IMAGES.gz LABELS.gz OUT.safetensors
 * Turns one part of Fashion-MNIST into data for taper: x, pixels from 0 to 1, and y, the labels. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <zlib.h>

enum { PIXELS = 28 * 28, IMAGES_HEADER_BYTES = 16, LABELS_HEADER_BYTES = 8 };

/* Both headers hold the number of samples in their bytes 4 to 7, the highest first. */
static long read_count(gzFile file, int header_bytes) {
    unsigned char header[IMAGES_HEADER_BYTES];
    if (!file || gzread(file, header, (unsigned)header_bytes) != header_bytes)
        return -1;
    return (long)header[4] << 24 | header[5] << 16 | header[6] << 8 | header[7];
}

static bool convert(gzFile images, gzFile labels, FILE *out) {
    long count = read_count(images, IMAGES_HEADER_BYTES), x_bytes = count * PIXELS * 4;
    if (count < 1 || count != read_count(labels, LABELS_HEADER_BYTES))
        return false;
    char header[256];
    uint64_t length = (uint64_t)snprintf(
        header, sizeof header,
        "{\"x\": {\"dtype\": \"F32\", \"shape\": [%ld, 1, 28, 28], \"data_offsets\": [0, %ld]},"
        " \"y\": {\"dtype\": \"U8\", \"shape\": [%ld], \"data_offsets\": [%ld, %ld]}}",
        count, x_bytes, count, x_bytes, x_bytes + count);
    fwrite(&length, sizeof length, 1, out);
    fputs(header, out);
    for (long sample = 0; sample < count; sample++) {
        unsigned char bytes[PIXELS];
        float pixels[PIXELS];
        if (gzread(images, bytes, PIXELS) != PIXELS)
            return false;
        for (int i = 0; i < PIXELS; i++)
            pixels[i] = (float)bytes[i] / 255;
        fwrite(pixels, sizeof pixels, 1, out);
    }
    for (long sample = 0; sample < count; sample++) {
        int label = gzgetc(labels);
        if (label < 0)
            return false;
        fputc(label, out);
    }
    return !ferror(out);
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("Usage: convert IMAGES.gz LABELS.gz OUT.safetensors\n", stderr);
        return 2;
    }
    gzFile images = gzopen(argv[1], "rb"), labels = gzopen(argv[2], "rb");
    FILE *out = fopen(argv[3], "wb");
    if (!out || !convert(images, labels, out) || fclose(out) != 0) {
        fprintf(stderr, "convert: cannot make %s of %s and %s\n", argv[3], argv[1], argv[2]);
        return 1;
    }
    gzclose(images);
    gzclose(labels);
    return 0;
}
