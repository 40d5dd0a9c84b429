/* Times layers under many schedules of tiles on a real GPU, for the cost model's rates.
 * Usage: time_tiles TARGET SAMPLES [--tf32] GRAPH..., where each graph is text, and the flag holds
 * for those after it. Each line of the output is a JSON object. */
#include "base/integer.h"
#include "cache/cache.h"
#include "codegen/gpu/launch.h"
#include "codegen/gpu/tiling.h"
#include "compile/plan.h"
#include "support/graphs.h"
#include "support/support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { RANDOM_BYTES = 1 << 20, MOST_SAMPLES = 256, REPLAYS = 4 };

typedef struct {
    GpuSchedule schedule;
    double rank;
    GpuLaunches launches;
    int sources[2];
} Sample;

typedef struct {
    int graph;
    const Kernel *kernel;
    ExprPool *pool;
    Contraction contraction;
    Sample samples[MOST_SAMPLES];
    int count;
} Layer;

typedef struct {
    Arena *arena;
    char **arguments;
    const Device *device;
    int samples;
    uint64_t random;
    LIST(Layer *) layers;
    LIST(CachedKernel) kernels;
    Map sources;
    Queue *queue;
    LIST(Dispatch) dispatches; /* of the sample in hand */
    int repeats;
} Job;

/* Keeps those whose estimates are best after noise, which is small for the first half. */
static void offer(Job *job, Layer *layer, const GpuSchedule *schedule) {
    if (gpu_schedule_fault(layer->pool, job->device, layer->kernel, schedule))
        return;
    double cycles = gpu_schedule_cycles(layer->pool, job->device, layer->kernel, schedule);
    int half = (int)random_int(&job->random, 0, 1), each = job->samples / 2;
    double noise = (double)random_int(&job->random, 1, 1 << 20) / (1 << 20);
    Sample *pool = &layer->samples[1 + half * each], *worst = pool;
    for (int i = 0; i < each; i++)
        worst = pool[i].rank > worst->rank ? &pool[i] : worst;
    double rank = cycles * pow(noise, half ? 0.2 : 0.05);
    if (rank < worst->rank)
        *worst = (Sample){*schedule, .rank = rank};
}

static void offer_pipelines(Job *job, Layer *layer, GpuSchedule s) {
    static const int stages[] = {1, 2, 3, 4, 5, 6, 8, 12},
                     splits[] = {1, 2, 4, 8, 12, 16, 24, 32, 64, 128, 256};
    double depth = kernel_trips(layer->kernel, layer->contraction.depth);
    for (s.depth = 16; s.depth <= 256 && s.depth < 2 * depth; s.depth *= 2) {
        for (int i = 0; i < COUNT_OF(stages) * COUNT_OF(splits); i++) {
            s.stages = stages[i % COUNT_OF(stages)];
            s.splits = splits[i / COUNT_OF(stages)];
            double steps = ceil(depth / s.depth / s.splits);
            if (s.stages <= steps && (s.stages > 1 || steps == 1) &&
                (s.splits - 1) * steps * s.depth < depth)
                offer(job, layer, &s);
        }
    }
}

static void choose_samples(Job *job, Layer *layer) {
    GpuSchedule s = layer->samples[0].schedule;
    const Contraction *c = &layer->contraction;
    double rows = fmax(kernel_trips(layer->kernel, c->rows), 16);
    double columns = fmax(kernel_trips(layer->kernel, c->columns), 16);
    layer->count = 1 + job->samples / 2 * 2;
    for (int i = 1; i < layer->count; i++)
        layer->samples[i].rank = INFINITY;
    s.kpack = 2;
    for (s.rows = 8; s.rows <= 256 && s.rows < 2 * rows; s.rows *= 2)
        for (s.columns = 4; s.columns <= 256 && s.columns < 2 * columns; s.columns *= 2)
            for (s.threads = 64; s.threads <= 512; s.threads *= 2)
                offer_pipelines(job, layer, s);
    while (layer->count > 1 && isinf(layer->samples[layer->count - 1].rank))
        layer->count--;
}

static void print_sample(Job *job, Layer *layer, Sample *sample) {
    sample->launches =
        gpu_launches(job->arena, layer->pool, job->device, layer->kernel, &sample->schedule);
    for (int i = 0; i < sample->launches.count; i++) {
        const char *source = sample->launches.items[i].source;
        int *index = map_get(&job->sources, source);
        if (!index) {
            map_put(&job->sources, source,
                    index = arena_copy(job->arena, &job->kernels.count, 1, sizeof(int)));
            PUSH(job->arena, job->kernels, (CachedKernel){.source = source});
        }
        sample->sources[i] = *index;
    }
}

/* The graph's costliest kernel. */
static const char *add_layer(Job *job, const char *text, Autocast autocast) {
    CompileOptions options = {job->device, 1, .autocast = autocast};
    const Build *build = build_create(job->arena, graph_of_text(job->arena, text), &options);
    Layer *layer = NEW(job->arena, Layer);
    layer->graph = job->layers.count;
    layer->pool = build->plan->lowered->pool;
    FOR_EACH (kernel, build->plan->lowered->run)
        if (!layer->kernel || (*kernel)->region->kind == REGION_LOOP ||
            (layer->kernel->region->kind != REGION_LOOP &&
             kernel_flops(*kernel) > kernel_flops(layer->kernel)))
            layer->kernel = *kernel;
    if (!layer->kernel || !gpu_find_contraction(layer->kernel, &layer->contraction))
        reject("this graph has no contraction: %s", text);
    layer->samples[0].schedule = gpu_schedule_default(layer->pool, job->device, layer->kernel);
    choose_samples(job, layer);
    for (int i = 0; i < layer->count; i++)
        if (isfinite(layer->samples[i].rank))
            print_sample(job, layer, &layer->samples[i]);
    PUSH(job->arena, job->layers, layer);
    return build->prelude;
}

/* Zeros would take less power, and so run faster. */
static DeviceAddress random_buffer(Job *job, Arena *arena, const Buffer *buffer) {
    const Driver *driver = job->device->driver;
    int64_t bytes = expr_hint(buffer->count) * dtype_info[buffer->dtype].bytes;
    int64_t count = min_int(bytes, RANDOM_BYTES) / dtype_info[buffer->dtype].bytes;
    Tensor values = tensor_create(arena, buffer->dtype, 1, &count);
    for (int64_t i = 0; i < count; i++)
        tensor_set(&values, i,
                   (double)random_int(&job->random, 0, 100) *
                       (is_float(buffer->dtype) ? (i % 3 ? 0.001 : -0.002) : 1));
    DeviceBlock *block = device_allocate(driver, arena, bytes, "a layer");
    for (int64_t at = 0; at < bytes; at += RANDOM_BYTES)
        driver->calls->upload(driver, job->queue, (DeviceAddress){block, at}, values.data,
                              min_int(RANDOM_BYTES, bytes - at));
    driver->calls->finish(driver, job->queue);
    return (DeviceAddress){block, 0};
}

static void launch_all(void *argument) {
    const Job *job = argument;
    for (int i = 0; i < job->repeats; i++)
        FOR_EACH (dispatch, job->dispatches)
            job->device->driver->calls->launch(job->device->driver, job->queue, dispatch);
}

/* The least time of a launch, among launches of its own kind in a graph. */
static double time_sample(Job *job, const Layer *layer, const Sample *sample, Map *addresses) {
    const Driver *driver = job->device->driver;
    Arena *arena = arena_create(job->arena);
    int64_t scratch_bytes = expr_hint(sample->launches.items[0].scratch_bytes);
    DeviceAddress scratch = {
        device_allocate(driver, arena, scratch_bytes + sizeof(GpuFault), "sums"), 0};
    job->dispatches = (__typeof__(job->dispatches)){0};
    for (int i = 0; i < sample->launches.count; i++) {
        const GpuLaunch *launch = &sample->launches.items[i];
        Dispatch dispatch = {job->kernels.items[sample->sources[i]].on_device,
                             expr_hint(launch->blocks),
                             launch->threads,
                             launch->shared_bytes,
                             launch->cluster,
                             .overlaps = launch->overlaps};
        FOR_EACH (buffer, launch->buffers) {
            DeviceAddress **address = (DeviceAddress **)map_slot(addresses, buffer, sizeof *buffer);
            if (!*address)
                *address =
                    arena_copy(addresses->arena,
                               (DeviceAddress[]){random_buffer(job, addresses->arena, *buffer)}, 1,
                               sizeof **address);
            PUSH(arena, dispatch.arguments,
                 (KernelArgument){ARGUMENT_ADDRESS, .address = **address});
        }
        PUSH(arena, dispatch.arguments, (KernelArgument){ARGUMENT_I64, .i64 = 0});
        for (int j = 0; j < 2; j++) /* no layer here reads its fault */
            PUSH(arena, dispatch.arguments, (KernelArgument){ARGUMENT_BLOCK, .address = scratch});
        PUSH(arena, dispatch.arguments, (KernelArgument){ARGUMENT_I32, .i32 = 1});
        PUSH(arena, job->dispatches, dispatch);
    }
    job->repeats = (int)fmin(fmax(2e10 / kernel_flops(layer->kernel), 4), 40);
    Recording *recording = driver->calls->record(driver, arena, job->queue, launch_all, job);
    Event *marks[REPLAYS + 1];
    for (int i = 0; i <= REPLAYS; i++) {
        driver->calls->replay(driver, job->queue, recording);
        driver->calls->mark(driver, job->queue, marks[i] = driver->calls->event(driver, arena));
    }
    driver->calls->finish(driver, job->queue);
    double least = INFINITY;
    for (int i = 0; i < REPLAYS; i++)
        least = fmin(least, driver->calls->seconds_between(driver, marks[i], marks[i + 1]));
    arena_free(arena);
    return least / job->repeats;
}

static void report(const Job *job, const Layer *layer, const Sample *sample, double seconds) {
    const GpuSchedule *s = &sample->schedule;
    const Kernel *k = layer->kernel;
    printf(
        "{\"graph\": %d, \"schedule\": \"%s\", \"us\": %.3f, \"cycles\": %.0f, \"spilled\": %d}\n",
        layer->graph, gpu_schedule_describe(job->arena, s), 1e6 * seconds,
        gpu_schedule_cycles(layer->pool, job->device, k, s),
        job->kernels.items[sample->sources[0]].spilled_bytes);
}

static void time_all(void *argument) {
    Job *job = argument;
    Arena *arena = job->arena = arena_create(NULL);
    job->device = device_find(arena, NULL, job->arguments[0]);
    if (job->device->unavailable || !job->device->driver->calls->record)
        unsupported("this needs a CUDA or HIP device that is available");
    job->samples = (int)min_int(strtol(job->arguments[1], NULL, 10), MOST_SAMPLES - 1);
    job->sources = map_start(arena);
    CacheRequest request = {job->device, .jobs = pool_default_threads()};
    Autocast autocast = AUTOCAST_OFF;
    for (char **word = job->arguments + 2; *word; word++)
        if (string_equal(*word, "--tf32"))
            autocast = AUTOCAST_TF32;
        else
            request.prelude = add_layer(job, *word, autocast);
    cache_load(arena, &request, job->kernels.count, job->kernels.items);
    job->queue = job->device->driver->calls->queue(job->device->driver, arena);
    FOR_EACH (layer, job->layers) {
        Map addresses = map_start(arena_create(arena));
        for (const Sample *sample = (*layer)->samples; sample < (*layer)->samples + (*layer)->count;
             sample++)
            if (isfinite(sample->rank))
                report(job, *layer, sample, time_sample(job, *layer, sample, &addresses));
        fflush(stdout);
        arena_free(addresses.arena);
    }
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fputs("Usage: time_tiles TARGET SAMPLES [--tf32] GRAPH...\n", stderr);
        return 2;
    }
    Job job = {.arguments = argv + 1};
    Error error;
    bool timed = attempt(time_all, &job, &error);
    if (!timed)
        fprintf(stderr, "%s\n", error.message);
    arena_free(job.arena);
    return !timed;
}
