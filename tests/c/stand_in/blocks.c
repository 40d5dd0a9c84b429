/* Runs a grid, a cluster at a time, with a fiber for each thread. Each wave runs alone up to the
 * next barrier, so a missing barrier gives wrong values; and half of all launches go in reverse
 * order.
 */
#include "stand_in/stand_in.h"

#include "stand_in/fiber.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Stacks are not a power of two apart, or all would meet in a few sets of the cache. */
enum { STACK_BYTES = (256 << 10) + 320, MOST_COPIES = 1024, COPY_BYTES = 16 };
/* A block's dynamic shared memory ends, to the next 128 bytes, where a guard starts. */
enum { SHARED_ROOM = 256 << 10, SHARED_ALIGNMENT = 128, GUARD_BYTES = 64 << 10 };
enum { ALL_THREADS = MOST_CLUSTERED * MOST_THREADS };

typedef enum {
    READY,
    AT_BARRIER,
    AT_CLUSTER_BARRIER,
    AT_SHUFFLE,
    AT_MATRIX,
    FINISHED,
    STATE_COUNT
} State;

/* A cp.async that has not arrived. */
typedef struct {
    void *to;
    char bytes[COPY_BYTES];
    int group, size;
} Copy;

typedef struct {
    Copy copies[MOST_COPIES];
    char stack[STACK_BYTES];
} ThreadMemory;

typedef struct {
    Fiber fiber;
    State state;
    int copy_count, groups;
    bool has_awaited;
    ThreadMemory *memory;
} Thread;

/* One grid runs at a time, under the driver's lock. */
static struct {
    const Grid *grid;
    Fiber scheduler;
    Thread blocks[MOST_CLUSTERED][MOST_THREADS], *threads, *current;
    unsigned char *shared_rooms;
    uint64_t launches;
    bool is_reversed, counts;
    /* Lanes fill one side while slower ones still read the other. */
    int side;
    unsigned words[2][WIDEST_WAVE];
    unsigned short rows[2][WIDEST_WAVE][8];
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
    if (gpu.grid->wave_width != (shape.kind == KIND_MFMA ? 64 : 32))
        abandon(LAUNCH_FAILED, "a matrix instruction that this GPU lacks");
    matrix_give(operands, shape, lane(), a, b);
    pause_at(AT_MATRIX);
    matrix_take(operands, shape, lane(), d);
}

static unsigned char *shared_of(unsigned block) {
    size_t bytes = gpu.grid->shape.shared_bytes + SHARED_ALIGNMENT - 1;
    return gpu.shared_rooms + (size_t)(block + 1) * (SHARED_ROOM + GUARD_BYTES) - GUARD_BYTES -
           bytes / SHARED_ALIGNMENT * SHARED_ALIGNMENT;
}

static void require_shared(const void *place, size_t bytes) {
    const EmulatedKernel *kernel = gpu.grid->kernel;
    const char *start =
        kernel->shared_start ? kernel->shared_start : (char *)gpu.grid->module->shared;
    const char *end =
        kernel->shared_start ? kernel->shared_end : start + gpu.grid->shape.shared_bytes;
    if ((const char *)place < start || (const char *)place + bytes > end ||
        (uintptr_t)place % bytes)
        abandon(ILLEGAL_ADDRESS, "an access that is misaligned, or outside shared memory");
}

static void count_access(const void *site, const void *address, int bytes) {
    const EmulatedKernel *kernel = gpu.grid->kernel;
    if (!gpu.counts || (uintptr_t)address - (uintptr_t)gpu.current->memory < sizeof(ThreadMemory))
        return;
    bool is_shared = (uintptr_t)address - (uintptr_t)gpu.shared_rooms <
                         (size_t)MOST_CLUSTERED * (SHARED_ROOM + GUARD_BYTES) ||
                     ((const char *)address >= kernel->shared_start &&
                      (const char *)address < kernel->shared_end);
    if (is_shared || memory_holds(address))
        counts_add((CountedAccess){(uintptr_t)site, (uintptr_t)address, bytes, lane(),
                                   .is_shared = is_shared});
}

static void load_matrices(unsigned *to, const void *row, int count, int transposes) {
    unsigned short(*rows)[8] = gpu.rows[gpu.side];
    require_shared(row, sizeof *rows);
    memcpy(rows[lane()], row, sizeof *rows);
    if (lane() < 8 * count)
        count_access(__builtin_return_address(0), row, sizeof *rows);
    pause_at(AT_MATRIX);
    int line = lane() / 4, pair = lane() % 4 * 2;
    for (int i = 0; i < count; i++, rows += 8)
        to[i] = transposes ? rows[pair][line] | (unsigned)rows[pair + 1][line] << 16
                           : rows[line][pair] | (unsigned)rows[line][pair + 1] << 16;
}

static void cluster_barrier(void) {
    pause_at(AT_CLUSTER_BARRIER);
}

static unsigned char *in_block(unsigned char *place, unsigned block) {
    require_shared(place, 1);
    if (block >= gpu.grid->shape.cluster)
        abandon(ILLEGAL_ADDRESS, "an access to a block outside the cluster");
    return shared_of(block) + (place - gpu.grid->module->shared);
}

static void await_launch(void) {
    gpu.current->has_awaited = true;
}

/* It may land at any moment until the wait, so the old bytes go now and the new ones come then. */
static void copy_start(void *shared, const void *global, int exists, int size) {
    Thread *thread = gpu.current;
    require_shared(shared, (size_t)size);
    if (exists && (uintptr_t)global % (unsigned)size)
        abandon(ILLEGAL_ADDRESS, "a misaligned copy");
    if (thread->copy_count == MOST_COPIES)
        abandon(LAUNCH_FAILED, "too many copies that nothing waits for");
    Copy *copy = &thread->memory->copies[thread->copy_count++];
    *copy = (Copy){shared, .group = thread->groups, size};
    count_access(__builtin_return_address(0), shared, size);
    if (exists) {
        count_access((char *)__builtin_return_address(0) - 1, global, size);
        memcpy(copy->bytes, global, (size_t)size);
    }
    memset(shared, 0xff, (size_t)size);
}

static void copy_commit(void) {
    gpu.current->groups++;
}

static void copy_wait(int groups) {
    Thread *thread = gpu.current;
    int left = 0;
    for (const Copy *copy = thread->memory->copies;
         copy < thread->memory->copies + thread->copy_count; copy++)
        if (copy->group < thread->groups - groups)
            memcpy(copy->to, copy->bytes, (size_t)copy->size);
        else
            thread->memory->copies[left++] = *copy;
    thread->copy_count = left;
}

static void run_thread(void) {
    gpu.grid->kernel->run(gpu.grid->arguments);
    if (gpu.grid->shape.overlaps && !gpu.current->has_awaited)
        abandon(LAUNCH_FAILED, "it does not wait for the launch that it overlaps");
    pause_at(FINISHED);
}

static unsigned in_order(unsigned index, unsigned count) {
    return gpu.is_reversed ? count - 1 - index : index;
}

/* Returns the kind of barrier at which it stopped, or else FINISHED. */
static State run_wave(unsigned first, unsigned count) {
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
        counts_end_wave();
        bool diverged = (in_state[AT_SHUFFLE] && in_state[AT_BARRIER]) ||
                        (in_state[AT_MATRIX] && (int)in_state[AT_MATRIX] < gpu.grid->wave_width);
        if (diverged && !gpu.status) {
            gpu.status = LAUNCH_FAILED;
            gpu.fault = "only some of a wave's lanes reach a shuffle or a matrix instruction";
        }
        if (gpu.status || !(in_state[AT_SHUFFLE] + in_state[AT_MATRIX]))
            return gpu.status                     ? FINISHED
                   : in_state[AT_BARRIER]         ? AT_BARRIER
                   : in_state[AT_CLUSTER_BARRIER] ? AT_CLUSTER_BARRIER
                                                  : FINISHED;
    }
}

static void spoil_shared(unsigned block) {
    const EmulatedKernel *kernel = gpu.grid->kernel;
    if (kernel->shared_start)
        memset(kernel->shared_start, 0xff, (size_t)(kernel->shared_end - kernel->shared_start));
    memset(shared_of(block), 0xff, gpu.grid->shape.shared_bytes);
}

/* Returns whether it stopped at its cluster's barrier. */
static bool run_block(const Grid *grid, unsigned first_block, unsigned block) {
    unsigned width = (unsigned)grid->wave_width, waves = (grid->shape.threads + width - 1) / width;
    grid->module->block.x = first_block + block;
    grid->module->shared = shared_of(block);
    gpu.threads = gpu.blocks[block];
    for (;;) {
        unsigned in_state[STATE_COUNT] = {0};
        for (unsigned i = 0; i < waves && !gpu.status; i++) {
            unsigned first = in_order(i, waves) * width, left = grid->shape.threads - first;
            in_state[run_wave(first, left < width ? left : width)]++;
        }
        if (in_state[AT_BARRIER] && !gpu.status)
            continue;
        if (!in_state[AT_CLUSTER_BARRIER])
            spoil_shared(block);
        return in_state[AT_CLUSTER_BARRIER];
    }
}

static void run_cluster(const Grid *grid, unsigned first_block) {
    unsigned blocks = grid->shape.cluster;
    for (unsigned block = 0; block < blocks; block++) {
        spoil_shared(block);
        for (unsigned id = 0; id < grid->shape.threads; id++) {
            Thread *thread = &gpu.blocks[block][id];
            *thread = (Thread){.state = READY, .memory = thread->memory};
            fiber_start(&thread->fiber, thread->memory->stack, STACK_BYTES, run_thread);
        }
    }
    for (bool waits = true; waits && !gpu.status;) {
        waits = false;
        for (unsigned i = 0; i < blocks && !gpu.status; i++)
            waits |= run_block(grid, first_block, in_order(i, blocks));
    }
}

static void on_signal(int number) {
    abandon(ILLEGAL_ADDRESS, number == SIGSEGV || number == SIGBUS
                                 ? "an access outside every allocation"
                                 : "a misaligned access, an index outside an array, or a trap");
}

static void *reserve(size_t bytes, int protection) {
    void *start = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        abort();
    return start;
}

static void reserve_blocks(void) {
    ThreadMemory *memory = reserve(ALL_THREADS * sizeof *memory, PROT_READ | PROT_WRITE);
    gpu.shared_rooms = reserve((size_t)MOST_CLUSTERED * (SHARED_ROOM + GUARD_BYTES), PROT_NONE);
    for (size_t block = 0; block < MOST_CLUSTERED; block++) {
        if (mprotect(gpu.shared_rooms + block * (SHARED_ROOM + GUARD_BYTES), SHARED_ROOM,
                     PROT_READ | PROT_WRITE))
            abort();
        for (size_t id = 0; id < MOST_THREADS; id++)
            gpu.blocks[block][id].memory = memory++;
    }
}

int grid_run(const Grid *grid) {
    static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
    enum { SIGNAL_COUNT = sizeof signals / sizeof *signals };
    if (!gpu.shared_rooms)
        reserve_blocks();
    gpu.grid = grid;
    gpu.status = SUCCESS;
    gpu.is_reversed = __builtin_parityll(++gpu.launches); /* which no loop falls in step with */
    *grid->module =
        (Emulated){{0},          {0},         NULL,      barrier,       shuffle,         multiply,
                   copy_start,   copy_commit, copy_wait, load_matrices, cluster_barrier, in_block,
                   await_launch, count_access};
    struct sigaction before[SIGNAL_COUNT];
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_NODEFER},
                  &before[i]);
    unsigned clusters = grid->shape.blocks / grid->shape.cluster;
    unsigned samples = counts_wanted() < clusters ? counts_wanted() : clusters;
    gpu.counts = samples > 0;
    for (unsigned i = 0; i < clusters && !gpu.status && !samples; i++)
        run_cluster(grid, in_order(i, clusters) * grid->shape.cluster);
    /* On a diagonal, so that both the high and the low digits of their numbers differ. */
    for (unsigned i = 0; i < samples && !gpu.status; i++) {
        unsigned apart = clusters / samples, low = (i * apart / samples + i) % apart;
        run_cluster(grid, (i * apart + low) * grid->shape.cluster);
    }
    if (samples)
        counts_report(clusters, samples);
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaction(signals[i], &before[i], NULL);
    gpu.grid = NULL;
    return gpu.status ? complain(gpu.status, "%s, block %u, thread %u: %s", grid->name,
                                 grid->module->block.x, grid->module->thread.x, gpu.fault)
                      : SUCCESS;
}
