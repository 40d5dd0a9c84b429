/* A lowered program: buffers, and kernels that say what to store in them but not in what order. */
#ifndef TAPER_LOWER_KERNEL_H
#define TAPER_LOWER_KERNEL_H

#include "execute/buffer.h"
#include "lower/target.h"

/* The ids of expression variables. A kernel's own come first: its axes, outermost first, and then
 * those of its reductions. Ids between the lane and the iteration are a back end's. */
enum {
    KERNEL_VARIABLES = 40,
    VARIABLE_LOOKUP = KERNEL_VARIABLES,         /* and the next MAX_RANK - 1 */
    VARIABLE_LANE = VARIABLE_LOOKUP + MAX_RANK, /* of a SIMD vector */
    VARIABLE_ITERATION = MAX_VARIABLES - 1,     /* of the enclosing loop */
};
#define VARIABLE(id) ((Variables)1 << (id))
#define ALL_KERNEL_VARIABLES (VARIABLE(KERNEL_VARIABLES) - 1)

typedef struct Formula Formula;

/* Padding that is in no memory. A load gives `value`, and reads nothing, unless each index is from
 * 0 up to its extent. Only a GPU's kernels have it. */
typedef struct {
    int count;
    Expr indices[MAX_RANK], extents[MAX_RANK];
    Scalar value;
} Border;

/* An element of a buffer. Lookup i gives the offset's variable VARIABLE_LOOKUP + i its value. */
typedef struct {
    Buffer *buffer;
    Expr offset;
    int lookup_count;
    Formula **lookups;
    Border *border; /* or NULL */
    bool reread;    /* a store, by a kernel of the same band */
} Access;

typedef enum {
    FORMULA_CONSTANT,
    FORMULA_INDEX, /* the value of `expr` */
    FORMULA_LOAD,
    FORMULA_APPLY,   /* an elementwise op */
    FORMULA_REDUCE,  /* combines the operand by `op` for all values of the variables `over` */
    FORMULA_PRODUCT, /* sums the product of the two operands likewise */
    FORMULA_CHECK,   /* the operand, an index that must be below `expr` */
} FormulaKind;

/* One element's value, in terms of the kernel's variables. Formulas share operands. */
struct Formula {
    FormulaKind kind;
    DType dtype;
    Op op;
    int operand_count;
    Formula *operands[3];
    Scalar constant;
    Expr expr;
    Access access;
    Variables over;
    Variables variables; /* that the value depends on */
    bool hoisted;        /* worth computing outside the loops that it does not depend on */
    bool padded;         /* a load from a packed panel, whose last vector is whole */
    bool wraps;          /* a check lets a negative index count from the end */
    bool takes_tf32;     /* a product may round its operands to 10 bits of fraction */
    int code_bits;       /* of a product whose second operand unpacks codes from a panel; else 0 */
    int short_steps;     /* of a product of codes: see lower/int8/short_sums.h; or 0 */
    int site;            /* which of the kernel's sites to blame for a fault */
};

/* On a GPU, a map may store a value of each row. Its offset then lacks the row's own axes. */
typedef struct {
    Access access;
    Formula *value;
} Store;

typedef enum {
    KERNEL_MAP,      /* makes its stores for all values of its axes, in any order */
    KERNEL_SCATTER,  /* the same, in order along the axes `ordered` */
    KERNEL_SCAN,     /* its store's value is a reduction, stored after each step */
    KERNEL_SORT,     /* stores the order of the row that its store's value starts, `length` long */
    KERNEL_SUPPRESS, /* stores all of a `suppress`, whose operands its store's value starts */
    /* A map whose first store is a product, perhaps cast, over the keys. That product's first
     * operand is a score, and stands for its softmax. A third may say how many keys count. The axes
     * are batch, head, query and column; on a GPU batch, group, query, head in the group, and
     * column. Two more stores may reduce the scores, and stand for their statistics. A gradient's
     * formulas mean what they say, and those of keys and values have the axes batch, group, key and
     * column. */
    KERNEL_ATTENTION,
    /* Calls of the host, with no code. The first starts the exchange of its first buffer into its
     * second, and the other waits for that. */
    KERNEL_EXCHANGE,
    KERNEL_AWAIT,
} KernelKind;

enum { ATTENTION_QUERY = 2 };

typedef struct {
    KernelKind kind;
    Region *region;
    int position; /* kernels run in order of this */
    int variable_count;
    Expr extents[KERNEL_VARIABLES];
    Variables axes;
    Variables row_axes; /* if not none, it reduces once for each value of these leading axes */
    Variables ordered;
    int column, panel_width; /* the variable and panel of a packed contraction; else width 0 */
    Expr length;
    int64_t wanted; /* of a sort's order, only so many of the first are read */
    bool descending;
    bool copies_update; /* to its state, at the end of a run */
    bool overwrites;    /* what it reads, so no element may be done twice */
    LIST(Store *) stores;
    LIST(Formula *) formulas; /* each after its operands */
    LIST(Buffer *) buffers;   /* its arguments */
    LIST(FaultSite) sites;
    const Node *subject; /* the node that it is named after */
} Kernel;

typedef LIST(Kernel *) Kernels;

typedef struct {
    ExprPool *pool;
    LIST(Buffer *) buffers;
    Kernels prepare, run;
    LayerSpans layers;
} Lowered;

static inline bool is_host_call(const Kernel *kernel) {
    return kernel->kind == KERNEL_EXCHANGE || kernel->kind == KERNEL_AWAIT;
}

/* Its last buffer then holds a count. Later kernels may need that, so none moves ahead of it. */
static inline bool settles_count(const Kernel *kernel) {
    return kernel->subject->op == OP_count;
}

static inline bool is_reduction(const Formula *formula) {
    return formula->kind == FORMULA_REDUCE || formula->kind == FORMULA_PRODUCT;
}

/* Whether neighbouring threads of a GPU can reduce such a row within a longer one. */
static inline bool is_short_row(Expr length) {
    return expr_is_fixed(length) && length.constant > 1 && length.constant <= 128 &&
           !(length.constant & (length.constant - 1));
}

/* The product of these variables' extents. */
Expr kernel_count(const Kernel *kernel, Variables variables);
/* The same for the example's sizes. */
double kernel_trips(const Kernel *kernel, Variables variables);
/* Reductions of at most one step. No index mentions them, but what they read may not exist. */
Variables kernel_unmentioned_variables(const Kernel *kernel);
/* What a reduction of nothing gives. */
Scalar reduction_identity(const Formula *reduction);
double kernel_flops(const Kernel *kernel);
double kernel_bytes(const Kernel *kernel);
/* "contract+add+maximum f32[56, 56, 64] over [3, 192]" */
char *kernel_describe(Arena *arena, const Kernel *kernel);

#endif
