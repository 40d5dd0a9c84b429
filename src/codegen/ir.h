/* The loop IR: one kernel as nested loops of typed statements, the same for every device.
 * builder.h makes it, and print.h spells it. */
#ifndef TAPER_CODEGEN_IR_H
#define TAPER_CODEGEN_IR_H

#include "graph/ops.h"

/* An index has 32 bits in a function whose indices all fit, and else 64. */
typedef enum {
    IR_I8,
    IR_U8,
    IR_I16,
    IR_U16,
    IR_I32,
    IR_U32,
    IR_I64,
    IR_U64,
    IR_F32,
    IR_F64,
    IR_INDEX,
    IR_UNSIGNED_INDEX,
} Element;

/* Narrow indices keep a bit to spare, for the threads past the end and for partial sums. */
enum { NARROW_INDEX_LIMIT = INT32_MAX / 2 };

typedef enum { SPACE_REGISTERS, SPACE_GLOBAL, SPACE_SHARED, SPACE_COUNT } Space;

enum { MAX_ARRAY_RANK = 3 };

typedef struct {
    Element element;
    bool vector; /* an element for each SIMD lane */
    int run;     /* so many adjoining elements, which a GPU's thread moves at once; or 0 */
    Space space; /* any but the registers makes it a pointer into that space */
    bool read_only;
    int extents[MAX_ARRAY_RANK]; /* of an array, or zeros */
} ValueType;

/* The machine's arithmetic, for addresses and counters. A comparison gives 0 or 1. */
typedef enum {
    IR_MUL,
    IR_DIV,
    IR_MOD,
    IR_ADD,
    IR_SUB,
    IR_SHIFT_LEFT,
    IR_SHIFT_RIGHT,
    IR_LT,
    IR_GE,
    IR_EQ,
    IR_NE,
    IR_BIT_AND,
    IR_BIT_XOR,
    IR_AND,
    IR_OR,
    IR_MIN,
} Operator;

typedef enum {
    VALUE_VARIABLE, /* `name`, and `number` unless that is negative */
    VALUE_CONSTANT,
    VALUE_INDEX,  /* an expression, in which variable n is the IR's variable "i" n */
    VALUE_THREAD, /* a GPU thread's number in its block */
    VALUE_BLOCK,
    VALUE_OPERATOR,
    /* A graph's elementwise op on operands of `dtype`, with PyTorch's meaning. A comparison gives
     * all ones or all zeros. */
    VALUE_APPLY,
    VALUE_CALL, /* the prelude's function `name`, for `dtype` */
    VALUE_CAST,
    VALUE_ELEMENT, /* of an array, a run or a vector, or where a pointer points */
    VALUE_LIST,    /* an array's or a run's first elements; the rest are zeros */
} ValueKind;

#define ANY_DTYPE DTYPE_COUNT

/* An expression tree, which never changes. It is computed where a statement uses it. */
typedef const struct ValueNode *Value;
struct ValueNode {
    ValueKind kind;
    ValueType type;
    Arena *arena;
    const char *name;
    DType dtype;
    union {
        int number;
        Scalar constant;
        Expr index;
        Operator machine_op;
        Op op;
    };
    int count;
    const Value *operands;
};

typedef enum { UNROLL_DEFAULT, UNROLL_FULLY, UNROLL_BY_4, UNROLL_NEVER, UNROLL_COUNT } Unroll;

/* With the operands of each. */
typedef enum {
    STATEMENT_DECLARE, /* a variable, and its first value or NULL */
    STATEMENT_ASSIGN,  /* a variable or an element, and a value */
    STATEMENT_CALL,    /* the call */
    STATEMENT_BLOCK,
    STATEMENT_IF,   /* the condition */
    STATEMENT_LOOP, /* the counter, its start, its end and its stride */
    STATEMENT_CONTINUE,
    STATEMENT_RETURN,
    STATEMENT_BARRIER,
    /* The site, index and extent to report. A CPU's function returns, and a GPU's goes on. */
    STATEMENT_FAULT,
} StatementKind;

typedef struct Statement {
    StatementKind kind;
    Value operands[4];
    Unroll unroll; /* of a loop */
    bool is_rare;  /* a branch that only faults take */
    LIST(const struct Statement *) body;
} Statement;

typedef struct {
    LIST(Value) buffers; /* parameters, each a pointer */
    int first_symbol;    /* sizes are numbered from this, so that kernels can differ in it alone */
    LIST(int) symbols;   /* the sizes that it reads, in rising order */
    Value iteration;     /* the parameter that counts the enclosing loop */
    bool has_narrow_indices;
    LIST(Expr) large_indices; /* which are narrow at the example's sizes, but not at all others */
    int threads, waves_per_eu, shared_bytes; /* of a GPU's block */
    Statement block;
} Function;

#define IR_TYPE(name) ((ValueType){.element = IR_##name})
ValueType register_type(DType dtype, bool vector);
/* Of `width` adjoining elements. */
ValueType memory_type(DType dtype, int width);
ValueType pointer_to(ValueType type, Space space);
ValueType array_of(ValueType type, int extent);

Value ir_make(Arena *arena, struct ValueNode value);
Value ir_number(Arena *arena, int64_t number);
/* The result has the type of `a`. */
Value ir_operate(Value a, Operator machine_op, Value b);
Value ir_operate_with(Value a, Operator machine_op, int64_t b);
Value ir_add(Value a, Value b);
Value ir_plus(Value a, int64_t b);
Value ir_times(Value a, int64_t b);
Value ir_div(Value a, int64_t b);
Value ir_mod(Value a, int64_t b);
/* a * scale + b */
Value ir_scale_add(Value a, int64_t scale, Value b);
/* `a` if the condition is not zero. */
Value ir_select(Value condition, Value a, Value b);
Value ir_apply(Op op, DType dtype, ValueType result, int count, const Value *operands);
Value ir_cast(ValueType type, Value x);
Value ir_element(Value x, Value index);
Value ir_element_at(Value x, int index);
/* What the pointer points to, taken for this type. */
Value ir_dereference(ValueType type, Value pointer);

#endif
