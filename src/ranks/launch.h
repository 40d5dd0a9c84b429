/* How this process was started, and where the MPI module is. */
#ifndef TAPER_RANKS_LAUNCH_H
#define TAPER_RANKS_LAUNCH_H

#include "base/arena.h"
#include "ranks/module.h"

/* How many copies mpirun, mpiexec or srun started: 1 without them, and if $TAPER_MPI is "off". */
int launch_count(void);
/* Refuses to go on as one of those copies, with the reason and the ways out. */
_Noreturn void launch_refuse(const char *reason);
/* $TAPER_MPI, or else the module that was built or installed with this code. */
const MpiModule *launch_module(Arena *arena);
/* Keeps dlclose from unmapping this code, which is called when the process exits. */
void launch_stay_loaded(void);

#endif
