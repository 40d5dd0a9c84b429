/* Attention and its gradients on GPUs, against the interpreter. TAPER_SEEDS runs more, and
 * TAPER_TARGET names one target to run them on. */
#include "codegen/gpu/schedule.h"
#include "compile/plan.h"
#include "graph/build.h"
#include "graph/signature.h"
#include "support/gpus.h"
#include "support/trials.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const char *const targets[] = {"sm_90", "gfx942", "sm_90", "gfx1100", "opencl"};

typedef enum { NO_MASK, KEY_MASK, FULL_MASK, ADDED_MASK, FINITE_MASK, MASK_KINDS } MaskKind;

typedef struct {
    DType dtype;
    bool widens; /* its operands, as autocast does */
    int64_t batch, groups, sharing, queries, keys, depth, width;
    MaskKind mask;
    bool causal, is_dynamic, has_codes;
    double scale;
    int gradients; /* a bit for each of q, k and v */
} Case;

static Node *add_heads(Graph *graph, const Case *c, const char *name, int64_t heads, Expr length,
                       int64_t width, bool has_codes) {
    Shape shape = SHAPE(fixed(c->batch), length, fixed(heads), fixed(width));
    Node *x = graph_add_input(graph, name, (Type){has_codes ? I8 : c->dtype, 0, shape});
    if (has_codes) {
        shape.dim[3] = fixed(1);
        Node *scales = graph_add_input(graph, "scales", (Type){F32, 0, shape});
        x = op_cast(op_mul(op_cast(x, F32), op_mul(scales, op_like(scales, 0.1))), c->dtype);
    }
    x = op_transpose(x, 1, 2);
    return c->widens ? widened(x) : x;
}

/* A finite one hides every key from some queries, who then weigh them all alike. */
static Node *add_mask(const Case *c, Node *q, Expr keys) {
    Shape all = q->type.shape;
    all.dim[3] = keys;
    Shape own = SHAPE(all.dim[0], fixed(1), c->mask == KEY_MASK ? fixed(1) : all.dim[2],
                      c->mask == FINITE_MASK ? fixed(1) : keys);
    Node *mask = graph_add_input(q->graph, "mask",
                                 (Type){c->mask == ADDED_MASK ? dtype_of(q) : BOOL, 0, own});
    if (c->mask == FINITE_MASK)
        mask = op_where(mask, op_like(q, 0), op_like(q, dtype_of(q) == F16 ? -8 : -1e30));
    return op_broadcast(mask, all);
}

static Graph *graph_of_case(Arena *arena, const Case *c) {
    Graph *graph = graph_create(arena);
    Expr keys = c->is_dynamic ? graph_add_symbol(graph, 1, c->keys + 9, c->keys) : fixed(c->keys);
    Expr queries = c->queries == c->keys ? keys : fixed(c->queries);
    int64_t heads = c->groups * c->sharing;
    Node *in[6] = {add_heads(graph, c, "q", heads, queries, c->depth, false)};
    in[1] = add_heads(graph, c, "k", c->groups, keys, c->depth, c->has_codes);
    in[2] = add_heads(graph, c, "v", c->groups, keys, c->width, c->has_codes);
    in[3] = c->mask ? add_mask(c, in[0], keys) : NULL;
    Attributes at = {.attention = {c->scale, .causal = c->causal, .zero_empty = true,
                                   .operands = c->widens && is_half(c->dtype) ? c->dtype : 0}};
    in[4] = op_make_from(OP_attention, &at, 4, in);
    graph_add_output(graph, "y", in[4]);
    in[5] = c->gradients ? add_heads(graph, c, "dy", heads, queries, c->width, false) : NULL;
    for (int i = 2; i >= 0; i--) {
        at.attention.gives = GIVES_DQ + i;
        if (c->gradients >> i & 1)
            graph_add_output(graph, "gradient", op_make_from(OP_attention_adjoint, &at, 6, in));
    }
    return graph;
}

#define ONE_OF(random, ...) \
    ((int64_t[]){__VA_ARGS__})[random_int(random, 0, COUNT_OF(((int64_t[]){__VA_ARGS__})) - 1)]

static Case draw_case(uint64_t *random) {
    Case c = {.dtype = (DType)ONE_OF(random, F16, F16, BF16, F32)};
    c.widens = random_int(random, 0, 1);
    c.batch = ONE_OF(random, 1, 1, 2);
    c.groups = random_int(random, 1, 3 - c.batch);
    c.sharing = ONE_OF(random, 1, 1, 2, 3);
    c.keys = ONE_OF(random, 5, 32, 37, 64, 70, 96);
    c.queries = ONE_OF(random, 1, 9, 32, c.keys / c.sharing, c.sharing > 1 ? 2 : c.keys);
    c.depth = ONE_OF(random, 6, 16, 16, 32, 40);
    c.width = ONE_OF(random, c.depth, c.depth, c.depth, 8, 21);
    c.mask = (MaskKind)random_int(random, 0, MASK_KINDS - 1);
    c.causal = random_int(random, 0, 1);
    c.is_dynamic = !random_int(random, 0, 4);
    c.scale = random_int(random, 0, 7) ? 0.2 : -0.1;
    return c;
}

typedef struct {
    const Device *device;
    uint64_t random; /* 0 for the default schedules */
} Chooser;

/* The first of so many random schedules that has no fault. */
static void choose_at_random(void *context, const Kernel *kernel, GpuSchedule *schedule) {
    Chooser *chooser = context;
    uint64_t *random = &chooser->random;
    for (int i = 0; i < 200 && *random && kernel->kind == KERNEL_ATTENTION; i++) {
        GpuSchedule s = *schedule;
        s.threads = (int)ONE_OF(random, 32, 64, 128);
        s.splits = (int)ONE_OF(random, 1, 1, 2, 3, 4);
        s.rows = (int)ONE_OF(random, 2, 16, 32, 64);
        s.columns = (int)ONE_OF(random, 16, 16, 32, 64);
        s.depth = (int)ONE_OF(random, s.depth, s.depth, 16);
        s.stages = (int)random_int(random, 1, 3);
        s.kpack = (int)random_int(random, 1, 2);
        s.matrix_instr_nonkdim *= (int)ONE_OF(random, 1, 1, 1, 2);
        if (!gpu_schedule_fault(kernel->subject->graph->pool, chooser->device, kernel, &s)) {
            *schedule = s;
            return;
        }
    }
}

static void try_case(Arena *arena, const char *target, const Case *c, uint64_t seed, bool shakes) {
    Arena *own = arena_create(arena);
    Chooser chooser = {gpu_for_tests(own, target), shakes ? seed + 1 : 0};
    Trials *trials = trials_create_on_gpu(
        own, &(CompileOptions){chooser.device, 1, .adjust_gpu_schedule = choose_at_random,
                               .adjust_context = &chooser});
    trials_add(trials, graph_of_case(trials_arena(trials), c), seed);
    trials_finish(trials);
    arena_free(own);
}

static void sweep(Arena *arena, int count, void (*adjust)(Case *c, uint64_t *random)) {
    const char *only = getenv("TAPER_TARGET");
    Seeds seeds = seeds_to_try(count);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        uint64_t random = seed;
        Case c = draw_case(&random);
        adjust(&c, &random);
        try_case(arena, only ? only : targets[seed % COUNT_OF(targets)], &c, seed, seed % 4);
    }
}

static void go_forward(Case *c, uint64_t *random) {
    c->has_codes = !random_int(random, 0, 3);
}

TEST(results) {
    sweep(arena, 6, go_forward);
}

static void go_backward(Case *c, uint64_t *random) {
    c->gradients = (int)ONE_OF(random, 7, 7, 7, 1, 2, 4);
}

TEST(gradients) {
    sweep(arena, 5, go_backward);
}

/* Their shifts are rounded by more than a float16 weight could make up for. */
TEST(huge_scores_do_not_overflow) {
    try_case(arena, "sm_90", &(Case){F16, false, 1, 1, 1, 16, 40, 16, 16, .scale = 3e8}, 0, false);
}

static const Build *build_of_case(Arena *arena, const Case *c) {
    return build_create(arena, graph_of_case(arena, c),
                        &(CompileOptions){gpu_for_tests(arena, "sm_90"), .threads = 1});
}

static int count_attentions(const Build *build) {
    int count = 0;
    FOR_EACH (kernel, build->plan->lowered->run)
        count += (*kernel)->kind == KERNEL_ATTENTION;
    return count;
}

TEST(gradients_take_two_kernels_and_three_numbers_for_each_query) {
    for (int widens = 0; widens < 2; widens++) {
        Case c = {widens ? BF16 : F32, widens,        2, 2, 2, 4096, 4096, 64, 64, KEY_MASK, true,
                  .scale = 1,          .gradients = 7};
        const Build *build = build_of_case(arena, &c);
        assert_int_equal(count_attentions(build), 3);
        assert_in_range(build->arena_bytes, 0, 3 * sizeof(float) * 8 * 4096 + 1024);
    }
}

static void note_schedule(void *context, const Kernel *kernel, GpuSchedule *schedule) {
    if (kernel->kind == KERNEL_ATTENTION)
        *(GpuSchedule *)context = *schedule;
}

TEST(one_query_over_many_keys_fills_the_gpu) {
    const Device *device = gpu_for_tests(arena, "sm_90");
    for (int groups = 2; groups <= 8; groups *= 4) {
        GpuSchedule s;
        Case c = {F16, false, 1, groups, 4, 1, 32768, 128, 128, KEY_MASK, .scale = 1};
        build_create(arena, graph_of_case(arena, &c),
                     &(CompileOptions){device, 1, .adjust_gpu_schedule = note_schedule,
                                       .adjust_context = &s});
        assert_true(s.rows >= c.sharing && groups * s.splits >= device->gpu->units * 0.9);
    }
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gradients_take_two_kernels_and_three_numbers_for_each_query),
        cmocka_unit_test(one_query_over_many_keys_fills_the_gpu),
        cmocka_unit_test(huge_scores_do_not_overflow),
        cmocka_unit_test(results),
        cmocka_unit_test(gradients),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
