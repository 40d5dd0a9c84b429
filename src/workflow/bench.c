/* taper bench */
#include "workflow/inputs.h"

#include "base/clock.h"
#include "workflow/timing.h"

/* The warm-up touches all memory, wakes the threads and lets the clock rate settle. */
#define WARM_UP_SECONDS 0.2
#define DEFAULT_SECONDS 2.0
enum { LEAST_RUNS = 3, MOST_RUNS = 1000000 }; /* when time, and not --runs, decides */

typedef struct {
    Job *job;
    const Build *build;
    Instance *instance;
    const Tensor *inputs, *outputs;
    CacheReport cache;
    int64_t peak_bytes;
    double load_ms, compile_ms, prepare_ms;
    LIST(double) run_ms;    /* sorted, once complete */
    LIST(double) device_ms; /* the same by a GPU's events, without the copies */
    double *launch_ms;      /* means, with --profile */
    bool sizes_differ; /* from those that the launches' operations and bytes were counted for */
} Bench;

static double ms_since(double start) {
    return 1e3 * (clock_seconds() - start);
}

static void set_up(Bench *bench) {
    Job *job = bench->job;
    double start = clock_seconds();
    job_load(job, true);
    bench->load_ms = ms_since(start);
    Inputs inputs = inputs_load(job);
    const Graph *graph = inputs.graph;
    bench->inputs = inputs.tensors;

    start = clock_seconds();
    bench->build = job_build(job, job->arena, graph, inputs.sizes);
    double build_ms = ms_since(start);
    for (int i = 0; i < graph->symbols.count; i++)
        bench->sizes_differ |=
            graph->symbols.items[i].is_count ||
            (!job->options.static_sizes && inputs.sizes[i] != graph->symbols.items[i].hint);
    start = clock_seconds();
    const Program *program = job_program(job, job->arena, bench->build);
    bench->cache = program_cache_report(program);
    bench->compile_ms = build_ms + 1e3 * bench->cache.seconds;
    bench->prepare_ms = ms_since(start) - 1e3 * bench->cache.seconds;
    bench->instance = instance_create(job->arena, program);
    bench->outputs = bind_outputs(job->arena, bench->instance, graph, bench->inputs);
}

static double time_run(const Bench *bench, double *launch_seconds) {
    return time_one_run(bench->instance, bench->inputs, bench->outputs, launch_seconds);
}

static void time_runs(Bench *bench) {
    const Options *options = &bench->job->options;
    double end = clock_seconds() + WARM_UP_SECONDS;
    do
        time_run(bench, NULL);
    while (clock_seconds() < end);

    int64_t least = options->runs ? options->runs : LEAST_RUNS;
    int64_t most = options->runs ? options->runs : MOST_RUNS;
    end = clock_seconds() + (HAS(options, seconds) ? options->seconds : DEFAULT_SECONDS);
    do {
        PUSH(bench->job->arena, bench->run_ms, time_run(bench, NULL));
        if (bench->job->device->gpu)
            PUSH(bench->job->arena, bench->device_ms,
                 1e3 * instance_device_seconds(bench->instance));
    } while (bench->run_ms.count < least || (bench->run_ms.count < most && clock_seconds() < end));
    sort_reals(bench->run_ms.items, bench->run_ms.count);
    if (bench->device_ms.count)
        sort_reals(bench->device_ms.items, bench->device_ms.count);
}

/* In runs of its own, since reading the clock at each launch would slow the timed ones. */
static void time_launches(Bench *bench) {
    int count = bench->build->launches.count;
    double *totals = NEW_ARRAY(bench->job->arena, double, count);
    for (int run = 0; run < bench->run_ms.count; run++)
        time_run(bench, totals);
    for (int i = 0; i < count; i++)
        totals[i] *= 1e3 / bench->run_ms.count;
    bench->launch_ms = totals;
    if (bench->sizes_differ)
        job_note(bench->job,
                 bench->build->graph->has_counts
                     ? "GFLOP/s and GB/s are not known where sizes depend on data"
                     : "GFLOP/s and GB/s are known only for the example's sizes, or with --static");
}

static double quantile_ms(const Bench *bench, double share) {
    return quantile(bench->run_ms.items, bench->run_ms.count, share);
}

static double median_device_ms(const Bench *bench) {
    return quantile(bench->device_ms.items, bench->device_ms.count, 0.5);
}

static void report_json(const Bench *bench) {
    Text *json = &bench->job->json;
    const Build *build = bench->build;
    json_add_real(json, "median_ms", quantile_ms(bench, 0.5));
    json_add_real(json, "min_ms", quantile_ms(bench, 0));
    json_add_real(json, "p90_ms", quantile_ms(bench, 0.9));
    if (bench->device_ms.count)
        json_add_real(json, "device_ms", median_device_ms(bench));
    json_add_integer(json, "runs", bench->run_ms.count);
    json_add_integer(json, "threads", build->options.threads);
    json_add_string(json, "device", build->options.device->kind);
    json_add_string(json, "target", build->options.device->target);
    json_add_real(json, "load_ms", bench->load_ms);
    json_add_real(json, "compile_ms", bench->compile_ms);
    json_add_real(json, "prepare_ms", bench->prepare_ms);
    json_add_integer(json, "kernels_compiled", bench->cache.compiled);
    json_add_integer(json, "kernels_reused", bench->cache.reused);
    json_add_bool(json, "weights_mapped", bench->cache.maps_weights);
    json_add_integer(json, "weight_bytes", build->weight_bytes);
    json_add_integer(json, "arena_bytes", build->arena_bytes);
    json_add_integer(json, "peak_resident_bytes", bench->peak_bytes);
}

static void report_text(const Bench *bench) {
    Text *text = &bench->job->text;
    const Build *build = bench->build;
    const Driver *driver = build->options.device->driver;
    int threads = build->options.threads;
    text_add(text, "median    %.4g ms (min %.4g, p90 %.4g; %d run%s on %s, %s)\n",
             quantile_ms(bench, 0.5), quantile_ms(bench, 0), quantile_ms(bench, 0.9),
             bench->run_ms.count, plural(bench->run_ms.count),
             driver ? string_printable(text->arena, driver->name)
                    : string_format(text->arena, "%d thread%s", threads, plural(threads)),
             build->options.device->target);
    if (driver)
        text_add(text,
                 "kernels   %.4g ms by the device's clock, without the copies to and from it\n",
                 median_device_ms(bench));
    text_add(text,
             "start-up  load %.0f ms, compile %.0f ms (%d kernel%s new, %d cached), prepare %.0f "
             "ms\n",
             bench->load_ms, bench->compile_ms, bench->cache.compiled,
             plural(bench->cache.compiled), bench->cache.reused, bench->prepare_ms);
    text_add(text, "memory    weights %s, arena %s, peak resident %s\n",
             describe_bytes(text->arena, build->weight_bytes),
             describe_bytes(text->arena, build->arena_bytes),
             describe_bytes(text->arena, bench->peak_bytes));
}

void workflow_bench(Job *job) {
    Bench bench = {.job = job};
    set_up(&bench);
    time_runs(&bench);
    if (job->options.profile)
        time_launches(&bench);
    bench.peak_bytes = peak_resident_bytes(); /* before the limits are measured */
    report_json(&bench);
    if (bench.launch_ms)
        report_launches(job, bench.build, bench.launch_ms, !bench.sizes_differ);
    report_text(&bench);
}
