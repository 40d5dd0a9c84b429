/* What the files of the code generator share: nested scopes of statements, and the values that
 * formulas have at the points of a tile. */
#ifndef TAPER_CODEGEN_CODER_H
#define TAPER_CODEGEN_CODER_H

#include "codegen/schedule.h"

/* A scope joins its parent's text when it closes. Until then the parent can gain statements that
 * come before it, which is how work moves out of loops. */
typedef struct Scope {
    struct Scope *parent;
    int depth;
    Text text;
    Variables defines;
    Map known; /* the values computed here */
} Scope;

typedef struct {
    Arena *arena;
    ExprPool *pool;
    const Device *device;
    const Kernel *kernel;
    const Schedule *schedule;
    Scope *scope;
    bool narrow_indices; /* they are i32 and not i64 */
    int names;
    LIST(int) symbols; /* that the text mentions */
    bool streams;      /* some store goes around the caches */
} Coder;

/* The value of each of the kernel's variables. Where one mentions the lane, a point is a vector of
 * elements, of which the first `active` exist. */
typedef struct {
    Expr values[KERNEL_VARIABLES];
    Expr active;
} Point;

typedef struct {
    const char *name;
    bool vector;
} Value;

typedef struct {
    const Formula *reduction;
    Point point;
    Value total;
} Accumulator;

/* scopes.c */
void emit(Coder *coder, const char *format, ...) PRINTF_LIKE(2, 3);
void scope_open(Coder *coder, Variables defines, const char *format, ...) PRINTF_LIKE(3, 4);
void scope_open_loop(Coder *coder, int variable, Expr count);
void scope_close(Coder *coder);
/* The outermost open scope in which all these variables have their values. */
Scope *scope_defining(const Coder *coder, Variables variables);
const Value *recall(const Coder *coder, const void *key, size_t key_bytes);
Value remember(Coder *coder, const void *key, size_t key_bytes, Value value);
const char *fresh_name(Coder *coder, char prefix);
const char *spell(Coder *coder, Expr e);
Expr lane_variable(const Coder *coder);

/* operations.c: arithmetic on values of a dtype. */
const char *register_type(DType dtype);
const char *memory_type(DType dtype);
Value define(Coder *coder, DType dtype, bool vector, const char *format, ...) PRINTF_LIKE(4, 5);
/* A vector, unless the same text has defined one already. */
Value define_once(Coder *coder, DType dtype, const char *text);
Value constant_value(Coder *coder, DType dtype, Scalar value);
Value as_vector(Coder *coder, DType dtype, Value value);
/* Its element in the lane of an open loop over the lanes; a scalar is the same in all. */
const char *in_lane(Coder *coder, Value value);
/* Declares an array of lanes and opens a loop over the active ones. */
const char *lanes_open(Coder *coder, DType dtype, const Point *point);
Value lanes_close(Coder *coder, DType dtype, const char *lanes, const char *element);
Value combine(Coder *coder, Op op, DType dtype, Value a, Value b);
Value apply(Coder *coder, const Formula *formula, const Value *operands, const Point *point);
Value check_index(Coder *coder, const Formula *check, Value index, const Point *point);

/* values.c */
Expr at_point(Expr e, const Point *point);
bool varies_by_lane(const Formula *formula, const Point *point);
const Value *recall_formula(const Coder *coder, const Formula *formula, const Point *point);
void remember_formula(Coder *coder, const Formula *formula, const Point *point, Value value);
/* The outermost open scope in which the formula may be computed. */
Scope *hoisting_scope(const Coder *coder, const Formula *formula, const Point *point);
Value value_of(Coder *coder, const Formula *formula, const Point *point);

/* accesses.c */
/* A pointer to the element, or to the first lane's. */
const char *address_of(Coder *coder, const Buffer *buffer, Expr offset);
Value load_value(Coder *coder, const Formula *load, const Point *point);
/* If the load's elements adjoin from one of these points to the next, and not along the lanes,
 * loads them for as many points as there are lanes. */
void load_square(Coder *coder, const Formula *load, const Point *rows);
/* Does nothing unless the access is of one whole piece of memory. */
void prefetch_access(Coder *coder, const Access *access, const Point *point);
/* Likewise, but to write it. */
void claim_access(Coder *coder, const Access *access, const Point *point);
void store_value(Coder *coder, const Access *access, Value value, const Point *point);

/* dots.c: adds the group that `variable` runs over to each product's total. Does nothing, and
 * returns false, if the operands do not lie as the instructions need them. */
bool dot_groups(Coder *coder, const Accumulator *sums, int count, int variable);

/* reductions.c */
Value reduce_alone(Coder *coder, const Formula *reduction, const Point *point);
/* Computes, in shared loops, each reduction that the lanes of these points do for themselves. */
void reduce_tile(Coder *coder, const Point *points, int count);
void scan_point(Coder *coder, const Store *store, const Point *point);

#endif
