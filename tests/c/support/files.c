#include "support/files.h"

#include "base/file.h"

#include <ftw.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    remove(path);
    return 0;
}

static void remove_tree(void *path) {
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

char *temporary_folder(Arena *arena) {
    char *path = string_copy(arena, "/tmp/taper-test-XXXXXX");
    assert_non_null(mkdtemp(path));
    arena_defer(arena, remove_tree, path);
    return path;
}

char *put_file(Arena *arena, const char *folder, const char *name, const char *text) {
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/'))
        mkdir(string_format(arena, "%s/%.*s", folder, (int)(slash - name), name), 0700);
    char *path = string_format(arena, "%s/%s", folder, name);
    file_write(arena, path, text, strlen(text));
    return path;
}

Paths find_files(Arena *arena, const char *folder, const char *pattern) {
    Paths paths = {0};
    glob_t found = {0};
    glob(string_format(arena, "%s/%s", folder, pattern), 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++)
        PUSH(arena, paths, string_copy(arena, found.gl_pathv[i]));
    globfree(&found);
    return paths;
}

typedef struct {
    const char *name, *value;
} Setting;

static void apply(void *argument) {
    const Setting *setting = argument;
    if (setting->value)
        setenv(setting->name, setting->value, 1);
    else
        unsetenv(setting->name);
}

void set_variable(Arena *arena, const char *name, const char *value) {
    const char *old = getenv(name);
    Setting *before = NEW(arena, Setting);
    *before = (Setting){name, old ? string_copy(arena, old) : NULL};
    arena_defer(arena, apply, before);
    apply(&(Setting){name, value});
}

int start_process(void (*body)(void *), void *argument) {
    pid_t process = fork();
    assert_true(process >= 0);
    if (process)
        return process;
    /* cmocka must not carry on with the next test in this process. */
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    signal(SIGSEGV, SIG_DFL);
    signal(SIGBUS, SIG_DFL);
    Error error;
    bool passed = attempt(body, argument, &error);
    if (!passed)
        fprintf(stderr, "%s\n", error.message);
    _exit(!passed);
}

int await_process(int process) {
    int status = 0;
    assert_int_equal(waitpid(process, &status, 0), process);
    return status;
}
