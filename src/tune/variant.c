#include "tune/variant.h"

#include "base/clock.h"
#include "program/timing.h"

#include <math.h>

enum { FEWEST_TURNS = 7, MOST_TURNS = 60 };

Variant *variant_create(Arena *arena, const Subject *subject, const Map *settings) {
    Arena *own = arena_create(arena);
    Variant *variant = NEW(own, Variant);
    CompileOptions options = subject->options;
    options.settings = settings;
    *variant = (Variant){own, subject, .build = build_create(own, subject->graph, &options)};
    return variant;
}

static double run_once(const Variant *variant, double *launch_seconds) {
    return time_one_run(variant->instance, variant->subject->inputs, variant->outputs,
                        launch_seconds);
}

void variant_load(Variant *variant) {
    variant->program = program_create(variant->arena, variant->build);
    variant->instance = instance_create(variant->arena, variant->program);
    variant->outputs = bind_outputs(variant->arena, variant->instance, variant->build->graph,
                                    variant->subject->inputs);
    run_once(variant, NULL);
    instance_settle(variant->instance, variant->outputs);
}

/* Another order of summing flips some of a model's roundings to 16 or 8 bits, and in a gradient
 * some of its ReLUs. */
static double tolerance_of(const Build *build) {
    bool flips = build->options.trains;
    FOR_EACH (node, build->graph->nodes)
        flips |= is_half(dtype_of(*node)) || (*node)->op == OP_quantize ||
                 (*node)->op == OP_fake_quantize;
    return flips ? 2e-2 : 1e-4;
}

/* Outputs of one name are judged together, since some gradients are nothing but rounding errors. */
bool variant_agrees(const Variant *variant, const Variant *reference) {
    const Build *build = reference->build;
    double error = 0, size = 0, tolerance = tolerance_of(build);
    for (int output = 0, count = build->graph->outputs.count; output < count; output++) {
        const Tensor *actual = &variant->outputs[output], *expected = &reference->outputs[output];
        if (!tensor_is_like(actual, expected))
            return false;
        for (int64_t i = tensor_count(expected) - 1; i >= 0; i--) {
            double a = tensor_get(actual, i), b = tensor_get(expected, i);
            if (a == b ? isinf(a) : isnan(a) && isnan(b))
                continue;
            error += (a - b) * (a - b);
            size += b * b;
        }
        const Port *port = &build->graph->outputs.items[output];
        if (output + 1 < count && string_equal(port[0].name, port[1].name))
            continue;
        if (!isfinite(error) || error > tolerance * tolerance * size)
            return false;
        error = size = 0;
    }
    return true;
}

static void take_turn(Arena *arena, Comparison *comparison, const Variant *variant, int side,
                      bool warms_up) {
    const Build *build = variant->build;
    double *seconds = NEW_ARRAY(arena, double, build->launches.count);
    if (warms_up) /* the other's weights are in the cache, and this one's threads asleep */
        run_once(variant, NULL);
    PUSH(arena, comparison->whole.ms[side], run_once(variant, seconds));
    FOR_EACH (tunable, build->tunables) {
        Timings *timings = map_get(&comparison->by_key, (*tunable)->key);
        double total = 0;
        FOR_EACH (launch, (*tunable)->launches)
            total += 1e3 * seconds[*launch];
        if (timings)
            PUSH(arena, timings->ms[side], total);
    }
}

Comparison variants_compare(Arena *arena, const Variant *first, const Variant *second,
                            double seconds) {
    const double ms_to_outlast_caches = 50;
    Comparison comparison = {.by_key = map_start(arena)};
    FOR_EACH (tunable, first->build->tunables)
        map_put(&comparison.by_key, (*tunable)->key, NEW(arena, Timings));
    bool warms_up = run_once(first, NULL) < ms_to_outlast_caches;
    double end = clock_seconds() + seconds;
    for (int turn = 0; turn < FEWEST_TURNS || (turn < MOST_TURNS && clock_seconds() < end);
         turn++) {
        take_turn(arena, &comparison, first, 0, warms_up);
        take_turn(arena, &comparison, second, 1, warms_up);
    }
    return comparison;
}

double timings_median(Arena *arena, const Timings *timings, int side) {
    int count = timings->ms[side].count;
    if (!count)
        return NAN;
    double *sorted = arena_copy(arena, timings->ms[side].items, (size_t)count, sizeof(double));
    sort_reals(sorted, count);
    return quantile(sorted, count, 0.5);
}

double timings_ratio(Arena *arena, const Timings *timings, double share) {
    const double tick = 1e-6; /* a branch that is not taken takes no time at all */
    int count = timings->ms[1].count;
    double *ratios = NEW_ARRAY(arena, double, count);
    for (int i = 0; i < count; i++)
        ratios[i] = (timings->ms[1].items[i] + tick) / (timings->ms[0].items[i] + tick);
    sort_reals(ratios, count);
    return quantile(ratios, count, share);
}

bool timings_show_gain(Arena *arena, const Timings *timings) {
    return timings_ratio(arena, timings, 0.5) < 0.98 && timings_ratio(arena, timings, 0.8) < 1;
}
