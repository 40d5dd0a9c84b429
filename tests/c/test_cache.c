#include "base/file.h"
#include "cache/cache.h"
#include "support/files.h"

#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { NOBODY = 65534 };

/* Kernels `first` and up, of which kernel n returns SCALE * n. */
typedef struct {
    Arena *arena;
    CacheRequest request;
    int first, count, scale;
    const char *source; /* if not NULL, stands for the first kernel's */
    CacheReport report;
    int libraries; /* how many the load added to the process */
} Load;

static Load start_load(Arena *arena) {
    CacheRequest request = {device_find(arena, NULL, NULL), NULL, temporary_folder(arena),
                            .jobs = 2};
    return (Load){.arena = arena, .request = request, .count = 4, .scale = 10};
}

static int count_library(struct dl_phdr_info *library, size_t size, void *count) {
    (void)library, (void)size;
    ++*(int *)count;
    return 0;
}

static int loaded_libraries(void) {
    int count = 0;
    dl_iterate_phdr(count_library, &count);
    return count;
}

static void load_and_call(void *argument) {
    Load *load = argument;
    Arena *arena = arena_create(load->arena);
    CachedKernel *kernels = NEW_ARRAY(arena, CachedKernel, load->count);
    for (int i = 0; i < load->count; i++)
        kernels[i].source =
            string_format(arena, "int KERNEL(void) { return SCALE * %d; }", load->first + i);
    if (load->source)
        kernels[0].source = load->source;
    load->request.prelude = string_format(arena, "enum { SCALE = %d };", load->scale);
    int before = loaded_libraries();
    load->report = cache_load(arena, &load->request, load->count, kernels);
    load->libraries = loaded_libraries() - before;
    load->report.note = load->report.note ? string_copy(load->arena, load->report.note) : NULL;
    for (int i = 0; i < load->count; i++)
        assert_int_equal(((int (*)(void))kernels[i].function)(), load->scale * (load->first + i));
    arena_free(arena);
    assert_int_equal(loaded_libraries(), before);
}

/* `note` is part of the expected note, or NULL for none. */
static void expect(Load *load, int compiled, const char *note) {
    load_and_call(load);
    const char *given = load->report.note;
    if (note ? !given || !strstr(given, note) : given != NULL)
        fail_msg("expected the note '%s', got '%s'", note ? note : "", given ? given : "");
    assert_int_equal(load->report.compiled, compiled);
    assert_int_equal(load->report.reused, load->count - compiled);
}

static Paths files_of(const Load *load, const char *pattern) {
    return find_files(load->arena, load->request.directory, pattern);
}

static const char *first_entry(const Load *load) {
    Paths entries = files_of(load, "kernels/*.so");
    assert_true(entries.count > 0);
    return entries.items[0];
}

static void use_script_as_compiler(Arena *arena, const char *script) {
    const char *path = put_file(arena, temporary_folder(arena), "my cc",
                                string_format(arena, "#!/bin/sh\n%s\n", script));
    assert_int_equal(chmod(path, 0700), 0);
    set_variable(arena, "TAPER_CC", path);
}

TEST(a_warm_cache_needs_no_compiler_and_opens_each_unit_once) {
    Load load = start_load(arena);
    load.count = 9;
    expect(&load, 9, NULL);
    assert_int_equal(files_of(&load, "kernels/*").count, 9);
    assert_int_equal(files_of(&load, "*").count, 1);
    set_variable(arena, "TAPER_CC", "/no/such/compiler");
    expect(&load, 0, NULL);
    assert_int_equal(load.libraries, load.request.jobs);
}

TEST(kernels_are_shared_between_models_but_not_preludes_or_targets) {
    Load load = start_load(arena);
    expect(&load, 4, NULL);
    load.first = 3;
    expect(&load, 3, NULL);
    load.scale = 11;
    expect(&load, 4, NULL);
    load.request.device = device_find(arena, NULL, "generic");
    expect(&load, 4, NULL);
}

TEST(every_target_compiles_or_is_refused) {
    Load load = start_load(arena);
    load.count = 1;
    DeviceList devices = device_list(arena);
    FOR_EACH (device, devices) {
        load.request.device = *device;
        if ((*device)->unavailable)
            assert_fails(load_and_call, &load, ERROR_UNSUPPORTED, (*device)->unavailable);
        else
            expect(&load, 1, NULL);
    }
}

TEST(a_damaged_entry_is_rebuilt) {
    Load load = start_load(arena);
    load.request.jobs = 1;
    expect(&load, 4, NULL);
    uint64_t seed = 1;
    for (int round = 0; round < 8; round++) {
        const char *path = first_entry(&load);
        Bytes bytes = file_read(arena, path);
        off_t at = round ? random_int(&seed, 0, (int64_t)bytes.size - 1) : 0;
        char flipped = (char)(bytes.data[at] ^ 1);
        int file = open(path, O_WRONLY);
        assert_true(round % 2 ? pwrite(file, &flipped, 1, at) == 1 : ftruncate(file, at) == 0);
        close(file);
        expect(&load, 4, NULL); /* the four names are links to that one file */
        expect(&load, 0, NULL);
    }
}

TEST(an_entry_that_is_another_kernel_a_pipe_or_exposed_is_replaced) {
    Load load = start_load(arena), other = start_load(arena);
    load.count = other.count = other.first = 1;
    expect(&load, 1, NULL);
    expect(&other, 1, NULL);
    const char *path = first_entry(&load);
    assert_int_equal(rename(first_entry(&other), path), 0);
    expect(&load, 1, NULL);
    assert_int_equal(unlink(path) | mkfifo(path, 0600), 0);
    expect(&load, 1, NULL);
    assert_int_equal(chmod(path, 0666), 0);
    expect(&load, 1, NULL);
    expect(&load, 0, NULL);
}

TEST(eight_processes_fill_one_cache) {
    Load load = start_load(arena);
    load.request.directory = string_format(arena, "%s/not/yet/made", load.request.directory);
    int processes[8];
    for (load.first = 0; load.first < COUNT_OF(processes); load.first++)
        processes[load.first] = start_process(load_and_call, &load);
    for (int i = 0; i < COUNT_OF(processes); i++)
        assert_int_equal(await_process(processes[i]), 0);
    load.first = 0;
    load.count = 11;
    expect(&load, 0, NULL);
    assert_int_equal(files_of(&load, "*").count, 1);
}

static void load_in_own_group(void *load) {
    setpgid(0, 0);
    load_and_call(load);
}

/* Compiling takes most of the time, so every other kill waits until entries begin to appear. */
TEST(a_kill_at_any_moment_leaves_a_usable_cache) {
    uint64_t seed = 2;
    for (int round = 0; round < 12; round++) {
        Load load = start_load(arena);
        load.count = 40;
        int process = start_process(load_in_own_group, &load);
        setpgid(process, process);
        for (int turn = 0; round % 2 && turn < 100000 && !files_of(&load, "kernels/*").count;
             turn++)
            usleep(50);
        usleep((useconds_t)random_int(&seed, 0, round % 2 ? 200 : 60000));
        kill(-process, SIGKILL);
        await_process(process);
        load_and_call(&load);
        expect(&load, 0, NULL);
    }
}

TEST(only_stale_work_folders_are_swept) {
    Load load = start_load(arena);
    const char *root = load.request.directory;
    put_file(arena, root, "taper-work-stale1/unit0.c", "");
    const char *kept[] = {put_file(arena, root, "taper-work-in-use/unit0.c", ""),
                          put_file(arena, root, "users-own/notes", "")};
    assert_int_equal(symlink("users-own", string_format(arena, "%s/taper-work-linked", root)), 0);
    const char *old[] = {"taper-work-stale1", "taper-work-linked", "users-own"};
    const struct timespec long_ago[2] = {{1, 0}, {1, 0}};
    for (int i = 0; i < COUNT_OF(old); i++)
        assert_int_equal(utimensat(AT_FDCWD, string_format(arena, "%s/%s", root, old[i]), long_ago,
                                   AT_SYMLINK_NOFOLLOW),
                         0);
    expect(&load, 4, NULL);
    assert_int_equal(files_of(&load, "*stale1").count, 0);
    assert_int_equal(access(kept[0], F_OK) | access(kept[1], F_OK), 0);
}

TEST(the_environment_names_a_private_default_folder) {
    Load load = start_load(arena);
    const char *root = load.request.directory;
    load.request.directory = NULL;
    load.count = 1;
    const char *variables[] = {"HOME", "XDG_CACHE_HOME", "TAPER_CACHE"};
    const char *folders[] = {"HOME/.cache/taper", "XDG_CACHE_HOME/taper", "TAPER_CACHE"};
    for (int i = 0; i < COUNT_OF(variables); i++)
        set_variable(arena, variables[i], NULL);
    expect(&load, 1, "HOME are unset");
    for (int i = 0; i < COUNT_OF(variables); i++) {
        set_variable(arena, variables[i], string_format(arena, "%s/%s", root, variables[i]));
        expect(&load, 1, NULL);
        struct stat status;
        assert_int_equal(stat(string_format(arena, "%s/%s", root, folders[i]), &status), 0);
        assert_int_equal(status.st_mode & 0777, 0700);
    }
}

TEST(an_exposed_or_unusable_folder_gives_way_to_a_temporary_one) {
    Load load = start_load(arena);
    const char *root = load.request.directory, *temporary = temporary_folder(arena);
    set_variable(arena, "TMPDIR", temporary);
    load.count = 1;
    expect(&load, 1, NULL);
    const char *folders[] = {root, string_format(arena, "%s/kernels", root)};
    for (int i = 0; i < COUNT_OF(folders); i++) {
        assert_int_equal(chmod(folders[i], i ? 0770 : 0707), 0);
        expect(&load, 1, "other users can write");
        assert_int_equal(chmod(folders[i], 0755), 0);
    }
    expect(&load, 0, NULL);
    if (chown(root, NOBODY, NOBODY) == 0) /* only root can give a folder away */
        expect(&load, 1, "another user owns it");
    load.request.directory = put_file(arena, root, "file", "");
    expect(&load, 1, "not a folder");
    assert_int_equal(find_files(arena, temporary, "*").count, 0);
}

static void use_read_only_cache(void *argument) {
    Load *load = argument;
    const char *root = load->request.directory;
    if (geteuid() == 0) /* root writes anywhere */
        assert_true(chown(root, NOBODY, NOBODY) == 0 && setuid(NOBODY) == 0);
    expect(load, 4, NULL);
    assert_int_equal(chmod(root, 0500), 0);
    expect(load, 0, NULL);
    load->count++;
    expect(load, 1, "Permission denied");
    assert_int_equal(chmod(root, 0700), 0);
}

TEST(a_read_only_cache_still_serves_what_it_has) {
    Load load = start_load(arena);
    assert_int_equal(await_process(start_process(use_read_only_cache, &load)), 0);
}

TEST(a_missing_compiler_comes_with_advice) {
    Load load = start_load(arena);
    set_variable(arena, "TAPER_CC", NULL);
    set_variable(arena, "CC", NULL);
    set_variable(arena, "PATH", load.request.directory);
    assert_fails(load_and_call, &load, ERROR_TOOLCHAIN, "apt install gcc");
    set_variable(arena, "CC", "absent-cc -O1");
    assert_fails(load_and_call, &load, ERROR_TOOLCHAIN, "CC is 'absent-cc -O1'");
    set_variable(arena, "TAPER_CC", " ");
    assert_fails(load_and_call, &load, ERROR_TOOLCHAIN, "TAPER_CC is ' '");
}

TEST(a_failing_compiler_is_quoted_and_leaves_nothing_behind) {
    Load load = start_load(arena);
    int descriptors = find_files(arena, "/proc/self/fd", "*").count;
    load.source = "int KERNEL(void) { return no_such_variable; }";
    assert_fails(load_and_call, &load, ERROR_TOOLCHAIN, "no_such_variable");
    use_script_as_compiler(arena, "echo first line; seq 100000; exit 3");
    assert_fails(load_and_call, &load, ERROR_TOOLCHAIN, "status 3:\n  first line\n  1\n");
    use_script_as_compiler(arena, "kill -9 $$");
    assert_fails(load_and_call, &load, ERROR_TOOLCHAIN, "killed by signal 9");
    use_script_as_compiler(arena, "head -c 1000 /bin/sh > \"$3\"");
    assert_fails(load_and_call, &load, ERROR_TOOLCHAIN, "no usable library");
    assert_int_equal(files_of(&load, "*/*").count, 0);
    assert_int_equal(waitpid(-1, NULL, WNOHANG), -1);
    assert_int_equal(find_files(arena, "/proc/self/fd", "*").count, descriptors);
}

TEST(the_compiler_may_have_arguments_and_paths_stay_text) {
    Load load = start_load(arena);
    load.request.directory = string_format(arena, "%s/-a b;$(false)'\"", load.request.directory);
    set_variable(arena, "TAPER_CC", "env cc -ffast-math -DFROM_VARIABLE=0");
    load.source = "int KERNEL(void) { return FROM_VARIABLE + __FINITE_MATH_ONLY__; }";
    expect(&load, 4, NULL);
    expect(&load, 0, NULL);
}

static void load_as_a_daemon(void *argument) {
    Load *load = argument;
    signal(SIGCHLD, SIG_IGN);
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    expect(load, 4, NULL);
    load->source = "int KERNEL(void) { return no_such_variable; }";
    assert_fails(load_and_call, load, ERROR_TOOLCHAIN, "no_such_variable");
}

TEST(the_host_may_ignore_sigchld_and_close_its_streams) {
    Load load = start_load(arena);
    assert_int_equal(await_process(start_process(load_as_a_daemon, &load)), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_warm_cache_needs_no_compiler_and_opens_each_unit_once),
        cmocka_unit_test(kernels_are_shared_between_models_but_not_preludes_or_targets),
        cmocka_unit_test(every_target_compiles_or_is_refused),
        cmocka_unit_test(a_damaged_entry_is_rebuilt),
        cmocka_unit_test(an_entry_that_is_another_kernel_a_pipe_or_exposed_is_replaced),
        cmocka_unit_test(eight_processes_fill_one_cache),
        cmocka_unit_test(a_kill_at_any_moment_leaves_a_usable_cache),
        cmocka_unit_test(only_stale_work_folders_are_swept),
        cmocka_unit_test(the_environment_names_a_private_default_folder),
        cmocka_unit_test(an_exposed_or_unusable_folder_gives_way_to_a_temporary_one),
        cmocka_unit_test(a_read_only_cache_still_serves_what_it_has),
        cmocka_unit_test(a_missing_compiler_comes_with_advice),
        cmocka_unit_test(a_failing_compiler_is_quoted_and_leaves_nothing_behind),
        cmocka_unit_test(the_compiler_may_have_arguments_and_paths_stay_text),
        cmocka_unit_test(the_host_may_ignore_sigchld_and_close_its_streams),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
