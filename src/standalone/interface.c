/* The header, and the files of taper's own that go with it. A port's name enters the header only
 * as letters, digits and underscores. */
#include "standalone/writer.h"

#include "graph/counts.h"

#include <inttypes.h>
#include <string.h>

enum { LONGEST_PORT_NAME = 64 };

static const char own_folder[] = "standalone/shipped/";

/* Whatever the locale. */
static bool is_word_character(char c) {
    return c == '_' || (c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z');
}

static const char *constant_name(Arena *arena, const char *name) {
    char *result = string_format(arena, "%.*s", LONGEST_PORT_NAME, name);
    for (char *at = result; *at; at++)
        *at = (char)(*at >= 'a' && *at <= 'z' ? *at - 32 : is_word_character(*at) ? *at : '_');
    return result;
}

static const char *renamed(Arena *arena, const char *text, const char *name) {
    const char *capitals = constant_name(arena, name);
    const size_t length = strlen("model");
    Text result = text_start(arena);
    for (const char *at = text; *at;) {
        bool starts_word = at == text || !is_word_character(at[-1]);
        bool is_lower = string_starts_with(at, "model_") || string_starts_with(at, "model.h\"");
        if (starts_word && (is_lower || string_starts_with(at, "MODEL_"))) {
            text_add(&result, "%s", is_lower ? name : capitals);
            at += length;
        } else {
            text_add_bytes(&result, at++, 1);
        }
    }
    return result.chars;
}

const char *shipped_text(const Writer *writer, const char *path) {
    const ShippedFile *file = shipped_files;
    const char *wanted = string_format(writer->arena, "%s%s", own_folder, path);
    for (; file->path && !string_equal(file->path, wanted); file++)
        continue;
    ensure(file->path);
    return renamed(writer->arena, file->text, writer->options->name);
}

const char *fill_hole(Arena *arena, const char *text, const char *hole, const char *filling) {
    const char *at = strstr(text, hole);
    ensure(at);
    const char *rest = strchr(at, '\n') + 1;
    while (at > text && at[-1] != '\n')
        at--;
    return string_format(arena, "%.*s%s%s", (int)(at - text), text, filling, rest);
}

/* The header's constants, each of which gets a name of its own. */
typedef struct {
    Text text;
    Map taken;
} Constants;

static void add_constant(Constants *constants, const char *name, int value, const char *comment) {
    Arena *arena = constants->text.arena;
    while (map_get(&constants->taken, name))
        name = string_format(arena, "%s_%d", name, value);
    map_put(&constants->taken, name, constants);
    text_add(&constants->text, "    %s = %d", name, value);
    if (comment)
        text_add(&constants->text, ", /* %s */", comment);
    text_add(&constants->text, "\n");
}

static void print_places(Constants *constants, const char *prefix, const char *side,
                         const Port *ports, int count) {
    Arena *arena = constants->text.arena;
    text_add(&constants->text, "enum {\n");
    for (int i = 0; i < count; i++)
        add_constant(
            constants,
            string_format(arena, "%s_%s_%s", prefix, side, constant_name(arena, ports[i].name)), i,
            type_describe(arena, &ports[i].node->type));
    add_constant(constants, string_format(arena, "%s_%sPUT_COUNT", prefix, side), count, NULL);
    text_add(&constants->text, "};\n");
}

static void print_count(Text *text, const Graph *graph, int symbol) {
    if (!outputs_mention(graph, symbol))
        return;
    text_add(text, "/* s%d depends on the data, and is at most ", symbol);
    expr_print(text, graph->symbols.items[symbol].bound);
    text_add(text, ". */\n");
}

static void print_conditions(Text *text, const Graph *graph) {
    for (int i = 0; i < graph->inputs.count; i++)
        if (graph_writes_input(graph, i))
            text_add(text, "/* A run writes to input %d, as the model does in PyTorch. */\n", i);
    for (int i = 0; i < graph->symbols.count; i++) {
        const Symbol *symbol = &graph->symbols.items[i];
        if (symbol->is_count) {
            print_count(text, graph, i);
            continue;
        }
        text_add(text, "/* s%d is dynamic, from %" PRId64, i, symbol->low);
        if (symbol->high != INT64_MAX)
            text_add(text, " to %" PRId64, symbol->high);
        text_add(text, ", and %" PRId64 " in the example. */\n", symbol->hint);
    }
    FOR_EACH (guard, graph->guards) {
        if (guard_is_limit(guard) || expr_has_count(guard->value))
            continue;
        text_add(text, "/* The sizes must satisfy ");
        expr_print(text, guard->value);
        text_add(text, " %s 0. */\n", guard->exact ? "==" : ">=");
    }
}

static const char *places_of_ports(const Writer *writer) {
    Arena *arena = writer->arena;
    const char *library = constant_name(arena, writer->options->name);
    const ModelMethod *methods = writer->methods->each.items;
    int count = writer->methods->each.count;
    Constants constants = {text_start(arena), map_start(arena)};
    Text *text = &constants.text;
    const char *counter = string_format(arena, "%s_METHOD_COUNT", library);
    map_put(&constants.taken, counter, text);
    for (int i = 0; i < count; i++) {
        const Graph *graph = writer_graph(writer, i);
        const char *name = constant_name(arena, methods[i].model->name);
        const char *prefix = count > 1 ? string_format(arena, "%s_%s", library, name) : library;
        if (count > 1) {
            text_add(text, "\nenum {\n");
            add_constant(&constants, string_format(arena, "%s_METHOD_%s", library, name), i, NULL);
            text_add(text, "};\n");
        }
        print_places(&constants, prefix, "IN", graph->inputs.items, graph->inputs.count);
        print_places(&constants, prefix, "OUT", graph->outputs.items, graph->outputs.count);
        print_conditions(text, graph);
    }
    const Graph *first = writer_graph(writer, 0);
    if (count > 1)
        text_add(text, "\nenum { %s_INPUT_COUNT = %d, %s_OUTPUT_COUNT = %d }; /* of the first */\n",
                 library, first->inputs.count, library, first->outputs.count);
    text_add(text, "enum { %s = %d };\n", counter, count);
    return text->chars;
}

static void print_extents(Text *text, const Type *type, bool of_example) {
    text_add(text, "(const int64_t[]){");
    for (int axis = 0; axis < type->shape.rank; axis++) {
        Expr extent = type->shape.dim[axis];
        text_add(text, "%" PRId64 ", ",
                 of_example || expr_is_fixed(extent) ? expr_hint(extent) : (int64_t)-1);
    }
    text_add(text, "0}");
}

static void print_port(Text *text, const Port *port) {
    const Type *type = &port->node->type;
    text_add(text, "    {%s, \"%s\", %d, %d, ", c_string(text->arena, port->name),
             dtype_info[type->dtype].name, dtype_info[type->dtype].bytes, type->shape.rank);
    print_extents(text, type, false);
    text_add(text, ", ");
    print_extents(text, type, true);
    text_add(text, "},\n");
}

static void print_side(const Writer *writer, Text *text, bool of_inputs) {
    const char *name = writer->options->name, *side = of_inputs ? "input" : "output";
    int methods = writer->methods->each.count;
    text_add(text, "\nstatic const LIST(const %s_port) %ss[] = {\n", name, side);
    for (int method = 0; method < methods; method++) {
        const Graph *graph = writer_graph(writer, method);
        int count = of_inputs ? graph->inputs.count : graph->outputs.count;
        text_add(text, "  {(const %s_port[]){\n", name);
        for (int i = 0; i < count; i++)
            print_port(text, of_inputs ? &graph->inputs.items[i] : &graph->outputs.items[i]);
        text_add(text, "    {NULL}}, %d},\n", count);
    }
    text_add(text,
             "};\nconst %s_port *%s_method_%s(int method, int index) {\n"
             "  bool exists = method >= 0 && method < %d && index >= 0 && index < "
             "%ss[method].count;\n"
             "  return exists ? &%ss[method].items[index] : NULL;\n}\n",
             name, name, side, methods, side, side);
}

void print_ports(const Writer *writer, Text *text) {
    print_side(writer, text, true);
    print_side(writer, text, false);
    text_add(text, "\nconst char *%s_method_name(int method) {\n  switch (method) {\n",
             writer->options->name);
    for (int i = 0; i < writer->methods->each.count; i++)
        text_add(text, "  case %d: return %s;\n", i,
                 c_string(writer->arena, writer->methods->each.items[i].model->name));
    text_add(text, "  default: return NULL;\n  }\n}\n");
}

void write_shipped_files(Writer *writer) {
    Arena *arena = writer->arena;
    writer_add(
        writer, string_format(arena, "%s.h", writer->options->name),
        fill_hole(arena, shipped_text(writer, "model.h"), "$ports", places_of_ports(writer)));
    writer_add(writer, "example.c", shipped_text(writer, "example.c"));
    writer_add_source(writer, "standalone/shipped/model", NULL, shipped_text(writer, "model.c"));
    for (const ShippedFile *file = shipped_files; file->path; file++) {
        bool is_template = string_starts_with(file->path, own_folder) &&
                           !string_starts_with(file->path + strlen(own_folder), "bundle.");
        if (is_template)
            continue;
        int stem = (int)strlen(file->path) - 2;
        if (string_ends_with(file->path, ".c"))
            writer_add_source(writer, string_format(arena, "%.*s", stem, file->path), NULL,
                              file->text);
        else
            writer_add(writer, string_format(arena, "src/%s", file->path), file->text);
    }
}
