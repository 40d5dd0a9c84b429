/* What the files of the CPU's back end share. A register tile is an array of points, each of which
 * is a SIMD vector of elements. */
#ifndef TAPER_CODEGEN_CPU_BACKEND_H
#define TAPER_CODEGEN_CPU_BACKEND_H

#include "codegen/builder.h"
#include "codegen/cpu/schedule.h"

typedef struct CpuBuilder {
    const Schedule *schedule;
    bool streams;              /* some store goes around the caches */
    LIST(Value) paired_totals; /* two at a time, which hold each other's lanes until finish_dots */
} CpuBuilder;

typedef struct {
    const Formula *reduction;
    Point point;
    Value total;
} Accumulator;

/* nest.c */
/* A loop in which the variable with this id goes from 0 up to `count`. */
void open_counted_loop(Builder *b, int id, Expr count);

/* accesses.c */
/* A pointer to the element, or to the first lane's. */
Value address_of(Builder *b, const Buffer *buffer, Expr offset);
Value load_value(Builder *b, const Formula *load, const Point *point);
/* If the load's elements adjoin from one of these points to the next, and not along the lanes,
 * loads them for as many points as there are lanes. */
void load_square(Builder *b, const Formula *load, const Point *rows);
/* Does nothing unless the access is of one whole piece of memory. */
void prefetch_access(Builder *b, const Access *access, const Point *point);
/* Likewise, but to write it. */
void claim_access(Builder *b, const Access *access, const Point *point);
void store_value(Builder *b, const Access *access, Value value, const Point *point);

/* dots.c: adds the group that `id` runs over to each product's total. Does nothing, and returns
 * false, if the operands do not lie as the instructions need them. */
bool dot_groups(Builder *b, const Accumulator *sums, int count, int id);
/* After the loops in which dot_groups has added to some totals, and before they are read. */
void finish_dots(Builder *b);
/* The same as dot_groups for all the steps along `stepping` that the schedule writes out, in short
 * sums. */
bool dot_short_sums(Builder *b, const Accumulator *sums, int count, int id, int stepping);

/* packed.c: computes a product with `code_bits` for these points, and remembers it. */
void dot_packed(Builder *b, const Formula *product, const Point *points, int count);

/* interleave.c: computes each long function at all these points together, and remembers it. */
void interleave_functions(Builder *b, const Point *points, int count);

/* windows.c: fetches this tile's share of what the next tile along the row reads first. */
void prefetch_windows(Builder *b, const Point *first);

/* attention.c: one task of such a kernel. */
void build_attention(Builder *b, Value task);

/* reductions.c */
Value reduce_alone(Builder *b, const Formula *reduction, const Point *point);
/* Computes, in shared loops, each reduction that the lanes of these points do for themselves. For a
 * contraction, that is the GEMM's microkernel. */
void reduce_tile(Builder *b, const Point *points, int count);
void scan_point(Builder *b, const Store *store, const Point *point);

#endif
