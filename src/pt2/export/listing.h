/* The calls of a program that is being written. Calls are listed freely: those whose results go
 * unused are left out when the listing becomes JSON. */
#ifndef TAPER_PT2_EXPORT_LISTING_H
#define TAPER_PT2_EXPORT_LISTING_H

#include "graph/graph.h"
#include "pt2/export/modules.h"

typedef struct Item Item;
typedef LIST(Item *) Items;

/* A named tensor or size: an input of the program, or the first result of a call. */
struct Item {
    int id; /* its place in the listing */
    const char *name;
    bool is_size;
    bool is_void;    /* its call gives nothing */
    bool is_complex; /* and `type` is that of its pairs */
    Type type;
    Expr size;
    Json *real;  /* if not NULL, the size is a float that is yet to be rounded, with this record */
    Json *truth; /* if not NULL, it is a comparison of sizes, with this record */
    const Weight *weight; /* of an input that is one: as it is written */
    Json *call;           /* NULL for an input */
    Items reads;          /* what the call's arguments name */
    Items spares;         /* the call's later results */
    Item *branches[2];    /* of a cond: its result if true and if false */
    struct Turn *turn;    /* of a while_loop */
    const char *refusal;  /* if not NULL, why nothing may use this item */
    const char *layer;
    int64_t autocast; /* of the region that its call needs: a 16-bit DType, AUTOCAST_OFF, or 0 */
};

/* For each value that a loop carries: what it starts as, the body's name for it, and its next. */
typedef struct Turn {
    Items firsts, carries, nexts;
    Item *goes_on;
} Turn;

enum { AUTOCAST_OFF = -1 };

typedef struct {
    Arena *arena;
    Graph *graph; /* a private copy, to which spelling adds nodes; new calls take its layer */
    Items items;
    Map names, sizes;
    Map weight_names, module_names;
    Modules *modules;
    Map of_nodes;     /* Item * by node id */
    Map made_weights; /* Node * by the id of the node that needs it, and its dtype */
    Map count_guards; /* by the id of the count that they wait for */
    Items inputs;     /* the item of each of the graph's inputs */
    /* If not NULL, the program is to train as its source does (trainable.h). */
    const struct Trainable *trainable;
} Listing;

typedef enum {
    GIVEN_TENSOR, /* or None */
    GIVEN_TENSORS,
    GIVEN_SIZE,
    GIVEN_SIZES,
    GIVEN_JSON,
} GivenKind;

/* One argument of a call. A name that begins with '*' is that of a keyword argument. */
typedef struct {
    const char *name;
    GivenKind kind;
    int count;
    Item *item, *const *items;
    Expr size;
    const Expr *sizes;
    Json *json;
} Given;

#define TENSOR(name, value) ((Given){name, GIVEN_TENSOR, .item = (value)})
#define TENSORS(name, length, values) ((Given){name, GIVEN_TENSORS, length, .items = (values)})
#define SIZE(name, value) ((Given){name, GIVEN_SIZE, .size = (value)})
#define SIZES(name, length, values) ((Given){name, GIVEN_SIZES, length, .sizes = (values)})
#define INT(name, value) SIZE(name, fixed(value))
#define LITERAL(name, record) ((Given){name, GIVEN_JSON, .json = (record)})
/* These need a `listing` in scope. */
#define INTS(name, length, values) LITERAL(name, record_ints(listing->arena, length, values))
#define REAL(name, value) LITERAL(name, record_real(listing->arena, value))
#define FLAG(name, value) LITERAL(name, record_bool(listing->arena, value))
#define WORD(name, value) LITERAL(name, record_string(listing->arena, value))
#define DTYPE(name, value) LITERAL(name, record_dtype(listing->arena, value))
#define ON_CPU \
    LITERAL("*device", json_pair(listing->arena, "as_device", record_cpu(listing->arena)))

/* CALL(node->type, "aten.relu.default", TENSOR("self", x)), with a `listing` in scope. */
#define CALL(type, target, ...) \
    listing_call(listing, type, target, COUNT_OF(((Given[]){__VA_ARGS__})), (Given[]){__VA_ARGS__})

/* listing.c */
Listing listing_start(Arena *arena, Graph *graph);
/* Its name is `wanted`, made into an identifier that no other item has. */
Item *listing_input(Listing *listing, const char *wanted, Type type);
Item *listing_call(Listing *listing, Type type, const char *target, int count, const Given *given);
/* A call that is there for its effect. */
Item *listing_void_call(Listing *listing, const char *target, int count, const Given *given);
/* Gives the call that made `first` one more result. */
Item *listing_next_result(Listing *listing, Item *first, Type type);
/* torch.cond. Whatever only one side needs is computed only on that side. */
Item *listing_branch(Listing *listing, Item *condition, Item *if_true, Item *if_false);
/* An item that cannot be written. Only using it is an error. */
Item *listing_refusal(Listing *listing, Type type, const char *reason);
/* An item that stands for `size`, as the result of a call on these sizes or tensors. */
Item *listing_size_call(Listing *listing, Expr size, const char *target, int count,
                        const Given *given);
/* The item as an argument, or as a graph's input or output. */
Json *item_record(Arena *arena, const Item *item);

/* extents.c */
/* The calls that compute a size which is not fixed from the inputs' shapes and the counts. */
Item *listing_size(Listing *listing, Expr size);
/* Whether lower <= higher. */
Item *listing_order(Listing *listing, Expr lower, Expr higher);
/* {"as_int": n} or {"as_expr": ...} */
Json *size_record(Arena *arena, Expr size);
Json *ranges_record(Arena *arena, const Graph *graph);
/* The guard as Python. Input i of the graph is leaf places[i] of the program's arguments. */
const char *guard_code(Arena *arena, const Graph *graph, const Guard *guard, const int *places);

/* body.c */
/* The schema's Graph for whatever `results` need, with no inputs or outputs listed yet. Marks in
 * used[id] each item that it reads. */
Json *listing_body(Listing *listing, Items results, bool *used);
/* Adds the item's meta to such a graph. */
void body_describe(Arena *arena, Json *body, const Item *item);

#endif
