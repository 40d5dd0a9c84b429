/* A job that mpirun or srun started. */
#include "workflow/job.h"

#include "base/integer.h"
#include "ranks/launch.h"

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

int64_t job_shard_rows(const Job *job, int64_t batch) {
    return ceil_div(batch, ranks_count(job->ranks));
}
