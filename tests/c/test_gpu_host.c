/* Programs and instances on a GPU: what the host does, whatever the kernels are. */
#include "support/files.h"
#include "support/gpus.h"
#include "support/trials.h"

#include "base/file.h"
#include "program/gpu_instance.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

static const char *const targets[] = {"sm_90", "gfx90a", "opencl"};
enum { STAND_INS = 2 }; /* of those */

#define FOR_TARGETS(target, count) \
    for (const char *const *target = targets; target < targets + (count); target++)

/* It prepares a weight, checks an index, has a dynamic size and keeps a total. */
static const char model[] = "symbol s0 from 0 example 5\n"
                            "%0 = input \"rows\" i64[s0]\n"
                            "%1 = weight \"table\" f32[4, 19]\n"
                            "%2 = neg(%1)\n"
                            "%3 = gather(%2, %0) in \"lookup\"\n"
                            "%4 = weight \"total\" f32[19] role=buffer\n"
                            "%5 = max(%2) axes=[0]\n"
                            "%6 = reshape(%5) shape=[19]\n"
                            "%7 = add(%4, %6)\n"
                            "update %4 %7\n"
                            "output \"found\" %3\n"
                            "output \"total\" %7\n";

typedef struct {
    Arena *arena;
    const char *target, *cache;
    const Graph *graph;
    const Program *program;
    Instance *instance;
    Tensor *inputs, *outputs;
} Call;

static Call call_for(Arena *arena, const char *target) {
    Call call = {arena, target, .graph = graph_of_text(arena, model)};
    call.inputs = random_inputs(arena, call.graph, NULL, 1);
    return call;
}

static void start(void *argument) {
    Call *call = argument;
    CompileOptions options = {gpu_for_tests(call->arena, call->target), 1,
                              .cache_directory = call->cache};
    call->program = program_create(call->arena, build_create(call->arena, call->graph, &options));
    call->instance = instance_create(call->arena, call->program);
}

static void run(void *argument) {
    Call *call = argument;
    call->outputs = run_instance(call->arena, call->instance, call->graph, call->inputs);
}

static void start_and_run(void *call) {
    start(call);
    run(call);
}

static bool output_is_right(const Call *call, int index) {
    const Tensor *expected = &interpreted(call->arena, call->graph, call->inputs)[index];
    return !tensor_bytes(expected) ||
           memcmp(call->outputs[index].data, expected->data, (size_t)tensor_bytes(expected)) == 0;
}

static void run_with_rows(Call *call, int64_t rows) {
    call->inputs = random_inputs(call->arena, call->graph, &rows, (uint64_t)rows);
    run(call);
    assert_true(output_is_right(call, 0));
}

TEST(sizes_change_and_state_stays_until_a_reset) {
    FOR_TARGETS (target, COUNT_OF(targets)) {
        Call call = call_for(arena, *target);
        start(&call);
        run_with_rows(&call, 5);
        assert_true(output_is_right(&call, 1));
        static const int64_t rows[] = {900, 0, 1, 900};
        for (int i = 0; i < COUNT_OF(rows); i++) {
            run_with_rows(&call, rows[i]);
            assert_false(output_is_right(&call, 1));
        }
        instance_reset(call.instance);
        run_with_rows(&call, 7);
        assert_true(output_is_right(&call, 1));
    }
}

TEST(a_bad_index_names_its_layer_and_leaves_the_state_alone) {
    FOR_TARGETS (target, COUNT_OF(targets)) {
        Call call = call_for(arena, *target);
        start(&call);
        tensor_set(call.inputs, 3, 4);
        assert_fails(run, &call, ERROR_INVALID, "layer 'lookup': index 4 is out of range");
        tensor_set(call.inputs, 3, -0x1p40);
        assert_fails(run, &call, ERROR_INVALID, "index -1099511627776 is out of range");
        run_with_rows(&call, 5);
        assert_true(output_is_right(&call, 1));
    }
}

TEST(a_run_is_one_copy_each_way_and_one_graph) {
    FOR_TARGETS (target, STAND_INS) {
        Call call = call_for(arena, *target);
        start_and_run(&call);
        StandInControl *control = stand_in_for(arena, *target), before = *control;
        run(&call);
        assert_int_equal(control->graph_launches, before.graph_launches + 1);
        assert_int_equal(control->uploads, before.uploads + 1);
        assert_int_equal(control->downloads, before.downloads + 1);
        assert_int_equal(control->direct_launches, before.direct_launches);
        assert_int_equal(control->objects, before.objects);
    }
}

static int captures_for(Call *call, int64_t rows) {
    const StandInControl *control = stand_in_for(call->arena, call->target);
    int before = control->captures;
    run_with_rows(call, rows);
    return control->captures - before;
}

TEST(recent_sizes_keep_their_graphs_until_the_memory_moves) {
    FOR_TARGETS (target, STAND_INS) {
        Call call = call_for(arena, *target);
        start(&call);
        for (int rows = KEPT_BINDINGS; rows > 0; rows--)
            assert_int_equal(captures_for(&call, rows), 1);
        for (int rows = 1; rows <= KEPT_BINDINGS; rows++)
            assert_int_equal(captures_for(&call, rows), 0);
        assert_int_equal(captures_for(&call, 0), 0); /* it displaces 1, and must come again */
        assert_int_equal(captures_for(&call, 0), 1);
        assert_int_equal(captures_for(&call, 2), 0);
        run_with_rows(&call, 900);
        assert_int_equal(captures_for(&call, 2), 1);
        assert_int_equal(captures_for(&call, 2), 0);
    }
}

/* Its output is the last four of the indices below 4 * s0. */
static const char last_indices[] = "symbol s0 from 1 example 5\n"
                                   "%0 = input \"n\" i64[s0, 0]\n"
                                   "%1 = iota() extent=4*s0\n"
                                   "%2 = slice(%1) axis=0 start=4*s0 - 4 count=4\n"
                                   "output \"last\" %2\n";

TEST(indices_have_32_bits_until_the_sizes_need_more) {
    static const int64_t sizes[] = {5,       (1 << 28) - 1, 1 << 28,   1 << 29, (1 << 29) + 1,
                                    1 << 30, 1LL << 32,     1LL << 40, 5};
    FOR_TARGETS (target, COUNT_OF(targets)) {
        Call call = {arena, *target, .graph = graph_of_text(arena, last_indices)};
        start(&call);
        assert_non_null(strstr(call.program->build->sources.items[0], "i32 s0 = "));
        const StandInControl *control = stand_in_for(arena, *target);
        int modules = control->modules_loaded;
        for (int i = 0; i < COUNT_OF(sizes); i++) {
            call.inputs = &(Tensor){I64, 2, {sizes[i], 0}, NULL};
            run(&call);
            for (int j = 0; j < 4; j++)
                assert_int_equal(((int64_t *)call.outputs->data)[j], 4 * sizes[i] - 4 + j);
            if (target < targets + STAND_INS)
                assert_int_equal(control->modules_loaded, modules + (i >= 2));
        }
    }
}

static const char long_rnn[] = "%0 = input \"x\" f32[2100, 1, 2]\n"
                               "%1 = input \"h\" f32[1, 2]\n"
                               "%2 = weight \"w\" f32[2, 2]\n"
                               "%3 = rnn(%0, %1, _, %2, %2, _, _, _) cell=tanh\n";

static void assert_output_is_close(const Call *call) {
    const Tensor *expected = interpreted(call->arena, call->graph, call->inputs);
    for (int64_t i = 0; i < tensor_count(expected); i++)
        assert_true(fabs(tensor_get(call->outputs, i) - tensor_get(expected, i)) < 1e-4);
}

/* The first of its graphs is lost, so those launches are made one by one. */
TEST(a_long_run_is_several_graphs_and_outlives_a_broken_capture) {
    FOR_TARGETS (target, STAND_INS) {
        Call call = {arena, *target, .graph = graph_of_text(arena, long_rnn)};
        call.inputs = random_inputs(arena, call.graph, NULL, 1);
        start(&call);
        StandInControl *control = stand_in_for(arena, *target);
        control->captures_to_break = 1;
        run(&call);
        assert_output_is_close(&call);
        StandInControl before = *control;
        run(&call);
        assert_output_is_close(&call);
        assert_int_equal(control->direct_launches, before.direct_launches + 1024);
        assert_true(control->graph_launches >= before.graph_launches + 2);
        assert_int_equal(control->longest_graph, 1024);
    }
}

TEST(a_hiprtc_that_insists_on_its_header_will_do) {
    Call call = call_for(arena, "gfx90a");
    call.cache = temporary_folder(arena);
    set_variable(arena, "STAND_IN_REFUSES", "--hiprtc-no-builtin-header");
    start_and_run(&call);
    assert_true(output_is_right(&call, 0));
}

TEST(a_gpu_that_is_newer_than_the_table_runs_ptx) {
    set_variable(arena, "TAPER_GPU_LIBRARIES", STAND_IN_FOLDER);
    assert_string_equal(device_find(arena, "cuda", NULL)->target, "sm_90");
    set_variable(arena, "STAND_IN_GPUS", "sm_150");
    Call call = call_for(arena, device_find(arena, "cuda", NULL)->target);
    assert_string_equal(call.target, "compute_80");
    start_and_run(&call);
    assert_true(output_is_right(&call, 0));
}

TEST(events_time_each_launch_of_a_run) {
    FOR_TARGETS (target, COUNT_OF(targets)) {
        Call call = call_for(arena, *target);
        start_and_run(&call);
        const Build *build = call.program->build;
        double *seconds = NEW_ARRAY(arena, double, build->launches.count), sum = 0;
        instance_run(call.instance, call.inputs, call.outputs, seconds);
        assert_true(output_is_right(&call, 0));
        for (int i = 0; i < build->launches.count; i++) {
            assert_int_equal(seconds[i] > 0, !build->launches.items[i].prepares);
            sum += seconds[i];
        }
        assert_true(sum <= instance_device_seconds(call.instance) * 1.001);
    }
}

/* The second graph's working memory is larger, so the first one's recording goes stale. */
TEST(instances_share_a_workspace_that_grows) {
    FOR_TARGETS (target, STAND_INS) {
        Call small = call_for(arena, *target);
        start(&small);
        Call large = small;
        large.graph = graph_of_text(arena, "%0 = input \"x\" f32[70, 70]\n"
                                           "%1 = argsort(%0) axis=1\n"
                                           "%2 = argsort(%1) axis=0\n");
        large.instance = compiled_instance(arena, large.graph, &small.program->build->options);
        large.inputs = random_inputs(arena, large.graph, NULL, 1);
        Workspace *workspace = workspace_create(arena);
        instance_share_memory(small.instance, workspace);
        instance_share_memory(large.instance, workspace);
        run_with_rows(&small, 5);
        int64_t moves = workspace->moves;
        run(&large);
        assert_true(output_is_right(&large, 0) && workspace->moves > moves);
        run_with_rows(&small, 5);
    }
}

TEST(live_weights_stay_on_the_device_until_they_are_claimed) {
    FOR_TARGETS (target, COUNT_OF(targets)) {
        Call call = call_for(arena, *target);
        Weight *total = (Weight *)call.graph->updates.items[0].target->at->weight;
        float *live = total->live = weight_read(arena, total).data;
        start(&call);
        Workspace *workspace = workspace_create(arena);
        instance_share_memory(call.instance, workspace);
        run(&call);
        run(&call);
        assert_true(isnan(live[0]));
        workspace_claim(workspace, live);
        assert_memory_equal(live, call.outputs[1].data, tensor_bytes(&call.outputs[1]));
        weight_read_into(arena, total, live);
        run(&call);
        assert_true(output_is_right(&call, 1));
    }
}

static void run_many(void *argument) {
    Call *call = argument;
    call->instance = instance_create(call->arena, call->program);
    for (int64_t rows = 1; rows < 30; rows++) {
        call->inputs = random_inputs(call->arena, call->graph, &rows, (uint64_t)rows);
        run(call);
        ensure(output_is_right(call, 0));
    }
}

static void *run_on_a_thread(void *call) {
    Error error;
    return attempt(run_many, call, &error) ? call : NULL;
}

TEST(threads_share_a_program) {
    FOR_TARGETS (target, COUNT_OF(targets)) {
        Call first = call_for(arena, *target), calls[2];
        start(&first);
        pthread_t threads[COUNT_OF(calls)];
        for (int i = 0; i < COUNT_OF(calls); i++) {
            calls[i] = call_for(arena_create(arena), *target);
            calls[i].program = first.program;
            assert_int_equal(pthread_create(&threads[i], NULL, run_on_a_thread, &calls[i]), 0);
        }
        void *results[COUNT_OF(calls)];
        for (int i = 0; i < COUNT_OF(calls); i++)
            pthread_join(threads[i], &results[i]);
        assert_true(results[0] && results[1]);
    }
}

TEST(binaries_are_cached_and_a_damaged_one_is_replaced) {
    FOR_TARGETS (target, COUNT_OF(targets)) {
        Call call = call_for(arena, *target);
        call.cache = temporary_folder(arena);
        start(&call);
        int count = call.program->build->sources.count;
        assert_int_equal(program_cache_report(call.program).compiled, count);
        start_and_run(&call);
        assert_int_equal(program_cache_report(call.program).reused, count);
        assert_true(output_is_right(&call, 0));
        Paths entries = find_files(arena, call.cache, "kernels/*");
        FOR_EACH (path, entries)
            file_write(arena, *path, "damaged", 7);
        start_and_run(&call);
        assert_int_equal(program_cache_report(call.program).compiled, count);
        assert_true(output_is_right(&call, 0));
    }
}

static void run_and_time(void *argument) {
    start_and_run(argument);
    instance_device_seconds(((Call *)argument)->instance);
}

/* Each call in turn is made to fail. Only the loading of a cached binary is tried again. */
TEST(every_status_is_checked_and_nothing_leaks) {
    static const char loading[] =
        "load_module get_function get_function_attribute cuFuncSetAttribute";
    FOR_TARGETS (target, STAND_INS) {
        Call call = call_for(arena, *target);
        start_and_run(&call);
        StandInControl *control = stand_in_for(arena, *target);
        int objects = control->objects, calls = 0;
        do {
            call.arena = arena_create(arena);
            control->countdown = ++calls;
            Error error;
            bool ran = attempt(run_and_time, &call, &error);
            if (ran && !control->countdown && !strstr(loading, control->failed_call))
                fail_msg("the failure of %s went unnoticed", control->failed_call);
            if (!ran && (error.kind == ERROR_INTERNAL || !strstr(error.message, "(999)")))
                fail_msg("the failure of %s became: %s", control->failed_call, error.message);
            arena_free(call.arena);
            assert_int_equal(control->objects, objects);
        } while (!control->countdown);
        control->countdown = 0;
        assert_true(calls > 30);
    }
}

TEST(too_little_memory_is_an_error_that_passes) {
    FOR_TARGETS (target, STAND_INS) {
        Arena *scratch = arena_create(arena);
        Call call = call_for(scratch, *target);
        set_variable(scratch, "STAND_IN_MEMORY", "100");
        assert_fails(start, &call, ERROR_MEMORY, "out of device memory: holding the weights needs");
        set_variable(scratch, "STAND_IN_MEMORY", "100000");
        start_and_run(&call);
        call.inputs = random_inputs(scratch, call.graph, &(int64_t){5000}, 1);
        assert_fails(run, &call, ERROR_MEMORY, "the inputs and outputs needs 420");
        run_with_rows(&call, 5);
        arena_free(scratch);
    }
}

static void find_cuda(void *arena) {
    device_find(arena, "cuda", NULL);
}

TEST(the_first_gpu_with_a_target_is_the_default) {
    set_variable(arena, "TAPER_GPU_LIBRARIES", STAND_IN_FOLDER);
    set_variable(arena, "STAND_IN_GPUS", "gfx1036,gfx1100,gfx90a");
    assert_string_equal(device_find(arena, "hip", NULL)->target, "gfx1100");
    assert_int_equal(device_find(arena, NULL, "gfx90a")->gpu->units, 108);
    assert_non_null(
        strstr(device_find(arena, NULL, "gfx942")->unavailable, "only Stand-in gfx1036"));
    assert_string_equal(device_find(arena, "hip:2", NULL)->target, "gfx90a");
    set_variable(arena, "STAND_IN_GPUS", "sm_75");
    assert_fails(find_cuda, arena, ERROR_UNSUPPORTED, "no target for Stand-in sm_75 (sm_75)");
    set_variable(arena, "STAND_IN_GPUS", "");
    assert_fails(find_cuda, arena, ERROR_UNSUPPORTED, "cuInit says CUDA_ERROR_NO_DEVICE");
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_change_and_state_stays_until_a_reset),
        cmocka_unit_test(a_bad_index_names_its_layer_and_leaves_the_state_alone),
        cmocka_unit_test(a_run_is_one_copy_each_way_and_one_graph),
        cmocka_unit_test(recent_sizes_keep_their_graphs_until_the_memory_moves),
        cmocka_unit_test(indices_have_32_bits_until_the_sizes_need_more),
        cmocka_unit_test(a_long_run_is_several_graphs_and_outlives_a_broken_capture),
        cmocka_unit_test(a_hiprtc_that_insists_on_its_header_will_do),
        cmocka_unit_test(a_gpu_that_is_newer_than_the_table_runs_ptx),
        cmocka_unit_test(events_time_each_launch_of_a_run),
        cmocka_unit_test(instances_share_a_workspace_that_grows),
        cmocka_unit_test(live_weights_stay_on_the_device_until_they_are_claimed),
        cmocka_unit_test(threads_share_a_program),
        cmocka_unit_test(binaries_are_cached_and_a_damaged_one_is_replaced),
        cmocka_unit_test(every_status_is_checked_and_nothing_leaks),
        cmocka_unit_test(too_little_memory_is_an_error_that_passes),
        cmocka_unit_test(the_first_gpu_with_a_target_is_the_default),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
