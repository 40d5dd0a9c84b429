#include "support/trials.h"
#include "compile/tunables.h"

#include "codegen/print.h"
#include "graph/signature.h"
#include "support/oracle.h"
#include "support/rig.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { BATCH = 48 };

typedef struct {
    Arena *arena;
    const Graph *graph;
    uint64_t seed;
    CompileOptions options;
    bool compiles;
    Build *build;
} Trial;

struct Trials {
    Arena *arena, *batch;
    bool compiles;
    DeviceList targets;
    CompileOptions on_gpu; /* its device is NULL for the CPU */
    Trial waiting[BATCH];
    int count, failures;
};

DeviceList runnable_targets(Arena *arena) {
    DeviceList all = device_list(arena), runnable = {0};
    FOR_EACH (device, all)
        if (!(*device)->unavailable)
            PUSH(arena, runnable, *device);
    return runnable;
}

Instance *compiled_instance(Arena *arena, const Graph *graph, const CompileOptions *options) {
    return instance_create(arena, program_create(arena, build_create(arena, graph, options)));
}

Tensor *run_instance(Arena *arena, Instance *instance, const Graph *graph, const Tensor *inputs) {
    Tensor *outputs = NEW_ARRAY(arena, Tensor, graph->outputs.count);
    instance_bind(instance, graph->inputs.count, inputs, outputs);
    for (int i = 0; i < graph->outputs.count; i++)
        outputs[i].data = guarded_bytes(arena, tensor_bytes(&outputs[i]), true);
    instance_run(instance, inputs, outputs, NULL);
    instance_settle(instance, outputs);
    return outputs;
}

/* The layers' first, since those decide what kernels there are. */
static void draw_settings(Trial *trial) {
    Arena *arena = trial->arena;
    Map *settings = NEW(arena, Map);
    *settings = map_start(arena);
    trial->options.settings = settings;
    KnobRows rows = device_knobs(arena, trial->options.device);
    uint64_t random = trial->seed;
    for (int layers = 1; layers >= 0; layers--) {
        const Build *build = build_create(arena, trial->graph, &trial->options);
        FOR_EACH (tunable, build->tunables) {
            Setting *setting = NEW(arena, Setting);
            FOR_EACH (row, rows)
                if (random_int(&random, 0, 2))
                    setting_put(setting, row->knob,
                                row->values[random_int(&random, 0, row->count - 1)]);
            if ((*tunable)->is_layer == layers)
                map_put(settings, (*tunable)->key, setting);
        }
    }
}

static void build_trial(void *argument) {
    Trial *trial = argument;
    if (!trial->options.device->gpu && trial->seed % 11 < 4)
        draw_settings(trial);
    trial->build = build_create(trial->arena, trial->graph, &trial->options);
}

static Tensor *guarded_copies(Arena *arena, int count, const Tensor *tensors, bool guard_end) {
    Tensor *copies = arena_copy(arena, tensors, (size_t)count, sizeof *tensors);
    for (int i = 0; i < count; i++) {
        copies[i].data = guarded_bytes(arena, tensor_bytes(&tensors[i]), guard_end);
        if (tensors[i].data)
            memcpy(copies[i].data, tensors[i].data, (size_t)tensor_bytes(&tensors[i]));
    }
    return copies;
}

static void require_same_bits(int count, const Tensor *a, const Tensor *b, const char *what) {
    for (int i = 0; i < count; i++)
        if (tensor_bytes(&a[i]) != tensor_bytes(&b[i]) ||
            memcmp(a[i].data, b[i].data, (size_t)tensor_bytes(&a[i])) != 0)
            reject("%s %d differs", what, i);
}

static char *describe_run(Arena *arena, const Graph *graph, int index, const Run *run) {
    Text text = text_start(arena);
    text_add(&text, "run %d", index);
    for (int i = 0; i < graph->symbols.count; i++)
        if (run->sizes[i] != UNSETTLED)
            text_add(&text, ", s%d = %" PRId64, i, run->sizes[i]);
    return text.chars;
}

/* The rig shows stray accesses. The instance, with its threads and its shared memory, must then
 * give the same bits. */
static void run_compiled(Arena *arena, const Graph *graph, Rig *rig, Instance *instance,
                         const Run *run, bool guard_end, Tensor **outputs) {
    int input_count = graph->inputs.count, output_count = graph->outputs.count;
    Tensor *inputs = guarded_copies(arena, input_count, run->inputs, guard_end);
    Tensor *again = guarded_copies(arena, output_count, *outputs, guard_end);
    *outputs = guarded_copies(arena, output_count, *outputs, guard_end);
    rig_run(rig, run->sizes, inputs, *outputs);
    instance_bind(instance, input_count, inputs, again);
    instance_run(instance, inputs, again, NULL);
    instance_settle(instance, again);
    require_same_bits(input_count, inputs, run->inputs, "after the run, input");
    require_same_bits(output_count, *outputs, again, "between the rig and an instance, output");
}

static Tensor *copy_live_weights(Arena *arena, const Graph *graph) {
    Tensor *copies = NEW_ARRAY(arena, Tensor, graph->updates.count);
    for (int i = 0; i < graph->updates.count; i++) {
        const Weight *weight = graph->updates.items[i].target->at->weight;
        copies[i] = tensor_create(arena, weight->dtype, weight->rank, weight->shape);
        if (weight->live)
            memcpy(copies[i].data, weight->live, (size_t)tensor_bytes(&copies[i]));
    }
    return copies;
}

/* The cautious instance shows stray accesses. The usual one must then give the same bits. */
static Tensor *run_on_gpu(Arena *arena, const Graph *graph, Instance *const *instances,
                          const Run *run) {
    const Tensor *before = copy_live_weights(arena, graph);
    Tensor *outputs[2];
    for (int which = 0; which < COUNT_OF(outputs); which++) {
        if (run->resets)
            instance_reset(instances[which]);
        for (int i = 0; i < graph->updates.count; i++) {
            const Weight *weight = graph->updates.items[i].target->at->weight;
            if (weight->live && run->resets)
                weight_read_into(arena, weight, weight->live);
            else if (weight->live)
                memcpy(weight->live, before[i].data, (size_t)tensor_bytes(&before[i]));
        }
        outputs[which] = run_instance(arena, instances[which], graph, run->inputs);
    }
    require_same_bits(graph->outputs.count, outputs[0], outputs[1],
                      "between a cautious and a usual instance, output");
    return outputs[0];
}

static void run_gpu_trial(void *argument) {
    const Trial *trial = argument;
    Arena *arena = trial->arena;
    Runs runs = runs_for(arena, trial->graph, trial->seed);
    Oracle *oracle = oracle_create(arena, trial->graph, &runs);
    Build *cautious = arena_copy(arena, trial->build, 1, sizeof *cautious);
    cautious->options.is_cautious = true;
    Instance *instances[] = {instance_create(arena, program_create(arena, cautious)),
                             instance_create(arena, program_create(arena, trial->build))};
    for (int i = 0; i < runs.count; i++) {
        Blame blame;
        blame_push(&blame, NULL, describe_run(arena, trial->graph, i, &runs.items[i]));
        oracle_check(oracle, i, run_on_gpu(arena, trial->graph, instances, &runs.items[i]));
        blame_pop(&blame);
    }
}

static void reset_all(Arena *arena, const Graph *graph, Rig *rig, Instance *instance) {
    rig_reset(rig);
    if (!instance)
        return;
    instance_reset(instance);
    FOR_EACH (update, graph->updates)
        if (update->target->at->weight->live)
            weight_read_into(arena, update->target->at->weight, update->target->at->weight->live);
}

typedef struct {
    const Trial *trial;
    const Run *run;
    Rig *rig;
    Instance *instance;
    Tensor *outputs;
} Refused;

static void run_on_rig(void *argument) {
    const Refused *refused = argument;
    rig_run(refused->rig, refused->run->sizes, refused->run->inputs, refused->outputs);
}

static void run_on_instance(void *argument) {
    const Refused *refused = argument;
    run_instance(refused->trial->arena, refused->instance, refused->trial->graph,
                 refused->run->inputs);
}

/* It must stop before any kernel that counts on the guard. */
static void require_refusal(void (*run)(void *), Refused *refused) {
    Error error;
    if (attempt(run, refused, &error))
        reject("it breaks a guard, and is not refused");
    if (!breaks_a_guard(&error))
        fail_again(&error);
}

static void run_trial(void *argument) {
    const Trial *trial = argument;
    const Graph *graph = trial->graph;
    Arena *arena = trial->arena;
    Runs runs = runs_for(arena, graph, trial->seed);
    Oracle *oracle = oracle_create(arena, graph, &runs);
    const Program *program = trial->compiles ? program_create(arena, trial->build) : NULL;
    Instance *instance = program ? instance_create(arena, program) : NULL;
    Rig *rig = rig_create(arena, trial->build, program);
    for (int i = 0; i < runs.count; i++) {
        const Run *run = &runs.items[i];
        Blame blame;
        blame_push(&blame, NULL, describe_run(arena, graph, i, run));
        Tensor *outputs = NEW_ARRAY(arena, Tensor, graph->outputs.count);
        for (int j = 0; j < graph->outputs.count; j++)
            outputs[j] = type_resolve(&graph->outputs.items[j].node->type, run->sizes);
        if (run->resets)
            reset_all(arena, graph, rig, instance);
        for (int j = 0; j < graph->outputs.count && (!instance || oracle_refuses(oracle, i)); j++)
            outputs[j].data = arena_alloc(arena, (size_t)tensor_bytes(&outputs[j]), 1);
        if (oracle_refuses(oracle, i)) {
            Refused refused = {trial, run, rig, instance, outputs};
            require_refusal(run_on_rig, &refused);
            if (instance)
                require_refusal(run_on_instance, &refused);
        } else {
            if (instance)
                run_compiled(arena, graph, rig, instance, run, i % 3 != 1, &outputs);
            else
                rig_run(rig, run->sizes, run->inputs, outputs);
            oracle_check(oracle, i, outputs);
        }
        blame_pop(&blame);
    }
}

static const char *trial_in_hand;

static void report_crash(int number) {
    static const char words[] = "crashed: ";
    if (write(STDERR_FILENO, words, sizeof words - 1) > 0)
        (void)!write(STDERR_FILENO, trial_in_hand, strlen(trial_in_hand));
    signal(number, SIG_DFL);
}

static bool try_part(Trials *trials, Trial *trial, void (*part)(void *)) {
    static const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
    trial_in_hand = string_format(trial->arena, "seed %" PRIu64 " on %s with %d threads\n%s\n",
                                  trial->seed, trial->options.device->target,
                                  trial->options.threads, graph_text(trial->arena, trial->graph));
    struct sigaction before[COUNT_OF(crashes)];
    for (int i = 0; i < COUNT_OF(crashes); i++)
        sigaction(crashes[i], &(struct sigaction){.sa_handler = report_crash}, &before[i]);
    Error error;
    bool passed = attempt(part, trial, &error);
    for (int i = 0; i < COUNT_OF(crashes); i++)
        sigaction(crashes[i], &before[i], NULL);
    if (!passed)
        fprintf(stderr, "failed: %s: %s", error.message, trial_in_hand);
    trials->failures += !passed;
    return passed;
}

typedef struct {
    const Trials *trials;
    const Device *device;
} Together;

/* Fills the cache, from which each trial's program then takes its kernels. */
static void compile_together(void *argument) {
    const Together *target = argument;
    Arena *arena = target->trials->batch;
    LIST(CachedKernel) kernels = {0};
    Map seen = map_start(arena);
    for (int i = 0; i < target->trials->count; i++) {
        const Build *build = target->trials->waiting[i].build;
        FOR_EACH (source, build->sources) {
            if (!string_equal(build->options.device->target, target->device->target) ||
                map_get(&seen, *source))
                continue;
            map_put(&seen, *source, &seen);
            PUSH(arena, kernels, (CachedKernel){.source = *source});
        }
    }
    CacheRequest request = {target->device, print_prelude(arena, target->device),
                            .jobs = pool_default_threads()};
    cache_load(arena, &request, kernels.count, kernels.items);
}

static void run_waiting(Trials *trials) {
    Error error; /* the trial at fault meets it again, alone */
    for (int i = 0; i < trials->targets.count && trials->compiles; i++)
        attempt(compile_together, &(Together){trials, trials->targets.items[i]}, &error);
    for (int i = 0; i < trials->count; i++) {
        try_part(trials, &trials->waiting[i], trials->on_gpu.device ? run_gpu_trial : run_trial);
        arena_free(trials->waiting[i].arena);
    }
    trials->count = 0;
    arena_free(trials->batch);
    trials->batch = arena_create(trials->arena);
}

Trials *trials_create(Arena *arena, bool compiles) {
    Trials *trials = NEW(arena, Trials);
    *trials = (Trials){arena, arena_create(arena), compiles, .targets = runnable_targets(arena)};
    return trials;
}

Trials *trials_create_on_gpu(Arena *arena, const CompileOptions *options) {
    Trials *trials = NEW(arena, Trials);
    *trials = (Trials){arena, arena_create(arena), true, .on_gpu = *options};
    PUSH(arena, trials->targets, options->device);
    return trials;
}

Arena *trials_arena(Trials *trials) {
    return trials->batch;
}

static void add(Trials *trials, const Graph *graph, uint64_t seed, const Device *device,
                int threads) {
    Trial *trial = &trials->waiting[trials->count];
    *trial = (Trial){arena_create(trials->batch), graph, seed,
                     .options = {.device = device, .threads = threads, .avoids_winograd = true},
                     .compiles = trials->compiles};
    if (trials->on_gpu.device)
        trial->options = trials->on_gpu;
    trials->count += try_part(trials, trial, build_trial);
    if (trials->count == BATCH)
        run_waiting(trials);
}

/* Each target is drawn twice as often as the next, since the last few differ little. */
void trials_add(Trials *trials, const Graph *graph, uint64_t seed) {
    const Device *target = trials->targets.items[__builtin_ctzll(~seed) % trials->targets.count];
    Device *device = arena_copy(trials->batch, target, 1, sizeof *target);
    static const int64_t small_caches[] = {16384, 2048, 32};
    if (seed % 5 < COUNT_OF(small_caches)) /* so that small tensors go in blocks and bands too */
        device->l2_bytes = small_caches[seed % 5];
    if (seed % 7 < 2) /* as on an ARM core */
        device->vector_registers = 32;
    add(trials, graph, seed, device, 1 + (int)(seed % 3));
}

void trials_add_text(Trials *trials, const char *format, ...) {
    Text text = text_start(trials->arena);
    va_list arguments;
    va_start(arguments, format);
    text_add_list(&text, format, arguments);
    va_end(arguments);
    const Graph *graph = graph_of_text(trials->arena, text.chars);
    int added = 0, lanes = 0;
    FOR_EACH (target, trials->targets) {
        if ((*target)->lanes == lanes)
            continue;
        lanes = (*target)->lanes;
        add(trials, graph, (uint64_t)added, *target, 1 + (added + 1) % 3);
        added++;
    }
}

void trials_finish(Trials *trials) {
    run_waiting(trials);
    if (trials->failures)
        fail_msg("%d trials failed; TAPER_SEEDS picks a seed to run alone", trials->failures);
}
