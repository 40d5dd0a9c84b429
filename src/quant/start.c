/* The quantizer that QAT works with: one plan, and a state that starts from its result. */
#include "quant/plan.h"

#include "base/text.h"
#include "graph/build.h"
#include "graph/signature.h"
#include "quant/balance.h"
#include "quant/codes.h"
#include "quant/groups.h"
#include "quant/sets.h"
#include "quant/values.h"

#include <string.h>

/* A plan's text has one of these for each layer, then a space, and then one for each activation. */
static const char layer_letters[] = ".8fi9Fs", activation_letters[] = ".btBg";
static const int letter_bits[] = {0, 8, FLOAT_BITS};
enum { WIDTHS = COUNT_OF(letter_bits), BALANCED = 1, PER_TOKEN = 2, GROUPED = 4 };
enum { SHORT_SUMS = 2 * WIDTHS }; /* the last of a layer's letters */

static bool learns_range(const Quantizer *quantizer, const QParams *qparams) {
    return is_for_weight(qparams) ||
           (quantizer->options.observer == OBSERVER_HISTOGRAM && !qparams->per_token);
}

static void add_state(Quantizer *quantizer, QParams *qparams) {
    Arena *arena = quantizer->arena;
    if (learns_range(quantizer, qparams)) {
        qparams->stretch = tensor_create(arena, F32, qparams->ends->rank, qparams->ends->shape);
        for (int64_t i = 0; i < tensor_count(&qparams->stretch); i++)
            tensor_set(&qparams->stretch, i, 1);
        Weight *parameter = weight_of_tensor(
            arena, string_format(arena, "stretch/%s", qparams->name), &qparams->stretch);
        parameter->live = qparams->stretch.data;
        qparams->stretch_parameter = parameter;
    }
    if (!is_for_weight(qparams))
        return;
    Tensor like = type_resolve(&own_node(quantizer, qparams->source)->type, NULL);
    qparams->offset = tensor_create(arena, F32, like.rank, like.shape);
    if (qparams->bits < 8)
        qparams->held = tensor_create(arena, I8, like.rank, like.shape);
    if (quantizer->annotations[qparams->reader].has_own_bias && qparams->reader_count == 1 &&
        own_node(quantizer, qparams->reader)->op != OP_conv_transpose)
        qparams->shift = tensor_create(arena, F32, 1, &like.shape[qparams->output_axis]);
}

static _Noreturn void reject_plan(void) {
    reject("the checkpoint's plan for the layers does not fit this model and these options");
}

/* `letters` are the activations'. */
static Quantizer *with_state(Arena *arena, const Quantizer *observer, const Choice *plan,
                             const char *letters) {
    Quantizer *quantizer = quantizer_with_plan(arena, observer, plan);
    Arena *scratch = arena_create(arena);
    const Readers *all = find_readers(scratch, quantizer, observer->statistics);
    FOR_EACH (each, quantizer->qparams) {
        QParams *qparams = *each;
        if (is_for_weight(qparams))
            continue;
        const Readers *readers = &all[qparams->index];
        const char *letter = *letters ? strchr(activation_letters, *letters++) : NULL;
        ptrdiff_t flags = letter ? letter - activation_letters : 0;
        if (!letter || (flags & BALANCED && !readers->can_balance) ||
            (flags & PER_TOKEN && !readers->can_scale_tokens) ||
            (flags & GROUPED && !readers->can_group))
            reject_plan();
        const Spread *spread = observer->statistics->spread_of[readers->tensors.items[0]];
        if (flags & BALANCED)
            set_balance(quantizer, qparams, readers, spread,
                        tensor_create(arena, F32, 1, &spread->channels));
        qparams->per_token = flags & PER_TOKEN;
        if (flags & GROUPED)
            set_input_group(qparams, quantizer->input_group);
    }
    if (*letters || !quantizer->qparams.count)
        reject_plan();
    FOR_EACH (qparams, quantizer->qparams)
        add_state(quantizer, *qparams);
    arena_free(scratch);
    return quantizer;
}

const char *quantizer_plan_text(Arena *arena, const Quantizer *quantizer) {
    if (!quantizer->plan)
        return "";
    Text text = text_start(arena);
    for (int id = 0; id < quantizer->own->nodes.count; id++) {
        Choice choice = quantizer->plan[id];
        int width = (choice.weight_bits > 0) + (choice.weight_bits == FLOAT_BITS);
        if (quantizer->observer->annotations[id].record)
            text_add(&text, "%c",
                     layer_letters[choice.short_steps ? SHORT_SUMS
                                                      : width + WIDTHS * choice.float_input]);
    }
    text_add(&text, " ");
    FOR_EACH (qparams, quantizer->qparams)
        if (!is_for_weight(*qparams))
            text_add(&text, "%c",
                     activation_letters[(*qparams)->group
                                            ? GROUPED
                                            : ((*qparams)->balance.data ? BALANCED : 0) |
                                                  ((*qparams)->per_token ? PER_TOKEN : 0)]);
    return text.chars;
}

Quantizer *quantizer_to_resume(Arena *arena, const Quantizer *observer, const char *plan_text) {
    if (!plan_text[0])
        return quantizer_made_plain(arena, observer);
    if (!observer->statistics)
        reject("the checkpoint was trained with the method 'best', and this run has 'plain'");
    Choice *plan = NEW_ARRAY(arena, Choice, observer->own->nodes.count);
    for (int id = 0; id < observer->own->nodes.count; id++) {
        if (!observer->annotations[id].record)
            continue;
        const char *letter = *plan_text ? strchr(layer_letters, *plan_text++) : NULL;
        if (!letter)
            reject_plan();
        ptrdiff_t index = letter - layer_letters;
        if (index != SHORT_SUMS)
            plan[id] = (Choice){letter_bits[index % WIDTHS], index >= WIDTHS,
                                .why = index ? "the checkpoint's plan has it so" : NULL};
        else
            plan[id].short_steps = possible_short_steps(observer, id);
    }
    if (*plan_text != ' ')
        reject_plan();
    return with_state(arena, observer, plan, plan_text + 1);
}

/* What the model's weight is multiplied by before it is rounded. */
static Tensor factors_of(Arena *arena, const Quantizer *quantizer, const Graph *graph,
                         const QParams *qparams) {
    Tensor factors = tensor_create(arena, F32, qparams->offset.rank, qparams->offset.shape);
    for (int64_t i = 0, count = tensor_count(&factors); i < count; i++)
        ((float *)factors.data)[i] = 1;
    fold_and_balance(arena, quantizer, graph, qparams, &factors);
    return factors;
}

/* Each value moves to within a quarter of a step of its code, so that only a steady gradient undoes
 * what GPTQ has chosen. */
static void start_weight(Quantizer *quantizer, const Graph *graph, QParams *qparams,
                         const RoundedWeight *rounded) {
    static const float VANISHING = 1e-12F, NEAR = 0.25F;
    Arena *scratch = arena_create(quantizer->arena);
    Tensor weight = weight_to_round(scratch, quantizer, graph, qparams);
    const float *factors = factors_of(scratch, quantizer, graph, qparams).data;
    const int8_t *codes = codes_load(scratch, qparams, &weight, &rounded->codes).data;
    float *values = weight.data, *offset = qparams->offset.data;
    int64_t run = run_length(qparams, &weight), channels = tensor_count(&rounded->scales);
    for (int64_t i = 0, count = tensor_count(&weight); i < count; i++) {
        if (fabsf(factors[i]) < VANISHING)
            continue;
        float scale =
            ((float *)rounded->scales.data)[scale_of_run(qparams, &weight, i / run, channels)];
        float middle = (float)codes[i] * scale, reach = NEAR * fabsf(scale);
        float wanted = fminf(fmaxf(values[i], middle - reach), middle + reach);
        offset[i] = (wanted - values[i]) / factors[i];
        values[i] = wanted;
    }
    measure_weight(qparams, &weight, qparams->ends);
    for (int64_t c = 0; c < channels; c++) {
        double peak = fmax(-tensor_get(&qparams->ends[0], c), tensor_get(&qparams->ends[1], c));
        double wanted =
            tensor_get(&rounded->scales, c) * (double)(qparams->most - qparams->least) / 2;
        bool is_floored = fabs(tensor_get(&rounded->scales, c)) <= qparams->least_scale;
        tensor_set(&qparams->stretch, c, peak > 0 && !is_floored ? wanted / peak : 1);
    }
    if (qparams->held.data)
        memcpy(qparams->held.data, codes, (size_t)tensor_bytes(&qparams->held));
    bool has_norm = quantizer->annotations[qparams->reader].norm != NO_NODE;
    Tensor norm = has_norm ? frozen_value(scratch, norm_factors(graph_create(scratch), quantizer,
                                                                graph, qparams->reader))
                           : (Tensor){0};
    for (int64_t c = 0; rounded->shift.data && c < tensor_count(&qparams->shift); c++) {
        double factor = has_norm ? tensor_get(&norm, c) : 1;
        tensor_set(&qparams->shift, c,
                   fabs(factor) < VANISHING ? 0 : tensor_get(&rounded->shift, c) / factor);
    }
    arena_free(scratch);
}

static void copy_values(const Tensor *to, const Tensor *from) {
    if (to->data)
        memcpy(to->data, from->data, (size_t)tensor_bytes(to));
}

Quantizer *quantizer_to_train(Arena *arena, const Conversion *conversion) {
    const Quantizer *result = conversion_quantizer(conversion);
    Choice *plan = arena_copy(arena, result->plan, (size_t)result->own->nodes.count, sizeof *plan);
    for (Choice *choice = plan; choice < plan + result->own->nodes.count; choice++)
        choice->why = choice->why ? string_copy(arena, choice->why) : NULL;
    Arena *scratch = arena_create(arena);
    const char *letters = strchr(quantizer_plan_text(scratch, result), ' ') + 1;
    Quantizer *quantizer = with_state(arena, result->observer, plan, letters);
    FOR_EACH (qparams, quantizer->qparams) {
        const QParams *model = result->qparams.items[(*qparams)->index];
        copy_values(&(*qparams)->balance, &model->balance);
        for (int end = 0; end < 2; end++)
            copy_values(&(*qparams)->ends[end], &model->ends[end]);
    }
    const Graph *graph = graph_copy(scratch, quantizer->graph, NULL, NULL);
    FOR_EACH (qparams, quantizer->qparams)
        if (is_for_weight(*qparams))
            start_weight(quantizer, graph, *qparams,
                         result->qparams.items[(*qparams)->index]->rounded);
    arena_free(scratch);
    return quantizer;
}
