/* What taper asks of the module that is linked with an MPI library. No type of MPI's appears here,
 * so one build serves every MPI. A failure inside MPI ends the job.
 *
 * Communicators and requests are ints. A request is passed to is_done until that says yes. */
#ifndef TAPER_RANKS_MODULE_H
#define TAPER_RANKS_MODULE_H

#include <stdbool.h>

/* Raise it with any change to this file. */
enum { MPI_MODULE_VERSION = 2 };

typedef enum { REDUCE_SUM, REDUCE_MAX } Reduction;

typedef struct {
    const void *given;
    void *result; /* apart from `given` */
    int count;
    bool is_double; /* or float */
    Reduction reduction;
} AllReduce;

typedef struct {
    int rank, count;
    int communicator;
    bool was_running; /* the program had initialized MPI */
} World;

typedef struct {
    int version;
    /* Why this thread may not call MPI, or NULL. */
    const char *(*obstacle)(void);
    /* Whoever finalizes MPI calls at_finish first, while it still works. */
    World (*start)(void (*at_finish)(void));
    void (*finish)(void);

    /* These two block until every rank has called them. */
    int (*copy)(int communicator);
    void (*sum_on_host)(int communicator, double *values, int count);
    void (*release)(int communicator);

    /* These two give a request. A send's is done once `to` has received it. */
    int (*all_reduce)(int communicator, const AllReduce *call);
    int (*send)(int communicator, int to, const void *bytes, int count);
    /* False if no rank has sent anything. */
    bool (*receive)(int communicator, void *bytes, int room);
    /* Also moves every other request along. */
    bool (*is_done)(int request);
} MpiModule;

#define MPI_MODULE_SYMBOL "taper_mpi_module"

#endif
