/* Turns the calls that some results need into the schema's Graph, with a subgraph for each side of
 * a branch. */
#include "pt2/export/listing.h"

/* Which items a graph computes itself, and which tensors it must be given. */
typedef struct {
    bool *computes, *takes;
} Needs;

static Json *meta_of(Arena *arena, const Item *item) {
    const Shape *shape = &item->type.shape;
    bool learns = item->weight && item->weight->role == WEIGHT_PARAMETER && !item->weight->fixed;
    Json *meta = record_meta(arena, item->type.dtype, &(Geometry){0}, learns);
    for (int axis = 0; axis < shape->rank; axis++) {
        Shape inner = shape_part(shape, axis + 1, shape->rank);
        json_append(json_field(meta, "sizes"), size_record(arena, shape->dim[axis]));
        json_append(json_field(meta, "strides"), size_record(arena, shape_count(&inner)));
    }
    return meta;
}

void body_describe(Arena *arena, Json *body, const Item *item) {
    if (item->real)
        json_set(json_field(body, "sym_float_values"), item->name, item->real);
    else if (item->is_size)
        json_set(json_field(body, "sym_int_values"), item->name, size_record(arena, item->size));
    else if (!item->is_void)
        json_set(json_field(body, "tensor_values"), item->name, meta_of(arena, item));
}

static bool is_input(const Item *item) {
    return !item->call && !item->reads.count && !item->refusal;
}

static bool *no_items(const Listing *listing) {
    return NEW_ARRAY(listing->arena, bool, listing->items.count);
}

/* `outer` marks what the enclosing graphs compute. A size is cheap, and is computed again. */
static Needs find_needs(const Listing *listing, Items results, const bool *outer) {
    Needs needs = {no_items(listing), no_items(listing)};
    FOR_EACH (result, results)
        needs.computes[(*result)->id] = true;
    for (int id = listing->items.count - 1; id >= 0; id--) {
        const Item *item = listing->items.items[id];
        if (!needs.computes[id])
            continue;
        needs.takes[id] = is_input(item) || (outer && outer[id] && !item->is_size);
        needs.computes[id] = !needs.takes[id];
        for (int i = 0; needs.computes[id] && i < item->reads.count; i++)
            needs.computes[item->reads.items[i]->id] = true;
    }
    return needs;
}

static Json *empty_body(Arena *arena) {
    static const char *const lists[] = {"inputs", "outputs", "nodes"};
    static const char *const tables[] = {"tensor_values", "sym_int_values", "sym_bool_values"};
    Json *body = json_empty_object(arena);
    for (int i = 0; i < COUNT_OF(lists); i++) {
        json_set(body, lists[i], json_empty_array(arena));
        json_set(body, tables[i], json_empty_object(arena));
    }
    json_set(body, "sym_float_values", json_empty_object(arena));
    return body;
}

static Json *make_body(Listing *listing, Items results, const bool *outer, bool *takes);

/* Both sides take every tensor that either needs, under its outer name. */
static Json *branch_call(Listing *listing, const Item *item, const bool *known, bool *takes) {
    Arena *arena = listing->arena;
    Json *call = json_copy(arena, item->call), *sides[2], *operands = json_empty_array(arena);
    bool *operand = no_items(listing);
    for (int side = 0; side < 2; side++) {
        Item *result = item->branches[side];
        sides[side] = make_body(listing, (Items){&result, 1, 1}, known, operand);
        json_append(json_field(sides[side], "outputs"), item_record(arena, result));
        const char *name = string_format(arena, "%s_graph_%d", side ? "false" : "true", item->id);
        Json *graph = json_pair(arena, "name", json_of_text(arena, name));
        json_set(graph, "graph", sides[side]);
        record_pass(arena, call, "", json_pair(arena, "as_graph", graph));
    }
    FOR_EACH (each, listing->items) {
        if (!operand[(*each)->id])
            continue;
        takes[(*each)->id] = true;
        json_append(operands, json_pair(arena, "name", json_of_text(arena, (*each)->name)));
        for (int side = 0; side < 2; side++) {
            json_append(json_field(sides[side], "inputs"), item_record(arena, *each));
            body_describe(arena, sides[side], *each);
        }
    }
    record_pass(arena, call, "", json_pair(arena, "as_tensors", operands));
    json_set(call, "is_hop_single_tensor_return", json_of_bool(arena, false));
    return call;
}

/* Marks in `takes` what the graph must be given. */
static Json *make_body(Listing *listing, Items results, const bool *outer, bool *takes) {
    Arena *arena = listing->arena;
    Json *body = empty_body(arena);
    Needs needs = find_needs(listing, results, outer);
    bool *known = no_items(listing);
    for (int id = 0; id < listing->items.count; id++)
        known[id] = needs.computes[id] || (outer && outer[id]);
    FOR_EACH (item, listing->items)
        FOR_EACH (spare, (*item)->spares)
            known[(*spare)->id] |= known[(*item)->id];
    for (int id = 0; id < listing->items.count; id++) {
        const Item *item = listing->items.items[id];
        if (needs.computes[id] && item->refusal) {
            Blame blame;
            blame_push(&blame, "layer", item->layer);
            unsupported("%s", item->refusal);
        }
        if (!needs.computes[id] || !item->call)
            continue;
        json_append(json_field(body, "nodes"), item->branches[0]
                                                   ? branch_call(listing, item, known, needs.takes)
                                                   : item->call);
        body_describe(arena, body, item);
        FOR_EACH (spare, item->spares)
            body_describe(arena, body, *spare);
    }
    for (int id = 0; id < listing->items.count; id++)
        takes[id] |= needs.takes[id] && !needs.computes[id];
    return body;
}

Json *listing_body(Listing *listing, Items results, bool *used) {
    return make_body(listing, results, NULL, used);
}
