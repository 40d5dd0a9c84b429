/* Builds kernels, and the formula of each operator. */
#include "lower/fuse/fuser.h"

Kernel *kernel_create(Fuser *fuser, const Node *subject, Region *region, int position) {
    Kernel *kernel = NEW(fuser->arena, Kernel);
    *kernel = (Kernel){.region = region, .position = position, .subject = subject};
    PUSH(fuser->scratch, fuser->kernels, kernel);
    return kernel;
}

Expr kernel_add_variable(Fuser *fuser, Kernel *kernel, Expr extent, Variables *set) {
    ensure(kernel->variable_count < KERNEL_VARIABLES);
    int id = kernel->variable_count++;
    kernel->extents[id] = extent;
    *set |= expr_is(extent, 1) ? 0 : VARIABLE(id);
    return expr_variable(fuser->graph->pool, id, extent);
}

Formula **kernel_add_store(Fuser *fuser, Kernel *kernel, Place place, const Shape *index) {
    Store *store = NEW(fuser->arena, Store);
    store->access = (Access){place.buffer, .offset = place_offset(place, index)};
    PUSH(fuser->arena, kernel->stores, store);
    return &store->value;
}

Formula *formula_create(Fuser *fuser, Kernel *kernel, FormulaKind kind, DType dtype) {
    Formula *formula = NEW(fuser->arena, Formula);
    *formula = (Formula){.kind = kind, .dtype = dtype};
    PUSH(fuser->arena, kernel->formulas, formula);
    return formula;
}

Formula *formula_load(Fuser *fuser, const Request *wanted, Place place) {
    Formula *load = formula_create(fuser, wanted->kernel, FORMULA_LOAD, place.buffer->dtype);
    load->access = (Access){
        place.buffer, place_offset(place, &wanted->index), wanted->lookup_count, wanted->lookups,
        .border =
            wanted->border ? arena_copy(fuser->arena, wanted->border, 1, sizeof(Border)) : NULL};
    load->padded = wanted->padded;
    return load;
}

void request(Fuser *fuser, const Node *node, Request wanted) {
    ensure(wanted.index.rank == rank_of(node));
    PUSH(fuser->scratch, entry_of(fuser, node)->requests, wanted);
}

Op combining_op(int64_t combine) {
    static const Op ops[] = {[COMBINE_ADD] = OP_add,
                             [COMBINE_MUL] = OP_mul,
                             [COMBINE_MAX] = OP_maximum,
                             [COMBINE_MIN] = OP_minimum};
    ensure(combine >= COMBINE_ADD && combine <= COMBINE_MIN);
    return ops[combine];
}

static int add_site(Fuser *fuser, Kernel *kernel, const Node *node) {
    PUSH(fuser->arena, kernel->sites, (FaultSite){.layer = node->layer});
    return kernel->sites.count - 1;
}

/* A request for the formula's next operand, made in the same place as `outer`. */
static Request operand_of(Formula *formula, const Request *outer, Shape index) {
    return (Request){&formula->operands[formula->operand_count++], outer->kernel, index,
                     .loops = outer->loops};
}

void look_up(Fuser *fuser, const Node *node, int first, Request *wanted) {
    int count = node->input_count - first, picked = rank_of(node->inputs[first]);
    Formula **checks = NEW_ARRAY(fuser->arena, Formula *, count);
    Shape found = {0};
    for (int i = 0; i < count; i++) {
        Formula *check = checks[i] = formula_create(fuser, wanted->kernel, FORMULA_CHECK, I64);
        check->expr = extent_of(node->inputs[0], i);
        check->wraps = node->at->indexing.wraps;
        check->site = add_site(fuser, wanted->kernel, node);
        check->hoisted = true;
        request(fuser, node->inputs[first + i],
                operand_of(check, wanted, shape_part(&wanted->index, 0, picked)));
        shape_push(&found, expr_variable(fuser->graph->pool, VARIABLE_LOOKUP + i, check->expr));
    }
    wanted->index = shape_join(found, shape_part(&wanted->index, picked, wanted->index.rank));
    wanted->must_load = true;
    wanted->lookup_count = count;
    wanted->lookups = checks;
}

/* As an index into one element, true is out of range. */
void check_assertion(Fuser *fuser, const Assertion *assertion) {
    const Node *node = assertion->violated;
    Place unread = {.buffer = buffer_create(fuser, BUFFER_WORKING, &(Type){.dtype = I64})};
    Request wanted = fill_place(fuser, node, &node->type.shape, unread, fuser->run, at_node(node));
    Formula *check = *wanted.slot = formula_create(fuser, wanted.kernel, FORMULA_CHECK, I64);
    Formula *index = formula_create(fuser, wanted.kernel, FORMULA_APPLY, I64);
    index->op = OP_cast;
    check->operands[check->operand_count++] = index;
    check->expr = fixed(1);
    PUSH(fuser->arena, wanted.kernel->sites, (FaultSite){assertion->layer, assertion->message});
    request(fuser, node, operand_of(index, &wanted, wanted.index));
}

static Formula *expand_elementwise(Fuser *fuser, const Node *node, const Request *wanted) {
    Formula *formula = formula_create(fuser, wanted->kernel, FORMULA_APPLY, dtype_of(node));
    formula->op = node->op;
    if ((node->op == OP_div || node->op == OP_fmod) && !is_float(dtype_of(node)))
        formula->site = add_site(fuser, wanted->kernel, node);
    for (int i = 0; i < node->input_count; i++)
        request(fuser, node->inputs[i], operand_of(formula, wanted, wanted->index));
    return formula;
}

static Formula *expand_reduction(Fuser *fuser, const Node *node, const Request *wanted) {
    const Node *x = node->inputs[0];
    Formula *formula = formula_create(fuser, wanted->kernel, FORMULA_REDUCE, dtype_of(node));
    formula->op = node->op == OP_sum       ? OP_add
                  : node->op == OP_product ? OP_mul
                  : node->op == OP_max     ? OP_maximum
                                           : OP_minimum;
    Request element = operand_of(formula, wanted, wanted->index);
    int order[MAX_RANK];
    order_by_strides(rank_of(x), traits_of(fuser->analysis, x)->strides, order);
    for (int i = 0; i < rank_of(x); i++)
        if (node->at->axes & AXIS(order[i]))
            element.index.dim[order[i]] =
                kernel_add_variable(fuser, wanted->kernel, extent_of(x, order[i]), &formula->over);
    element.loops |= index_variables(&element.index) & formula->over;
    request(fuser, x, element);
    return formula;
}

/* An RNN's state is rounded to 16 bits as it is loaded, which saves a launch at each step. */
static const Node *round_when_loaded(Fuser *fuser, const Node *a, Request *wanted) {
    const Entry *entry = entry_of(fuser, a);
    if (!fuser->device->has_slow_launches || a->op != OP_cast || !is_half(dtype_of(a)) ||
        dtype_of(a->inputs[0]) != F32 || entry->chain || entry->region->kind != REGION_LOOP)
        return a;
    Formula *rounded = formula_create(fuser, wanted->kernel, FORMULA_APPLY, dtype_of(a));
    rounded->op = OP_cast;
    rounded->operand_count = 1;
    *wanted->slot = rounded;
    wanted->slot = &rounded->operands[0];
    return a->inputs[0];
}

static Formula *expand_contraction(Fuser *fuser, const Node *node, const Request *wanted) {
    const Node *a = node->inputs[0];
    Chain *chain = entry_of(fuser, node)->chain;
    int last = rank_of(node) - 1;
    for (int axis = last + chain->depth.rank; axis < rank_of(a); axis++)
        shape_push(&chain->depth,
                   kernel_add_variable(fuser, wanted->kernel, extent_of(a, axis), &chain->over));
    Formula *product = formula_create(fuser, wanted->kernel, FORMULA_PRODUCT, dtype_of(node));
    product->op = OP_add;
    product->over = chain->over;
    product->short_steps = (int)node->at->contract.short_steps;
    product->takes_tf32 = fuser->takes_tf32 && dtype_of(node) == F32 && !node->keeps_dtype;
    Request left =
        operand_of(product, wanted, shape_join(shape_part(&wanted->index, 0, last), chain->depth));
    Shape batch = shape_part(&wanted->index, 0, (int)node->at->contract.batch_axes);
    Expr column = wanted->index.dim[last], width = fixed(node->at->contract.width);
    if (width.constant) {
        shape_push(&batch, expr_div(column, width));
        column = expr_mod(column, width);
    }
    Request right =
        operand_of(product, wanted, shape_join(shape_join(batch, chain->depth), SHAPE(column)));
    left.must_load = right.must_load = true;
    right.padded = width.constant;
    a = round_when_loaded(fuser, a, &left);
    request(fuser, a, left);
    request(fuser, node->inputs[1], right);
    return product;
}

static Formula *formula_of_index(Fuser *fuser, Kernel *kernel, Expr index) {
    Formula *formula = formula_create(fuser, kernel, FORMULA_INDEX, I64);
    formula->expr = index;
    return formula;
}

/* A concatenation of two equal pieces, which are both read. */
static Formula *expand_halves(Fuser *fuser, const Node *node, const Request *wanted) {
    int axis = (int)node->at->axis;
    Expr half = extent_of(node->inputs[0], axis), at = wanted->index.dim[axis];
    Formula *is_first = formula_create(fuser, wanted->kernel, FORMULA_APPLY, BOOL);
    is_first->op = OP_lt;
    is_first->operands[is_first->operand_count++] = formula_of_index(fuser, wanted->kernel, at);
    is_first->operands[is_first->operand_count++] = formula_of_index(fuser, wanted->kernel, half);
    Formula *choice = formula_create(fuser, wanted->kernel, FORMULA_APPLY, dtype_of(node));
    choice->op = OP_where;
    choice->operands[choice->operand_count++] = is_first;
    Shape index = wanted->index;
    index.dim[axis] = expr_mod(at, half);
    for (int i = 0; i < 2; i++)
        request(fuser, node->inputs[i], operand_of(choice, wanted, index));
    return choice;
}

static Formula *expand_leaf(Fuser *fuser, const Node *node, const Request *wanted) {
    FormulaKind kind = node->op == OP_constant ? FORMULA_CONSTANT : FORMULA_INDEX;
    Formula *formula = formula_create(fuser, wanted->kernel, kind, dtype_of(node));
    if (node->op == OP_constant)
        formula->constant = node->at->constant.value;
    else
        formula->expr = node->op == OP_iota ? wanted->index.dim[0] : node->at->extent;
    return formula;
}

void expand(Fuser *fuser, const Node *node, const Request *wanted) {
    Request passed = *wanted;
    if (is_view(node->op) || node->op == OP_pack) {
        passed.index = index_in_input(node, &wanted->index);
        request(fuser, node->inputs[0], passed);
    } else if (node->op == OP_gather) {
        look_up(fuser, node, 1, &passed);
        request(fuser, node->inputs[0], passed);
    } else if (is_elementwise(node->op)) {
        *wanted->slot = expand_elementwise(fuser, node, wanted);
    } else if (op_info[node->op].class == CLASS_REDUCTION) {
        *wanted->slot = expand_reduction(fuser, node, wanted);
    } else if (node->op == OP_concat) {
        *wanted->slot = expand_halves(fuser, node, wanted);
    } else if (node->op == OP_contract) {
        *wanted->slot = expand_contraction(fuser, node, wanted);
    } else if (node->op == OP_contract_groups) {
        *wanted->slot = expand_grouped(fuser, node, wanted);
    } else {
        ensure(node->op == OP_constant || node->op == OP_extent || node->op == OP_iota);
        *wanted->slot = expand_leaf(fuser, node, wanted);
    }
}
