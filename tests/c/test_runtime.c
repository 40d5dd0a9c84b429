#include "runtime/cpu.h"
#include "runtime/pages.h"
#include "runtime/pool.h"
#include "support/files.h"

#include <fenv.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_TASKS = 300, MOST_THREADS = 16, LONGER_THAN_SPIN_MICROSECONDS = 3000 };

/* Plain fields, so that ThreadSanitizer checks the pool's ordering too. */
typedef struct {
    int threads;
    int64_t tasks, grain;
    int visits[MOST_TASKS];
    bool faulty[MOST_THREADS];
} Job;

static void visit(void *context, int64_t begin, int64_t end, int thread) {
    Job *job = context;
    if (thread >= job->threads || begin < 0 || end > job->tasks || begin >= end ||
        (end - begin < job->grain && end - begin != job->tasks))
        job->faulty[thread] = true;
    for (int64_t task = begin; task < end; task++)
        job->visits[task]++;
    if (begin % 7 == 3)
        sched_yield();
}

static void check_job(Pool *pool, int threads, int64_t tasks, int64_t grain) {
    Job job = {.threads = threads, .tasks = tasks, .grain = grain};
    pool_run(pool, tasks, grain, visit, &job);
    for (int task = 0; task < MOST_TASKS; task++)
        assert_int_equal(job.visits[task], task < tasks);
    for (int thread = 0; thread < MOST_THREADS; thread++)
        assert_false(job.faulty[thread]);
}

TEST(every_task_runs_once_in_calls_of_at_least_the_grain) {
    uint64_t seed = 1;
    for (int threads = 1; threads <= MOST_THREADS; threads += 1 + threads / 3) {
        Pool *pool = pool_create(threads);
        for (int round = 0; round < 300; round++) {
            int64_t tasks = random_int(&seed, 0, round % 2 ? 20 : MOST_TASKS);
            check_job(pool, threads, tasks, random_int(&seed, 0, 9));
            if (round % 100 == 0)
                usleep(LONGER_THAN_SPIN_MICROSECONDS);
        }
        pool_destroy(pool);
    }
    assert_null(pool_create(0));
}

static void add_lengths(void *context, int64_t begin, int64_t end, int thread) {
    ((int64_t *)context)[thread] += end - begin;
}

TEST(task_counts_may_exceed_32_bits) {
    Pool *pool = pool_create(3);
    int64_t done[3] = {0};
    pool_run(pool, INT64_MAX, 1, add_lengths, done);
    assert_true(done[0] + done[1] + done[2] == INT64_MAX);
    pool_destroy(pool);
}

enum { MEETING_THREADS = 4 };

typedef struct {
    _Atomic int arrived;
    int64_t task[MEETING_THREADS];
    float third[MEETING_THREADS];
    bool blocks_interrupts[MEETING_THREADS];
} Meeting;

/* Returns only once every thread holds a task, so a worker that is never woken hangs the test. */
static void meet(void *context, int64_t begin, int64_t end, int thread) {
    (void)end;
    Meeting *meeting = context;
    volatile float one = 1, three = 3;
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    meeting->task[thread] = begin;
    meeting->third[thread] = one / three;
    meeting->blocks_interrupts[thread] = sigismember(&mask, SIGINT);
    meeting->arrived++;
    while (meeting->arrived < MEETING_THREADS)
        sched_yield();
    if (thread)
        usleep(LONGER_THAN_SPIN_MICROSECONDS); /* puts the caller to sleep */
}

TEST(sleeping_workers_wake_with_the_callers_rounding_and_no_signals) {
    Pool *pool = pool_create(MEETING_THREADS);
    const int modes[] = {FE_DOWNWARD, FE_TONEAREST};
    const float thirds[] = {0x1.555554p-2F, 0x1.555556p-2F};
    for (int i = 0; i < COUNT_OF(modes); i++) {
        usleep(10 * LONGER_THAN_SPIN_MICROSECONDS);
        Meeting meeting = {0};
        fesetround(modes[i]);
        pool_run(pool, MEETING_THREADS, 1, meet, &meeting);
        for (int thread = 0; thread < MEETING_THREADS; thread++) {
            assert_int_equal(meeting.task[thread], thread);
            assert_true(meeting.third[thread] == thirds[i]);
            assert_int_equal(meeting.blocks_interrupts[thread], thread > 0);
        }
    }
    pool_destroy(pool);
}

static void use_inherited_pool(void *pool) {
    check_job(pool, 1, MOST_TASKS, 2);
    pool_destroy(pool);
}

TEST(a_forked_child_does_all_the_work_itself) {
    Pool *pool = pool_create(3);
    check_job(pool, 3, MOST_TASKS, 1);
    assert_int_equal(await_process(start_process(use_inherited_pool, pool)), 0);
    check_job(pool, 3, MOST_TASKS, 1);
    pool_destroy(pool);
}

static void run_on_one_processor(void *unused) {
    (void)unused;
    cpu_set_t mask;
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    assert_int_equal(sched_setaffinity(0, sizeof mask, &mask), 0);
    assert_int_equal(pool_default_threads(), 1);
}

TEST(default_threads_follow_the_affinity_mask) {
    assert_int_equal(await_process(start_process(run_on_one_processor, NULL)), 0);
}

TEST(the_tightest_quota_of_a_group_and_its_ancestors_applies) {
    const char *mount = temporary_folder(arena);
    put_file(arena, mount, "cpu.max", "max 100000\n");
    put_file(arena, mount, "pod/cpu.max", "250000 100000\n");
    put_file(arena, mount, "pod/job/cpu.max", "800000 100000\n");
    put_file(arena, mount, "cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
    put_file(arena, mount, "cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    put_file(arena, mount, "cpu/cpu.cfs_quota_us", "-1\n");
    put_file(arena, mount, "cpu/cpu.cfs_period_us", "100000\n");
    const struct {
        const char *groups;
        int quota;
    } cases[] = {{"0::/pod/job\n", 3},
                 {"0::/\n", INT_MAX},
                 {"4:memory:/pod\n3:cpu,cpuacct:/docker/unseen\n", 1},
                 {"1:cpu:/\n", INT_MAX},
                 {"nonsense", INT_MAX}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(cpu_quota(put_file(arena, mount, "groups", cases[i].groups), mount),
                         cases[i].quota);
}

TEST(the_processor_level_agrees_with_the_compilers_own_check) {
#if defined(__x86_64__)
    assert_int_equal(cpu_offers().x86_level >= 2, __builtin_cpu_supports("sse4.2") != 0);
    assert_int_equal(cpu_offers().x86_level >= 3, __builtin_cpu_supports("avx2") != 0);
    assert_int_equal(cpu_offers().x86_level >= 4, __builtin_cpu_supports("avx512vl") != 0);
#else
    assert_int_equal(cpu_offers().x86_level, 0);
#endif
}

TEST(pages_are_zeroed_aligned_and_no_larger_than_asked) {
    enum { HUGE_BYTES = 2 << 20 };
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    const size_t sizes[] = {0, 1, HUGE_BYTES - 1, HUGE_BYTES, 2 * HUGE_BYTES + 1};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        Pages pages = pages_acquire(sizes[i]);
        assert_non_null(pages.start);
        assert_in_range(pages.bytes, sizes[i], sizes[i] + page_bytes);
        assert_int_equal((uintptr_t)pages.start % (sizes[i] < HUGE_BYTES ? page_bytes : HUGE_BYTES),
                         0);
        assert_int_equal(pages.start[0] | pages.start[pages.bytes - 1], 0);
        memset(pages.start, 1, pages.bytes);
        unsigned char resident;
        if (sizes[i] >= HUGE_BYTES) /* the rest of the last huge page is not even mapped */
            assert_int_equal(mincore(pages.start + pages.bytes, page_bytes, &resident), -1);
        pages_release(&pages);
        assert_null(pages.start);
        pages_release(&pages);
    }
    assert_null(pages_acquire(SIZE_MAX).start);
    assert_null(pages_acquire(SIZE_MAX / 4).start);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once_in_calls_of_at_least_the_grain),
        cmocka_unit_test(task_counts_may_exceed_32_bits),
        cmocka_unit_test(sleeping_workers_wake_with_the_callers_rounding_and_no_signals),
        cmocka_unit_test(a_forked_child_does_all_the_work_itself),
        cmocka_unit_test(default_threads_follow_the_affinity_mask),
        cmocka_unit_test(the_tightest_quota_of_a_group_and_its_ancestors_applies),
        cmocka_unit_test(the_processor_level_agrees_with_the_compilers_own_check),
        cmocka_unit_test(pages_are_zeroed_aligned_and_no_larger_than_asked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
