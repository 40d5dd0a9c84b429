/* taper.h with tensors on a GPU. The stand-in leaves a stream's work undone until something waits
 * for it, so a missing order shows as a wrong value. */
#include "support/files.h"
#include "support/gpus.h"
#include "support/graph_parse.h"

#include "api/api.h"
#include "base/file.h"

#include <string.h>

enum { WIDTH = 4, ROOM = 64 };

static const char totals[] = "symbol s0 from 0 example 1\n"
                             "%x = input \"x\" f32[s0, 4]\n"
                             "%scale = input \"scale\" f32[1, 4]\n"
                             "%old = weight \"total\" f32[1, 4] role=buffer values=[0, 0, 0, 0]\n"
                             "%sum = sum(%x) axes=[0]\n"
                             "%scaled = mul(%sum, %scale)\n"
                             "%new = add(%old, %scaled)\n"
                             "output \"total\" %new\n"
                             "update %old %new\n";

/* It adds what it finds to its first input. */
static const char look_up[] = "%x = input \"x\" f32[1, 4]\n"
                              "%at = input \"at\" f32[1, 4]\n"
                              "%i = cast(%at) dtype=i64\n"
                              "%table = weight \"table\" f32[3] values=[10, 20, 30]\n"
                              "%y = gather(%table, %i) in \"embed\"\n"
                              "%new = add(%x, %y)\n"
                              "output \"y\" %y\n"
                              "update %x %new\n";

typedef struct {
    Arena *arena;
    const Driver *driver;
    const StandInControl *control;
    DLDevice device;
    Queue *stream; /* the caller's */
    taper_instance *instance;
} Rig;

static void assert_status(taper_status status, taper_status expected, const char *words) {
    if (status != expected || !strstr(taper_last_error(), words))
        fail_msg("expected status %d with '%s', got %d: %s", expected, words, status,
                 taper_last_error());
}

static Model *parse_model(Arena *arena, const char *path, const char *name) {
    (void)name;
    return arena_copy(arena, &(Model){.path = "model", .graph = graph_parse(arena, path)}, 1,
                      sizeof(Model));
}

static void free_instance(void *instance) {
    taper_instance_free(instance);
}

static Rig rig_for(Arena *arena, const char *target, const char *text) {
    const Driver *driver = gpu_for_tests(arena, target)->driver;
    Rig rig = {arena, driver, stand_in_for(arena, target),
               .stream = driver->calls->queue(driver, arena)};
    taper_model *model = NULL;
    taper_options *options = NULL;
    taper_program *program = NULL;
    assert_status(model_open(parse_model, text, NULL, &model) || taper_options_create(&options) ||
                      taper_options_set(options, "target", target) ||
                      taper_program_create(model, options, &program) ||
                      taper_instance_create(program, &rig.instance),
                  TAPER_OK, "");
    rig.device = taper_program_device(program);
    taper_options_free(options);
    taper_program_free(program);
    taper_model_free(model);
    arena_defer(arena, free_instance, rig.instance);
    return rig;
}

static DLTensor on_host(const Rig *rig, int64_t rows, float value) {
    float *values = NEW_ARRAY(rig->arena, float, ROOM);
    for (int i = 0; i < ROOM; i++)
        values[i] = value;
    int64_t *shape = arena_copy(rig->arena, (int64_t[]){rows, WIDTH}, 2, sizeof *shape);
    return (DLTensor){values, {kDLCPU, 0}, 2, dlpack_dtype(F32), .shape = shape};
}

/* The stream is yet to fill it. */
static DLTensor on_gpu(const Rig *rig, int64_t rows, float value) {
    DLTensor tensor = on_host(rig, rows, value);
    DeviceBlock *block = device_allocate(rig->driver, rig->arena, sizeof(float[ROOM]), "a test");
    rig->driver->calls->upload(rig->driver, rig->stream, (DeviceAddress){block, 0}, tensor.data,
                               sizeof(float[ROOM]));
    tensor.data = block;
    tensor.device = rig->device;
    return tensor;
}

static void assert_holds(const Rig *rig, DLTensor tensor, float value) {
    float values[WIDTH];
    if (tensor.device.device_type == kDLCPU) {
        memcpy(values, tensor.data, sizeof values);
    } else {
        rig->driver->calls->download(rig->driver, rig->stream, values,
                                     (DeviceAddress){tensor.data, (int64_t)tensor.byte_offset},
                                     sizeof values);
        rig->driver->calls->finish(rig->driver, rig->stream);
    }
    for (int i = 0; i < WIDTH; i++)
        assert_float_equal(values[i], value, 0);
}

static taper_status enqueue(const Rig *rig, DLTensor first, DLTensor second, DLTensor output) {
    return taper_instance_enqueue(rig->instance, (DLTensor[]){first, second}, 2, &output, 1,
                                  rig->stream);
}

static DLTensor enqueued(const Rig *rig, DLTensor first, DLTensor second, DLTensor output) {
    assert_status(enqueue(rig, first, second, output), TAPER_OK, "");
    return output;
}

static const char *const targets[] = {"sm_90", "gfx90a"};
#define FOR_RIGS(rig, text) \
    for (int index = 0; index < COUNT_OF(targets); index++) \
        for (Rig rig = rig_for(arena, targets[index], text); rig.instance; rig.instance = NULL)

TEST(a_run_joins_the_callers_stream_and_copies_only_what_moves) {
    FOR_RIGS (rig, totals) {
        DLTensor x = on_gpu(&rig, 1, 1), other = on_gpu(&rig, 1, 5), scale = on_gpu(&rig, 1, 2);
        DLTensor total = on_gpu(&rig, 1, -1);
        assert_holds(&rig, enqueued(&rig, x, scale, total), 2);
        StandInControl before = *rig.control;
        enqueued(&rig, x, scale, total);
        assert_int_equal(rig.control->kernels_run, before.kernels_run);
        assert_int_equal(rig.control->graph_launches, before.graph_launches + 1);
        assert_int_equal(rig.control->copies, before.copies);
        enqueued(&rig, other, scale, total);
        enqueued(&rig, x, scale, total);
        assert_int_equal(rig.control->copies, before.copies + 2);
        assert_int_equal(rig.control->captures, before.captures + 1);
        assert_int_equal(rig.control->uploads + rig.control->downloads,
                         before.uploads + before.downloads + 1); /* which clears the fault */
        assert_holds(&rig, total, 16);
        assert_holds(&rig, enqueued(&rig, x, other, on_gpu(&rig, 1, -1)), 21);
        assert_holds(&rig, total, 16);
    }
}

TEST(tensors_may_be_misaligned_empty_or_partly_on_the_host) {
    FOR_RIGS (rig, totals) {
        DLTensor x = on_gpu(&rig, 3, 1), total = on_gpu(&rig, 1, -1);
        x.byte_offset = total.byte_offset = sizeof(float);
        int copies = rig.control->copies;
        assert_holds(&rig, enqueued(&rig, x, on_gpu(&rig, 1, 1), total), 3);
        assert_int_equal(rig.control->copies, copies + 2);
        float expected = 3;
        for (int places = 0; places < 24; places++) {
            int64_t rows = places % 3;
            expected += 2 * (float)(rows * places);
            DLTensor output = enqueued(&rig, (places & 1 ? on_host : on_gpu)(&rig, rows, 2),
                                       (places & 2 ? on_host : on_gpu)(&rig, 1, (float)places),
                                       (places & 4 ? on_host : on_gpu)(&rig, 1, -1));
            assert_holds(&rig, output, expected);
        }
    }
}

TEST(runs_and_resets_keep_their_order_across_streams) {
    FOR_RIGS (rig, totals) {
        Rig other = rig;
        other.stream = rig.driver->calls->queue(rig.driver, arena);
        DLTensor ones = on_gpu(&rig, 1, 1), total = on_gpu(&rig, 1, -1);
        assert_holds(&rig, enqueued(&rig, ones, ones, total), 1);
        enqueued(&rig, ones, ones, total);
        assert_holds(&other, enqueued(&other, ones, ones, total), 3);
        enqueued(&rig, ones, ones, total);
        assert_status(taper_instance_reset(rig.instance), TAPER_OK, "");
        assert_holds(&other, total, 4);
        enqueued(&rig, ones, ones, total);
        assert_status(taper_instance_run(rig.instance, (DLTensor[]){ones, ones}, 2, &total, 1),
                      TAPER_OK, "");
        assert_holds(&other, total, 2);
    }
}

TEST(a_bad_index_is_reported_and_spares_a_written_input) {
    FOR_RIGS (rig, look_up) {
        DLTensor x = on_gpu(&rig, 1, 1), y = on_gpu(&rig, 1, -1);
        assert_holds(&rig, enqueued(&rig, x, on_gpu(&rig, 1, 2), y), 30);
        assert_status(enqueue(&rig, x, on_gpu(&rig, 1, 3), y), TAPER_ERROR_INVALID,
                      "layer 'embed': index 3 is out of range");
        assert_holds(&rig, x, 31);
        enqueued(&rig, x, on_gpu(&rig, 1, 0), y);
        assert_holds(&rig, x, 41);
    }
}

static void enqueue_while_recording(void *argument) {
    const Rig *rig = argument;
    DLTensor ones = on_host(rig, 1, 1);
    assert_status(enqueue(rig, ones, ones, on_host(rig, 1, 0)), TAPER_ERROR_UNSUPPORTED,
                  "is being captured");
}

TEST(another_gpu_and_a_capture_are_refused) {
    Rig rig = rig_for(arena, "gfx90a", totals);
    assert_true(rig.device.device_type == kDLROCM && rig.device.device_id == 1);
    DLTensor ones = on_gpu(&rig, 1, 1), stray = ones, total = {0};
    assert_status(taper_instance_bind(rig.instance, (DLTensor[]){ones, ones}, 2, &total, 1),
                  TAPER_OK, "");
    assert_memory_equal(&total.device, &rig.device, sizeof rig.device);
    stray.device.device_id = 0;
    assert_status(enqueue(&rig, ones, stray, on_gpu(&rig, 1, 0)), TAPER_ERROR_INVALID,
                  "input 'scale': it is on hip:0, and the model was compiled for the device hip:1");
    rig.driver->calls->record(rig.driver, arena, rig.stream, enqueue_while_recording, &rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_run_joins_the_callers_stream_and_copies_only_what_moves),
        cmocka_unit_test(tensors_may_be_misaligned_empty_or_partly_on_the_host),
        cmocka_unit_test(runs_and_resets_keep_their_order_across_streams),
        cmocka_unit_test(a_bad_index_is_reported_and_spares_a_written_input),
        cmocka_unit_test(another_gpu_and_a_capture_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
