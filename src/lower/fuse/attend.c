/* The formulas of attention as one kernel. */
#include "lower/fuse/fuser.h"

#include <math.h>

/* The inputs of an `attend`. */
enum { QUERIES, KEYS, VALUES, MASK, ENDS, GRADIENT, STATISTICS, DELTAS };

typedef struct {
    Fuser *fuser;
    const Node *node;
    Kernel *kernel;
    DType dtype;
    Expr batch, group, head, query, key, column;
    Variables steps; /* the keys, or for the gradients of keys and values the queries */
} Attending;

static Formula *applied(const Attending *a, Op op, DType dtype, int count, Formula *first,
                        Formula *second) {
    Formula *formula = formula_create(a->fuser, a->kernel, FORMULA_APPLY, dtype);
    formula->op = op;
    formula->operand_count = count;
    formula->operands[0] = first;
    formula->operands[1] = second;
    return formula;
}

static Formula *real_number(const Attending *a, double value) {
    Formula *formula = formula_create(a->fuser, a->kernel, FORMULA_CONSTANT, a->dtype);
    formula->constant = scalar_convert((Scalar){.real = value}, F64, a->dtype);
    return formula;
}

static Formula *position(const Attending *a, Expr index) {
    Formula *formula = formula_create(a->fuser, a->kernel, FORMULA_INDEX, I64);
    formula->expr = index;
    return formula;
}

static Formula *kept_where(const Attending *a, Formula *condition, Formula *score) {
    Formula *kept = applied(a, OP_where, a->dtype, 3, condition, score);
    kept->operands[2] = real_number(a, -INFINITY);
    return kept;
}

/* Its operands are yet to be asked for. */
static Formula *product_over(const Attending *a, Variables over) {
    Formula *product = formula_create(a->fuser, a->kernel, FORMULA_PRODUCT, a->dtype);
    product->op = OP_add;
    product->operand_count = 2;
    product->over = over;
    product->takes_tf32 = a->fuser->takes_tf32 && a->fuser->device->fuses_attention &&
                          dtype_of(a->node->inputs[0]) == F32 && !a->node->keeps_dtype;
    return product;
}

/* Whether it only widens 16 bits, or codes, or scales those. */
static bool widens(const Node *x) {
    while (is_view(x->op))
        x = x->inputs[0];
    if (x->op == OP_mul)
        return x->inputs[0]->op == OP_cast && dtype_of(x->inputs[0]->inputs[0]) == I8;
    return x->op == OP_cast && (is_half(dtype_of(x->inputs[0])) || dtype_of(x->inputs[0]) == I8);
}

/* A narrow cache is widened as it is read, or else every run would widen all of it. */
static void load_widened(const Attending *a, const Node *x, Request wanted) {
    if (!widens(x)) {
        request(a->fuser, x, wanted);
    } else if (is_view(x->op)) {
        wanted.index = index_in_input(x, &wanted.index);
        load_widened(a, x->inputs[0], wanted);
    } else {
        Formula *formula = *wanted.slot =
            applied(a, x->op, dtype_of(x), x->input_count, NULL, NULL);
        for (int i = 0; i < x->input_count; i++) {
            wanted.slot = &formula->operands[i];
            load_widened(a, x->inputs[i], wanted);
        }
    }
}

static const Node *before_views(const Node *x, Request *wanted) {
    for (; is_view(x->op); x = x->inputs[0])
        wanted->index = index_in_input(x, &wanted->index);
    return x;
}

static bool scales_codes(const Node *x) {
    return x->op == OP_mul && dtype_of(x) == F32 && widens(x);
}

/* A GPU's loader widens 16 bits, or scales codes and perhaps rounds them to 16 bits, on their way
 * to shared memory. */
static void load_narrow(const Attending *a, const Node *x, Request wanted) {
    Request inner = wanted;
    const Node *source = before_views(x, &inner);
    if (source->op == OP_cast && is_half(dtype_of(source->inputs[0])) && dtype_of(x) == F32) {
        load_narrow(a, source->inputs[0], inner);
    } else if (source->op == OP_cast && is_half(dtype_of(x)) && scales_codes(source->inputs[0])) {
        *inner.slot = applied(a, OP_cast, dtype_of(x), 1, NULL, NULL);
        inner.slot = &(*inner.slot)->operands[0];
        load_narrow(a, source->inputs[0], inner);
    } else if (scales_codes(source)) {
        Formula *codes = applied(a, OP_cast, F32, 1, NULL, NULL);
        *inner.slot = applied(a, OP_mul, F32, 2, codes, NULL);
        inner.slot = &(*inner.slot)->operands[1];
        request(a->fuser, source->inputs[1], inner);
        inner.slot = &codes->operands[0];
        request(a->fuser, source->inputs[0]->inputs[0], inner);
    } else {
        request(a->fuser, x, wanted);
    }
}

static void ask_for(const Attending *a, int input, Formula **slot, Shape index) {
    Request wanted = {slot, a->kernel, index, .loops = index_variables(&index),
                      .must_load = input != MASK};
    if (input < MASK && !a->fuser->device->fuses_attention)
        load_widened(a, a->node->inputs[input], wanted);
    else if (input == KEYS || input == VALUES)
        load_narrow(a, a->node->inputs[input], wanted);
    else
        request(a->fuser, a->node->inputs[input], wanted);
}

static Shape of_query(const Attending *a, Expr last) {
    return SHAPE(a->batch, a->head, a->query, last);
}

static Shape of_key(const Attending *a, Expr last) {
    return SHAPE(a->batch, a->group, a->key, last);
}

static bool is_by_keys(const Node *node) {
    return node->at->attention.gives == GIVES_DK || node->at->attention.gives == GIVES_DV;
}

/* kernel.h tells their order. */
static void add_variables(Attending *a) {
    Fuser *fuser = a->fuser;
    Kernel *kernel = a->kernel;
    const Node *q = a->node->inputs[QUERIES], *k = a->node->inputs[KEYS];
    Expr heads = extent_of(q, 1), groups = extent_of(k, 1);
    Expr sharing = expr_same(heads, groups) ? fixed(1) : expr_div(heads, groups);
    bool on_gpu = fuser->device->fuses_attention, by_keys = is_by_keys(a->node);
    Expr width = extent_of(
        a->node->at->attention.gives == GIVES_STATISTICS ? a->node->inputs[VALUES] : a->node, 3);
    a->batch = kernel_add_variable(fuser, kernel, extent_of(q, 0), &kernel->axes);
    a->head = a->group = kernel_add_variable(fuser, kernel, on_gpu ? groups : heads, &kernel->axes);
    for (int turn = 0; turn < 2; turn++) {
        Variables *set = turn ? &a->steps : &kernel->axes;
        if (turn != by_keys) {
            a->key = kernel_add_variable(fuser, kernel, extent_of(k, 2), set);
        } else {
            a->query = kernel_add_variable(fuser, kernel, extent_of(q, 2), set);
            if (on_gpu)
                a->head = expr_add(expr_mul(a->group, sharing),
                                   kernel_add_variable(fuser, kernel, sharing, set));
            else
                a->group = expr_div(a->head, expr_div(heads, groups));
        }
        if (!turn)
            a->column = kernel_add_variable(fuser, kernel, width, set);
    }
}

/* Of a query's row of one input, and a key's of another. The kernel's rows come first. */
static Formula *product_of_rows(const Attending *a, int by_query, int by_key) {
    Variables over = 0;
    Expr depth =
        kernel_add_variable(a->fuser, a->kernel, extent_of(a->node->inputs[by_key], 3), &over);
    Formula *product = product_over(a, over);
    ask_for(a, by_query, &product->operands[is_by_keys(a->node)], of_query(a, depth));
    ask_for(a, by_key, &product->operands[!is_by_keys(a->node)], of_key(a, depth));
    return product;
}

static Formula *score_of(const Attending *a) {
    const Node *mask = input_of(a->node, MASK);
    Formula *score = product_of_rows(a, QUERIES, KEYS);
    score = applied(a, OP_mul, a->dtype, 2, score, real_number(a, a->node->at->attention.scale));
    if (mask) {
        bool adds = dtype_of(mask) != BOOL;
        score = adds ? applied(a, OP_add, a->dtype, 2, NULL, score) : kept_where(a, NULL, score);
        ask_for(a, MASK, &score->operands[0], of_query(a, a->key));
    }
    if (!a->node->at->attention.causal)
        return score;
    return kept_where(a, applied(a, OP_le, BOOL, 2, position(a, a->key), position(a, a->query)),
                      score);
}

/* x, and one of the query's statistics, or else its delta. */
static Formula *with_statistic(const Attending *a, Op op, Formula *x, int input, int which) {
    Formula *both = applied(a, op, a->dtype, 2, x, NULL);
    Shape row = SHAPE(a->batch, a->head, a->query);
    ask_for(a, input, &both->operands[1],
            input == DELTAS ? row : shape_with(&row, 0, fixed(which)));
    return both;
}

static Formula *weight_of(const Attending *a) {
    Formula *exponent = with_statistic(a, OP_sub, score_of(a), STATISTICS, 0);
    return with_statistic(a, OP_mul, applied(a, OP_exp, a->dtype, 1, exponent, NULL), STATISTICS,
                          1);
}

static Formula *weighed_sum(const Attending *a, Formula *weight, int input) {
    Formula *sum = product_over(a, a->steps);
    sum->operands[0] = weight;
    ask_for(a, input, &sum->operands[1], (is_by_keys(a->node) ? of_query : of_key)(a, a->column));
    return sum;
}

static Formula *result_of(const Attending *a) {
    int64_t gives = a->node->at->attention.gives;
    if (gives == GIVES_DV)
        return weighed_sum(a, weight_of(a), GRADIENT);
    if (gives == GIVES_DQ || gives == GIVES_DK) {
        Formula *weight = weight_of(a), *slope = product_of_rows(a, GRADIENT, VALUES);
        slope =
            applied(a, OP_mul, a->dtype, 2, weight, with_statistic(a, OP_sub, slope, DELTAS, 0));
        return applied(a, OP_mul, a->dtype, 2,
                       weighed_sum(a, slope, gives == GIVES_DQ ? KEYS : QUERIES),
                       real_number(a, a->node->at->attention.scale));
    }
    Formula *result = weighed_sum(a, score_of(a), VALUES);
    if (input_of(a->node, ENDS))
        ask_for(a, ENDS, &result->operands[result->operand_count++],
                SHAPE(a->batch, a->head, a->query));
    return result;
}

static void store_result(const Attending *a, const Node *stored, Formula *result) {
    Shape index = (is_by_keys(a->node) ? of_key : of_query)(a, a->column);
    *kernel_add_store(a->fuser, a->kernel, place_ensure(a->fuser, stored), &index) =
        stored == a->node ? result : applied(a, OP_cast, dtype_of(stored), 1, result, NULL);
}

/* The result goes to memory that nothing reads, unless its own node joins the kernel. */
static void store_statistics(const Attending *a, Formula *result) {
    Type type = {a->dtype, .shape = a->node->inputs[QUERIES]->type.shape};
    type.shape.dim[3] = extent_of(a->node->inputs[VALUES], 3);
    Place unread =
        place_whole(a->fuser, buffer_create(a->fuser, BUFFER_WORKING, &type), &type.shape, NULL);
    Shape index = of_query(a, a->column);
    *kernel_add_store(a->fuser, a->kernel, unread, &index) = result;
    for (int i = 0; i < 2; i++) {
        Formula *reduced = formula_create(a->fuser, a->kernel, FORMULA_REDUCE, a->dtype);
        *reduced = (Formula){FORMULA_REDUCE,        a->dtype,        i ? OP_add : OP_maximum, 1,
                             {result->operands[0]}, .over = a->steps};
        index = SHAPE(fixed(i), a->batch, a->head, a->query);
        *kernel_add_store(a->fuser, a->kernel, place_ensure(a->fuser, a->node), &index) = reduced;
    }
}

static bool attends_alike(const Node *a, const Node *b) {
    __typeof__(a->at->attention) x = a->at->attention, y = b->at->attention;
    bool alike = a->input_count == b->input_count && a->keeps_dtype == b->keeps_dtype &&
                 x.scale == y.scale && x.operands == y.operands && x.source_rate == y.source_rate &&
                 x.causal == y.causal && x.zero_empty == y.zero_empty;
    for (int i = 0; i < a->input_count && alike; i++)
        alike = a->inputs[i] == b->inputs[i];
    return alike;
}

/* The kernel of a later node that can give this one too: that of its statistics, or of dk for dv.
 */
static Kernel *find_partner(const Fuser *fuser, const Node *node, const Region *region) {
    int64_t gives = node->at->attention.gives;
    if (gives != GIVES_RESULT &&
        (gives != GIVES_DV || !expr_same(extent_of(node->inputs[KEYS], 3), extent_of(node, 3))))
        return NULL;
    FOR_EACH (item, fuser->kernels) {
        Kernel *kernel = *item;
        if (kernel->kind == KERNEL_ATTENTION && kernel->region == region &&
            kernel->subject->at->attention.gives ==
                (gives == GIVES_DV ? GIVES_DK : GIVES_STATISTICS) &&
            attends_alike(node, kernel->subject))
            return kernel;
    }
    return NULL;
}

/* The partner moves up to this node, whose inputs are its own. */
static void join(Attending *a, const Node *stored, Kernel *partner) {
    a->kernel = partner;
    partner->position = at_node(stored);
    Formula *first = partner->stores.items[0]->value;
    if (!is_by_keys(a->node)) {
        store_result(a, stored, first);
        partner->stores.items[0] = partner->stores.items[--partner->stores.count];
        return;
    }
    while (first->kind != FORMULA_PRODUCT)
        first = first->operands[0];
    store_result(a, stored, weighed_sum(a, first->operands[0]->operands[0], GRADIENT));
}

bool assemble_attention(Fuser *fuser, const Node *stored) {
    const Node *node = stored->op == OP_cast ? stored->inputs[0] : stored;
    Region *region = entry_of(fuser, stored)->region;
    if (node->op != OP_attend || entry_of(fuser, node)->region != region ||
        (node != stored && entry_of(fuser, node)->uses > 1))
        return false;
    Kernel *partner = find_partner(fuser, node, region), alike = {0};
    Attending a = {fuser, node,
                   partner ? &alike : kernel_create(fuser, node, region, at_node(stored)),
                   .dtype = dtype_of(node)};
    a.kernel->kind = KERNEL_ATTENTION;
    add_variables(&a);
    if (partner)
        join(&a, stored, partner);
    else if (node->at->attention.gives == GIVES_STATISTICS)
        store_statistics(&a, result_of(&a));
    else
        store_result(&a, stored, result_of(&a));
    return true;
}
