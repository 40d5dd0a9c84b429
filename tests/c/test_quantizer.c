/* The quantizer on graphs given as text: its records, and what the training graph computes. */
#include "support/graphs.h"

#include "graph/rewrite.h"
#include "quant/quantizer.h"

static const char block[] =
    "symbol s0 from 1 to 8 example 2\n"
    "%x = input \"x\" f32[s0, 4, 5, 5]\n"
    "%w = weight \"a.weight\" f32[4, 4, 3, 3]\n"
    "%b = weight \"a.bias\" f32[4]\n"
    "%gamma = weight \"n.weight\" f32[4] values=[1, 0, -0.5, 2]\n"
    "%beta = weight \"n.bias\" f32[4]\n"
    "%mean = weight \"n.running_mean\" f32[4] role=buffer\n"
    "%var = weight \"n.running_var\" f32[4] role=buffer range=[2, 9]\n"
    "%a = conv(%x, %w, %b) before=[1, 1] after=[1, 1] in \"a\"\n"
    "%n = batch_norm(%a, %gamma, %beta, %mean, %var) momentum=0.3 epsilon=0.02 in \"n\"\n"
    "%sum = add(%n, %x) in \"block\"\n"
    "%r = relu(%sum) in \"block\"\n"
    "%p = max_pool(%r) size=[2, 2] in \"pool\"\n"
    "%v = weight \"b.weight\" f32[4, 4, 1, 1]\n"
    "%c = conv(%p, %v) in \"b\"\n"
    "%m = batch_norm(%c, %gamma, %beta, %mean, %var) epsilon=0.02 in \"late\"\n"
    "%y = mul(%m, %c) in \"head\"\n"
    "output \"y\" %y\n";

typedef struct {
    const Graph *graph;
    Quantizer *quantizer;
    Tensor *inputs;
} Case;

static Graph *copy_of(Arena *arena, const Case *given) {
    return graph_copy(arena, quantizer_graph(given->quantizer), NULL, NULL);
}

static Case calibrated(Arena *arena, QuantOptions options) {
    Model *model = NEW(arena, Model);
    model->graph = graph_of_text(arena, block);
    Case result = {model->graph, quantizer_create(arena, model, &options),
                   random_inputs(arena, model->graph, NULL, 1)};
    Probe probe = quantizer_probe(result.quantizer, copy_of(arena, &result), 1);
    quantizer_observe(result.quantizer, &probe, interpreted(arena, probe.graph, result.inputs),
                      NULL);
    quantizer_settle(result.quantizer);
    return result;
}

TEST(each_layer_has_a_record) {
    static const char *const expected[] = {
        "a conv [batch_norm+add+relu] 4 8 -",
        "pool max_pool [] 0 8 -",
        "b conv [] 4 8 -",
        "late batch_norm [] 0 0 the output of the layer before it is also used elsewhere",
        "head mul [] 0 0 no quantized layer follows it",
    };
    QuantOptions options = default_quant_options(METHOD_PLAIN, true);
    options.weight_bits = 4;
    Case given = calibrated(arena, options);
    LayerRecords records = conversion_records(
        arena, conversion_create(arena, given.quantizer, copy_of(arena, &given), false));
    assert_int_equal(records.count, COUNT_OF(expected));
    for (int i = 0; i < records.count; i++) {
        const LayerRecord *record = &records.items[i];
        assert_string_equal(string_format(arena, "%s %s [%s] %d %d %s", record->name, record->kind,
                                          record->fused, record->weight.bits, record->input.bits,
                                          record->reason ? record->reason : "-"),
                            expected[i]);
    }
    const LayerRecord *first = records.items;
    assert_int_equal(first->weight.channels, 4);
    assert_true(first->weight_snr > 20 && first->weight_snr < 26); /* 6 dB for each bit */
    assert_true(first->input.low < -0.9 && first->input.high > 0.9);
    assert_true(is_close(first->input.scale, (first->input.high - first->input.low) / 255, 1e-9));
    assert_true(records.items[1].input.scale == records.items[2].input.scale);
}

static Node *leave_unrounded(Rewrite *rewrite, const Node *old, Node **inputs) {
    (void)rewrite;
    return old->op == OP_fake_quantize ? inputs[0] : NULL;
}

TEST(without_its_rounding_the_training_graph_is_the_model) {
    for (int like_torchao = 0; like_torchao < 2; like_torchao++) {
        QuantOptions options = default_quant_options(METHOD_PLAIN, true);
        options.like_torchao = like_torchao;
        Case given = calibrated(arena, options);
        Graph *fake = quantizer_fake(given.quantizer, copy_of(arena, &given), RANGES_MOVE);
        assert_int_equal(fake->updates.count, 2 * 4);
        fake->updates.count = 0;
        assert_same_results(arena, given.graph, graph_rewrite(fake, leave_unrounded, NULL), NULL,
                            1e-5);
    }
}

TEST(evaluation_moves_nothing_and_gives_what_is_deployed) {
    for (Preset preset = PRESET_X86; preset <= PRESET_XNNPACK; preset++) {
        QuantOptions options = default_quant_options(METHOD_PLAIN, true);
        options.preset = preset;
        Case given = calibrated(arena, options);
        Graph *graph = copy_of(arena, &given);
        quantizer_start_training(given.quantizer, graph);
        const Graph *fake = quantizer_fake(given.quantizer, graph, RANGES_COPIED);
        const Graph *real =
            conversion_apply(conversion_create(arena, given.quantizer, graph, false), graph);
        assert_int_equal(fake->updates.count, 0);
        assert_int_equal(count_op(arena, real, OP_batch_norm), 0);
        assert_int_equal(count_op(arena, real, OP_fake_quantize), 0);
        assert_same_results(arena, fake, real, (int64_t[]){3}, 1e-5);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_layer_has_a_record),
        cmocka_unit_test(without_its_rounding_the_training_graph_is_the_model),
        cmocka_unit_test(evaluation_moves_nothing_and_gives_what_is_deployed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
