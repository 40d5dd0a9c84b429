/* Finds the calls that a graph could do without: nothing needs their results, and they have no
 * other effect. torch.export leaves such calls in, as when a model draws a random number that only
 * training looks at. */
#include "pt2/importer.h"
#include "pt2/records.h"

#include <string.h>

typedef LIST(const char *) Names;

typedef struct {
    Arena *arena;
    Names found;
} Search;

static bool collect_name(void *context, Json *object) {
    Search *search = context;
    if (json_find(object, "as_graph"))
        return false;
    Json *name = json_find(object, "as_name");
    if (!name && !json_find(object, "arg")) /* an argument's own name is no value's */
        name = json_find(object, "name");
    if (name && json_is_text(name))
        PUSH(search->arena, search->found, json_text(name));
    return true;
}

static Names names_in(Arena *arena, Json *json) {
    Search search = {.arena = arena};
    json_walk(json, collect_name, &search);
    return search.found;
}

/* "add_" for aten.add_.Tensor; NULL for an operator that is not ATen's. */
static const char *base_name(Arena *arena, Json *node) {
    static const char prefix[] = "torch.ops.aten.";
    const char *target = json_text_at(node, "target");
    if (!string_starts_with(target, prefix))
        return NULL;
    target += strlen(prefix);
    return string_format(arena, "%.*s", (int)strcspn(target, "."), target);
}

/* ATen takes the tensors that it fills by keyword, and those that it keeps up by these names. */
static bool writes_later_argument(Arena *arena, Json *node) {
    Json *inputs = json_field(node, "inputs");
    for (int i = 0; i < json_count(inputs); i++) {
        Json *input = json_item(inputs, i), *kind = json_find(input, "kind");
        const char *name = json_text_at(input, "name");
        bool may_write = (kind && json_integer(kind) == RECORD_KEYWORD) ||
                         string_starts_with(name, "running_") || string_starts_with(name, "out") ||
                         string_equal(name, "noise");
        if (may_write && record_tensors(arena, input).count)
            return true;
    }
    return false;
}

/* `fresh` holds the tensors that share no memory with another, and this adds the call's. */
static bool has_effect(Arena *arena, Json *node, Map *fresh, const Map *shared) {
    const char *base = base_name(arena, node), *result = record_result_name(node, 0);
    if (!base) /* Python's arithmetic has none; a subgraph or a custom operator may */
        return string_starts_with(json_text_at(node, "target"), "torch.ops.");
    Names results = names_in(arena, json_field(node, "outputs"));
    if (!results.count)
        return !string_equal(base, "_assert_tensor_metadata");
    if (writes_later_argument(arena, node))
        return true;
    Records tensors = record_tensors(arena, json_field(node, "inputs"));
    bool creates =
        !tensors.count || string_ends_with(base, "_like") || string_starts_with(base, "new_");
    bool in_place = !creates && string_ends_with(base, "_") &&
                    (!string_starts_with(base, "__") || string_starts_with(base, "__i"));
    const char *self = in_place ? json_text_at(tensors.items[0], "name") : NULL;
    if (self && (!map_get(fresh, self) || map_get(shared, self)))
        return true;
    if (result && (creates || in_place))
        map_put(fresh, result, node);
    return false;
}

/* The names that are read more than once. */
static Map find_shared(Arena *arena, Json *graph) {
    Map read = map_start(arena), shared = map_start(arena);
    Json *nodes = json_field(graph, "nodes");
    for (int i = 0; i <= json_count(nodes); i++) {
        Names names =
            names_in(arena, i < json_count(nodes) ? json_field(json_item(nodes, i), "inputs")
                                                  : json_field(graph, "outputs"));
        FOR_EACH (name, names)
            map_put(map_get(&read, *name) ? &shared : &read, *name, graph);
    }
    return shared;
}

static void add_needed(Arena *arena, Map *needed, Json *json) {
    Names names = names_in(arena, json);
    FOR_EACH (name, names)
        map_put(needed, *name, json);
}

bool *find_unused_calls(Arena *parent, Json *graph) {
    Json *nodes = json_field(graph, "nodes");
    int count = json_count(nodes);
    bool *unused = NEW_ARRAY(parent, bool, count);
    Arena *arena = arena_create(parent);
    Map fresh = map_start(arena), needed = map_start(arena), shared = find_shared(arena, graph);
    for (int i = 0; i < count; i++)
        unused[i] = !has_effect(arena, json_item(nodes, i), &fresh, &shared);
    add_needed(arena, &needed, json_field(graph, "outputs"));
    for (int i = count - 1; i >= 0; i--) {
        Names results = names_in(arena, json_field(json_item(nodes, i), "outputs"));
        FOR_EACH (name, results)
            unused[i] &= !map_get(&needed, *name);
        if (!unused[i])
            add_needed(arena, &needed, json_field(json_item(nodes, i), "inputs"));
    }
    arena_free(arena);
    return unused;
}
