/* Finds each contraction's epilogue. A chain grows for as long as only its own members read its
 * members, so its kernel can wait until the last of them. */
#include "lower/fuse/fuser.h"

#include <string.h>

/* The epilogue is written out for every element of a tile, so this bounds the code's size. */
enum { MOST_MEMBERS = 48 };
enum { MOST_SHARING = 3 };

static void join(Fuser *fuser, const Node *node, Chain *chain, Shape index) {
    Entry *entry = entry_of(fuser, node);
    entry->chain = chain;
    entry->chain_index = arena_copy(fuser->scratch, &index, 1, sizeof index);
    chain->members++;
    chain->last = node->id;
}

/* Where launches are slow, products such as those for Q, K and V share one unasked. */
static bool can_share_launch(const Fuser *fuser, const Node *head, const Node *node) {
    const Node *one = head->inputs[1], *other = node->inputs[1];
    return fuser->device->has_slow_launches && head->op == OP_contract && node->op == OP_contract &&
           head->keeps_dtype == node->keeps_dtype && dtype_of(one) == dtype_of(other) &&
           head->at->contract.batch_axes == node->at->contract.batch_axes &&
           head->at->contract.batch_inside == node->at->contract.batch_inside &&
           shape_same(&one->type.shape, &other->type.shape) &&
           memcmp(traits_of(fuser->analysis, one)->strides,
                  traits_of(fuser->analysis, other)->strides,
                  sizeof(int64_t) * (size_t)rank_of(one)) == 0;
}

static bool is_sibling(const Fuser *fuser, const Chain *chain, const Node *node) {
    const Node *head = chain ? chain->head : NULL;
    if (!head || !chain->open || head->inputs[0] != node->inputs[0] ||
        !shape_same(&head->type.shape, &node->type.shape) ||
        head->at->contract.width != node->at->contract.width)
        return false;
    return chain->contractions <= head->at->contract.siblings ||
           (chain->contractions < MOST_SHARING && can_share_launch(fuser, head, node));
}

/* The chain's kernel numbers its axes in the order in which the contraction is stored. */
static Chain *start_or_join(Fuser *fuser, const Node *node, Chain *latest) {
    Chain *chain = latest;
    if (!is_sibling(fuser, latest, node) ||
        entry_of(fuser, latest->head)->region != entry_of(fuser, node)->region) {
        chain = NEW(fuser->scratch, Chain);
        *chain = (Chain){.head = node, .open = true};
    }
    int order[MAX_RANK];
    contraction_order(node, order);
    Shape index = {.rank = rank_of(node)};
    for (int i = 0; i < index.rank; i++)
        index.dim[order[i]] = expr_variable(fuser->graph->pool, i, extent_of(node, order[i]));
    chain->contractions++;
    join(fuser, node, chain, index);
    return chain;
}

/* The input whose chain grew last, among those that `node` could join. */
static const Entry *leading_input(Fuser *fuser, const Node *node) {
    const Entry *best = NULL;
    for (int i = 0; i < node->input_count; i++) {
        const Entry *input = entry_of(fuser, node->inputs[i]);
        if (input->chain && input->chain->open && input->chain->members < MOST_MEMBERS &&
            input->region == entry_of(fuser, node)->region &&
            (!best || input->chain->last > best->chain->last))
            best = input;
    }
    for (int i = 0; best && i < node->input_count; i++) {
        const Entry *input = entry_of(fuser, node->inputs[i]);
        if (input->chain == best->chain && !shape_same(input->chain_index, best->chain_index))
            return NULL;
    }
    return best;
}

static void try_to_join(Fuser *fuser, const Node *node) {
    bool renames = is_one_to_one(node->op) && !traits_of(fuser->analysis, node)->needs_division;
    if ((!renames && !is_elementwise(node->op)) || entry_of(fuser, node)->is_condition)
        return;
    const Entry *input = leading_input(fuser, node);
    if (input)
        join(fuser, node, input->chain,
             renames ? index_in_view(node, input->chain_index) : *input->chain_index);
}

void find_chains(Fuser *fuser) {
    Chain *latest = NULL;
    FOR_EACH (item, fuser->graph->nodes) {
        const Node *node = *item;
        if (!entry_of(fuser, node)->uses)
            continue;
        if (!is_contraction(node->op))
            try_to_join(fuser, node);
        for (int i = 0; i < node->input_count; i++) {
            Entry *input = node->inputs[i] ? entry_of(fuser, node->inputs[i]) : NULL;
            if (input && input->chain && input->chain != entry_of(fuser, node)->chain) {
                input->chain->open = false;
                input->escapes = true;
            }
        }
        if (is_contraction(node->op))
            latest = start_or_join(fuser, node, latest);
    }
}
