/* A classifier's likeliest classes. */
#ifndef TAPER_WORKFLOW_CLASSES_H
#define TAPER_WORKFLOW_CLASSES_H

#include "workflow/inputs.h"

typedef struct {
    int64_t classes;           /* scores in each row of the first output */
    int top;                   /* how many to list; 0 for none */
    const char *const *labels; /* or NULL */
} Ranking;

/* C, for floats of the shape [C], [N, C] or [N, C, 1, ...]; otherwise 0. */
int64_t class_count(const Tensor *scores);
/* The same for a graph's first output, which holds none if its size depends on data, as boxes do.
 */
int64_t class_count_of(const Graph *graph, const Tensor *scores);
/* The names in the file of --labels, which must have that many. */
const char **classes_read_labels(const Job *job, int64_t classes);

/* Checks --top and --labels against the graph's first output, before any time is spent. */
Ranking classes_plan(const Job *job, const Graph *graph, const Inputs *inputs);
void classes_report(Job *job, const Ranking *ranking, const Inputs *inputs, const Tensor *scores);

#endif
