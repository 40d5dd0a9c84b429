/* What the files of the GPU's code generator share. Scopes, names and the spelling of indices are
 * the CPU's; a thread works on scalars, and only its loads and stores are vectors. */
#ifndef TAPER_CODEGEN_GPU_WRITER_H
#define TAPER_CODEGEN_GPU_WRITER_H

#include "codegen/coder.h"
#include "codegen/gpu/work.h"

typedef struct {
    Coder *coder;
    Arena *arena;
    const Gpu *gpu;
    const Kernel *kernel;
    const GpuSchedule *schedule;
    Expr blocks;
    int shared_used, shared_bytes; /* now, and at most */
    bool overflows;                /* an index may not fit in 32 bits */
} Writer;

/* The points that a thread has in hand: neighbours along one variable. */
typedef struct {
    Point *points;
    int width;
} Strand;

/* A running result of a reduction, in a variable. */
typedef struct {
    const char *name;
    Op op;
    DType dtype;
} Total;

/* indices.c */
const char *gpu_spell(Writer *w, Expr e);
/* Declares the variable, whose value must be below `extent` wherever it is used. */
Expr gpu_define_index(Writer *w, int id, Expr extent, const char *format, ...) PRINTF_LIKE(4, 5);
/* Gives the variables of `set` the values that they have at the `number`th run of `width` of their
 * joint values. `outer` has the other variables' values; it or the run must be one point wide. */
Strand gpu_place(Writer *w, Strand outer, Variables set, Expr number, int width);
Strand gpu_origin(Writer *w);
/* Opens a loop in which `counter` goes from `start`, which is below `stride`, up to `count`. It is
 * unrolled as far as suits a body of this many statements. */
void gpu_open_loop(Writer *w, const char *counter, const char *start, int64_t stride, Expr count,
                   int statements);
/* Opens that loop over runs of the joint values of `set`. */
Strand gpu_open_runs(Writer *w, Strand outer, Variables set, int width, const char *start,
                     int64_t stride);
void gpu_open_unrolled(Writer *w, const char *counter, int count);
void gpu_close(Writer *w, int scopes);
/* Returns its offset in `shared`. Setting `shared_used` back frees it. */
int gpu_take_shared(Writer *w, int bytes);

/* arithmetic.c: each returns a variable's name or an expression. */
const char *gpu_constant(Writer *w, DType dtype, Scalar value);
const char *gpu_combine(Writer *w, Op op, DType dtype, const char *a, const char *b);
const char *gpu_multiply_add(Writer *w, DType dtype, const char *a, const char *b, const char *sum);
const char *gpu_apply(Writer *w, const Formula *formula, const char *const *operands);
/* The index, or -1 after a fault. */
const char *gpu_check(Writer *w, const Formula *check, const char *index);
/* Between an element of memory and its value in a register. */
const char *gpu_widen(Writer *w, DType dtype, const char *element);
const char *gpu_narrow(Writer *w, DType dtype, const char *value);

/* formulas.c */
/* The type of `width` adjoining elements, and the `lane`th element of such a variable. */
const char *gpu_run_type(Writer *w, DType dtype, int width);
const char *gpu_element(Writer *w, const char *run, int width, int lane);
const char *gpu_buffer_name(Writer *w, const Buffer *buffer);
Expr gpu_offset(const Access *access, const Point *point);
/* Whether the access reads memory at this point, as 0 or 1. */
const char *gpu_inside_border(Writer *w, const Access *access, const Point *point);
/* What the load gives outside, as an element of memory; NULL if that is zero. */
const char *gpu_border_element(Writer *w, const Formula *load);
const char *gpu_value(Writer *w, const Formula *formula, Strand strand, int lane);
void gpu_set_value(Writer *w, const Formula *formula, const Point *point, const char *name);
/* Makes all of the kernel's stores. */
void gpu_store(Writer *w, Strand strand);

/* totals.c */
Total gpu_start_total(Writer *w, const Formula *reduction);
void gpu_accumulate(Writer *w, const Formula *reduction, Total total, Strand strand, int lane);
/* Gives each of a team's threads, whose numbers are `stride` apart, the whole team's totals. Every
 * thread of the block must come here. */
void gpu_fold(Writer *w, const Total *totals, int count, int team, int stride);

/* teams.c */
/* Deals runs of the joint values of `items` to the schedule's teams, and declares `member`, a
 * thread's number in its team, and `active`, whether the team has an item. */
Strand gpu_deal(Writer *w, Variables items, int width);
void gpu_open_active(Writer *w, const char *condition);
void gpu_write_teams(Writer *w);

/* ordered.c */
void gpu_write_scatter(Writer *w);
void gpu_write_scan(Writer *w);
void gpu_write_sort(Writer *w);

/* tiles.c */
void gpu_write_contraction(Writer *w);

/* attention.c */
void gpu_write_attention(Writer *w);

#endif
