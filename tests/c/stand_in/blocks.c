/* Runs a grid, a block at a time, with a fiber for each thread. Each wave runs alone up to the next
 * barrier, so a missing barrier gives wrong values; and half of all launches go in reverse order.
 */
#include "stand_in/stand_in.h"

#include "stand_in/fiber.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Stacks are not a power of two apart, or all would meet in a few sets of the cache. */
enum { STACK_BYTES = (256 << 10) + 320, MOST_COPIES = 256, COPY_BYTES = 16 };

typedef enum { READY, AT_BARRIER, AT_SHUFFLE, AT_MATRIX, FINISHED, STATE_COUNT } State;

/* A cp.async that has not arrived. */
typedef struct {
    void *to;
    char bytes[COPY_BYTES];
    int group;
} Copy;

typedef struct {
    Fiber fiber;
    State state;
    int copy_count, groups;
    Copy *copies;
} Thread;

/* One grid runs at a time, under the driver's lock. */
static struct {
    const Grid *grid;
    Fiber scheduler;
    Thread threads[MOST_THREADS], *current;
    char *stacks;
    uint64_t launches;
    bool is_reversed;
    /* Lanes fill one side while slower ones still read the other. */
    int side;
    unsigned words[2][WIDEST_WAVE];
    Operands operands[2];
    int status;
    const char *fault;
} gpu;

static void pause_at(State state) {
    gpu.current->state = state;
    fiber_switch(&gpu.current->fiber, &gpu.scheduler);
}

static void abandon(int status, const char *fault) {
    gpu.status = status;
    gpu.fault = fault;
    pause_at(FINISHED);
}

static int lane(void) {
    return (int)(gpu.current - gpu.threads) % gpu.grid->wave_width;
}

static void barrier(void) {
    pause_at(AT_BARRIER);
}

static unsigned shuffle(unsigned value, int from_lane) {
    unsigned *words = gpu.words[gpu.side];
    words[lane()] = value;
    pause_at(AT_SHUFFLE);
    return words[from_lane & (gpu.grid->wave_width - 1)];
}

static void multiply(EmulatedMatrix shape, void *d, const void *a, const void *b) {
    Operands *operands = &gpu.operands[gpu.side];
    if (gpu.grid->wave_width != (shape.is_mfma ? 64 : 32))
        abandon(LAUNCH_FAILED, "a matrix instruction that this GPU lacks");
    matrix_give(operands, shape, lane(), a, b);
    pause_at(AT_MATRIX);
    matrix_take(operands, shape, lane(), d);
}

/* It may land at any moment until the wait, so the old bytes go now and the new ones come then. */
static void copy_start(void *shared, const void *global, int exists) {
    Thread *thread = gpu.current;
    const EmulatedKernel *kernel = gpu.grid->kernel;
    if ((char *)shared < kernel->shared_start || (char *)shared + COPY_BYTES > kernel->shared_end)
        abandon(ILLEGAL_ADDRESS, "a copy to outside shared memory");
    if ((uintptr_t)shared % COPY_BYTES || (exists && (uintptr_t)global % COPY_BYTES))
        abandon(ILLEGAL_ADDRESS, "a misaligned copy");
    if (thread->copy_count == MOST_COPIES)
        abandon(LAUNCH_FAILED, "too many copies that nothing waits for");
    Copy *copy = &thread->copies[thread->copy_count++];
    *copy = (Copy){shared, .group = thread->groups};
    if (exists)
        memcpy(copy->bytes, global, COPY_BYTES);
    memset(shared, 0xff, COPY_BYTES);
}

static void copy_commit(void) {
    gpu.current->groups++;
}

static void copy_wait(int groups) {
    Thread *thread = gpu.current;
    int left = 0;
    for (const Copy *copy = thread->copies; copy < thread->copies + thread->copy_count; copy++)
        if (copy->group < thread->groups - groups)
            memcpy(copy->to, copy->bytes, COPY_BYTES);
        else
            thread->copies[left++] = *copy;
    thread->copy_count = left;
}

static void run_thread(void) {
    gpu.grid->kernel->run(gpu.grid->arguments);
    pause_at(FINISHED);
}

static unsigned in_order(unsigned index, unsigned count) {
    return gpu.is_reversed ? count - 1 - index : index;
}

/* Returns whether it stopped at a barrier. */
static bool run_wave(unsigned first, unsigned count) {
    for (;;) {
        unsigned in_state[STATE_COUNT] = {0};
        gpu.side ^= 1;
        memset(gpu.words[gpu.side], 0xff, sizeof gpu.words[0]);
        for (unsigned i = 0; i < count && !gpu.status; i++) {
            unsigned id = first + in_order(i, count);
            gpu.current = &gpu.threads[id];
            gpu.grid->module->thread.x = id;
            if (gpu.current->state != FINISHED)
                fiber_switch(&gpu.scheduler, &gpu.current->fiber);
            in_state[gpu.current->state]++;
        }
        bool diverged = (in_state[AT_SHUFFLE] && in_state[AT_BARRIER]) ||
                        (in_state[AT_MATRIX] && (int)in_state[AT_MATRIX] < gpu.grid->wave_width);
        if (diverged && !gpu.status) {
            gpu.status = LAUNCH_FAILED;
            gpu.fault = "only some of a wave's lanes reach a shuffle or a matrix instruction";
        }
        if (gpu.status || !(in_state[AT_SHUFFLE] + in_state[AT_MATRIX]))
            return !gpu.status && in_state[AT_BARRIER];
    }
}

static void run_block(const Grid *grid) {
    const EmulatedKernel *kernel = grid->kernel;
    unsigned width = (unsigned)grid->wave_width, waves = (grid->shape.threads + width - 1) / width;
    if (kernel->shared_start)
        memset(kernel->shared_start, 0xff, (size_t)(kernel->shared_end - kernel->shared_start));
    for (unsigned id = 0; id < grid->shape.threads; id++) {
        Thread *thread = &gpu.threads[id];
        thread->state = READY;
        thread->copy_count = thread->groups = 0;
        fiber_start(&thread->fiber, gpu.stacks + (size_t)id * STACK_BYTES, STACK_BYTES, run_thread);
    }
    for (bool waits = true; waits && !gpu.status;) {
        waits = false;
        for (unsigned i = 0; i < waves && !gpu.status; i++) {
            unsigned first = in_order(i, waves) * width, left = grid->shape.threads - first;
            waits |= run_wave(first, left < width ? left : width);
        }
    }
}

static void on_signal(int number) {
    abandon(ILLEGAL_ADDRESS, number == SIGSEGV || number == SIGBUS
                                 ? "an access outside every allocation"
                                 : "a misaligned access, an index outside an array, or a trap");
}

static void reserve_threads(void) {
    size_t stacks = (size_t)MOST_THREADS * STACK_BYTES;
    gpu.stacks = mmap(NULL, stacks + sizeof(Copy) * MOST_COPIES * MOST_THREADS,
                      PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (gpu.stacks == MAP_FAILED)
        abort();
    for (size_t id = 0; id < MOST_THREADS; id++)
        gpu.threads[id].copies = (Copy *)(gpu.stacks + stacks) + id * MOST_COPIES;
}

int grid_run(const Grid *grid) {
    static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
    enum { SIGNAL_COUNT = sizeof signals / sizeof *signals };
    if (!gpu.stacks)
        reserve_threads();
    gpu.grid = grid;
    gpu.status = SUCCESS;
    gpu.is_reversed = __builtin_parityll(++gpu.launches); /* which no loop falls in step with */
    *grid->module =
        (Emulated){{0}, {0}, barrier, shuffle, multiply, copy_start, copy_commit, copy_wait};
    struct sigaction before[SIGNAL_COUNT];
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_NODEFER},
                  &before[i]);
    for (unsigned i = 0; i < grid->shape.blocks && !gpu.status; i++) {
        grid->module->block.x = in_order(i, grid->shape.blocks);
        run_block(grid);
    }
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaction(signals[i], &before[i], NULL);
    gpu.grid = NULL;
    return gpu.status ? complain(gpu.status, "%s, block %u, thread %u: %s", grid->name,
                                 grid->module->block.x, grid->module->thread.x, gpu.fault)
                      : SUCCESS;
}
