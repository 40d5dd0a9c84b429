/* taper eval */
#include "evaluate/evaluate.h"
#include "base/clock.h"
#include "workflow/task.h"

#include <inttypes.h>
#include <math.h>

static void report(Job *job, const Task *task, Score score, double seconds) {
    json_add_score(&job->json, "", &score);
    json_add_integer(&job->json, "samples", score.samples);
    json_add_real(&job->json, "samples_per_s", (double)score.samples / seconds);
    json_classes(&job->json, &task->metadata);
    Table table = {job->arena, .alignments = "ll"};
    table_add(&table, "%-8s", "samples");
    table_add(&table, "%" PRId64, score.samples);
    table_add(&table, "loss");
    table_add(&table, "%.6g", score.loss);
    for (Metric metric = METRIC_LOSS + 1; metric < METRIC_COUNT; metric++) {
        if (isnan(score.values[metric]))
            continue;
        table_add(&table, "%s", metric_info[metric].title);
        table_add(&table, "%s", describe_metric(job->arena, metric, score.values[metric]));
    }
    table_print(&job->text, &table, 0);
}

void workflow_evaluate(Job *job) {
    Task task = task_start(job, job_load(job, true));
    Data data = task_open(job, &task, &job->options.data);
    task_plan_evaluation(job, &data);
    Arena *scratch = arena_create(job->arena);
    const Build *build = job_build(job, scratch, data.fit.graph, data.fit.sizes);
    Evaluation *evaluation = evaluation_start(scratch, build, job_program(job, scratch, build),
                                              &data, (Metric)job->options.metric, NULL);
    double start = clock_seconds();
    Score score = no_score();
    for (bool more = true; more; score = evaluation_score(evaluation)) {
        job_progress(job, "evaluating", score.samples, evaluation_length(&data), score.loss);
        more = evaluation_advance(evaluation);
    }
    if (!isfinite(score.loss))
        job_note(job, "the loss is %g: look for a NaN or an infinity in the data or the weights",
                 fabs(score.loss));
    report(job, &task, score, clock_seconds() - start);
    arena_free(scratch);
}
