/* The state of one import, shared by the files that walk the archive's graph. */
#ifndef TAPER_PT2_IMPORTER_H
#define TAPER_PT2_IMPORTER_H

#include "graph/model.h"
#include "pt2/call.h"
#include "pt2/origin.h"

/* The names of one graph or subgraph. */
typedef struct {
    Json *tensor_metas;
    Map bindings;
} Scope;

/* What the autocast regions around a node say. */
typedef struct {
    bool is_on;    /* for any device */
    int64_t dtype; /* for the device of the model's tensors: a DType, or 0 */
} Autocasting;

/* A side of a `cond` that is being imported. */
typedef struct Branch {
    const struct Branch *outer;
    Node *condition;
    bool expected;
} Branch;

struct Importer {
    Arena *arena, *scratch;
    Model *model;
    Graph *graph;
    Map operators;               /* const Operator * by name */
    Map symbols;                 /* Expr * by the file's name */
    Map unrolled;                /* the layers that have a note saying so */
    Map layers;                  /* each layer's name, kept once */
    Map missing;                 /* each operator's place in model->missing */
    Map parts;                   /* Alias * by the name of a part of a tensor subclass */
    Json *constraints;           /* the file's ranges of its symbols, or NULL */
    Map counts, ranges;          /* by address: each scalar's count, and what is asserted of it */
    LIST(struct Claim *) claims; /* each change to those ranges, so that it can be undone */
    LIST(Expr) doubted;          /* assertions that are the tracer's mistake */
    const Branch *branch;
    int64_t unrolled_copies; /* that the scans and maps around a call make of it, or 0 */
    Scope *scope;
    /* Set once the file is known to misstate a shape, which taints the shapes recorded after it. */
    bool doubts_shapes;
    bool in_unused_call; /* whose refusal is no reason to refuse the model */
    bool shows_training; /* see modes_show_training */
    Autocasting autocast;
    bool without_gradients;        /* in a no_grad region */
    bool after_checkpoint;         /* a reentrant one */
    Map rewritten;                 /* by address, the nodes that a decomposed file's writes gave */
    bool was_in_function;          /* the last call was part of an autograd.Function */
    int refinements;               /* of spectral norms' vectors in a decomposed file, so far */
    const Node *last_step;         /* its result, if that is a step function */
    Node *awaits_bias;             /* the last convolution in a spelling that takes none */
    LIST(Node *) saved_statistics; /* of batch norms that eval mode would switch */
    ClassChange classes;
    Map masks; /* by address: the dropout of ones that each Bernoulli draw is, once it is scaled */
};

/* operators.c */
void operators_index(Importer *importer);
/* NULL if it is unknown. Sets *in_place if the row is that of the operator's pure form. */
const Operator *operators_find(Importer *importer, const char *name, bool *in_place);
/* Counts a use in the current layer. */
void importer_add_missing(Importer *importer, const char *name, const char *reason);

/* scope.c */
Scope *scope_create(Importer *importer, Json *graph);
/* The recorded meta of the tensor with this name. */
Json *scope_meta(const Scope *scope, const char *name);
/* A tensor gets its recorded meta, and memory of its own unless it has an alias. */
void scope_bind(Importer *importer, const char *name, Value value);
/* Whatever reads this name is refused on behalf of the operator that could not give it. */
void scope_bind_refused(Importer *importer, const char *name, const char *operator_name,
                        const char *reason);
/* An argument's value as of now. */
Value scope_resolve(Importer *importer, Json *argument);
/* A stand-in of the recorded type, so that the import can go on and find what else is missing. */
Value scope_placeholder(Importer *importer, const char *name);

/* nodes.c */
/* Imports the graph's nodes into the current scope. */
void import_nodes(Importer *importer, Json *graph);
/* Inlines a subgraph, whose inputs are bound by position, and returns its outputs as a list. */
Value import_subgraph(Importer *importer, Json *graph, int count, const Value *operands);
/* Runs a handler, and leaves all its results in call->results. */
void call_run(Call *call, Handler *handler);

/* unused.c */
/* For each of the graph's nodes, whether nothing would change without it. */
bool *find_unused_calls(Arena *arena, Json *graph);

/* alias.c */
Alias *alias_create(Importer *importer, Node *contents);
/* The memory of a weight or an input itself. */
Alias *alias_of_source(Importer *importer, Node *source);
/* False for a copy of a weight, which the graph does not tell from the weight. */
bool alias_is_of_weight(const Alias *alias);
/* Whether it is a detached view, or a view of one. */
bool alias_is_detached(Alias *alias);
/* Result `index` of `call`, which is a view of its first argument. */
Alias *alias_view(const Call *call, int index);
Node *alias_read(Alias *alias);
/* Reads a tensor that leaves a no_grad region. If it was made there, it passes no gradient. */
Node *alias_leave_untracked(Importer *importer, Alias *alias);
/* All the memory that a tensor is a part of, as of now. */
Value alias_whole(const Value *tensor);
/* Whether PyTorch's result, recorded as `meta`, shares memory with the call's first argument. */
bool call_gives_view(const Call *call, Json *meta);

/* class_axis.c */
/* Whether the extent is the new number of classes, and the file records the old one for it. */
bool is_class_axis(const Importer *importer, Expr extent, int64_t recorded);
/* If the call spells out the shape of a view of a new head's scores, gives that the new number. */
void class_axis_follow(Call *call);

/* lost_gradients.c */
void importer_cut_gradient(Importer *importer, const Node *node, const char *cause);
/* Whether decomposition has made the node out of a detach, or an instance norm. */
bool record_was_detach(Json *node);
bool record_was_instance_norm(Json *node);
/* Lists the call's results among the model's cuts, if they are. Its own nodes start at that id. */
void mark_lost_gradients(Call *call, Json *node, int first_new);

/* sizes.c */
/* Declares the symbols in the sizes of these input metas. */
void sizes_declare(Importer *importer, int count, Json *const *metas, Json *ranges);
/* False, with the example's value or 1 in *size, if the size cannot be expressed. */
bool sizes_read(Importer *importer, Json *recorded, Expr *size);
/* As meta_geometry, with a value made up for each symbol from data. */
Geometry sizes_typical_geometry(Importer *importer, Json *meta);
/* Takes the node's extents for the symbols from data that its meta is the first to name. */
void sizes_learn(Importer *importer, Json *meta, const Node *node);
/* The most that the file allows the first such symbol, or INT64_MAX. The meta may be NULL. */
int64_t sizes_recorded_bound(Importer *importer, Json *meta);
/* 1 if a is below, equal to or above b and that order is asked for; otherwise 0. */
Expr sizes_compare(Expr a, Expr b, bool below, bool equal, bool above);

/* guards.c */
/* `inputs` has each input's node by its name, and by its place as "flat_args.N". */
void guards_import(Importer *importer, Json *texts, const Map *inputs);

/* ops/convolution.c */
/* If the call adds a bias to the convolution that awaits one, the two as one; otherwise NULL. */
Node *convolution_with_bias(Call *call);

/* ops/dropout.c */
/* Makes the mask where the draw is, so that all its quotients are one, in any turn of a loop. */
void dropout_offer_mask(Call *call, const Node *draw, double chance);
/* If the call divides a draw by its probability, dropout of ones; otherwise NULL. */
Node *dropout_mask_of_quotient(Call *call);
/* A mask has numbers of its own, so this refuses a draw that is read beside it. */
void dropout_check_masks(Importer *importer, const bool *live);

/* names.c */
void require_short_name(const char *name);
/* A copy of `wanted`, with a number after it if it is in `taken`, to which it is added. */
const char *unique_port_name(Arena *arena, Map *taken, const char *wanted);
/* What a user calls each leaf of the inputs or outputs; NULL where the file does not say. */
const char **names_of_inputs(Arena *arena, Json *signature, int count);
const char **names_of_outputs(Arena *arena, Json *signature, int count);

#endif
