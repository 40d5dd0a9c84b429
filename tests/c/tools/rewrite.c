/* rewrite IN.pt2 OUT.pt2 writes a model operator by operator, as it is in eval mode. It lets the
 * Python tests try the writer on any model, quantized or not. */
#include "passes/passes.h"
#include "pt2/export.h"
#include "pt2/pt2.h"

#include <stdio.h>

typedef struct {
    Arena *arena;
    const char *source, *target;
} Job;

static void rewrite(void *argument) {
    Job *job = argument;
    job->arena = arena_create(NULL);
    const Model *model = pt2_load(job->arena, job->source, NULL);
    pt2_export(job->arena, job->target, model, pass_eval_mode(model->graph), &model->metadata);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("Usage: rewrite IN.pt2 OUT.pt2\n", stderr);
        return 2;
    }
    Job job = {NULL, argv[1], argv[2]};
    Error error;
    bool wrote = attempt(rewrite, &job, &error);
    if (!wrote)
        fprintf(stderr, "%s\n", error.message);
    arena_free(job.arena);
    return !wrote;
}
