#include "ranks/launch.h"

#include "base/environment.h"
#include "base/text.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

static long number_in(const char *variable) {
    const char *value = environment_value(variable);
    long number = value ? strtol(value, NULL, 10) : 0;
    return number >= 1 && number <= INT_MAX ? number : 0;
}

static bool has_terminal(void) {
    int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return terminal >= 0 && close(terminal) == 0;
}

/* Under `srun -n 4 --pty bash`, only the first task's shell reads commands. That task leads a
 * session, and its shell gives each command a process group, as a script's would not. The variable
 * alone proves nothing, since an srun that is typed there passes it on. */
static bool was_typed_at_a_task(void) {
    pid_t task = (pid_t)number_in("SLURM_TASK_PID");
    return environment_value("SLURM_PTY_PORT") && task && getpgid(task) != getpgrp() &&
           (getsid(task) == task || has_terminal());
}

/* Slurm's count comes last, since mpirun starts its own helpers through srun. SLURM_NTASKS would
 * not do: a batch script has it too. Both srun and MPICH's mpiexec may set PMI_SIZE. */
int launch_count(void) {
    const char *wanted = environment_value("TAPER_MPI");
    if (wanted && string_equal(wanted, "off"))
        return 1;
    bool is_typed = was_typed_at_a_task();
    long count = number_in("OMPI_COMM_WORLD_SIZE");
    if (!count && (!is_typed || number_in("MPI_LOCALNRANKS")))
        count = number_in("PMI_SIZE");
    if (!count && !is_typed)
        count = number_in("SLURM_STEP_NUM_TASKS");
    return count ? (int)count : 1;
}

void launch_refuse(const char *reason) {
    unsupported("this is one of %d copies that mpirun or srun started, but %s\n"
                "start one copy, or set TAPER_MPI=off if each has a job and files of its own",
                launch_count(), reason);
}

static const char *find_module(Arena *arena) {
    char command[PATH_MAX] = "";
    if (readlink("/proc/self/exe", command, sizeof command - 1) < 0)
        return NULL;
    int folder = (int)(strrchr(command, '/') - command);
    const char *places[] = {"", TAPER_MODULE_FOLDER "/"};
    for (int i = 0; i < COUNT_OF(places); i++) {
        const char *path = string_format(arena, "%.*s/%staper-mpi.so", folder, command, places[i]);
        if (access(path, F_OK) == 0)
            return path;
    }
    return NULL;
}

const MpiModule *launch_module(Arena *arena) {
    const char *path = environment_value("TAPER_MPI");
    path = path ? path : find_module(arena);
    if (!path)
        launch_refuse("this taper has no MPI support: build it with make where mpicc is found "
                      "(libopenmpi-dev on Debian)");
    /* An MPI's own plug-ins look for its symbols globally. */
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE);
    const MpiModule *module = library ? dlsym(library, MPI_MODULE_SYMBOL) : NULL;
    if (!module)
        launch_refuse(string_format(arena, "its MPI support cannot be loaded: %s", dlerror()));
    if (module->version != MPI_MODULE_VERSION)
        launch_refuse(string_format(arena, "%s belongs to another release of taper", path));
    return module;
}
