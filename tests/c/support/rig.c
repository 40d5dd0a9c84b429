#include "support/rig.h"

#include "base/integer.h"
#include "graph/counts.h"
#include "graph/signature.h"
#include "support/simulate.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct Rig {
    Arena *arena;
    const Build *build;
    const Program *program;
    Simulation simulation;
    int runs;
    /* Of the run in hand */
    Arena *scratch;
    int64_t *sizes;
};

static void unmap(void *argument) {
    const Pages *pages = argument;
    munmap(pages->start, pages->bytes);
}

void *guarded_bytes(Arena *arena, int64_t bytes, bool guard_end) {
    int64_t page = sysconf(_SC_PAGESIZE), guard = 16 * page, inside = ceil_div(bytes, page) * page;
    Pages *pages = NEW(arena, Pages);
    pages->bytes = (size_t)(inside + 2 * guard);
    pages->start = mmap(NULL, pages->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ensure(pages->start != MAP_FAILED);
    arena_defer(arena, unmap, pages);
    if (inside) /* QEMU refuses a length of zero */
        ensure(mprotect(pages->start + guard, (size_t)inside, PROT_READ | PROT_WRITE) == 0);
    memset(pages->start + guard, 0xff, (size_t)inside);
    return pages->start + guard + (guard_end ? inside - bytes : 0);
}

static Memory *memory_of(const Rig *rig, const Buffer *buffer) {
    return &rig->simulation.memories[buffer->id];
}

static bool is_settled(const Rig *rig, const Buffer *buffer) {
    FOR_EACH_COUNT (id, buffer->count)
        if (rig->sizes[id] == UNSETTLED)
            return false;
    return true;
}

/* A buffer has no elements until its counts are settled, and then only as many as they say. */
static void allocate(Rig *rig, Arena *arena, const Buffer *buffer, void *data) {
    Memory *memory = memory_of(rig, buffer);
    memory->count = is_settled(rig, buffer)
                        ? max_int(expr_evaluate(buffer->count, rig->simulation.sizes), 0)
                        : 0;
    int64_t bytes = memory->count * dtype_info[buffer->dtype].bytes;
    memory->data = data           ? data
                   : rig->program ? guarded_bytes(arena, bytes, rig->runs % 3 != 1)
                                  : arena_alloc(arena, (size_t)bytes, 1);
    memory->touches = NEW_ARRAY(arena, Touches, memory->count);
    for (int64_t i = 0; i < memory->count && (buffer->weight || buffer->kind == BUFFER_INPUT); i++)
        memory->touches[i].written = 1;
    if (buffer->weight)
        weight_read_into(arena, buffer->weight, memory->data);
}

/* The tasks go last first, since nothing may depend on their order. */
static void launch_compiled(Rig *rig, const Step *step) {
    const Plan *plan = rig->build->plan;
    const Routine *routine = rig->program->routine;
    const KernelCall *call = step->kernel->region->kind == REGION_PREPARE
                                 ? &routine->prepare.items[step - plan->prepare.items]
                                 : &routine->run.items[step - plan->run.items];
    BoundCall bound = bound_call_create(routine, call, rig->simulation.sizes);
    void **arguments = NEW_ARRAY(rig->arena, void *, step->kernel->buffers.count);
    for (int i = 0; i < step->kernel->buffers.count; i++)
        arguments[i] = memory_of(rig, step->kernel->buffers.items[i])->data;
    for (int64_t task = bound.tasks - 1; task >= 0; task--)
        bound.function(arguments, bound.sizes, rig->simulation.iteration, task, task + 1,
                       &bound.fault);
    fault_check(&bound.fault, call->sites.items);
}

static void settle(Rig *rig, const Kernel *kernel) {
    const Graph *graph = rig->build->graph;
    int id = symbol_of_count(kernel->subject);
    const Memory *value = memory_of(rig, kernel->buffers.items[kernel->buffers.count - 1]);
    signature_settle(graph, id, scalar_load(I64, value->data, 0).integer, rig->sizes);
    FOR_EACH (guard, graph->guards)
        signature_check(rig->scratch, graph, guard, rig->sizes);
    FOR_EACH (buffer, rig->build->plan->lowered->buffers)
        if (expr_next_count((*buffer)->count, id - 1) == id)
            allocate(rig, rig->scratch, *buffer, NULL);
}

static void launch(Rig *rig, const Step *step) {
    const Plan *plan = rig->build->plan;
    ptrdiff_t at = step->kernel->region->kind == REGION_PREPARE
                       ? step - plan->prepare.items
                       : plan->prepare.count + (step - plan->run.items);
    rig->simulation.launch++;
    Blame blame;
    blame_push(&blame, "kernel", rig->build->launches.items[at].summary);
    if (rig->program)
        launch_compiled(rig, step);
    else
        simulate(rig->arena, &rig->simulation, step->kernel);
    if (settles_count(step->kernel))
        settle(rig, step->kernel);
    blame_pop(&blame);
}

static void forget_local_buffers(const Rig *rig) {
    FOR_EACH (buffer, rig->build->plan->working) {
        const Memory *memory = memory_of(rig, *buffer);
        if ((*buffer)->kind == BUFFER_LOCAL)
            memset(memory->touches, 0, (size_t)memory->count * sizeof(Touches));
    }
}

static void run_loop(Rig *rig, const Region *loop, const Step *first, const Step *end) {
    Simulation *simulation = &rig->simulation;
    int64_t count = expr_evaluate(loop->count, simulation->sizes);
    simulation->shared_since = loop->parallel ? simulation->launch + 1 : 0;
    for (int64_t i = 0; i < count; i++) {
        simulation->iteration = loop->parallel ? count - 1 - i : i;
        simulation->own_since = loop->parallel ? simulation->launch + 1 : 0;
        forget_local_buffers(rig);
        for (const Step *step = first; step < end; step++)
            launch(rig, step);
    }
    simulation->iteration = simulation->shared_since = simulation->own_since = 0;
}

static bool is_set(const Rig *rig, const Buffer *buffer) {
    const Memory *flag = memory_of(rig, buffer);
    if (!rig->program && !flag->touches[0].written)
        reject("a branch comes before its condition");
    return flag->data[0] != 0;
}

static bool is_taken(const Rig *rig, const Region *region, const Region *outer) {
    return region == outer || (is_taken(rig, region->parent, outer) &&
                               (!region->flag || is_set(rig, region->flag) == region->expected));
}

/* One turn of the while `outer`, or with NULL all the steps. */
static void run_steps(Rig *rig, const Steps *steps, const Region *outer) {
    int last_end = outer ? outer->end : steps->count;
    for (int first = outer ? outer->first : 0, end = first + 1; first < last_end; first = end++) {
        const Region *region = steps->items[first].kernel->region;
        const Region *inner = while_around(region, outer);
        if (inner) {
            end = inner->end;
            while (is_taken(rig, inner, outer))
                run_steps(rig, steps, inner);
            continue;
        }
        while (region->kind == REGION_LOOP && end < last_end &&
               steps->items[end].kernel->region == region)
            end++;
        if (!is_taken(rig, region, outer))
            continue;
        if (region->kind == REGION_LOOP)
            run_loop(rig, region, &steps->items[first], &steps->items[end]);
        else
            launch(rig, &steps->items[first]);
    }
}

void rig_reset(Rig *rig) {
    FOR_EACH (buffer, rig->build->plan->state)
        allocate(rig, rig->arena, *buffer, NULL);
    FOR_EACH (buffer, rig->build->plan->live)
        allocate(rig, rig->arena, *buffer, NULL);
}

Rig *rig_create(Arena *arena, const Build *build, const Program *program) {
    const Lowered *lowered = build->plan->lowered;
    Rig *rig = NEW(arena, Rig);
    *rig = (Rig){arena, build, program,
                 .simulation = {NEW_ARRAY(arena, Memory, lowered->buffers.count), .launch = 1}};
    FOR_EACH (buffer, lowered->buffers)
        if ((*buffer)->kind == BUFFER_FROZEN)
            allocate(rig, arena, *buffer, NULL);
    run_steps(rig, &build->plan->prepare, NULL);
    rig_reset(rig);
    return rig;
}

void rig_run(Rig *rig, const int64_t *sizes, const Tensor *inputs, Tensor *outputs) {
    const Plan *plan = rig->build->plan;
    const Graph *graph = rig->build->graph;
    Arena *scratch = rig->scratch = arena_create(rig->arena);
    rig->simulation.sizes = rig->sizes =
        arena_copy(scratch, sizes, (size_t)graph->symbols.count, sizeof *sizes);
    FOR_EACH (item, plan->lowered->buffers) {
        const Buffer *buffer = *item;
        if (buffer->kind == BUFFER_INPUT || buffer->kind == BUFFER_OUTPUT)
            allocate(rig, scratch, buffer,
                     expr_has_count(buffer->count)
                         ? NULL
                         : (buffer->kind == BUFFER_INPUT ? inputs : outputs)[buffer->port].data);
    }
    FOR_EACH (buffer, plan->working)
        allocate(rig, scratch, *buffer, NULL);
    run_steps(rig, &plan->run, NULL);
    FOR_EACH (buffer, plan->lowered->buffers) {
        const Memory *memory = memory_of(rig, *buffer);
        for (int64_t i = 0; (*buffer)->kind == BUFFER_OUTPUT && i < memory->count; i++)
            if (!rig->program && !memory->touches[i].written)
                reject("element %d of output %d is never written", (int)i, (*buffer)->port);
        if ((*buffer)->kind == BUFFER_OUTPUT && expr_has_count((*buffer)->count) && memory->count)
            memcpy(outputs[(*buffer)->port].data, memory->data,
                   (size_t)(memory->count * dtype_info[(*buffer)->dtype].bytes));
    }
    for (int i = 0; i < graph->outputs.count; i++)
        type_settle(&graph->outputs.items[i].node->type, rig->sizes, &outputs[i]);
    arena_free(scratch);
    rig->runs++;
}
