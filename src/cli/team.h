/* A command that mpirun or srun started. */
#ifndef TAPER_CLI_TEAM_H
#define TAPER_CLI_TEAM_H

#include "cli/job.h"

bool team_shares(Command command);
/* Sets job->ranks, if there are several and the command can share its work. */
void team_join(Job *job);
/* Refuses ranks that were told different things, and copies that would write over each other. From
 * here on only rank 0 speaks. */
void team_agree(Job *job);

/* The rows of the widest shard of a batch. */
int64_t team_shard_rows(const Job *job, int64_t batch);

#endif
