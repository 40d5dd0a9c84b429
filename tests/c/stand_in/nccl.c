/* The stand-in's NCCL and RCCL. The processes meet in a mapped file, which an id names.
 *
 *   STAND_IN_NCCL_FAILS  0 to fail to connect, or n for this process's nth all-reduce to fail */
#include "stand_in/calls.h"

#include <fcntl.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ROWS
#define ROWS "device/vendor/nccl.def"
#define TYPE(name, type, nccl) typedef type name;
#define CONSTANT(name, value, nccl) enum { name = (value) };
#define CALL(result, name, parameters) EXPORTED result name parameters;
#include "device/vendor/rows.h"

enum { MOST_RANKS = 4, MOST_NUMBERS = 1 << 22, SYSTEM_ERROR = 2, INVALID_USAGE = 5 };

/* No rank gets two all-reduces ahead of another, so each takes turns with two lists. */
typedef struct {
    _Atomic int arrived, posted[MOST_RANKS];
    int gpus[MOST_RANKS];
    double numbers[MOST_RANKS][2][MOST_NUMBERS];
} Board;

typedef struct {
    Board *board;
    int rank, count, calls;
    bool is_aborted;
    PretendGpu *gpu;
} Communicator;

typedef struct {
    Communicator *communicator;
    const void *given;
    void *result;
    size_t count;
    bool is_double, adds;
    int number;
} Reducing;

static bool is_to_fail(int number) {
    const char *wanted = getenv("STAND_IN_NCCL_FAILS");
    return wanted && strtol(wanted, NULL, 10) == number;
}

const char *ncclGetErrorString(NcclStatus status) {
    return status == INVALID_USAGE ? "invalid usage" : "unhandled system error";
}

NcclStatus ncclGetUniqueId(NcclId *id) {
    BEGIN(NEEDS_CONTEXT);
    snprintf(id->bytes, sizeof id->bytes, "/stand-in-nccl-\xff%d", (int)getpid());
    return SUCCESS;
}

NcclStatus ncclCommInitRank(NcclCommunicator *made, int count, NcclId id, int rank) {
    BEGIN(NEEDS_CONTEXT);
    if (is_to_fail(0) || count > MOST_RANKS)
        return SYSTEM_ERROR;
    int file = shm_open(id.bytes, O_CREAT | O_RDWR, 0600);
    if (file < 0 || ftruncate(file, sizeof(Board)) != 0)
        abort();
    Board *board = mmap(NULL, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    board->gpus[rank] = current_gpu()->number;
    for (board->arrived++; board->arrived < count;)
        usleep(100);
    shm_unlink(id.bytes);
    for (int other = 0; other < count; other++)
        if (other != rank && board->gpus[other] == board->gpus[rank])
            return complain(INVALID_USAGE, "two ranks share a GPU");
    Communicator *communicator = *made = must_allocate(sizeof *communicator);
    *communicator = (Communicator){board, rank, count, .gpu = current_gpu()};
    return SUCCESS;
}

static void *resolved(const Reducing *call, const void *pointer) {
    void *memory = memory_resolve(pointer, call->count * (call->is_double ? 8 : 4));
    if (!memory) {
        complain(0, "an all-reduce leaves its allocation");
        abort();
    }
    return memory;
}

static void combine(const Reducing *call) {
    const Communicator *communicator = call->communicator;
    void *result = resolved(call, call->result);
    for (size_t i = 0; i < call->count; i++) {
        double total = call->adds ? 0 : -INFINITY;
        for (int rank = 0; rank < communicator->count; rank++) {
            double value = communicator->board->numbers[rank][call->number % 2][i];
            total = call->adds ? total + value : fmax(total, value);
        }
        if (call->is_double)
            ((double *)result)[i] = total;
        else
            ((float *)result)[i] = (float)total;
    }
}

static bool try_to_reduce(const void *argument) {
    const Reducing *call = argument;
    const Communicator *communicator = call->communicator;
    Board *board = communicator->board;
    if (communicator->is_aborted)
        return true;
    if (board->posted[communicator->rank] < call->number) {
        const void *given = resolved(call, call->given);
        for (size_t i = 0; i < call->count; i++)
            board->numbers[communicator->rank][call->number % 2][i] =
                call->is_double ? ((const double *)given)[i] : ((const float *)given)[i];
        board->posted[communicator->rank] = call->number;
    }
    for (int rank = 0; rank < communicator->count; rank++)
        if (board->posted[rank] < call->number)
            return false;
    combine(call);
    return true;
}

NcclStatus ncclAllReduce(const void *given, void *result, size_t count, NcclType type,
                         NcclOperator operation, NcclCommunicator handle, NcclStream stream) {
    BEGIN(NEEDS_CONTEXT);
    Communicator *communicator = handle;
    if (communicator->gpu != current_gpu() || count > MOST_NUMBERS || communicator->is_aborted)
        return INVALID_USAGE;
    if (is_to_fail(++communicator->calls))
        return SYSTEM_ERROR;
    Reducing call = {
        communicator,       given, result, count, type == NCCL_F64, operation == NCCL_SUM,
        communicator->calls};
    return enqueue_errand(stream, try_to_reduce, &call, sizeof call);
}

NcclStatus ncclCommGetAsyncError(NcclCommunicator communicator, NcclStatus *status) {
    *status = SUCCESS;
    return communicator ? SUCCESS : INVALID_USAGE;
}

/* Like the real one, it waits for ever for an all-reduce that another rank has not started. */
NcclStatus ncclCommDestroy(NcclCommunicator handle) {
    BEGIN(RELEASES);
    finish_all_streams();
    munmap(((Communicator *)handle)->board, sizeof(Board));
    free(handle);
    return SUCCESS;
}

NcclStatus ncclCommAbort(NcclCommunicator handle) {
    ((Communicator *)handle)->is_aborted = true;
    return ncclCommDestroy(handle);
}
