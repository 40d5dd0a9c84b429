/* The loop IR that graphs become, and how each dialect spells it. No compiler is run. */
#include "codegen/print.h"
#include "compile/build.h"
#include "device/gpu.h"
#include "support/graphs.h"

#include <string.h>

static const char scaled_exponential[] = "%0 = input \"x\" f32[20]\n"
                                         "%1 = exp(%0)\n"
                                         "%2 = mul(%1, %0)\n";

static const char row_sums[] = "%0 = input \"x\" f32[2, 64]\n"
                               "%1 = sum(%0) axes=[1]\n";

static const Device *target_named(Arena *arena, const char *name) {
    DeviceList targets = device_list(arena);
    gpu_add_targets(arena, &targets);
    FOR_EACH (target, targets)
        if (string_equal((*target)->target, name))
            return *target;
    unreachable();
}

static const char *source_for(Arena *arena, const Device *device, const char *graph) {
    const Build *build =
        build_create(arena, graph_of_text(arena, graph), &(CompileOptions){device, .threads = 1});
    assert_int_equal(build->sources.count, 1);
    return build->sources.items[0];
}

static const char *loops_for(Arena *arena, const char *target, const char *graph) {
    Device device = *target_named(arena, target);
    device.dialect = DIALECT_LOOPS;
    return source_for(arena, &device, graph);
}

TEST(a_cpu_takes_whole_vectors_and_then_a_part_of_one) {
    assert_string_equal(loops_for(arena, "x86-64-v3", scaled_exponential),
                        "function(i63)\n"
                        "  b0: const f32 * = buffer 0\n"
                        "  b1: f32 * = buffer 1\n"
                        "  p5: const f32 * = b0\n"
                        "  p9: f32 * = b1\n"
                        "  for task in begin..end by 1\n"
                        "    rest: u64 = task\n"
                        "    for step in 0..3 by 1\n"
                        "      i53: i64 = step\n"
                        "      if i53 < 2\n"
                        "        p0: const f32 * = b0 + 8 * i53\n"
                        "        p4: f32 * = b1 + 8 * i53\n"
                        "        block\n"
                        "          v1: vf32 = load_f32(p0)\n"
                        "          v2: vf32 = vexp_f32(v1)\n"
                        "          v3: vf32 = v2 * v1\n"
                        "          store_f32(p4, v3)\n"
                        "      if i53 == 2\n"
                        "        block\n"
                        "          v6: vf32 = load_part_f32(p5 + 16, 4)\n"
                        "          v7: vf32 = vexp_f32(v6)\n"
                        "          v8: vf32 = v7 * v6\n"
                        "          store_part_f32(p9 + 16, v8, 4)\n");
}

TEST(a_warp_folds_a_row_by_shuffles) {
    assert_string_equal(loops_for(arena, "sm_80", row_sums),
                        "function(iteration)\n"
                        "  b0: const f32 * = buffer 0\n"
                        "  b1: f32 * = buffer 1\n"
                        "  thread: u32 = thread_id\n"
                        "  block: u32 = block_id\n"
                        "  group: i32 = thread / 16\n"
                        "  member: i32 = thread % 16\n"
                        "  i53: i32 = (i32)block * 4 + group\n"
                        "  active: i32 = i53 < 2\n"
                        "  x0: f32 = (f32)0.0\n"
                        "  if active\n"
                        "    for trip in 0..1 by 1, unrolled\n"
                        "      i2: i32 = trip * 16 + member\n"
                        "      r1: f32x4 = ((f32x4 *)(b0 + (4 * i2 + 64 * i53)))[0]\n"
                        "      x2: f32 = r1.e[0]\n"
                        "      x3: f32 = r1.e[1]\n"
                        "      x4: f32 = r1.e[2]\n"
                        "      x5: f32 = r1.e[3]\n"
                        "      x6: f32 = x0 + x2\n"
                        "      x0 = x6\n"
                        "      x7: f32 = x0 + x3\n"
                        "      x0 = x7\n"
                        "      x8: f32 = x0 + x4\n"
                        "      x0 = x8\n"
                        "      x9: f32 = x0 + x5\n"
                        "      x0 = x9\n"
                        "  for halving in 0..4 by 1, unrolled\n"
                        "    mask: i32 = 1 << halving\n"
                        "    x10: f32 = exchange_f32(x0, mask)\n"
                        "    x11: f32 = x0 + x10\n"
                        "    x0 = x11\n"
                        "  if active && member == 0\n"
                        "    r12: f32\n"
                        "    r12 = (f32)x0\n"
                        "    b1[i53] = r12\n");
}

TEST(each_dialect_has_its_own_words) {
    static const char *const cases[][4] = {
        {"x86-64-v3", "vexp_f32(", "const f32 *b0 = buffers[0];", "for (i64 task = begin;"},
        {"sm_80", " expf(", "const f32 *__restrict__ b0, f32 *b1,", "threadIdx.x"},
        {"sm_90", " expf(", "(f32 *b0, f32 *b1,", "await_earlier_launch();"},
        {"gfx942", "__ocml_exp_f32(", "amdgpu_flat_work_group_size", "workitem_id_x()"},
        {"opencl", " exp(", "(__global f32 *)(b1_object + b1_offset)", "get_local_id(0)"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *source =
            source_for(arena, target_named(arena, cases[i][0]), scaled_exponential);
        for (int word = 1; word < COUNT_OF(cases[i]); word++)
            if (!strstr(source, cases[i][word]))
                fail_msg("no '%s' in\n%s", cases[i][word], source);
    }
}

static Value named(Arena *arena, ValueType type, const char *name) {
    return ir_make(arena, (struct ValueNode){VALUE_VARIABLE, type, .name = name, .number = -1});
}

TEST(parentheses_stand_where_the_tree_needs_them) {
    Value a = named(arena, IR_TYPE(I32), "a"), b = named(arena, IR_TYPE(I32), "b");
    Value sum = ir_add(a, b), p = named(arena, pointer_to(IR_TYPE(U8), SPACE_SHARED), "p");
    const struct {
        Value value;
        const char *text;
    } cases[] = {
        {ir_add(sum, a), "a + b + a"},
        {ir_operate(a, IR_SUB, sum), "a - (a + b)"},
        {ir_times(sum, 2), "(a + b) * 2"},
        {ir_operate(a, IR_MUL, ir_div(b, 4)), "a * (b / 4)"},
        {ir_plus(ir_times(a, 1), 0), "a"},
        {ir_cast(IR_TYPE(U32), sum), "(u32)(a + b)"},
        {ir_add(a, ir_select(a, b, sum)), "a + (a ? b : a + b)"},
        {ir_select(ir_select(a, b, a), a, b), "(a ? b : a) ? a : b"},
        {ir_operate(a, IR_BIT_AND, ir_operate(a, IR_LT, b)), "a & (a < b)"},
        {ir_apply(OP_neg, I32, a->type, 1, (Value[]){ir_number(arena, -1)}), "-(-1)"},
        {ir_element_at(ir_dereference(memory_type(F32, 4), ir_plus(p, 16)), 3),
         "((shared f32x4 *)(p + 16))[0].e[3]"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_string_equal(print_value(arena, cases[i].value).chars, cases[i].text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_cpu_takes_whole_vectors_and_then_a_part_of_one),
        cmocka_unit_test(a_warp_folds_a_row_by_shuffles),
        cmocka_unit_test(each_dialect_has_its_own_words),
        cmocka_unit_test(parentheses_stand_where_the_tree_needs_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
