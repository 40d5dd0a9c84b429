#include "cli/team.h"

#include "base/integer.h"
#include "taper.h"

#include <stdlib.h>
#include <string.h>

/* Each host may have its own. */
static const char *const private_flags[] = {"--threads", "--target", "--tuning", "--quiet"};

bool team_shares(Command command) {
    return command == COMMAND_train || command == COMMAND_quantize || command == COMMAND_eval;
}

void team_join(Job *job) {
    if (team_shares(job->options.command))
        job->ranks = ranks_join(job->arena);
}

static int compare_lines(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static bool is_private(const char *name) {
    for (int i = 0; i < COUNT_OF(private_flags); i++)
        if (string_equal(name, private_flags[i]))
            return true;
    return false;
}

/* A file may have another name on another host, and is compared by its content later. */
static const char *describe_options(Arena *arena, const Options *options) {
    LIST(const char *) lines = {0};
    Map latest = map_start(arena); /* of a flag given twice, the second counts */
    FOR_EACH (flag, options->given)
        map_put(&latest, flag->name, flag);
    FOR_EACH (flag, options->given) {
        const char *value = flag->names_file ? NULL : flag->value;
        if (!is_private(flag->name) && (flag->repeats || map_get(&latest, flag->name) == flag))
            PUSH(arena, lines,
                 value ? string_format(arena, "%s %s", flag->name, value) : flag->name);
    }
    if (lines.count)
        qsort(lines.items, (size_t)lines.count, sizeof *lines.items, compare_lines);
    Text text = text_start(arena);
    text_add(&text, "taper " TAPER_VERSION " %s\n", command_name(options->command));
    FOR_EACH (line, lines)
        text_add(&text, "%s\n", *line);
    return text.chars;
}

void team_agree(Job *job) {
    Options *options = &job->options;
    if (!job->ranks) {
        if (options->output && taper_ranks_launched() > 1)
            unsupported(
                "this is one of %d copies that mpirun or srun started, but only train, "
                "quantize and eval share their work, and every copy of this command would "
                "write the output\n"
                "start one copy, or set TAPER_MPI=off if each has a job and files of its own",
                taper_ranks_launched());
        return;
    }
    ranks_require_same(job->ranks, "their options", describe_options(job->arena, options));
    if (job->device->gpu)
        unsupported("several ranks can share work only on CPUs: start one process for %s, or "
                    "leave out --device and --target",
                    job->device->target);
    options->quiet |= !ranks_leads(job->ranks);
}

int64_t team_shard_rows(const Job *job, int64_t batch) {
    return ceil_div(batch, ranks_count(job->ranks));
}
