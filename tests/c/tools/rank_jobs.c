/* Usage: rank_jobs STEP...
 *
 * Takes the steps in order, as one of mpirun's ranks, and prints a line for each. Ranks may be
 * given different steps. */
#include "ranks/ranks.h"
#include "taper.h"

#include "base/text.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* Large enough that MPI moves a bucket in many pieces. */
enum { BUCKETS = 3, BUCKET_NUMBERS = 1 << 18 };
static const size_t buffer_bytes = sizeof(float) * 2 * BUCKET_NUMBERS;

typedef struct {
    const char *step;
    Arena *arena, *buffers;
    Ranks *ranks;
    const char *outcome;
} Job;

static void say(const char *format, const char *text) {
    printf("%s ", getenv("OMPI_COMM_WORLD_RANK"));
    printf(format, text);
    printf("\n");
    fflush(stdout);
}

static void unmap(void *buffer) {
    munmap(buffer, buffer_bytes);
}

static void fail_if(const Job *job, const char *step) {
    if (string_equal(job->step, step))
        fail_with(ERROR_TOOLCHAIN, "%s of %d", step, ranks_own(job->ranks));
}

/* The buffers are mapped, so that a use after their arena is freed crashes. */
static void exchange(void *argument) {
    Job *job = argument;
    float *results[BUCKETS];
    for (int i = 0; i < BUCKETS; i++) {
        float *given =
            mmap(NULL, buffer_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        ensure(given != MAP_FAILED);
        arena_defer(job->buffers, unmap, given);
        given[BUCKET_NUMBERS - 1] = (float)(ranks_own(job->ranks) + 1);
        results[i] = given + BUCKET_NUMBERS;
        Tensor tensor = {.dtype = F32, .rank = 1, .shape = {BUCKET_NUMBERS}, .data = given};
        ranks_start(job->ranks, REDUCE_SUM, &tensor, results[i]);
        fail_if(job, "fail-midway");
    }
    float sum = 0;
    for (int i = 0; i < BUCKETS; i++) {
        ranks_wait(job->ranks, results[i]);
        sum += results[i][BUCKET_NUMBERS - 1];
    }
    job->outcome = string_format(job->arena, "sum %g from \u00e9%d", sum, ranks_own(job->ranks));
}

static void run_job(const char *step);

static void *run_beside(void *unused) {
    run_job("job");
    return unused;
}

static void run_on_thread(void) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_beside, NULL) == 0)
        pthread_join(thread, NULL);
}

static void work(void *argument) {
    Job *job = argument;
    job->ranks = ranks_join(job->arena);
    fail_if(job, "fail-early");
    if (string_equal(job->step, "two-at-once"))
        run_on_thread();
    if (string_equal(job->step, "stall"))
        pause();
    Error error;
    job->buffers = arena_create(job->arena);
    bool has_exchanged = attempt(exchange, job, &error);
    arena_free(job->buffers);
    if (!has_exchanged && !string_equal(job->step, "carry-on"))
        fail_again(&error);
    job->outcome = ranks_share_text(job->ranks, job->outcome ? job->outcome : "");
    fail_if(job, "fail-late");
    ranks_leave(job->ranks);
}

static void run_job(const char *step) {
    Job job = {.step = step, .arena = arena_create(NULL)};
    Error error;
    bool may_free = true;
    if (attempt(work, &job, &error)) {
        say("%s", job.outcome);
    } else {
        if (string_equal(step, "slow-to-clean-up"))
            sleep(25);
        may_free = ranks_fail(job.ranks, &error);
        say(!may_free                       ? "lost: %s"
            : error.kind == ERROR_TOOLCHAIN ? "failed: %s"
                                            : "refused: %s",
            error.message);
    }
    if (may_free)
        arena_free(job.arena);
}

/* The program's own use of MPI, whose library the module brings along. */
static void *mpi_function(const char *name) {
    return dlsym(dlopen(getenv("MODULE"), RTLD_NOW | RTLD_GLOBAL), name);
}

static void run_in_child(void) {
    int status = -1;
    pid_t child = fork();
    if (child == 0) {
        run_job("job");
        exit(0);
    }
    waitpid(child, &status, 0);
    say("child %s", status ? "failed" : "ended");
}

static void tell(const char *origin, void *unused) {
    (void)unused;
    say("tells %s", origin);
}

static void take_step(const char *step) {
    if (string_equal(step, "join")) {
        int rank, count;
        char place[32];
        taper_status status = taper_ranks_join(&rank, &count);
        snprintf(place, sizeof place, "%d of %d", rank, count);
        say("is %s", status == TAPER_OK ? place : taper_last_error());
    } else if (string_equal(step, "init")) {
        ((int (*)(int *, char ***))mpi_function("MPI_Init"))(NULL, NULL);
    } else if (string_equal(step, "finalize")) {
        say("%s",
            ((int (*)(void))mpi_function("MPI_Finalize"))() ? "cannot finalize" : "finalized");
    } else if (string_equal(step, "fork")) {
        run_in_child();
    } else if (string_equal(step, "thread")) {
        run_on_thread();
    } else if (strncmp(step, "exit=", 5) == 0) {
        exit((int)strtol(step + 5, NULL, 10));
    } else if (strncmp(step, "give-up=", 8) == 0) {
        exit(taper_ranks_give_up((int)strtol(step + 8, NULL, 10), tell, NULL));
    } else {
        run_job(step);
    }
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++)
        take_step(argv[i]);
    return 0;
}
