/* Names inputs and outputs after the pytrees that the module takes and returns. */
#include "pt2/importer.h"

#include <string.h>

typedef struct {
    Arena *arena;
    LIST(const char *) leaves;
} Names;

void require_short_name(const char *name) {
    if (strnlen(name, MAX_NAME_BYTES + 1) > MAX_NAME_BYTES)
        unsupported("the name '%.100s...' is longer than %d bytes, which is the limit", name,
                    MAX_NAME_BYTES);
}

/* Each name keeps the last number that was tried after it. */
const char *unique_port_name(Arena *arena, Map *taken, const char *wanted) {
    require_short_name(wanted);
    int *last = map_get(taken, wanted), none = 0;
    last = last ? last : &none;
    const char *name = wanted;
    while (!name[0] || map_get(taken, name))
        name = string_format(taken->arena, "%s_%d", wanted, 1 + ++*last);
    map_put(taken, name, NEW(taken->arena, int));
    if (last == &none && none)
        map_put(taken, wanted, arena_copy(taken->arena, &none, 1, sizeof none));
    return string_copy(arena, name);
}

static Json *parse(Arena *arena, Json *text) {
    return text && json_is_text(text)
               ? json_try_parse(arena, json_text(text), strlen(json_text(text)))
               : NULL;
}

/* The keys of a dictionary or the fields of a dataclass; NULL for a sequence. */
static Json *keys_of(Arena *arena, Json *tree) {
    Json *keys = parse(arena, json_find(tree, "context"));
    if (json_is_array(keys) && json_count(keys) && json_is_array(json_item(keys, 0)))
        keys = json_item(keys, 0);
    int count = json_count(json_field(tree, "children_spec"));
    return json_is_array(keys) && json_count(keys) == count ? keys : NULL;
}

/* `path` is NULL until a key has been met. */
static void add_leaves(Names *names, Json *tree, const char *path) {
    require_short_name(path ? path : "");
    if (!json_find(tree, "type")) {
        PUSH(names->arena, names->leaves, path);
        return;
    }
    Json *children = json_field(tree, "children_spec"), *keys = keys_of(names->arena, tree);
    for (int i = 0; i < json_count(children); i++) {
        const char *child = keys ? json_show(json_item(keys, i)) : NULL;
        if (path && child)
            child = string_format(names->arena, "%s.%s", path, child);
        else if (path)
            child = string_format(names->arena, "%s.%d", path, i);
        add_leaves(names, json_item(children, i), child);
    }
}

static Json *tree_of(Arena *arena, Json *signature, const char *key) {
    Json *versioned = parse(arena, json_find(signature, key));
    return versioned ? json_item(versioned, 1) : NULL;
}

static const char **finish(const Names *names, int count) {
    return names->leaves.count == count ? names->leaves.items
                                        : NEW_ARRAY(names->arena, const char *, count);
}

const char **names_of_inputs(Arena *arena, Json *signature, int count) {
    Names names = {.arena = arena};
    Json *tree = tree_of(arena, signature, "in_spec");
    if (tree) {
        Json *halves = json_field(tree, "children_spec");
        Json *positional = json_field(json_item(halves, 0), "children_spec");
        Json *given = json_find(signature, "forward_arg_names");
        for (int i = 0; i < json_count(positional); i++)
            add_leaves(&names, json_item(positional, i),
                       given && i < json_count(given) ? json_text(json_item(given, i)) : NULL);
        add_leaves(&names, json_item(halves, 1), NULL);
    }
    return finish(&names, count);
}

const char **names_of_outputs(Arena *arena, Json *signature, int count) {
    Names names = {.arena = arena};
    Json *tree = tree_of(arena, signature, "out_spec");
    if (tree)
        add_leaves(&names, tree, NULL);
    return finish(&names, count);
}
