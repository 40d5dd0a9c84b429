/* A pure, single-assignment graph of tensor operations. Nodes never change; a pass builds a new
 * graph from an old one (rewrite.h). build.h has the constructors. */
#ifndef TAPER_GRAPH_GRAPH_H
#define TAPER_GRAPH_GRAPH_H

#include "base/limits.h"
#include "base/map.h"
#include "graph/ops.h"

typedef struct Graph Graph;

typedef struct Node {
    Graph *graph;
    int id; /* its place in graph->nodes, which lists inputs before their users */
    Op op;
    int input_count;
    struct Node **inputs;
    const Attributes *at; /* only the member that the op's row names may be read */
    Type type;
    const char *layer; /* the module it came from, or "": a file's text, so escape it */
    bool keeps_dtype;  /* a contraction or gather in a region where the model turns autocast off */
} Node;

typedef struct {
    const char *name;
    Node *node;
} Port;

/* An argument that is no tensor, whose value the export has built into the nodes. */
typedef struct {
    const char *name;
    int position;      /* among the inputs and constants together */
    const char *value; /* JSON as Python writes it, with NaN and Infinity */
} Constant;

/* After each run, `target` (a buffer or an input) holds `value`. */
typedef struct {
    Node *target, *value;
} Update;
typedef LIST(Update) Updates;

/* A run fails with the message where the bool scalar `violated` is true. */
typedef struct {
    Node *violated;
    const char *layer, *message; /* a file's text */
} Assertion;

/* Symbol i is written si. Unless it is a count (counts.h), it must appear alone, or as a * si + b,
 * in some input's shape. */
typedef struct {
    int64_t low, high, hint;
    bool is_count;
    Expr bound; /* of a count */
    Node *node; /* that settles it, if this graph has that */
} Symbol;

/* What the graph assumes of its symbols, checked when the last of them is known. */
typedef struct {
    Expr value;
    bool exact; /* value == 0; otherwise value >= 0 */
    const char *layer;
    const char *reason; /* for a message, or NULL */
    Expr waiver;        /* it need not hold where this is not 0: in a branch that is not taken */
} Guard;

/* Whether graph_limit_sizes made it. */
static inline bool guard_is_limit(const Guard *guard) {
    return !guard->exact && guard->value.constant > MAX_ELEMENTS / 2 &&
           guard->value.constant <= MAX_ELEMENTS * 2;
}

/* Something that a user should know, such as a layer that a pass left alone, and why. */
typedef struct {
    const char *layer; /* or "" */
    const char *text;
} Note;

/* What guards are to symbols, these are to fixed sizes: what was known of some axes and no node
 * shows. `to` is `from` with the `dropped` axes used up and the `added` ones new. A sum over an
 * axis of extent 1 makes no node at all, so without these pass_resize would take such an axis for
 * untouched. Rewriting and copying leave them behind. */
typedef struct {
    const Node *from, *to;
    Axes dropped, added;
    Axes inferred; /* of a view, the one whose size was given as -1 */
    const char *layer;
} AxisNote;

struct Graph {
    Arena *arena;
    ExprPool *pool;
    LIST(Node *) nodes; /* may hold unused ones */
    LIST(Port) inputs, outputs;
    LIST(Constant) constants;
    Updates updates;
    Updates input_updates; /* whose targets are inputs, which the caller sees change */
    LIST(Assertion) assertions;
    LIST(Symbol) symbols;
    bool has_counts; /* among the symbols */
    LIST(Guard) guards;
    LIST(Note) notes;
    LIST(AxisNote) axis_notes;
    /* Like outputs that keep nothing alive. Rewriting, copying and resizing keep each entry in its
     * place, with what the node has become, or NULL if it is gone. */
    LIST(Node *) tracked;

    /* The builder's position */
    const char *layer;  /* given to new nodes, guards and notes; must outlive the graph */
    const char *reason; /* given to new guards, likewise; or NULL */
    Expr waiver;        /* given to new guards that mention a count */
    bool keeps_dtypes;  /* given to new nodes */
    bool in_idle_loop;  /* the example never reaches new nodes, so its sizes need not fit them */
    Map known_nodes, known_guards;
};

Graph *graph_create(Arena *arena);
Expr graph_add_symbol(Graph *graph, int64_t low, int64_t high, int64_t hint);
Expr graph_symbol(const Graph *graph, int id);
Node *graph_add_input(Graph *graph, const char *name, Type type);
void graph_add_output(Graph *graph, const char *name, Node *node);
void graph_add_update(Graph *graph, Node *target, Node *value);
/* The message must outlive the graph. */
void graph_add_assertion(Graph *graph, Node *violated, const char *message);
void graph_note(Graph *graph, const char *format, ...) PRINTF_LIKE(2, 3);
/* New nodes come from where `old` does, which may be in another graph; with NULL, from nowhere. */
void graph_stand_at(Graph *graph, const Node *old);
/* Returns `to`. */
Node *graph_note_axes(const Node *from, Node *to, Axes dropped, Axes added);

/* Checks the operands, infers the type, and returns an equal node if there is one. Rejects what
 * does not fit. It does not simplify: the constructors in build.h do. */
Node *graph_make(Graph *graph, Op op, int input_count, Node *const *inputs,
                 const Attributes *attributes);

/* Whether a == b (a <= b) for the example's sizes. If so, and other sizes might differ, a guard
 * is recorded. A false answer records nothing: it is for refusing. Counts have no example, so of
 * them the answer is always true, and the run decides. */
bool graph_assume_eq(Graph *graph, Expr a, Expr b);
bool graph_assume_le(Graph *graph, Expr a, Expr b);
/* The same question where either answer is acted on, so either is guarded. Not for counts. */
bool graph_decide_le(Graph *graph, Expr a, Expr b);

/* As it is, beside any like it. */
void graph_add_guard(Graph *graph, Guard guard);

/* Adds the guards that hold each tensor to MAX_ELEMENTS at every size, so that no index into it can
 * overflow. Memory sets no such bound on a tensor that is never stored. */
void graph_limit_sizes(Graph *graph);

/* For made-up inputs, which need not meet them. It shares all else with the original. */
const Graph *graph_without_assertions(Arena *arena, const Graph *graph);
bool graph_writes_input(const Graph *graph, int index);

/* Of the weights that it reads. */
double graph_weight_bytes(Arena *arena, const Graph *graph);
/* For each node by id, how many live nodes, outputs, updates and assertions read it; a node reads
 * the counts that its attributes mention. With `only`, that node is the one output, and there are
 * no effects. */
int *graph_count_uses(Arena *arena, const Graph *graph, const Node *only);
/* Whether any does. */
bool *graph_live_nodes(Arena *arena, const Graph *graph);

static inline int rank_of(const Node *node) {
    return node->type.shape.rank;
}

static inline DType dtype_of(const Node *node) {
    return node->type.dtype;
}

/* A negative axis counts from the end. */
static inline Expr extent_of(const Node *node, int axis) {
    ensure(axis >= -rank_of(node) && axis < rank_of(node));
    return node->type.shape.dim[axis < 0 ? axis + rank_of(node) : axis];
}

/* The 16-bit dtype of the operands of an RNN's products, or else the RNN's own. */
static inline DType rnn_operand_dtype(const Node *rnn) {
    return rnn->at->rnn.operands ? (DType)rnn->at->rnn.operands : dtype_of(rnn);
}

static inline bool is_training_norm(const Node *node) {
    return node->op == OP_batch_norm && node->at->batch_norm.training;
}

static inline bool is_in_training_mode(const Node *node) {
    return is_training_norm(node) || (node->op == OP_dropout && node->at->dropout.training) ||
           (node->op == OP_attention && node->at->attention.dropout_rate > 0);
}

/* NULL for an optional input that is absent. */
static inline Node *input_of(const Node *node, int index) {
    return index < node->input_count ? node->inputs[index] : NULL;
}

#endif
