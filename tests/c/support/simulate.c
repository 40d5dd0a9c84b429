#include "support/simulate.h"

#include "base/integer.h"
#include "graph/interpret.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

typedef struct {
    Scalar value;
    int64_t time;
} Known;

typedef struct {
    Arena *arena;
    const Simulation *simulation;
    const Kernel *kernel;
    int64_t values[MAX_VARIABLES], extents[KERNEL_VARIABLES];
    int64_t point, time, scattered, changed[KERNEL_VARIABLES];
    Map known; /* by formula */
} Simulator;

static int64_t index_value(const Simulator *simulator, Expr e);

static int64_t atom_value(const Simulator *simulator, const Atom *atom) {
    if (atom->is_count && simulator->simulation->sizes[atom->id] < 0)
        reject("a kernel reads s%d before it is settled", atom->id);
    if (atom->kind == ATOM_SYMBOL)
        return simulator->simulation->sizes[atom->id];
    if (atom->kind == ATOM_VARIABLE)
        return simulator->values[atom->id];
    int64_t a = index_value(simulator, atom->a), b = index_value(simulator, atom->b);
    if (atom->kind == ATOM_SCALE)
        return (int64_t)((double)a * atom_factor(atom));
    if (atom->kind >= ATOM_MIN)
        return atom->kind == ATOM_MIN ? min_int(a, b) : max_int(a, b);
    return b <= 0 ? 0 : atom->kind == ATOM_DIV ? floor_div(a, b) : floor_mod(a, b);
}

static int64_t index_value(const Simulator *simulator, Expr e) {
    int64_t sum = e.constant;
    for (int i = 0, count = expr_term_count(e); i < count; i++) {
        const Term *term = expr_term(e, i);
        int64_t product = term->coefficient;
        for (int j = 0; j < term->degree; j++)
            product *= atom_value(simulator, term->factors[j]);
        sum += product;
    }
    return sum;
}

/* Puts the variables at their first values, or returns false if they have none. */
static bool first_point(Simulator *simulator, Variables variables) {
    for (; variables; variables &= variables - 1) {
        int id = __builtin_ctzll(variables);
        simulator->values[id] = 0;
        simulator->changed[id] = ++simulator->time;
        if (!simulator->extents[id])
            return false;
    }
    return true;
}

static bool next_point(Simulator *simulator, Variables variables) {
    while (variables) {
        int id = MAX_VARIABLES - 1 - __builtin_clzll(variables);
        simulator->changed[id] = ++simulator->time;
        if (++simulator->values[id] < simulator->extents[id])
            return true;
        simulator->values[id] = 0;
        variables &= ~VARIABLE(id);
    }
    return false;
}

static Touches *touches_at(const Simulator *simulator, const Buffer *buffer, int64_t offset) {
    const Memory *memory = &simulator->simulation->memories[buffer->id];
    if (offset < 0 || offset >= memory->count)
        reject("element %" PRId64 " is outside a buffer of %" PRId64, offset, memory->count);
    return &memory->touches[offset];
}

static void forbid_sharing(const Simulation *simulation, const Buffer *buffer, int launch,
                           int64_t offset) {
    if (launch >= simulation->shared_since && launch < simulation->own_since &&
        buffer->kind != BUFFER_LOCAL)
        reject("parallel iterations share element %" PRId64, offset);
}

static Scalar read_element(const Simulator *simulator, const Buffer *buffer, int64_t offset) {
    const Simulation *simulation = simulator->simulation;
    Touches *touches = touches_at(simulator, buffer, offset);
    if (!touches->written)
        reject("element %" PRId64 " is read, and nothing has written it", offset);
    if (touches->written == simulation->launch && simulator->kernel->kind != KERNEL_SCATTER)
        reject("a kernel reads element %" PRId64 ", which it also writes", offset);
    forbid_sharing(simulation, buffer, touches->written, offset);
    touches->point = touches->read == simulation->launch ? touches->point : simulator->point;
    touches->read = simulation->launch;
    return scalar_load(buffer->dtype, simulation->memories[buffer->id].data, offset);
}

static void write_element(const Simulator *simulator, const Buffer *buffer, int64_t offset,
                          Scalar value) {
    const Simulation *simulation = simulator->simulation;
    Touches *touches = touches_at(simulator, buffer, offset);
    if (buffer->kind == BUFFER_INPUT)
        reject("a kernel writes to an input");
    bool allowed = simulator->kernel->kind == KERNEL_SCATTER ||
                   (simulator->kernel->overwrites && touches->point == simulator->point);
    if (touches->read == simulation->launch && !allowed)
        reject("a kernel writes element %" PRId64 ", which it also reads", offset);
    forbid_sharing(simulation, buffer, touches->read, offset);
    touches->written = simulation->launch;
    scalar_store(buffer->dtype, simulation->memories[buffer->id].data, offset, value);
}

static Scalar formula_value(Simulator *simulator, const Formula *formula);

static int64_t offset_of(Simulator *simulator, const Access *access) {
    int64_t found[MAX_RANK];
    for (int i = 0; i < access->lookup_count; i++)
        found[i] = formula_value(simulator, access->lookups[i]).integer;
    for (int i = 0; i < access->lookup_count; i++)
        simulator->values[VARIABLE_LOOKUP + i] = found[i];
    return index_value(simulator, access->offset);
}

static Scalar operate(Op op, DType dtype, DType result, const Scalar *operands) {
    Scalar value;
    if (!evaluate_element(op, dtype, result, operands, &value))
        reject("integer division by zero");
    return value;
}

/* A scan gives the access to store each running value at. */
static Scalar reduce(Simulator *simulator, const Formula *formula, const Access *running) {
    DType dtype = formula->dtype, wide = is_float(dtype) ? F64 : I64;
    Scalar total = formula->op == OP_maximum ? scalar_lowest(dtype)
                   : formula->op == OP_minimum
                       ? scalar_highest(dtype)
                       : scalar_convert((Scalar){.integer = formula->op == OP_mul}, I64, dtype);
    for (bool more = first_point(simulator, formula->over); more;
         more = next_point(simulator, formula->over)) {
        Scalar term = formula_value(simulator, formula->operands[0]);
        if (formula->kind == FORMULA_PRODUCT) {
            Scalar factors[] = {term, formula_value(simulator, formula->operands[1])};
            for (int i = 0; i < 2; i++)
                factors[i] = scalar_convert(factors[i], formula->operands[i]->dtype, wide);
            term = operate(OP_mul, wide, wide, factors);
        }
        total = operate(formula->op, wide, wide, (Scalar[]){total, term});
        if (running)
            write_element(simulator, running->buffer, offset_of(simulator, running), total);
    }
    return scalar_convert(total, dtype, dtype);
}

/* The product's first operand stands for its softmax, and its third says how many keys count. */
static Scalar attend(Simulator *simulator, const Formula *product) {
    int key = __builtin_ctzll(product->over);
    int64_t end = formula_value(simulator, product->operands[2]).integer;
    double peak = -INFINITY, total = 0, sum = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (bool more = first_point(simulator, product->over);
             more && simulator->values[key] < end; more = next_point(simulator, product->over)) {
            double score = formula_value(simulator, product->operands[0]).real;
            peak = fmax(peak, score);
            double weight = pass ? exp(score - (peak == -INFINITY ? 0 : peak)) : 0;
            total += weight;
            sum += pass ? weight * formula_value(simulator, product->operands[1]).real : 0;
        }
    }
    bool is_empty = total == 0 && simulator->kernel->subject->at->attention.zero_empty;
    return scalar_convert((Scalar){.real = is_empty ? 0 : sum / total}, F64, product->dtype);
}

static Scalar check(const Simulator *simulator, const Formula *formula, int64_t index) {
    int64_t extent = index_value(simulator, formula->expr);
    if (index < (formula->wraps ? -extent : 0) || index >= extent)
        reject("index %" PRId64 " is out of range for a dimension of size %" PRId64, index, extent);
    return (Scalar){.integer = index < 0 ? index + extent : index};
}

static Scalar compute(Simulator *simulator, const Formula *formula) {
    Scalar operands[3] = {0};
    for (int i = 0; i < formula->operand_count && !is_reduction(formula); i++)
        operands[i] = formula_value(simulator, formula->operands[i]);
    switch (formula->kind) {
    case FORMULA_CONSTANT: return formula->constant;
    case FORMULA_INDEX: return (Scalar){.integer = index_value(simulator, formula->expr)};
    case FORMULA_LOAD:
        return read_element(simulator, formula->access.buffer,
                            offset_of(simulator, &formula->access));
    case FORMULA_APPLY:
        return operate(formula->op, formula->operands[formula->operand_count - 1]->dtype,
                       formula->dtype, operands);
    case FORMULA_CHECK: return check(simulator, formula, operands[0].integer);
    case FORMULA_REDUCE:
    case FORMULA_PRODUCT:
        return formula->operand_count == 3 ? attend(simulator, formula)
                                           : reduce(simulator, formula, NULL);
    }
    unreachable();
}

/* A value holds until one of its variables changes, or a scatter stores. */
static Scalar formula_value(Simulator *simulator, const Formula *formula) {
    void **slot = map_slot(&simulator->known, &formula, sizeof(Formula *));
    Known *known = *slot = *slot ? *slot : NEW(simulator->arena, Known);
    bool stale = known->time <= simulator->scattered;
    for (Variables left = formula->variables; left && !stale; left &= left - 1)
        stale = simulator->changed[__builtin_ctzll(left)] > known->time;
    if (stale) {
        known->value = compute(simulator, formula);
        known->time = ++simulator->time;
    }
    return known->value;
}

typedef struct {
    long double key; /* holds any int64 or double */
    int64_t place;
    bool descending;
} Keyed;

static int compare_keyed(const void *first, const void *second) {
    const Keyed *a = first, *b = second;
    int order = isnan(a->key) || isnan(b->key) ? (isnan(a->key) != 0) - (isnan(b->key) != 0)
                                               : (a->key > b->key) - (a->key < b->key);
    return order ? (a->descending ? -order : order) : (a->place > b->place) - (a->place < b->place);
}

static void sort_row(Simulator *simulator, const Store *store) {
    const Access *keys = &store->value->access;
    int64_t length = index_value(simulator, simulator->kernel->length);
    int64_t from = offset_of(simulator, keys), to = offset_of(simulator, &store->access);
    Keyed *row = NEW_ARRAY(simulator->arena, Keyed, length);
    for (int64_t i = 0; i < length; i++) {
        Scalar key = read_element(simulator, keys->buffer, from + i);
        row[i] = (Keyed){is_float(keys->buffer->dtype) ? key.real : (long double)key.integer, i,
                         simulator->kernel->descending};
    }
    qsort(row, (size_t)length, sizeof *row, compare_keyed);
    for (int64_t i = 0; i < length && i < simulator->kernel->wanted; i++)
        write_element(simulator, store->access.buffer, to + i, (Scalar){.integer = row[i].place});
}

static void do_store(Simulator *simulator, const Store *store) {
    if (simulator->kernel->kind == KERNEL_SORT) {
        sort_row(simulator, store);
    } else if (simulator->kernel->kind == KERNEL_SCAN) {
        reduce(simulator, store->value, &store->access);
    } else {
        ensure(store->value->dtype == store->access.buffer->dtype);
        Scalar value = formula_value(simulator, store->value);
        write_element(simulator, store->access.buffer, offset_of(simulator, &store->access), value);
        if (simulator->kernel->kind == KERNEL_SCATTER)
            simulator->scattered = simulator->time;
    }
}

/* Every value comes before any store, as in generated code. */
static void do_point(Simulator *simulator) {
    const Kernel *kernel = simulator->kernel;
    simulator->point++;
    for (int i = 0; i < kernel->stores.count && kernel->kind == KERNEL_MAP; i++)
        formula_value(simulator, kernel->stores.items[i]->value);
    FOR_EACH (store, kernel->stores)
        do_store(simulator, *store);
}

void simulate(Arena *arena, const Simulation *simulation, const Kernel *kernel) {
    Arena *scratch = arena_create(arena);
    Simulator simulator = {scratch, simulation, kernel, .known = map_start(scratch)};
    simulator.values[VARIABLE_ITERATION] = simulation->iteration;
    for (int id = 0; id < kernel->variable_count; id++)
        simulator.extents[id] = index_value(&simulator, kernel->extents[id]);
    for (bool more = first_point(&simulator, kernel->axes); more;
         more = next_point(&simulator, kernel->axes))
        do_point(&simulator);
    arena_free(scratch);
}
