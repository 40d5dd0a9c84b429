/* What the files of the GPU's back end share. A thread works on scalars, at a few neighbouring
 * points, and only its loads and stores take several elements at once. A wave is NVIDIA's warp. */
#ifndef TAPER_CODEGEN_GPU_BACKEND_H
#define TAPER_CODEGEN_GPU_BACKEND_H

#include "codegen/builder.h"
#include "codegen/gpu/work.h"

typedef struct GpuBuilder {
    const GpuSchedule *schedule;
    Expr blocks;
    int shared_used; /* bytes */
    bool has_barrier;
    bool must_await; /* the launch before this one may still be running */
    Value thread, block;
    /* The thread's group in its block, its number in that group, and whether the group has work. */
    Value group, member, active;
} GpuBuilder;

/* A running result of a reduction. */
typedef struct {
    Value variable;
    Op op;
    DType dtype;
} Total;

/* loops.c */
/* Declares the variable, whose value must be below `extent` wherever it is used. */
Expr gpu_define_index(Builder *b, int id, Expr extent, Value value);
/* Whether that variable is below `extent`. */
Value gpu_is_below(Builder *b, int id, Expr extent);
/* Gives the variables of `set` the values that they have at the `number`th run of `width` of their
 * joint values. `outer`, or NULL, has the other variables' values; it or the run is one point. */
const Point *gpu_place(Builder *b, const Point *outer, Variables set, Expr number, int width);
/* A copy without its neighbours. */
const Point *gpu_alone(Builder *b, const Point *point);
/* Opens a loop in which `counter` goes from `start`, which is below `stride`, up to `count`. It is
 * unrolled as far as suits a body of this many statements. */
Value gpu_open_loop(Builder *b, Value counter, Value start, int64_t stride, Expr count,
                    int statements);
/* Opens that loop over runs of the joint values of `set`. */
const Point *gpu_open_runs(Builder *b, const Point *outer, Variables set, int width, Value start,
                           int64_t stride);
Value gpu_open_unrolled(Builder *b, const char *counter, int count);
Value gpu_let(Builder *b, const char *name, Value value); /* an i32 */
void gpu_barrier(Builder *b);

/* accesses.c */
/* Returns its offset. Setting `shared_used` back frees it. */
int gpu_take_shared(Builder *b, int bytes);
/* A pointer to the byte at this offset of shared memory. */
Value gpu_shared(Builder *b, int offset);
/* Declares a pointer to elements there. */
Value gpu_shared_array(Builder *b, const char *name, DType dtype, int offset);
/* Between an element of memory and its value in a register. */
Value gpu_widen(Builder *b, DType dtype, Value element);
Value gpu_narrow(Builder *b, DType dtype, Value value);
/* A run of one element is that element. */
Value gpu_element(Value run, int place);
/* `inside`, which is 0 or 1, if the access reads memory at this point; else 0. */
Value gpu_inside_border(Builder *b, const Access *access, const Point *point, Value inside);
/* What the load gives outside, as an element of memory; NULL if that is zero. */
Value gpu_border_element(Builder *b, const Formula *load);
Value gpu_load(Builder *b, const Formula *load, const Point *point);
/* Makes all of the kernel's stores, at the point and its neighbours. */
void gpu_store(Builder *b, const Point *points);

/* folds.c */
Total gpu_start_total(Builder *b, const Formula *reduction);
void gpu_add_to(Builder *b, Total total, Value term);
Value gpu_reduce_in_thread(Builder *b, const Formula *reduction, const Point *point);
/* Gives each of a group's `threads`, whose numbers are `stride` apart, the whole group's totals.
 * Every thread of the block must come here. */
void gpu_fold(Builder *b, const Total *totals, int count, int threads, int stride);

/* overlap.c */
/* Whether no kernel of a run writes it. */
bool gpu_is_constant(const Builder *b, const Buffer *buffer);
void gpu_start_overlap(Builder *b);
/* Every thread must come here before it touches any other buffer. A second call does nothing. */
void gpu_await_launch(Builder *b);

/* groups.c */
/* Deals runs of the joint values of `items` to the schedule's thread groups. */
const Point *gpu_deal(Builder *b, Variables items, int width);
void gpu_open_active(Builder *b, Value condition);
void gpu_build_map(Builder *b);

/* short_rows.c: makes the stores along the item's row, if that has short rows that neighbouring
 * lanes can reduce together. Else it does nothing, and returns false. */
bool gpu_store_short_rows(Builder *b, const Point *item, Variables trailing);

/* ordered.c */
void gpu_build_scatter(Builder *b);
void gpu_build_scan(Builder *b);
void gpu_build_sort(Builder *b);

/* gemm.c */
void gpu_build_gemm(Builder *b);

/* epilogue.c: whether the formula is a load that a thread may make before its sums. */
bool gpu_can_load_ahead(const Builder *b, const Formula *load);

/* packed_streams.c and packed_tiles.c */
/* The low or high halves of a word's bytes as signed bytes, which makes them 16 times as large. */
Value gpu_unpack_codes(Builder *b, Value word, int half);
void gpu_build_packed_streams(Builder *b);
void gpu_build_packed_tiles(Builder *b);

/* attention.c */
void gpu_build_attention(Builder *b);

#endif
