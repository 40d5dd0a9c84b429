/* A job that mpirun or srun started. */
#include "workflow/job.h"

#include "base/integer.h"
#include "base/map.h"
#include "device/nccl.h"
#include "ranks/launch.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

static const char *const commands[] = {
#define X(name, command, takes_inputs, about) command,
    WORKFLOW_ROWS(X)
#undef X
};

void job_join_ranks(Job *job) {
    int reader = 1 << job->workflow;
    if (reader & WITH_DATA)
        job->ranks = ranks_join(job->arena);
    if (job->ranks)
        ranks_require_same(job->ranks, "their options",
                           string_format(job->arena, "taper " TAPER_VERSION " %s\n%s",
                                         commands[job->workflow],
                                         options_describe(job->arena, job->given, reader)));
    else if (job->options.output && launch_count() > 1)
        launch_refuse("only train, quantize and eval share their work, and every copy of this "
                      "command would write the output");
}

typedef struct {
    const Job *job;
    Nccl *nccl;
    const char *place, *invitation;
} Connection;

static void load_nccl(void *argument) {
    Connection *connection = argument;
    const Job *job = connection->job;
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    connection->nccl = nccl_load(job->arena, job->device->driver);
    connection->place =
        string_format(job->arena, "%s %s", host, nccl_bus_address(connection->nccl));
}

static void invite(void *argument) {
    Connection *connection = argument;
    if (ranks_leads(connection->job->ranks))
        connection->invitation = nccl_invitation(connection->nccl);
}

static void accept_invitation(void *argument) {
    const Connection *connection = argument;
    const Ranks *ranks = connection->job->ranks;
    nccl_connect(connection->nccl, connection->invitation, ranks_own(ranks), ranks_count(ranks));
}

/* Why some rank could not do that, or NULL. */
static const char *obstacle_to(void (*body)(void *), Connection *connection) {
    const Job *job = connection->job;
    Error error;
    bool failed = !attempt(body, connection, &error);
    if (!ranks_any(job->ranks, failed))
        return NULL;
    return failed ? string_copy(job->arena, error_cause(&error))
                  : "another rank cannot load or start NCCL or RCCL";
}

/* By hashes, since at worst two that collide cost speed. */
static bool share_a_gpu(const Job *job, const char *place) {
    int own = ranks_own(job->ranks);
    double *hashes = NEW_ARRAY(job->arena, double, ranks_count(job->ranks));
    hashes[own] = (double)(hash_bytes(place, strlen(place)) >> 11);
    ranks_reduce(job->ranks, REDUCE_MAX, hashes, ranks_count(job->ranks));
    bool shares = false;
    for (int other = 0; other < own; other++)
        shares |= hashes[other] == hashes[own];
    return ranks_any(job->ranks, shares);
}

static const char *connect_nccl(Connection *connection) {
    const Job *job = connection->job;
    const char *obstacle = obstacle_to(load_nccl, connection);
    if (!obstacle && share_a_gpu(job, connection->place))
        return "some of them share a GPU";
    if (obstacle || (obstacle = obstacle_to(invite, connection)))
        return obstacle;
    connection->invitation = ranks_share_text(job->ranks, connection->invitation);
    /* From here on, a failure must stop it. */
    ranks_set_carrier(job->ranks, connection->nccl, nccl_abort);
    if ((obstacle = obstacle_to(accept_invitation, connection))) {
        nccl_abort(connection->nccl);
        ranks_set_carrier(job->ranks, NULL, NULL);
    }
    return obstacle;
}

void job_connect_gpus(const Job *job) {
    const char *obstacle =
        job->ranks && job->device->gpu ? connect_nccl(&(Connection){.job = job}) : NULL;
    if (obstacle)
        job_note(job, "the ranks exchange through host memory, which is slower: %s", obstacle);
}

int64_t job_shard_rows(const Job *job, int64_t batch) {
    return ceil_div(batch, ranks_count(job->ranks));
}
