/* GPU kernels against the interpreter, with their default schedules and with random ones. OpenCL
 * really runs; CUDA and HIP source runs in the emulator. TAPER_SEEDS runs more, and TAPER_TARGET
 * names one target to run them on. */

#include "codegen/gpu/schedule.h"
#include "support/files.h"
#include "support/gpus.h"
#include "support/packed_layers.h"
#include "support/random_graphs.h"
#include "support/shaker.h"
#include "support/trials.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *const emulated[] = {"sm_90", "gfx942", "gfx90a", "gfx1100"};

static Trials *trials_on(Arena *arena, const char *target, Shaker *shaker) {
    shaker->device = gpu_for_tests(arena, target);
    return trials_create_on_gpu(arena, &(CompileOptions){.device = shaker->device,
                                                         .threads = 1,
                                                         .adjust_gpu_schedule = shake,
                                                         .adjust_context = shaker});
}

/* The graphs are random ones if there is no maker. Odd seeds get random schedules. */
static void sweep_on(Arena *arena, const char *target, Maker *maker, Seeds seeds) {
    Arena *own = arena_create(arena);
    Shaker shaker;
    Trials *trials = trials_on(own, target, &shaker);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        shaker.random = seed;
        shaker.shakes = seed % 2;
        Arena *batch = trials_arena(trials);
        trials_add(trials,
                   maker ? random_layer(batch, seed, maker) : random_graph(batch, seed, false),
                   seed);
    }
    trials_finish(trials);
    arena_free(own);
}

/* Each target takes the next so many seeds. Unless more are asked for, AMD's take turns. */
static void sweep(Arena *arena, Maker *maker, int on_opencl, int on_each_emulated) {
    static int sweeps;
    const char *only = getenv("TAPER_TARGET");
    bool is_whole = getenv("TAPER_SEEDS");
    int turn = 1 + sweeps++ % (COUNT_OF(emulated) - 1);
    Seeds seeds = seeds_to_try(on_opencl);
    sweep_on(arena, only ? only : "opencl", maker, seeds);
    for (int i = 0; i < COUNT_OF(emulated) && !only; i++) {
        uint64_t count = is_whole ? seeds.end - seeds.first : (uint64_t)on_each_emulated;
        seeds = (Seeds){seeds.end, seeds.end + count};
        if (is_whole || !i || i == turn)
            sweep_on(arena, emulated[i], maker, seeds);
    }
}

TEST(random_graphs) {
    sweep(arena, NULL, 4, 4);
}

TEST(matmul) {
    sweep(arena, make_matmul, 2, 2);
}

TEST(convolution) {
    sweep(arena, make_conv, 2, 2);
}

TEST(transposed_convolution) {
    sweep(arena, make_conv_transpose, 1, 1);
}

TEST(correlation) {
    sweep(arena, make_correlate, 2, 1);
}

TEST(narrow_layers) {
    sweep(arena, make_narrow_layer, 2, 4);
}

TEST(quantization) {
    sweep(arena, make_quantization, 1, 1);
}

TEST(pooling) {
    sweep(arena, make_pool, 1, 1);
}

TEST(norms_and_softmax) {
    sweep(arena, make_norm, 2, 2);
}

TEST(long_sums) {
    sweep(arena, make_long_sum, 2, 1);
}

TEST(attention) {
    sweep(arena, make_attention, 2, 2);
}

TEST(rnn) {
    sweep(arena, make_rnn, 1, 1);
}

TEST(rnn_adjoint) {
    sweep(arena, make_rnn_adjoint, 1, 1);
}

TEST(packed_layers) {
    sweep(arena, make_packed_layer, 1, 2);
}

/* Random sizes seldom allow the widest loads. These do, and have every kind of kernel. */
static const char *const aligned_graphs[] = {
    /* Tiles over a border, with an epilogue; a pool; sums of columns */
    "%0 = input \"x\" f32[1, 8, 6, 6]\n"
    "%1 = weight \"w\" f32[16, 8, 3, 3]\n"
    "%2 = conv(%0, %1) before=[1, 1] after=[1, 1]\n"
    "%3 = relu(%2)\n"
    "%4 = max_pool(%3) size=[3, 3] before=[1, 1] after=[1, 1]\n"
    "%5 = sum(%4) axes=[2, 3]\n",
    /* A weight's gradient, whose operands both lie across the depth; a depthwise convolution */
    "%0 = input \"x\" f32[2, 8, 6, 6]\n"
    "%1 = weight \"w\" f32[8, 8, 3, 3]\n"
    "%2 = weight \"d\" f32[8, 1, 3, 3]\n"
    "%3 = conv(%0, %2) before=[1, 1] after=[1, 1] groups=8\n"
    "%4 = correlate(%0, %1, %3) before=[1, 1] after=[1, 1]\n",
    /* Codes, padded with a zero point */
    "%0 = input \"x\" u8[1, 4, 4, 16]\n"
    "%1 = permute(%0) order=[0, 3, 1, 2]\n"
    "%2 = pad(%1) before=[0, 0, 1, 1] after=[0, 0, 1, 1] value=131\n"
    "%3 = cast(%2) dtype=i32\n"
    "%4 = weight \"w\" i8[8, 16, 3, 3] seed=1 range=[-128, 127]\n"
    "%5 = cast(%4) dtype=i32\n"
    "%6 = conv(%3, %5)\n",
    /* Rows, with dependent reductions; one long reduction */
    "%0 = input \"x\" f32[5, 256]\n"
    "%1 = softmax(%0) axis=1\n"
    "%2 = max(%0) axes=[0, 1]\n"
    "output \"a\" %1\noutput \"b\" %2\n",
    /* Transpositions, of whole patches and of parts */
    "symbol s0 from 1 to 40 example 37\n"
    "%0 = input \"x\" f32[2, 20, s0]\n"
    "%1 = input \"y\" i16[32, 40]\n"
    "%2 = permute(%0) order=[0, 2, 1]\n"
    "%3 = permute(%1) order=[1, 0]\n"
    "output \"a\" %2\noutput \"b\" %3\n",
    /* Attention over several tiles of keys */
    "%0 = input \"q\" bf16[1, 2, 9, 8]\n"
    "%1 = input \"k\" bf16[1, 1, 70, 8]\n"
    "%2 = attention(%0, %1, %1) scale=0.25\n",
    "%0 = input \"q\" f32[1, 1, 36, 4]\n"
    "%1 = attention(%0, %0, %0) scale=0.5 causal=true\n",
    /* An RNN's steps, also with a state that is rounded as it is loaded */
    "%0 = input \"x\" f32[2, 4, 8]\n"
    "%1 = input \"h\" f32[4, 16]\n"
    "%2 = weight \"w_ih\" f32[64, 8]\n"
    "%3 = weight \"w_hh\" f32[64, 16]\n"
    "%4 = rnn(%0, %1, %1, %2, %3, _, _, _) cell=lstm\n",
    "%0 = input \"x\" f32[3, 5, 8]\n"
    "%1 = input \"h\" f32[5, 16]\n"
    "%2 = weight \"w_ih\" f32[48, 8]\n"
    "%3 = weight \"w_hh\" f32[48, 16]\n"
    "%4 = rnn(%0, %1, _, %2, %3, _, _, _) cell=gru operands=f16\n",
    /* A scatter with repeated indices, a gather, a scan and a sort */
    "%0 = input \"x\" f32[5, 8]\n"
    "%1 = input \"below 5\" i64[70]\n"
    "%2 = gather(%0, %1)\n"
    "%3 = scatter(%0, %2, %1) combine=add\n"
    "%4 = scan(%2) axis=0 combine=add\n"
    "%5 = argsort(%2) axis=0 descending=true\n"
    "output \"a\" %3\noutput \"b\" %4\noutput \"c\" %5\n",
};

/* The first round has the default schedules. */
static void try_aligned_graphs(Arena *arena, const char *target, int rounds) {
    Arena *own = arena_create(arena);
    Shaker shaker;
    Trials *trials = trials_on(own, target, &shaker);
    Seeds seeds = seeds_to_try(rounds);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        shaker.random = seed;
        shaker.shakes = seed > 0;
        for (int i = 0; i < COUNT_OF(aligned_graphs); i++)
            trials_add(trials, graph_of_text(trials_arena(trials), aligned_graphs[i]), seed);
    }
    trials_finish(trials);
    arena_free(own);
}

TEST(aligned_shapes) {
    const char *only = getenv("TAPER_TARGET");
    for (int i = 0; i < (only ? 1 : COUNT_OF(emulated)); i++)
        try_aligned_graphs(arena, only ? only : emulated[i], i < 2 ? 2 : 1);
}

static const char grinding[] = "--under-oclgrind";

TEST(under_oclgrind) {
    try_aligned_graphs(arena, "opencl", 2);
}

/* OpenCL's loader reads its list of drivers once, so this takes a fresh process. It gets one core,
 * since oclgrind cannot compile on two threads at once. */
static void start_grinding(void *unused) {
    (void)unused;
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(sched_getcpu(), &cores);
    sched_setaffinity(0, sizeof cores, &cores);
    execl("/proc/self/exe", "test_gpu_kernels", grinding, NULL);
    reject("cannot start the test again");
}

TEST(oclgrind_finds_no_race_or_stray_access) {
    static const char driver[] = "/usr/lib/oclgrind/liboclgrind-rt-icd.so";
    if (access(driver, R_OK) != 0)
        fail_msg("%s is missing; `scripts/install.sh gpu` installs it", driver);
    const char *folder = temporary_folder(arena), *log = string_format(arena, "%s/log", folder);
    put_file(arena, folder, "oclgrind.icd", driver);
    set_variable(arena, "OCL_ICD_VENDORS", folder);
    set_variable(arena, "OCLGRIND_DATA_RACES", "1");
    set_variable(arena, "OCLGRIND_UNIFORM_WRITES", "1"); /* count as races too */
    set_variable(arena, "OCLGRIND_LOG", log);
    assert_int_equal(await_process(start_process(start_grinding, NULL)), 0);
    char findings[2000] = "";
    FILE *file = fopen(log, "re"); /* which only oclgrind can have made */
    assert_non_null(file);
    findings[fread(findings, 1, sizeof findings - 1, file)] = '\0';
    fclose(file);
    assert_string_equal(findings, "");
}

static void use_instruction(void *context, const Kernel *kernel, GpuSchedule *schedule) {
    const GpuSchedule *wanted = context;
    if (schedule->form == GPU_TILES) {
        assert_true(schedule->matrix_instr_nonkdim);
        *schedule = *wanted;
        schedule->stages = kernel->kind == KERNEL_ATTENTION ? 1 : wanted->stages;
    }
}

/* The second operand lies along the depth if it is a weight, and the first if it is not turned. */
static void try_instruction(Trials *trials, const MatrixInstruction *instruction,
                            bool lies_across) {
    DType dtype = instruction->operand;
    const char *name = dtype_info[dtype].short_name, *sum = dtype == I8 ? "i32" : "f32";
    trials_add_text(trials,
                    "%%0 = input \"a\" %s[%s]\n"
                    "%%1 = %s \"b\" %s[208, 40] %s\n"
                    "%%2 = permute(%%0) order=[%s]\n"
                    "%%3 = cast(%%2) dtype=%s\n"
                    "%%4 = cast(%%1) dtype=%s\n"
                    "%%5 = matmul(%%3, %%4)\n",
                    dtype == I8 ? "u8" : name, lies_across ? "208, 72" : "45, 208",
                    lies_across ? "input" : "weight", name,
                    lies_across ? "" : "seed=1 range=[-127, 127]", lies_across ? "1, 0" : "0, 1",
                    sum, sum);
    if (dtype == F16 && !lies_across)
        trials_add_text(trials, "%%0 = input \"q\" f16[1, 1, 70, 24]\n"
                                "%%1 = cast(%%0) dtype=f32\n"
                                "%%2 = attention(%%1, %%1, %%1) scale=0.2 operands=f16\n");
}

TEST(every_matrix_instruction_with_either_kpack) {
    for (int i = 0; i < COUNT_OF(emulated); i++) {
        Arena *own = arena_create(arena);
        const Device *device = gpu_for_tests(own, emulated[i]);
        GpuSchedule wanted = {GPU_TILES,   .threads = 128,  .vector = 16,
                              .splits = 1, .group_size = 1, .depth = 64};
        Trials *trials =
            trials_create_on_gpu(own, &(CompileOptions){.device = device,
                                                        .threads = 1,
                                                        .adjust_gpu_schedule = use_instruction,
                                                        .adjust_context = &wanted});
        for (int j = 0; j < device->gpu->matrix_instruction_count; j++) {
            const MatrixInstruction *instruction = &device->gpu->matrix_instructions[j];
            wanted.matrix_instr_nonkdim = instruction->m;
            wanted.rows = wanted.columns = instruction->m == 16 ? 32 : 64;
            for (wanted.kpack = 1; wanted.kpack <= 2 && instruction->operand != F32;
                 wanted.kpack++) {
                wanted.stages = 2 * wanted.kpack;
                try_instruction(trials, instruction, j % 2 == wanted.kpack % 2);
            }
        }
        trials_finish(trials);
        arena_free(own);
    }
}

/* Every element of the first operand is subnormal. */
TEST(subnormal_halves_count_in_a_product) {
    const Graph *graph = graph_of_text(arena, "%0 = input \"a\" f16[32, 64]\n"
                                              "%1 = input \"b\" f16[64, 32]\n"
                                              "%2 = cast(%0) dtype=f32\n"
                                              "%3 = cast(%1) dtype=f32\n"
                                              "%4 = matmul(%2, %3)\n");
    Tensor *inputs = random_inputs(arena, graph, NULL, 1);
    for (int64_t i = 0; i < tensor_count(inputs); i++)
        tensor_set(inputs, i, (double)(i % 500 + 1) * 0x1p-24);
    const Tensor *expected = interpreted(arena, graph, inputs);
    CompileOptions options = {gpu_for_tests(arena, "gfx90a"), .threads = 1};
    const Tensor *y = run_instance(arena, compiled_instance(arena, graph, &options), graph, inputs);
    assert_non_null(strstr(build_create(arena, graph, &options)->sources.items[0], "matrix_"));
    for (int64_t i = 0; i < tensor_count(y); i++)
        assert_true(fabs(tensor_get(y, i) - tensor_get(expected, i)) < 1e-9);
}

/* A compiler may otherwise keep an element in a register while another thread changes it. */
TEST(what_a_kernel_writes_is_not_restrict) {
    DeviceList targets = {0};
    gpu_add_targets(arena, &targets);
    int restricted = 0;
    for (int i = 0; i < targets.count * COUNT_OF(aligned_graphs); i++) {
        const Device *target = targets.items[i / COUNT_OF(aligned_graphs)];
        const Graph *graph = graph_of_text(arena, aligned_graphs[i % COUNT_OF(aligned_graphs)]);
        const Build *build = build_create(arena, graph, &(CompileOptions){target, .threads = 1});
        FOR_EACH (source, build->sources) {
            for (const char *at = *source; (at = strstr(at, "restrict")); at++, restricted++) {
                const char *start = at;
                while (start[-1] != '(' && start[-2] != ',')
                    start--;
                assert_true(string_starts_with(start, "const "));
            }
        }
    }
    assert_true(restricted > 0);
}

/* As in the norm of a model's gradients. PoCL has room for 62 buffers, as some GPUs do. */
TEST(a_sum_of_many_tensors_fits_opencl) {
    Text text = text_start(arena);
    text_add(&text, "%%0 = input \"x\" f32[9]\n");
    for (int i = 1; i < 2 * 90; i += 2)
        text_add(&text, "%%%d = input \"x%d\" f32[9]\n%%%d = add(%%%d, %%%d)\n", i, i, i + 1, i - 1,
                 i);
    Shaker shaker = {0};
    Trials *trials = trials_on(arena, "opencl", &shaker);
    trials_add(trials, graph_of_text(trials_arena(trials), text.chars), 0);
    trials_finish(trials);
}

/* Each field in turn gets values that a damaged file might hold. */
static void refuse_nonsense(void *context, const Kernel *kernel, GpuSchedule *schedule) {
    static const int values[] = {-1, INT32_MIN, INT32_MAX, 1 << 30, 3 << 20};
    ExprPool *pool = kernel->subject->graph->pool;
    GpuSchedule wrong;
    int *fields[] = {&wrong.threads,
                     &wrong.vector,
                     &wrong.splits,
                     &wrong.waves_per_eu,
                     &wrong.group_size,
                     &wrong.rows,
                     &wrong.columns,
                     &wrong.depth,
                     &wrong.stages,
                     &wrong.kpack,
                     &wrong.matrix_instr_nonkdim};
    assert_true(gpu_schedule_cycles(pool, context, kernel, schedule) > 0);
    for (int i = 0; i < COUNT_OF(fields); i++) {
        bool is_read = i < 4 || (fields[i] == &wrong.group_size) == (schedule->form == GPU_GROUPS);
        for (int j = 0; j < COUNT_OF(values) && is_read; j++) {
            wrong = *schedule;
            *fields[i] = values[j];
            assert_non_null(gpu_schedule_fault(pool, context, kernel, &wrong));
        }
    }
}

TEST(senseless_schedules_are_refused) {
    Device device = *gpu_for_tests(arena, "gfx942");
    CompileOptions options = {&device, 1, .adjust_gpu_schedule = refuse_nonsense,
                              .adjust_context = &device};
    for (int i = 0; i < COUNT_OF(aligned_graphs); i++)
        build_create(arena, graph_of_text(arena, aligned_graphs[i]), &options);
}

static void require_no_fault(void *device, const Kernel *kernel, GpuSchedule *schedule) {
    const char *fault = gpu_schedule_fault(kernel->subject->graph->pool, device, kernel, schedule);
    if (fault)
        reject("%s", fault);
}

/* Printing needs no compiler, so many more graphs can try it. */
TEST(every_graph_has_default_schedules) {
    static Maker *const makers[] = {make_matmul,    make_conv, make_correlate,
                                    make_attention, make_rnn,  make_narrow_layer};
    DeviceList targets = {0};
    gpu_add_targets(arena, &targets);
    Seeds seeds = seeds_to_try(700);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        Arena *scratch = arena_create(arena);
        uint64_t kind = seed % (COUNT_OF(makers) + 1);
        const Graph *graph = kind < COUNT_OF(makers) ? random_layer(scratch, seed, makers[kind])
                                                     : random_graph(scratch, seed, false);
        CompileOptions options = {targets.items[seed % (uint64_t)targets.count], .threads = 1};
        Blame blame;
        blame_push(&blame, NULL, graph_text(scratch, graph));
        options.adjust_gpu_schedule = require_no_fault;
        options.adjust_context = arena_copy(scratch, options.device, 1, sizeof(Device));
        build_create(scratch, graph, &options);
        blame_pop(&blame);
        arena_free(scratch);
    }
}

int main(int count, char **arguments) {
    if (count > 1 && string_equal(arguments[1], grinding))
        return cmocka_run_group_tests(((struct CMUnitTest[]){cmocka_unit_test(under_oclgrind)}),
                                      NULL, NULL);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_graph_has_default_schedules),
        cmocka_unit_test(senseless_schedules_are_refused),
        cmocka_unit_test(what_a_kernel_writes_is_not_restrict),
        cmocka_unit_test(subnormal_halves_count_in_a_product),
        cmocka_unit_test(a_sum_of_many_tensors_fits_opencl),
        cmocka_unit_test(aligned_shapes),
        cmocka_unit_test(every_matrix_instruction_with_either_kpack),
        cmocka_unit_test(oclgrind_finds_no_race_or_stray_access),
        cmocka_unit_test(random_graphs),
        cmocka_unit_test(matmul),
        cmocka_unit_test(convolution),
        cmocka_unit_test(transposed_convolution),
        cmocka_unit_test(correlation),
        cmocka_unit_test(narrow_layers),
        cmocka_unit_test(quantization),
        cmocka_unit_test(packed_layers),
        cmocka_unit_test(pooling),
        cmocka_unit_test(norms_and_softmax),
        cmocka_unit_test(long_sums),
        cmocka_unit_test(attention),
        cmocka_unit_test(rnn),
        cmocka_unit_test(rnn_adjoint),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
