/* The memory of a loop's carries, and the order of its kernels. */
#include "lower/fuse/fuser.h"

static void copy_place(Fuser *fuser, const Node *node, Place from, Place to, Region *region,
                       int position) {
    Request copy = fill_place(fuser, node, &node->type.shape, to, region, position);
    *copy.slot = formula_load(fuser, &copy, from);
}

/* A next value waits beside its carry until the turn ends, since the body, or another carry, may
 * still read the old one. */
static void place_pair(Fuser *fuser, const Node *loop, const Node *carry, const Node *next) {
    Region *body = entry_of(fuser, carry)->region;
    Place own = entry_of(fuser, carry)->place, waiting = own;
    deliver(fuser, carry->inputs[0], (Place){own.buffer, own.offset, true}, body->parent,
            before_node(carry));
    if (scatters_in_place(fuser, carry, next, body)) {
        entry_of(fuser, next)->place = own;
        return;
    }
    if (next != carry && entry_of(fuser, carry)->uses > 1) {
        waiting.buffer = buffer_create(fuser, BUFFER_WORKING, &carry->type);
        copy_place(fuser, carry, waiting, own, body, at_node(loop));
    }
    deliver(fuser, next, waiting, body, before_node(loop));
}

void place_carries(Fuser *fuser) {
    FOR_EACH (node, fuser->graph->nodes)
        if (entry_of(fuser, *node)->uses && (*node)->op == OP_carry)
            place_ensure(fuser, *node);
    FOR_EACH (item, fuser->graph->nodes) {
        const Node *loop = *item;
        if (!entry_of(fuser, loop)->uses || loop->op != OP_while)
            continue;
        const Entry *head = entry_of(fuser, loop->inputs[0]);
        head->region->flag = head->place.buffer;
        for (int i = 0; i < loop->input_count; i += 2)
            place_pair(fuser, loop, loop->inputs[i], loop->inputs[i + 1]);
    }
}

void assemble_final(Fuser *fuser, const Node *final) {
    Entry *entry = entry_of(fuser, final);
    Place carried = entry_of(fuser, final->inputs[1])->place;
    if (entry->place.buffer)
        copy_place(fuser, final, carried, entry->place, entry->region, at_node(final));
    else
        entry->place = carried;
}

static bool is_inside(const Kernel *kernel, const Region *loop) {
    const Region *region = kernel->region;
    while (region->depth > loop->depth)
        region = region->parent;
    return region == loop;
}

static void locate(const Kernels *kernels, Region *loop) {
    loop->first = loop->end = 0;
    for (int i = 0; i < kernels->count; i++) {
        if (!is_inside(kernels->items[i], loop))
            continue;
        loop->first = loop->end ? loop->first : i;
        loop->end = i + 1;
    }
}

/* Such a kernel reads nothing of the loop's: it makes a first value, or what others need too. */
void gather_whiles(Fuser *fuser) {
    Kernels *all = &fuser->lowered->run;
    FOR_EACH (item, fuser->whiles) {
        Region *loop = *item;
        locate(all, loop);
        Kernels own = {0};
        int next = loop->first;
        for (int i = loop->first; i < loop->end; i++) {
            if (is_inside(all->items[i], loop))
                PUSH(fuser->scratch, own, all->items[i]);
            else
                all->items[next++] = all->items[i];
        }
        FOR_EACH (kernel, own)
            all->items[next++] = *kernel;
    }
}

void locate_whiles(Fuser *fuser) {
    const Kernels *all = &fuser->lowered->run;
    FOR_EACH (loop, fuser->whiles) {
        locate(all, *loop);
        for (int i = (*loop)->first; i < (*loop)->end; i++)
            ensure(is_inside(all->items[i], *loop));
    }
}
