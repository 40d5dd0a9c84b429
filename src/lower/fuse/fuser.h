/* What the files of the fusion pass share.
 *
 * The pass meets each node after all its users. By then they have left requests for its elements,
 * and one may have given it a place in memory. The node is either computed inside the kernels that
 * ask, or stored once and loaded by them. */
#ifndef TAPER_LOWER_FUSE_FUSER_H
#define TAPER_LOWER_FUSE_FUSER_H

#include "lower/analysis.h"
#include "lower/decompose/repeat.h"
#include "lower/fuse/index.h"
#include "lower/kernel.h"

/* Where a node's elements lie. The offset's variable i stands for axis i. */
typedef struct {
    Buffer *buffer; /* NULL for no place */
    Expr offset;
    bool overwritten; /* soon after it is filled, so nobody else may count on reading it */
} Place;

typedef struct {
    Formula **slot; /* for the answer */
    Kernel *kernel;
    Shape index;
    Variables loops; /* that surround the use */
    bool must_load, padded;
    int lookup_count;
    Formula **lookups;
    const Border *border;
} Request;

/* A contraction and the nodes after it that its kernel computes while the result is in registers.
 */
typedef struct {
    const Node *head;
    int contractions, members, last; /* `last` is a node's id */
    bool open;
    Kernel *kernel;
    Shape depth; /* the variables that its contractions sum over */
    Variables over;
} Chain;

typedef struct {
    int uses;
    Region *region;
    Region *inner[2]; /* a choose's branches, true first; a repeat's body; a head's while */
    bool is_condition;
    Chain *chain;
    Shape *chain_index; /* of the element that the chain's kernel has in hand */
    bool escapes;       /* its chain */
    Place place;
    LIST(Request) requests;
} Entry;

typedef struct {
    Arena *arena, *scratch;
    const Graph *graph;
    Analysis *analysis;
    Entry *entries; /* by node id */
    Region *run, *prepare;
    LIST(Region *) branches, whiles;
    Map known_branches; /* by parent, condition and side */
    Kernels kernels;
    Lowered *lowered;
    const Device *device;
    bool takes_tf32;
    bool splits_lines;       /* a vector is less than a line of the cache */
    int64_t cached_elements; /* of a tensor that stays in the cores' own caches */
} Fuser;

static inline Entry *entry_of(const Fuser *fuser, const Node *node) {
    return &fuser->entries[node->id];
}

/* A kernel's position: what must be ready for a node comes just before the node's own work. */
static inline int before_node(const Node *node) {
    return 2 * node->id;
}

static inline int at_node(const Node *node) {
    return 2 * node->id + 1;
}

void assign_regions(Fuser *fuser);
void find_chains(Fuser *fuser);

/* fuse.c */
bool is_cheap_to_repeat(const Node *node);
Variables used_variables(const Request *wanted);
bool are_leading_axes(const Kernel *kernel, Variables variables);
bool can_compute_inside(const Fuser *fuser, const Node *node, const Request *wanted);

/* launches.c. Where launches are quick, each gives false or NULL. */
bool saves_a_launch_if_stored(const Fuser *fuser, const Node *node);
/* How many times, on average, a kernel may compute each of the node's elements. */
double most_repeats(const Fuser *fuser, const Node *node);
/* If the node is made of the rows of the first kernel that needs it, as a scale is of its codes'
 * kernel, that kernel's request. */
const Request *request_of_each_row(const Fuser *fuser, const Node *node);
/* Whether the stored reshape should have the kernel, since its axes group its input's short rows
 * into longer ones. */
bool tells_rows_apart(const Fuser *fuser, const Node *reshape);
/* Whether a kernel with short rows can also reduce the longer ones of these leading axes. */
bool can_lengthen_rows(const Fuser *fuser, const Kernel *kernel, Variables rows);
/* Whether it joins two halves that would each need a kernel to copy them. */
bool is_choice_of_slices(const Fuser *fuser, const Node *node);
/* Whether no two updates can meet, so that they need no order. */
bool scatters_apart(const Fuser *fuser, const Node *scatter);

/* formulas.c */
Kernel *kernel_create(Fuser *fuser, const Node *subject, Region *region, int position);
/* Adds a variable to the kernel and to *set, unless the extent is 1. */
Expr kernel_add_variable(Fuser *fuser, Kernel *kernel, Expr extent, Variables *set);
/* The slot for the value to be stored at `index` of the place. */
Formula **kernel_add_store(Fuser *fuser, Kernel *kernel, Place place, const Shape *index);
Formula *formula_create(Fuser *fuser, Kernel *kernel, FormulaKind kind, DType dtype);
Formula *formula_load(Fuser *fuser, const Request *request, Place place);
void request(Fuser *fuser, const Node *node, Request wanted);
/* Answers the request with the node's own formula, and asks for its inputs. */
void expand(Fuser *fuser, const Node *node, const Request *wanted);
/* Checks a gather's or scatter's indices, from input `first` on, and makes the request a load
 * from input 0 at the element that they pick. */
void look_up(Fuser *fuser, const Node *node, int first, Request *wanted);
/* Opens a kernel that faults if the assertion is violated. */
void check_assertion(Fuser *fuser, const Assertion *assertion);
Op combining_op(int64_t combine);

/* grouped.c */
Formula *expand_grouped(Fuser *fuser, const Node *node, const Request *wanted);

/* places.c */
Buffer *buffer_create(Fuser *fuser, BufferKind kind, const Type *type);
/* All of the buffer, with the axes in this order, or in row-major order if it is NULL. */
Place place_whole(Fuser *fuser, Buffer *buffer, const Shape *shape, const int *order);
/* Gives the node memory of its own unless it has a place. */
Place place_ensure(Fuser *fuser, const Node *node);
Expr place_offset(Place place, const Shape *index);
/* Opens a kernel over all of `shape`, and returns the request for what it stores at the place. */
Request fill_place(Fuser *fuser, const Node *subject, const Shape *shape, Place place,
                   Region *region, int position);
/* Sees to it that the place holds the node by `position`: written there at once, or copied. */
void deliver(Fuser *fuser, const Node *node, Place place, Region *region, int position);
/* Whether `value` only scatters into `target`, as into a cache of keys, and nothing else reads the
 * old contents. Then the target can be changed where it lies. */
bool scatters_in_place(const Fuser *fuser, const Node *target, const Node *value,
                       const Region *region);

/* whiles.c */
/* Gives each carry its memory, and sees to its first and next values. */
void place_carries(Fuser *fuser);
void assemble_final(Fuser *fuser, const Node *final);
/* Moves what lies among a while's kernels, and is not its own, to before them. */
void gather_whiles(Fuser *fuser);
/* Once the kernels have their last order: tells each while where its own are. */
void locate_whiles(Fuser *fuser);

/* assemble.c: stores a node that is no formula of its inputs, or returns false. */
bool assemble(Fuser *fuser, const Node *node);
/* Opens the kernel that stores a count for the host to read. */
void settle_count(Fuser *fuser, const Node *count);
/* borders.c: asks a pad's input for each element that was asked of the pad, or returns false. */
bool see_through_pad(Fuser *fuser, const Node *node);
/* attend.c: stores an `attend`, or a cast that is its only user, or returns false. */
bool assemble_attention(Fuser *fuser, const Node *stored);

/* finish.c: orders and simplifies the kernels, and finds the buffers' lifetimes. */
void finish(Fuser *fuser, Target target);

#endif
