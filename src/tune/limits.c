#include "tune/limits.h"

#include "base/clock.h"
#include "codegen/print.h"
#include "compile/plan.h"

#include <math.h>
#include <string.h>

enum { SUMS = 12, STEPS = 1 << 14, TASKS_PER_THREAD = 8, TRIES = 12 };
enum { STREAM_TASK_BYTES = 1 << 20, STREAM_TASKS = 256 }; /* more than any cache holds */

static const char head[] = "void KERNEL(void *const *buffers, const i64 *sizes, i64 iteration, "
                           "i64 begin, i64 end, i64 *fault) {\n";

/* Independent sums, enough to hide the instruction's latency. */
static char *products_source(Arena *arena, const char *function, const char *operand,
                             const char *sum) {
    Text text = text_start(arena);
    text_add(&text, "%s  %s a = {0}, b = {0};\n  PARK(a);\n  PARK(b);\n  %s x = a, y = b;\n", head,
             operand, operand);
    for (int i = 0; i < SUMS; i++)
        text_add(&text, "  %s k%d = {0};\n  PARK(k%d);\n  %s s%d = k%d;\n", sum, i, i, sum, i, i);
    text_add(&text, "  for (i64 step = begin * %d; step < end * %d; step++) {\n", STEPS, STEPS);
    for (int i = 0; i < SUMS; i++)
        text_add(&text, "    s%d = %s(x, y, s%d);\n", i, function, i);
    text_add(&text, "  }\n");
    for (int i = 0; i < SUMS; i++)
        text_add(&text, "  k%d = s%d;\n  PARK(k%d);\n", i, i, i);
    text_add(&text, "}\n");
    return text.chars;
}

static char *stream_source(Arena *arena) {
    return string_format(arena,
                         "%s  vi32 all = {0};\n  const i32 *words = buffers[0];\n"
                         "  for (i64 at = begin * %d; at < end * %d; at += LANES)\n"
                         "    all |= load_i32(words + at);\n"
                         "  vi32 kept = all;\n  PARK(kept);\n}\n",
                         head, STREAM_TASK_BYTES / 4, STREAM_TASK_BYTES / 4);
}

static double tasks_per_second(Pool *pool, const CachedKernel *kernel, int64_t tasks, void *data) {
    BoundCall call = {(KernelFunction *)kernel->function, tasks, 1, .arguments = &data};
    double least = INFINITY;
    for (int i = 0; i < TRIES; i++) {
        double start = clock_seconds();
        bound_call_run(&call, pool);
        least = fmin(least, clock_seconds() - start);
    }
    return (double)tasks / least;
}

Limits limits_measure(Arena *arena, const CompileOptions *options) {
    const Device *device = options->device;
    Arena *scratch = arena_create(arena);
    CachedKernel kernels[4] = {{.source = stream_source(scratch)},
                               {.source = products_source(scratch, "vfma_f32", "vf32", "vf32")}};
    kernels[2].source =
        products_source(scratch, device->int8_depth > 1 ? "dot_i8" : "vfma_i32", "vi32", "vi32");
    bool has_bf16 = device->bf16_depth > 1;
    kernels[3].source = products_source(scratch, "dot_bf16", "vi32", "vf32");
    CacheRequest request = {device, print_prelude(scratch, device), options->cache_directory,
                            .jobs = 1};
    cache_load(scratch, &request, 3 + has_bf16, kernels);

    Pool *pool = pool_in(scratch, options->threads);
    int64_t tasks = (int64_t)TASKS_PER_THREAD * options->threads;
    double operations = 2.0 * SUMS * STEPS * device->lanes;
    Limits limits = {.f32 = operations * tasks_per_second(pool, &kernels[1], tasks, NULL)};
    limits.int8 =
        operations * device->int8_depth * tasks_per_second(pool, &kernels[2], tasks, NULL);
    limits.bf16 = has_bf16 ? operations * device->bf16_depth *
                                 tasks_per_second(pool, &kernels[3], tasks, NULL)
                           : limits.f32;
    Pages *pages = pages_in(scratch);
    pages_reserve(pages, (int64_t)STREAM_TASKS * STREAM_TASK_BYTES, "measuring the bandwidth");
    memset(pages->start, 1, pages->bytes);
    limits.bytes =
        STREAM_TASK_BYTES * tasks_per_second(pool, &kernels[0], STREAM_TASKS, pages->start);
    arena_free(scratch);
    return limits;
}

double limit_seconds(const Limits *limits, const Launch *launch) {
    DType dtype = launch->multiplies;
    if (launch->has_short_sums) /* whose instructions take twice the codes */
        return launch->product_flops / (2 * limits->int8);
    return launch->product_flops / (dtype == BF16     ? limits->bf16
                                    : is_float(dtype) ? limits->f32
                                                      : limits->int8);
}
