#include "support/attention_cases.h"

#include "graph/build.h"
#include "graph/signature.h"
#include "support/support.h"

static Node *add_heads(Graph *graph, const AttentionCase *c, const char *name, int64_t heads,
                       Expr length, int64_t width, bool has_codes) {
    Shape shape = SHAPE(fixed(c->batch), length, fixed(heads), fixed(width));
    Node *x = graph_add_input(graph, name, (Type){has_codes ? I8 : c->dtype, 0, shape});
    if (has_codes) {
        shape.dim[3] = fixed(1);
        Node *scales = graph_add_input(graph, "scales", (Type){F32, 0, shape});
        x = op_cast(op_mul(op_cast(x, F32), op_mul(scales, op_like(scales, 0.1))), c->dtype);
    }
    x = op_transpose(c->is_whole ? op_unary(OP_rint, x) : x, 1, 2);
    return c->widens ? widened(x) : x;
}

/* A finite one hides every key from some queries, who then weigh them all alike. */
static Node *add_mask(const AttentionCase *c, Node *q, Expr keys) {
    Shape all = q->type.shape;
    all.dim[3] = keys;
    Shape own = SHAPE(all.dim[0], fixed(1), c->mask == KEY_MASK ? fixed(1) : all.dim[2],
                      c->mask == FINITE_MASK ? fixed(1) : keys);
    Node *mask = graph_add_input(q->graph, "mask",
                                 (Type){c->mask == ADDED_MASK ? dtype_of(q) : BOOL, 0, own});
    if (c->mask == FINITE_MASK)
        mask = op_where(mask, op_like(q, 0), op_like(q, dtype_of(q) == F16 ? -8 : -1e30));
    return op_broadcast(mask, all);
}

Graph *graph_of_attention(Arena *arena, const AttentionCase *c) {
    Graph *graph = graph_create(arena);
    Expr keys = c->is_dynamic ? graph_add_symbol(graph, 1, c->keys + 9, c->keys) : fixed(c->keys);
    Expr queries = c->queries == c->keys ? keys : fixed(c->queries);
    int64_t heads = c->groups * c->sharing;
    Node *in[6] = {add_heads(graph, c, "q", heads, queries, c->depth, false)};
    in[1] = add_heads(graph, c, "k", c->groups, keys, c->depth, c->has_codes);
    in[2] = add_heads(graph, c, "v", c->groups, keys, c->width, c->has_codes);
    in[3] = c->mask ? add_mask(c, in[0], keys) : NULL;
    Attributes at = {.attention = {c->scale, .causal = c->causal, .zero_empty = true,
                                   .operands = c->widens && is_half(c->dtype) ? c->dtype : 0}};
    at.attention.operands = c->is_whole ? F16 : at.attention.operands; /* as precise as TF32 */
    in[4] = op_make_from(OP_attention, &at, 4, in);
    graph_add_output(graph, "y", in[4]);
    in[5] = c->gradients ? add_heads(graph, c, "dy", heads, queries, c->width, false) : NULL;
    for (int i = 2; i >= 0; i--) {
        at.attention.gives = GIVES_DQ + i;
        if (c->gradients >> i & 1)
            graph_add_output(graph, "gradient", op_make_from(OP_attention_adjoint, &at, 6, in));
    }
    return graph;
}

#define ONE_OF(random, ...) \
    ((int64_t[]){__VA_ARGS__})[random_int(random, 0, COUNT_OF(((int64_t[]){__VA_ARGS__})) - 1)]

static AttentionCase draw_case(uint64_t *random) {
    AttentionCase c = {.dtype = (DType)ONE_OF(random, F16, F16, BF16, F32)};
    c.widens = random_int(random, 0, 1);
    c.batch = ONE_OF(random, 1, 1, 2);
    c.groups = random_int(random, 1, 3 - c.batch);
    c.sharing = ONE_OF(random, 1, 1, 2, 3);
    c.keys = ONE_OF(random, 5, 32, 37, 64, 70, 96);
    c.queries = ONE_OF(random, 1, 9, 32, c.keys / c.sharing, c.sharing > 1 ? 2 : c.keys);
    c.depth = ONE_OF(random, 6, 16, 16, 32, 40);
    c.width = ONE_OF(random, c.depth, c.depth, c.depth, 8, 21);
    c.mask = (MaskKind)random_int(random, 0, MASK_KINDS - 1);
    c.causal = random_int(random, 0, 1);
    c.is_dynamic = !random_int(random, 0, 4);
    c.scale = random_int(random, 0, 7) ? 0.2 : -0.1;
    return c;
}

Graph *random_attention(Arena *arena, uint64_t seed) {
    AttentionCase c = draw_case(&seed);
    c.has_codes = !random_int(&seed, 0, 3);
    return graph_of_attention(arena, &c);
}

Graph *random_attention_gradients(Arena *arena, uint64_t seed) {
    AttentionCase c = draw_case(&seed);
    c.gradients = (int)ONE_OF(&seed, 7, 7, 7, 1, 2, 4);
    return graph_of_attention(arena, &c);
}

Graph *random_tf32_attention(Arena *arena, uint64_t seed) {
    AttentionCase c = draw_case(&seed);
    c.dtype = F32;
    c.is_whole = true;
    c.gradients = 7;
    return graph_of_attention(arena, &c);
}

static Graph *graph_among(Arena *arena, const AttentionCase *cases, uint64_t count, uint64_t seed,
                          int gradients) {
    AttentionCase c = cases[seed / 2 % count];
    c.scale = 0.125;
    c.gradients = gradients;
    return graph_of_attention(arena, &c);
}

Graph *large_attention(Arena *arena, uint64_t seed) {
    static const AttentionCase cases[] = {
        {F16, true, 1, 12, 1, 128, 128, 64, 64, .mask = KEY_MASK},
        {F16, false, 1, 2, 1, 384, 384, 64, 64, .causal = true},
        {BF16, false, 1, 1, 2, 256, 256, 128, 128, .causal = true},
        {F16, false, 1, 8, 4, 1, 1024, 64, 64, .mask = KEY_MASK},
        {BF16, false, 1, 1, 7, 1, 4096, 64, 64, KEY_MASK, .has_codes = true},
        {F32, false, 1, 2, 3, 1, 2048, 64, 64, .mask = ADDED_MASK},
        {F16, false, 1, 2, 1, 197, 197, 80, 80, .mask = FULL_MASK},
        {BF16, true, 1, 1, 1, 256, 256, 256, 256, .causal = true},
    };
    return graph_among(arena, cases, COUNT_OF(cases), seed, 0);
}

Graph *large_attention_gradients(Arena *arena, uint64_t seed) {
    static const AttentionCase cases[] = {
        {BF16, true, 1, 1, 2, 256, 256, 64, 64, .causal = true},
        {F32, false, 1, 2, 1, 128, 128, 64, 64, .mask = KEY_MASK},
        {F16, false, 1, 1, 1, 256, 256, 128, 128, .causal = true},
        {F16, true, 1, 2, 1, 100, 100, 96, 96, .mask = ADDED_MASK},
    };
    return graph_among(arena, cases, COUNT_OF(cases), seed, 7);
}
