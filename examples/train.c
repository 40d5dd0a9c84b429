/* Teaches the demo's classifier two new classes, upright and level stripes, on pictures that it
 * draws itself, and saves the result.
 *
 *     cc examples/train.c -Iinclude -Lbuild -ltaper -Wl,-rpath,"$PWD/build" -o train
 *     ./train examples/fashion/model.pt2 stripes.pt2
 */
#include <taper.h>

#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 16, SIDE = 28, STEPS = 60 };

static float pictures[BATCH][SIDE][SIDE];
static int64_t labels[BATCH];

static void check(taper_status status) {
    if (status != TAPER_OK) {
        fprintf(stderr, "%s\n", taper_last_error());
        exit(1);
    }
}

/* Class 0 has upright stripes, and class 1 level ones. */
static void draw_batch(void) {
    for (int i = 0; i < BATCH; i++) {
        int width = 2 + rand() % 4, shift = rand() % SIDE;
        labels[i] = rand() % 2;
        for (int y = 0; y < SIDE; y++)
            for (int x = 0; x < SIDE; x++)
                pictures[i][y][x] = (float)(((labels[i] ? y : x) + shift) / width % 2);
    }
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL.pt2 OUT.pt2\n", argv[0]);
        return 2;
    }
    taper_model *model;
    taper_options *options;
    taper_trainer *trainer;
    check(taper_model_load(argv[1], &model));
    check(taper_options_create(&options));
    check(taper_options_set(options, "classes", "2"));
    check(taper_options_set(options, "optimizer", "adamw"));
    check(taper_trainer_create(model, options, &trainer));
    taper_options_free(options);
    taper_model_free(model);

    int64_t shape[] = {BATCH, 1, SIDE, SIDE};
    DLTensor x = {pictures, {kDLCPU, 0}, 4, {kDLFloat, 32, 1}, shape, NULL, 0};
    DLTensor y = {labels, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, shape, NULL, 0};
    for (int step = 1; step <= STEPS; step++) {
        double loss, learning_rate = 0.003 * (STEPS + 1 - step) / STEPS;
        draw_batch();
        check(taper_trainer_step(trainer, &x, 1, &y, learning_rate, &loss));
        if (step == 1 || step % 20 == 0)
            printf("step %d: loss %.4f\n", step, loss);
    }
    for (int i = 0; i < taper_trainer_note_count(trainer); i++)
        fprintf(stderr, "note: %s\n", taper_trainer_note(trainer, i));
    check(taper_trainer_save(trainer, argv[2]));
    taper_trainer_free(trainer);
    return 0;
}
