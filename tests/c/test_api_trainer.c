/* taper.h's trainers, on a line whose gradients are easy to work out by hand. */
#include "support/files.h"
#include "support/graph_parse.h"

#include "api/api.h"
#include "data/arrays.h"

#include <math.h>
#include <string.h>

#define assert_ok(call) assert_status(call, TAPER_OK, "")

static const char line[] = "symbol s0 from 1 to 64 example 2\n"
                           "%x = input \"x\" f32[s0, 1]\n"
                           "%slope = weight \"slope\" f32[1, 1] values=[2]\n"
                           "%shift = weight \"shift\" f32[1, 1] values=[1]\n"
                           "%slopes = broadcast(%slope) shape=[s0, 1]\n"
                           "%shifts = broadcast(%shift) shape=[s0, 1]\n"
                           "%scaled = mul(%x, %slopes)\n"
                           "%y = add(%scaled, %shifts)\n"
                           "output \"y\" %y\n";

static void assert_status(taper_status status, taper_status expected, const char *words) {
    if (status != expected || !strstr(taper_last_error(), words))
        fail_msg("expected status %d with '%s', got %d: %s", expected, words, status,
                 taper_last_error());
}

static Model *read_line(Arena *arena, const char *path, const char *name) {
    assert_null(name);
    Model *model = NEW(arena, Model);
    *model = (Model){.path = path, .graph = graph_parse(arena, line)};
    FOR_EACH (node, model->graph->nodes)
        if ((*node)->op == OP_weight)
            PUSH(arena, model->weights, (*node)->at->weight);
    return model;
}

/* `settings` are "name=value", with spaces between. The trainer alone keeps its model alive. */
static taper_status create(Arena *arena, const char *settings, taper_trainer **trainer) {
    taper_model *model;
    taper_options *options;
    assert_ok(model_open(read_line, "line.pt2", NULL, &model));
    assert_ok(taper_options_create(&options));
    for (char *rest = string_format(arena, "loss=mse threads=1 %s", settings); rest;) {
        const char *name = strsep(&rest, "=");
        assert_ok(taper_options_set(options, name, strsep(&rest, " ")));
    }
    taper_status status = taper_trainer_create(model, options, trainer);
    taper_options_free(options);
    taper_model_free(model);
    arena_defer(arena, handle_release, *trainer);
    return status;
}

static taper_trainer *trainer_of(Arena *arena, const char *settings) {
    taper_trainer *trainer;
    assert_ok(create(arena, settings, &trainer));
    return trainer;
}

#define COLUMN(...) \
    (&(DLTensor){(float[]){__VA_ARGS__}, \
                 {kDLCPU, 0}, \
                 2, \
                 {kDLFloat, 32, 1}, \
                 (int64_t[]){COUNT_OF(((float[]){__VA_ARGS__})), 1}, \
                 NULL, \
                 0})

static double saved(Arena *arena, taper_trainer *trainer, const char *name) {
    const char *path = string_format(arena, "%s/weights.safetensors", temporary_folder(arena));
    assert_ok(taper_trainer_save(trainer, path));
    TensorList tensors = safetensors_parse(arena, file_read(arena, path));
    FOR_EACH (named, tensors)
        if (string_equal(named->name, name))
            return tensor_get(&named->tensor, 0);
    return NAN;
}

/* For x = (1, 2) and labels of 0, the errors are 3 and 5, and the gradients 13 and 8. */
TEST(a_step_follows_the_gradient) {
    taper_trainer *trainer = trainer_of(arena, "optimizer=sgd");
    double loss;
    assert_ok(taper_trainer_step(trainer, COLUMN(1, 2), 1, COLUMN(0, 0), 0.125, &loss));
    assert_true(loss == 17 && taper_trainer_step_count(trainer) == 1);
    assert_true(saved(arena, trainer, "slope") == 2 - 13 / 8.0);
    assert_true(saved(arena, trainer, "shift") == 0);
}

TEST(accumulating_and_freezing) {
    taper_trainer *trainer = trainer_of(arena, "optimizer=sgd accumulate=true freeze=sh*,shift");
    double loss;
    assert_ok(taper_trainer_accumulate(trainer, COLUMN(1), 1, COLUMN(0), &loss));
    assert_true(loss == 9 && saved(arena, trainer, "slope") == 2);
    assert_ok(taper_trainer_step(trainer, COLUMN(2), 1, COLUMN(0), 0.125, NULL));
    assert_true(saved(arena, trainer, "slope") == 2 - 13 / 8.0);
    assert_true(saved(arena, trainer, "shift") == 1 && taper_trainer_step_count(trainer) == 1);
}

TEST(float16_skips_a_batch_that_overflows) {
    taper_trainer *trainer = trainer_of(arena, "optimizer=sgd autocast=fp16");
    double loss;
    assert_ok(taper_trainer_step(trainer, COLUMN(1e17F, 2), 1, COLUMN(0, 0), 0.125, &loss));
    assert_true(isfinite(loss) && saved(arena, trainer, "slope") == 2);
    assert_ok(taper_trainer_step(trainer, COLUMN(1, 2), 1, COLUMN(0, 0), 0.125, &loss));
    assert_true(loss == 17 && saved(arena, trainer, "slope") == 2 - 13 / 8.0);
    int last = taper_trainer_note_count(trainer) - 1;
    assert_non_null(strstr(taper_trainer_note(trainer, last), "skipped"));
    taper_options *options;
    assert_ok(taper_options_create(&options));
    assert_status(taper_options_set(options, "autocast", "half"), TAPER_ERROR_INVALID,
                  "bf16, fp16 or tf32");
    taper_options_free(options);
}

TEST(bad_batches_are_refused_and_change_nothing) {
    taper_trainer *trainer = trainer_of(arena, "optimizer=sgd");
    const DLTensor *x = COLUMN(1, 2), *y = COLUMN(0, 0);
    DLTensor empty = *y;
    empty.data = NULL;
    const struct {
        const DLTensor *inputs, *labels;
        int count;
        double rate;
        const char *words;
    } cases[] = {
        {x, COLUMN(0, 0, 0), 1, 1, "float32[3, 1]"},
        {x, &empty, 1, 1, "line.pt2: the labels: its data is NULL"},
        {&empty, y, 1, 1, "input 'x': its data is NULL"},
        {COLUMN(1, NAN), y, 1, 1, "the loss is NaN"},
        {x, y, 2, 1, "expected 1 inputs, got 2"},
        {NULL, y, 1, 1, "'inputs' is NULL"},
        {x, NULL, 1, 1, "'labels' is NULL"},
        {x, y, 1, NAN, "learning rate"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_status(taper_trainer_step(trainer, cases[i].inputs, cases[i].count, cases[i].labels,
                                         cases[i].rate, NULL),
                      TAPER_ERROR_INVALID, cases[i].words);
    assert_status(taper_trainer_accumulate(trainer, x, 1, y, NULL), TAPER_ERROR_INVALID,
                  "the option 'accumulate'");
    assert_ok(taper_trainer_step(trainer, x, 1, y, 0.125, NULL));
    assert_true(saved(arena, trainer, "slope") == 2 - 13 / 8.0);
    assert_int_equal(taper_trainer_step_count(trainer), 1);
}

static void take_steps(taper_trainer *trainer, int end) {
    for (int64_t step; (step = taper_trainer_step_count(trainer)) < end;)
        assert_ok(taper_trainer_step(trainer, COLUMN(1, (float)step), 1, COLUMN(3, -1), 0.1, NULL));
}

TEST(a_checkpoint_continues_to_the_same_bits) {
    const char *path = string_format(arena, "%s/state", temporary_folder(arena));
    taper_trainer *whole = trainer_of(arena, "seed=1"), *resumed = trainer_of(arena, "seed=1");
    assert_status(taper_trainer_resume(resumed, path), TAPER_ERROR_IO, "No such file");
    take_steps(whole, 3);
    assert_ok(taper_trainer_checkpoint(whole, path));
    take_steps(whole, 6);
    assert_ok(taper_trainer_resume(resumed, path));
    assert_int_equal(taper_trainer_step_count(resumed), 3);
    take_steps(resumed, 6);
    assert_true(saved(arena, whole, "slope") == saved(arena, resumed, "slope"));
    assert_true(saved(arena, whole, "slope") != 2);
    assert_status(taper_trainer_resume(trainer_of(arena, "seed=1 momentum=0.5"), path),
                  TAPER_ERROR_INVALID, "momentum '0.9', and this run has '0.5'");
}

TEST(a_name_of_another_format_is_refused) {
    const char *path = string_format(arena, "%s/weights.PTH", temporary_folder(arena));
    assert_status(taper_check_save_path(path), TAPER_ERROR_INVALID, ".safetensors");
    assert_status(taper_trainer_save(trainer_of(arena, "optimizer=sgd"), path), TAPER_ERROR_INVALID,
                  "does not write that format");
    assert_ok(taper_check_save_path("models.pth/model.v2"));
}

TEST(weights_that_are_not_finite_replace_no_file) {
    const char *path = string_format(arena, "%s/state.safetensors", temporary_folder(arena));
    taper_trainer *trainer = trainer_of(arena, "optimizer=sgd");
    assert_ok(taper_trainer_checkpoint(trainer, path));
    assert_ok(taper_trainer_step(trainer, COLUMN(1, 2), 1, COLUMN(0, 0), 1e38, NULL));
    assert_status(taper_trainer_checkpoint(trainer, path), TAPER_ERROR_INVALID, "'model/slope'");
    assert_status(taper_trainer_save(trainer, path), TAPER_ERROR_INVALID, "NaN or an infinity");
    assert_ok(taper_trainer_resume(trainer, path));
    assert_true(saved(arena, trainer, "slope") == 2);
}

TEST(bad_options_are_refused) {
    static const char *const cases[][2] = {{"loss", "hinge"},      {"optimizer", "adam"},
                                           {"momentum", "1"},      {"clip", "nan"},
                                           {"weight_decay", "-1"}, {"label_smoothing", "1.5"},
                                           {"accumulate", "yes"},  {"ignore_index", "1.5"},
                                           {"classes", "0"},       {"seed", "-1"}};
    taper_options *options;
    assert_ok(taper_options_create(&options));
    arena_defer(arena, handle_release, options);
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_status(taper_options_set(options, cases[i][0], cases[i][1]), TAPER_ERROR_INVALID,
                      string_format(arena, "option '%s': expected", cases[i][0]));
    taper_trainer *trainer;
    assert_status(create(arena, "label_smoothing=0.1", &trainer), TAPER_ERROR_INVALID, "mse");
    assert_status(create(arena, "freeze=none", &trainer), TAPER_ERROR_INVALID, "'none'");
    assert_null(trainer);
}

TEST(null_is_an_error_or_nothing) {
    taper_trainer *trainer = trainer_of(arena, "seed=0"), *none;
    const taper_status statuses[] = {
        taper_trainer_create(NULL, NULL, &none),
        taper_trainer_step(NULL, COLUMN(1), 1, COLUMN(1), 1, NULL),
        taper_trainer_save(NULL, "a.pt2"),
        taper_trainer_save(trainer, NULL),
        taper_trainer_checkpoint(trainer, NULL),
        taper_trainer_resume(NULL, "a"),
    };
    for (int i = 0; i < COUNT_OF(statuses); i++)
        assert_int_equal(statuses[i], TAPER_ERROR_INVALID);
    assert_true(!taper_trainer_step_count(NULL) && !taper_trainer_note(NULL, 0));
    taper_trainer_free(NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_follows_the_gradient),
        cmocka_unit_test(accumulating_and_freezing),
        cmocka_unit_test(float16_skips_a_batch_that_overflows),
        cmocka_unit_test(bad_batches_are_refused_and_change_nothing),
        cmocka_unit_test(a_checkpoint_continues_to_the_same_bits),
        cmocka_unit_test(a_name_of_another_format_is_refused),
        cmocka_unit_test(weights_that_are_not_finite_replace_no_file),
        cmocka_unit_test(bad_options_are_refused),
        cmocka_unit_test(null_is_an_error_or_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
