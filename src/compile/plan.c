#include "compile/plan.h"

#include "graph/counts.h"

static KernelCall call_of(Arena *arena, const Step *step) {
    const Kernel *kernel = step->kernel;
    KernelCall call = {step->source, step->tasks, step->task_cycles, .region = kernel->region};
    call.first_symbol = step->first_symbol;
    call.settles = settles_count(kernel) ? 1 + symbol_of_count(kernel->subject) : 0;
    for (int axis = 0; axis < kernel->variable_count; axis++) {
        Expr extent = kernel->extents[axis];
        if ((kernel->axes & VARIABLE(axis)) && !(expr_is_fixed(extent) && extent.constant))
            PUSH(arena, call.extents, extent);
    }
    FOR_EACH (buffer, kernel->buffers)
        PUSH(arena, call.buffers, *buffer);
    FOR_EACH (site, kernel->sites)
        PUSH(arena, call.sites, *site);
    return call;
}

const Routine *routine_of(Arena *arena, const Build *build, const CachedKernel *kernels) {
    const Plan *plan = build->plan;
    KernelFunction **functions = NEW_ARRAY(arena, KernelFunction *, build->sources.count);
    for (int i = 0; kernels && i < build->sources.count; i++)
        functions[i] = (KernelFunction *)kernels[i].function;
    Routine *routine = NEW(arena, Routine);
    *routine = (Routine){.functions = functions,
                         .signature = build->graph,
                         .kept = plan->kept,
                         .transient = plan->transient,
                         .state = plan->state,
                         .working = plan->working,
                         .live = plan->live,
                         .loans = plan->loans,
                         .buffer_count = plan->lowered->buffers.count,
                         .symbol_count = build->graph->symbols.count,
                         .most_arguments = plan->most_arguments};
    FOR_EACH (step, plan->prepare)
        PUSH(arena, routine->prepare, call_of(arena, step));
    FOR_EACH (step, plan->run)
        PUSH(arena, routine->run, call_of(arena, step));
    FOR_EACH (buffer, plan->lowered->buffers)
        if ((*buffer)->kind == BUFFER_INPUT || (*buffer)->kind == BUFFER_OUTPUT)
            PUSH(arena, routine->ports, *buffer);
    return routine;
}
