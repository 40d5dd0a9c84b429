/* Decides for each node whether to store it or to compute it where it is used. */
#include "lower/fuse/fuser.h"

#include "base/integer.h"
#include "lower/decompose/decompose.h"
#include "lower/lower.h"

/* A norm reads its input three times: for the mean, the variance and the result. */
enum { MOST_COPIES = 3, MOST_CHEAP_COPIES = 8, MOST_FORMULAS = 200, MOST_REQUESTS = 64 };
enum { MOST_SOURCES = 2, MOST_STEPS_TO_SOURCES = 256 };

static bool is_cheap(const Node *node) {
    return is_elementwise(node->op) && op_info[node->op].class != CLASS_ACTIVATION &&
           (op_info[node->op].class != CLASS_FUNCTION || node->op == OP_rint) &&
           node->op != OP_div && node->op != OP_fmod && node->op != OP_pow;
}

/* Whether computing it again reads no more than loading it would. */
bool is_cheap_to_repeat(const Node *node) {
    if (!is_cheap(node))
        return false;
    int full = 0;
    for (int i = 0; i < node->input_count; i++)
        full += node->inputs[i]->op != OP_broadcast && (!i || node->inputs[i] != node->inputs[0]);
    return full <= 1;
}

typedef struct {
    const Node *items[MOST_SOURCES];
    int count, steps;
} Sources;

/* Finds what cheap operators make the node of. False if there is too much of either. */
static bool find_sources(const Node *node, Sources *sources) {
    if (node->op == OP_broadcast)
        return true;
    for (int i = 0; i < sources->count; i++)
        if (sources->items[i] == node)
            return true;
    if (!is_cheap(node)) {
        if (sources->count == MOST_SOURCES)
            return false;
        sources->items[sources->count++] = node;
        return true;
    }
    for (int i = 0; i < node->input_count; i++)
        if (++sources->steps > MOST_STEPS_TO_SOURCES || !find_sources(node->inputs[i], sources))
            return false;
    return true;
}

/* A tensor that outgrows the caches costs four passes over memory to make from two others, and one
 * for each user. Two kernels that each read those two take fewer. */
static bool is_cheaper_than_stored(const Fuser *fuser, const Node *node) {
    const Entry *entry = entry_of(fuser, node);
    const Kernel *first = entry->requests.items[0].kernel, *second = NULL;
    FOR_EACH (wanted, entry->requests) {
        if (wanted->kernel != first && second && wanted->kernel != second)
            return false;
        second = wanted->kernel != first ? wanted->kernel : second;
    }
    return expr_hint(shape_count(&node->type.shape)) > fuser->cached_elements &&
           find_sources(node, &(Sources){0});
}

static bool same_element(const Request *a, const Request *b) {
    return a->kernel == b->kernel && shape_same(&a->index, &b->index);
}

/* The first request for the same element as request `at`. */
static int first_alike(const Entry *entry, int at) {
    int first = 0;
    while (!same_element(&entry->requests.items[first], &entry->requests.items[at]))
        first++;
    return first;
}

Variables used_variables(const Request *wanted) {
    return index_variables(&wanted->index) & ALL_KERNEL_VARIABLES;
}

/* Whether no loop over these has another loop outside it. */
bool are_leading_axes(const Kernel *kernel, Variables variables) {
    Variables others = kernel->axes & ~variables;
    return !(variables & ~kernel->axes) && (!others || variables < (others & -others));
}

static bool can_reduce_inside(const Fuser *fuser, const Node *node, const Request *wanted) {
    const Kernel *kernel = wanted->kernel;
    Variables used = used_variables(wanted);
    if (kernel->kind != KERNEL_MAP || is_contraction(kernel->subject->op) ||
        kernel->subject->op == OP_pack || !are_leading_axes(kernel, used) ||
        kernel->variable_count + MOST_COPIES * rank_of(node) > KERNEL_VARIABLES)
        return false;
    return used == kernel->axes || (used && (!kernel->row_axes || kernel->row_axes == used ||
                                             can_lengthen_rows(fuser, kernel, used)));
}

/* The most buffers that it can come to need, if each operand that is still open is loaded. */
static int count_leaves(const Kernel *kernel) {
    int count = 2 * kernel->stores.count;
    FOR_EACH (formula, kernel->formulas)
        count += (*formula)->kind == FORMULA_CONSTANT
                     ? -1
                     : (int)max_int((*formula)->operand_count - 1, 0);
    return count;
}

bool can_compute_inside(const Fuser *fuser, const Node *node, const Request *wanted) {
    const Kernel *kernel = wanted->kernel;
    Variables used = used_variables(wanted);
    int most_buffers = fuser->device->most_buffers;
    double elements = (double)expr_hint(shape_count(&node->type.shape));
    if (wanted->must_load || kernel->region != entry_of(fuser, node)->region ||
        (kernel->formulas.count > MOST_FORMULAS && kernel->subject->op != OP_stack) ||
        (most_buffers && count_leaves(kernel) + node->input_count > most_buffers) ||
        kernel_trips(kernel, used) > most_repeats(fuser, node) * elements)
        return false;
    if (op_info[node->op].class == CLASS_REDUCTION)
        return can_reduce_inside(fuser, node, wanted);
    return !(wanted->loops & ~used) || are_leading_axes(kernel, used);
}

static bool should_inline(const Fuser *fuser, const Node *node) {
    const Entry *entry = entry_of(fuser, node);
    bool reduces = op_info[node->op].class == CLASS_REDUCTION;
    if (entry->place.buffer || node->op == OP_pack || entry->requests.count > MOST_REQUESTS)
        return false;
    int copies = 0;
    bool repeats =
        is_cheap_to_repeat(node) || (is_cheap(node) && is_cheaper_than_stored(fuser, node));
    int most = reduces || node->op == OP_gather ? 1 : repeats ? MOST_CHEAP_COPIES : MOST_COPIES;
    for (int i = 0; i < entry->requests.count; i++) {
        const Request *wanted = &entry->requests.items[i];
        copies += first_alike(entry, i) == i;
        if (copies > most || !can_compute_inside(fuser, node, wanted) ||
            (wanted->kernel != entry->requests.items[0].kernel &&
             (!repeats || saves_a_launch_if_stored(fuser, node))))
            return false;
    }
    return true;
}

static void inline_everywhere(Fuser *fuser, const Node *node) {
    const Entry *entry = entry_of(fuser, node);
    for (int i = 0; i < entry->requests.count; i++) {
        Request wanted = entry->requests.items[i];
        Variables used = used_variables(&wanted);
        bool hoisted = wanted.loops & ~used;
        int first = first_alike(entry, i);
        wanted.loops &= used;
        if (first == i || node->op == OP_gather) /* whose answer comes later, as a load */
            expand(fuser, node, &wanted);
        else
            *wanted.slot = *entry->requests.items[first].slot;
        if (node->op != OP_gather)
            (*wanted.slot)->hoisted |= hoisted;
        if (op_info[node->op].class == CLASS_REDUCTION && used != wanted.kernel->axes)
            wanted.kernel->row_axes = used;
    }
}

static void load_everywhere(Fuser *fuser, const Node *node, const Kernel *except) {
    const Entry *entry = entry_of(fuser, node);
    FOR_EACH (wanted, entry->requests)
        if (wanted->kernel != except)
            *wanted->slot = formula_load(fuser, wanted, entry->place);
}

/* The kernel that computes it anyway also stores it for the others. */
static void store_in_passing(Fuser *fuser, const Node *node, Request own) {
    Entry *entry = entry_of(fuser, node);
    own.slot = kernel_add_store(fuser, own.kernel, place_ensure(fuser, node), &own.index);
    load_everywhere(fuser, node, own.kernel);
    int kept = 0;
    FOR_EACH (wanted, entry->requests)
        if (wanted->kernel == own.kernel)
            entry->requests.items[kept++] = *wanted;
    entry->requests.count = kept;
    request(fuser, node, own);
    inline_everywhere(fuser, node);
}

static void store_and_load(Fuser *fuser, const Node *node) {
    Request wanted = fill_place(fuser, node, &node->type.shape, place_ensure(fuser, node),
                                entry_of(fuser, node)->region, at_node(node));
    expand(fuser, node, &wanted);
    load_everywhere(fuser, node, NULL);
}

static bool must_be_loaded(const Entry *entry) {
    FOR_EACH (wanted, entry->requests)
        if (wanted->must_load)
            return true;
    return false;
}

/* Each reshape that does not cancel multiplies the length of an index, until one is stored. */
static bool index_is_too_long(const Entry *entry) {
    enum { MOST_STEPS = 48 };
    bool too_long = count_index_steps(entry->place.offset) > MOST_STEPS;
    FOR_EACH (wanted, entry->requests) {
        int steps = 0;
        for (int axis = 0; axis < wanted->index.rank; axis++)
            steps += count_index_steps(wanted->index.dim[axis]);
        too_long |= steps > MOST_STEPS;
    }
    return too_long;
}

static int requests_from_chain(const Entry *entry) {
    int count = 0;
    FOR_EACH (wanted, entry->requests)
        count += wanted->kernel == entry->chain->kernel;
    return count;
}

/* Whether it is made from one narrower member alone, which is then the better one to store. */
static bool widens_a_member(const Fuser *fuser, const Node *node) {
    const Chain *chain = entry_of(fuser, node)->chain;
    for (const Node *x = node; is_cheap_to_repeat(x) || is_view(x->op);) {
        x = x->inputs[0];
        if (entry_of(fuser, x)->chain != chain)
            return false;
        if (dtype_info[dtype_of(x)].bytes < dtype_info[dtype_of(node)].bytes)
            return true;
    }
    return false;
}

/* A member that ends its chain leaves it if staying would only mean one more store. It never gets
 * a kernel of its own, which would run before the chain's. */
static bool stays_in_chain(const Fuser *fuser, const Node *node) {
    const Entry *entry = entry_of(fuser, node);
    if (is_contraction(node->op) || entry->place.buffer || requests_from_chain(entry))
        return true;
    if (is_view(node->op))
        return index_is_too_long(entry);
    bool stays = !is_cheap(node) || !should_inline(fuser, node);
    for (int i = 0; i < node->input_count && !widens_a_member(fuser, node); i++) {
        const Entry *input = entry_of(fuser, node->inputs[i]);
        stays |= input->chain == entry->chain && !input->escapes;
    }
    return stays;
}

static Kernel *chain_kernel(Fuser *fuser, Chain *chain, const Node *last) {
    if (chain->kernel)
        return chain->kernel;
    const Node *head = chain->head;
    Kernel *kernel = kernel_create(fuser, head, entry_of(fuser, head)->region, at_node(last));
    int order[MAX_RANK];
    contraction_order(head, order);
    for (int i = 0; i < rank_of(head); i++)
        kernel_add_variable(fuser, kernel, extent_of(head, order[i]), &kernel->axes);
    kernel->column = rank_of(head) - 1;
    kernel->panel_width = (int)head->at->contract.width;
    return chain->kernel = kernel;
}

static void compute_in_chain(Fuser *fuser, const Node *node) {
    Entry *entry = entry_of(fuser, node);
    Kernel *kernel = chain_kernel(fuser, entry->chain, node);
    const Shape *index = entry->chain_index;
    if (entry->place.buffer || requests_from_chain(entry) < entry->requests.count) {
        Formula **stored = kernel_add_store(fuser, kernel, place_ensure(fuser, node), index);
        request(fuser, node, (Request){stored, kernel, *index, .loops = index_variables(index)});
        load_everywhere(fuser, node, kernel);
    }
    Formula *formula = NULL;
    FOR_EACH (wanted, entry->requests) {
        if (wanted->kernel != kernel)
            continue;
        if (is_view(node->op)) { /* the round trip of the index need not simplify to its start */
            Request passed = *wanted;
            passed.index = *entry_of(fuser, node->inputs[0])->chain_index;
            request(fuser, node->inputs[0], passed);
        } else if (formula) {
            *wanted->slot = formula;
        } else {
            expand(fuser, node, wanted);
            formula = *wanted->slot;
        }
    }
}

static void see_through(Fuser *fuser, const Node *view) {
    Entry *entry = entry_of(fuser, view);
    if (entry->place.buffer) {
        Shape all = index_of_all(fuser->graph->pool, &view->inputs[0]->type.shape);
        Shape index = index_in_view(view, &all);
        Place place = entry->place;
        place.offset = place_offset(place, &index);
        deliver(fuser, view->inputs[0], place, entry->region, before_node(view));
    }
    FOR_EACH (wanted, entry->requests)
        expand(fuser, view, wanted);
}

static void place_leaf(Fuser *fuser, const Node *leaf) {
    BufferKind kind = leaf->op == OP_input              ? BUFFER_INPUT
                      : is_state(fuser->analysis, leaf) ? BUFFER_STATE
                                                        : BUFFER_FROZEN;
    Buffer *buffer = buffer_create(fuser, kind, &leaf->type);
    if (leaf->op == OP_input)
        buffer->port = (int)leaf->at->input.index;
    else
        buffer->weight = leaf->at->weight;
    entry_of(fuser, leaf)->place = place_whole(fuser, buffer, &leaf->type.shape, NULL);
}

static void fuse_node(Fuser *fuser, const Node *node) {
    const Entry *entry = entry_of(fuser, node);
    if (see_through_pad(fuser, node))
        return;
    if (is_choice_of_slices(fuser, node) && should_inline(fuser, node)) {
        inline_everywhere(fuser, node);
    } else if (node->op == OP_input || node->op == OP_weight || assemble(fuser, node)) {
        load_everywhere(fuser, node, NULL);
    } else if (entry->chain && stays_in_chain(fuser, node)) {
        compute_in_chain(fuser, node);
    } else if (node->op == OP_reshape &&
               (index_is_too_long(entry) || tells_rows_apart(fuser, node))) {
        store_and_load(fuser, node);
    } else if (is_view(node->op) && (!entry->place.buffer || is_one_to_one(node->op))) {
        see_through(fuser, node);
    } else if (!node->input_count && !must_be_loaded(entry)) {
        FOR_EACH (wanted, entry->requests)
            expand(fuser, node, wanted);
    } else if (node->input_count && should_inline(fuser, node)) {
        inline_everywhere(fuser, node);
    } else {
        const Request *own = request_of_each_row(fuser, node);
        if (own)
            store_in_passing(fuser, node, *own);
        else
            store_and_load(fuser, node);
    }
}

/* Unless it is made in place, an update waits in working memory until every reader of the old state
 * is done. */
static void place_update(Fuser *fuser, const Update *update, int end) {
    const Node *value = update->value;
    Place state = entry_of(fuser, update->target)->place;
    if (scatters_in_place(fuser, update->target, value, fuser->run)) {
        entry_of(fuser, value)->place = state;
        return;
    }
    Place waiting = place_whole(fuser, buffer_create(fuser, BUFFER_WORKING, &value->type),
                                &value->type.shape, NULL);
    deliver(fuser, value, waiting, fuser->run, end);
    Request copy =
        fill_place(fuser, value, &update->target->type.shape, state, fuser->run, end + 1);
    *copy.slot = formula_load(fuser, &copy, waiting);
    copy.kernel->copies_update = true;
}

static void place_ends(Fuser *fuser) {
    const Graph *graph = fuser->graph;
    int end = 2 * graph->nodes.count;
    FOR_EACH (node, graph->nodes)
        if (entry_of(fuser, *node)->uses && ((*node)->op == OP_input || (*node)->op == OP_weight))
            place_leaf(fuser, *node);
    place_carries(fuser);
    FOR_EACH (update, graph->updates)
        place_update(fuser, update, end);
    FOR_EACH (update, graph->input_updates)
        place_update(fuser, update, end);
    FOR_EACH (assertion, graph->assertions)
        check_assertion(fuser, assertion);
    FOR_EACH (symbol, graph->symbols)
        if (symbol->node && entry_of(fuser, symbol->node)->uses)
            settle_count(fuser, symbol->node);
    for (int i = 0; i < graph->outputs.count; i++) {
        const Node *node = graph->outputs.items[i].node;
        Buffer *buffer = buffer_create(fuser, BUFFER_OUTPUT, &node->type);
        buffer->port = i;
        deliver(fuser, node, place_whole(fuser, buffer, &node->type.shape, NULL), fuser->run, end);
    }
    FOR_EACH (item, fuser->branches) {
        Region *branch = *item;
        const Node *condition = branch->condition;
        Region *region = entry_of(fuser, condition)->region;
        branch->flag = buffer_create(fuser, BUFFER_WORKING, &condition->type);
        request(fuser, condition,
                fill_place(fuser, condition, &condition->type.shape,
                           (Place){.buffer = branch->flag},
                           region == fuser->prepare ? fuser->run : region, at_node(condition)));
    }
}

Lowered *lower(const Graph *original, Target target) {
    LayerSpans spans = {0};
    const Graph *graph = decompose(original, target, &spans);
    Arena *arena = graph->arena, *scratch = arena_create(arena);
    Fuser fuser = {arena,
                   scratch,
                   graph,
                   analysis_create(scratch, graph, graph),
                   NEW_ARRAY(scratch, Entry, graph->nodes.count),
                   .lowered = NEW(arena, Lowered),
                   target.device,
                   target.takes_tf32,
                   .splits_lines = target.device->has_core_caches &&
                                   target.device->lanes * sizeof(float) < CACHE_LINE_BYTES,
                   .cached_elements = target.device->has_core_caches
                                          ? target.device->l2_bytes / 4 * target.threads
                                          : INT64_MAX};
    fuser.lowered->pool = graph->pool;
    fuser.lowered->layers = spans;
    const int *uses = graph_count_uses(scratch, graph, NULL);
    for (int id = 0; id < graph->nodes.count; id++)
        fuser.entries[id].uses = uses[id];
    assign_regions(&fuser);
    find_chains(&fuser);
    place_ends(&fuser);
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        if (!fuser.entries[id].requests.count && !fuser.entries[id].place.buffer)
            continue;
        Blame blame;
        blame_push(&blame, "layer", graph->nodes.items[id]->layer);
        fuse_node(&fuser, graph->nodes.items[id]);
        blame_pop(&blame);
    }
    finish(&fuser, target);
    arena_free(scratch);
    return fuser.lowered;
}
