/* The list of passes from a graph to source. */
#include "compile/plan.h"

#include "base/integer.h"
#include "graph/rewrite.h"
#include "lower/integers.h"
#include "lower/lower.h"
#include "passes/passes.h"

#include <string.h>

const char *const autocast_names[3] = {"off", "bf16", "fp16"};

typedef struct {
    Arena *arena;
    Build *build;
    Plan *plan;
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
    FOR_EACH (guard, graph->guards)
        own_string(&copies, &guard->layer);
    FOR_EACH (note, graph->notes) {
        own_string(&copies, &note->layer);
        own_string(&copies, &note->text);
    }
    return graph;
}

/* Equal kernels are compiled once. */
static int add_source(Builder *builder, const Kernel *kernel, const Schedule *schedule) {
    Build *build = builder->build;
    Arena *scratch = arena_create(builder->arena);
    const char *source = codegen_kernel(scratch, builder->plan->lowered->pool,
                                        build->options.device, kernel, schedule);
    int **index = (int **)map_slot(&builder->sources, source, strlen(source));
    if (!*index) {
        *index = arena_copy(builder->sources.arena, &build->sources.count, 1, sizeof(int));
        PUSH(builder->arena, build->sources, string_copy(builder->arena, source));
    }
    arena_free(scratch);
    return **index;
}

static void add_steps(Builder *builder, const Kernels *kernels, Steps *steps) {
    Arena *arena = builder->arena;
    const CompileOptions *options = &builder->build->options;
    FOR_EACH (item, *kernels) {
        const Kernel *kernel = *item;
        const Region *region = kernel->region;
        Blame blame;
        blame_push(&blame, "layer", kernel->subject->layer);
        Schedule schedule = schedule_create(builder->plan->lowered->pool, options->device,
                                            region->parallel ? 1 : options->threads, kernel, NULL);
        int source = add_source(builder, kernel, &schedule);
        double repeats = region->kind == REGION_LOOP ? (double)expr_hint(region->count) : 1;
        PUSH(arena, *steps, (Step){kernel, schedule.tasks, schedule.task_cycles, source});
        PUSH(arena, builder->build->launches,
             (Launch){region->kind == REGION_PREPARE, source, kernel->subject->layer,
                      kernel_describe(arena, kernel),
                      schedule_describe(arena, options->device, &schedule),
                      kernel_flops(kernel) * repeats, kernel_bytes(kernel) * repeats});
        builder->plan->most_arguments =
            (int)max_int(builder->plan->most_arguments, kernel->buffers.count);
        blame_pop(&blame);
    }
}

/* Kept buffers come to lie in the order in which a run reads them, so that what a kernel
 * prefetches past the end of its weights is the next kernel's. */
static void sort_buffers(Builder *builder, const Kernels *kernels, bool *seen) {
    Plan *plan = builder->plan;
    FOR_EACH (kernel, *kernels) {
        FOR_EACH (item, (*kernel)->buffers) {
            const Buffer *buffer = *item;
            if (seen[buffer->id] || buffer->kind == BUFFER_INPUT || buffer->kind == BUFFER_OUTPUT)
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
    const Graph *graph = own_copy(arena, original, options->sizes);
    graph = lower_integers(graph);
    if (!options->trains)
        graph = pass_recognize_attention(pass_fold_norms(pass_eval_mode(graph)));
    if (options->autocast)
        graph = pass_autocast(graph, autocast_dtype(options->autocast));
    *build = (Build){*options, graph, codegen_prelude(arena, options->device), .plan = plan};
    build->options.sizes = NULL;
    if (options->cache_directory)
        build->options.cache_directory = string_copy(arena, options->cache_directory);
    plan->lowered = lower(graph, (Target){options->device, options->threads, options->trains,
                                          options->avoids_winograd, NULL});

    Arena *scratch = arena_create(arena);
    Builder builder = {arena, build, plan, map_start(scratch)};
    add_steps(&builder, &plan->lowered->prepare, &plan->prepare);
    add_steps(&builder, &plan->lowered->run, &plan->run);
    bool *seen = NEW_ARRAY(scratch, bool, plan->lowered->buffers.count);
    sort_buffers(&builder, &plan->lowered->run, seen);
    sort_buffers(&builder, &plan->lowered->prepare, seen);
    build->weight_bytes = example_bytes(scratch, &plan->kept, 1);
    build->arena_bytes = example_bytes(scratch, &plan->working, options->threads);
    arena_free(scratch);
    return build;
}
