/* The list of passes from a graph to source. */
#include "compile/plan.h"

#include "base/checksum.h"
#include "base/environment.h"
#include "base/integer.h"
#include "codegen/gpu/knobs.h"
#include "codegen/print.h"
#include "compile/tunables.h"
#include "graph/rewrite.h"
#include "graph/signature.h"
#include "lower/int8/integers.h"
#include "lower/keys.h"
#include "lower/lower.h"
#include "passes/caches.h"
#include "passes/passes.h"

#include <string.h>

const char *const autocast_names[4] = {"off", "bf16", "fp16", "tf32"};

typedef struct {
    Arena *arena;
    Build *build;
    Plan *plan;
    Chooser *chooser;
    Map sources; /* each one's index */
} Builder;

static void own_string(Map *copies, const char **string) {
    void **slot = map_slot(copies, string, sizeof *string);
    if (!*slot)
        *slot = string_copy(copies->arena, *string);
    *string = *slot;
}

/* A program outlives the model, and names its layers and inputs in errors. */
static Graph *own_copy(Arena *arena, const Graph *original, const int64_t *sizes) {
    Graph *graph = graph_copy(arena, original, sizes, NULL);
    Map copies = map_start(arena);
    FOR_EACH (node, graph->nodes)
        own_string(&copies, &(*node)->layer);
    FOR_EACH (input, graph->inputs)
        own_string(&copies, &input->name);
    FOR_EACH (guard, graph->guards) {
        own_string(&copies, &guard->layer);
        if (guard->reason)
            own_string(&copies, &guard->reason);
    }
    FOR_EACH (assertion, graph->assertions) {
        own_string(&copies, &assertion->layer);
        own_string(&copies, &assertion->message);
    }
    FOR_EACH (note, graph->notes) {
        own_string(&copies, &note->layer);
        own_string(&copies, &note->text);
    }
    return graph;
}

static Graph *note_device(Graph *graph, const CompileOptions *options) {
    const Device *device = options->device;
    graph->layer = "";
    if (options->autocast == AUTOCAST_TF32 && !gpu_multiplies(device->gpu, F32))
        graph_note(graph, "%s has no TF32, so its products stay in float32", device->target);
    if (device->driver && device->driver->is_processor)
        graph_note(graph, "the device, %s, is this machine's processor and no GPU",
                   device->driver->name);
    return graph;
}

/* No GPU has a kernel for the first. Nor does its run ever wait for the host, which would have to
 * size later launches, or tell when to stop them. The graph is a copy, so all its nodes are live.
 */
static void refuse_on_gpu(const Graph *graph) {
    static const struct {
        Op op;
        const char *why;
    } refusals[] = {
        {OP_nms, "non-maximum suppression is not supported on a GPU"},
        {OP_count, "a size that depends on data is not supported on a GPU"},
        {OP_while,
         "a loop is not supported on a GPU, but for a short scan or map of a fixed length"},
    };
    for (int i = 0; i < COUNT_OF(refusals); i++) {
        FOR_EACH (node, graph->nodes) {
            if ((*node)->op != refusals[i].op)
                continue;
            Blame blame;
            blame_push(&blame, "layer", (*node)->layer);
            unsupported("%s; use --device cpu", refusals[i].why);
        }
    }
}

/* Equal kernels are compiled once. */
static int add_source(Builder *builder, const char *source) {
    Build *build = builder->build;
    int **index = (int **)map_slot(&builder->sources, source, strlen(source));
    if (!*index) {
        *index = arena_copy(builder->sources.arena, &build->sources.count, 1, sizeof(int));
        PUSH(builder->arena, build->sources, string_copy(builder->arena, source));
    }
    return **index;
}

/* The figures go to a kernel's first step. */
static void add_step(Builder *builder, Steps *steps, Step step, const char *schedule) {
    const Kernel *kernel = step.kernel;
    const Region *region = kernel->region;
    bool is_first = !steps->count || steps->items[steps->count - 1].kernel != kernel;
    double repeats = !is_first || region->is_rare  ? 0
                     : region->kind == REGION_LOOP ? (double)expr_hint(region->count)
                                                   : 1;
    if (region->is_rare)
        schedule = string_format(builder->arena, "%s, only for huge values", schedule);
    PUSH(builder->arena, *steps, step);
    Launch launch = {
        region->kind == REGION_PREPARE,          step.source, kernel->subject->layer,
        kernel_describe(builder->arena, kernel), schedule,    kernel_flops(kernel) * repeats,
        .bytes = kernel_bytes(kernel) * repeats};
    FOR_EACH (formula, kernel->formulas) {
        if ((*formula)->kind != FORMULA_PRODUCT)
            continue;
        launch.product_flops +=
            2 * repeats *
            kernel_trips(kernel, kernel->axes | (*formula)->variables | (*formula)->over);
        launch.multiplies = (*formula)->operands[0]->dtype;
        launch.has_short_sums = (*formula)->short_steps;
        if ((*formula)->code_bits) /* The product around it only scales its sums. */
            break;
    }
    PUSH(builder->arena, builder->build->launches, launch);
}

/* These return the knobs that bear on the kernel. */
static Setting add_cpu_step(Builder *builder, Arena *scratch, const Kernel *kernel,
                            const Setting *wanted, Steps *steps) {
    const CompileOptions *options = &builder->build->options;
    Plan *plan = builder->plan;
    ExprPool *pool = plan->lowered->pool;
    Schedule schedule = schedule_create(
        pool, options->device, kernel->region->parallel ? 1 : options->threads, kernel, wanted);
    const Function *function = cpu_function(scratch, pool, options->device, kernel, &schedule);
    int source = add_source(builder, print_function(scratch, function, options->device->dialect));
    add_step(builder, steps,
             (Step){kernel, schedule.tasks, schedule.task_cycles, source,
                    .first_symbol = function->first_symbol},
             schedule_describe(builder->arena, options->device, &schedule));
    plan->most_arguments = (int)max_int(plan->most_arguments, kernel->buffers.count);
    return schedule.knobs;
}

static Setting add_gpu_steps(Builder *builder, Arena *scratch, const Kernel *kernel,
                             const Setting *wanted, Steps *steps) {
    Arena *arena = builder->arena;
    const CompileOptions *options = &builder->build->options;
    ExprPool *pool = builder->plan->lowered->pool;
    Setting knobs = {0};
    GpuSchedule schedule = gpu_schedule_with(pool, options->device, kernel, wanted, &knobs);
    if (options->adjust_gpu_schedule)
        options->adjust_gpu_schedule(options->adjust_context, kernel, &schedule);
    GpuLaunches launches = gpu_launches(scratch, pool, options->device, kernel, &schedule);
    for (int i = 0; i < launches.count; i++) {
        GpuLaunch *launch = arena_copy(arena, &launches.items[i], 1, sizeof *launch);
        int source = add_source(builder, launch->source);
        launch->source = builder->build->sources.items[source];
        launch->about = string_copy(arena, launch->about);
        launch->buffers.items = arena_copy(arena, launch->buffers.items,
                                           (size_t)launch->buffers.count, sizeof(Buffer *));
        launch->symbols.items =
            arena_copy(arena, launch->symbols.items, (size_t)launch->symbols.count, sizeof(int));
        launch->large_indices.items = arena_copy(arena, launch->large_indices.items,
                                                 (size_t)launch->large_indices.count, sizeof(Expr));
        launch->wide_source = launch->wide_source ? string_copy(arena, launch->wide_source) : NULL;
        add_step(builder, steps, (Step){kernel, .source = source, .launch = launch}, launch->about);
    }
    return knobs;
}

static void add_host_call(Builder *builder, const Kernel *kernel, Steps *steps) {
    Build *build = builder->build;
    if (!build->options.ranks)
        unsupported("an exchange needs several ranks");
    add_step(builder, steps, (Step){kernel, .source = -1}, "among the ranks");
    builder->plan->most_arguments = (int)max_int(builder->plan->most_arguments, 2);
    if (kernel->kind == KERNEL_AWAIT)
        return;
    Tensor given = type_resolve(&kernel->subject->type, NULL);
    int64_t described[] = {given.dtype, given.shape[0], kernel->subject->at->exchange};
    build->exchanged_bytes += tensor_bytes(&given);
    build->exchanges_checksum =
        checksum_add(build->exchanges_checksum, described, sizeof described);
}

static void add_steps(Builder *builder, const Kernels *kernels, Steps *steps) {
    bool is_gpu = builder->build->options.device->gpu;
    FOR_EACH (kernel, *kernels) {
        if (is_host_call(*kernel)) {
            add_host_call(builder, *kernel, steps);
            continue;
        }
        Blame blame;
        blame_push(&blame, "layer", (*kernel)->subject->layer);
        Arena *scratch = arena_create(builder->arena);
        int first = builder->build->launches.count;
        /* What runs only once, or seldom, is not worth tuning. */
        const Region *region = (*kernel)->region;
        const char *key =
            region->kind == REGION_PREPARE || region->is_rare ? NULL : kernel_key(scratch, *kernel);
        const Setting *wanted = key ? chooser_setting(builder->chooser, *kernel, key) : NULL;
        Setting knobs =
            (is_gpu ? add_gpu_steps : add_cpu_step)(builder, scratch, *kernel, wanted, steps);
        if (key)
            chooser_record(builder->chooser, *kernel, key, &knobs, first);
        arena_free(scratch);
        blame_pop(&blame);
    }
}

/* Kept buffers come to lie in the order in which a run reads them, so that what a kernel
 * prefetches past the end of its weights is the next kernel's. Those of rare kernels come last. */
static void sort_buffers(Builder *builder, const Kernels *kernels, bool takes_rare, bool *seen) {
    Plan *plan = builder->plan;
    FOR_EACH (kernel, *kernels) {
        FOR_EACH (item, (*kernel)->buffers) {
            const Buffer *buffer = *item;
            if (seen[buffer->id] || buffer->kind == BUFFER_INPUT || buffer->kind == BUFFER_OUTPUT)
                continue;
            if (buffer->kept && (*kernel)->region->is_rare && !takes_rare)
                continue;
            seen[buffer->id] = true;
            Buffers *list = is_live(buffer)                 ? &plan->live
                            : buffer->kept                  ? &plan->kept
                            : buffer->kind == BUFFER_FROZEN ? &plan->transient
                            : buffer->kind == BUFFER_STATE  ? &plan->state
                                                            : &plan->working;
            PUSH(builder->arena, *list, buffer);
        }
    }
}

static int64_t example_bytes(Arena *scratch, const Buffers *buffers, int threads) {
    return plan_layout(buffers, NULL, threads, NEW_ARRAY(scratch, Block, buffers->count));
}

Build *build_create(Arena *arena, const Graph *original, const CompileOptions *options) {
    Build *build = NEW(arena, Build);
    Plan *plan = NEW(arena, Plan);
    Graph *graph = note_device(own_copy(arena, original, options->sizes), options);
    if (options->device->gpu)
        refuse_on_gpu(graph);
    if (!options->writes_inputs)
        graph->input_updates.count = 0;
    graph = graph_with_draws(graph, options->mode, options->seed,
                             options->ranks ? ranks_own(options->ranks) : 0);
    graph = lower_integers(pass_recognize_quantization(graph), options->device);
    if (!options->trains)
        graph = pass_select_early(pass_recognize_attention(
            pass_fold_norms(graph_in_mode(graph, options->mode, options->seed))));
    graph = pass_check_caches(graph, options->device->gpu);
    if (options->autocast)
        graph = pass_autocast(graph, autocast_dtype(options->autocast));
    graph_limit_sizes(graph);
    *build =
        (Build){*options, graph, .prelude = print_prelude(arena, options->device), .plan = plan};
    build->options.sizes = NULL;
    build->options.is_cautious |= environment_value("TAPER_GPU_CAUTIOUS") != NULL;
    if (options->cache_directory)
        build->options.cache_directory = string_copy(arena, options->cache_directory);
    if (options->tuning_file)
        build->options.tuning_file = string_copy(arena, options->tuning_file);

    Arena *scratch = arena_create(arena);
    Builder builder = {arena, build, plan, chooser_create(arena, scratch, build, graph),
                       map_start(scratch)};
    int threads = options->device->gpu ? 1 : options->threads;
    plan->lowered =
        lower(graph, (Target){options->device, threads, options->trains, options->avoids_winograd,
                              builder.chooser->settings, options->autocast == AUTOCAST_TF32});
    add_steps(&builder, &plan->lowered->prepare, &plan->prepare);
    add_steps(&builder, &plan->lowered->run, &plan->run);
    bool *seen = NEW_ARRAY(scratch, bool, plan->lowered->buffers.count);
    sort_buffers(&builder, &plan->lowered->run, false, seen);
    sort_buffers(&builder, &plan->lowered->run, true, seen);
    sort_buffers(&builder, &plan->lowered->prepare, true, seen);
    build->weight_bytes = example_bytes(scratch, &plan->kept, 1);
    build->arena_bytes = example_bytes(scratch, &plan->working, options->threads);
    arena_free(scratch);
    return build;
}

Text build_whole_source(Arena *arena, const Build *build) {
    Text source = text_start(arena);
    text_add(&source, "%s", build->prelude);
    for (int i = 0; i < build->sources.count; i++)
        text_add(&source, "\n#define KERNEL kernel_%d\n%s\n#undef KERNEL\n", i,
                 build->sources.items[i]);
    return source;
}
