/* taper.h's workflows, on a small classifier with a batch norm and dropout. The Python tests hold
 * the command to PyTorch, so here each way of doing a job is held to another's bytes. */
#include "support/files.h"

#include "api/api.h"
#include "base/integer.h"
#include "data/arrays.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

#define assert_ok(call) assert_status(call, TAPER_OK, "")

#define MODEL TEST_ROOT "/fixtures/release-0.1.0/source.pt2"
#define LOSS TEST_ROOT "/fixtures/loss.pt2" /* of tests/python/loss_fixture.py: batches of 8 */

enum { ROWS = 8, SAMPLES = 28, BATCHES = 4, PIXELS = 16, CLASSES = 3 };

static void assert_status(taper_status status, taper_status expected, const char *words) {
    if (status != expected || !strstr(taper_last_error(), words))
        fail_msg("expected status %d with '%s', got %d: %s", expected, words, status,
                 taper_last_error());
}

/* ---- Data ---- */

static float pixels[SAMPLES][PIXELS], scores[SAMPLES][CLASSES], ones[SAMPLES];
static int64_t labels[SAMPLES];

static void draw_samples(void) {
    uint64_t seed = 1;
    for (int i = 0; i < SAMPLES; i++) {
        for (int j = 0; j < PIXELS; j++)
            pixels[i][j] = (float)random_real(&seed);
        labels[i] = random_int(&seed, 0, CLASSES - 1);
        scores[i][labels[i]] = ones[i] = 1;
    }
}

static DLTensor tensor_of(Arena *arena, void *data, DLDataType dtype, int rank,
                          const int64_t *shape) {
    int64_t *copy = arena_copy(arena, shape, (size_t)rank, sizeof *shape);
    return (DLTensor){data, {kDLCPU, 0}, rank, dtype, copy, NULL, 0};
}

/* The input and its labels; or, for the module, the input and its two targets. */
static taper_arrays *rows_of(Arena *arena, int64_t first, int64_t count, bool for_module) {
    const DLDataType real = {kDLFloat, 32, 1}, integer = {kDLInt, 64, 1};
    DLTensor *tensors = NEW_ARRAY(arena, DLTensor, 3);
    tensors[0] = tensor_of(arena, pixels[first], real, 4, (int64_t[]){count, 1, 4, 4});
    tensors[1] = for_module ? tensor_of(arena, scores[first], real, 2, (int64_t[]){count, CLASSES})
                            : tensor_of(arena, labels + first, integer, 1, &count);
    tensors[2] = tensor_of(arena, ones + first, real, 1, &count);
    return arena_copy(arena, &(taper_arrays){2 + for_module, tensors, NULL}, 1,
                      sizeof(taper_arrays));
}

/* The last of an epoch's four is short. */
static taper_arrays *batch_at(Arena *arena, int64_t number, bool for_module) {
    int64_t first = number % BATCHES * ROWS;
    return rows_of(arena, first, min_int(ROWS, SAMPLES - first), for_module);
}

typedef enum { ARRAYS, COUNTED, UNCOUNTED, ONE_PASS } Supply;

typedef struct {
    Arena *arena;
    bool for_module;
    int64_t length, place; /* of an epoch, in batches */
    int calls, failing_call;
    int64_t last_epoch;
} Feeder;

static int start_epoch(void *context, int64_t epoch) {
    Feeder *feeder = context;
    feeder->place = 0;
    feeder->last_epoch = epoch;
    return ++feeder->calls == feeder->failing_call ? -1 : 0;
}

static int next_batch(void *context, taper_arrays *batch) {
    Feeder *feeder = context;
    if (++feeder->calls == feeder->failing_call)
        return -1;
    if (feeder->place == feeder->length)
        return 0;
    *batch = *batch_at(feeder->arena, feeder->place++, feeder->for_module);
    return 1;
}

static Feeder *feed(Arena *arena, taper_options *options, const char *name, Supply supply) {
    Feeder *feeder = NEW(arena, Feeder);
    *feeder = (Feeder){arena, .length = BATCHES};
    taper_batches batches = {feeder, supply == COUNTED ? BATCHES : 0,
                             supply == ONE_PASS ? NULL : start_epoch, next_batch};
    assert_ok(supply == ARRAYS
                  ? taper_options_set_arrays(options, name, rows_of(arena, 0, SAMPLES, false))
                  : taper_options_set_batches(options, name, &batches));
    return feeder;
}

/* ---- Runs ---- */

/* `settings` are "name=value", with spaces between. */
static void set_all(Arena *arena, taper_options *options, const char *settings) {
    for (char *rest = string_copy(arena, settings); rest && rest[0];) {
        const char *name = strsep(&rest, "=");
        assert_ok(taper_options_set(options, name, strsep(&rest, " ")));
    }
}

static taper_options *options_of(Arena *arena, const char *settings) {
    taper_options *options;
    assert_ok(taper_options_create(&options));
    arena_defer(arena, handle_release, options);
    set_all(arena, options, string_format(arena, "threads=1 %s", settings));
    return options;
}

typedef struct {
    Arena *arena;
    taper_options *options;
    Feeder *feeder;
    const char *output, *checkpoint;
    LIST(taper_event) events;
    int answer, answered_event; /* to the event of that number, from 1, or to this step's */
    int64_t answered_step;
    const char *json; /* from the report's event */
    bool had_output;  /* at that time */
} Run;

static int listen_to(void *context, const taper_event *event) {
    Run *run = context;
    taper_event copy = *event;
    copy.text = string_copy(run->arena, event->text);
    copy.phase = string_copy(run->arena, event->phase ? event->phase : "");
    PUSH(run->arena, run->events, copy);
    if (event->kind == TAPER_EVENT_REPORT) {
        run->json = string_copy(run->arena, event->report->json);
        run->had_output = access(run->output, F_OK) == 0;
    }
    bool answers = run->events.count == run->answered_event ||
                   (event->kind == TAPER_EVENT_STEP && event->done == run->answered_step);
    return answers ? run->answer : TAPER_GO_ON;
}

/* Arrays are cut into the batches that a feeder gives. */
static Run *run_of(Arena *arena, Supply supply, const char *settings) {
    Run *run = NEW(arena, Run);
    *run =
        (Run){arena, .options = options_of(arena, supply == ARRAYS ? "batch=8 shuffle=false" : "")};
    set_all(arena, run->options, settings);
    run->feeder = feed(arena, run->options, "data", supply);
    run->output = string_format(arena, "%s/out.pt2", temporary_folder(arena));
    run->checkpoint = string_format(arena, "%s.checkpoint", run->output);
    assert_ok(taper_options_set(run->options, "output", run->output));
    assert_ok(taper_options_set_listener(run->options, listen_to, run));
    return run;
}

static Bytes written_by(taper_workflow_function *workflow, Run *run) {
    assert_ok(workflow(MODEL, run->options, NULL));
    return file_read(run->arena, run->output);
}

/* With the data as a new process would have it. */
static Bytes resumed_by(taper_workflow_function *workflow, Run *run) {
    run->answer = TAPER_GO_ON;
    run->feeder->place = run->feeder->failing_call = 0;
    set_all(run->arena, run->options, "resume=true");
    return written_by(workflow, run);
}

static Run *stopped_after(int64_t step, taper_workflow_function *workflow, Run *run) {
    run->answer = TAPER_STOP;
    run->answered_step = step;
    assert_status(workflow(MODEL, run->options, NULL), TAPER_ERROR_STOPPED,
                  string_format(run->arena, "holds step %" PRId64 ", and resume=true", step));
    return run;
}

static bool are_equal(Bytes a, Bytes b) {
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

static bool exists(const char *path) {
    return access(path, F_OK) == 0;
}

static int count_events(const Run *run, int kind, const char *words) {
    int count = 0;
    FOR_EACH (event, run->events)
        count += event->kind == kind && strstr(event->text, words);
    return count;
}

static double number_in(const char *json, const char *key) {
    const char *at = strstr(json, key);
    assert_non_null(at);
    return string_to_real(strchr(at, ':') + 1, &(char *){NULL});
}

TEST(arrays_batches_and_a_file_train_alike) {
    static const char *const cases[] = {"epochs=2", "steps=6 schedule=cosine warmup=2",
                                        "epochs=2 accumulate=3"};
    const char *path = string_format(arena, "%s/data.safetensors", temporary_folder(arena));
    const DLTensor *tensors = rows_of(arena, 0, SAMPLES, false)->tensors;
    TensorList arrays = {0};
    PUSH(arena, arrays, (NamedTensor){"x", dlpack_view(&tensors[0])});
    PUSH(arena, arrays, (NamedTensor){"y", dlpack_view(&tensors[1])});
    safetensors_write(arena, path, arrays, (PropertyList){0});
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Run *from_file = run_of(arena, ARRAYS, cases[i]);
        assert_ok(taper_options_set(from_file->options, "data", path));
        Bytes expected = written_by(taper_train, from_file);
        for (Supply supply = ARRAYS; supply <= UNCOUNTED; supply++) {
            Run *run = run_of(arena, supply, cases[i]);
            assert_true(are_equal(written_by(taper_train, run), expected));
            assert_int_equal(run->feeder->last_epoch, supply != ARRAYS);
            assert_false(exists(run->checkpoint));
        }
    }
}

TEST(named_arrays_come_in_any_order) {
    const DLTensor *tensors = rows_of(arena, 0, SAMPLES, false)->tensors;
    Run *run = run_of(arena, ARRAYS, "");
    Bytes expected = written_by(taper_train, run);
    taper_arrays swapped = {2, (DLTensor[]){tensors[1], tensors[0]}, (const char *[]){"y", "x"}};
    assert_ok(taper_options_set_arrays(run->options, "data", &swapped));
    assert_true(are_equal(written_by(taper_train, run), expected));
}

TEST(every_supply_is_evaluated_alike) {
    double expected = NAN;
    for (Supply supply = ARRAYS; supply <= ONE_PASS; supply++) {
        Run *run = run_of(arena, supply, "");
        assert_ok(taper_evaluate(MODEL, run->options, NULL));
        expected = supply == ARRAYS ? number_in(run->json, "\"loss\"") : expected;
        assert_true(fabs(number_in(run->json, "\"loss\"") - expected) < 1e-6);
        assert_true(number_in(run->json, "\"samples\"") == SAMPLES);
    }
}

TEST(every_supply_is_calibrated_alike) {
    const char *settings = "observer=min-max check=false";
    Run *on_arrays = run_of(arena, ARRAYS, settings);
    assert_ok(taper_options_set(on_arrays->options, "shuffle", NULL));
    Bytes expected = written_by(taper_quantize, on_arrays);
    for (Supply supply = COUNTED; supply <= ONE_PASS; supply++) {
        Run *run = run_of(arena, supply, settings);
        assert_true(are_equal(written_by(taper_quantize, run), expected));
        assert_true(run->json && !run->had_output);
    }
}

TEST(one_pass_is_one_epoch) {
    Bytes expected = written_by(taper_train, run_of(arena, ARRAYS, ""));
    assert_true(are_equal(written_by(taper_train, run_of(arena, ONE_PASS, "")), expected));
    Run *run = run_of(arena, ONE_PASS, "steps=9");
    assert_true(are_equal(written_by(taper_train, run), expected));
    assert_int_equal(count_events(run, TAPER_EVENT_NOTE, "ran out after 4 steps"), 1);
}

TEST(what_batches_cannot_do_is_refused) {
    static const struct {
        Supply supply;
        const char *settings, *words;
    } cases[] = {{ONE_PASS, "epochs=2", "only once"},
                 {UNCOUNTED, "schedule=cosine", "needs steps"},
                 {COUNTED, "batch=4", "go with arrays"}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_status(
            taper_train(MODEL, run_of(arena, cases[i].supply, cases[i].settings)->options, NULL),
            TAPER_ERROR_INVALID, cases[i].words);
    Run *run = run_of(arena, UNCOUNTED, "");
    run->feeder->length = 0;
    assert_status(taper_train(MODEL, run->options, NULL), TAPER_ERROR_INVALID, "it is empty");
    feed(arena, run->options, "val", ONE_PASS);
    assert_status(taper_train(MODEL, run->options, NULL), TAPER_ERROR_INVALID, "only once");
}

static Run *run_with_module(Arena *arena, int64_t batches) {
    Run *run = run_of(arena, UNCOUNTED, "");
    assert_ok(taper_options_set(run->options, "loss", LOSS));
    run->feeder->for_module = true;
    run->feeder->length = batches;
    return run;
}

TEST(a_short_batch_that_cannot_be_trained_is_left_out_only_at_the_end) {
    Run *run = run_with_module(arena, BATCHES), *without = run_with_module(arena, BATCHES - 1);
    set_all(arena, run->options, "epochs=2");
    set_all(arena, without->options, "epochs=2");
    assert_true(are_equal(written_by(taper_train, run), written_by(taper_train, without)));
    assert_int_equal(count_events(run, TAPER_EVENT_NOTE, "the last batch, of 4, is left out"), 1);
    assert_status(taper_train(MODEL, run_with_module(arena, BATCHES + 1)->options, NULL),
                  TAPER_ERROR_INVALID, "float32[4, 3]");
}

/* ---- Listeners ---- */

TEST(a_listener_hears_each_step_and_epoch_and_then_the_report) {
    Run *run = run_of(arena, ARRAYS, "epochs=2");
    feed(arena, run->options, "val", COUNTED);
    taper_report *report;
    assert_ok(taper_train(MODEL, run->options, &report));
    int64_t step = 0, samples = 0;
    double sum = 0;
    FOR_EACH (event, run->events) {
        if (event->kind != TAPER_EVENT_STEP)
            continue;
        assert_true(event->done == ++step && event->total == 8 && event->keeps_work);
        assert_string_equal(event->phase, "training");
        sum += step > BATCHES ? event->loss * (double)(event->samples - samples) : 0;
        samples = event->samples;
    }
    assert_true(step == 8 && samples == SAMPLES + SAMPLES);
    assert_true(fabs(sum / SAMPLES - number_in(report->json, "\"loss\"")) < 1e-6);
    assert_int_equal(count_events(run, TAPER_EVENT_INFO, "8 steps over 28 samples"), 1);
    assert_int_equal(count_events(run, TAPER_EVENT_PROGRESS, "step 3/8"), 1);
    assert_int_equal(count_events(run, TAPER_EVENT_EPOCH, "validation"), 2);
    assert_int_equal(count_events(run, TAPER_EVENT_REPORT, report->text), 1);
    assert_int_equal(run->events.items[run->events.count - 1].kind, TAPER_EVENT_REPORT);
    assert_string_equal(run->json, report->json);
    assert_non_null(strstr(report->html, "<polyline"));
    taper_report_free(report);
}

static Run *validated_run(Arena *arena, Supply supply, const char *settings) {
    Run *run = run_of(arena, supply, settings);
    set_all(arena, run->options, "lr=0.1 keep_best=true val_every=3");
    assert_ok(taper_options_set_arrays(run->options, "val", rows_of(arena, 0, ROWS + 2, false)));
    return run;
}

/* At every third report of progress, or with TAPER_SEEDS=0-2 at all of them. */
static void stop_and_resume(Arena *arena, taper_workflow_function *workflow, Supply supply,
                            const char *settings) {
    Run *whole = validated_run(arena, supply, settings);
    Bytes expected = written_by(workflow, whole);
    uint64_t count = 0, of_three = seeds_to_try(1).end;
    for (int i = 0; i < whole->events.count; i++) {
        const taper_event *event = &whole->events.items[i];
        if (event->kind != TAPER_EVENT_PROGRESS || count++ % 3 >= of_three)
            continue;
        Arena *scratch = arena_create(arena);
        Run *run = validated_run(scratch, supply, settings);
        run->answer = TAPER_STOP;
        run->answered_event = i + 1;
        assert_status(workflow(MODEL, run->options, NULL), TAPER_ERROR_STOPPED, "stopped");
        assert_false(exists(run->output));
        assert_true(exists(run->checkpoint) || !event->keeps_work);
        if (exists(run->checkpoint) && !are_equal(resumed_by(workflow, run), expected))
            fail_msg("a stop at event %d, '%s', changes the result", i + 1, event->text);
        assert_false(exists(run->checkpoint));
        arena_free(scratch);
    }
}

TEST(training_that_is_stopped_anywhere_resumes_to_the_same_bytes) {
    stop_and_resume(arena, taper_train, ARRAYS, "epochs=2 shuffle=true schedule=cosine");
    stop_and_resume(arena, taper_train, COUNTED, "epochs=2 schedule=cosine");
    stop_and_resume(arena, taper_train, UNCOUNTED, "epochs=2 accumulate=3");
    stop_and_resume(arena, taper_train, ONE_PASS, "accumulate=3");
}

TEST(and_so_does_quantizing) {
    stop_and_resume(arena, taper_quantize, COUNTED, "steps=5 check=false");
    stop_and_resume(arena, taper_quantize, ONE_PASS, "steps=3 check=false calibration_samples=8");
}

TEST(an_abandoned_workflow_says_no_more_and_leaves_no_file) {
    taper_workflow_function *const workflows[] = {taper_train, taper_evaluate, taper_quantize};
    for (int i = 0; i < COUNT_OF(workflows); i++) {
        Run *whole = run_of(arena, COUNTED, "steps=2 check=false");
        assert_ok(workflows[i](MODEL, whole->options, NULL));
        /* A trained model is written before its report. */
        for (int event = 1; event <= whole->events.count - whole->had_output; event++) {
            Run *run = run_of(arena, COUNTED, "steps=2 check=false");
            run->answer = TAPER_ABANDON;
            run->answered_event = event;
            taper_report *report = &(taper_report){0};
            assert_status(workflows[i](MODEL, run->options, &report), TAPER_ERROR_STOPPED,
                          "stopped");
            assert_true(!report && run->events.count == event && !exists(run->output));
            bool is_trained = count_events(run, TAPER_EVENT_EPOCH, "") > 0;
            assert_true(is_trained || !exists(run->checkpoint));
        }
    }
}

TEST(a_batch_that_cannot_be_had_costs_no_work) {
    Run *whole = run_of(arena, UNCOUNTED, "epochs=2 accumulate=3");
    Bytes expected = written_by(taper_train, whole);
    for (int call = 1; call <= whole->feeder->calls; call++) {
        Run *run = run_of(arena, UNCOUNTED, "epochs=2 accumulate=3");
        run->feeder->failing_call = call;
        assert_status(taper_train(MODEL, run->options, NULL), TAPER_ERROR_STOPPED,
                      "a batch could not be had");
        assert_true(run->feeder->calls == call && !exists(run->output));
        assert_int_equal(exists(run->checkpoint), call > 2); /* a start, and the first batch */
        assert_true(call <= 2 || are_equal(resumed_by(taper_train, run), expected));
    }
}

/* ---- Trainers ---- */

static taper_model *load_model(Arena *arena) {
    taper_model *model;
    assert_ok(taper_model_load(MODEL, &model));
    arena_defer(arena, handle_release, model);
    return model;
}

static taper_trainer *trainer_of(Arena *arena, const taper_options *options) {
    taper_trainer *trainer;
    assert_ok(taper_trainer_create(load_model(arena), options, &trainer));
    arena_defer(arena, handle_release, trainer);
    return trainer;
}

static taper_trainer *quantizing_trainer_of(Arena *arena, const taper_options *options) {
    taper_quantizer *quantizer;
    taper_trainer *trainer;
    assert_ok(taper_quantizer_create(load_model(arena), options, &quantizer));
    arena_defer(arena, handle_release, quantizer);
    assert_ok(taper_quantizer_calibrate(quantizer, batch_at(arena, 0, false)->tensors, 1));
    assert_ok(taper_quantizer_train(quantizer, options, &trainer));
    arena_defer(arena, handle_release, trainer);
    return trainer;
}

/* Returns the last loss. */
static double take_steps(Arena *arena, taper_trainer *trainer, int64_t end, bool for_module) {
    double loss = NAN;
    for (int64_t step; (step = taper_trainer_step_count(trainer)) < end;) {
        const DLTensor *tensors = batch_at(arena, step, for_module)->tensors;
        assert_ok(taper_trainer_step(trainer, tensors, 1, tensors + 1, 0.01, &loss));
    }
    return loss;
}

static Bytes saved_by(Arena *arena, taper_status (*save)(taper_trainer *, const char *),
                      taper_trainer *trainer, const char *name) {
    const char *path = string_format(arena, "%s/%s", temporary_folder(arena), name);
    assert_ok(save(trainer, path));
    return file_read(arena, path);
}

TEST(a_workflow_resumes_a_trainers_checkpoint) {
    Bytes expected = written_by(taper_train, run_of(arena, ARRAYS, "epochs=3 lr=0.01"));
    for (Supply supply = ARRAYS; supply <= UNCOUNTED; supply++) {
        taper_trainer *trainer = trainer_of(arena, options_of(arena, ""));
        for (int step = 0; step <= 3 * BATCHES; step += 2) {
            Run *run = run_of(arena, supply, "epochs=3 lr=0.01");
            take_steps(arena, trainer, step, false);
            assert_ok(taper_trainer_checkpoint(trainer, run->checkpoint));
            if (!are_equal(resumed_by(taper_train, run), expected))
                fail_msg("supply %d goes astray after step %d", supply, step);
            assert_int_equal(count_events(run, TAPER_EVENT_NOTE, "is a trainer's"), 1);
        }
    }
}

TEST(a_trainer_resumes_a_workflows_checkpoint) {
    Bytes expected = written_by(taper_train, run_of(arena, ARRAYS, "epochs=2 lr=0.01"));
    for (Supply supply = ARRAYS; supply <= UNCOUNTED; supply++) {
        Run *run = stopped_after(5, taper_train, validated_run(arena, supply, "epochs=2"));
        assert_ok(taper_trainer_resume(trainer_of(arena, options_of(arena, "")), run->checkpoint));
        run = stopped_after(5, taper_train, run_of(arena, supply, "epochs=2 lr=0.01"));
        taper_trainer *trainer = trainer_of(arena, run->options);
        assert_ok(taper_trainer_resume(trainer, run->checkpoint));
        assert_int_equal(taper_trainer_step_count(trainer), 5);
        take_steps(arena, trainer, 8, false);
        assert_true(are_equal(saved_by(arena, taper_trainer_save, trainer, "out.pt2"), expected));
        assert_status(
            taper_trainer_resume(trainer_of(arena, options_of(arena, "seed=1")), run->checkpoint),
            TAPER_ERROR_INVALID, "seed '0', and this run has '1'");
    }
}

/* The run's length puts its freezes after step 6, whoever takes the steps. */
TEST(quantizing_goes_from_a_workflow_through_two_trainers_and_back) {
    const char *settings = "steps=9 lr=0.01 schedule=constant check=false "
                           "observer=moving-average weight_decay=0";
    Bytes expected = written_by(taper_quantize, run_of(arena, ARRAYS, settings));
    Run *run = stopped_after(2, taper_quantize, run_of(arena, ARRAYS, settings));
    for (int end = 4; end <= 8; end += 4) {
        taper_trainer *trainer = quantizing_trainer_of(arena, run->options);
        assert_ok(taper_trainer_resume(trainer, run->checkpoint));
        take_steps(arena, trainer, end, false);
        assert_ok(taper_trainer_checkpoint(trainer, run->checkpoint));
    }
    set_all(arena, run->options, "steps=12 resume=true");
    assert_status(taper_quantize(MODEL, run->options, NULL), TAPER_ERROR_INVALID,
                  "steps '9', and this run has '12'");
    set_all(arena, run->options, "steps=9");
    assert_true(are_equal(resumed_by(taper_quantize, run), expected));
}

TEST(a_named_freeze_outlasts_a_run_of_unknown_length) {
    const char *settings = "epochs=2 lr=0.01 schedule=constant check=false freeze_norms_after=5 "
                           "observer=moving-average weight_decay=0";
    Bytes expected = written_by(taper_quantize, run_of(arena, UNCOUNTED, settings));
    Run *run = stopped_after(2, taper_quantize, run_of(arena, UNCOUNTED, settings));
    taper_trainer *trainer = quantizing_trainer_of(arena, run->options);
    assert_ok(taper_trainer_resume(trainer, run->checkpoint));
    take_steps(arena, trainer, 7, false);
    assert_ok(taper_trainer_checkpoint(trainer, run->checkpoint));
    set_all(arena, run->options, "resume=true");
    assert_ok(taper_options_set(run->options, "freeze_norms_after", NULL));
    assert_status(taper_quantize(MODEL, run->options, NULL), TAPER_ERROR_INVALID,
                  "freeze_norms_after '5'");
    set_all(arena, run->options, "freeze_norms_after=5");
    assert_true(are_equal(resumed_by(taper_quantize, run), expected));
}

TEST(a_trainer_takes_a_module_for_its_loss) {
    Run *run = run_with_module(arena, 3);
    const char *path = string_format(arena, "%s/loss.pt2", temporary_folder(arena));
    set_all(arena, run->options, "lr=0.01");
    assert_ok(taper_options_set(run->options, "save_loss", path));
    taper_trainer *trainer = trainer_of(arena, run->options);
    taper_trainer *plain = trainer_of(arena, options_of(arena, "loss=mse"));
    assert_int_equal(taper_trainer_target_count(trainer), 2);
    assert_int_equal(taper_trainer_target_count(plain), 1);

    /* At first it is the mean squared error, and AdamW's first step is as long as its rate. */
    assert_true(fabs(take_steps(arena, trainer, 1, true) - take_steps(arena, plain, 1, true)) <
                1e-6);
    TensorList state = safetensors_parse(
        arena, saved_by(arena, taper_trainer_save_loss, trainer, "loss.safetensors"));
    assert_true(state.count == 1 && string_equal(state.items->name, "scale"));
    assert_true(fabs(fabs(tensor_get(&state.items->tensor, 0) - (1 - 1e-4)) - 0.01) < 1e-6);

    const DLTensor *batch = batch_at(arena, 0, true)->tensors;
    assert_status(taper_trainer_step(trainer, batch, 1, NULL, 1, NULL), TAPER_ERROR_INVALID,
                  "'labels' is NULL");
    assert_status(taper_trainer_step(trainer, batch, 1, (DLTensor[]){batch[2], batch[1]}, 1, NULL),
                  TAPER_ERROR_INVALID, "'target'");
    assert_status(taper_trainer_save_loss(plain, path), TAPER_ERROR_INVALID, "no module");
    take_steps(arena, trainer, 3, true);
    Bytes model = written_by(taper_train, run), loss = file_read(arena, path);
    assert_true(are_equal(saved_by(arena, taper_trainer_save, trainer, "out.pt2"), model));
    assert_true(are_equal(saved_by(arena, taper_trainer_save_loss, trainer, "loss.pt2"), loss));
}

/* ---- Tables, and bad arguments ---- */

/* Returns how many options the reader has. */
static int check_options_of(Arena *arena, const char *reader) {
    int count = 0;
    for (const taper_option *option; (option = taper_option_at(reader, count)); count++) {
        assert_true((option->name || option->flag) && option->kind[0] && option->help[0]);
        assert_non_null(option->placeholder);
        taper_options *options = options_of(arena, "");
        if (option->flag && !option->placeholder[0])
            assert_ok(taper_options_set_flag(options, option, NULL));
        else
            assert_int_equal(taper_options_set_flag(options, option, NULL), TAPER_ERROR_INVALID);
        if (option->name)
            assert_ok(taper_options_set(options, option->name, option->default_value));
        for (int i = 0; option->flag && i < count; i++) {
            const char *earlier = taper_option_at(reader, i)->flag;
            assert_false(earlier && string_equal(earlier, option->flag));
        }
    }
    assert_null(taper_option_at(reader, -1));
    return count;
}

TEST(the_tables_list_every_workflow_and_its_options) {
    Text names = text_start(arena);
    const taper_workflow *workflow;
    for (int i = 0; (workflow = taper_workflow_at(i)); i++) {
        text_add(&names, " %s ", workflow->name);
        assert_true(workflow->command[0] && workflow->about[0]);
        assert_true(check_options_of(arena, workflow->name) >= 4);
        taper_report *report = &(taper_report){0};
        taper_status status = workflow->function(NULL, NULL, &report);
        assert_int_equal(status, workflow->takes_model ? TAPER_ERROR_INVALID : TAPER_OK);
        assert_int_equal(report == NULL, workflow->takes_model);
        taper_report_free(report);
        if (string_equal(workflow->name, "evaluate"))
            assert_true(workflow->function == taper_evaluate && workflow->takes_data &&
                        !workflow->takes_inputs && string_equal(workflow->command, "eval"));
    }
    for (char *rest = string_copy(arena, "train evaluate quantize tune compile inspect run bench "
                                         "verify devices");
         rest;)
        assert_non_null(strstr(names.chars, string_format(arena, " %s ", strsep(&rest, " "))));
    static const char *const handles[] = {"program", "trainer", "quantizer", NULL};
    for (int i = 0; i < COUNT_OF(handles); i++)
        assert_true(check_options_of(arena, handles[i]) >= 2);
    assert_true(!taper_workflow_at(-1) && !taper_option_at("eval", 0));
}

TEST(bad_arguments_are_refused_and_change_nothing) {
    Run *run = run_of(arena, ARRAYS, "");
    Bytes expected = written_by(taper_train, run);
    taper_options *options = run->options;
    const taper_arrays *arrays = batch_at(arena, 0, false);
    const taper_batches batches = {.next = next_batch};
    const taper_option *option = taper_option_at("train", 0), copy = *option;
    DLTensor empty = arrays->tensors[0];
    empty.data = NULL;
    const taper_status statuses[] = {
        taper_options_set_arrays(NULL, "data", arrays),
        taper_options_set_arrays(options, NULL, arrays),
        taper_options_set_arrays(options, "data", NULL),
        taper_options_set_arrays(options, "lr", arrays),
        taper_options_set_arrays(options, "data", &(taper_arrays){0, arrays->tensors, NULL}),
        taper_options_set_arrays(options, "data", &(taper_arrays){1, NULL, NULL}),
        taper_options_set_arrays(options, "data", &(taper_arrays){1, &empty, NULL}),
        taper_options_set_batches(NULL, "data", &batches),
        taper_options_set_batches(options, NULL, &batches),
        taper_options_set_batches(options, "data", NULL),
        taper_options_set_batches(options, "example", &batches),
        taper_options_set_batches(options, "data", &(taper_batches){0}),
        taper_options_set_batches(options, "data", &(taper_batches){NULL, -1, NULL, next_batch}),
        taper_options_set_listener(NULL, listen_to, NULL),
        taper_options_add(NULL, "freeze", "a"),
        taper_options_add(options, "freeze", NULL),
        taper_options_add(options, "lr", "1"),
        taper_options_set_flag(NULL, option, "a"),
        taper_options_set_flag(options, NULL, "a"),
        taper_options_set_flag(options, &copy, "a"),
        taper_options_check(options, NULL),
        taper_options_check(options, "eval"),
        taper_options_check(NULL, "train"),
        taper_train(NULL, options, NULL),
        taper_trainer_save_loss(NULL, "a.pt2"),
    };
    for (int i = 0; i < COUNT_OF(statuses); i++)
        if (statuses[i] != TAPER_ERROR_INVALID)
            fail_msg("call %d gives status %d", i, statuses[i]);
    assert_int_equal(taper_trainer_target_count(NULL), 0);
    assert_ok(taper_options_set_listener(options, NULL, NULL));
    run->events.count = 0;
    assert_true(are_equal(written_by(taper_train, run), expected) && !run->events.count);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(arrays_batches_and_a_file_train_alike),
        cmocka_unit_test(named_arrays_come_in_any_order),
        cmocka_unit_test(every_supply_is_evaluated_alike),
        cmocka_unit_test(every_supply_is_calibrated_alike),
        cmocka_unit_test(one_pass_is_one_epoch),
        cmocka_unit_test(what_batches_cannot_do_is_refused),
        cmocka_unit_test(a_short_batch_that_cannot_be_trained_is_left_out_only_at_the_end),
        cmocka_unit_test(a_listener_hears_each_step_and_epoch_and_then_the_report),
        cmocka_unit_test(training_that_is_stopped_anywhere_resumes_to_the_same_bytes),
        cmocka_unit_test(and_so_does_quantizing),
        cmocka_unit_test(an_abandoned_workflow_says_no_more_and_leaves_no_file),
        cmocka_unit_test(a_batch_that_cannot_be_had_costs_no_work),
        cmocka_unit_test(a_workflow_resumes_a_trainers_checkpoint),
        cmocka_unit_test(a_trainer_resumes_a_workflows_checkpoint),
        cmocka_unit_test(quantizing_goes_from_a_workflow_through_two_trainers_and_back),
        cmocka_unit_test(a_named_freeze_outlasts_a_run_of_unknown_length),
        cmocka_unit_test(a_trainer_takes_a_module_for_its_loss),
        cmocka_unit_test(the_tables_list_every_workflow_and_its_options),
        cmocka_unit_test(bad_arguments_are_refused_and_change_nothing),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    draw_samples();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
