#include "support/graph_parse.h"

#include "base/integer.h"
#include "graph/counts.h"
#include "graph/expr_parse.h"
#include "graph/fields.h"
#include "graph/signature.h"
#include "support/recipe.h"
#include "support/tokens.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    Scanner *scanner;
    Graph *graph;
    Map nodes; /* by name */
} Parser;

static Shape parse_shape(Parser *parser) {
    Shape shape = {0};
    scan_token(parser->scanner, "[");
    while (scan_list_continues(parser->scanner, shape.rank, "]"))
        shape_push(&shape, scan_expr(parser->scanner));
    return shape;
}

static DType parse_dtype(Parser *parser) {
    const char *names[DTYPE_COUNT + 1] = {0};
    for (int i = 0; i < DTYPE_COUNT; i++)
        names[i] = dtype_info[i].short_name;
    return (DType)scan_choice(parser->scanner, names);
}

static Type parse_type(Parser *parser) {
    DType dtype = parse_dtype(parser);
    return (Type){.dtype = dtype, .shape = parse_shape(parser)};
}

static Scalar parse_scalar(Parser *parser, DType dtype) {
    Scalar value = is_float(dtype) ? (Scalar){.real = scan_real(parser->scanner)}
                                   : (Scalar){.integer = scan_integer(parser->scanner)};
    Scalar stored = scalar_convert(value, dtype, dtype);
    if (!is_float(dtype) && stored.integer != value.integer)
        reject("%" PRId64 " does not fit in %s", value.integer, dtype_info[dtype].short_name);
    return stored;
}

static Axes parse_axes(Parser *parser) {
    Axes axes = 0;
    scan_token(parser->scanner, "[");
    while (scan_list_continues(parser->scanner, axes != 0, "]")) {
        int64_t axis = scan_integer(parser->scanner);
        if (axis < 0 || axis >= MAX_RANK)
            reject("there is no axis %" PRId64, axis);
        axes |= AXIS(axis);
    }
    return axes;
}

static void parse_item(Parser *parser, const Field *field, DType dtype, void *item) {
    int64_t *integer = item;
    switch (field->type) {
    case FIELD_INTEGER: *integer = scan_integer(parser->scanner); break;
    case FIELD_WORD: *integer = scan_choice(parser->scanner, field->words); break;
    case FIELD_DTYPE: *integer = parse_dtype(parser); break;
    case FIELD_REAL: *(double *)item = scan_real(parser->scanner); break;
    case FIELD_SCALAR: *(Scalar *)item = parse_scalar(parser, dtype); break;
    case FIELD_EXPR: *(Expr *)item = scan_expr(parser->scanner); break;
    case FIELD_AXES: *integer = parse_axes(parser); break;
    case FIELD_SHAPE: *(Shape *)item = parse_shape(parser); break;
    }
}

static bool accept_key(Parser *parser, const char *key) {
    if (!accept_token(parser->scanner, key))
        return false;
    scan_token(parser->scanner, "=");
    return true;
}

static void parse_field(Parser *parser, const Field *field, const Node *first, Attributes *at) {
    Scanner *scanner = parser->scanner;
    char *item = (char *)at + field->offset;
    int count = field_item_count(field, first ? rank_of(first) : 0);
    bool given = accept_key(parser, field->name), list = given && field->repeat != FIELD_SINGLE;
    if (!given && field->absent == FIELD_REQUIRED)
        reject_token(scanner, string_format(scanner->arena, "'%s='", field->name));
    if (list)
        scan_token(scanner, "[");
    for (int i = 0; i < count; i++, item += field_item_bytes(field)) {
        if (list && i)
            scan_token(scanner, ",");
        if (given)
            parse_item(parser, field, first ? dtype_of(first) : (DType)at->constant.dtype, item);
        else
            *(int64_t *)item = field->absent == FIELD_ONE;
    }
    if (list)
        scan_token(scanner, "]");
}

static Node *parse_use(Parser *parser) {
    scan_token(parser->scanner, "%");
    const char *name = scan_word(parser->scanner);
    Node *node = map_get(&parser->nodes, name);
    if (!node)
        reject("%%%s is not defined", name);
    return node;
}

/* The layer comes last in a line, so it is read just before the line takes effect. */
static void parse_layer(Parser *parser) {
    Scanner *scanner = parser->scanner;
    parser->graph->layer = accept_token(scanner, "in") ? scan_quoted(scanner) : "";
}

static void parse_sizes(Parser *parser, const Weight *weight, const Shape *shape, int64_t *sizes) {
    if (!shape_is_fixed(shape) || shape->rank != weight->rank)
        reject("a weight needs a fixed extent and stride for each axis, not %s",
               shape_describe(parser->graph->arena, shape));
    for (int axis = 0; axis < shape->rank; axis++)
        sizes[axis] = shape->dim[axis].constant;
}

static void parse_layout(Parser *parser, Weight *weight) {
    int64_t stride = 1;
    for (int axis = weight->rank - 1; axis >= 0; axis--) {
        weight->strides[axis] = stride;
        stride = checked_mul(stride, weight->shape[axis]);
    }
    if (accept_key(parser, "strides")) {
        Shape strides = parse_shape(parser);
        parse_sizes(parser, weight, &strides, weight->strides);
    }
    if (accept_key(parser, "offset"))
        weight->offset = scan_integer(parser->scanner);
}

static Recipe parse_recipe(Parser *parser, const Weight *weight) {
    Scanner *scanner = parser->scanner;
    Recipe recipe = recipe_for_weight(weight);
    if (accept_key(parser, "values")) {
        LIST(Scalar) values = {0};
        scan_token(scanner, "[");
        while (scan_list_continues(scanner, values.count, "]"))
            PUSH(scanner->arena, values, parse_scalar(parser, weight->dtype));
        if (values.count != recipe.count)
            reject("the weight has %d values and needs %" PRId64, values.count, recipe.count);
        recipe.values = values.items;
        return recipe;
    }
    if (accept_key(parser, "seed"))
        recipe.seed = scan_integer(scanner);
    if (accept_key(parser, "range")) {
        scan_token(scanner, "[");
        recipe.low = scan_real(scanner);
        scan_token(scanner, ",");
        recipe.high = scan_real(scanner);
        scan_token(scanner, "]");
    }
    return recipe;
}

static Node *parse_weight(Parser *parser) {
    Weight *weight = NEW(parser->graph->arena, Weight);
    weight->name = scan_quoted(parser->scanner);
    Type type = parse_type(parser);
    weight->dtype = type.dtype;
    weight->rank = type.shape.rank;
    parse_sizes(parser, weight, &type.shape, weight->shape);
    if (accept_key(parser, "role"))
        weight->role = (WeightRole)scan_choice(parser->scanner, weight_role_words);
    parse_layout(parser, weight);
    peek_token(parser->scanner);
    const char *start = parser->scanner->at;
    Recipe recipe = parse_recipe(parser, weight);
    int length = (int)(parser->scanner->at - start);
    while (length && start[length - 1] == ' ')
        length--;
    Storage *storage = storage_of_recipe(parser->graph->arena, &recipe);
    storage->text = length ? string_format(parser->graph->arena, "%.*s", length, start) : NULL;
    weight->storage = storage;
    parse_layer(parser);
    return graph_make(parser->graph, OP_weight, 0, NULL, &(Attributes){.weight = weight});
}

static Node *parse_input(Parser *parser) {
    const char *name = scan_quoted(parser->scanner);
    Type type = parse_type(parser);
    parse_layer(parser);
    return graph_add_input(parser->graph, name, type);
}

static Node *parse_operation(Parser *parser, Op op) {
    Scanner *scanner = parser->scanner;
    LIST(Node *) inputs = {0};
    scan_token(scanner, "(");
    while (scan_list_continues(scanner, inputs.count, ")"))
        PUSH(scanner->arena, inputs, accept_token(scanner, "_") ? NULL : parse_use(parser));
    const Node *first = inputs.count ? inputs.items[0] : NULL;
    if ((first != NULL) != (op_info[op].least_inputs > 0))
        reject("%s takes %s input", op_info[op].name, first ? "no" : "a first");
    Attributes at;
    memset(&at, 0, sizeof at);
    for (const Field *field = attribute_fields; field->name; field++)
        if (field->kind == op_info[op].attributes)
            parse_field(parser, field, first, &at);
    bool typed = accept_token(scanner, ":");
    Type type = typed ? parse_type(parser) : (Type){0};
    parse_layer(parser);
    Node *node = graph_make(parser->graph, op, inputs.count, inputs.items, &at);
    if (typed && (type.dtype != dtype_of(node) || !shape_same(&type.shape, &node->type.shape)))
        reject("the result is %s, not %s", type_describe(scanner->arena, &node->type),
               type_describe(scanner->arena, &type));
    return node;
}

static void parse_definition(Parser *parser) {
    const char *name = scan_word(parser->scanner);
    if (map_get(&parser->nodes, name))
        reject("%%%s is defined twice", name);
    scan_token(parser->scanner, "=");
    int op = 0;
    while (op < OP_COUNT && !accept_token(parser->scanner, op_info[op].name))
        op++;
    if (op == OP_COUNT)
        reject_token(parser->scanner, "an operator");
    map_put(&parser->nodes, name,
            op == OP_input    ? parse_input(parser)
            : op == OP_weight ? parse_weight(parser)
                              : parse_operation(parser, (Op)op));
}

static Expr parse_count(Parser *parser) {
    scan_token(parser->scanner, "to");
    return graph_add_count(parser->graph, scan_expr(parser->scanner));
}

static Expr parse_range(Parser *parser) {
    Scanner *scanner = parser->scanner;
    scan_token(scanner, "from");
    int64_t low = scan_integer(scanner);
    int64_t high = accept_token(scanner, "to") ? scan_integer(scanner) : INT64_MAX;
    scan_token(scanner, "example");
    return graph_add_symbol(parser->graph, low, high, scan_integer(scanner));
}

static void parse_symbol(Parser *parser) {
    Scanner *scanner = parser->scanner;
    const char *name = string_format(scanner->arena, "s%d", parser->graph->symbols.count);
    scan_token(scanner, name);
    Expr symbol = accept_token(scanner, "counts") ? parse_count(parser) : parse_range(parser);
    map_put(&parser->scanner->symbols, name, arena_copy(scanner->arena, &symbol, 1, sizeof symbol));
}

static void parse_guard(Parser *parser) {
    Expr left = scan_expr(parser->scanner);
    bool exact = scan_choice(parser->scanner, (const char *const[]){">=", "==", NULL});
    Expr right = scan_expr(parser->scanner);
    Expr waiver = accept_token(parser->scanner, "unless") ? scan_expr(parser->scanner) : fixed(0);
    parse_layer(parser);
    if (!expr_is(waiver, 0))
        graph_add_guard(parser->graph, (Guard){expr_sub(left, right), exact, parser->graph->layer,
                                               .waiver = waiver});
    else if (!(exact ? graph_assume_eq(parser->graph, left, right)
                     : graph_assume_le(parser->graph, right, left)))
        reject("the example's sizes break the guard");
}

static void parse_update(Parser *parser) {
    Node *target = parse_use(parser);
    if (target->op != OP_weight && target->op != OP_input)
        reject("only a weight or an input can be updated");
    graph_add_update(parser->graph, target, parse_use(parser));
}

static void parse_line(Parser *parser) {
    Scanner *scanner = parser->scanner;
    if (accept_token(scanner, "%")) {
        parse_definition(parser);
    } else if (accept_token(scanner, "symbol")) {
        parse_symbol(parser);
    } else if (accept_token(scanner, "guard")) {
        parse_guard(parser);
    } else if (accept_token(scanner, "output")) {
        const char *name = scan_quoted(scanner);
        graph_add_output(parser->graph, name, parse_use(parser));
    } else if (accept_token(scanner, "update")) {
        parse_update(parser);
    } else if (accept_token(scanner, "forbid")) {
        Node *violated = parse_use(parser);
        const char *message = scan_quoted(scanner);
        parse_layer(parser);
        graph_add_assertion(parser->graph, violated, message);
    } else if (accept_token(scanner, "note")) {
        const char *note = scan_quoted(scanner);
        parse_layer(parser);
        graph_note(parser->graph, "%s", note);
    }
    if (peek_token(scanner) && !accept_token(scanner, "\n"))
        reject_token(scanner, "the end of the line");
    parser->graph->layer = "";
}

Graph *graph_parse(Arena *arena, const char *text) {
    Scanner scanner = {arena, text, .symbols = map_start(arena)};
    Parser parser = {&scanner, graph_create(arena), map_start(arena)};
    char place[32] = "";
    Blame blame;
    blame_push(&blame, NULL, place);
    for (int line = 1; peek_token(&scanner); line++) {
        snprintf(place, sizeof place, "line %d", line);
        parse_line(&parser);
    }
    blame_pop(&blame);
    for (int symbol = 0; symbol < parser.graph->symbols.count; symbol++)
        if (!parser.graph->symbols.items[symbol].is_count &&
            !signature_source(parser.graph, symbol, &(SymbolSource){0}))
            reject("no input's shape determines the symbol s%d", symbol);
    return parser.graph;
}
