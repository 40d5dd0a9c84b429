/* What an operator's handler works with: one call's arguments, bound by name, and its results.
 *
 * A handler builds nodes and returns the result. It refuses a use with unsupported(), which is
 * collected in model->missing, and a call that PyTorch would never make with reject(). Three checks
 * keep a slip from becoming a wrong answer: an argument that the handler never asked for refuses
 * the call; each result's type is compared with the one recorded in the file; and a result that
 * the handler did not give refuses whatever reads it. */
#ifndef TAPER_PT2_CALL_H
#define TAPER_PT2_CALL_H

#include "graph/build.h"
#include "pt2/modes.h"
#include "pt2/tensor_meta.h"

typedef struct Importer Importer;
typedef struct Alias Alias;
typedef struct Call Call;

typedef enum {
    VALUE_NONE,
    VALUE_TENSOR,   /* node */
    VALUE_BOOL,     /* integer, 0 or 1; it may be symbolic */
    VALUE_INTEGER,  /* integer */
    VALUE_REAL,     /* real */
    VALUE_COMPLEX,  /* real and imaginary */
    VALUE_NUMBER,   /* node: a Python number that only the run can tell, as a bool, i64 or f64 */
    VALUE_STRING,   /* string */
    VALUE_DTYPE,    /* integer, in the schema's numbering */
    VALUE_LIST,     /* count and items */
    VALUE_GRAPH,    /* json */
    VALUE_SUBCLASS, /* string: the name of a weight that is only its parts */
    VALUE_DISTANCE, /* a stride or offset in memory, known only not to be negative */
    VALUE_OTHER,    /* a device or layout; or a memory format, whose number is `integer` */
} ValueKind;

typedef struct Value {
    ValueKind kind;
    Node *node;
    Expr integer;
    double real, imaginary;
    const char *string;
    int count;
    struct Value *items;
    Json *json;   /* for a tensor, its recorded meta */
    Alias *alias; /* for a tensor, the memory that it shares with others */
} Value;

typedef struct {
    const char *name;
    Value value;
    bool was_read;
} Argument;

/* Returns the result, or the last of several after give(), or NULL if all are given. */
typedef Node *Handler(Call *call);

enum {
    /* Composite arithmetic: f16 and bf16 tensors arrive as f32, and results are rounded back. */
    IN_FLOAT = 1,
    /* The results share memory with the first argument, so writes to either show in both. */
    VIEW = 2,
    /* The same, unless the recorded dtype, device or strides show a copy: reshape, contiguous, to.
     */
    VIEW_IF_POSSIBLE = 4,
    /* In an autocast region, its float tensors arrive in the dtype of its result. */
    AUTOCASTS = 8,
    /* Its handler knows complex tensors. For the other rows, see ops/complex_forms.h. */
    TAKES_COMPLEX = 64,
};

/* A row of a family's table (see ops/families.h). */
typedef struct {
    /* Separated by spaces, without "torch.ops.aten.". "add" stands for every overload that has no
     * row of its own, such as "add.Scalar"; the in-place "add_" is derived from it. */
    const char *names;
    Handler *handler;
    int variant; /* for a handler that serves several rows */
    int flags;
} Operator;

struct Call {
    Importer *importer;
    Graph *graph;
    Arena *scratch;   /* freed when the import ends */
    const char *name; /* "aten.add.Tensor" */
    Json *record;     /* the file's node */
    const Operator *row;
    const Operator *real_row; /* the operator's own, if `row` is its complex form */
    int variant;              /* the row's */
    int argument_count;
    Argument *arguments;
    LIST(Value) results; /* a list's items count one by one */
    int result_count;    /* how many the file lists */
    const char **result_names;
    Json *first_meta; /* what the file records of the first result, if that is a tensor */
    CallModes source; /* in a file that taper wrote */
    bool copies;      /* a handler sets it to say that this use is no view after all */
};

/* Whether it calls any overload of one of these ATen operators, which spaces separate. */
bool call_is(const Call *call, const char *operators);

/* Arguments. `name` may list alternatives, as in "eps|epsilon". The file leaves defaults out, so
 * `otherwise` stands for an argument that is absent or None. */
const Value *arg(Call *call, const char *name);
const Value *arg_at(Call *call, int position);
Json *arg_graph_at(Call *call, int position);
bool arg_is_given(Call *call, const char *name);
/* Declares arguments, listed as "a|b|c", to have no bearing on the result. Those about devices,
 * layouts and memory formats never have. */
void arg_ignore(Call *call, const char *names);

Node *arg_self(Call *call); /* the first argument, whatever its name */
Node *arg_tensor(Call *call, const char *name);
Node *arg_optional_tensor(Call *call, const char *name); /* or NULL */
/* A list of tensors, with NULL for each None. */
Node **arg_tensors(Call *call, const char *name, int *count);
/* A tensor or a number, as a node of that dtype. */
Node *arg_as(Call *call, const char *name, DType dtype);
Node *arg_as_or(Call *call, const char *name, DType dtype, double otherwise);

Expr arg_size(Call *call, const char *name, Expr otherwise);
Shape arg_shape(Call *call, const char *name); /* one size is a list of one */
/* These pin a symbolic value to the example's, with a guard. */
int64_t arg_int(Call *call, const char *name, int64_t otherwise);
double arg_real(Call *call, const char *name, double otherwise);
bool arg_bool(Call *call, const char *name, bool otherwise);
/* Fills `count` values: one value is repeated, and none gives `otherwise`. */
void arg_ints(Call *call, const char *name, int count, int64_t otherwise, int64_t *values);
const char *arg_string(Call *call, const char *name, const char *otherwise);
DType arg_dtype(Call *call, const char *name, DType otherwise);
/* Negative axes count from the end. A tensor of rank 0 has the axis 0, and no axes as a set. */
int arg_axis(Call *call, const char *name, int otherwise, int rank);
Axes arg_axes(Call *call, const char *name, int rank); /* one or a list; none means all */

/* The same conversions for list items and positional arguments. */
Node *value_tensor(const Value *value);
Node *value_as(Call *call, const Value *value, DType dtype);
Expr value_size(Call *call, const Value *value); /* a number from the data becomes a count */
int64_t value_int(Call *call, const Value *value);
double value_real(Call *call, const Value *value);
int wrap_axis(int64_t axis, int rank);
/* The example's value of `size`, with a guard that it stays so. A count is refused. */
int64_t pin_size(Call *call, Expr size);

/* Results. give(call, NULL) skips one. */
void give(Call *call, Node *tensor);
void give_value(Call *call, Value value);
/* For a result whose dtype is Python's default at export, such as that of zeros() or int / int. */
DType recorded_dtype(const Call *call);
/* The rank that the file records of a result, or -1. */
int call_records_rank(const Call *call, int index);
/* PyTorch's default float dtype as far as the first result tells it, or else f32. */
DType default_float(const Call *call);

/* Type promotion as in PyTorch: a zero-dimensional tensor, and still less a Python number, counts
 * only if it is of a higher kind (bool, integer, float) than the rest. Nones are passed over. */
DType promote_types(DType a, DType b);
DType result_type(const Call *call, int count, const Value *const *values);
#define RESULT_TYPE(call, ...) \
    result_type(call, COUNT_OF(((const Value *[]){__VA_ARGS__})), (const Value *[]){__VA_ARGS__})
/* x itself if it is a float, and otherwise x as the default float. */
Node *as_float(const Call *call, Node *x);

/* Mutation. Makes the tensor `target`, and all that share its memory, hold `value` from here on. */
void call_write(Call *call, const Value *target, Node *value);
/* The first argument, with `value` in place of what the handler `view` would pick from it. */
Node *call_replace_view(Call *call, Handler *view, Node *value);

static inline Axes all_axes(int rank) {
    return AXIS(rank) - 1;
}

/* The last `count` of `rank` axes. */
static inline Axes last_axes(int count, int rank) {
    if (count < 0 || count > rank)
        reject("it needs %d dimensions, and the tensor has %d", count, rank);
    return all_axes(rank) & ~all_axes(rank - count);
}

#endif
