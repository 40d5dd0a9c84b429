/* The learning rate of each step. */
#ifndef TAPER_TRAIN_SCHEDULE_H
#define TAPER_TRAIN_SCHEDULE_H

#include <math.h>
#include <stdint.h>

typedef enum { RATE_CONSTANT, RATE_COSINE } RateCurve;

typedef struct {
    RateCurve curve;
    double peak;
    int64_t warm_up; /* steps */
} RateSchedule;

/* `step` counts from 0. The rate climbs to the peak in equal steps, and the cosine is then that of
 * PyTorch's CosineAnnealingLR over the steps that remain. */
static inline double rate_at(const RateSchedule *schedule, int64_t step, int64_t steps) {
    if (step < schedule->warm_up)
        return schedule->peak * (double)(step + 1) / (double)schedule->warm_up;
    if (schedule->curve == RATE_CONSTANT)
        return schedule->peak;
    /* A caller's batches may be more than it foretold. */
    double share =
        (double)(step - schedule->warm_up) / fmax((double)(steps - schedule->warm_up), 1);
    return schedule->peak * (1 + cos(M_PI * fmin(share, 1))) / 2;
}

#endif
