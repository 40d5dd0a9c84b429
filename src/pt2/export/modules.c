/* A stack is items "key,name,class" from the root inward, which semicolons separate. A key ends in
 * "@n" in a module's later calls. The graph's order may leave a module and come back to it, and
 * torch.export.unflatten then needs to be told of a new call. */
#include "pt2/export/modules.h"

#include "base/map.h"
#include "base/text.h"

#include <string.h>

struct Modules {
    Arena *arena;
    Map stacks; /* by layer */
    Map visits; /* Visit * by a module's name */
    int calls;  /* so far, in the top graph */
};

typedef struct {
    int number;    /* of earlier visits */
    int last_call; /* that was within the module */
} Visit;

static bool keep_stack(void *context, Json *object) {
    Modules *modules = context;
    const char *layer = record_layer(modules->arena, object);
    if (layer[0] && !map_get(&modules->stacks, layer))
        map_put(&modules->stacks, layer, (void *)record_metadata(object, "nn_module_stack"));
    return true;
}

Modules *modules_read(Arena *arena, Json *source_graph) {
    Modules *modules = NEW(arena, Modules);
    *modules = (Modules){arena, map_start(arena), map_start(arena), 0};
    json_walk(json_field(source_graph, "nodes"), keep_stack, modules);
    return modules;
}

static const char *stack_of(const Modules *modules, const char *layer) {
    static const char root[] = "L__self__,,torch.nn.Module";
    const char *known = map_get(&modules->stacks, layer);
    if (known || !layer[0])
        return known ? known : root;
    return string_format(modules->arena, "%s;L__self__%s,%s,torch.nn.Module", root, layer, layer);
}

/* `is_new` says whether an enclosing module's visit begins with this call, and then this one's. */
static int visit_number(Modules *modules, const char *name, size_t length, bool *is_new) {
    Visit **visit = (Visit **)map_slot(&modules->visits, name, length);
    *is_new |= !*visit || (*visit)->last_call < modules->calls - 1;
    if (!*visit)
        *visit = NEW(modules->arena, Visit);
    else
        (*visit)->number += *is_new;
    (*visit)->last_call = modules->calls;
    return (*visit)->number;
}

void modules_assign(Modules *modules, Json *call, const char *layer, bool in_subgraph) {
    Text text = text_start(modules->arena);
    bool is_new = false;
    modules->calls += !in_subgraph;
    for (const char *item = stack_of(modules, layer); *item; item += strspn(item, ";")) {
        const char *rest = item + strcspn(item, ",;"), *end = item + strcspn(item, ";");
        size_t length = *rest == ',' ? strcspn(rest + 1, ",;") : 0;
        int number = length && !in_subgraph ? visit_number(modules, rest + 1, length, &is_new) : 0;
        text_add(&text, "%s%.*s", text.length ? ";" : "", (int)strcspn(item, "@,;"), item);
        if (number)
            text_add(&text, "@%d", number);
        text_add(&text, "%.*s", (int)(end - rest), rest);
        item = end;
    }
    json_set(json_field(call, "metadata"), "nn_module_stack",
             json_of_text(modules->arena, text.chars));
}
