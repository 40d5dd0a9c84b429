#include "pt2/export/listing.h"

#include <ctype.h>
#include <string.h>

Listing listing_start(Arena *arena, Graph *graph) {
    return (Listing){.arena = arena,
                     .graph = graph,
                     .names = map_start(arena),
                     .sizes = map_start(arena),
                     .weight_names = map_start(arena),
                     .module_names = map_start(arena),
                     .made_weights = map_start(arena),
                     .count_guards = map_start(arena),
                     .of_nodes = map_start(arena)};
}

/* A result's name always has a number, so that none hides one of Python's own, such as sum. */
static Item *add_item(Listing *listing, const char *stem, bool numbered) {
    char *plain = string_copy(listing->arena, stem);
    for (char *at = plain; *at; at++)
        if (!isascii(*at) || !isalnum(*at))
            *at = '_';
    const char *name = numbered ? NULL : plain;
    for (int number = listing->items.count; !name || map_get(&listing->names, name); number++)
        name = string_format(listing->arena, "%s_%d", plain, number);
    Item *item = NEW(listing->arena, Item);
    *item = (Item){.id = listing->items.count, .name = name, .layer = listing->graph->layer};
    map_put(&listing->names, name, item);
    PUSH(listing->arena, listing->items, item);
    return item;
}

Item *listing_input(Listing *listing, const char *wanted, Type type) {
    Item *item = add_item(listing, wanted, false);
    item->type = type;
    return item;
}

static Json *named(Arena *arena, const char *key, const Item *item) {
    return json_pair(arena, key, json_of_text(arena, item->name));
}

Json *item_record(Arena *arena, const Item *item) {
    const char *kind = item->real ? "as_sym_float" : item->truth ? "as_sym_bool" : "as_sym_int";
    return item->is_size ? json_pair(arena, kind, named(arena, "as_name", item))
                         : record_tensor(arena, item->name);
}

static Json *sizes_argument(Listing *listing, const Given *given, Items *reads) {
    Arena *arena = listing->arena;
    Json *numbers = json_empty_array(arena), *mixed = json_empty_array(arena);
    for (int i = 0; i < given->count; i++) {
        if (expr_is_fixed(given->sizes[i])) {
            json_append(numbers, json_of_integer(arena, given->sizes[i].constant));
            json_append(mixed, record_int(arena, given->sizes[i].constant));
            continue;
        }
        Item *size = listing_size(listing, given->sizes[i]);
        PUSH(arena, *reads, size);
        json_append(mixed, named(arena, "as_name", size));
    }
    return json_count(numbers) == given->count ? json_pair(arena, "as_ints", numbers)
                                               : json_pair(arena, "as_sym_ints", mixed);
}

static Json *argument_of(Listing *listing, const Given *given, Items *reads) {
    Arena *arena = listing->arena;
    Item *item = given->item;
    switch (given->kind) {
    case GIVEN_JSON: return given->json;
    case GIVEN_SIZES: return sizes_argument(listing, given, reads);
    case GIVEN_TENSORS: {
        Json *list = json_empty_array(arena);
        for (int i = 0; i < given->count; i++) {
            PUSH(arena, *reads, given->items[i]);
            json_append(list, named(arena, "name", given->items[i]));
        }
        return json_pair(arena, "as_tensors", list);
    }
    case GIVEN_SIZE:
        if (expr_is_fixed(given->size))
            return record_int(arena, given->size.constant);
        item = listing_size(listing, given->size);
        break;
    case GIVEN_TENSOR: break;
    }
    if (!item)
        return NULL;
    PUSH(arena, *reads, item);
    return item_record(arena, item);
}

/* The operator's own name within a target, as in aten.NAME.default and _operator.NAME. */
static const char *stem_of(Arena *arena, const char *target) {
    const char *name = strchr(target, '.') + 1;
    name += strspn(name, "_");
    return string_format(arena, "%.*s", (int)strcspn(name, "."), name);
}

static Item *add_call(Listing *listing, const char *target, int count, const Given *given) {
    Arena *arena = listing->arena;
    Json *call = record_node(arena, target);
    Items reads = {0};
    for (int i = 0; i < count; i++) {
        Json *argument = argument_of(listing, &given[i], &reads);
        if (given[i].name[0] == '*')
            record_pass_keyword(arena, call, given[i].name + 1, argument);
        else
            record_pass(arena, call, given[i].name, argument);
    }
    Item *item = add_item(listing, stem_of(arena, target), true);
    item->call = call;
    item->reads = reads;
    if (listing->trainable && listing->graph->keeps_dtypes)
        item->autocast = AUTOCAST_OFF;
    return item;
}

static Item *as_result(Listing *listing, Json *call, Item *item) {
    json_append(json_field(call, "outputs"), item_record(listing->arena, item));
    return item;
}

Item *listing_call(Listing *listing, Type type, const char *target, int count, const Given *given) {
    Item *item = add_call(listing, target, count, given);
    item->type = type;
    return as_result(listing, item->call, item);
}

Item *listing_void_call(Listing *listing, const char *target, int count, const Given *given) {
    Item *item = add_call(listing, target, count, given);
    item->is_void = true;
    return item;
}

Item *listing_size_call(Listing *listing, Expr size, const char *target, int count,
                        const Given *given) {
    Item *item = add_call(listing, target, count, given);
    if (!string_starts_with(target, "aten.")) /* a Python function, outside torch.ops */
        json_set(item->call, "target", json_of_text(listing->arena, target));
    item->is_size = true;
    item->size = size;
    return as_result(listing, item->call, item);
}

Item *listing_next_result(Listing *listing, Item *first, Type type) {
    Item *item = add_item(listing, "getitem", true);
    item->type = type;
    PUSH(listing->arena, item->reads, first);
    PUSH(listing->arena, first->spares, item);
    return as_result(listing, first->call, item);
}

Item *listing_branch(Listing *listing, Item *condition, Item *if_true, Item *if_false) {
    Item *item = CALL(if_true->type, "higher_order.cond", TENSOR("", condition));
    item->branches[0] = if_true;
    item->branches[1] = if_false;
    return item;
}

Item *listing_refusal(Listing *listing, Type type, const char *reason) {
    Item *item = add_item(listing, "refused", true);
    item->type = type;
    item->refusal = reason;
    return item;
}
