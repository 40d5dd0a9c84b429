/* Random expressions, each checked at every value of its symbols and variables. */
#include "support/support.h"

#include "base/integer.h"
#include "graph/expr.h"

#include <inttypes.h>

enum { SYMBOLS = 2, VARIABLES = 3, SAMPLES = 40, MOST_POINTS = 1500, LARGEST_VALUE = 1 << 20 };

/* Stands for the value where a divisor is zero. */
static const int64_t undefined = INT64_MIN;

typedef struct {
    int64_t symbols[SYMBOLS], variables[VARIABLES];
} Point;

/* An expression, with the values that plain arithmetic gives at each point. */
typedef struct {
    Expr expr;
    const char *source;
    int64_t *values;
    int degree;
} Sample;

typedef struct {
    Arena *arena;
    uint64_t seed, random;
    Text description;
    Expr extents[VARIABLES];
    LIST(Point) points;
    LIST(Sample) samples; /* the symbols, the variables, and then the rest */
} World;

static const char *show(Arena *arena, Expr e) {
    Text text = text_start(arena);
    expr_print(&text, e);
    return text.chars;
}

static int64_t python_div(int64_t a, int64_t b) {
    return b < 0 ? floor_div(-a, -b) : floor_div(a, b);
}

static int64_t value_at(Expr e, const Point *point);

static int64_t atom_at(const Atom *atom, const Point *point) {
    if (atom->kind <= ATOM_VARIABLE)
        return (atom->kind == ATOM_SYMBOL ? point->symbols : point->variables)[atom->id];
    int64_t a = value_at(atom->a, point), b = value_at(atom->b, point);
    if (atom->kind >= ATOM_MIN)
        return atom->kind == ATOM_MIN ? min_int(a, b) : max_int(a, b);
    return b <= 0 ? 0 : atom->kind == ATOM_DIV ? floor_div(a, b) : floor_mod(a, b);
}

static int64_t value_at(Expr e, const Point *point) {
    int64_t sum = e.constant;
    for (int i = 0; i < expr_term_count(e); i++) {
        int64_t product = expr_term(e, i)->coefficient;
        for (int j = 0; j < expr_term(e, i)->degree; j++)
            product *= atom_at(expr_term(e, i)->factors[j], point);
        sum += product;
    }
    return sum;
}

static void require_at(const World *world, bool holds, const char *claim, const Sample *sample,
                       Expr other, const Point *point) {
    if (holds)
        return;
    fail_with(ERROR_INTERNAL,
              "seed %" PRIu64 ", %s: %s\n  source %s\n  form   %s\n  other  %s\n  at s = (%" PRId64
              ", %" PRId64 "), i = (%" PRId64 ", %" PRId64 ", %" PRId64 ")",
              world->seed, world->description.chars, claim, sample->source,
              show(world->arena, sample->expr), show(world->arena, other), point->symbols[0],
              point->symbols[1], point->variables[0], point->variables[1], point->variables[2]);
}

static int64_t pick(World *world, int64_t low, int64_t high) {
    return random_int(&world->random, low, high);
}

static Sample sample_of(World *world, Expr e) {
    Sample sample = {e, show(world->arena, e),
                     NEW_ARRAY(world->arena, int64_t, world->points.count), !expr_is_fixed(e)};
    for (int p = 0; p < world->points.count; p++)
        sample.values[p] = value_at(e, &world->points.items[p]);
    return sample;
}

static Expr random_extent(World *world, const Expr *symbols) {
    Expr symbol = symbols[pick(world, 0, SYMBOLS - 1)];
    switch (pick(world, 0, 7)) {
    case 0:
    case 1: return symbol;
    case 2: return expr_plus(expr_times(symbol, pick(world, 1, 2)), pick(world, 0, 2));
    case 3: return expr_ceil_div(symbol, fixed(pick(world, 2, 3)));
    case 4: return expr_mul(symbols[0], symbols[1]);
    default: return fixed(pick(world, 1, 8));
    }
}

static void enumerate(World *world, Point point, int variable) {
    if (variable == VARIABLES) {
        PUSH(world->arena, world->points, point);
        return;
    }
    for (int64_t i = 0; i < value_at(world->extents[variable], &point); i++) {
        point.variables[variable] = i;
        enumerate(world, point, variable + 1);
    }
}

static void create_leaves(World *world) {
    ExprPool *pool = expr_pool_create(world->arena);
    Expr symbols[SYMBOLS];
    int64_t low[SYMBOLS], last[SYMBOLS];
    for (int i = 0; i < SYMBOLS; i++) {
        low[i] = pick(world, 0, 2);
        last[i] = low[i] + pick(world, 1, 4);
        int64_t high = pick(world, 0, 1) ? last[i] : INT64_MAX;
        symbols[i] = expr_symbol(pool, i, low[i], high, pick(world, low[i], last[i]));
        text_add(&world->description, "s%d in %" PRId64 "..%" PRId64 " ", i, low[i], high);
    }
    for (int i = 0; i < VARIABLES; i++) {
        world->extents[i] = random_extent(world, symbols);
        text_add(&world->description, "i%d < %s ", i, show(world->arena, world->extents[i]));
    }
    for (int64_t s0 = low[0]; s0 <= last[0]; s0++)
        for (int64_t s1 = low[1]; s1 <= last[1]; s1++)
            enumerate(world, (Point){.symbols = {s0, s1}}, 0);
    while (world->points.count > MOST_POINTS)
        world->points.items[pick(world, 0, MOST_POINTS - 1)] =
            world->points.items[--world->points.count];
    for (int i = 0; i < SYMBOLS + VARIABLES; i++) {
        Sample leaf = sample_of(
            world, i < SYMBOLS ? symbols[i]
                               : expr_variable(pool, i - SYMBOLS, world->extents[i - SYMBOLS]));
        PUSH(world->arena, world->samples, leaf);
    }
}

typedef enum { ADD, SUB, MUL, DIV, MOD, CEIL_DIV, MIN, MAX, OPERATION_COUNT } Operation;

static const struct {
    const char *name;
    Expr (*build)(Expr, Expr);
} operations[] = {{"add", expr_add}, {"sub", expr_sub}, {"mul", expr_mul},
                  {"div", expr_div}, {"mod", expr_mod}, {"ceil_div", expr_ceil_div},
                  {"min", expr_min}, {"max", expr_max}};

static int64_t compute(Operation operation, int64_t a, int64_t b) {
    if (a == undefined || b == undefined || (operation >= DIV && operation <= CEIL_DIV && !b))
        return undefined;
    switch (operation) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return python_div(a, b);
    case MOD: return a - python_div(a, b) * b;
    case CEIL_DIV: return -python_div(-a, b);
    case MIN: return min_int(a, b);
    default: return max_int(a, b);
    }
}

static Sample combine(World *world, Operation operation, Sample a, Sample b) {
    Sample result = {
        operations[operation].build(a.expr, b.expr),
        string_format(world->arena, "%s(%s, %s)", operations[operation].name, a.source, b.source),
        NEW_ARRAY(world->arena, int64_t, world->points.count),
        operation >= MUL && operation <= CEIL_DIV ? a.degree + b.degree
                                                  : (int)max_int(a.degree, b.degree)};
    for (int p = 0; p < world->points.count; p++)
        result.values[p] = compute(operation, a.values[p], b.values[p]);
    return result;
}

static Sample any_sample(World *world) {
    return world->samples.items[pick(world, 0, world->samples.count - 1)];
}

static Sample random_divisor(World *world) {
    static const int64_t usual[] = {1, 2, 2, 3, 4, 4, 6, 8, 12, 16, -1, -2, -3};
    Expr extent = world->extents[pick(world, 0, VARIABLES - 1)];
    switch (pick(world, 0, 7)) {
    case 0:
    case 1: return sample_of(world, extent);
    case 2: return sample_of(world, expr_times(extent, pick(world, 2, 4)));
    case 3: return sample_of(world, expr_mul(extent, world->extents[pick(world, 0, 2)]));
    case 4: {
        Sample any = any_sample(world);
        return expr_low(any.expr) >= 0 && expr_high(any.expr) > 0 ? any : sample_of(world, extent);
    }
    default: return sample_of(world, fixed(usual[pick(world, 0, COUNT_OF(usual) - 1)]));
    }
}

/* Leans toward what kernels compute: row-major offsets, taken apart and put together. */
static Sample random_sample(World *world) {
    Sample a = any_sample(world);
    int variable = (int)pick(world, 0, VARIABLES - 1);
    switch (pick(world, 0, 9)) {
    case 0:
    case 1:
        a = combine(world, MUL, a, sample_of(world, world->extents[variable]));
        return combine(world, ADD, a, world->samples.items[SYMBOLS + variable]);
    case 2:
        a = combine(world, MUL, a, sample_of(world, fixed(pick(world, -4, 8))));
        return combine(world, ADD, a, any_sample(world));
    case 3: {
        Sample divisor = random_divisor(world);
        Sample whole = combine(world, MUL, combine(world, DIV, a, divisor), divisor);
        whole = combine(world, ADD, whole, combine(world, MOD, a, divisor));
        return pick(world, 0, 1) ? whole : combine(world, MUL, whole, any_sample(world));
    }
    case 4:
    case 5:
    case 6: return combine(world, (Operation)pick(world, DIV, CEIL_DIV), a, random_divisor(world));
    default: {
        static const Operation rest[] = {ADD, SUB, MUL, MIN, MAX};
        Sample b =
            pick(world, 0, 2) ? any_sample(world) : sample_of(world, fixed(pick(world, -5, 9)));
        return combine(world, rest[pick(world, 0, COUNT_OF(rest) - 1)], a, b);
    }
    }
}

static void check_values(World *world, const Sample *sample) {
    Expr e = sample->expr, joined = expr_rejoin(e);
    Variables some = (Variables)pick(world, 1, 7);
    Expr part = expr_part(e, some);
    assert_false(expr_variables(expr_sub(e, part)) & some);
    for (int p = 0; p < world->points.count; p++) {
        const Point *point = &world->points.items[p];
        int64_t value = sample->values[p];
        if (value == undefined)
            continue;
        require_at(world, value_at(e, point) == value, "the value", sample, fixed(value), point);
        require_at(world, expr_low(e) <= value, "the low bound", sample, fixed(expr_low(e)), point);
        require_at(world, value <= expr_high(e), "the high bound", sample, fixed(expr_high(e)),
                   point);
        require_at(world, value_at(joined, point) == value, "rejoining", sample, joined, point);
        require_at(world, expr_variables(e) || expr_evaluate(e, point->symbols) == value,
                   "expr_evaluate", sample, fixed(value), point);
    }
    Point example = {.symbols = {expr_hint(world->samples.items[0].expr),
                                 expr_hint(world->samples.items[1].expr)}};
    require_at(world, expr_hint(e) == value_at(e, &example), "the hint", sample, e, &example);
}

/* Tries the tightest claim that is false. */
static void check_proof(World *world, const Sample *a, const Sample *b) {
    int worst = -1;
    for (int p = 0; p < world->points.count; p++)
        if (a->values[p] != undefined && b->values[p] != undefined &&
            (worst < 0 || a->values[p] - b->values[p] > a->values[worst] - b->values[worst]))
            worst = p;
    if (worst < 0)
        return;
    Expr bound = expr_plus(b->expr, a->values[worst] - b->values[worst] - 1);
    require_at(world, !expr_proves_le(a->expr, bound), "proved no greater", a, bound,
               &world->points.items[worst]);
}

static void check_stride(World *world, const Sample *sample, int variable) {
    Expr stride;
    if (!expr_stride(sample->expr, variable, &stride))
        return;
    assert_false(expr_variables(stride) >> variable & 1);
    FOR_EACH (point, world->points) {
        Point start = *point;
        start.variables[variable] = 0;
        int64_t moved = value_at(sample->expr, point) - value_at(sample->expr, &start);
        require_at(world, moved == value_at(stride, point) * point->variables[variable],
                   "the stride", sample, stride, point);
    }
}

static bool divides_by_zero(Expr e, const Point *point) {
    for (int i = 0; i < expr_term_count(e); i++)
        for (int j = 0; j < expr_term(e, i)->degree; j++) {
            const Atom *atom = expr_term(e, i)->factors[j];
            bool divides = atom->kind == ATOM_DIV || atom->kind == ATOM_MOD;
            if (atom->kind > ATOM_VARIABLE &&
                ((divides && value_at(atom->b, point) <= 0) || divides_by_zero(atom->a, point) ||
                 divides_by_zero(atom->b, point)))
                return true;
        }
    return false;
}

static bool has_variable_divisor(Expr e) {
    for (int i = 0; i < expr_term_count(e); i++)
        for (int j = 0; j < expr_term(e, i)->degree; j++) {
            const Atom *atom = expr_term(e, i)->factors[j];
            if (((atom->kind == ATOM_DIV || atom->kind == ATOM_MOD) && expr_variables(atom->b)) ||
                has_variable_divisor(atom->a) || has_variable_divisor(atom->b))
                return true;
        }
    return false;
}

static void check_substitution(World *world, const Sample *sample) {
    if (sample->degree > 2 || has_variable_divisor(sample->expr))
        return;
    Variables which = (Variables)pick(world, 1, 7);
    Expr values[VARIABLES];
    for (int i = 0; i < VARIABLES; i++) {
        Sample value = any_sample(world);
        values[i] = value.degree <= 2 ? value.expr : fixed(1);
    }
    Expr result = expr_substitute(sample->expr, which, values);
    FOR_EACH (point, world->points) {
        Point moved = *point;
        bool defined = true;
        for (int i = 0; i < VARIABLES; i++)
            if (which >> i & 1) {
                moved.variables[i] = value_at(values[i], point);
                defined &= !divides_by_zero(values[i], point);
            }
        require_at(world,
                   !defined || divides_by_zero(sample->expr, &moved) ||
                       value_at(result, point) == value_at(sample->expr, &moved),
                   "substitution", sample, result, point);
    }
}

static bool is_small(const World *world, const Sample *sample) {
    for (int p = 0; p < world->points.count; p++)
        if (sample->values[p] != undefined &&
            max_int(sample->values[p], -sample->values[p]) > LARGEST_VALUE)
            return false;
    return sample->degree <= 3 && expr_term_count(sample->expr) <= 6;
}

static void explore(void *argument) {
    World *world = argument;
    create_leaves(world);
    for (int i = 0; i < SAMPLES; i++) {
        Sample sample = random_sample(world);
        check_values(world, &sample);
        if (!is_small(world, &sample))
            continue;
        for (int j = 0; j < 3; j++) {
            Sample other = j ? any_sample(world) : random_divisor(world);
            check_proof(world, &sample, &other);
            check_proof(world, &other, &sample);
        }
        check_stride(world, &sample, (int)pick(world, 0, VARIABLES - 1));
        check_substitution(world, &sample);
        PUSH(world->arena, world->samples, sample);
    }
}

TEST(random_expressions_agree_with_arithmetic) {
    Seeds seeds = seeds_to_try(300);
    uint64_t refused = 0; /* as too complex, which products of many symbols may be */
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        World world = {.arena = arena_create(arena), .seed = seed, .random = seed};
        world.description = text_start(world.arena);
        Error error;
        if (!attempt(explore, &world, &error) && error.kind != ERROR_UNSUPPORTED)
            fail_msg("seed %" PRIu64 ": %s", seed, error.message);
        refused += error.kind == ERROR_UNSUPPORTED;
        arena_free(world.arena);
    }
    assert_in_range(refused, 0, 1 + (seeds.end - seeds.first) / 50);
}

/* Reshaping to any extents and back must leave no division, or kernels lose their strides. */
TEST(offsets_come_apart_and_rejoin) {
    for (uint64_t seed = 0; seed < 500; seed++) {
        uint64_t random = seed;
        ExprPool *pool = expr_pool_create(arena);
        Expr extents[4], index[4], offset = fixed(0), count = fixed(1);
        for (int i = 0; i < 4; i++) {
            extents[i] = fixed(random_int(&random, 1, 8));
            if (!random_int(&random, 0, 2))
                extents[i] = expr_mul(extents[i], expr_symbol(pool, i % 2, 1, INT64_MAX, 3));
            index[i] = expr_variable(pool, i, extents[i]);
            offset = expr_add(expr_mul(offset, extents[i]), index[i]);
            count = expr_mul(count, extents[i]);
        }
        Expr flat = expr_variable(pool, 4, count), stride = fixed(1), joined = fixed(0);
        for (int i = 3; i >= 0; i--) {
            assert_string_equal(show(arena, expr_mod(expr_div(offset, stride), extents[i])),
                                show(arena, index[i]));
            joined =
                expr_add(joined, expr_mul(expr_mod(expr_div(flat, stride), extents[i]), stride));
            stride = expr_mul(stride, extents[i]);
        }
        assert_string_equal(show(arena, expr_rejoin(joined)), show(arena, flat));
        assert_true(expr_proves_le(expr_plus(offset, 1), count));
    }
}

static void divide_by_zero(void *symbol) {
    expr_div(*(Expr *)symbol, fixed(0));
}

static void overflow(void *symbol) {
    expr_times(expr_times(*(Expr *)symbol, INT64_MAX / 2), 4);
}

static void square_for_ever(void *symbol) {
    for (Expr e = expr_plus(*(Expr *)symbol, 1);;)
        e = expr_mul(e, e);
}

TEST(impossible_expressions_are_refused) {
    Expr symbol = expr_symbol(expr_pool_create(arena), 0, 0, 9, 1);
    assert_fails(divide_by_zero, &symbol, ERROR_INVALID, "divided by zero");
    assert_fails(overflow, &symbol, ERROR_INVALID, "64 bits");
    assert_fails(square_for_ever, &symbol, ERROR_UNSUPPORTED, "too complex");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_expressions_agree_with_arithmetic),
        cmocka_unit_test(offsets_come_apart_and_rejoin),
        cmocka_unit_test(impossible_expressions_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
