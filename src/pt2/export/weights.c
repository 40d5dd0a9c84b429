/* The weights of a program that is being written. */
#include "pt2/export/spell.h"

#include <string.h>

/* PyTorch makes a module of each part of a name but the last, so no name may begin another. */
static const char *free_name(Listing *listing, const char *wanted) {
    char *name = string_copy(listing->arena, wanted);
    for (char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        if (map_find(&listing->weight_names, name, (size_t)(dot - name)))
            *dot = '_';
        else
            *map_slot(&listing->module_names, name, (size_t)(dot - name)) = name;
    }
    while (!name[0] || map_find(&listing->weight_names, name, strlen(name)) ||
           map_find(&listing->module_names, name, strlen(name)))
        name = string_format(listing->arena, "%s_", name);
    *map_slot(&listing->weight_names, name, strlen(name)) = name;
    return name;
}

bool is_updated(const Node *node) {
    FOR_EACH (update, node->graph->updates)
        if (update->target == node)
            return true;
    return false;
}

static Item *list_weight(Listing *listing, const Node *node, const Weight *weight) {
    static const char prefixes[] = {
        [WEIGHT_PARAMETER] = 'p', [WEIGHT_BUFFER] = 'b', [WEIGHT_CONSTANT] = 'c'};
    const char *name = string_format(listing->arena, "%c_%s", prefixes[weight->role], weight->name);
    Item *item = listing_input(listing, name, node->type);
    item->weight = weight;
    return item;
}

void spell_weight_as(Listing *listing, Node *node, const Weight *written) {
    free_name(listing, written->name); /* so that no other takes it */
    spell_as(listing, node, list_weight(listing, node, written));
}

/* Each gets a storage of its own, so that nothing comes along with it from a larger one. */
Item *spell_weight(Listing *listing, Node *node) {
    Weight *weight = weight_made_dense(listing->arena, node->at->weight);
    weight->name = free_name(listing, weight->name);
    if (is_updated(node) || (weight->role == WEIGHT_PARAMETER && !is_float(weight->dtype)))
        weight->role = WEIGHT_BUFFER;
    if (weight->role != WEIGHT_BUFFER)
        weight->unlisted = weight->role == WEIGHT_CONSTANT;
    weight->unlisted |= listing->trainable != NULL; /* whose state_dict() is its source's */
    return list_weight(listing, node, weight);
}
