/* Turns the calls that some results need into the schema's Graph, with a subgraph for each side of
 * a branch, for a loop's test and body, and for each autocast region. */
#include "pt2/export/listing.h"
#include "pt2/package.h"

/* Which items a graph computes itself, and which tensors it must be given. */
typedef struct {
    bool *computes, *takes;
} Needs;

static Json *meta_of(Arena *arena, const Item *item) {
    if (item->weight)
        return weight_meta(arena, item->weight, item->is_complex);
    Shape shape = shape_part(&item->type.shape, 0, item->type.shape.rank - item->is_complex);
    Json *meta = record_meta(arena, item->type.dtype, &(Geometry){0}, false);
    if (item->is_complex)
        json_set(meta, "dtype", json_of_integer(arena, complex_dtype_code(item->type.dtype)));
    for (int axis = 0; axis < shape.rank; axis++) {
        Shape inner = shape_part(&shape, axis + 1, shape.rank);
        json_append(json_field(meta, "sizes"), size_record(arena, shape.dim[axis]));
        json_append(json_field(meta, "strides"), size_record(arena, shape_count(&inner)));
    }
    return meta;
}

void body_describe(Arena *arena, Json *body, const Item *item) {
    if (item->real)
        json_set(json_field(body, "sym_float_values"), item->name, item->real);
    else if (item->truth)
        json_set(json_field(body, "sym_bool_values"), item->name, item->truth);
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

static void pass_subgraph(Arena *arena, Json *call, const char *kind, int id, Json *body) {
    const char *name = string_format(arena, "%s_graph_%d", kind, id);
    Json *graph = json_pair(arena, "name", json_of_text(arena, name));
    json_set(graph, "graph", body);
    record_pass(arena, call, "", json_pair(arena, "as_graph", graph));
    json_set(call, "is_hop_single_tensor_return", json_of_bool(arena, false));
}

static void add_call(Listing *listing, Json *body, const Item *item, Json *call, bool is_inner) {
    modules_assign(listing->modules, call, item->layer, is_inner);
    json_append(json_field(body, "nodes"), call);
    body_describe(listing->arena, body, item);
    FOR_EACH (spare, item->spares)
        body_describe(listing->arena, body, *spare);
}

/* The item's call, alone in a region. */
static Json *autocast_call(Listing *listing, const Item *item) {
    Arena *arena = listing->arena;
    bool is_on = item->autocast != AUTOCAST_OFF;
    Json *call = record_node(arena, "higher_order.wrap_with_autocast"), *body = empty_body(arena);
    record_pass(arena, call, "", record_string(arena, "cpu"));
    record_pass(arena, call, "", is_on ? record_dtype(arena, (DType)item->autocast) : NULL);
    record_pass(arena, call, "", record_bool(arena, is_on));
    record_pass(arena, call, "", NULL); /* whether casts are cached */
    pass_subgraph(arena, call, "autocast", item->id, body);
    Map passed = map_start(arena);
    FOR_EACH (read, item->reads) {
        if (map_get(&passed, (*read)->name))
            continue;
        map_put(&passed, (*read)->name, *read);
        record_pass(arena, call, "", item_record(arena, *read));
        json_append(json_field(body, "inputs"), item_record(arena, *read));
        body_describe(arena, body, *read);
    }
    add_call(listing, body, item, item->call, true);
    json_set(body, "outputs", json_field(item->call, "outputs"));
    json_set(call, "outputs", json_field(item->call, "outputs"));
    return call;
}

static Json *make_body(Listing *listing, Items results, const bool *outer, bool *takes);

/* One argument of the call, and the next inputs of both its subgraphs under the names `inner`. */
static void pass_operands(Arena *arena, Json *call, Json *const sides[2], Items outer,
                          Items inner) {
    Json *operands = json_empty_array(arena);
    for (int i = 0; i < outer.count; i++) {
        json_append(operands, json_pair(arena, "name", json_of_text(arena, outer.items[i]->name)));
        for (int side = 0; side < 2; side++) {
            json_append(json_field(sides[side], "inputs"), item_record(arena, inner.items[i]));
            body_describe(arena, sides[side], inner.items[i]);
        }
    }
    record_pass(arena, call, "", json_pair(arena, "as_tensors", operands));
}

/* Both sides take every tensor that either needs, under its outer name. */
static void pass_needs(Listing *listing, Json *call, Json *const sides[2], const bool *is_operand,
                       bool *takes) {
    Items operands = {0};
    FOR_EACH (each, listing->items) {
        takes[(*each)->id] |= is_operand[(*each)->id];
        if (is_operand[(*each)->id])
            PUSH(listing->arena, operands, *each);
    }
    pass_operands(listing->arena, call, sides, operands, operands);
}

static Json *make_side(Listing *listing, Items results, const bool *known, bool *is_operand) {
    Json *side = make_body(listing, results, known, is_operand);
    FOR_EACH (result, results)
        json_append(json_field(side, "outputs"), item_record(listing->arena, *result));
    return side;
}

static Json *branch_call(Listing *listing, const Item *item, const bool *known, bool *takes) {
    Json *call = json_copy(listing->arena, item->call), *sides[2];
    bool *is_operand = no_items(listing);
    for (int side = 0; side < 2; side++) {
        Item *result = item->branches[side];
        sides[side] = make_side(listing, (Items){&result, 1, 1}, known, is_operand);
        pass_subgraph(listing->arena, call, side ? "false" : "true", item->id, sides[side]);
    }
    pass_needs(listing, call, sides, is_operand, takes);
    return call;
}

static Json *loop_call(Listing *listing, const Item *item, const bool *known, bool *takes) {
    Arena *arena = listing->arena;
    Turn *turn = item->turn;
    Json *call = json_copy(arena, item->call), *sides[2];
    bool *is_operand = no_items(listing);
    sides[0] = make_side(listing, (Items){&turn->goes_on, 1, 1}, known, is_operand);
    sides[1] = make_side(listing, turn->nexts, known, is_operand);
    json_set(sides[0], "is_single_tensor_return", json_of_bool(arena, true));
    pass_subgraph(arena, call, "while_loop_cond", item->id, sides[0]);
    pass_subgraph(arena, call, "while_loop_body", item->id, sides[1]);
    pass_operands(arena, call, sides, turn->firsts, turn->carries);
    FOR_EACH (carry, turn->carries)
        is_operand[(*carry)->id] = false;
    pass_needs(listing, call, sides, is_operand, takes);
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
        Json *call = item->branches[0] ? branch_call(listing, item, known, needs.takes)
                     : item->turn      ? loop_call(listing, item, known, needs.takes)
                     : item->autocast && !item->is_size ? autocast_call(listing, item)
                                                        : json_copy(arena, item->call);
        add_call(listing, body, item, call, outer);
    }
    for (int id = 0; id < listing->items.count; id++)
        takes[id] |= needs.takes[id] && !needs.computes[id];
    return body;
}

Json *listing_body(Listing *listing, Items results, bool *used) {
    return make_body(listing, results, NULL, used);
}
