/* taper-mpi.so: the only file that includes MPI's header. */
#include "ranks/module.h"

#include <mpi.h>
#include <stddef.h>

enum { REPORT_TAG = 1 };

static MPI_Comm host;

static void start(int *rank, int *count) {
    int level;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, count);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
}

/* A request leaves as its Fortran handle, which is an int in every MPI. The analyzer loses sight of
 * it there. NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker) */
static int all_reduce(const AllReduce *call) {
    MPI_Request request;
    MPI_Iallreduce(call->given, call->result, call->count, call->is_double ? MPI_DOUBLE : MPI_FLOAT,
                   call->reduction == REDUCE_SUM ? MPI_SUM : MPI_MAX,
                   call->on_host ? host : MPI_COMM_WORLD, &request);
    return MPI_Request_c2f(request);
}

static int broadcast(void *bytes, int count) {
    MPI_Request request;
    MPI_Ibcast(bytes, count, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
    return MPI_Request_c2f(request);
}

static int report(const char *bytes, int count) {
    MPI_Request request;
    MPI_Issend(bytes, count, MPI_BYTE, 0, REPORT_TAG, MPI_COMM_WORLD, &request);
    return MPI_Request_c2f(request);
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static bool is_done(int handle) {
    MPI_Request request = MPI_Request_f2c(handle);
    int done;
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    return done;
}

static bool take_report(char *bytes, int room) {
    MPI_Status status;
    int waiting;
    MPI_Iprobe(MPI_ANY_SOURCE, REPORT_TAG, MPI_COMM_WORLD, &waiting, &status);
    if (waiting)
        MPI_Recv(bytes, room, MPI_BYTE, status.MPI_SOURCE, REPORT_TAG, MPI_COMM_WORLD, &status);
    return waiting;
}

static void finish(void) {
    MPI_Comm_free(&host);
    MPI_Finalize();
}

static void abort_job(int status) {
    MPI_Abort(MPI_COMM_WORLD, status);
}

__attribute__((visibility("default"))) const MpiModule taper_mpi_module = {
    MPI_MODULE_VERSION, start,  all_reduce, broadcast, report, is_done,
    take_report,        finish, abort_job};
