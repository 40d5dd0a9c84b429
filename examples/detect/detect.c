/* Prints the boxes that a detector finds in a picture. It needs only the library that taper
 * compiled.
 *
 * Usage: detect LABELS.txt PICTURE.ppm */
#include "model.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BOXES, SCORES, LABELS, OUTPUTS };
enum { MOST_LABELS = 1000, LABEL_BYTES = 64, LONGEST_SIDE = 16384 };

typedef struct {
    long width, height;
    unsigned char *rgb;
} Picture;

static void require(int holds, const char *message) {
    if (!holds) {
        fprintf(stderr, "%s\n", message);
        exit(1);
    }
}

static void check(model_status status) {
    require(status == MODEL_OK, model_last_error());
}

static void *allocate(size_t bytes) {
    void *memory = calloc(bytes + 1, 1);
    require(memory != NULL, "out of memory");
    return memory;
}

static long read_number(FILE *file) {
    char digits[16];
    return fscanf(file, "%15s", digits) == 1 ? strtol(digits, NULL, 10) : 0;
}

static Picture read_ppm(const char *path) {
    FILE *file = fopen(path, "rb");
    require(file && fgetc(file) == 'P' && fgetc(file) == '6', "cannot read a binary PPM file");
    long width = read_number(file), height = read_number(file), brightest = read_number(file);
    require(width > 0 && width <= LONGEST_SIDE && height > 0 && height <= LONGEST_SIDE &&
                brightest == 255 && fgetc(file) != EOF,
            "the PPM file needs 8-bit samples, and no comment");
    size_t bytes = (size_t)(3 * width * height);
    Picture picture = {width, height, allocate(bytes)};
    require(fread(picture.rgb, 1, bytes, file) == bytes, "the PPM file is cut short");
    fclose(file);
    return picture;
}

/* The mean of one channel over the pixels from (left, top) up to (right, bottom), or of that one.
 */
static unsigned char mean_of(const Picture *picture, int channel, long left, long top, long right,
                             long bottom) {
    long sum = 0, count = 0;
    for (long y = top; y == top || y < bottom; y++)
        for (long x = left; x == left || x < right; x++, count++)
            sum += picture->rgb[3 * (y * picture->width + x) + channel];
    return (unsigned char)((sum + count / 2) / count);
}

static unsigned char *resized(const Picture *from, long width, long height) {
    unsigned char *rgb = allocate((size_t)(3 * width * height));
    for (long i = 0; i < 3 * width * height; i++) {
        long x = i / 3 % width, y = i / 3 / width;
        rgb[i] = mean_of(from, (int)(i % 3), x * from->width / width, y * from->height / height,
                         (x + 1) * from->width / width, (y + 1) * from->height / height);
    }
    return rgb;
}

static void read_labels(const char *path, char (*names)[LABEL_BYTES]) {
    FILE *file = fopen(path, "r");
    require(file != NULL, "cannot read the labels");
    for (int i = 0; i < MOST_LABELS && fgets(names[i], LABEL_BYTES, file); i++)
        names[i][strcspn(names[i], "\n")] = 0;
    fclose(file);
}

/* Room for the most boxes that there can be. */
static void *allocate_output(const model_instance *instance, int index) {
    size_t bytes = (size_t)model_output(index)->element_bytes;
    for (int axis = 0; axis < model_output(index)->ndim; axis++)
        bytes *= (size_t)model_instance_output_shape(instance, index)[axis];
    return allocate(bytes);
}

int main(int argc, char **argv) {
    static char names[MOST_LABELS][LABEL_BYTES];
    require(argc == 3, "usage: detect LABELS.txt PICTURE.ppm");
    read_labels(argv[1], names);
    Picture picture = read_ppm(argv[2]);

    model_program *program;
    model_instance *instance;
    check(model_program_create(NULL, &program));
    check(model_instance_create(program, &instance));
    const int64_t *shape = model_input(0)->example_shape;
    unsigned char *input = resized(&picture, shape[2], shape[1]);
    void *outputs[OUTPUTS];
    for (int i = 0; i < OUTPUTS; i++)
        outputs[i] = allocate_output(instance, i);
    check(model_instance_run(instance, (const void *[]){input}, outputs));

    int64_t count = model_instance_result_shape(instance, BOXES)[0];
    const float *box = outputs[BOXES], *scores = outputs[SCORES];
    const int64_t *labels = outputs[LABELS];
    float width = (float)picture.width, height = (float)picture.height;
    printf("%lld found\n", (long long)count);
    for (int64_t i = 0; i < count; i++, box += 4)
        printf("%-14s %.3f %4ld %4ld %4ld %4ld\n", labels[i] < MOST_LABELS ? names[labels[i]] : "",
               scores[i], lroundf(box[0] * width), lroundf(box[1] * height),
               lroundf(box[2] * width), lroundf(box[3] * height));

    for (int i = 0; i < OUTPUTS; i++)
        free(outputs[i]);
    free(input);
    free(picture.rgb);
    model_instance_free(instance);
    model_program_free(program);
    return 0;
}
