#include "ranks/launch.h"

#include "base/environment.h"
#include "base/text.h"

#include <dlfcn.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

/* Slurm's comes last, since mpirun starts its own helpers through srun. SLURM_NTASKS would not do:
 * a batch script has it too. */
static const char *const count_variables[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
                                              "SLURM_STEP_NUM_TASKS"};

int launch_count(void) {
    const char *wanted = environment_value("TAPER_MPI");
    if (wanted && string_equal(wanted, "off"))
        return 1;
    for (int i = 0; i < COUNT_OF(count_variables); i++) {
        const char *value = environment_value(count_variables[i]);
        long count = value ? strtol(value, NULL, 10) : 0;
        if (count >= 1 && count <= INT_MAX)
            return (int)count;
    }
    return 1;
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
