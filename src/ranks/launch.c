#include "ranks/launch.h"

#include "base/environment.h"
#include "base/text.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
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

/* libtaper.so or Python's extension. NULL where this code is part of the program. */
static const char *own_library(void) {
    static const char landmark = 0;
    Dl_info symbol;
    struct link_map *file = NULL;
    bool is_found = dladdr1(&landmark, &symbol, (void **)&file, RTLD_DL_LINKMAP) && file;
    return is_found && file->l_name[0] ? file->l_name : NULL;
}

void launch_stay_loaded(void) {
    const char *library = own_library();
    if (library)
        dlopen(library, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

static const char *module_in(Arena *arena, const char *folder, const char *below) {
    const char *path = string_format(arena, "%s/%staper-mpi.so", folder, below);
    return access(path, F_OK) == 0 ? path : NULL;
}

/* A build folder and a Python package have it beside the file, and an installation further off. */
static const char *module_near(Arena *arena, const char *file, const char *installed) {
    char folder[PATH_MAX];
    if (!file || !realpath(file, folder))
        return NULL;
    *strrchr(folder, '/') = '\0';
    const char *beside = module_in(arena, folder, "");
    return beside ? beside : module_in(arena, folder, installed);
}

static const char *find_module(Arena *arena) {
    const char *path = module_near(arena, own_library(), "taper/");
    path = path ? path : module_near(arena, "/proc/self/exe", TAPER_MODULE_FOLDER "/");
#ifdef TAPER_INSTALLED_MODULE_FOLDER
    path = path ? path : module_in(arena, TAPER_INSTALLED_MODULE_FOLDER, "");
#endif
    return path;
}

const MpiModule *launch_module(Arena *arena) {
    const char *path = environment_value("TAPER_MPI");
    path = path ? path : find_module(arena);
    if (!path)
        launch_refuse("this taper has no MPI support: build it where mpicc is found "
                      "(libopenmpi-dev on Debian), or set TAPER_MPI to its taper-mpi.so");
    /* An MPI's own plug-ins look for its symbols globally. */
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE);
    const MpiModule *module = library ? dlsym(library, MPI_MODULE_SYMBOL) : NULL;
    if (!module)
        launch_refuse(string_format(arena, "its MPI support cannot be loaded: %s", dlerror()));
    if (module->version != MPI_MODULE_VERSION)
        launch_refuse(string_format(arena, "%s belongs to another release of taper", path));
    return module;
}
