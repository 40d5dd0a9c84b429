/* Every loop is written as torch.while_loop, whose first carried value is its condition. */
#include "pt2/export/spell.h"

/* A body must not return its input, and each carried value must keep its strides. */
static Item *dense_copy(Listing *listing, Node *node) {
    enum { CONTIGUOUS_FORMAT = 1 };
    Arena *arena = listing->arena;
    Json *format = json_pair(arena, "as_memory_format", json_of_integer(arena, CONTIGUOUS_FORMAT));
    return CALL(node->type, "aten.clone.default", NODE("self", node),
                LITERAL("*memory_format", format));
}

static void mark(bool *needed, Items items) {
    FOR_EACH (item, items)
        needed[(*item)->id] = true;
}

/* The call reads what its body needs from before the head, or each turn would compute it again. */
static void read_from_outside(Listing *listing, Item *loop) {
    Arena *scratch = arena_create(listing->arena);
    bool *needed = NEW_ARRAY(scratch, bool, loop->id);
    mark(needed, loop->turn->nexts);
    for (int id = loop->id - 1; id >= 0; id--) {
        Item *item = listing->items.items[id];
        if (!needed[id])
            continue;
        if (id < loop->turn->carries.items[0]->id && !item->is_size) {
            PUSH(listing->arena, loop->reads, item);
            continue;
        }
        mark(needed, item->reads);
        if (item->branches[0])
            mark(needed, (Items){item->branches, 2, 2});
        if (item->turn)
            mark(needed, item->turn->nexts);
    }
    arena_free(scratch);
}

static Item *spell_while(Listing *listing, Node *node) {
    Arena *arena = listing->arena;
    Turn *turn = NEW(arena, Turn);
    for (int i = 0; i < node->input_count; i += 2) {
        Item *carry = spelled(listing, node->inputs[i]);
        Item *first = dense_copy(listing, node->inputs[i]->inputs[0]);
        Item *next = dense_copy(listing, node->inputs[i + 1]);
        PUSH(arena, turn->carries, carry);
        PUSH(arena, turn->firsts, first);
        PUSH(arena, turn->nexts, next);
    }
    turn->goes_on = spelled_copy(listing, node->inputs[0]);
    Item *loop = listing_call(listing, node->type, "higher_order.while_loop", 0, NULL);
    loop->turn = turn;
    FOR_EACH (first, turn->firsts)
        PUSH(arena, loop->reads, *first);
    read_from_outside(listing, loop);
    for (int i = 2; i < node->input_count; i += 2)
        listing_next_result(listing, loop, node->inputs[i]->type);
    return loop;
}

Item *spell_loop_node(Listing *listing, Node *node) {
    if (node->op == OP_carry)
        return listing_input(listing, "carried", node->type);
    if (node->op == OP_while)
        return spell_while(listing, node);
    Item *loop = spelled(listing, node->inputs[0]);
    for (int i = 0; i < loop->spares.count; i++)
        if (node->inputs[0]->inputs[2 * i + 2] == node->inputs[1])
            return loop->spares.items[i];
    return loop;
}
