#include "program/manifest.h"

#include "base/json.h"
#include "graph/build.h"
#include "graph/counts.h"
#include "graph/expr_parse.h"
#include "pt2/metadata.h"

#include <inttypes.h>
#include <string.h>

/* It stands for this file's keys and for the functions of model.h that taper calls. It changes only
 * if an older taper would misread the folder, and every earlier version must still be read. */
enum { ONE_METHOD_VERSION = 1, VERSION = 2 };

static const char format_name[] = "taper standalone library";

bool manifest_is_name(const char *name) {
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
    return strspn(name, LETTERS) && !name[strspn(name, LETTERS "0123456789_")];
#undef LETTERS
}

/* `writer` is the graph if the ports are its inputs, and otherwise NULL. */
static void print_ports_as(Text *text, const char *key, const Port *ports, int count,
                           const Graph *writer) {
    text_add(text, "\"%s\": [", key);
    for (int i = 0; i < count; i++) {
        const Type *type = &ports[i].node->type;
        text_add(text, "%s\n  {\"name\": ", i ? "," : "");
        text_add_quoted(text, ports[i].name);
        text_add(text, ", \"dtype\": \"%s\", \"shape\": [", dtype_info[type->dtype].name);
        for (int axis = 0; axis < type->shape.rank; axis++) {
            const char *quote = expr_is_fixed(type->shape.dim[axis]) ? "" : "\"";
            text_add(text, "%s%s", axis ? ", " : "", quote);
            expr_print(text, type->shape.dim[axis]);
            text_add(text, "%s", quote);
        }
        text_add(text, "]%s}",
                 writer && graph_writes_input(writer, i) ? ", \"written\": true" : "");
    }
    text_add(text, "],\n");
}

static void print_method(Text *text, const Manifest *manifest) {
    const Graph *graph = manifest->graph;
    if (manifest->mixes_rows)
        text_add(text, "\"mixes_rows\": true,\n");
    text_add(text, "\"symbols\": [");
    FOR_EACH (symbol, graph->symbols) {
        text_add(text, "%s\n  {\"min\": %" PRId64, symbol == graph->symbols.items ? "" : ",",
                 symbol->low);
        if (symbol->is_count) {
            text_add(text, ", \"bound\": \"");
            expr_print(text, symbol->bound);
            text_add(text, "\"}");
            continue;
        }
        if (symbol->high != INT64_MAX)
            text_add(text, ", \"max\": %" PRId64, symbol->high);
        text_add(text, ", \"example\": %" PRId64 "}", symbol->hint);
    }
    text_add(text, "],\n");
    print_ports_as(text, "inputs", graph->inputs.items, graph->inputs.count, graph);
    print_ports_as(text, "outputs", graph->outputs.items, graph->outputs.count, NULL);
    text_add(text, "\"constants\": [");
    FOR_EACH (constant, graph->constants) {
        text_add(text, "%s\n  {\"name\": ", constant == graph->constants.items ? "" : ",");
        text_add_quoted(text, constant->name);
        text_add(text, ", \"position\": %d, \"value\": ", constant->position);
        text_add_quoted(text, constant->value);
        text_add(text, "}");
    }
    text_add(text, "],\n\"has_state\": %s", manifest->has_state ? "true" : "false");
}

static void print_methods(Text *text, Manifests methods) {
    text_add(text, "\"methods\": [");
    FOR_EACH (method, methods) {
        text_add(text, "%s\n{\"name\": ", method == methods.items ? "" : ",");
        text_add_quoted(text, method->method);
        text_add(text, ",\n");
        print_method(text, method);
        text_add(text, "}");
    }
    text_add(text, "]");
}

const char *manifest_print(Arena *arena, Manifests methods) {
    const Manifest *manifest = &methods.items[0];
    bool is_simple = methods.count == 1 && !manifest->graph->has_counts;
    Text text = text_start(arena);
    text_add(&text, "{\"format\": \"%s\", \"version\": %d, \"producer\": \"taper %s\",\n",
             format_name, is_simple ? ONE_METHOD_VERSION : VERSION, TAPER_VERSION);
    text_add(&text, "\"name\": \"%s\",\n", manifest->name);
    if (manifest->weights)
        text_add(&text, "\"weights\": \"%s\",\n", manifest->weights);
    if (manifest->autocast)
        text_add(&text, "\"autocast\": \"%s\",\n", autocast_names[manifest->autocast]);
    if (manifest->mode == MODE_EXPORTED)
        text_add(&text, "\"exported_mode\": {\"seed\": %" PRIu64 "},\n", manifest->seed);
    if (manifest->draws)
        text_add(&text, "\"seed\": %" PRIu64 ",\n", manifest->seed);
    text_add(&text, "\"targets\": [");
    FOR_EACH (target, manifest->targets)
        text_add(&text,
                 "%s\n  {\"target\": \"%s\", \"weight_bytes\": %" PRId64
                 ", \"arena_bytes\": %" PRId64 "}",
                 target == manifest->targets.items ? "" : ",", target->name, target->weight_bytes,
                 target->arena_bytes);
    text_add(&text, "],\n");
    if (is_simple)
        print_method(&text, manifest);
    else
        print_methods(&text, methods);
    text_add(&text, ",\n");
    const char *metadata = metadata_print(arena, &manifest->metadata);
    if (metadata)
        text_add(&text, "\"data\": %s,\n", metadata);
    text_add(&text, "\"files\": [");
    FOR_EACH (file, manifest->files)
        text_add(&text, "%s\"%s\"", file == manifest->files.items ? "" : ", ", *file);
    text_add(&text, "]}\n");
    return text.chars;
}

/* NULL unless the file is a manifest. */
static Json *parse_manifest(Arena *arena, const char *path) {
    Bytes bytes = file_read(arena, path);
    Json *root = json_try_parse(arena, bytes.data, bytes.size);
    Json *format = root && bytes.data[0] == '{' ? json_find(root, "format") : NULL;
    return format && string_equal(json_show(format), format_name) ? root : NULL;
}

static const char *read_file_name(Json *json) {
    const char *name = json_text(json);
    if (!name[0] || name[0] == '.' || strchr(name, '/'))
        reject("'%.300s' is not the name of a file in the folder", name);
    return name;
}

FileNames manifest_files(Arena *arena, const char *folder) {
    const char *path = string_format(arena, "%s/%s", folder, MANIFEST_FILE);
    Json *root = parse_manifest(arena, path);
    FileNames names = {0};
    Blame blame;
    blame_push(&blame, NULL, path);
    for (int i = 0; root && i < json_count(json_field(root, "files")); i++)
        PUSH(arena, names, read_file_name(json_item(json_field(root, "files"), i)));
    blame_pop(&blame);
    return names;
}

static Type read_type(Graph *graph, Json *port) {
    const char *dtype = json_text_at(port, "dtype");
    Type type = {0};
    while (!string_equal(dtype, dtype_info[type.dtype].name))
        if (++type.dtype == DTYPE_COUNT)
            unsupported("the dtype '%.100s' is not known", dtype);
    Json *shape = json_field(port, "shape");
    for (int axis = 0; axis < json_count(shape); axis++)
        shape_push(&type.shape, graph_parse_extent(graph, json_show(json_item(shape, axis))));
    return type;
}

static Graph *read_signature(Arena *arena, Json *root) {
    Graph *graph = graph_create(arena);
    Json *symbols = json_field(root, "symbols");
    Json *inputs = json_field(root, "inputs"), *outputs = json_field(root, "outputs");
    for (int i = 0; i < json_count(symbols); i++) {
        Json *symbol = json_item(symbols, i), *high = json_find(symbol, "max");
        if (json_find(symbol, "bound")) {
            graph_add_count(graph, graph_parse_extent(graph, json_text_at(symbol, "bound")));
            continue;
        }
        graph_add_symbol(graph, json_integer(json_field(symbol, "min")),
                         high ? json_integer(high) : INT64_MAX,
                         json_integer(json_field(symbol, "example")));
    }
    for (int i = 0; i < json_count(inputs); i++) {
        Json *port = json_item(inputs, i);
        Node *input = graph_add_input(graph, json_text_at(port, "name"), read_type(graph, port));
        if (json_find(port, "written"))
            PUSH(arena, graph->input_updates, (Update){input, input});
    }
    for (int i = 0; i < json_count(outputs); i++) {
        Json *port = json_item(outputs, i);
        Type type = read_type(graph, port);
        graph_add_output(graph, json_text_at(port, "name"),
                         op_broadcast(op_integer(graph, type.dtype, 0), type.shape));
    }
    Json *constants = json_find(root, "constants");
    for (int i = 0; constants && i < json_count(constants); i++) {
        Json *item = json_item(constants, i);
        Constant constant = {json_text_at(item, "name"),
                             (int)json_integer(json_field(item, "position")),
                             json_text_at(item, "value")};
        PUSH(arena, graph->constants, constant);
    }
    return graph;
}

static void read_settings(Arena *arena, Json *root, Manifest *manifest) {
    Json *targets = json_field(root, "targets"), *autocast = json_find(root, "autocast");
    Json *weights = json_find(root, "weights"), *metadata = json_find(root, "data");
    manifest->name = json_text_at(root, "name");
    if (!manifest_is_name(manifest->name))
        reject("'%.100s' is not a library's name", manifest->name);
    Json *exported = json_find(root, "exported_mode");
    manifest->mode = exported ? MODE_EXPORTED : MODE_EVAL;
    manifest->draws = json_find(root, "seed");
    if (exported || manifest->draws)
        manifest->seed = (uint64_t)json_integer(json_field(exported ? exported : root, "seed"));
    manifest->weights = weights ? read_file_name(weights) : NULL;
    for (int i = 0; autocast && i < COUNT_OF(autocast_names); i++)
        if (string_equal(json_text(autocast), autocast_names[i]))
            manifest->autocast = (Autocast)i;
    for (int i = 0; i < json_count(targets); i++) {
        Json *target = json_item(targets, i);
        PUSH(arena, manifest->targets,
             (ManifestTarget){json_text_at(target, "target"),
                              json_integer(json_field(target, "weight_bytes")),
                              json_integer(json_field(target, "arena_bytes"))});
    }
    if (metadata) {
        char *text = string_copy(arena, json_show(metadata));
        manifest->metadata = metadata_parse(arena, (Bytes){text, strlen(text)});
    }
}

static void read_method(Arena *arena, Json *json, Manifest *manifest) {
    Json *state = json_find(json, "has_state");
    manifest->graph = read_signature(arena, json);
    manifest->has_state = !state || json_truth(state); /* where it does not say, it may */
    manifest->mixes_rows = json_find(json, "mixes_rows");
}

Manifests manifest_read(Arena *arena, const char *folder) {
    const char *path = string_format(arena, "%s/%s", folder, MANIFEST_FILE);
    Json *root = parse_manifest(arena, path);
    Blame blame;
    blame_push(&blame, NULL, path);
    if (!root)
        reject("'taper compile' did not write this file, or it is damaged");
    int64_t version = json_integer(json_field(root, "version"));
    if (version > VERSION)
        unsupported("the folder has version %" PRId64 ", from a later release; this one reads up "
                    "to version %d",
                    version, VERSION);
    Json *methods = version > ONE_METHOD_VERSION ? json_field(root, "methods") : NULL;
    Manifest manifest = {path_absolute(arena, folder), .has_siblings = methods};
    read_settings(arena, root, &manifest);
    Manifests manifests = {0};
    do {
        Json *method = methods ? json_item(methods, manifest.index) : root;
        manifest.method = methods ? json_text_at(method, "name") : USUAL_MODEL_NAME;
        read_method(arena, method, &manifest);
        PUSH(arena, manifests, manifest);
    } while (methods && ++manifest.index < json_count(methods));
    blame_pop(&blame);
    return manifests;
}
