/* Running a program: faults, threads, and the layout of its memory. */
#include "runtime/layout.h"
#include "support/trials.h"

#include <malloc.h>
#include <string.h>

typedef struct {
    Arena *arena;
    const Graph *graph;
    Instance *instance;
    Tensor *inputs, *outputs;
} Call;

static Call call_for(Arena *arena, int threads, const char *text) {
    const Graph *graph = graph_of_text(arena, text);
    CompileOptions options = {.device = device_find(arena, NULL, NULL), .threads = threads};
    return (Call){arena, graph, compiled_instance(arena, graph, &options),
                  .inputs = random_inputs(arena, graph, NULL, 1)};
}

static void make_call(void *argument) {
    Call *call = argument;
    call->outputs = run_instance(call->arena, call->instance, call->graph, call->inputs);
}

static void assert_call_is_right(Call *call) {
    make_call(call);
    const Tensor *expected = interpreted(call->arena, call->graph, call->inputs);
    for (int i = 0; i < call->graph->outputs.count; i++)
        assert_memory_equal(call->outputs[i].data, expected[i].data, tensor_bytes(&expected[i]));
}

/* At the first, a middle and the last element, and each time with a sound call afterwards. */
static void assert_faults(Call *call, int input, double value, const char *words) {
    Tensor *tensor = &call->inputs[input];
    for (int64_t i = 0; i < 3; i++) {
        int64_t at = i * (tensor_count(tensor) - 1) / 2;
        double sound = tensor_get(tensor, at);
        tensor_set(tensor, at, value);
        assert_fails(make_call, call, ERROR_INVALID, words);
        tensor_set(tensor, at, sound);
        assert_call_is_right(call);
    }
}

TEST(a_bad_index_names_its_layer) {
    Call call = call_for(arena, 3,
                         "%0 = input \"words\" i64[5003]\n"
                         "%1 = input \"places\" i64[5003]\n"
                         "%2 = input \"slots\" i64[5003]\n"
                         "%3 = weight \"w\" f32[4, 19]\n"
                         "%4 = weight \"p\" f32[7, 19]\n"
                         "%5 = gather(%3, %0) in \"word\"\n"
                         "%6 = gather(%4, %1) wraps=true in \"place\"\n"
                         "%7 = add(%5, %6)\n"
                         "%8 = scatter(%4, %7, %2) in \"slot\"\n");
    assert_faults(&call, 0, 4, "layer 'word': index 4 is out of range for a dimension of size 4");
    assert_faults(&call, 0, -1, "layer 'word': index -1 is out of range");
    assert_faults(&call, 1, -8, "layer 'place': index -8 is out of range");
    assert_faults(&call, 1, 0x1p32, "layer 'place': index 4294967296 is out of range");
    assert_faults(&call, 2, 7, "layer 'slot': index 7 is out of range");
    assert_faults(&call, 2, -0x1p63, "layer 'slot': index -9223372036854775808 is out of range");
}

/* Nothing of the table is left to read, and the index must still be checked. */
TEST(an_index_into_one_row_or_a_constant_is_checked) {
    Call call = call_for(arena, 1,
                         "%0 = input \"a\" i64[21]\n"
                         "%1 = input \"b\" i64[21]\n"
                         "%2 = weight \"w\" f32[1]\n"
                         "%3 = constant() dtype=f32 value=2\n"
                         "%4 = reshape(%3) shape=[1]\n"
                         "%5 = broadcast(%4) shape=[4]\n"
                         "%6 = gather(%2, %0) in \"row\"\n"
                         "%7 = gather(%5, %1) in \"constant\"\n"
                         "%8 = mul(%6, %7)\n");
    memset(call.inputs[0].data, 0, (size_t)tensor_bytes(&call.inputs[0]));
    assert_faults(&call, 0, 1, "layer 'row': index 1 is out of range");
    assert_faults(&call, 1, 4, "layer 'constant': index 4 is out of range");
}

/* 37 elements leave lanes past the end, whose zeros are no fault. */
TEST(an_integer_division_by_zero_names_its_layer) {
    Call call = call_for(arena, 2,
                         "%0 = input \"x\" i32[37]\n"
                         "%1 = input \"divisor\" i32[37]\n"
                         "%2 = input \"modulus\" u8[37]\n"
                         "%3 = div(%0, %1) in \"quotient\"\n"
                         "%4 = cast(%3) dtype=u8\n"
                         "%5 = fmod(%4, %2) in \"rest\"\n");
    for (int i = 0; i < 2 * 37; i++)
        tensor_set(&call.inputs[1 + i % 2], i / 2, 1 + i % 3);
    assert_faults(&call, 1, 0, "layer 'quotient': integer division by zero");
    assert_faults(&call, 2, 0, "layer 'rest': integer division by zero");
}

TEST(a_branch_that_is_not_taken_has_no_fault) {
    Call call = call_for(arena, 1,
                         "%0 = input \"taken\" bool[]\n"
                         "%1 = input \"index\" i64[9]\n"
                         "%2 = input \"x\" f32[9]\n"
                         "%3 = gather(%2, %1) in \"lookup\"\n"
                         "%4 = choose(%0, %3, %2)\n");
    tensor_set(&call.inputs[0], 0, 1);
    assert_faults(&call, 1, 9, "layer 'lookup': index 9 is out of range");
    tensor_set(&call.inputs[0], 0, 0);
    tensor_set(&call.inputs[1], 0, 9);
    assert_call_is_right(&call);
}

static void bind_only(void *argument) {
    Call *call = argument;
    instance_bind(call->instance, 1, call->inputs, &(Tensor){0});
}

TEST(refused_shapes_leave_no_memory_behind) {
    Call call = call_for(arena, 1, "%0 = input \"x\" f32[3]\n%1 = neg(%0)\n");
    call.inputs[0].shape[0] = 2;
    size_t before = mallinfo2().uordblks;
    for (int i = 0; i < 20000; i++)
        assert_fails(bind_only, &call, ERROR_INVALID, "must be float32[3]");
    assert_true(mallinfo2().uordblks < before + 200000);
    call.inputs[0].shape[0] = 3;
    assert_call_is_right(&call);
}

TEST(a_thread_count_gives_the_same_bits_every_time) {
    static const char text[] = "%0 = input \"x\" f32[1, 3, 290, 40]\n"
                               "%1 = weight \"w\" f32[40, 40]\n"
                               "%2 = attention(%0, %0, %0) scale=0.5\n"
                               "%3 = reshape(%2) shape=[870, 40]\n"
                               "%4 = matmul(%3, %1)\n"
                               "%5 = normalize(%4) axes=[0] centered=true epsilon=1e-5\n"
                               "%6 = sum(%4) axes=[0, 1]\n"
                               "output \"y\" %5\n"
                               "output \"sum\" %6\n";
    Call first = call_for(arena, 3, text), second = call_for(arena, 3, text);
    make_call(&first);
    for (int run = 0; run < 20; run++) {
        make_call(&second);
        for (int i = 0; i < 2; i++)
            assert_memory_equal(first.outputs[i].data, second.outputs[i].data,
                                tensor_bytes(&first.outputs[i]));
    }
}

TEST(blocks_that_are_needed_together_never_overlap) {
    enum { COUNT = 40 };
    Seeds seeds = seeds_to_try(300);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        uint64_t random = seed;
        Block blocks[COUNT];
        for (int i = 0, step = 0; i < COUNT; i++) {
            step += (int)random_int(&random, 0, 1);
            blocks[i] = (Block){.bytes = random_int(&random, 0, 4), .first = step};
            blocks[i].bytes *= random_int(&random, 1, 300);
            blocks[i].last = step + (int)random_int(&random, 0, i % 5 ? 2 : 20);
        }
        int64_t total = layout_blocks(blocks, COUNT);
        for (const Block *a = blocks; a < blocks + COUNT; a++) {
            assert_int_equal(a->offset % BLOCK_ALIGNMENT, 0);
            assert_in_range(a->offset, 0, total - a->bytes);
            for (const Block *b = a + 1; b < blocks + COUNT && b->first <= a->last; b++)
                assert_true(!a->bytes || !b->bytes || a->offset + a->bytes <= b->offset ||
                            b->offset + b->bytes <= a->offset);
        }
    }
}

TEST(a_chain_of_blocks_takes_the_room_of_two) {
    Block blocks[9];
    for (int i = 0; i < COUNT_OF(blocks); i++)
        blocks[i] = (Block){.bytes = 1000, .first = i, .last = i + 1};
    assert_int_equal(layout_blocks(blocks, COUNT_OF(blocks)), 2048);
    blocks[3].bytes = INT64_MAX;
    assert_int_equal(layout_blocks(blocks, COUNT_OF(blocks)), -1);
    assert_int_equal(layout_blocks(blocks, 0), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_index_names_its_layer),
        cmocka_unit_test(an_index_into_one_row_or_a_constant_is_checked),
        cmocka_unit_test(an_integer_division_by_zero_names_its_layer),
        cmocka_unit_test(a_branch_that_is_not_taken_has_no_fault),
        cmocka_unit_test(refused_shapes_leave_no_memory_behind),
        cmocka_unit_test(a_thread_count_gives_the_same_bits_every_time),
        cmocka_unit_test(blocks_that_are_needed_together_never_overlap),
        cmocka_unit_test(a_chain_of_blocks_takes_the_room_of_two),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
