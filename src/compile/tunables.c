#include "compile/tunables.h"

#include "codegen/gpu/knobs.h"
#include "compile/plan.h"

#include <math.h>
#include <string.h>

TuningPlace tuning_place(const CompileOptions *options) {
    return (TuningPlace){options->tuning_file, options->cache_directory, options->device,
                         options->threads};
}

const Tunable *build_tunable(const Build *build, const char *key) {
    return map_get(&build->tunables_by_key, key);
}

static double kernel_cost(const Build *build, const Kernel *kernel, const Setting *setting) {
    const Device *device = build->options.device;
    ExprPool *pool = build->plan->lowered->pool;
    if (device->gpu) {
        GpuSchedule schedule = gpu_schedule_with(pool, device, kernel, setting, &(Setting){0});
        return gpu_schedule_fault(pool, device, kernel, &schedule)
                   ? INFINITY
                   : gpu_schedule_cycles(pool, device, kernel, &schedule);
    }
    Schedule schedule = schedule_create(pool, device, build->options.threads, kernel, setting);
    return schedule_cost(device, kernel, &schedule);
}

double tunable_cost(const Build *build, const Tunable *tunable, const Setting *setting) {
    return tunable->is_layer ? 1 : kernel_cost(build, tunable->kernel, setting);
}

Chooser *chooser_create(Arena *arena, Arena *scratch, Build *build, Graph *graph) {
    Chooser *chooser = NEW(scratch, Chooser);
    *chooser = (Chooser){arena, build, graph, .settings = build->options.settings};
    build->tunables_by_key = map_start(arena);
    build->options.settings = NULL;
    if (chooser->settings)
        return chooser;
    TuningPlace place = tuning_place(&build->options);
    chooser->database = tunings_read(scratch, &place, true);
    chooser->settings = &chooser->database.settings;
    graph->layer = "";
    if (chooser->database.note)
        graph_note(graph, "%s", chooser->database.note);
    return chooser;
}

static void note_stale(Chooser *chooser, const Kernel *kernel) {
    chooser->graph->layer = kernel->subject->layer;
    graph_note(chooser->graph, "its entry in the tuning database is stale and was ignored; "
                               "'taper tune' makes a new one");
}

const Setting *chooser_setting(Chooser *chooser, const Kernel *kernel, const char *key) {
    const Setting *setting = map_get(chooser->settings, key);
    if (!setting || !setting->given || isfinite(kernel_cost(chooser->build, kernel, setting)))
        return setting;
    note_stale(chooser, kernel);
    return NULL;
}

static void record(Chooser *chooser, const Kernel *kernel, const char *key, const Setting *knobs,
                   bool is_layer, int first) {
    Build *build = chooser->build;
    Tunable *tunable = map_get(&build->tunables_by_key, key);
    if (!tunable) {
        const Setting *wanted = map_get(chooser->settings, key);
        if (!wanted && map_get(&chooser->database.stale, key))
            note_stale(chooser, kernel);
        tunable = NEW(chooser->arena, Tunable);
        *tunable = (Tunable){string_copy(chooser->arena, key), is_layer, kernel, *knobs,
                             .wanted = wanted ? *wanted : (Setting){0}};
        map_put(&build->tunables_by_key, key, tunable);
        PUSH(chooser->arena, build->tunables, tunable);
    }
    for (int i = first; i < build->launches.count; i++) {
        const char *source = build->sources.items[build->launches.items[i].kernel];
        PUSH(chooser->arena, tunable->launches, i);
        tunable->fingerprint = hash_mix(tunable->fingerprint, hash_bytes(source, strlen(source)));
    }
}

static const LayerSpan *span_holding(const LayerSpans *spans, int id) {
    int low = 0, high = spans->count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (spans->items[middle].end <= id)
            low = middle + 1;
        else
            high = middle;
    }
    return low < spans->count && spans->items[low].first <= id ? &spans->items[low] : NULL;
}

void chooser_record(Chooser *chooser, const Kernel *kernel, const char *key, const Setting *knobs,
                    int first) {
    const LayerSpan *span =
        span_holding(&chooser->build->plan->lowered->layers, kernel->subject->id);
    if (span)
        record(chooser, kernel, span->key, &span->knobs, true, first);
    if (knobs->given)
        record(chooser, kernel, key, knobs, false, first);
}
