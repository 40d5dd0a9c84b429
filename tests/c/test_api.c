/* taper.h, on models that are stated as text. tests/python/test_library.py links the libraries. */
#include "support/files.h"
#include "support/graph_parse.h"

#include "api/api.h"
#include "base/file.h"

#include <pthread.h>
#include <string.h>

enum { WIDTH = 4, MOST_ROWS = 64 };

/* Adds its rows to a running total, and gives that total and twice the rows. */
static const char totals[] = "symbol s0 from 1 to 64 example 2\n"
                             "%x = input \"x\" f32[s0, 4]\n"
                             "%old = weight \"total\" f32[1, 4] role=buffer values=[1, 2, 3, 4]\n"
                             "%sum = sum(%x) axes=[0]\n"
                             "%new = add(%old, %sum)\n"
                             "%twice = add(%x, %x)\n"
                             "output \"total\" %new\n"
                             "output \"twice\" %twice\n"
                             "update %old %new\n";

static const char look_up[] = "%i = input \"i\" i64[2]\n"
                              "%table = weight \"table\" f32[3] values=[10, 20, 30]\n"
                              "%y = gather(%table, %i) in \"embed\\u001b[2J\"\n"
                              "output \"y\" %y\n";

static Model *read_text(Arena *arena, const char *path, const char *name) {
    assert_null(name);
    Model *model = NEW(arena, Model);
    model->path = path;
    model->graph = graph_parse(arena, file_read(arena, path).data);
    return model;
}

#define assert_ok(call) assert_status(call, TAPER_OK, "")

static void assert_status(taper_status status, taper_status expected, const char *words) {
    if (status != expected || !strstr(taper_last_error(), words))
        fail_msg("expected status %d with '%s', got %d: %s", expected, words, status,
                 taper_last_error());
}

static taper_model *model_of(Arena *arena, const char *text) {
    taper_model *model;
    assert_ok(model_open(read_text, put_file(arena, temporary_folder(arena), "model.txt", text),
                         NULL, &model));
    arena_defer(arena, handle_release, model);
    return model;
}

/* With one option, unless `name` is NULL. */
static taper_status compile(Arena *arena, const taper_model *model, const char *name,
                            const char *value, taper_program **program) {
    taper_options *options;
    assert_ok(taper_options_create(&options));
    assert_ok(taper_options_set(options, "threads", "2"));
    if (name)
        assert_ok(taper_options_set(options, name, value));
    taper_status status = taper_program_create(model, options, program);
    taper_options_free(options);
    arena_defer(arena, handle_release, *program);
    return status;
}

static taper_instance *instance_of(Arena *arena, const taper_program *program) {
    taper_instance *instance;
    assert_ok(taper_instance_create(program, &instance));
    arena_defer(arena, handle_release, instance);
    return instance;
}

static taper_instance *start(Arena *arena, const char *text) {
    taper_program *program;
    assert_ok(compile(arena, model_of(arena, text), NULL, NULL, &program));
    return instance_of(arena, program);
}

static DLTensor floats(float *data, int ndim, int64_t *shape) {
    return (DLTensor){data, {kDLCPU, 0}, ndim, {kDLFloat, 32, 1}, shape, NULL, 0};
}

/* One call of `totals`, on rows of `value`. It points into itself. */
typedef struct {
    float x[MOST_ROWS * WIDTH], total[WIDTH], twice[MOST_ROWS * WIDTH];
    int64_t shape[2], total_shape[2];
    DLTensor input, outputs[2];
} Rows;

static void fill_rows(Rows *rows, int64_t count, float value) {
    *rows = (Rows){.shape = {count, WIDTH}, .total_shape = {1, WIDTH}};
    for (int i = 0; i < COUNT_OF(rows->x); i++)
        rows->x[i] = value;
    rows->input = floats(rows->x, 2, rows->shape);
    rows->outputs[0] = floats(rows->total, 2, rows->total_shape);
    rows->outputs[1] = floats(rows->twice, 2, rows->shape);
}

static taper_status run_rows(taper_instance *instance, Rows *rows) {
    return taper_instance_run(instance, &rows->input, 1, rows->outputs, 2);
}

/* The first total, or -1 if anything is amiss. Safe on any thread. */
static int add_rows(taper_instance *instance, int64_t count, float value) {
    Rows rows;
    fill_rows(&rows, count, value);
    bool right = run_rows(instance, &rows) == TAPER_OK && rows.total[3] == rows.total[0] + 3;
    for (int i = 0; i < COUNT_OF(rows.twice); i++)
        right &= rows.twice[i] == (i < count * WIDTH ? 2 * value : 0);
    return right ? (int)rows.total[0] : -1;
}

TEST(a_file_describes_its_ports) {
    taper_model *model;
    assert_ok(taper_model_load(TEST_ROOT "/../examples/fashion/model.pt2", &model));
    assert_int_equal(taper_model_input_count(model), 1);
    assert_int_equal(taper_model_output_count(model), 1);
    const taper_port *input = taper_model_input(model, 0);
    assert_true(input->dtype.code == kDLFloat && input->dtype.bits == 32 && input->ndim == 4);
    assert_memory_equal(input->shape, ((int64_t[]){TAPER_DYNAMIC, 1, 28, 28}), 32);
    assert_true(input->example_shape[0] > 1);
    assert_int_equal(taper_model_output(model, 0)->shape[1], 10);
    assert_null(taper_model_input(model, 1));
    assert_null(taper_model_output(model, -1));
    taper_model_free(model);
    assert_string_equal(taper_version(), TAPER_VERSION);
}

TEST(state_persists_in_each_instance_until_a_reset) {
    taper_program *program;
    assert_ok(compile(arena, model_of(arena, totals), NULL, NULL, &program));
    taper_instance *first = instance_of(arena, program), *second = instance_of(arena, program);
    assert_int_equal(add_rows(first, 2, 1), 3);
    assert_int_equal(add_rows(first, MOST_ROWS, 1), 67); /* the working memory grows */
    assert_int_equal(add_rows(second, 1, 5), 6);
    assert_int_equal(add_rows(first, 1, 3), 70);
    assert_ok(taper_instance_reset(first));
    assert_int_equal(add_rows(first, 3, 1), 4);
    assert_int_equal(add_rows(second, 1, 5), 11);
    assert_int_equal(add_rows(instance_of(arena, program), 1, 0), 1);
}

TEST(a_bind_describes_the_outputs_and_changes_no_state) {
    taper_instance *instance = start(arena, totals);
    DLTensor input = floats(NULL, 2, (int64_t[]){7, WIDTH}), outputs[2] = {{.data = &input}};
    assert_ok(taper_instance_bind(instance, &input, 1, outputs, 2));
    assert_ptr_equal(outputs[0].data, &input);
    assert_true(outputs[1].ndim == 2 && outputs[1].dtype.bits == 32 && !outputs[1].strides);
    assert_memory_equal(outputs[1].shape, input.shape, 16);

    Rows rows;
    fill_rows(&rows, 8, 1);
    rows.outputs[1].shape = outputs[1].shape;
    assert_status(run_rows(instance, &rows), TAPER_ERROR_INVALID,
                  "output 'twice': expected float32[8, 4] for these inputs, got float32[7, 4]");
    assert_int_equal(add_rows(instance, 1, 1), 2);
}

/* Spoils the call in one way, and returns the words for it; NULL when there are no more ways. */
static const char *spoil(Rows *rows, int way) {
    static int64_t by_columns[] = {1, 2};
    switch (way) {
    case 0: rows->shape[0] = MOST_ROWS + 1; return "s0 from 1 to 64, but is float32[65, 4]";
    case 1: rows->shape[1] = 5; return "model.txt: input 'x' must be float32[s0, 4]";
    case 2: rows->shape[0] = -1; return "negative extent";
    case 3: rows->input.dtype.code = kDLInt; return "but is int32[2, 4]";
    case 4: rows->input.dtype.lanes = 2; return "2 lanes";
    case 5: rows->input.ndim = 99; return "ndim is 99";
    case 6: rows->input.shape = NULL; return "shape is NULL";
    case 7: rows->input.data = NULL; return "input 'x': its data is NULL";
    case 8: rows->input.byte_offset = 2; return "not aligned";
    case 9: rows->input.strides = by_columns; return "not dense";
    case 10: rows->input.device.device_type = (DLDeviceType)2; return "not kDLCPU";
    case 11: rows->outputs[1].data = rows->x + 7; return "overlaps the input 'x'";
    case 12: rows->outputs[1].data = rows->total; return "overlaps the output 'total'";
    case 13: rows->outputs[0].dtype.bits = 16; return "got float16[1, 4]";
    case 14: rows->shape[0] = INT64_MAX; return "64 bits";
    default: return NULL;
    }
}

TEST(a_size_from_data_is_bound_before_a_run_and_known_after) {
    taper_instance *instance = start(arena, "symbol s0 counts to 3\n"
                                            "%x = input \"x\" f32[2, 3]\n"
                                            "%n = input \"n\" i64[]\n"
                                            "%count = count(%n) extent=s0 in \"head\"\n"
                                            "%y = slice(%x) axis=1 count=s0\n"
                                            "output \"y\" %y\n");
    float x[] = {1, 2, 3, 4, 5, 6}, y[6] = {0};
    int64_t n = 2;
    DLTensor output, inputs[] = {floats(x, 2, (int64_t[]){2, 3}),
                                 {&n, {kDLCPU, 0}, 0, {kDLInt, 64, 1}, NULL, NULL, 0}};
    assert_ok(taper_instance_bind(instance, inputs, 2, &output, 1));
    output.data = y;
    assert_null(taper_instance_result_shape(instance, 0));
    assert_ok(taper_instance_run(instance, inputs, 2, &output, 1));
    assert_memory_equal(output.shape, ((int64_t[]){2, 3}), sizeof(int64_t[2]));
    assert_memory_equal(taper_instance_result_shape(instance, 0), ((int64_t[]){2, 2}),
                        sizeof(int64_t[2]));
    assert_memory_equal(y, ((float[]){1, 2, 4, 5, 0, 0}), sizeof y);
    n = 4;
    assert_status(taper_instance_run(instance, inputs, 2, &output, 1), TAPER_ERROR_INVALID,
                  "a size of 4, and its bound is 3");
    assert_int_equal(taper_instance_result_shape(instance, 0)[1], 2);
    n = 0;
    assert_ok(taper_instance_run(instance, inputs, 2, &output, 1));
    assert_int_equal(taper_instance_result_shape(instance, 0)[1], 0);
    assert_null(taper_instance_result_shape(instance, 1));
    assert_null(taper_instance_result_shape(NULL, 0));
}

TEST(bad_tensors_are_refused_and_change_nothing) {
    taper_instance *instance = start(arena, totals);
    Rows rows;
    for (int way = 0; fill_rows(&rows, 2, 1), true; way++) {
        const char *words = spoil(&rows, way);
        if (!words)
            break;
        assert_status(run_rows(instance, &rows), TAPER_ERROR_INVALID, words);
        assert_int_equal(add_rows(instance, 2, 0), 1);
    }
    assert_status(taper_instance_run(instance, &rows.input, 1, rows.outputs, 1),
                  TAPER_ERROR_INVALID, "expected 2 outputs, got 1");
    rows.input.strides = (int64_t[]){WIDTH, 1};
    rows.input.byte_offset = sizeof(float);
    rows.x[0] = 100;
    assert_ok(run_rows(instance, &rows));
    assert_int_equal((int)rows.total[0], 3);
}

static taper_status look(taper_instance *instance, int64_t count, int64_t *indices, float *values) {
    DLTensor input = {indices, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, &count, NULL, 0};
    DLTensor output = floats(values, 1, &count);
    return taper_instance_run(instance, &input, 1, &output, 1);
}

TEST(a_bad_index_names_its_layer_and_the_instance_lives_on) {
    taper_instance *instance = start(arena, look_up);
    float values[2];
    assert_status(look(instance, 2, (int64_t[]){0, 3}, values), TAPER_ERROR_INVALID,
                  "layer 'embed\\x1b[2J'");
    assert_ok(look(instance, 2, (int64_t[]){2, 0}, values));
    assert_memory_equal(values, ((float[]){30, 10}), sizeof values);
}

TEST(input_shapes_specialize) {
    const taper_model *model = model_of(arena, totals);
    taper_program *program;
    assert_ok(compile(arena, model, "input_shapes", " [5, 4]", &program));
    taper_instance *instance = instance_of(arena, program);
    assert_int_equal(add_rows(instance, 5, 1), 6);
    assert_int_equal(add_rows(instance, 2, 1), -1);
    assert_non_null(strstr(taper_last_error(), "must be float32[5, 4]"));
    assert_status(compile(arena, model, "input_shapes", "[65,4]", &program), TAPER_ERROR_INVALID,
                  "option 'input_shapes': input 'x' must be");
    assert_null(program);
    assert_status(compile(arena, model, "input_shapes", "[5,4],[]", &program), TAPER_ERROR_INVALID,
                  "2 inputs were given");
    assert_status(compile(arena, model, "input_shapes", "[5,5]", &program), TAPER_ERROR_INVALID,
                  "pins dimension 1");
}

TEST(a_fixed_batch_is_resized_only_when_asked) {
    taper_program *program;
    const taper_model *model = model_of(arena, look_up);
    assert_status(compile(arena, model, "input_shapes", "[3]", &program), TAPER_ERROR_INVALID,
                  "the option resize");
    taper_options *options;
    assert_ok(taper_options_create(&options));
    arena_defer(arena, handle_release, options);
    assert_ok(taper_options_set(options, "input_shapes", "[3]"));
    assert_ok(taper_options_set(options, "resize", "true"));
    assert_ok(taper_program_create(model, options, &program));
    arena_defer(arena, handle_release, program);
    assert_int_equal(taper_program_note_count(program), 1);
    assert_non_null(strstr(taper_program_note(program, 0), "exported as 2 and runs as 3"));
    assert_null(taper_program_note(program, 1));
    float values[3];
    assert_ok(look(instance_of(arena, program), 3, (int64_t[]){2, 0, 1}, values));
    assert_memory_equal(values, ((float[]){30, 10, 20}), sizeof values);
}

TEST(bad_options_are_refused) {
    static const char *const cases[][3] = {
        {"thread", "1", "unknown option 'thread'; the options are inputs, "},
        {"threads", "0", "from 1 to"},
        {"threads", "2x", "got '2x'"},
        {"cache", "", "empty"},
        {"device", "abacus", "unknown device"},
        {"target", "\x1b", "unknown target '\\x1b'"},
        {"input_shapes", "[1,", "expected shapes"},
        {"input_shapes", "[-1]", "expected shapes"},
        {"input_shapes", "[1][2]", "expected shapes"},
        {"input_shapes", "[1,1,1,1,1,1,1,1,1,1,1,1,1]", "expected shapes"},
    };
    taper_options *options;
    assert_ok(taper_options_create(&options));
    arena_defer(arena, handle_release, options);
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_status(taper_options_set(options, cases[i][0], cases[i][1]), TAPER_ERROR_INVALID,
                      cases[i][2]);
    assert_ok(taper_options_set(options, "device", "cuda"));
    assert_ok(taper_options_set(options, "device", NULL));
    assert_ok(taper_options_set(options, "input_shapes", "[9,9]"));
    assert_ok(taper_options_set(options, "input_shapes", NULL));
    taper_program *program;
    assert_ok(taper_program_create(model_of(arena, totals), options, &program));
    taper_program_free(program);
}

TEST(failures_have_their_own_codes) {
    const char *folder = temporary_folder(arena);
    taper_model *model = model_of(arena, totals), *failed = model;
    assert_status(taper_model_load(string_format(arena, "%s/none.pt2", folder), &failed),
                  TAPER_ERROR_IO, "none.pt2");
    assert_null(failed);
    assert_status(taper_model_load(put_file(arena, folder, "text.pt2", "text"), &failed),
                  TAPER_ERROR_INVALID, "text.pt2");
    taper_program *program;
    set_variable(arena, "TAPER_CC", "/no/compiler");
    assert_status(compile(arena, model, "cache", folder, &program), TAPER_ERROR_TOOLCHAIN,
                  "no C compiler");
}

TEST(null_is_an_error_or_nothing) {
    taper_model *model;
    taper_program *program;
    taper_instance *instance;
    const taper_status statuses[] = {taper_model_load(NULL, &model),
                                     taper_model_load("model.pt2", NULL),
                                     taper_options_create(NULL),
                                     taper_options_set(NULL, "threads", "1"),
                                     taper_program_create(NULL, NULL, &program),
                                     taper_program_create(model_of(arena, totals), NULL, NULL),
                                     taper_instance_create(NULL, &instance),
                                     taper_instance_bind(NULL, NULL, 0, NULL, 0),
                                     taper_instance_run(NULL, NULL, 0, NULL, 0),
                                     taper_instance_run(start(arena, totals), NULL, 1, NULL, 2),
                                     taper_instance_reset(NULL)};
    for (int i = 0; i < COUNT_OF(statuses); i++)
        assert_status(statuses[i], TAPER_ERROR_INVALID, "is NULL");
    assert_true(!model && !program && !instance);
    assert_int_equal(taper_model_input_count(NULL) + taper_program_note_count(NULL), 0);
    taper_model_free(NULL);
    taper_options_free(NULL);
    taper_program_free(NULL);
    taper_instance_free(NULL);
}

TEST(an_instance_outlives_its_program_and_model) {
    Arena *parents = arena_create(arena);
    taper_program *program;
    assert_ok(compile(parents, model_of(parents, totals), NULL, NULL, &program));
    taper_instance *instance = instance_of(arena, program);
    arena_free(parents);
    assert_int_equal(add_rows(instance, 2, 1), 3);
    assert_ok(taper_instance_reset(instance));
    assert_int_equal(add_rows(instance, 3, 1), 4);
}

typedef struct {
    const taper_model *model;
    const taper_program *shared;
    int number;
    bool right;
} Server;

/* Odd ones compile the shared model for themselves. Each has sizes and an error of its own. */
static void *serve(void *argument) {
    Server *server = argument;
    taper_program *own = NULL;
    taper_instance *instance = NULL;
    bool right = !taper_last_error()[0];
    if (server->number % 2)
        right &= taper_program_create(server->model, NULL, &own) == TAPER_OK;
    right &= taper_instance_create(own ? own : server->shared, &instance) == TAPER_OK;
    for (int round = 0, total = 1; right && round < 300; round++) {
        int count = 1 + (round * server->number) % MOST_ROWS;
        total += count * server->number;
        right &= add_rows(instance, count, (float)server->number) == total;
        right &= taper_instance_run(instance, NULL, 1 + server->number, NULL, 2) != TAPER_OK &&
                 strrchr(taper_last_error(), ' ')[1] == '1' + server->number;
    }
    taper_program_free(own);
    taper_instance_free(instance);
    server->right = right;
    return NULL;
}

TEST(threads_share_a_model_and_a_program) {
    const taper_model *model = model_of(arena, totals);
    taper_program *program;
    assert_ok(compile(arena, model, NULL, NULL, &program));
    Server servers[4];
    pthread_t threads[COUNT_OF(servers)];
    for (int i = 0; i < COUNT_OF(servers); i++) {
        servers[i] = (Server){model, program, i + 1, false};
        assert_int_equal(pthread_create(&threads[i], NULL, serve, &servers[i]), 0);
    }
    for (int i = 0; i < COUNT_OF(servers); i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < COUNT_OF(servers); i++)
        assert_true(servers[i].right);
}

TEST(a_method_is_a_model_that_outlives_its_owners_handle) {
    taper_model *whole;
    taper_program *together, *alone;
    taper_trainer *trainer;
    assert_ok(taper_model_load_all(TEST_ROOT "/fixtures/methods.pt2", &whole));
    const taper_model *reader = taper_model_method(whole, 1);
    assert_string_equal(taper_model_name(reader), "read");
    assert_null(taper_model_method(whole, 2));
    assert_ptr_equal(taper_model_method(reader, 0), reader);
    assert_true(taper_model_has_state(whole) && !taper_model_has_state(reader));
    assert_status(taper_trainer_create(whole, NULL, &trainer), TAPER_ERROR_INVALID, "one model");
    assert_ok(compile(arena, whole, NULL, NULL, &together));
    assert_ok(compile(arena, reader, NULL, NULL, &alone));
    taper_model_free(whole);
    assert_status(taper_instance_select(instance_of(arena, together), "decode"),
                  TAPER_ERROR_INVALID, "no model 'decode'; it holds 'write', 'read'");
    assert_status(taper_instance_select(instance_of(arena, alone), NULL), TAPER_ERROR_INVALID,
                  "NULL");
    assert_ok(taper_instance_select(instance_of(arena, alone), "read"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_file_describes_its_ports),
        cmocka_unit_test(state_persists_in_each_instance_until_a_reset),
        cmocka_unit_test(a_bind_describes_the_outputs_and_changes_no_state),
        cmocka_unit_test(a_size_from_data_is_bound_before_a_run_and_known_after),
        cmocka_unit_test(bad_tensors_are_refused_and_change_nothing),
        cmocka_unit_test(a_bad_index_names_its_layer_and_the_instance_lives_on),
        cmocka_unit_test(input_shapes_specialize),
        cmocka_unit_test(a_fixed_batch_is_resized_only_when_asked),
        cmocka_unit_test(bad_options_are_refused),
        cmocka_unit_test(failures_have_their_own_codes),
        cmocka_unit_test(null_is_an_error_or_nothing),
        cmocka_unit_test(an_instance_outlives_its_program_and_model),
        cmocka_unit_test(threads_share_a_model_and_a_program),
        cmocka_unit_test(a_method_is_a_model_that_outlives_its_owners_handle),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
