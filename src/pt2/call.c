#include "pt2/call.h"

#include "pt2/counts.h"

#include <inttypes.h>
#include <string.h>

static const Value none = {.kind = VALUE_NONE};

static bool has_name(const Call *call, int position, const char *names) {
    const char *name = call->arguments[position].name;
    return word_is_among(name, strlen(name), names, "|");
}

bool call_is(const Call *call, const char *operators) {
    if (!string_starts_with(call->name, "aten."))
        return false;
    const char *name = call->name + strlen("aten.");
    return word_is_among(name, strcspn(name, "."), operators, " ");
}

const Value *arg_at(Call *call, int position) {
    if (position >= call->argument_count)
        return &none;
    call->arguments[position].was_read = true;
    return &call->arguments[position].value;
}

const Value *arg(Call *call, const char *name) {
    for (int i = 0; i < call->argument_count; i++)
        if (has_name(call, i, name))
            return arg_at(call, i);
    return &none;
}

Json *arg_graph_at(Call *call, int position) {
    if (arg_at(call, position)->kind != VALUE_GRAPH)
        damaged("an argument that should be a graph is not");
    return arg_at(call, position)->json;
}

bool arg_is_given(Call *call, const char *name) {
    return arg(call, name)->kind != VALUE_NONE;
}

void arg_ignore(Call *call, const char *names) {
    for (int i = 0; i < call->argument_count; i++)
        call->arguments[i].was_read |= has_name(call, i, names);
}

static _Noreturn void wrong_kind(const Value *value, const char *wanted) {
    if (value->kind == VALUE_NUMBER)
        unsupported("it needs %s that is known before the run, and this one depends on data",
                    wanted);
    if (value->kind == VALUE_SUBCLASS)
        unsupported("the weight '%.200s' is a tensor subclass, whose code for this is not in the "
                    "file; save the program after run_decompositions()",
                    value->string);
    if (value->kind == VALUE_DISTANCE)
        unsupported("it needs a stride or offset whose formula is not supported");
    if (value->kind == VALUE_NONE)
        damaged("an argument that should be %s is missing", wanted);
    unsupported("it is supported only where a certain argument is %s", wanted);
}

Node *value_tensor(const Value *value) {
    if (value->kind != VALUE_TENSOR)
        wrong_kind(value, "a tensor");
    return value->node;
}

Expr value_size(Call *call, const Value *value) {
    if (value->kind == VALUE_NUMBER && dtype_of(value->node) == I64)
        return number_as_size(call, value->node);
    if (value->kind != VALUE_INTEGER && value->kind != VALUE_BOOL)
        wrong_kind(value, "an integer");
    return value->integer;
}

int64_t pin_size(Call *call, Expr size) {
    if (expr_has_count(size))
        wrong_kind(&(Value){.kind = VALUE_NUMBER}, "an integer");
    int64_t example = expr_hint(size);
    graph_assume_eq(call->graph, size, fixed(example));
    return example;
}

int64_t value_int(Call *call, const Value *value) {
    return pin_size(call, value_size(call, value));
}

double value_real(Call *call, const Value *value) {
    if (value->kind == VALUE_REAL)
        return value->real;
    if (value->kind != VALUE_INTEGER && value->kind != VALUE_BOOL)
        wrong_kind(value, "a number");
    return (double)value_int(call, value);
}

Node *value_as(Call *call, const Value *value, DType dtype) {
    if (value->kind == VALUE_NUMBER && value->node->graph != call->graph) /* see run_again */
        return graph_add_input(call->graph, "blank", (Type){.dtype = dtype});
    if (value->kind == VALUE_TENSOR || value->kind == VALUE_NUMBER)
        return op_cast(value->node, dtype);
    if (value->kind == VALUE_REAL)
        return op_real(call->graph, dtype, value->real);
    Expr size = value_size(call, value);
    return expr_is_fixed(size) ? op_integer(call->graph, dtype, size.constant)
                               : op_cast(op_extent(call->graph, size), dtype);
}

Node *arg_self(Call *call) {
    return value_tensor(arg_at(call, 0));
}

Node *arg_tensor(Call *call, const char *name) {
    return value_tensor(arg(call, name));
}

Node *arg_optional_tensor(Call *call, const char *name) {
    return arg_is_given(call, name) ? arg_tensor(call, name) : NULL;
}

Node **arg_tensors(Call *call, const char *name, int *count) {
    const Value *list = arg(call, name);
    if (list->kind != VALUE_LIST)
        wrong_kind(list, "a list of tensors");
    Node **nodes = NEW_ARRAY(call->scratch, Node *, list->count);
    for (int i = 0; i < list->count; i++)
        nodes[i] = list->items[i].kind == VALUE_NONE ? NULL : value_tensor(&list->items[i]);
    *count = list->count;
    return nodes;
}

Node *arg_as(Call *call, const char *name, DType dtype) {
    return value_as(call, arg(call, name), dtype);
}

Node *arg_as_or(Call *call, const char *name, DType dtype, double otherwise) {
    return arg_is_given(call, name) ? arg_as(call, name, dtype)
                                    : op_real(call->graph, dtype, otherwise);
}

Expr arg_size(Call *call, const char *name, Expr otherwise) {
    return arg_is_given(call, name) ? value_size(call, arg(call, name)) : otherwise;
}

/* None is an empty list, and a single value a list of one. */
static const Value *items_of(const Value *value, int *count) {
    *count = value->kind == VALUE_LIST ? value->count : value->kind != VALUE_NONE;
    return value->kind == VALUE_LIST ? value->items : value;
}

Shape arg_shape(Call *call, const char *name) {
    int count;
    const Value *items = items_of(arg(call, name), &count);
    Shape shape = {0};
    for (int i = 0; i < count; i++)
        shape_push(&shape, value_size(call, &items[i]));
    return shape;
}

int64_t arg_int(Call *call, const char *name, int64_t otherwise) {
    return pin_size(call, arg_size(call, name, fixed(otherwise)));
}

double arg_real(Call *call, const char *name, double otherwise) {
    return arg_is_given(call, name) ? value_real(call, arg(call, name)) : otherwise;
}

bool arg_bool(Call *call, const char *name, bool otherwise) {
    return arg_int(call, name, otherwise) != 0;
}

void arg_ints(Call *call, const char *name, int count, int64_t otherwise, int64_t *values) {
    int given;
    const Value *items = items_of(arg(call, name), &given);
    if (given > 1 && given != count)
        reject("'%s' has %d values, and should have %d", name, given, count);
    for (int i = 0; i < count; i++)
        values[i] = given ? value_int(call, &items[given == 1 ? 0 : i]) : otherwise;
}

const char *arg_string(Call *call, const char *name, const char *otherwise) {
    const Value *value = arg(call, name);
    if (value->kind != VALUE_NONE && value->kind != VALUE_STRING)
        wrong_kind(value, "a string");
    return value->kind == VALUE_NONE ? otherwise : value->string;
}

DType arg_dtype(Call *call, const char *name, DType otherwise) {
    const Value *value = arg(call, name);
    if (value->kind != VALUE_NONE && value->kind != VALUE_DTYPE)
        wrong_kind(value, "a dtype");
    return value->kind == VALUE_NONE ? otherwise : dtype_of_code(value->integer.constant);
}

int wrap_axis(int64_t axis, int rank) {
    int count = rank ? rank : 1;
    if (axis < -count || axis >= count)
        reject("there is no dimension %" PRId64 " among %d", axis, rank);
    return (int)(axis < 0 ? axis + count : axis);
}

int arg_axis(Call *call, const char *name, int otherwise, int rank) {
    return wrap_axis(arg_int(call, name, otherwise), rank);
}

Axes arg_axes(Call *call, const char *name, int rank) {
    int count;
    const Value *items = items_of(arg(call, name), &count);
    Axes axes = 0;
    for (int i = 0; i < count; i++)
        axes |= AXIS(wrap_axis(value_int(call, &items[i]), rank));
    return count ? axes & all_axes(rank) : all_axes(rank);
}

void give_value(Call *call, Value value) {
    PUSH(call->scratch, call->results, value);
}

void give(Call *call, Node *tensor) {
    give_value(call, tensor ? (Value){.kind = VALUE_TENSOR, .node = tensor} : none);
}

DType recorded_dtype(const Call *call) {
    return meta_dtype(call->first_meta);
}
