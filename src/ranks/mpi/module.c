/* taper-mpi.so: the only file that includes MPI's header. It keeps no state, since two copies of
 * the library may share it. Handles leave in their Fortran form, which is an int in every MPI. */
#include "ranks/module.h"

#include <mpi.h>
#include <stddef.h>

static const char *obstacle(void) {
    int is_running, has_ended, level, is_main;
    MPI_Finalized(&has_ended);
    if (has_ended)
        return "MPI has been finalized";
    MPI_Initialized(&is_running);
    if (!is_running)
        return NULL;
    MPI_Query_thread(&level);
    MPI_Is_thread_main(&is_main);
    return is_main || level >= MPI_THREAD_SERIALIZED
               ? NULL
               : "another thread initialized MPI, and without MPI_THREAD_SERIALIZED";
}

static int call_at_finish(MPI_Comm self, int key, void *at_finish, void *unused) {
    (void)self, (void)key, (void)unused;
    ((void (*)(void))at_finish)();
    return MPI_SUCCESS;
}

static World start(void (*at_finish)(void)) {
    int was_running, level, key;
    MPI_Initialized(&was_running);
    if (!was_running)
        MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level);
    /* MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF. */
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, call_at_finish, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, (void *)at_finish);
    MPI_Comm_free_keyval(&key);
    World world = {.communicator = MPI_Comm_c2f(MPI_COMM_WORLD), .was_running = was_running};
    MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world.count);
    return world;
}

static void finish(void) {
    int has_ended;
    MPI_Finalized(&has_ended);
    if (!has_ended)
        MPI_Finalize();
}

static int copy(int communicator) {
    MPI_Comm result;
    MPI_Comm_dup(MPI_Comm_f2c(communicator), &result);
    /* A program such as mpi4py has errors returned, and no call here looks for them. */
    MPI_Comm_set_errhandler(result, MPI_ERRORS_ARE_FATAL);
    return MPI_Comm_c2f(result);
}

static void sum_on_host(int communicator, double *values, int count) {
    MPI_Comm host;
    MPI_Comm_split_type(MPI_Comm_f2c(communicator), MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, MPI_SUM, host);
    MPI_Comm_free(&host);
}

static void release(int communicator) {
    MPI_Comm own = MPI_Comm_f2c(communicator);
    MPI_Comm_free(&own);
}

/* The analyzer loses sight of a request in its other form.
 * NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker) */
static int all_reduce(int communicator, const AllReduce *call) {
    MPI_Request request;
    MPI_Iallreduce(call->given, call->result, call->count, call->is_double ? MPI_DOUBLE : MPI_FLOAT,
                   call->reduction == REDUCE_SUM ? MPI_SUM : MPI_MAX, MPI_Comm_f2c(communicator),
                   &request);
    return MPI_Request_c2f(request);
}

static int send(int communicator, int to, const void *bytes, int count) {
    MPI_Request request;
    MPI_Issend(bytes, count, MPI_BYTE, to, 0, MPI_Comm_f2c(communicator), &request);
    return MPI_Request_c2f(request);
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static bool receive(int communicator, void *bytes, int room) {
    MPI_Comm own = MPI_Comm_f2c(communicator);
    MPI_Status status;
    int waiting;
    MPI_Iprobe(MPI_ANY_SOURCE, 0, own, &waiting, &status);
    if (waiting)
        MPI_Recv(bytes, room, MPI_BYTE, status.MPI_SOURCE, 0, own, &status);
    return waiting;
}

static bool is_done(int handle) {
    MPI_Request request = MPI_Request_f2c(handle);
    int done;
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    return done;
}

__attribute__((visibility("default"))) const MpiModule taper_mpi_module = {
    .version = MPI_MODULE_VERSION,
    .obstacle = obstacle,
    .start = start,
    .finish = finish,
    .copy = copy,
    .sum_on_host = sum_on_host,
    .release = release,
    .all_reduce = all_reduce,
    .send = send,
    .receive = receive,
    .is_done = is_done,
};
