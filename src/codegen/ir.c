/* Types, and the values that are made of other values. */
#include "codegen/ir.h"

#include <string.h>

ValueType memory_type(DType dtype, int width) {
    static const Element elements[DTYPE_COUNT] = {
        [BOOL] = IR_U8, [U8] = IR_U8,   [I8] = IR_I8,    [I16] = IR_I16, [I32] = IR_I32,
        [I64] = IR_I64, [F16] = IR_U16, [BF16] = IR_U16, [F32] = IR_F32, [F64] = IR_F64};
    return (ValueType){elements[dtype], .run = width > 1 ? width : 0};
}

ValueType register_type(DType dtype, bool vector) {
    return (ValueType){memory_type(register_dtype(dtype), 1).element, .vector = vector};
}

ValueType pointer_to(ValueType type, Space space) {
    type.space = space;
    return type;
}

ValueType array_of(ValueType type, int extent) {
    memmove(type.extents + 1, type.extents, sizeof type.extents - sizeof *type.extents);
    type.extents[0] = extent;
    return type;
}

Value ir_make(Arena *arena, struct ValueNode value) {
    value.arena = arena;
    if (value.count)
        value.operands = arena_copy(arena, value.operands, (size_t)value.count, sizeof(Value));
    return arena_copy(arena, &value, 1, sizeof value);
}

Value ir_number(Arena *arena, int64_t number) {
    return ir_make(arena, (struct ValueNode){VALUE_INDEX, IR_TYPE(INDEX), .index = fixed(number)});
}

static bool is_number(Value x, int64_t number) {
    return x->kind == VALUE_INDEX && expr_is(x->index, number);
}

Value ir_operate(Value a, Operator machine_op, Value b) {
    if (machine_op == IR_ADD ? is_number(b, 0)
                             : (machine_op == IR_MUL || machine_op == IR_DIV) && is_number(b, 1))
        return a;
    return ir_make(a->arena, (struct ValueNode){VALUE_OPERATOR, a->type, .machine_op = machine_op,
                                                .count = 2, (Value[]){a, b}});
}

Value ir_operate_with(Value a, Operator machine_op, int64_t b) {
    return ir_operate(a, machine_op, ir_number(a->arena, b));
}

Value ir_add(Value a, Value b) {
    return ir_operate(a, IR_ADD, b);
}

Value ir_plus(Value a, int64_t b) {
    return ir_operate_with(a, IR_ADD, b);
}

Value ir_times(Value a, int64_t b) {
    return ir_operate_with(a, IR_MUL, b);
}

Value ir_div(Value a, int64_t b) {
    return ir_operate_with(a, IR_DIV, b);
}

Value ir_mod(Value a, int64_t b) {
    return ir_operate_with(a, IR_MOD, b);
}

Value ir_scale_add(Value a, int64_t scale, Value b) {
    return ir_add(ir_times(a, scale), b);
}

Value ir_apply(Op op, DType dtype, ValueType result, int count, const Value *operands) {
    return ir_make(operands[0]->arena, (struct ValueNode){VALUE_APPLY, result, .dtype = dtype,
                                                          .op = op, count, operands});
}

Value ir_select(Value condition, Value a, Value b) {
    return ir_apply(OP_where, I64, a->type, 3, (Value[]){condition, a, b});
}

Value ir_cast(ValueType type, Value x) {
    return ir_make(x->arena, (struct ValueNode){VALUE_CAST, type, .count = 1, &x});
}

Value ir_element(Value x, Value index) {
    ValueType type = x->type;
    if (type.extents[0]) {
        memmove(type.extents, type.extents + 1, sizeof type.extents - sizeof *type.extents);
        type.extents[MAX_ARRAY_RANK - 1] = 0;
    } else {
        type = (ValueType){type.element, .run = type.space ? type.run : 0};
    }
    return ir_make(x->arena,
                   (struct ValueNode){VALUE_ELEMENT, type, .count = 2, (Value[]){x, index}});
}

Value ir_element_at(Value x, int index) {
    return ir_element(x, ir_number(x->arena, index));
}

Value ir_dereference(ValueType type, Value pointer) {
    return ir_element_at(ir_cast(pointer_to(type, pointer->type.space), pointer), 0);
}
