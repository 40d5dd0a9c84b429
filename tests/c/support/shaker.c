#include "support/shaker.h"

#include "support/support.h"

static int random_power(uint64_t *random, int least, int most) {
    return 1 << random_int(random, __builtin_ctz(least), __builtin_ctz(most));
}

static void change_a_knob(uint64_t *random, GpuSchedule *s) {
    switch (random_int(random, 0, 11)) {
    case 0: s->threads = random_power(random, 16, 256); break;
    case 1: s->vector = random_power(random, 1, 16); break;
    case 2: s->splits = (int)random_int(random, 1, 4); break;
    case 3: s->group_size = random_power(random, 1, 256); break;
    case 4: s->interleaved = !s->interleaved; break;
    case 5: s->rows = random_power(random, 2, 128); break;
    case 6: s->columns = random_power(random, 2, 128); break;
    case 7: s->depth = random_power(random, 4, 128); break;
    case 8: s->stages = (int)random_int(random, 1, 5); break;
    case 9: s->matrix_instr_nonkdim = 16 * (int)random_int(random, 0, 2); break;
    case 10: s->kpack = (int)random_int(random, 1, 2); break;
    default: s->form = random_int(random, 0, 15) ? s->form : GPU_GROUPS;
    }
}

/* A random walk among the schedules that have no fault. Emulated threads are dear, so a kernel gets
 * only so many. */
void shake(void *context, const Kernel *kernel, GpuSchedule *schedule) {
    enum { STEPS = 24, MOST_THREADS = 20000 };
    Shaker *shaker = context;
    if (shaker->units) {
        Gpu gpu = *shaker->device->gpu;
        Device device = *shaker->device;
        gpu.units = shaker->units;
        device.gpu = &gpu;
        *schedule = gpu_schedule_default(kernel->subject->graph->pool, &device, kernel);
    }
    for (int step = 0; step < STEPS && shaker->shakes; step++) {
        GpuSchedule next = *schedule;
        change_a_knob(&shaker->random, &next);
        bool crowded = next.form == GPU_GROUPS && next.group_size > 1 &&
                       kernel_trips(kernel, kernel->axes) * next.group_size > MOST_THREADS;
        if (!crowded &&
            !gpu_schedule_fault(kernel->subject->graph->pool, shaker->device, kernel, &next))
            *schedule = next;
    }
}
