/* The elementwise functions of generated code, against the C library's in double.
 *
 * A sweep takes every 8191st float from the one that its seed names, so TAPER_SEEDS=0-8190 tries
 * them all. */
#include "graph/build.h"
#include "graph/interpret.h"
#include "support/files.h"
#include "support/trials.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STRIDE = 8191, SWEPT = UINT32_MAX / STRIDE + 1, NEIGHBOURS = 8 };

typedef struct {
    Op op;
    double bound; /* in units in the last place; 0 if it is correctly rounded */
    double least; /* the unit is that of this number, if the result is smaller */
} Function;

static const Function functions[] = {
    {OP_abs, 0, 0},         {OP_sqrt, 0, 0},      {OP_floor, 0, 0}, {OP_ceil, 0, 0},
    {OP_trunc, 0, 0},       {OP_rint, 0, 0},      {OP_exp, 1.5, 0}, {OP_expm1, 4, 0},
    {OP_log, 1.5, 0},       {OP_log1p, 2, 0},     {OP_tanh, 2, 0},  {OP_erf, 2, 0},
    {OP_sigmoid, 3, 1e-30}, {OP_silu, 4, 1e-29},  {OP_gelu, 3, 1},  {OP_gelu_tanh, 3, 1},
    {OP_hardsigmoid, 2, 1}, {OP_hardswish, 3, 1}, {OP_exp2, 1, 0},  {OP_log2, 1, 0},
    {OP_log10, 2, 0},       {OP_sin, 1, 0},       {OP_cos, 1, 0},
};

/* Limits of the formats, and the places where a function changes its method. */
static const float edges[] = {
    0,         0x1p-149F, FLT_MIN,    0x1p-25F, 0x1p-24F, 0x1p-14F, 0.35F,   0.5F,     0.625F,
    M_SQRT1_2, 1,         M_SQRT2,    1.5F,     2.5F,     3,        4,       10,       87.33654F,
    88.72284F, 89,        103.97208F, 104,      65504,    65520,    0x1p22F, 0x1p23F,  0x1p24F,
    30,        88.376F,   88.7F,      0x1p31F,  0x1p32F,  0x1p63F,  FLT_MAX, INFINITY, NAN};

enum { COUNT = SWEPT + COUNT_OF(edges) * 2 * (2 * NEIGHBOURS + 1) };

static Tensor sweep_of(Arena *arena, uint64_t seed) {
    Tensor sweep = tensor_create(arena, F32, 1, (int64_t[]){COUNT});
    uint32_t *bits = sweep.data;
    for (uint32_t i = 0; i < SWEPT; i++)
        *bits++ = (uint32_t)seed + i * STRIDE;
    for (int i = 0; i < 2 * COUNT_OF(edges); i++) {
        uint32_t edge;
        memcpy(&edge, &(float){i % 2 ? -edges[i / 2] : edges[i / 2]}, sizeof edge);
        for (int apart = -NEIGHBOURS; apart <= NEIGHBOURS; apart++)
            *bits++ = edge + (uint32_t)apart;
    }
    return sweep;
}

typedef struct {
    const char *name;
    Instance *instance;
} Variant;

typedef LIST(Variant) Variants;

static bool is_on_path(Arena *arena, const char *program) {
    char *folders = string_copy(arena, getenv("PATH") ? getenv("PATH") : "");
    for (const char *folder; (folder = strsep(&folders, ":"));)
        if (find_files(arena, folder, program).count)
            return true;
    return false;
}

/* On every target, by the usual compiler and by Clang. The cache does not tell them apart. */
static Variants compile_variants(Arena *arena, const Graph *graph) {
    Variants variants = {0};
    DeviceList targets = runnable_targets(arena);
    for (int clang = 0; clang <= is_on_path(arena, "clang"); clang++) {
        Arena *setting = arena_create(arena);
        if (clang)
            set_variable(setting, "TAPER_CC", "clang");
        CompileOptions options = {.threads = 1, .cache_directory = temporary_folder(arena)};
        FOR_EACH (target, targets) {
            options.device = *target;
            PUSH(
                arena, variants,
                (Variant){string_format(arena, "%s%s", (*target)->target, clang ? " by clang" : ""),
                          compiled_instance(arena, graph, &options)});
        }
        arena_free(setting);
    }
    return variants;
}

static bool is_identical(double a, double b) {
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

static double error_of(const Function *function, float actual, double exact) {
    if (is_identical(actual, (float)exact) && (!function->bound || !isnormal(actual)))
        return 0;
    if (!function->bound || isnan(actual) || isnan(exact) || isinf((float)exact) ||
        (exact == 0 && !function->least))
        return INFINITY;
    double size = fmax(fmax(fabs(exact), function->least), FLT_MIN);
    return fabs(actual - exact) / ldexp(1, ilogb(size) - (FLT_MANT_DIG - 1));
}

static double worst_error(const Variants *variants, const Function *function, const Tensor *sweep,
                          Tensor **outputs) {
    const float *x = sweep->data;
    double worst = 0;
    for (int i = 0; i < COUNT; i++) {
        Scalar exact;
        evaluate_element(function->op, F64, F64, &(Scalar){.real = x[i]}, &exact);
        float checked = 0;
        for (int j = 0; j < variants->count; j++) {
            float actual = ((float *)outputs[j][function - functions].data)[i];
            if (j && is_identical(actual, checked))
                continue;
            double error = error_of(function, checked = actual, exact.real);
            if (error > function->bound)
                fail_msg("%s(%a) on %s is %a and not %a, which is %.3g units off",
                         op_info[function->op].name, x[i], variants->items[j].name, actual,
                         exact.real, error);
            worst = fmax(worst, error);
        }
    }
    return worst;
}

TEST(each_function_keeps_its_bound) {
    Graph *graph = graph_create(arena);
    Node *x = graph_add_input(graph, "x", (Type){F32, 0, SHAPE(fixed(COUNT))});
    for (int i = 0; i < COUNT_OF(functions); i++)
        graph_add_output(graph, op_info[functions[i].op].name, op_unary(functions[i].op, x));
    Variants variants = compile_variants(arena, graph);
    double worst[COUNT_OF(functions)] = {0};
    Seeds seeds = seeds_to_try(1);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        Arena *scratch = arena_create(arena);
        Tensor sweep = sweep_of(scratch, seed);
        Tensor **outputs = NEW_ARRAY(scratch, Tensor *, variants.count);
        for (int i = 0; i < variants.count; i++)
            outputs[i] = run_instance(scratch, variants.items[i].instance, graph, &sweep);
        for (int i = 0; i < COUNT_OF(functions); i++)
            worst[i] = fmax(worst[i], worst_error(&variants, &functions[i], &sweep, outputs));
        arena_free(scratch);
    }
    for (int i = 0; i < COUNT_OF(functions); i++)
        if (functions[i].bound)
            print_message("%s: %.2f\n", op_info[functions[i].op].name, worst[i]);
}

TEST(powers_are_within_a_unit) {
    static const float exponents[] = {0,     1,    -1,     0.5F, -0.75F,   2,  3,
                                      1e-3F, 2.2F, -37.5F, 1e6F, INFINITY, NAN};
    Tensor inputs[] = {sweep_of(arena, 0), sweep_of(arena, 0)};
    const float *x = inputs[0].data;
    float *exponent = inputs[1].data;
    for (int i = 0; i < COUNT; i++)
        exponent[i] = exponents[i % COUNT_OF(exponents)];
    Graph *graph = graph_create(arena);
    Type type = {F32, 0, SHAPE(fixed(COUNT))};
    Node *base = graph_add_input(graph, "x", type);
    graph_add_output(graph, "y", op_binary(OP_pow, base, graph_add_input(graph, "exponent", type)));
    Variants variants = compile_variants(arena, graph);
    FOR_EACH (variant, variants) {
        const float *y = run_instance(arena, variant->instance, graph, inputs)->data;
        /* powf and pow differ on a signalling NaN, which widening makes quiet. */
        for (int i = 0; i < COUNT; i++)
            if (!isnan(x[i]) && error_of(&(Function){OP_pow, 1, 0}, y[i],
                                         pow((double)x[i], (double)exponent[i])) > 1)
                fail_msg("pow(%a, %a) on %s is %a", x[i], exponent[i], variant->name, y[i]);
    }
}

static bool same_scalar(DType dtype, Scalar a, Scalar b) {
    return is_float(dtype) ? is_identical(a.real, b.real) : a.integer == b.integer;
}

/* Each half, each float that lies midway between two, and the floats on either side of that. */
static Tensor around_halves(Arena *arena, const Tensor *halves) {
    Tensor floats = tensor_create(arena, F32, 1, (int64_t[]){3 * halves->shape[0]});
    for (int64_t i = 0; i + 1 < halves->shape[0]; i++) {
        float middle = (float)((tensor_get(halves, i) + tensor_get(halves, i + 1)) / 2);
        tensor_set(&floats, 3 * i, nextafterf(middle, -INFINITY));
        tensor_set(&floats, 3 * i + 1, middle);
        tensor_set(&floats, 3 * i + 2, nextafterf(middle, INFINITY));
    }
    return floats;
}

static void add_cast(Graph *graph, const Tensor *tensor, DType to) {
    Type type = {tensor->dtype, 0, shape_fixed(tensor->rank, tensor->shape)};
    graph_add_output(graph, "y", op_cast(graph_add_input(graph, "x", type), to));
}

TEST(conversions_round_to_nearest_even) {
    Graph *graph = graph_create(arena);
    Tensor inputs[8];
    for (DType half = F16; half <= BF16; half++) {
        Tensor *own = &inputs[half == F16 ? 0 : 4];
        own[0] = tensor_create(arena, half, 1, (int64_t[]){UINT16_MAX + 1});
        for (int bits = 0; bits <= UINT16_MAX; bits++)
            ((uint16_t *)own[0].data)[bits] = (uint16_t)bits;
        own[1] = around_halves(arena, &own[0]);
        own[2] = own[3] = sweep_of(arena, 0);
        const DType results[] = {F32, half, half, half == F16 ? I64 : I32};
        for (int i = 0; i < 4; i++)
            add_cast(graph, &own[i], results[i]);
    }
    const Tensor *expected = interpreted(arena, graph, inputs);
    Variants variants = compile_variants(arena, graph);
    FOR_EACH (variant, variants) {
        const Tensor *actual = run_instance(arena, variant->instance, graph, inputs);
        for (int i = 0; i < COUNT_OF(inputs); i++) {
            DType dtype = actual[i].dtype;
            size_t bytes = (size_t)dtype_info[dtype].bytes;
            for (int64_t j = 0; j < actual[i].shape[0]; j++)
                if (memcmp((char *)actual[i].data + j * bytes, (char *)expected[i].data + j * bytes,
                           bytes) != 0 &&
                    !same_scalar(dtype, scalar_load(dtype, actual[i].data, j),
                                 scalar_load(dtype, expected[i].data, j)))
                    fail_msg("%a as %s on %s is %a", tensor_get(&inputs[i], j),
                             dtype_info[dtype].name, variant->name, tensor_get(&actual[i], j));
        }
    }
}

/* Input 0 varies along the rows and input 1 down the columns, so that every pair meets. */
static void fill_pairs(Arena *arena, DType dtype, Tensor *inputs) {
    static const double reals[] = {0,    -0.0,  1,    -1,  0.5,   -0.5,  2,        -2.5,      3,
                                   1e-7, 300.5, -129, 3e9, -1e19, 1e-40, INFINITY, -INFINITY, NAN};
    static const int64_t integers[] = {0,   1,    -1,        2,         -3,        7,
                                       8,   16,   31,        32,        63,        64,
                                       127, -128, INT16_MIN, INT32_MIN, INT64_MIN, INT64_MAX};
    enum { VALUES = COUNT_OF(reals) };
    _Static_assert(COUNT_OF(integers) == VALUES, "the lists are equally long");
    for (int input = 0; input < 2; input++) {
        inputs[input] = tensor_create(arena, dtype, 1, (int64_t[]){VALUES * VALUES});
        for (int i = 0; i < VALUES * VALUES; i++) {
            int which = input ? i / VALUES : i % VALUES;
            if (is_float(dtype))
                tensor_set(&inputs[input], i, reals[which]);
            else
                scalar_store(dtype, inputs[input].data, i, (Scalar){.integer = integers[which]});
        }
    }
}

typedef struct {
    Op op;
    Node *a, *b;
} Application;

static void add_application(void *argument) {
    const Application *use = argument;
    Node *b = use->b;
    if (!is_float(dtype_of(b)) && (use->op == OP_div || use->op == OP_fmod))
        b = op_where(op_cast(b, BOOL), b, op_like(b, 1));
    graph_add_output(b->graph, op_info[use->op].name,
                     op_info[use->op].least_inputs == 1 ? op_unary(use->op, use->a)
                                                        : op_binary(use->op, use->a, b));
}

/* Every elementwise operator that takes the dtype, and every cast from it. */
static Graph *all_operators(Arena *arena, const Tensor *input) {
    Graph *graph = graph_create(arena);
    Type type = {input->dtype, 0, shape_fixed(1, input->shape)};
    Application use = {.a = graph_add_input(graph, "a", type)};
    use.b = graph_add_input(graph, "b", type);
    Error error;
    for (use.op = OP_maximum; is_elementwise(use.op); use.op++)
        attempt(add_application, &use, &error);
    for (DType to = 0; to < DTYPE_COUNT; to++)
        graph_add_output(graph, dtype_info[to].name, op_cast(use.a, to));
    return graph;
}

/* Of the two zeros, either is the greater, and an activation may end on either. */
static bool is_acceptable(const Node *node, double actual, double expected) {
    Op op = node->op;
    bool activates = op_info[op].class == CLASS_ACTIVATION;
    if (expected == 0 && actual == 0)
        return op == OP_maximum || op == OP_minimum || activates;
    double unit = dtype_of(node) == F64   ? DBL_EPSILON
                  : dtype_of(node) == F32 ? FLT_EPSILON
                  : dtype_of(node) == F16 ? 0x1p-12
                                          : 0x1p-9;
    return (op == OP_pow || (op >= OP_exp && op <= OP_hypot) || activates) &&
           fabs(actual - expected) <= 4 * unit * fmax(fabs(expected), activates ? 1 : 1e-37);
}

TEST(every_operator_takes_the_limits_of_every_dtype) {
    DeviceList targets = runnable_targets(arena);
    Seeds seeds = seeds_to_try(1);
    for (uint64_t turn = seeds.first * DTYPE_COUNT; turn < seeds.end * DTYPE_COUNT; turn++) {
        Tensor inputs[2];
        fill_pairs(arena, (DType)(turn % DTYPE_COUNT), inputs);
        const Graph *graph = all_operators(arena, inputs);
        const Device *target =
            targets.items[(turn / DTYPE_COUNT + (F32 ^ turn % DTYPE_COUNT)) % targets.count];
        Instance *instance =
            compiled_instance(arena, graph, &(CompileOptions){.device = target, .threads = 1});
        const Tensor *actual = run_instance(arena, instance, graph, inputs);
        const Tensor *expected = interpreted(arena, graph, inputs);
        for (int i = 0; i < graph->outputs.count; i++) {
            DType dtype = actual[i].dtype;
            for (int64_t j = 0; j < actual[i].shape[0]; j++) {
                Scalar got = scalar_load(dtype, actual[i].data, j),
                       wanted = scalar_load(dtype, expected[i].data, j);
                if (!same_scalar(dtype, got, wanted) &&
                    !(is_float(dtype) &&
                      is_acceptable(graph->outputs.items[i].node, got.real, wanted.real)))
                    fail_msg("%s(%g, %g) of %s on %s is %.17g and not %.17g",
                             graph->outputs.items[i].name, tensor_get(&inputs[0], j),
                             tensor_get(&inputs[1], j), dtype_info[inputs[0].dtype].name,
                             target->target, tensor_get(&actual[i], j),
                             tensor_get(&expected[i], j));
            }
        }
    }
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_function_keeps_its_bound),
        cmocka_unit_test(powers_are_within_a_unit),
        cmocka_unit_test(conversions_round_to_nearest_even),
        cmocka_unit_test(every_operator_takes_the_limits_of_every_dtype),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
