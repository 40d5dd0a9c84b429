#ifndef TAPER_PT2_DAMAGED_H
#define TAPER_PT2_DAMAGED_H

#include "base/error.h"

/* Rejects what torch would never have written. */
#define damaged(...) reject("the archive is damaged: " __VA_ARGS__)

#endif
