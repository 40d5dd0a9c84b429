/* What taper asks of the module that is linked with an MPI library. No type of MPI's appears here,
 * so one command serves every MPI. A failure inside MPI ends the job. */
#ifndef TAPER_RANKS_MODULE_H
#define TAPER_RANKS_MODULE_H

#include <stdbool.h>

/* Raise it with any change to this file. */
enum { MPI_MODULE_VERSION = 1 };

typedef enum { REDUCE_SUM, REDUCE_MAX } Reduction;

typedef struct {
    const void *given;
    void *result; /* apart from `given` */
    int count;
    bool is_double; /* or float */
    Reduction reduction;
    bool on_host; /* among this host's ranks alone */
} AllReduce;

typedef struct {
    int version;
    void (*start)(int *rank, int *count);
    /* These two give a request, to be passed to is_done until it says yes. */
    int (*all_reduce)(const AllReduce *call);
    int (*broadcast)(void *bytes, int count);
    /* A request too, which is done once rank 0 has called take_report for it. */
    int (*report)(const char *bytes, int count);
    /* Also moves every other request along. */
    bool (*is_done)(int request);
    bool (*take_report)(char *bytes, int room);
    void (*finish)(void);
    void (*abort)(int status);
} MpiModule;

#define MPI_MODULE_SYMBOL "taper_mpi_module"

#endif
