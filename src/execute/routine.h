/* A CPU program as plain data, and its running. taper fills these structures in memory, and a
 * standalone library has them as static tables, so that both run by the same code. */
#ifndef TAPER_EXECUTE_ROUTINE_H
#define TAPER_EXECUTE_ROUTINE_H

#include "execute/memory.h"

/* What a kernel writes to `fault` before it returns early. */
typedef struct {
    int64_t site;          /* 1 + its place in the kernel's sites; 0 if nothing went wrong */
    int64_t index, extent; /* the extent is -1 for a division by zero */
} Fault;

/* Does the schedule's tasks from `begin` up to `end`. `buffers` are in the kernel's order. */
typedef void KernelFunction(void *const *buffers, const int64_t *sizes, int64_t iteration,
                            int64_t begin, int64_t end, Fault *fault);

typedef struct {
    int kernel; /* among the routine's functions; or -1 for a call of the host, with no tasks */
    Expr tasks, task_cycles;
    LIST(Expr) extents; /* it has nothing to do if one of these is zero */
    const Region *region;
    Buffers buffers;
    LIST(FaultSite) sites;
    int first_symbol; /* where the sizes that it is given start */
    int settles;      /* 1 + the count whose value it leaves in its last buffer, or 0 */
} KernelCall;

typedef LIST(KernelCall) KernelCalls;

/* A kept buffer, or state, that is another's: that of an earlier method of the same model. */
typedef struct {
    const Buffer *buffer;
    int lender, id; /* that method's index, and its buffer's id */
} Loan;

typedef LIST(Loan) Loans;

typedef struct {
    KernelFunction *const *functions;
    const Graph *signature; /* for its symbols and guards */
    KernelCalls prepare, run;
    /* Each in order of first use. Transient buffers are frozen ones that only preparing reads. */
    Buffers kept, transient, state, working;
    Buffers mapped; /* kept ones that are prepared already, and lie where the reader says */
    Buffers live;   /* whose weights outlive the program */
    Buffers ports;
    Loans loans; /* whose buffers are in none of those lists */
    int buffer_count, symbol_count, most_arguments;
} Routine;

/* Fills `room` with the weight that the buffer starts as, if it has one, and returns it. It may
 * instead return where those values already lie, aligned and padded as a block is, and must for a
 * mapped buffer, whose room is NULL. Only a transient buffer's room may hold anything but zeros. */
typedef char *WeightReader(const void *context, Arena *scratch, const Buffer *buffer, char *room);

/* Addresses by buffer id: of the kept buffers, and of the first values of the state. */
typedef char *const *Prepared;

/* `earlier` has what this gave for each earlier method, or is NULL for the first. */
Prepared routine_prepare(Arena *arena, const Routine *routine, int threads, WeightReader *read,
                         const void *context, const Prepared *earlier);

/* A routine's state and threads. It serves one thread at a time. */
typedef struct Executor Executor;

/* It shares threads and state with those of the `earlier` methods, which is NULL for the first. */
Executor *executor_create(Arena *arena, const Routine *routine, Prepared prepared, int threads,
                          Executor *const *earlier);
/* Places the working buffers in `memory`, which it grows. The sizes are known to fit. */
void executor_bind(Executor *executor, Pages *memory, const int64_t *sizes);
/* If `seconds` is not NULL, each call's time is added to its entry. */
void executor_run(Executor *executor, const Tensor *inputs, const Tensor *outputs, double *seconds);
/* Those that were bound, with the counts of the last run. */
const int64_t *executor_sizes(const Executor *executor);
/* After each call that the running thread makes, it calls host() with that call's buffers. */
typedef void HostCall(const void *context, int call, void *const *buffers);
void executor_set_host(Executor *executor, HostCall *host, const void *context);
/* Of its own state, and not of what it borrows. */
void executor_reset(Executor *executor);

/* A call, ready for one set of sizes. */
typedef struct {
    KernelFunction *function;
    int64_t tasks, grain;
    void **arguments;
    const int64_t *sizes;
    int64_t iteration;
    Fault fault;
} BoundCall;

BoundCall bound_call_create(const Routine *routine, const KernelCall *call, const int64_t *sizes);
void bound_call_run(BoundCall *bound, Pool *pool);
/* Reports the fault, if there is one, and clears it. */
void fault_check(Fault *fault, const FaultSite *sites);

#endif
