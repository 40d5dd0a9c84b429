/* What the command cannot show of the writers. tests/python/test_writing.py has the rest. */
#include "support/files.h"

#include "base/zip_writer.h"
#include "data/arrays.h"
#include "pt2/pt2.h"
#include "pt2/write.h"

#include <signal.h>
#include <string.h>
#include <sys/resource.h>

typedef struct {
    Arena *arena;
    const char *folder, *path;
    const Model *model;
    const Weight **weights;
} Job;

/* A copy of a fixture, in a folder of its own. */
static Job start_job(Arena *arena) {
    Job job = {.arena = arena, .folder = temporary_folder(arena)};
    job.path = string_format(arena, "%s/model.pt2", job.folder);
    Bytes bytes = file_read(arena, TEST_ROOT "/fixtures/torch-2.6.pt2");
    file_write(arena, job.path, bytes.data, bytes.size);
    job.model = pt2_load(arena, job.path, NULL);
    job.weights = arena_copy(arena, job.model->weights.items, (size_t)job.model->weights.count,
                             sizeof *job.weights);
    return job;
}

static void write_archive(void *argument) {
    const Job *job = argument;
    pt2_write(job->arena, job->path, job->model, job->weights, &job->model->metadata);
}

static void write_safetensors(void *argument) {
    const Job *job = argument;
    safetensors_write_state(job->arena, job->path, job->model, job->weights);
}

static void assert_same_bytes(Bytes a, Bytes b) {
    assert_int_equal(a.size, b.size);
    assert_memory_equal(a.data, b.data, a.size);
}

TEST(a_model_can_replace_its_own_file_again_and_again) {
    Job job = start_job(arena);
    for (int round = 0; round < 3; round++) {
        for (int i = round; i < job.model->weights.count; i += 3) {
            Tensor values = weight_read(arena, job.weights[i]);
            tensor_set(&values, 0, round);
            job.weights[i] = weight_of_tensor(arena, "new", &values);
        }
        write_archive(&job);
        const Model *written = pt2_load(arena, job.path, NULL);
        assert_int_equal(written->weights.count, job.model->weights.count);
        for (int i = 0; i < written->weights.count; i++) {
            const Weight *found = written->weights.items[i], *old = job.model->weights.items[i];
            assert_string_equal(found->name, old->name);
            assert_int_equal(found->role, old->role);
            Tensor a = weight_read(arena, found), b = weight_read(arena, job.weights[i]);
            assert_same_bytes((Bytes){a.data, (size_t)tensor_bytes(&a)},
                              (Bytes){b.data, (size_t)tensor_bytes(&b)});
        }
    }
}

TEST(writing_what_was_written_gives_the_same_bytes) {
    Job job = start_job(arena);
    ModelMetadata metadata = {
        2, (const char *[]){"a \"cat\"", "é"}, 3, 20, 10, {0.1, 0, -2}, {1e-7, 1, 3}, 0.875};
    pt2_write(arena, job.path, job.model, job.weights, &metadata);
    Bytes first = file_read(arena, job.path);
    job.model = pt2_load(arena, job.path, NULL);
    job.weights = job.model->weights.items;
    const ModelMetadata *found = &job.model->metadata;
    assert_true(found->class_count == 2 && found->channels == 3 && found->width == 20 &&
                found->height == 10 && found->crop == 0.875);
    assert_string_equal(found->class_names[0], metadata.class_names[0]);
    assert_memory_equal(found->mean, metadata.mean, sizeof metadata.mean);
    assert_memory_equal(found->std, metadata.std, sizeof metadata.std);
    write_archive(&job);
    assert_same_bytes(file_read(arena, job.path), first);
}

static struct rlimit usual_limit;

static void restore_limit(void *unused) {
    (void)unused;
    setrlimit(RLIMIT_FSIZE, &usual_limit);
}

static void write_in_little_room(Job *job, void (*write)(void *)) {
    Arena *limited = arena_create(job->arena);
    getrlimit(RLIMIT_FSIZE, &usual_limit);
    arena_defer(limited, restore_limit, NULL);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1000, usual_limit.rlim_max});
    Error error;
    bool written = attempt(write, job, &error);
    arena_free(limited);
    assert_false(written);
    assert_non_null(strstr(error.message, "model.pt2: cannot write it: File too large"));
}

static void read_nothing(const Storage *storage, void *destination) {
    (void)storage, (void)destination;
    reject("a damaged weight");
}

TEST(a_failure_halfway_leaves_the_old_file_and_no_other) {
    Job job = start_job(arena);
    Bytes before = file_read(arena, job.path);
    write_in_little_room(&job, write_archive);
    write_in_little_room(&job, write_safetensors);

    Weight damaged = *job.weights[3];
    damaged.storage = &(Storage){damaged.storage->bytes, read_nothing, .source = NULL};
    job.weights[3] = &damaged;
    assert_fails(write_archive, &job, ERROR_INVALID, "a damaged weight");
    assert_fails(write_safetensors, &job, ERROR_INVALID, "a damaged weight");

    assert_int_equal(find_files(arena, job.folder, "*").count, 1);
    assert_same_bytes(file_read(arena, job.path), before);
}

static void add_ambiguous_member(Arena *arena, Draft *draft, void *context) {
    ZipMember member = {.name = context, .body_bytes = UINT32_MAX};
    draft_add_zip(arena, draft, (ZipMembers){&member, 1, 1});
}

static void write_ambiguous_member(void *argument) {
    const Job *job = argument;
    file_write_with(job->arena, job->path, add_ambiguous_member, "bulk");
}

TEST(a_size_that_libzip_would_garble_is_refused) {
    Job job = start_job(arena);
    assert_fails(write_ambiguous_member, &job, ERROR_UNSUPPORTED, "'bulk' has exactly 2^32 - 1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_model_can_replace_its_own_file_again_and_again),
        cmocka_unit_test(writing_what_was_written_gives_the_same_bytes),
        cmocka_unit_test(a_failure_halfway_leaves_the_old_file_and_no_other),
        cmocka_unit_test(a_size_that_libzip_would_garble_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
