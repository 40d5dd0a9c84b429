/* Matches the GPUs that the drivers report with the table's targets. */
#include "device/driver.h"

#include "base/text.h"

typedef struct {
    Arena *arena;
    const Device *row;
    int number;
    Drivers drivers;
    const char *problem; /* why there are none */
    Driver *chosen;
} Search;

static void ask_drivers(void *argument) {
    Search *search = argument;
    drivers_require_own_process();
    search->drivers = search->row->gpu->platform->find_drivers(search->arena);
    int count = search->drivers.count;
    for (int i = 0; i < count; i++)
        search->drivers.items[i]->number = i;
    if (search->number == ANY_GPU)
        return;
    search->drivers.count = search->number < count;
    if (search->number >= count)
        unsupported("there is no GPU number %d, since the driver has %d", search->number, count);
    search->drivers.items += search->number;
}

static Search search_for(Arena *arena, const Device *row, int number) {
    Search search = {arena, row, .number = number};
    Error error;
    if (!attempt(ask_drivers, &search, &error))
        search.problem = string_copy(arena, error_cause(&error));
    return search;
}

static const char *lack_of(Arena *arena, const Driver *driver, const Gpu *gpu) {
    if (driver->block_threads && driver->block_threads < gpu->block_threads)
        return string_format(arena, "it has fewer than %d threads in a block", gpu->block_threads);
    if (driver->shared_bytes && driver->shared_bytes < gpu->shared_bytes)
        return string_format(arena, "it has less than %d bytes of local memory", gpu->shared_bytes);
    return driver->unusable;
}

static const char *name_all(const Search *search) {
    Text text = text_start(search->arena);
    FOR_EACH (driver, search->drivers)
        text_add(&text, "%s%s (%s)", text.length ? ", " : "", (*driver)->name, (*driver)->target);
    return text.chars;
}

static bool serves(const Device *row, const Driver *driver) {
    return string_equal(driver->target, row->target) ||
           (driver->virtual_target && string_equal(driver->virtual_target, row->target));
}

static void connect_chosen(void *argument) {
    Search *search = argument;
    search->chosen->calls->connect(search->chosen, search->arena);
}

/* The row, on the first GPU of its architecture that works. */
static Device *device_for(Search *search, const Device *row) {
    Arena *arena = search->arena;
    Device *device = arena_copy(arena, row, 1, sizeof *row);
    device->unavailable = search->problem;
    FOR_EACH (driver, search->drivers) {
        if (!serves(row, *driver))
            continue;
        search->chosen = *driver;
        Error error;
        const char *lack = lack_of(arena, *driver, row->gpu);
        if (lack || !attempt(connect_chosen, search, &error)) {
            device->unavailable = string_format(arena, "%s cannot be used: %s", (*driver)->name,
                                                lack ? lack : error_cause(&error));
            continue;
        }
        Gpu *gpu = arena_copy(arena, row->gpu, 1, sizeof *gpu);
        gpu->units = (*driver)->units;
        device->gpu = gpu;
        device->driver = *driver;
        device->unavailable = NULL;
        return device;
    }
    if (!device->unavailable)
        device->unavailable = string_format(arena, "the driver has only %s", name_all(search));
    return device;
}

/* The rows of the first GPUs come first in the search for a default, and of those its own. */
static int rank_of_row(const Search *search, const Device *row) {
    int rank = 0;
    while (rank < search->drivers.count && !serves(row, search->drivers.items[rank]))
        rank++;
    return rank;
}

static DeviceList rows_of_kind(Arena *arena, const char *kind) {
    DeviceList all = {0}, rows = {0};
    gpu_add_targets(arena, &all);
    FOR_EACH (row, all)
        if (string_equal((*row)->kind, kind))
            PUSH(arena, rows, *row);
    return rows;
}

/* A processor takes its turn only where there is no GPU. */
static bool takes_turns(const Search *search, const Driver *driver, DeviceList rows) {
    FOR_EACH (row, rows)
        if (serves(*row, driver) && !lack_of(search->arena, driver, (*row)->gpu))
            return driver->is_processor == search->drivers.items[0]->is_processor;
    return false;
}

static Search search_from(Arena *arena, DeviceList rows, GpuChoice choice) {
    Search search = search_for(arena, rows.items[0], choice.number);
    Drivers fit = {0}, turned = {0};
    FOR_EACH (driver, search.drivers)
        if (takes_turns(&search, *driver, rows))
            PUSH(arena, fit, *driver);
    if (!choice.turn || !fit.count)
        return search;
    for (int i = 0; i < fit.count; i++)
        PUSH(arena, turned, fit.items[(choice.turn + i) % fit.count]);
    search.drivers = turned;
    return search;
}

const Device *gpu_of_target(Arena *arena, const Device *row, GpuChoice choice) {
    Search search = search_from(arena, (DeviceList){&row, 1, 1}, choice);
    return device_for(&search, row);
}

const Device *gpu_of_kind(Arena *arena, const char *kind, GpuChoice choice) {
    DeviceList rows = rows_of_kind(arena, kind);
    ensure(rows.items);
    Search search = search_from(arena, rows, choice);
    if (rows.count == 1) /* its source can be printed even so */
        return device_for(&search, rows.items[0]);
    const char *problem = search.problem;
    for (int rank = 0; rank < search.drivers.count; rank++) {
        FOR_EACH (row, rows) {
            Device *device = rank_of_row(&search, *row) == rank ? device_for(&search, *row) : NULL;
            if (device && !device->unavailable)
                return device;
            problem = device ? device->unavailable : problem;
        }
    }
    if (problem)
        unsupported("cannot use the device '%s': %s", kind, problem);
    Text known = text_start(arena);
    FOR_EACH (row, rows)
        text_add(&known, "%s%s", known.length ? ", " : "", (*row)->target);
    unsupported("cannot use the device '%s': taper has no target for %s, but only %s", kind,
                name_all(&search), known.chars);
}

DeviceList gpu_list(Arena *arena) {
    DeviceList rows = {0}, list = {0};
    gpu_add_targets(arena, &rows);
    Search search = {0};
    FOR_EACH (row, rows) {
        if (!search.row || search.row->gpu->platform != (*row)->gpu->platform)
            search = search_for(arena, *row, ANY_GPU);
        const Device *device = device_for(&search, *row);
        PUSH(arena, list, device);
    }
    return list;
}
