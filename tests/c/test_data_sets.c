/* Data sets, their order, their augmentation, and the threads that read them. */
#include "support/files.h"
#include "support/graphs.h"

#include "base/integer.h"
#include "data/arrays.h"
#include "data/folder.h"
#include "data/loader.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { WIDTH = 3, SIDE = 12 };

/* Sample i is (i, i, i), with the label i. */
static Dataset *numbered(Arena *arena, int64_t count, const char *name) {
    Tensor x = tensor_create(arena, F32, 2, (int64_t[]){count, WIDTH});
    Tensor y = tensor_create(arena, I16, 1, &count);
    for (int64_t sample = 0; sample < count; sample++) {
        tensor_set(&y, sample, (double)sample);
        for (int i = 0; i < WIDTH; i++)
            tensor_set(&x, sample * WIDTH + i, (double)sample);
    }
    TensorList tensors = {0};
    PUSH(arena, tensors, (NamedTensor){"y", y});
    PUSH(arena, tensors, (NamedTensor){"x", x});
    const char *path = string_format(arena, "%s/%s", temporary_folder(arena), name);
    if (string_ends_with(name, ".npz"))
        npz_write(arena, path, tensors);
    else
        safetensors_write(arena, path, tensors, (PropertyList){0});
    Dataset *dataset = dataset_of_arrays(path, array_file_open(arena, path),
                                         graph_of_text(arena, "%x = input \"rows\" f32[2, 3]\n"));
    assert_true(dataset_add_labels(dataset));
    dataset_labels(dataset)->sample.dtype = I64;
    return dataset;
}

TEST(an_epoch_holds_each_sample_once) {
    for (int64_t count = 1; count < 1100; count += count < 20 ? 1 : 59) {
        Sampling sampling = {&(Dataset){.count = count}, 7, count, (uint64_t)count,
                             .shuffle = true};
        int64_t batches = sampling_batches_per_epoch(&sampling);
        int *seen = NEW_ARRAY(arena, int, count);
        for (int64_t number = batches; number < 2 * batches; number++)
            for (int64_t row = 0; row < sampling_rows(&sampling, number); row++)
                seen[sampling_sample(&sampling, number, row)]++;
        for (int64_t i = 0; i < count; i++)
            assert_int_equal(seen[i], 1);
    }
}

static void check_shards(Sampling sampling) {
    int64_t next = 0, fewest = INT64_MAX, most = 0;
    for (int *rank = &sampling.dealing.rank; *rank < sampling.dealing.ranks; ++*rank) {
        Shard shard = sampling_shard(&sampling, 0);
        assert_in_range(shard.rows, 1, sampling_widest_shard(&sampling));
        assert_int_equal(shard.is_idle, next == sampling.per_epoch);
        assert_int_equal(shard.first, shard.is_idle ? 0 : next);
        next += shard.is_idle ? 0 : shard.rows;
        fewest = min_int(fewest, shard.rows);
        most = max_int(most, shard.rows);
    }
    assert_int_equal(next, sampling.per_epoch);
    assert_true(sampling.dealing.fills_shards || most - fewest <= 1);
}

TEST(shards_hold_each_row_once) {
    for (int ranks = 1; ranks < 10; ranks++)
        for (int64_t batch = 1; batch < 30; batch++)
            for (int64_t rows = 1; rows <= batch; rows++)
                for (int fills = 0; fills < 2; fills++)
                    check_shards((Sampling){.batch = batch, rows, .dealing = {0, ranks, fills}});
}

TEST(any_sample_is_as_likely_to_follow_any_other) {
    enum { COUNT = 5, EPOCHS = 20000, EXPECTED = EPOCHS / (COUNT * (COUNT - 1)), SPREAD = 31 };
    Sampling sampling = {&(Dataset){.count = COUNT}, COUNT, COUNT, 0, .shuffle = true};
    int pairs[COUNT][COUNT] = {{0}};
    for (int epoch = 0; epoch < EPOCHS; epoch++)
        pairs[sampling_sample(&sampling, epoch, 0)][sampling_sample(&sampling, epoch, 1)]++;
    for (int a = 0; a < COUNT; a++)
        for (int b = 0; b < COUNT; b++)
            if (a != b)
                assert_in_range(pairs[a][b], EXPECTED - 4 * SPREAD, EXPECTED + 4 * SPREAD);
}

TEST(a_loader_gives_the_planned_batches_from_any_start) {
    for (int first = 0; first < 6; first++) {
        Dataset *dataset = numbered(arena, 23, first % 2 ? "a.npz" : "a.safetensors");
        assert_null(dataset->columns.items[0].array->tensor.data);
        Sampling sampling = {dataset, 5, 23, 1, .shuffle = true};
        Loader *loader = loader_start(arena, &sampling, first, 100, 2);
        for (int64_t number = first; number < 12; number++) {
            const Tensor *columns = loader_next(loader);
            assert_int_equal(columns[1].shape[0], number % 5 == 4 ? 3 : 5);
            for (int64_t i = 0; i < tensor_count(&columns[0]); i++) {
                int64_t sample = sampling_sample(&sampling, number, i / WIDTH);
                assert_int_equal(tensor_get(&columns[0], i), sample);
                assert_int_equal(tensor_get(&columns[1], i / WIDTH), sample);
            }
        }
    }
}

static void take_batch(void *loader) {
    loader_next(loader);
}

TEST(a_file_that_shrinks_in_use_is_an_error) {
    Dataset *dataset = numbered(arena, 100, "a.npz");
    assert_int_equal(truncate(dataset->path, 100), 0);
    assert_fails(take_batch,
                 loader_start(arena, &(Sampling){dataset, 5, .per_epoch = 100}, 0, 9, 1), ERROR_IO,
                 "a.npz: array 'x': the file has been cut short");
}

/* Two class folders, each with the demo's pictures. */
static Dataset *pictures(Arena *arena) {
    const char *root = temporary_folder(arena);
    Paths demo = find_files(arena, TEST_ROOT "/../examples/fashion", "*.png");
    for (int i = 0; i < 2 * demo.count; i++) {
        Bytes bytes = file_read(arena, demo.items[i % demo.count]);
        const char *name = string_format(arena, "%c/%d.png", i < demo.count ? 'a' : 'b', i);
        file_write(arena, put_file(arena, root, name, ""), bytes.data, bytes.size);
    }
    const Folder *folder = folder_list(arena, root, false);
    Dataset *dataset = dataset_of_folder(arena, folder, folder_match(arena, folder, 2, NULL, ""),
                                         &(Tensor){U8, 4, {1, 1, SIDE, SIDE}, NULL},
                                         &(PictureLayout){SIDE, SIDE, .channels = 1});
    assert_true(dataset_add_labels(dataset));
    return dataset;
}

TEST(a_picture_depends_on_the_seed_the_epoch_and_the_sample_alone) {
    const Dataset *dataset = pictures(arena);
    int64_t count = dataset->count;
    Sampling in_order = {dataset, count, count, 3, false, .augmentation = {true, true}};
    Sampling shuffled = {dataset, 3, count, 3, true, .augmentation = {true, true}};
    Loader *whole = loader_start(arena, &in_order, 0, 2, 1);
    const char *before = arena_copy(arena, loader_next(whole)->data, (size_t)count, SIDE * SIDE);
    const char *expected = loader_next(whole)->data;
    assert_memory_not_equal(before, expected, (size_t)count * SIDE * SIDE);

    int64_t batches = sampling_batches_per_epoch(&shuffled);
    Loader *loader = loader_start(arena, &shuffled, batches, 2 * batches, 5);
    for (int64_t number = batches; number < 2 * batches; number++) {
        const Tensor *columns = loader_next(loader);
        for (int64_t row = 0; row < columns->shape[0]; row++) {
            int64_t sample = sampling_sample(&shuffled, number, row);
            assert_memory_equal((char *)columns->data + row * SIDE * SIDE,
                                expected + sample * SIDE * SIDE, SIDE * SIDE);
            assert_int_equal(tensor_get(&columns[1], row), sample >= count / 2);
        }
    }
}

TEST(the_first_unreadable_picture_fails_its_own_batch) {
    const Dataset *dataset = pictures(arena);
    for (int i = 5; i < 8; i++)
        file_write(arena, dataset->pictures[i].path, "text", 4);
    Loader *loader =
        loader_start(arena, &(Sampling){dataset, 4, .per_epoch = dataset->count}, 0, 3, 4);
    loader_next(loader);
    assert_fails(take_batch, loader, ERROR_INVALID, "b/5.png: it is not a JPEG, PNG");
}

TEST(a_crop_is_a_window_of_the_layouts_shape_and_half_are_mirrored) {
    enum { WIDE = 100, HIGH = 40, TRIALS = 400 };
    Picture picture = picture_create(arena, WIDE, HIGH, 3);
    for (int i = 0; i < WIDE * HIGH; i++)
        memcpy(picture.pixels + (ptrdiff_t)3 * i, (uint8_t[]){i % WIDE, i / WIDE, 7}, 3);
    int mirrored = 0, least = WIDE, most = 0;
    for (uint64_t noise = 0; noise < TRIALS; noise++) {
        Picture part = augment_picture(arena, picture, &(PictureLayout){16, 8, .channels = 3},
                                       (Augmentation){true, true}, noise);
        assert_in_range(part.height, 30, HIGH);
        assert_in_range(part.width, 2 * part.height - 1, 2 * part.height + 1);
        int step = part.pixels[3] - part.pixels[0];
        mirrored += step < 0;
        for (int64_t i = 0; i < part.width * part.height; i++) {
            const uint8_t *pixel = part.pixels + 3 * i;
            assert_true(pixel[0] == part.pixels[0] + step * (i % part.width) &&
                        pixel[1] == part.pixels[1] + i / part.width && pixel[2] == 7);
            least = pixel[0] < least ? pixel[0] : least;
            most = pixel[0] > most ? pixel[0] : most;
        }
    }
    assert_in_range(mirrored, TRIALS / 2 - 40, TRIALS / 2 + 40);
    assert_true(least == 0 && most == WIDE - 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_epoch_holds_each_sample_once),
        cmocka_unit_test(shards_hold_each_row_once),
        cmocka_unit_test(any_sample_is_as_likely_to_follow_any_other),
        cmocka_unit_test(a_loader_gives_the_planned_batches_from_any_start),
        cmocka_unit_test(a_file_that_shrinks_in_use_is_an_error),
        cmocka_unit_test(a_picture_depends_on_the_seed_the_epoch_and_the_sample_alone),
        cmocka_unit_test(the_first_unreadable_picture_fails_its_own_batch),
        cmocka_unit_test(a_crop_is_a_window_of_the_layouts_shape_and_half_are_mirrored),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
