/* From the files or the arrays that a job is given to a graph's inputs. */
#ifndef TAPER_WORKFLOW_INPUTS_H
#define TAPER_WORKFLOW_INPUTS_H

#include "workflow/job.h"

typedef struct {
    const Graph *graph; /* the model's, or one resized to the inputs' batch or length */
    Tensor *tensors;    /* one for each input, checked against that graph */
    int64_t *sizes;     /* of the graph's symbols */
    /* If the graph's one input is made of pictures: how many files there are, and how many fit in
     * that tensor at a time. It starts with the first of them. */
    int picture_count;
    int64_t batch;
    PictureLayout layout;
} Inputs;

/* For the job's model. If there are none, any workflow but `run` gets made-up inputs, the same ones
 * every time. */
Inputs inputs_load(const Job *job);

/* Of the example's sizes. */
Tensor *inputs_make_up(Arena *arena, const Graph *graph);

/* Fills the batch with the pictures from `first` on. The last one stands in for any too few. */
void inputs_load_batch(const Job *job, const Inputs *inputs, int64_t first);

#endif
