/* Builds a kernel's loop IR. The scopes, the formulas and their arithmetic are the same for every
 * device. cpu/ and gpu/ add the loops that their schedules ask for, and their ways to memory. */
#ifndef TAPER_CODEGEN_BUILDER_H
#define TAPER_CODEGEN_BUILDER_H

#include "codegen/ir.h"
#include "lower/kernel.h"

/* A scope joins its parent's body when it closes. Until then the parent can gain statements that
 * come before it, which is how work is hoisted out of loops. */
typedef struct Scope {
    struct Scope *parent;
    Statement *statement;
    Variables defines;
    Map known; /* the values computed here */
} Scope;

/* The value of each of the kernel's variables. */
typedef struct {
    Expr values[KERNEL_VARIABLES];
    /* Where a value mentions the lane, the point is a vector of elements, and so many exist. */
    Expr active;
    /* A GPU's thread holds an array of `width` neighbouring points, and this is number `place`. */
    int place, width;
} Point;

typedef struct Builder Builder;

typedef struct {
    bool has_vectors; /* and then the prelude has most functions for vectors alone */
    Value (*load)(Builder *b, const Formula *load, const Point *point);
    /* One that the schedule has not computed already. */
    Value (*reduce)(Builder *b, const Formula *reduction, const Point *point);
} Backend;

struct Builder {
    Arena *arena;
    ExprPool *pool;
    const Device *device;
    const Kernel *kernel;
    const Backend *backend;
    struct CpuBuilder *cpu; /* what the back end keeps */
    struct GpuBuilder *gpu;
    Function *function;
    Value *buffers; /* a pointer for each of the kernel's */
    Scope *scope;
    int names;
    bool hoists_fixed_loads;
};

/* builder.c: leaves, statements and scopes. */
/* The function has no parameters yet, and all that it makes lives in `arena`. */
Builder builder_start(Arena *arena, ExprPool *pool, const Device *device, const Kernel *kernel,
                      const Backend *backend);
Value buffer_pointer(const Builder *b, const Buffer *buffer);
Value number(Builder *b, int64_t value);
Value constant(Builder *b, DType dtype, Scalar value);
Value index_of(Builder *b, Expr e);
/* The function's indices must be wide enough for `e`. */
void require_index_range(Builder *b, Expr e);
Value variable(Builder *b, ValueType type, const char *name);
Value fresh_variable(Builder *b, ValueType type, const char *prefix);
/* The one that expressions know by this id. */
Value index_variable(Builder *b, int id);
Value list_of(Builder *b, int count, const Value *elements);
/* The operands end with NULL. */
Value call_with(Builder *b, ValueType type, const char *name, DType dtype, const Value *operands);
#define CALL_FOR(b, type, name, dtype, ...) \
    call_with(b, type, name, dtype, (Value[]){__VA_ARGS__, NULL})
#define PERFORM(b, name, dtype, ...) \
    add_statement(b, (Statement){.kind = STATEMENT_CALL, \
                                 {CALL_FOR(b, IR_TYPE(I32), name, dtype, __VA_ARGS__)}})

void add_statement(Builder *b, Statement statement);
/* These three return the variable. `initial` may be NULL. */
Value declare(Builder *b, Value variable, Value initial);
Value let(Builder *b, ValueType type, const char *name, Value initial);
Value define(Builder *b, Value value);
/* The same, unless an equal value has been defined by this function already. */
Value define_once(Builder *b, Value value);
void assign(Builder *b, Value target, Value value);
/* `kind` is STATEMENT_CONTINUE or STATEMENT_RETURN. */
void leave_if(Builder *b, StatementKind kind, Value condition);
void skip_from(Builder *b, Value x, Value end);

/* Nothing that depends on the variables `defines` is hoisted out of the scope. */
void open_block(Builder *b, Variables defines);
void open_if(Builder *b, Variables defines, Value condition);
/* Returns the counter. */
Value open_loop(Builder *b, Value counter, Value start, Value end, int64_t stride, Unroll unroll);
void close_scopes(Builder *b, int count);
/* The outermost open scope in which all these variables have their values. */
Scope *scope_defining(const Builder *b, Variables variables);
/* NULL if no open scope knows the key. */
Value recall(const Builder *b, const void *key, size_t key_bytes);
Value remember(Builder *b, const void *key, size_t key_bytes, Value value);

/* vectors.c: between scalars and SIMD vectors. */
Expr lane_variable(const Builder *b);
Value as_vector(Builder *b, DType dtype, Value value);
/* Opens a loop over the point's active lanes. */
void open_lanes(Builder *b, const Point *point);
/* Its element in that loop's lane; a scalar is the same in all. */
Value in_lane(Builder *b, Value value);
/* Opens that loop to make a vector of one element at a time. */
Value start_vector(Builder *b, DType dtype, const Point *point);
Value finish_vector(Builder *b, DType dtype, Value lanes, Value element);

/* operations.c: arithmetic on values of a dtype. */
Value combine(Builder *b, Op op, DType dtype, Value x, Value y);
/* x * y + sum, with one rounding. It defines no variable. */
Value multiply_add(DType dtype, Value x, Value y, Value sum);
Value apply(Builder *b, const Formula *formula, const Value *operands, const Point *point);
/* The index, or -1 after a fault. */
Value check_index(Builder *b, const Formula *check, Value index, const Point *point);

/* formulas.c */
Expr at_point(Expr e, const Point *point);
Expr offset_at(const Access *access, const Point *point);
bool varies_by_lane(const Formula *formula, const Point *point);
Value recall_formula(const Builder *b, const Formula *formula, const Point *point);
void remember_formula(Builder *b, const Formula *formula, const Point *point, Value value);
Value value_of(Builder *b, const Formula *formula, const Point *point);
/* A variable that holds what the reduction of nothing gives. */
Value start_total(Builder *b, const Formula *reduction, bool vector);
/* Adds the point's term. If it is `masked`, the lanes past the end count for nothing. */
void accumulate(Builder *b, const Formula *reduction, const Point *point, Value total, bool masked);

#endif
