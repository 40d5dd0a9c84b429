#include "fuzz.h"

#include "base/environment.h"
#include "base/integer.h"
#include "graph/print.h"
#include "graph/signature.h"
#include "support/graph_verify.h"
#include "support/rig.h"
#include "support/support.h"

#include <string.h>

enum { MOST_ELEMENTS = 4000, MOST_TRIPS = 40000 };

typedef struct {
    Arena *arena;
    const Build *build;
    bool compiles;
    int64_t *sizes;
    Tensor *inputs;
    uint64_t random;
} Trial;

static double elements_at(const Shape *shape, const int64_t *sizes) {
    double count = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        count *= (double)max_int(expr_at_most(shape->dim[axis], sizes), 1);
    return count;
}

static bool is_small(const Trial *trial) {
    const Plan *plan = trial->build->plan;
    double trips = 0;
    FOR_EACH (node, trial->build->graph->nodes) /* A while may turn a million times. */
        if ((*node)->op == OP_while ||
            elements_at(&(*node)->type.shape, trial->sizes) > MOST_ELEMENTS)
            return false;
    FOR_EACH (buffer, plan->lowered->buffers)
        trips += (double)expr_at_most((*buffer)->count, trial->sizes);
    const Steps *lists[] = {&plan->prepare, &plan->run};
    for (int i = 0; i < COUNT_OF(lists); i++)
        FOR_EACH (step, *lists[i]) {
            const Kernel *kernel = step->kernel;
            double repeats = kernel->region->kind == REGION_LOOP
                                 ? (double)expr_at_most(kernel->region->count, trial->sizes)
                                 : 1;
            FOR_EACH (formula, kernel->formulas) {
                double own = repeats + 1;
                Variables all = kernel->axes | (*formula)->over | (*formula)->variables;
                for (int id = 0; id < KERNEL_VARIABLES; id++)
                    if (all & VARIABLE(id))
                        own *= (double)max_int(expr_at_most(kernel->extents[id], trial->sizes), 1);
                trips += own / 8;
            }
        }
    return trips <= MOST_TRIPS;
}

/* Integers may be indices, so some are out of range. */
static void fill(Tensor *tensor, uint64_t *random) {
    bool is_wild = random_int(random, 0, 3) == 0;
    for (int64_t i = 0; i < tensor_count(tensor); i++)
        tensor_set(tensor, i,
                   is_float(tensor->dtype)
                       ? random_real(random) * (is_wild ? 1e30 : 2)
                       : (double)random_int(random, is_wild ? -9 : 0, is_wild ? 9 : 1));
}

static Tensor guarded_tensor(Trial *trial, Tensor type) {
    if (!trial->compiles)
        return tensor_create(trial->arena, type.dtype, type.rank, type.shape);
    type.data = guarded_bytes(trial->arena, tensor_bytes(&type), random_int(&trial->random, 0, 2));
    return type;
}

static void run_kernels(void *argument) {
    Trial *trial = argument;
    const Graph *graph = trial->build->graph;
    Tensor *outputs = NEW_ARRAY(trial->arena, Tensor, graph->outputs.count + graph->updates.count);
    for (int i = 0; i < graph->outputs.count; i++) {
        Tensor type = type_resolve(&graph->outputs.items[i].node->type, trial->sizes);
        outputs[i] = guarded_tensor(trial, type);
    }
    const Program *program = trial->compiles ? program_create(trial->arena, trial->build) : NULL;
    rig_run(rig_create(trial->arena, trial->build, program), trial->sizes, trial->inputs, outputs);
}

static void try_sizes(void *argument) {
    Trial *trial = argument;
    Arena *arena = trial->arena;
    const Graph *graph = trial->build->graph;
    trial->inputs = NEW_ARRAY(arena, Tensor, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++)
        trial->inputs[i] = type_resolve(&graph->inputs.items[i].node->type, trial->sizes);
    signature_match(arena, graph, graph->inputs.count, trial->inputs, trial->sizes);
    if (!is_small(trial))
        return;
    for (Tensor *input = trial->inputs; input < trial->inputs + graph->inputs.count; input++) {
        *input = guarded_tensor(trial, *input);
        fill(input, &trial->random);
    }
    /* A run makes these checks too. Any other is of something that it trusts. */
    Error error;
    if (!accepts(run_kernels, trial, &error) && !strstr(error.message, "division by zero") &&
        !strstr(error.message, "is out of range for a dimension") &&
        !strstr(error.message, "the sizes must satisfy") &&
        !strstr(error.message, "the data gives a size") && !strstr(error.message, "damaged"))
        fail_with(ERROR_INTERNAL, "%s", error.message);
}

/* Most changes to a file leave its graph as it was. */
static bool was_exercised(uint64_t hash) {
    static uint64_t recent[1 << 20];
    uint64_t *slot = &recent[hash % COUNT_OF(recent)], before = *slot;
    *slot = hash;
    return before == hash;
}

void exercise(Arena *arena, const Graph *graph) {
    static const char *const targets[] = {"x86-64-v4-vnni", "x86-64-v3", "aarch64", "sm_80"};
    Text text = text_start(arena);
    graph_print(&text, graph);
    Trial trial = {arena, .random = hash_bytes(text.chars, text.length)};
    if (was_exercised(trial.random))
        return;
    graph_verify(arena, graph);
    const char *target = targets[random_int(&trial.random, 0, COUNT_OF(targets) - 1)];
    trial.compiles = environment_value("TAPER_FUZZ_COMPILES");
    Map untuned = map_start(arena);
    CompileOptions options = {.device = device_find(arena, NULL, trial.compiles ? NULL : target),
                              .threads = 2,
                              .autocast =
                                  random_int(&trial.random, 0, 7) ? AUTOCAST_OFF : AUTOCAST_BF16,
                              .settings = &untuned};
    trial.build = build_create(arena, graph, &options);
    for (int run = 0; !options.device->gpu && run < (graph->symbols.count ? 4 : 1); run++) {
        trial.sizes = NEW_ARRAY(arena, int64_t, graph->symbols.count);
        for (int i = 0; i < graph->symbols.count; i++) {
            const Symbol *symbol = &graph->symbols.items[i];
            trial.sizes[i] = run == 0   ? symbol->hint
                             : run == 1 ? symbol->low
                                        : random_int(&trial.random, 0, 12);
        }
        Error refusal;
        accepts(try_sizes, &trial, &refusal);
    }
}
