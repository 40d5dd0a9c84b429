#include "cache/toolchain.h"

#include "base/file.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* The device's flags come before these, and all are part of a kernel's cache key. */
static const char *const common_flags[] = {
    "-O2",
    "-fPIC",
    "-shared",
    "-std=gnu11",
    "-fno-fast-math", /* in case $CC asks for it; it resets the next two, so it comes first */
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-fno-tree-vectorize",
    "-fno-stack-protector",
    "-pipe",
    "-w",
    "-lm",
};

enum { SHOWN_LINES = 12, SHOWN_BYTES = 2000, POLL_MILLISECONDS = 200 };

static const char how_to_install[] =
    "install one (apt install gcc, dnf install gcc, or apk add gcc musl-dev), or set TAPER_CC to "
    "the path of GCC or Clang";

typedef struct {
    const ToolRun *run; /* NULL while the slot is free */
    pid_t process;
    int output; /* the pipe from its standard output and error */
    char said[SHOWN_BYTES + 1];
    size_t said_bytes;
} Child;

typedef struct {
    Arena *arena;
    Words environment;
    int jobs;
    Child *children;
} Toolchain;

Words toolchain_flags(Arena *arena, const Device *device) {
    Words flags = {0};
    for (const char *const *flag = device->compiler_flags; *flag; flag++)
        PUSH(arena, flags, *flag);
    for (int i = 0; i < COUNT_OF(common_flags) && !device->gpu; i++)
        PUSH(arena, flags, common_flags[i]);
    return flags;
}

static Words split(Arena *arena, const char *string, const char *separators) {
    Words words = {0};
    char *rest = string_copy(arena, string);
    for (const char *word; (word = strsep(&rest, separators));)
        if (word[0])
            PUSH(arena, words, word);
    return words;
}

static bool is_program(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) && access(path, X_OK) == 0;
}

static const char *find_program(Arena *arena, const char *name) {
    if (strchr(name, '/'))
        return is_program(name) ? name : NULL;
    const char *search_path = environment_value("PATH");
    Words folders = split(arena, search_path ? search_path : "/usr/local/bin:/usr/bin:/bin", ":");
    FOR_EACH (folder, folders) {
        const char *path = string_format(arena, "%s/%s", *folder, name);
        if (is_program(path))
            return path;
    }
    return NULL;
}

/* A variable holds one path, which may have spaces, or words such as "ccache gcc". */
static Words command_from(Arena *arena, const char *variable, const char *value) {
    Words command = split(arena, value, find_program(arena, value) ? "" : " \t");
    const char *path = command.count ? find_program(arena, command.items[0]) : NULL;
    if (!path)
        fail_with(ERROR_TOOLCHAIN, "no C compiler: %s is '%.300s', which was not found; %s",
                  variable, value, how_to_install);
    command.items[0] = path;
    return command;
}

Words toolchain_command(Arena *arena) {
    static const char *const variables[] = {"TAPER_CC", "CC"}, *const names[] = {"cc", "gcc",
                                                                                 "clang"};
    for (int i = 0; i < COUNT_OF(variables); i++) {
        const char *value = environment_value(variables[i]);
        if (value)
            return command_from(arena, variables[i], value);
    }
    for (int i = 0; i < COUNT_OF(names); i++)
        if (find_program(arena, names[i]))
            return command_from(arena, "the default", names[i]);
    fail_with(ERROR_TOOLCHAIN,
              "no C compiler (cc, gcc or clang) is on the PATH, and taper needs one "
              "the first time it runs a model; %s",
              how_to_install);
}

Words toolchain_command_for(Arena *arena, const Device *device) {
    const char *prefix = device->architecture->tool_prefix;
    if (!prefix[0] || environment_value("TAPER_CC"))
        return toolchain_command(arena);
    const char *name = string_format(arena, "%sgcc", prefix);
    if (!find_program(arena, name))
        fail_with(
            ERROR_TOOLCHAIN,
            "compiling for %s needs %s, which is not on the PATH; install it, or set TAPER_CC "
            "to another cross compiler",
            device->target, name);
    return command_from(arena, "the default", name);
}

Words toolchain_tool(Arena *arena, const Device *device, const char *name) {
    const char *own = string_format(arena, "%s%s", device->architecture->tool_prefix, name);
    const char *path = find_program(arena, own);
    path = path ? path : find_program(arena, string_format(arena, "llvm-%s", name));
    if (!path)
        fail_with(ERROR_TOOLCHAIN, "neither %s nor llvm-%s is on the PATH; install binutils", own,
                  name);
    return split(arena, path, "");
}

static Words environment_for(Arena *arena, const char *folder) {
    Words entries = {0};
    for (char **entry = environ; entry && *entry; entry++)
        if (!string_starts_with(*entry, "TMPDIR="))
            PUSH(arena, entries, *entry);
    PUSH(arena, entries, string_format(arena, "TMPDIR=%s", folder));
    PUSH(arena, entries, NULL);
    return entries;
}

/* Returns 0 or an errno. Signals are reset because a compiler that inherited an ignored SIGCHLD
 * could not wait for its own assembler and linker. */
static int spawn(pid_t *process, Words arguments, Words environment, const char *folder,
                 int output) {
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t actions;
    sigset_t signals;
    posix_spawnattr_init(&attributes);
    posix_spawn_file_actions_init(&actions);
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes, &signals);
    sigaddset(&signals, SIGCHLD);
    sigaddset(&signals, SIGPIPE);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    int cause = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (!cause)
        cause = posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
    if (!cause)
        cause = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!cause && folder)
        cause = posix_spawn_file_actions_addchdir_np(&actions, folder);
    if (!cause)
        cause = posix_spawn(process, arguments.items[0], &actions, &attributes,
                            (char *const *)arguments.items, (char *const *)environment.items);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return cause;
}

static void start(Toolchain *toolchain, Child *child, const ToolRun *run) {
    Arena *arena = toolchain->arena;
    Words arguments = {0};
    FOR_EACH (word, run->words)
        PUSH(arena, arguments,
             run->folder && !arguments.count ? path_absolute(arena, *word) : *word);
    PUSH(arena, arguments, NULL);

    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        fail_with(ERROR_IO, "cannot make a pipe for the C compiler: %s", strerror(errno));
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    pid_t process = 0;
    int cause = spawn(&process, arguments, toolchain->environment, run->folder, ends[1]);
    close(ends[1]);
    if (cause) {
        close(ends[0]);
        fail_with(ERROR_TOOLCHAIN, "cannot start the C compiler %s: %s", arguments.items[0],
                  strerror(cause));
    }
    *child = (Child){.run = run, .process = process, .output = ends[0]};
}

/* Reads what is waiting and keeps the start of it. True at the end of the stream. */
static bool read_output(Child *child) {
    char buffer[4096];
    ssize_t count;
    while ((count = read(child->output, buffer, sizeof buffer)) > 0)
        for (ssize_t i = 0; i < count && child->said_bytes < SHOWN_BYTES; i++)
            child->said[child->said_bytes++] = buffer[i];
    return count == 0;
}

/* Frees the slot if the child has ended. A host that ignores SIGCHLD or reaps every child takes
 * the status from us, and it is then left as it was. */
static bool reap(Child *child, bool wait, int *status) {
    pid_t ended;
    do
        ended = waitpid(child->process, status, wait ? 0 : WNOHANG);
    while (ended < 0 && errno == EINTR);
    if (ended == 0)
        return false;
    child->run = NULL;
    return true;
}

/* After a failure. Waiting is safe, where a kill might hit a process id that has been reused. */
static void await_children(void *argument) {
    Toolchain *toolchain = argument;
    for (Child *child = toolchain->children; child < toolchain->children + toolchain->jobs; child++)
        if (child->run) {
            close(child->output);
            reap(child, true, NULL);
        }
}

/* Since the status may be lost, the result is checked too: linkers put the section table last. */
bool is_whole_elf(const char *path) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return false;
    ElfW(Ehdr) header;
    struct stat status;
    bool has_header =
        fstat(file, &status) == 0 && read(file, &header, sizeof header) == sizeof header;
    close(file);
    return has_header && memcmp(header.e_ident, ELFMAG, SELFMAG) == 0 &&
           header.e_shoff <= (uint64_t)status.st_size &&
           (uint64_t)header.e_shnum * header.e_shentsize <=
               (uint64_t)status.st_size - header.e_shoff;
}

static _Noreturn void fail_on_child(const Toolchain *toolchain, const char *program,
                                    const Child *child, int status) {
    Text text = text_start(toolchain->arena);
    if (WIFSIGNALED(status))
        text_add(&text, "was killed by signal %d", WTERMSIG(status));
    else if (status)
        text_add(&text, "failed with status %d", WEXITSTATUS(status));
    else
        text_add(&text, "made no usable library");
    Words lines = split(toolchain->arena, child->said, "\n");
    for (int i = 0; i < lines.count && i < SHOWN_LINES; i++)
        text_add(&text, "%s\n  %s", i ? "" : ":", lines.items[i]);
    fail_with(ERROR_TOOLCHAIN, "the C compiler %s %s", program, text.chars);
}

/* The end of its output tells at once that a child is done. The pipe stays open if a daemon or a
 * fork of the host has inherited it, so the process is asked as well. */
static bool collect(Toolchain *toolchain, Child *child) {
    const ToolRun *run = child->run;
    int status = 0;
    if (!reap(child, read_output(child), &status))
        return false;
    read_output(child);
    close(child->output);
    if (status || (run->product && !is_whole_elf(run->product)))
        fail_on_child(toolchain, run->words.items[0], child, status);
    return true;
}

void toolchain_run(Arena *arena, const char *folder, int jobs, int count, const ToolRun *runs) {
    ensure(jobs > 0);
    Arena *scratch = arena_create(arena);
    Toolchain *toolchain = NEW(scratch, Toolchain);
    *toolchain = (Toolchain){.arena = scratch,
                             .environment = environment_for(scratch, folder),
                             .jobs = jobs,
                             .children = NEW_ARRAY(scratch, Child, jobs)};
    arena_defer(scratch, await_children, toolchain);
    struct pollfd *pipes = NEW_ARRAY(scratch, struct pollfd, jobs);
    for (int started = 0, finished = 0; finished < count;) {
        for (int i = 0; i < jobs; i++) {
            Child *child = &toolchain->children[i];
            if (!child->run && started < count)
                start(toolchain, child, &runs[started++]);
            pipes[i] = (struct pollfd){child->run ? child->output : -1, POLLIN, 0};
        }
        poll(pipes, (nfds_t)jobs, POLL_MILLISECONDS);
        for (int i = 0; i < jobs; i++)
            finished += toolchain->children[i].run && collect(toolchain, &toolchain->children[i]);
    }
    arena_free(scratch);
}

void toolchain_compile(Arena *arena, const Device *device, const char *folder, int jobs, int count,
                       const Compilation *compilations) {
    Words command = toolchain_command_for(arena, device), flags = toolchain_flags(arena, device);
    ToolRun *runs = NEW_ARRAY(arena, ToolRun, count);
    for (int i = 0; i < count; i++) {
        FOR_EACH (word, command)
            PUSH(arena, runs[i].words, *word);
        PUSH(arena, runs[i].words, compilations[i].source);
        PUSH(arena, runs[i].words, "-o");
        PUSH(arena, runs[i].words, compilations[i].library);
        FOR_EACH (flag, flags)
            PUSH(arena, runs[i].words, *flag);
        runs[i].product = compilations[i].library;
    }
    toolchain_run(arena, folder, jobs, count, runs);
}
