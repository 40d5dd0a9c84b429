/* A job is dealt out as one share a thread. A share's description, cursor and count of unfinished
 * work lie on one cache line, which goes to its worker at the fork and comes back at the join.
 *
 * A thread claims blocks first and reads the description afterwards. The job cannot end while a
 * claim is unfinished, so the description is then stable, and a worker that arrives late, even by
 * several jobs, needs no handshake: it finds either nothing or current work. */
#include "runtime/pool.h"

#include "runtime/cpu.h"

#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    APART_BYTES = 128,         /* two cache lines, since processors fetch them in pairs */
    SPIN_NANOSECONDS = 200000, /* outlasts a model's serial steps, and is a few times a wake-up */
    SPINS_PER_CLOCK_READ = 32,
    STACK_BYTES = 8 << 20, /* as a main thread has, whatever the C library's default */
    MAX_BLOCKS = 1 << 29,
    CALLER_SLEEPS = 1 << 30, /* a flag in Share.unfinished */
    WORKER_SLEEPS = 1,       /* a flag in Pool.bell */
};

/* Tasks from `begin` up to `end`, in blocks of `grain`; the last block takes the remainder. */
typedef struct {
    _Alignas(APART_BYTES) _Atomic uint64_t unclaimed; /* first block | end block << 32 */
    _Atomic uint32_t unfinished;                      /* blocks */
    uint32_t blocks, float_mode;
    int64_t begin, end, grain;
    PoolWork *work;
    void *context;
} Share;

typedef struct {
    Pool *pool;
    int thread;
    pthread_t handle;
} Worker;

struct Pool {
    int threads, started; /* both count the caller */
    bool crowded;         /* more threads than processors */
    pid_t process;
    Worker *workers;
    _Atomic bool stopping;
    _Atomic int callers_processor;
    _Atomic uint32_t bell; /* what workers sleep on; it changes each time they are woken */
    Share shares[];
};

/* The operations' numbers are spelled out because <linux/futex.h> is no part of libc. */
enum { PRIVATE_FUTEX_WAIT = 128, PRIVATE_FUTEX_WAKE = 129 };

static void sleep_while_equal(_Atomic uint32_t *word, uint32_t value) {
    syscall(SYS_futex, word, PRIVATE_FUTEX_WAIT, value, NULL, NULL, 0);
}

static void wake_all(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, PRIVATE_FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

typedef struct {
    unsigned turns;
    int64_t deadline;
} Spin;

/* One turn of a busy wait. False once it is time to sleep instead. It gives way only where one of
 * our own threads may need the processor: a stranger would keep it for milliseconds. */
static bool spin_once(Spin *spin, bool give_way) {
    if (give_way)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    if (++spin->turns % SPINS_PER_CLOCK_READ != 0)
        return true;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t now = (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
    if (!spin->deadline)
        spin->deadline = now + SPIN_NANOSECONDS;
    return now < spin->deadline;
}

static bool has_unclaimed(Share *share) {
    uint64_t range = atomic_load(&share->unclaimed);
    return (uint32_t)range != range >> 32;
}

/* Takes half of the blocks that are left, rounded up, and returns how many. */
static uint32_t claim(Share *share, bool from_front, uint32_t *first) {
    uint64_t range = atomic_load_explicit(&share->unclaimed, memory_order_relaxed);
    for (;;) {
        uint32_t front = (uint32_t)range, back = (uint32_t)(range >> 32);
        uint32_t count = (back - front + 1) / 2;
        if (!count)
            return 0;
        *first = from_front ? front : back - count;
        uint64_t rest = from_front ? range + count : range - ((uint64_t)count << 32);
        if (atomic_compare_exchange_weak(&share->unclaimed, &range, rest))
            return count;
    }
}

static void drain(Share *share, bool owned, int thread) {
    uint32_t finished = 0, first = 0;
    for (uint32_t count; (count = claim(share, owned, &first)); finished += count) {
        if (thread && !finished && cpu_float_mode() != share->float_mode)
            cpu_set_float_mode(share->float_mode);
        int64_t begin = share->begin + first * share->grain;
        int64_t end = first + count == share->blocks ? share->end : begin + count * share->grain;
        share->work(share->context, begin, end, thread);
    }
    if (finished && atomic_fetch_sub(&share->unfinished, finished) == (finished | CALLER_SLEEPS))
        wake_all(&share->unfinished);
}

/* The thread's own share, then those of the others among the first `shares`. */
static void drain_all(Pool *pool, int shares, int thread) {
    for (int i = thread; i < thread + shares; i++)
        drain(&pool->shares[i < shares ? i : i - shares], i == thread, thread);
}

static void await_work(Pool *pool, Share *share) {
    Spin spin = {0};
    while (!has_unclaimed(share) && !atomic_load(&pool->stopping)) {
        if (spin_once(&spin,
                      pool->crowded || sched_getcpu() == atomic_load(&pool->callers_processor)))
            continue;
        uint32_t bell = atomic_fetch_or(&pool->bell, WORKER_SLEEPS) | WORKER_SLEEPS;
        if (!has_unclaimed(share) && !atomic_load(&pool->stopping))
            sleep_while_equal(&pool->bell, bell);
        return;
    }
}

static void wake_workers(Pool *pool) {
    if (atomic_load(&pool->bell) & WORKER_SLEEPS) {
        atomic_fetch_add(&pool->bell, 1); /* carries the flag into a new value */
        wake_all(&pool->bell);
    }
}

static void await_finish(const Pool *pool, Share *share) {
    Spin spin = {0};
    while (atomic_load(&share->unfinished) & ~(uint32_t)CALLER_SLEEPS) {
        if (spin_once(&spin, pool->crowded))
            continue;
        uint32_t left = atomic_fetch_or(&share->unfinished, CALLER_SLEEPS) | CALLER_SLEEPS;
        if (left != CALLER_SLEEPS)
            sleep_while_equal(&share->unfinished, left);
    }
}

static void *serve(void *argument) {
    const Worker *worker = argument;
    Pool *pool = worker->pool;
    while (!atomic_load(&pool->stopping)) {
        await_work(pool, &pool->shares[worker->thread]);
        drain_all(pool, pool->threads, worker->thread);
    }
    return NULL;
}

void pool_run(Pool *pool, int64_t tasks, int64_t grain, PoolWork *work, void *context) {
    if (grain <= tasks / MAX_BLOCKS)
        grain = tasks / MAX_BLOCKS + 1;
    if (pool->threads == 1 || tasks / 2 < grain) {
        if (tasks > 0)
            work(context, 0, tasks, 0);
        return;
    }
    int shares = tasks / grain < pool->threads ? (int)(tasks / grain) : pool->threads;
    int64_t each = tasks / shares, longer = tasks % shares, end = tasks;
    uint32_t float_mode = cpu_float_mode();
    for (int i = shares - 1; i >= 0; i--) {
        Share *share = &pool->shares[i];
        int64_t length = each + (i < longer);
        uint32_t blocks = (uint32_t)(length / grain);
        share->blocks = blocks;
        share->float_mode = float_mode;
        share->end = end;
        share->begin = end -= length;
        share->grain = grain;
        share->work = work;
        share->context = context;
        atomic_store_explicit(&share->unfinished, blocks, memory_order_relaxed);
        atomic_store_explicit(&share->unclaimed, (uint64_t)blocks << 32, memory_order_release);
    }
    /* One barrier for all the shares, so that a worker on its way to sleep either sees its share
     * or is seen here. It is a read-modify-write because ThreadSanitizer rejects fences. */
    atomic_fetch_add(&pool->shares[0].unfinished, 0);
    int processor = sched_getcpu();
    if (atomic_load(&pool->callers_processor) != processor) /* every worker reads this line */
        atomic_store(&pool->callers_processor, processor);
    wake_workers(pool);
    drain_all(pool, shares, 0);
    for (int i = 0; i < shares; i++)
        await_finish(pool, &pool->shares[i]);
}

int pool_default_threads(void) {
    int count = cpu_count(), quota = cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup");
    return quota < count ? quota : count;
}

/* Workers inherit a mask that leaves the host's signals to the host's threads. Faults stay
 * unblocked, or its crash handler would never run. */
static void start_workers(Pool *pool) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0)
        return;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGFPE);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    for (; pool->started < pool->threads; pool->started++) {
        Worker *worker = &pool->workers[pool->started];
        *worker = (Worker){.pool = pool, .thread = pool->started};
        if (pthread_create(&worker->handle, &attributes, serve, worker) != 0)
            break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

Pool *pool_create(int threads) {
    if (threads < 1 || (size_t)threads > SIZE_MAX / 2 / sizeof(Share))
        return NULL;
    size_t bytes = sizeof(Pool) + (size_t)threads * sizeof(Share);
    Pool *pool = aligned_alloc(APART_BYTES, bytes);
    if (!pool)
        return NULL;
    memset(pool, 0, bytes);
    pool->threads = threads;
    pool->started = 1;
    pool->crowded = threads > cpu_count();
    pool->process = getpid();
    pool->workers = calloc((size_t)threads, sizeof(Worker));
    if (pool->workers)
        start_workers(pool);
    if (pool->started == threads)
        return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(Pool *pool) {
    if (!pool)
        return;
    atomic_store(&pool->stopping, true);
    wake_workers(pool);
    if (pool->process == getpid()) /* a forked child has no workers: its caller did every share */
        for (int i = 1; i < pool->started; i++)
            pthread_join(pool->workers[i].handle, NULL);
    free(pool->workers);
    free(pool);
}
