/* Names, and the arguments that refer to them. */
#include "pt2/importer.h"

typedef struct {
    Value value;
    const char *refused_by, *reason;
} Binding;

Scope *scope_create(Importer *importer, Json *graph) {
    Scope *scope = NEW(importer->scratch, Scope);
    *scope = (Scope){json_field(graph, "tensor_values"), map_start(importer->scratch)};
    return scope;
}

Json *scope_meta(const Scope *scope, const char *name) {
    Json *meta = json_find(scope->tensor_metas, name);
    if (!meta)
        damaged("it records no type for the tensor '%.200s'", name);
    return meta;
}

static Binding *add_binding(Importer *importer, const char *name) {
    Binding *binding = NEW(importer->scratch, Binding);
    map_put(&importer->scope->bindings, name, binding);
    return binding;
}

void scope_bind(Importer *importer, const char *name, Value value) {
    if (value.kind == VALUE_TENSOR) {
        value.json = scope_meta(importer->scope, name);
        if (!value.alias)
            value.alias = alias_create(importer, value.node);
    }
    add_binding(importer, name)->value = value;
}

void scope_bind_refused(Importer *importer, const char *name, const char *operator_name,
                        const char *reason) {
    *add_binding(importer, name) = (Binding){.refused_by = operator_name, .reason = reason};
}

Value scope_placeholder(Importer *importer, const char *name) {
    Json *meta = json_find(importer->scope->tensor_metas, name);
    if (!meta)
        return (Value){.kind = VALUE_INTEGER, .integer = fixed(1)};
    Json *sizes = json_field(meta, "sizes");
    Shape shape = {0};
    for (int i = 0; i < json_count(sizes); i++) {
        Expr size;
        sizes_read(importer, json_item(sizes, i), &size);
        shape_push(&shape, size);
    }
    int64_t code = json_integer(json_field(meta, "dtype"));
    DType dtype = dtype_code_is_known(code) ? dtype_of_code(code) : F32;
    if (meta_is_complex(meta)) {
        dtype = code == complex_dtype_code(F64) ? F64 : F32;
        shape_push(&shape, fixed(2));
    }
    Node *ones = op_broadcast(op_integer(importer->graph, dtype, 1), shape);
    return (Value){.kind = VALUE_TENSOR, .node = ones};
}

static Value look_up(Importer *importer, const char *name) {
    const Binding *binding = map_get(&importer->scope->bindings, name);
    if (!binding)
        damaged("'%.200s' is used before it is computed", name);
    if (binding->refused_by && importer->in_unused_call)
        unsupported("it reads a result that is refused");
    if (binding->refused_by) {
        importer_add_missing(importer, binding->refused_by, binding->reason);
        scope_bind(importer, name, scope_placeholder(importer, name));
        return look_up(importer, name);
    }
    Value value = binding->value;
    if (value.alias)
        value.node = alias_read(value.alias);
    return value;
}

static const struct {
    const char *list, *item;
} list_tags[] = {
    {"as_tensors", "as_tensor"},     {"as_optional_tensors", "as_optional_tensor"},
    {"as_ints", "as_int"},           {"as_sym_ints", "as_sym_int"},
    {"as_floats", "as_float"},       {"as_sym_floats", "as_sym_float"},
    {"as_bools", "as_bool"},         {"as_sym_bools", "as_sym_bool"},
    {"as_strings", "as_string"},     {"as_int_lists", "as_ints"},
    {"as_float_lists", "as_floats"}, {"as_nested_tensors", "as_tensors"},
};

static Value resolve_tagged(Importer *importer, const char *tag, Json *json) {
    if (string_equal(tag, "as_tensor"))
        return look_up(importer, json_text_at(json, "name"));
    if (string_equal(tag, "as_name"))
        return look_up(importer, json_text(json));
    if (string_equal(tag, "as_none"))
        return (Value){.kind = VALUE_NONE};
    if (string_equal(tag, "as_int"))
        return (Value){.kind = VALUE_INTEGER, .integer = fixed(json_integer(json))};
    if (string_equal(tag, "as_bool"))
        return (Value){.kind = VALUE_BOOL, .integer = fixed(json_truth(json))};
    if (string_equal(tag, "as_float"))
        return (Value){.kind = VALUE_REAL, .real = json_real(json)};
    if (string_equal(tag, "as_complex"))
        return (Value){.kind = VALUE_COMPLEX,
                       .real = json_real(json_field(json, "real")),
                       .imaginary = json_real(json_field(json, "imag"))};
    if (string_equal(tag, "as_string"))
        return (Value){.kind = VALUE_STRING, .string = json_text(json)};
    if (string_equal(tag, "as_scalar_type"))
        return (Value){.kind = VALUE_DTYPE, .integer = fixed(json_integer(json))};
    if (string_equal(tag, "as_graph"))
        return (Value){.kind = VALUE_GRAPH, .json = json_field(json, "graph")};
    for (int i = 0; i < COUNT_OF(list_tags); i++) {
        if (!string_equal(tag, list_tags[i].list))
            continue;
        Value list = {.kind = VALUE_LIST, .count = json_count(json)};
        list.items = NEW_ARRAY(importer->scratch, Value, list.count);
        for (int k = 0; k < list.count; k++)
            list.items[k] = resolve_tagged(importer, list_tags[i].item, json_item(json, k));
        return list;
    }
    if (string_starts_with(tag, "as_sym_") || string_equal(tag, "as_optional_tensor"))
        return scope_resolve(importer, json);
    if (string_equal(tag, "as_memory_format"))
        return (Value){.kind = VALUE_OTHER, .integer = fixed(json_integer(json))};
    return (Value){.kind = VALUE_OTHER};
}

Value scope_resolve(Importer *importer, Json *argument) {
    const char *tag;
    Json *json = json_union(argument, &tag);
    return resolve_tagged(importer, tag, json);
}
