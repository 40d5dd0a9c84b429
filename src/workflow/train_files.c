/* The files that a training run writes, which must cost no other file and no earlier run's work. */
#include "workflow/train.h"

#include "train/checkpoint.h"
#include "workflow/outputs.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* NULL if the output is a device or a pipe, beside which no file belongs. */
static const char *checkpoint_path(const Job *job) {
    const Options *options = &job->options;
    if (options->checkpoint)
        return options->checkpoint;
    if (!is_special_file(options->output))
        return string_format(job->arena, "%s.checkpoint", options->output);
    if (options->resume)
        reject("--resume needs --checkpoint FILE, since %s is not a regular file", options->output);
    job_note(job, "no checkpoint is written without --checkpoint, since %s is not a regular file",
             options->output);
    return NULL;
}

static bool holds_a_file(const char *path) {
    return path && !is_special_file(path) && access(path, F_OK) == 0;
}

/* Forgetting --resume must not cost the earlier run's work. */
static void refuse_unfinished_run(const Job *job, const char *path) {
    const Options *given = &job->options;
    if (given->resume || given->restart || !holds_a_file(path) || !ranks_leads(job->ranks) ||
        checkpoint_is_finished(job->arena, path))
        return;
    reject("%s: an earlier run is unfinished, or this is another file; give --resume to continue "
           "it, or --restart to set it aside and start afresh",
           path);
}

void training_check_paths(TrainingRun *run, bool trains) {
    const Job *job = run->job;
    const char *checkpoint = run->options.checkpoint = trains ? checkpoint_path(job) : NULL;
    const Options *options = &job->options;
    const char *flags[] = {SPELT(options, output), SPELT(options, checkpoint), SPELT(options, log),
                           SPELT(options, report), SPELT(options, save_loss)};
    const char *outputs[] = {options->output, checkpoint, options->log, options->report,
                             options->save_loss};
    const char *sources[] = {
        job->path,
        options->labels,
        options->data.path,
        options->val.path,
        options->teacher,
        options->loss && loss_named(options->loss).kind == LOSS_MODULE ? options->loss : NULL};
    for (int i = 0; i < COUNT_OF(outputs) && ranks_leads(job->ranks); i++) {
        for (int j = 0; j < COUNT_OF(sources); j++)
            refuse_to_overwrite(flags[i], outputs[i], sources[j]);
        for (int j = 0; j < i; j++)
            refuse_same_output(job->arena, outputs[j], outputs[i]);
        if (outputs[i])
            require_room(job->arena, outputs[i], 0);
    }
    if (options->resume && checkpoint && access(checkpoint, F_OK) != 0)
        reject("%s: there is no checkpoint to resume; leave out --resume to start afresh",
               checkpoint);
    refuse_unfinished_run(job, checkpoint);
}

void set_old_checkpoint_aside(const Job *job, const char *path) {
    if (!holds_a_file(path))
        return;
    const char *aside = string_format(job->arena, "%s.old", path);
    for (int i = 2; holds_a_file(aside) && !checkpoint_is_finished(job->arena, aside); i++)
        aside = string_format(job->arena, "%s.old%d", path, i);
    if (rename(path, aside) != 0)
        fail_with(ERROR_IO, "%s: cannot rename it: %s", path, strerror(errno));
    job_note(job, "an earlier run's checkpoint is now %s, since --resume was not given", aside);
}
