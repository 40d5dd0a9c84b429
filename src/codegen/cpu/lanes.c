#include "codegen/cpu/lanes.h"

#include "base/integer.h"

#include <math.h>

/* Costs are in scalar operations. */
static const double lane_by_lane = 1.5, fold_cost = 8;

typedef struct {
    ExprPool *pool;
    const Kernel *kernel;
    int lanes;
} Pricing;

/* An example's dynamic size is often far smaller than those that are run. */
static double likely_extent(const Pricing *pricing, int variable) {
    Expr extent = pricing->kernel->extents[variable];
    return (double)max_int(expr_hint(extent), min_int(expr_high(extent), pricing->lanes));
}

static double likely_trips(const Pricing *pricing, Variables variables) {
    double trips = 1;
    for (int id = 0; id < pricing->kernel->variable_count; id++)
        trips *= variables & VARIABLE(id) ? likely_extent(pricing, id) : 1;
    return trips;
}

static double vectors_per_element(const Pricing *pricing, int variable) {
    if (variable == NO_AXIS)
        return 1;
    double extent = fmax(likely_extent(pricing, variable), 1);
    return ceil(extent / pricing->lanes) / extent;
}

bool lanes_are_shuffled(Expr offset, int lanes, Expr *start, int64_t *picks) {
    Expr pattern = expr_part(offset, VARIABLE(VARIABLE_LANE)), values[MAX_VARIABLES] = {0};
    int64_t low = INT64_MAX, high = INT64_MIN;
    for (int lane = 0; lane < lanes; lane++) {
        values[VARIABLE_LANE] = fixed(lane);
        Expr pick = expr_substitute(pattern, VARIABLE(VARIABLE_LANE), values);
        if (!expr_is_fixed(pick))
            return false;
        picks[lane] = checked_add(pick.constant, offset.constant);
        low = min_int(low, picks[lane]);
        high = max_int(high, picks[lane]);
    }
    /* A round start lets neighbouring patterns share their load. */
    if (floor_div(low, lanes) == floor_div(high, lanes))
        low -= floor_mod(low, lanes);
    for (int lane = 0; lane < lanes; lane++)
        picks[lane] -= low;
    *start = expr_sub(offset, pattern);
    start->constant = low;
    return high - low < lanes;
}

static double access_cost(const Pricing *pricing, const Access *access, int variable, bool loads) {
    if (variable == NO_AXIS)
        return 1;
    for (int i = 0; i < access->lookup_count; i++)
        if (access->lookups[i]->variables & VARIABLE(variable))
            return lane_by_lane;
    Expr values[KERNEL_VARIABLES] = {0}, lanes = fixed(pricing->lanes), stride;
    Expr steps = expr_ceil_div(pricing->kernel->extents[variable], lanes);
    values[variable] = expr_add(expr_mul(expr_variable(pricing->pool, VARIABLE_STEP, steps), lanes),
                                expr_variable(pricing->pool, VARIABLE_LANE, lanes));
    Expr offset = expr_substitute(access->offset, VARIABLE(variable), values);
    bool whole =
        expr_stride(offset, VARIABLE_LANE, &stride) && (expr_is(stride, 0) || expr_is(stride, 1));
    int64_t picks[MAX_LANES];
    if (!whole && loads && access->buffer->dtype == F32 &&
        lanes_are_shuffled(offset, pricing->lanes, &stride, picks))
        return 2 * vectors_per_element(pricing, variable);
    return whole ? vectors_per_element(pricing, variable) : lane_by_lane;
}

static double formula_cost(const Pricing *pricing, const Formula *formula, int variable) {
    if (formula->kind == FORMULA_LOAD)
        return access_cost(pricing, &formula->access, variable, true);
    bool slow = is_function(formula);
    return formula->kind == FORMULA_CONSTANT
               ? 0
               : (slow ? 10 : 1) * vectors_per_element(pricing, variable);
}

/* For one result. */
static double reduction_cost(const Pricing *pricing, const Formula *reduction, int variable) {
    double step = vectors_per_element(pricing, variable);
    FOR_EACH (formula, pricing->kernel->formulas)
        if ((*formula)->variables & reduction->over)
            step += formula_cost(pricing, *formula, variable);
    bool folds = variable != NO_AXIS && (reduction->over & VARIABLE(variable));
    return step * likely_trips(pricing, reduction->over) + (folds ? fold_cost : 0);
}

static int cheapest_inside(const Pricing *pricing, const Formula *reduction) {
    int best = NO_AXIS;
    for (int id = 0; id < pricing->kernel->variable_count; id++)
        if ((reduction->over & VARIABLE(id)) &&
            reduction_cost(pricing, reduction, id) <= reduction_cost(pricing, reduction, best))
            best = id;
    return best;
}

int lanes_of_reduction(ExprPool *pool, const Device *device, const Kernel *kernel,
                       const Formula *reduction) {
    return cheapest_inside(&(Pricing){pool, kernel, device->lanes}, reduction);
}

/* For one element. Reductions of whole rows cost the same whichever axis is chosen. */
static double kernel_cost(const Pricing *pricing, int axis) {
    const Kernel *kernel = pricing->kernel;
    double cost = 0;
    FOR_EACH (store, kernel->stores)
        cost += access_cost(pricing, &(*store)->access, axis, false);
    FOR_EACH (item, kernel->formulas) {
        const Formula *formula = *item;
        if ((formula->variables & ~kernel->axes) ||
            (kernel->row_axes && !(formula->variables & ~kernel->row_axes)))
            continue;
        if (!is_reduction(formula))
            cost += formula_cost(pricing, formula, axis);
        else if (axis == NO_AXIS && kernel->kind == KERNEL_MAP)
            cost += reduction_cost(pricing, formula, cheapest_inside(pricing, formula));
        else
            cost += reduction_cost(pricing, formula, axis);
    }
    return cost;
}

int lanes_of_kernel(ExprPool *pool, const Device *device, const Kernel *kernel) {
    Pricing pricing = {pool, kernel, device->lanes};
    Variables candidates = kernel->axes & ~kernel->row_axes & ~kernel->ordered;
    int best = NO_AXIS;
    /* Even where the lanes gain nothing, the innermost loop is best left where it is. */
    for (int axis = 0; axis < kernel->variable_count && kernel->kind != KERNEL_SORT; axis++)
        if ((candidates & VARIABLE(axis)) &&
            kernel_cost(&pricing, axis) <= kernel_cost(&pricing, best))
            best = axis;
    return best;
}
