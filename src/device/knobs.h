/* What a tuner may choose on each device. Each knob is a row, and a device has those whose need
 * its description meets. */
#ifndef TAPER_DEVICE_KNOBS_H
#define TAPER_DEVICE_KNOBS_H

#include "base/text.h"
#include "device/device.h"

#include <stdint.h>

typedef enum {
    KNOB_ALGORITHM,
    KNOB_PANEL_VECTORS,
    KNOB_TILE_ROWS,
    KNOB_TILE_VECTORS,
    KNOB_ROW_BLOCK,
    KNOB_LOOP_ORDER,
    KNOB_THREAD_SPLIT,
    KNOB_PREFETCH,
    KNOB_WAVES_PER_EU,
    KNOB_MATRIX_INSTR_NONKDIM,
    KNOB_KPACK,
    KNOB_BLOCK_ROWS,
    KNOB_BLOCK_COLUMNS,
    KNOB_BLOCK_DEPTH,
    KNOB_WAVES,
    KNOB_STAGES,
    KNOB_VECTOR_WIDTH,
    KNOB_SPLIT_K,
    KNOB_GROUP_SIZE,
    KNOB_COUNT
} Knob;

enum { ALGORITHM_DIRECT, ALGORITHM_WINOGRAD_2, ALGORITHM_WINOGRAD_4 };
enum { ORDER_PANELS, ORDER_ROWS };
enum { SPLIT_ROWS, SPLIT_COLUMNS, SPLIT_NONE };
enum { PREFETCH_NONE, PREFETCH_PANELS, PREFETCH_ROWS };

enum { MOST_KNOB_VALUES = 14 };

typedef struct {
    Knob knob;
    const char *name, *about;
    int count, values[MOST_KNOB_VALUES]; /* rising */
    const char *words[3];                /* the values' names, if they are no amounts */
} KnobRow;

typedef LIST(KnobRow) KnobRows;
KnobRows device_knobs(Arena *arena, const Device *device);

/* Values for some knobs. The others are 0, so that settings compare as bytes. */
typedef struct {
    uint32_t given; /* bit i stands for knob i */
    int32_t values[KNOB_COUNT];
} Setting;

static inline bool setting_has(const Setting *setting, Knob knob) {
    return setting && (setting->given >> knob & 1);
}

static inline void setting_put(Setting *setting, Knob knob, int value) {
    setting->given |= 1U << knob;
    setting->values[knob] = value;
}

/* The value that `wanted`, which may be NULL, gives the knob, or else `usual`. `used` records it.
 */
static inline int setting_take(const Setting *wanted, Setting *used, Knob knob, int usual) {
    setting_put(used, knob, setting_has(wanted, knob) ? wanted->values[knob] : usual);
    return used->values[knob];
}

void knob_value_print(Text *text, const KnobRow *row, int value);
/* "tile_rows=6,prefetch=none", or "-" */
char *setting_describe(Arena *arena, const KnobRows *rows, const Setting *setting);
/* The reverse. False for a knob or a value that the rows do not list. */
bool setting_parse(Arena *arena, const KnobRows *rows, const char *text, Setting *setting);

#endif
