#include "graph/print.h"

#include "graph/fields.h"

#include <inttypes.h>
#include <string.h>

static void print_scalar(Text *text, DType dtype, Scalar value) {
    if (is_float(dtype))
        text_add_real(text, value.real);
    else
        text_add(text, "%" PRId64, value.integer);
}

static void print_shape(Text *text, const Shape *shape) {
    text_add(text, "%s", shape_describe(text->arena, shape));
}

static void print_type(Text *text, const Type *type) {
    text_add(text, " %s", dtype_info[type->dtype].short_name);
    print_shape(text, &type->shape);
}

static void print_axes(Text *text, Axes axes) {
    text_add(text, "[");
    for (int axis = 0; axis < MAX_RANK; axis++)
        if (axes & AXIS(axis))
            text_add(text, "%s%d", axes & (AXIS(axis) - 1) ? ", " : "", axis);
    text_add(text, "]");
}

static void print_item(Text *text, const Field *field, DType dtype, const void *item) {
    const int64_t *integer = item;
    switch (field->type) {
    case FIELD_INTEGER: text_add(text, "%" PRId64, *integer); break;
    case FIELD_WORD: text_add(text, "%s", field->words[*integer]); break;
    case FIELD_DTYPE: text_add(text, "%s", dtype_info[*integer].short_name); break;
    case FIELD_REAL: text_add_real(text, *(const double *)item); break;
    case FIELD_SCALAR: print_scalar(text, dtype, *(const Scalar *)item); break;
    case FIELD_EXPR: expr_print(text, *(const Expr *)item); break;
    case FIELD_AXES: print_axes(text, *integer); break;
    case FIELD_SHAPE: print_shape(text, item); break;
    }
}

static bool holds_default(const Field *field, const char *items, int count) {
    const Expr usual = fixed(field->absent == FIELD_ONE); /* begins with that int64_t */
    size_t bytes = field_item_bytes(field);
    bool same = field->absent != FIELD_REQUIRED;
    for (int i = 0; same && i < count; i++)
        same = memcmp(items + (size_t)i * bytes, &usual, bytes) == 0;
    return same;
}

static void print_field(Text *text, const Node *node, const Field *field) {
    const char *items = (const char *)node->at + field->offset;
    const Node *first = input_of(node, 0);
    int count = field_item_count(field, first ? rank_of(first) : 0);
    if (holds_default(field, items, count))
        return;
    bool list = field->repeat != FIELD_SINGLE;
    text_add(text, " %s=%s", field->name, list ? "[" : "");
    for (int i = 0; i < count; i++) {
        text_add(text, "%s", i ? ", " : "");
        print_item(text, field, dtype_of(node), items + (size_t)i * field_item_bytes(field));
    }
    text_add(text, "%s", list ? "]" : "");
}

static bool is_row_major(const Weight *weight) {
    uint64_t stride = 1;
    for (int axis = weight->rank - 1; axis >= 0; axis--) {
        if ((uint64_t)weight->strides[axis] != stride)
            return false;
        stride *= (uint64_t)weight->shape[axis];
    }
    return true;
}

static void print_weight(Text *text, const Node *node) {
    const Weight *weight = node->at->weight;
    text_add_quoted(text, weight->name);
    print_type(text, &node->type);
    if (weight->role != WEIGHT_PARAMETER)
        text_add(text, " role=%s", weight_role_words[weight->role]);
    if (!is_row_major(weight)) {
        Shape strides = shape_fixed(weight->rank, weight->strides);
        text_add(text, " strides=");
        print_shape(text, &strides);
    }
    if (weight->offset)
        text_add(text, " offset=%" PRId64, weight->offset);
    if (weight->storage && weight->storage->text)
        text_add(text, " %s", weight->storage->text);
}

void attributes_print(Text *text, const Node *node) {
    for (const Field *field = attribute_fields; field->name; field++)
        if (field->kind == op_info[node->op].attributes)
            print_field(text, node, field);
}

static void print_operation(Text *text, const Node *node, const int *numbers) {
    text_add(text, "(");
    for (int i = 0; i < node->input_count; i++) {
        text_add(text, "%s", i ? ", " : "");
        if (node->inputs[i])
            text_add(text, "%%%d", numbers[node->inputs[i]->id]);
        else
            text_add(text, "_");
    }
    text_add(text, ")");
    attributes_print(text, node);
    text_add(text, " :");
    print_type(text, &node->type);
}

static void end_line(Text *text, const char *layer) {
    if (layer && layer[0]) {
        text_add(text, " in ");
        text_add_quoted(text, layer);
    }
    text_add(text, "\n");
}

static void print_node(Text *text, const Node *node, const int *numbers) {
    text_add(text, "%%%d = %s", numbers[node->id], op_info[node->op].name);
    if (node->op == OP_input) {
        text_add(text, " ");
        text_add_quoted(text, node->graph->inputs.items[node->at->input.index].name);
        print_type(text, &node->type);
    } else if (node->op == OP_weight) {
        text_add(text, " ");
        print_weight(text, node);
    } else {
        print_operation(text, node, numbers);
    }
    end_line(text, node->layer);
}

static void print_sizes(Text *text, const Graph *graph) {
    for (int i = 0; i < graph->symbols.count; i++) {
        const Symbol *symbol = &graph->symbols.items[i];
        if (symbol->is_count) {
            text_add(text, "symbol s%d counts to ", i);
            expr_print(text, symbol->bound);
            text_add(text, "\n");
            continue;
        }
        text_add(text, "symbol s%d from %" PRId64, i, symbol->low);
        if (symbol->high != INT64_MAX)
            text_add(text, " to %" PRId64, symbol->high);
        text_add(text, " example %" PRId64 "\n", symbol->hint);
    }
    FOR_EACH (guard, graph->guards) {
        if (guard_is_limit(guard))
            continue;
        text_add(text, "guard ");
        expr_print(text, guard->value);
        text_add(text, " %s 0", guard->exact ? "==" : ">=");
        if (!expr_is(guard->waiver, 0)) {
            text_add(text, " unless ");
            expr_print(text, guard->waiver);
        }
        end_line(text, guard->layer);
    }
}

void graph_print(Text *text, const Graph *graph) {
    Arena *scratch = arena_create(text->arena);
    const bool *live = graph_live_nodes(scratch, graph);
    int *numbers = NEW_ARRAY(scratch, int, graph->nodes.count), next = 0;
    print_sizes(text, graph);
    for (int id = 0; id < graph->nodes.count; id++) {
        if (!live[id] && graph->nodes.items[id]->op != OP_input)
            continue;
        numbers[id] = next++;
        print_node(text, graph->nodes.items[id], numbers);
    }
    FOR_EACH (output, graph->outputs) {
        text_add(text, "output ");
        text_add_quoted(text, output->name);
        text_add(text, " %%%d\n", numbers[output->node->id]);
    }
    FOR_EACH (update, graph->updates)
        text_add(text, "update %%%d %%%d\n", numbers[update->target->id],
                 numbers[update->value->id]);
    FOR_EACH (update, graph->input_updates)
        text_add(text, "update %%%d %%%d\n", numbers[update->target->id],
                 numbers[update->value->id]);
    FOR_EACH (assertion, graph->assertions) {
        text_add(text, "forbid %%%d ", numbers[assertion->violated->id]);
        text_add_quoted(text, assertion->message);
        end_line(text, assertion->layer);
    }
    FOR_EACH (note, graph->notes) {
        text_add(text, "note ");
        text_add_quoted(text, note->text);
        end_line(text, note->layer);
    }
    arena_free(scratch);
}
