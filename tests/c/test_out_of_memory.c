/* Each call of taper.h, with one allocation after another failing. The allocator itself is
 * replaced, so the allocations of the C library and of our dependencies fail too. */
#include "support/files.h"

#include "base/file.h"
#include "base/integer.h"
#include "taper.h"

#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* These run before a sanitizer is ready. */
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))
#define REPLACEMENT UNCHECKED __attribute__((visibility("default")))
#ifdef __SANITIZE_ADDRESS__
#define REAL(name) __interceptor_##name
#else
#define REAL(name) __libc_##name
#endif

void *REAL(malloc)(size_t bytes);
void *REAL(calloc)(size_t count, size_t bytes);
void *REAL(realloc)(void *block, size_t bytes);
void *REAL(memalign)(size_t alignment, size_t bytes);
void REAL(free)(void *block);

enum { MOST_BLOCKS = 1 << 18, LOADER_BYTES = 1 << 18 };

static struct {
    int64_t requests, first_refused, last_refused;
    uintptr_t loader; /* where the dynamic loader lies, which keeps its tables for good */
    int count;
    struct {
        const void *start, *caller;
    } blocks[MOST_BLOCKS]; /* those in use, once `loader` is set */
} heap;

/* Our other threads allocate nothing, but a sanitizer does as it starts them, and cannot fail. */
static UNCHECKED bool is_first_thread(void) {
    return syscall(SYS_gettid) == getpid();
}

static UNCHECKED bool refuses(void) {
    if (!is_first_thread())
        return false;
    heap.requests++;
    bool refused = heap.requests >= heap.first_refused && heap.requests <= heap.last_refused;
    if (refused)
        errno = ENOMEM;
    return refused;
}

static UNCHECKED void *remember(void *block, const void *caller) {
    if (block && heap.loader && (uintptr_t)caller - heap.loader > LOADER_BYTES &&
        is_first_thread()) {
        heap.blocks[heap.count].start = block;
        heap.blocks[heap.count++].caller = caller;
    }
    return block;
}

static UNCHECKED void forget(const void *block) {
    for (int i = is_first_thread() ? heap.count - 1 : -1; block && i >= 0; i--)
        if (heap.blocks[i].start == block) {
            heap.blocks[i] = heap.blocks[--heap.count];
            return;
        }
}

#define GIVE(block) (refuses() ? NULL : remember(block, __builtin_return_address(0)))

REPLACEMENT void *malloc(size_t bytes) {
    return GIVE(REAL(malloc)(bytes));
}

REPLACEMENT void *calloc(size_t count, size_t bytes) {
    return GIVE(REAL(calloc)(count, bytes));
}

REPLACEMENT void *aligned_alloc(size_t alignment, size_t bytes) {
    return GIVE(REAL(memalign)(alignment, bytes));
}

REPLACEMENT void *realloc(void *block, size_t bytes) {
    return GIVE((forget(block), REAL(realloc)(block, bytes)));
}

REPLACEMENT void free(void *block) {
    forget(block);
    REAL(free)(block);
}

REPLACEMENT void *mmap(void *at, size_t bytes, int access, int flags, int file, off_t offset) {
    long mapped = refuses() ? -1 : syscall(SYS_mmap, at, bytes, access, flags, file, offset);
    return (void *)mapped; // NOLINT(performance-no-int-to-ptr)
}

enum { BATCH = 3, INPUTS = BATCH * 2 * 4 * 5, SCORES = BATCH * 6 * 4, STATES = 2 * BATCH * 2 };

/* One user's whole job, on the model of tests/python/layouts.py. */
typedef struct {
    const char *source, *file;
    char checkpoint[PATH_MAX];
    taper_options *options;
    taper_model *model, *methods;
    taper_program *program, *joint_program;
    taper_instance *instance, *joint;
    taper_trainer *trainer, *retrainer;
    taper_quantizer *quantizer;
    DLTensor input, labels, outputs[2], total;
    DLTensor columns[2];
    taper_arrays arrays;
    taper_batches batches;
    int batches_left;
    float values[INPUTS], results[SCORES + STATES];
} Job;

static int start_epoch(void *job, int64_t epoch) {
    ((Job *)job)->batches_left = epoch ? 0 : 2;
    return 0;
}

static int next_batch(void *context, taper_arrays *batch) {
    Job *job = context;
    *batch = job->arrays;
    return job->batches_left-- > 0;
}

/* The start of its text is the result. */
static taper_status evaluate(Job *job) {
    taper_report *report;
    taper_status status = taper_evaluate(job->source, job->options, &report);
    if (report)
        snprintf((char *)job->results, sizeof job->results, "%s", report->text);
    taper_report_free(report);
    return status;
}

/* A run that fails may leave a checkpoint, which would make the next one ask what to do. */
static taper_status train(const Job *job) {
    unlink(job->checkpoint);
    return taper_train(job->source, job->options, NULL);
}

typedef enum { GIVES_NOTHING, GIVES_RESULTS, GIVES_FILE } Product;

#define STAGES(X) \
    X(NOTHING, taper_options_create(&job->options)) \
    X(NOTHING, taper_options_set(job->options, "threads", "2")) \
    X(NOTHING, taper_options_set(job->options, "loss", "mse")) \
    X(NOTHING, taper_model_load(job->source, &job->model)) \
    X(NOTHING, taper_program_create(job->model, job->options, &job->program)) \
    X(NOTHING, taper_instance_create(job->program, &job->instance)) \
    X(NOTHING, taper_instance_bind(job->instance, &job->input, 1, job->outputs, 2)) \
    X(RESULTS, taper_instance_run(job->instance, &job->input, 1, job->outputs, 2)) \
    X(NOTHING, taper_trainer_create(job->model, job->options, &job->trainer)) \
    X(NOTHING, taper_trainer_step(job->trainer, &job->input, 1, &job->labels, 0.01, NULL)) \
    X(NOTHING, taper_trainer_checkpoint(job->trainer, job->checkpoint)) \
    X(NOTHING, taper_trainer_resume(job->trainer, job->checkpoint)) \
    X(FILE, taper_trainer_save(job->trainer, job->file)) \
    X(NOTHING, taper_quantizer_create(job->model, job->options, &job->quantizer)) \
    X(NOTHING, taper_quantizer_calibrate(job->quantizer, &job->input, 1)) \
    X(FILE, taper_quantizer_save(job->quantizer, job->file)) \
    X(NOTHING, taper_quantizer_train(job->quantizer, job->options, &job->retrainer)) \
    X(NOTHING, taper_trainer_step(job->retrainer, &job->input, 1, &job->labels, 0.01, NULL)) \
    X(FILE, taper_trainer_save(job->retrainer, job->file)) \
    X(NOTHING, taper_options_set(job->options, "output", job->file)) \
    X(NOTHING, taper_options_set_arrays(job->options, "val", &job->arrays)) \
    X(NOTHING, taper_options_set_batches(job->options, "data", &job->batches)) \
    X(RESULTS, evaluate(job)) \
    X(FILE, taper_quantize(job->source, job->options, NULL)) \
    X(NOTHING, taper_options_set(job->options, "keep_best", "true")) \
    X(FILE, train(job)) \
    X(NOTHING, taper_model_load_all(TEST_ROOT "/fixtures/methods.pt2", &job->methods)) \
    X(NOTHING, taper_program_create(job->methods, job->options, &job->joint_program)) \
    X(NOTHING, taper_instance_create(job->joint_program, &job->joint)) \
    X(NOTHING, taper_instance_run(job->joint, &job->input, 1, NULL, 0)) \
    X(NOTHING, taper_instance_select(job->joint, "read")) \
    X(RESULTS, taper_instance_run(job->joint, &job->input, 1, &job->total, 1))

static const struct {
    Product product;
    const char *call;
} stages[] = {
#define X(product, call) {GIVES_##product, #call},
    STAGES(X)
#undef X
};

enum { STAGE_COUNT = COUNT_OF(stages), STAGE_LOAD = 3 };

static taper_status do_stage(Job *job, int stage) {
#define X(product, call) \
    if (stage-- == 0) \
        return call;
    STAGES(X)
#undef X
    unreachable();
}

static void start_job(Job *job, const char *source, const char *file) {
    static int64_t input_shape[] = {BATCH, 2, 4, 5}, label_shape[] = {BATCH, 6, 4};
    static int64_t total_shape[] = {BATCH, 2, 4, 3};
    *job = (Job){source, file, .outputs = {{job->results}, {job->results + SCORES}}};
    snprintf(job->checkpoint, sizeof job->checkpoint, "%s.checkpoint", file);
    job->input = (DLTensor){job->values, {kDLCPU, 0}, 4, {kDLFloat, 32, 1}, input_shape, NULL, 0};
    job->labels = (DLTensor){job->values, {kDLCPU, 0}, 3, {kDLFloat, 32, 1}, label_shape, NULL, 0};
    job->total = (DLTensor){job->results, {kDLCPU, 0}, 4, {kDLFloat, 32, 1}, total_shape, NULL, 0};
    job->columns[0] = job->input;
    job->columns[1] = job->labels;
    job->arrays = (taper_arrays){COUNT_OF(job->columns), job->columns, NULL};
    job->batches = (taper_batches){job, 0, start_epoch, next_batch};
    uint64_t seed = 1;
    for (int i = 0; i < INPUTS; i++)
        job->values[i] = (float)random_real(&seed);
}

static void end_job(const Job *job) {
    taper_instance_free(job->joint);
    taper_program_free(job->joint_program);
    taper_model_free(job->methods);
    taper_trainer_free(job->retrainer);
    taper_quantizer_free(job->quantizer);
    taper_trainer_free(job->trainer);
    taper_instance_free(job->instance);
    taper_program_free(job->program);
    taper_model_free(job->model);
    taper_options_free(job->options);
}

typedef struct {
    Job job;
    const char *folder;
    int stage;
    int64_t refused; /* which of the stage's requests */
    bool keeps_refusing;
    /* From a job that nothing disturbed. */
    int64_t requests[STAGE_COUNT];
    Bytes products[STAGE_COUNT];
} Trial;

static void require_success(Job *job, int stage) {
    if (do_stage(job, stage) != TAPER_OK)
        reject("%s: %s", stages[stage].call, taper_last_error());
}

static Bytes product_of(Arena *arena, const Job *job, int stage) {
    size_t bytes = stages[stage].product == GIVES_RESULTS ? sizeof job->results : 0;
    return stages[stage].product == GIVES_FILE
               ? file_read(arena, job->file)
               : (Bytes){arena_copy(arena, job->results, bytes, 1), bytes};
}

/* libzip 1.7 loses a block or two of its own when some of its allocations fail. An archive that we
 * left open would be many more. */
static void require_no_leak(void) {
    for (int i = 0; i < heap.count; i++) {
        Dl_info caller;
        dladdr(heap.blocks[i].caller, &caller);
        if (heap.count > 2 || !strstr(caller.dli_fname, "libzip"))
            reject("%d blocks are not freed, such as one of %s", heap.count, caller.dli_fname);
    }
}

/* The call fails for want of memory, or does without. After that the job goes on as ever. */
static void try_refusal(void *argument) {
    Trial *trial = argument;
    Job *job = &trial->job;
    int stage = trial->stage;
    heap.first_refused = heap.requests + trial->refused;
    heap.last_refused = trial->keeps_refusing ? INT64_MAX : heap.first_refused;
    taper_status status = do_stage(job, stage);
    heap.last_refused = 0;
    if (status != TAPER_OK && status != TAPER_ERROR_MEMORY)
        reject("status %d: %s", status, taper_last_error());
    if (status != TAPER_OK)
        require_success(job, stage);
    while (stages[stage].product == GIVES_NOTHING)
        require_success(job, ++stage);
    Arena *arena = arena_create(NULL);
    Bytes product = product_of(arena, job, stage), expected = trial->products[stage];
    if (product.size != expected.size || memcmp(product.data, expected.data, product.size) != 0)
        reject("%s then gives something else", stages[stage].call);
    if (find_files(arena, trial->folder, "*.tmp").count)
        reject("a temporary file is left");
    arena_free(arena);
    end_job(job);
    dlerror(); /* frees its last message */
    require_no_leak();
}

/* Each trial has a process of its own, and so the same start. */
static int try_stage(Trial *trial, int64_t most) {
    int failures = 0;
    int64_t requests = trial->requests[trial->stage], count = min_int(most, 2 * requests);
    for (int64_t i = 0; i < count; i++) {
        trial->refused = 1 + i * requests / count;
        trial->keeps_refusing = i % 2;
        if (await_process(start_process(try_refusal, trial)) == 0)
            continue;
        fprintf(stderr, "^ %s, at request %" PRId64 " of %" PRId64 "%s\n",
                stages[trial->stage].call, trial->refused, requests,
                trial->keeps_refusing ? " and after" : "");
        failures++;
    }
    return failures;
}

/* TAPER_SEEDS=0-N raises the number of trials of each call. */
static void try_job(Arena *arena, const char *fixture, int stage_count) {
    /* The C library keeps blocks for the time zone, and for what start_process sets. */
    set_variable(arena, "TZ", "UTC0");
    set_variable(arena, "CMOCKA_TEST_ABORT", "1");
    Trial *trial = NEW(arena, Trial);
    Job *job = &trial->job;
    trial->folder = temporary_folder(arena);
    const char *source = string_format(arena, "%s/fixtures/%s", TEST_ROOT, fixture);
    const char *file = string_format(arena, "%s/written", trial->folder);
    for (int round = 0; round < 2; round++) { /* the first fills the cache */
        start_job(job, source, file);
        for (int stage = 0; stage < STAGE_COUNT; stage++) {
            int64_t before = heap.requests;
            require_success(job, stage);
            trial->requests[stage] = heap.requests - before;
            trial->products[stage] = product_of(arena, job, stage);
        }
        end_job(job);
    }
    int failures = 0;
    heap.loader = getauxval(AT_BASE);
    start_job(job, source, file);
    for (trial->stage = 0; trial->stage < stage_count; require_success(job, trial->stage++))
        failures += try_stage(trial, (int64_t)seeds_to_try(6).end);
    end_job(job);
    heap.loader = heap.count = 0;
    assert_int_equal(failures, 0);
}

TEST(every_call_survives_a_failed_allocation) {
    try_job(arena, "torch-2.14.pt2", STAGE_COUNT);
}

TEST(so_does_reading_pickled_weights) {
    try_job(arena, "torch-2.8.pt2", STAGE_LOAD + 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_call_survives_a_failed_allocation),
        cmocka_unit_test(so_does_reading_pickled_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
