/* The loss and accuracy of a model's first output, added up batch by batch. */
#ifndef TAPER_TRAIN_SCORE_H
#define TAPER_TRAIN_SCORE_H

#include "autograd/method.h"
#include "ranks/ranks.h"

/* Means over the labels that count. */
typedef struct {
    int64_t samples;
    double loss;
    double accuracy; /* NaN unless the loss has classes */
} Score;

typedef struct {
    int64_t labels, correct;
    double loss;
} ScoreSums;

typedef struct {
    int64_t label, class; /* the right one, and the model's */
} Guess;

/* Only the first `count` elements of the labels are scored. Unless `guesses` is NULL, it gets one
 * for each class label that counts. */
void score_add(ScoreSums *sums, const Loss *loss, const Tensor *output, const Tensor *labels,
               int64_t count, Guess *guesses);
/* Of all the ranks' sums. */
Score score_of(const ScoreSums *sums, const Loss *loss, int64_t samples, Ranks *ranks);

/* The scores of one label, which are `stride` apart. */
typedef struct {
    int64_t first, stride, classes;
} Line;

/* The first of equal ones wins, as in torch.argmax. */
int64_t highest_of(const Tensor *tensor, Line line);

#endif
