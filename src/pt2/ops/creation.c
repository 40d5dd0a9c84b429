/* New tensors, copies and casts. */
#include "pt2/counts.h"
#include "pt2/importer.h"
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

#include <math.h>

/* The variant is the value, unless an argument gives one. What PyTorch leaves unset is zero. */
static Node *full_of(Call *call, Shape shape) {
    arg_ignore(call, "self|dtype|stride|physical_layout");
    return op_broadcast(arg_as_or(call, "fill_value|value|s", recorded_dtype(call), call->variant),
                        shape);
}

static Node *full(Call *call) {
    return full_of(call, arg_shape(call, "size"));
}

static Node *full_like(Call *call) {
    return full_of(call, arg_self(call)->type.shape);
}

static bool is_real(const Value *value) {
    return value->kind == VALUE_REAL;
}

/* Either end may be negative, which a count cannot be. */
static Expr span_of_range(Call *call) {
    bool has_number = arg(call, "start")->node || arg(call, "end")->node;
    if (!has_number || !arg_is_given(call, "start"))
        return expr_sub(arg_size(call, "end", fixed(0)), arg_size(call, "start", fixed(0)));
    Node *start = arg_as(call, "start", I64), *end = arg_as(call, "end", I64);
    if (arg_int(call, "step", 1) < 0)
        return expr_times(number_as_size(call, op_sub(start, end)), -1);
    return number_as_size(call, op_sub(end, start));
}

static Node *arange(Call *call) {
    Graph *graph = call->graph;
    arg_ignore(call, "dtype");
    DType dtype = recorded_dtype(call), wide = I64;
    Expr count;
    if (is_real(arg(call, "start")) || is_real(arg(call, "end")) || is_real(arg(call, "step"))) {
        double span = arg_real(call, "end", 0) - arg_real(call, "start", 0);
        double steps = ceil(span / arg_real(call, "step", 1));
        if (!(steps >= 0 && steps < 0x1p62))
            reject("its range is not valid");
        count = fixed((int64_t)steps);
        wide = is_float(dtype) ? F64 : I64;
    } else {
        Expr span = span_of_range(call);
        count = expr_ceil_div(span, fixed(arg_int(call, "step", 1)));
    }
    Node *steps = op_mul(op_cast(op_iota(graph, count), wide), arg_as_or(call, "step", wide, 1));
    return op_cast(op_add(steps, arg_as_or(call, "start", wide, 0)), dtype);
}

static Node *same(Call *call) {
    return arg_self(call);
}

/* The part itself, so that a write to it lasts. */
static Node *part_of_subclass(Call *call) {
    const Value *whole = arg_at(call, 0);
    if (whole->kind != VALUE_SUBCLASS)
        unsupported("it takes apart a tensor subclass that is no weight");
    const char *name =
        string_format(call->scratch, "%s.%s", whole->string, arg_string(call, "attr", ""));
    Alias *memory = map_get(&call->importer->parts, name);
    if (!memory)
        damaged("it has no values for the weight '%.300s'", name);
    Node *part = alias_read(memory);
    Geometry recorded = meta_geometry(call->first_meta);
    Type type = {recorded_dtype(call), .shape = shape_fixed(recorded.rank, recorded.sizes)};
    if (type.dtype != dtype_of(part) || !shape_same(&type.shape, &part->type.shape))
        damaged("the weight '%.300s' is %s, and the program takes it for %s", name,
                type_describe(call->scratch, &part->type), type_describe(call->scratch, &type));
    give_value(call, (Value){.kind = VALUE_TENSOR, .node = part, .alias = memory});
    return NULL;
}

static Node *detach(Call *call) {
    return op_detach(arg_self(call));
}

static Node *convert(Call *call) {
    Node *x = arg_self(call);
    arg_ignore(call, "dtype|other");
    call->copies = arg_bool(call, "copy", false);
    /* A view is replayed on tensors of other dtypes, which it must leave alone. */
    bool keeps_dtype = meta_dtype(arg_at(call, 0)->json) == recorded_dtype(call) && !call->copies &&
                       call->row->flags & VIEW_IF_POSSIBLE;
    return keeps_dtype ? x : op_cast(x, recorded_dtype(call));
}

static Node *copy(Call *call) {
    Node *target = arg_self(call), *source = arg_as(call, "src", dtype_of(target));
    while (rank_of(source) > rank_of(target))
        source = op_squeeze(source, 0);
    return op_broadcast(source, target->type.shape);
}

const Operator creation_operators[] = {
    {"zeros empty empty_strided empty_permuted new_zeros new_empty new_empty_strided full new_full "
     "scalar_tensor",
     full, 0, 0},
    {"ones new_ones", full, 1, 0},
    {"zeros_like empty_like full_like zero fill", full_like, 0, 0},
    {"ones_like", full_like, 1, 0},
    {"arange", arange, 0, 0},
    {"clone lift_fresh_copy alias_copy", same, 0, 0},
    {"detach_copy", detach, 0, 0},
    {"detach", detach, 0, VIEW},
    {"alias lift_fresh positive resolve_conj resolve_neg", same, 0, VIEW},
    {"contiguous", same, 0, VIEW_IF_POSSIBLE},
    {"to type_as", convert, 0, VIEW_IF_POSSIBLE},
    {"_to_copy prims.convert_element_type.default "
     "quantized_decomposed.convert_element_type.no_fuse",
     convert, 0, 0},
    {"export.access_subclass_inner_tensor.default", part_of_subclass, 0, 0},
    {"copy", copy, 0, 0},
    {0},
};
