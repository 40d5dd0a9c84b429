/* The pictures of a run, as its checkpoint lists them. A digest could only tell that the data has
 * changed; this tells that some pictures were deleted, as damaged ones are, and nothing else. */
#ifndef TAPER_TRAIN_PICTURE_LIST_H
#define TAPER_TRAIN_PICTURE_LIST_H

#include "data/sampling.h"

/* For a run that has done so many batches. It has no data unless the run's is pictures. */
Tensor picture_list_make(Arena *arena, const Sampling *sampling, int64_t batches);
/* How many of its pictures the data set lacks. 0 if it differs in any other way or by too many, and
 * if `picture_list` is NULL. */
int64_t picture_list_count_deleted(const Tensor *picture_list, const Dataset *dataset);

/* Fails now, and not hours later, on a picture that is plainly damaged and that the batches from
 * `first` up to `end` would read. The message names several. */
void picture_list_check(Arena *arena, const Sampling *sampling, int64_t first, int64_t end);

#endif
