#include "quant/products.h"

#include "graph/build.h"
#include "program/runner.h"

#include <string.h>

enum { SMALL_PRODUCT = 1 << 15 }; /* which is done before a kernel would have begun */

struct Gemm {
    Arena *arena;
    CompileOptions compile;
    Runner *runner;
    float *small;
};

Gemm *gemm_create(Arena *arena, const CompileOptions *compile) {
    Gemm *gemm = NEW(arena, Gemm);
    *gemm = (Gemm){arena, *compile, .small = NEW_ARRAY(arena, float, SMALL_PRODUCT)};
    gemm->compile.autocast = AUTOCAST_OFF;
    return gemm;
}

static Graph *product_graph(Arena *arena) {
    enum { USUAL_EXTENT = 512, LONGEST = 1 << 24 };
    Graph *graph = graph_create(arena);
    Expr rows = graph_add_symbol(graph, 1, GEMM_ROWS, GEMM_ROWS);
    Expr depth = graph_add_symbol(graph, 1, LONGEST, USUAL_EXTENT);
    Expr columns = graph_add_symbol(graph, 1, LONGEST, USUAL_EXTENT);
    Node *a = graph_add_input(graph, "a", (Type){F32, 0, SHAPE(rows, depth)});
    Node *b = graph_add_input(graph, "b", (Type){F32, 0, SHAPE(depth, columns)});
    graph_add_output(graph, "product", op_matmul(a, b));
    return graph;
}

const float *gemm_run(Gemm *gemm, int64_t rows, int64_t depth, int64_t columns, const float *a,
                      const float *b) {
    Arena *arena = gemm->arena;
    if (rows * depth * columns <= SMALL_PRODUCT) {
        memset(gemm->small, 0, (size_t)(rows * columns) * sizeof(float));
        for (int64_t i = 0; i < rows * depth; i++)
            add_scaled(gemm->small + i / depth * columns, a[i], b + i % depth * columns, columns);
        return gemm->small;
    }
    if (!gemm->runner)
        gemm->runner = runner_for(arena, product_graph(arena), &gemm->compile);
    Tensor operands[] = {{F32, 2, {rows, depth}, (void *)a}, {F32, 2, {depth, columns}, (void *)b}};
    return runner_run(gemm->runner, operands)->data;
}

void add_scaled(float *to, float factor, const float *from, int64_t count) {
    enum { LANES = 16 };
    typedef float Lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        *(Lanes *)(to + i) += factor * *(const Lanes *)(from + i);
    for (; i < count; i++)
        to[i] += factor * from[i];
}
